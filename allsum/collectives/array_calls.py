"""The calls on arrays, as users see them. A communicator runs each; a planner only prepares it."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from allsum.collectives.ops import basic, experts, point_to_point, rms_norm
from allsum.collectives.ops.basic import as_counts
from allsum.collectives.ops.experts import Route
from allsum.collectives.ops.point_to_point import Pairs
from allsum.collectives.requests import whole_number
from allsum.runtime.arrays import Array
from allsum.runtime.streams import Stream

Rows = Sequence[int] | None

_basic, _transfers = basic.plan, point_to_point.plan


def _linear(*arguments: Any) -> Any:
    from allsum.collectives.ops import linear  # most jobs would load the kernels for nothing

    return linear.plan(*arguments)


def _segments(segments: Any) -> int | tuple[int, ...]:
    """As part of a plan's key, in which 2.0 would pass for 2."""
    if isinstance(segments, numbers.Integral):
        return int(segments)
    if not hasattr(segments, "__iter__"):
        raise TypeError(f"segments is {segments!r}; expected an integer, or one for each rank")
    return as_counts(segments, "segments") or ()


class ArrayCalls:
    """Arrays are split and joined along axis 0, or `axis`. With `out=None` a result is a new array like `x`.

    `all_reduce`, `reduce` and `broadcast` also take a list, tuple or dict of arrays, or a Python number. With
    `async_op=True` a call returns a `Work` at once, whose `wait` gives the result.
    """

    _run: Callable[..., Any]  # takes a `Call` of plan.py, the stream and the arrays

    def all_reduce(
        self,
        x: Array,
        op: str = "sum",
        *,
        compress: str | None = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Combine every rank's `x`, and return the result on every rank. `compress="int8"` sends fewer bytes."""
        run = self._start if async_op else self._run
        if compress is None:
            return run((_basic, "all_reduce", algorithm, op), stream, x, out)
        return run((_basic, "all_reduce", algorithm, op, None, 0, 0, None, None, compress), stream, x, out)

    def reduce(
        self,
        x: Array,
        op: str = "sum",
        *,
        root: int = 0,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Combine every rank's `x`. Returns the result on `root`, and None elsewhere."""
        run = self._start if async_op else self._run
        return run((_basic, "reduce", algorithm, op, root), stream, x, out)

    def broadcast(
        self,
        x: Array,
        *,
        root: int = 0,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Return the root's `x` on every rank. Elsewhere `x` gives only the shape and dtype."""
        run = self._start if async_op else self._run
        return run((_basic, "broadcast", algorithm, None, root), stream, x, out)

    def all_gather(
        self,
        x: Array,
        *,
        axis: int = 0,
        counts: Rows = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Join every rank's rows in rank order. `counts` lists each rank's rows when they differ."""
        rows = None if counts is None else as_counts(counts, "counts")
        run = self._start if async_op else self._run
        return run((_basic, "all_gather", algorithm, None, None, 0, axis, None, rows), stream, x, out)

    def reduce_scatter(
        self,
        x: Array,
        op: str = "sum",
        *,
        axis: int = 0,
        counts: Rows = None,
        compress: str | None = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Combine every rank's `x`, and return this rank's rows of it: an equal share, or `counts[rank]`."""
        rows = None if counts is None else as_counts(counts, "counts")
        run = self._start if async_op else self._run
        return run((_basic, "reduce_scatter", algorithm, op, None, axis, 0, rows, None, compress), stream, x, out)

    def gather(
        self,
        x: Array,
        *,
        root: int = 0,
        axis: int = 0,
        counts: Rows = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Join every rank's rows in rank order. Returns them on `root`, and None elsewhere."""
        rows = as_counts(counts, "counts")
        run = self._start if async_op else self._run
        return run((_basic, "gather", algorithm, None, root, 0, axis, None, rows), stream, x, out)

    def scatter(
        self,
        x: Array,
        *,
        root: int = 0,
        axis: int = 0,
        counts: Rows = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Return this rank's share of the root's rows. Others pass an `x` of its shape, or None and `out`."""
        rows = as_counts(counts, "counts")
        run = self._start if async_op else self._run
        return run((_basic, "scatter", algorithm, None, root, axis, 0, rows), stream, x, out)

    def all_to_all(
        self,
        x: Array,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        send_counts: Rows = None,
        recv_counts: Rows = None,
        algorithm: str | None = None,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Send each rank one piece of `x` along `split_axis`, and join the pieces from all along `concat_axis`.

        Pieces are equal, or have `send_counts` rows. If `recv_counts` is then missing, on every rank, the ranks first
        exchange their counts on the host.
        """
        call = _basic, "all_to_all", algorithm, None, None, split_axis, concat_axis
        run = self._start if async_op else self._run
        if send_counts is None and recv_counts is None:
            return run(call, stream, x, out)
        sent, received = as_counts(send_counts, "send_counts"), as_counts(recv_counts, "recv_counts")
        if sent is not None and received is None:
            received = self._exchange_counts(call, x, sent)
        return run((*call, sent, received), stream, x, out)

    def all_reduce_rms_norm(
        self,
        x: Array,
        residual: Array,
        weight: Array,
        eps: float = 1e-6,
        *,
        out: Any = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Any:
        """`(normed, total)`, with the bits of `kernels.add_rms_norm(self.all_reduce(x), residual, weight, eps)`."""
        run = self._start if async_op else self._run
        return run((rms_norm.plan, eps), stream, x, residual, weight, *rms_norm.outputs(out))

    def linear_all_reduce(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        segments: int | Sequence[int],
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """`kernels.linear` of every rank's columns of `x` and `weight` joined, with its bits on any number of ranks.

        `segments` is the total of the runs, shared evenly, or each rank's number. Every rank passes the whole bias.
        """
        run = self._start if async_op else self._run
        return run((_linear, "linear_all_reduce", _segments(segments)), stream, x, weight, bias, out)

    def linear_reduce_scatter(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        segments: int | Sequence[int],
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """This rank's equal share of the rows of `linear_all_reduce`."""
        run = self._start if async_op else self._run
        return run((_linear, "linear_reduce_scatter", _segments(segments)), stream, x, weight, bias, out)

    def all_gather_linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        segments: int = 1,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """`kernels.linear(self.all_gather(x), weight, bias, segments=segments)`. Each rank has its own weight."""
        run = self._start if async_op else self._run
        return run((_linear, "all_gather_linear", whole_number(segments, "segments")), stream, x, weight, bias, out)

    def dispatch(
        self,
        x: Any,
        expert_ids: Array,
        num_experts: int,
        *,
        max_tokens: int | None = None,
        placement: Sequence[int] | None = None,
        out: Any = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Any:
        """Send each row of `x` to the ranks of the experts in its row of `expert_ids`, and return `(rows, route)`.

        `rows` has one for each entry that names an expert of this rank: by expert, then source rank, then position.
        With `max_tokens` it has room for the worst case. `placement` lists each expert's rank.
        """
        limit = None if max_tokens is None else whole_number(max_tokens, "max_tokens")
        call = experts.plan_dispatch, whole_number(num_experts, "num_experts"), limit, experts.as_placement(placement)
        run = self._start if async_op else self._run
        return run(call, stream, *experts.parts_of(x, "x"), expert_ids, *experts.parts_of(out, "out"))

    def combine(
        self,
        expert_outputs: Array,
        route: Route,
        weights: Array | None = None,
        *,
        out: Array = None,
        stream: Stream = None,
        async_op: bool = False,
    ) -> Array:
        """Send a row for each of `dispatch`'s back, and sum each token's, times `weights`, in the order of its ids."""
        if not isinstance(route, Route):
            raise TypeError(f"route is a {type(route).__name__}; expected the second result of dispatch")
        run = self._start if async_op else self._run
        return run((experts.plan_combine, *route.options), stream, expert_outputs, weights, out, *route.arrays)

    def send(self, x: Array, dst: int, *, stream: Stream = None, async_op: bool = False) -> Any:
        """Send `x` to rank `dst`. Messages between two ranks stay in order. A send may wait for its `recv`."""
        run = self._start if async_op else self._run
        return run((_transfers, (dst,), ()), stream, x)

    def recv(self, out: Array, src: int, *, stream: Stream = None, async_op: bool = False) -> Array:
        """Fill `out` with the next message from rank `src`, and return it."""
        run = self._start if async_op else self._run
        return run((_transfers, (), (src,)), stream, out)

    def sendrecv(
        self, x: Array, dst: int, out: Array, src: int, *, stream: Stream = None, async_op: bool = False
    ) -> Array:
        """Send and receive at once, so that a ring of these cannot deadlock. Returns `out`."""
        run = self._start if async_op else self._run
        return run((_transfers, (dst,), (src,)), stream, x, out)

    def exchange(self, sends: Pairs, recvs: Pairs, *, stream: Stream = None, async_op: bool = False) -> Any:
        """Carry out lists of `(array, rank)` that all progress together, at any size."""
        sent, destinations = point_to_point.unzip(sends, "sends")
        received, sources = point_to_point.unzip(recvs, "recvs")
        run = self._start if async_op else self._run
        return run((_transfers, destinations, sources, True), stream, *sent, *received)

    def _start(self, call: tuple[Any, ...], stream: Stream, *arrays: Array) -> Any:
        raise NotImplementedError

    def _exchange_counts(self, call: tuple[Any, ...], x: Array, sent: tuple[int, ...]) -> tuple[int, ...]:
        raise NotImplementedError
