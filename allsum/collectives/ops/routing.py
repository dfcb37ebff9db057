"""How tokens reach their experts on the host, and how the experts' outputs come back.

An entry is one element of `expert_ids`. A token crosses to a rank once, with a table of its entries there. Outputs come
back one for each entry, since a sum at the experts' rank would make the bits depend on the placement.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from allsum.collectives.ops.steps import Steps
from allsum.collectives.requests import World

Host: TypeAlias = np.ndarray[Any, Any]

_ALIGNMENT_BYTES = 16  # of the parts of a message
_BLOCK_ELEMENTS = 1 << 16  # of the sums at a time, so that they stay in cache through all of their tokens' entries


class WayBack(NamedTuple):
    """What `combine` needs of a dispatch."""

    places: Host  # for each entry of this rank, its row among the outputs that come back, or -1
    rows: Host  # for each entry that came here, by source rank, the row that it got
    counts: Host  # of the entries that went to each rank, and of those that came from each


class _Message:
    """From one rank to another: for each entry its token in this message and its local expert, then the tokens."""

    def __init__(self, tokens: int, entries: int, like: Sequence[Host]) -> None:
        self._kinds = [((entries, 2), np.dtype(np.int32)), *(((tokens, *x.shape[1:]), x.dtype) for x in like)]
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self._kinds)
        self._spans = _spans(size + -size % _ALIGNMENT_BYTES for size in sizes)
        self.nbytes = self._spans[-1].stop

    def place(self, memory: Host) -> None:
        arrays = (np.ndarray(*kind, memory[span]) for kind, span in zip(self._kinds, self._spans, strict=True))
        self.entries, *self.parts = arrays


class _Messages:
    """One for each rank, in one array."""

    def __init__(self, counts: Host, like: Sequence[Host]) -> None:
        self.each = [_Message(tokens, entries, like) for tokens, entries in counts.tolist()]
        self.sizes = tuple(message.nbytes for message in self.each)
        self.memory = np.empty(sum(self.sizes), np.uint8)
        for message, span in zip(self.each, _spans(self.sizes), strict=True):
            message.place(self.memory[span])


class Arrival(NamedTuple):
    messages: list[_Message]
    offsets: Host
    way_back: WayBack

    def unpack(self, outs: Sequence[Host]) -> None:
        for message, span in zip(self.messages, _spans(self.way_back.counts[1]), strict=True):
            for out, part in zip(outs, message.parts, strict=True):
                out[self.way_back.rows[span]] = part[message.entries[:, 0]]


class Router:
    def __init__(self, world: World, owners: Host) -> None:
        """`owners` has each expert's rank."""
        self._ranks, self.experts = world.size, tuple(np.flatnonzero(owners == world.rank).tolist())
        self._owners = np.append(owners, world.size)  # the last is for an id of -1
        by_rank = np.argsort(owners, kind="stable")
        self._local = np.empty(len(owners), np.int32)
        self._local[by_rank] = np.arange(len(owners)) - np.searchsorted(owners[by_rank], owners[by_rank])

    def dispatch(self, call: Steps, parts: Sequence[Host], ids: Host) -> Arrival:
        owners = self._owners[ids.ravel()]
        order, sent = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=self._ranks)[: self._ranks]
        entries = [order[span] for span in _spans(sent)]
        tokens = [np.unique(own // max(ids.shape[1], 1), return_inverse=True) for own in entries]
        counts = np.array([(len(unique), len(inverse)) for unique, inverse in tokens])
        call.run("all_to_all", counts, coming := np.empty_like(counts))

        outgoing, incoming = _Messages(counts, parts), _Messages(coming, parts)
        for message, own, (unique, inverse) in zip(outgoing.each, entries, tokens, strict=True):
            message.entries[:, 0], message.entries[:, 1] = inverse, self._local[ids.ravel()[own]]
            for part, rows in zip(parts, message.parts, strict=True):
                part.take(unique, axis=0, out=rows, mode="clip")  # the default mode copies twice
        call.run("all_to_all", outgoing.memory, incoming.memory, outgoing.sizes, incoming.sizes)

        experts = np.concatenate([message.entries[:, 1] for message in incoming.each])
        offsets = np.cumsum(np.bincount(experts + 1, minlength=len(self.experts) + 1))
        places = np.where(ids < 0, -1, _inverse(order).reshape(ids.shape))
        way_back = WayBack(places, _inverse(np.argsort(experts, kind="stable")), np.array([sent, coming[:, 1]]))
        return Arrival(incoming.each, offsets, way_back)


@np.errstate(all="ignore")
def combine(call: Steps, expert_outputs: Host, way_back: WayBack, weights: Host | None, out: Host) -> None:
    """A sum starts at 0, and each product is rounded to float32 before it is added."""
    returning, leaving = map(tuple, way_back.counts.tolist())
    outputs = np.empty((sum(returning), out.shape[1]), out.dtype)
    call.run("all_to_all", expert_outputs[way_back.rows], outputs, leaving, returning)
    step = max(_BLOCK_ELEMENTS // max(out.shape[1], 1), 1)
    for first in range(0, len(out), step):
        tokens = slice(first, first + step)
        sums = np.zeros(out[tokens].shape, np.float32)
        for entry, places in enumerate(way_back.places[tokens].T):
            present = slice(None) if places.min() >= 0 else places >= 0
            terms = np.asarray(outputs[places[present]], np.float32)
            if weights is not None:
                terms *= weights[tokens][present, entry, np.newaxis]
            sums[present] += terms
        out[tokens] = sums


def _spans(lengths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _inverse(permutation: Host) -> Host:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
