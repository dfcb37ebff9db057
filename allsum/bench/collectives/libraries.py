"""allsum and its peers behind one interface. Each is called as its own users would call it."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from allsum.bench.collectives.cases import Trial
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.arrays import Array, view, wrap_bytes
from allsum.runtime.dtypes import NUMBERS
from allsum.runtime.libraries import CUPY, NUMPY, PYTORCH, import_cupy
from allsum.runtime.streams import Stream

Call: TypeAlias = Callable[[], object]

_NCCL_FUNCTIONS = {
    "all_reduce": "ncclAllReduce",
    "reduce": "ncclReduce",
    "broadcast": "ncclBroadcast",
    "all_gather": "ncclAllGather",
    "reduce_scatter": "ncclReduceScatter",
    "gather": "ncclGather",
    "scatter": "ncclScatter",
    "all_to_all": "ncclAlltoAll",
}
_MPI_OPS = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_GLOO_OPS = _MPI_OPS | {"prod": "PRODUCT"}
_GLOO_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")


class Library:
    """Every rank makes one, in the same order. `x` and `out` are flat bytes, and overlap when a trial is in place."""

    def __init__(self, bench_ranks: BenchRanks, stream: Stream) -> None:
        self.bench_ranks, self.stream = bench_ranks, stream
        self.version = ""

    def supports(self, trial: Trial) -> bool:
        raise NotImplementedError

    def bind(self, trial: Trial, x: Array, out: Array) -> Call:
        raise NotImplementedError

    def allocate_shared(self, nbytes: int) -> Array:
        raise NotImplementedError

    def group(self) -> AbstractContextManager[None]:
        """Encloses the calls of one iteration, for all the ranks that this thread drives."""
        return contextlib.nullcontext()

    def close(self) -> None:
        pass


class Allsum(Library):
    def supports(self, trial: Trial) -> bool:
        return not (trial.in_place and trial.case.collective == "sendrecv")

    def allocate_shared(self, nbytes: int) -> Array:
        return self.bench_ranks.comm.empty(nbytes, "uint8")

    def bind(self, trial: Trial, x: Array, out: Array) -> Call:
        arguments, options = self._arguments(trial, x, out)
        return functools.partial(getattr(self.bench_ranks.comm, trial.case.collective), *arguments, **options)

    def algorithm(self, trial: Trial, x: Array, out: Array) -> str:
        arguments, options = self._arguments(trial, x, out)
        return self.bench_ranks.comm.plan(trial.case.collective, *arguments, **options).algorithm

    def _arguments(self, trial: Trial, x: Array, out: Array) -> tuple[tuple[Any, ...], dict[str, Any]]:
        case, rank, dtype = trial.case, self.bench_ranks.rank, NUMBERS[trial.case.dtype]
        library = NUMPY if self.bench_ranks.gpu is None else CUPY
        if library is CUPY and dtype.name.startswith("float8"):
            import_peer("torch", "float8 on the GPU", "torch")
            library = PYTORCH
        x, out = (wrap_bytes(memory, library, (memory.nbytes // dtype.itemsize,), dtype) for memory in (x, out))
        if case.collective == "sendrecv":
            destination, source = case.neighbours(rank)
            return (x, destination, out, source), {"stream": self.stream}
        options = {
            "op": case.op,
            "root": case.root,
            "out": out if case.expected_pieces(rank) else None,
            "algorithm": trial.algorithm,
            "stream": self.stream,
        }
        return (x,), {name: value for name, value in options.items() if value is not None}


def import_peer(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, RuntimeError) as error:
        raise AllsumError(f"{purpose} needs {module} ({error}). Install the extra: allsum[{extra}]") from None


def nccl_environment(one_machine: bool, blocks_when_sharing: int | None) -> dict[str, str]:
    """The settings that made NCCL fastest. The user's own take precedence."""
    tuned = {"NCCL_GRAPH_MIXING_SUPPORT": "0"}  # graphs and eager calls are never in flight together here
    if one_machine:
        tuned |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    if blocks_when_sharing:
        tuned |= {
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "NCCL_MEM_SYNC_DOMAIN": "0",
            "NCCL_CGA_CLUSTER_SIZE": "0",
            "NCCL_MIN_CTAS": str(blocks_when_sharing),
            "NCCL_MAX_CTAS": str(blocks_when_sharing),
        }
    return {name: os.environ.get(name, value) for name, value in tuned.items()}


def require_nccl(sharing: bool) -> None:
    if nccl.version() < nccl.SHARED_GPU_SINCE and sharing:
        found, needed = (".".join(map(str, version)) for version in (nccl.version(), nccl.SHARED_GPU_SINCE))
        raise AllsumError(
            f"NCCL {found} cannot run ranks that share a GPU; set ALLSUM_NCCL_LIBRARY to {needed} or later"
        )


class Nccl(Library):
    def __init__(self, bench_ranks: BenchRanks, stream: Stream) -> None:
        super().__init__(bench_ranks, stream)
        self.version = "NCCL {}.{}.{}".format(*nccl.version())
        if bench_ranks.threads:
            self._communicator = bench_ranks.together(nccl.init_all, bench_ranks.gpu or 0)
        else:
            identity = bench_ranks.comm.broadcast_object(nccl.unique_id() if bench_ranks.rank == 0 else None)
            self._communicator = nccl.init_rank(identity, bench_ranks.size, bench_ranks.rank)

    def supports(self, trial: Trial) -> bool:
        case = trial.case
        return (
            case.dtype in nccl.DATA_TYPES
            and case.op in (None, *nccl.OPS)
            and not (trial.in_place and case.collective in ("all_to_all", "sendrecv"))
            and (trial.arrays == "ordinary" or nccl.version() >= nccl.WINDOWS_SINCE)
            and (case.collective not in ("all_to_all", "gather", "scatter") or nccl.version() >= nccl.ALL_TO_ALL_SINCE)
        )

    def allocate_shared(self, nbytes: int) -> Array:
        def register(buffers: list[tuple[int, int]]) -> list[None]:
            nccl.register_windows(buffers, window_bytes)
            return [None] * len(buffers)

        window_bytes = -(-nbytes // 4096) * 4096  # NCCL_WIN_REQUIRED_ALIGNMENT
        pointer = nccl.allocate(window_bytes)
        self.bench_ranks.together(register, (self._communicator, pointer))
        cuda = import_cupy().cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(pointer, nbytes, self, self.bench_ranks.gpu), 0)
        return import_cupy().ndarray(nbytes, "uint8", memory)

    def bind(self, trial: Trial, x: Array, out: Array) -> Call:
        case, queue = trial.case, (self._communicator, self.stream.ptr)
        source, target = view(x, "x")[0], view(out, "out")[0]
        elements = case.count, nccl.DATA_TYPES[case.dtype]
        if case.collective == "sendrecv":
            right, left = case.neighbours(self.bench_ranks.rank)
            send, receive = nccl.function("ncclSend"), nccl.function("ncclRecv")
            return lambda: (send(source, *elements, right, *queue), receive(target, *elements, left, *queue))
        options = [value for value in (case.op and nccl.OPS[case.op], case.root) if value is not None]
        function = nccl.function(_NCCL_FUNCTIONS[case.collective])
        return functools.partial(function, source, target, *elements, *options, *queue)

    def exchange(self, sends: Iterable[Array], receives: Iterable[Array]) -> None:
        """Inside a group: one array to each rank, and one from each."""
        for name, arrays in (("ncclSend", sends), ("ncclRecv", receives)):
            for peer, array in enumerate(arrays):
                if array.nbytes:
                    elements = view(array, name)[0], array.nbytes, nccl.DATA_TYPES["uint8"]
                    nccl.function(name)(*elements, peer, self._communicator, self.stream.ptr)

    def group(self) -> AbstractContextManager[None]:
        return nccl.group()

    def close(self) -> None:
        def destroy(communicators: list[int]) -> list[None]:
            return [nccl.function("ncclCommDestroy")(communicator) for communicator in communicators]

        self.bench_ranks.together(destroy, self._communicator)


class Mpi(Library):
    def __init__(self, bench_ranks: BenchRanks, stream: Stream) -> None:
        super().__init__(bench_ranks, stream)
        self._mpi = import_peer("mpi4py.MPI", "--against mpi", "mpi")
        self._world = self._mpi.COMM_WORLD
        if (self._world.rank, self._world.size) != (bench_ranks.rank, bench_ranks.size):
            raise AllsumError(
                f"mpi4py sees a world of {self._world.size}, not {bench_ranks.size}; "
                "start the ranks with the mpirun of the MPI library that mpi4py loads"
            )
        name, version = self._mpi.get_vendor()
        self.version = f"{name} {'.'.join(map(str, version))}"

    def supports(self, trial: Trial) -> bool:
        case, dtype = trial.case, NUMBERS[trial.case.dtype]
        if case.op and (
            case.op not in _MPI_OPS or dtype.kind == "bool" or (dtype.kind == "float" and dtype.itemsize < 4)
        ):
            return False
        # In place, MPI leaves the result of a reduce-scatter at the start of the array, not at this rank's piece.
        return not (trial.in_place and case.collective in ("sendrecv", "reduce_scatter"))

    def bind(self, trial: Trial, x: Array, out: Array) -> Call:
        case, world, dtype = trial.case, self._world, NUMBERS[trial.case.dtype]
        x, out = (memory.view(dtype.numpy if case.op else f"u{min(dtype.itemsize, 8)}") for memory in (x, out))
        op = case.op and getattr(self._mpi, _MPI_OPS[case.op])
        here = trial.in_place and case.root in (None, self.bench_ranks.rank)
        source = self._mpi.IN_PLACE if here else x
        right, left = case.neighbours(self.bench_ranks.rank)
        calls: dict[str, Call] = {
            "all_reduce": functools.partial(world.Allreduce, source, out, op),
            "reduce": functools.partial(world.Reduce, source, out, op, case.root),
            "broadcast": functools.partial(world.Bcast, out, case.root),
            "all_gather": functools.partial(world.Allgather, source, out),
            "reduce_scatter": functools.partial(world.Reduce_scatter_block, x, out, op),
            "gather": functools.partial(world.Gather, source, out, case.root),
            "scatter": functools.partial(world.Scatter, x, self._mpi.IN_PLACE if here else out, case.root),
            "all_to_all": functools.partial(world.Alltoall, source, out),
            "sendrecv": functools.partial(world.Sendrecv, x, right, 0, out, left),
        }
        call = calls[case.collective]
        if case.collective == "broadcast" and case.root == self.bench_ranks.rank and not trial.in_place:

            def send_and_keep() -> None:
                world.Bcast(x, case.root)
                out[:] = x  # while the others still receive

            return send_and_keep
        return call


@contextlib.contextmanager
def process_group(backend: str, bench_ranks: BenchRanks) -> Iterator[Any]:
    """Give `torch.distributed`, with these ranks as its default group."""
    distributed, comm = importlib.import_module("torch.distributed"), bench_ranks.comm
    with tempfile.TemporaryDirectory(prefix="allsum-") as folder:
        store = "env://"
        if comm.local_size == comm.size:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store = comm.broadcast_object(f"file://{folder}/store")
        distributed.init_process_group(backend, store, rank=comm.rank, world_size=comm.size)
        yield distributed
        distributed.destroy_process_group()
        bench_ranks.barrier()


class Gloo(Library):
    def __init__(self, bench_ranks: BenchRanks, stream: Stream) -> None:
        super().__init__(bench_ranks, stream)
        self.version = f"Gloo of PyTorch {import_peer('torch', '--against gloo', 'torch').__version__}"
        self._group = contextlib.ExitStack()
        self._distributed = self._group.enter_context(process_group("gloo", bench_ranks))

    def supports(self, trial: Trial) -> bool:
        case = trial.case
        return (
            case.dtype in _GLOO_DTYPES
            and case.op in (None, *_GLOO_OPS)
            and not (trial.in_place and case.collective in ("all_to_all", "sendrecv"))
        )

    def bind(self, trial: Trial, x: Array, out: Array) -> Call:
        case, gloo, dtype = trial.case, self._distributed, NUMBERS[trial.case.dtype]
        x, out = (wrap_bytes(memory, PYTORCH, (memory.nbytes // dtype.itemsize,), dtype) for memory in (x, out))
        op = case.op and getattr(gloo.ReduceOp, _GLOO_OPS[case.op])
        # Later versions of PyTorch warn about the old names.
        all_gather = getattr(gloo, "all_gather_single", None) or gloo.all_gather_into_tensor
        reduce_scatter = getattr(gloo, "reduce_scatter_single", None) or gloo.reduce_scatter_tensor
        is_root = case.root == self.bench_ranks.rank
        right, left = case.neighbours(self.bench_ranks.rank)
        calls: dict[str, Call] = {
            "all_reduce": lambda: gloo.all_reduce(out, op),
            "reduce": lambda: gloo.reduce(out, case.root, op),
            "broadcast": lambda: gloo.broadcast(out, case.root),
            "all_gather": lambda: all_gather(out, x),
            "reduce_scatter": lambda: reduce_scatter(out, x, op),
            "gather": lambda: gloo.gather(x, list(out.chunk(case.ranks)) if is_root else None, case.root),
            "scatter": lambda: gloo.scatter(out, list(x.chunk(case.ranks)) if is_root else None, case.root),
            "all_to_all": lambda: gloo.all_to_all_single(out, x),
            "sendrecv": lambda: [work.wait() for work in (gloo.irecv(out, left), gloo.isend(x, right))],
        }
        call = calls[case.collective]
        only_in_place = case.collective in ("all_reduce", "reduce") or (case.collective == "broadcast" and is_root)
        return (lambda: (out.copy_(x), call())) if only_in_place and not trial.in_place else call

    def close(self) -> None:
        self._group.close()


LIBRARIES: dict[str, type[Library]] = {"allsum": Allsum, "nccl": Nccl, "mpi": Mpi, "gloo": Gloo}
