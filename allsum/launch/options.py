"""What a command line of `allsum run` asks for."""

from typing import NamedTuple


class MpirunFlag(NamedTuple):
    """A flag that is handed on to mpirun."""

    mpi: str  # whose flag it is
    words: tuple[str, ...]
    is_for_remote_hosts: bool  # so a job on this machine alone does not need it


class Options(NamedTuple):
    """Each value has been checked by itself. `None` is a flag that was not given."""

    program: tuple[str, ...] = ()
    module: bool = False
    no_python: bool = False
    run_path: bool = False
    exports: tuple[tuple[str, str], ...] = ()
    directory: str | None = None
    role: str = "default"
    dry_run: bool = False
    show_plan: bool = False
    help: bool = False

    ranks: int | None = None
    ranks_per_node: int | str | None = None
    map_by: str | None = None  # "slot", "node", or a kind of unit
    ranks_per_unit: int | None = None
    rank_by: str | None = None
    bind_to: str | None = None
    units_per_rank: int | None = None
    use_hwthreads: bool = False

    tag: str = ""  # a template, as in `Logs`
    log_folder: str | None = None
    tee: tuple[tuple[int, int], ...] = ()
    redirects: tuple[tuple[int, int], ...] = ()
    shown_ranks: tuple[int, ...] = ()
    stdin: str = "0"

    timeout_seconds: float | None = None
    shutdown_seconds: float | None = None
    stop_signals: tuple[int, ...] = ()
    max_restarts: int = 0
    keep_going: bool = False
    replacements: int | None = None
    trace: str | None = None

    mpi: bool = False
    mpirun_flags: tuple[MpirunFlag, ...] = ()
    hostfile: str | None = None
    hosts: tuple[str, ...] = ()
    hosts_as_in_mpich: bool = False
    no_local: bool = False
    oversubscribe: bool = False
    allow_run_as_root: bool = False

    nodes: int = 1
    node_rank: int = 0
    master_address: str | None = None
    master_port: int | None = None
    local_address: str | None = None
    standalone: bool = False
    backend: str = "static"
    endpoint: tuple[str, int | None] | None = None
    run_id: str | None = None
    join_seconds: int | None = None
    least_join_seconds: int = 0
    serves_store: bool | None = None
    store_type: str = "tcp"

    variables: tuple[str, ...] = ()  # the PET_* variables that stood in for flags
    warnings: tuple[str, ...] = ()
