"""A rank's side of `allsum run --trace`: it makes the memory of launch/trace_rings.py, and hands it to the launcher."""

import contextlib
import ctypes
import functools
import json
import mmap
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from allsum.collectives.health import history
from allsum.collectives.health.gpu_words import WORD_BYTES, WORDS, GpuWords
from allsum.collectives.health.state import State
from allsum.collectives.health.wording import name_ranks
from allsum.errors import AllsumError
from allsum.launch import trace_rings
from allsum.launch.trace_rings import ADDRESS_VARIABLE, LENGTH, Label
from allsum.runtime.compiler import KernelSource
from allsum.runtime.devices import Gpu, call, driver
from allsum.runtime.launch import Launch, load_kernel
from allsum.runtime.ordering import new_stream

STAMP_CALL, PROBE_CLOCK = (
    KernelSource("collectives/health/stamps.cuh", f"allsum::collectives::{name}")
    for name in ("stamp_call", "probe_clock")
)

_PROBE_SECONDS = 0.1
_FIRST_PROBES = 8
_TRACE = struct.Struct("PQQQ")  # of parameters.cuh. The rest of its `GpuWords` serves `stamp_call`
_MOST_NAMED = 8  # members, in the name of a group

_kept: list[mmap.mmap] = []  # for graphs, which may outlive their communicators


def trace(state: State, gpu: Gpu | None, closers: contextlib.ExitStack) -> None:
    """Does nothing unless a launcher is writing a trace."""
    if not (address := os.environ.get(ADDRESS_VARIABLE)):
        return
    connection = closers.enter_context(socket.socket(socket.AF_UNIX))
    try:
        connection.connect(f"\0{address}")
    except OSError:  # its writer has ended, and has said why
        return
    file = closers.enter_context(open(os.memfd_create("allsum-trace"), "r+b", buffering=0))  # noqa: SIM115
    file.seek(trace_rings.LINES_AT)
    file.write(_line([state.job.rank, state.members, _name_of(state.members)]))
    memory = mmap.mmap(file.fileno(), trace_rings.LINES_AT, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    closers.callback(lambda: _kept.append(memory) if state.has_captured() else memory.close())
    start, labels = ctypes.addressof(ctypes.c_char.from_buffer(memory)), dict[Label, int]()

    def number_of(fields: tuple[str, str | None, str, history.Site | None]) -> int:
        operation, algorithm, transport, site = fields
        label = Label(operation, algorithm or "", transport, history.file_and_line(site) if site else "")
        with state.job.lock:
            if label not in labels:
                file.write(_line(label))
                labels[label] = len(labels)
            return labels[label]

    on_gpu = _GpuTrace(state, gpu, start, closers).address if gpu else 0
    with contextlib.suppress(OSError):
        socket.send_fds(connection, [b"\0"], [file.fileno()], socket.MSG_NOSIGNAL)
    state.set_tracer(start + trace_rings.NOTES_AT, LENGTH, on_gpu, number_of)
    closers.callback(state.set_tracer)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _name_of(members: tuple[int, ...]) -> str:
    if len(members) <= _MOST_NAMED:
        return name_ranks(members)
    return f"{len(members)} ranks: {members[0]}, {members[1]}, ... {members[-1]}"


class _GpuTrace:
    """Lets kernels write the header and the timings, and keeps the GPU's clock in step with the host's."""

    def __init__(self, state: State, gpu: Gpu, start: int, closers: contextlib.ExitStack) -> None:
        self._state, self._gpu, self._start, self._words = state, gpu, start, GpuWords(gpu)
        self._stamp = Launch(load_kernel(STAMP_CALL, gpu), "PPQ", 1, 1)
        self._launch_probe = Launch(load_kernel(PROBE_CLOCK, gpu), "PQ", 1, 1)
        self.address = self._words.address
        with gpu.current():
            call("cuMemHostRegister", start, trace_rings.NOTES_AT, driver().CU_MEMHOSTREGISTER_DEVICEMAP)
            self._mapped, self._stream = int(call("cuMemHostGetDevicePointer", start, 0)), new_stream()
            self._words.write(_TRACE.pack(self._mapped + trace_rings.TIMINGS_AT, LENGTH - 1, 0, 0))
            for _ in range(_FIRST_PROBES):
                self._probe()
                call("cuStreamSynchronize", self._stream)
        self._is_closing = threading.Event()
        self._prober = threading.Thread(target=self._keep_probing, name="allsum-trace", daemon=True)
        self._prober.start()
        state.with_stamps = lambda run: functools.partial(self._between_stamps, run)
        closers.callback(self._close)

    def _between_stamps(self, run: Callable[[Any], object], stream: int) -> None:
        serial = self._state.serial()
        count = self.address + _TRACE.size + serial % (WORDS - _TRACE.size // WORD_BYTES) * WORD_BYTES
        self._stamp(stream, self.address, count, serial)
        run(stream)
        self._stamp(stream, self.address, count, 0)

    def _probe(self) -> None:
        self._probed_at_ns = time.monotonic_ns()
        self._launch_probe(self._stream, self._mapped, self._probed_at_ns)

    def _keep_probing(self) -> None:
        """One at a time, so that a GPU that is stuck does not fill a queue."""
        with contextlib.suppress(AllsumError):
            while not self._is_closing.wait(_PROBE_SECONDS):
                if (
                    trace_rings.CLOCK.unpack(ctypes.string_at(self._start, trace_rings.CLOCK.size))[1]
                    == self._probed_at_ns
                ):
                    self._probe()

    def _close(self) -> None:
        self._is_closing.set()
        self._prober.join()
        self._state.with_stamps = None
        with contextlib.suppress(AllsumError), self._gpu.current():
            call("cuStreamSynchronize", self._stream)
            call("cuStreamDestroy", self._stream)
            if not self._state.has_captured():
                call("cuMemHostUnregister", self._start)
                self._words.close()
