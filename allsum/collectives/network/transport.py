"""What the transports over an engine share: a schedule's actions become steps on a fixed scratch."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from allsum.collectives.algorithms.device.operands import VECTOR_BYTES
from allsum.collectives.health.wording import pair_mismatch
from allsum.collectives.memory.segments import Segment
from allsum.collectives.network import staging
from allsum.collectives.network.actions import Action, Copy, Fold, Hop, Piece
from allsum.collectives.network.claims import Claim
from allsum.collectives.network.control import NetworkControl, Step
from allsum.collectives.network.engines.base import Buffer
from allsum.collectives.network.schedule import Message, Scheduler
from allsum.collectives.plan import Plan
from allsum.collectives.requests import PATTERNS, Access, Bundle, Container, Request, Span, Transfer
from allsum.collectives.signature import Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, View
from allsum.runtime.dtypes import UINT8
from allsum.runtime.layout import Layout, overlaps
from allsum.runtime.libraries import NUMPY


class EngineTransport:
    name: str
    gpu: int | None
    bases: tuple[int, int]  # the addresses of the scratch and of the opening's memory
    shared_bases: Sequence[int] = ()  # those of the neighbours' scratches, where they are shared
    stopped = 0  # as in staging.cuh

    def __init__(self, control: NetworkControl, scheduler: Scheduler, local: PeerMemoryTransport | None) -> None:
        """`local` moves bytes between this machine's ranks."""
        self.control, self.state, self.scheduler, self._local = control, control.state, scheduler, local
        self._neighbours = {rank: index for index, rank in enumerate(scheduler.neighbours)}

    def collective(self, request: Request, x: View, out: View, access: Access, indices: tuple[int, int]) -> Plan:
        raise NotImplementedError

    def container(self, container: Container, like: View) -> Plan:
        signature = container.signature(container.parts)
        request = Request(PATTERNS[signature.operation], signature, UINT8, None, (), (), 0, 0, container=container)
        return self.collective(request, like, like, Access.PRIVATE, (0, 0))

    def shared_bytes(self, call: str, nbytes: int) -> Array:
        made = []
        self.control.together(call, lambda: made.append(self._allocate(nbytes)))
        return made[0]

    def segments(self) -> tuple[Segment, ...]:
        return ()

    def _claim(self, request: Request) -> Claim:
        return Claim.of(request, f" on the {'CPU' if self.gpu is None else 'GPU'}" * self.control.has_gpu)

    def _scheduled(
        self, request: Request, x: View, out: View, native: bool = False, lent: tuple[bool, bool] = (False, False)
    ) -> Iterator[Step | Action]:
        """The steps of a call. The opening's ballots and all that needs the engine are left as actions.

        `lent` says whether the engine may use `x`, and `out`.
        """
        bundles = request.container.bundle(request.container.parts) if request.container else None
        flat = _is_flat(x), _is_flat(out)
        if any(lent) and not request.pattern.is_whole and overlaps(*x, *out):  # a piece could arrive before one leaves
            lent = False, False
        messages = [Message(request, *flat, native, flat[0] and lent[0], flat[1] and lent[1])]
        bases = *self.bases, x[0], out[0], *self.shared_bases
        for action in self.scheduler.actions(messages if bundles is None else [Message(b.request) for b in bundles]):
            if isinstance(action, Copy):
                whole = [(out if action.unpacks else x, action.pieces)]
                for array, pieces in _in_parts(bundles[action.message], action) if bundles else whole:
                    yield from self._copies(array, pieces, bases[action.area], action.unpacks)
            elif isinstance(action, Fold):
                yield self._kernel(staging.fold(action, bases, self.control.size))
            elif not isinstance(action, Hop) or action.by_engine:
                yield action
            elif action.sends or action.recvs:
                yield self._local_hop(action, bases)

    def _copies(self, array: View, pieces: Sequence[Piece], scratch: int, unpacks: bool) -> list[Step]:
        return [self._kernel(task) for task in staging.copies(array, pieces, scratch, unpacks, self.stopped)]

    def _local_hop(self, hop: Hop, bases: Sequence[int]) -> Step:
        transfers = [
            Transfer(
                (bases[area] + offset, Layout((nbytes,), (1,), UINT8, self.gpu, NUMPY)), self._neighbours[peer], sending
            )
            for sending, legs in ((True, hop.sends), (False, hop.recvs))
            for peer, (area, offset, nbytes) in legs
        ]
        assert self._local
        return call_path.FixedPlan(self._local.control.state, self._local.exchange(transfers)).run

    def _check_header(self, transfer: Transfer, header: Buffer) -> None:
        """Compare a transfer with the header of its other end."""
        if (theirs := Signature.decode(*header.view(np.uint64).tolist())) != transfer.signature:
            ends = (self.state.job.rank, transfer.signature.data), (self.state.members[transfer.peer], theirs.data)
            sender, receiver = ends if transfer.sending else ends[::-1]
            self.state.fail(pair_mismatch(*sender, *receiver))

    def _pairs_with_self(self, transfers: Sequence[Transfer]) -> list[tuple[Transfer, Transfer]]:
        own = [transfer for transfer in transfers if transfer.peer == self.control.rank]
        sends, recvs = ([transfer for transfer in own if transfer.sending == sending] for sending in (True, False))
        if len(sends) != len(recvs):
            raise ValueError(
                f"rank {self.control.rank} sends itself {len(sends)} arrays and receives {len(recvs)}; with transport "
                f"{self.name!r} both ends must be in one exchange or sendrecv"
            )
        return list(zip(sends, recvs, strict=True))

    def _queues(self, transfers: Sequence[Transfer]) -> list[list[Transfer]]:
        """The transfers with other ranks, in a list for each peer and direction."""
        others = sorted((transfer for transfer in transfers if transfer.peer != self.control.rank), key=_route)
        return [list(queue) for _, queue in itertools.groupby(others, _route)]

    def _allocate(self, nbytes: int) -> Array:
        raise NotImplementedError

    def _kernel(self, task: staging.Task) -> Step:
        raise NotImplementedError


def _is_flat(array: View) -> bool:
    return array[1].contiguous and array[0] % VECTOR_BYTES == 0


def _in_parts(bundle: Bundle, copy: Copy) -> Iterator[tuple[View, Sequence[Piece]]]:
    for (first, nbytes), offset in copy.pieces:
        low, high = bisect.bisect_right(bundle.starts, first) - 1, bisect.bisect_left(bundle.starts, first + nbytes)
        for part, start in zip(bundle.parts[low:high], bundle.starts[low:high], strict=True):
            begin, end = max(first, start), min(first + nbytes, start + part.x[1].nbytes)
            if begin < end:
                yield (
                    part.out if copy.unpacks else part.x,
                    [Piece(Span(begin - start, end - begin), offset + begin - first)],
                )


def _route(transfer: Transfer) -> tuple[int, bool]:
    return transfer.peer, transfer.sending


def header_of(transfer: Transfer) -> Buffer:
    return np.array(transfer.signature.encode(), np.uint64).view(np.uint8)
