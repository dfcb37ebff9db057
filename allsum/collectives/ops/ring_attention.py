"""Attention over a sequence that is split across ranks.

In step s, a rank's queries meet the keys and values of the rank s places before it on the ring, while those of the next
step arrive on another stream. They come straight from their owner. So a block that the mask hides does not travel, and
a gradient goes home in one hop, to be summed there in float32.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from allsum.collectives.health.wording import for_members, mismatch
from allsum.collectives.ops.steps import SideStream
from allsum.collectives.requests import whole_number
from allsum.kernels import FlashAttentionConfig, FmhaProblem, flash_attention, flash_attention_backward, merge_attention
from allsum.kernels.attention.config import band, resolve_config
from allsum.runtime.arrays import Array, new_array, require_output, to_device, view
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import FLOAT32, DType
from allsum.runtime.libraries import Shape
from allsum.runtime.streams import Stream, stream_handle

Pairs = list[tuple[Array, int]]


class Communicator(Protocol):
    """What the ring uses of one."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def world_ranks(self) -> list[int]: ...
    def all_gather_object(self, obj: Any) -> list[Any]: ...
    def exchange(self, sends: Pairs, recvs: Pairs, *, stream: Stream = None) -> Any: ...


def ring_attention(
    comm: Communicator,
    q: Array,
    k: Array,
    v: Array,
    config: FlashAttentionConfig | None = None,
    *,
    zigzag: bool = False,
    bias: Array | None = None,
    seed: int | None = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Stream = None,
    **options: Any,
) -> Any:
    """Collective: this rank's rows of `flash_attention` over the whole sequence, given its rows of `q`, `k` and `v`.

    Ranks hold equal parts of the sequence, in rank order. With `zigzag`, it is cut into `2 * size` parts, and rank `r`
    holds part `r` and then part `2 * size - 1 - r`, which gives every rank the same causal work. `bias` broadcasts to
    `[batch, heads, this rank's queries, all keys in sequence order]`.
    """
    ring = _Ring(comm, q, k, v, resolve_config(config, options), zigzag, bias, seed, stream)
    targets = ring.targets(out, ring.results[: 1 + bool(return_lse)])
    with ring.running("ring_attention"):
        results = ring.forward()
        return ring.deliver(results, targets)


def ring_attention_backward(
    comm: Communicator,
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    config: FlashAttentionConfig | None = None,
    *,
    zigzag: bool = False,
    output: Array | None = None,
    lse: Array | None = None,
    deterministic: bool = False,
    bias: Array | None = None,
    seed: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
    stream: Stream = None,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """Collective: this rank's `(dq, dk, dv)`. The forward call is repeated unless its `output` and `lse` are given."""
    ring = _Ring(comm, q, k, v, resolve_config(config, options), zigzag, bias, seed, stream)
    FmhaProblem.from_invocation(q, k, v, grad_out=grad_out, output=output, lse=lse)
    targets = ring.targets(out, [(x.shape, ring.layout.dtype) for x in (ring.q, *ring.keys)])
    repeat = output is None or lse is None
    with ring.running(f"ring_attention_backward {'without' if repeat else 'with'} output and lse"):
        if repeat:
            output, lse = ring.deliver(ring.forward(), ring.targets(None, ring.results))
        saved = ring.adopt(grad_out, "grad_out"), ring.adopt(output, "output"), ring.adopt(lse, "lse")
        return ring.deliver(ring.backward(*saved, deterministic), targets)


class _Block(NamedTuple):
    """As many queries of one rank as keys of another, of which the mask lets some pairs meet."""

    rows: slice
    columns: slice
    first_query: int  # in the whole sequence
    first_key: int
    left: int  # how many keys a query sees on each side of the block's diagonal
    right: int


class _Ring:
    """One checked call."""

    def __init__(
        self,
        comm: Communicator,
        q: Array,
        k: Array,
        v: Array,
        config: FlashAttentionConfig,
        zigzag: bool,
        bias: Array | None,
        seed: int | None,
        stream: Stream,
    ) -> None:
        self.comm, self.config, self.zigzag = comm, config, bool(zigzag)
        self.seed = None if seed is None else whole_number(seed, "seed")
        if config.invariant:
            raise ValueError("invariant is True, and a ring's bits depend on the number of ranks; expected False")
        problem = FmhaProblem.from_invocation(q, k, v, config, seed=self.seed)
        self.layout, self.length = view(q, "q")[1], problem.seqlen_q
        if problem.data_type == "fp8":
            raise TypeError(f"q has dtype {self.layout.dtype}; expected float16, bfloat16 or float32")
        if problem.seqlen_k != self.length or (zigzag and self.length % 2):
            lengths = f"q has {self.length} tokens and k has {problem.seqlen_k}"
            raise ValueError(f"{lengths}; expected the same {'even ' * self.zigzag}number")
        if self.layout.device not in ("cpu", comm.device):
            raise ValueError(f"q is on {self.layout.device}; this communicator is on {comm.device}")
        self.q, self.keys = self.adopt(q, "q"), (self.adopt(k, "k"), self.adopt(v, "v"))
        rows = self.layout.shape[:3]
        self.results = [((*rows, problem.hdim_v), self.layout.dtype), (rows, FLOAT32)]
        self.bias = None if bias is None else self._checked_bias(bias, (*rows, self.length * comm.size))
        self.stream = None if self.layout.gpu is None else stream_handle(stream, self.layout)
        self.total = self.length * comm.size
        self.left, self.right = band(config)

    def adopt(self, x: Array, name: str) -> Array:
        """`x` as an array that can be sliced."""
        if (layout := view(x, name)[1]).gpu != self.layout.gpu:
            raise ValueError(f"{name} is on {layout.device}; expected {self.layout.device}, as q is")
        return to_device(x, layout.device)

    def _checked_bias(self, bias: Array, full: Shape) -> Array:
        bias = self.adopt(bias, "bias")
        shape = tuple(bias.shape)
        if len(shape) > 4 or any(n not in (1, whole) for n, whole in zip(shape[::-1], full[::-1], strict=False)):
            raise ValueError(f"bias has shape {shape}; expected one that broadcasts to {full}")
        bias = bias[(None,) * (4 - len(shape)) + (...,)]
        FmhaProblem.from_invocation(self.q, *self.keys, bias=bias[..., : self.length])  # checks its dtype
        return bias

    def targets(self, out: Any, results: list[tuple[Shape, DType]]) -> list[tuple[Array, Shape, DType]]:
        given = [None] * len(results) if out is None else [out] if len(results) == 1 else out
        if not isinstance(given, tuple | list) or len(given) != len(results):
            raise TypeError(f"out is a {type(out).__name__}; expected a tuple of {len(results)} arrays")
        for array, (shape, dtype) in zip(given, results, strict=True):
            if array is not None:
                require_output(view(array, "out")[1], "out", tuple(shape), dtype, self.layout.gpu)
        return [(array, *result) for array, result in zip(given, results, strict=True)]

    def deliver(self, sums: list[Array], targets: list[tuple[Array, Shape, DType]]) -> Any:
        """Round each sum, once."""
        results = []
        for total, (array, _, dtype) in zip(sums, targets, strict=False):
            if array is not None:
                self.adopt(array, "out")[...] = total
            results.append(self._converted(total, dtype) if array is None else array)
        return results[0] if len(results) == 1 else tuple(results)

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Ranks that disagreed would each wait for other transfers, or else silently mask differently."""
        shapes = ", ".join(str(tuple(x.shape)) for x in (self.q, *self.keys))
        fields = dataclasses.asdict(self.config) | {"zigzag": self.zigzag, "bias": self.bias is not None}
        usual = dataclasses.asdict(FlashAttentionConfig()) | {"zigzag": False, "bias": False}
        options = "".join(f", {field}={value}" for field, value in fields.items() if value != usual[field])
        calls = self.comm.all_gather_object(f"{name}, {self.layout.dtype} {shapes}{options}")
        if len(set(calls)) > 1:
            members = self.comm.world_ranks
            raise for_members(mismatch(dict(zip(members, calls, strict=True)), name), members)
        with self.layout.library.on_stream(self.layout.gpu, self.stream):
            yield

    def forward(self) -> list[Array]:
        """The output and the log-sum-exp, both in float32."""
        output, lse = (
            self._filled(shape, value) for (shape, _), value in zip(self.results, (0, -float("inf")), strict=True)
        )
        keys: tuple[Array, ...] = self.keys
        for step in range(self.comm.size):
            upcoming, sends, recvs = self._fetch(step + 1)
            with self._beside(sends, recvs):
                for block in self._blocks(self.comm.rank, self._before(step)):
                    part, part_lse = flash_attention(
                        *self._operands(block, keys), return_lse=True, **self._options(block)
                    )
                    so_far = output[:, :, block.rows], lse[:, :, block.rows]
                    merge_attention([so_far[0], self._converted(part, FLOAT32)], [so_far[1], part_lse], out=so_far)
            keys = upcoming
        return [output, lse]

    def backward(self, grad_out: Array, output: Array, lse: Array, deterministic: bool) -> list[Array]:
        """The three gradients, in float32. Those of a step's keys travel home during the next step."""
        rank, size = self.comm.rank, self.comm.size
        dq, *dkeys = (self._filled(x.shape, 0) for x in (self.q, *self.keys))
        keys: tuple[Array, ...] = self.keys
        owed: Pairs = []
        for step in range(size + 1):
            upcoming, sends, recvs = self._fetch(step + 1)
            debtor = self._before(1 - step)
            arrivals = [(block, self._like_keys(block.columns)) for block in self._blocks(debtor, rank) if step > 1]
            sends, owed = sends + owed, []
            with self._beside(sends, recvs + [(grad, debtor) for _, grads in arrivals for grad in grads]):
                for block in self._blocks(rank, self._before(step)) if step < size else ():
                    rows = (slice(None), slice(None), block.rows)
                    options = {"output": output[rows], "lse": lse[rows], "deterministic": deterministic}
                    options |= self._options(block)
                    part, *grads = flash_attention_backward(grad_out[rows], *self._operands(block, keys), **options)
                    _accumulate(dq, block.rows, part)
                    if step:
                        owed += [(grad, self._before(step)) for grad in grads]
                    else:
                        arrivals.append((block, tuple(grads)))
            for block, arrived in arrivals:
                for total, grad in zip(dkeys, arrived, strict=True):
                    _accumulate(total, block.columns, grad)
            keys = upcoming
        return [dq, *dkeys]

    def _before(self, places: int) -> int:
        return (self.comm.rank - places) % self.comm.size

    def _parts(self, rank: int) -> list[tuple[int, int, int]]:
        """Where each run of a rank's tokens starts in its arrays and in the sequence, and its length."""
        order_matters = self.bias is not None or min(self.left, self.right) < self.total
        if not (self.zigzag and order_matters):
            return [(0, rank * self.length, self.length)]
        half = self.length // 2
        return [(0, rank * half, half), (half, self.total - (rank + 1) * half, half)]

    def _blocks(self, query_rank: int, key_rank: int) -> list[_Block]:
        blocks = []
        for row, first_query, length in self._parts(query_rank):
            for column, first_key, _ in self._parts(key_rank):
                left, right = self.left + first_key - first_query, self.right + first_query - first_key
                # A band that misses the diagonal cuts off a corner, which has that edge of the band as its diagonal.
                blind, unseen = max(-right, 0), max(-left, 0)
                if (count := length - blind - unseen) > 0:
                    rows, columns = (slice(start, start + count) for start in (row + blind, column + unseen))
                    reach = (left + unseen - blind, right + blind - unseen)
                    blocks.append(_Block(rows, columns, first_query + blind, first_key + unseen, *reach))
        return blocks

    def _operands(self, block: _Block, keys: tuple[Array, ...]) -> list[Array]:
        return [self.q[:, :, block.rows], *(x[:, :, block.columns] for x in keys)]

    def _options(self, block: _Block) -> dict[str, Any]:
        count = block.rows.stop - block.rows.start
        left, right = (None if side >= count else side for side in (block.left, block.right))
        window = None if left is None and not right else (left, right)
        options: dict[str, Any] = {"config": self.config, "causal": right == 0, "window": window}
        if self.seed is not None:
            options["seed"] = (self.seed + block.first_query * self.total + block.first_key) % 2**64
        if self.bias is not None:
            spans = zip((block.rows, slice(block.first_key, block.first_key + count)), self.bias.shape[2:], strict=True)
            options["bias"] = self.bias[:, :, *(span if length > 1 else slice(None) for span, length in spans)]
        return options

    def _fetch(self, step: int) -> tuple[tuple[Array, ...], Pairs, Pairs]:
        """Room for the keys and values of a step, and the transfers that fill it here and elsewhere."""
        if step >= self.comm.size:
            return (), [], []
        rank, source, destination = self.comm.rank, self._before(step), self._before(-step)
        room = self._like_keys(slice(0, self.length)) if self._blocks(rank, source) else ()
        wanted = self.keys if self._blocks(destination, rank) else ()
        return room, [(x, destination) for x in wanted], [(x, source) for x in room]

    @contextlib.contextmanager
    def _beside(self, sends: Pairs, recvs: Pairs) -> Iterator[None]:
        """Carry out transfers while the body computes."""
        if self.layout.gpu is None or self.stream is None or not (sends or recvs):
            self.comm.exchange(sends, recvs)
            yield
            return
        if self.comm not in _side_streams:
            _side_streams[self.comm] = SideStream(get_gpu(self.layout.gpu))
        side = _side_streams[self.comm]
        side.order(side.handle, self.stream)
        self.comm.exchange(sends, recvs, stream=side.handle)
        try:
            yield
        finally:
            side.order(self.stream, side.handle)  # only then may the arrays be read or freed

    def _like_keys(self, columns: slice) -> tuple[Array, ...]:
        shapes = ((*x.shape[:2], columns.stop - columns.start, x.shape[3]) for x in self.keys)
        return tuple(new_array(self.layout, shape, self.layout.dtype) for shape in shapes)

    def _filled(self, shape: Shape, value: float) -> Array:
        array = new_array(self.layout, tuple(shape), FLOAT32)
        array[...] = value
        return array

    def _converted(self, x: Array, dtype: DType) -> Array:
        if view(x, "x")[1].dtype is dtype:
            return x
        array = new_array(self.layout, tuple(x.shape), dtype)
        array[...] = x
        return array


def _accumulate(total: Array, tokens: slice, part: Array) -> None:
    span = total[:, :, tokens]
    span += part


_side_streams: "weakref.WeakKeyDictionary[Communicator, SideStream]" = weakref.WeakKeyDictionary()
