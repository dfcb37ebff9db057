"""What the tiles of a kernel depend on in a GPU's architecture."""

import re

_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_LEAST_SHARED_KIB = 99


def capability(arch: str) -> int:
    """90 for "sm_90" and "sm_90a", and 0 for what is not an NVIDIA GPU."""
    match = re.fullmatch(r"sm_([0-9]+)[af]?", arch)
    return int(match[1]) if match else 0


def shared_limit(arch: str) -> int:
    """The bytes that one block may have."""
    return _SHARED_KIB.get(capability(arch), _LEAST_SHARED_KIB) << 10
