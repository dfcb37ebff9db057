"""Ranks that disagree all get the same error, and no output is written."""

import signal

import numpy as np
import pytest

from allsum import MismatchError
from tests.collectives.expected import NAMES, REDUCTIONS, ROOTED
from tests.collectives.helpers import Guarded, failure_of, get, headline, put


def disagree(world, calls, ranks=None):
    """Rank i makes `calls[i]`: a collective's name, its input's length and dtype, and its options."""

    def check(comm):
        name, count, dtype, options = calls[comm.rank]
        scale = {
            "all_gather": comm.size,
            "gather": comm.size,
            "reduce_scatter": 1 / comm.size,
            "scatter": 1 / comm.size,
        }
        x, out = Guarded(comm, count, dtype), Guarded(comm, round(count * scale.get(name, 1)), dtype)
        x.memory.fill(1)
        error = failure_of(comm, lambda: getattr(comm, name)(x.array, out=out.array, **options))
        assert out.is_untouched()
        return error

    errors = world.run(check, len(calls))
    assert {(type(error), str(error)) for error in errors} == {(MismatchError, str(errors[0]))}
    assert [error.ranks for error in errors] == [ranks or [len(calls) - 1]] * len(calls)
    return str(errors[0])


@pytest.mark.parametrize("counts", [(1024, 1022), (4, 4_000_000), (4_000_000, 4), (0, 8)], ids=str)
def test_counts(world, counts):
    text = disagree(world, [("all_reduce", count, "float32", {}) for count in counts])
    assert all(f" {count} × float32" in text for count in counts)


@pytest.mark.parametrize("name", NAMES[1:])
def test_counts_in_every_collective(threads, name):
    for usual, odd in ((12, 3_000_000), (3_000_000, 12), (0, 12)):
        text = disagree(threads, [(name, count, "float32", {}) for count in (usual, usual, odd)])
        assert f"{name}{' sum' * (name in REDUCTIONS)}, {odd} × float32" in text


@pytest.mark.parametrize("name", NAMES)
def test_dtypes(threads, name):
    text = disagree(threads, [(name, 24, dtype, {}) for dtype in ("float16", "bfloat16", "bfloat16")], ranks=[0])
    assert "24 × float16" in text
    assert "24 × bfloat16" in text


@pytest.mark.parametrize("name", REDUCTIONS)
def test_ops(threads, name):
    assert f"{name} max" in disagree(threads, [(name, 12, "float32", {"op": op}) for op in ("sum", "sum", "max")])


@pytest.mark.parametrize("name", ROOTED)
def test_roots(threads, name):
    assert "root 1" in disagree(threads, [(name, 12, "float32", {"root": root}) for root in (0, 0, 1)])


def test_forced_algorithms(threads):
    calls = [("all_reduce", 12, "float32", {"algorithm": name}) for name in ("packet", "packet", "staged")]
    assert "algorithm staged" in disagree(threads, calls)


def test_collectives(world):
    text = disagree(world, [(name, 12, "float32", {}) for name in ("all_reduce", "broadcast", "all_reduce")], ranks=[1])
    assert "  ranks 0, 2: all_reduce sum, 12 × float32\n  rank 1:     broadcast, 12 × float32, root 0\n" in text


def outcomes(world, call, ranks=3):
    errors = world.run(lambda comm: failure_of(comm, lambda: call(comm)), ranks)
    assert {type(error) for error in errors} == {MismatchError}
    return errors


def test_a_barrier_against_an_all_reduce(world):
    def call(comm):
        comm.set_timeout(1e6)  # a deadline would find it too
        comm.barrier() if comm.rank == 1 else comm.all_reduce(put(comm, np.ones(4, "float32")))

    for error in outcomes(world, call):
        assert error.ranks == [1]
        assert "barrier" in str(error)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather_object"])
def test_a_call_in_a_signal_handler_pairs_only_with_its_like(cpu_world, name):
    def check(comm):
        outcomes = []

        def handler(*_):
            try:
                outcomes.append(len(getattr(comm, name)(np.ones(3))))
            except MismatchError as error:
                outcomes.append((error.ranks, "in a signal handler" in str(error)))

        previous = signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1) if comm.rank == 1 else handler()
        signal.signal(signal.SIGUSR1, previous)
        return outcomes

    assert cpu_world.run(check) == [[3, ([1], True)]] * 3


def test_a_host_array_against_a_gpu_array(gpu_world):
    def call(comm):
        comm.all_reduce(np.ones(4, "float32") if comm.rank == 2 else put(comm, np.ones(4, "float32")))

    assert "on the CPU" in str(outcomes(gpu_world, call)[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_against_its_transpose(threads, name):
    def call(comm):
        x = put(comm, np.ones((3, 6), "float32"))
        getattr(comm, name)(x.T if comm.rank == 2 else x)

    for error in outcomes(threads, call):
        assert error.ranks == [2]
        assert "(3, 6) × float32" in str(error)
        assert "(6, 3) × float32" in str(error)


def test_rows_of_two_widths_in_calls_with_counts(threads):
    def rows(comm):
        return put(comm, np.ones((6, 2, 3) if comm.rank else (6, 3, 2), "float32"))

    for call in (
        lambda comm: comm.all_to_all(rows(comm), send_counts=[2] * 3, recv_counts=[2] * 3),
        lambda comm: comm.reduce_scatter(rows(comm), counts=[1, 2, 3]),
    ):
        assert [error.ranks for error in outcomes(threads, call)] == [[0]] * 3


@pytest.mark.parametrize("rows", [2, 600], ids=["fused", "two calls"])
@pytest.mark.parametrize("difference", ["eps 0.5", "weight of float32", "all_reduce sum"])
def test_all_that_decides_a_fused_norm(threads, rows, difference):
    def call(comm):
        odd = difference if comm.rank == 2 else None
        x = put(comm, np.ones((rows, 1024), "float16"))
        weight = put(comm, np.ones(1024, "float32" if odd == "weight of float32" else "float16"))
        if odd == "all_reduce sum":
            return comm.all_reduce(x)
        comm.all_reduce_rms_norm(x, x.copy(), weight, 0.5 if odd == "eps 0.5" else 1e-6)

    for error in outcomes(threads, call):
        assert error.ranks == [2]
        assert difference in str(error)


def test_a_message_needs_only_the_same_count_and_dtype(world):
    def check(comm):
        x, out = put(comm, np.arange(6, dtype="complex128").reshape(2, 3)), put(comm, np.zeros((3, 2), "complex128"))
        return get(comm.sendrecv(x, 1 - comm.rank, out, 1 - comm.rank)).ravel().tolist()

    assert world.run(check, ranks=2) == [list(range(6))] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.all_gather_object(1) if comm.rank == 2 else comm.barrier(),
        lambda comm: comm.broadcast_object(1, root=comm.rank // 2),
        lambda comm: comm.empty(8 + comm.rank // 2, "float32"),
        lambda comm: comm.all_gather(np.ones(1 + comm.rank // 2), counts=[2, 0, 2] if comm.rank == 2 else [1, 1, 2]),
        lambda comm: comm.all_gather(np.zeros(2, "datetime64[ms]" if comm.rank == 2 else "datetime64[s]")),
        lambda comm: comm.empty((2, 3) if comm.rank == 2 else (3, 2), "float32"),
        lambda comm: comm.empty(1, [("a" * 300 + str(comm.rank // 2), "float32")]),
        lambda comm: comm.all_reduce(np.ones((1,) * 20 + ((2, 3) if comm.rank == 2 else (3, 2)))),
    ],
    ids=["object collectives", "object roots", "empty", "counts", "opaque dtypes", "shapes", "long names", "many axes"],
)
def test_other_disagreements(cpu_world, call):
    assert [error.ranks for error in outcomes(cpu_world, call)] == [[2]] * 3


def test_all_to_all_counts(world):
    def check(comm):
        recv_counts = [4, 8, 4] if comm.rank == 2 else [4, 4, 4]
        x, out = put(comm, np.ones(12, "float32")), Guarded(comm, sum(recv_counts), "float32")
        error = failure_of(
            comm, lambda: comm.all_to_all(x, send_counts=[4] * 3, recv_counts=recv_counts, out=out.array)
        )
        return type(error), error.ranks, headline(error), out.is_untouched()

    text = "rank 1 sends 16 bytes in all_to_all to rank 2, which expects 32 bytes"
    assert world.run(check) == [(MismatchError, [1, 2], text, True)] * 3


@pytest.mark.parametrize(("count", "dtype"), [(4_000_000, "float32"), (8, "int32")])
def test_a_recv_that_differs_from_its_send(world, count, dtype):
    def check(comm):
        if comm.rank == 0:
            return comm.send(put(comm, np.ones(8, "float32")), 1)
        out = Guarded(comm, count, dtype)
        return failure_of(comm, lambda: comm.recv(out.array, 0)), out.is_untouched()

    error, untouched = world.run(check, ranks=2)[1]
    assert (type(error), untouched) == (MismatchError, True)
    assert headline(error) == f"rank 0 sends 8 × float32 to rank 1, which expects {count} × {dtype}"


def test_a_failed_communicator_refuses_everything_but_shrink_and_close(world):
    def check(comm):
        x = put(comm, np.ones(256, "float32"))
        plan = comm.plan("all_reduce", x)
        failure_of(comm, lambda: comm.all_reduce(x[: 4 + 4 * comm.rank]))
        for call in (plan, comm.barrier, comm.synchronize, lambda: comm.empty(1, "int8"), lambda: comm.send(x, 0)):
            with pytest.raises(MismatchError):
                call()
        with comm.shrink() as again:
            return again.size, float(again.all_reduce(x)[0])

    assert world.run(check) == [(3, 3.0)] * 3
