import numpy as np
import pytest

import allsum
from allsum.runtime.dtypes import resolve_dtype
from allsum.validation import reference_all_reduce
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, get, inputs_of, put


def expected(inputs, op="sum"):
    return reference_all_reduce(inputs, op, compress="int8")


def compressed(comm, inputs, op="sum", offset=0):
    own = inputs[comm.rank]
    x, out = Guarded.holding(comm, own, offset=offset), Guarded(comm, own.shape, own.dtype, offset=offset)
    comm.all_reduce(x.array, op, compress="int8", out=out.array)
    comm.synchronize()
    assert_same_bits(x.read(), own)
    return out.read()


def normal(ranks, count, dtype="float32"):
    return list(np.random.default_rng(0).standard_normal((ranks, count)).astype(resolve_dtype(dtype).numpy))


def test_the_reference_on_a_block_that_can_be_worked_by_hand():
    first, second = np.zeros((2, 65), "float32")
    first[:4], first[64] = [126, 62.4, -0.6, 0.4], 1e-3
    second[:4] = [126, 2.4, 2.6, 0]
    # Codes are 126, 62, -1, 0 and 126, 2, 3, 0. Their sums count steps of 2. The last element has its own scale.
    assert np.allclose(expected([first, second]), [252, 64, 2, *[0] * 61, 1e-3], rtol=1e-6, atol=0)


def test_the_reference_does_not_depend_on_the_shape():
    inputs = normal(2, 3 * 50_001)
    assert_same_bits(expected([each.reshape(3, -1) for each in inputs]).ravel(), expected(inputs))


def test_every_length_has_the_reference_bits(world):
    def check(comm):
        for count in (0, 1, 63, 65, 4096, 1_500_001 if world.on_gpu else 500_001):
            inputs = normal(comm.size, count)
            assert_same_bits(compressed(comm, inputs, offset=count % 2), expected(inputs))

    world.run(check)


@pytest.mark.parametrize(("dtype", "op"), [("bfloat16", "sum"), ("float16", "avg"), ("float64", "avg")])
def test_values_of_every_kind_and_size(threads, dtype, op):
    """Each block has a magnitude of its own, from the subnormals to the overflows. Some hold NaN or an infinity."""
    element, random = resolve_dtype(dtype).numpy, np.random.default_rng(1)
    reach = {"bfloat16": 135, "float16": 26, "float64": 1075}[dtype]
    with np.errstate(all="ignore"):
        exponents = np.linspace(-reach, reach, 999).astype(int)[:, None]
        inputs = np.ldexp(random.standard_normal((3, 999, 64)), exponents).astype(element)
    inputs[:, ::50] = 0
    inputs.flat[random.integers(0, inputs.size, 300)] = np.resize([np.inf, -np.inf, np.nan], 300)
    for result in threads.run(lambda comm: compressed(comm, list(inputs), op)):
        assert_same_bits(result, expected(inputs, op))


def test_nan_and_infinity_reach_the_result_and_spoil_no_neighbour(threads):
    def check(comm):
        inputs = list(np.ones((2, 64), "float32"))
        inputs[0][:4], inputs[1][3] = [np.nan, np.inf, -np.inf, np.inf], -np.inf
        return compressed(comm, inputs)

    assert_same_bits(threads.run(check, 2)[1], np.array([np.nan, np.inf, -np.inf, np.nan, *[2] * 60], "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_error_on_eight_ranks_is_within_one_percent(threads, dtype):
    inputs = normal(8, 1 << 16, dtype)
    exact = np.sum(inputs, axis=0, dtype="float64")
    result = threads.run(lambda comm: compressed(comm, inputs), 8)[0].astype("float64")
    assert 0.001 < np.linalg.norm(result - exact) / np.linalg.norm(exact) <= 0.01


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3 * 2048, 64), {}),
        ((30_003, 7), {}),
        ((6, 10), {"counts": [1, 0, 5]}),
        ((130, 32), {"counts": [2, 126, 2]}),
        ((5, 6, 32), {"axis": 1}),
        ((5, 6, 7), {"axis": 1}),
        ((5, 6, 32), {"axis": 1, "counts": [2, 0, 4]}),
        ((5, 6, 64), {"axis": 1, "counts": [2, 1, 3]}),
    ],
)
def test_reduce_scatter_gives_its_rows_of_all_reduce(threads, shape, options):
    def check(comm):
        inputs, axis = inputs_of(comm, shape), options.get("axis", 0)
        cuts = np.cumsum(options["counts"][:-1]) if "counts" in options else comm.size
        rows = np.split(expected(inputs), cuts, axis)[comm.rank]
        x, out = put(comm, inputs[comm.rank]), Guarded(comm, rows.shape, "float32")
        comm.reduce_scatter(x, compress="int8", out=out.array, **options)
        assert_same_bits(out.read(), rows)
        if not options:
            own = x[comm.rank * len(rows) :][: len(rows)]
            assert_same_bits(comm.reduce_scatter(x, compress="int8", out=own), rows)

    threads.run(check)


def test_strides_containers_plans_and_calls_that_do_not_block(threads):
    def check(comm):
        inputs = inputs_of(comm, (70, 33))
        x = put(comm, inputs[comm.rank].T.copy()).T if comm.rank else put(comm, inputs[0])
        assert_same_bits(comm.all_reduce(x, compress="int8", async_op=True).wait(), expected(inputs))
        assert_same_bits(comm.plan("all_reduce", x, compress="int8", algorithm="packet", out=x)(), expected(inputs))
        parts = [inputs_of(comm, count, seed=count) for count in (17, 64, 1000)]
        results = comm.all_reduce([put(comm, part[comm.rank]) for part in parts], compress="int8")
        for result, part in zip(results, parts, strict=True):
            assert_same_bits(result, expected(part))

    threads.run(check, 2)


def test_what_cannot_be_compressed_is_refused(threads):
    def check(comm):
        floats, integers = (put(comm, np.ones(6, dtype)) for dtype in ("float32", "int32"))
        for name in ("all_reduce", "reduce_scatter"):
            with pytest.raises(TypeError, match="int32; only floats can be compressed"):
                getattr(comm, name)(integers, compress="int8")
            with pytest.raises(ValueError, match="op is 'max'; only sum and avg"):
                getattr(comm, name)(floats, "max", compress="int8")
            with pytest.raises(ValueError, match="compress is 'fp8'; expected None or 'int8'"):
                getattr(comm, name)(floats, compress="fp8")
        for x in (3, [floats, integers]):
            with pytest.raises(TypeError, match="only floats can be compressed"):
                comm.all_reduce(x, compress="int8")
        return get(comm.all_reduce(floats))[0]

    assert threads.run(check) == [3] * 3


def test_ranks_that_differ_in_it_get_a_mismatch(world):
    def check(comm):
        x, out = put(comm, np.ones(640, "float32")), Guarded(comm, 640, "float32")
        error = failure_of(comm, lambda: comm.all_reduce(x, compress="int8" if comm.rank == 2 else None, out=out.array))
        assert out.is_untouched()
        return type(error), error.ranks, "640 × float32, compress int8" in str(error)

    assert world.run(check) == [(allsum.MismatchError, [2], True)] * 3
