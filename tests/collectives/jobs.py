"""Ranks with no launcher above them, so that the others live on when one is killed."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle

import allsum
from tests.collectives.worlds import BACKENDS, TIMEOUT_SECONDS, queues_for


def _rank_main(folder):
    function, before_init, options, ranks = pickle.loads((folder / "job").read_bytes())
    rank = int(os.environ["RANK"])
    before_init(rank)
    (folder / f"ready-{rank}").touch()
    while len(list(folder.glob("ready-*"))) < ranks:  # so that a short timeout is not spent on imports
        time.sleep(0.01)
    try:
        result = function(allsum.init(**options))
    except allsum.AllsumError as error:
        result = error
    (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(result))


class Job:
    def __init__(self, function, world, ranks=3, absent=None, timeout=TIMEOUT_SECONDS, before_init=lambda rank: None):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        started = [rank for rank in range(ranks) if rank != absent]
        options = {"device": BACKENDS[world.backend]["device"], "timeout": timeout}
        if getattr(world, "transport", None) == "host":
            options["transport"] = "host"
        (self.folder / "job").write_bytes(cloudpickle.dumps((function, before_init, options, len(started))))
        with queues_for(world.backend):
            self.processes = {rank: self._start(rank, ranks) for rank in started}

    def _start(self, rank, ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"TORCHELASTIC_RUN_ID": self.folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        with (self.folder / f"errors-{rank}").open("w") as errors:
            return subprocess.Popen(
                [sys.executable, "-m", "tests.collectives.jobs", self.folder],
                env=os.environ | {name: str(value) for name, value in place.items()},
                stderr=errors,
                start_new_session=True,
            )

    def status(self, rank):
        return self.processes[rank].wait(TIMEOUT_SECONDS)

    def errors(self, rank):
        return (self.folder / f"errors-{rank}").read_text()

    def result(self, rank):
        """What the rank returned, or the allsum error that it ended in."""
        assert self.status(rank) == 0, self.errors(rank)
        return pickle.loads((self.folder / f"result-{rank}").read_bytes())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._scratch.cleanup()


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
