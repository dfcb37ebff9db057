"""What the transports over an engine share: a schedule becomes a list of actions on a fixed scratch."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.health.wording import counts_mismatch, pair_mismatch
from allsum.collectives.network import staging
from allsum.collectives.network.control import NetworkControl
from allsum.collectives.network.engines.base import Buffer
from allsum.collectives.network.schedule import Fold, Hop, Leg, NativeSum, Piece, Scheduler, Stage
from allsum.collectives.network.topology import Topology
from allsum.collectives.plan import Plan
from allsum.collectives.requests import PATTERNS, Bundle, Container, Request, Span, Transfer
from allsum.collectives.signature import Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime import call_path
from allsum.runtime.arrays import Array, View
from allsum.runtime.dtypes import UINT8
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY

Action = Callable[[Any], object]  # takes the stream's handle, or None on the host

_MOST_REMEMBERED_STAGES = 1024


class EngineTransport:
    name: str
    gpu: int | None
    scratch: int

    def __init__(
        self,
        control: NetworkControl,
        topology: Topology,
        local: PeerMemoryTransport | None,
        window_bytes: int,
        least_bytes: int,
    ) -> None:
        """`local` moves bytes between this machine's ranks. Without it the engine does that too."""
        self.control, self.state, self.topology, self._local = control, control.state, topology, local
        slot_bytes = round_up(max(window_bytes // control.size, least_bytes), 4096)
        self.scheduler = Scheduler(topology, control.rank, slot_bytes)
        self._neighbours = {rank: index for index, rank in enumerate(topology.neighbours[control.rank]) if local}
        self._stages: dict[Any, list[Action]] = {}

    def collective(self, request: Request, x: View, out: View, shared: bool, indices: tuple[int, int]) -> Plan:
        raise NotImplementedError

    def container(self, container: Container, like: View) -> Plan:
        signature = container.signature(container.parts)
        request = Request(PATTERNS[signature.operation], signature, UINT8, None, (), (), 0, 0, container=container)
        return self.collective(request, like, like, False, (0, 0))

    def shared_bytes(self, call: str, nbytes: int) -> Array:
        """Every array passes through the scratch, so an ordinary one is as fast as any."""
        made = []
        self.control.together(call, lambda: made.append(self._allocate(nbytes)))
        return made[0]

    def segments(self) -> tuple[tuple[int, int], ...]:
        return ()

    def _staged(self, request: Request, x: View, out: View, native: bool = False) -> list[Action]:
        def copies(pieces: Sequence[Piece], unpacks: bool) -> list[Action]:
            return self._copies(out if unpacks else x, pieces, self.scratch, unpacks)

        if (container := request.container) is None:
            return self._windows(request, copies, native)
        return [
            action
            for bundle in container.bundle(container.parts)
            for action in self._windows(bundle.request, functools.partial(self._bundle_copies, bundle))
        ]

    def _bundle_copies(self, bundle: Bundle, pieces: Sequence[Piece], unpacks: bool) -> list[Action]:
        actions: list[Action] = []
        for (first, nbytes), offset in pieces:
            low, high = bisect.bisect_right(bundle.starts, first) - 1, bisect.bisect_left(bundle.starts, first + nbytes)
            for part, start in zip(bundle.parts[low:high], bundle.starts[low:high], strict=True):
                begin, end = max(first, start), min(first + nbytes, start + part.x[1].nbytes)
                piece = Piece(Span(begin - start, end - begin), offset + begin - first)
                actions += self._copies(part.out if unpacks else part.x, [piece], self.scratch, unpacks)
        return actions

    def _windows(
        self, request: Request, copies: Callable[[Sequence[Piece], bool], list[Action]], native: bool = False
    ) -> list[Action]:
        """`copies` moves pieces into the scratch, or with True out of it."""
        actions: list[Action] = []
        for packs, stages, unpacks in self.scheduler.windows(request, native):
            actions += copies(packs, False)
            for stage in stages:
                key = stage, request.dtype, request.signature.op
                if key not in self._stages:
                    if len(self._stages) >= _MOST_REMEMBERED_STAGES:
                        self._stages.clear()
                    self._stages[key] = list(self._actions_of(stage, request))
                actions += self._stages[key]
            actions += copies(unpacks, True)
        return actions

    def _copies(self, array: View, pieces: Sequence[Piece], scratch: int, unpacks: bool) -> list[Action]:
        return [self._kernel(task) for task in staging.copies(array, pieces, scratch, unpacks)]

    def _actions_of(self, stage: Stage, request: Request) -> Iterator[Action]:
        if isinstance(stage, NativeSum):
            yield self._native_sum(stage, request)
        elif isinstance(stage, Fold):
            assert request.signature.op
            if stage.nbytes:
                yield self._kernel(
                    staging.fold(stage, self.scratch, request.dtype, request.signature.op, self.control.size)
                )
        else:
            near = [
                self._local_transfer(leg, sending)
                for sending, legs in ((True, stage.sends), (False, stage.recvs))
                for leg in legs
                if leg.peer in self._neighbours
            ]
            if self._local and near:
                yield call_path.FixedPlan(self._local.control.state, self._local.exchange(near)).run
            far = Hop(*(tuple(leg for leg in legs if leg.peer not in self._neighbours) for legs in stage))
            if any(far):
                yield self._hop(far)

    def _local_transfer(self, leg: Leg, sending: bool) -> Transfer:
        layout = Layout((leg.span.nbytes,), (1,), UINT8, self.gpu, NUMPY)
        return Transfer((self.scratch + leg.span.offset, layout), self._neighbours[leg.peer], sending)

    def _agreement(self, request: Request) -> tuple[str, Callable[[], object]]:
        """What to call the request, and how to make sure that every rank has made the same one."""
        control, signature = self.control, request.signature
        call = f"{signature} on the {'CPU' if self.gpu is None else 'GPU'}" if control.has_gpu else str(signature)
        if request.container:
            parts = [str(part.signature.as_part(part.label)) for part in request.container.parts]
            return call, lambda: control.agree(call, parts=parts)
        if not request.has_private_counts:
            return call, lambda: control.agree(call)
        own = np.array([[span.nbytes for span in spans] for spans in (request.sends, request.receives)], np.uint64)

        def compare_counts() -> None:
            control.agree(call)
            counts = np.frombuffer(b"".join(control.gather(own.tobytes())), np.uint64).reshape(control.size, 2, -1)
            sent, expected = counts[:, 0], counts[:, 1].T
            for sender, receiver in np.argwhere(sent != expected)[:1].tolist():
                ranks, pair = self.state.members, (sender, receiver)
                self.state.fail(counts_mismatch(ranks[sender], sent[pair], ranks[receiver], expected[pair]))

        return call, compare_counts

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

    def _kernel(self, task: staging.Task) -> Action:
        raise NotImplementedError

    def _hop(self, hop: Hop) -> Action:
        raise NotImplementedError

    def _native_sum(self, stage: NativeSum, request: Request) -> Action:
        raise NotImplementedError


def _route(transfer: Transfer) -> tuple[int, bool]:
    return transfer.peer, transfer.sending


def header_of(transfer: Transfer) -> Buffer:
    return np.array(transfer.signature.encode(), np.uint64).view(np.uint8)
