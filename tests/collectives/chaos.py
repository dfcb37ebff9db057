"""Random faults in a grid of sub-groups. After each, the ranks check their blame, shrink, and make a new grid.

python -m tests.collectives.chaos --transport shm --faults 1000
"""
# ruff: noqa: PT017  (which error comes depends on the fault and on the rank)

import argparse
import collections
import contextlib
import gc
import itertools
import multiprocessing.connection
import os
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import allsum
from allsum.launch.job import free_port
from tests.collectives.helpers import get, put

TRANSPORTS = ("shm", "ipc", "gloo", "machines")  # the last is Gloo between two, and shared memory inside each
KINDS = {"kill": 3, "kill two": 1, "freeze": 2, "interrupt": 5, "delay": 3}
LONG_SECONDS = 90  # ranks wait while one of them compiles
SIZES = (4, 3000, 300_000)
DELAYED_STEPS, SENTINEL = 12, -7


class Fault(NamedTuple):
    kind: str
    victims: tuple[int, ...]  # the second dies during the shrink
    seconds: float


def script_for(seed, ranks, most_faults, kinds=KINDS):
    choose, alive, script = random.Random(seed), list(range(ranks)), []
    while len(alive) > 2 and len(script) < most_faults:
        (kind,) = choose.choices(list(kinds), list(kinds.values()))
        victims = choose.sample(alive, 2 if kind == "kill two" and len(alive) > 3 else 1)
        script.append(Fault(kind, tuple(victims), 10 ** choose.uniform(-4, -1.3)))
        if kind not in ("interrupt", "delay"):
            alive = [rank for rank in alive if rank not in victims]
    return script


class Grid:
    """A sum over rows, then over columns, of values that differ by rank and step."""

    def __init__(self, world):
        self.row, self.column = world.split(world.rank // 2), world.split(world.rank % 2)
        self.shared = self.row.empty(SIZES[-1], "float32")
        self.ordinary, self.total = (put(world, np.zeros(SIZES[-1], "float32")) for _ in range(2))
        members = world.world_ranks
        rows = [members[rank - rank % 2 :][:2] for rank in range(world.rank % 2, world.size, 2)]
        self.own, self.summed = members[world.rank], [rank for row in rows for rank in row]

    def step(self, number):
        size, (row, column) = SIZES[number % len(SIZES)], (self.row, self.column)
        x, total = (self.shared if number % 2 else self.ordinary)[:size], self.total[:size]
        x.fill(number % 1000 + 2**self.own)
        column.all_reduce(row.all_reduce(x, out=x), out=total)
        column.synchronize()  # alone, so that it must vouch for what the row gave it
        expected = sum(number % 1000 + 2**rank for rank in self.summed)
        assert (get(total) == expected).all(), f"wrong bits in step {number}"
        if number % 4 == 0:
            column.barrier()
        elif number % 4 == 2 and column.size > 1:
            column.sendrecv(x, (column.rank + 1) % column.size, total, (column.rank - 1) % column.size)

    def close(self):
        for comm in (self.row, self.column):
            comm.abort()
            comm.close()


def interrupt_in(seconds):
    """Ctrl-C, and again if Python discards it, as it does inside any finalizer."""

    def again(discarded):
        if discarded.exc_type is not KeyboardInterrupt:
            return sys.__unraisablehook__(discarded)
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    sys.unraisablehook = again
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def arm(fault, struck_at):
    def strike(action):
        def handler(*arguments):
            struck_at.value = time.monotonic()
            action(*arguments)

        return handler

    if fault.kind == "freeze":  # from a thread, so that it can stop a kernel in the middle of its work
        return threading.Timer(fault.seconds, strike(os.kill), (os.getpid(), signal.SIGSTOP)).start()
    struck_at.value = time.monotonic() + fault.seconds
    if fault.kind == "interrupt":
        return interrupt_in(fault.seconds)
    signal.signal(signal.SIGALRM, (lambda *_: time.sleep(0.6)) if fault.kind == "delay" else signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, fault.seconds)


def suffer(world, fault, timeout_seconds, struck_at, latencies):
    """Returns the communicator that goes on, or None on a rank that was left out."""
    grid, (victim, *others), members = Grid(world), fault.victims, world.world_ranks
    for number in range(DELAYED_STEPS):  # loads every kernel
        grid.step(number)
    grid.column.synchronize()
    pids = dict(zip(members, world.all_gather_object(os.getpid()), strict=True))
    for comm in (grid.row, grid.column) if fault.kind == "freeze" else ():
        comm.set_timeout(timeout_seconds)
    try:
        if grid.own == victim:
            arm(fault, struck_at)
        for number in range(DELAYED_STEPS) if fault.kind == "delay" else itertools.count():
            grid.step(number)
        grid.column.synchronize()
        signal.setitimer(signal.ITIMER_REAL, 0)
        world.barrier()
        grid.close()
        return world
    except KeyboardInterrupt:
        assert (grid.own, fault.kind) == (victim, "interrupt")
    except (allsum.RankLostError, allsum.RankTimeoutError) as error:
        if grid.own != victim:
            assert fault.kind != "delay", error
            assert isinstance(error, allsum.RankTimeoutError) == (fault.kind == "freeze"), error
            assert set() < set(error.world_ranks) <= set(fault.victims), error
            latencies.append((fault.kind, time.monotonic() - struck_at.value))

    if grid.own in others:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, fault.seconds)
    if (grid.own, fault.kind) == (victim, "freeze"):
        try:
            world.shrink()
        except allsum.RankTimeoutError as error:
            assert error.world_ranks == [victim], error
            return grid.close()
        raise AssertionError("a rank that was left out went on")

    world = world.shrink()
    while grid.own in others:
        time.sleep(1)
    if set(others) & set(world.world_ranks):  # it outlived that shrink
        with contextlib.suppress(allsum.RankLostError):
            world.barrier()
        world = world.shrink()
    assert world.world_ranks == [rank for rank in members if rank not in fault.victims or fault.kind == "interrupt"]
    grid.close()
    if fault.kind == "freeze":
        grid.shared.fill(SENTINEL), get(grid.shared[:1]), world.barrier()
        if world.rank == 0:
            os.kill(pids[victim], signal.SIGCONT)
        time.sleep(0.1)
        assert (get(grid.shared) == SENTINEL).all(), "a rank that woke wrote an array"
    return world


def leftovers():
    gc.collect()
    links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    held = [link for link in links if "memfd:allsum" in link]
    held += [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:allsum" in line]
    return held + [thread.name for thread in threading.enumerate() if thread.name.startswith("allsum")]


def rank_main(environment, transport, script, timeout_seconds, struck_at, pipe):
    os.environ.update(environment)
    latencies = []
    try:
        options = {"ipc": {"device": "cuda"}, "machines": {"device": "cpu"}}.get(transport, {"transport": transport})
        world = allsum.init(timeout=LONG_SECONDS, **options)
        for fault in script:
            if not (world := suffer(world, fault, timeout_seconds, struck_at, latencies)):
                break
        else:
            world.barrier()
            world.close()
        deadline = time.monotonic() + 10
        while (left := leftovers()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, left
        pipe.send((latencies, None))
    except BaseException:
        pipe.send((latencies, f"rank {environment['RANK']} in {locals().get('fault')}: {traceback.format_exc()}"))


def run_job(transport, ranks, script, timeout_seconds=3.0):
    """Returns how long each survivor took to raise, and what went wrong."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.collectives.helpers", "allsum.collectives.startup", "torch.distributed", "cupy"]
    )
    job = {"WORLD_SIZE": ranks, "TORCHELASTIC_RUN_ID": os.urandom(8).hex(), "CUDA_DEVICE_MAX_CONNECTIONS": 2}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    here, struck_at, children = ranks // 2 if transport == "machines" else ranks, context.RawValue("d"), []
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank % here, "LOCAL_WORLD_SIZE": here, "GROUP_RANK": rank // here}
        environment, (ours, theirs) = {name: str(value) for name, value in (job | place).items()}, context.Pipe(False)
        arguments = environment, transport, script, timeout_seconds, struck_at, theirs
        children.append((context.Process(target=rank_main, args=arguments), ours))
        children[-1][0].start()
        theirs.close()
    killed = {rank for fault in script if fault.kind.startswith("kill") for rank in fault.victims}
    latencies, problems, deadline = [], [], time.monotonic() + 2 * LONG_SECONDS
    waiting = {pipe: rank for rank, (_, pipe) in enumerate(children)}
    while waiting and (ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())):
        rank = waiting.pop(ready[0])
        try:
            seconds, problem = ready[0].recv()
        except EOFError:
            seconds, problem = [], None if rank in killed else f"rank {rank} died"
        latencies += seconds
        if problem:
            problems.append(problem)
            deadline = min(deadline, time.monotonic() + 2)
    for process, _ in children:
        process.kill()
        process.join()
    return latencies, problems + [f"ranks {list(waiting.values())} did not finish"] * bool(waiting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=TRANSPORTS, default="shm")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--jobs", type=int, default=1, help="how many run side by side")
    parser.add_argument("--timeout", type=float, default=3.0, help="seconds after which a frozen rank is blamed")
    options, start = parser.parse_args(), time.monotonic()
    scripts, left = {}, options.faults
    while left:
        seed = options.seed + len(scripts)
        scripts[seed] = script_for(seed, options.ranks, left)
        left -= len(scripts[seed])

    def run(seed):
        latencies, problems = run_job(options.transport, options.ranks, scripts[seed], options.timeout)
        if problems:
            print(f"seed {seed}:", *problems, sep="\n", flush=True)
        return latencies, bool(problems)

    with ThreadPoolExecutor(options.jobs) as pool:
        latencies, failed = zip(*pool.map(run, scripts), strict=True)
    counts = collections.Counter(fault.kind for script in scripts.values() for fault in script)
    for kind, count in counts.items():
        seconds = [each for some in latencies for theirs, each in some if theirs == kind]
        named = f", named after {np.median(seconds):.2f} s, at most {max(seconds):.2f} s" if seconds else ""
        print(f"{count} × {kind}{named}")
    print(f"{sum(failed)} of {len(scripts)} jobs went wrong, in {time.monotonic() - start:.0f} s")
    raise SystemExit(any(failed))


if __name__ == "__main__":
    main()
