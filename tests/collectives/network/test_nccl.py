"""NCCL's non-blocking calls, and the deadline of graph replays."""

import logging
import threading
import time

import numpy as np
import pytest

from allsum import AllsumError, MismatchError, RankLostError, RankTimeoutError
from allsum.collectives.health import policy
from allsum.collectives.network.engines.nccl import prepare_library
from allsum.collectives.network.progress import MARK_REPLAY
from allsum.collectives.network.replays import EAGER_CALLS
from allsum.runtime import nccl
from allsum.runtime.compiler import compile_for_gpu
from allsum.runtime.libraries import import_cupy
from tests.collectives.helpers import failure_of, get, put
from tests.collectives.network import mock_nccl
from tests.collectives.network.worlds import MACHINES, on_machines
from tests.collectives.test_streams_and_graphs import capture


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def first_call(comm):
    """One that goes to NCCL, and replays nothing."""
    x = put(comm, np.ones(8, "int32"))
    comm.barrier()
    return lambda: comm.all_reduce(x, algorithm="native")


def mock_graph(comm):
    x = np.ones(8, "float32")
    with mock_nccl.capturing():
        comm.all_reduce(x, out=x)
    comm.barrier()
    return comm._membership.transports[None]._progress.order


def test_a_call_returns_only_once_nccl_has_made_it(mock_nccl_world):
    def check(comm):
        mock_nccl_world.nccl.before_work = lambda rank: time.sleep(0.03)
        x = np.arange(6, dtype="int32")
        return [comm.all_reduce(x, algorithm=algorithm).tolist() for algorithm in ("native", "staged")]

    assert mock_nccl_world.run(check) == [[list(range(0, 18, 3))] * 2] * 3
    assert list(mock_nccl_world.nccl.ended.values()) == ["destroy"] * 3


def test_a_call_that_stays_in_progress_times_out_and_is_aborted_before_it_raises(mock_nccl_world):
    def check(comm):
        call = first_call(comm)
        comm.set_timeout(0.5)
        if comm.rank == 2:
            wait_until(lambda: comm._state.heard)
        error, library = failure_of(comm, comm.barrier if comm.rank == 2 else call), mock_nccl_world.nccl
        [own] = (place for place in library.ranks[1:] if place.rank == comm.rank)
        return type(error), error.ranks, own.thread.is_alive()

    assert mock_nccl_world.run(check) == [(RankTimeoutError, [2], False)] * 3
    assert list(mock_nccl_world.nccl.ended.values()) == ["abort"] * 3


def test_an_interrupt_ends_a_call_that_is_in_progress(mock_nccl_world, monkeypatch):
    status_of, interrupted = nccl.status_of, set()

    def interrupt_once(handle):
        if threading.current_thread() in interrupted:
            interrupted.clear()
            raise KeyboardInterrupt
        return status_of(handle)

    def check(comm):
        call = first_call(comm)
        if comm.rank:
            wait_until(lambda: comm._state.heard)
            return failure_of(comm, call).ranks
        interrupted.add(threading.current_thread())
        with pytest.raises(KeyboardInterrupt):
            call()
        library = mock_nccl_world.nccl
        return [how for handle, how in library.ended.copy().items() if library.ranks[handle].rank == 0]

    monkeypatch.setattr(nccl, "status_of", interrupt_once)
    assert mock_nccl_world.run(check, ranks=2) == [["abort"], [0]]


@pytest.mark.parametrize("when", ["during the call", "before the call"])
def test_a_failure_in_nccls_thread_is_raised_long_before_the_timeout(mock_nccl_world, when):
    def check(comm):
        call, library = first_call(comm), mock_nccl_world.nccl
        if comm.rank == 0 and when == "during the call":
            library.before_work = lambda rank: mock_nccl.REMOTE_ERROR * (rank == 0)
        elif comm.rank == 0:
            next(place for place in library.ranks[1:] if place.rank == 0).status = mock_nccl.REMOTE_ERROR
        error = failure_of(comm, call)
        return type(error), "NCCL failed on rank 0: status 6" in str(error)

    assert mock_nccl_world.run(check, ranks=2) == [(RankLostError, True)] * 2


def test_a_call_that_blocks_in_a_launch_has_a_deadline(mock_nccl_world):
    def check(comm):
        call = first_call(comm)
        comm.set_timeout(0.5)
        if comm.rank:
            wait_until(lambda: comm._state.heard)
        else:
            comm._membership.transports[None]._progress.order.run = lambda *_: wait_until(lambda: comm._state.error)
        return failure_of(comm, call).ranks

    assert mock_nccl_world.run(check, ranks=2) == [[1], [1]]


def test_a_start_of_nccl_that_stays_in_progress_times_out(mock_nccl_world, monkeypatch):
    library, use_nccl = mock_nccl.install(monkeypatch)
    library.before_work = lambda rank: wait_until(lambda: len(library.ended) == 2)

    def check(parent):
        with on_machines(parent, MACHINES[2]) as comm:
            comm.set_timeout(0.5)
            return type(failure_of(comm, lambda: use_nccl(comm)))

    assert mock_nccl_world.host.spawn(check, 2) == [RankTimeoutError] * 2
    wait_until(lambda: list(library.ended.values()) == ["abort"] * 2)


def test_blocking_mode_is_refused(monkeypatch):
    mock_nccl.install(monkeypatch)
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    with pytest.raises(AllsumError, match="NCCL_COMM_BLOCKING is 1"):
        prepare_library(sharing=False)


def test_the_watchdog_alone_notices_a_stalled_replay_and_blames_the_rank_that_missed_it(
    mock_nccl_world, monkeypatch, caplog
):
    def check(comm):
        graph = mock_graph(comm)
        comm.set_timeout(1)
        if comm.rank != 2:
            graph.begin_replay()
        wait_until(lambda: comm._state.error or comm._state.heard)
        return failure_of(comm, comm.barrier)

    monkeypatch.setattr(policy, "NOTICE_SECONDS", 0.3)
    with caplog.at_level(logging.WARNING, "allsum"):
        errors = mock_nccl_world.run(check)
    assert [(type(error), error.ranks) for error in errors] == [(RankTimeoutError, [2])] * 3
    notices = [message for message in caplog.messages if "rank 0 has waited" in message]
    assert any("all_reduce sum, 8 × float32" in notice for notice in notices)


def test_replays_that_never_pause_are_no_stall(mock_nccl_world):
    def check(comm):
        graph = mock_graph(comm)
        comm.set_timeout(0.5)
        for _ in range(60):
            graph.begin_replay()
            time.sleep(0.02)
        graph.pending = False
        comm.set_timeout(60)
        return comm.all_reduce(np.ones(1)).item()

    assert mock_nccl_world.run(check, ranks=2) == [2, 2]


def test_the_mark_of_a_replay_builds():
    assert compile_for_gpu(MARK_REPLAY, "sm_75").code.startswith(b"\x7fELF")


def test_replays_on_a_gpu_have_a_deadline_only_once_they_stall(gpu_world):
    def check(comm):
        cupy = import_cupy()
        nap = cupy.RawKernel('extern "C" __global__ void nap() { __nanosleep(1000000); }', "nap")

        def step():
            comm.all_reduce(x, "max", out=x)
            for _ in range(20):
                nap((1,), (1,), ())

        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = put(comm, np.full(1000, comm.rank, "float32"))
            graph = capture(comm, stream, step)
            comm.set_timeout(1.5)
            for _ in range(90):  # the host runs ahead, so the GPU is busy for longer than the timeout
                graph.launch()
            comm.synchronize()
            comm.barrier()
            if comm.rank != 2:
                graph.launch()
            wait_until(lambda: comm._state.error or comm._state.heard)
            error = failure_of(comm, comm.barrier)
            return type(error), error.ranks

    assert gpu_world.run(check) == [(RankTimeoutError, [2])] * 3


def test_calls_keep_their_place_on_the_per_thread_default_stream(gpu_world):
    def check(comm):
        cupy = import_cupy()
        nap = cupy.RawKernel('extern "C" __global__ void nap() { __nanosleep(1000000); }', "nap")
        x = put(comm, np.zeros(1000, "int32"))
        x.fill(0)
        comm.all_reduce(x, algorithm="native", out=x)
        comm.synchronize()
        with cupy.cuda.Stream.ptds as stream:
            for _ in range(50):
                nap((1,), (1,), ())
            x.fill(comm.rank + 1)
            comm.all_reduce(x, algorithm="native", out=x)
            stream.synchronize()
        return np.unique(get(x)).tolist()

    assert gpu_world.run(check) == [[6]] * 3


@pytest.mark.parametrize("count", [8, 300_000])
def test_a_frequent_call_is_captured_once_whatever_its_addresses(mock_nccl_world, count):
    def check(comm):
        streams, counts = comm._membership.transports[None]._streams, []
        arrays = [np.empty(count * (1 + step % 2), "float32")[:: 1 + step % 2] for step in range(1 + comm.rank)]
        for step in range(EAGER_CALLS + 4):
            (x := arrays[step % len(arrays)])[:] = step + comm.rank
            assert (comm.all_reduce(x, out=x) == 3 * step + 3).all()
            counts.append(streams.fragments)
        return len({*counts[EAGER_CALLS:]}), streams.graphs

    # The opening has one graph, and each plan one.
    assert mock_nccl_world.run(check) == [(1, 1 + plans) for plans in (1, 2, 3)]


def test_once_the_opening_is_captured_a_small_call_of_any_signature_makes_no_call_of_nccls(mock_nccl_world):
    def check(comm):
        [own], calls = (place for place in mock_nccl_world.nccl.ranks[1:] if place.rank == comm.rank), []
        for count in range(1, 7):
            assert (comm.all_reduce(np.full(count, count)) == 3 * count).all()
            calls.append(own.calls)
        return np.diff(calls).tolist()

    assert mock_nccl_world.run(check) == [[1, 0, 0, 0, 0]] * 3


def test_machines_get_no_graphs_of_ours_where_nccl_cannot_mix_them_with_calls(mock_nccl_world, monkeypatch):
    def check(comm):
        x = np.zeros(8)
        for _ in range(EAGER_CALLS + 2):
            comm.all_reduce(x, out=x)
        return comm._membership.transports[None]._streams.graphs

    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", "0")
    assert mock_nccl_world.run(check) == [0] * 3


@pytest.mark.parametrize("algorithm", [None, "native"])
@pytest.mark.parametrize("count", [8, 5_000_000])
def test_a_gpu_call_returns_before_a_late_peer_has_made_it(gpu_world, count, algorithm):
    def check(comm):
        x = put(comm, np.zeros(count, "float32"))
        # The first connects NCCL, the second has a new signature, and the last ones may replay a graph.
        for step in range(EAGER_CALLS + 3):
            x.fill(step + comm.rank)
            comm.synchronize()
            if comm.rank == 2 and step:
                comm.recv(np.ones(1), 0)
            comm.all_reduce(part := x[: count - 4 * (step > 0)], algorithm=algorithm, out=part)
            if comm.rank == 0 and step:
                comm.send(np.ones(1), 2)
            assert np.unique(get(part)).tolist() == [3 * step + 3]

    gpu_world.run(check)


@pytest.mark.parametrize("count", [8, 3_000_000])
def test_replays_of_different_graphs_are_a_mismatch_that_writes_nothing(gpu_world, count):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x, out = (put(comm, np.ones(count, "float32")) for _ in range(2))
            graphs = [capture(comm, stream, lambda op=op: comm.all_reduce(x, op, out=out)) for op in ("sum", "max")]
            out.fill(-1)
            error = failure_of(comm, graphs[comm.rank == 2].launch)
            return type(error), error.ranks, "all_reduce max" in str(error), np.unique(get(out)).tolist()

    assert gpu_world.run(check) == [(MismatchError, [2], True, [-1])] * 3
