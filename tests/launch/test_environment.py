"""How a rank learns its place: from made-up variables, then under the real launchers."""

import json
import re
import sys
from pathlib import Path

import pytest

import allsum
from allsum import AllsumError
from allsum.launch.environment import find_placement
from tests.launch.helpers import ALLSUM_RUN, output_lines, run, write_script

TORCHRUN = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": 5,
    "OMPI_COMM_WORLD_SIZE": 8,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 4,
}
MPICH = {"PMI_RANK": 5, "PMI_SIZE": 8, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4}
SLURM = {
    "SLURM_PROCID": 5,
    "SLURM_STEP_NUM_TASKS": 8,
    "SLURM_LOCALID": 1,
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),4",
    "SLURM_NODEID": 2,
}
VARIABLES = {"torchrun": TORCHRUN, "openmpi": OPEN_MPI, "mpich": MPICH, "slurm": SLURM}
NAMES = {"MASTER_PORT": 29500, "PMIX_NAMESPACE": "job", "PMI_FD": 9, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}


@pytest.fixture
def place(monkeypatch):
    def place(variables, names=NAMES):
        for name, value in (names | variables).items():
            monkeypatch.setenv(name, str(value))
        return find_placement()

    return place


def numbers(placement):
    return placement.rank, placement.size, placement.local_rank, placement.local_size


def test_no_launcher_is_a_world_of_one_with_its_own_name():
    assert numbers(find_placement()) == (0, 1, 0, 1)
    assert find_placement().job != find_placement().job


@pytest.mark.parametrize("launcher", VARIABLES)
def test_each_launchers_variables_are_read(place, launcher):
    placement = place(VARIABLES[launcher])
    assert (placement.launcher, numbers(placement)) == (launcher, (5, 8, 1, 4))


@pytest.mark.parametrize(("launcher", "missing"), [(key, name) for key in VARIABLES for name in VARIABLES[key]])
def test_half_an_environment_names_the_missing_variable(place, launcher, missing):
    with pytest.raises(AllsumError, match=rf"\b{missing} is not"):
        place({name: value for name, value in VARIABLES[launcher].items() if name != missing})


@pytest.mark.parametrize(
    ("launcher", "name", "value"),
    [
        ("torchrun", "RANK", 8),
        ("torchrun", "RANK", -1),
        ("torchrun", "WORLD_SIZE", "two"),
        ("torchrun", "WORLD_SIZE", 0),
        ("torchrun", "WORLD_SIZE", 10**9),
        ("torchrun", "LOCAL_RANK", 4),
        ("torchrun", "LOCAL_WORLD_SIZE", 9),
        ("openmpi", "OMPI_COMM_WORLD_RANK", 8),
        ("mpich", "MPI_LOCALRANKID", 4),
        ("slurm", "SLURM_NODEID", 3),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "2,2,9"),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "4,4,0"),
        ("slurm", "SLURM_STEP_TASKS_PER_NODE", "4(x100000000000)"),
    ],
)
def test_an_impossible_value_is_named(place, launcher, name, value):
    with pytest.raises(AllsumError, match="^" + re.escape(f"{name} is '{value}'")):
        place(VARIABLES[launcher] | {name: value})


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        (TORCHRUN, "Set MASTER_PORT or TORCHELASTIC_RUN_ID"),
        (TORCHRUN | {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RESTART_COUNT": 0}, "Set MASTER_PORT"),
        (TORCHRUN | {"MASTER_PORT": "", "TORCHELASTIC_RUN_ID": "none"}, "Set MASTER_PORT"),
        (TORCHRUN | {"MASTER_PORT": 0}, "Set MASTER_PORT"),
        ({"ALLSUM_RANK": 0, "ALLSUM_SIZE": 2, "ALLSUM_LOCAL_RANK": 0, "ALLSUM_LOCAL_SIZE": 2}, "Set ALLSUM_JOB"),
        (OPEN_MPI, "Set PMIX_NAMESPACE"),
        (MPICH, "Start it with `allsum run`"),
        (SLURM | {"SLURM_JOB_ID": 7}, "Set SLURM_JOB_ID and SLURM_STEP_ID"),
    ],
)
def test_ranks_that_could_meet_another_jobs_are_refused(place, variables, remedy):
    with pytest.raises(AllsumError, match=f"this job has no name.*{remedy}"):
        place(variables, names={})


def test_a_rank_that_is_alone_on_its_machine_shares_its_name_with_no_one(place):
    alone = TORCHRUN | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    assert place(alone, names={}).job != place(alone, names={}).job


def test_a_nameless_rank_finds_no_other_machine(place):
    place(TORCHRUN | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}, names={})
    with pytest.raises(AllsumError, match="MASTER_PORT"):
        allsum.init(device="cpu", timeout=5)


def test_a_whole_copy_of_a_launchers_variables_keeps_its_jobs_name(place):
    assert place(OPEN_MPI | TORCHRUN, names={"PMIX_NAMESPACE": "job"}).job == "openmpi/job"


def test_a_slurm_batch_script_is_not_a_rank(place):
    assert place({"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8, "SLURM_JOB_ID": 7}).launcher == "none"


@pytest.mark.parametrize("copied", [{"WORLD_SIZE": 8}, {"RANK": 5, "LOCAL_RANK": 1}, {"PMI_RANK": 5, "PMI_SIZE": 8}])
def test_variables_that_repeat_slurms_are_not_half_an_environment(place, copied):
    assert place(SLURM | copied).launcher == "slurm"


def test_variables_that_contradict_slurms_are_half_an_environment(place):
    with pytest.raises(AllsumError, match="RANK"):
        place(SLURM | {"WORLD_SIZE": 64})


@pytest.mark.parametrize("inner", ["torchrun", "openmpi", "mpich"])
def test_slurm_is_outermost_when_the_process_tree_cannot_tell(place, inner):
    assert place(SLURM | VARIABLES[inner]).launcher == inner


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        ("torchrun", "MASTER_PORT"),
        ("torchrun", "TORCHELASTIC_RESTART_COUNT"),
        ("openmpi", "PMIX_NAMESPACE"),
        ("slurm", "SLURM_STEP_ID"),
    ],
)
def test_other_jobs_and_restarts_have_other_names(place, launcher, name):
    assert place(VARIABLES[launcher] | {name: 1}).job != place(VARIABLES[launcher] | {name: 2}).job


def placements(*launch):
    script = write_script("""
        from allsum.launch.environment import find_placement
        pathlib.Path(f"place.{os.getpid()}").write_text(json.dumps(vars(find_placement())))
        assert "numpy" not in sys.modules and "mpi4py" not in sys.modules
    """)
    output_lines(run([*launch, sys.executable, script]))
    files = list(Path().glob("place.*"))
    found = sorted((json.loads(file.read_text()) for file in files), key=lambda placement: placement["rank"])
    for file in files:
        file.unlink()
    return found


PTY_STEP = SLURM | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PTY_PORT": 1}


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ({"SLURM_JOB_NAME": "bash"}, 1),
        ({"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": 4294967290}, 1),
        ({"SLURM_JOB_NAME": "python"}, 8),
        ({"SLURM_JOB_NAME": "bash", "SLURM_STEP_ID": 1}, 8),
        ({"SLURM_JOB_NAME": "interactive"}, 8),
    ],
)
def test_an_interactive_slurm_shell_is_no_job_but_an_srun_typed_in_it_is(place, variables, size):
    assert place(PTY_STEP | variables).size == size


@pytest.mark.parametrize(
    ("job_name", "task", "typed", "size"),
    [
        ("debug", "bash --norc", "{}; true", 1),
        ("debug", "bash", "SLURM_STEP_ID=1 {}; true", 8),
        ("bash", "bash -c '{}; true'", "", 8),
    ],
)
def test_the_process_tree_tells_a_slurm_shell_from_a_script(job_name, task, typed, size):
    script = write_script("from allsum.launch.environment import find_placement; print(find_placement().size)")
    python = f"{sys.executable} {script}"
    variables = " ".join(f"{name}='{value}'" for name, value in (PTY_STEP | {"SLURM_JOB_NAME": job_name}).items())
    stand_in = ["slurmstepd: [7.0]", "-c", f"{variables} {task.format(python)}; true"]
    assert output_lines(run(stand_in, executable="sh", input=typed.format(python))) == [str(size)]


def assert_one_job(found, launcher, size):
    job = found[0]["job"]
    assert found == [
        {"rank": rank, "size": size, "local_rank": rank, "local_size": size, "job": job, "launcher": launcher}
        for rank in range(size)
    ]


def test_real_mpirun_names_each_job_apart_even_through_a_wrapper(mpirun):
    first, second = (placements("mpirun", "-n", "2", "sh", "-c", '"$@"; true', "sh") for _ in range(2))
    assert_one_job(first, mpirun, 2)
    assert first[0]["job"] != second[0]["job"]


def test_the_innermost_launcher_wins_either_way_round(mpirun):
    assert_one_job(placements("mpirun", "-n", "1", *ALLSUM_RUN, "-n", "2"), "allsum", 2)
    assert_one_job(placements(*ALLSUM_RUN, "-n", "1", "mpirun", "-n", "2"), mpirun, 2)


def test_real_torchrun_wins_inside_allsum_run():
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    assert_one_job(placements(*ALLSUM_RUN, "-n", "1", *torchrun), "torchrun", 2)


def test_each_mpi_communicator_is_a_job(mpirun):
    script = write_script("""
        from mpi4py import MPI
        import allsum
        world = MPI.COMM_WORLD
        with allsum.init(device="cpu", mpi_comm=world.Split(world.rank % 2, -world.rank)) as comm:
            found = world.gather([comm.rank, comm.local_rank, comm.local_size, comm.all_gather_object(world.rank)])
        if found:
            print(json.dumps(found))
    """)
    found = json.loads(*output_lines(run(["mpirun", "-n", "3", sys.executable, script])))
    assert found == [[1, 1, 2, [2, 0]], [0, 0, 1, [1]], [0, 0, 2, [2, 0]]]


def test_an_mpi_communicator_whose_rank_never_comes_times_out(mpirun):
    script = write_script("""
        from mpi4py import MPI
        import allsum
        world = MPI.COMM_WORLD
        group = world.Dup()
        if world.rank == 0:
            try:
                allsum.init(device="cpu", mpi_comm=group, timeout=0.5)
            except allsum.RankTimeoutError as error:
                print(json.dumps(error.ranks))
        world.Barrier()
    """)
    assert "[1]" in output_lines(run(["mpirun", "-n", "2", sys.executable, script]))  # MPI may remark on the request


def test_something_else_than_a_communicator_is_refused():
    with pytest.raises(TypeError, match="mpi_comm is a str"):
        allsum.init(device="cpu", mpi_comm="world")
