"""Lists, tuples and dicts of arrays in one call."""

import collections

import numpy as np
import pytest

import allsum
from allsum.runtime.libraries import import_cupy
from allsum.validation import reference_all_reduce
from tests.collectives import programs
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, inputs_of, put
from tests.collectives.test_streams_and_graphs import capture, replay
from tests.collectives.worlds import TIMEOUT_SECONDS

NAMES = ("all_reduce", "reduce", "broadcast")
PARTS = [(7, "float32"), ((3, 5), "bfloat16"), (0, "float32"), (300_001, "float32"), ((), "int64"), (16, "float32")]
Pair = collections.namedtuple("Pair", ["weight", "bias"])


def everyones(comm, parts, seed=0):
    """For each part, every rank's values."""
    return [inputs_of(comm, shape, dtype, seed + index) for index, (shape, dtype) in enumerate(parts)]


def own(comm, inputs):
    return [put(comm, each[comm.rank]) for each in inputs]


def assert_sums(results, inputs):
    for result, each in zip(results, inputs, strict=True):
        assert_same_bits(result, reference_all_reduce(each))


@pytest.mark.parametrize(
    ("name", "algorithm", "ranks"),
    [*((name, None, 3) for name in NAMES), ("all_reduce", "two-shot", 3), ("all_reduce", None, 2)],
)
def test_a_container_has_the_bits_of_separate_calls(world, name, algorithm, ranks):
    def check(comm):
        inputs, options = everyones(comm, PARTS), {} if name == "all_reduce" else {"root": 1}
        outs = [Guarded(comm, shape, dtype, offset=comm.rank) for shape, dtype in PARTS]
        out = [each.array for each in outs]
        result = getattr(comm, name)(own(comm, inputs), algorithm=algorithm, out=out, **options)
        comm.synchronize()
        if name == "reduce" and comm.rank != 1:
            assert result is None
            assert all(each.is_untouched() for each in outs)
            return
        assert result is out
        for guarded, each in zip(outs, inputs, strict=True):
            assert_same_bits(guarded.read(), each[1] if name == "broadcast" else reference_all_reduce(each))

    world.run(check, ranks)


def test_the_same_kind_comes_back_and_dicts_pair_by_key(threads):
    def check(comm):
        inputs = everyones(comm, [(5, "float32")] * 2)
        a, b = own(comm, inputs)
        for x in ([a, b], (a, b), Pair(a, b), [a], [], ()):
            result = comm.all_reduce(x)
            assert type(result) is type(x)
            assert_sums(result, inputs[: len(x)])
        for kind in (dict, collections.OrderedDict):
            x = kind([("a", a), (7, b)][:: -1 if comm.rank else 1])
            result = comm.all_reduce(x, async_op=kind is dict)
            result = result.wait() if kind is dict else result
            assert (type(result), list(result)) == (kind, list(x))
            assert_sums([result["a"], result[7]], inputs)

    threads.run(check)


def test_any_strides_in_place(threads):
    def check(comm):
        inputs = everyones(comm, [((6, 10), "float32"), (33, "float32")])
        memory = put(comm, np.zeros((33, 2), "float32"))
        memory[:, 1] = put(comm, inputs[1][comm.rank])
        matrix = inputs[0][comm.rank]
        x = [put(comm, matrix.T.copy()).T if comm.rank else put(comm, matrix), memory[:, 1]]
        assert comm.all_reduce(x, out=x) is x
        assert_sums(x, inputs)
        assert_same_bits(memory[:, 0], np.zeros(33, "float32"))

    threads.run(check)


def test_a_plan_repeats_a_container_that_is_too_long_for_one_launch(threads):
    def check(comm):
        parts = [(1 + index % 40, "float32") for index in range(300)]
        x = own(comm, everyones(comm, parts))
        plan = comm.plan("all_reduce", x)
        first = plan()
        inputs = everyones(comm, parts, seed=1)
        for array, values in zip(x, own(comm, inputs), strict=True):
            array[...] = values
        assert plan()[-1] is first[-1]
        assert_sums(first, inputs)

    threads.run(check)


def test_two_hundred_matrices_take_one_launch_whatever_their_strides():
    address, vector = programs.vector(1)
    for byte_strides in ((128, 4), (8, 512)):
        matrix = address, programs.Layout((32, 32), byte_strides, vector.dtype, 0, vector.library)
        (launch,) = programs.container_launches(programs.gpu_target(8), "all_reduce", [(matrix, matrix)] * 200)
        assert len(launch.parameters) <= 32764


SAME = {"a": (4, "float32"), "b": ((2, 3), "float32")}
LONG = [(4, "float32")] * 1100
DIFFERENCES = {
    "shape": (SAME, SAME | {"b": ((3, 2), "float32")}, "(3, 2) × float32, part 'b'"),
    "dtype": (list(SAME.values()), [SAME["a"], ((2, 3), "int32")], "(2, 3) × int32, part 1"),
    "key": (SAME, {"a": SAME["a"], "c": SAME["b"]}, "(2, 3) × float32, part '"),
    "length": (LONG[:2], LONG[:3], "4 × float32, part 2"),
    "a late part": (LONG, [*LONG[1:], (5, "float32")], "5 × float32, part 1099"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_part_that_differs_is_named_and_nothing_is_written(threads, difference):
    def check(comm):
        parts = DIFFERENCES[difference][comm.rank == 2]
        arrays = [put(comm, np.ones(*part)) for part in (parts.values() if isinstance(parts, dict) else parts)]
        x = dict(zip(parts, arrays, strict=True)) if isinstance(parts, dict) else arrays
        error = failure_of(comm, lambda: comm.all_reduce(x, out=x))
        assert isinstance(error, allsum.MismatchError)
        assert DIFFERENCES[difference][2] in str(error)
        assert list(error.ranks) == [2]
        assert all((allsum.to_device(array, "cpu") == 1).all() for array in arrays)

    threads.run(check)


def test_a_container_does_not_pair_with_an_array(threads):
    def check(comm):
        x = put(comm, np.ones(4, "float32"))
        error = failure_of(comm, lambda: comm.all_reduce([x] if comm.rank else x))
        assert isinstance(error, allsum.MismatchError)
        assert "1 × arrays" in str(error)

    threads.run(check)


def test_bad_containers_are_refused_before_any_work(cpu_world):
    def check(comm):
        a, b = np.ones(8, "float32"), np.ones(8, "float32")
        comm.all_reduce([a[:4], a[4:]])  # whose plan must not serve the first of these
        for x, out, kind, text in [
            ([a[:4], a[2:6]], None, ValueError, r"x\[1\] overlaps x\[0\]"),
            ([a, b], [b, a], ValueError, r"out\[\d\] overlaps x\[\d\]"),
            ([a[:4]], [a[1:5]], ValueError, r"out\[0\] overlaps x\[0\]"),
            ([a, [b]], None, TypeError, "part 1 is a list"),
            ({"w": a, "b": None}, None, TypeError, "part 'b' is a NoneType"),
            ({"w": a}, {"v": b}, ValueError, "the key 'v'"),
            ({"w": a}, {"w": b[:4]}, ValueError, r"out\['w'\] has shape"),
            ([a], [a, b], ValueError, "out holds 2 arrays"),
            ([a], b, TypeError, "out is a ndarray"),
            ([a, np.zeros(2, "S4")], None, TypeError, r"in x\[1\]"),
        ]:
            with pytest.raises(kind, match=text):
                comm.all_reduce(x, out=out)
        assert comm.all_reduce([a[::2], a[1::2]])[1].tolist() == [comm.size] * 4

    cpu_world.run(check)


def test_each_replay_of_a_container_works_on_its_own_inputs(gpu_world):
    def check(comm):
        with import_cupy().cuda.Stream(non_blocking=True) as stream:
            x = own(comm, everyones(comm, PARTS))
            out = comm.all_reduce(x)
            graph = capture(comm, stream, lambda: comm.all_reduce(x, out=out))
            for seed in (10, 20):
                inputs = everyones(comm, PARTS, seed)
                for array, values in zip(x, own(comm, inputs), strict=True):
                    array[...] = values
                replay(comm, graph, late_rank=1)
                assert_sums(out, inputs)

    gpu_world.run(check)


def test_no_rank_runs_ahead_of_the_root_from_one_dtype_to_the_next(world):
    """They receive nothing, so only the barrier between bundles keeps them from packets that it has yet to read."""

    def check(comm):
        comm.set_timeout(10)
        for step in range(100):
            parts = [put(comm, np.full(16, step, dtype)) for dtype in ("float32", "int32", "float64", "int64", "int16")]
            sums = comm.reduce(parts, algorithm="packet")
            assert comm.rank or [get(part).tolist() for part in sums] == [[step * comm.size] * 16] * 5
        comm.set_timeout(TIMEOUT_SECONDS)

    world.run(check)
