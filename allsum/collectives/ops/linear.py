"""Matrix products across ranks, with the bits of `kernels.linear(..., segments=)` on one.

A rank computes a float32 sum for each subtree of its runs. Those travel unrounded, and whoever has all of a row's
finishes the tree. On a GPU a large product goes in pieces, each of which travels while another is computed.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from allsum.collectives.ops import steps
from allsum.collectives.ops.steps import Steps
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import World
from allsum.collectives.signature import Signature
from allsum.kernels.operands import AT_LEAST_ONE, Operand, check_linear, divide_up, require_axes, require_one_device
from allsum.kernels.segmented import cpu
from allsum.kernels.segmented.functions import join_subtrees, linear_in, require_runs, suggested_segments
from allsum.kernels.segmented.gpu import left_runs
from allsum.runtime.arrays import Array, require_output, to_device, view
from allsum.runtime.dtypes import FLOAT32
from allsum.runtime.layout import overlaps

Segments = int | tuple[int, ...]

_OUT = 3
_ONE_SHOT_BYTES = 128 << 10  # of all ranks' sums. Up to this every rank finishes every row, which saves a collective
_PIECE_BYTES = 8 << 20
_MOST_PIECES = 4  # more leave less that cannot overlap, and make each product less efficient
_PIECE_COLUMNS = 256  # the widest tile


def plan(cache: PlanCache, arrays: tuple[Array, ...], access: object, name: str, segments: Segments) -> Plan:
    views = {"x": view(arrays[0], "x"), "weight": view(arrays[1], "weight")}
    views |= {} if arrays[2] is None else {"bias": view(arrays[2], "bias")}
    x, weight, *bias = (Operand(key, layout) for key, (_, layout) in views.items())
    require_one_device(x, weight, *bias)
    require_axes(x, 1 if name == "linear_all_reduce" else 2, or_more=True)
    [(shape, dtype)], world = check_linear(x, weight, bias[0] if bias else None), cache.world

    compute: Callable[..., None]
    if name == "all_gather_linear":
        require_runs(x, count := AT_LEAST_ONE.number(segments, "segments"))
        compute, signature = _GatheredProduct(world, count), Signature.of(name, x.shape, dtype, details=(count,))
        shape = shape[0] * world.size, *shape[1:]
    else:
        scatters = name == "linear_reduce_scatter"
        compute = product = _SummedProduct(world, _runs_of_each(segments, world, x.shape[-1]), x.shape[-1], scatters)
        signature = Signature.of(name, shape, dtype, details=(len(bias), *product.agreed))
        if scatters and shape[0] % world.size:
            raise ValueError(f"x has {shape[0]} rows; expected a multiple of the {world.size} ranks")
        shape = (shape[0] // world.size, *shape[1:]) if scatters else shape

    if arrays[_OUT] is None:
        return Plan.allocating(x.layout, {_OUT: shape})
    require_output((out := view(arrays[_OUT], "out"))[1], "out", shape, dtype, x.layout.gpu)
    for key, array in views.items():
        if key != "x" and overlaps(*array, *out):
            raise ValueError(f"out overlaps {key}; expected separate memory")
    if x.layout.gpu is None:
        cpu.load(dtype.numpy)  # now, so that a missing compiler does not fail the communicator

    def run(stream: int | None, arrays: tuple[Array, ...]) -> Array:
        sliceable = [each if each is None else to_device(each, x.layout.device) for each in arrays]
        with Steps(cache, signature, x.layout, stream) as call:
            compute(call, *sliceable)
        return arrays[_OUT]

    return steps.plan(cache, x.layout, run)


def _pieces(call: Steps, length: int, unit: int, nbytes: int) -> list[slice]:
    """Of an axis of what travels. Every rank cuts alike."""
    count = 1 if call.stream is None else min(max(nbytes // _PIECE_BYTES, 1), _MOST_PIECES)
    step = divide_up(max(length, 1), count * unit) * unit
    return [slice(first, min(first + step, length)) for first in range(0, max(length, 1), step)]


def _runs_of_each(segments: Segments, world: World, width: int) -> tuple[int, ...]:
    if isinstance(segments, int):
        runs, rest = divmod(AT_LEAST_ONE.number(segments, "segments"), world.size)
        if rest or width % runs:
            totals = (count * world.size for count in suggested_segments(width, max(runs, 1)))
            raise ValueError(
                f"segments is {segments}, so each of {world.size} ranks would hold part of a run in its width of "
                f"{width}; these would work: {', '.join(map(str, totals))}, or a list of each rank's runs"
            )
        return (runs,) * world.size
    if len(segments) != world.size or min(segments) < 0 or not any(segments):
        raise ValueError(
            f"segments is {list(segments)}; expected {world.size} counts of runs, none negative, not all 0"
        )
    if width % runs if (runs := segments[world.rank]) else width:
        raise ValueError(
            f"segments[{world.rank}] is {runs}, which does not divide the width {width} of x; "
            f"these would: {', '.join(map(str, suggested_segments(width, max(runs, 1))))}"
        )
    return segments


def _subtrees(own: range, tree: range) -> Iterator[int]:
    """The sizes of the fewest subtrees that cover the runs `own`, from left to right."""
    if own.start <= tree.start and tree.stop <= own.stop:
        yield len(tree)
    elif max(own.start, tree.start) < min(own.stop, tree.stop):
        left = left_runs(len(tree))
        yield from _subtrees(own, tree[:left])
        yield from _subtrees(own, tree[left:])


class _GatheredProduct:
    def __init__(self, world: World, segments: int) -> None:
        self._ranks, self._segments = world.size, segments

    def __call__(self, call: Steps, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        pieces = _pieces(call, len(x), 1, self._ranks * call.like.nbytes)
        if call.transport.name == "host" and len(pieces) > 2:  # whose link sets the pace, and idles at each cut
            pieces = [slice(0, pieces[-1].start), pieces[-1]]
        rooms = [
            call.temporary((self._ranks, each.stop - each.start, *x.shape[1:]), call.like.dtype) for each in pieces
        ]
        if len(pieces) == 1:
            call.run("all_gather", x, rooms[0])
            linear_in(self._segments, shape=tuple(out.shape))((rooms[0], weight, bias), (), out, call.stream)
            return
        assert call.stream is not None
        side, by_rank = call.side_stream(), out.reshape(self._ranks, len(x), *out.shape[1:])
        side.order(side.handle, call.stream)
        is_apart, arrived = not overlaps(*view(x, "x"), *view(out, "out")), []  # or else all rows must leave first
        for rows, room in zip(pieces, rooms, strict=True):
            call.run("all_gather", x[rows], room, stream=side.handle)
            side.order(call.stream, side.handle)
            arrived.append((room, by_rank[:, rows]))
            while arrived and (is_apart or rows is pieces[-1]):
                gathered, result = arrived.pop()
                linear_in(self._segments, persistent=False)((gathered, weight, bias), (), result, call.stream)


class _SummedProduct:
    def __init__(self, world: World, runs: tuple[int, ...], width: int, scatters: bool) -> None:
        self._scatters = scatters
        (self._rank, self._ranks), edges = world, list(itertools.accumulate(runs, initial=0))
        self._run_width = width // max(runs[world.rank], 1)
        self._subtrees = [list(_subtrees(range(*own), range(edges[-1]))) for own in itertools.pairwise(edges)]
        is_even = len(set(runs[:-1])) <= 1 and runs[-1] <= runs[0]
        self._is_all_reduce = is_even and all(len(own) == 1 for own in self._subtrees)  # whose tree is then the same
        # A rank without runs cannot know their width.
        self.agreed = self._run_width * all(runs), *(runs if len(set(runs)) > 1 else edges[-1:])

    def __call__(self, call: Steps, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
        rows = math.prod(x.shape[:-1])
        pieces = _pieces(call, len(weight), _PIECE_COLUMNS, rows * len(weight) * FLOAT32.itemsize)
        if len(pieces) == 1:
            self._share(call, call.stream, rows, self._own_sums(call, x, weight, persistent=True), bias, out)()
            return
        assert call.stream is not None
        side, endings = call.side_stream(), []
        for columns in pieces:
            sums = self._own_sums(call, x, weight[columns], persistent=False)
            own_bias = None if bias is None else bias[columns]
            endings.append(self._share(call, side.handle, rows, sums, own_bias, out[..., columns]))
        side.order(call.stream, side.handle)
        for end in endings:  # only now, since `out` may overlap `x`
            end()

    def _own_sums(self, call: Steps, x: Array, weight: Array, persistent: bool) -> Array:
        """A row for each subtree of each row of `x`."""
        own, first, rows = self._subtrees[self._rank], 0, math.prod(x.shape[:-1])
        sums = call.temporary((rows * len(own), len(weight)), FLOAT32)
        for index, runs in enumerate(own):
            columns = slice(first, first := first + runs * self._run_width)
            product = linear_in(runs, rounds=False, persistent=persistent, shape=(rows, len(weight)))
            product((x[..., columns], weight[:, columns], None), (), sums[index :: len(own)], call.stream)
        return sums

    def _share(
        self, call: Steps, stream: int | None, rows: int, sums: Array, bias: Array | None, out: Array
    ) -> Callable[[], None]:
        """Start the sums on their way, on `stream`. What this returns finishes `out`, on the call's own."""
        columns, dtype, shares = sums.shape[1], call.like.dtype, None
        sizes = tuple(itertools.chain(*self._subtrees))
        is_large = rows * columns * len(sizes) * FLOAT32.itemsize > _ONE_SHOT_BYTES
        if self._scatters or (is_large and not self._is_all_reduce):
            edges = [rows * rank // self._ranks for rank in range(self._ranks + 1)]
            shares = tuple(end - first for first, end in itertools.pairwise(edges))
        own_rows = shares[self._rank] if shares else rows

        if self._is_all_reduce:
            name, sizes, sent, received = "reduce_scatter" if shares else "all_reduce", (1,), None, None
            subtrees = [arrived := call.temporary((own_rows, columns), FLOAT32) if shares else sums]
        else:
            name = "all_to_all" if shares else "all_gather"
            sent = shares and tuple(count * len(self._subtrees[self._rank]) for count in shares)
            received = tuple(own_rows * len(own) for own in self._subtrees)
            arrived = call.temporary((sum(received), columns), FLOAT32)
            ends = itertools.pairwise(itertools.accumulate(received, initial=0))
            spans = zip(ends, map(len, self._subtrees), strict=True)
            subtrees = [arrived[first + index : end : count] for (first, end), count in spans for index in range(count)]
        if stream is not None and call.stream is not None and stream != call.stream:
            call.side_stream().order(stream, call.stream)
        call.run(name, sums, arrived, sent, received, stream)

        def end() -> None:
            gathers = shares and not self._scatters
            own = call.temporary((own_rows, columns), dtype) if gathers else out
            join_subtrees(sizes, tuple(own.shape), dtype)((*subtrees, bias), (), own, call.stream)
            if gathers:
                call.run("all_gather", own, out, received=shares)

        return end
