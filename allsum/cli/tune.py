"""`allsum tune`: measure and save this machine's cross-overs."""

from allsum.bench.collectives.tune import command
from allsum.bench.command import run_command


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum tune")
