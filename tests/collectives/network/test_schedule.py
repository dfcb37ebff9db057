"""The actions of every rank, run by the simulator on plain arrays: their bits, their bytes and their hops."""

import collections
import itertools
import random

import numpy as np
import pytest

from allsum.bench.cluster.simulator import Model, simulate
from allsum.collectives.network.actions import Agree, Area, Copy, Fold, Hop, Open, Vote, Wait
from allsum.collectives.network.opening import Opening
from allsum.collectives.network.schedule import Inside, Message, Scheduler, Windows
from allsum.collectives.network.topology import RADIX, Topology
from allsum.collectives.requests import World
from allsum.runtime.dtypes import NUMBERS
from tests.collectives.expected import NAMES, expected_result, options_for
from tests.collectives.helpers import assert_same_bits
from tests.collectives.network.worlds import on_machines
from tests.collectives.programs import request as request_of
from tests.collectives.programs import vector

SMALL_WINDOWS = Windows(single_bytes=4096, most_bytes=0, least_piece_bytes=1024)
POISON = 0xFF


class Memories:
    """An engine's transfers land only when they are awaited, and their buffers must not be used until then."""

    def __init__(self, areas, lent):
        """`lent` has the caller's areas that each rank's engine may use."""
        self._lent, self._unagreed = lent, set()
        self._areas, self._links, self._in_flight = areas, collections.defaultdict(collections.deque), {}
        self.hops = collections.Counter()

    def __call__(self, rank, action):
        self._land(rank, by_engine=False)
        if isinstance(action, Open | Agree):
            (self._unagreed.add if isinstance(action, Open) else self._unagreed.discard)(rank)
        elif isinstance(action, Hop):
            assert action.is_early or rank not in self._unagreed
            assert (rank, action.by_engine) not in self._in_flight
            areas = {leg.region.area for leg in action.sends + action.recvs}
            assert not action.by_engine or areas <= {Area.SCRATCH, Area.OPENING, *self._lent[rank]}
            sent = [self._bytes(rank, region).copy() for _, region in action.sends]
            self._in_flight[rank, action.by_engine] = action, sent
            self.hops[rank] += action.by_engine
            for (peer, _), data in zip(action.sends, sent, strict=True):
                self._links[rank, peer, action.by_engine].append(data)
            for _, region in action.recvs:
                self._bytes(rank, region)[:] = POISON
        elif isinstance(action, Wait):
            self._land(rank, by_engine=True)
        elif isinstance(action, Vote):
            self._bytes(rank, action.target)[:] = 0
        elif isinstance(action, Copy):
            assert not (action.unpacks and rank in self._unagreed)
            for span, offset in action.pieces:
                array = self._bytes(rank, (Area.OUT if action.unpacks else Area.X, *span))
                staged = self._bytes(rank, (action.area, offset, span.nbytes))
                np.copyto(*((array, staged) if action.unpacks else (staged, array)))
        elif isinstance(action, Fold):
            self._fold(rank, action)

    def finish(self):
        for rank in self._areas:
            self._land(rank, by_engine=False)
        assert not self._in_flight
        assert not any(self._links.values())

    def _land(self, rank, by_engine):
        hop, sent = self._in_flight.pop((rank, by_engine), (Hop((), ()), []))
        for (_, region), data in zip(hop.sends, sent, strict=True):
            assert (self._bytes(rank, region) == data).all()
        for peer, region in hop.recvs:
            data = self._links[peer, rank, by_engine].popleft()
            assert data.size == region.nbytes
            self._bytes(rank, region)[:] = data

    def _fold(self, rank, fold):
        dtype, stack = fold.arithmetic.dtype.numpy, []
        wide, combine = (np.float32, np.add) if fold.arithmetic.op == "sum" else (np.uint8, np.bitwise_or)
        with np.errstate(all="ignore"):  # padding may hold anything
            for region, merges, is_wide in zip(fold.operands, fold.merges, fold.wide, strict=True):
                stack.append(self._bytes(rank, region).view(wide if is_wide else dtype).astype(wide))
                for _ in range(merges):
                    stack[-2:] = [combine(*stack[-2:])]
            self._bytes(rank, fold.target)[:] = stack.pop().astype(dtype if fold.final else wide).view(np.uint8)

    def _bytes(self, rank, region):
        area, offset, nbytes = region
        assert 0 <= offset <= offset + nbytes <= self._areas[rank][area].size
        return self._areas[rank][area][offset : offset + nbytes]


def run(machines, name, count, dtype="float32", root=0, inside=Inside.KERNELS, windows=SMALL_WINDOWS, has_tags=False):
    """Checks every rank's bits."""
    topology, size, choose = Topology(machines), len(machines), np.random.default_rng(count)
    inputs = list(choose.standard_normal((size, count)).astype(NUMBERS[dtype].numpy))
    programs, areas, results, lent = {}, {}, {}, {}
    for rank, x in enumerate(inputs):
        request = request_of(name, World(rank, size), vector(count, dtype)[1], **options_for(name, root))
        opening = Opening(size, rank, topology.block_size, exact_lengths=True)
        scheduler, flat = Scheduler(topology, rank, opening, windows, inside, has_tags), choose.random(2) < 0.7
        lends = flat & has_tags & (choose.random(2) < 0.7)
        lent[rank] = list(itertools.compress((Area.X, Area.OUT), lends))
        programs[rank] = scheduler.actions([Message(request, *flat, False, *lends)])
        results[rank] = np.zeros(request.result_shape or 0, x.dtype)
        scratches = (np.full(nbytes, POISON, np.uint8) for nbytes in (scheduler.scratch_bytes, opening.nbytes))
        areas[rank] = *scratches, x.copy().view(np.uint8), results[rank].view(np.uint8)
    outcome = simulate(programs, machines, Model(), memories := Memories(areas, lent))
    memories.finish()
    for rank in range(size) if size < 100 else (0, size // 2, size - 1):
        if (expected := expected_result(name, inputs, rank, root=root)) is not None:
            assert_same_bits(results[rank], expected)
    assert name != "all_reduce" or all(out.tobytes() == results[0].tobytes() for out in results.values())
    return outcome, max(memories.hops.values())


@pytest.mark.parametrize("seed", range(24))
def test_any_layout_has_the_reference_bits(seed):
    choose = random.Random(seed)
    machines = [choose.randrange(choose.choice([3, 40])) for _ in range(choose.randrange(1, 45))]
    machines = [machines, sorted(machines), [rank // 4 for rank in range(4 * (2 + seed // 4))]][seed % 3]
    for name in NAMES:
        share = choose.choice([1, 8, 1500 + choose.randrange(9)])
        count = share * (len(machines) if name not in ("all_gather", "gather") else 1)
        dtype, root = choose.choice(["float32", "bfloat16"]), choose.randrange(len(machines))
        inside, has_tags = choose.choice([(Inside.KERNELS, False), (Inside.ENGINE, False), (Inside.ENGINE, True)])
        run(machines, name, count, dtype, root, inside, has_tags=has_tags)


@pytest.mark.parametrize("inside", [Inside.SHARED, Inside.ENGINE])
@pytest.mark.parametrize("machines", ["ab", "aab", "aabb", "abab", "aaabbbc", "abcdefghijklmnopqrs"])
def test_both_ends_start_the_first_transfers_before_the_ranks_agree(machines, inside):
    topology, size = Topology(machines), len(machines)
    for name in NAMES:
        sends, recvs = set(), set()
        for rank in range(size):
            request = request_of(name, World(rank, size), vector(4096 * size, "float32")[1], **options_for(name, 1))
            scheduler = Scheduler(topology, rank, Opening(size, rank, 1, True), SMALL_WINDOWS, inside, has_tags=True)
            [early] = (hop for hop in scheduler.actions([Message(request)]) if isinstance(hop, Hop) and hop.is_early)
            sends |= {(rank, peer, region.nbytes) for peer, region in early.sends}
            recvs |= {(peer, rank, region.nbytes) for peer, region in early.recvs}
        assert sends == recvs
        assert sends or (machines, inside) == ("abab", Inside.ENGINE)  # whose blocks have nothing to sum


@pytest.mark.parametrize("count", [2, 3, 16, 17, 33, 100, 257, 259, 300])
def test_a_small_message_takes_logarithmic_hops_on_any_number_of_machines(count):
    outcome, hops = run(range(count), "all_reduce", 64)
    levels = np.ceil(np.log(count) / np.log(RADIX) - 1e-9)
    assert hops <= 2 * levels - 1
    assert max(outcome.network_transfers.values()) <= 3 * RADIX * levels


@pytest.mark.parametrize(("machines", "each"), [(2, 2), (8, 8), (3, 4), (32, 2)])
@pytest.mark.parametrize(("dtype", "excess"), [("float32", 1), ("bfloat16", 1.5)])
def test_the_least_bytes_cross_between_machines(machines, each, dtype, excess):
    layout = [rank // each for rank in range(machines * each)]
    count, leaving = len(layout) * 4608, collections.Counter()
    opening_bytes = run(layout, "all_reduce", 1, dtype)[0].network_bytes
    for rank, nbytes in run(layout, "all_reduce", count, dtype)[0].network_bytes.items():
        leaving[layout[rank]] += nbytes - opening_bytes[rank]
    least = 2 * (machines - 1) * count * NUMBERS[dtype].itemsize / machines
    assert list(leaving.values()) == pytest.approx([excess * least] * machines, rel=0.002)


def test_windows_overlap():
    def seconds(single_bytes):
        windows = Windows(single_bytes, most_bytes=16 << 20, least_piece_bytes=0)
        return run("aabb", "all_reduce", 4 << 20, windows=windows)[0].seconds

    assert seconds(1 << 20) < 0.85 * seconds(1 << 30)


def test_start_up_and_objects_reach_few_peers(worlds, monkeypatch):
    from allsum.collectives.network import control, opening, topology
    from allsum.collectives.network.engines.sockets import SocketEngine

    def write(engine, peer, *rest):
        reached[engine.rank].add(peer)
        return plain_write(engine, peer, *rest)

    def check(parent):
        with on_machines(parent, range(parent.size)) as comm:
            comm._state.recorder.ask = lambda *_, **__: None  # a slow machine must not add questions
            reached[comm.rank].clear()
            assert comm.all_gather_object([comm.rank] * comm.rank) == [[rank] * rank for rank in range(comm.size)]
            count = len(reached[comm.rank])
            parent.barrier()
        return count

    plain_write, reached = SocketEngine._write, collections.defaultdict(set)
    monkeypatch.setattr(SocketEngine, "_write", write)
    for module, name in ((control, "GATHER_RADIX"), (opening, "RADIX"), (topology, "RADIX")):
        monkeypatch.setattr(module, name, 2)
    assert max(worlds["cpu-threads"].spawn(check, 16)) <= 2 * 4
