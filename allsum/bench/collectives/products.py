"""`allsum bench products`: the matrix products across GPU ranks, beside a product and a collective in turn."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Option

from allsum import kernels
from allsum.bench.collectives import options
from allsum.bench.collectives.cases import Case, Trial
from allsum.bench.collectives.in_graphs import seconds_in_stages
from allsum.bench.collectives.libraries import Call, Library, Nccl
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.kernels.suite import parse_shapes
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.kernels.segmented.functions import join_subtrees, linear_in
from allsum.runtime.arrays import Array, to_device
from allsum.runtime.dtypes import BFLOAT16
from allsum.runtime.libraries import import_cupy

NAMES = ("linear_all_reduce", "linear_reduce_scatter", "all_gather_linear")

_SEGMENTS = 8
_FEW_ROWS, _CALLS, _LARGE_CALLS = 256, 40, 2
_COLUMNS = {
    "call": Column("call", 21),
    "ranks": Column("ranks", 5),
    "rows": Column("rows", 5),
    "allsum_us": Column("allsum", 9, ".1f"),
    "peer_us": Column("the peer", 9, ".1f"),
    "ratio": Column("ratio", 5, ".2f"),
    "wrong": Column("#wrong", 6),
}

Way = tuple[Library, Sequence[Call]]


class _Point:
    """One rank's share of a product, which is the same whole on every rank."""

    def __init__(self, bench_ranks: BenchRanks, stream: Any, name: str, rows: int, whole_weight: Array) -> None:
        self._ranks, self._own, self._stream = bench_ranks, Library(bench_ranks, stream), stream
        self.name, self.rows, cupy, rank = name, rows, import_cupy(), bench_ranks.rank
        whole_x = _normal((rows, whole_weight.shape[1]), 1)
        gathers = name == "all_gather_linear"
        self._segments = 1 if gathers else _SEGMENTS
        expected = kernels.linear(whole_x, whole_weight, segments=self._segments)

        def share(array: Array, axis: int) -> Array:
            return cupy.split(array, bench_ranks.size, axis)[rank].copy()

        self._x, self._weight = share(whole_x, 1 - gathers), share(whole_weight, 1 - gathers)
        self.expected = expected if name == "linear_all_reduce" else share(expected, int(gathers))
        self.out = cupy.empty_like(self.expected)

    def ours(self) -> Way:
        method = getattr(self._ranks.comm, self.name)
        return self._own, [
            lambda: method(self._x, self._weight, segments=self._segments, out=self.out, stream=self._stream)
        ]

    def with_nccl(self, nccl: Nccl) -> Iterator[Way]:
        """cuBLAS, and then an all-reduce of its bfloat16 results, in ordinary arrays and in NCCL's windows."""
        for allocate in (functools.partial(import_cupy().empty, dtype="uint8"), nccl.allocate_shared):
            part, total = allocate(self.out.nbytes), allocate(self.out.nbytes)
            result = part.view(self.out.dtype).reshape(self.out.shape)
            product = functools.partial(kernels.gemm, self._x, self._weight.T, out=result, stream=self._stream)
            case = Case("all_reduce", self._ranks.size, self.out.size, str(BFLOAT16), "sum")
            yield nccl, [product, nccl.bind(Trial(case, "nccl"), part, total)]

    def in_turn(self) -> Way:
        """The same kernels and the same bytes, one step after the other."""
        comm, cupy, stream, out = self._ranks.comm, import_cupy(), self._stream, self.out
        if self.name == "all_gather_linear":
            gathered = cupy.empty((self.rows, self._x.shape[1]), out.dtype)
            return self._own, [
                lambda: comm.all_gather(self._x, out=gathered, stream=stream),
                lambda: kernels.linear(gathered, self._weight, segments=1, out=out, stream=stream),
            ]
        sums, totals = cupy.empty((self.rows, out.shape[1]), "float32"), cupy.empty(out.shape, "float32")
        return self._own, [
            lambda: linear_in(_SEGMENTS // comm.size, rounds=False)((self._x, self._weight, None), (), sums, stream),
            lambda: comm.reduce_scatter(sums, out=totals, stream=stream),
            lambda: join_subtrees((1,), out.shape, BFLOAT16)((totals, None), (), out, stream),
        ]


def _normal(shape: Sequence[int], seed: int) -> Array:
    return import_cupy().random.default_rng(seed).standard_normal(shape, np.float32).astype(BFLOAT16.numpy)


def _row(bench_ranks: BenchRanks, point: _Point, ways: Sequence[Way], stream: int) -> dict[str, Any]:
    """The first way is allsum's."""
    timed: Callable[..., float] = functools.partial(seconds_in_stages, bench_ranks, stream)
    calls = _CALLS if point.rows <= _FEW_ROWS else _LARGE_CALLS
    peer = min(timed(*way, calls) for way in ways[1:])
    point.out.fill(0)
    ours = timed(*ways[0], calls)
    bits = (to_device(array, "cpu").view("uint16") for array in (point.out, point.expected))
    wrong = sum(bench_ranks.gather(int(np.count_nonzero(np.not_equal(*bits)))))
    figures = {"allsum_us": ours * 1e6, "peer_us": peer * 1e6, "ratio": peer / ours, "wrong": wrong}
    return {"call": point.name, "ranks": bench_ranks.size, "rows": point.rows} | figures


def _measure(
    bench_ranks: BenchRanks, names: Sequence[str], counts: Sequence[int], shape: tuple[int, int]
) -> Iterator[Any]:
    with import_cupy().cuda.Stream(non_blocking=True) as stream:
        bench_ranks.barrier()
        nccl = Nccl(bench_ranks, stream) if NAMES[0] in names else None
        weight = _normal(shape, 0)
        points = [_Point(bench_ranks, stream, name, rows, weight) for name in names for rows in counts]
        ways = [
            [point.ours(), *(point.with_nccl(nccl) if nccl and point.name == NAMES[0] else [point.in_turn()])]
            for point in points
        ]
        for library, stages in (way for each in ways for way in each):
            seconds_in_stages(bench_ranks, stream.ptr, library, stages, 0)
        yield READY
        machine = describe_machine(bench_ranks.gpu) | {"ranks_share_a_gpu": bench_ranks.threads}
        for point, each in zip(points, ways, strict=True):
            yield machine, _row(bench_ranks, point, each, stream.ptr)
        if nccl:
            nccl.close()


def command(
    calls: Annotated[str, Option(help=f"Any of {', '.join(NAMES)}, with commas.")] = NAMES[0],
    ranks: Annotated[str, Option(help="Rank counts that divide 8, with commas.")] = "2,4",
    rows: Annotated[str, Option(help="Of the whole product, with commas.")] = "1,4,16,64",
    weight: Annotated[str, Option(help="Outputs and inputs of the whole weight.")] = "4096x14336",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time products across GPU ranks in CUDA graphs, and check that they have the bits of one rank's.

    The peer of linear_all_reduce is cuBLAS and then NCCL. That of the other two is their own steps in turn.
    """
    report = Report("products", *((json_path, csv_path) if is_reporter() else ()))
    names = [options.choose(name.strip(), NAMES, "--calls") for name in calls.split(",")]
    counts, shapes = (
        [options.parse_number(count, "--rows", 1, 1 << 16) for count in rows.split(",")],
        parse_shapes(weight, "--weight"),
    )
    device = options.resolve_device("cuda")
    sizes = options.rank_counts(ranks, device)
    shared = [*shapes[0], _SEGMENTS, *counts * (set(names) != {NAMES[0]})]
    if len(shapes) > 1 or shapes[0][1] % _SEGMENTS or any(length % size for length in shared for size in sizes):
        raise ValueError(
            f"expected one --weight of {_SEGMENTS} runs, and --ranks that divide those and all that they share"
        )
    peers = ["nccl"] * (NAMES[0] in names)
    jobs = [options.make_job(_measure, (names, counts, shapes[0]), size, device, peers) for size in sizes]
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"µs for each call, with a weight of {weight} × {BFLOAT16} in all\n{table_header(columns)}")
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
        for name in dict.fromkeys(names):
            ratios = [row["ratio"] for row in report.rows if row["call"] == name]
            report.summary.append(
                line := {"call": name, "mean_ratio": statistics.geometric_mean(ratios), "least_ratio": min(ratios)}
            )
            print("{call}: geometric mean {mean_ratio:.2f}×, least {least_ratio:.2f}×".format(**line))
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0
