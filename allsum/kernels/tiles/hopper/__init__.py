"""What only sm_90a has: the copy engine, and products by groups of warps."""
