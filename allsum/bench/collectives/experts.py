"""`allsum bench experts`: a dispatch and a combine, beside what PyTorch users write by hand."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.in_graphs import seconds_in_stages
from allsum.bench.collectives.libraries import Call, Library, Nccl, import_peer, process_group
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import copy_rate, time_on_host
from allsum.collectives.ops.experts import default_placement
from allsum.runtime.arrays import Array
from allsum.runtime.libraries import PYTORCH, import_cupy

ROUTINGS = ("even", "skewed")

AllToAll = Callable[[Any, Any, list[int], list[int]], object]  # as `all_to_all_single` of torch.distributed

_TIMED_TOKENS = 64  # each sample on the CPU has enough calls to move so many
_GRAPH_TOKENS, _MOST_GRAPH_CALLS = 2048, 50
_SMALL_BYTES = 16 << 10
_MOST_PEER_ERROR = 0.01  # by the norm. It sums in another order
_COLUMNS = {
    "ranks": Column("ranks", 5),
    "routing": Column("routing", 7),
    "tokens": Column("tokens", 6),
    "allsum_us": Column("allsum", 9, ".1f"),
    "peer_us": Column("by hand", 9, ".1f"),
    "ratio": Column("ratio", 5, ".2f"),
    "share_of_copy": Column("of copy", 7, ".0%"),
    "small_ratio": Column("/ 2 all_to_all", 14, ".2f"),
    "wrong": Column("#wrong", 6),
}


class _Sizes(NamedTuple):
    hidden: int
    experts: int
    k: int
    rounds: int


def _expert_ids(rank: int, tokens: int, routing: str, sizes: _Sizes) -> Array:
    """Different ones for each token. With skew, an expert's chance falls with its number, as in Zipf's law."""
    scores = np.random.default_rng(rank).gumbel(size=(tokens, sizes.experts))
    if routing == "skewed":
        scores -= np.log(np.arange(sizes.experts) + 1)
    return np.argsort(-scores)[:, : sizes.k].copy()


class _Point:
    """One rank's tokens. The experts give back what they get."""

    def __init__(self, bench_ranks: BenchRanks, torch: Any, tokens: int, routing: str, sizes: _Sizes) -> None:
        self._comm, self._torch, self._sizes, self._tokens = bench_ranks.comm, torch, sizes, tokens
        self.labels = {"ranks": bench_ranks.size, "routing": routing, "tokens": tokens, "hidden": sizes.hidden}
        self._every_id = [_expert_ids(rank, tokens, routing, sizes) for rank in range(bench_ranks.size)]
        self._owners = np.array(default_placement(sizes.experts, bench_ranks.size))
        self.x, self._ids = self._input(bench_ranks.rank), self._put(self._every_id[bench_ranks.rank])
        self._weights = self._put(np.random.default_rng(0).random((tokens, sizes.k), np.float32))
        self._rows = self.x.new_empty(bench_ranks.size * tokens * sizes.k, sizes.hidden)
        self._out, self._peer_out = torch.empty_like(self.x), torch.empty_like(self.x)
        self._routes: list[Any] = []  # a graph writes to them

    def _put(self, array: Array) -> Any:
        return self._torch.from_numpy(array).to(self._comm.device)

    def _input(self, rank: int) -> Any:
        generator = self._torch.Generator(self._comm.device).manual_seed(rank)
        options = {"generator": generator, "device": self._comm.device, "dtype": self._torch.bfloat16}
        return self._torch.randn(self._tokens, self._sizes.hidden, **options)

    def ours(self, stream: int | None = None) -> None:
        options = {"max_tokens": self._tokens, "out": self._rows, "stream": stream}
        rows, route = self._comm.dispatch(self.x, self._ids, self._sizes.experts, **options)
        self._comm.combine(rows, route, self._weights, out=self._out, stream=stream)
        self._routes.append(route)

    def by_hand(self, all_to_all: AllToAll) -> list[Call]:
        """A gather, two all-to-alls and a weighted sum. Counts and indices are free, and rows stay unsorted."""
        torch, rank, own = self._torch, self._comm.rank, self._owners[self._every_id[self._comm.rank].ravel()]
        sent = np.bincount(own, minlength=self._comm.size).tolist()
        received = [int((self._owners[ids] == rank).sum()) for ids in self._every_id]
        order = np.argsort(own, kind="stable")
        tokens, entries = self._put(order // self._sizes.k), self._put(np.argsort(order))
        leaving, returned, arrived = (
            self.x.new_empty(sum(counts), self._sizes.hidden) for counts in (sent, sent, received)
        )
        weights = self._weights.to(self.x.dtype)[:, None]

        def weigh() -> None:
            outputs = torch.index_select(returned, 0, entries, out=leaving).view(*self._weights.shape, -1)
            torch.bmm(weights, outputs, out=self._peer_out[:, None])

        return [
            lambda: torch.index_select(self.x, 0, tokens, out=leaving),
            lambda: all_to_all(arrived, leaving, received, sent),
            lambda: all_to_all(returned, arrived, sent, received),
            weigh,
        ]

    def count_wrong(self) -> int:
        """Elements of allsum's rows and results, and 1 for a peer that is far off."""
        every_id = np.concatenate(self._every_id).ravel()
        here = np.flatnonzero(self._owners[every_id] == self._comm.rank)
        sources = self._put(here[np.argsort(every_id[here], kind="stable")] // self._sizes.k)
        rows = self._torch.cat([self._input(rank) for rank in range(self._comm.size)])[sources]
        expected = sum(weight[:, None] * self.x.float() for weight in self._weights.T).to(self.x.dtype)  # type: ignore[union-attr]
        is_near = (self._peer_out.float() - expected).norm() <= _MOST_PEER_ERROR * expected.float().norm()
        return int((self._rows[: len(rows)] != rows).sum() + (self._out != expected).sum() + ~is_near)

    def row(self, bench_ranks: BenchRanks, ours: float, peer: float) -> dict[str, Any]:
        figures = {"allsum_us": ours * 1e6, "peer_us": peer * 1e6, "ratio": peer / ours}
        return self.labels | figures | {"wrong": sum(bench_ranks.gather(self.count_wrong()))}


def _on_host(bench_ranks: BenchRanks, torch: Any, points: Sequence[tuple[int, str]], sizes: _Sizes) -> Iterator[Any]:
    torch.set_num_threads(1)  # as a launcher would, for ranks that fill the cores
    with process_group("gloo", bench_ranks) as distributed:
        yield READY
        for tokens, routing in points:
            point = _Point(bench_ranks, torch, tokens, routing, sizes)
            stages = point.by_hand(distributed.all_to_all_single)
            samples = []
            for way in [point.ours, lambda stages=stages: [stage() for stage in stages]] * sizes.rounds:
                bench_ranks.barrier()
                samples.append(
                    max(bench_ranks.gather(time_on_host(way, calls=-(-_TIMED_TOKENS // tokens), repeats=1)[0]))
                )
            yield (
                describe_machine(None),
                point.row(bench_ranks, *(statistics.median(samples[way::2]) for way in (0, 1))),
            )


def _on_gpu(bench_ranks: BenchRanks, torch: Any, points: Sequence[tuple[int, str]], sizes: _Sizes) -> Iterator[Any]:
    comm, cupy = bench_ranks.comm, import_cupy()
    with cupy.cuda.Stream(non_blocking=True) as stream, PYTORCH.on_stream(bench_ranks.gpu, stream.ptr):
        bench_ranks.barrier()
        nccl, own = Nccl(bench_ranks, stream), Library(bench_ranks, stream)
        timed = functools.partial(seconds_in_stages, bench_ranks, stream.ptr)

        def on_stream(stage: Call) -> None:  # one thread makes the calls of all ranks
            with PYTORCH.on_stream(bench_ranks.gpu, stream.ptr):
                stage()

        def all_to_all(out: Any, x: Any, received: list[int], sent: list[int]) -> None:
            nccl.exchange(x.split(sent), out.split(received))

        small, arrived = cupy.zeros((2, comm.size, _SMALL_BYTES // comm.size), "uint8")
        twice = [functools.partial(comm.all_to_all, small, out=arrived, stream=stream)] * 2
        timed(own, twice, 0)
        yield READY
        small_seconds, machine = timed(own, twice, _MOST_GRAPH_CALLS), describe_machine(bench_ranks.gpu)
        rate = bench_ranks.together(lambda items: [copy_rate()] * len(items), None)
        machine |= {"nccl": nccl.version, "ranks_share_a_gpu": bench_ranks.threads}
        for tokens, routing in points:
            point, calls = (
                _Point(bench_ranks, torch, tokens, routing, sizes),
                min(-(-_GRAPH_TOKENS // tokens), _MOST_GRAPH_CALLS),
            )
            peer = timed(nccl, [functools.partial(on_stream, stage) for stage in point.by_hand(all_to_all)], calls)
            ours = timed(own, [functools.partial(point.ours, stream.ptr)], calls)
            least_bytes = 2 * (1 + sizes.k) * point.x.nbytes * (comm.size if bench_ranks.threads else 1)
            shares = {
                "share_of_copy": least_bytes / rate / ours,
                "small_ratio": ours / small_seconds if tokens == 1 else None,
            }
            yield machine, point.row(bench_ranks, ours, peer) | shares
            del point
            torch.cuda.empty_cache()
        nccl.close()


def _measure(bench_ranks: BenchRanks, *arguments: Any) -> Iterator[Any]:
    torch = import_peer("torch", "allsum bench experts", "torch")
    return (_on_host if bench_ranks.gpu is None else _on_gpu)(bench_ranks, torch, *arguments)


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: 2,4,8 on a GPU, and else 2.")] = None,
    tokens: Annotated[
        str | None, Option(help="Each rank's, with commas. Default: 1,16,128, and 4096 on a GPU.")
    ] = None,
    routing: Annotated[str, Option(help="even, skewed or both.")] = ",".join(ROUTINGS),
    hidden: Annotated[int, Option(min=1, help="Elements of bfloat16 in a token.")] = 7168,
    experts: Annotated[int, Option(min=1)] = 256,
    k: Annotated[int, Option("--k", min=1, help="Experts for each token.")] = 8,
    rounds: Annotated[int, Option(min=1, help="On the CPU, how often allsum and its peer take turns.")] = 5,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time dispatch and combine beside a gather, two all-to-alls and a weighted sum, and check the bits."""
    report, device = (
        Report("experts", *((json_path, csv_path) if is_reporter() else ())),
        options.resolve_device(device),
    )
    if k > experts:
        raise ValueError(f"--k is {k}; expected at most the {experts} experts")
    tokens = tokens or "1,16,128" + ",4096" * (device != "cpu")
    counts = [options.parse_number(count, "--tokens", 1, 1 << 16) for count in tokens.split(",")]
    routings = [options.choose(each.strip(), ROUTINGS, "--routing") for each in routing.split(",")]
    arguments = [(count, each) for each in routings for count in counts], _Sizes(hidden, experts, k, rounds)
    peers = ["nccl"] * (device != "cpu")
    jobs = [options.make_job(_measure, arguments, size, device, peers) for size in options.rank_counts(ranks, device)]
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"µs for both calls: {hidden} × bfloat16, {k} of {experts} experts\n{table_header(columns)}")
        for report.machine, row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row.get(key) for key in _COLUMNS]), flush=True)
        where = "ranks sharing one " * bool(report.machine.get("ranks_share_a_gpu")) + report.machine.get(
            "gpu", report.machine["cpu"]
        )
        for each in dict.fromkeys(routings):
            ratios = [row["ratio"] for row in report.rows if row["routing"] == each]
            report.summary.append(
                line := {"routing": each, "mean_ratio": statistics.geometric_mean(ratios), "least_ratio": min(ratios)}
            )
            print(
                "{routing}, {where}: geometric mean {mean_ratio:.2f}×, least {least_ratio:.2f}×".format(
                    **line, where=where
                )
            )
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0
