"""`allsum bench experts`: a dispatch and a combine on the CPU, beside what PyTorch users write by hand."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from typer import Option

from allsum.bench.collectives import options
from allsum.bench.collectives.libraries import import_peer, process_group
from allsum.bench.command import CsvOption, JsonOption
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY, is_reporter, run_jobs
from allsum.bench.report import Column, Report, describe_machine, table_header, table_row
from allsum.bench.timing import time_on_host
from allsum.collectives.ops.experts import default_placement
from allsum.runtime.arrays import Array, as_numpy
from allsum.validation import reference_combine, reference_dispatch

ROUTINGS = ("even", "skewed")

_TIMED_TOKENS = 64  # each sample has enough calls to move so many
_MOST_PEER_ERROR = 0.01  # by the norm. It sums in another order
_COLUMNS = {
    "ranks": Column("ranks", 5),
    "routing": Column("routing", 7),
    "tokens": Column("tokens", 6),
    "allsum_us": Column("allsum", 9, ".0f"),
    "gloo_us": Column("over Gloo", 9, ".0f"),
    "gloo_ratio": Column("ratio", 5, ".2f"),
    "all_to_all_us": Column("over all_to_all", 15, ".0f"),
    "all_to_all_ratio": Column("ratio", 5, ".2f"),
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


def _by_hand(torch: Any, rank: int, ids: Sequence[Array], experts: int, x: Any, weights: Any) -> Callable[..., Any]:
    """A function of an all-to-all. Its counts and indices cost it nothing."""
    owners = np.array(default_placement(experts, len(ids)))
    order = np.argsort(ids[rank].ravel(), kind="stable")
    arrivals = [np.sort(each[owners[each] == rank]) for each in ids]
    sent, received = np.bincount(owners[ids[rank].ravel()], minlength=len(ids)).tolist(), list(map(len, arrivals))
    by_expert = np.argsort(np.concatenate(arrivals), kind="stable")
    indices = order // ids[rank].shape[1], by_expert, np.argsort(by_expert), np.argsort(order)
    tokens, to_experts, to_sources, to_entries = map(torch.from_numpy, indices)
    arrived, returned = (x.new_empty(sum(counts), x.shape[1]) for counts in (received, sent))

    def run(all_to_all: Callable[..., object]) -> Any:
        all_to_all(arrived, x.index_select(0, tokens), received, sent)
        rows = arrived.index_select(0, to_experts)
        all_to_all(returned, rows.index_select(0, to_sources), sent, received)
        outputs = returned.index_select(0, to_entries).view(*weights.shape, -1)
        return torch.bmm(weights[:, None], outputs.float())[:, 0].to(x.dtype)

    return run


def _point(bench_ranks: BenchRanks, torch: Any, tokens: int, routing: str, sizes: _Sizes) -> dict[str, Any]:
    comm, ranks = bench_ranks.comm, range(bench_ranks.size)
    torch.manual_seed(0)
    inputs, factors = torch.randn(comm.size, tokens, sizes.hidden).bfloat16(), torch.rand(comm.size, tokens, sizes.k)
    ids = [_expert_ids(rank, tokens, routing, sizes) for rank in ranks]
    x, weights = inputs[comm.rank], factors[comm.rank]
    by_hand = _by_hand(torch, comm.rank, ids, sizes.experts, x, weights)

    def all_to_all(out: Any, x: Any, received: list[int], sent: list[int]) -> None:
        comm.all_to_all(x, send_counts=sent, recv_counts=received, out=out)

    def there_and_back() -> Any:
        rows, route = comm.dispatch(x, ids[comm.rank], sizes.experts)
        return comm.combine(rows, route, weights)

    ways: dict[str, Callable[[], Any]] = {
        "allsum": there_and_back,
        "gloo": functools.partial(by_hand, torch.distributed.all_to_all_single),
        "all_to_all": functools.partial(by_hand, all_to_all),
    }
    rows = [each for each, _ in reference_dispatch(inputs, ids, sizes.experts)]
    expected = reference_combine(rows, ids, sizes.experts, factors)[comm.rank].astype(np.float32)
    ours, *theirs = (way().float().numpy() for way in ways.values())
    wrong = np.count_nonzero(ours != expected)
    wrong += np.count_nonzero(as_numpy(comm.dispatch(x, ids[comm.rank], sizes.experts)[0]) != rows[comm.rank])
    wrong += sum(not np.linalg.norm(each - expected) <= _MOST_PEER_ERROR * np.linalg.norm(expected) for each in theirs)

    samples: dict[str, list[float]] = {name: [] for name in ways}
    for name, way in list(ways.items()) * sizes.rounds:
        bench_ranks.barrier()
        samples[name].append(
            max(bench_ranks.gather(time_on_host(way, calls=-(-_TIMED_TOKENS // tokens), repeats=1)[0]))
        )
    row: dict[str, Any] = {"ranks": comm.size, "routing": routing, "tokens": tokens, "hidden": sizes.hidden}
    row |= {f"{name}_us": statistics.median(seconds) * 1e6 for name, seconds in samples.items()}
    ratios = {f"{name}_ratio": row[f"{name}_us"] / row["allsum_us"] for name in ("gloo", "all_to_all")}
    return row | ratios | {"wrong": sum(bench_ranks.gather(int(wrong)))}


def _measure(bench_ranks: BenchRanks, points: Sequence[tuple[int, str]], sizes: _Sizes) -> Iterator[Any]:
    torch = import_peer("torch", "allsum bench experts", "torch")
    torch.set_num_threads(1)  # as a launcher would, for ranks that fill the cores
    with process_group("gloo", bench_ranks):
        yield READY
        for point in points:
            yield _point(bench_ranks, torch, *point, sizes)


def command(
    ranks: Annotated[str | None, Option(help="Rank counts, with commas. Default: the launcher's, or 2.")] = None,
    tokens: Annotated[str, Option(help="Each rank's, with commas.")] = "1,16,128",
    routing: Annotated[str, Option(help="even, skewed or both.")] = ",".join(ROUTINGS),
    hidden: Annotated[int, Option(min=1, help="Elements of bfloat16 in a token.")] = 7168,
    experts: Annotated[int, Option(min=1)] = 256,
    k: Annotated[int, Option("--k", min=1, help="Experts for each token.")] = 8,
    rounds: Annotated[int, Option(min=1, help="How often allsum and its peers take turns.")] = 5,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> int:
    """Time dispatch and combine on the CPU, beside a gather, two all-to-alls and a weighted sum, and check the bits."""
    report = Report("experts", *((json_path, csv_path) if is_reporter() else ()))
    report.machine = describe_machine(None)
    if k > experts:
        raise ValueError(f"--k is {k}; expected at most the {experts} experts")
    counts = [options.parse_number(count, "--tokens", 1, 1 << 16) for count in tokens.split(",")]
    points = [
        (count, options.choose(each.strip(), ROUTINGS, "--routing")) for each in routing.split(",") for count in counts
    ]
    arguments = points, _Sizes(hidden, experts, k, rounds)
    jobs = [options.make_job(_measure, arguments, size, "cpu") for size in options.rank_counts(ranks, "cpu")]
    columns = list(_COLUMNS.values())
    with options.reporting():
        print(f"µs on {report.machine['cpu']}: {hidden} × bfloat16, {k} of {experts} experts\n{table_header(columns)}")
        for row in run_jobs(jobs):
            report.rows.append(row)
            print(table_row(columns, [row[key] for key in _COLUMNS]), flush=True)
    report.save()
    return 1 if any(row["wrong"] for row in report.rows) else 0
