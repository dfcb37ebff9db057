"""Real ranks are killed, frozen, delayed and ended. Survivors name them, and never return a wrong result."""

import logging
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest

from allsum import RankLostError, RankTimeoutError
from allsum.collectives.health import policy
from tests.collectives.expected import NAMES, options_for
from tests.collectives.helpers import failure_of, for_shared_arrays, get, headline, put
from tests.collectives.jobs import Job

LARGE = 3 << 20


def keep_reducing(comm, x):
    """Until a call fails. Each result that is awaited without an error must be right."""
    while True:
        total = comm.all_reduce(x)
        comm.synchronize()
        assert (get(total) == comm.size).all()


def warmed_up(comm):
    x = put(comm, np.ones(LARGE, "float32"))
    get(comm.all_reduce(x))
    comm.barrier()
    return x


FAULTS = {
    "killed": lambda comm: os.kill(os.getpid(), signal.SIGKILL),
    "exits without closing": lambda comm: os._exit(0),
    "frozen": lambda comm: os.kill(os.getpid(), signal.SIGSTOP),
}


@pytest.mark.parametrize(
    ("fault", "moment", "victim"),
    [
        ("killed", "between calls", 0),
        ("killed", "in mid-transfer", 1),
        ("exits without closing", "between calls", 2),
        ("frozen", "between calls", 2),
        ("frozen", "in mid-transfer", 0),
    ],
)
def test_survivors_name_the_victim_and_go_on_without_it(processes, fault, moment, victim):
    def rank_main(comm):
        x = warmed_up(comm)
        if fault == "frozen":
            comm.set_timeout(3)
        if comm.rank == victim:
            if moment == "between calls":
                FAULTS[fault](comm)
            threading.Timer(0.2, FAULTS[fault], [comm]).start()
        error = failure_of(comm, lambda: keep_reducing(comm, x))
        comm.set_timeout(60)
        with comm.shrink() as survivors:
            total = survivors.all_reduce(x)  # x has outlived the failure
            return type(error), error.ranks, survivors.rank, np.unique(get(total)).tolist()

    with Job(rank_main, processes) as job:
        results = [job.result(rank) for rank in range(3) if rank != victim]
    kind = RankTimeoutError if fault == "frozen" else RankLostError
    assert results == [(kind, [victim], rank, [2]) for rank in range(2)]


def test_a_rank_that_wakes_after_the_timeout_does_not_return_what_it_then_reads(cpu_world):
    def rank_main(comm):
        x, out = (comm.empty(4 * LARGE, "float32") for _ in range(2))
        x[:] = 1
        plan, sleeper = comm.plan("all_reduce", x, out=out), comm.all_gather_object(os.getpid())[1]
        comm.set_timeout(30 if comm.rank else 1)
        if comm.rank:
            threading.Timer(0.1, FAULTS["frozen"], [comm]).start()
        with pytest.raises(RankTimeoutError):  # noqa: PT012
            while True:
                assert (plan()[::1024] == 2).all()
        if comm.rank == 0:
            x[:] = 7  # it has its array back
            os.kill(sleeper, signal.SIGCONT)
            time.sleep(0.5)

    cpu_world.spawn(rank_main, 2)


@pytest.mark.parametrize("fault", ["late", "frozen in mid-call"])
def test_no_rank_writes_an_array_whose_call_has_raised(processes, fault, tmp_path):
    algorithm = for_shared_arrays(processes)

    def await_file(name):
        while not (tmp_path / name).exists():
            time.sleep(0.01)

    def rank_main(comm):
        x, kept = (comm.empty(4 * LARGE, "float32") for _ in range(2))
        x.fill(1), kept.fill(5)
        plan, sleeper = comm.plan("all_reduce", x, "max", out=x), comm.all_gather_object(os.getpid())[1]
        plan(), comm.synchronize(), comm.barrier()
        assert plan.algorithm == algorithm
        comm.set_timeout(30 if comm.rank else 1)
        if comm.rank:
            await_file("raised") if fault == "late" else threading.Timer(0.1, FAULTS["frozen"], [comm]).start()
        with pytest.raises(RankTimeoutError):  # noqa: PT012
            while True:
                plan(), comm.synchronize()
        if comm.rank:
            return (tmp_path / "woke").touch()
        before = np.unique(get(x)).tolist()
        x.fill(-7), get(x[:1]), (tmp_path / "raised").touch()
        os.kill(sleeper, signal.SIGCONT)
        await_file("woke")
        return before, np.unique(get(x)).tolist(), np.unique(get(kept)).tolist()

    assert processes.spawn(rank_main, 2)[0] == ([1], [-7], [5])


@pytest.mark.parametrize("waiting", ["all_reduce", "barrier"])
def test_a_signal_handler_cannot_enter_a_waiting_call(processes, waiting):
    def check(comm):
        x, refusals = warmed_up(comm), []

        def handler(*_):
            for call in (lambda: comm.all_reduce(x), comm.barrier, lambda: comm.send(x, 1), comm.shrink):
                refusals.append(str(failure_of(comm, call)))

        previous = signal.signal(signal.SIGALRM, handler)
        time.sleep(1) if comm.rank else signal.setitimer(signal.ITIMER_REAL, 0.3)
        total = comm.barrier() if waiting == "barrier" else comm.all_reduce(x)
        comm.synchronize()
        signal.signal(signal.SIGALRM, previous)
        assert waiting == "barrier" or (get(total) == 2).all()
        return ["inside another call" in text for text in refusals]

    assert processes.run(check, ranks=2) == [[True] * 4, []]


@pytest.mark.parametrize("waiting", ["all_reduce", "barrier"])
def test_closing_in_a_signal_handler_ends_the_wait(processes, waiting):
    def check(comm):
        x = warmed_up(comm)
        if comm.rank == 1:
            return headline(failure_of(comm, lambda: comm.recv(x, 0)))
        previous = signal.signal(signal.SIGALRM, lambda *_: comm.close())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        error = failure_of(comm, comm.barrier if waiting == "barrier" else lambda: comm.all_reduce(x))
        signal.signal(signal.SIGALRM, previous)
        return headline(error)

    assert processes.run(check, ranks=2) == ["rank 0 closed the communicator in the middle of a call"] * 2


@pytest.mark.parametrize("name", [*NAMES, "barrier", "recv"])
def test_a_rank_that_closes_too_soon_is_named_in_every_call(world, name):
    def check(comm):
        if comm.rank == 1:
            return None
        x = put(comm, np.ones(12, "float32"))
        calls = {"barrier": comm.barrier, "recv": lambda: comm.recv(x, 1)}
        error = failure_of(comm, calls.get(name, lambda: getattr(comm, name)(x, **options_for(name, 0))))
        return type(error), error.ranks, "rank 1 closed the communicator" in str(error)

    assert world.run(check)[::2] == [(RankLostError, [1], True)] * 2


def test_a_lost_rank_is_named_while_another_is_still_late(world):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        if comm.rank == 0:
            return failure_of(comm, lambda: comm.all_reduce(x)).ranks
        while comm.rank == 2 and not comm._state.heard:
            time.sleep(0.01)

    assert world.run(check)[0] == [1]


def test_a_rank_that_finishes_first_and_leaves_is_no_fault(world):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        comm.all_reduce(x)
        if comm.rank == 1:
            time.sleep(1)
            comm.send(x + 1, 2)
        elif comm.rank == 2:
            return float(comm.recv(x, 1)[0])

    assert world.run(check)[2] == 2


def test_a_timeout_shows_every_ranks_call_and_blames_the_end_of_the_chain(world):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        comm.sendrecv(x, comm.rank, x.copy(), comm.rank)  # loads the kernel
        comm.all_reduce(x)
        comm.synchronize()
        comm.set_timeout(3 if comm.rank == 0 else 60)
        while comm.rank == 2 and not comm._state.heard:
            time.sleep(0.01)
        return failure_of(comm, comm.barrier if comm.rank == 2 else lambda: comm.recv(x, comm.rank + 1))

    for error in world.run(check):
        assert (type(error), error.ranks) == (RankTimeoutError, [2])
        first, *lines = str(error).splitlines()
        assert first == "rank 2 did not arrive within 3 s"
        assert lines[0] == "  rank 0: waits for rank 1 in recv from rank 1, 4 × float32"
        assert lines[1] == "  rank 1: waits for rank 2 in recv from rank 2, 4 × float32"
        assert lines[2].endswith("all_reduce sum, 4 × float32")


def test_a_slow_rank_is_not_blamed_and_a_long_wait_is_logged_once(processes):
    def check(comm):
        x, messages = warmed_up(comm), []
        handler = logging.Handler()
        handler.emit = lambda record: messages.append(record.getMessage())
        policy.logger.addHandler(handler)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(policy, "NOTICE_SECONDS", 0.5)
                time.sleep(2.5 * (comm.rank == 1))
                assert (get(comm.all_reduce(x)) == comm.size).all()
        finally:
            policy.logger.removeHandler(handler)
        return messages

    (message,) = processes.run(check, ranks=2)[0]
    assert message.startswith("rank 0 has waited")
    assert "for rank 1 in call" in message


@pytest.mark.parametrize("call", ["all_reduce", "barrier"])
def test_ctrl_c_interrupts_a_wait(processes, call):
    def check(comm):
        x = warmed_up(comm)
        while comm.rank == 1 and not comm._state.gone:
            time.sleep(0.01)
        if comm.rank == 0:
            previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt), comm:
                failure_of(comm, comm.barrier if call == "barrier" else lambda: comm.all_reduce(x))
            signal.signal(signal.SIGALRM, previous)

    processes.run(check, ranks=2)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_starts_is_named(cpu_world, absent):
    with Job(lambda comm: None, cpu_world, absent=absent, timeout=2) as job:
        errors = [job.result(rank) for rank in range(3) if rank != absent]
    assert [(type(error), error.ranks) for error in errors] == [(RankTimeoutError, [absent])] * 2


@pytest.mark.parametrize(
    ("victim", "function"),
    [(0, "control.mesh.Mesh.exchange"), (2, "memory.host.HostMemory.attach"), (1, "health.waits.KernelStatus.tell")],
)
def test_a_rank_killed_during_start_up_is_named(processes, victim, function):
    def sabotage(rank):
        if rank == victim:
            pytest.MonkeyPatch().setattr(f"allsum.collectives.{function}", lambda *_, **__: FAULTS["killed"](None))

    with Job(lambda comm: comm.barrier(), processes, before_init=sabotage) as job:
        errors = [job.result(rank) for rank in range(3) if rank != victim]
    assert [(type(error), error.ranks) for error in errors] == [(RankLostError, [victim])] * 2


def test_a_rank_that_comes_too_late_to_shrink_is_told_so(cpu_world):
    def check(comm):
        comm.barrier()
        comm.set_timeout(2)
        while comm.rank == 1 and len(comm._state.gone) < 2:
            time.sleep(0.01)
        if comm.rank == 1:
            return str(failure_of(comm, comm.shrink))
        failure_of(comm, comm.barrier)
        comm.set_timeout(60)
        with comm.shrink() as survivors:
            return survivors.size

    assert cpu_world.run(check) == [2, "rank 1 came too late: ranks 0, 2 went on without it", 2]


def test_a_forked_child_neither_disturbs_its_parent_nor_hides_its_death(cpu_world):
    def rank_main(comm):
        x = warmed_up(comm)
        if comm.rank == 1:
            context = multiprocessing.get_context("fork")
            for job in (lambda: failure_of(comm, lambda: comm.all_reduce(x)), comm.close):
                (child := context.Process(target=job)).start()
                child.join(60)
                assert child.exitcode == 0
            context.Process(target=time.sleep, args=(600,)).start()
        assert (comm.all_reduce(x) == 3).all()
        if comm.rank == 1:
            FAULTS["killed"](comm)
        return failure_of(comm, lambda: comm.all_reduce(x))

    with Job(rank_main, cpu_world) as job:
        assert [(type(error), error.ranks) for error in map(job.result, (0, 2))] == [(RankLostError, [1])] * 2


def test_an_error_that_nobody_collects_is_printed_and_fails_the_process(gpu_processes):
    def rank_main(comm):
        comm.all_reduce(put(comm, np.ones(4 + 4 * comm.rank, "float32")))

    with Job(rank_main, gpu_processes, ranks=2) as job:
        for rank in range(2):
            assert job.status(rank) == 1
            assert "MismatchError: ranks disagree" in job.errors(rank)
