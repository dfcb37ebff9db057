"""How many ranks each machine gets, in which order they are numbered, and what they are bound to."""

from typing import NamedTuple

from allsum.errors import CudaNotAvailableError
from allsum.launch.binding import UNITS, CpuMap, this_machine
from allsum.launch.gpus import Gpu
from allsum.launch.hosts import Host, deal_ranks, parse_host_lists, read_hostfile, select_hosts
from allsum.launch.launchers import require_within_limits
from allsum.launch.options import Options


class Layout(NamedTuple):
    hosts: list[Host | None]  # one for each node; None where another launcher starts the ranks
    ranks_by_node: list[int]
    round_robin: bool = False


def lay_out(options: Options, gpus: list[Gpu]) -> Layout:
    per_node = _ranks_per_node(options, gpus)
    if options.hostfile or options.hosts:
        return _on_hosts(options, per_node)
    if options.no_local:
        raise ValueError("this machine is left out, and no other is named; use -H or --hostfile")
    if options.ranks is not None:
        if per_node is not None and options.ranks > per_node * options.nodes:
            raise ValueError(
                f"-n is {options.ranks}, but {per_node} on each machine makes only {per_node * options.nodes}; "
                "name the machines with -H or --hostfile, as a scheduler's allocation is not read"
            )
        if options.ranks % options.nodes:
            raise ValueError(f"-n is {options.ranks}, which {options.nodes} nodes cannot share equally")
        per_node = options.ranks // options.nodes
    per_node = per_node or len(gpus) or 1
    require_within_limits(per_node * options.nodes, options.nodes)
    own = min(options.node_rank, options.nodes - 1)  # any number will do until the nodes have met
    return Layout(
        [Host("localhost") if node == own else None for node in range(options.nodes)], [per_node] * options.nodes
    )


def _on_hosts(options: Options, per_node: int | None) -> Layout:
    hosts = parse_host_lists(options.hosts)
    if options.hostfile:
        listed = read_hostfile(options.hostfile)
        hosts = select_hosts(listed, hosts) if hosts else listed
    if options.no_local and not (hosts := [host for host in hosts if not host.is_local]):
        raise ValueError("this machine is left out, and no other is named")
    by_node, oversubscribe = options.map_by == "node", options.oversubscribe
    if options.hosts_as_in_mpich:  # it goes round hosts that have no count, and lets -ppn replace their counts
        by_node |= per_node is None and all(host.slots is None for host in hosts)
        oversubscribe |= per_node is not None
    counts = deal_ranks(hosts, options.ranks, per_node, oversubscribe, by_node)
    used: list[Host | None] = [host for host, count in zip(hosts, counts, strict=True) if count]
    round_robin = options.rank_by == "node" if options.rank_by else by_node
    return Layout(used, list(filter(None, counts)), round_robin and len(used) > 1)


def _ranks_per_node(options: Options, gpus: list[Gpu]) -> int | None:
    """Other machines are taken to be like this one."""
    value = options.ranks_per_node
    if options.ranks_per_unit and options.map_by in UNITS:
        machine = this_machine()
        ranks = options.ranks_per_unit * len(machine.units(options.map_by, machine.allowed))
        if value not in (None, ranks):
            raise ValueError(f"-N is {value}, but {options.ranks_per_unit} on each {options.map_by} makes {ranks}")
        return ranks
    if not isinstance(value, str):
        return value
    if value == "gpu" and not gpus:
        raise CudaNotAvailableError("CUDA not available: --nproc-per-node is 'gpu', but no GPU is visible")
    return len(gpus) if gpus and value != "cpu" else len(this_machine().allowed)


def plan_binding(options: Options) -> tuple[str | None, CpuMap]:
    """Without --bind-to, ranks are bound as Open MPI binds them: to their PE cores, or to what they are mapped by."""
    unit, width = options.map_by if options.map_by in UNITS else None, options.units_per_rank
    bind_to = options.bind_to or (("hwthread" if options.use_hwthreads else "core") if width else unit)
    if width and unit in ("hwthread", "core"):
        unit = None  # a rank spans several of them
    return bind_to, CpuMap(unit, options.ranks_per_unit or 1, width or 1)
