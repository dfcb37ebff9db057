"""The launcher's time limits. Time in which the job is suspended does not count."""

import time

LOOK_SECONDS = 0.1  # how often the owner of a countdown must look at it

_LONGEST_LAP_SECONDS = 0.25  # after a longer one, this process must have been suspended


class Countdown:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._read_at = seconds, time.monotonic()
        self.paused = False

    def remaining_seconds(self) -> float:
        last, self._read_at = self._read_at, time.monotonic()
        if not self.paused:
            self._seconds -= min(self._read_at - last, _LONGEST_LAP_SECONDS)
        return self._seconds
