"""`allsum info`: describe this machine."""

from allsum.bench.command import run_command
from allsum.bench.info import command


def main(argv: list[str]) -> int:
    return run_command(command, argv, "allsum info")
