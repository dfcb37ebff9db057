"""PyTorch's forms of the collectives, in terms of a communicator's.

PyTorch goes by element counts where a communicator goes by rows, so operands are flattened here. Only `all_reduce`
and `reduce` keep their shapes, for the ranks to compare.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from allsum.collectives.communicator import Communicator
from allsum.collectives.health.wording import for_members, mismatch
from allsum.runtime.arrays import require_output, view
from allsum.runtime.plain import require_plain_tensor

OP_NAMES = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "band",
    ReduceOp.BOR.value: "bor",
    ReduceOp.BXOR.value: "bxor",
}


def plain(tensor: Tensor, *, sparse: bool = False) -> Tensor:
    """Refuse what is not dense, before a copy of it hides that."""
    if not (sparse and tensor.is_sparse):
        require_plain_tensor(tensor, "tensor")
    return tensor


def squeezed(x: Tensor) -> Tensor:
    """Without the differences of shape that cannot pair the wrong elements, such as `()` against `(1,)`."""
    if not x.numel():
        return x.reshape(0)
    return x.squeeze() if 1 in x.shape else x


def require_writable(tensor: Tensor, name: str) -> None:
    _, layout = view(tensor, name)
    require_output(layout, name, layout.shape, layout.dtype, layout.gpu)


class Op(NamedTuple):
    name: str
    factor: Any = None  # of PREMUL_SUM

    @classmethod
    def of(cls, code: int, factor: Any) -> "Op":
        if factor is None:
            return cls(OP_NAMES[code])
        return cls("sum", factor.reshape(()) if isinstance(factor, Tensor) else factor)

    def arguments(self, x: Tensor) -> tuple[Tensor, str]:
        """What to reduce, and how."""
        if self.factor is None:
            return x, self.name
        if not x.is_floating_point():
            raise TypeError(f"op is PREMUL_SUM and the tensor has dtype {x.dtype}; expected a floating-point dtype")
        return x * self.factor, self.name


def _fill(output: Tensor, collective: Callable[[Tensor | None], Tensor]) -> None:
    """`collective` takes a flat `out`, or None, and returns its flat result."""
    if output.is_contiguous():
        collective(output.flatten())  # unlike `view`, it costs nothing where there is one axis
    else:
        _require_distinct([output])
        output.copy_(collective(None).view(output.shape))


def _lies_in_anothers_part(comm: Communicator, part: Tensor, whole: Tensor) -> bool:
    """Gloo allows that, and Inductor does it when its cache gives one rank the code of another."""
    offset = part.data_ptr() - whole.data_ptr()
    return -part.nbytes < offset < whole.nbytes and offset != comm.rank * part.nbytes


def _require_distinct(outputs: Sequence[Tensor]) -> None:
    """Refuse now what a copy would refuse only once the peers have made the call."""
    for output in outputs:
        if not output.is_contiguous():
            require_writable(output.resolve_conj().resolve_neg(), "an output")


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _deal(outputs: Sequence[Tensor], collective: Callable[[], Tensor | None]) -> None:
    """`collective` returns the outputs' elements in one flat tensor, on a rank that gets any."""
    _require_distinct(outputs)
    if (flat := collective()) is not None:
        pieces = zip(flat.split(_counts(outputs)), outputs, strict=True)
        torch._foreach_copy_(list(outputs), [piece.view(output.shape) for piece, output in pieces])


def all_reduce(comm: Communicator, x: Tensor, op: Op) -> None:
    if x.is_sparse:
        _sum_sparse(comm, x, op)
    else:
        x = squeezed(x)
        comm.all_reduce(*op.arguments(x), out=x)


def _sum_sparse(comm: Communicator, x: Tensor, op: Op) -> None:
    if op.name != "sum" or op.factor is not None:
        raise ValueError("op is not SUM, the only one that a sparse tensor takes")
    own = x.coalesce()
    described = f"all_reduce sum, sparse {tuple(x.shape)} × {x.dtype}"
    counts, calls = zip(*comm.all_gather_object((own.values().shape[0], described)), strict=True)
    if len(set(calls)) > 1:
        raise for_members(
            mismatch(dict(zip(members := comm.world_ranks, calls, strict=True)), "a sparse collective"), members
        )
    indices, values = (comm.all_gather(rows, counts=counts) for rows in (own.indices().T, own.values()))
    x.copy_(torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=False).coalesce())


def reduce(comm: Communicator, x: Tensor, op: Op, root: int) -> None:
    x = squeezed(x)
    comm.reduce(*op.arguments(x), root=root, out=x)


def broadcast(comm: Communicator, x: Tensor, root: int) -> None:
    def into(out: Tensor | None) -> Tensor:
        flat = x.new_empty(x.numel()) if out is None else out
        return comm.broadcast(flat, root=root, out=flat)

    if comm.rank == root:
        into(x.contiguous().flatten())
    else:
        _fill(x, into)


def all_gather_single(comm: Communicator, output: Tensor, x: Tensor) -> None:
    source = x.clone() if _lies_in_anothers_part(comm, x, output) else x
    _fill(output, lambda out: comm.all_gather(source.reshape(-1), out=out))


def all_gather(comm: Communicator, outputs: Sequence[Tensor], x: Tensor) -> None:
    _deal(outputs, lambda: comm.all_gather(x.reshape(-1), counts=_counts(outputs)))


def reduce_scatter_single(comm: Communicator, output: Tensor, x: Tensor, op: Op) -> None:
    source = x.clone() if _lies_in_anothers_part(comm, output, x) else x
    _fill(output, lambda out: comm.reduce_scatter(*op.arguments(source.reshape(-1)), out=out))


def reduce_scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
    _fill(output, lambda out: comm.reduce_scatter(*op.arguments(_joined(inputs)), counts=_counts(inputs), out=out))


def gather(comm: Communicator, outputs: Sequence[Tensor], x: Tensor, root: int) -> None:
    _deal(outputs, lambda: comm.gather(x.reshape(-1), root=root))


def scatter(comm: Communicator, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    def into(out: Tensor | None) -> Tensor:
        flat = output.new_empty(output.numel()) if out is None else out
        return comm.scatter(_joined(inputs) if inputs else None, root=root, out=flat)

    _fill(output, into)


def all_to_all_single(
    comm: Communicator, output: Tensor, x: Tensor, recv_counts: list[int] | None, send_counts: list[int] | None
) -> None:
    _fill(output, lambda out: comm.all_to_all(x.reshape(-1), send_counts=send_counts, recv_counts=recv_counts, out=out))


def all_to_all(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    _deal(outputs, lambda: comm.all_to_all(_joined(inputs), send_counts=_counts(inputs), recv_counts=_counts(outputs)))


def require_like(name: str, tensors: Sequence[Tensor], like: Tensor, elements: int | None = None) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {like.dtype}")
        if tensor.device != like.device:
            raise ValueError(f"{name} is on {tensor.device}; expected {like.device}")
        if elements is not None and tensor.numel() != elements:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {elements} elements")


def require_list(name: str, tensors: Sequence[Tensor], ranks: int, like: Tensor, elements: int | None = None) -> None:
    if len(tensors) != ranks:
        raise ValueError(f"{name} holds {len(tensors)} tensors; expected one for each of {ranks} ranks")
    require_like(f"a tensor of {name}", tensors, like, elements)


def split_counts(name: str, tensor: Tensor, splits: Sequence[int], ranks: int) -> list[int]:
    """The elements for each rank, from its rows. No `splits` means equal ones."""
    rows = tensor.shape[0] if tensor.ndim else 1
    if not splits and rows % ranks:
        raise ValueError(f"{name} has {rows} rows, which do not divide among {ranks} ranks")
    splits = splits or [rows // ranks] * ranks
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"{name}_split_sizes is {list(splits)}; expected {ranks} counts that add up to {rows} rows")
    return [split * tensor.shape[1:].numel() for split in splits]
