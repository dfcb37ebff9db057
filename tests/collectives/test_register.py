"""`register` and `capture`: peers read a framework's own arrays."""

import gc
import os
import signal
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import allsum
from allsum.runtime.devices import call
from allsum.runtime.libraries import import_cupy
from allsum.validation import reference_all_reduce
from tests.collectives.expected import expected_result
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, inputs_of, put
from tests.collectives.jobs import Job
from tests.collectives.test_streams_and_graphs import replay

COUNT = 600_000
NAMES = ("all_reduce", "reduce_scatter", "all_gather")


def check_calls(comm, x, algorithm, seed=0):
    """Every call that can read `x` where it lies, and then the one that overwrites it."""
    inputs = inputs_of(comm, tuple(x.shape), seed=seed)
    x[...] = (
        allsum.to_device(inputs[comm.rank], comm.device) if not hasattr(x, "cuda") else x.new_tensor(inputs[comm.rank])
    )
    for name in NAMES:
        plan = comm.plan(name, x)
        assert plan.algorithm == algorithm
        assert_same_bits(plan(), expected_result(name, inputs, comm.rank))
    assert_same_bits(comm.all_reduce(x, out=x), reference_all_reduce(inputs))


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_registered_array_is_read_directly_until_it_is_unregistered(world, ranks):
    def check(comm):
        pool = put(comm, np.zeros(2 * COUNT, "float32"))
        x = pool[4 * comm.rank :][:COUNT]
        comm.register(x)
        check_calls(comm, x, "direct" if world.transport == "ipc" else comm.plan("all_reduce", pool).algorithm)
        assert comm.plan("all_reduce", pool).algorithm == "staged"  # the rest of its allocation was not registered
        comm.unregister(x[:])
        check_calls(comm, x, "staged", seed=1)

    def on_the_cpu(comm):
        comm.register(x := put(comm, inputs_of(comm, COUNT)[comm.rank]))
        assert comm.plan("all_reduce", x).algorithm == "staged"
        comm.unregister(x)

    world.run(check if world.on_gpu else on_the_cpu, ranks)


@pytest.mark.parametrize("count", [30_003, 3 * COUNT + 3])
@pytest.mark.parametrize("ranks", [2, 3])
def test_an_input_from_empty_is_read_into_any_output(mapping_threads, ranks, count):
    def check(comm):
        inputs = inputs_of(comm, count * 2)
        x = Guarded.holding(comm, inputs[comm.rank], shared=True)
        for name in NAMES:
            expected = expected_result(name, inputs, comm.rank)
            out = Guarded(comm, expected.shape, "float32", offset=comm.rank)
            plan = comm.plan(name, x.array, algorithm="direct", out=out.array)
            assert plan.algorithm == "direct"
            plan()
            assert_same_bits(out.read(), expected)

    mapping_threads.run(check, ranks)


def test_pieces_of_different_lengths(mapping_threads):
    def check(comm):
        counts, inputs = [4, 0, 70_001], inputs_of(comm, 70_005)
        x = Guarded.holding(comm, inputs[comm.rank], shared=True).array
        joined = comm.all_gather(x[: counts[comm.rank]], counts=counts, algorithm="direct")
        assert_same_bits(joined, np.concatenate([each[:count] for each, count in zip(inputs, counts, strict=True)]))
        own = np.split(reference_all_reduce(inputs), np.cumsum(counts))[comm.rank]
        assert_same_bits(comm.reduce_scatter(x, counts=counts, algorithm="direct"), own)

    mapping_threads.run(check)


def test_ranks_whose_arrays_allow_different_things_agree_on_a_way(mapping_world):
    def check(comm):
        inputs = inputs_of(comm, COUNT)
        shared, spare, own = comm.empty(COUNT, "float32"), comm.empty(COUNT, "float32"), put(comm, inputs[comm.rank])
        shared[...] = own
        for x in ([shared, shared, own][comm.rank], shared):
            assert_same_bits(comm.all_gather(x), np.concatenate(inputs))
            assert_same_bits(comm.all_reduce(x, out=spare if comm.rank else None), reference_all_reduce(inputs))

    mapping_world.run(check)


def test_the_communicator_keeps_an_array_alive_until_it_closes(world):
    def check(comm):
        comm.register(x := put(comm, np.ones(4, "float32")))
        x, alive = None, weakref.ref(x)
        gc.collect()
        assert alive() is not None
        comm.close()
        assert alive() is None

    world.run(check)


def test_bad_arguments_start_nothing(threads):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        if comm.rank == 0:
            with pytest.raises(ValueError, match=r"arrays\[0\] is not registered"):
                comm.unregister(x)
            with pytest.raises(TypeError, match=r"arrays\[1\]"):
                comm.register(x, "text")
        comm.register(*[x] * comm.rank)
        return type(failure_of(comm, comm.register if comm.rank else comm.unregister))

    assert threads.run(check) == [allsum.MismatchError] * 3


@pytest.mark.parametrize("expandable", [False, True])
def test_pytorchs_allocators_between_processes(gpu_processes, monkeypatch, expandable):
    def check(comm):
        import torch

        for seed, count in enumerate(
            [COUNT, 12_000_000]
        ):  # the second lies in several of an expandable segment's parts
            before = torch.empty(1000 + 5000 * comm.rank, device=comm.device)
            torch.cuda.empty_cache()
            comm.register(x := torch.empty(count, device=comm.device), before)
            check_calls(comm, x, "direct", seed)
        assert any(each["is_expandable"] for each in torch.cuda.memory_snapshot()) == expandable

        # As FSDP does. An expandable segment then has other memory at the same addresses, which peers have not mapped.
        address = x.data_ptr()
        x.untyped_storage().resize_(0), torch.cuda.empty_cache()
        x.untyped_storage().resize_(4 * count)
        check_calls(comm, x, "staged", seed=2)
        comm.register(x)
        check_calls(comm, x, "direct", seed=3)

        graph, out = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with comm.capture(), torch.cuda.graph(graph):
            doubled = x * 2
            out.copy_(comm.all_reduce(doubled, "avg", out=doubled))  # whose kernel is loaded only now
            del doubled
        assert len(comm._membership.registry._filled) == len(comm._membership.registry._entries) + 1
        inputs = inputs_of(comm, count, seed=4)
        x.copy_(torch.from_numpy(inputs[comm.rank])), graph.replay()
        assert_same_bits(out, reference_all_reduce([2 * each for each in inputs], "avg"))
        return x.data_ptr() == address

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    has_same_address = gpu_processes.spawn(check, 2)
    assert any(has_same_address) or not expandable, "no address was used again, so this tested too little"


def test_memory_that_cannot_be_shared_takes_the_usual_path(gpu_processes):
    def check(comm):
        cupy = import_cupy()
        memory = cupy.cuda.malloc_managed(4 * COUNT) if comm.rank else cupy.cuda.alloc(4 * COUNT)
        comm.register(x := cupy.ndarray(COUNT, "float32", memory))
        check_calls(comm, x, "staged" if comm.rank else "direct")

    gpu_processes.run(check, 2)


def test_registering_again_and_again_keeps_nothing(gpu_processes):
    def check(comm):
        readings = []
        for _ in range(6):
            cupy = import_cupy()
            comm.register(x := cupy.ndarray(1 << 26, "uint8", cupy.cuda.MemoryPointer(cupy.cuda.Memory(1 << 26), 0)))
            comm.unregister(x)
            membership = comm._membership
            readings.append(
                (len(os.listdir("/proc/self/fd")), membership.lender._borrowed, membership.registry._tables)
            )
            assert readings[-1] == (readings[0][0], {}, {})

    gpu_processes.run(check, 2)


def test_a_capture_shares_the_inputs_of_its_graphs_alone(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x, eager, out = (put(comm, np.ones(COUNT, "float32")) for _ in range(3))
            with comm.capture():
                assert get(comm.all_reduce(eager, out=out))[-1] == comm.size
                comm.barrier()
                stream.begin_capture()
                comm.all_reduce(x, out=out)
                graph = stream.end_capture()
                graph.upload(stream), stream.synchronize()
                replay(comm, graph, late_rank=0)  # before anything is shared
                assert get(out)[-1] == comm.size
            assert comm.plan("all_reduce", eager, out=out).algorithm == "staged"
            for seed in range(3):
                inputs = inputs_of(comm, COUNT, seed=seed)
                x.set(inputs[comm.rank])
                replay(comm, graph, late_rank=seed)
                assert_same_bits(out, reference_all_reduce(inputs))
            return [start.low for start in comm._membership.registry._filled] == [x.data.ptr]

    assert gpu_world.run(check) == [gpu_world.transport == "ipc"] * 3


def test_a_graph_outlives_the_registration_of_its_input(mapping_gpus):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            inputs = inputs_of(comm, COUNT)
            x, other, out = (put(comm, inputs[comm.rank] * factor) for factor in (1, 2, 0))
            comm.register(x)
            comm.all_reduce(x, out=out), comm.synchronize(), comm.barrier()
            stream.begin_capture()
            comm.all_reduce(x, out=out)
            graph = stream.end_capture()
            graph.upload(stream), out.fill(0), stream.synchronize()
            comm.unregister(x), comm.register(other)
            replay(comm, graph, late_rank=1)
            assert_same_bits(out, reference_all_reduce(inputs))

    mapping_gpus.run(check)


def test_a_late_rank_fails_rather_than_read_an_array_whose_call_has_raised(gpu_processes, tmp_path):
    def check(comm):
        comm.register(x := put(comm, np.ones(COUNT, "float32")))
        plan = comm.plan("all_reduce", x)
        plan(), comm.synchronize(), comm.barrier()
        comm.set_timeout(30 if comm.rank else 0.5)
        while comm.rank and not (tmp_path / "raised").exists():
            time.sleep(0.01)
        error = failure_of(comm, plan)
        x.fill(-7), call("cuCtxSynchronize"), (tmp_path / "raised").touch()
        return type(error)

    assert gpu_processes.run(check, 2) == [allsum.RankTimeoutError] * 2


def test_reading_the_array_of_a_rank_that_has_died_leaves_the_gpu_usable(gpu_processes):
    def rank_main(comm):
        comm.register(x := put(comm, np.ones(COUNT, "float32")))
        plan, peer = comm.plan("all_reduce", x), comm.all_gather_object(os.getpid())[1]
        plan(), comm.synchronize(), comm.barrier()
        if comm.rank:
            plan(), time.sleep(0.2)  # its kernel has sent the array's address
            os.kill(peer, signal.SIGKILL)
        while Path(f"/proc/{peer}/stat").read_text().split()[2] != "Z":
            time.sleep(0.05)
        time.sleep(1)
        error = failure_of(comm, plan)
        with comm.shrink() as alone:
            return type(error), get(alone.all_reduce(x))[-1]

    with Job(rank_main, gpu_processes, 2) as job:
        assert job.result(0) == (allsum.RankLostError, 1)
