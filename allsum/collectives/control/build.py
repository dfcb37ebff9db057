"""Ranks on different builds of allsum would misread each other's memory, so they compare builds first."""

import functools
import hashlib
from collections.abc import Sequence

from allsum.collectives.health.wording import mismatch
from allsum.errors import MismatchError
from allsum.runtime.cache import SOURCE_ROOT

# All that decides what ranks send each other, and the arithmetic of a result.
_PROTOCOL = (
    "collectives/**/*.py",
    "collectives/**/*.cuh",
    "collectives/**/*.hpp",
    "runtime/dtypes.py",
    "runtime/*.cuh",
    "kernels/*.cuh",
)


@functools.cache
def build_name() -> str:
    digest = hashlib.blake2b(digest_size=8)
    for path in (path for pattern in _PROTOCOL for path in sorted(SOURCE_ROOT.glob(pattern))):
        digest.update(path.read_bytes())
    return f"build {digest.hexdigest()}"


def build_mismatch(ranks: Sequence[int], names: Sequence[object]) -> MismatchError | None:
    """`names` has what each rank sent in the place of its `build_name`."""
    if all(name == build_name() for name in names):
        return None
    texts = [name if isinstance(name, str) and name.startswith("build ") else "an older build" for name in names]
    return mismatch(
        dict(zip(ranks, texts, strict=True)), "their builds of allsum", "Install the same one for every rank."
    )
