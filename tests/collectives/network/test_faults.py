"""Ranks on pretend machines die, freeze, leave and come late. The others name them."""

import os
import pickle
import signal
import threading
import time
import warnings

import numpy as np
import pytest

from allsum import AllsumError, MismatchError, RankLostError, RankTimeoutError
from allsum.collectives.network.engines import gloo_notices
from allsum.collectives.network.engines.base import Tag
from allsum.launch.job import free_port
from allsum.runtime.libraries import import_cupy
from tests.collectives.expected import check_collective
from tests.collectives.helpers import Guarded, failure_of, get, headline, put
from tests.collectives.jobs import Job
from tests.collectives.machines import break_links
from tests.collectives.network.worlds import ON_THE_CPU, fixture_over, on_machines
from tests.collectives.test_faults import FAULTS, keep_reducing, warmed_up
from tests.collectives.test_resources import usage
from tests.collectives.test_streams_and_graphs import capture

world = fixture_over(*ON_THE_CPU)  # each failure costs a start of NCCL


def two_machines():
    """For `Job`: what torchrun would tell ranks 0 and 1 on one machine, and rank 2 on another."""
    port = str(free_port())

    def before_init(rank):
        import torch.distributed  # noqa: F401  (slow, so it goes before any short timeout)

        machine = str(rank // 2)
        os.environ.update(GROUP_RANK=machine, LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="1" if rank == 2 else "2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", NCCL_HOSTID=machine)

    return before_init


@pytest.mark.parametrize(("fault", "victim"), [("killed", 0), ("frozen", 2)])
def test_survivors_name_a_victim_in_mid_transfer_and_go_on_without_it(threads, fault, victim):
    survive(threads, fault, victim, two_machines())


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_survivors_that_must_ring_for_each_notice_go_on_too(engine_worlds, fault):
    def before_init(rank):
        gloo_notices.NEAR_RANKS = 0
        place(rank)

    place = two_machines()
    survive(engine_worlds["gloo-machines"], fault, 1, before_init)


def survive(world, fault, victim, before_init):
    def rank_main(comm):
        x = warmed_up(comm)
        if fault == "frozen":
            comm.set_timeout(3)
        if comm.rank == victim:
            threading.Timer(0.2, FAULTS[fault], [comm]).start()
        error = failure_of(comm, lambda: keep_reducing(comm, x))
        comm.set_timeout(60)
        with comm.shrink() as survivors:
            return type(error), error.ranks, survivors.rank, np.unique(get(survivors.all_reduce(x))).tolist()

    with Job(rank_main, world.host, before_init=before_init) as job:
        results = [job.result(rank) for rank in range(3) if rank != victim]
    kind = RankTimeoutError if fault == "frozen" else RankLostError
    assert results == [(kind, [victim], rank, [2]) for rank in range(2)]


def test_a_rank_that_wakes_after_the_others_have_finished_does_not_go_on_alone(worlds):
    def rank_main(comm):
        pids = comm.all_gather_object(os.getpid())
        if comm.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            failure_of(comm, comm.barrier)
            error = failure_of(comm, comm.shrink)
            return type(error), error.ranks
        comm.set_timeout(1)
        failure_of(comm, comm.barrier)
        comm.set_timeout(60)
        comm.shrink().close()
        comm.close()
        return pids[2]

    with Job(rank_main, worlds["cpu-processes"], before_init=two_machines()) as job:
        [frozen] = {job.result(rank) for rank in range(2)}
        os.kill(frozen, signal.SIGCONT)
        assert job.result(2) == (RankTimeoutError, [2])


def test_a_rank_that_was_suspended_earlier_still_outlives_its_peers(worlds):
    def rank_main(comm):
        frozen = comm.all_gather_object(os.getpid())[2]
        if comm.rank == 0:
            os.kill(frozen, signal.SIGSTOP)
            time.sleep(1.5)
            os.kill(frozen, signal.SIGCONT)
        comm.barrier()
        recorder = comm._state.recorder
        while comm.rank == 2 and (not recorder._silences or recorder._unconfirmed):
            time.sleep(0.01)
        comm.barrier()
        if comm.rank == 2:
            comm.send(np.ones(1), 0), comm.send(np.ones(1), 1)
            failure_of(comm, comm.barrier)
            with comm.shrink() as alone:
                return alone.size
        comm.recv(np.ones(1), 2)
        os.kill(os.getpid(), signal.SIGKILL)

    with Job(rank_main, worlds["cpu-processes"], before_init=two_machines()) as job:
        assert job.result(2) == 1


def test_a_machine_that_never_starts_is_named(worlds):
    with Job(lambda comm: None, worlds["cpu-processes"], absent=2, timeout=2, before_init=two_machines()) as job:
        errors = [job.result(rank) for rank in range(2)]
    assert [(type(error), error.ranks) for error in errors] == [(RankTimeoutError, [2])] * 2


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_a_rank_that_closes_too_soon_is_named(world, call):
    def check(comm):
        if comm.rank == 2:
            return comm.close()
        x = put(comm, np.ones(12, "float32"))
        error = failure_of(comm, lambda: comm.recv(x, 2) if call == "recv" else comm.all_reduce(x))
        return type(error), error.ranks, "rank 2 closed the communicator" in str(error)

    assert world.run(check)[:2] == [(RankLostError, [2], True)] * 2


def test_a_rank_that_finishes_first_and_leaves_is_no_fault(cpu_world):
    def check(comm):
        x = comm.all_reduce(np.ones(4, "float32"))
        if comm.rank == 1:
            time.sleep(1)
            comm.send(x + 1, 2)
        total = float(comm.recv(x, 1)[0]) if comm.rank == 2 else None
        comm.close()
        return total

    assert cpu_world.run(check)[2] == 4


def test_a_timeout_shows_every_ranks_call_and_blames_the_end_of_the_chain(world):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        comm.all_reduce(x)
        comm.synchronize()
        comm.set_timeout(1 if comm.rank == 0 else 60)
        deadline = time.monotonic() + 60
        while comm.rank == 2 and not comm._state.heard and time.monotonic() < deadline:
            time.sleep(0.01)
        return failure_of(comm, comm.barrier if comm.rank == 2 else lambda: comm.recv(x, comm.rank + 1))

    for error in world.run(check):
        assert (type(error), error.ranks) == (RankTimeoutError, [2])
        first, *lines = str(error).splitlines()
        assert first == "rank 2 did not arrive within 1 s"
        assert lines[1] == "  rank 1: waits for rank 2 in recv from rank 2, 4 × float32"
        assert "all_reduce sum, 4 × float32" in lines[2]


def test_a_rank_that_comes_too_late_to_shrink_is_told_so(cpu_world):
    def check(comm):
        comm.barrier()
        deadline = time.monotonic() + 60
        while comm.rank == 1 and not comm._state.recorder.read(0).closed and time.monotonic() < deadline:
            time.sleep(0.01)
        if comm.rank == 1:
            return str(failure_of(comm, comm.shrink))
        comm.set_timeout(1)
        failure_of(comm, comm.barrier)
        comm.set_timeout(60)
        with comm.shrink() as survivors:
            return survivors.all_reduce(np.ones(1)).item()

    assert cpu_world.run(check) == [2, "rank 1 came too late: ranks 0, 2 went on without it", 2]


def test_a_recv_that_differs_from_its_send(cpu_world):
    def check(comm):
        x = Guarded(comm, 4_000_000 if comm.rank else 2_000_000, "float32")
        error = failure_of(comm, lambda: comm.recv(x.array, 0) if comm.rank else comm.send(x.array, 1))
        return type(error), headline(error), x.is_untouched()

    text = "rank 0 sends 2000000 × float32 to rank 1, which expects 4000000 × float32"
    assert cpu_world.run(check, ranks=2) == [(MismatchError, text, True)] * 2


def test_ctrl_c_interrupts_a_wait_and_the_others_hear_of_it(cpu_world):
    def check(comm):
        if comm.rank:
            return failure_of(comm, lambda: comm.recv(np.ones(1), 0)).ranks
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            comm.recv(np.ones(1), 1)
        signal.signal(signal.SIGALRM, previous)

    assert cpu_world.run(check, ranks=2) == [None, [0]]


def test_engines_and_their_groups_leave_nothing_behind(engine_worlds):
    def check(parent):
        def cycle(count):
            for _ in range(count):
                with parent.split(0) as group, on_machines(group, "ab", "gloo") as comm:
                    comm.all_reduce(np.ones(4, "float32"))
            connections, deadline = parent._control.group.engine.connections, time.monotonic() + 5
            while len(connections.unfinished) > 1 and time.monotonic() < deadline:  # one receive awaits the next notice
                time.sleep(0.01)
            time.sleep(0.2)
            # The parent's engine stays open. It has a thread that listens, and chance decides how many others are idle.
            kept = sum(thread.is_alive() for thread in list(connections.waiters.threads))
            assert kept <= 4
            counts = usage()[0]
            return counts | {"threads": counts["threads"] - kept}, len(os.listdir("/proc/self/task")) - kept

        assert cycle(2) == cycle(10)

    engine_worlds["gloo-machines"].run(check, ranks=2)


def test_closing_ends_transfers_that_gloo_would_never_finish(engine_worlds):
    def check(parent):
        with on_machines(parent, "ab", "gloo") as comm:
            group, peer = comm._control.group, 1 - comm.rank
            engine, buffer = group.engine, np.zeros(8, np.uint8)
            engine.start([group.send(peer, buffer, Tag.MESSAGE)], [])
            engine.start([], [group.receive(peer, buffer, Tag.DISPUTE)])
            if comm.rank:
                parent.barrier()  # rank 0 closes alone
        left = [thread for thread in engine.connections.waiters.threads if thread.is_alive()]
        if not comm.rank:
            parent.barrier()
        return left

    assert engine_worlds["gloo-machines"].run(check, ranks=2) == [[], []]


def test_gloo_keeps_no_thread_for_a_far_rank_and_its_notices_still_come_in_order(worlds, monkeypatch):
    def check(parent):
        with on_machines(parent, range(parent.size), "gloo") as comm:
            group = comm._control.group.engine.everyone()  # whose notices no watchdog takes
            notices, texts = group.engine.notices, [bytes([index]) * 700 * index for index in range(1, 5)]
            arrived = {peer: [] for peer in group.peers}
            for count, text in enumerate(texts):
                group.notify(group.peers, text)
                deadline = time.monotonic() + 30
                while count % 2 and (len(notices._listeners) > 2 or min(map(len, arrived.values())) <= count):
                    assert time.monotonic() < deadline
                    for peer, content in group.notices():
                        arrived[peer].append(content)
                    time.sleep(0.01)
            parent.barrier()
            group.close()
        return list(arrived.values()) == [texts] * len(arrived)

    monkeypatch.setattr(gloo_notices, "NEAR_RANKS", 1)
    assert worlds["cpu-threads"].spawn(check, 6) == [True] * 6


def test_a_far_rank_is_heard_after_another_has_hung_up_with_its_ring_unanswered(worlds, monkeypatch):
    def answer_late(notices):
        assert has_hung_up.wait(30)
        answer(notices)

    def check(parent):
        with on_machines(parent, "abc", "gloo") as comm:
            if comm.rank == 2:
                comm.close()
                time.sleep(0.1)  # for the others' Gloo to see it
                return has_hung_up.set()
            assert has_hung_up.wait(30)
            if comm.rank == 1:
                comm.abort(AllsumError())
            deadline = time.monotonic() + 30
            while comm.rank == 0 and not comm._state.heard and time.monotonic() < deadline:
                time.sleep(0.01)
            return comm.rank == 1 or comm._state.heard.ranks

    answer, has_hung_up = gloo_notices.Notices._answer_the_bell, threading.Event()
    monkeypatch.setattr(gloo_notices, "NEAR_RANKS", 0)
    monkeypatch.setattr(gloo_notices.Notices, "_answer_the_bell", answer_late)
    assert worlds["cpu-threads"].spawn(check, 3) == [[1], True, None]


class Planted:
    def __reduce__(self):
        return exec, ("import os; os.environ['ALLSUM_TEST_UNPICKLED'] = '1'",)


NOTICES = {
    "a pickle": lambda group: group.notify([1], pickle.dumps(Planted())),
    "the wrong type": lambda group: group.notify([1], b'[null, ["SystemExit", "", []], []]'),
    "noise": lambda group: group.engine._post([(group.ranks[1], bytes(range(256)) * 9)]),
}


@pytest.mark.parametrize("notice", NOTICES)
def test_a_damaged_notice_is_an_error_that_names_its_sender(engine_worlds, notice):
    def check(comm):
        if comm.rank == 0:
            with comm._control.group.engine._lock:
                NOTICES[notice](comm._control.group)
        error = failure_of(comm, lambda: comm.recv(np.ones(1), 1 - comm.rank))
        assert "ALLSUM_TEST_UNPICKLED" not in os.environ
        return type(error), error.ranks, "from rank 0 to rank 1 arrived damaged" in str(error)

    for backend in ("gloo-machines", "sockets-machines"):
        assert engine_worlds[backend].run(check, ranks=2) == [(RankLostError, [0], True)] * 2


def test_a_replay_that_one_rank_misses_times_out(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x = put(comm, np.ones(1000, "float32"))
            graph = capture(comm, stream, lambda: comm.all_reduce(x, out=x))
            comm.set_timeout(60 if comm.rank == 2 else 2)
            deadline = time.monotonic() + 30
            while comm.rank == 2 and not comm._state.heard and time.monotonic() < deadline:
                time.sleep(0.01)
            error = failure_of(comm, comm.barrier if comm.rank == 2 else graph.launch)
            return type(error), error.ranks

    assert gpu_world.run(check) == [(RankTimeoutError, [2])] * 3


@pytest.mark.parametrize(("fault", "distrusted"), [("cannot map", None), ("no flag came", "1")])
def test_nccl_avoids_peer_access_only_after_a_link_has_lost_data(gpu_world, fault, distrusted):
    def check(parent):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            patch.setenv("NCCL_P2P_DISABLE", "")
            patch.delenv("NCCL_P2P_DISABLE")
            break_links(patch, parent, fault)
            comm = on_machines(parent, "aab")
            setting = os.environ.get("NCCL_P2P_DISABLE")
        with comm:
            check_collective(comm, "all_reduce", 100_000)
        return setting, [str(each.message) for each in warned if "host memory" in str(each)]

    settings, said = zip(*gpu_world.host.run(check), strict=True)
    assert settings == (distrusted, distrusted, None)
    assert [len(each) for each in said] == [1, 0, 0]
    assert fault in said[0][0]
