"""An operation on the host that is several collectives, with arithmetic between them. To its user it is one call."""

import dataclasses
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from allsum.collectives.ops.basic import Collective
from allsum.collectives.plan import Plan, PlanCache
from allsum.collectives.requests import PATTERNS, Access
from allsum.collectives.signature import Signature
from allsum.runtime.arrays import Array, view
from allsum.runtime.layout import Layout


class Steps:
    """Entering notes the call. The peers then count on all of it, so any error fails the communicator.

    Each collective carries the operation's signature, and takes the path that its transport has for any other.
    """

    def __init__(self, cache: PlanCache, signature: Signature, x: Layout) -> None:
        self._cache, self.signature, self._nbytes = cache, signature, x.nbytes
        self._transport, self._serial = cache.transport_for(x, "x").name, 0

    def __enter__(self) -> Self:
        self._serial = self._cache.state.enter(self._transport, self.signature, True, self._nbytes)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None:
            self._cache.state.interrupted(error)

    def run(self, name: str, x: Array, out: Array, sent: Any = None, received: Any = None) -> None:
        """A collective along axis 0, with these counts of rows. One that reduces is a sum."""
        self._cache.run_step(self._serial, (_plan_step, self.signature, name, sent, received), None, x, out)


def require_host(x: Layout, operation: str) -> None:
    if x.gpu is not None:
        raise ValueError(f"the input is on {x.device}, and {operation} is built only for the CPU")


def plan(cache: PlanCache, x: Layout, steps: Callable[..., Any]) -> Plan:
    return Plan("steps", cache.transport_for(x, "x").name, steps=steps)


def _plan_step(
    cache: PlanCache, arrays: tuple[Array, Array], access: object, signature: Signature, name: str, *counts: Any
) -> Plan:
    pattern, x, out = PATTERNS[name], view(arrays[0], "x"), view(arrays[1], "out")
    op = "sum" if pattern.reduces else None
    request = Collective(cache.world, pattern, None, op, None, 0, 0, *counts).request(x[1])
    request = dataclasses.replace(request, signature=signature._replace(op=op), scales=False)
    return cache.transport_for(x[1], "x").collective(request, x, out, Access.PRIVATE, (0, 1))
