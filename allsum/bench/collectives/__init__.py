"""Benchmarks of the collectives, with `allsum check` and `allsum tune`."""
