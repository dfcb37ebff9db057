"""The command line of `allsum run`.

The flags follow three foreign grammars at once, and argparse would read mpirun's `-npernode` as `-n pernode`, so a
table is parsed here.
"""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

from allsum.launch import readers
from allsum.launch.grammar import (
    FLAGS,
    MAY_BE_EMPTY,
    REFUSED,
    SECTIONS,
    TORCHRUN_OPTIONS,
    WITHOUT_VARIABLE,
    Flag,
    key_of,
)
from allsum.launch.options import Options
from allsum.launch.readers import Fields

_CUMULATIVE = ("exports", "hosts", "mpirun_flags", "warnings")


def parse_options(argv: list[str]) -> Options:
    """Read flags up to the first word that is not one. That word and all after it are the program's."""
    words = list(argv)
    values: Fields = {}
    given: list[Flag] = []
    word = ""
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        spelling, has_value, text = re.sub(r"^(-[nNrt])(?=\d)", r"\1=", word).partition("=")
        key = _find_key(spelling)
        given.append(flag := FLAGS[key])
        texts = _take_values(spelling, flag, [text] if has_value else [], words)
        if texts == [""]:
            if key not in MAY_BE_EMPTY:
                raise ValueError(f"{spelling} needs a value: {flag.value}")
            values.pop(flag.field, None)
            continue
        for field, value in _fields(spelling, flag, texts).items():
            values[field] = values.get(field, ()) + value if field in _CUMULATIVE else value
    if values.get("help"):
        return Options(program=tuple(words), **values)
    if ":" in words[:-1] and word != "--":
        raise ValueError(
            "':' would start a second program under mpirun, and a job here has one. Choose by RANK in one script, or "
            "use mpirun itself. If ':' is an argument of the program, put -- before the program"
        )
    if values.keys() & {"ranks", "ranks_per_node", "ranks_per_unit"}:
        given.append(FLAGS["nproc-per-node"])
    return Options(program=tuple(words), **_read_variables(given) | values)


def _find_key(spelling: str) -> str:
    key = key_of(spelling)
    if key not in FLAGS and key not in REFUSED and spelling.startswith("--"):
        completions = [option for option in TORCHRUN_OPTIONS if option.startswith(key)]
        if len(completions) > 1:
            raise ValueError(f"{spelling} is ambiguous; it could be --{', --'.join(completions)}")
        key = completions[0] if completions else key
    if key not in FLAGS:
        raise ValueError(f"{spelling} is not supported; {REFUSED.get(key) or _suggestion(key)}")
    return key


def _suggestion(key: str) -> str:
    import difflib

    close = difflib.get_close_matches(key, FLAGS, n=1, cutoff=0.85)
    return f"did you mean --{close[0]}?" if close else "`allsum run --help` lists the flags that are"


def _take_values(spelling: str, flag: Flag, texts: list[str], words: list[str]) -> list[str]:
    """Add to `texts`, from the front of `words`, until the flag has all of its values."""
    wanted = len(flag.value.split())
    if len(texts) > wanted:
        raise ValueError(f"{spelling} takes no value")
    if wanted and not texts and words and not re.match(r"--?[A-Za-z]", words[0]):
        texts.append(words.pop(0))
    if wanted == 2 and texts:  # the second may look like a flag, as in `--mca plm_rsh_args "-p 22"`
        if "=" in texts[0]:
            texts = texts[0].split("=", 1)
        elif words:
            texts.append(words.pop(0))
    if len(texts) < wanted:
        raise ValueError(f"{spelling} needs a value: {flag.value}")
    return texts


def _fields(name: str, flag: Flag, texts: list[str]) -> Fields:
    value = _read(name, flag.read or (str if texts else lambda: True), *texts)
    return {flag.field: value} if flag.field else value


def _read(name: str, read: Callable[..., Any], *texts: str) -> Any:
    try:
        return read(*texts)
    except ValueError as expected:
        raise ValueError(f"{name} is {' '.join(texts)!r}; expected {expected}") from None


def _read_variables(given: Collection[Flag]) -> Fields:
    """What torchrun's variables say about the flags that were not given. Kubeflow describes a job in that way alone."""
    values: Fields = {"variables": ()}
    for key in TORCHRUN_OPTIONS:
        name, flag = f"PET_{key.upper().replace('-', '_')}", FLAGS.get(key)
        text = os.environ.get(name, "").strip()
        if not text or key in WITHOUT_VARIABLE or flag in given:
            continue
        takes_value = flag is not None and bool(flag.value)
        if not takes_value and not _read(name, readers.switch, text):
            continue
        if flag is None:
            raise ValueError(f"{name} is {text!r}, but torchrun's --{key} is not supported; {REFUSED[key]}")
        values |= _fields(name, flag, [text] if takes_value else [])
        values["variables"] += (name,)
    return values


def help_text() -> str:
    lines = [
        "usage: allsum run [FLAGS] PROGRAM [ARGUMENTS]",
        "",
        "Start the ranks of a job. PROGRAM is a Python script, a module (-m) or any executable.",
        "Other flags of torchrun, Open MPI and MPICH work too, go on to mpirun, or are refused with what to use.",
        "As with torchrun, a variable such as PET_NPROC_PER_NODE stands in for a flag that is not given.",
    ]
    for title, flags in SECTIONS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {', '.join(flag.spellings.split()) + ' ' + flag.value:<32}{flag.summary}" for flag in flags]
    return "\n".join(lines)
