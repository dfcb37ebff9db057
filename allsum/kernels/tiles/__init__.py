"""Tiles on the tensor cores, and the launches of their kernels. Attention and the matrix products share them."""
