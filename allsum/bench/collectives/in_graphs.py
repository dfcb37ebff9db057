"""What the small benchmarks of one GPU call share."""

import functools
import statistics
from collections.abc import Callable, Sequence

from allsum.bench.collectives.libraries import Call, Library, Nccl
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.timing import Graphs, time_streams, wait_for
from allsum.runtime.temporaries import private_pool

_REPEATS = 5


def seconds_in_graphs(bench_ranks: BenchRanks, call: Callable[[], object], stream: int, calls: int) -> float:
    """Collective: the slowest rank's time for one call, in a graph of `calls`. The call must have run before."""
    bench_ranks.comm.synchronize()
    time = functools.partial(_time, Library(bench_ranks, stream), calls)
    return max(bench_ranks.gather(bench_ranks.together(time, ([call], stream))))


def seconds_in_stages(
    bench_ranks: BenchRanks, stream: int, library: Library, stages: Sequence[Call], calls: int
) -> float:
    """Collective: the same for a call of several stages. It first runs once outside a graph, also for 0 calls."""
    if isinstance(library, Nccl):  # ranks in one process must be called in one group
        bench_ranks.together(functools.partial(_time, library, 0), (stages, stream))
    else:
        for stage in stages:
            stage()
    wait_for([stream])
    bench_ranks.comm.synchronize()
    if not calls:
        return 0.0
    return max(bench_ranks.gather(bench_ranks.together(functools.partial(_time, library, calls), (stages, stream))))


def _time(library: Library, calls: int, ranks: list[tuple[Sequence[Call], int]]) -> list[float]:
    everyones, streams = zip(*ranks, strict=True)

    def run(count: int) -> None:
        for stage in list(zip(*everyones, strict=True)) * count:
            with library.group():
                for call in stage:
                    call()

    if not calls:
        run(1)
        wait_for(streams)
        return [0.0] * len(ranks)
    with private_pool(), Graphs(functools.partial(run, calls), streams) as graphs:
        return [statistics.median(samples) / calls for samples in time_streams(graphs.replay, streams, _REPEATS)]
