"""Which call of NCCL's carries out a collective with `algorithm="native"`."""

from collections.abc import Callable, Sequence

from allsum.collectives.network.engines.nccl import BYTES, Enqueue, NcclEngine, Transfers
from allsum.collectives.requests import Request, Span
from allsum.runtime import nccl

Binder = Callable[[int, int], Enqueue]  # takes the addresses of the input and the output


def call_for(request: Request, engine: NcclEngine) -> Binder | None:
    """None, if NCCL has none for this dtype and op."""

    def library_call(name: str, *options: int) -> Binder:
        return lambda source, target: engine.collective(name, source, target, *options)

    signature, pattern, nbytes = request.signature, request.pattern, request.longest_bytes
    even = len({span.nbytes for span in (*request.sends, *request.receives)}) == 1
    if signature.op:
        if signature.op not in nccl.OPS or signature.dtype not in nccl.DATA_TYPES or "float8" in signature.dtype:
            return None
        if pattern.splits and not even:
            return None
        name = "nccl" + pattern.name.title().replace("_", "")
        options = nbytes // request.dtype.itemsize, nccl.DATA_TYPES[signature.dtype], nccl.OPS[signature.op]
        return library_call(name, *options, *([signature.root] if pattern.to_root else []))
    if pattern.is_whole:
        return library_call("ncclBroadcast", nbytes, BYTES, signature.root)
    if even and not (pattern.splits or pattern.to_root):
        return library_call("ncclAllGather", nbytes, BYTES)
    return lambda source, target: engine.transfers(_at(source, request.sends), _at(target, request.receives))


def _at(address: int, spans: Sequence[Span]) -> Transfers:
    return [(address + offset, nbytes, peer) for peer, (offset, nbytes) in enumerate(spans)]
