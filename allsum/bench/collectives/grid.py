"""`allsum bench grid`: fixed rank counts and sizes against the best peer, summed up as ratios."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Annotated, Any

from typer import Argument, Option

from allsum.bench.collectives import options
from allsum.bench.collectives.cases import Arrays, Case, Measurement, Method, Trial
from allsum.bench.collectives.measure import Setup, measure_points
from allsum.bench.command import CsvOption, JsonOption, PlotOption
from allsum.bench.ranks.jobs import is_reporter, run_jobs
from allsum.bench.report import Column, Plot, Report, Row, format_bytes, progress, table_header, table_row
from allsum.runtime.dtypes import NUMBERS

_HOST_SIZES = "1K,16K,128K,1M,8M,64M"
_GPU_SIZES = f"{_HOST_SIZES},256M"
_SMALL_BYTES = 16 << 10  # up to here latency is all, and the summary shows those points apart
_KINDS: dict[str, tuple[Arrays, ...]] = {
    "ordinary": ("ordinary",),
    "registered": ("registered",),
    "shared": ("shared",),
    "both": ("ordinary", "shared"),
}

_KIND_COLUMNS = {
    "algorithm": Column("algorithm", 9),
    "time_us": Column("allsum", 9, ".2f"),
    "peer_us": Column("peer", 9, ".2f"),
    "ratio": Column("ratio", 5, ".2f"),
    "bfloat16_us": Column("bfloat16", 9, ".2f"),
    "share_of_copy_bound": Column("bound", 5, ".0%"),
}


def command(
    collectives: Annotated[list[str] | None, Argument(help="Default: all_reduce.", show_default=False)] = None,
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8; on the CPU, 2.")] = None,
    sizes: Annotated[str | None, Option(help=f"Default: {_GPU_SIZES}; on the CPU, up to 64M.")] = None,
    device: options.DeviceOption = "auto",
    against: Annotated[str | None, Option(help="nccl, mpi, gloo or none. Default: nccl; on the CPU, mpi.")] = None,
    arrays: Annotated[
        str, Option(help="ordinary, registered, shared (from comm.empty), or both: the first and last.")
    ] = "both",
    bfloat16: Annotated[bool, Option(help="Time reductions of bfloat16 beside float32.")] = True,
    algorithm: options.AlgorithmOption = None,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
    plot_path: PlotOption = None,
) -> int:
    """Time float32 collectives against a peer over a grid of rank counts and sizes, and check every result."""
    names = list(dict.fromkeys(map(options.collective_named, collectives or ["all_reduce"])))
    report = Report("grid", *((json_path, csv_path, plot_path) if is_reporter() else ()))
    kinds = _KINDS[options.choose(arrays, _KINDS, "--arrays")]
    for name in names:
        options.require_algorithm(algorithm, name)
    if algorithm == "direct" and arrays != "registered":
        kinds = ("shared",)
    needed = options.PEER_DEVICES.get(options.choose(against or "none", [*options.PEER_DEVICES, "none"], "--against"))
    device = options.resolve_device(needed if needed and device == "auto" else device)
    if needed and not device.startswith(needed):
        raise ValueError(f"--against {against} compares arrays on {needed}, but --device is {device}")
    on_gpu = device != "cpu"
    peers = [] if against == "none" else [against or ("nccl" if on_gpu else "mpi")]
    byte_sizes = [
        options.parse_size(size, "--sizes") for size in (sizes or (_GPU_SIZES if on_gpu else _HOST_SIZES)).split(",")
    ]

    method = Method(graph=on_gpu, warmup=0 if on_gpu else 1, repeats=5 if on_gpu else 9)
    jobs = []
    for size in options.rank_counts(ranks, device):
        cases = [Case.of_size(name, size, nbytes) for name in names for nbytes in byte_sizes]
        if not all(case.count for case in cases):
            raise ValueError(f"--sizes is {sizes!r}; expected at least one float32 element for each of {size} ranks")
        points = [(method, _trials(case, kinds, bfloat16, algorithm, peers)) for case in cases]
        jobs.append(options.make_job(measure_points, (points, 1, True), size, device, peers))

    comparisons: list[Row] = []
    columns = [
        Column("collective", 14),
        Column("size", 8),
        *[*_KIND_COLUMNS.values()] * len(kinds),
        Column("#wrong", 6),
    ]
    total = len(jobs) * len(names) * len(byte_sizes)
    with options.reporting(), progress(total, "grid", show=is_reporter()) as advance:
        for item in run_jobs(jobs):
            if isinstance(item, Setup):
                setup = item
                report.machine |= setup.machine | setup.peers
                print(_header(setup, kinds, columns))
                continue
            report.rows += (setup.row() | measurement.row() for measurement in item)
            compared = [_compare(item, kind, setup) for kind in kinds]
            comparisons += compared
            case, wrong = item[0].trial.case, sum(measurement.wrong or 0 for measurement in item)
            figures = [row[key] for row in compared for key in _KIND_COLUMNS]
            print(table_row(columns, [case.collective, format_bytes(case.nbytes), *figures, wrong]), flush=True)
            advance()
        report.summary = [_summarize(name, kind, comparisons) for name in names for kind in kinds]
        wrong = sum(row["wrong"] or 0 for row in report.rows)
        print(
            "", *map(_summary_line, report.summary), f"Wrong elements: {wrong} {'FAILED' if wrong else 'OK'}", sep="\n"
        )
    report.save(_plot(comparisons, setup))
    return 1 if wrong else 0


def _trials(
    case: Case, kinds: Sequence[Arrays], bfloat16: bool, algorithm: str | None, peers: list[str]
) -> list[Trial]:
    cases = [case, replace(case, dtype="bfloat16", count=2 * case.count)] if bfloat16 and case.op else [case]
    trials = [Trial(each, arrays=kind, algorithm=algorithm) for each in cases for kind in kinds]
    trials += (Trial(case, peer) for peer in peers)
    return [*trials, Trial(case, "nccl", "shared")] if "nccl" in peers and "shared" in kinds else trials


def _least_bytes(case: Case) -> int:
    """What all ranks together must move: each input read once, and each output written once."""
    inputs = case.input_count * (1 if case.collective in ("broadcast", "scatter") else case.ranks)
    outputs = sum(len(case.expected_pieces(rank)) for rank in range(case.ranks)) * case.count
    return (inputs + outputs) * NUMBERS[case.dtype].itemsize


def _compare(point: list[Measurement], kind: Arrays, setup: Setup) -> dict[str, Any]:
    """allsum on one kind of array, beside the peer's best on that kind or on ordinary arrays."""
    ours, *narrow = (m for m in point if m.trial.library == "allsum" and m.trial.arrays == kind)
    theirs = [
        m.seconds for m in point if m.trial.library != "allsum" and m.trial.arrays in (kind, "ordinary") and m.seconds
    ]
    case, seconds = ours.trial.case, ours.seconds
    assert seconds
    # Smaller arrays stay in the cache, where the rate of a copy through memory bounds nothing.
    bound = _least_bytes(case) / setup.copy_rate if setup.copy_rate and case.nbytes >= 64 << 20 else None
    return {
        "collective": case.collective,
        "ranks": case.ranks,
        "size_bytes": case.nbytes,
        "arrays": kind,
        "algorithm": ours.algorithm,
        "time_us": seconds * 1e6,
        "peer_us": min(theirs) * 1e6 if theirs else None,
        "ratio": min(theirs) / seconds if theirs else None,
        "bfloat16_us": narrow[0].row()["time_us"] if narrow else None,
        "share_of_copy_bound": bound and bound / seconds,
    }


def _header(setup: Setup, kinds: Sequence[Arrays], columns: list[Column]) -> str:
    facts = [setup.placement, *(f"the peer is {version}" for version in setup.peers.values())]
    if setup.copy_rate:
        facts.append(f"a copy moves {setup.copy_rate / 1e12:.2f} TB/s")
    width = len(table_header(list(_KIND_COLUMNS.values())))
    titles = " ".join(f"{'comm.empty' if kind == 'shared' else kind} arrays, µs".center(width) for kind in kinds)
    return f"\n{'; '.join(facts)}\n{' ' * len(table_header(columns[:2]))} {titles.rstrip()}\n{table_header(columns)}"


def _summarize(collective: str, kind: Arrays, comparisons: list[Row]) -> Row:
    rows = [row for row in comparisons if (row["collective"], row["arrays"]) == (collective, kind)]
    rated = [row for row in rows if row["ratio"]]
    largest = max(row["size_bytes"] for row in rows)
    shares = [row["share_of_copy_bound"] for row in rows if row["size_bytes"] == largest and row["share_of_copy_bound"]]
    return {
        "collective": collective,
        "arrays": kind,
        "mean_ratio": geometric_mean(row["ratio"] for row in rated) if rated else None,
        "least_ratio_small": min((row["ratio"] for row in rated if row["size_bytes"] <= _SMALL_BYTES), default=None),
        "least_ratio_large": min((row["ratio"] for row in rated if row["size_bytes"] > _SMALL_BYTES), default=None),
        "worst_bfloat16_ratio": max((r["bfloat16_us"] / r["time_us"] for r in rows if r["bfloat16_us"]), default=None),
        "least_share_of_copy_bound": min(shares, default=None),
    }


def _summary_line(summary: Row) -> str:
    phrases = {
        "mean_ratio": "geometric mean {:.2f}×",
        "least_ratio_small": f"least {{:.2f}}× up to {format_bytes(_SMALL_BYTES)}",
        "least_ratio_large": f"least {{:.2f}}× above {format_bytes(_SMALL_BYTES)}",
        "worst_bfloat16_ratio": "bfloat16 takes at most {:.2f}× as long",
        "least_share_of_copy_bound": "at least {:.1%} of the copy bound at the largest size",
    }
    figures = "; ".join(phrase.format(summary[key]) for key, phrase in phrases.items() if summary[key])
    kind = "comm.empty" if summary["arrays"] == "shared" else summary["arrays"]
    return f"{summary['collective']}, {kind} arrays: {figures or 'nothing to compare with'}"


def _plot(comparisons: list[Row], setup: Setup) -> Plot:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    peer = next(iter(setup.peers.values()), "")
    ordered = sorted(comparisons, key=lambda row: (row["collective"], row["ranks"], row["size_bytes"]))
    for row, (label, key) in itertools.product(ordered, (("allsum", "time_us"), (peer, "peer_us"))):
        if row[key]:
            curves = panels[f"{row['collective']}, {row['ranks']} ranks"]
            curves[f"{label}, {row['arrays']} arrays"].append((row["size_bytes"], row[key]))
    return Plot(panels, "size", "time of one call (µs)", f"float32; {setup.placement.split(' ', 1)[1]}")
