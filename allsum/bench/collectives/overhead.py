"""`allsum bench host` and `allsum bench startup`: the time that is not spent moving data."""

import ctypes
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum import kernels
from allsum.bench.collectives import options
from allsum.bench.collectives.patterns import DELAY
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, Job, is_reporter, launcher_ranks, require_no_launcher, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_host
from allsum.errors import AllsumError
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.devices import call, driver, get_gpu
from allsum.runtime.launch import load_kernel
from allsum.validation import rank_input, reference_all_reduce, verify_all_reduce_sum

_COUNT = 256  # elements: small, so that the GPU's queue drains quickly
_ALIGNMENTS = 4  # that the end of a float32 array can have. The first call with each loads a kernel
_BARE_LAUNCH, _TORCH_ADD = "bare launch with cuda.bindings", "torch.add(x, x, out=y)"


def _require_sum(bench_ranks: BenchRanks, out: Array) -> None:
    expected = reference_all_reduce([rank_input(rank, _COUNT, "float32") for rank in range(bench_ranks.size)])
    if not (result := verify_all_reduce_sum(out, expected, 0)):
        raise AllsumError(f"the all-reduce is wrong on rank {bench_ranks.rank}: {result}")


def _bare_launch(gpu: int) -> Callable[[], object]:
    """An empty kernel through cuda.bindings, with all that can be prepared made beforehand."""
    argument = ctypes.c_int64(0)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(argument))
    function, launch, stream = load_kernel(DELAY, get_gpu(gpu)).function, driver().cuLaunchKernel, driver().CUstream(0)
    address = ctypes.addressof(parameters)
    return lambda _keep=(argument, parameters): launch(function, 1, 1, 1, 1, 1, 1, 0, stream, address, 0)  # type: ignore[misc]


def _library_calls(
    bench_ranks: BenchRanks, put: Callable[[Array], Array], count: int
) -> tuple[dict[str, Callable[[], object]], Callable[[], None]]:
    """What is timed on one library's arrays, each up to `count` times, and a check of the results."""
    comm, values = bench_ranks.comm, rank_input(bench_ranks.rank, _COUNT, "float32")
    x, y, awaited, doubled, normed = (put(values) for _ in range(5))
    memory = put(np.resize(values, _COUNT + (_COUNT + 1) * (count + _ALIGNMENTS)))
    fresh = iter([memory[_COUNT * step :][: _COUNT + step] for step in range(count + _ALIGNMENTS)])
    for _ in range(_ALIGNMENTS):
        comm.all_reduce(next(fresh))

    def check() -> None:
        for out in (y, awaited, comm.all_reduce(x), comm.all_reduce(memory[_COUNT:][: _COUNT + count])[:_COUNT]):
            _require_sum(bench_ranks, out)
        for out, expected in ((doubled, values + values), (normed, kernels.rms_norm(values, values))):
            if not np.allclose(np.asarray(to_device(out, "cpu")), expected):
                raise AllsumError(f"a kernel's result is wrong on rank {bench_ranks.rank}")

    add, rms_norm = kernels.add, kernels.rms_norm
    functions: dict[str, Callable[[], object]] = {
        "all_reduce(x, out=y)": lambda: comm.all_reduce(x, out=y),
        "all_reduce(x)": lambda: comm.all_reduce(x),
        "all_reduce(x), new length and address": lambda: comm.all_reduce(next(fresh)),
        "all_reduce(x, out=y), async and wait": lambda: comm.all_reduce(x, out=awaited, async_op=True).wait(),
        "all_reduce(x), async and wait": lambda: comm.all_reduce(x, async_op=True).wait(),
        "kernels.add(x, x, out=y)": lambda: add(x, x, out=doubled),
        "kernels.rms_norm(x, w, out=y)": lambda: rms_norm(x, x, out=normed),
    }
    return functions, check


def _time_enqueueing(bench_ranks: BenchRanks, calls: int, repeats: int) -> Iterator[Any]:
    comm, warmup = bench_ranks.comm, max(calls // 5, 1)
    assert bench_ranks.gpu is not None
    values = rank_input(bench_ranks.rank, _COUNT, "float32")
    x, planned = (to_device(values, comm.device) for _ in range(2))
    plan, checks = comm.plan("all_reduce", x, out=planned), [lambda: _require_sum(bench_ranks, planned)]
    # Each has the peer that it is compared with. All are called through one Python frame.
    functions: dict[str, tuple[Callable[[], object], str | None]] = {
        _BARE_LAUNCH: (_bare_launch(bench_ranks.gpu), None),
        "plan()": (lambda: plan(), _BARE_LAUNCH),
    }
    libraries = {"CuPy": lambda array: to_device(array, comm.device)}
    if importlib.util.find_spec("torch") and (torch := importlib.import_module("torch")).cuda.is_available():
        libraries["PyTorch"] = lambda array: torch.from_numpy(array).to(comm.device)
        tensor, doubled = (libraries["PyTorch"](values) for _ in range(2))
        functions[_TORCH_ADD] = (lambda: torch.add(tensor, tensor, out=doubled), None)
    for library, put in libraries.items():
        timed, check = _library_calls(bench_ranks, put, repeats * (calls + warmup))
        functions |= {f"{name}, {library}": (function, _TORCH_ADD) for name, function in timed.items()}
        checks.append(check)
    yield READY

    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats):  # in turns, so that a change in the processor's speed affects all alike
        for name, (function, _) in functions.items():
            bench_ranks.barrier()
            samples[name] += time_on_host(function, calls=calls, repeats=1, warmup=warmup)
            comm.synchronize()
            call("cuCtxSynchronize")
    for check in checks:
        check()
    times = {name: statistics.median(seconds) * 1e6 for name, seconds in samples.items()}
    rows = [
        {
            "call": name,
            "time_us": times[name],
            "peer": peer,
            "ratio": times[name] / times[peer] if peer in times else None,
        }
        for name, (_, peer) in functions.items()
    ]
    yield describe_machine(bench_ranks.gpu), rows


def host(
    ranks: options.RanksOption = None,
    calls: Annotated[
        int, Option("-n", "--iters", min=1, max=500, help="Calls in a run; more would fill the queue.")
    ] = 50,
    repeats: Annotated[int, Option(min=1, help="Runs, of which the median counts.")] = 5,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time how long one of several process ranks takes to enqueue a GPU all-reduce, or a kernel."""
    report = Report("host", *((json_path, csv_path) if is_reporter() else ()))
    device = options.resolve_device("cuda")
    size = options.resolve_ranks(ranks or (None if launcher_ranks() else 2), device)
    [(report.machine, report.rows)] = run_jobs([Job(_time_enqueueing, (calls, repeats), size, device)])
    columns = Column("call", 47), Column("µs", 7, ".2f"), Column("ratio", 6, ".2f"), Column("to", 31)
    with options.reporting():
        print(f"Host time on rank 0 of {size} processes; {report.machine['gpu']}, {report.machine['cpu']}")
        print(table_header(columns))
        for row in report.rows:
            print(table_row(columns, [row["call"], row["time_us"], row["ratio"], row["peer"]]))
    report.save()
    return 0


def _time_first_call(bench_ranks: BenchRanks) -> Iterator[Any]:
    x = to_device(rank_input(bench_ranks.rank, _COUNT, "float32"), bench_ranks.comm.device)
    yield READY
    bench_ranks.barrier()
    start = time.perf_counter()
    out = bench_ranks.comm.all_reduce(x)
    bench_ranks.comm.synchronize()
    seconds, finished = time.perf_counter() - start, time.monotonic()
    _require_sum(bench_ranks, out)
    yield describe_machine(bench_ranks.gpu), *np.max(bench_ranks.gather((seconds, finished)), axis=0).tolist()


def startup(
    ranks: options.RanksOption = None,
    device: options.DeviceOption = "auto",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time the first all-reduce of new process ranks, with an empty cache of compiled kernels and with a warm one."""
    require_no_launcher()
    report = Report("startup", json_path, csv_path)
    device = options.resolve_device(device)
    job = Job(_time_first_call, (), options.resolve_ranks(ranks, device), device)
    with tempfile.TemporaryDirectory(prefix="allsum-") as cache:
        # NVRTC has a cache of its own in the driver's, which would hide its work.
        job = replace(job, environment={"ALLSUM_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"})
        for state in ("empty", "warm"):
            start = time.monotonic()
            [(report.machine, seconds, finished)] = run_jobs([job])
            report.rows.append(
                {
                    "ranks": job.ranks,
                    "cache": state,
                    "first_call_seconds": seconds,
                    "from_start_seconds": finished - start,
                }
            )
    columns = Column("cache", 5), Column("the call", 9, ".3f"), Column("from the start of Python", 25, ".3f")
    print(
        f"Seconds to the first all-reduce of {job.ranks} processes; {report.machine.get('gpu', report.machine['cpu'])}"
    )
    print(table_header(columns), *(table_row(columns, list(row.values())[1:]) for row in report.rows), sep="\n")
    report.save()
    return 0
