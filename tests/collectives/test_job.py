"""Failure belongs to the job: errors cross sub-groups, name the job's ranks, and show the user's call."""

import contextlib
import ctypes
import gc
import inspect
import logging
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import allsum
from allsum import MismatchError, RankLostError, RankTimeoutError
from allsum.collectives.algorithms.device.workspace import Failure, Status
from allsum.collectives.control.mesh import Mesh
from allsum.collectives.health import policy
from allsum.collectives.health.diagnosis import disagreement, timed_out
from allsum.collectives.health.history import Entry
from allsum.collectives.health.recorder import Activity, Report
from allsum.collectives.memory import gpu_mapping
from allsum.runtime.compiler import compile_for_host
from tests.collectives import chaos
from tests.collectives.helpers import failure_of, get, headline, put
from tests.collectives.jobs import Job
from tests.collectives.test_faults import FAULTS
from tests.collectives.test_resources import usage


def grid_of(world):
    row, column = world.split(world.rank // 2), world.split(world.rank % 2)
    x = put(world, np.ones(4, "float32"))
    row.all_reduce(x), column.all_reduce(x), row.synchronize(), column.synchronize(), world.barrier()
    return row, column, x


@pytest.mark.parametrize("transport", [pytest.param("ipc", marks=pytest.mark.gpus(1)), "shm", "gloo", "machines"])
def test_random_faults_in_a_grid(transport):
    kinds = ["interrupt", "delay", "interrupt", "freeze", "kill two"]
    script = [
        chaos.Fault(kind, (rank, 0)[: 1 + (kind == "kill two")], 0.002 * rank) for rank, kind in enumerate(kinds, 1)
    ]
    assert chaos.run_job(transport, 6, script, timeout_seconds=4)[1] == []


def test_garbage_does_not_make_the_watchdog_wait_for_a_kernel(gpu_processes):
    def rank_main(world):
        from allsum.collectives.health.watchdog import watchdog  # which cannot be pickled

        def collect():
            gc.collect()
            collected.set()
            return 1.0, []

        collected = threading.Event()
        with world.split(0) as old:
            garbage = [old.empty(4, "float32")]
        garbage.append(garbage)
        with world.split(0) as comm:
            comm.all_reduce(x := put(world, np.ones(4, "float32")), out=x), comm.synchronize(), world.barrier()
            if world.rank == 0:
                comm.all_reduce(x, out=x)
                gc.disable()
                del garbage
                watchdog.watch(collector := SimpleNamespace(lock=threading.RLock(), tick=collect))
                watchdog.wake()
                has_collected = collected.wait(10)
                gc.enable()
            world.barrier()
            if world.rank == 1:
                comm.all_reduce(x, out=x)
                return
            watchdog.forget(collector)
        assert has_collected
        assert not gpu_mapping._put_off

    gpu_processes.run(rank_main, ranks=2)


@pytest.mark.parametrize(("other", "is_left"), [("nccl", True), ("control", False)])
def test_calls_that_differ_on_gpus_are_left_to_their_kernels_until_the_timeout(other, is_left):
    reports = {0: Report(history=(Entry(1, "nccl", "one call"),)), 1: Report(history=(Entry(1, other, "another"),))}
    assert (disagreement(reports, 2, leave_to_gpus=True) is None) == is_left
    assert isinstance(disagreement(reports, 2), MismatchError)


@pytest.mark.parametrize("then", ["exits", "closes"])
def test_a_rank_that_has_stopped_at_an_error_passes_the_blame_on(cpu_world, then):
    def rank_main(world):
        row, column, x = grid_of(world)
        if world.rank == 3:
            FAULTS["killed"](world)
        if world.rank == 1:
            return None
        error = failure_of(world, lambda: (row if world.rank else column).all_reduce(x))
        if world.rank == 2:
            os._exit(0) if then == "exits" else column.close()
        return error

    with Job(rank_main, cpu_world, ranks=4) as job:
        error = job.result(0)
    assert (type(error), error.ranks, error.world_ranks) == (RankLostError, [], [3])
    assert headline(error).startswith("rank 3 exited or died while rank 2 waited")
    assert "Rank 0 needed rank 2 in call 2, all_reduce" in str(error)


def test_a_timeout_follows_the_chain_into_another_group_and_the_other_groups_go_on(processes, tmp_path):
    def check(world):
        (row, column, x), error = grid_of(world), None
        if world.rank == 0:
            column.set_timeout(1.5)
            error = failure_of(column, lambda: column.all_reduce(x))
            (tmp_path / "raised").touch()
        while world.rank % 2 and not (tmp_path / "raised").exists():
            time.sleep(0.01)
        total = get(row.all_reduce(x)).tolist()
        row.close(), world.barrier(), column.abort(), column.close()
        return error, total, column.world_ranks

    errors, totals, columns = zip(*processes.run(check, ranks=4), strict=True)
    assert (type(errors[0]), errors[0].ranks, errors[0].world_ranks) == (RankTimeoutError, [], [3])
    assert "rank 2: waits for rank 3 in call 2, all_reduce" in str(errors[0])
    assert (totals, columns) == (([2] * 4,) * 4, ([0, 2], [1, 3]) * 2)


def test_a_sub_group_names_ranks_as_the_job_does(world):
    def check(world):
        with world.split(0, key=-world.rank) as backwards:
            x = put(world, np.ones(8 if world.rank == 0 else 4, "float32"))
            error = failure_of(backwards, lambda: backwards.all_reduce(x))
            return type(error), error.ranks, error.world_ranks, "  rank 0:     all_reduce sum, 8 ×" in str(error)

    assert world.run(check) == [(MismatchError, [2], [0], True)] * 3


def test_an_error_gives_the_line_and_the_number_of_the_users_call(world):
    def check(parent):
        comm, x = parent.split(0), put(parent, np.ones(6, "float32"))
        comm.empty(4, "float32"), comm.split(None), comm.all_to_all(x, send_counts=[2] * 3), comm.all_reduce(x)
        comm.sendrecv(x, comm.rank, x.copy(), comm.rank)
        with pytest.raises(MismatchError) as caught:  # noqa: PT012
            line = inspect.currentframe().f_lineno + 1
            comm.all_reduce(x[: 4 + comm.rank // 2])
            comm.all_reduce(x)
            comm.synchronize()
        assert caught.value.__context__ is None
        assert headline(caught.value) == "ranks disagree in call 5"
        assert str(caught.value).endswith(f"This rank's call is at {inspect.currentframe().f_code.co_filename}:{line}")

    world.run(check)


def test_a_gpu_call_behind_a_failed_one_gives_its_peers_no_result(gpu_processes):
    def check(world):
        row, column, x = grid_of(world)
        row.all_reduce(x, "max" if world.rank == 3 else "sum", out=x)
        error = failure_of(column, lambda: column.all_reduce(x))
        row.abort(), row.close(), column.close()
        return type(error), error.world_ranks, get(world.all_reduce(put(world, np.ones(4, "float32")))).tolist()

    assert gpu_processes.run(check, ranks=4) == [(MismatchError, [3], [4] * 4)] * 4


def test_a_death_during_a_split_is_named(cpu_world):
    def rank_main(world):
        if world.rank == 1:
            pytest.MonkeyPatch().setattr("allsum.collectives.control.mesh.Mesh.connect", FAULTS["killed"])
        return failure_of(world, lambda: world.split(0)), world.shrink().world_ranks

    with Job(rank_main, cpu_world) as job:
        for error, survivors in map(job.result, (0, 2)):
            assert (type(error), error.world_ranks, survivors) == (RankLostError, [1], [0, 2])


@pytest.mark.parametrize("moment", ["control.mesh.Mesh.connect", "bootstrap.shrink._Shrink._finish"])
def test_shrink_survives_a_death_at_any_step(cpu_world, moment):
    def rank_main(world):
        if world.rank == 0:
            pytest.MonkeyPatch().setattr(f"allsum.collectives.{moment}", FAULTS["killed"])
        for _ in range(2):  # a rank that dies once all are ready is a member, as if it had died just after
            world = world.shrink()
            with contextlib.suppress(RankLostError):
                return world.all_gather_object(world.world_ranks[world.rank])

    with Job(rank_main, cpu_world) as job:
        assert [job.result(1), job.result(2)] == [[1, 2]] * 2


def test_ranks_stay_together_after_an_interrupt_at_any_point(cpu_world):
    def check(world):
        comm, x, choose = world.split(0), np.ones(12, "float32"), random.Random(0)
        previous = signal.getsignal(signal.SIGALRM)
        for _ in range(15):
            comm.all_reduce(x), comm.sendrecv(x, comm.rank, x.copy(), comm.rank), comm.barrier()
            with contextlib.suppress(KeyboardInterrupt, RankLostError):
                chaos.interrupt_in(choose.uniform(1e-4, 5e-3) * (comm.rank == 2))
                while True:
                    assert (comm.all_reduce(x) == 3).all()
                    comm.barrier(), comm.sendrecv(x, (comm.rank + 1) % 3, x.copy(), (comm.rank - 1) % 3)
            comm = comm.shrink()
            assert comm.size == 3
        signal.signal(signal.SIGALRM, previous)
        comm.close()

    cpu_world.run(check)


def test_a_closed_communicator_leaves_no_finalizer_to_swallow_an_interrupt():
    def finalizers(comm):
        return [each for each in list(weakref.finalize._registry) if (each.peek() or [None])[0] is comm]

    with allsum.init(device="cpu") as comm:
        assert finalizers(comm)
    assert not finalizers(comm)


def test_one_thread_receives_while_another_sends_and_reduces(cpu_world):
    def check(comm):
        x, peer = np.full(1 << 20, comm.rank, "float32"), 1 - comm.rank
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(comm.recv, np.empty_like(x), peer)
            time.sleep(0.2)
            total = comm.all_reduce(x)
            comm.send(x, peer)
            return np.unique(received.result()).tolist(), np.unique(total).tolist()

    assert cpu_world.run(check, ranks=2) == [([1], [1]), ([0], [1])]


@pytest.mark.parametrize("action", ["abort", "set_timeout"])
def test_another_thread_ends_a_wait(world, action):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        comm.all_reduce(x), comm.synchronize()
        if comm.rank == 0:
            threading.Timer(0.3, getattr(comm, action), [0.5] * (action == "set_timeout")).start()
        while comm.rank == 1 and not comm._state.heard:
            time.sleep(0.01)
        error = failure_of(comm, comm.barrier if comm.rank else lambda: comm.all_reduce(x))
        return type(error), error.ranks

    assert world.run(check, ranks=2) == [(RankLostError, [0]) if action == "abort" else (RankTimeoutError, [1])] * 2


def test_a_dropped_communicator_is_closed(processes):
    def check(parent):
        x = put(parent, np.ones(4, "float32"))
        parent.split(0).all_reduce(x), parent.barrier()
        before = usage()[0]
        for _ in range(3):
            plan = parent.split(0).plan("all_reduce", x)
            gc.collect()
            assert get(plan()).tolist() == [2] * 4
        del plan
        return usage()[0] == before

    assert processes.run(check, ranks=2) == [True] * 2


def test_the_last_communicator_takes_the_watchdog_with_it(cpu_world):
    def rank_main(world):
        world.close()
        allsum.init(device="cpu").all_reduce(np.ones(4, "float32"))
        return chaos.leftovers()

    with Job(rank_main, cpu_world, ranks=2) as job:
        assert [job.result(0), job.result(1)] == [[], []]


def test_long_waits_in_split_and_shrink_are_logged(cpu_world):
    def check(comm):
        messages, handler, connect = [], logging.Handler(), Mesh.connect
        handler.emit = lambda record: messages.append(record.getMessage().split(" s ")[1])
        policy.logger.addHandler(handler)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(policy, "NOTICE_SECONDS", 0.5)
            patch.setattr(Mesh, "connect", lambda mesh: (time.sleep(1.5 * comm.rank), connect(mesh)))
            group = comm.split(0)
            patch.setattr(Mesh, "connect", connect)
            time.sleep(1.5 * comm.rank)
            group.shrink().close()
        policy.logger.removeHandler(handler)
        return messages

    assert cpu_world.run(check, ranks=2)[0] == ["for rank 1 in start-up", "for rank 1 in shrink"]


def test_python_and_the_kernels_agree_on_the_status_page():
    checks = [f"sizeof(Status) == {ctypes.sizeof(Status)}"]
    checks += (f"__builtin_offsetof(Status, {name}) == {getattr(Status, name).offset}" for name, _ in Status._fields_)
    checks += (f"k{failure.name.title().replace('_', '')} == {failure.value}" for failure in Failure)
    source = '#include "collectives/algorithms/device/parameters.cuh"\nusing namespace allsum::collectives;\n'
    assert compile_for_host(source + "".join(f"static_assert({check});\n" for check in checks)).exists()


def test_a_timeout_blames_neither_those_that_a_shrink_awaits_nor_those_of_whom_there_is_no_news():
    cause, call = allsum.RankTimeoutError("rank 5 did not arrive", [5]), Entry(1, "gloo", "barrier")
    chain = {
        1: Activity("last finished a call"),
        2: Activity("waits", frozenset({3, 5})),
        4: Activity("waits in shrink", frozenset({1, 2, 3, 5}), cause, shrinking=True),
        5: Activity("not responding"),
    }
    assert [timed_out(awaited, chain, 3, 0, call).world_ranks for awaited in ([2, 4], [4], [3])] == [[5], [5], [3]]
