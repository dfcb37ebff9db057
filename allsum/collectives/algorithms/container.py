"""The launches of container.cuh: one, unless the parts do not fit in a kernel's parameters."""

import struct
from collections.abc import Iterator, Sequence

from allsum.collectives.algorithms import table
from allsum.collectives.algorithms.device.operands import OperandType
from allsum.collectives.algorithms.selection import Call, KernelLaunch, Sizing, Target, kernel_source, pack
from allsum.collectives.requests import PART_ALIGNMENT_BYTES, Bundle, Container, Part
from allsum.runtime import call_path
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY

_PARAMETER_BYTES = 32764  # the most that CUDA allows
_CAPACITIES = (16, 256)  # few, so few kernels to compile
_MOST_SIGNATURES = 1024  # in a launch that only compares
_SIGNATURE = struct.Struct("QQ")


def launches_for(target: Target, container: Container) -> list[KernelLaunch]:
    """Ranks compare every part before the first output is written, in launches of their own if there are several."""
    parts, most = container.parts, _most_parts(target, container)
    if len(parts) <= most:
        return [_launch(target, container, parts, parts, most)]
    comparisons = [_launch(target, container, some, (), most) for some in _batches(parts, _MOST_SIGNATURES)]
    return comparisons + [_launch(target, container, (), some, most) for some in _batches(parts, most)]


def _batches(parts: Sequence[Part], count: int) -> Iterator[Sequence[Part]]:
    return (parts[start : start + count] for start in range(0, len(parts), count))


def _most_parts(target: Target, container: Container) -> int:
    """How many fit in a launch whatever their strides, which may differ between ranks."""
    axes = 1 + max((sum(length > 1 for length in part.x[1].shape) for part in container.parts), default=0)
    part_bytes = 16 + 2 * (8 + 16 * axes) + _SIGNATURE.size
    bundle_bytes = 128 + 32 * target.geometry.ranks
    dtypes = len({part.x[1].dtype for part in container.parts})
    room_bytes = _PARAMETER_BYTES - len(target.place) - (dtypes + 1) * bundle_bytes
    return max(min(room_bytes // part_bytes, _CAPACITIES[-1]), 1)


def _launch(
    target: Target, container: Container, compared: Sequence[Part], moved: Sequence[Part], most: int
) -> KernelLaunch:
    bundles = container.bundle(moved)
    operand = _operand_type(target, moved)
    choices = [_choose(target, bundle) for bundle in bundles]

    # An `Extent` and its spans, for a call that moves nothing.
    nothing = Sizing((), (), 0, 0, False, target.windows(PART_ALIGNMENT_BYTES), None)
    signature = container.signature(compared)
    whole = call_path.pack_extent(nothing, 0, signature.encode())[1]
    head = target.place + whole + struct.pack("QQ", (1 << signature.head[1]) - 1, len(compared))
    first_part = 0
    for bundle, (_, launch) in zip(bundles, choices, strict=True):
        head += launch.parameters[launch.extent_at : launch.place_at] + launch.parameters[launch.spans_at :]
        head += struct.pack("II", first_part, len(bundle.parts))
        first_part += len(bundle.parts)
    if not bundles:  # C++ has no empty arrays
        head += bytes(len(whole) + 32 * target.geometry.ranks + 8)

    operand_bytes, parameters, addresses = 8 + 16 * operand.axes, bytearray(head), []
    for bundle in bundles:
        for part, start in zip(bundle.parts, bundle.starts, strict=True):
            parameters += struct.pack("QQ", start, part.x[1].nbytes)
            for array, index in zip((part.x, part.out), part.indices, strict=True):
                addresses.append((len(parameters), index))
                parameters += operand.pack(*array)
    capacity = min(next(each for each in _CAPACITIES if each >= len(moved)), most)
    parameters += bytes((capacity - first_part) * (16 + 2 * operand_bytes))
    signature_capacity = capacity if len(compared) == len(moved) or not compared else _MOST_SIGNATURES
    for part in compared:
        parameters += _SIGNATURE.pack(*part.signature.as_part(part.label).encode())
    parameters += bytes((signature_capacity - len(compared)) * _SIGNATURE.size)

    sizes = f"{max(len(bundles), 1)}, {capacity}, {signature_capacity}"
    arguments = [f"ContainerCall<{target.geometry.cpp}, {operand.cpp}, {sizes}>", *(cpp for cpp, _ in choices)]
    names = {launch.algorithm for _, launch in choices}
    return KernelLaunch(
        "staged" if "staged" in names else "packet",
        kernel_source(f"container<{', '.join(arguments)}>"),
        max((launch.blocks for _, launch in choices), default=1),
        bytes(parameters),
        tuple(addresses),
        place_at=0,
        extent_at=len(target.place),
    )


def _choose(target: Target, bundle: Bundle) -> tuple[str, KernelLaunch]:
    """The algorithm and the launch that a flat array of the bundle's size would get."""
    request, dtype = bundle.request, bundle.request.dtype
    flat = 0, Layout((request.message_bytes // dtype.itemsize,), (dtype.itemsize,), dtype, None, NUMPY)
    call = Call(target, request, flat, flat)
    route = table.route_for(call)
    windows = route.windows._replace(step_bytes=max(route.windows.step_bytes, PART_ALIGNMENT_BYTES))
    return route.cpp, pack(call, route._replace(windows=windows))[1]


def _operand_type(target: Target, parts: Sequence[Part]) -> OperandType:
    operand = OperandType.fitting([array for part in parts for array in (part.x, part.out)], ())
    # A ragged operand takes whole vectors wherever it can, so small grains cost little, and save kernels.
    return operand if operand.axes else OperandType(min(operand.grain_bytes, 4) if target.on_gpu else 1, 0)
