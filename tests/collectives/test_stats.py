"""`stats`, and the notice of a straggler."""

import logging
import time

import numpy as np
import pytest

import allsum
from allsum.collectives.health import stragglers
from allsum.collectives.health.stats import Stats
from allsum.collectives.health.stragglers import Waiting, find_straggling
from tests.collectives.helpers import put

LATE_SECONDS = 0.5


def test_calls_and_bytes_are_counted_by_collective(world):
    def rank_main(comm):
        before, x = comm.stats(), put(comm, np.ones(6, "float32"))
        for _ in range(3):
            comm.all_reduce(x)
        comm.all_reduce([x, x[:2].copy()], async_op=True).wait()
        comm.barrier()
        comm.synchronize()
        return before, comm.stats()

    for before, after in world.run(rank_main, 2):
        calls = {name: count - before.calls.get(name, 0) for name, count in after.calls.items()}
        assert {name: count for name, count in calls.items() if count} == {"all_reduce": 4, "barrier": 1}
        assert after.bytes["all_reduce"] - before.bytes.get("all_reduce", 0) == 3 * 24 + 24 + 8


@pytest.mark.parametrize("call", ["all_reduce", "barrier"])
def test_a_wait_goes_to_the_rank_that_came_last(world, call):
    def rank_main(comm):
        x = put(comm, np.ones(6, "float32"))

        def step(pause_seconds):
            time.sleep(pause_seconds)
            comm.barrier() if call == "barrier" else comm.all_reduce(x)
            comm.synchronize()

        for _ in range(3):
            step(0)
        before = comm.stats().waited_seconds
        step([0, 2 * LATE_SECONDS, LATE_SECONDS][comm.rank])
        step(0)  # between machines, a wait is counted in the next call
        return np.subtract(comm.stats().waited_seconds, before)

    first, last, second = world.run(rank_main)
    assert first[1] > 1.5 * LATE_SECONDS
    assert second[1] > 0.5 * LATE_SECONDS
    assert max(first[2], second[0], *last) < 0.5 * LATE_SECONDS


def test_a_receiver_waits_for_its_sender(cpu_world):
    def rank_main(comm):
        x = np.ones(6, "float32")
        for pause_seconds in (0, LATE_SECONDS):
            comm.barrier()
            before = comm.stats().waited_seconds
            time.sleep(pause_seconds * comm.rank)
            comm.send(x, 0) if comm.rank else comm.recv(x, 1)
        comm.close()
        return comm.stats(), before

    (receiver, before), (sender, _) = cpu_world.run(rank_main, 2)
    assert (receiver.bytes["recv"], sender.calls["send"]) == (48, 2)
    assert receiver.waited_seconds[1] - before[1] > LATE_SECONDS / 2


def test_replays_of_a_graph_are_counted(gpu_world):
    def rank_main(comm):
        import cupy

        x = put(comm, np.ones(6, "float32"))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            out = comm.all_reduce(x)
            comm.all_reduce(x[:4], out=out[:4])
            comm.synchronize()
            comm.barrier()
            before = comm.stats()
            stream.begin_capture()
            for length in (6, 6, 4):
                comm.all_reduce(x[:length], out=out[:length])
            graph = stream.end_capture()
            graph.upload(stream)
            stream.synchronize()
            captured = comm.stats()
            comm.barrier()
            for _ in range(5):
                graph.launch(stream)
            comm.synchronize()
            comm.barrier()
        return [(each.calls["all_reduce"], each.bytes["all_reduce"]) for each in (before, captured, comm.stats())]

    for (calls, nbytes), captured, replayed in gpu_world.run(rank_main, 2):
        assert captured == (calls, nbytes)
        assert replayed == (calls + 15, nbytes + 5 * 64)


def test_totals_add_up():
    first, second = Stats({"a": 1}, {"a": 8}, [0.0, 1.0]), Stats({"a": 2, "b": 1}, {"a": 4, "b": 0}, [0.5, 2.0])
    assert first + second == Stats({"a": 3, "b": 1}, {"a": 12, "b": 0}, [0.5, 3.0])


@pytest.mark.parametrize(
    ("waits", "named"),
    [
        ([{2: 0.05}, {2: 0.05}, {}], [2]),
        ([{1: 0.2, 2: 0.2}, {0: 0.2, 2: 0.21}, {0: 0.2, 1: 0.19}], None),  # all wait, in no fixed order
        ([{1: 0.3}, {3: 0.3}, {3: 0.3}, {}], [3]),  # rank 1 is late only because it waits for rank 3
        ([{1: 0.1}, {0: 0.1}, {}], None),  # rank 2 makes no calls
        ([{1: 0.9}, {2: 0.8}], None),  # rank 2 has not answered
        ([{2: 0.01}, {2: 0.01}, {}], None),
    ],
)
def test_a_straggler_is_the_rank_that_waits_least_and_is_waited_for(waits, named):
    found = find_straggling({rank: Waiting(sum(each.values()), each) for rank, each in enumerate(waits)})
    assert (found and found.ranks) == named


def late_rank_main(comm):
    """Rank 2 is late in a sub-group that rank 0 is not in."""
    said, pair, x = [], comm.split(comm.rank > 0), np.ones(4)
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("allsum").addHandler(handler)
    pair.all_reduce(x)
    comm.all_reduce(0)
    comm._state.job.wait_history = stragglers.WaitHistory()  # without the waits for the compiler
    stragglers.WINDOW_SECONDS, deadline, steps_after = 2.0, time.monotonic() + 30, 0
    while comm.all_reduce(int(steps_after > 15 or time.monotonic() > deadline)) == 0:
        time.sleep(0.1 * (comm.rank == 2))
        pair.all_reduce(x)
        steps_after += bool(said)
    return said


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_rank_0_names_a_straggler_once(transport, monkeypatch):
    if transport == "gloo":
        pytest.importorskip("torch")
    monkeypatch.setenv("ALLSUM_TRANSPORT", transport)
    [said], *others = allsum.spawn(late_rank_main, 3, device="cpu")
    assert said.startswith("rank 2 kept the others waiting for ")
    assert said.endswith("% of the last 2 s")
    assert others == [[], []]
