"""How tokens reach their experts in a CUDA graph through NCCL, and come back: the steps around padded_experts.cuh."""

import functools
import struct
from collections.abc import Sequence

from allsum.collectives.algorithms.experts import MOST_EXPERTS, Operand
from allsum.collectives.algorithms.selection import THREADS
from allsum.collectives.network import staging
from allsum.collectives.network.nccl import NcclTransport
from allsum.collectives.ops.steps import Steps
from allsum.collectives.requests import World
from allsum.runtime.arrays import Array, view
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import INT64
from allsum.runtime.launch import Launch, load_kernel

_BLOCK_ROWS, _ELSEWHERE = 4, -2  # as in padded_experts.cuh


@functools.lru_cache(256)
def _launcher(kernel: str, gpu: int, blocks: int, parameter_bytes: int) -> Launch:
    loaded = load_kernel(staging.source(kernel, "padded_experts.cuh"), get_gpu(gpu))
    return Launch(loaded, f"{parameter_bytes}s", blocks, THREADS)


def _launch(call: Steps, kernel: str, blocks: int, matrices: Sequence[Array], rest: bytes) -> None:
    assert call.stream is not None
    operands = (Operand(0, *(() if each is None else view(each, "an array"))) for each in matrices)
    parameters = b"".join(operand.pack(on_gpu=True) for operand in operands) + rest
    if blocks:
        _launcher(kernel, call.like.gpu or 0, blocks, len(parameters))(call.stream, parameters)


def _address(array: Array) -> int:
    return 0 if array is None else view(array, "an array")[0]


def _move(call: Steps, source: Array, target: Array, count: int, table: Array = None, k: int = 0) -> None:
    _launch(
        call, "move_rows", -(-count // _BLOCK_ROWS), (source, target), struct.pack("P2I", _address(table), count, k)
    )


def dispatch(
    call: Steps,
    world: World,
    owners: Sequence[int],
    most_tokens: int,
    inputs: Sequence[Array],
    results: Sequence[Array],
) -> None:
    """`inputs` are the parts of a token and then the ids. `results` are their rows, the offsets and the table."""
    (*parts, ids), (*outs, offsets, table) = inputs, results
    (tokens, k), numbers = ids.shape, iter(range(len(owners)))
    room = most_tokens * k
    own_ids, all_ids = call.temporary((room,), INT64), call.temporary((world.size * room,), INT64)
    _launch(call, "pad_ids", -(-room // THREADS), [ids], struct.pack("P3I4x", _address(own_ids), k, tokens * k, room))
    call.run("all_gather", own_ids, all_ids)

    assert isinstance(call.transport, NcclTransport)
    homes = [next(numbers) if rank == world.rank else _ELSEWHERE - rank for rank in owners]
    addresses = *map(_address, (all_ids, table, offsets)), call.transport.stray_id_address
    fields = struct.pack(f"4P3I4x{len(homes)}h", *addresses, len(all_ids), room, len(owners), *homes)
    _launch(call, "place_entries", len(offsets), (), fields + bytes(2 * (MOST_EXPERTS - len(homes))))

    for part, out in zip(parts, outs, strict=True):
        dtype = view(part, "x")[1].dtype
        own, gathered = (call.temporary((count * most_tokens, *part.shape[1:]), dtype) for count in (1, world.size))
        _move(call, part, own, tokens)
        call.run("all_gather", own, gathered)
        _move(call, gathered, out, len(table), table, k)


def combine(call: Steps, world: World, k: int, arrays: Sequence[Array]) -> None:
    """`arrays` are the experts' outputs, the weights, the output and the table."""
    outputs, weights, out, table = arrays
    leaving, arrived = (call.temporary((len(table), out.shape[1]), call.like.dtype) for _ in range(2))
    _move(call, outputs, leaving, len(table), table)
    call.run("all_to_all", leaving, arrived)
    fields = struct.pack("P4I", _address(table), len(out), k, len(table) // world.size, world.rank)
    _launch(call, f"sum_entries<{call.like.dtype}>", -(-len(out) // _BLOCK_ROWS), (arrived, weights, out), fields)
