"""The eight collectives of `PATTERNS`. Their traits say all that differs between them."""

import dataclasses
import itertools
import math
import operator
from typing import Any

from allsum import settings
from allsum.collectives.ops import int8_between_machines
from allsum.collectives.plan import AnyLength, Plan, PlanCache
from allsum.collectives.requests import (
    INT8_BLOCK_LENGTH,
    NOTHING,
    PATTERNS,
    Access,
    Columns,
    Pattern,
    Request,
    Span,
    World,
    whole_number,
)
from allsum.collectives.signature import ALGORITHMS, COMPRESSIONS, NO_ROOT, OPS, Signature
from allsum.collectives.transports.peer import PeerMemoryTransport
from allsum.runtime.arrays import Array, View, require_output, view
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


def plan(cache: PlanCache, arrays: tuple[Array, Array], access: tuple[int, int], name: str, *options: Any) -> Plan:
    """`options` are those of `Collective`."""
    world, (x, out) = cache.world, arrays
    source = None if x is None and out is not None and name == "scatter" else view(x, "x")
    target = None if out is None else view(out, "out")
    collective = Collective(world, PATTERNS[name], *options)
    if source is None:
        assert target
        source = target  # never read
        request = collective.request_for_result(target[1])
    else:
        request = collective.request(source[1])
    ratios = {"splits": world.size**collective.pattern.splits, "joins": world.size**collective.pattern.joins}
    transport = cache.transport_for(source[1], "out" if x is None else "x")

    if request.result_shape is None:
        cut = collective.cut_input(source)
        prepared = transport.collective(request, cut, cut, Access.PRIVATE, (0, 0))  # the output is never written
    elif target is None:
        return Plan.allocating(source[1], {1: request.result_shape}, AnyLength(**ratios) if request.scales else None)
    else:
        operands = collective.cut_operands(request, source, target)
        if request.signature.compress and not isinstance(transport, PeerMemoryTransport):
            nothing = collective.request_for_all(_reshaped(source[1], (0,), (1,)), request.signature)
            comparison = transport.collective(nothing, source, source, Access.PRIVATE, (0, 0))
            whole = int8_between_machines.Operands(source, target, collective.own_columns(source[1]))
            prepared = int8_between_machines.plan(cache, collective.op, comparison, [whole])
        else:
            if collective.splits_a_block(source[1]):
                whole_sum, operands = collective.request_for_all(source[1], request.signature), (source, target)
                request = dataclasses.replace(whole_sum, kept=collective.own_columns(source[1]))
            prepared = transport.collective(request, *operands, Access.of_call(*access), (int(x is None), 1))
        prepared = dataclasses.replace(prepared, outputs=(1,))
    any_length = prepared.any_length and dataclasses.replace(prepared.any_length, **ratios)
    return dataclasses.replace(prepared, any_length=any_length)


@dataclasses.dataclass
class Collective:
    """One call's options. A rank's piece of an array is `counts[rank]` rows along an axis, or an equal share."""

    world: World
    pattern: Pattern
    algorithm: Any = None
    op: Any = None
    root: Any = None
    split_axis: Any = 0
    concat_axis: Any = 0
    split_counts: Counts = None
    concat_counts: Counts = None
    compress: Any = None

    def request(self, x: Layout) -> Request:
        return self._request(x.shape, x)

    def request_for_result(self, out: Layout) -> Request:
        """A scatter on a rank that passed no `x`."""
        if self.world.peer(self.root, "root") == self.world.rank:
            raise ValueError(f"x is None on the root, rank {self.root}; expected the array to scatter")
        shape = out.shape or (1,)
        axis = _axis(self.split_axis, "axis", shape)
        rows = shape[axis] * self.world.size if self.split_counts is None else sum(self.split_counts)
        return dataclasses.replace(self._request(_with_length(shape, axis, rows), out), scales=False)

    def cut_input(self, x: View) -> View:
        """`x` with its elements in the order of the request's spans."""
        if self.pattern.splits:
            return self._in_pieces(x, self.split_axis)
        return _axis_first(x, self.concat_axis) if self._has_counts else x

    def cut_operands(self, request: Request, x: View, out: View) -> tuple[View, View]:
        """Refuse an `out` that does not fit the result, or that would overwrite input before it is read."""
        assert request.result_shape is not None
        one_row = out[1].shape == () and request.result_shape == (1,)
        require_output(out[1], "out", () if one_row else request.result_shape, request.dtype, x[1].gpu)
        if self.pattern.joins:
            out = self._in_pieces(out, self.concat_axis)
        elif self._has_counts:
            out = _axis_first(out, self.split_axis)
        if not any(span.nbytes for span in request.sends):
            return x, out
        if overlaps(*(x := self.cut_input(x)), *out) and not self._is_in_place(request, x, out):
            raise ValueError(
                "out overlaps x; expected separate memory, x itself, or this rank's own rows of the larger one"
            )
        return x, out

    def request_for_all(self, x: Layout, signature: Signature) -> Request:
        """An all-reduce that stands in for this call."""
        request = Collective(self.world, PATTERNS["all_reduce"], op=self.op).request(x)
        return dataclasses.replace(request, signature=signature, scales=False)

    def splits_a_block(self, x: Layout) -> bool:
        """Whether a compressed block spans two pieces. Each rank then gets the whole sum, and keeps its own rows."""
        if not (self.compress and self.own_columns(x)):
            return False
        inner, starts = self._starts(x)
        cuts = starts[:-1] if self.split_axis == 0 else [inner] if self._has_counts else starts
        return math.gcd(*cuts) % INT8_BLOCK_LENGTH > 0

    def own_columns(self, x: Layout) -> Columns | None:
        if not (self.pattern.splits and x.size):
            return None
        starts = [start * x.dtype.itemsize for start in self._starts(x)[1]]
        first, end = starts[self.world.rank :][:2]
        return Columns(starts[-1], first, end - first)

    def _starts(self, x: Layout) -> tuple[int, list[int]]:
        """The elements of a row, and where among all the rows each piece starts and the last ends."""
        length, *inner = (x.shape or (1,))[self.split_axis :]
        rows = _split(length, self.split_counts, "counts", self.world.size)
        return math.prod(inner), [math.prod(inner) * row for row in itertools.accumulate(rows, initial=0)]

    def _request(self, input_shape: Shape, like: Layout) -> Request:
        pattern, (rank, size), dtype = self.pattern, self.world, like.dtype
        root = self.world.peer(self.root, "root") if pattern.is_rooted else NO_ROOT
        shape = input_shape if pattern.is_whole else input_shape or (1,)  # a 0-d array counts as one row
        by_rows = (self.split_axis, self.concat_axis, self.split_counts, self.concat_counts) == (0, 0, None, None)
        sent, received, result_shape, agreed_shape = self._piece_shapes(shape)
        outgoing, incoming = _spans(sent, dtype.itemsize, size), _spans(received, dtype.itemsize, size)
        senders = [root] if pattern.from_root else range(size)
        receivers = [root] if pattern.to_root else range(size)

        def only(spans: tuple[Span, ...], ours: Any, theirs: Any) -> tuple[Span, ...]:
            return tuple(span if rank in ours and peer in theirs else NOTHING for peer, span in enumerate(spans))

        private = pattern.splits and pattern.joins and self._has_counts
        signature = Signature.of(
            f"{pattern.name} with counts" if private else pattern.name,
            agreed_shape,
            dtype,
            op=checked_op(self.op, like) if pattern.reduces else None,
            algorithm=checked_algorithm(self.algorithm),
            root=root,
            details=self._details(),
            compress=checked_compress(self.compress, self.op, like),
        )
        by_rows = by_rows and not (self.compress and pattern.splits)  # where blocks fall depends on the length
        sizes = [span.nbytes for span in (outgoing if pattern.splits else incoming)]
        return Request(
            pattern,
            signature,
            dtype,
            result_shape if rank in receivers else None,
            only(outgoing, senders, receivers),
            only(incoming, receivers, senders),
            message_bytes=sizes[0] if pattern.is_whole else sum(sizes),
            longest_bytes=max(sizes),
            has_private_counts=private,
            scales=by_rows and bool(input_shape and like.size) and signature.checksum is None,
        )

    def _piece_shapes(self, shape: Shape) -> tuple[list[Shape], list[Shape], Shape, Shape]:
        """Of the pieces sent and received, of the result, and the shape that all ranks agree on."""
        pattern, (rank, size) = self.pattern, self.world
        both = pattern.splits and pattern.joins
        sent, agreed = [shape], shape
        if pattern.splits:
            axis = self.split_axis = _axis(self.split_axis, "split_axis" if both else "axis", shape)
            rows = _split(shape[axis], self.split_counts, "send_counts" if both else "counts", size)
            sent = [_with_length(shape, axis, count) for count in rows]
        own = sent[rank if pattern.splits else 0]
        if not pattern.joins:
            return sent, [own], own, agreed

        axis = self.concat_axis = _axis(self.concat_axis, "concat_axis" if both else "axis", shape)
        rows = (own[axis],) * size
        if self.concat_counts is not None:
            rows = _checked_counts(self.concat_counts, "recv_counts" if both else "counts", size)
            if both and axis != self.split_axis:
                raise ValueError(f"split_axis is {self.split_axis} and concat_axis is {axis}; counts need one axis")
            if not both and rows[rank] != own[axis]:
                raise ValueError(f"counts[{rank}] is {rows[rank]}; expected the {own[axis]} rows of x")
            if both:
                agreed = *shape[:axis], *shape[axis + 1 :]
            elif len(set(rows)) > 1:
                agreed = _with_length(shape, axis, sum(rows))
        return sent, [_with_length(own, axis, count) for count in rows], _with_length(own, axis, sum(rows)), agreed

    @property
    def _has_counts(self) -> bool:
        """Equal counts are as good as none, unless each rank has counts of its own."""
        counts = self.concat_counts or self.split_counts or ()
        return self.concat_counts is not None if self.pattern.splits and self.pattern.joins else len(set(counts)) > 1

    def _details(self) -> tuple[int, ...]:
        if self.pattern.splits and self.pattern.joins:
            details: tuple[int, ...] = self.split_axis, self.concat_axis
        else:
            counts = self.concat_counts or self.split_counts or ()
            details = self.split_axis or self.concat_axis, *(counts if self._has_counts else ())
        return details if any(details) else ()

    def _in_pieces(self, array: View, axis: int) -> View:
        """The array with one piece after another. Equal pieces keep the order of their axes."""
        pointer, layout = array
        if axis == 0 or self._has_counts:
            return _axis_first(array, axis)
        rows = layout.shape[axis] // self.world.size
        shape = self.world.size, *_with_length(layout.shape, axis, rows)
        return pointer, _reshaped(layout, shape, (rows * layout.byte_strides[axis], *layout.byte_strides))

    def _is_in_place(self, request: Request, x: View, out: View) -> bool:
        if request.has_private_counts:
            return same_elements(*x, *out) and request.sends == request.receives
        if self.pattern.splits == self.pattern.joins or x[1].repeats_elements():
            return same_elements(*x, *out)
        rank = self.world.rank
        return same_elements(*_part(x, request.sends[rank]), *_part(out, request.receives[rank]))


def as_counts(counts: Any, name: str, expected: str = "one integer for each rank") -> Counts:
    """Any sequence or array of integers as a tuple, which can be part of a plan's key."""
    if counts is None:
        return None
    try:
        return tuple(map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts))
    except TypeError:
        raise TypeError(f"{name} is {counts!r}; expected {expected}") from None


def checked_op(op: Any, x: Layout) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPS)}")
    if x.dtype.kind not in _OPS_BY_KIND:
        raise TypeError(f"x has dtype {x.dtype}; a reduction expects a float, integer, bool or complex dtype")
    if op not in _OPS_BY_KIND[x.dtype.kind]:
        raise TypeError(f"op is {op!r} and x has dtype {x.dtype}; expected {', '.join(_OPS_BY_KIND[x.dtype.kind])}")
    return op


def checked_compress(compress: Any, op: Any, x: Layout) -> str | None:
    if compress is None:
        return None
    if not isinstance(compress, str) or compress not in COMPRESSIONS:
        raise ValueError(f"compress is {compress!r}; expected None or {COMPRESSIONS[0]!r}")
    if op not in ("sum", "avg"):
        raise ValueError(f"compress is {compress!r} and op is {op!r}; only sum and avg can be compressed")
    if x.dtype.kind != "float":
        raise TypeError(f"compress is {compress!r} and x has dtype {x.dtype}; only floats can be compressed")
    return compress


def checked_algorithm(algorithm: Any) -> str | None:
    name, chosen = ("ALLSUM_ALGORITHM", settings.algorithm()) if algorithm is None else ("algorithm", algorithm)
    if chosen is not None and (not isinstance(chosen, str) or chosen not in ALGORITHMS):
        raise ValueError(f"{name} is {chosen!r}; expected one of {', '.join(ALGORITHMS)}")
    return chosen


def _axis(axis: Any, name: str, shape: Shape) -> int:
    if not -len(shape) <= (index := whole_number(axis, name)) < len(shape):
        raise ValueError(f"{name} is {index}; expected an axis of the shape {shape}")
    return index % len(shape)


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _checked_counts(counts: tuple[int, ...], name: str, size: int) -> tuple[int, ...]:
    if len(counts) != size or min(counts) < 0:
        raise ValueError(f"{name} is {list(counts)}; expected {size} counts of rows, none negative")
    return counts


def _split(rows: int, counts: Counts, name: str, size: int) -> tuple[int, ...]:
    if counts is None:
        if rows % size:
            raise ValueError(f"x has {rows} rows, which do not divide among {size} ranks")
        return (rows // size,) * size
    if sum(_checked_counts(counts, name, size)) != rows:
        raise ValueError(f"{name} is {list(counts)}, which adds up to {sum(counts)}; expected the {rows} rows of x")
    return counts


def _spans(pieces: list[Shape], itemsize: int, size: int) -> tuple[Span, ...]:
    """One for each rank. A single piece is every rank's."""
    sizes = [math.prod(shape) * itemsize for shape in pieces]
    return tuple(map(Span, itertools.accumulate(sizes, initial=0), sizes)) * (size // len(pieces))


def _reshaped(layout: Layout, shape: Shape, byte_strides: Shape) -> Layout:
    return Layout(shape, byte_strides, layout.dtype, layout.gpu, layout.library, layout.writable)


def _axis_first(array: View, axis: int) -> View:
    pointer, layout = array
    if axis == 0:
        return array
    shape, strides = ((each[axis], *each[:axis], *each[axis + 1 :]) for each in (layout.shape, layout.byte_strides))
    return pointer, _reshaped(layout, shape, strides)


def _part(array: View, span: Span) -> View:
    """The whole rows that `span` covers."""
    pointer, layout = array
    if span.nbytes == layout.nbytes:
        return array
    row_bytes = layout.nbytes // layout.shape[0]
    shape = _with_length(layout.shape, 0, span.nbytes // row_bytes)
    return pointer + span.offset // row_bytes * layout.byte_strides[0], _reshaped(layout, shape, layout.byte_strides)
