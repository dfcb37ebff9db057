"""allsum's own kernels, between the ranks of one machine."""
