"""`allsum tune`: measure where one algorithm should hand over to the next on this machine, and save that."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.cases import COLLECTIVES, Case, Method, Trial
from allsum.bench.collectives.measure import Harness, Setup
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, format_bytes, progress, table_header, table_row
from allsum.collectives.algorithms.tuning import Hardware, Tuning, default_tuning, save_tuning
from allsum.collectives.interconnect import Interconnect
from allsum.errors import AllsumError
from allsum.runtime.devices import Gpu, get_gpu, processor_name

Curve = list[float]  # seconds, for each size

_GPU_SIZES = [1 << power for power in range(11, 25)]
_HOST_SIZES = [1 << power for power in range(8, 18)]
_TUNED = [name for name in COLLECTIVES if name != "sendrecv"]
_CURVES = [
    *(("all_reduce", form) for form in ("one-shot", "two-shot", "staged", "direct")),
    *((name, form) for name in _TUNED if name != "all_reduce" for form in ("packet", "staged")),
]
_COLUMNS = Column("collective", 14), Column("cross-over", 20), Column("default", 10), Column("measured", 10)


def command(
    ranks: options.RanksOption = None,
    device: options.DeviceOption = "auto",
    save: Annotated[bool, Option(help="Save the table, for later jobs with these ranks on this hardware.")] = True,
) -> int:
    """Measure the message sizes at which algorithms hand over on this machine, and save them."""
    device = options.resolve_device(device)
    ranks = options.resolve_ranks(ranks, device)
    if ranks < 2:
        raise ValueError(f"--ranks is {ranks}; expected at least 2")
    sizes = _HOST_SIZES if device == "cpu" else _GPU_SIZES
    with options.reporting():
        results = run_jobs([options.make_job(measure_curves, (sizes,), ranks, device)])
        setup: Setup
        setup, hardware = next(results)
        print(f"Tuning {setup.placement}", flush=True)
        curves = {}
        with progress(len(_CURVES), "tune", show=is_reporter()) as advance:
            for key, curve in results:
                curves[key] = curve
                advance()
        tuning = choose_tuning(hardware, sizes, curves)
        print(table_header(_COLUMNS))
        for (collective, step, default), (*_, measured) in zip(
            *map(cross_overs, (default_tuning(hardware), tuning)), strict=True
        ):
            print(table_row(_COLUMNS, [collective, step, format_limit(default), format_limit(measured)]))
        if save and is_reporter():
            print(f"Saved in {save_tuning(hardware, tuning)}")
    return 0


def measure_curves(bench_ranks: BenchRanks, sizes: Sequence[int]) -> Iterator[Any]:
    """A job: it yields its setup and hardware, and then the times of each form of each collective."""
    trials = {
        (name, form): [
            Trial(
                Case.of_size(name, bench_ranks.size, size),
                arrays="shared" if form == "direct" else "ordinary",
                algorithm=form,
            )
            for size in sizes
        ]
        for name, form in _CURVES
    }
    harness = Harness(bench_ranks, [trial for curve in trials.values() for trial in curve])
    gpu = None if bench_ranks.gpu is None else get_gpu(bench_ranks.gpu)
    hardware = _hardware(bench_ranks, gpu)
    yield READY
    yield harness.describe(), hardware
    method = Method(iterations=None if bench_ranks.gpu is None else 30, graph=bench_ranks.gpu is not None, warmup=0)
    for (name, form), curve in trials.items():
        measurements = [harness.measure(trial, method) for trial in curve]
        if any(measurement.wrong for measurement in measurements):
            raise AllsumError(f"{name} ({form}) gave wrong elements, so nothing was saved; run `allsum check`")
        yield (name, form), [measurement.seconds for measurement in measurements]
    harness.close()


def _hardware(bench_ranks: BenchRanks, gpu: Gpu | None) -> Hardware:
    if gpu is None:
        return Hardware(processor_name(), bench_ranks.size, gpus=0)
    found, comm = Interconnect.survey(gpu, bench_ranks.gather), bench_ranks.comm
    through_host = comm.plan("broadcast", comm.empty(1, "uint8")).transport == "host"
    return (found.through_host() if through_host else found).hardware


def best_cross_over(sizes: Sequence[int], below: Curve, above: Curve) -> int:
    """The size up to which `below` should run. It minimises the geometric mean, which one noisy point barely moves."""
    taken = min(range(len(sizes) + 1), key=lambda taken: sum(map(math.log, below[:taken] + above[taken:])))
    if taken == len(sizes):
        return sizes[-1]
    return math.isqrt(sizes[taken - 1] * sizes[taken]) if taken else 0


def choose_tuning(hardware: Hardware, sizes: Sequence[int], curves: dict[tuple[str, str], Curve]) -> Tuning:
    def joined(limit: int, below: Curve, above: Curve) -> Curve:
        return [small if size <= limit else large for size, small, large in zip(sizes, below, above, strict=True)]

    one_shot, two_shot, staged, direct = (curves[key] for key in _CURVES[:4])
    one_shot_bytes = best_cross_over(sizes, one_shot, two_shot)
    packet = joined(one_shot_bytes, one_shot, two_shot)
    curves = curves | {("all_reduce", "packet"): packet}
    packet_bytes = {name: best_cross_over(sizes, curves[name, "packet"], curves[name, "staged"]) for name in _TUNED}
    direct_bytes = best_cross_over(sizes, joined(packet_bytes["all_reduce"], packet, staged), direct)
    return Tuning(one_shot_bytes, direct_bytes, default_tuning(hardware).packet_bytes | packet_bytes)


def cross_overs(tuning: Tuning) -> list[tuple[str, str, int]]:
    return [
        ("all_reduce", "one-shot to two-shot", tuning.one_shot_bytes),
        ("all_reduce", "comm.empty to direct", tuning.direct_bytes),
        *((name, "packet to staged", tuning.packet_bytes[name]) for name in _TUNED),
    ]


def format_limit(nbytes: int) -> str:
    return "never" if nbytes >= 1 << 50 else format_bytes(nbytes)
