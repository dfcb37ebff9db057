"""Calls with `async_op=True`."""

import gc
import inspect
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import allsum
from allsum.runtime.libraries import import_cupy
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, expected_result
from tests.collectives.helpers import assert_same_bits, failure_of, inputs_of, put
from tests.collectives.test_streams_and_graphs import capture, replay


def test_calls_keep_their_order(world):
    def check(comm):
        inputs = inputs_of(comm, 64 * comm.size)
        x, total = put(comm, inputs[comm.rank]), put(comm, np.zeros_like(inputs[0]))
        works = {name: getattr(comm, name)(x, async_op=True) for name in NAMES}
        comm.all_reduce(x, out=total, async_op=True)
        assert_same_bits(comm.all_reduce(total), reference_all_reduce([reference_all_reduce(inputs)] * comm.size))
        for name, work in reversed(works.items()):
            assert work.done()
            assert work.wait() is work.wait()
            if (expected := expected_result(name, inputs, comm.rank)) is None:
                assert work.wait() is None
            else:
                assert_same_bits(work.wait(), expected)

    world.run(check)


def test_the_other_calls_and_plans_are_asynchronous_too(threads):
    def check(comm):
        inputs, after, before = inputs_of(comm, (2, 64)), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        x, out = put(comm, inputs[comm.rank]), put(comm, np.zeros_like(inputs[0]))
        assert_same_bits(comm.sendrecv(x, after, out, before, async_op=True).wait(), inputs[before])
        assert comm.exchange([(x, before)], [(out, after)], async_op=True).wait() is None
        assert_same_bits(out, inputs[after])
        assert_same_bits(comm.plan("all_reduce", x, async_op=True)().wait(), reference_all_reduce(inputs))
        results = comm.all_reduce_rms_norm(x, out, x[0], async_op=True).wait()
        for result, expected in zip(results, comm.all_reduce_rms_norm(x, out, x[0]), strict=True):
            assert_same_bits(result, allsum.to_device(expected, "cpu"))

    threads.run(check)


def test_a_pending_recv_does_not_hold_up_a_later_send(cpu_world):
    def check(comm):
        inputs, after, before = inputs_of(comm, 1 << 18), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        outs = [np.zeros_like(inputs[0]) for _ in range(2)]
        works = [comm.recv(out, before, async_op=True) for out in outs]
        assert not works[0].done()
        comm.barrier()
        comm.send(inputs[comm.rank], after, async_op=True)
        comm.send(-inputs[comm.rank], after)
        comm.synchronize()
        assert all(work.done() for work in works)
        assert_same_bits(outs[0], inputs[before])
        assert_same_bits(outs[1], -inputs[before])

    cpu_world.run(check)


def test_a_bad_argument_is_refused_at_once(threads):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        with pytest.raises(ValueError, match="out has shape"):
            comm.all_reduce(x, out=x[:2], async_op=True)
        assert comm.all_reduce(x, async_op=True).wait().tolist() == [comm.size] * 4

    threads.run(check)


def test_an_asynchronous_mismatch_is_raised_by_wait(cpu_world):
    def check(comm):
        work, line = comm.all_reduce(np.ones(4 + comm.rank), async_op=True), inspect.currentframe().f_lineno
        with pytest.raises(allsum.MismatchError, match=f"call is at .*:{line}$") as raised:
            work.wait()
        assert not hasattr(raised.value, "__notes__")
        comm.close()  # which has nothing more to raise

    cpu_world.run(check)


@pytest.mark.parametrize("then", ["barrier", "synchronize", "close"])
def test_an_error_that_nobody_awaits_is_raised_later(cpu_world, then):
    def check(comm):
        comm.all_reduce(np.ones(4 + comm.rank), async_op=True)
        with pytest.raises(allsum.MismatchError):
            getattr(comm, then)()

    cpu_world.run(check)


def test_or_else_at_exit():
    program = "import allsum, numpy; c = allsum.init(device='cpu'); c.exchange([(numpy.ones(2), 0)], [(numpy.ones(3), 0)], async_op=True)"  # noqa: E501
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "MismatchError" in result.stderr
    assert "<string>:1" in result.stderr


def test_close_waits_for_pending_calls(cpu_world):
    def check(comm):
        time.sleep(0.1 * comm.rank)
        work = comm.all_reduce(np.ones(4), async_op=True)
        comm.close()
        assert work.wait().tolist() == [comm.size] * 4

    cpu_world.run(check)


def test_a_dropped_communicator_finishes_its_calls_and_frees_its_threads(cpu_world):
    def check(comm):
        before, child = set(threading.enumerate()), comm.split(0)
        time.sleep(0.1 * comm.rank)
        work, state = child.all_reduce(np.ones(4), async_op=True), child._state
        del child
        assert work.wait().tolist() == [comm.size] * 4
        deadline = time.monotonic() + 10
        while not state.closed or set(threading.enumerate()) - before:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    cpu_world.run(check)


def test_only_wait_holds_up_the_stream_and_a_dropped_work_keeps_its_arrays(gpu_processes):
    def check(comm):
        inputs = inputs_of(comm, 1000)
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x, out, last = (put(comm, inputs[comm.rank]) for _ in range(3))
            comm.all_reduce(x, out=out, async_op=True).wait()
            comm.synchronize()
            gc.collect()  # freeing memory would block behind the waiting kernel
            if comm.rank:
                comm.barrier()
            comm.all_reduce(x, out=out, async_op=True)
            kept = weakref.ref(x)
            del x
            work = comm.all_reduce(out, out=last, async_op=True)
            if not comm.rank:  # the others have yet to call
                stream.synchronize()
                assert kept() is not None
                assert not work.done()
                work.wait()
                assert not stream.done
                comm.barrier()
            assert_same_bits(work.wait(), reference_all_reduce([reference_all_reduce(inputs)] * comm.size))
            comm.synchronize()
            assert kept() is None

    gpu_processes.run(check, 2)


def test_an_asynchronous_call_in_a_graph(gpu_world):
    def check(comm):
        cupy = import_cupy()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x, doubled, total, out = (put(comm, np.zeros(1000, "float32")) for _ in range(4))

            def step():
                work = comm.all_reduce(cupy.add(x, x, out=doubled), out=total, async_op=True)
                cupy.negative(work.wait(), out=out)

            graph = capture(comm, stream, step)
            for seed in range(2):
                inputs = inputs_of(comm, 1000, seed=seed)
                x.set(inputs[comm.rank])
                replay(comm, graph, late_rank=seed)
                assert_same_bits(out, -reference_all_reduce([each + each for each in inputs]))

    gpu_world.run(check)


def test_an_asynchronous_mismatch_on_the_gpu(gpu_processes):
    def check(comm):
        x = put(comm, np.ones(4 + comm.rank, "float32"))
        error = failure_of(comm, lambda: comm.all_reduce(x, async_op=True))
        assert isinstance(error, allsum.MismatchError)
        assert "call is at" in str(error)

    gpu_processes.run(check, 2)
