"""How a benchmark starts its ranks, and what each of them is given."""
