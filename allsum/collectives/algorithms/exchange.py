"""The launch of exchange.cuh, which carries all point-to-point calls."""

import struct
from collections.abc import Sequence

from allsum.collectives.algorithms.device.operands import OperandType
from allsum.collectives.algorithms.selection import KernelLaunch, Target, kernel_source
from allsum.collectives.requests import Transfer
from allsum.runtime import call_path

MOST_TRANSFERS = 256  # so that they fit in a kernel's parameters


def launch_for(target: Target, transfers: Sequence[Transfer]) -> KernelLaunch:
    """The call's arrays are those of `transfers`, in order."""
    geometry, windows = target.geometry, target.windows(target.geometry.chunk_bytes)
    operand = OperandType.fitting([transfer.array for transfer in transfers], ())
    head = target.place + struct.pack("Q", len(transfers))
    table, addresses = b"", []
    latest: dict[tuple[int, bool], int] = {}
    for index, transfer in enumerate(transfers):
        queue, nbytes = (transfer.peer, transfer.sending), transfer.array[1].nbytes
        table += call_path.pack_message(windows, transfer.signature.encode(), nbytes, *queue, latest.get(queue, -1))
        addresses.append((len(head) + len(table), index))
        table += operand.pack(*transfer.array)
        latest[queue] = index
    capacity = max(2, 1 << (len(transfers) - 1).bit_length())  # few capacities, so few kernels to compile
    parameters = head + table.ljust(len(table) // len(transfers) * capacity, b"\0")
    source = kernel_source(f"exchange<Exchange<{geometry.cpp}, {operand.cpp}, {capacity}>>")
    return KernelLaunch("staged", source, geometry.channels, parameters, tuple(addresses), place_at=0)
