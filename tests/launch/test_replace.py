"""`allsum run --replace`, and `heal`."""

import json
import os
import re
import textwrap
from pathlib import Path

import pytest

import allsum
from allsum.collectives.bootstrap.healing import _new_ranks
from allsum.launch.job import free_port
from allsum.launch.roster import Entry, Fate
from tests.launch.helpers import DEADLINE_SECONDS, allsum_run, is_alive, output_lines, write_script

EXAMPLE = Path(__file__).parents[2] / "examples/train_and_heal.py"

# Each step sums over pairs and then over all. `fault(step)` and `before_init()` come from the test.
TRAINING = """
import numpy as np, allsum
life = int(os.environ["ALLSUM_REPLACED"])
def die(): os.kill(os.getpid(), signal.SIGKILL)
def freeze(): os.kill(os.getpid(), signal.SIGSTOP)
def before_init(): pass
def fault(step): pass
{faults}
before_init()
comm, step, new = allsum.init(timeout=60), 0, set()
while step < 4:
    try:
        new.update(comm.new_ranks)
        step, pair = max(comm.all_gather_object(step)), comm.split(rank // 2)
        while step < 4:
            fault(step)
            total = comm.all_reduce(pair.all_reduce(allsum.to_device(np.full(3, rank + step), comm.device)))
            comm.synchronize()
            terms = ((2 - (each ^ 1 == comm.size)) * (each + step) for each in range(comm.size))
            assert total.tolist() == [sum(terms)] * 3
            step += 1
        comm.barrier()
    except (allsum.RankLostError, allsum.RankTimeoutError):
        comm, step = comm.heal(), min(step, 3)
print(json.dumps([rank, life, sorted(new)]))
"""


def script(faults):
    return write_script(TRAINING.format(faults=textwrap.dedent(faults)))


def train(ranks, replacements, faults, *flags):
    return allsum_run("-n", ranks, "--replace", replacements, *flags, script(faults))


def lives_and_news(lines):
    _, lives, news = zip(*sorted(map(json.loads, lines)), strict=True)
    return list(lives), list(news)


def test_the_example_ends_with_the_same_bits_after_three_kills():
    kills = ["--kill", "2@15", "--kill", "0@42", "--kill", "1@77"]
    [calm] = output_lines(allsum_run("-n", 3, EXAMPLE))
    *_, last = lines = (healed := allsum_run("-n", 3, "--replace", 3, EXAMPLE, *kills)).stdout.splitlines()
    assert (healed.returncode, last) == (0, calm), healed.stderr
    assert lines[:3] == [
        f"ranks [{rank}] are new; going on from step {step}" for rank, step in ((2, 10), (0, 40), (1, 70))
    ]
    assert float(re.match(r"error (\S+)", calm)[1]) < 1e-4
    assert "rank 0 was killed by SIGKILL" in healed.stderr
    assert "replacing it (3 of 3)" in healed.stderr


@pytest.mark.gpus(1)
@pytest.mark.usefixtures("on_a_gpu")
def test_survivors_keep_their_gpu_memory():
    faults = """
        kept = allsum.to_device(np.arange(1000), "cuda")
        def fault(step):
            assert comm.device == "cuda:0" and int(kept.sum()) == 499500
            if (rank, life, step) == (0, 0, 2): die()
    """
    assert lives_and_news(output_lines(train(3, 1, faults))) == ([1, 0, 0], [[0]] * 3)


def test_two_ranks_die_at_once_and_their_logs_go_on():
    faults = """
        print("life", life, file=sys.stderr)
        def fault(step):
            if rank in (0, 3) and (life, step) == (0, 2):
                mark(f"doomed{rank}"); wait_for("doomed0", "doomed3"); die()
    """
    result = train(4, 2, faults, "--log-dir", "logs")
    assert lives_and_news(output_lines(result)) == ([1, 0, 0, 1], [[0, 3]] * 4)
    [log] = Path("logs").glob("*/attempt_0/3/stderr.log")
    assert log.read_text() == "life 0\nlife 1\n"


def test_a_replacement_dies_before_it_joins_and_another_while_it_does():
    faults = """
        def fault(step):
            if (rank, life, step) == (1, 0, 1): sys.exit(3)
        def before_init():
            if life == 1: die()
            if life == 2:
                from allsum.collectives.transports import shm
                shm._can_read_peers = lambda control: die()
    """
    assert lives_and_news(output_lines(train(3, 3, faults))) == ([0, 3, 0], [[1]] * 3)


def test_ranks_die_at_random_moments():
    result = allsum_run("-n", 3, "--replace", 9, Path(__file__).with_name("random_deaths.py"), 3, 1)
    assert output_lines(result) == [f"rank {rank} ended in life 3" for rank in range(3)]


def test_a_rank_that_dies_before_start_up_is_replaced():
    faults = "def before_init():\n    if (rank, life) == (1, 0): die()"
    assert lives_and_news(output_lines(train(2, 1, faults))) == ([0, 1], [[1]] * 2)


FREEZING = """
    def fault(step):
        if step == 2 and new == set(REPLACED_BEFORE):
            comm.set_timeout(2), pair.set_timeout(2)
            if rank == FROZEN:
                mark("frozen"); freeze()
            wait_for("frozen")
    heal = allsum.Communicator.heal
    allsum.Communicator.heal = lambda comm: comm.set_timeout(60) or heal(comm)
"""


def test_a_frozen_rank_is_killed_and_replaced():
    result = train(4, 1, FREEZING.replace("FROZEN", "3").replace("REPLACED_BEFORE", "[]"))
    assert lives_and_news(output_lines(result)) == ([0, 0, 0, 1], [[3]] * 4)
    assert "rank 3 was stopped, because the others had waited for it in heal; replacing it" in result.stderr
    assert not is_alive(int(Path("frozen").read_text()))


@pytest.mark.parametrize(
    ("replacements", "end", "status", "reason"),
    [
        (0, "os.kill(os.getpid(), signal.SIGKILL)", 137, "no replacement is left for rank 2; --replace allowed 0"),
        (1, "sys.exit(0)", 0, "rank 2 exited, and will not be replaced"),
    ],
)
def test_heal_says_why_it_cannot_and_shrink_remains(replacements, end, status, reason):
    body = f"""
        import allsum
        comm = allsum.init()
        if rank == 2: {end}
        try:
            comm.barrier()
        except allsum.RankLostError:
            try:
                comm.heal()
            except allsum.AllsumError as error:
                print(type(error).__name__, error, comm.shrink().all_gather_object(rank))
    """
    result = allsum_run("-n", 3, "--replace", replacements, write_script(body))
    assert result.stdout.splitlines() == [f"AllsumError cannot heal: {reason} [0, 1]"] * 2, result.stderr
    assert result.returncode == status


def test_a_program_that_does_not_heal_fails_with_the_first_cause():
    body = """
        import allsum
        comm = allsum.init()
        if rank == 1: os._exit(7)
        comm.barrier()
    """
    result = allsum_run("-n", 2, "--replace", 5, write_script(body))
    assert result.returncode == 7
    assert result.stderr.count("replacing it") == 1


def test_a_sub_group_is_split_again_and_not_healed():
    body = """
        import allsum
        comm = allsum.init()
        part = comm.split(0)
        try:
            part.heal()
        except allsum.AllsumError as error:
            print(error)
        healed = comm.heal()
        print(healed.new_ranks, healed.split(0).size, allsum.init().size)
        try:
            part.barrier()
        except allsum.AllsumError as error:
            print(error)
    """
    assert output_lines(allsum_run("-n", 1, "--replace", 1, write_script(body))) == [
        "[] 1 1",
        "this communicator comes from split. Heal the one from init, and split that again",
        "this communicator is closed",
    ]


def test_heal_without_a_launcher_that_replaces_raises_at_once(monkeypatch):
    with allsum.init(device="cpu") as comm:
        with pytest.raises(allsum.AllsumError, match="needs a launcher that replaces ranks"):
            comm.heal()
        monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
        with pytest.raises(allsum.AllsumError, match="cannot work under MPI"):
            comm.heal()
        comm.barrier()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--replace", "1", "--mpi"], "--replace cannot go with --mpi"),
        (["--replace", "1", "--max-restarts", "1"], "--replace and --max-restarts are two answers"),
        (["--replace", "some"], "--replace is 'some'"),
        (["--replace", "1", "--nnodes", "2048", "-N", "8"], "with --replace the limit is 4096"),
    ],
)
def test_bad_flags_start_no_rank(flags, reason):
    result = allsum_run(*flags, write_script("mark('started')"))
    assert (result.returncode, os.path.exists("started")) == (2, False)
    assert reason in result.stderr


def test_a_replacement_stays_new_while_any_survivor_has_missed_it():
    def running(life, joined, born):
        return Entry(Fate.RUNNING, life, 9, joined, born)

    assert _new_ranks([running(0, 5, 1), running(0, 5, 1), running(1, 5, 5), running(1, 0, 0)]) == [3]
    assert _new_ranks([running(0, 5, 1), running(0, 1, 1), running(1, 5, 5), running(1, 0, 0)]) == [2, 3]


def test_two_machines_replace_rank_0_and_a_frozen_rank_that_is_alone_on_its_own(start):
    pytest.importorskip("torch")
    faults = (
        FREEZING.replace("FROZEN", "1").replace("REPLACED_BEFORE", "[0]")
        + """
    freezing = fault
    def fault(step):
        if (rank, life, step) == (0, 0, 1): die()
        freezing(step)
    """
    )
    flags = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--replace", 2]
    name = script(faults)
    launchers = [start(*flags, "--node-rank", node, "-N", 1, name, text=True) for node in range(2)]
    outputs = [launcher.communicate(timeout=2 * DEADLINE_SECONDS) for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
    lines = [line for output, _ in outputs for line in output.splitlines()]
    assert lives_and_news(lines) == ([1, 1], [[0, 1], [1]])
