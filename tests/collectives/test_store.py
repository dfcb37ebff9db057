"""`init(store=, rank=, size=)`, with ranks that are threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import allsum
from allsum.collectives.bootstrap import store as meeting
from tests.collectives.worlds import TIMEOUT_SECONDS


class DictStore(dict):
    """`get` gives None for a missing key."""

    set = dict.__setitem__


class RaisingStore(DictStore):
    get = dict.__getitem__


class BlockingStore(DictStore):
    def __init__(self):
        self.changed = threading.Condition()

    def set(self, key, value):
        with self.changed:
            self[key] = value
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            self.changed.wait_for(lambda: key in self, TIMEOUT_SECONDS)
            return self[key]


PLAIN = {"dict": DictStore, "raising": RaisingStore, "blocking": BlockingStore}


@pytest.fixture(params=[*PLAIN, "tcp", "file"])
def connect(request, tmp_path):
    """Gives a rank its handle on one store."""
    if request.param in PLAIN:
        store = PLAIN[request.param]()
        yield lambda: store
        for rank in range(3):  # ends the waits of a `get` that was given up
            store.set(f"allsum/rank/{rank}", b"")
        return
    from torch.distributed import FileStore, TCPStore

    if request.param == "file":
        keeper = FileStore(path := str(tmp_path / "store"))
        yield lambda: FileStore(path)
    else:
        keeper = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        yield lambda: TCPStore("127.0.0.1", keeper.port)


def on_threads(function, ranks):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


def join(store, rank, size=3, timeout=TIMEOUT_SECONDS, **options):
    return allsum.init(device="cpu", store=store, rank=rank, size=size, timeout=timeout, **options)


def total(comm):
    return comm.all_reduce(np.array([1, 10**comm.rank])).tolist()


def run_job(connect, size=3):
    def body(rank):
        with join(connect(), rank, size) as comm:
            return comm.rank, comm.size, comm.local_size, total(comm)

    assert on_threads(body, range(size)) == [(rank, size, size, [size, int("1" * size)]) for rank in range(size)]


def test_jobs_of_any_size_meet_among_the_keys_of_earlier_ones(connect):
    for size in (3, 3, 1, 2, 4):
        run_job(connect, size)


def test_two_communicators_from_one_store_are_apart(connect):
    def body(rank):
        with join(store := connect(), rank) as first, join(store, rank) as second:
            second.abort()
            return total(first)

    assert on_threads(body, range(3)) == [[3, 111]] * 3


@pytest.mark.parametrize("was_there_before", [False, True])
def test_a_missing_rank_is_named(connect, was_there_before):
    def body(rank):
        with pytest.raises(allsum.RankTimeoutError, match=r"rank 1 did not start within 0\.4 s") as caught:
            join(stores[rank], rank, timeout=0.4)
        return caught.value.ranks

    if was_there_before:
        run_job(connect)
    stores = {rank: connect() for rank in (0, 2)}
    assert on_threads(body, stores) == [[1], [1]]


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"store": None}, TypeError, "store is a NoneType"),
        ({"store": {}}, TypeError, "store is a dict; expected one with set and get"),
        ({"rank": None}, TypeError, "rank is"),
        ({"size": None}, TypeError, "size is"),
        ({"rank": 0.5}, TypeError, "rank is"),
        ({"rank": -1}, ValueError, "rank is -1 and size is 2"),
        ({"rank": 2}, ValueError, "rank is 2 and size is 2"),
        ({"size": 0}, ValueError, "size is 0"),
        ({"size": 1 << 40}, ValueError, "the limit is"),
        ({"mpi_comm": object()}, ValueError, "both given"),
        ({"transport": "pigeon"}, ValueError, "transport is 'pigeon'"),
    ],
)
def test_bad_arguments_are_refused_before_the_store_is_written(arguments, kind, text):
    with pytest.raises(kind, match=text):
        join(**{"store": (store := DictStore()), "rank": 0, "size": 2} | arguments)
    assert not store


def test_the_error_of_a_store_reaches_the_caller():
    with pytest.raises(ConnectionError, match="it is down"):
        join(mock.Mock(["set", "get"], **{"set.side_effect": ConnectionError("it is down")}), 0)


@pytest.fixture
def machine(monkeypatch):
    """Each thread sets the `name` of its pretend machine."""
    machine = threading.local()
    monkeypatch.setattr(meeting, "machine_identity", lambda: machine.name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return machine


def test_two_machines_go_through_gloo(connect, machine):
    def body(rank):
        machine.name = rank % 2
        with join(connect(), rank) as comm:
            return comm.local_rank, comm.local_size, comm.plan("all_reduce", np.ones(2)).transport, total(comm)

    assert on_threads(body, range(3)) == [(*place, "gloo", [3, 111]) for place in [(0, 2), (0, 1), (1, 2)]]


def test_shared_memory_is_refused_between_machines(machine):
    def body(rank):
        machine.name = rank
        with pytest.raises(ValueError, match="cannot leave a machine"):
            join(store, rank, 2, transport="shm")

    store = DictStore()
    on_threads(body, range(2))
