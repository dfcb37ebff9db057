import numpy as np
import pytest

from allsum.bench.collectives.patterns import DELAY
from allsum.runtime.launch import load_kernel
from allsum.validation import rank_input
from tests.collectives.helpers import Guarded, assert_same_bits, put, transport_of


def message(sender, count, seed=0):
    return rank_input(sender, count, "float32", seed)


def test_messages_between_two_ranks_keep_their_order(world):
    def check(comm):
        for seed, count in enumerate((4, 0, 1_000_001, 7, 4, 4, 4)):
            if comm.rank == 2:
                comm.send(put(comm, message(2, count, seed)), 0)
            elif comm.rank == 0:
                out = Guarded(comm, count, "float32")
                assert comm.recv(out.array, 2) is out.array
                assert_same_bits(out.read(), message(2, count, seed))

    world.run(check)


def test_a_ring_exchanges_64_mib_in_both_directions(world):
    def check(comm):
        count, neighbours = 16 << 20, [(comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size]
        sends = [(put(comm, message(comm.rank, count, seed=peer)), peer) for peer in neighbours]
        recvs = [(np.zeros_like(sends[0][0]), peer) for peer in neighbours]
        comm.exchange(sends, recvs)
        for out, peer in recvs:
            assert_same_bits(out, message(peer, count, seed=comm.rank))

    world.run(check)


def test_an_exchange_progresses_in_whatever_order_its_peers_answer(world):
    def check(comm):
        count = 5 << 20  # more than the slots hold, so a send needs its recv
        x, out = put(comm, message(comm.rank, count)), Guarded(comm, count, "float32")
        if comm.rank == 0:
            comm.exchange([(x, 1), (x, 2)], [])
            return
        if comm.rank == 1:
            comm.recv(out.array, 2)
        comm.recv(out.array, 0)
        if comm.rank == 2:
            comm.send(x, 1)
        assert_same_bits(out.read(), message(0, count))

    world.run(check)


@pytest.mark.parametrize("shift", [0, 1], ids=["to itself", "to the next rank"])
def test_one_exchange_may_hold_several_strided_messages_for_one_peer(threads, shift):
    def check(comm):
        target, source = (comm.rank + shift) % comm.size, (comm.rank - shift) % comm.size
        counts = (300_000, 5, 0, 64)
        sends = [(put(comm, message(comm.rank, count, count))[::-1], target) for count in counts]
        outs = [Guarded(comm, count, "float32") for count in counts]
        comm.exchange(sends, [(out.array, source) for out in outs])
        for count, out in zip(counts, outs, strict=True):
            assert_same_bits(out.read(), message(source, count, count)[::-1])

    threads.run(check)


def test_a_planned_sendrecv_between_collectives(world):
    def check(comm):
        x, out = (put(comm, np.full(256, comm.rank, "float32")) for _ in range(2))
        shift = comm.plan("sendrecv", x, (comm.rank + 1) % comm.size, out, (comm.rank - 1) % comm.size)
        for _ in range(4):
            x[...] = shift()
            assert float(comm.all_reduce(x)[0]) == 3
        return float(x[0])

    assert world.run(check) == [2, 0, 1]


@pytest.mark.gpus(1)
def test_thread_ranks_exchange_while_another_loads_kernels(worlds):
    """A load waits for the kernels that run, and so must not start between the launches of a send and its recv."""

    def check(comm):
        x, gpu = put(comm, np.ones(4, "float32")), transport_of(comm).memory.gpu
        comm.set_timeout(10)
        for _ in range(300):
            if comm.rank == 2:
                load_kernel.__wrapped__(DELAY, gpu)
            else:
                comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
        comm.synchronize()

    worlds["gpu-threads"].run(check)
