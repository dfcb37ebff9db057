"""Who came last to a call between machines, where a rank hears of most others only second-hand and shares no clock.

The last rank spends the least time in the call's opening, and what any other spends beyond that is its wait.
So each ballot holds its rank's time in the call before, and tallies keep the least. gate.cuh does the same on a GPU.
"""

import time

from allsum.collectives.health.state import State

_RANK_BITS = 20
_LONGEST_MICROSECONDS = (1 << 64 - _RANK_BITS) - 1


class Openings:
    def __init__(self, state: State) -> None:
        self._state, self._started_at, self._last_microseconds = state, 0.0, 0

    def start(self) -> int:
        """Returns this rank's field of the ballot."""
        self._started_at = time.monotonic()
        return self._last_microseconds << _RANK_BITS | self._state.rank

    def finish(self, least: int) -> None:
        state, (microseconds, last) = self._state, divmod(least, 1 << _RANK_BITS)
        if last < state.size and microseconds < self._last_microseconds:
            state.waited_on_host[last] += (self._last_microseconds - microseconds) / 1e6
        if state.serial():  # start-up is no call
            seconds = time.monotonic() - self._started_at
            self._last_microseconds = min(int(seconds * 1e6), _LONGEST_MICROSECONDS)
            state.trace_wait(int(seconds * 1e9), -1)
