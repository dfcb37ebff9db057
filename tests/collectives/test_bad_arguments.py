"""A bad argument raises before any work, names itself, and leaves the communicator usable."""

import threading

import numpy as np
import pytest

import allsum
from allsum.collectives.control import base as control
from tests.collectives.expected import check_collective
from tests.collectives.helpers import put


def ones(shape=6, dtype="float32"):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def shifted(call):
    memory = ones(12)
    return call(memory[:6], memory[1:7])


def needs_gradient():
    import torch

    return torch.ones(6, requires_grad=True)


CASES = [
    (lambda comm: comm.all_reduce([1.0]), TypeError, "x is a list"),
    (lambda comm: comm.all_reduce(ones(dtype=object)), TypeError, "dtype of x"),
    (lambda comm: comm.all_reduce(ones(dtype=">f4")), TypeError, "x has dtype >f4"),
    (lambda comm: comm.all_reduce(needs_gradient()), ValueError, "x requires a gradient"),
    (lambda comm: comm.all_reduce(ones(), "mean"), ValueError, "op is 'mean'; expected one of sum"),
    (lambda comm: comm.all_reduce(ones(), ["sum"]), ValueError, r"op is \['sum'\]"),
    (lambda comm: comm.all_reduce(ones(), "band"), TypeError, "op is 'band' and x has dtype float32"),
    (lambda comm: comm.all_reduce(ones(dtype=bool), "avg"), TypeError, "op is 'avg' and x has dtype bool"),
    (lambda comm: comm.all_reduce(ones(dtype="complex64"), "max"), TypeError, "expected sum, avg"),
    (lambda comm: comm.all_reduce(ones(), algorithm="ring"), ValueError, "algorithm is 'ring'"),
    (lambda comm: comm.all_reduce(ones(), out=ones(5)), ValueError, r"out has shape \(5,\); expected \(6,\)"),
    (lambda comm: comm.all_reduce(ones(), out=ones(6, "int32")), TypeError, "out has dtype int32; expected float32"),
    (lambda comm: comm.all_reduce(ones(), out=read_only(ones())), ValueError, "out is read-only"),
    (
        lambda comm: comm.all_reduce(ones(), out=np.lib.stride_tricks.as_strided(ones(), (6,), (0,))),
        ValueError,
        "out has byte strides .* that repeat",
    ),
    (lambda comm: shifted(lambda x, out: comm.all_reduce(x, out=out)), ValueError, "out overlaps x"),
    (lambda comm: comm.all_reduce(x := ones((2, 2)), out=x.T), ValueError, "out overlaps x"),
    (lambda comm: comm.reduce(ones(), root=3), ValueError, "root is 3; expected a rank from 0 to 2"),
    (lambda comm: comm.broadcast(ones(), root=-1), ValueError, "root is -1"),
    (lambda comm: comm.gather(ones(), root="0"), TypeError, "root is '0'"),
    (lambda comm: comm.scatter(ones(7)), ValueError, "7 rows, which do not divide among 3 ranks"),
    (lambda comm: comm.scatter(None, root=comm.rank, out=ones()), ValueError, "x is None on the root"),
    (lambda comm: comm.reduce_scatter(ones(), counts=[1, 2, 2]), ValueError, "adds up to 5; expected the 6 rows"),
    (lambda comm: comm.all_gather(ones(), counts=[6, 6]), ValueError, "expected 3 counts"),
    (lambda comm: comm.all_gather(ones(), counts=[5, 5, 5]), ValueError, "is 5; expected the 6 rows"),
    (lambda comm: comm.all_to_all(ones(), send_counts=[7, -1, 0]), ValueError, "none negative"),
    (lambda comm: comm.all_to_all(ones(), send_counts=[2.0] * 3), TypeError, "send_counts is"),
    (lambda comm: comm.send(ones(), 3), ValueError, "dst is 3"),
    (lambda comm: comm.recv(read_only(ones()), 0), ValueError, "out is read-only"),
    (lambda comm: shifted(lambda x, out: comm.sendrecv(x, 0, out, 0)), ValueError, "two arrays overlap"),
    (lambda comm: comm.exchange([ones()], []), TypeError, r"sends\[0\] is a ndarray; expected a pair"),
    (lambda comm: comm.exchange([(ones(), 0)] * 257, []), ValueError, "257 arrays; the limit is 256"),
    (lambda comm: comm.broadcast_object(1, root=3), ValueError, "root is 3"),
    (lambda comm: comm.all_gather_object(threading.Lock()), TypeError, "obj is a lock that cannot be pickled"),
    (lambda comm: comm.empty(-1, "float32"), ValueError, r"shape is \(-1,\)"),
    (lambda comm: comm.empty(4, "float33"), TypeError, "dtype is 'float33'"),
    (lambda comm: comm.plan("barrier", ones()), ValueError, "name is 'barrier'"),
    (lambda comm: comm.split(0, key="a"), TypeError, "key is 'a'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[message for _, _, message in CASES])
def test_a_bad_argument_on_one_rank(worlds, call, kind, message):
    def check(comm):
        if comm.rank == 1:
            with pytest.raises(kind, match=message):
                call(comm)
        check_collective(comm, "all_reduce", 4)

    worlds["cpu-threads"].run(check)


def test_bad_gpu_arguments(gpu_world):
    def check(comm):
        x = put(comm, ones())
        with pytest.raises(ValueError, match="out is on cpu; expected cuda:0"):
            comm.all_reduce(x, out=ones())
        with pytest.raises(TypeError, match="stream is 'default'"):
            comm.all_reduce(x, out=x, stream="default")
        with allsum.init(device="cpu") as host, pytest.raises(ValueError, match="takes arrays on cpu"):
            host.all_reduce(x)
        check_collective(comm, "all_reduce", 4)

    gpu_world.run(check)


def test_an_object_past_the_limit(monkeypatch):
    monkeypatch.setattr(control, "MOST_OBJECT_BYTES", 1000)
    with allsum.init(device="cpu") as comm, pytest.raises(ValueError, match="the limit is 1 GiB"):
        comm.all_gather_object(bytes(1000))
