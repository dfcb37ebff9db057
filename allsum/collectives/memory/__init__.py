"""Memory that ranks share, on the GPU and on the host."""
