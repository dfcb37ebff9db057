"""When rms_norm.cuh applies: rows of whole vectors, in a message that is small enough for packets."""

import struct
from collections.abc import Sequence

from allsum.collectives.algorithms import packet
from allsum.collectives.algorithms.device.operands import VECTOR_BYTES, OperandType
from allsum.collectives.algorithms.device.workspace import round_up
from allsum.collectives.algorithms.selection import LINE_BYTES, Call, KernelLaunch, Route, Windows, kernel_source, pack
from allsum.runtime.arrays import View

_RUN_BYTES = 32 * VECTOR_BYTES
_MOST_RUNS = 64  # in a window. Each warp keeps its share of them in registers
_ONE_SHOT_BYTES = 32 << 10  # of all ranks' windows together. One block polls them all, so more is slower than two shots


def launch_for(call: Call, others: Sequence[tuple[View, int]], eps: float) -> KernelLaunch | None:
    """`others` are the residual, the weight and the total, each with its index among the call's arrays.

    Whether the rows suit the kernel depends on no rank's strides, so all choose alike.
    """
    geometry, layout = call.target.geometry, call.x[1]
    row_bytes = layout.shape[-1] * layout.dtype.itemsize
    if not (call.target.on_gpu and layout.size and packet.is_wanted(call)) or row_bytes % VECTOR_BYTES:
        return None
    rows, runs_in_row = layout.nbytes // row_bytes, -(-row_bytes // _RUN_BYTES)
    fitting_rows = min(_MOST_RUNS // runs_in_row, geometry.ranks * geometry.packet_bytes // row_bytes)
    if not fitting_rows:
        return None
    # A power of two, so that there are few kernels to compile.
    window_rows = 1 << min((-(-rows // geometry.channels) - 1).bit_length(), fitting_rows.bit_length() - 1)
    window_bytes = window_rows * row_bytes
    piece_bytes = round_up(-(-window_bytes // geometry.ranks), LINE_BYTES)
    fits_one_shot = window_bytes <= geometry.packet_bytes and window_bytes * geometry.ranks <= _ONE_SHOT_BYTES
    one_shot = fits_one_shot and packet.takes_one_shot(call)

    batches = -(-(window_bytes if one_shot else piece_bytes) // packet.BATCH_BYTES)
    options = f"{layout.dtype}, {min(packet.greatest_depth(call.target), batches)}"
    shots = f"RowsInOneShot<{options}>" if one_shot else f"RowsInTwoShot<{options}, {piece_bytes}>"
    cpp = f"AllReduceRmsNorm<{layout.dtype}, {others[1][0][1].dtype}, {row_bytes}, {window_rows}, {shots}>"
    windows = Windows(window_bytes, window_bytes, window_bytes, 1, geometry.channels)
    call_type, launch = pack(call, Route("packet", cpp, windows))
    parameters, addresses = launch.parameters, launch.addresses
    for array, index in others:
        operand = OperandType.fitting([array], ())
        call_type, addresses = f"{call_type}, {operand.cpp}", (*addresses, (len(parameters), index))
        parameters += operand.pack(*array)
    source = kernel_source(f"collective<{cpp}, NormCall<{call_type}>>", "rms_norm.cuh")
    return launch._replace(source=source, parameters=parameters + struct.pack("f", eps), addresses=addresses)
