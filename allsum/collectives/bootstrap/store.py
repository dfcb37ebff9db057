"""Meet through a key-value store, of which only `set` and `get` are asked. It may hold the keys of earlier jobs."""

import hashlib
import os
import time
from collections.abc import Callable
from typing import Any

from allsum.collectives.control.mesh import machine_identity
from allsum.collectives.health.state import State
from allsum.collectives.network.engines.base import BackgroundCall

_POLL_SECONDS = 0.01


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()


def meet(store: Any, state: State) -> tuple[str, list[str]]:
    """Returns a name for the job, and each rank's machine.

    A rank posts a token of its own, and a digest of the tokens that it has read. Only a live rank can post the digest
    that covers this one's token.
    """
    own, name = [os.urandom(16).hex(), digest(machine_identity())], ""
    with state.waiting() as wait:

        def call(function: Callable[[], Any], rank: int) -> Any:
            """The store's own waits cannot be interrupted, and say nothing."""
            background = BackgroundCall(function)
            while not background.wait(_POLL_SECONDS):
                wait.poll({rank} - {state.rank})
            return background.result

        while True:
            value = " ".join([*own, name]).encode()
            call(lambda value=value: store.set(_key(state.rank), value), state.rank)  # type: ignore[misc]
            entries = [call(lambda rank=rank: _read(store, rank), rank) for rank in range(state.size)]  # type: ignore[misc]
            name = digest([entry[:2] for entry in entries])
            if all(entry[2:] == [name] for entry in entries):
                return name, [entry[1] for entry in entries]
            absent = {rank for rank, entry in enumerate(entries) if not entry}
            wait.poll(absent or {rank for rank in state.peers if entries[rank][2:] != [name]})
            time.sleep(_POLL_SECONDS)


def _key(rank: int) -> str:
    return f"allsum/rank/{rank}"


def _read(store: Any, rank: int) -> list[str]:
    """Nothing, if the rank has yet to come and the store can say so without waiting."""
    try:
        value = store.get(_key(rank)) if not hasattr(store, "check") or store.check([_key(rank)]) else None
    except KeyError:
        value = None
    return (value if isinstance(value, str) else bytes(value or b"").decode()).split()
