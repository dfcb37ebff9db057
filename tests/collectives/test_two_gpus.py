"""What only several GPUs can show. Where GPU 0 can stand in for the second, each case also runs on one."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allsum
from allsum.runtime.devices import call, driver_library, get_gpu, gpu_count
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, check_collective
from tests.collectives.helpers import assert_same_bits, inputs_of, put, transport_of
from tests.collectives.jobs import Job

SECOND = [pytest.param(0, marks=pytest.mark.gpus(1)), pytest.param(1, marks=pytest.mark.gpus(2))]


def open_contexts():
    return [gpu for gpu in range(gpu_count()) if call("cuDevicePrimaryCtxGetState", gpu)[1]]


@pytest.mark.parametrize("gpu", SECOND)
def test_a_rank_and_its_threads_keep_to_its_gpu(gpu):
    def check(comm):
        import torch

        def in_a_new_thread():
            inputs = inputs_of(comm, 1000)
            for x in (put(comm, inputs[comm.rank]), tensor):
                assert_same_bits(comm.all_reduce(x, stream=stream), reference_all_reduce(inputs))

        tensor, stream = torch.from_numpy(inputs_of(comm, 1000)[comm.rank]).cuda(), torch.cuda.current_stream()
        ThreadPoolExecutor(1).submit(in_a_new_thread).result(60)
        return torch.cuda.current_device(), tensor.device.index, open_contexts()

    assert allsum.spawn(check, 2, device=f"cuda:{gpu}", timeout=90) == [(gpu, gpu, [gpu])] * 2


@pytest.mark.parametrize("gpu", SECOND)
def test_pytorch_follows_init_whatever_it_was_told_before(gpu):
    def check(_):
        import torch

        torch.cuda.init(), torch.cuda.current_device()
        with allsum.init(device=f"cuda:{gpu}"):
            return torch.cuda.current_device()

    assert allsum.spawn(check, 1, device="cpu") == [gpu]


@pytest.mark.parametrize("gpu", SECOND)
def test_peers_that_are_hidden_from_each_other(worlds, gpu):
    uuids = [get_gpu(index).uuid for index in (0, gpu)]

    def check(comm):
        for name in NAMES[:3]:
            check_collective(comm, name, 300_000)
        return comm.device, transport_of(comm).memory.gpu.uuid

    def hide(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = uuids[rank]

    with Job(check, worlds["gpu-processes"], 2, before_init=hide) as job:
        assert [job.result(rank) for rank in range(2)] == [("cuda:0", uuid) for uuid in uuids]


@pytest.mark.gpus(2)
def test_an_array_on_the_wrong_gpu_is_refused(worlds):
    def check(comm):
        other = allsum.to_device(np.ones(4, "float32"), f"cuda:{1 - comm.rank}")
        for refused in (comm.all_reduce, comm.register):
            with pytest.raises(ValueError, match=f"is on cuda:{1 - comm.rank}; this communicator takes"):
                refused(other)
        with pytest.raises(ValueError, match=f"cuda:{1 - comm.rank}"):
            comm.all_reduce(put(comm, np.ones(4, "float32")), out=other)
        check_collective(comm, "all_reduce", 4)

    worlds["gpu-processes"].run(check, 2)


def test_calls_leave_another_context_current(gpu_processes):
    """As a thread that works on another GPU has."""

    def check(comm):
        inputs = inputs_of(comm, 600_000)
        x, out = (put(comm, inputs[comm.rank]) for _ in range(2))
        stream, other = transport_of(comm).memory.stream, ctypes.c_void_p()
        assert driver_library().cuCtxCreate_v2(ctypes.byref(other), 0, 0) == 0
        try:
            comm.register(x)
            comm.all_reduce(x, out=out, stream=stream)
            comm.synchronize()
            assert int(call("cuCtxGetCurrent")) == other.value
        finally:
            driver_library().cuCtxDestroy_v2(other)
        assert_same_bits(out, reference_all_reduce(inputs))

    gpu_processes.spawn(check, 2)
