"""`--mpi` and remote hosts, through the real mpirun of Open MPI and of MPICH."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from allsum import cli
from allsum.bench.cluster.hosts import Hosts, NoNamespaces
from tests.launch.helpers import (
    ALLSUM_RUN,
    DEADLINE_SECONDS,
    allsum_run,
    is_alive,
    marked_pids,
    output_lines,
    run,
    wait_until,
    write_script,
    write_shell_script,
)

AWKWARD = ["two words", "$(touch injected)", "`touch injected`; touch injected", "'\"\\", ":", "-n", "", "*", "é\n"]


def test_mpi_ranks_are_one_world_and_have_torchruns_variables(mpi):
    script = write_script("""
        from mpi4py import MPI
        print(rank, MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(1), sys.stdin.readline().strip())
    """)
    result = allsum_run("--mpi", "-n", 3, "--tag-output", script, input="typed\n")
    assert output_lines(result) == ["[1,0]<stdout>:0 0 3 typed", "[1,1]<stdout>:1 1 3 ", "[1,2]<stdout>:2 2 3 "]


def test_an_mpis_own_flags_reach_its_mpirun_and_the_others_are_refused(mpi):
    own, other = ["--mca", "coll_base_verbose", "-1", "--timestamp-output"], ["-prepend-pattern", "<%r>"]
    expected = r".*\d\d:\d\d.*\[default0\]:2 -1"
    if mpi == "mpich":
        own, other, expected = other, own, r"<0>\[default0\]:2"
    show = ["sh", "-c", "echo $OMPI_COMM_WORLD_SIZE$PMI_SIZE $OMPI_MCA_coll_base_verbose"]
    (line,) = output_lines(allsum_run("-n", 2, *own, "--tee=1", "--log-dir=.", "--local-ranks-filter=0", *show))
    assert re.fullmatch(expected, line)
    result = allsum_run(*other, "touch", "started")
    assert result.stderr.startswith(f"allsum run: {other[0]} is a flag of ")
    assert not Path("started").exists()


def test_an_mpi_rank_that_raises_ends_the_job(mpi):
    script = write_script("""
        from mpi4py import MPI
        MPI.COMM_WORLD.barrier()
        if rank == 1:
            raise KeyError("missing")
        MPI.COMM_WORLD.barrier()
    """)
    result = allsum_run("--mpi", "-n", 2, script)
    assert result.returncode != 0
    assert "KeyError: 'missing'" in result.stderr
    assert "allsum run: rank 0" not in result.stderr


def test_nothing_outlives_a_killed_mpirun(mpi, start, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    launcher = start("--mpi", "-n", 2, write_script("mark(f'rank{rank}'); time.sleep(120)"))
    pids = marked_pids("rank0", "rank1")
    launcher.kill()
    assert launcher.wait(DEADLINE_SECONDS) == -signal.SIGKILL
    wait_until(lambda: not any(map(is_alive, pids)))


def test_mpi4py_without_the_flag_says_how_even_if_the_error_is_caught():
    script = write_script("""
        try:
            from mpi4py import MPI
        except ImportError:
            print("refused")
    """)
    result = allsum_run("-n", 2, script)
    assert output_lines(result) == ["refused"] * 2
    assert "`allsum run --mpi`" in result.stderr


def test_an_mpi4py_that_does_not_fit_the_mpirun_is_refused(mpi):
    Path("mpi4py").mkdir()
    Path("mpi4py/__init__.py").touch()
    Path("mpi4py/MPI.py").write_text(
        "class COMM_WORLD: size = 1\ndef Is_initialized(): return True\ndef get_vendor(): return 'Other', ()"
    )
    result = allsum_run("--mpi", "-n", 2, "python", "-c", "from mpi4py import MPI")
    assert result.returncode != 0
    assert "mpi4py sees a world of 1, not 2: its Other library" in result.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    Path("sitecustomize.py").write_text("own = True")
    code = "import sys; print(sys.modules['sitecustomize'].own)"
    assert output_lines(allsum_run("-n", 2, "-x", f"PYTHONPATH={tmp_path}", "python", "-c", code)) == ["True"] * 2


def test_a_missing_mpirun_is_one_line(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert cli.main(["run", "--mpi", write_script("")]) == 1
    assert capsys.readouterr().err.startswith("allsum run: --mpi and remote hosts need mpirun")


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({}, "venv/bin"),
        ({"MPI4PY_LIBMPI": "{}/venv/lib/libmpi.so.40"}, "venv/bin"),
        ({"MPI4PY_LIBMPI": "libmpi.so.12"}, "system"),
        ({"MPI4PY_MPIABI": "mpich"}, "system"),
    ],
)
def test_of_two_mpiruns_the_one_of_mpi4pys_library_is_taken(monkeypatch, tmp_path, capsys, variables, chosen):
    (tmp_path / "venv").mkdir()
    for folder in ("venv/bin", "system"):
        write_shell_script(tmp_path / folder / "mpirun", "")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    for name in ("MPI4PY_LIBMPI", "MPI4PY_MPIABI"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables | {"PATH": "{}/system"}).items():
        monkeypatch.setenv(name, value.format(tmp_path))
    assert cli.main(["run", "--mpi", write_script("")]) == 1
    assert f"{tmp_path / chosen}/mpirun is neither Open MPI's nor MPICH's" in capsys.readouterr().err


@pytest.fixture
def loopback_hosts(mpi, tmp_path, monkeypatch):
    """Stand in for ssh: like it, run the command through a shell, but here. Hosts are addresses in 127.0.0.0/8.

    Gives the words that go before the launcher.
    """
    ssh = tmp_path / "bin" / "ssh"
    write_shell_script(
        ssh,
        """
        echo "$*" >> ssh.log
        while case $1 in -l) shift;; -*) ;; *) false;; esac; do shift; done
        export PRETEND_HOST=${1#*@} TMPDIR=$(mktemp -d "$PWD/host.XXXX")
        shift
        exec sh -c "$*"
        """,
    )
    monkeypatch.setenv("OMPI_MCA_plm_rsh_agent", str(ssh))
    monkeypatch.setenv("OMPI_MCA_oob_tcp_if_include", "lo")
    monkeypatch.setenv("PRTE_MCA_plm_ssh_agent", str(ssh))
    monkeypatch.setenv("HYDRA_LAUNCHER", "ssh")
    monkeypatch.setenv("HYDRA_LAUNCHER_EXEC", str(ssh))
    if mpi == "mpich" or re.search(r"\) [1-4]\.", run(["mpirun", "--version"]).stdout):
        yield []
        return
    # From version 5, Open MPI's daemons never talk over loopback. A namespace gives them a link that leads nowhere.
    try:
        hosts = Hosts()
    except NoNamespaces as error:
        pytest.skip(str(error))
    with hosts:
        yield [*hosts.prefix(0), "env", f"--chdir={tmp_path}", f"TMPDIR={hosts.folder}"]


@pytest.mark.parametrize("second_host", ["127.0.0.3", "localhost"])
def test_hosts_get_their_ranks_in_order_and_no_argument_meets_a_shell(loopback_hosts, second_host):
    Path("a b").mkdir()
    Path("hosts").write_text(f"ada@127.0.0.2 slots=2\r\n{second_host}:1\r\n")
    script = write_script("""
        names = "PRETEND_HOST RANK LOCAL_RANK GROUP_RANK WORLD_SIZE MASTER_ADDR ODD".split()
        print(json.dumps([*(os.environ.get(name, "localhost") for name in names), os.getcwd(), sys.argv[1:]]))
    """)
    odd = " ".join(AWKWARD)
    flags = ["--hostfile", "hosts", "--allow-run-as-root", "--wdir", "a b", "-x", f"ODD={odd}"]
    result = run([*loopback_hosts, *ALLSUM_RUN, *flags, "--", os.path.abspath(script), *AWKWARD])
    common = ["3", "127.0.0.2", odd, os.path.abspath("a b"), AWKWARD]
    assert list(map(json.loads, output_lines(result))) == [
        ["127.0.0.2", "0", "0", "0", *common],
        ["127.0.0.2", "1", "1", "0", *common],
        [second_host, "2", "0", "1", *common],
    ]
    assert not list(Path().rglob("injected"))
    assert re.search("(ada@|-l ada )127.0.0.2", Path("ssh.log").read_text())


def test_map_by_node_numbers_ranks_round_the_hosts(mpi, loopback_hosts):
    flags = ["-H", "127.0.0.2:1,localhost:3,127.0.0.3:2", "--map-by", "node", "--allow-run-as-root"]
    show = ["sh", "-c", "echo $RANK $OMPI_COMM_WORLD_RANK$PMI_RANK ${PRETEND_HOST:-here} $LOCAL_RANK"]
    places = ["127.0.0.2 0", "here 0", "127.0.0.3 0", "here 1", "127.0.0.3 1", "here 2"]
    if mpi == "mpich":
        result = allsum_run(*flags, *show)
        assert (result.stdout, result.stderr.endswith("add --rank-by slot\n")) == ("", True)
        flags = ["-n", "5", "-hosts", "127.0.0.2,localhost,127.0.0.3"]
        places[3:] = ["127.0.0.2 1", "here 1"]
    result = run([*loopback_hosts, *ALLSUM_RUN, *flags, *show])
    assert output_lines(result) == [f"{rank} {rank} {place}" for rank, place in enumerate(places)]
