"""One all-reduce script under every launcher, and allsum's own failures as the launcher reports them."""

import os
from pathlib import Path

import pytest

from tests.launch.helpers import (
    DEADLINE_SECONDS,
    allsum_run,
    output_lines,
    run,
    summary_of,
    write_script,
    write_shell_script,
)

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def assert_right_sums(result, size):
    assert result.returncode == 0, result.stderr
    # mpirun and torchrun may run two ranks' lines together.
    for rank in range(size):
        assert f"rank {rank} of {size} on cpu: sum {size * (size + 1) // 2} is right" in result.stdout


def test_under_allsum_run():
    assert_right_sums(allsum_run("-n", 3, EXAMPLES / "all_reduce.py"), 3)


def test_under_mpirun(mpirun):
    assert_right_sums(run([EXAMPLES / "launch/mpirun.sh", "3"]), 3)


def test_under_torchrun():
    assert_right_sums(run([EXAMPLES / "launch/torchrun.sh"]), 2)


@pytest.mark.parametrize("script", ["slurm.sbatch", "slurm_machines.sbatch"])
def test_under_a_stand_in_for_srun(tmp_path, monkeypatch, script):
    write_shell_script(
        tmp_path / "bin" / "srun",
        """
        while [ "${1#--}" != "$1" ]; do shift; done
        export SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2
        SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
        SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
        """,
    )
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    assert_right_sums(run([EXAMPLES / "launch" / script], cwd=ROOT), 2)


def test_init_takes_an_mpi_communicator(mpi):
    script = write_script("""
        import allsum
        from mpi4py import MPI
        with allsum.init(mpi_comm=MPI.COMM_WORLD.Split(rank % 2)) as comm:
            print(rank, comm.all_gather_object(rank))
    """)
    assert output_lines(allsum_run("--mpi", "-n", 3, script)) == ["0 [0, 2]", "1 [1]", "2 [0, 2]"]


def test_the_mpi_transport_serves_part_of_a_world_and_survives_an_early_finalize(mpi):
    script = write_script("""
        import allsum, numpy
        from mpi4py import MPI
        comm = allsum.init(transport="mpi", mpi_comm=MPI.COMM_WORLD.Split(rank % 2))
        plans = [comm.plan("all_reduce", numpy.full(4, rank, "float32"), algorithm=name) for name in (None, "native")]
        print(rank, *(f"{plan.transport} {plan()[0]}" for plan in plans))
        MPI.Finalize()
    """)
    result = allsum_run("--mpi", "-n", 3, script)
    assert output_lines(result) == ["0 mpi 2.0 mpi 2.0", "1 mpi 1.0 mpi 1.0", "2 mpi 2.0 mpi 2.0"]


def test_an_early_finalize_waits_until_the_watchdog_has_left_mpi(mpi):
    script = write_script("""
        import threading, time
        import allsum
        from allsum.collectives.network.engines.mpi import MpiEngine
        from mpi4py import MPI
        comm = allsum.init(transport="mpi")
        collect, inside = MpiEngine._collect, threading.Event()

        def slow_collect(engine):
            if engine._usable:
                inside.set()
                time.sleep(0.2)
                inside.clear()
            return collect(engine)

        # This runs within MPI_Finalize, before the callbacks that were set earlier.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: print("inside" if inside.is_set() else "left"))
        MPI.COMM_SELF.Set_attr(key, None)
        MpiEngine._collect = slow_collect
        inside.wait()
        MPI.Finalize()
    """)
    assert output_lines(allsum_run("--mpi", "-n", 2, script)) == ["left", "left"]


def test_two_jobs_at_once_never_meet(start):
    script = write_script("""
        import allsum
        mark(f"{sys.argv[1]}{rank}")
        wait_for("a0", "a1", "b0", "b1")
        with allsum.init() as comm:
            print(*comm.all_gather_object(sys.argv[1]), os.environ["MASTER_PORT"])
    """)
    jobs = [start("-n", 2, script, name, text=True) for name in "ab"]
    first, second = (job.communicate(timeout=DEADLINE_SECONDS)[0].split() for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0]
    assert (first, second) == (["a", "a", first[2]] * 2, ["b", "b", second[2]] * 2)
    assert first[2] != second[2]


@pytest.mark.parametrize(
    ("crash", "status", "named"),
    [
        ("raise KeyError('missing')", 1, "KeyError: 'missing'"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", 139, "SIGSEGV"),
    ],
)
def test_a_rank_that_crashes_is_named_and_not_the_one_that_waited(crash, status, named):
    script = write_script(f"""
        import allsum
        with allsum.init() as comm:
            comm.barrier()
            if rank == 1:
                {crash}
            comm.barrier()
    """)
    result = allsum_run("-n", 2, script)
    summary = summary_of(result.stderr)
    assert result.returncode == status
    assert summary.startswith("allsum run: rank 1 ")
    assert named in summary
    assert "rank 0" not in summary


def test_four_ranks_of_32_mb_fit_beside_64_mb_of_dev_shm():
    confine = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    confine += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if (probe := run([*confine, "true"])).returncode:
        pytest.skip(f"cannot make a mount namespace: {probe.stderr}")
    script = write_script("""
        import allsum, numpy
        with allsum.init() as comm:
            shared = comm.empty(8 << 20, "float32")
            shared[:] = rank
            print(*numpy.unique(comm.all_reduce(shared)), *numpy.unique(comm.all_reduce(shared.copy())))
    """)
    assert output_lines(run([*confine, "allsum", "run", "-n", "4", script])) == ["6.0 6.0"] * 4
