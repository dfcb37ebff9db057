"""From options to a job. Every refusal happens here, before a rank starts."""

import os
import resource
from typing import NamedTuple

from allsum.launch import readers
from allsum.launch.binding import format_cpu_list
from allsum.launch.gpus import Gpu
from allsum.launch.hosts import Host
from allsum.launch.job import Job, is_free
from allsum.launch.launchers import new_job_name
from allsum.launch.layout import lay_out, plan_binding
from allsum.launch.logs import plan_logs
from allsum.launch.options import Options
from allsum.launch.program import find_command

# torchrun's defaults.
STATIC_PORT = 29500
C10D_PORT = 29400

_OWN_DESCRIPTORS = 16  # what the supervisor holds beside the ranks' streams


class Plan(NamedTuple):
    job: Job
    hosts: list[Host | None]  # one for each node; None where another launcher starts the ranks
    meeting_point: tuple[str, int] | None  # set when the nodes must meet to learn their numbers


def make_plan(options: Options, gpus: list[Gpu]) -> Plan:
    if options.standalone:
        if options.nodes > 1:
            raise ValueError(f"--standalone means one machine, but --nnodes is {options.nodes}")
        options = options._replace(backend="c10d", run_id=None)
    if options.backend == "static" and options.node_rank >= options.nodes:
        raise ValueError(f"--node-rank is {options.node_rank}, but --nnodes is {options.nodes}; nodes count from 0")

    hosts, ranks_by_node, round_robin = lay_out(options, gpus)
    remote = any(host and not host.is_local for host in hosts)
    needs_mpirun = [flag.words[0] for flag in options.mpirun_flags if not flag.is_for_remote_hosts]
    needs_mpirun += ["--mpi"] * options.mpi
    _refuse_conflicts(options, needs_mpirun, remote)
    options = options._replace(mpi=bool(needs_mpirun))

    directory = os.path.abspath(options.directory or os.curdir)
    runs_here = any(host and host.is_local for host in hosts)
    if runs_here and not os.path.isdir(directory):
        raise ValueError(f"--wdir is {options.directory!r}, which is not a directory")
    address, port = _master(options, hosts[0] if remote else None)
    bind_to, cpu_map = plan_binding(options)
    name = new_job_name()
    run_id = options.run_id or name[:8]
    job = Job(
        command=find_command(options, directory, check=runs_here),
        directory=directory,
        exports=dict(options.exports),
        ranks_by_node=ranks_by_node,
        round_robin=round_robin,
        node_rank=next(node for node, host in enumerate(hosts) if host),
        role=options.role,
        nodes_of_other_roles=[],
        master_address=address,
        master_port=port,
        name=name,
        run_id=options.run_id or (run_id if options.nodes == 1 else "none"),
        under_mpirun=options.mpi or remote,
        bind_to=bind_to,
        cpu_map=cpu_map,
        logs=plan_logs(options, run_id, name, os.environ),
        reads_input=options.stdin != "none",
        stop_signals=options.stop_signals,
        timeout_seconds=options.timeout_seconds or None,
        shutdown_seconds=_shutdown_seconds(options),
        max_restarts=options.max_restarts,
        keep_going=options.keep_going or options.replacements is not None,
        replacements=options.replacements,
        trace=options.trace and os.path.abspath(options.trace),
    )
    return Plan(job, hosts, _meeting_point(options))


def _refuse_conflicts(options: Options, needs_mpirun: list[str], remote: bool) -> None:
    mpi = needs_mpirun[0] if needs_mpirun else "--mpi"
    if options.nodes > 1 and (needs_mpirun or options.hostfile or options.hosts):
        raise ValueError(f"--nnodes needs a launcher on each machine, so it cannot go with --hostfile, -H or {mpi}")
    if options.nodes > 1 and options.rank_by == "node":
        raise ValueError("--rank-by node needs -H or --hostfile; with --nnodes, each machine's ranks are consecutive")
    going_on = "--replace" if options.replacements is not None else "--keep-going" if options.keep_going else None
    if going_on and options.max_restarts:
        raise ValueError(f"{going_on} and --max-restarts are two answers to a failure; choose one")
    if (needs_mpirun or remote) and (going_on or options.max_restarts):
        flag = going_on or "--max-restarts"
        raise ValueError(f"{flag} cannot go with {mpi} or remote hosts, because mpirun ends the job when a rank fails")


def _master(options: Options, first_host: Host | None) -> tuple[str, int | None]:
    """MASTER_ADDR and MASTER_PORT. `first_host` is rank 0's, if the job leaves this machine."""
    address, port = options.master_address, options.master_port
    if options.backend != "static":  # torchrun ignores both, so neither may make the job fail
        address, port = options.local_address, port if port and is_free(port) else None
    else:
        if options.endpoint:
            address, port = options.endpoint[0], options.endpoint[1] or port
        port = port or (STATIC_PORT if options.nodes > 1 else None)
    if first_host and not address:
        address = os.uname().nodename if first_host.is_local else first_host.name
    return address or "127.0.0.1", port


def _meeting_point(options: Options) -> tuple[str, int] | None:
    if options.backend == "static" or options.nodes == 1:
        return None
    if options.backend != "c10d":
        raise ValueError(f"--rdzv-backend {options.backend} is not supported; use c10d, with one node as the endpoint")
    if options.store_type != "tcp":
        raise ValueError(f"--rdzv-conf store_type={options.store_type} is not supported; use one node as the endpoint")
    if options.endpoint is None or options.endpoint[1] == 0:
        raise ValueError("--rdzv-backend c10d needs --rdzv-endpoint HOST[:PORT], the same on every node")
    return options.endpoint[0], options.endpoint[1] or C10D_PORT


def _shutdown_seconds(options: Options) -> float | None:
    text = os.environ.get(name := "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if options.shutdown_seconds is not None or not text:
        return options.shutdown_seconds
    try:
        return readers.seconds(text)
    except ValueError as expected:
        raise ValueError(f"{name} is {text!r}; expected {expected}") from None


def require_resources(plan: Plan) -> None:
    """Refuse a job that this machine, as it is now, would fail after some of its ranks had started."""
    job = plan.job
    if any(host and host.is_local for host in plan.hosts):
        job.logs.create_folder()
        if job.trace:
            _create_trace(job.trace, job.name)
    if job.replacements is not None:
        _require_replaceable(job)
    if job.under_mpirun:
        return
    needed = job.local_size * (4 if job.logs.folder else 2) + _OWN_DESCRIPTORS
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise ValueError(f"{job.local_size} ranks need {needed} open files, but `ulimit -n` is {limit}; raise it")
    serves_other_nodes = len(plan.hosts) > 1 and job.node_rank == 0 and not plan.meeting_point
    if serves_other_nodes and job.master_port and not is_free(job.master_port):
        raise ValueError(f"rank 0 cannot listen on port {job.master_port}; give every node another --master-port")


def _create_trace(path: str, job: str) -> None:
    from allsum.launch.trace_file import TraceFile

    try:
        TraceFile(path, job).close()
    except OSError as error:
        raise ValueError(f"--trace is {path!r}, which cannot be written: {error.strerror}") from None


def _require_replaceable(job: Job) -> None:
    from importlib.util import find_spec

    from allsum.launch.roster import MOST_RANKS

    if job.size > MOST_RANKS:
        raise ValueError(f"the job would have {job.size} ranks; with --replace the limit is {MOST_RANKS}")
    if job.size > job.local_size and not find_spec("torch"):
        raise ValueError("--replace on several machines needs PyTorch: pip install 'allsum[torch]'")


def describe_plan(plan: Plan, gpus: list[Gpu]) -> str:
    """A table with a row for each rank that this launcher would start."""
    import shlex

    rows = []
    command = shlex.join(plan.job.command)
    for node_rank, host in enumerate(plan.hosts):
        if host is None:
            continue
        job = plan.job._replace(node_rank=node_rank)
        # Another machine's GPUs and cores are chosen there.
        seats = [("?", "?", "?")] * job.local_size
        if host.is_local:
            threads = (os.environ | job.exports).get("OMP_NUM_THREADS")
            seats = [
                (seat.gpu.label if seat.gpu else "-", format_cpu_list(seat.cpus), threads or str(seat.threads))
                for seat in job.seats(gpus)
            ]
        rows += [(str(job.rank_of(index)), host.name, *seat, command) for index, seat in enumerate(seats)]
    rows = [("rank", "host", "gpu", "cores", "threads", "command"), *sorted(rows, key=lambda row: int(row[0]))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
