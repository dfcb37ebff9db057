"""`allsum run --trace`."""

import json
import mmap
import os
import signal
from pathlib import Path

import pytest

from allsum.collectives.health.tracing import PROBE_CLOCK, STAMP_CALL
from allsum.launch import trace_rings
from allsum.launch.trace_file import TraceFile
from allsum.runtime.compiler import compile_for_gpu
from tests.collectives.network.worlds import NCCL_ON_LOOPBACK, require_nccl_for_a_shared_gpu
from tests.launch.helpers import DEADLINE_SECONDS, allsum_run, marked_pids, output_lines, wait_until, write_script

LATE = """
    import numpy as np, allsum
    comm = allsum.init()
    x = allsum.to_device(np.ones(256, "float32"), comm.device)
    for pause_seconds in (0, 0.3):
        comm.barrier()
        time.sleep(pause_seconds * (rank == 1))
        out = comm.all_reduce(x, algorithm="packet")  # traced
        comm.synchronize()
"""


def calls(name, rank, track="host"):
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    names = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = (each for each in events if each["ph"] == "X" and (each["name"], each["pid"]) == (name, rank))
    return [each for each in slices if names[rank, each["tid"]].startswith(track)]


def assert_rank_1_is_late(track, transport):
    early, late = (calls("all_reduce", rank, track)[1] for rank in range(2))
    line = next(i for i, text in enumerate(Path("script.py").read_text().splitlines(), 1) if "# traced" in text)
    assert (early["args"]["bytes"], early["args"]["transport"]) == (1024, transport)
    assert (early["args"]["algorithm"], early["args"]["call"]) == ("packet", late["args"]["call"])
    assert early["args"]["source"].endswith(f"script.py:{line}")
    assert early["args"]["waiting_us"] > 150_000 > max(early["args"]["moving_us"], late["dur"])
    assert early["ts"] + 150_000 < late["ts"] < early["ts"] + early["dur"] + 5000  # one clock
    assert early["ts"] in [each["ts"] for each in calls("waiting for rank 1", 0, track)]


def test_a_late_rank_shows_on_one_clock():
    Path("trace.json").write_text("an earlier file, which is longer than an empty trace" * 100)
    output_lines(allsum_run("-n", 2, "--trace", "trace.json", write_script(LATE)))
    assert json.loads(Path("trace.json").read_text())["otherData"]["version"] == 1
    assert_rank_1_is_late("host", "shm")


def test_the_supervisors_under_mpirun_share_one_file(mpi):
    output_lines(allsum_run("-n", 2, "--mpi", "--trace", "trace.json", write_script(LATE)))
    assert_rank_1_is_late("host", "shm")


@pytest.mark.gpus(1)
@pytest.mark.usefixtures("on_a_gpu")
def test_calls_through_nccl_have_the_gpu_s_times():
    require_nccl_for_a_shared_gpu()
    script = write_script(LATE.replace(', algorithm="packet"', ""))
    environment = os.environ | NCCL_ON_LOOPBACK | {"ALLSUM_TRANSPORT": "nccl"}
    output_lines(allsum_run("-n", 2, "--trace", "trace.json", script, env=environment))
    early, late = (calls("all_reduce", rank, "GPU")[1] for rank in range(2))
    assert early["ts"] + 150_000 < late["ts"] < early["ts"] + early["dur"] + 5000


@pytest.mark.gpus(1)
@pytest.mark.usefixtures("on_a_gpu")
def test_gpu_calls_and_replays_have_the_gpu_s_times():
    body = """
    import cupy
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        comm.all_reduce(x, algorithm="packet", out=out)
        graph = stream.end_capture()
        for _ in range(3):
            graph.launch(stream)
        comm.synchronize()
    """
    output_lines(allsum_run("-n", 2, "--trace", "trace.json", write_script(LATE + body)))
    assert_rank_1_is_late("GPU", "ipc")
    on_host, on_gpu = calls("all_reduce", 0), calls("all_reduce", 0, "GPU")
    assert on_host[1]["dur"] < 150_000
    assert -5000 < on_gpu[1]["ts"] - on_host[1]["ts"] < 100_000
    assert [each["args"].get("replayed", False) for each in on_gpu] == [False] * 2 + [True] * 3


def test_a_killed_job_leaves_a_file_with_the_call_that_it_was_in(start):
    body = """
        import allsum
        comm = allsum.init()
        comm.barrier()
        mark(f"rank{rank}")
        comm.broadcast_object(None) if rank == 0 else time.sleep(99)
    """
    launcher = start("-n", 2, "--trace", "trace.json", write_script(body))
    marked_pids("rank0", "rank1")
    wait_until(lambda: b"barrier" in Path("trace.json").read_bytes())  # while the job runs
    os.killpg(launcher.pid, signal.SIGKILL)
    launcher.communicate(timeout=DEADLINE_SECONDS)  # the supervisor holds the pipes until it has ended
    assert len(calls("barrier", 1)) == 1
    assert [each["args"].get("unfinished") for each in calls("broadcast_object", 0)] == [True]


def test_pytorch_s_calls_have_the_user_s_line():
    pytest.importorskip("torch")
    body = """
        import torch, torch.distributed as dist, allsum.integrations.distributed
        dist.init_process_group("allsum")
        dist.all_reduce(torch.ones(8))
        dist.destroy_process_group()
    """
    output_lines(allsum_run("-n", 2, "--trace", "trace.json", write_script(body)))
    [call] = calls("all_reduce", 1)
    assert (call["args"]["bytes"], "script.py:" in call["args"]["source"]) == (32, True)


@pytest.mark.parametrize("path", ["missing/trace.json", ".", "/dev/null"])
def test_a_file_that_cannot_be_written_stops_the_job_before_it_starts(path):
    result = allsum_run("--trace", path, write_script("mark('started')"))
    assert (result.returncode, os.path.exists("started")) == (2, False)
    assert "cannot be written" in result.stderr


def test_a_write_that_fails_leaves_the_file_whole(monkeypatch):
    file, write = TraceFile("trace.json", "job"), os.pwrite
    file.append(['{"name":"first"}'])

    def write_to_a_full_disk(descriptor, data, offset):
        if len(data) > 1000:
            write(descriptor, data[:900], offset)
            raise OSError(28, "No space left on device")
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write_to_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        file.append(['{"name":"second"}'] * 100)
    file.close()
    assert json.loads(Path("trace.json").read_text())["traceEvents"] == [{"name": "first"}]


def test_a_ring_that_overflows_counts_what_it_drops():
    record, length = trace_rings.TIMING, trace_rings.LENGTH
    memory = mmap.mmap(-1, length * record.size)
    ring = trace_rings.Ring(memory, 0, record)

    def write(numbers, end_ns):
        for number in numbers:
            record.pack_into(memory, number % length * record.size, end_ns, 0, 0, 1, number, number)

    write([1, 2], end_ns=0)
    assert list(ring.take(10)) == []
    write([2], end_ns=5)
    assert ([each[-1] for each in ring.take(10)], len(ring.unfinished())) == ([2], 1)
    write(range(3, total := 2 * length + 7), end_ns=5)
    taken = [each[-1] for each in ring.take(total)]
    assert taken == list(range(taken[0], total))
    assert (1 + len(taken) + ring.dropped, ring.is_behind()) == (total - 1, False)


def test_the_kernels_build():
    assert all(compile_for_gpu(source, "sm_75").code for source in (STAMP_CALL, PROBE_CLOCK))
