"""Joining and splitting along any axis, and in uneven pieces."""

import numpy as np
import pytest

from allsum.validation import rank_input, reference_all_reduce
from tests.collectives.helpers import Guarded, assert_same_bits, inputs_of, put

SHAPE = (6, 3, 12)


@pytest.mark.parametrize("axis", [1, -1])
def test_each_collective_takes_an_axis(world, axis):
    def check(comm):
        inputs = inputs_of(comm, SHAPE)
        x, joined = put(comm, inputs[comm.rank]), np.concatenate(inputs, axis)
        assert_same_bits(comm.all_gather(x, axis=axis), joined)
        assert_same_bits(comm.scatter(x, root=1, axis=axis), np.split(inputs[1], comm.size, axis)[comm.rank])
        share = np.split(reference_all_reduce(inputs), comm.size, axis)[comm.rank]
        out = Guarded(comm, share.shape, "float32")
        comm.reduce_scatter(x, axis=axis, out=out.array)
        assert_same_bits(out.read(), share)
        gathered = comm.gather(x, root=2, axis=axis)
        if comm.rank == 2:
            assert_same_bits(gathered, joined)
        else:
            assert gathered is None

    world.run(check)


@pytest.mark.parametrize(("split", "concat"), [(2, 0), (0, -1), (1, 1)])
def test_all_to_all_swaps_two_axes(world, split, concat):
    def check(comm):
        inputs = inputs_of(comm, SHAPE)
        result = comm.all_to_all(put(comm, inputs[comm.rank]), split_axis=split, concat_axis=concat)
        assert_same_bits(result, np.concatenate([np.split(x, comm.size, split)[comm.rank] for x in inputs], concat))

    world.run(check)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_and_scatter_with_counts(world, axis):
    def check(comm):
        counts = [5, 0, 2]
        whole = rank_input(0, (7, 7), "float32")
        pieces = np.split(whole, np.cumsum(counts)[:-1], axis)
        own, options = pieces[comm.rank], {"axis": axis, "counts": counts}
        assert_same_bits(comm.all_gather(put(comm, own), **options), whole)
        gathered = comm.gather(put(comm, own), root=1, **options)
        if comm.rank == 1:
            assert_same_bits(gathered, whole)
        out = Guarded(comm, own.shape, "float32")
        comm.scatter(put(comm, whole) if comm.rank == 2 else None, root=2, out=out.array, **options)
        assert_same_bits(out.read(), own)
        assert_same_bits(comm.reduce_scatter(put(comm, whole), **options), reference_all_reduce([own] * comm.size))

    world.run(check)


def test_a_bad_axis_is_refused_before_any_work(cpu_world):
    def check(comm):
        x = np.ones((3, 4), "float32")
        for call, kind, text in [
            (lambda: comm.all_gather(x, axis=2), ValueError, "axis is 2"),
            (lambda: comm.gather(x, axis=-3), ValueError, "axis is -3"),
            (lambda: comm.scatter(x, axis=0.5), TypeError, "axis is 0.5"),
            (lambda: comm.reduce_scatter(x, axis=1), ValueError, "do not divide"),
            (lambda: comm.all_to_all(x, concat_axis=2), ValueError, "concat_axis is 2"),
            (lambda: comm.scatter(x, counts=[1, 1, 2]), ValueError, "adds up to 4"),
        ]:
            with pytest.raises(kind, match=text):
                call()
        assert comm.all_gather(x, axis=1).shape == (3, 12)

    cpu_world.run(check)
