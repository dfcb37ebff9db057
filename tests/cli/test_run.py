"""The flags of `allsum run`: what ranks get from them, and what is refused."""

import json
import os
import re
import resource
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

from allsum import cli
from allsum.launch.flags import parse_options
from allsum.launch.grammar import FLAGS, REFUSED, key_of
from allsum.launch.job import free_port
from allsum.launch.options import Options
from tests.launch.helpers import allsum_run, find_mpirun, output_lines, run, write_script, write_shell_script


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
        ("--nproc 4 --nnode=2 --master_ad a", "-N 4 --nnodes 2 --master-addr a"),
        ("-t3 -r 0:1,1:0,0:2", "--tee 3 --redirects 0:2"),
        ("--rdzv_endpoint= --rdzv_conf= --local-ranks-filter= --log_dir=a --log_dir= --tee 0", ""),
        ("--monitor-interval 5 --start-method fork --use_env --logs-specs default -q", ""),
        ("--numa-binding node", "--bind-to numa"),
        ("-c 4 -npernode 2", "-n 4 -N 2"),
        ("-ppn 2", "-N 2"),
        ("-pernode", "-N 1"),
        ("--map-by ppr:2:node:OVERSUBSCRIBE", "-N 2 --map-by slot --oversubscribe"),
        ("-npersocket 2 --cpus-per-proc 3", "--map-by ppr:2:socket:pe=3"),
        ("-bind-to core:2", "--map-by :PE=2 --bind-to-core"),
        ("--bynode", "--map-by NODE"),
        ("-mca rmaps_base_oversubscribe 1 -mca hwloc_base_binding_policy none", "--oversubscribe --bind-to none"),
        ("-mca mca_base_env_list A=1;PATH", "-x A=1 -x PATH"),
        ("-genv A -b -env C=d=e -genvlist PATH,PATH", "-x A=-b -x C=d=e -x PATH -x PATH"),
    ],
)
def test_spellings(line, same_as):
    assert parse_options([*line.split(), "program"]) == parse_options([*same_as.split(), "program"])


# For each option of torchrun: a value, and the fields that it sets, or the advice with which it is refused.
TORCHRUN = {
    "help": (None, {"help": True}),
    "nnodes": ("2:2", {"nodes": 2}),
    "nproc_per_node": ("2", {"ranks_per_node": 2}),
    "rdzv_backend": ("c10d", {"backend": "c10d"}),
    "rdzv_endpoint": ("a:1", {"endpoint": ("a", 1)}),
    "rdzv_id": ("a", {"run_id": "a"}),
    "rdzv_conf": (
        "join_timeout=5, read_timeout=9,is_host=No,last_call_timeout=1",
        {"join_seconds": 5, "least_join_seconds": 9, "serves_store": False},
    ),
    "standalone": (None, {"standalone": True}),
    "max_restarts": ("2", {"max_restarts": 2}),
    "monitor_interval": ("5", {}),
    "start_method": ("fork", {}),
    "event_log_handler": ("console", "use torchrun"),
    "role": ("a", {"role": "a"}),
    "module": (None, {"module": True}),
    "no_python": (None, {"no_python": True}),
    "run_path": (None, {"run_path": True}),
    "log_dir": ("a", {"log_folder": "a"}),
    "redirects": ("0:1,1:2", {"redirects": ((0, 1), (1, 2))}),
    "tee": ("1:3", {"tee": ((1, 3),)}),
    "local_ranks_filter": ("0,2", {"shown_ranks": (0, 2)}),
    "duplicate_stdout_filters": ("a", "use --tee"),
    "duplicate_stderr_filters": ("a", "use --tee"),
    "node_rank": ("1", {"node_rank": 1}),
    "master_addr": ("a", {"master_address": "a"}),
    "master_port": ("1", {"master_port": 1}),
    "local_addr": ("a", {"local_address": "a"}),
    "logs_specs": ("own", "use --tee"),
    "numa_binding": ("core-complex", {"bind_to": "l3cache"}),
    "signals_to_handle": ("SIGTERM, SIGUSR1", {"stop_signals": (signal.SIGUSR1,)}),
    "shutdown_timeout": ("5", {"shutdown_seconds": 5}),
    "virtual_local_rank": (None, "choose the device by LOCAL_RANK"),
}


def torchrun_options():
    from torch.distributed.run import get_args_parser

    return [action for action in get_args_parser()._actions if action.option_strings]


def assert_read_as(words, name, expected):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=f"^{name} is .*not supported; .*{expected}"):
            parse_options([*words, "program"])
    else:
        assert parse_options([*words, "program"])._replace(variables=()) == Options(("program",), **expected)


def test_every_flag_of_the_real_torchrun_is_taken_or_refused_by_name():
    for action in torchrun_options():
        value, expected = TORCHRUN[action.dest]
        for spelling in action.option_strings:
            assert_read_as([spelling] if action.nargs == 0 else [spelling, value], spelling, expected)
            if action.nargs != 0 and action.default is not None:  # a launch script may spell out every default
                assert parse_options([spelling, str(action.default or "") or "0" * (action.default == 0), "a"]).program
            for choice in action.choices or ():
                assert parse_options([spelling, choice, "program"]).program == ("program",)


def test_every_variable_of_the_real_torchrun_acts_as_its_flag(monkeypatch):
    from torch.distributed.argparse_util import check_env, env

    for action in torchrun_options():
        name, (value, expected) = f"PET_{action.dest.upper()}", TORCHRUN[action.dest]
        with monkeypatch.context() as patch:
            patch.setenv(name, value or "1")
            assert_read_as([], name, expected if isinstance(action, env | check_env) else {})
            patch.setenv(name, "0" if action.default is False else "")
            assert_read_as([], name, {})


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_every_flag_that_the_real_mpirun_lists_is_taken_or_refused_with_advice(flavour):
    arguments = ["--allow-run-as-root", "--help", "all"] if flavour == "openmpi" else ["--help"]
    text = run([find_mpirun(flavour), *arguments]).stdout
    listed = re.findall(r"[\w-]+", " ".join(re.findall(r"(?m)^ {0,4}(-\S+)", text)))
    if not listed:
        pytest.skip("from version 5, Open MPI's --help lists no flags")
    assert {key_of(spelling) for spelling in listed} - FLAGS.keys() - REFUSED.keys() == set()


def test_the_manual_names_every_flag_that_is_taken():
    named = re.findall(r"`(-[\w-]+)", (Path(__file__).parents[2] / "docs/launch.md").read_text())
    assert FLAGS.keys() - set(map(key_of, named)) == {"h", "help"}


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


def test_x_takes_a_prefix_and_only_warns_of_an_unset_variable(monkeypatch, capsys):
    monkeypatch.setenv("ZZ_ONE", "1")
    assert parse_options(["-x", "ZZ_*", "-x", "NEVER_SET", "true"]).exports == (("ZZ_ONE", "1"),)
    assert cli.main(["run", "--dry-run", "-x", "NEVER_SET", "true"]) == 0
    assert capsys.readouterr().err == "allsum run: NEVER_SET is not set, so it is not passed on\n"


@pytest.mark.parametrize(
    "flags", ["--standalone", "--rdzv-backend etcd", "--rdzv-backend c10d --rdzv-endpoint localhost:0"]
)
def test_the_static_flags_cannot_break_another_rendezvous(flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        (only,) = environments(*flags.split(), "--node-rank=3", "--master-addr=n.invalid", "--master-port", port)
    assert (only["RANK"], only["MASTER_ADDR"]) == ("0", "127.0.0.1")
    assert only["MASTER_PORT"] != port


def test_a_port_that_is_taken_starts_no_rank():
    with socket.create_server(("127.0.0.1", port := free_port())):
        result = allsum_run("--nnodes=2", "--master-port", port, "touch", "started")
    assert (result.returncode, os.listdir()) == (2, [])
    assert f"cannot listen on port {port}" in result.stderr


@pytest.mark.parametrize(("ranks", "started"), [(24, ["started"]), (25, [])])
def test_too_few_open_files_start_no_rank(ranks, started):
    result = allsum_run(
        "-n", ranks, "touch", "started", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert os.listdir() == started
    assert result.stderr == (
        "" if started else "allsum run: 25 ranks need 66 open files, but `ulimit -n` is 64; raise it\n"
    )


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("-np 4 -H a:2,b:2 --bind-to none --map-by slot -x PATH --mca pml ob1 --mca btl ^openib", "aabb"),
        ("-np 4 -H a:4,b:4 --map-by socket", "aaaa"),
        ("-np 5 -H a:4,b:4 --map-by node", "ababa"),
        ("-H a:1,b:3,c:2 --map-by node", "abcbcb"),
        ("-np 4 -H a:4,b:4 --map-by node --rank-by slot", "aabb"),
        ("-np 5 -H a:4,b:4 --rank-by node", "abaaa"),
        ("-np 5 -H a:1,b:2 --map-by node:OVERSUBSCRIBE", "ababb"),
        ("-H a:4,b:4 --map-by ppr:2:node:PE=4", "aabb"),
        ("-H localhost:2,a:2 --nolocal", "aa"),
        ("-n 4 -hosts a,b", "abab"),
        ("-n 4 -hosts a:2,b:2", "aabb"),
        ("-ppn 2 -hosts a:1,b:1 -iface eth0 -genvall", "aabb"),
    ],
)
def test_ranks_go_to_the_hosts_that_mpirun_would_choose(capsys, flags, hosts):
    assert cli.main(["run", "--dry-run", *re.sub(r"\b[abc]\b", r"\g<0>.invalid", flags).split(), "true"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [[str(rank), f"{host}.invalid"] for rank, host in enumerate(hosts)]


def test_report_bindings_shows_the_plan_and_starts_it():
    result = allsum_run("--report-bindings", "--stdin", "none", "sh", "-c", "cat; echo ran", input="unread")
    assert result.stdout == "ran\n"
    assert result.stderr.split()[:8] == ["rank", "host", "gpu", "cores", "threads", "command", "0", "localhost"]


def test_run_path_takes_any_name_and_python_exec_any_interpreter(monkeypatch):
    Path("tool").write_text("print('python')")
    assert output_lines(allsum_run("--run-path", "--no-python", "tool")) == ["python"]
    monkeypatch.setenv("PYTHON_EXEC", "echo")
    assert output_lines(allsum_run("-m", "elsewhere")) == ["-m elsewhere"]


def test_local_hosts_and_mpiruns_no_ops_need_no_mpirun(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert (
        len(environments("-H", "localhost:2", "-n", "3", "--oversubscribe", "--allow-run-as-root", "--prefix=/a")) == 3
    )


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
        ("--map-by seq touch started", "--map-by is 'seq'; expected slot, node"),
        ("--map-by socket:SPAN touch started", "SPAN is not supported"),
        ("--map-by ppr:0:node touch started", "a whole number from 1"),
        ("--map-by ppr:1:hwthread -N 4000 touch started", "-N is 4000, but 1 on each hwthread"),
        ("--rankfile ranks touch started", "--rankfile is not supported; use --hostfile"),
        ("--mca pml", "--mca needs a value: NAME VALUE"),
        ("--mca pml ob1 --keep-going touch started", "--keep-going cannot go with --mca"),
        ("-H localhost --nolocal touch started", "no other is named"),
        ("--tee 4 touch started", "--tee is '4'"),
        ("--tee 1:3 --log-dir bad-hosts -n 2 touch started", "Not a directory"),
        ("--local-ranks-filter 0-1 touch started", "expected local ranks"),
        ("--rdzv-conf join_timeout touch started", "expected KEY=VALUE"),
        ("--rdzv-conf is_host=maybe touch started", "is_host to be one of"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-conf store_type=file touch started", "store_type=file"),
        ("--signals-to-handle SIGKILL touch started", "expected one of SIGTERM"),
        ("--log logs touch started", "could be --log-dir, --logs-specs"),
        ("--nnnodes=2 touch started", "did you mean --nnodes?"),
        ("--nnodes 1:4 touch started", "elastic ranges are not supported"),
        ("--nnodes 2 --node-rank 2 touch started", "--node-rank is 2"),
        ("--nnodes 2 -n 3 touch started", "cannot share equally"),
        ("--nnodes 2 --standalone touch started", "--standalone means one machine"),
        ("--nnodes 2 --rdzv-backend c10d touch started", "needs --rdzv-endpoint"),
        ("--nnodes 2 --mpi touch started", "cannot go with --hostfile, -H or --mpi"),
        ("--rdzv-backend zeus touch started", "--rdzv-backend is 'zeus'"),
        ("--nnodes 2 --rdzv-backend etcd touch started", "etcd is not supported; use c10d"),
        ("--master-port 70000 touch started", "from 0 to 65535"),
        ("--nproc-per-node gpu touch started", "CUDA not available"),
        ("-n 4 -N 2 touch started", "makes only 2"),
        ("--bind-to board touch started", "--bind-to is 'board'"),
        ("--timeout nan touch started", "a number of seconds"),
        ("-x 1=2 touch started", "-x is '1=2'"),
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
