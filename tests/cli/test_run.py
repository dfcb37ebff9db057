"""The flags of `allsum run`: what ranks get from them, and what is refused."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from allsum import cli
from allsum.launch.flags import FLAGS, parse_options
from tests.launch.helpers import allsum_run, output_lines, write_script, write_shell_script


@pytest.fixture(autouse=True)
def empty_folder_and_no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def environments(*flags):
    lines = output_lines(allsum_run(*flags, write_script("print(json.dumps(dict(os.environ)))")))
    return sorted(map(json.loads, lines), key=lambda environment: int(environment["RANK"]))


@pytest.mark.parametrize(
    ("line", "same_as"),
    [
        ("-np 4", "-n 4"),
        ("--np=4", "-n 4"),
        ("-n4", "-n 4"),
        ("--nproc_per_node=4", "-N 4"),
        ("-hostfile h -wdir d -tag-output", "--hostfile h --wdir d --tag-output"),
        ("--nnodes 2:2 --node_rank 1", "--nnodes 2 --node-rank 1"),
        ("--bind-to core:overload-allowed", "--bind-to core"),
        ("--master_addr [::1]", "--master-addr ::1"),
        ("-n 2 --", "-n 2"),
    ],
)
def test_spellings(line, same_as):
    assert parse_options([*line.split(), "program"]) == parse_options([*same_as.split(), "program"])


def test_every_flag_of_the_real_torchrun_is_taken_or_refused_by_name():
    from torch.distributed.run import get_args_parser

    values = {"rdzv_backend": "c10d"}
    for action in get_args_parser()._actions:
        for spelling in action.option_strings:
            words = [spelling, *([] if action.nargs == 0 else [values.get(action.dest, "1")]), "program"]
            if action.dest.replace("_", "-") in FLAGS:
                assert parse_options(words).program == ("program",)
            else:
                with pytest.raises(ValueError, match=f"^{spelling} is not supported"):
                    parse_options(words)


def test_every_variable_of_the_real_torchrun_acts_as_its_flag_or_is_refused_by_name(monkeypatch):
    from torch.distributed.argparse_util import check_env, env
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions:
        name, value = f"PET_{action.dest.upper()}", "c10d" if action.dest == "rdzv_backend" else "2"
        is_read, is_supported = isinstance(action, env | check_env), action.dest.replace("_", "-") in FLAGS
        flag = [action.option_strings[0], *[value] * (action.nargs != 0)] if is_read and is_supported else []
        expected = parse_options([*flag, "program"])
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            if is_supported or not is_read:
                assert parse_options(["program"])._replace(variables=()) == expected
                continue
            with pytest.raises(ValueError, match=f"^{name} is '2', but .* is not supported"):
                parse_options(["program"])
            patch.setenv(name, "0" if action.default is False else str(action.default or ""))
            assert parse_options(["program"]) == expected


def test_kubeflows_variables_describe_the_job(monkeypatch):
    pod = {"NNODES": "3", "NPROC_PER_NODE": "2", "NODE_RANK": "1", "MASTER_ADDR": "::1", "MASTER_PORT": "23456"}
    for name, value in (pod | {"STANDALONE": "0", "RDZV_ENDPOINT": ""}).items():
        monkeypatch.setenv(f"PET_{name}", value)
    names = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    assert [[each[name] for name in names] for each in environments()] == [[rank, "6", "::1", "23456"] for rank in "23"]


@pytest.mark.parametrize("flag", ["-n", "--nproc-per-node"])
@pytest.mark.parametrize("value", ["2", "nonsense"])
def test_a_flag_wins_over_a_variable(monkeypatch, flag, value):
    expected = parse_options([flag, "3", "program"])
    monkeypatch.setenv("PET_NPROC_PER_NODE", value)
    assert parse_options([flag, "3", "program"]) == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("PET_NNODES", "1:4", "PET_NNODES is '1:4'; expected a fixed number"),
        ("PET_NPROC_PER_NODE", "1000000000", "PET_NPROC_PER_NODE is '1000000000'; expected a whole number from 1 to"),
        ("PET_STANDALONE", "yes", "PET_STANDALONE is 'yes'; expected 0 or 1"),
        ("PET_NODE_RANK", "1", "nodes count from 0 (with flags from PET_NODE_RANK)"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, capsys, name, value, cause):
    monkeypatch.setenv(name, value)
    assert cli.main(["run", "--dry-run", "true"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("line", ["-- cut -d : -f 1", "cut -d: -f 1", "cut -f 1 -d :"])
def test_a_colon_that_starts_no_second_program_is_an_argument(line):
    assert output_lines(allsum_run(*line.split(), input="a:b\n")) == ["a"]


def test_ranks_get_torchruns_environment():
    flags = "--nnodes 3 --node-rank 1 --nproc-per-node 2 --rdzv-endpoint [::1]:1234 --rdzv-id job --max-restarts 4"
    expected = {
        "RANK": "3",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "6",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "1",
        "GROUP_WORLD_SIZE": "3",
        "ROLE_NAME": "default",
        "ROLE_RANK": "3",
        "ROLE_WORLD_SIZE": "6",
        "MASTER_ADDR": "::1",
        "MASTER_PORT": "1234",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "4",
    }
    _, second = environments(*flags.split())
    assert {name: second[name] for name in expected} == expected


def test_standalone_overrides_the_endpoint():
    (only,) = environments("--standalone", "--rdzv-endpoint", "n.invalid:1")
    assert only["MASTER_ADDR"] == "127.0.0.1"
    assert int(only["MASTER_PORT"]) > 1023


def test_x_sets_and_passes_on_variables(monkeypatch):
    monkeypatch.setenv("KEPT", "here")
    (only,) = environments("-x", "KEPT", "-x", "NEW=a=b c", "-x", "EMPTY=", "-x", "OMP_NUM_THREADS=77")
    assert [only[name] for name in ("KEPT", "NEW", "EMPTY", "OMP_NUM_THREADS")] == ["here", "a=b c", "", "77"]


def test_local_hosts_and_mpiruns_no_ops_need_no_mpirun(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert len(environments("-H", "localhost:2", "-n", "3", "--oversubscribe", "--allow-run-as-root")) == 3


@pytest.mark.parametrize("program", [["tool.py"], ["-m", "tool"], ["python", "tool.py"], ["tool"], ["./tool"]])
def test_programs_are_found_from_wdir_and_keep_their_arguments(monkeypatch, program):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    write_shell_script(Path("work/tool"), 'exec python tool.py "$@"')
    Path("work/tool.py").write_text("import os, sys; print(os.path.basename(os.getcwd()), sys.argv[1:])")
    arguments = ["-n", "9", "--help", "--", "", "a b"]
    assert output_lines(allsum_run("--wdir", "work", *program, *arguments)) == [f"work {arguments}"]


def test_no_python_executes_the_file_itself():
    write_shell_script(Path("tool.py"), "echo shell")
    assert output_lines(allsum_run("--no-python", "./tool.py")) == ["shell"]


def test_a_dry_run_shows_every_rank_and_starts_nothing(capsys):
    Path("hosts").write_text("localhost slots=1\nn.a.invalid:2\n")
    assert cli.main(["run", "--dry-run", "--hostfile", "hosts", "--bind-to", "hwthread", "touch", "a b"]) == 0
    assert [line.split(maxsplit=5) for line in capsys.readouterr().out.splitlines()] == [
        ["rank", "host", "gpu", "cores", "threads", "command"],
        ["0", "localhost", "-", str(min(os.sched_getaffinity(0))), "1", "touch 'a b'"],
        ["1", "n.a.invalid", "?", "?", "?", "touch 'a b'"],
        ["2", "n.a.invalid", "?", "?", "?", "touch 'a b'"],
    ]
    assert os.listdir() == ["hosts"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no program to run"),
        ("-n 2 absent", "absent: no such program"),
        ("absent.py", "absent.py: no such script"),
        ("-m absent", "no module named 'absent'"),
        ("./bad-hosts", "./bad-hosts is not executable"),
        ("-n 0 touch started", "-n is '0'"),
        ("-n -1 touch started", "-n is '-1'"),
        ("-n 1000000000 touch started", "from 1 to 1048576"),
        ("--nnodes 1000000000 touch started", "from 1 to 1048576"),
        ("-N 1000000000 touch started", "from 1 to 4096"),
        ("--dry-run -n 4097 touch started", "one machine would have 4097 ranks; the limit is 4096"),
        ("--dry-run --nnodes 1000000 -N 2 touch started", "2000000 ranks; the limit is 1048576"),
        ("--dry-run -H localhost:1000000000 touch started", "the limit is 1048576"),
        ("--dry-run --hostfile big-hosts touch started", "5000 ranks; the limit is 4096"),
        ("--dry-run -H localhost:1 --oversubscribe -n 1000000 touch started", "the limit is 4096"),
        ("-n 1 touch started : -n 1 touch started", "':' would start a second program"),
        ("touch started : touch started", "put -- before the program"),
        ("-n touch started", "-n is 'touch'"),
        ("-n", "-n needs a value"),
        ("--log-dir --mpi touch started", "--log-dir needs a value"),
        ("--mpi=no touch started", "--mpi takes no value"),
        ("-H localhost:2 -n 3 touch started", "only 2 slots"),
        ("--hostfile bad-hosts touch started", "bad-hosts, line 2"),
        ("--hostfile absent touch started", "absent: No such file"),
        ("--wdir absent touch started", "--wdir is 'absent'"),
        ("--log-dir bad-hosts touch started", "Not a directory"),
        ("--map-by node touch started", "--map-by is not supported"),
        ("-npernode 2 touch started", "-npernode is not supported"),
        ("--nnode=2 touch started", "did you mean --nnodes?"),
        ("--nnodes 1:4 touch started", "elastic ranges are not supported"),
        ("--nnodes 2 --node-rank 2 touch started", "--node-rank is 2"),
        ("--nnodes 2 -n 3 touch started", "cannot share equally"),
        ("--nnodes 2 --standalone touch started", "--standalone means one machine"),
        ("--nnodes 2 --rdzv-backend c10d touch started", "needs --rdzv-endpoint"),
        ("--nnodes 2 --mpi touch started", "cannot go with --hostfile, -H or --mpi"),
        ("--rdzv-backend etcd touch started", "--rdzv-backend is 'etcd'"),
        ("--master-port 70000 touch started", "from 0 to 65535"),
        ("--nproc-per-node gpu touch started", "CUDA not available"),
        ("-n 4 -N 2 touch started", "makes only 2"),
        ("--bind-to board touch started", "--bind-to is 'board'"),
        ("--timeout nan touch started", "a number of seconds"),
        ("-x NEVER_SET touch started", "-x is 'NEVER_SET'"),
        ("-m --no-python touch started", "cannot go with --no-python"),
        ("--keep-going --max-restarts 1 touch started", "choose one"),
        ("--keep-going --mpi touch started", "--keep-going cannot go with --mpi"),
    ],
)
def test_bad_input_is_one_line_and_starts_no_rank(line, cause):
    Path("bad-hosts").write_text("localhost\nlocalhost slots=many\n")
    Path("big-hosts").write_text("localhost slots=5000\nn.invalid slots=1\n")
    result = allsum_run(*shlex.split(line))
    assert result.returncode != 0
    assert re.fullmatch(f"allsum run: .*{re.escape(cause)}.*\n", result.stderr)
    assert not Path("started").exists()
