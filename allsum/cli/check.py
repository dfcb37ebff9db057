"""`allsum check`: test this machine."""

from allsum.bench.collectives.check import command
from allsum.bench.command import run_command


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum check")
