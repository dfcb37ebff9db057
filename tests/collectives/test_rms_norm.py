import numpy as np
import pytest

import allsum
from allsum.kernels import add_rms_norm
from allsum.runtime.libraries import import_cupy
from allsum.validation import rank_input, reference_all_reduce
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, inputs_of, put
from tests.collectives.test_streams_and_graphs import capture, replay


def operands(comm, shape, dtype="bfloat16", weight_dtype=None, seed=0):
    """This rank's x, residual and weight on the host, and the results of the separate calls."""
    inputs = inputs_of(comm, shape, dtype, seed)
    residual, weight = rank_input(17, shape, dtype, seed), rank_input(18, shape[-1], weight_dtype or dtype)
    expected = add_rms_norm(*(put(comm, array) for array in (reference_all_reduce(inputs), residual, weight)), 1e-5)
    return (inputs[comm.rank], residual, weight), [get(array) for array in expected]


def assert_results(comm, results, expected):
    comm.synchronize()
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


def check_guarded(comm, shape, dtype="bfloat16", weight_dtype=None, offset=0):
    inputs, expected = operands(comm, shape, dtype, weight_dtype)
    outputs = [Guarded(comm, shape, dtype, offset=offset) for _ in range(2)]
    arrays = [Guarded.holding(comm, array, offset=offset).array for array in inputs]
    comm.all_reduce_rms_norm(*arrays, 1e-5, out=[output.array for output in outputs])
    comm.synchronize()
    assert_results(comm, [output.read() for output in outputs], expected)


# In packets: one shot, two shots, several passes, part of a run, and the widest fused row.
SHAPES = [(1, 4096), (3, 20, 4096), (9000, 8), (5, 1000), (2, 16384)]
SHAPES += [(300, 4096), (2500, 4096), (1111, 1000), (70, 16384)]  # staged: one window, several, and rows across pieces
SHAPES += [(2, 16392), (3, 1001), (0, 64)]  # what takes two calls


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_it_has_the_bits_of_the_separate_calls(threads, ranks):
    threads.run(lambda comm: [check_guarded(comm, shape) for shape in SHAPES], ranks)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [("float16", "float32"), ("float32", None)])
def test_other_dtypes(world, dtype, weight_dtype):
    world.run(lambda comm: [check_guarded(comm, shape, dtype, weight_dtype) for shape in [(576,), (70, 2048)]], 2)


def test_ranks_may_differ_in_layout(threads):
    def check(comm):
        check_guarded(comm, (4, 512), offset=comm.rank)
        (x, residual, weight), expected = operands(comm, (4, 512))
        x = put(comm, x.T.copy()).T if comm.rank else put(comm, x)
        assert_results(comm, comm.all_reduce_rms_norm(x, put(comm, residual), put(comm, weight), 1e-5), expected)

    threads.run(check, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_in_place_through_a_plan(threads, order):
    def check(comm):
        for shape in [(8, 4096), (300, 4096)]:
            inputs, expected = operands(comm, shape)
            x, residual, weight = (put(comm, array) for array in inputs)
            plan = comm.plan("all_reduce_rms_norm", x, residual, weight, 1e-5, out=(x, residual)[::order])
            assert_results(comm, plan(), expected)

    threads.run(check, 2)


def test_bad_arguments_start_nothing(threads):
    def check(comm):
        x, residual, weight = (put(comm, array) for array in operands(comm, (2, 64))[0])
        refusals = {
            "residual has shape": lambda: comm.all_reduce_rms_norm(x, residual[:1], weight),
            "weight has shape": lambda: comm.all_reduce_rms_norm(x, residual, weight[:8]),
            "eps is -1": lambda: comm.all_reduce_rms_norm(x, residual, weight, -1),
            "tuple of 2": lambda: comm.all_reduce_rms_norm(x, residual, weight, out=x),
            r"out\[1\] overlaps out\[0\]": lambda: comm.all_reduce_rms_norm(x, residual, weight, out=(x, x)),
            r"out\[0\] overlaps x": lambda: comm.all_reduce_rms_norm(x, residual, weight, out=(x[::-1], None)),
        }
        for message, call in refusals.items() if comm.rank == 0 else ():
            with pytest.raises((TypeError, ValueError), match=message):
                call()
        check_guarded(comm, (2, 64))

    threads.run(check, 2)


def test_ranks_that_disagree_on_the_width_write_nothing(gpu_world):
    def check(comm):
        shape = (2, 4096) if comm.rank else (4, 2048)
        inputs = [put(comm, array) for array in operands(comm, shape)[0]]
        outputs = [Guarded(comm, shape, "bfloat16") for _ in range(2)]
        error = failure_of(comm, lambda: comm.all_reduce_rms_norm(*inputs, out=[each.array for each in outputs]))
        assert isinstance(error, allsum.MismatchError)
        assert "(4, 2048) × bfloat16" in str(error)
        assert all(output.is_untouched() for output in outputs)

    gpu_world.run(check, 2)


def test_each_replay_works_on_its_own_inputs(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            arrays = [put(comm, array) for array in operands(comm, (4, 4096))[0]]
            out = [put(comm, np.zeros((4, 4096), arrays[0].dtype)) for _ in range(2)]
            graph = capture(comm, stream, lambda: comm.all_reduce_rms_norm(*arrays, 1e-5, out=out))
            for seed in (1, 2):
                inputs, expected = operands(comm, (4, 4096), seed=seed)
                for array, values in zip(arrays, inputs, strict=True):
                    array.set(values)
                replay(comm, graph, late_rank=seed - 1)
                assert_results(comm, out, expected)

    gpu_world.run(check, 2)
