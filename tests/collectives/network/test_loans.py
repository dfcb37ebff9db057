"""Engines use the arrays of `Communicator.empty` where they are, and cannot reach them once a call has raised."""

import time

import numpy as np
import pytest

from allsum import MismatchError, RankTimeoutError
from allsum.collectives.network import staging
from allsum.collectives.network.engines.base import Tag
from allsum.collectives.network.transport import header_of
from allsum.collectives.requests import Transfer
from allsum.runtime.arrays import view
from tests.collectives.expected import NAMES, check_collective, expected_result
from tests.collectives.helpers import Guarded, assert_same_bits, failure_of, inputs_of
from tests.collectives.network.worlds import on_machines
from tests.collectives.test_resources import usage

COUNT = 1 << 18


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_collective_has_the_reference_bits(cpu_world, ranks):
    def check(comm):
        for name in NAMES:
            for share, root in ((400_000, 0), (30_001, comm.size - 1)):
                check_collective(comm, name, share, root=root, shared=True)
        for name in ("all_reduce", "all_to_all", "broadcast"):
            inputs = inputs_of(comm, 600_000)
            x = Guarded.holding(comm, inputs[comm.rank], shared=True)
            getattr(comm, name)(x.array, out=x.array)
            assert_same_bits(x.read(), expected_result(name, inputs, comm.rank))

    cpu_world.run(check, ranks)


@pytest.mark.parametrize(("name", "copied"), [("sendrecv", 0), ("all_reduce", 0.5), ("all_to_all", 1)])
def test_only_a_ranks_own_piece_is_copied(cpu_world, name, copied):
    def check(comm):
        def copies(array, pieces, *rest):
            counts.extend(piece.span.nbytes for piece in pieces)
            return plain(array, pieces, *rest)

        inputs, peer, counts, plain = inputs_of(comm, 10 * COUNT), 1 - comm.rank, [], staging.copies
        x, out = (
            Guarded.holding(comm, inputs[comm.rank], shared=True),
            Guarded(comm, 10 * COUNT, "float32", shared=True),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(staging, "copies", copies)
            if name == "sendrecv":
                assert_same_bits(comm.sendrecv(x.array, peer, out.array, peer), inputs[peer])
            else:
                assert_same_bits(getattr(comm, name)(x.array, out=out.array), expected_result(name, inputs, comm.rank))
        return sum(counts) / x.array.nbytes

    assert cpu_world.run(check, ranks=2) == [pytest.approx(copied, abs=0.001)] * 2


@pytest.mark.parametrize("late", ["sender", "receiver"])
def test_a_transfer_that_ends_after_its_call_has_raised_never_touches_the_array(engine_worlds, late):
    """The late rank stops between the signature and the bytes, as one does that is frozen there."""

    def check(parent):
        with on_machines(parent, "ab", "gloo") as comm:
            x, group = comm.empty(COUNT, "float32"), comm._control.group
            x[:] = comm.rank + 1
            if comm.rank == 0:
                comm.set_timeout(0.5)
                error = failure_of(comm, lambda: comm.recv(x, 1) if late == "sender" else comm.send(x, 1))
                x[:] = 7
                parent.barrier()
                parent.barrier()
                time.sleep(0.2)
                return type(error), np.unique(x).tolist()

            def transfer(buffer):
                ends = [(group.send if late == "sender" else group.receive)(0, buffer, Tag.MESSAGE)]
                assert group.engine.start(*((ends, []) if late == "sender" else ([], ends))).wait(30)

            transfer(header_of(Transfer(view(x, "x"), 0, True)))
            parent.barrier()
            transfer(x.view(np.uint8))
            parent.barrier()
            return np.unique(x).tolist()

    results = engine_worlds["gloo-machines"].run(check, ranks=2)
    assert results == [(RankTimeoutError, [7]), [2 if late == "sender" else 1]]


def test_a_mismatch_of_equal_lengths_writes_nothing(cpu_world):
    def check(comm):
        x, out = comm.empty(COUNT, "float32"), Guarded(comm, COUNT, "float32", shared=True)
        arrays = [array.view(["float32", "int32"][comm.rank]) for array in (x, out.array)]
        error = failure_of(comm, lambda: comm.all_to_all(arrays[0], out=arrays[1]))
        time.sleep(0.1)
        return type(error), out.is_untouched()

    assert cpu_world.run(check, ranks=2) == [(MismatchError, True)] * 2


def test_a_dropped_array_leaves_no_mapping_and_its_address_may_serve_any_other(cpu_world):
    def check(comm):
        def cycle(make):
            (x := make(16 * COUNT, "float32"))[:] = comm.rank + 1
            assert (comm.all_reduce(x, out=x) == 3).all()
            return {kind: usage()[0][kind] for kind in ("descriptors", "mappings")}

        before = cycle(np.empty)
        for _ in range(3):
            assert cycle(comm.empty) == before | {"mappings": before["mappings"] + 2}
            assert cycle(np.empty) == before

    cpu_world.run(check, ranks=2)
