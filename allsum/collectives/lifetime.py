"""How a communicator ends: closed, dropped, left open at exit, or inherited by a forked child."""

import atexit
import os
import sys
import threading
import traceback

from allsum.collectives.bootstrap.membership import Membership
from allsum.collectives.health.job import Job
from allsum.collectives.health.state import WHOLE_TURN
from allsum.collectives.health.watchdog import watchdog
from allsum.errors import AllsumError

_open: list[Membership] = []
_unraised: list[AllsumError] = []  # of communicators that were dropped


def opened(membership: Membership) -> None:
    _open.append(membership)


def is_open(membership: Membership) -> bool:
    return membership in _open


def open_in(job: Job) -> list[Membership]:
    return [membership for membership in _open if membership.state.job is job]


def synchronize(membership: Membership) -> None:
    membership.state.check()
    for transport in membership.transports.values():
        transport.synchronize()
    membership.async_calls.finish_on_gpu()
    membership.state.check()


def close(membership: Membership) -> None:
    state = membership.state
    if state.is_nested():  # as in a signal handler. The call that it interrupted still uses the memory
        state.abandon("closed the communicator in the middle of a call")
        return _in_thread(membership)
    with state.turn(WHOLE_TURN):
        close_in_turn(membership)


def close_in_turn(membership: Membership) -> None:
    if not is_open(membership):
        return
    _open.remove(membership)
    try:
        if not membership.state.seen:
            synchronize(membership)
    except BaseException as error:
        membership.state.abandon("was interrupted while closing the communicator", error)
        raise
    finally:
        membership.leave()


def close_dropped(membership: Membership) -> None:
    """A graph may outlive the communicator that it captured, so that one stays until exit."""
    if not is_open(membership) or membership.state.has_captured():
        return
    # The collector can run anywhere, such as under a lock that closing needs.
    if watchdog.needs_this_thread() or threading.current_thread().name.startswith("allsum"):
        return _in_thread(membership)
    _close_unasked(membership)


def _in_thread(membership: Membership) -> None:
    threading.Thread(target=_close_unasked, args=[membership], name="allsum-close").start()


def _close_unasked(membership: Membership) -> None:
    try:
        close(membership)
    except AllsumError as error:
        traceback.print_exc()
        _unraised.append(error.with_traceback(None))


@atexit.register
def _close_at_exit() -> None:
    """An error that nobody collected must not pass for success."""
    for membership in reversed(_open.copy()):
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            membership.state.abandon(f"failed with {type(error).__name__}", error)
        _close_unasked(membership)
    if _unraised:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to change the status


def _disown_in_child() -> None:
    for membership in _open:
        membership.state.disown()
    _open.clear()
    _unraised.clear()


os.register_at_fork(after_in_child=_disown_in_child)
