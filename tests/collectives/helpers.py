"""Arrays for tests: inputs differ by rank and position, outputs start poisoned, and guard bytes surround them."""

import contextlib
import math

import numpy as np

import allsum
from allsum.runtime.arrays import view
from allsum.runtime.dtypes import resolve_dtype
from allsum.runtime.libraries import import_cupy
from allsum.runtime.temporaries import private_pool
from allsum.validation import rank_input
from tests.kernels.helpers import memory_of

POISON = 0xA5
GUARD_BYTES = 64
ALGORITHMS = ("packet", "staged", "direct")


def inputs_of(comm, shape, dtype="float32", seed=0):
    return [rank_input(rank, shape, dtype, seed) for rank in range(comm.size)]


def put(comm, array):
    return allsum.to_device(np.array(array), comm.device)


def mirrored(comm, array):
    """A NumPy array on the communicator's device, with the same strides and alignment."""
    if comm.device == "cpu" or array is None:
        return array
    memory = memory_of(array)
    pointer = put(comm, memory).data + (array.ctypes.data - memory.ctypes.data if array.size else 0)
    return import_cupy().ndarray(array.shape, array.dtype, pointer, array.strides)


def on_device(comm, value):
    """With each NumPy array in a tuple or a dict mirrored."""
    if isinstance(value, dict):
        return {name: on_device(comm, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(on_device(comm, item) for item in value)
    return mirrored(comm, value) if isinstance(value, np.ndarray) else value


def get(array):
    return np.asarray(allsum.to_device(array, "cpu"))


class Guarded:
    """A poisoned array on the communicator's device, `offset` elements past an aligned address."""

    def __init__(self, comm, shape, dtype, *, shared=False, offset=0):
        self.dtype = resolve_dtype(dtype)
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.start = GUARD_BYTES + offset * self.dtype.itemsize
        self.stop = self.start + math.prod(self.shape) * self.dtype.itemsize
        nbytes = -(-(self.stop + GUARD_BYTES) // 16) * 16
        self.memory = comm.empty(nbytes, "uint8") if shared else put(comm, np.empty(nbytes, np.uint8))
        self.memory.fill(POISON)
        body = self.memory[self.start : self.stop]
        if comm.device != "cpu" and self.dtype.name.startswith("float8"):
            import torch  # CuPy has no float8

            self.array = torch.from_dlpack(body).view(getattr(torch, self.dtype.name)).reshape(self.shape)
        else:
            self.array = body.view(self.dtype.numpy).reshape(self.shape)

    @classmethod
    def holding(cls, comm, values, **options):
        guarded = cls(comm, values.shape, values.dtype, **options)
        guarded.memory[guarded.start : guarded.stop] = put(comm, np.frombuffer(values.tobytes(), np.uint8))
        return guarded

    def read(self):
        memory = get(self.memory)
        assert (memory[: self.start] == POISON).all(), "bytes before the array were written"
        assert (memory[self.stop :] == POISON).all(), "bytes after the array were written"
        return memory[self.start : self.stop].view(self.dtype.numpy).reshape(self.shape)

    def is_untouched(self):
        return bool((get(self.memory) == POISON).all())


def assert_same_bits(actual, expected):
    """A NaN's payload is not promised, so any NaN matches a NaN."""
    actual = get(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() == expected.tobytes():
        return
    width = (-1, actual.itemsize)
    same = (np.frombuffer(actual.tobytes(), np.uint8) == np.frombuffer(expected.tobytes(), np.uint8)).reshape(width)
    same = same.all(axis=1)
    if view(expected, "expected")[1].dtype.kind == "float":
        same |= (np.isnan(actual) & np.isnan(expected)).ravel()
    wrong = np.flatnonzero(~same)
    assert not wrong.size, (
        f"{wrong.size} of {same.size} differ; at {wrong[0]}, {actual.ravel()[wrong[0]]} != {expected.ravel()[wrong[0]]}"
    )


def all_reduce_guarded(comm, inputs, op="sum", algorithm=None, offset=0):
    """This rank's result, after checking that the input and the guards are intact."""
    own, options = inputs[comm.rank], {"shared": algorithm == "direct", "offset": offset}
    x, out = Guarded.holding(comm, own, **options), Guarded(comm, own.shape, own.dtype, **options)
    assert comm.all_reduce(x.array, op, algorithm=algorithm, out=out.array) is out.array
    comm.synchronize()
    assert x.read().tobytes() == own.tobytes()
    return out.read()


def for_shared_arrays(world):
    """The algorithm of a large all-reduce on `comm.empty`."""
    return "staged" if getattr(world, "transport", None) == "host" else "direct"


@contextlib.contextmanager
def replayed(comm, step):
    """Runs `step` once, captures it, and gives what replays it. Thread ranks must not allocate while one waits."""
    cupy = import_cupy()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        comm.synchronize()
        with private_pool() as _memory:
            stream.begin_capture()
            step()
            graph = stream.end_capture()
        graph.upload(stream)

        def replay():
            stream.synchronize()
            comm.barrier()
            graph.launch(stream)
            comm.synchronize()
            stream.synchronize()
            comm.barrier()

        yield replay


def transport_of(comm):
    return comm._membership.transports[comm._membership.group.gpu]


def failure_of(comm, call):
    """The error that `call` ends in, which a GPU call raises when it is awaited."""
    try:
        call()
        comm.synchronize()
    except allsum.AllsumError as error:
        return error
    raise AssertionError("the call succeeded")


def headline(error):
    return str(error).partition("\n")[0]
