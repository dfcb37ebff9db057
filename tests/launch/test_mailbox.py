"""What `allsum run` and its ranks tell each other: who has exited, and who was evicted."""

import contextlib
import os
import socket
from pathlib import Path
from unittest import mock

import pytest

from allsum.launch.job import free_port
from allsum.launch.launchers import new_job_name
from allsum.launch.mailbox import Inquiry, Mailbox, report_evicted
from tests.launch.helpers import ALLSUM_RUN, DEADLINE_SECONDS, allsum_run, output_lines, write_script

INITS = {
    "allsum": "allsum.init(device='cpu', timeout=60)",
    "torch": "import torch.distributed as dist; register(); "
    "dist.init_process_group('allsum', f'file://{os.getcwd()}/store', rank=rank, world_size=3)",
}
WRAPPER = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"  # closes descriptors


def absent_rank_script(init="allsum", status=0):
    return write_script(f"""
        if rank == 1:
            sys.exit({status})
        import allsum
        from allsum.integrations.distributed import register
        try:
            {INITS[init]}
        except allsum.RankLostError as error:
            print(error.ranks, str(error).splitlines()[0])
    """)


NAMED = ["[1] rank 1 exited before start-up was over"] * 2


@pytest.mark.parametrize("init", INITS)
def test_a_rank_that_has_exited_is_named_in_start_up(init):
    assert output_lines(allsum_run("-n", 3, absent_rank_script(init))) == NAMED


def test_it_is_named_when_it_failed_and_the_others_go_on():
    result = allsum_run("-n", 3, "--keep-going", absent_rank_script(status=5))
    assert (result.returncode, result.stdout.splitlines()) == (5, NAMED)


def test_it_is_named_through_a_wrapper_and_under_an_outer_launcher():
    inner = [*ALLSUM_RUN, "-n", 3, "python", "-c", WRAPPER, absent_rank_script()]
    assert output_lines(allsum_run("-n", 1, *inner)) == NAMED


def test_a_rank_that_gave_up_waiting_is_not_blamed_by_a_later_one():
    script = write_script("""
        import allsum
        if rank == 0:
            wait_for("gave up")
            while os.path.exists(f"/proc/{pathlib.Path('gave up').read_text()}"):
                time.sleep(0.01)
        try:
            rank == 2 or allsum.init(device="cpu", timeout=60)
        except allsum.RankLostError as error:
            print(error.ranks)
            mark("gave up")
    """)
    assert output_lines(allsum_run("-n", 3, script)) == ["[2]", "[2]"]


def test_the_exits_of_one_attempt_do_not_count_in_the_next():
    script = write_script("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if rank == 1 and attempt == 0:
            sys.exit()
        import allsum
        time.sleep(0.7 * rank)
        print(allsum.init(device="cpu", timeout=60).all_gather_object(attempt))
    """)
    assert output_lines(allsum_run("-n", 2, "--max-restarts", 1, script)) == ["[1, 1]"] * 2


EVICTION = """
    import allsum
    comm = allsum.init(device="cpu", timeout=60)
    comm.barrier()
    if rank == comm.size - 1:
        mark("frozen")
        os.kill(os.getpid(), signal.SIGSTOP)
        sys.exit()
    comm.set_timeout(0.5)
    try:
        comm.barrier()
    except allsum.RankTimeoutError:
        comm.set_timeout(60)
        print(comm.shrink().size)
"""


@pytest.mark.parametrize("flags", [["--keep-going"], []])
def test_the_launcher_stops_an_evicted_rank_once_the_others_have_ended(flags):
    result = allsum_run("-n", 3, *flags, write_script(EVICTION))
    assert (result.returncode, result.stdout) == (143, "2\n2\n")
    assert result.stderr.splitlines() == [
        "allsum run: only evicted ranks are left; stopping rank 2",
        "allsum run: rank 2 was stopped, because shrink had evicted it",
    ]
    assert not os.path.exists(f"/proc/{Path('frozen').read_text()}")


def test_an_earlier_failure_keeps_its_status_and_a_survivor_its_time():
    result = allsum_run(
        "-n", 3, "--keep-going", write_script(EVICTION + "    time.sleep(0.5 * rank); sys.exit(7 * rank)")
    )
    assert result.returncode == 7
    assert "stopping rank 2" in result.stderr


def test_each_machines_launcher_hears_from_its_own_survivors(start):
    flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-port={free_port()}", "--keep-going", write_script(EVICTION)]
    nodes = [start(f"--node-rank={node}", *flags, text=True) for node in range(2)]
    (first, _), (second, errors) = (node.communicate(timeout=DEADLINE_SECONDS) for node in nodes)
    assert (first, second, [node.returncode for node in nodes]) == ("3\n3\n", "3\n", [0, 143]), errors
    assert "stopping rank 3" in errors


@pytest.fixture
def job():
    return new_job_name()


@pytest.fixture
def mailbox(job):
    with contextlib.closing(Mailbox(job)) as mailbox:
        yield mailbox


def test_a_rank_that_goes_on_elsewhere_is_no_longer_evicted(job, mailbox):
    report_evicted(job, 0, [1, 2])
    report_evicted(job, 1, [0])
    mailbox.serve()
    assert mailbox.evicted == {0, 2}


def test_unsound_messages_and_those_of_another_user_are_ignored(job, mailbox):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.bind("")
        for message in [b"", b"evicted", b"evicted 0 x", b"evicted 0 -1", b"\xff 0 1", b"evicted 0 " + b"9" * 5000]:
            sender.sendto(message, f"\0allsum-run-{os.geteuid()}-{job}")
            mailbox.serve()
    report_evicted(job, 0, [1])
    with mock.patch("os.getuid", return_value=os.getuid() + 1):
        mailbox.serve()
    assert not mailbox.evicted


def test_a_rank_goes_on_without_a_launcher(job):
    report_evicted(job, 0, [1])
    with contextlib.closing(Inquiry(job, 0)) as inquiry:
        inquiry.renew()
        inquiry.renew()
    assert not inquiry.exited
