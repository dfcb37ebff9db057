"""What each rank does to check and time a trial."""

import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from allsum.bench.collectives.cases import PERCENTILES, Case, Measurement, Method, Trial
from allsum.bench.collectives.libraries import LIBRARIES, Allsum, Call, Library, Nccl
from allsum.bench.collectives.patterns import GpuPatterns, HostPatterns
from allsum.bench.ranks.bench_ranks import BenchRanks
from allsum.bench.ranks.jobs import READY
from allsum.bench.report import describe_machine
from allsum.bench.timing import Graphs, copy_rate, time_on_host, time_streams, wait_for
from allsum.runtime.arrays import Array
from allsum.runtime.devices import get_gpu
from allsum.runtime.dtypes import NUMBERS

Point = tuple[Method, Sequence[Trial]]  # trials that are measured back to back, and reported together
RankCall = tuple[Call, int]  # one rank's call and its stream

_AVERAGES: dict[str, Callable[[Sequence[float]], float]] = {
    "first": lambda values: values[0],
    "mean": statistics.fmean,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Setup:
    """What a job runs on. It comes before the job's measurements."""

    ranks: int
    placement: str  # such as "4 ranks sharing one NVIDIA H100"
    machine: dict[str, Any]
    peers: dict[str, str]  # their versions
    copy_rate: float | None  # in bytes a second, where the ranks share one GPU and its memory is the limit

    def row(self) -> dict[str, Any]:
        return {"placement": self.placement}


def measure_points(
    bench_ranks: BenchRanks, points: Sequence[Point], cycles: int = 1, rehearse: bool = False
) -> Iterator[Any]:
    """A job: it yields its `Setup`, and then a list of measurements for each point. No `cycles` is forever."""
    harness = Harness(bench_ranks, [trial for _, trials in points for trial in trials])
    if rehearse:
        harness.rehearse()
    yield READY
    yield harness.describe()
    for _ in range(cycles) if cycles else itertools.count():
        for method, trials in points:
            yield harness.compare(trials, method)
    harness.close()


class Harness:
    """One rank's libraries and memory. Every rank calls the same methods in the same order."""

    def __init__(self, bench_ranks: BenchRanks, trials: Sequence[Trial]) -> None:
        self.bench_ranks, self._trials = bench_ranks, trials
        self._patterns = HostPatterns() if bench_ranks.gpu is None else GpuPatterns(bench_ranks.gpu)
        self._inputs = itertools.count()  # each check has new values, so that stale data is wrong
        # This is also a barrier: streams that are made in a row get hardware queues of their own.
        self._gpus = set(bench_ranks.gather(None if bench_ranks.gpu is None else get_gpu(bench_ranks.gpu).uuid))
        names = dict.fromkeys(trial.library for trial in trials)
        self._libraries = {name: LIBRARIES[name](bench_ranks, self._patterns.stream) for name in names}
        self._memory: dict[str, tuple[Array, Array]] = {}
        for trial in sorted(trials, key=lambda trial: -trial.case.nbytes):
            library = self._libraries[trial.library]
            if library.supports(trial) and _owner(trial) not in self._memory:
                allocate = library.allocate_shared if trial.arrays == "shared" else self._patterns.allocate
                self._memory[_owner(trial)] = allocate(trial.case.nbytes), allocate(trial.case.nbytes)
        if "registered" in self._memory:
            bench_ranks.comm.register(self._memory["registered"][0])
        if bench_ranks.rank == 0 or not bench_ranks.threads:
            self._compile()
        bench_ranks.barrier()

    def rehearse(self) -> None:
        """Make each GPU call once, which compiles, loads and connects all that it needs."""
        for trial in self._trials if self.bench_ranks.gpu is not None else ():
            if (library := self._libraries[trial.library]).supports(trial):
                self._call_once(library, self._bind(trial))
        self._synchronize()

    def describe(self) -> Setup:
        bench_ranks = self.bench_ranks
        machine = describe_machine(bench_ranks.gpu)
        ranks = (
            f"{bench_ranks.size} {'thread' if bench_ranks.threads else 'process'} rank{'s' * (bench_ranks.size > 1)}"
        )
        if bench_ranks.gpu is None:
            machine["cores"] = len(set().union(*bench_ranks.gather(os.sched_getaffinity(0))))
            placement = f"{ranks} on the CPU ({machine['cpu']}, {machine['cores']} cores)"
        elif len(self._gpus) == 1 < bench_ranks.size:
            placement = f"{ranks} sharing one {machine['gpu']}"
        else:
            placement = f"{ranks} on {len(self._gpus)} × {machine['gpu']}"
        rate = bench_ranks.together(lambda items: [copy_rate()] * len(items), None) if bench_ranks.threads else None
        peers = {name: library.version for name, library in self._libraries.items() if name != "allsum"}
        if "nccl" in peers:
            machine["nccl_settings"] = {name: text for name, text in os.environ.items() if name.startswith("NCCL_")}
        return Setup(bench_ranks.size, placement, machine, peers, rate)

    def compare(self, trials: Sequence[Trial], method: Method) -> list[Measurement]:
        """On the host, the libraries take turns at a call, since the first to run finds the cores and caches cold."""
        alike: dict[tuple[Case, bool], list[Trial]] = defaultdict(list)
        for trial in trials if self.bench_ranks.gpu is None else ():
            if self._libraries[trial.library].supports(trial):
                alike[trial.case, trial.in_place].append(trial)
        runs: dict[Trial, list[float]] = defaultdict(list)
        for rivals in (rivals for rivals in alike.values() if len(rivals) > 1):
            for trial in rivals:
                self._load(trial)
            for trial in rivals * (method.repeats - 1):  # `measure` makes the last run, and checks its result
                runs[trial] += self._time(self._libraries[trial.library], self._bind(trial), method, trial.case, 1)
        return [self.measure(trial, method, runs[trial]) for trial in trials]

    def measure(self, trial: Trial, method: Method, earlier_runs: Sequence[float] = ()) -> Measurement:
        library = self._libraries[trial.library]
        if not library.supports(trial):
            return Measurement(trial, None, None, None)
        call, algorithm = self._bind(trial), self._algorithm(trial)
        for check in range(method.checks):
            start = self._load(trial)
            if method.skewed and self.bench_ranks.rank == check % self.bench_ranks.size:
                self._patterns.be_late()
            self._call_once(library, call)
            self._compare(trial, start)

        seconds, samples = None, []
        if method.repeats:
            self._load(trial)
            for _ in range(max(method.warmup, not method.checks)):  # a first call cannot be captured
                self._call_once(library, call)
            start = self._load(trial)
            runs = self._time(library, call, method, trial.case, method.repeats - len(earlier_runs))
            seconds = statistics.median([*earlier_runs, *runs])
            if method.percentiles:
                calls = self._iterations(method, trial.case) * method.repeats
                samples = self._time(library, call, replace(method, iterations=1), trial.case, calls)
            if method.checks and not trial.in_place:  # in place, each timed call consumed the result before it
                self._compare(trial, start)
        self._synchronize()

        times, tails, wrong = zip(
            *self.bench_ranks.gather((seconds, samples, self._patterns.take_wrong())), strict=True
        )
        average = _AVERAGES[method.average]
        percentiles = np.percentile(tails, list(PERCENTILES.values()), axis=1).tolist() if samples else []
        return Measurement(
            trial,
            algorithm,
            None if seconds is None else average(times),
            wrong if method.checks else None,
            tuple(map(average, percentiles)),
        )

    def close(self) -> None:
        for library in self._libraries.values():
            library.close()

    def _compile(self) -> None:
        """Planning compiles a call's kernel and waits for no other rank, so a cold cache can fill on every core."""
        ours = [trial for trial in self._trials if trial.library == "allsum"]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            # Neighbours share a kernel, and would only wait for each other.
            list(pool.map(self._algorithm, sorted(ours, key=hash)))

    def _algorithm(self, trial: Trial) -> str | None:
        library = self._libraries[trial.library]
        if isinstance(library, Allsum) and library.supports(trial) and trial.case.takes_part(self.bench_ranks.rank):
            return library.algorithm(trial, *self._operands(trial))
        return None

    def _iterations(self, method: Method, case: Case) -> int:
        if method.iterations:
            return method.iterations
        if self.bench_ranks.gpu is None:
            return min(max((32 << 20) // max(case.nbytes, 1), 2), 200)
        if len(self._gpus) < self.bench_ranks.size and not self.bench_ranks.threads:
            return 2  # processes take turns on a GPU, and each call costs milliseconds
        return 200 if case.nbytes <= 1 << 20 else 20

    def _operands(self, trial: Trial) -> tuple[Array, Array]:
        case, itemsize = trial.case, NUMBERS[trial.case.dtype].itemsize
        first, second = self._memory[_owner(trial)]
        if not trial.in_place:
            return first[: case.input_count * itemsize], second[: case.output_count * itemsize]
        whole, piece_bytes = first[: case.nbytes], case.count * itemsize
        own_piece = whole[self.bench_ranks.rank * piece_bytes :][:piece_bytes]
        return (
            own_piece if case.input_count < case.output_count else whole,
            own_piece if case.output_count < case.input_count else whole,
        )

    def _bind(self, trial: Trial) -> Call:
        if not trial.case.takes_part(self.bench_ranks.rank):
            return lambda: None
        return self._libraries[trial.library].bind(trial, *self._operands(trial))

    def _load(self, trial: Trial) -> int:
        """Write this rank's input and spoil its output. Return where in the pattern the input starts."""
        start = next(self._inputs)
        x, out = self._operands(trial)
        self._patterns.poison(out)
        self._patterns.fill(x, trial.case, self.bench_ranks.rank, start)
        return start

    def _compare(self, trial: Trial, start: int) -> None:
        case, (_, out) = trial.case, self._operands(trial)
        dtype = NUMBERS[case.dtype]
        # allsum must have the defined bits. A peer may round at every rank, and once more for an average.
        rounds = trial.library != "allsum" and dtype.kind == "float" and case.op in ("sum", "prod", "avg")
        piece_bytes = case.count * dtype.itemsize
        for index, (source, piece) in enumerate(case.expected_pieces(self.bench_ranks.rank)):
            memory = out[index * piece_bytes :][:piece_bytes]
            self._patterns.compare(memory, case, source, start + piece * case.count, 2 * case.ranks * rounds)

    def _synchronize(self) -> None:
        self._patterns.wait()
        self.bench_ranks.comm.synchronize()

    def _call_once(self, library: Library, call: Call) -> None:
        def issue(ranks: list[RankCall]) -> list[None]:
            _iteration(library, ranks, 1)()
            wait_for([stream for _, stream in ranks])
            return [None] * len(ranks)

        if isinstance(library, Nccl):  # ranks in one process must be called in one group
            self.bench_ranks.together(issue, (call, self._patterns.stream.ptr))
        else:
            call()

    def _time(self, library: Library, call: Call, method: Method, case: Case, repeats: int) -> list[float]:
        """The time of one call on this rank, in each of `repeats` runs."""
        iterations = self._iterations(method, case)

        def on_gpu(ranks: list[RankCall]) -> list[list[float]]:
            streams, iteration = [stream for _, stream in ranks], _iteration(library, ranks, method.aggregate)

            def run() -> None:
                for _ in range(iterations):
                    iteration()
                    if method.blocking:
                        wait_for(streams, spin=True)

            if not method.graph:
                return time_streams(run, streams, repeats)
            with Graphs(run, streams) as graphs:
                return time_streams(graphs.replay, streams, repeats)

        self._synchronize()
        self.bench_ranks.barrier()
        if self.bench_ranks.gpu is None:
            return time_on_host(call, calls=iterations * method.aggregate, repeats=repeats)
        own = (call, self._patterns.stream.ptr)
        totals = (
            self.bench_ranks.together(on_gpu, own) if method.graph or isinstance(library, Nccl) else on_gpu([own])[0]
        )
        return [total / (iterations * method.aggregate) for total in totals]


def _owner(trial: Trial) -> str:
    """Libraries use the same ordinary arrays, and each its own shared ones."""
    return trial.library if trial.arrays == "shared" else trial.arrays


def _iteration(library: Library, ranks: list[RankCall], aggregate: int) -> Call:
    calls = [call for call, _ in ranks] * aggregate

    def iteration() -> None:
        with library.group():
            for call in calls:
                call()

    return iteration
