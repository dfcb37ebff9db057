"""allsum's own algorithms: a .py beside each .cuh says when it applies, and table.py tries them in order."""
