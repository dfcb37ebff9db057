"""Real jobs on two hosts, under real Open MPI and real Gloo."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest

from tests.collectives.network.hosts import DEADLINE_SECONDS, NAMES, Hosts, NoNamespaces, outputs_of
from tests.launch.helpers import find_mpirun, wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"
PRELUDE = """\
import json, os, pathlib, time
import numpy as np
import allsum

def report(value):
    pathlib.Path(f"part{comm.rank}").write_text(json.dumps(value))
    os.rename(f"part{comm.rank}", f"report{comm.rank}")
"""


@pytest.fixture
def hosts():
    try:
        made = Hosts()
    except NoNamespaces as error:
        pytest.skip(str(error))
    with made:
        yield made


@pytest.fixture(params=["mpi", "gloo"])
def launch(request, hosts):
    def launch(ranks_on_each, body):
        (hosts.folder / "script.py").write_text(PRELUDE + textwrap.dedent(body))
        return hosts.launch(find_mpirun("openmpi") if request.param == "mpi" else None, ranks_on_each, "script.py")

    launch.engine = request.param
    return launch


def reports(hosts, ranks):
    paths = [hosts.folder / f"report{rank}" for rank in range(ranks)]
    wait_until(lambda: all(path.exists() for path in paths))
    return [json.loads(path.read_text()) for path in paths]


def test_every_layout_has_the_reference_bits_and_few_bytes_cross(hosts, launch):
    body = """
        from tests.collectives.expected import NAMES, check_collective
        from tests.collectives.network.hosts import bytes_on_the_cable

        with allsum.init(timeout=90) as comm:
            interleaved = comm.split(0, key=comm.local_rank)
            uneven = comm.split(None if comm.rank == 0 else 0)
            for group in filter(None, (comm, interleaved, uneven)):
                for name in NAMES:
                    check_collective(group, name, 50_001, root=1)
                check_collective(group, "all_reduce", 50_001, "float16")
                check_collective(group, "all_reduce", 50_001, "int32", algorithm="native")

            x = np.ones(4 << 20, "float32")
            comm.barrier()
            before = bytes_on_the_cable()
            comm.barrier()
            comm.all_reduce(x)
            comm.barrier()
            crossed = (bytes_on_the_cable() - before) / (2 * x.nbytes)
            try:
                comm.all_reduce(x, "max" if comm.rank == 3 else "sum")
            except allsum.MismatchError as error:
                place = os.uname().nodename, comm.local_rank, comm.local_size
                report([*place, interleaved.plan("all_reduce", x).transport, error.ranks, crossed])
    """
    outputs_of(launch(2, body))
    for rank, (*facts, crossed) in enumerate(reports(hosts, 4)):
        assert facts == [NAMES[rank // 2], rank % 2, 2, launch.engine, [3]]
        assert 1 <= crossed <= 1.1


def test_a_cut_link_names_the_other_side_and_only_one_side_goes_on(hosts, launch):
    body = """
        comm = allsum.init(timeout=90)
        x = np.ones(1 << 20, "float32")
        comm.all_reduce(x)
        comm.barrier()
        comm.set_timeout(3)
        pathlib.Path(f"ready{comm.rank}").touch()
        try:
            while True:
                assert (comm.all_reduce(x) == 4).all()
        except allsum.AllsumError as error:
            comm.set_timeout(60)
            try:
                with comm.shrink() as side:
                    outcome = float(side.all_reduce(x)[0])
            except allsum.RankTimeoutError as refusal:
                outcome = refusal.ranks
            report([type(error).__name__, error.ranks, outcome])
            while len(list(pathlib.Path().glob("report*"))) < 4:
                time.sleep(0.01)
            raise
    """
    launchers = launch(2, body)
    wait_until(lambda: len(list(hosts.folder.glob("ready*"))) == 4)
    hosts.set_link("down")
    for rank, outcome in enumerate(reports(hosts, 4)):
        assert outcome == (["RankTimeoutError", [2, 3], 2] if rank < 2 else ["RankTimeoutError", [0, 1], [0, 1]])
    hosts.set_link("up")  # mpirun needs it to hear that the ranks have ended
    for launcher in launchers:
        launcher.communicate(timeout=DEADLINE_SECONDS)
        assert launcher.returncode


def test_the_example_under_torchrun(hosts):
    hosts.environment["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    script = EXAMPLES / "launch" / "torchrun_machines.sh"
    output = outputs_of([hosts.start(host, [script, NAMES[0], "2", str(host), "1"]) for host in range(2)])
    assert output.count("of 2 on cpu: sum 3 is right") == 2


def test_the_example_under_mpirun(hosts):
    hosts.use_mpirun(find_mpirun("openmpi"))
    hosts.environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    hosts.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{hosts.environment['PATH']}"
    (hosts.folder / "hostfile").write_text(f"{NAMES[0]} slots=2\n{NAMES[1]} slots=1\n")
    output = outputs_of([hosts.start(0, [EXAMPLES / "launch" / "mpirun_machines.sh", "hostfile", "3"])])
    assert output.count("of 3 on cpu: sum 6 is right") == 3
