"""A collective that is checked and chosen once, to be repeated on the same arrays."""

import functools
from collections.abc import Callable
from typing import Any

from allsum.collectives.operations import Named, Operations
from allsum.collectives.steps import Steps
from allsum.collectives.transports import Step
from allsum.runtime.arrays import Array
from allsum.runtime.streams import Stream, handle_of

PLANNABLE = tuple(name for name in vars(Operations) if not name.startswith("_"))


class Plan:
    """Call it to repeat the collective. It returns what the method would, and keeps its arrays alive.

    It looks at the arrays on each call, since one may have been given other memory.
    """

    __slots__ = ("_repeat", "_stream", "algorithm", "transport")

    def __init__(self, step: Step, repeat: Callable[[Stream], Array], stream: Stream) -> None:
        if stream is not None:
            handle_of(stream)
        self.algorithm, self.transport, self._repeat, self._stream = step.algorithm, step.transport, repeat, stream

    def __call__(self, *, stream: Stream = None) -> Array:
        """Run on `stream`, or else on the plan's own, or else on the current one."""
        return self._repeat(self._stream if stream is None else stream)


class Planner(Operations):
    def __init__(self, steps: Steps, comm: Operations) -> None:
        self._steps, self._comm = steps, comm

    def _collective(self, call: tuple[Any, ...], x: Array, out: Array, stream: Stream) -> Plan:
        step, result = self._steps.for_collective(call, x, out, stream)
        return Plan(step, functools.partial(self._comm._collective, call, x, result), stream)

    def _transfers(self, sends: list[Named], recvs: list[Named], result: Array, stream: Stream) -> Plan:
        step = self._steps.for_transfers(sends, recvs)
        return Plan(step, functools.partial(self._comm._transfers, sends, recvs, result), stream)

    def _rms_norm(self, inputs: tuple[Array, Array, Array], eps: float, out: Any, stream: Stream) -> Plan:
        step, results = self._steps.for_rms_norm(*inputs, eps, out, stream)
        return Plan(step, functools.partial(self._comm._rms_norm, inputs, eps, results), stream)

    def _exchange_counts(self, x: Array, algorithm: str | None, send_counts: tuple[int, ...]) -> tuple[int, ...]:
        return self._comm._exchange_counts(x, algorithm, send_counts)
