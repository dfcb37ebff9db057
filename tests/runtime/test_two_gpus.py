"""Arrays on a GPU that is not the current one, on a model of CuPy 14 with two GPUs. test_gpu.py has the real thing."""

import contextlib
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import allsum
from allsum.runtime import arrays, foreign, libraries
from allsum.runtime.arrays import view


class Stream:
    """It knows only which operations its next one follows. An event is a copy of that set."""

    def __init__(self):
        self.follows = set()

    def record(self):
        return frozenset(self.follows)

    def wait_event(self, event):
        self.follows |= event


class TwoGpus:
    def __init__(model):
        model.current, model.streams, model.owners = 0, [Stream(), Stream()], {}
        model.operations, model.races = itertools.count(), []

        class ndarray:
            shape, dtype = (2, 3), np.dtype("float32")

            def __init__(self, strides=(12, 4)):
                self.strides, self.accesses = strides, set()
                self.data = SimpleNamespace(ptr=256 * (len(model.owners) + 1), device_id=model.current)
                model.owners[self.data.ptr] = self

            def touch(self):
                """Read or write it on the current stream."""
                stream = model.streams[model.current]
                model.races += self.accesses - stream.follows
                self.accesses.add(operation := next(model.operations))
                stream.follows.add(operation)
                return self

            def astype(self, dtype, order, copy):
                if self.strides == (12, 4) and not copy:
                    return self
                assert self.data.device_id == model.current
                self.touch()
                return ndarray().touch()

            def copy(self):
                with model.device(self.data.device_id):
                    dense = self.astype(self.dtype, "C", copy=False)
                dense.touch()
                return ndarray().touch()

        model.ndarray = ndarray
        model.cuda = SimpleNamespace(
            get_current_stream=lambda: model.streams[model.current],
            runtime=SimpleNamespace(
                pointerGetAttributes=lambda pointer: SimpleNamespace(device=model.owners[pointer].data.device_id)
            ),
        )

    @contextlib.contextmanager
    def device(self, gpu):
        before, self.current = self.current, gpu
        yield
        self.current = before

    def asarray(self, producer):
        array = self.owners[producer.__cuda_array_interface__["data"][0]]
        return array if array.data.device_id == self.current else array.copy()


@pytest.fixture
def cupy(monkeypatch):
    model = TwoGpus()
    monkeypatch.setitem(sys.modules, "cupy", model)
    monkeypatch.setattr(libraries.CUPY, "plain_types", tuple)  # the call path would remember this model for ever
    monkeypatch.setattr(arrays, "get_gpu", lambda index: None)
    for module in (arrays, foreign):
        monkeypatch.setattr(module, "import_cupy", lambda: model)
        monkeypatch.setattr(module, "on_gpu", model.device)
    return model


def producer_of(array, **fields):
    return SimpleNamespace(__cuda_array_interface__={"data": (array.data.ptr, False), **fields})


def test_a_producer_on_another_gpu_is_viewed_in_place(cupy):
    with cupy.device(1):
        array = cupy.ndarray()
    pointer, layout = view(producer_of(array), "out")
    assert (pointer, layout.device, cupy.current) == (array.data.ptr, "cuda:1", 0)
    assert allsum.to_device(producer_of(array), "cuda:1") is array


def test_a_producer_with_a_mask_is_refused(cupy):
    with pytest.raises(TypeError, match="x is a SimpleNamespace with a mask"):
        view(producer_of(cupy.ndarray(), mask=cupy.ndarray()), "x")


@pytest.mark.parametrize("strides", [(12, 4), (4, 8)])
@pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 0)])
def test_a_move_follows_the_work_on_its_source_and_precedes_the_next(cupy, strides, source, target):
    with cupy.device(source):
        array = cupy.ndarray(strides).touch()
    moved = allsum.to_device(array, f"cuda:{target}")
    assert (moved.data.device_id, cupy.current) == (target, 0)
    for each in list(cupy.owners.values()):  # a temporary's memory goes back to the pool, and is used again
        with cupy.device(each.data.device_id):
            each.touch()
    assert not cupy.races
