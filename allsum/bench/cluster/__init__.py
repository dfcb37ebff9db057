"""Benchmarks of whole jobs: their launch, their recovery, and their traffic between machines."""
