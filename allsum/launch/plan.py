"""From options to a job. Every refusal happens here, before a rank starts."""

import os
from typing import NamedTuple

from allsum.errors import CudaNotAvailableError
from allsum.launch.binding import format_cpu_list, seat_ranks, this_machine
from allsum.launch.flags import Options
from allsum.launch.gpus import Gpu
from allsum.launch.hosts import Host, deal_ranks, parse_host_lists, read_hostfile, select_hosts
from allsum.launch.job import Job
from allsum.launch.launchers import new_job_name, require_within_limits
from allsum.launch.program import find_command

# torchrun's defaults.
STATIC_PORT = 29500
C10D_PORT = 29400


class Plan(NamedTuple):
    job: Job
    hosts: list[Host | None]  # one for each node; None where another launcher starts the ranks
    meeting_point: tuple[str, int] | None  # set when the nodes must meet to learn their numbers


def make_plan(options: Options, gpus: list[Gpu]) -> Plan:
    if options.standalone:
        if options.nodes > 1:
            raise ValueError(f"--standalone means one machine, but --nnodes is {options.nodes}")
        options = options._replace(backend="static", endpoint=None, run_id=None)
    node_rank = options.node_rank or 0
    if node_rank >= options.nodes:
        raise ValueError(f"--node-rank is {node_rank}, but --nnodes is {options.nodes}; nodes count from 0")

    hosts, ranks_by_node = _layout(options, gpus)
    remote = any(host and not host.is_local for host in hosts)
    under_mpirun = options.mpi or remote
    _refuse_conflicts(options, under_mpirun)

    directory = os.path.abspath(options.directory or os.curdir)
    runs_here = any(host and host.is_local for host in hosts)
    if runs_here and not os.path.isdir(directory):
        raise ValueError(f"--wdir is {options.directory!r}, which is not a directory")
    address, port, meeting_point = _master(options, hosts[0] if remote else None)
    name = new_job_name()
    run_id = options.run_id or name[:8]
    log_folder = options.log_folder and os.path.join(options.log_folder, f"{run_id.replace(os.sep, '_')}_{name[-8:]}")
    job = Job(
        command=find_command(options, directory, check=runs_here),
        directory=directory,
        exports=dict(options.exports),
        ranks_by_node=ranks_by_node,
        node_rank=node_rank,
        master_address=address,
        master_port=port,
        name=name,
        run_id=options.run_id or (run_id if options.nodes == 1 else "none"),
        under_mpirun=under_mpirun,
        bind_to=options.bind_to,
        tag_output=options.tag_output,
        log_folder=log_folder and os.path.abspath(log_folder),
        timeout_seconds=options.timeout_seconds or None,
        shutdown_seconds=options.shutdown_seconds,
        max_restarts=options.max_restarts,
        keep_going=options.keep_going,
    )
    return Plan(job, hosts, meeting_point)


def _layout(options: Options, gpus: list[Gpu]) -> tuple[list[Host | None], list[int]]:
    """The nodes, and the number of ranks on each."""
    per_node = _ranks_per_node(options.ranks_per_node, gpus)
    if options.hostfile or options.hosts:
        hosts = parse_host_lists(options.hosts)
        if options.hostfile:
            listed = read_hostfile(options.hostfile)
            hosts = select_hosts(listed, hosts) if hosts else listed
        counts = deal_ranks(hosts, options.ranks, per_node, options.oversubscribe)
        return [host for host, count in zip(hosts, counts, strict=True) if count], list(filter(None, counts))

    if options.ranks is not None:
        if per_node is not None and options.ranks > per_node * options.nodes:
            raise ValueError(
                f"-n is {options.ranks}, but {per_node} on each machine makes only {per_node * options.nodes}"
            )
        if options.ranks % options.nodes:
            raise ValueError(f"-n is {options.ranks}, which {options.nodes} nodes cannot share equally")
        per_node = options.ranks // options.nodes
    per_node = per_node or len(gpus) or 1
    require_within_limits(per_node * options.nodes, options.nodes)
    nodes = [Host("localhost") if node == (options.node_rank or 0) else None for node in range(options.nodes)]
    return nodes, [per_node] * options.nodes


def _ranks_per_node(value: int | str | None, gpus: list[Gpu]) -> int | None:
    if not isinstance(value, str):
        return value
    if value == "gpu" and not gpus:
        raise CudaNotAvailableError("CUDA not available: --nproc-per-node is 'gpu', but no GPU is visible")
    return len(gpus) if gpus and value != "cpu" else len(this_machine().allowed)


def _refuse_conflicts(options: Options, under_mpirun: bool) -> None:
    if options.nodes > 1 and (options.mpi or options.hostfile or options.hosts):
        raise ValueError("--nnodes needs a launcher on each machine, so it cannot go with --hostfile, -H or --mpi")
    if options.keep_going and options.max_restarts:
        raise ValueError("--keep-going and --max-restarts are two answers to a failure; choose one")
    if under_mpirun and (options.keep_going or options.max_restarts):
        flag = "--keep-going" if options.keep_going else "--max-restarts"
        raise ValueError(f"{flag} cannot go with --mpi or remote hosts, because mpirun ends the job when a rank fails")


def _master(options: Options, first_host: Host | None) -> tuple[str, int | None, tuple[str, int] | None]:
    """MASTER_ADDR, MASTER_PORT, and where nodes meet. `first_host` is rank 0's, if the job leaves this machine."""
    address, port = options.master_address, options.master_port
    if options.backend == "c10d" and options.nodes > 1:
        if options.endpoint is None or options.endpoint[1] == 0:
            raise ValueError("--rdzv-backend c10d needs --rdzv-endpoint HOST[:PORT], the same on every node")
        return address or options.endpoint[0], port or None, (options.endpoint[0], options.endpoint[1] or C10D_PORT)
    if options.backend == "static" and options.endpoint:
        address, port = options.endpoint[0], options.endpoint[1] or port
    if first_host and not address:
        address = os.uname().nodename if first_host.is_local else first_host.name
    return address or "127.0.0.1", port or (STATIC_PORT if options.nodes > 1 else None), None


def describe_plan(plan: Plan, gpus: list[Gpu]) -> str:
    """A table with a row for each rank that this launcher would start."""
    import shlex

    rows = [("rank", "host", "gpu", "cores", "threads", "command")]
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
                for seat in seat_ranks(job.local_size, gpus, job.bind_to, this_machine())
            ]
        rows += [(str(job.rank_of(index)), host.name, *seat, command) for index, seat in enumerate(seats)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
