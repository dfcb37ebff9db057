"""`--rdzv-backend c10d`: the launchers of a job meet once, in PyTorch's store, to number themselves."""

import contextlib
import datetime
import socket
import sys
import threading
from concurrent.futures import Future
from typing import Any

from allsum import settings
from allsum.errors import AllsumError
from allsum.launch.countdown import LOOK_SECONDS, Countdown
from allsum.launch.job import Job, free_port

_NOTICE_SECONDS = 60.0
_FOREVER = datetime.timedelta(days=20)  # the store counts milliseconds in 32 bits


def meet(job: Job, meeting_point: tuple[str, int], node_rank: int | None) -> Job:
    """The job with this node's number, in order of arrival unless `node_rank` is given, and rank 0's address."""
    try:
        from torch import distributed
    except ImportError:
        raise AllsumError("--rdzv-backend c10d needs PyTorch: pip install 'allsum[torch]'") from None
    (host, port), seconds = meeting_point, settings.timeout_seconds()
    nodes, outcome = f"the {len(job.ranks_by_node)} nodes", Future[Job]()

    def attend() -> None:
        try:
            outcome.set_result(_meet_in_store(distributed, job, host, port, node_rank))
        except Exception as error:
            outcome.set_exception(error)

    # The store waits in C++, where Ctrl-C is not seen and time runs on while the launcher is suspended.
    (thread := threading.Thread(target=attend, daemon=True)).start()
    timeout, notice_at = Countdown(seconds), seconds - _NOTICE_SECONDS
    while thread.is_alive():
        if (remaining := timeout.remaining_seconds()) <= 0:
            raise AllsumError(f"{nodes} did not meet at {host}:{port} within {seconds:g} s")
        if remaining < notice_at:
            notice_at = 0
            print(f"allsum run: has waited {_NOTICE_SECONDS:g} s for {nodes} to meet at {host}:{port}", file=sys.stderr)
        thread.join(LOOK_SECONDS)
    try:
        return outcome.result()
    except distributed.DistError as error:
        reason = str(error).partition("\n")[0]
        raise AllsumError(f"{nodes} did not meet at {host}:{port}: {reason}") from None


def _meet_in_store(distributed: Any, job: Job, host: str, port: int, node_rank: int | None) -> Job:
    is_here = _is_this_machine(host)
    store = None
    if is_here:
        with contextlib.suppress(distributed.DistNetworkError):  # another launcher on this machine serves it
            store = distributed.TCPStore(host, port, is_master=True, timeout=_FOREVER, wait_for_workers=False)
    serves = store is not None
    store = distributed.PrefixStore(job.run_id, store or distributed.TCPStore(host, port, timeout=_FOREVER))
    address = job.master_address if is_here or job.master_address != host else socket.getfqdn()
    return _agree(store, job._replace(master_address=address), node_rank, serves)


def _agree(store: Any, job: Job, node_rank: int | None, serves: bool) -> Job:
    nodes = len(job.ranks_by_node)
    arrival = store.add("allsum/arrived", 1) - 1
    if arrival >= nodes:
        raise AllsumError(f"job {job.run_id!r} already has its {nodes} nodes; give each job its own --rdzv-id")
    node_rank = arrival if node_rank is None else node_rank
    store.set(
        f"allsum/node/{arrival}", f"{node_rank} {job.local_size} {job.master_address} {job.master_port or free_port()}"
    )
    entries = sorted(
        (int(number), int(ranks), address, int(port))
        for number, ranks, address, port in (store.get(f"allsum/node/{node}").decode().split() for node in range(nodes))
    )
    # The store ends with this function, so its server leaves last.
    store.set(f"allsum/done/{arrival}", "")
    if serves:
        store.wait([f"allsum/done/{node}" for node in range(nodes)])

    numbers, ranks_by_node, addresses, ports = zip(*entries, strict=True)
    if numbers != tuple(range(nodes)):
        raise AllsumError(f"the nodes have the numbers {numbers}; give each its own --node-rank, or none of them one")
    return job._replace(
        node_rank=node_rank, ranks_by_node=list(ranks_by_node), master_address=addresses[0], master_port=ports[0]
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
