"""JAX arrays go in, and come back."""

import os

import numpy as np
import pytest

from allsum.validation import reference_all_reduce
from tests.collectives.helpers import assert_same_bits, inputs_of


def check_results(comm):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cpu" if comm.device == "cpu" else "cuda"
    import jax

    device = jax.devices()[int(comm.device.partition(":")[2] or 0)]

    def assert_is(result, expected):
        assert isinstance(result, jax.Array)
        assert result.devices() == {device}
        assert_same_bits(np.asarray(result), expected)

    for dtype in ("float32", "bfloat16", "int64"):
        inputs = inputs_of(comm, (4, 6), dtype)
        with jax.enable_x64(True):
            x = jax.device_put(inputs[comm.rank], device)
        total = reference_all_reduce(inputs)
        assert_is(comm.all_reduce(x), total)
        assert_is(comm.all_reduce(x, async_op=True).wait(), total)
    inputs = inputs_of(comm, (4, 6))
    x = jax.device_put(inputs[comm.rank], device)
    assert_is(comm.all_gather(x.T), np.concatenate([each.T for each in inputs]))
    assert_is(comm.broadcast({"w": x}, root=1)["w"], inputs[1])
    plan = comm.plan("all_reduce", x)
    first, second = plan(), plan()
    assert_is(first, reference_all_reduce(inputs))
    assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()

    if comm.device == "cpu":
        rows, route = comm.dispatch(x, jax.numpy.full((4, 1), 1 - comm.rank), 2)
        assert_is(rows, inputs[1 - comm.rank])
        assert_is(route.offsets, np.int32([0, 4]))
        assert_is(comm.combine(rows, route), inputs[comm.rank])

    for call in (lambda: comm.all_reduce(x, out=x), lambda: comm.recv(x, 0), lambda: comm.all_reduce([x], out=[x])):
        with pytest.raises(ValueError, match="read-only"):
            call()
    with pytest.raises(TypeError, match="x is a JAX tracer"):
        jax.jit(comm.all_reduce)(x)


def test_jax_arrays_come_back_as_jax_arrays(processes):
    processes.spawn(check_results, 2)  # JAX keeps its threads and its memory, so these ranks must end
