"""Collectives on Python objects. They need no compiler and no GPU, and everything else is set up through them."""
