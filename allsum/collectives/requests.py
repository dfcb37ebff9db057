"""Check a collective's arguments, and say which bytes go where. Nothing here depends on how they travel."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from allsum import settings
from allsum.collectives.signature import ALGORITHMS, MESSAGE, OPS, RMS_NORM, UNEVEN_ALL_TO_ALL, Signature
from allsum.runtime.arrays import View, require_output
from allsum.runtime.dtypes import DType
from allsum.runtime.layout import Layout, overlaps, same_elements
from allsum.runtime.libraries import Shape

Counts = tuple[int, ...] | None

_OPS_BY_KIND = {
    "float": OPS[:5],
    "signed": OPS,
    "unsigned": OPS,
    "bool": tuple(op for op in OPS if op != "avg"),
    "complex": ("sum", "avg"),
}


class Span(NamedTuple):
    """A run of an array's bytes, in logical C order."""

    offset: int
    nbytes: int


NOTHING = Span(0, 0)


class World(NamedTuple):
    rank: int
    size: int

    def everyone(self, span: Span) -> tuple[Span, ...]:
        return (span,) * self.size

    def only(self, rank: int, span: Span) -> tuple[Span, ...]:
        return tuple(span if peer == rank else NOTHING for peer in range(self.size))

    def peer(self, value: Any, name: str) -> int:
        rank = whole_number(value, name)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name} is {rank}; expected a rank from 0 to {self.size - 1}")
        return rank


@dataclass(frozen=True)
class Request:
    signature: Signature
    dtype: DType
    result_shape: Shape | None  # None on a rank that gets no result
    sends: tuple[Span, ...]  # the part of the input that each rank needs
    receives: tuple[Span, ...]  # the part of the output that depends on each rank
    message_bytes: int  # the larger of the root's input and output, which picks the algorithm
    longest_bytes: int  # of any span of any rank

    @property
    def collective(self) -> str:
        """How the bytes move."""
        return "all_reduce" if self.signature.collective == RMS_NORM else self.signature.collective


class Transfer(NamedTuple):
    array: View
    peer: int
    sending: bool

    @property
    def signature(self) -> Signature:
        return Signature.of(MESSAGE, (self.array[1].size,), self.array[1].dtype)

    def __str__(self) -> str:
        return f"{'send to' if self.sending else 'recv from'} rank {self.peer}, {self.signature.data}"


def all_reduce(world: World, x: Layout, algorithm: str | None, op: str) -> Request:
    signature = Signature.of("all_reduce", x.shape, x.dtype, op=_op(op, x), algorithm=_algorithm(algorithm))
    whole = world.everyone(Span(0, x.nbytes))
    return Request(signature, x.dtype, x.shape, whole, whole, x.nbytes, x.nbytes)


def reduce(world: World, x: Layout, algorithm: str | None, op: str, root: int) -> Request:
    root = world.peer(root, "root")
    signature = Signature.of("reduce", x.shape, x.dtype, op=_op(op, x), algorithm=_algorithm(algorithm), root=root)
    whole = Span(0, x.nbytes)
    shape, received = (x.shape, whole) if world.rank == root else (None, NOTHING)
    return Request(signature, x.dtype, shape, world.only(root, whole), world.everyone(received), x.nbytes, x.nbytes)


def broadcast(world: World, x: Layout, algorithm: str | None, root: int) -> Request:
    root = world.peer(root, "root")
    signature = Signature.of("broadcast", x.shape, x.dtype, algorithm=_algorithm(algorithm), root=root)
    whole = Span(0, x.nbytes)
    sends = world.everyone(whole if world.rank == root else NOTHING)
    return Request(signature, x.dtype, x.shape, sends, world.only(root, whole), x.nbytes, x.nbytes)


def all_gather(world: World, x: Layout, algorithm: str | None, counts: Counts) -> Request:
    rows = (_rows(x),) * world.size if counts is None else _counts(counts, "counts", world)
    if rows[world.rank] != _rows(x):
        raise ValueError(f"counts[{world.rank}] is {rows[world.rank]}; expected the {_rows(x)} rows of x")
    pieces = _Pieces(x, rows)
    signature = pieces.signature("all_gather", sum(rows) if pieces.uneven else _rows(x), algorithm)
    return pieces.request(signature, sum(rows), world.everyone(Span(0, x.nbytes)), pieces.spans)


def reduce_scatter(world: World, x: Layout, algorithm: str | None, op: str, counts: Counts) -> Request:
    rows = _split_rows(world, x, counts, "counts")
    pieces = _Pieces(x, rows)
    signature = pieces.signature("reduce_scatter", _rows(x), algorithm, op=_op(op, x))
    own = Span(0, pieces.spans[world.rank].nbytes)
    return pieces.request(signature, rows[world.rank], pieces.spans, world.everyone(own))


def gather(world: World, x: Layout, algorithm: str | None, root: int) -> Request:
    root = world.peer(root, "root")
    pieces = _Pieces(x, (_rows(x),) * world.size)
    signature = pieces.signature("gather", _rows(x), algorithm, root=root)
    sends = world.only(root, Span(0, x.nbytes))
    if world.rank != root:
        return pieces.request(signature, None, sends, world.everyone(NOTHING))
    return pieces.request(signature, _rows(x) * world.size, sends, pieces.spans)


def scatter(world: World, x: Layout, algorithm: str | None, root: int) -> Request:
    rows = _split_rows(world, x, None, "")
    return _scatter(world, _Pieces(x, rows), algorithm, world.peer(root, "root"))


def scatter_into(world: World, out: Layout, algorithm: str | None, root: int) -> Request:
    """A scatter on a rank that passed no `x`."""
    if world.peer(root, "root") == world.rank:
        raise ValueError(f"x is None on the root, rank {root}; expected the array to scatter")
    return _scatter(world, _Pieces(out, (_rows(out),) * world.size), algorithm, int(root))


def _scatter(world: World, pieces: "_Pieces", algorithm: str | None, root: int) -> Request:
    signature = pieces.signature("scatter", sum(pieces.rows), algorithm, root=root)
    sends = pieces.spans if world.rank == root else world.everyone(NOTHING)
    return pieces.request(signature, pieces.rows[0], sends, world.only(root, pieces.spans[0]))


def all_to_all(world: World, x: Layout, algorithm: str | None, send_counts: Counts, recv_counts: Counts) -> Request:
    sent = _Pieces(x, _split_rows(world, x, send_counts, "send_counts"))
    if recv_counts is None:
        signature = sent.signature("all_to_all", _rows(x), algorithm)
        return sent.request(signature, _rows(x), sent.spans, sent.spans)
    received = _Pieces(x, _counts(recv_counts, "recv_counts", world))
    signature = Signature.of(UNEVEN_ALL_TO_ALL, x.shape[1:], x.dtype, algorithm=_algorithm(algorithm))
    return sent.request(signature, sum(received.rows), sent.spans, received.spans)


def check_operands(world: World, request: Request, x: View, out: View) -> None:
    """Refuse an `out` that does not fit the result, or that would overwrite input before it is read."""
    (x_pointer, x_layout), (out_pointer, out_layout) = x, out
    assert request.result_shape is not None
    one_row = out_layout.shape == () and request.result_shape == (1,)
    require_output(out_layout, "out", () if one_row else request.result_shape, request.dtype, x_layout.gpu)
    if not any(span.nbytes for span in request.sends) or not overlaps(*x, *out):
        return
    own_piece_stays = x_pointer + request.sends[world.rank].offset == out_pointer + request.receives[world.rank].offset
    if request.signature.collective == UNEVEN_ALL_TO_ALL:
        in_place = same_elements(*x, *out) and request.sends == request.receives
    else:
        in_place = same_elements(*x, *out) or (x_layout.contiguous and out_layout.contiguous and own_piece_stays)
    if not in_place:
        raise ValueError(
            "out overlaps x; expected separate memory, x itself, or this rank's own rows of the larger one"
        )


def check_transfers(transfers: Iterable[Transfer]) -> None:
    for first, second in itertools.combinations(transfers, 2):
        if first.array[1].gpu != second.array[1].gpu:
            raise ValueError(f"arrays are on {first.array[1].device} and {second.array[1].device}; expected one device")
        if not (first.sending and second.sending) and overlaps(*first.array, *second.array):
            raise ValueError(f"two arrays overlap ({first}; {second}); a received array needs memory of its own")


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None


def as_counts(counts: Any, name: str) -> Counts:
    """Any sequence or array of integers as a tuple, which can be part of a plan's key."""
    if counts is None:
        return None
    try:
        return tuple(map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts))
    except TypeError:
        raise TypeError(f"{name} is {counts!r}; expected one integer for each rank") from None


class _Pieces:
    """An array cut along axis 0 into one piece for each rank."""

    def __init__(self, like: Layout, rows: tuple[int, ...]) -> None:
        self.rows, self.dtype, self._row_shape = rows, like.dtype, like.shape[1:]
        self.uneven = len(set(rows)) > 1
        sizes = [count * math.prod(self._row_shape) * like.dtype.itemsize for count in rows]
        self.spans = tuple(map(Span, itertools.accumulate(sizes, initial=0), sizes))

    def signature(self, collective: str, rows: int, algorithm: str | None, **options: Any) -> Signature:
        shape, details = (rows, *self._row_shape), self.rows if self.uneven else ()
        return Signature.of(collective, shape, self.dtype, algorithm=_algorithm(algorithm), details=details, **options)

    def request(
        self, signature: Signature, rows: int | None, sends: tuple[Span, ...], receives: tuple[Span, ...]
    ) -> Request:
        sizes = [span.nbytes for span in self.spans]
        shape = None if rows is None else (rows, *self._row_shape)
        return Request(signature, self.dtype, shape, sends, receives, sum(sizes), max(sizes))


def _rows(layout: Layout) -> int:
    return layout.shape[0] if layout.shape else 1


def _counts(counts: tuple[int, ...], name: str, world: World) -> tuple[int, ...]:
    if len(counts) != world.size or min(counts) < 0:
        raise ValueError(f"{name} is {list(counts)}; expected {world.size} counts of rows, none negative")
    return counts


def _split_rows(world: World, x: Layout, counts: Counts, name: str) -> tuple[int, ...]:
    rows = _rows(x)
    if counts is None:
        if rows % world.size:
            raise ValueError(f"x has {rows} rows, which do not divide among {world.size} ranks")
        return (rows // world.size,) * world.size
    if sum(_counts(counts, name, world)) != rows:
        raise ValueError(f"{name} is {list(counts)}, which adds up to {sum(counts)}; expected the {rows} rows of x")
    return counts


def _op(op: Any, x: Layout) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPS)}")
    if x.dtype.kind not in _OPS_BY_KIND:
        raise TypeError(f"x has dtype {x.dtype}; a reduction expects a float, integer, bool or complex dtype")
    if op not in _OPS_BY_KIND[x.dtype.kind]:
        raise TypeError(f"op is {op!r} and x has dtype {x.dtype}; expected {', '.join(_OPS_BY_KIND[x.dtype.kind])}")
    return op


def _algorithm(algorithm: Any) -> str | None:
    name, chosen = ("ALLSUM_ALGORITHM", settings.algorithm()) if algorithm is None else ("algorithm", algorithm)
    if chosen is not None and (not isinstance(chosen, str) or chosen not in ALGORITHMS):
        raise ValueError(f"{name} is {chosen!r}; expected one of {', '.join(ALGORITHMS)}")
    return chosen
