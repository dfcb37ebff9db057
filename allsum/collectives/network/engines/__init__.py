"""The libraries that move bytes for allsum: NCCL on the GPU, and the others on the host."""
