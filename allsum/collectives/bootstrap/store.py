"""Meet through a key-value store, of which only `set` and `get` are asked. It may hold the keys of earlier jobs."""

import hashlib
import os
import time
from collections.abc import Iterator
from typing import Any

from allsum.collectives.control.mesh import machine_identity
from allsum.collectives.health.state import State
from allsum.collectives.network.engines.base import BackgroundCall

_POLL_SECONDS = 0.02


def pauses() -> Iterator[None]:
    """Paces the polling of a store. Its own waits cannot be interrupted, and hold up other threads that use it."""
    seconds = _POLL_SECONDS / 64
    while True:
        yield
        time.sleep(seconds := min(1.5 * seconds, _POLL_SECONDS))


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()


def meet(store: Any, state: State) -> tuple[str, list[str]]:
    """Returns a name for the job, and each rank's machine.

    A rank posts a token of its own, and a digest of the tokens that it has read. Only a live rank can post the digest
    that covers this one's token.
    """
    own, name, posted = [os.urandom(16).hex(), digest(machine_identity())], "", None
    reading: set[int] = set()  # the rank whose key a blocking `get` may be waiting for

    def post_and_read() -> list[list[str]]:
        nonlocal reading, posted
        if posted != name:
            store.set(_key(state.rank), " ".join([*own, posted := name]).encode())
        keys, values = [_key(rank) for rank in range(state.size)], []
        if hasattr(store, "multi_get") and hasattr(store, "check") and store.check(keys):
            return [_words(value) for value in store.multi_get(keys)]
        for rank, key in enumerate(keys):
            reading = set() if hasattr(store, "check") else {rank}
            values.append(_words(_read(store, key)))
        return values

    behind: set[int] = set()
    with state.waiting() as wait:
        for _ in pauses():
            call = BackgroundCall(post_and_read)  # the store's own waits cannot be interrupted, and say nothing
            while not call.wait(_POLL_SECONDS):
                wait.poll((reading or behind) - {state.rank})
            entries, reading = call.result, set()
            name = digest([entry[:2] for entry in entries])
            if all(entry[2:] == [name] for entry in entries):
                break
            absent = {rank for rank, entry in enumerate(entries) if not entry}
            wait.poll(behind := absent or {rank for rank in state.peers if entries[rank][2:] != [name]})
    return name, [entry[1] for entry in entries]


def _key(rank: int) -> str:
    return f"allsum/rank/{rank}"


def _read(store: Any, key: str) -> Any:
    """None, if the rank has yet to come and the store can say so without waiting."""
    try:
        return store.get(key) if not hasattr(store, "check") or store.check([key]) else None
    except KeyError:
        return None


def _words(value: Any) -> list[str]:
    return (value if isinstance(value, str) else bytes(value or b"").decode()).split()
