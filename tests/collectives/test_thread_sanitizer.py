"""The protocol under ThreadSanitizer: ranks are threads of one C++ program that replays what the table chose."""

import ctypes
import random
import shutil
import subprocess

import pytest

from allsum.collectives.algorithms import exchange
from allsum.collectives.algorithms.device.workspace import Geometry, Path, Status
from allsum.collectives.algorithms.selection import Call, Target
from allsum.collectives.algorithms.table import select
from allsum.collectives.algorithms.tuning import Hardware, default_tuning
from allsum.collectives.requests import PATTERNS, Access, Transfer, World
from allsum.runtime import call_path
from allsum.runtime.cache import SOURCE_ROOT
from allsum.runtime.dtypes import FLOAT32, INT32
from allsum.runtime.layout import Layout
from allsum.runtime.libraries import NUMPY
from tests.collectives.programs import container_launches, experts_launches, request

RUNS = 20  # some races show only under some schedules
# Parameters hold addresses, so the program maps its memory at a fixed one, in a range that ThreadSanitizer allows.
BASE, REGION_BYTES = 1 << 32, 1 << 20
STATES, STATUS, INPUT, OUTPUT = 2 << 17, 3 << 17, 2 << 18, 3 << 18  # in each rank's region, after its workspace
IDS, OFFSETS, ROUTE = (INPUT + (index << 15) for index in (2, 3, 4))
DATA = 1024  # in a segment, after its addresses

MAIN = """
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include "collectives/algorithms/combine.cuh"
#include "collectives/algorithms/dispatch.cuh"
#include "collectives/algorithms/kernels.cuh"
using namespace allsum;
using namespace allsum::collectives;

template <class Call> void replay(void (*kernel)(Call), const char* parameters) {
  Call call;
  memcpy(&call, parameters, sizeof call);
  char* region = call.membership.own;
  if constexpr (__is_base_of(Extent, Call)) {  // as the call path does
    char *input = region + %(input)d - %(data)d, *output = region + %(output)d - %(data)d;
    call.input_segment = {reinterpret_cast<uint64*>(input), input};
    call.output_segment = {reinterpret_cast<uint64*>(output), output};
  }
  int32* ids = reinterpret_cast<int32*>(region + %(ids)d);
  for (int entry = 0; entry < 64; ++entry) ids[entry] = (entry * entry + call.membership.rank) %% 7 - 1;
  memset(region + %(input)d, 0, 1 << 15);  // what a caller does between calls
  memset(region + %(output)d, 0, 1 << 15);
  kernel(call);
}

void* rank_main(void* rank) {
  switch (reinterpret_cast<uint64>(rank)) { %(calls)s }
  return nullptr;
}

int main() {
  char* base = reinterpret_cast<char*>(%(base)dull);
  if (mmap(base, %(ranks)d * %(region)d, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != base) return 2;
  pthread_t threads[%(ranks)d];
  auto status = [&](int rank) { return reinterpret_cast<Status*>(base + rank * %(region)d + %(status)d); };
  for (uint64 rank = 0; rank < %(ranks)d; ++rank) {
    status(rank)->timeout_ns = 60'000'000'000;
    for (int offset : (int[]){%(input)d, %(output)d}) {
      auto addresses = reinterpret_cast<uint64*>(base + rank * %(region)d + offset - %(data)d);
      for (int peer = 0; peer < %(ranks)d; ++peer) addresses[peer] = reinterpret_cast<uint64>(addresses);
    }
  }
  for (uint64 rank = 0; rank < %(ranks)d; ++rank) pthread_create(threads + rank, nullptr, rank_main, (void*)rank);
  for (pthread_t thread : threads) pthread_join(thread, nullptr);
  for (int rank = 0; rank < %(ranks)d; ++rank) if (status(rank)->failure) return 3;
  puts("finished");
}
"""


def programs_of(geometry, rank):
    ranks = geometry.ranks
    choose = random.Random(0)
    regions = [BASE + peer * REGION_BYTES for peer in range(ranks)]
    own, world = regions[rank], World(rank, ranks)
    place = call_path.pack_place(tuple(regions), rank, geometry.channels, own + STATES, own + STATUS, 0)
    target = Target(geometry, default_tuning(Hardware("", ranks, 0)), False, rank, place)

    def array(segment, count):
        return own + segment + DATA, Layout((count,), (4,), FLOAT32, None, NUMPY)

    def parts(count):
        for index, dtype in enumerate([FLOAT32, INT32, FLOAT32]):
            layout = Layout((count + index,), (4,), dtype, None, NUMPY)
            yield [(own + segment + DATA + 10_000 * index, layout) for segment in (INPUT, OUTPUT)]

    for _ in range(120):
        name, count = (
            choose.choice(
                [*PATTERNS, *["all_reduce"] * 6, "compressed", "uneven", "sendrecv", "experts", *["container"] * 2]
            ),
            choose.choice([0, 12, 2400]),
        )
        algorithm, ordinary_rank = choose.choice(["packet", "staged", "direct"]), choose.randrange(3 * ranks)
        x = array(INPUT, count)
        if name == "container":
            yield from container_launches(target, choose.choice(["all_reduce", "broadcast"]), parts(count), algorithm)
            continue
        if name == "experts":
            addresses = [own + place for place in (INPUT + DATA, IDS, OUTPUT + DATA, OFFSETS, ROUTE, INPUT + DATA)]
            owners = [expert % ranks for expert in range(6)]
            yield from experts_launches(target, addresses, (rank + count) % 7, 6, choose.choice([8, 200]), 2, owners)
            continue
        if name == "sendrecv":
            pair = (x, (rank + 1) % ranks, True), (array(OUTPUT, count), (rank - 1) % ranks, False)
            yield exchange.launch_for(target, [Transfer(*transfer) for transfer in pair])
            continue
        counts = dict.fromkeys(["split_counts", "concat_counts"] * (name == "uneven"), (count // ranks,) * ranks)
        name, options = {"uneven": ("all_to_all", counts), "compressed": ("all_reduce", {"compress": "int8"})}.get(
            name, (name, {})
        )
        made = request(name, world, x[1], root=1, algorithm=algorithm, **options)
        access = choose.choice([Access.READABLE, Access.WRITABLE]) if geometry.path is not Path.HOST else Access.PRIVATE
        out = array(OUTPUT, (made.result_shape or [0])[0])
        yield select(Call(target, made, x, out, access if rank != ordinary_rank else Access.PRIVATE))


def small(ranks, path=Path.MEMORY, islands=1):
    """For many steps."""
    return Geometry(ranks, 1, packet_bytes=512, stage_bytes=512, chunk_bytes=1024, path=path, islands=islands)


GEOMETRIES = {
    "two cores": small(2),
    "three cores": small(3),
    "through the host": small(3, Path.HOST),
    "islands": small(4, Path.PEER, islands=2),
}


def build(folder, geometry, damage=None):
    ranks = geometry.ranks
    assert geometry.nbytes <= STATES < STATUS < INPUT - ctypes.sizeof(Status)
    for part in ("collectives/algorithms", "runtime"):
        shutil.copytree(SOURCE_ROOT / part, folder / part)
    if damage:
        name, right, wrong = damage
        header = folder / "collectives/algorithms" / name
        assert right in header.read_text()
        header.write_text(header.read_text().replace(right, wrong))

    def replay(program):
        parameters = "".join(f"\\x{byte:02x}" for byte in program.parameters)
        return f'replay({program.source.expression}, "{parameters}");\n'

    calls = "".join(f"case {rank}: {''.join(map(replay, programs_of(geometry, rank)))} break;" for rank in range(ranks))
    values = {"calls": calls, "ranks": ranks, "base": BASE, "region": REGION_BYTES, "status": STATUS, "data": DATA}
    (folder / "main.cpp").write_text(MAIN % (values | {"input": INPUT + DATA, "output": OUTPUT + DATA, "ids": IDS}))
    compiler = ["c++", "-std=c++17", "-O0", "-w", "-fsanitize=thread", "-I.", "main.cpp", "-o", "main", "-pthread"]
    subprocess.run(compiler, cwd=folder, check=True, timeout=240)


def run(folder):
    # ThreadSanitizer cannot place its shadow memory under the widest address randomisation.
    command = [shutil.which("setarch"), "--addr-no-randomize", "./main"]
    return subprocess.run(
        command, cwd=folder, env={"TSAN_OPTIONS": "halt_on_error=1"}, capture_output=True, text=True, timeout=240
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_protocol_has_no_race(tmp_path, geometry):
    build(tmp_path, GEOMETRIES[geometry])
    for result in (run(tmp_path) for _ in range(RUNS)):
        assert (result.returncode, result.stdout, result.stderr) == (0, "finished\n", "")


DAMAGES = {
    "a flag's release": ("device/cpu.cuh", "(address, value, __ATOMIC_RELEASE)", "(address, value, __ATOMIC_RELAXED)"),
    "the direct algorithms' barrier": ("direct.cuh", ": group.barrier_after_loads();", ": true;"),
    "the barrier between phases": ("device/pipeline.cuh", "(group.barrier() &&", "((group.arrive(), group.agree()) &&"),
    "the wait in a barrier": ("device/group.cuh", "< round ? only(peer) : 0", "< round - 1 ? only(peer) : 0"),
    "the second set of stages": ("device/group.cuh", "stages[barriers % Geometry::kStageSets]", "stages[0]"),
    "the third set of stages": ("device/group.cuh", "barriers % Geometry::kStageSets", "barriers % 2"),
}


@pytest.mark.parametrize("missing", DAMAGES)
def test_a_race_is_found_without(tmp_path, missing):
    build(tmp_path, GEOMETRIES["through the host" if "third" in missing else "three cores"], DAMAGES[missing])
    assert any("ThreadSanitizer: data race" in run(tmp_path).stderr for _ in range(RUNS))
