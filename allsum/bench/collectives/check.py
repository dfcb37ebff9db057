"""`allsum check`: test this machine's links, then every collective and algorithm, bit for bit."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.cases import COLLECTIVES, Arrays, Case, Measurement, Method, Trial
from allsum.bench.collectives.measure import Point, Setup, measure_points
from allsum.bench.info import describe
from allsum.bench.ranks.jobs import is_reporter, run_jobs
from allsum.bench.report import Column, Report, Row, format_bytes, progress, table_header, table_row
from allsum.errors import AllsumError, RankError

_LINK_BYTES = 16, 16 << 20
# Elements in a piece: one, a ragged few, and enough to go round the workspace's slots.
_COUNTS = 1, 1025, 70_001
_LARGE_BYTES = 40 << 20
_NCCL_SIZES = [1 << power for power in range(10, 27, 2)]
_MOST_FAULTS_SHOWN = 10

_LINK_COLUMNS = Column("ranks", 9), Column("latency µs", 11, ".2f"), Column("GB/s each way", 14, ".1f"), Column("", 6)
_NCCL_COLUMNS = Column("size", 9), Column("allsum µs", 11, ".2f"), Column("NCCL µs", 11, ".2f")
_VARIANTS: dict[str, tuple[str | None, Arrays]] = {
    "automatic": (None, "ordinary"),
    **{name: (name, "shared" if name == "direct" else "ordinary") for name in options.ALGORITHMS},
}
_COLLECTIVE_COLUMNS = Column("", 14), *(Column(name, 9) for name in _VARIANTS)


def command(
    ranks: options.RanksOption = None,
    device: options.DeviceOption = "auto",
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Save a report of this machine.")] = None,
) -> int:
    """Test every link and algorithm of this machine, bit for bit. The exit status is 1 on any fault."""
    report = Report("check", json_path if is_reporter() else None)
    device = options.resolve_device(device)
    ranks = options.resolve_ranks(ranks, device)
    faults: list[str] = []
    with options.reporting():
        links, collectives = _link_points(ranks, device), _collective_points(ranks)
        calls = _run(links, collectives, ranks, device, faults, report.rows)
        remark = _compare_with_nccl(ranks, device, faults, report.rows) if device != "cpu" and not faults else ""
        if faults:
            print(f"\nFAILED: {len(faults)} fault{'s' * (len(faults) > 1)}", *faults[:_MOST_FAULTS_SHOWN], sep="\n  ")
        else:
            checked = f"{len(links)} link{'s' * (len(links) != 1)} and {calls} calls"
            print(f"\nPASSED: {checked}, with no wrong bit. {remark}".rstrip())
    if report.json_path:
        report.machine = {title: dict(facts) for title, facts in describe(ranks, device).items()}
        report.summary = [{"passed": not faults, "calls": calls, "faults": faults, "remark": remark}]
        report.save()
    return 1 if faults else 0


def _link_points(ranks: int, device: str) -> list[Point]:
    method = Method(graph=device != "cpu", warmup=0, repeats=3)
    return [
        (method, [Trial(Case("sendrecv", ranks, nbytes // 4, "uint32", pair=pair)) for nbytes in _LINK_BYTES])
        for pair in itertools.combinations(range(ranks), 2)
    ]


def _collective_points(ranks: int) -> list[Point]:
    method = Method(repeats=0, checks=max(ranks, 2), skewed=True)
    return [(method, list(_collective_trials(name, ranks))) for name in COLLECTIVES]


def _collective_trials(collective: str, ranks: int) -> Iterator[Trial]:
    kind = COLLECTIVES[collective]
    op = "sum" if kind.reduces else None
    # Reductions share their arithmetic, and moves ignore the dtype, so more dtypes would only add kernels to compile.
    dtypes = ("float32", "bfloat16") if collective == "all_reduce" else ("float32",)
    cases = [
        Case(collective, ranks, count, dtype, op, index % ranks if kind.rooted else None)
        for index, (count, dtype) in enumerate(itertools.product(_COUNTS, dtypes))
    ]
    large = Case.of_size(collective, ranks, _LARGE_BYTES, root=ranks - 1)
    for algorithm, arrays in _VARIANTS.values():
        if algorithm not in (None, *kind.algorithms):
            continue
        for index, case in enumerate([*cases, large]):
            yield Trial(
                case, "allsum", arrays, in_place=index % 3 == 2 and collective != "sendrecv", algorithm=algorithm
            )


def _run(
    links: list[Point], collectives: list[Point], ranks: int, device: str, faults: list[str], rows: list[Row]
) -> int:
    """Print each result as it comes, add to `faults` and `rows`, and return how many calls were checked."""
    points, calls, step = links + collectives, 0, "start-up"
    job = options.make_job(measure_points, (points,), ranks, device)
    try:
        with closing(run_jobs([job])) as results, progress(len(points), "check", show=is_reporter()) as advance:
            print(f"Checking {next(results).placement}")
            for index, (method, trials) in enumerate(points):
                case = trials[0].case
                step = "the link between ranks {} and {}".format(*case.pair) if case.pair else case.collective
                if index == len(links):
                    print("\nCollectives, with each rank late in turn", table_header(_COLLECTIVE_COLUMNS), sep="\n")
                elif index == 0:
                    print("\nLinks, in both directions at once", table_header(_LINK_COLUMNS).rstrip(), sep="\n")
                point = next(results)
                print(_link_line(point) if case.pair else _collective_line(point), flush=True)
                faults += _faults(point)
                rows += (each.row() | {"link": case.pair and "{} - {}".format(*case.pair)} for each in point)
                calls += method.checks * len(point)
                advance()
            step = "shutdown"
            next(results, None)
    except AllsumError as error:
        faults.append(f"{step}: {type(error).__name__}: {error}")
    return calls


def _verdict(measurements: list[Measurement]) -> str | None:
    return None if not measurements else "WRONG" if any(each.wrong for each in measurements) else "ok"


def _link_line(point: list[Measurement]) -> str:
    small, large = (measurement.row() for measurement in point)
    pair = "{} - {}".format(*point[0].trial.case.pair or ())
    return table_row(_LINK_COLUMNS, [pair, small["time_us"], large["algbw_gb_per_s"], _verdict(point)])


def _collective_line(point: list[Measurement]) -> str:
    cells = (_verdict([each for each in point if each.trial.algorithm == name]) for name, _ in _VARIANTS.values())
    return table_row(_COLLECTIVE_COLUMNS, [point[0].trial.case.collective, *cells])


def _faults(point: list[Measurement]) -> Iterator[str]:
    for measurement in point:
        if measurement.wrong:
            trial, case = measurement.trial, measurement.trial.case
            call = "link {} - {}".format(*case.pair) if case.pair else case.collective
            details = [
                measurement.algorithm or trial.library,
                f"{case.count} × {case.dtype}",
                *["in place"] * trial.in_place,
            ]
            ranks = ", ".join(
                f"{wrong} on rank {rank}" for rank, wrong in enumerate(measurement.wrong_by_rank or ()) if wrong
            )
            yield f"{call} ({', '.join(details)}): wrong elements: {ranks}"


def _compare_with_nccl(ranks: int, device: str, faults: list[str], rows: list[Row]) -> str:
    """A sentence for the verdict. An NCCL that cannot run is no fault of the machine."""
    cases = [Case.of_size("all_reduce", ranks, size) for size in _NCCL_SIZES]
    points = [(Method(graph=True, warmup=0, repeats=3), [Trial(case), Trial(case, "nccl")]) for case in cases]
    slower = []
    try:
        for item in run_jobs([options.make_job(measure_points, (points,), ranks, device, ["nccl"])]):
            if isinstance(item, Setup):
                print(f"\nAll-reduce of float32 against {item.peers['nccl']}", table_header(_NCCL_COLUMNS), sep="\n")
                continue
            size, (ours, theirs) = format_bytes(item[0].trial.case.nbytes), (each.seconds * 1e6 for each in item)
            print(table_row(_NCCL_COLUMNS, [size, ours, theirs]), flush=True)
            faults += _faults(item)
            rows += (each.row() for each in item)
            slower += [f"{size} ({ours / theirs:.2f}×)"] if theirs < ours else []
    except RankError as error:
        faults.append(f"all_reduce beside NCCL: {type(error).__name__}: {error}")
        return ""
    except AllsumError as error:
        return f"Not compared with NCCL: {error}."
    return f"NCCL is faster at {', '.join(slower)}." if slower else "NCCL is faster at no size."
