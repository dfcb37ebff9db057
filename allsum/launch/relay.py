"""Under `--replace` on several machines: gives each launcher the lines that any of them writes, in one order.

They pass through PyTorch's store at MASTER_PORT. The first machine's relay serves it, as torchrun's agent would, so the
store outlives rank 0.
"""

import datetime
import itertools
import os
import queue
import sys
import threading
import time
from typing import Any

_FOREVER = datetime.timedelta(days=20)  # the store counts milliseconds in 32 bits
_LINGER_SECONDS = 0.2  # for the others to read the last lines, before the store ends


def _read_input(lines: "queue.SimpleQueue[bytes]") -> None:
    """At once, so that the launcher never waits to write."""
    for line in sys.stdin.buffer:
        lines.put(line)
    lines.put(b"")


def _read_store(store: Any) -> None:
    try:
        for number in itertools.count(1):
            sys.stdout.buffer.write(store.get(f"allsum/roster/{number}"))
            sys.stdout.buffer.flush()
    finally:
        os._exit(0)


def _relay(host: str, port: int, serves: bool) -> None:
    lines = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read_input, args=[lines], daemon=True).start()
    from torch import distributed

    try:
        store = distributed.TCPStore(host, port, is_master=serves, timeout=_FOREVER, wait_for_workers=False)
    except distributed.DistError as error:
        reason = str(error).partition("\n")[0]
        return print(f"error cannot {'serve' if serves else 'reach'} the store at {host}:{port}: {reason}", flush=True)
    threading.Thread(target=_read_store, args=[store.clone()], daemon=True).start()
    while line := lines.get():
        store.set(f"allsum/roster/{store.add('allsum/roster', 1)}", line)
    store.check(["allsum/roster"])  # `set` does not wait for the server
    time.sleep(_LINGER_SECONDS * serves)
    os._exit(0)


if __name__ == "__main__":
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # PyTorch prints a stack trace when the job's end closes the store
    try:
        _relay(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "1")
    finally:
        os._exit(1)
