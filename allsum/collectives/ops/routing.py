"""How tokens reach their experts through an engine, and how the experts' outputs come back.

An engine needs the size of each message, so the host sorts the entries and the counts go first. The rows stay on their
device.

An entry is one element of `expert_ids`. A token crosses to a rank once, with a table of its entries there. Outputs come
back one for each entry, since a sum at the experts' rank would make the bits depend on the placement.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from allsum.collectives.health.wording import bad_expert
from allsum.collectives.ops.steps import Steps
from allsum.collectives.requests import World
from allsum.runtime.arrays import Array, as_cupy, as_numpy
from allsum.runtime.libraries import CUPY, import_cupy

Host: TypeAlias = np.ndarray[Any, Any]

_ALIGNMENT_BYTES = 16  # of the parts of a message
_BLOCK_ELEMENTS = 1 << 16, 1 << 24  # of the sums at a time: few enough for a core's cache, and enough to repay a launch


class WayBack(NamedTuple):
    """What `combine` needs of a dispatch."""

    places: Host  # for each entry of this rank, its row among the outputs that come back, or -1
    rows: Host  # for each entry that came here, by source rank, the row that it got
    counts: Host  # of the entries that went to each rank, and of those that came from each


class _Device:
    """NumPy or CuPy, whichever holds the call's arrays."""

    def __init__(self, call: Steps) -> None:
        self.xp: Any = np if call.stream is None else import_cupy()
        self.view: Callable[[Array], Any] = as_numpy if call.stream is None else as_cupy


@contextlib.contextmanager
def _device_of(call: Steps) -> Iterator[_Device]:
    with contextlib.nullcontext() if call.stream is None else CUPY.on_stream(call.like.gpu, call.stream):
        yield _Device(call)


class _Message:
    """From one rank to another: for each entry its token in this message and its local expert, then the tokens."""

    def __init__(self, tokens: int, entries: int, like: Sequence[Array]) -> None:
        self._kinds = [((entries, 2), np.dtype(np.int32)), *(((tokens, *x.shape[1:]), x.dtype) for x in like)]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._kinds]
        self._spans = _spans(size + -size % _ALIGNMENT_BYTES for size in self._sizes)
        self.nbytes = self._spans[-1].stop

    def place(self, memory: Array) -> None:
        pieces = zip(self._kinds, self._spans, self._sizes, strict=True)
        self.entries, *self.parts = (
            memory[span][:size].view(dtype).reshape(shape) for (shape, dtype), span, size in pieces
        )


class _Messages:
    """One for each rank, in one array."""

    def __init__(self, xp: Any, counts: Host, like: Sequence[Array]) -> None:
        self.each = [_Message(tokens, entries, like) for tokens, entries in counts[:, :2].tolist()]
        self.sizes = tuple(message.nbytes for message in self.each)
        self.memory = xp.empty(sum(self.sizes), np.uint8)
        for message, span in zip(self.each, _spans(self.sizes), strict=True):
            message.place(self.memory[span])


class Router:
    def __init__(self, world: World, owners: Sequence[int]) -> None:
        """`owners` has each expert's rank."""
        self._ranks, self._experts, self._own = world.size, len(owners), owners.count(world.rank)
        self._owners = np.append(owners, world.size)  # the last is for an id of -1
        by_rank = np.argsort(owners, kind="stable")
        self._local = np.empty(len(owners), np.int32)
        self._local[by_rank] = np.arange(len(owners)) - np.searchsorted(self._owners[by_rank], self._owners[by_rank])

    def dispatch(
        self,
        call: Steps,
        parts: Sequence[Array],
        expert_ids: Array,
        offsets: Array,
        room: int | None,
        rows_for: Callable[[int], list[Array]],
    ) -> tuple[list[Array], WayBack]:
        """Fills `offsets`, and the arrays that `rows_for` gives for the room, or else for the rows that come."""
        with _device_of(call) as device:
            xp, parts, ids = device.xp, list(map(device.view, parts)), call.read(expert_ids)
            wrong = ids[(ids < -1) | (ids >= self._experts)]
            owners = self._owners[ids.ravel().clip(-1, self._experts)]
            order, sent = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=self._ranks)[: self._ranks]
            entries = [order[span] for span in _spans(sent)]
            tokens = [np.unique(own // max(ids.shape[1], 1), return_inverse=True) for own in entries]
            counts = np.array([(len(unique), len(inverse), [*wrong[:1], 0][0]) for unique, inverse in tokens], np.int64)
            call.run("all_to_all", xp.asarray(counts), arriving := xp.empty(counts.shape, np.int64))
            coming = call.read(arriving)
            for rank in np.flatnonzero(coming[:, 2]):
                call.state.fail(bad_expert(call.state.members[rank], coming[rank, 2], self._experts))

            outgoing, incoming = _Messages(xp, counts, parts), _Messages(xp, coming, parts)
            for message, own, (unique, inverse) in zip(outgoing.each, entries, tokens, strict=True):
                message.entries[...] = xp.asarray(np.stack([inverse, self._local[ids.ravel()[own]]], 1))
                for part, rows in zip(parts, message.parts, strict=True):
                    rows[...] = part[xp.asarray(unique)]
            call.run("all_to_all", outgoing.memory, incoming.memory, outgoing.sizes, incoming.sizes)

            experts = call.read(xp.concatenate([message.entries[:, 1] for message in incoming.each]))
            device.view(offsets)[...] = xp.asarray(np.cumsum(np.bincount(experts + 1, minlength=self._own + 1)))
            places = np.where(ids < 0, -1, _inverse(order).reshape(ids.shape))
            way_back = WayBack(places, _inverse(np.argsort(experts, kind="stable")), np.array([sent, coming[:, 1]]))
            outs = rows_for(len(experts) if room is None else room)
            for message, span in zip(incoming.each, _spans(coming[:, 1]), strict=True):
                for out, part in zip(outs, message.parts, strict=True):
                    device.view(out)[xp.asarray(way_back.rows[span])] = part[message.entries[:, 0]]
            return outs, way_back


@np.errstate(all="ignore")
def combine(call: Steps, expert_outputs: Array, way_back: WayBack, weights: Array | None, out: Array) -> None:
    """A sum starts at 0, and each product is rounded to float32 before it is added."""
    with _device_of(call) as device:
        xp, out, (returning, leaving) = device.xp, device.view(out), map(tuple, way_back.counts.tolist())
        outputs = xp.empty((sum(returning), out.shape[1]), out.dtype)
        call.run("all_to_all", device.view(expert_outputs)[xp.asarray(way_back.rows)], outputs, leaving, returning)
        step = max(_BLOCK_ELEMENTS[xp is not np] // max(out.shape[1], 1), 1)
        for first in range(0, len(out), step):
            tokens = slice(first, first + step)
            sums = xp.zeros(out[tokens].shape, np.float32)
            for entry, places in enumerate(way_back.places[tokens].T):
                present = slice(None) if places.min() >= 0 else xp.asarray(np.flatnonzero(places >= 0))
                terms = outputs[xp.asarray(places[places >= 0])].astype(np.float32, copy=False)
                if weights is not None:
                    terms *= device.view(weights)[tokens, entry][present][:, np.newaxis]
                sums[present] += terms
            out[tokens] = sums


def _spans(lengths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _inverse(permutation: Host) -> Host:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
