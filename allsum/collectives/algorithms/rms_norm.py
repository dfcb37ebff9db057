"""When rms_norm.cuh applies: rows of whole vectors, of which a block's registers hold at least one."""

import struct
from collections.abc import Sequence

from allsum.collectives.algorithms import packet
from allsum.collectives.algorithms.device.operands import VECTOR_BYTES, OperandType
from allsum.collectives.algorithms.device.workspace import Path, round_up
from allsum.collectives.algorithms.selection import (
    LEAST_WINDOW_BYTES,
    LINE_BYTES,
    Call,
    KernelLaunch,
    Route,
    Windows,
    kernel_source,
    pack,
)
from allsum.runtime.arrays import View

_RUN_BYTES = 32 * VECTOR_BYTES
_MOST_RUNS = 64  # in a batch. Each warp keeps its share of them in registers
_ONE_SHOT_BYTES = 32 << 10  # of all ranks' windows together. One block polls them all, so more is slower than two shots
_MOST_KEPT_BYTES = 32 << 10  # in a block's shared memory


def launch_for(call: Call, others: Sequence[tuple[View, int]], eps: float) -> KernelLaunch | None:
    """`others` are the residual, the weight and the total, each with its index among the call's arrays.

    Whether the rows suit the kernel depends on no rank's strides, so all choose alike.
    """
    layout = call.x[1]
    row_bytes = layout.shape[-1] * layout.dtype.itemsize
    if not (call.target.on_gpu and layout.size) or row_bytes % VECTOR_BYTES or row_bytes > _MOST_RUNS * _RUN_BYTES:
        return None
    batch = f"RowBatch<{layout.dtype}, {others[1][0][1].dtype}, {row_bytes}, {{rows}}>"
    most_rows = _MOST_RUNS // -(-row_bytes // _RUN_BYTES)
    route = _in_packets(call, batch, row_bytes, most_rows) or _staged(call, batch, row_bytes, most_rows)
    call_type, launch = pack(call, route)
    parameters, addresses = launch.parameters, launch.addresses
    for array, index in others:
        operand = OperandType.fitting([array], ())
        call_type, addresses = f"{call_type}, {operand.cpp}", (*addresses, (len(parameters), index))
        parameters += operand.pack(*array)
    source = kernel_source(f"collective<{route.cpp}, NormCall<{call_type}>>", "rms_norm.cuh")
    return launch._replace(source=source, parameters=parameters + struct.pack("f", eps), addresses=addresses)


def _in_packets(call: Call, batch: str, row_bytes: int, most_rows: int) -> Route | None:
    geometry, layout = call.target.geometry, call.x[1]
    fitting_rows = min(most_rows, geometry.ranks * geometry.packet_bytes // row_bytes)
    if not (fitting_rows and packet.is_wanted(call)):
        return None
    # A power of two, so that there are few kernels to compile.
    rows_each = -(-layout.nbytes // (row_bytes * geometry.channels))
    window_rows = 1 << min((rows_each - 1).bit_length(), fitting_rows.bit_length() - 1)
    window_bytes = window_rows * row_bytes
    piece_bytes = round_up(-(-window_bytes // geometry.ranks), LINE_BYTES)
    fits_one_shot = window_bytes <= geometry.packet_bytes and window_bytes * geometry.ranks <= _ONE_SHOT_BYTES
    one_shot = fits_one_shot and packet.takes_one_shot(call)

    batches = -(-(window_bytes if one_shot else piece_bytes) // packet.BATCH_BYTES)
    options = f"{layout.dtype}, {min(packet.greatest_depth(call.target), batches)}"
    shots = f"RowsInOneShot<{options}>" if one_shot else f"RowsInTwoShot<{options}, {piece_bytes}>"
    windows = Windows(window_bytes, window_bytes, window_bytes, 1, geometry.channels)
    return Route("packet", f"PacketRmsNorm<{batch.format(rows=window_rows)}, {shots}>", windows)


def _staged(call: Call, batch: str, row_bytes: int, most_rows: int) -> Route:
    geometry = call.target.geometry
    kept_bytes = min(geometry.stage_bytes, _MOST_KEPT_BYTES) if geometry.path is Path.HOST else 0
    most_bytes = geometry.ranks * (kept_bytes or geometry.stage_bytes) // row_bytes * row_bytes
    windows = Windows(max(row_bytes, LEAST_WINDOW_BYTES), most_bytes, row_bytes, 1, geometry.channels)
    return Route("staged", f"StagedRmsNorm<{call.x[1].dtype}, {batch.format(rows=most_rows)}, {kept_bytes}>", windows)
