"""Every flag of torchrun and of Open MPI's and MPICH's mpirun, and what `allsum run` does with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from allsum.launch import readers
from allsum.launch.binding import BINDINGS
from allsum.launch.logs import MPICH_TAG, OPEN_MPI_TAG
from allsum.launch.options import MpirunFlag


class Flag(NamedTuple):
    spellings: str
    field: str  # of `Options`; empty if `read` returns the fields
    summary: str = ""
    value: str = ""  # a name for each word that follows the flag
    read: Callable[..., Any] | None = None  # by default the word itself, or True if there is none


def _sets(spellings: str, summary: str = "", **fields: Any) -> Flag:
    return Flag(spellings, "", summary, "", lambda: fields)


def _no_effect(spellings: str, value: str, check: Callable[[str], Any]) -> Flag:
    def read(text: str) -> readers.Fields:
        check(text)
        return {}

    return Flag(spellings, "", "", value, read)


def _handed_on(mpi: str, usages: str, is_for_remote_hosts: bool = False) -> list[Flag]:
    def flag(usage: str) -> Flag:
        name, _, value = usage.strip().partition(" ")
        return Flag(
            name, "mpirun_flags", "", value, lambda *words: (MpirunFlag(mpi, (name, *words), is_for_remote_hosts),)
        )

    return list(map(flag, usages.split(",")))


# The flags that --help shows.
SECTIONS = {
    "ranks": (
        Flag("-n -np -c", "ranks", "ranks in all (default: one for each GPU, else one)", "N", readers.count),
        Flag(
            "-N --nproc-per-node",
            "ranks_per_node",
            "ranks on each machine, or gpu|cpu|auto",
            "N",
            readers.ranks_per_node,
        ),
        Flag("-m --module", "module", "PROGRAM is a Python module"),
        Flag("--no-python", "no_python", "execute PROGRAM itself, even if it ends in .py"),
        Flag("--run-path", "run_path", "PROGRAM is a Python script, whatever its name"),
        Flag("-x --set-env", "", "set or pass on a variable; may be repeated", "NAME[=VALUE]", readers.export),
        Flag("--wdir -wd", "directory", "the ranks' working directory", "DIR"),
        Flag("--role", "role", "the ranks' ROLE_NAME", "NAME"),
        Flag("--map-by", "", "slot, node, UNIT or ppr:N:UNIT, and :PE=CORES", "POLICY", readers.mapping),
        Flag("--rank-by", "rank_by", "slot, or node to number round the hosts", "POLICY", readers.ranking),
        Flag("--bind-to", "", "|".join(BINDINGS), "UNIT", readers.binding),
        Flag("--numa-binding", "bind_to", "|".join(readers.NUMA_BINDINGS), "MODE", readers.numa_binding),
        Flag("--mpi", "mpi", "make the ranks one MPI world, for mpi4py"),
        Flag("--dry-run", "dry_run", "show each rank's host, GPU, cores and command; start nothing"),
        Flag("-v --verbose", "show_plan", "show the same, and start them"),
    ),
    "output and failure": (
        _sets("--tag-output", "start each line with its rank", tag=OPEN_MPI_TAG),
        Flag("--log-dir", "log_folder", "also save each rank's output under DIR", "DIR"),
        Flag(
            "-t --tee",
            "tee",
            "save and show: 1 stdout, 2 stderr, 3 both, or LOCAL_RANK:N,...",
            "STREAMS",
            readers.streams,
        ),
        Flag("-r --redirects", "redirects", "save and do not show", "STREAMS", readers.streams),
        Flag("--local-ranks-filter", "shown_ranks", "show only these ranks' output", "RANK,...", readers.local_ranks),
        Flag("--stdin", "stdin", "the rank that reads standard input", "0|none", readers.one_of("0", "none")),
        Flag("--timeout", "timeout_seconds", "stop the job after this long", "SECONDS", readers.seconds),
        Flag("--shutdown-timeout", "shutdown_seconds", "time that ranks get to stop", "SECONDS", readers.seconds),
        Flag(
            "--signals-to-handle", "stop_signals", "let SIGUSR1 or SIGUSR2 stop the job", "NAMES", readers.stop_signals
        ),
        Flag("--max-restarts", "max_restarts", "start all ranks again after a failure", "N", readers.index),
        Flag("--keep-going", "keep_going", "let the other ranks go on when one fails"),
        Flag("--replace", "replacements", "start a failed rank again, while the others go on", "N", readers.index),
        Flag("--trace", "trace", "write a timeline of all ranks' calls, for Perfetto", "FILE"),
    ),
    "several machines, started from one (through mpirun)": (
        Flag("--hostfile --machinefile", "hostfile", "hosts and their slots", "FILE"),
        Flag("-H --host", "hosts", "hosts and their slots", "HOST[:SLOTS],...", lambda text: (text,)),
        Flag("--oversubscribe", "oversubscribe", "allow more ranks than slots"),
        Flag("--nolocal", "no_local", "leave this machine out"),
        Flag("--allow-run-as-root", "allow_run_as_root", "let mpirun reach other machines as root"),
        Flag("--mca", "", "handed on to Open MPI; implies --mpi", "NAME VALUE", readers.mca_parameter("--mca")),
    ),
    "several machines, started on each (as with torchrun)": (
        Flag("--nnodes", "nodes", "the number of machines", "N", readers.node_count),
        Flag("--node-rank", "node_rank", "this machine's index", "N", readers.index),
        Flag("--master-addr", "master_address", "where rank 0 is (default: 127.0.0.1)", "HOST", readers.address),
        Flag(
            "--master-port",
            "master_port",
            "its port (default: a free one; 29500 across machines)",
            "PORT",
            readers.port,
        ),
        Flag("--standalone", "standalone", "one machine; overrides the --rdzv flags"),
        Flag(
            "--rdzv-backend",
            "backend",
            "static, or c10d to number the machines",
            "NAME",
            readers.one_of("static", "c10d", "etcd", "etcd-v2"),
        ),
        Flag("--rdzv-endpoint", "endpoint", "where the machines meet", "HOST[:PORT]", readers.endpoint),
        Flag("--rdzv-id", "run_id", "the job's name", "NAME"),
        Flag("--rdzv-conf", "", "join_timeout=SECONDS, is_host=0|1", "KEY=VALUE,...", readers.rendezvous_settings),
        Flag("--local-addr", "local_address", "how others reach this machine, with c10d", "HOST", readers.address),
    ),
    "help": (Flag("-h --help", "help", "show this text"),),
}

_TORCHRUN = (
    _no_effect("--monitor-interval", "SECONDS", readers.seconds),
    _no_effect("--start-method", "METHOD", readers.one_of("spawn", "fork", "forkserver")),
    _sets("--use-env"),
    Flag("--event-log-handler", "", "", "NAME", readers.only("null", "use torchrun for its events")),
    Flag("--logs-specs", "", "", "NAME", readers.only("default", "use --tee and --redirects")),
    Flag("--duplicate-stdout-filters", "", "", "WORDS", readers.only("", "use --tee, and grep the logs")),
    Flag("--duplicate-stderr-filters", "", "", "WORDS", readers.only("", "use --tee, and grep the logs")),
)

_OPEN_MPI = (
    Flag("--npernode", "ranks_per_node", "", "N", readers.local_count),
    Flag("--npersocket", "", "", "N", lambda text: readers.mapping(f"ppr:{text}:socket")),
    Flag("--ppr", "", "", "N:UNIT", lambda text: readers.mapping(f"ppr:{text}")),
    Flag("--cpus-per-proc --cpus-per-rank", "units_per_rank", "", "N", readers.local_count),
    Flag("--default-hostfile", "hostfile", "", "FILE"),
    Flag("--display", "show_plan", "", "WHAT", bool),
    Flag("--display-map --display-allocation --report-bindings", "show_plan"),
    Flag("--do-not-launch", "dry_run"),
    Flag("--use-hwthread-cpus", "use_hwthreads"),
    _sets("--pernode", ranks_per_node=1),
    _sets("--nooversubscribe", oversubscribe=False),
    _sets("-q --quiet"),
    *(_sets(f"--by{policy}", map_by=policy) for policy in ("slot", "node", "core")),
    *(_sets(f"--bind-to-{unit}", bind_to=unit) for unit in ("core", "socket")),
    *(Flag(name, "", "", "NAME VALUE", readers.mca_parameter(name)) for name in ("--gmca", "--prtemca", "--pmixmca")),
    *_handed_on(
        "Open MPI",
        "--tune FILE, --am FILE, --output HOW, --output-filename DIR, --timestamp-output, --merge-stderr-to-stdout, "
        "--xml, --report-pid FILE, --report-uri FILE, --tmpdir DIR, --runtime-options OPTIONS, --gpu-support BOOLEAN",
    ),
    *_handed_on(
        "Open MPI",
        "--prefix DIR, --noprefix, --launch-agent COMMAND, --debug-daemons, --leave-session-attached, --show-progress, "
        "--hetero-nodes",
        is_for_remote_hosts=True,
    ),
)

_MPICH = (
    Flag("-f", "", "", "FILE", lambda text: {"hostfile": text, "hosts_as_in_mpich": True}),
    Flag("-hosts -hostlist", "", "", "HOSTS", lambda text: {"hosts": (text,), "hosts_as_in_mpich": True}),
    Flag("-ppn -perhost", "ranks_per_node", "", "N", readers.local_count),
    Flag("-genv -env", "", "", "NAME VALUE", lambda name, value: readers.export(f"{name}={value}")),
    Flag("-genvlist -envlist", "", "", "NAMES", lambda text: readers.export(*text.split(","))),
    Flag("-skip-launch-node", "no_local"),
    _sets("-l -prepend-rank", tag=MPICH_TAG),
    *_handed_on(
        "MPICH",
        "-prepend-pattern PATTERN, -outfile-pattern PATTERN, -errfile-pattern PATTERN, -print-all-exitcodes, "
        "-membind POLICY, -usize SIZE, -nameserver HOST:PORT",
    ),
    *_handed_on(
        "MPICH",
        "-launcher NAME, -launcher-exec PROGRAM, -bootstrap NAME, -bootstrap-exec PROGRAM, -rmk NAME, -iface NAME, "
        "-localhost HOST, -disable-hostname-propagation, -genvall, -envall, -enable-x, -disable-x, -demux NAME",
        is_for_remote_hosts=True,
    ),
)

_REFUSALS = {
    "--virtual-local-rank": "ranks must see their peers' GPUs, so choose the device by LOCAL_RANK",
    "--app -configfile": "a job has one program, so put its flags on this line, or use mpirun itself",
    "--rankfile -rf --cartofile -cf": "use --hostfile with --map-by and --bind-to, or mpirun itself",
    "--cpu-set --cpu-list": "start the launcher under `taskset -c`, whose CPUs the ranks keep to",
    "--add-host --add-hostfile -order-nodes --max-vm-size": "list the hosts in order, with -H or --hostfile",
    "-gpus-per-proc": "each rank takes one GPU, so choose them with -x CUDA_VISIBLE_DEVICES=...",
    "-genvnone -envnone --unset-env": "put `env -i` or `env -u NAME` before the program",
    "--append-env --prepend-env": "give the whole value with -x NAME=VALUE",
    "--path": "give the program's path, or -x PATH=...",
    "-s --preload-binary --preload-files": "copy the files to the same path on every host first",
    "--set-cwd-to-session-dir": "use --wdir",
    "--enable-recovery --continuous --with-ft -disable-auto-cleanup": "use --keep-going, --replace or --max-restarts",
    "--get-stack-traces --report-state-on-timeout": "--timeout names the ranks that are still running",
    "--display-devel-map --display-diffable-map --display-devel-allocation --display-topo": "use --dry-run",
    "--xterm --xml-file": "use --tee or --log-dir",
    "-V --version -info": "use `allsum --version` or `allsum info`",
    "-d --debug --debugger --tv --debug-devel --debug-daemons-file --output-proctable --dvm --hnp --ompi-server "
    "--personality --novm --do-not-resolve --disable-recovery --enable-instant-on-support --fwd-mpirun-port "
    "--index-argv-by-rank --report-child-jobs-separately --report-events --use-regexp --forward-signals "
    "-pmi-port -profile -topolib": "start the ranks with mpirun itself, under which allsum.init works too",
}

# torchrun also takes the start of one of these, and reads each from a variable such as PET_NPROC_PER_NODE.
TORCHRUN_OPTIONS = (
    *("nnodes", "nproc-per-node", "node-rank", "master-addr", "master-port", "local-addr", "standalone", "role"),
    *("rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "module", "no-python", "run-path", "start-method"),
    *("max-restarts", "monitor-interval", "shutdown-timeout", "signals-to-handle", "virtual-local-rank"),
    *("log-dir", "tee", "redirects", "local-ranks-filter", "duplicate-stdout-filters", "duplicate-stderr-filters"),
    *("event-log-handler", "logs-specs", "numa-binding"),
)
WITHOUT_VARIABLE = ("logs-specs", "numa-binding")
# To torchrun, an empty value of these is none. Launch scripts pass unset shell variables to them.
MAY_BE_EMPTY = (
    *("master-addr", "local-addr", "rdzv-endpoint", "rdzv-id", "rdzv-conf", "role", "log-dir", "local-ranks-filter"),
    *("duplicate-stdout-filters", "duplicate-stderr-filters"),
)


def key_of(spelling: str) -> str:
    """mpirun takes one dash or two before any flag, and torchrun underscores for dashes."""
    return spelling.lstrip("-").replace("_", "-")


FLAGS = {
    key_of(spelling): flag
    for flags in (*SECTIONS.values(), _TORCHRUN, _OPEN_MPI, _MPICH)
    for flag in flags
    for spelling in flag.spellings.split()
}
REFUSED = {key_of(spelling): advice for spellings, advice in _REFUSALS.items() for spelling in spellings.split()}
