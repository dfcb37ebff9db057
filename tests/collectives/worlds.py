"""Ranks that outlive a test, so that the suite pays once for starting processes and CUDA."""

import contextlib
import dataclasses
import os
import random
import signal
import socket
import struct
import threading
import time
import traceback
from multiprocessing.connection import Client, Listener
from unittest import mock

import cloudpickle

import allsum
from allsum.bench.collectives.patterns import DELAY
from allsum.collectives.transports.group_launch import BoundKernel
from allsum.runtime.launch import Launch, load_kernel
from tests.collectives.helpers import transport_of

TIMEOUT_SECONDS = 90  # ranks wait while one of them compiles
BACKENDS = {
    "cpu-processes": {"device": "cpu", "threads": False},
    "cpu-threads": {"device": "cpu", "threads": True},
    "gpu-threads": {"device": "cuda", "threads": True},
    "gpu-processes": {"device": "cuda", "threads": False},
}


# These borrow the ranks of another.
THROUGH_HOST = {"gpu-host-threads": "gpu-threads", "gpu-host-processes": "gpu-processes"}


def queues_for(backend):
    """A GPU has only so many hardware queues, and a process rank needs few."""
    return mock.patch.dict(os.environ, {} if BACKENDS[backend]["threads"] else {"CUDA_DEVICE_MAX_CONNECTIONS": "4"})


def _serve(world, address):
    with Client(address, authkey=address.encode()) as pipe:
        pipe.send((world.rank, os.getpid()))
        while task := pipe.recv_bytes():
            function, size = cloudpickle.loads(task)
            comm = world.split(0 if world.rank < size else None)  # a fresh one, since tests break theirs
            if comm is None:
                continue
            try:
                with comm:
                    reply = function(comm), None
            except BaseException:  # pytest's own failures are not Exceptions
                reply = None, f"on rank {world.rank}: {traceback.format_exc()}"
            pipe.send_bytes(cloudpickle.dumps(reply))


class Pool:
    def __init__(self, backend, size):
        address = f"\0allsum-test-{os.urandom(16).hex()}"
        options = {"args": (address,), "timeout": TIMEOUT_SECONDS, **BACKENDS[backend]}
        with queues_for(backend), Listener(address, backlog=size, authkey=address.encode()) as listener:
            listener._listener._socket.settimeout(TIMEOUT_SECONDS)

            def serve():
                try:
                    allsum.spawn(_serve, size, **options)
                except BaseException:
                    traceback.print_exc()
                    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
                        caller.connect(address)  # ends the wait for ranks that never started

            self.thread = threading.Thread(target=serve, daemon=True)
            self.thread.start()
            pipes = [listener.accept() for _ in range(size)]
        ranks = dict(sorted((pipe.recv(), pipe) for pipe in pipes))
        self.pipes, self._pids = list(ranks.values()), {pid for _, pid in ranks} - {os.getpid()}
        self.busy = False

    def run(self, function, size):
        self.busy = True
        task = cloudpickle.dumps((function, size))
        for pipe in self.pipes:
            pipe.send_bytes(task)
        replies = []
        for rank, pipe in enumerate(self.pipes[:size]):
            assert pipe.poll(2 * TIMEOUT_SECONDS), f"rank {rank} did not finish"
            replies.append(cloudpickle.loads(pipe.recv_bytes()))
        self.busy = False
        failures = [failure for _, failure in replies if failure]
        assert not failures, min(failures, key=lambda failure: "RankLostError" in failure)
        return [value for value, _ in replies]

    def close(self):
        if self.busy:  # a test has hung, and its ranks could spin for the rest of the suite
            for pid in self._pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return
        for pipe in self.pipes:
            pipe.send_bytes(b"")
        self.thread.join(TIMEOUT_SECONDS)


class World:
    """One back end. `run` calls a function on each rank, with a new communicator, and returns the results."""

    def __init__(self, backend):
        self.backend = backend
        self.on_gpu = backend.startswith("gpu")
        self.transport = "ipc" if self.on_gpu else "shm"
        self._pool = None

    def __getstate__(self):
        """So that a rank's function may ask what kind of world it is in."""
        return vars(self) | {"_pool": None}

    def run(self, function, ranks=3):
        if self._pool and (self._pool.busy or len(self._pool.pipes) < ranks):
            self.close()
        self._pool = self._pool or Pool(self.backend, max(ranks, 3))
        return self._pool.run(function, ranks)

    def spawn(self, function, ranks=3, timeout=TIMEOUT_SECONDS):
        """On new ranks, for tests that kill them or need a short timeout."""
        with queues_for(self.backend):
            return allsum.spawn(function, ranks, timeout=timeout, **BACKENDS[self.backend])

    def close(self):
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


class HostWorld:
    """The ranks of a GPU world, with transport "host". Each is often late by a random time."""

    on_gpu, transport = True, "host"

    def __init__(self, lender):
        self._lender, self.backend = lender, lender.backend

    def run(self, function, ranks=3):
        def on_host(parent):
            parent._membership.group = dataclasses.replace(parent._membership.group, transport="host")
            with parent.split(0) as comm:
                return function(_with_delays(comm))

        return self._lender.run(on_host, ranks)

    def spawn(self, function, ranks=3, timeout=TIMEOUT_SECONDS):
        with mock.patch.dict(os.environ, ALLSUM_TRANSPORT="host"):
            return self._lender.spawn(lambda comm: function(_with_delays(comm)), ranks, timeout)

    def close(self):
        pass


def _with_delays(comm):
    """A kernel that idles goes before half of this rank's. A sleep would do nothing: one thread launches for all."""
    transport, choose = transport_of(comm), random.Random(comm.rank)
    idle = Launch(load_kernel(DELAY, transport.memory.gpu), "8s", 1, 1)
    group = transport._group

    def late(part):
        wait = BoundKernel(idle, 1, struct.pack("q", choose.randrange(200)))
        return part._replace(kernels=[wait, *part.kernels]) if choose.random() < 0.5 else part

    if group:
        together = group.launch
        group.launch = lambda parts, *rest: together(list(map(late, parts)), *rest)
    else:
        run = comm._run
        comm._run = lambda *arguments: (choose.random() < 0.5 and time.sleep(choose.random() / 1000), run(*arguments))[
            1
        ]
    return comm
