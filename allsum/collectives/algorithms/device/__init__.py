"""The primitives that algorithms are written in, and the host's side of their memory and operands."""
