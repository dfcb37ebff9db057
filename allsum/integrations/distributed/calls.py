"""Check the arguments of each of PyTorch's collectives, and say which calls of a communicator it stands for.

csrc/backend.cpp names these functions. They run at once, even for a call that then goes to the background.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from allsum.collectives.communicator import Communicator
from allsum.collectives.requests import World
from allsum.integrations.distributed import tensors
from allsum.integrations.distributed.tensors import Op, plain, require_like, require_list, split_counts

Call = Callable[[Communicator], object]
Tensors = Sequence[Tensor]
ReduceOp = tuple[int, Any]  # its code, and the factor of PREMUL_SUM


def only(items: Sequence[Any], *, sparse: bool = False) -> Any:
    if len(items) != 1:
        raise ValueError(f"{len(items)} tensors were given for one rank; expected one")
    return [plain(item) for item in items[0]] if isinstance(items[0], list) else plain(items[0], sparse=sparse)


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs and {len(inputs)} inputs; expected as many of each")
    return [(plain(output), plain(x)) for output, x in zip(outputs, inputs, strict=True)]


def _each(collective: Callable[..., None], *jobs: tuple[Any, ...]) -> list[Call]:
    def call(job: tuple[Any, ...], comm: Communicator) -> None:
        collective(comm, *job)

    return [functools.partial(call, job) for job in jobs]


def all_reduce(world: World, operands: Tensors, op: ReduceOp) -> list[Call]:
    return _each(tensors.all_reduce, (only(operands, sparse=True), Op.of(*op)))


def all_reduce_coalesced(world: World, operands: Tensors, op: ReduceOp) -> list[Call]:
    return _each(tensors.all_reduce, *((plain(x, sparse=True), Op.of(*op)) for x in operands))


def reduce(world: World, operands: Tensors, op: ReduceOp, root: int) -> list[Call]:
    return _each(tensors.reduce, (only(operands), Op.of(*op), world.peer(root, "the root")))


def broadcast(world: World, operands: Tensors, root: int) -> list[Call]:
    return _each(tensors.broadcast, (only(operands), world.peer(root, "the root")))


def all_gather(world: World, output_lists: Sequence[Tensors], inputs: Tensors) -> list[Call]:
    outputs, x = only(output_lists), only(inputs)
    require_list("tensor_list", outputs, world.size, x)
    require_like("this rank's tensor of tensor_list", [outputs[world.rank]], x, x.numel())
    return _each(tensors.all_gather, (outputs, x))


def all_gather_coalesced(world: World, output_lists: Sequence[Tensors], inputs: Tensors) -> list[Call]:
    if any(len(outputs) != len(inputs) for outputs in output_lists):
        raise ValueError(f"a list of output_tensor_lists does not hold {len(inputs)} tensors, one for each input")
    jobs = [([plain(outputs[index]) for outputs in output_lists], plain(x)) for index, x in enumerate(inputs)]
    for outputs, x in jobs:
        require_list("output_tensor_lists", outputs, world.size, x, x.numel())
    return _each(tensors.all_gather, *jobs)


def all_gather_single(world: World, outputs: Tensors, inputs: Tensors) -> list[Call]:
    jobs = _pairs(outputs, inputs)
    for output, x in jobs:
        require_like("output_tensor", [output], x, x.numel() * world.size)
    return _each(tensors.all_gather_single, *jobs)


def reduce_scatter(world: World, outputs: Tensors, input_lists: Sequence[Tensors], op: ReduceOp) -> list[Call]:
    output, inputs = only(outputs), only(input_lists)
    require_list("input_list", inputs, world.size, output)
    require_like("this rank's tensor of input_list", [inputs[world.rank]], output, output.numel())
    return _each(tensors.reduce_scatter, (output, inputs, Op.of(*op)))


def reduce_scatter_single(world: World, outputs: Tensors, inputs: Tensors, op: ReduceOp) -> list[Call]:
    jobs = _pairs(outputs, inputs)
    for output, x in jobs:
        require_like("input", [x], output, output.numel() * world.size)
    return _each(tensors.reduce_scatter_single, *((*job, Op.of(*op)) for job in jobs))


def gather(world: World, output_lists: Sequence[Tensors], inputs: Tensors, root: int) -> list[Call]:
    x, outputs = only(inputs), []
    if world.peer(root, "the root") == world.rank:
        require_list("gather_list", outputs := only(output_lists), world.size, x, x.numel())
    return _each(tensors.gather, (outputs, x, root))


def gather_single(world: World, output: Tensor, x: Tensor, root: int) -> list[Call]:
    if world.peer(root, "the root") == world.rank:
        require_like("gather_tensor", [plain(output)], x, x.numel() * world.size)
    return _each(tensors.gather, ([output] * (root == world.rank), plain(x), root))


def scatter(world: World, outputs: Tensors, input_lists: Sequence[Tensors], root: int) -> list[Call]:
    output, inputs = only(outputs), []
    if world.peer(root, "the root") == world.rank:
        require_list("scatter_list", inputs := only(input_lists), world.size, output, output.numel())
    return _each(tensors.scatter, (output, inputs, root))


def all_to_all_single(
    world: World, output: Tensor, x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
) -> list[Call]:
    even = not (output_splits or input_splits)
    require_like("output", [plain(output)], plain(x), x.numel() if even else None)
    received = split_counts("output", output, output_splits, world.size)
    sent = split_counts("input", x, input_splits, world.size)
    return _each(tensors.all_to_all_single, (output, x, *((None, None) if even else (received, sent))))


def all_to_all(world: World, outputs: Tensors, inputs: Tensors) -> list[Call]:
    outputs, inputs = only([outputs]), only([inputs])
    for name, given in (("input_tensor_list", inputs), ("output_tensor_list", outputs)):
        require_list(name, given, world.size, inputs[0] if inputs else None)
    return _each(tensors.all_to_all, (outputs, inputs))
