"""What only GPU arrays have: streams, graphs, allocators and the two kinds of IPC memory."""

import functools
import os
import time

import numpy as np
import pytest

from allsum.collectives.transports import gpu as gpu_transport
from allsum.runtime.libraries import import_cupy
from allsum.validation import reference_all_reduce
from tests.collectives.expected import NAMES, check_collective, expected_result
from tests.collectives.helpers import assert_same_bits, failure_of, get, inputs_of, put, transport_of


def capture(comm, stream, call):
    """Thread ranks share a context, where nothing may be loaded or freed while a peer's replay waits."""
    call()
    comm.synchronize()
    stream.begin_capture()
    call()
    graph = stream.end_capture()
    graph.upload(stream)
    stream.synchronize()
    comm.barrier()
    return graph


def replay(comm, graph, late_rank):
    comm.synchronize()
    comm.barrier()
    time.sleep(0.02 * (comm.rank == late_rank))
    graph.launch()
    comm.synchronize()
    comm.barrier()


@pytest.mark.parametrize(("name", "share"), [(name, share) for name in NAMES for share in (64, 700_000)])
def test_each_replay_works_on_its_own_inputs(gpu_world, name, share):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x = put(comm, np.zeros(share * comm.size, "float32"))
            out = getattr(comm, name)(x)
            graph = capture(comm, stream, lambda: getattr(comm, name)(x, out=out))
            for seed in range(3):
                inputs = inputs_of(comm, x.size, seed=seed)
                x.set(inputs[comm.rank])
                replay(comm, graph, late_rank=seed)
                if out is not None:
                    assert_same_bits(out, expected_result(name, inputs, comm.rank))
                check_collective(comm, "all_reduce", 64, seed=seed)

    gpu_world.run(check)


def test_a_graph_of_direct_and_point_to_point_calls(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x, out = comm.empty(1 << 20, "float32"), put(comm, np.zeros(1 << 20, "float32"))

            def calls():
                comm.sendrecv(x, (comm.rank + 1) % comm.size, out, (comm.rank - 1) % comm.size)
                comm.all_reduce(x, out=x)

            graph = capture(comm, stream, calls)
            for seed in range(3):
                inputs = inputs_of(comm, x.size, seed=seed)
                x.set(inputs[comm.rank])
                replay(comm, graph, late_rank=seed)
                assert_same_bits(out, inputs[comm.rank - 1])
                assert_same_bits(x, reference_all_reduce(inputs))

    gpu_world.run(check)


@pytest.mark.parametrize("as_handle", [False, True], ids=["objects", "handles"])
def test_calls_on_two_unordered_streams(gpu_world, as_handle):
    def check(comm):
        cupy = import_cupy()
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
        inputs = [inputs_of(comm, count, seed=seed) for seed, count in enumerate((2_000_000, 256, 2_000_000, 256))]
        arrays = [put(comm, each[comm.rank]) for each in inputs]
        for index, x in enumerate(arrays):
            comm.all_reduce(x, out=x, stream=streams[index % 2].ptr if as_handle else streams[index % 2])
        comm.synchronize()
        assert all(stream.done for stream in streams)
        for x, each in zip(arrays, inputs, strict=True):
            assert_same_bits(x, reference_all_reduce(each))

    gpu_world.run(check)


@pytest.mark.parametrize("kinds", ["replay, eager", "eager, replay", "replay, replay"])
def test_replays_and_eager_calls_on_two_streams_keep_the_order_of_the_host(gpu_processes, kinds):
    def check(comm):
        cupy = import_cupy()
        source = 'extern "C" __global__ void dawdle(long n) { for (n += clock64(); clock64() < n;); }'
        dawdle = cupy.RawKernel(source, "dawdle")
        streams, calls = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], []
        x, out = put(comm, np.full((2, 256), [[1], [100]], "float32")), put(comm, np.zeros((2, 256), "float32"))
        dawdle((1,), (1,), (np.int64(1),))
        for row, kind in enumerate(kinds.split(", ")):
            call = functools.partial(comm.all_reduce, x[row], out=out[row], stream=streams[row])
            calls.append(functools.partial(capture(comm, streams[row], call).launch) if kind == "replay" else call)
        comm.synchronize(), out.fill(0), cupy.cuda.Device().synchronize(), comm.barrier()
        with streams[0]:
            dawdle((1,), (1,), (np.int64(1 if comm.rank else 10**9),))
            calls[0]()
        with streams[1]:
            calls[1]()
        comm.synchronize()
        return get(out)[:, 0].tolist()

    assert gpu_processes.run(check, ranks=2) == [[2, 200]] * 2


def test_calls_on_two_branches_of_one_graph(gpu_processes):
    def check(comm):
        cupy = import_cupy()
        main, side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        inputs = [inputs_of(comm, count, seed=count) for count in (2_000_000, 256)]
        arrays = [put(comm, each[comm.rank]) for each in inputs]
        outs = [x.copy() for x in arrays]

        def calls():
            side.wait_event(main.record())
            for x, out, stream in zip(arrays, outs, (side, main), strict=True):
                comm.all_reduce(x, out=out, stream=stream)
            main.wait_event(side.record())

        cupy.cuda.Device().synchronize()
        graph = capture(comm, main, calls)
        with main:
            outs[0].fill(0), outs[1].fill(0)
            replay(comm, graph, late_rank=1)
        for out, each in zip(outs, inputs, strict=True):
            assert_same_bits(out, reference_all_reduce(each))

    gpu_processes.run(check)


def test_a_late_replay_does_not_write_an_array_whose_call_has_raised(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x = comm.empty(1 << 20, "float32")
            x.fill(1)
            graph = capture(comm, stream, lambda: comm.all_reduce(x, out=x))
            x.fill(1), stream.synchronize(), comm.barrier()
            comm.set_timeout(60 if comm.rank else 0.5)
            time.sleep(2.5 * comm.rank)
            assert failure_of(comm, graph.launch).ranks == [1]
            time.sleep(3 * (comm.rank == 0))
            return np.unique(get(x)).tolist()

    assert gpu_world.run(check, ranks=2)[0] == [1]


def test_cupys_asynchronous_pool(gpu_world):
    def check(comm):
        cupy = import_cupy()
        with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc):
            for share in (64, 700_000):
                check_collective(comm, "all_reduce", share)

    gpu_world.run(check)


def test_pytorch_with_expandable_segments_its_graphs_and_shared_tensors(gpu_processes):
    def check(comm):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch

        shared = comm.empty((1000, 1000), torch.bfloat16)
        assert (shared.dtype, str(shared.device)) == (torch.bfloat16, comm.device)
        x = torch.ones(1 << 22, device="cuda")
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        comm.all_reduce(x), comm.all_reduce(shared.zero_(), out=shared)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total = comm.all_reduce(x)
            comm.all_reduce(shared, out=shared)
        x.fill_(comm.rank + 1), shared.fill_(comm.rank + 2)
        graph.replay()
        comm.close()
        return total.unique().tolist(), shared.unique().tolist()

    assert gpu_processes.spawn(check, ranks=2) == [([3.0], [5.0])] * 2


def test_classic_ipc_handles(gpu_processes):
    def check(parent):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu_transport, "supports_descriptors", lambda gpu: False)
            comm = parent.split(0)
        with comm:
            assert not transport_of(comm).memory.use_descriptors
            for algorithm in ("packet", "staged", "direct"):
                check_collective(comm, "all_reduce", 100_000, algorithm=algorithm, shared=algorithm == "direct")
            kept = comm.empty(4, "float32")
            kept.fill(7)
        return get(kept).tolist()

    assert gpu_processes.run(check) == [[7.0] * 4] * 3


def test_nvtx_ranges_surround_calls_on_request(gpu_processes):
    def check(comm):
        from cupy.cuda import nvtx

        labels, push = [], nvtx.RangePush
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ALLSUM_NVTX", "1")
            patch.setattr(nvtx, "RangePush", lambda label: labels.append(label) or push(label))
            comm.all_reduce(put(comm, np.ones(4, "float32")))
        return labels

    assert gpu_processes.run(check)[0] == ["allsum all_reduce sum, 4 × float32"]
