"""What the small benchmarks of one GPU call share."""

import functools
import statistics
from collections.abc import Callable

from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.timing import Graphs, time_streams

_REPEATS = 5


def seconds_in_graphs(bench_ranks: BenchRanks, call: Callable[[], object], stream: int, calls: int) -> float:
    """Collective: the slowest rank's time for one call, in a graph of `calls`. The call must have run before."""
    bench_ranks.comm.synchronize()
    return max(bench_ranks.gather(bench_ranks.together(functools.partial(_time, calls), (call, stream))))


def _time(calls: int, ranks: list[tuple[Callable[[], object], int]]) -> list[float]:
    streams = [stream for _, stream in ranks]
    with Graphs(lambda: [call() for call, _ in ranks * calls], streams) as graphs:
        return [statistics.median(samples) / calls for samples in time_streams(graphs.replay, streams, _REPEATS)]
