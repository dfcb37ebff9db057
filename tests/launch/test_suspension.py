"""A job that is suspended for longer than its timeouts goes on afterwards."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from allsum.launch.job import free_port
from tests.launch.helpers import DEADLINE_SECONDS, marked_pids, process_state, wait_until, write_script

SECONDS = 2  # each timeout


def suspend(pids, how=signal.SIGSTOP, stopped=()):
    for pid in pids:
        os.kill(pid, how)
    wait_until(lambda: all(process_state(pid) == "T" for pid in (*pids, *stopped)))
    time.sleep(SECONDS + 0.2)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def output_of(launcher):
    output, errors = launcher.communicate(timeout=DEADLINE_SECONDS)
    assert launcher.returncode == 0, errors
    return output.decode()


STEPS = {
    "allsum": (
        "import allsum, numpy; x = numpy.ones(4); allsum.init(device='cpu').close()",
        [f"comm = allsum.init(device='cpu', timeout={SECONDS})", "comm.barrier()", "comm.all_reduce(x)"],
    ),
    "torch": (
        "import datetime, torch, torch.distributed as dist, allsum.integrations.torch; x = torch.ones(4); "
        f"dist.init_process_group('allsum'); limit = datetime.timedelta(seconds={SECONDS}); "
        "group = dist.new_group(); group.set_timeout(limit)",
        ["(dist.send if rank else dist.recv)(x, 1 - rank, group)", "dist.all_reduce(x, async_op=True).wait(limit)"],
    ),
}


@pytest.mark.parametrize(("library", "how"), [("allsum", signal.SIGTSTP), ("torch", signal.SIGSTOP)])
def test_no_wait_of_a_rank_counts_suspended_time(start, library, how):
    prologue, steps = STEPS[library]
    script = write_script(f"""
        {prologue}
        for index, step in enumerate({steps}):
            mark(f"{{index}}-{{rank}}")
            if rank:
                wait_for(f"resumed-{{index}}")
            exec(step)
        print("done")
    """)
    launcher = start("-n", 2, script)
    for index in range(len(steps)):
        ranks = marked_pids(f"{index}-0", f"{index}-1")
        time.sleep(0.15)  # rank 0 is then waiting
        suspend([launcher.pid] if how == signal.SIGTSTP else ranks, how, ranks)
        time.sleep(0.15)  # and has looked at its clock
        Path(f"resumed-{index}").touch()
    assert output_of(launcher) == "done\n" * 2


def test_the_launchers_timeout_does_not_count_it(start):
    launcher = start("--timeout", SECONDS, write_script("mark('ready'); wait_for('resumed'); print('done')"))
    suspend([launcher.pid], signal.SIGTSTP, marked_pids("ready"))
    time.sleep(0.15)
    Path("resumed").touch()
    assert output_of(launcher) == "done\n"


def test_ranks_that_were_warned_by_a_signal_keep_their_time_to_stop(start):
    script = write_script("""
        signal.signal(signal.SIGUSR1, lambda *_: mark("warned"))
        mark("ready")
        wait_for("warned", "resumed")
        print("saved")
    """)
    launcher = start("--signals-to-handle=SIGTERM,SIGUSR1", "--shutdown-timeout", SECONDS, script)
    ranks = marked_pids("ready")
    launcher.send_signal(signal.SIGUSR1)
    marked_pids("warned")
    suspend([launcher.pid], signal.SIGTSTP, ranks)
    Path("resumed").touch()
    assert launcher.communicate(timeout=DEADLINE_SECONDS) == (b"saved\n", b"allsum run: stopped by SIGUSR1\n")
    assert launcher.returncode == 128 + signal.SIGUSR1


def test_nor_does_the_meeting_of_launchers(start, monkeypatch):
    from torch.distributed import PrefixStore, TCPStore

    def is_served():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    monkeypatch.setenv("ALLSUM_TIMEOUT", str(SECONDS))
    port = free_port()
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    launcher = start(*flags, "sh", "-c", "echo $WORLD_SIZE")
    wait_until(is_served)
    store = PrefixStore("job", TCPStore("127.0.0.1", port))  # in place of a second launcher, which is slow to start
    store.wait(["allsum/node/0"])
    suspend([launcher.pid])
    time.sleep(0.15)
    store.multi_set(["allsum/node/1", "allsum/done/1"], ['[0, 1, 2, "default", "127.0.0.1", 1]', ""])
    assert output_of(launcher) == "3\n"
