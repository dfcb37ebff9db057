"""Time algorithm="native" against calling NCCL directly: python benchmarks/native_time.py [--ranks N]

The ranks are streams of this process on one GPU, which needs NCCL 2.30 or later. Processes would take turns on the
GPU, and hide any difference. All ways use the same NCCL communicators and arrays.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

import allsum
from allsum.bench.libraries import nccl_environment
from allsum.bench.timing import Graphs, time_streams, wait_for
from allsum.collectives.network.joining import Choices, join_machine
from allsum.runtime import nccl
from allsum.runtime.devices import get_gpu
from allsum.runtime.libraries import CUPY, import_cupy

MEBIBYTES = (1, 8, 64, 256)
TURNS, REPEATS = 7, 5  # the ways take turns, so that a change in the host's load touches all
MODES = ("in a graph", "eager, host ahead", "eager, GPU idle", "host time of a rank")
SLEEP = 'extern "C" __global__ void sleep() { for (int i = 0; i < 500; ++i) __nanosleep(100000); }'


class Ranks:
    def __init__(self, size: int) -> None:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        os.environ |= nccl_environment(one_machine=True, blocks_when_sharing=min(64, 128 // size))
        cupy = import_cupy()
        self._owners = [cupy.cuda.Stream(non_blocking=True) for _ in range(size)]
        self.streams = [stream.ptr for stream in self._owners]
        self.inputs = [cupy.full(max(MEBIBYTES) << 18, rank + 1, "float32") for rank in range(size)]
        self.outputs = [cupy.empty_like(x) for x in self.inputs]
        cupy.cuda.Device().synchronize()
        self._handles = nccl.init_all([0] * size)
        name, choices = os.urandom(8).hex(), Choices(0, 60.0, "nccl")
        with mock.patch.object(nccl, "init_rank", lambda identity, size, rank: self._handles[rank]):
            self._comms = in_threads([partial(join_machine, name, rank, size, choices) for rank in range(size)])
        self._comms = [allsum.Communicator(membership) for membership in self._comms]

    def calls(self, mebibytes: int) -> dict[str, Callable[[], None]]:
        """One all-reduce of every rank, in each way. All have run, and their results been checked."""
        count, kind = mebibytes << 18, (nccl.DATA_TYPES["float32"], nccl.OPS["sum"])
        direct, ours, plans = [], [], []
        for rank, (comm, stream) in enumerate(zip(self._comms, self._owners, strict=True)):
            x, out = self.inputs[rank][:count], self.outputs[rank][:count]
            queue = self._handles[rank], stream.ptr
            direct.append(partial(nccl.function("ncclAllReduce"), x.data.ptr, out.data.ptr, count, *kind, *queue))
            ours.append(partial(comm.all_reduce, x, algorithm="native", out=out, stream=stream))
            plans.append(comm.plan("all_reduce", x, algorithm="native", out=out, stream=stream))
        # NCCL connects in its first call. In allsum's first, the ranks agree, so each needs a thread.
        for first_call in (partial(in_one_group, direct), partial(in_threads, ours), partial(in_one_group, plans)):
            for out in self.outputs:
                out[:count].fill(0)
            import_cupy().cuda.Device().synchronize()
            first_call()
            wait_for(self.streams)
            for out in self.outputs:
                assert (out[:count] == len(ours) * (len(ours) + 1) // 2).all()
        ways = {"NCCL": direct, "all_reduce": ours, "a plan": plans}
        return {way: partial(in_one_group, calls) for way, calls in ways.items()}


def in_threads(calls: list[Callable[[], object]]) -> list:
    def on_gpu(call: Callable[[], object]) -> object:
        with get_gpu(0).current():
            return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(on_gpu, calls))


def in_one_group(calls: list[Callable[[], object]]) -> None:
    with nccl.group():
        for call in calls:
            call()


def hold_up(streams: list[int]) -> None:
    """Keep the streams busy for about 50 ms, in which the host gets ahead of it."""
    cupy = import_cupy()
    for stream in streams:
        with CUPY.on_stream(0, stream):
            cupy.RawKernel(SLEEP, "sleep")((1,), (1,), ())


def microseconds(call: Callable[[], None], streams: list[int], calls: int) -> list[float]:
    """A call's time in each of `MODES`."""
    host_seconds = []

    def repeat() -> None:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        host_seconds.append((time.perf_counter() - start) / len(streams))

    eager = time_streams(repeat, streams, REPEATS)[0]
    on_host = list(host_seconds)
    hold_up(streams)
    queued = time_streams(repeat, streams, REPEATS)[0]
    with Graphs(repeat, streams) as graphs:
        replayed = time_streams(graphs.replay, streams, REPEATS)[0]
    return [statistics.median(samples) / calls * 1e6 for samples in (replayed, queued, eager, on_host)]


def table(ranks: Ranks, cases: dict[int, dict[str, Callable[[], None]]]) -> Iterator[str]:
    yield "{} ranks sharing one {}, NCCL {}.{}.{}".format(len(ranks.streams), get_gpu(0).name, *nccl.version())
    yield "µs, and NCCL's time over it"
    yield f"{'MiB':>4} {'':12}" + "".join(f"{mode:>22}" for mode in MODES)
    for mebibytes, ways in cases.items():
        calls = 40 if mebibytes <= 8 else 5
        turns = [[microseconds(call, ranks.streams, calls) for call in ways.values()] for _ in range(TURNS)]
        times = np.median(turns, axis=0)
        for way, own in zip(ways, times, strict=True):
            cells = (f"{ours:15.1f}{direct / ours:7.2f}" for direct, ours in zip(times[0], own, strict=True))
            yield f"{mebibytes:>4} {way:12}" + "".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = Ranks(parser.parse_args().ranks)
    for line in table(ranks, {mebibytes: ranks.calls(mebibytes) for mebibytes in MEBIBYTES}):
        print(line)


if __name__ == "__main__":
    main()
