"""A module for each operation: its checks, its signature, and how its plan is built."""
