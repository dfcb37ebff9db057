"""NCCL and a GPU for thread ranks with host arrays, so that the NCCL transport's own logic runs anywhere.

Each call finishes before it returns, and kernels run in their CPU form.
"""

import collections
import ctypes
import functools
import queue
import threading
import types
from contextlib import nullcontext
from unittest import mock

import numpy as np

from allsum.collectives.memory.host import HostMemory
from allsum.collectives.network import host
from allsum.collectives.network import nccl as transport
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.libraries import NUMPY

_NAMES = {code: name for name, code in nccl.DATA_TYPES.items()}
_UFUNCS = {nccl.OPS["sum"]: np.add, nccl.OPS["max"]: np.maximum}


def _array(address, count, data_type):
    dtype = np.dtype(_NAMES[data_type])
    return np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)


def _store(address, values):
    ctypes.memmove(address, values.tobytes(), values.nbytes)


class MockNccl:
    def __init__(self):
        self.ranks = [None]  # by handle
        self.ended = {}  # by handle: the function that ended it
        self._links = collections.defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()
        self._thread = threading.local()

    def init_rank(self, identity, size, rank):
        with self._lock:
            self.ranks.append(types.SimpleNamespace(identity=identity, size=size, rank=rank))
            return len(self.ranks) - 1

    def _link(self, handle, sender, receiver):
        with self._lock:
            return self._links[self.ranks[handle].identity, sender, receiver]

    def _take(self, handle, peer):
        while handle not in self.ended:
            try:
                return self._link(handle, peer, self.ranks[handle].rank).get(timeout=0.01)
            except queue.Empty:
                pass
        raise AllsumError("NCCL was aborted")

    def _everyones(self, source, count, data_type, handle):
        place, own = self.ranks[handle], _array(source, count, data_type)
        for peer in range(place.size):
            self._link(handle, place.rank, peer).put(own)
        return np.stack([self._take(handle, peer) for peer in range(place.size)])

    def ncclGroupStart(self):
        self._thread.recvs = []

    def ncclGroupEnd(self):
        for address, count, peer, handle in self._thread.recvs:
            values = self._take(handle, peer)
            assert values.size == count, "NCCL needs both ends to have one length"
            _store(address, values)

    def ncclSend(self, address, count, data_type, peer, handle, stream):
        self._link(handle, self.ranks[handle].rank, peer).put(_array(address, count, data_type))

    def ncclRecv(self, address, count, data_type, peer, handle, stream):
        self._thread.recvs.append((address, count, peer, handle))

    def ncclAllReduce(self, source, target, count, data_type, op, handle, stream):
        self.ncclReduce(source, target, count, data_type, op, self.ranks[handle].rank, handle, stream)

    def ncclReduce(self, source, target, count, data_type, op, root, handle, stream):
        inputs = self._everyones(source, count, data_type, handle)
        if root == self.ranks[handle].rank:
            _store(target, _UFUNCS[op].reduce(inputs, dtype=inputs.dtype))

    def ncclReduceScatter(self, source, target, count, data_type, op, handle, stream):
        place = self.ranks[handle]
        inputs = self._everyones(source, count * place.size, data_type, handle)
        _store(target, _UFUNCS[op].reduce(inputs, dtype=inputs.dtype)[count * place.rank :][:count])

    def ncclBroadcast(self, source, target, count, data_type, root, handle, stream):
        _store(target, self._everyones(source, count, data_type, handle)[root])

    def ncclAllGather(self, source, target, count, data_type, handle, stream):
        _store(target, self._everyones(source, count, data_type, handle))

    def ncclCommGetAsyncError(self, handle, status):
        pass

    def ncclCommAbort(self, handle):
        self.ended[handle] = "abort"

    def ncclCommDestroy(self, handle):
        self.ended[handle] = "destroy"


class _Memory(HostMemory):
    def __init__(self, *_, **__):
        pass

    def close(self):
        pass


def install(patch):
    """Returns the mock, and a function that gives a communicator's host arrays to the NCCL transport."""
    library = MockNccl()
    patch.setattr(nccl, "function", lambda name: getattr(library, name))
    patch.setattr(nccl, "bind", lambda name, *arguments: functools.partial(getattr(library, name), *arguments))
    patch.setattr(nccl, "version", lambda: (2, 30, 0))
    patch.setattr(nccl, "unique_id", lambda: np.random.default_rng().bytes(128))
    patch.setattr(nccl, "init_rank", library.init_rank)
    patch.setattr(transport, "call", lambda *_: None)
    progress = types.SimpleNamespace(place=lambda stream: True, is_ahead=lambda: False, close=lambda: None)
    patch.setattr(transport, "ProgressEvent", lambda gpu: progress)
    patch.setattr(transport, "StreamOrder", lambda gpu: mock.Mock(run=lambda stream, launch: launch(stream)))
    patch.setattr(transport, "GpuMemory", _Memory)
    patch.setattr(transport, "WINDOW_BYTES", host.WINDOW_BYTES)
    patch.setattr(transport.NcclTransport, "_kernel", host.HostTransport._kernel)
    patch.setattr(NUMPY, "current_handle", lambda gpu: 0)
    gpu = types.SimpleNamespace(index=None, current=nullcontext)

    def use_nccl(comm):
        membership = comm._membership
        local = membership.local and membership.local.transports[None]
        membership.transports[None] = transport.NcclTransport(
            membership.control, membership.transports[None].topology, local, gpu, False
        )

    return library, use_nccl
