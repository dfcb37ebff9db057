"""GPUs and cores: on a made-up two-socket machine, and with real ranks over a mock of the driver's NVML library."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allsum import settings
from allsum.launch.binding import Topology, format_cpu_list, parse_cpu_list, seat_ranks
from allsum.launch.flags import parse_options
from allsum.launch.gpus import Gpu
from allsum.launch.layout import plan_binding
from tests.launch.helpers import DEADLINE_SECONDS, allsum_run, output_lines, write_script

SOCKETS = ("0-3,8-11", "4-7,12-15")  # CPU n + 8 is the second thread of core n
GPUS = [Gpu(str(index), parse_cpu_list(SOCKETS[index // 2])) for index in range(4)]
ALLOWED = sorted(os.sched_getaffinity(0))


@pytest.fixture
def machine(tmp_path):
    files = {"devices/system/node/online": "0-1", "fs/cgroup/cpu.max": "max 100000"}
    for cpu in range(16):
        core, folder = cpu % 8, f"devices/system/cpu/cpu{cpu}"
        pair = core // 2 * 2
        files[f"{folder}/topology/thread_siblings_list"] = f"{core},{core + 8}"
        files[f"{folder}/cache/index3/shared_cpu_list"] = f"{pair}-{pair + 1},{pair + 8}-{pair + 9}"
        files[f"{folder}/topology/core_siblings_list"] = files[f"{folder}/node{core // 4}/cpulist"] = SOCKETS[core // 4]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return Topology(frozenset(range(16)), str(tmp_path))


def seats(ranks, gpus, bind_to, machine):
    return [(format_cpu_list(seat.cpus), seat.threads) for seat in seat_ranks(ranks, gpus, bind_to, machine)]


def test_ranks_share_the_cores_near_their_gpu(machine):
    assert seats(3, GPUS, None, machine) == [(SOCKETS[0], 2), (SOCKETS[0], 2), (SOCKETS[1], 4)]


@pytest.mark.parametrize(("gpus", "bind_to"), [([], None), (GPUS, "none"), ([Gpu("0", frozenset())], None)])
def test_unbound_ranks_split_all_cores(machine, gpus, bind_to):
    assert seats(2, gpus, bind_to, machine) == [("0-15", 4)] * 2


@pytest.mark.parametrize(
    ("bind_to", "expected"),
    [
        ("hwthread", [("0", 1), ("1", 1), ("4", 1)]),
        ("core", [("0,8", 1), ("1,9", 1), ("4,12", 1)]),
        ("l3cache", [("0-1,8-9", 2), ("2-3,10-11", 2), ("4-5,12-13", 2)]),
        ("numa", [(SOCKETS[0], 2), (SOCKETS[0], 2), (SOCKETS[1], 4)]),
        ("socket", [(SOCKETS[0], 2), (SOCKETS[0], 2), (SOCKETS[1], 4)]),
    ],
)
def test_bind_to_gives_each_rank_one_unit_near_its_gpu(machine, bind_to, expected):
    assert seats(3, GPUS, bind_to, machine) == expected


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("--map-by slot", [], ["0-15"] * 3),
        ("--map-by core", [], ["0,8", "1,9", "2,10"]),
        ("--map-by socket", [], [SOCKETS[0], SOCKETS[1], SOCKETS[0]]),
        ("--map-by socket --bind-to core", [], ["0,8", "4,12", "1,9"]),
        ("--map-by socket --bind-to none", [], ["0-15"] * 3),
        ("--map-by ppr:2:socket:PE=2", [], ["0-1,8-9", "2-3,10-11", "4-5,12-13"]),
        ("--map-by core:PE=2", [], ["0-1,8-9", "2-3,10-11", "4-5,12-13"]),
        ("--map-by slot:PE=3:HWTCPUS", [], ["0-2", "3-5", "6-8"]),
        ("--map-by socket", GPUS, [SOCKETS[0], SOCKETS[0], SOCKETS[1]]),
        ("--numa-binding exclusive", GPUS, ["0-1,8-9", "2-3,10-11", SOCKETS[1]]),
    ],
)
def test_map_by_spreads_ranks_unless_their_gpu_says_where(machine, flags, gpus, expected):
    bind_to, cpu_map = plan_binding(parse_options(flags.split()))
    assert [format_cpu_list(seat.cpus) for seat in seat_ranks(3, gpus, bind_to, machine, cpu_map)] == expected


def test_ranks_never_leave_the_cpus_that_the_launcher_was_given(machine):
    confined = machine._replace(allowed=frozenset({0, 1}))
    assert seats(3, GPUS[2:], None, confined) == [("0-1", 1)] * 3
    assert seats(3, GPUS[2:], "core", confined) == [("0", 1), ("1", 1), ("0", 1)]


def test_thread_pools_fit_a_containers_quota(machine):
    Path(machine.root, "fs/cgroup/cpu.max").write_text("400000 100000\n")
    assert seats(2, [], None, machine) == [("0-15", 2)] * 2


@given(st.frozensets(st.integers(0, 40)))
def test_cpu_lists_round_trip(cpus):
    assert parse_cpu_list(format_cpu_list(cpus)) == cpus


@pytest.fixture(scope="module")
def nvml_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("mock_nvml.cpp")
    command = [*shlex.split(settings.host_compiler()), "-std=c++17", "-shared", "-fPIC", source]
    subprocess.run([*command, "-o", folder / "libnvidia-ml.so.1"], check=True, timeout=DEADLINE_SECONDS)
    return folder


@pytest.fixture
def four_gpus(nvml_folder, monkeypatch):
    """GPU 3 is near the first CPU and GPU 1 near the last. Nothing is known of the others."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=os.pathsep)
    monkeypatch.setenv("MOCK_CPU_3", str(ALLOWED[0]))
    monkeypatch.setenv("MOCK_CPU_1", str(ALLOWED[-1]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def dry_run_column(title, *arguments):
    titles, *rows = map(str.split, allsum_run("--dry-run", *arguments, "true").stdout.splitlines())
    return [row[titles.index(title)] for row in rows]


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "0 1 2 3"),
        ("-n 6", "0 1 2 3 0 1"),
        ("--nproc-per-node gpu", "0 1 2 3"),
        ("--nproc-per-node auto -x CUDA_VISIBLE_DEVICES=3,1,2", "3 1 2"),
        ("-x CUDA_VISIBLE_DEVICES=", "-"),
        ("-x CUDA_VISIBLE_DEVICES=-1", "-"),
        ("-x CUDA_VISIBLE_DEVICES=2,9,1", "2"),
        ("-x CUDA_VISIBLE_DEVICES=GPU-ab2,GPU-ab", "GPU-ab2"),
        ("-x CUDA_VISIBLE_DEVICES=MIG-a,MIG-b", "MIG-a MIG-b"),
    ],
)
def test_there_is_a_rank_for_each_visible_gpu(flags, expected):
    assert dry_run_column("gpu", *flags.split()) == expected.split()


@pytest.mark.usefixtures("four_gpus")
def test_a_gpu_that_may_not_be_opened_is_left_out(monkeypatch):
    monkeypatch.setenv("MOCK_FORBIDDEN_0", "1")
    assert dry_run_column("gpu") == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-ab3")
    assert dry_run_column("gpu") == ["0", "GPU-ab3"]


@pytest.mark.usefixtures("four_gpus")
@pytest.mark.parametrize("visible", ["3,1", "GPU-ab30-cdef,GPU-ab10-cdef"])
def test_ranks_run_near_their_gpu_and_see_all_visible_ones(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    script = write_script("""
        print(rank, *os.sched_getaffinity(0), os.environ["OMP_NUM_THREADS"], os.environ["CUDA_VISIBLE_DEVICES"])
    """)
    assert output_lines(allsum_run(script)) == [f"0 {ALLOWED[0]} 1 {visible}", f"1 {ALLOWED[-1]} 1 {visible}"]


@pytest.mark.usefixtures("four_gpus")
def test_mixed_models_are_bound_only_when_cuda_counts_in_pci_order(monkeypatch):
    monkeypatch.setenv("MOCK_MIXED_MODELS", "1")
    assert dry_run_column("cores")[3] == format_cpu_list(frozenset(ALLOWED))
    assert dry_run_column("cores", "-x", "CUDA_DEVICE_ORDER=PCI_BUS_ID")[3] == str(ALLOWED[0])


@pytest.mark.parametrize("word", ["cpu", "auto"])
def test_a_rank_for_each_cpu(word):
    assert len(dry_run_column("rank", "--nproc-per-node", word)) == len(ALLOWED)
