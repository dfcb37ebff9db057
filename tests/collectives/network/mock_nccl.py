"""NCCL and a GPU for thread ranks with host arrays, so that the NCCL transport's own logic runs anywhere.

As in NCCL's non-blocking mode, a call answers ncclInProgress and goes on in a thread. Its data has moved once the
status is success again. Kernels run in their CPU form.
"""

import collections
import ctypes
import functools
import itertools
import queue
import threading
import types
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from allsum.collectives.memory.host import HostMemory
from allsum.collectives.network import gate, host, progress, replays
from allsum.collectives.network import nccl as transport
from allsum.collectives.network.schedule import Inside, Windows
from allsum.errors import AllsumError
from allsum.runtime import nccl
from allsum.runtime.libraries import NUMPY

INVALID_USAGE, REMOTE_ERROR = 5, 6

_NAMES = {code: name for name, code in nccl.DATA_TYPES.items()}
_UFUNCS = {nccl.OPS["sum"]: np.add, nccl.OPS["max"]: np.maximum}


def _array(address, count, data_type):
    dtype = np.dtype(_NAMES[data_type])
    return np.frombuffer(ctypes.string_at(address, count * dtype.itemsize), dtype)


def _store(address, values):
    ctypes.memmove(address, values.tobytes(), values.nbytes)


def _in_progress(method):
    """For the functions whose last arguments are the communicator and the stream."""

    def start(self, *arguments):
        return self._start(arguments[-2], lambda: method(self, *arguments))

    return start


class MockNccl:
    def __init__(self):
        self.ranks = [None]  # by handle
        self.ended = {}  # by handle: the function that ended it
        self.before_work = lambda rank: None  # in each call's thread. It may return a status to fail with
        self._links = collections.defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()
        self._thread = threading.local()

    def init_rank(self, identity, size, rank, blocking):
        assert not blocking
        with self._lock:
            self.ranks.append(types.SimpleNamespace(identity=identity, size=size, rank=rank, status=0, calls=0))
            handle = len(self.ranks) - 1
        self._start(handle, lambda: self._everyones(0, 0, nccl.DATA_TYPES["uint8"], handle))
        return handle

    def _start(self, handle, work):
        def run():
            status = INVALID_USAGE
            try:
                with suppress(AllsumError):
                    if not (failure := self.before_work(place.rank)):
                        work()
                    status = failure or 0
            finally:
                place.status = status

        place = self.ranks[handle]
        place.calls += 1
        assert handle not in self.ended, "the communicator has been freed"
        assert place.status != nccl.IN_PROGRESS, "the previous call is still in progress"
        if place.status:
            raise AllsumError(f"NCCL has failed with status {place.status}")
        if _capture.graph is not None:
            return _capture.graph.append(work)
        place.status, place.thread = nccl.IN_PROGRESS, threading.Thread(target=run, daemon=True)
        place.thread.start()
        return nccl.IN_PROGRESS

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
        self._thread.sends, self._thread.recvs = [], []

    def ncclGroupEnd(self):
        def work():
            for address, count, data_type, peer, handle in sends:
                self._link(handle, self.ranks[handle].rank, peer).put(_array(address, count, data_type))
            for address, count, _, peer, handle in recvs:
                values = self._take(handle, peer)
                assert values.size == count, "NCCL needs both ends to have one length"
                _store(address, values)

        sends, recvs = self._thread.sends, self._thread.recvs
        return self._start((sends or recvs)[0][-1], work) if sends or recvs else 0

    def ncclSend(self, *arguments):
        self._thread.sends.append(arguments[:-1])

    def ncclRecv(self, *arguments):
        self._thread.recvs.append(arguments[:-1])

    def ncclAllReduce(self, source, target, count, data_type, op, handle, stream):
        return self.ncclReduce(source, target, count, data_type, op, self.ranks[handle].rank, handle, stream)

    @_in_progress
    def ncclReduce(self, source, target, count, data_type, op, root, handle, stream):
        inputs = self._everyones(source, count, data_type, handle)
        if root == self.ranks[handle].rank:
            _store(target, _UFUNCS[op].reduce(inputs, dtype=inputs.dtype))

    @_in_progress
    def ncclReduceScatter(self, source, target, count, data_type, op, handle, stream):
        place = self.ranks[handle]
        inputs = self._everyones(source, count * place.size, data_type, handle)
        _store(target, _UFUNCS[op].reduce(inputs, dtype=inputs.dtype)[count * place.rank :][:count])

    @_in_progress
    def ncclBroadcast(self, source, target, count, data_type, root, handle, stream):
        _store(target, self._everyones(source, count, data_type, handle)[root])

    @_in_progress
    def ncclAllGather(self, source, target, count, data_type, handle, stream):
        _store(target, self._everyones(source, count, data_type, handle))

    def ncclCommGetAsyncError(self, handle, status):
        assert handle not in self.ended, "the communicator has been freed"
        self.ranks[handle].thread.join(0.0001)  # lends it the GIL
        status._obj.value = self.ranks[handle].status

    def ncclCommAbort(self, handle):
        self.ended[handle] = "abort"
        self.ranks[handle].thread.join()

    def ncclCommDestroy(self, handle):
        assert not self.ranks[handle].status
        self.ended[handle] = "destroy"


class Graph(list):
    """Captured kernels and calls of NCCL's."""

    _ids = itertools.count()

    def __init__(self):
        self.id = next(self._ids)

    def launch(self):
        for work in self:
            with suppress(AllsumError):  # NCCL was aborted
                work()


class _Capture(threading.local):
    graph = None


_capture = _Capture()


@contextmanager
def capturing():
    """This thread's calls go into a graph."""
    _capture.graph = Graph()
    yield _capture.graph
    _capture.graph = None


def _is_capturing(stream):
    return _capture.graph is not None


def _capturable(make_step):
    def make(*arguments):
        step = make_step(*arguments)
        return lambda stream: _capture.graph.append(lambda: step(None)) if _is_capturing(stream) else step(None)

    return make


class MockOrder:
    """Eager work is done at once. For a replay that stalls, a test says when it begins and ends."""

    def __init__(self, gpu, prologue):
        self._prologue, self.pending = prologue, False

    def run(self, stream, launch):
        if _is_capturing(stream):
            self._graph = []
            self._prologue(self._graph)
        launch(stream)

    def begin_replay(self):
        self.pending = True
        for kernel in self._graph:
            kernel()

    def is_pending(self):
        return self.pending

    def wait(self):
        pass

    def close(self):
        pass


def _capture_mark(graph, address, value):
    graph.append(lambda: _store(address, np.uint64(value)))


def _page(gpu, nbytes):
    words = np.zeros(nbytes, "uint8")
    return types.SimpleNamespace(address=words.ctypes.data, owner=words, keep_until_exit=lambda: None)


class _Memory(HostMemory):
    def __init__(self, *_, **__):
        pass

    def zero(self, mapping):
        ctypes.memset(mapping.address, 0, mapping.nbytes)

    def close(self):
        pass


class _Streams:
    """Work on another stream is put off until it is joined, which is as late as a GPU may run it."""

    def __init__(self, gpu):
        self._forked, self.fragments, self.graphs = [], 0, 0

    def fork(self, enqueue, stream):
        assert not self._forked
        self._forked.append(enqueue)

    def join(self, stream):
        self._forked.pop()(stream)

    def capture(self, enqueue):
        self.fragments += 1
        with capturing() as fragment:
            enqueue(0)
        return lambda stream: _capture.graph.extend(fragment)

    def record(self, enqueue):
        self.graphs += 1
        with capturing() as graph:
            enqueue(0)
        return lambda stream: graph.launch()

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
    patch.setattr(nccl, "describe_status", lambda status: f"status {status}")
    patch.setattr(progress, "StreamOrder", MockOrder)
    for module in (progress, replays, transport):
        patch.setattr(module, "is_capturing", _is_capturing)
    patch.setattr(transport, "capture_id", lambda stream: _capture.graph.id)
    patch.setattr(progress, "pinned_page", _page)
    patch.setattr(progress, "load_kernel", lambda *_: None)
    patch.setattr(progress, "Launch", lambda *_: _capture_mark)
    patch.setattr(transport, "GpuMemory", _Memory)
    patch.setattr(transport, "Streams", _Streams)
    patch.setattr(gate, "pinned_page", _page)
    patch.setattr(transport, "WINDOWS", Windows(128 << 10, 1 << 20, 8 << 10))
    patch.setattr(transport.NcclTransport, "_kernel", _capturable(host.HostTransport._kernel))
    patch.setattr(transport.NcclTransport, "_local_hop", _capturable(host.HostTransport._local_hop))
    patch.setattr(NUMPY, "current_handle", lambda gpu: 0)
    gpu = types.SimpleNamespace(index=None, current=nullcontext)

    def use_nccl(comm):
        membership = comm._membership
        local = membership.local and membership.local.transports[None]
        membership.transports[None] = transport.NcclTransport(
            membership.control, membership.transports[None].scheduler.topology, local, Inside.KERNELS, gpu, False
        )

    return library, use_nccl
