"""`allsum bench [COLLECTIVE]`: a range of sizes, with the flags and columns of nccl-tests."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated, Any

from typer import Argument, Option

from allsum.bench.collectives import options
from allsum.bench.collectives.cases import COLLECTIVES, PERCENTILES, Arrays, Case, Measurement, Method, Trial
from allsum.bench.collectives.measure import Setup, measure_points
from allsum.bench.collectives.options import unsupported
from allsum.bench.command import CsvOption, JsonOption, PlotOption
from allsum.bench.ranks.jobs import Job, is_reporter, run_jobs
from allsum.bench.report import Column, Plot, Report, Row, progress, table_header, table_row
from allsum.runtime import nccl
from allsum.runtime.dtypes import NUMBERS
from allsum.validation.reduction import defined_ops

_DTYPE_ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
}
_AVERAGES = ("first", "mean", "min", "max")  # nccl-tests numbers them
_MOST_SIZES = 10_000

_CASE_COLUMNS = (Column("size", 11), Column("count", 11), Column("type", 9), Column("redop", 5), Column("root", 4))
_RESULT_COLUMNS = (Column("time", 10, ".2f"), Column("algbw", 7, ".2f"), Column("busbw", 7, ".2f"), Column("#wrong", 6))
_PEER_COLUMNS = (*(Column("time", 10, ".2f"), Column("ratio", 6, ".2f")) * 2, Column("#wrong", 6))


def command(
    collective: Annotated[str, Argument(help=f"One of {', '.join(COLLECTIVES)}.")] = "all_reduce",
    ranks: options.RanksOption = None,
    ngpus: Annotated[int | None, Option("-g", "--ngpus", min=1, help="Ranks in each process, times -t.")] = None,
    nthreads: Annotated[int | None, Option("-t", "--nthreads", min=1, help="See -g.")] = None,
    device: options.DeviceOption = "auto",
    against: Annotated[str, Option(help="Peers to time in the same run: nccl, mpi, gloo, with commas.")] = "",
    algorithm: options.AlgorithmOption = None,
    shared: Annotated[bool, Option("--shared", help="Use comm.empty arrays, and NCCL's symmetric windows.")] = False,
    minbytes: Annotated[str, Option("-b", "--minbytes", help="The first size.")] = "16",
    maxbytes: Annotated[str | None, Option("-e", "--maxbytes", help="The last size. Default: 64M.")] = None,
    stepbytes: Annotated[str | None, Option("-i", "--stepbytes", help="Add this from size to size.")] = None,
    stepfactor: Annotated[int | None, Option("-f", "--stepfactor", min=1, help="Or multiply. Default: 4.")] = None,
    datatype: Annotated[str, Option("-d", "--datatype", help="A dtype, or all.")] = "float32",
    op: Annotated[str, Option("-o", "--op", help="A reduction, or all.")] = "sum",
    root: Annotated[str, Option("-r", "--root", help="A rank, or all.")] = "0",
    iters: Annotated[int | None, Option("-n", "--iters", min=1, help="Iterations in a run. Default: by size.")] = None,
    agg_iters: Annotated[int, Option("-m", "--agg_iters", min=1, help="Calls in an iteration.")] = 1,
    warmup_iters: Annotated[int, Option("-w", "--warmup_iters", min=0, help="Untimed calls first.")] = 5,
    run_cycles: Annotated[int, Option("-N", "--run_cycles", min=0, help="Repeat the sweep; 0 is forever.")] = 1,
    check: Annotated[int, Option("-c", "--check", min=0, help="Checked calls at each size.")] = 1,
    blocking: Annotated[int, Option("-z", "--blocking", min=0, max=2, help="1 or 2: wait after each one.")] = 0,
    average: Annotated[int, Option("-a", "--average", min=0, max=3, help="0 rank 0, 1 mean, 2 min, 3 max.")] = 1,
    cudagraph: Annotated[
        int | None, Option("-G", "--cudagraph", min=0, help="Timed replays of a CUDA graph; 0 is eager. Default: 5.")
    ] = None,
    percentiles: Annotated[bool, Option("--percentiles", help="Also time single iterations.")] = False,
    timeout: Annotated[int, Option("-T", "--timeout", min=0, help="Seconds that a rank waits for another.")] = 0,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
    plot_path: PlotOption = None,
    # nccl-tests' names for --shared, --percentiles and --json.
    local_register: Annotated[int, Option("-R", "--local_register", min=0, max=2, hidden=True)] = 0,
    per_iter_timing: Annotated[int, Option("-I", "--per_iter_timing", min=0, max=1, hidden=True)] = 0,
    output_file: Annotated[Path | None, Option("-J", "--output_file", hidden=True)] = None,
    # These have no effect: ranks always start up side by side, and -V goes with -D.
    _p: Annotated[int, Option("-p", "--parallel_init", hidden=True)] = 0,
    _v: Annotated[int, Option("-V", "--device_cta_count", hidden=True)] = 0,
    _c: Annotated[int, unsupported("-C", "--report_cputime", "use `allsum bench host`")] = 0,
    _d: Annotated[int, unsupported("-D", "--device_implementation", "choose a kernel with --algorithm")] = 0,
    _k: Annotated[int, unsupported("-K", "--per_iter_skip", "raise -w")] = 0,
    _m: Annotated[int, unsupported("-M", "--memory", "watch nvidia-smi")] = 0,
    _s: Annotated[int, unsupported("-S", "--report_timestamps", "pipe the output through ts")] = 0,
    _u: Annotated[int, unsupported("-u", "--unalign", "leave it out to time aligned arrays")] = 0,
    _x: Annotated[int, unsupported("-x", "--cta_policy", "set NCCL_CTA_POLICY for NCCL")] = 0,
    _y: Annotated[int, unsupported("-y", "--stream_null", "leave it out to time the benchmark's own stream")] = 0,
) -> int:
    """Time a collective over a range of sizes, and check every result.

    Other benchmarks have options of their own: allsum bench grid, host, startup, kernels and attention.
    """
    collective = options.collective_named(collective)
    report = Report(collective, *((json_path or output_file, csv_path, plot_path) if is_reporter() else ()))
    sizes = _sizes(minbytes, maxbytes, stepbytes, stepfactor)
    options.require_algorithm(algorithm, collective)
    if blocking and cudagraph:
        raise ValueError(f"-z {blocking} waits after each iteration, which a graph cannot; drop -G")
    if local_register == 1:
        raise ValueError("nccl-tests' -R 1 is not supported; -R 2 times arrays from comm.empty")
    for name in ("NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK"):
        if os.environ.get(name, "").upper() not in ("", "0", "0X0", "AND 0X0"):  # these make one group
            raise ValueError(f"{name} is not supported; unset it, and start a job for each group")
    ranks = options.ranks_from_nccl_tests(ranks, ngpus, nthreads)
    arrays: Arrays = "shared" if shared or local_register or algorithm == "direct" else "ordinary"

    jobs: list[Job] = []
    plans = []
    for where, peers in _devices(device, against).items():
        if where == "cpu" and cudagraph and not jobs:
            raise ValueError(f"-G is {cudagraph}, but CUDA graphs need a GPU")
        graph = where != "cpu" and not blocking and cudagraph != 0
        method = Method(
            iterations=iters,
            aggregate=agg_iters,
            warmup=warmup_iters,
            repeats=cudagraph if graph and cudagraph else Method.repeats,
            graph=graph,
            blocking=bool(blocking),
            checks=check,
            average=_AVERAGES[average],  # type: ignore[arg-type]
            percentiles=percentiles or bool(per_iter_timing),
        )
        size = options.resolve_ranks(ranks, where)
        cases = _cases(collective, size, sizes, datatype, op, root, on_gpu=where != "cpu")
        points = [(method, _trials(case, arrays, algorithm, peers)) for case in cases]
        job = options.make_job(measure_points, (points, run_cycles), size, where, peers)
        if timeout:
            job = dataclasses.replace(job, environment={**job.environment, "ALLSUM_TIMEOUT": str(timeout)})
        jobs.append(job)
        plans.append((method, len(points)))

    methods = (method for method, _ in plans)
    total = run_cycles * sum(count for _, count in plans) if is_reporter() else 0
    tables: list[_Table] = []
    try:
        with options.reporting(), progress(total or None, collective, show=is_reporter()) as advance:
            for item in run_jobs(jobs):
                if isinstance(item, Setup):
                    if tables:
                        print(tables[-1].footer(), end="\n\n")
                    tables.append(_Table(item, next(methods)))
                    report.machine |= item.machine | item.peers
                    print(tables[-1].header(collective, arrays))
                else:
                    report.rows += (tables[-1].setup.row() | measurement.row() for measurement in item)
                    print(tables[-1].line(item), flush=True)
                    advance()
            print(tables[-1].footer())
    finally:  # what was measured is kept when the user stops the sweep
        if report.rows:
            report.summary = [table.summary() for table in tables]
            report.save(_plot(collective, report.rows))
    return 1 if any(row["wrong"] for row in report.rows) else 0


def _sizes(minbytes: str, maxbytes: str | None, stepbytes: str | None, factor: int | None) -> list[int]:
    first = options.parse_size(minbytes, "-b")
    last = max(first, 64 << 20) if maxbytes is None else options.parse_size(maxbytes, "-e")
    if last < first:
        raise ValueError(f"-e is {last} bytes; expected at least -b, which is {first}")
    if factor == 1:  # nccl-tests' way to ask for steps
        factor, stepbytes = None, stepbytes or "1M"
    if stepbytes is None:
        powers = (max(first, 1) * (factor or 4) ** power for power in itertools.count())
        return list(itertools.takewhile(lambda size: size <= last, powers))
    if factor:
        raise ValueError("-i and -f both set the step between sizes; expected one of them")
    step = options.parse_size(stepbytes, "-i")
    if not step or (last - first) // step >= _MOST_SIZES:
        raise ValueError(f"-i is {step} bytes; expected a step that gives at most {_MOST_SIZES} sizes")
    return list(range(first, last + 1, step))


def _devices(device: str, against: str) -> dict[str, list[str]]:
    """Each device to measure on, with its peers. NCCL works on GPU arrays, and MPI and Gloo on host arrays."""
    peers = [options.choose(peer.strip(), options.PEER_DEVICES, "--against") for peer in against.split(",") if peer]
    if not peers:
        return {options.resolve_device(device): []}
    devices = defaultdict(list)
    for peer in sorted(set(peers), key=list(options.PEER_DEVICES).index):
        needed = options.PEER_DEVICES[peer]
        where = options.resolve_device(needed if device == "auto" else device)
        if not where.startswith(needed):
            raise ValueError(f"--against {peer} compares arrays on {needed}, but --device is {device}")
        devices[where].append(peer)
    return devices


def _cases(
    collective: str, ranks: int, sizes: list[int], datatype: str, op: str, root: str, on_gpu: bool
) -> list[Case]:
    if datatype == "all":  # CuPy has no float8, which therefore needs PyTorch and is asked for by name
        dtypes = [name for name in nccl.DATA_TYPES if not (on_gpu and name.startswith("float8"))]
    else:
        dtypes = [options.choose(_DTYPE_ALIASES.get(datatype, datatype), NUMBERS, "-d")]
    roots = range(ranks) if root == "all" else [options.parse_number(root, "-r", 0, ranks - 1)]
    pairs = [(name, each) for name in dtypes for each in defined_ops(NUMBERS[name]) if op in ("all", each)]
    if not pairs:
        options.choose(op, defined_ops(NUMBERS[dtypes[0]]), "-o")
    cases = (Case.of_size(collective, ranks, size, *pair, rank) for pair in pairs for rank in roots for size in sizes)
    if not (distinct := [case for case in dict.fromkeys(cases) if case.count]):
        raise ValueError(f"-e is too small: each rank needs at least one {dtypes[0]} element")
    return distinct


def _trials(case: Case, arrays: Arrays, algorithm: str | None, peers: Sequence[str]) -> list[Trial]:
    trials = [Trial(case, "allsum", arrays, in_place, algorithm) for in_place in (False, True)]
    for peer in peers:
        kinds: list[Arrays] = ["ordinary", "shared"] if peer == "nccl" and arrays == "shared" else ["ordinary"]
        trials += (Trial(case, peer, kind, in_place) for kind in kinds for in_place in (False, True))
    return trials


class _Table:
    """The lines of one device's sweep."""

    def __init__(self, setup: Setup, method: Method) -> None:
        self.setup, self._method = setup, method
        self._groups = [("", _CASE_COLUMNS), ("out of place", _RESULT_COLUMNS), ("in place", _RESULT_COLUMNS)]
        self._groups.append(("", (Column("algorithm", 9),)))
        if method.percentiles:
            self._groups.append(("one iteration", tuple(Column(name, 9, ".2f") for name in PERCENTILES)))
        self._groups += ((f"{peer}: out of place, in place", _PEER_COLUMNS) for peer in setup.peers)
        self._columns = [column for _, columns in self._groups for column in columns]
        self._wrong = 0
        self._bus_rates: list[float] = []
        self._ratios: dict[str, list[float]] = {peer: [] for peer in setup.peers}

    def header(self, collective: str, arrays: Arrays) -> str:
        calls = "replays of a CUDA graph" if self._method.graph else "runs of eager calls"
        lines = [
            f"{collective} of {'comm.empty' if arrays == 'shared' else 'ordinary'} arrays; {self.setup.placement}",
            f"size in bytes; time in µs for each call, the median of {self._method.repeats} {calls}; bandwidth in GB/s",
            *(
                f"{peer} is {name}; a ratio above 1 means that allsum is faster"
                for peer, name in self.setup.peers.items()
            ),
            "",
            " ".join(title.center(len(table_header(columns))) for title, columns in self._groups)[2:],
            table_header(self._columns)[2:],
        ]
        return "\n".join(f"# {line}".rstrip() for line in lines)

    def line(self, point: list[Measurement]) -> str:
        ours, case = point[:2], point[0].trial.case
        self._wrong += sum(measurement.wrong or 0 for measurement in point)
        values: list[Any] = [
            case.nbytes,
            case.count,
            case.dtype,
            case.op or "none",
            -1 if case.root is None else case.root,
        ]
        for row in (measurement.row() for measurement in ours):
            values += (row[key] for key in ("time_us", "algbw_gb_per_s", "busbw_gb_per_s", "wrong"))
            self._bus_rates += [row["busbw_gb_per_s"]] if row["time_us"] else []
        values += [ours[0].algorithm, *(seconds * 1e6 for seconds in ours[0].percentile_seconds)]
        for peer, ratios in self._ratios.items():
            theirs = [measurement for measurement in point if measurement.trial.library == peer and measurement.seconds]
            for own in ours:
                best = min((m.seconds or 0 for m in theirs if m.trial.in_place == own.trial.in_place), default=None)
                ratio = best / own.seconds if best and own.seconds else None
                values += [best and best * 1e6, ratio]
                ratios += [ratio] if ratio else []
            values.append(sum(m.wrong or 0 for m in theirs) if theirs and self._method.checks else None)
        return table_row(self._columns, values)

    def summary(self) -> Row:
        summary = self.setup.row() | {"wrong": self._wrong if self._method.checks else None}
        summary["mean_busbw_gb_per_s"] = fmean(self._bus_rates) if self._bus_rates else None
        for peer, ratios in self._ratios.items():
            summary[f"least_ratio_to_{peer}"] = min(ratios, default=None)
            summary[f"mean_ratio_to_{peer}"] = geometric_mean(ratios) if ratios else None
        return summary

    def footer(self) -> str:
        verdict = f"{self._wrong} {'FAILED' if self._wrong else 'OK'}" if self._method.checks else "not checked"
        lines = [f"# Wrong elements: {verdict}", f"# Mean bus bandwidth: {fmean(self._bus_rates):.2f} GB/s"]
        for peer, ratios in self._ratios.items():
            figures = ratios and f"geometric mean {geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×"
            lines.append(f"# Against {peer}: {figures or 'it has none of these calls'}")
        return "\n".join(lines)


def _plot(collective: str, rows: Sequence[Row]) -> Plot:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    varying = [key for key in ("arrays", "dtype", "op", "root") if len({row[key] for row in rows}) > 1]
    for row in rows:
        if row["time_us"] and not row["in_place"]:
            label = ", ".join(str(row[key]) for key in ("library", *varying))
            panels[row["placement"]][label].append((row["size_bytes"], row["time_us"]))
    return Plot(panels, "size", "time of one call (µs)", f"{collective}, out of place")
