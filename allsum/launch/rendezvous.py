"""`--rdzv-backend c10d`: the launchers of a job meet once, in PyTorch's store, to number themselves."""

import contextlib
import datetime
import json
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from allsum import settings
from allsum.errors import AllsumError
from allsum.launch.countdown import LOOK_SECONDS, Countdown
from allsum.launch.job import Job, free_port, is_free
from allsum.launch.options import Options

_NOTICE_SECONDS = 60.0
_FOREVER = datetime.timedelta(days=20)  # the store counts milliseconds in 32 bits


class _Node(NamedTuple):
    """What a launcher tells the others. Nodes are numbered in the order of these tuples."""

    node_rank: int  # torchrun ignores it here, so it may be the same on all, or out of range
    arrival: int
    ranks: int
    role: str
    address: str
    port: int


def meet(job: Job, meeting_point: tuple[str, int], options: Options) -> Job:
    """The job with this node's number, every node's size and role, and rank 0's address."""
    try:
        from torch import distributed
    except ImportError:
        raise AllsumError("--rdzv-backend c10d needs PyTorch: pip install 'allsum[torch]'") from None
    host, port = meeting_point
    seconds = options.join_seconds or max(settings.timeout_seconds(), options.least_join_seconds)
    nodes, outcome = f"the {len(job.ranks_by_node)} nodes", Future[Job]()

    def attend() -> None:
        try:
            outcome.set_result(_meet_in_store(distributed, job, host, port, options))
        except Exception as error:
            outcome.set_exception(error)

    # The store waits in C++, where Ctrl-C is not seen and time runs on while the launcher is suspended.
    (thread := threading.Thread(target=attend, daemon=True)).start()
    timeout, notice, has_noticed = Countdown(seconds), Countdown(_NOTICE_SECONDS), False
    while thread.is_alive():
        if timeout.remaining_seconds() <= 0:
            raise AllsumError(f"{nodes} did not meet at {host}:{port} within {seconds:g} s")
        if not has_noticed and (has_noticed := notice.remaining_seconds() <= 0):
            print(f"allsum run: has waited {_NOTICE_SECONDS:g} s for {nodes} to meet at {host}:{port}", file=sys.stderr)
        thread.join(LOOK_SECONDS)
    try:
        return outcome.result()
    except distributed.DistError as error:
        reason = str(error).partition("\n")[0]
        raise AllsumError(f"{nodes} did not meet at {host}:{port}: {reason}") from None


def _meet_in_store(distributed: Any, job: Job, host: str, port: int, options: Options) -> Job:
    store = None
    if options.serves_store or (options.serves_store is None and _is_this_machine(host)):
        # Unless is_host was given, another launcher on this machine may serve it.
        with contextlib.nullcontext() if options.serves_store else contextlib.suppress(distributed.DistNetworkError):
            store = distributed.TCPStore(host, port, is_master=True, timeout=_FOREVER, wait_for_workers=False)
    serves = store is not None
    store = distributed.PrefixStore(job.run_id, store or distributed.TCPStore(host, port, timeout=_FOREVER))
    own_names = (name for name in (options.master_address, host) if name and _is_this_machine(name))
    address = options.local_address or next(own_names, host if serves else None) or socket.getfqdn()
    return _agree(store, job._replace(master_address=address), options.node_rank, serves)


def _agree(store: Any, job: Job, node_rank: int, serves: bool) -> Job:
    count = len(job.ranks_by_node)
    arrival = store.add("allsum/arrived", 1) - 1
    if arrival >= count:
        raise AllsumError(f"job {job.run_id!r} already has its {count} nodes; give each job its own --rdzv-id")
    port = job.master_port if job.master_port and is_free(job.master_port) else free_port()
    own = _Node(node_rank, arrival, job.local_size, job.role, job.master_address, port)
    store.set(f"allsum/node/{arrival}", json.dumps(own))
    nodes = sorted(_Node(*json.loads(store.get(f"allsum/node/{index}"))) for index in range(count))
    # The store ends with this function, so its server leaves last.
    store.set(f"allsum/done/{arrival}", "")
    if serves:
        store.wait([f"allsum/done/{index}" for index in range(count)])
    return job._replace(
        node_rank=nodes.index(own),
        ranks_by_node=[node.ranks for node in nodes],
        nodes_of_other_roles=[index for index, node in enumerate(nodes) if node.role != job.role],
        master_address=nodes[0].address,
        master_port=nodes[0].port,
    )


def _is_this_machine(host: str) -> bool:
    """Only a machine's own addresses can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
