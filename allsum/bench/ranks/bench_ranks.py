"""A rank's view of the others, whether they are processes or threads that share a GPU."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from allsum.collectives.communicator import Communicator
from allsum.runtime.devices import parse_device

Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadExchange:
    """What the thread ranks of one job share."""

    def __init__(self, ranks: int) -> None:
        self.barrier = threading.Barrier(ranks)
        self.items: list[Any] = [None] * ranks
        self.results: list[Any] = []


class BenchRanks:
    def __init__(self, comm: Communicator, exchange: ThreadExchange | None = None) -> None:
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.gpu = parse_device(comm.device)
        self.threads = exchange is not None
        self._exchange = exchange

    def together(self, action: Callable[[list[Item]], list[Result]], item: Item) -> Result:
        """Run `action` once in each process, on the items of its ranks, and return this rank's result.

        The other threads sleep meanwhile. They neither contend for the GIL, nor allocate or load a kernel, which would
        block behind a kernel that waits for a rank whose graph is not launched yet.
        """
        if (exchange := self._exchange) is None:
            return action([item])[0]
        exchange.items[self.rank] = item
        exchange.barrier.wait()
        if self.rank == 0:
            exchange.results = action(list(exchange.items))
        exchange.barrier.wait()
        return exchange.results[self.rank]

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value. No rank returns before all have called."""
        if self._exchange is None:
            return self.comm.all_gather_object(value)
        return self.together(lambda values: [values] * self.size, value)

    def barrier(self) -> None:
        self.gather(None)
