"""Matrix products across ranks, with the bits of `kernels.linear(..., segments=)` on one.

A rank computes a float32 sum for each subtree of its runs. Those travel unrounded, and whoever has all of a row's
finishes the tree.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from allsum.collectives.ops import steps
from allsum.collectives.ops.steps import Steps
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import World
from allsum.collectives.signature import Signature
from allsum.kernels.host import Block, as_matrices
from allsum.kernels.operands import AT_LEAST_ONE, Operand, check_linear, require_axes, require_one_device
from allsum.kernels.segmented import cpu
from allsum.kernels.segmented.functions import require_runs, suggested_segments
from allsum.runtime.arrays import Array, as_numpy, require_output, view
from allsum.runtime.layout import overlaps

Segments = int | tuple[int, ...]

_OUT = 3
_ONE_SHOT_BYTES = 128 << 10  # of all ranks' sums. Up to this every rank finishes every row, which saves a collective


def plan(cache: PlanCache, arrays: tuple[Array, ...], access: object, name: str, segments: Segments) -> Plan:
    views = {"x": view(arrays[0], "x"), "weight": view(arrays[1], "weight")}
    views |= {} if arrays[2] is None else {"bias": view(arrays[2], "bias")}
    x, weight, *bias = (Operand(key, layout) for key, (_, layout) in views.items())
    require_one_device(x, weight, *bias)
    steps.require_host(x.layout, name)
    require_axes(x, 1 if name == "linear_all_reduce" else 2, or_more=True)
    [(shape, dtype)], world = check_linear(x, weight, bias[0] if bias else None), cache.world

    compute: Callable[..., None]
    if name == "all_gather_linear":
        require_runs(x, count := AT_LEAST_ONE.number(segments, "segments"))
        compute, signature = _GatheredProduct(world, count), Signature.of(name, x.shape, dtype, details=(count,))
        shape = shape[0] * world.size, *shape[1:]
    else:
        product = _SummedProduct(world, _runs_of_each(segments, world, x.shape[-1]), x.shape[-1])
        compute, signature = product.all_reduce, Signature.of(name, shape, dtype, details=(len(bias), *product.agreed))
        if name == "linear_reduce_scatter":
            if shape[0] % world.size:
                raise ValueError(f"x has {shape[0]} rows; expected a multiple of the {world.size} ranks")
            compute, shape = product.reduce_scatter, (shape[0] // world.size, *shape[1:])

    if arrays[_OUT] is None:
        return Plan.allocating(x.layout, {_OUT: shape})
    require_output((out := view(arrays[_OUT], "out"))[1], "out", shape, dtype, None)
    for key, array in views.items():
        if key != "x" and overlaps(*array, *out):
            raise ValueError(f"out overlaps {key}; expected separate memory")
    cpu.load(dtype.numpy)  # now, so that a missing compiler does not fail the communicator

    def run(inputs: Array, weight: Array, bias: Array, out: Array) -> Array:
        with Steps(cache, signature, x.layout) as call, as_matrices(as_numpy(inputs), as_numpy(out)) as (rows, result):
            compute(call, rows, as_numpy(weight), None if bias is None else as_numpy(bias), result)
        return out

    return steps.plan(cache, x.layout, run)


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
        left = 1 << (len(tree) - 1).bit_length() - 1
        yield from _subtrees(own, tree[:left])
        yield from _subtrees(own, tree[left:])


class _GatheredProduct:
    def __init__(self, world: World, segments: int) -> None:
        self._ranks, self._segments = world.size, segments

    def __call__(self, call: Steps, x: Block, weight: Block, bias: Block | None, out: Block) -> None:
        call.run("all_gather", x, rows := np.empty((self._ranks * len(x), x.shape[1]), x.dtype))
        cpu.multiply(rows, weight, bias, out, self._segments)


class _SummedProduct:
    def __init__(self, world: World, runs: tuple[int, ...], width: int) -> None:
        (self._rank, self._ranks), edges = world, list(itertools.accumulate(runs, initial=0))
        self._run_width = width // max(runs[world.rank], 1)
        self._subtrees = [list(_subtrees(range(*own), range(edges[-1]))) for own in itertools.pairwise(edges)]
        is_even = len(set(runs[:-1])) <= 1 and runs[-1] <= runs[0]
        self._is_all_reduce = is_even and all(len(own) == 1 for own in self._subtrees)  # whose tree is then the same
        # A rank without runs cannot know their width.
        self.agreed = self._run_width * all(runs), *(runs if len(set(runs)) > 1 else edges[-1:])

    def all_reduce(self, call: Steps, x: Block, weight: Block, bias: Block | None, out: Block) -> None:
        sums, rows = self._own_sums(x, weight), len(x)
        if self._is_all_reduce:
            call.run("all_reduce", sums, sums)
            cpu.combine([(sums, 1)], bias, out)
        elif out.size * sum(map(len, self._subtrees)) * sums.itemsize <= _ONE_SHOT_BYTES:
            self._finish(call, "all_gather", sums, None, bias, out)
        else:
            edges = [rows * rank // self._ranks for rank in range(self._ranks + 1)]
            shares = tuple(end - first for first, end in itertools.pairwise(edges))
            own = np.empty((shares[self._rank], out.shape[1]), out.dtype)
            self._finish(call, "all_to_all", sums, shares, bias, own)
            call.run("all_gather", own, out, received=shares)

    def reduce_scatter(self, call: Steps, x: Block, weight: Block, bias: Block | None, out: Block) -> None:
        sums = self._own_sums(x, weight)
        if self._is_all_reduce:
            call.run("reduce_scatter", sums, totals := np.empty(out.shape, np.float32))
            cpu.combine([(totals, 1)], bias, out)
        else:
            self._finish(call, "all_to_all", sums, (len(out),) * self._ranks, bias, out)

    def _own_sums(self, x: Block, weight: Block) -> Block:
        """A row for each subtree of each row of `x`."""
        own, first = self._subtrees[self._rank], 0
        sums = np.empty((len(x) * len(own), len(weight)), np.float32)
        for index, runs in enumerate(own):
            columns = slice(first, first := first + runs * self._run_width)
            cpu.multiply(x[:, columns], weight[:, columns], None, sums[index :: len(own)], runs)
        return sums

    def _finish(
        self, call: Steps, name: str, sums: Block, shares: tuple[int, ...] | None, bias: Block | None, out: Block
    ) -> None:
        """Send each rank its share of the rows, or all of them, and finish this rank's in `out`."""
        sent = shares and tuple(rows * len(self._subtrees[self._rank]) for rows in shares)
        received = tuple(len(out) * len(own) for own in self._subtrees)
        call.run(name, sums, arrived := np.empty((sum(received), out.shape[1]), np.float32), sent, received)
        ends = itertools.pairwise(itertools.accumulate(received, initial=0))
        subtrees = [
            (arrived[first + index : end : len(own)], runs)
            for (first, end), own in zip(ends, self._subtrees, strict=True)
            for index, runs in enumerate(own)
        ]
        cpu.combine(subtrees, bias, out)
