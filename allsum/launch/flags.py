"""The command line of `allsum run`.

The flags follow two foreign grammars at once, and argparse would read mpirun's `-npernode` as `-n pernode`, so a
table is parsed here.
"""

import math
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from allsum.launch.binding import BINDINGS
from allsum.launch.launchers import MOST_RANKS, MOST_RANKS_ON_A_MACHINE


class Options(NamedTuple):
    """A command line, with each value checked by itself. `None` is a flag that was not given."""

    program: tuple[str, ...] = ()
    ranks: int | None = None
    ranks_per_node: int | str | None = None
    module: bool = False
    no_python: bool = False
    exports: tuple[tuple[str, str], ...] = ()
    directory: str | None = None
    bind_to: str | None = None
    mpi: bool = False
    dry_run: bool = False
    tag_output: bool = False
    log_folder: str | None = None
    timeout_seconds: float | None = None
    shutdown_seconds: float | None = None
    max_restarts: int = 0
    keep_going: bool = False
    hostfile: str | None = None
    hosts: tuple[str, ...] = ()
    oversubscribe: bool = False
    allow_run_as_root: bool = False
    nodes: int = 1
    node_rank: int | None = None
    master_address: str | None = None
    master_port: int | None = None
    standalone: bool = False
    backend: str = "static"
    endpoint: tuple[str, int | None] | None = None
    run_id: str | None = None
    help: bool = False
    variables: tuple[str, ...] = ()  # the PET_* variables that stood in for flags


# A reader turns a flag's text into its value, or raises a ValueError that says what it expected.


def _whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least}" + (f" to {most}" if most < math.inf else " up"))
        return int(text)

    return read


_count = _whole_number(1, MOST_RANKS)
_port = _whole_number(0, 65535)


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return text

    return read


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise ValueError("a number of seconds")
    return float(text)


def _ranks_per_node(text: str) -> int | str:
    if text in ("gpu", "cpu", "auto"):
        return text
    try:
        return _whole_number(1, MOST_RANKS_ON_A_MACHINE)(text)
    except ValueError as expected:
        raise ValueError(f"{expected}, gpu, cpu or auto") from None


def _switch(text: str) -> bool:
    if not text.isdecimal():
        raise ValueError("0 or 1")
    return bool(int(text))


def _node_count(text: str) -> int:
    least, _, most = text.partition(":")
    if most and most != least:
        raise ValueError("a fixed number of nodes, as elastic ranges are not supported")
    return _count(least)


def _export(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("NAME or NAME=VALUE")
    if not has_value and name not in os.environ:
        raise ValueError("NAME=VALUE, or the name of a variable that is set")
    return name, value if has_value else os.environ[name]


def _binding(text: str) -> str:
    # These two qualifiers of mpirun's ask for what always holds here.
    return _one_of(*BINDINGS)(re.sub(r"[:,](overload-allowed|if-supported)", "", text.lower()))


def _address(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


def _endpoint(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\[[^]]+\]|[^:\s]+)(?::(\d+))?", text)
    if not match or int(match[2] or 0) > 65535:
        raise ValueError("HOST or HOST:PORT")
    return _address(match[1]), None if match[2] is None else int(match[2])


class Flag(NamedTuple):
    spellings: str
    field: str
    summary: str
    value: str = ""
    read: Callable[[str], Any] = str


SECTIONS = {
    "ranks": (
        Flag("-n -np", "ranks", "ranks in all (default: one for each GPU, else one)", "N", _count),
        Flag("-N --nproc-per-node", "ranks_per_node", "ranks on each machine, or gpu|cpu|auto", "N", _ranks_per_node),
        Flag("-m --module", "module", "PROGRAM is a Python module"),
        Flag("--no-python", "no_python", "execute PROGRAM itself, even if it ends in .py"),
        Flag("-x", "exports", "set or pass on a variable; may be repeated", "NAME[=VALUE]", _export),
        Flag("--wdir -wd", "directory", "the ranks' working directory", "DIR"),
        Flag("--bind-to", "bind_to", "|".join(BINDINGS), "UNIT", _binding),
        Flag("--mpi", "mpi", "make the ranks one MPI world, for mpi4py"),
        Flag("--dry-run", "dry_run", "show each rank's host, GPU, cores and command; start nothing"),
    ),
    "output and failure": (
        Flag("--tag-output", "tag_output", "start each line with its rank"),
        Flag("--log-dir", "log_folder", "also save each rank's output under DIR", "DIR"),
        Flag("--timeout", "timeout_seconds", "stop the job after this long", "SECONDS", _seconds),
        Flag("--shutdown-timeout", "shutdown_seconds", "time that ranks get to stop", "SECONDS", _seconds),
        Flag("--max-restarts", "max_restarts", "start all ranks again after a failure", "N", _whole_number(0)),
        Flag("--keep-going", "keep_going", "let the other ranks go on when one fails"),
    ),
    "several machines, started from one (through mpirun)": (
        Flag("--hostfile --machinefile", "hostfile", "hosts and their slots", "FILE"),
        Flag("-H --host", "hosts", "hosts and their slots", "HOST[:SLOTS],..."),
        Flag("--oversubscribe", "oversubscribe", "allow more ranks than slots"),
        Flag("--allow-run-as-root", "allow_run_as_root", "let mpirun reach other machines as root"),
    ),
    "several machines, started on each (as with torchrun)": (
        Flag("--nnodes", "nodes", "the number of machines", "N", _node_count),
        Flag("--node-rank", "node_rank", "this machine's index", "N", _whole_number(0)),
        Flag("--master-addr", "master_address", "where rank 0 is (default: 127.0.0.1)", "HOST", _address),
        Flag("--master-port", "master_port", "its port (default: a free one; 29500 across machines)", "PORT", _port),
        Flag("--standalone", "standalone", "one machine; overrides the --rdzv flags"),
        Flag("--rdzv-backend", "backend", "static, or c10d to number the machines", "NAME", _one_of("static", "c10d")),
        Flag("--rdzv-endpoint", "endpoint", "where the machines meet", "HOST[:PORT]", _endpoint),
        Flag("--rdzv-id", "run_id", "the job's name", "NAME"),
    ),
    "help": (Flag("-h --help", "help", "show this text"),),
}
REPEATABLE = ("exports", "hosts")

# torchrun reads each of these options from a variable, such as PET_NPROC_PER_NODE, unless its flag is given. Kubeflow
# describes a job in that way alone.
_FROM_VARIABLES = (
    *("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "standalone"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "max-restarts", "shutdown-timeout", "log-dir", "module", "no-python"),
)
# These have no flag here. A variable may only repeat torchrun's default, and so ask for nothing.
_UNSUPPORTED_DEFAULTS = {
    **dict.fromkeys(("run-path", "virtual-local-rank", "redirects", "tee"), "0"),
    **dict.fromkeys(("rdzv-conf", "local-addr", "local-ranks-filter"), ""),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters"), ""),
    "event-log-handler": "null",
    "monitor-interval": "0.1",
    "role": "default",
    "signals-to-handle": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    "start-method": "spawn",
}


def _key(spelling: str) -> str:
    """mpirun takes one dash or two before any flag, and torchrun underscores for dashes."""
    return spelling.lstrip("-").replace("_", "-")


FLAGS = {_key(spelling): flag for flags in SECTIONS.values() for flag in flags for spelling in flag.spellings.split()}


def parse_options(argv: list[str]) -> Options:
    """Read flags up to the first word that is not one. That word and all after it are the program's."""
    words = list(argv)
    values: dict[str, Any] = {}
    word = ""
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        spelling, has_value, text = re.sub(r"^(-[nN])(?=\d)", r"\1=", word).partition("=")
        flag = FLAGS.get(_key(spelling))
        if flag is None:
            raise ValueError(f"{spelling} is not supported; {_advice(spelling)}")
        if not flag.value:
            if has_value:
                raise ValueError(f"{spelling} takes no value")
            values[flag.field] = True
            continue
        if not has_value and words and not re.match(r"--?[A-Za-z]", words[0]):
            text = words.pop(0)
        if not text:
            raise ValueError(f"{spelling} needs a value: {flag.value}")
        value = _read(spelling, text, flag.read)
        values[flag.field] = (*values.get(flag.field, ()), value) if flag.field in REPEATABLE else value
    if values.get("help"):
        return Options(program=tuple(words), **values)
    if ":" in words[:-1] and word != "--":
        raise ValueError(
            "':' would start a second program under mpirun, and a job here has one. Choose by RANK in one script, or "
            "use mpirun itself. If ':' is an argument of the program, put -- before the program"
        )
    return Options(program=tuple(words), **values, **_read_variables(given=values))


def _read_variables(given: Collection[str]) -> dict[str, Any]:
    """The fields that torchrun's variables set, except those that flags have `given`."""
    values: dict[str, Any] = {"variables": ()}
    for option in (*_FROM_VARIABLES, *_UNSUPPORTED_DEFAULTS):
        name = f"PET_{option.upper().replace('-', '_')}"
        text = os.environ.get(name, "").strip()
        if not text or text == _UNSUPPORTED_DEFAULTS.get(option):
            continue
        if option in _UNSUPPORTED_DEFAULTS:
            raise ValueError(f"{name} is {text!r}, but torchrun's --{option} is not supported; unset it")
        flag = FLAGS[option]
        if flag.field in given or (flag.field == "ranks_per_node" and "ranks" in given):
            continue
        values[flag.field] = _read(name, text, flag.read if flag.value else _switch)
        values["variables"] += (name,)
    return values


def _read(name: str, text: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(text)
    except ValueError as expected:
        raise ValueError(f"{name} is {text!r}; expected {expected}") from None


def _advice(spelling: str) -> str:
    import difflib

    close = difflib.get_close_matches(_key(spelling), FLAGS, n=1, cutoff=0.85)
    return f"did you mean --{close[0]}?" if close else "`allsum run --help` lists the flags that are"


def help_text() -> str:
    lines = [
        "usage: allsum run [FLAGS] PROGRAM [ARGUMENTS]",
        "",
        "Start the ranks of a job. PROGRAM is a Python script, a module (-m) or any executable.",
        "As with torchrun, a variable such as PET_NPROC_PER_NODE stands in for a flag that is not given.",
    ]
    for title, flags in SECTIONS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {', '.join(flag.spellings.split()) + ' ' + flag.value:<32}{flag.summary}" for flag in flags]
    return "\n".join(lines)
