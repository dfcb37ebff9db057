"""The backend's own waits, under the rules of a communicator's."""

import contextlib
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from allsum.collectives.health import diagnosis, history
from allsum.collectives.health.recorder import Recorder, Report
from allsum.collectives.health.state import HostWait, State
from allsum.collectives.health.waits import Stopwatch
from allsum.collectives.health.wording import for_members
from allsum.errors import RankError, RankTimeoutError
from allsum.runtime import call_path

POLL_SECONDS = 0.02

_PLACE = "\nThis rank's call is at "


class _Onlooker(Recorder):
    """Reads the reports of another communicator's ranks. It neither takes up their errors nor gives them its own."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.can_be_cut = recorder, recorder.can_be_cut

    def ask(self, ranks: Collection[int], at_once: bool = False) -> None:
        self._recorder.ask(ranks, at_once)

    def read(self, rank: int) -> Report:
        return self._recorder.read(rank)

    def is_silent(self, rank: int) -> bool:
        return self._recorder.is_silent(rank)

    def is_answering(self) -> bool:
        return self._recorder.is_answering()

    def gone(self) -> Mapping[int, bool]:
        return self._recorder.gone()


class Waits:
    """One group's. It sees the ranks through the group's communicator for host tensors, and numbers them alike."""

    def __init__(self, host: State) -> None:
        self._host = host

    def gone(self, for_seconds: float = 0.0) -> set[int]:
        with self._host.job.lock:
            return {rank for rank, at in self._host.gone.items() if time.monotonic() - at >= for_seconds}

    @contextlib.contextmanager
    def watched(self, call: str, seconds: float) -> Iterator[HostWait]:
        """A wait that is no collective, so its failure leaves the group's collectives alone."""
        with contextlib.closing(State(self._host.job, self._host.members, seconds)) as state:
            with state.turn():
                state.enter("socket", call, False)
            state.connect(_Onlooker(self._host.recorder))
            with state.waiting(collective=False) as wait:
                yield wait

    def limit(self, has_ended: Callable[[float], bool], seconds: float) -> None:
        """Wait for a call that is watched already, and that goes on if this raises. `has_ended` may block that long."""
        stopwatch, job = Stopwatch(), self._host.job
        while not has_ended(min(POLL_SECONDS, seconds)):
            if stopwatch.read() > seconds:
                with job.lock:
                    chain = dict(job.chain)
                error: RankError = RankTimeoutError(f"the call did not finish within {seconds:g} s")
                if job.rank in chain and (awaited := chain[job.rank].waiting_for):
                    blame = diagnosis.timed_out(awaited, chain, seconds, job.rank, history.Entry(0, "", "wait"))
                    error = RankTimeoutError(str(blame), blame.world_ranks)
                raise placed(for_members(error, self._host.members), call_path.caller())

    def stop_at(self, error: BaseException) -> None:
        """A background error has reached the caller. Its wait for that call did not mean that the rank had gone on."""
        if isinstance(error, RankError):
            job = self._host.job
            job.stop_at(job.cause or type(error)(_unplaced(error), error.world_ranks))

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Give the errors of a communicator of some of the group's ranks the `ranks` that the group knows."""
        try:
            yield
        except RankError as error:
            error.ranks = for_members(error, self._host.members).ranks
            raise


def _unplaced(error: RankError) -> str:
    return re.sub(f"{_PLACE}.*", "", str(error))


def placed(error: BaseException, site: history.Site | None) -> BaseException:
    """Give `error` the line of the user's call, which a background thread does not know."""
    if site and isinstance(error, RankError):
        error.args = (_unplaced(error) + _PLACE + history.file_and_line(site),)
    return error
