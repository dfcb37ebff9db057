import numpy as np
import pytest

import allsum
from allsum.collectives.algorithms.device.operands import OperandType
from allsum.collectives.health.checksums import CLOSE_SUM, checksum_source, host_checksum
from allsum.collectives.health.replay_counts import COUNT_REPLAY
from allsum.runtime.arrays import view
from allsum.runtime.compiler import compile_for_gpu
from tests.collectives.helpers import failure_of, get, headline, put


def random_bytes(count):
    return np.random.default_rng(count).integers(0, 256, count, "uint8")


def checksum(array):
    return host_checksum(*view(array, "x"))


def test_one_flipped_bit_names_its_rank_and_array_and_the_communicator_lives_on(world):
    def rank_main(comm):
        weights, errors = random_bytes(300_007), []
        comm.check_same(put(comm, weights))
        for odd, position in enumerate((0, 131_072, 300_006)):
            own = weights.copy()
            own[position] ^= (comm.rank == odd) << odd
            model = {"bias": put(comm, weights[:9]), "layers": [put(comm, own)], "step": 7}
            errors.append(failure_of(comm, lambda: comm.check_same(model)))  # noqa: B023
        return errors, get(comm.all_reduce(put(comm, np.ones(1, "float32")))).item()

    for errors, total in world.run(rank_main):
        assert total == 3
        for odd, error in enumerate(errors):
            assert (type(error), error.ranks) == (allsum.MismatchError, [odd])
            assert headline(error) == f"x['layers'][0] differs on rank {odd}"
            assert str(error).splitlines()[-1].startswith("This rank's call is at ")


def test_layouts_and_devices_do_not_matter(world):
    def rank_main(comm):
        for rows, columns in ((0, 3), (1, 1), (5, 3), (1030, 68)):
            values = random_bytes(rows * columns * 4).view("float32").reshape(rows, columns)  # NaNs too
            shifted = put(comm, np.concatenate([np.zeros(1, "float32"), values.ravel()]))[1:].reshape(rows, columns)
            layouts = [values, put(comm, values), shifted, put(comm, values.T.copy()).T]
            comm.check_same([layouts[(comm.rank + turn) % 4] for turn in range(4)])
        return comm.stats().calls["check_same"]

    assert min(world.run(rank_main)) >= 4


def test_every_bit_and_position_counts():
    values = random_bytes(151)
    flipped = (values ^ (np.arange(151) == bit // 8) * np.uint8(1 << bit % 8) for bit in range(8 * 151))
    assert len({checksum(values), *map(checksum, flipped)}) == 8 * 151 + 1
    signs = [np.where(np.isin(np.arange(24), pair), -0.0, 0.0) for pair in np.transpose(np.triu_indices(24))]
    assert len(set(map(checksum, signs))) == len(signs)


def test_shapes_dtypes_keys_and_numbers_are_compared_too(cpu_world):
    def rank_main(comm):
        x, odd = np.zeros(4, "int32"), comm.rank == 2
        cases = [x.reshape(2, 2) if odd else x, x.view("float32") if odd else x, {"a": x} | ({"b": x} if odd else {})]
        cases += [[x, 1e-3 * (1 + odd)], [x + odd] * 12, [x + (comm.rank == 0), x + odd]]
        return [failure_of(comm, lambda: comm.check_same(case)) for case in cases]  # noqa: B023

    for shape, dtype, keys, number, many, two in cpu_world.run(rank_main):
        assert "rank 2:     (2, 2) × int32" in str(shape)
        assert "rank 2:     (4,) × float32" in str(dtype)
        assert "x['b'] differs on rank 2\n  ranks 0, 1: nothing" in str(keys)
        assert "rank 2:     0.002" in str(number)
        assert "x[8] differs on rank 2\nand so do 3 more" in str(many)
        assert two.ranks == [0, 2]


def test_arrays_that_trade_places_differ_and_another_call_does_not_pass_for_it(cpu_world):
    def rank_main(comm):
        pair = [np.zeros(4), np.ones(4)]
        swapped = failure_of(comm, lambda: comm.check_same(pair[:: 1 - 2 * comm.rank]))
        calls = [
            lambda: comm.check_same(pair),
            lambda: comm.all_reduce(np.zeros(2, "uint64"), "max", algorithm="packet"),
        ]
        return swapped, failure_of(comm, calls[comm.rank])

    for swapped, other in cpu_world.run(rank_main, 2):
        assert headline(swapped) == "x[0] differs on rank 1"
        assert "rank 0: check_same\n  rank 1: all_reduce max" in str(other)


def test_bad_arguments_are_refused_before_any_rank_is_involved():
    with allsum.init(device="cpu") as comm:
        with pytest.raises(TypeError, match=r"x\[1\]"):
            comm.check_same([np.zeros(1), object()])
        (circle := []).append(circle)
        with pytest.raises(ValueError, match="holds itself"):
            comm.check_same(circle)
        assert comm.stats().calls == {}
        comm.check_same([])


def test_a_model_s_parameters_need_no_detaching():
    torch = pytest.importorskip("torch")
    with allsum.init(device="cpu") as comm:
        comm.check_same(dict(torch.nn.Linear(3, 2).named_parameters()))
        assert comm.stats().bytes == {"check_same": 32}


def test_a_capture_is_refused(gpu_world):
    def rank_main(comm):
        import cupy

        x = put(comm, np.ones(4))
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            with pytest.raises(allsum.AllsumError, match="cannot be captured"):
                comm.check_same(x)
            stream.end_capture()

    gpu_world.run(rank_main, 1)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_the_kernels_build_without_spills(arch):
    for source in (checksum_source(OperandType(16, 0)), checksum_source(OperandType(4, 0)), CLOSE_SUM, COUNT_REPLAY):
        assert compile_for_gpu(source, arch).spilled_bytes == 0
