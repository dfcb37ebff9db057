"""The benchmark of the elementwise, row and matrix kernels."""
