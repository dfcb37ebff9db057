"""Starts one machine's ranks and watches them until they have all ended."""

import contextlib
import errno
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from allsum.launch.binding import Seat
from allsum.launch.countdown import LOOK_SECONDS, Countdown
from allsum.launch.failure import Failure, find_cause, signal_name, summarize
from allsum.launch.guardian import (
    ENDING_SIGNALS,
    end_descendants,
    exit_status,
    reap,
    run_guarded,
    signal_on_parent_death,
)
from allsum.launch.job import Job, free_port, rank_environment
from allsum.launch.launchers import LIFE_VARIABLE
from allsum.launch.logs import STDERR, STDOUT
from allsum.launch.mailbox import Mailbox
from allsum.launch.output import Output

if TYPE_CHECKING:
    from allsum.launch.replacer import Replacer

TIMEOUT_STATUS = 124  # as timeout(1)

# Between the signal to stop and SIGKILL, unless --shutdown-timeout says otherwise. Ctrl-C allows more, because Python
# then unwinds and runs its exit handlers, and whoever pressed it can press again.
SHUTDOWN_SECONDS = 1.0
INTERRUPT_SECONDS = 3.0
# Schedulers send the signals of --signals-to-handle as a warning, so that ranks can save a checkpoint. As torchrun.
WARNING_SECONDS = 30.0
# A rank that raises closes its connections before it prints why, so its peers can be the first to exit. Stopping it
# at once would lose the one traceback that matters.
CAUSE_SECONDS = 2.0
# Helpers that outlast their rank, such as `tee` or multiprocessing's resource tracker, get this long to finish.
STRAGGLER_SECONDS = 0.3
# `timeout` and `uv run` deliver one signal twice. Only a later repeat means "now".
REPEAT_SECONDS = 0.5


def run_job(job: Job, seats: Mapping[int, Seat]) -> int:
    """Run the local ranks that have a seat, again after a failure if the job allows, and return the exit status."""

    def supervise(signals: int, lifeline: int) -> int:
        timeout = Countdown(job.timeout_seconds) if job.timeout_seconds else None
        number = 0
        try:
            job.logs.create_folder()
            while (status := Attempt(job, seats, number, timeout, signals, lifeline).run()) is None:
                number += 1
        except OSError as error:
            print(f"allsum run: {error.filename or 'cannot run the ranks'}: {error.strerror}", file=sys.stderr)
            return 1
        return status

    return run_guarded(supervise)


class Attempt:
    """One life of the ranks. Everything happens in `_step`, which never blocks but to wait for the next event."""

    def __init__(
        self, job: Job, seats: Mapping[int, Seat], number: int, timeout: Countdown | None, signals: int, lifeline: int
    ) -> None:
        self._job = job
        self._seats = {job.rank_of(local_rank): (local_rank, seat) for local_rank, seat in seats.items()}
        self._master_port = job.master_port or free_port()
        self._number = number
        self._signals = signals
        self._lifeline: int | None = lifeline
        self._output = Output()
        # Under mpirun each rank has a supervisor of its own, which knows nothing of the others.
        self._mailbox = None if job.under_mpirun else Mailbox(job.name_of(number))
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}  # by pid: the rank and its process
        self._has_children = True
        self._failures: list[Failure] = []  # in order, and only those from before the ranks were told to stop
        self._replacer: Replacer | None = None
        self._replaced: list[Failure] = []
        self._interruption: tuple[int, str] | None = None  # the status and the reason, when the end came from outside
        self._signalled_at: float | None = None
        self._stopping = False
        self._timeout = timeout
        self._stop_at = self._kill_at = math.inf
        self._seconds_to_kill = math.inf  # in place of `_kill_at` while the job is suspended

    def run(self) -> int | None:
        """The exit status, or `None` if the ranks should start again."""
        with self._helpers():
            for rank in self._seats:
                self._start(rank)
            self._output.writer.start()  # only now: forking is safest while there is one thread

            # Under mpirun the cause is another supervisor's rank, and leaving first would have mpirun kill it.
            while self._running or (self._job.under_mpirun and self._stop_at < math.inf):
                self._step()
        self._collect()
        if self._failures and not find_cause(self._failures):  # the others did not heal
            self._failures[:0] = self._replaced[-1:]
        self._timeout, self._stop_at, self._kill_at = None, math.inf, math.inf
        until = time.monotonic() + STRAGGLER_SECONDS
        while self._has_children and time.monotonic() < until:
            self._step(until)
        end_descendants()

        self._output.finish()
        self._deliver_output()
        restart = bool(self._failures) and not self._interruption and self._number < self._job.max_restarts
        self._report(restart)
        self._deliver_output()
        self._output.close()
        if self._mailbox:
            self._mailbox.close()
        if restart and not self._interruption:
            return None
        if self._failures:
            return exit_status((find_cause(self._failures) or self._failures[0]).code)
        return self._interruption[0] if self._interruption else 0

    @contextlib.contextmanager
    def _helpers(self) -> Iterator[None]:
        """They are imported only when used, since every job waits for the launcher's imports."""
        with contextlib.ExitStack() as helpers:
            if self._job.trace:
                from allsum.launch.trace_writer import writing

                variables = helpers.enter_context(writing(self._job.trace, self._job.name))
                self._job = self._job._replace(exports=self._job.exports | variables)
            if self._job.replacements is not None:
                from allsum.launch.replacer import Replacer

                replacer = Replacer(self._job, self._kill, self._output.say)
                self._replacer = helpers.enter_context(contextlib.closing(replacer))
            yield
            self._replacer = None

    def _start(self, rank: int) -> None:
        def prepare() -> None:
            os.sched_setaffinity(0, seat.cpus)
            signal_on_parent_death(signal.SIGKILL)  # for when both of the launcher's processes are killed at once

        job, (local_rank, seat) = self._job, self._seats[rank]
        life = {LIFE_VARIABLE: str(self._replacer.entries[rank].life)} if self._replacer else {}
        stdout, stderr = (
            self._output.connect(rank, descriptor, job.logs.route(descriptor, self._number, rank, local_rank, job.role))
            for descriptor in (STDOUT, STDERR)
        )
        process = subprocess.Popen(
            job.command,
            cwd=job.directory,
            env=rank_environment(job, local_rank, seat, self._number, self._master_port) | life,
            stdin=None if rank == 0 and job.reads_input else subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # ours close themselves; MPICH's socket and a shell's <(...) must reach the rank
            process_group=0,
            preexec_fn=prepare,
        )
        os.close(stdout)
        os.close(stderr)
        self._running[process.pid] = rank, process

    def _step(self, until: float = math.inf) -> None:
        wake_at = min(until, self._output.flush(), self._stop_at, self._kill_at)
        mailbox = self._mailbox.fileno() if self._mailbox else None
        streams = self._output.readable()
        poller = select.poll()
        rosters = self._replacer.descriptors() if self._replacer else ()
        for descriptor in (self._signals, self._lifeline, mailbox, self._output.writer.progress, *rosters, *streams):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        wait_seconds = min(max(wake_at - time.monotonic(), 0), LOOK_SECONDS if self._timeout else 3600)
        ready = {descriptor for descriptor, _ in poller.poll(wait_seconds * 1000)}

        for descriptor in sorted(ready & streams.keys()):
            self._output.read(streams[descriptor])
        if self._replacer:
            self._replacer.serve()  # first, for the last words of a rank that has ended
        if self._signals in ready:
            for number in os.read(self._signals, 256):
                self._on_signal(number)
        if self._lifeline in ready:
            self._on_front_death()
        if self._output.writer.progress in ready:
            os.eventfd_read(self._output.writer.progress)
        if self._mailbox and mailbox in ready:
            self._mailbox.serve()
        self._check_writer()
        self._check_evicted()
        self._check_clocks()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._collect()
        elif number in ENDING_SIGNALS or number in self._job.stop_signals:
            now = time.monotonic()
            if self._signalled_at is None:
                self._signalled_at = now
                # mpirun stops the other ranks like this, and each would repeat the news.
                self._interrupt(
                    128 + number, "" if self._job.under_mpirun else f"stopped by {signal_name(number)}", number
                )
            elif now > self._signalled_at + REPEAT_SECONDS:
                self._kill_at = now
        elif number in (signal.SIGUSR1, signal.SIGUSR2):
            for pid in self._running:  # not their groups: a data loader has no handler, and would die
                os.kill(pid, number)
        else:
            if number == signal.SIGWINCH:
                self._output.resize_terminals()
            else:
                self._suspend_clocks(number == signal.SIGTSTP)
            self._send(signal.SIGSTOP if number == signal.SIGTSTP else number)

    def _suspend_clocks(self, suspended: bool) -> None:
        if self._timeout:
            self._timeout.paused = suspended
        if (
            suspended and self._kill_at < math.inf
        ):  # ranks that are saving a checkpoint keep the time that they have left
            self._seconds_to_kill, self._kill_at = self._kill_at - time.monotonic(), math.inf
        elif not suspended and self._seconds_to_kill < math.inf:
            self._seconds_to_kill, self._kill_at = (
                math.inf,
                min(self._kill_at, time.monotonic() + self._seconds_to_kill),
            )

    def _on_front_death(self) -> None:
        self._lifeline = None
        self._signalled_at = time.monotonic()
        self._interrupt(128 + signal.SIGKILL, "")
        self._kill_at = min(self._kill_at, self._signalled_at + SHUTDOWN_SECONDS)

    def _collect(self) -> None:
        try:
            for pid, code in reap():
                if pid in self._running:
                    rank, process = self._running.pop(pid)
                    process.returncode = code
                    self._on_exit(pid, rank, code)
        except ChildProcessError:
            self._has_children = False

    def _on_exit(self, pid: int, rank: int, code: int) -> None:
        replacer, failure = self._replacer, None
        if code and not self._stopping:
            reason = "the others had waited for it in heal" if replacer and rank in replacer.stopped else ""
            failure = Failure(rank, code, self._output.last_words(rank), reason)
        if replacer and replacer.replaces(rank, failure):
            assert failure
            self._replaced.append(failure)
            self._output.say(f"{failure.headline()}; replacing it ({replacer.count} of {self._job.replacements})")
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # its workers would keep its memory and its ports
            return self._start(rank)
        if self._mailbox:
            self._mailbox.exited.append(rank)
        if failure:
            self._on_failure(failure)

    def _kill(self, rank: int) -> None:
        for pid, (each, _) in self._running.items():
            if each == rank:
                os.kill(pid, signal.SIGKILL)

    def _on_failure(self, failure: Failure) -> None:
        self._failures.append(failure)
        if not self._job.keep_going:
            self._stop_at = min(self._stop_at, time.monotonic() + (CAUSE_SECONDS if failure.is_consequence else 0))
        elif self._running and not failure.is_consequence:
            self._output.say(f"{failure.headline()}; the others go on")

    def _check_writer(self) -> None:
        for error in list(self._output.writer.errors.values()):
            if error.errno == errno.EPIPE:
                self._interrupt(128 + signal.SIGPIPE, "")
            else:
                self._interrupt(1, f"cannot write the ranks' output: {error.strerror}")

    def _check_evicted(self) -> None:
        """An evicted rank is probably frozen, so the job would never end. Until the others have, it may yet wake."""
        if self._stopping or not (self._mailbox and self._mailbox.evicted and self._running):
            return
        if all(rank in self._mailbox.evicted for rank, _ in self._running.values()):
            ranks = [rank for rank, _ in self._running.values()]
            self._output.say(f"only evicted ranks are left; stopping {', '.join(f'rank {rank}' for rank in ranks)}")
            reason = "shrink had evicted it"
            self._failures += (Failure(rank, -signal.SIGTERM, self._output.last_words(rank), reason) for rank in ranks)
            self._stop(signal.SIGTERM)

    def _check_clocks(self) -> None:
        now = time.monotonic()
        if self._timeout and self._timeout.remaining_seconds() <= 0:
            self._timeout = None
            ranks = ", ".join(str(rank) for rank, _ in self._running.values())
            self._interrupt(
                TIMEOUT_STATUS, f"--timeout of {self._job.timeout_seconds:g} s is over; ranks still running: {ranks}"
            )
        if now >= self._stop_at:
            self._stop(signal.SIGTERM)
        if now >= self._kill_at:
            self._kill_at = math.inf
            self._send(signal.SIGKILL)

    def _interrupt(self, status: int, reason: str, number: int = signal.SIGTERM) -> None:
        self._interruption = self._interruption or (status, reason)
        self._stop(number)

    def _stop(self, number: int) -> None:
        self._stop_at = math.inf
        if self._stopping:
            return
        self._stopping = True
        seconds = self._job.shutdown_seconds
        if seconds is None and number in self._job.stop_signals:
            seconds = WARNING_SECONDS
        elif seconds is None:
            seconds = INTERRUPT_SECONDS if number == signal.SIGINT else SHUTDOWN_SECONDS
        self._kill_at = time.monotonic() + seconds
        self._send(number)
        self._send(signal.SIGCONT)  # a suspended rank would not see it

    def _send(self, number: int) -> None:
        """Signal each rank's process group, as a terminal would."""
        for pid in self._running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(os.getpgid(pid), number)

    def _report(self, restart: bool) -> None:
        if self._failures:
            self._output.say(summarize(self._failures))
        if self._interruption and self._interruption[1]:
            self._output.say(self._interruption[1])
        if restart:
            self._output.say(f"starting the ranks again (restart {self._number + 1} of {self._job.max_restarts})")
        self._output.finish()

    def _deliver_output(self) -> None:
        """Wait for a slow reader for as long as it takes, unless a signal has asked the launcher to leave."""
        while not self._output.writer.is_idle and self._signalled_at is None:
            self._step()
        until = time.monotonic() + STRAGGLER_SECONDS
        while not self._output.writer.is_idle and time.monotonic() < until:
            self._step(until)
        self._check_writer()
