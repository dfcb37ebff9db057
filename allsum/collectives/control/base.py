"""What a communicator needs on the host, however its ranks are connected."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from allsum.collectives.control import plain_data
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import damaged, name_ranks
from allsum.errors import AllsumError

T = TypeVar("T")

MOST_OBJECT_BYTES = 1 << 30


class JointError(AllsumError):
    """Every rank raises it at the same point, so all can turn to something else."""


class Message(NamedTuple):
    label: str
    payload: bytes | bytearray
    descriptor: int | None = None  # the receiver closes its copy


class Control:
    """Its methods are steps of a call that has its turn, or of start-up."""

    transport: str

    def __init__(self, name: str, state: State) -> None:
        self.name, self.state, self.rank, self.size = name, state, state.rank, state.size

    def exchange(self, call: str, payload: bytes = b"") -> list[Message]:
        """Give every peer `payload`, and return every rank's. `call` describes what all ranks must be doing."""
        raise NotImplementedError

    def all_gather(self, call: str, value: T) -> list[T]:
        return [pickle.loads(message.payload) for message in self.exchange(call, pickled(value))]

    def read(self, payloads: Sequence[bytes | bytearray], kind: Any) -> list[Any]:
        """Each rank's plain data, which must be of this type."""
        values = []
        for rank, payload in zip(self.state.members, payloads, strict=True):
            try:
                values.append(plain_data.decode(payload, kind))
            except plain_data.DamagedMessage as error:
                self.state.fail(damaged(rank, self.state.job.rank, error))
        return values

    def together(self, call: str, attempt: Callable[[], T]) -> list[T]:
        """Gather what `attempt` returns on each rank. If it fails on any, all raise, and the communicator lives on."""
        outcome: Any
        try:
            outcome = attempt(), None
        except (AllsumError, OSError) as error:
            outcome = None, str(error)
        outcomes = zip(self.state.members, results := self.all_gather(call, outcome), strict=True)
        if failures := {rank: reason for rank, (_, reason) in outcomes if reason is not None}:
            raise JointError(f"{call} failed on {name_ranks(failures)}: {next(iter(failures.values()))}")
        return [value for value, _ in results]

    def reserve_tag(self) -> int:
        """How peers are to address this rank in a communicator that is about to be made."""
        return 0

    def hang_up(self) -> None:
        """Tell the peers that this rank makes no more calls."""
        self.state.close()

    def close(self) -> None:
        raise NotImplementedError


def pickled(value: object) -> bytes:
    try:
        payload = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"obj is a {type(value).__name__} that cannot be pickled: {error}") from error
    if len(payload) > MOST_OBJECT_BYTES:
        raise ValueError(f"obj takes {len(payload)} bytes when pickled; the limit is 1 GiB")
    return payload
