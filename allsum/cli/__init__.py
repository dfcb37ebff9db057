"""The `allsum` command. Each subcommand is a module of this package with a `main(argv) -> int`."""

import importlib
import os
import signal
import sys

from allsum.errors import AllsumError

__all__ = ["main"]

# A command's module is imported only when it is named, so that `run` never pays for NumPy or CUDA.
COMMANDS = {
    "run": "Start the ranks of a job, as mpirun and torchrun do",
    "status": "Show what each rank of your running jobs is doing, and who holds it up",
    "bench": "Time and validate collectives and kernels, beside other libraries",
    "check": "Test every link and algorithm of this machine, bit for bit",
    "info": "Show GPUs, links, libraries, and what would run",
    "tune": "Measure this machine's algorithm cross-overs and save them",
    "generate": "Run a Llama-family checkpoint split across ranks",
}


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        status = _dispatch(command, arguments)
        print(end="", flush=True)  # so that a broken pipe is found here, and not at exit
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has left, as in `allsum info | head`. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (AllsumError, ValueError, OSError) as error:
        print(f"allsum {command}: {_describe(error)}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1


def _dispatch(command: str, arguments: list[str]) -> int:
    if command in ("-h", "--help"):
        print(_help())
        return 0
    if command == "--version":
        from importlib.metadata import version

        print(f"allsum {version('allsum')}")
        return 0
    if command not in COMMANDS:
        print(f"allsum: unknown command {command!r}; expected one of {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    return importlib.import_module(f"allsum.cli.{command}").main(arguments)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: allsum [--help] [--version] COMMAND [ARGUMENTS]\n\n"
        f"commands:\n{commands}\n\n"
        "`allsum COMMAND --help` lists a command's options."
    )
