"""`allsum bench torch`: time `dist.all_reduce` on the backend "allsum".

On the CPU it is timed beside Gloo. On a GPU, its host time stands beside NCCL's, and that of two ops beside PyTorch's.
"""

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.libraries import Call, import_peer, process_group
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, Job, is_reporter, launcher_ranks, run_jobs
from allsum.bench.report import Column, Report, Row, describe_machine, table_header, table_row
from allsum.errors import AllsumError

_ENQUEUED_BYTES = 1 << 10
_MOST_CALLS = 30  # far fewer than fill a launch queue, which would make the host wait for the GPU
_BYTES_IN_A_RUN = 16 << 20
_COLUMNS = {
    "call": Column("call", 34),
    "size_bytes": Column("bytes", 10),
    "time_us": Column("µs", 9, ".1f"),
    "peer": Column("peer", 23),
    "peer_us": Column("peer µs", 9, ".1f"),
    "speedup": Column("peer / call", 11, ".2f"),
}


def command(
    ranks: options.RanksOption = None,
    device: options.DeviceOption = "auto",
    sizes: Annotated[str, Option(help="The sizes on the CPU.")] = "1K,16K,128K,1M,8M,64M",
    rounds: Annotated[int, Option(min=1, help="How often the contenders take turns. The median counts.")] = 9,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time allsum's PyTorch backend beside Gloo on the CPU. On a GPU, time the host's part of it and of two ops."""
    report = Report("torch", *((json_path, csv_path) if is_reporter() else ()))
    device = options.resolve_device(device)
    size = options.resolve_ranks(ranks or (None if launcher_ranks() else 2), device)
    counts = [max(options.parse_size(text, "--sizes") // 4, 1) for text in sizes.split(",")]
    [(report.machine, report.rows)] = run_jobs([Job(_time_backend, (counts, rounds), size, device)])
    columns = list(_COLUMNS.values())
    with options.reporting():
        what = "Time of a float32 sum in place" if device == "cpu" else "Host time to enqueue a small call"
        print(f"{what}, on {size} processes; {report.machine.get('gpu', report.machine['cpu'])}")
        print(table_header(columns))
        for row in report.rows:
            print(table_row(columns, [row[key] for key in _COLUMNS]))
        if device == "cpu":
            mean = statistics.geometric_mean(row["speedup"] for row in report.rows)
            report.summary = [{"mean_ratio_to_gloo": mean}]
            print(f"geometric mean {mean:.2f}")
    report.save()
    return 0


def _time_backend(bench_ranks: BenchRanks, counts: Sequence[int], rounds: int) -> Iterator[Any]:
    torch = import_peer("torch", "allsum bench torch", "torch")
    importlib.import_module("allsum.integrations.torch")
    torch.set_num_threads(1)
    with process_group("allsum", bench_ranks):
        yield READY
        if bench_ranks.gpu is None:
            gloo = torch.distributed.new_group(backend="gloo")
            rows = [row for count in counts for row in _beside_gloo(torch, gloo, count, rounds)]
        else:
            rows = _beside_nccl(torch, bench_ranks, rounds) + _ops(torch, bench_ranks, rounds)
    yield describe_machine(bench_ranks.gpu) | {"torch": str(torch.__version__)}, rows


def _beside_gloo(torch: Any, gloo: Any, count: int, rounds: int) -> list[Row]:
    distributed, x = torch.distributed, torch.empty(count)
    contenders = {
        "Gloo": lambda: distributed.all_reduce(x, group=gloo),
        "dist.all_reduce": lambda: distributed.all_reduce(x),
    }
    _require_sums(distributed, contenders, x)
    calls = min(max(_BYTES_IN_A_RUN // x.nbytes, 1), _MOST_CALLS)
    return _take_turns(contenders, x.nbytes, calls, rounds, lambda: (x.uniform_(), distributed.barrier()))


def _beside_nccl(torch: Any, bench_ranks: BenchRanks, rounds: int) -> list[Row]:
    """NCCL refuses ranks that share a GPU. So each has a group of its own, in which an average still takes a kernel."""
    distributed, average = torch.distributed, torch.distributed.ReduceOp.AVG
    x = torch.empty(_ENQUEUED_BYTES // 4, device=bench_ranks.comm.device)
    alone = [distributed.new_group([rank], backend="nccl") for rank in range(bench_ranks.size)][bench_ranks.rank]
    world = distributed.group.WORLD
    blocking = {"dist.all_reduce": lambda: distributed.all_reduce(x, group=world)}
    awaited = {
        "dist.all_reduce, async_op and wait": lambda: distributed.all_reduce(x, group=world, async_op=True).wait()
    }
    _require_sums(distributed, blocking | awaited, x)

    def settle() -> None:
        torch.cuda.synchronize()
        distributed.barrier()

    contests = [
        {"NCCL": lambda: distributed.all_reduce(x, average, alone)} | blocking,
        {"NCCL, async_op and wait": lambda: distributed.all_reduce(x, average, alone, True).wait()} | awaited,
    ]
    return [row for contenders in contests for row in _take_turns(contenders, x.nbytes, _MOST_CALLS, rounds, settle)]


def _ops(torch: Any, bench_ranks: BenchRanks, rounds: int) -> list[Row]:
    functional, rows = torch.nn.functional, []
    rms_norm = importlib.import_module("allsum.integrations.torch").rms_norm
    flash_attn_func = importlib.import_module("allsum.integrations.flash_attn").flash_attn_func

    def contests(needs_gradient: bool) -> list[dict[str, Callable[[], Any]]]:
        options = {"device": bench_ranks.comm.device, "dtype": torch.bfloat16, "requires_grad": needs_gradient}
        x, weight, label = (
            torch.randn(1, 128, 4, 128, **options),
            torch.randn(128, **options),
            ", with autograd" * needs_gradient,
        )
        heads_first, shape = x.transpose(1, 2), (128,)
        return [
            {
                "SDPA": lambda: functional.scaled_dot_product_attention(
                    heads_first, heads_first, heads_first, is_causal=True
                ),
                f"flash_attn_func{label}": lambda: flash_attn_func(x, x, x, causal=True),
            },
            {
                "F.rms_norm": lambda: functional.rms_norm(x, shape, weight, 1e-6),
                f"rms_norm{label}": lambda: rms_norm(x, weight, 1e-6),
            },
        ]

    for contenders in contests(False) + contests(True):
        (peer, theirs), (name, ours) = ((name, call()) for name, call in contenders.items())
        if not torch.allclose(ours, theirs.transpose(1, 2) if peer == "SDPA" else theirs, rtol=0.02, atol=0.02):
            raise AllsumError(f"{name} does not give the result of {peer}")
        rows += _take_turns(contenders, ours.nbytes, _MOST_CALLS, rounds, torch.cuda.synchronize)
    return rows


def _require_sums(distributed: Any, contenders: Mapping[str, Call], x: Any) -> None:
    rank, size = distributed.get_rank(), distributed.get_world_size()
    for name, call in contenders.items():
        x.fill_(rank + 1)
        call()
        if not x.eq(size * (size + 1) // 2).all():
            raise AllsumError(f"{name} of {x.nbytes} bytes is wrong on rank {rank}")


def _take_turns(
    contenders: Mapping[str, Call], nbytes: int, calls: int, rounds: int, settle: Callable[[], object]
) -> list[Row]:
    """A row for each contender but the first, which is their peer. Turns let a change in load touch them all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):  # the first only warms up
        for name, call in contenders.items():
            settle()
            call()  # ranks leave it together
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
    settle()
    (peer, peer_us), *others = ((name, statistics.median(times[1:])) for name, times in samples.items())
    return [dict(zip(_COLUMNS, (name, nbytes, us, peer, peer_us, peer_us / us), strict=True)) for name, us in others]
