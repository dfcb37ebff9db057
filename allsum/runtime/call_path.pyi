"""The compiled call path. Its source is in the csrc folders. Each class is made to be derived from."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

AXES_BITS: int
LENGTH_BITS: int

def view(array: Any, name: str, /) -> tuple[int, Any]:
    """The address and the interned `Layout` of `array`, which errors call `name`."""

def set_describer(describe: Callable[[Any, str], tuple[int, Any]], /) -> None:
    """`describe` views the arrays that the call path has not learnt to read."""

def learn(array: Any, library: Any, dtype: Any, /) -> None:
    """From now on, read arrays of exactly this type and this dtype without the describer."""

def are_plain(*arrays: Any) -> bool:
    """Whether each is None, or of a type that has been learnt."""

def stream_handle(stream: Any, reader: Any, /) -> int: ...
def is_capturing(stream: int, /) -> bool:
    """Whether work on `stream` goes into a CUDA graph."""

def allocation_id(address: int, /) -> int:
    """Unlike that of any other GPU allocation that the process ever makes. 0 if the address is in none."""

def launch_together(launches: tuple[tuple[Launch, int, bytes, int], ...], /) -> None:
    """Each with its blocks, its parameters and its stream. No other Python thread runs meanwhile."""

def join_streams(context: int, waiter: int, awaited: int, event: int, /) -> None:
    """Make later work on `waiter` follow all that is now on `awaited`."""

def record_event(context: int, event: int, stream: int, /) -> None: ...
def wait_event(context: int, event: int, stream: int, /) -> None: ...
def is_event_done(context: int, event: int, /) -> bool: ...
def encode_signature(head: int, head_bits: int, axes: int, numbers: tuple[int, ...], /) -> tuple[int, int] | None:
    """A signature's high and low words, or None if the numbers do not fit."""

def pack_place(
    workspaces: tuple[int, ...], rank: int, channels: int, states: int, status: int, halted: int, /
) -> bytes: ...
def pack_extent(sizing: Any, input_bytes: int, signature: tuple[int, int], /) -> tuple[int, bytes, bytes]:
    """The number of blocks, the `Extent`, and the spans."""

def pack_message(
    windows: Any, signature: tuple[int, int], nbytes: int, peer: int, sending: bool, after: int, /
) -> bytes: ...
def caller() -> tuple[CodeType, int] | None:
    """The code and the instruction of the user that this thread is running for."""

def is_background() -> bool:
    """Whether this thread is running a reserved call, so that what it raises does not reach the user."""

def attach_clock(status: int, /) -> None:
    """Keep the time in the `Status` at this address, until it is detached."""

def detach_clock(status: int, /) -> None: ...

class Launch:
    def __init__(
        self,
        what: str,
        context: int,
        function: int,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared_bytes: int,
        attributes: bytes,
        pack: Callable[..., bytes],
        /,
    ) -> None: ...
    def __call__(self, stream: int, /, *fields: Any) -> None: ...
    def packed(self, blocks: int, parameters: bytes, stream: int, /) -> None:
        """For a kernel whose one field is bytes, with another number of blocks."""

class StreamOrder:
    """A subclass has `capture(stream, launch)`, which takes the place of `run` while the stream is captured."""

    def __init__(self, context: int, event: int, /) -> None: ...
    def run(self, stream: int, launch: Callable[[int], object], /) -> None:
        """Call `launch`, whose work on `stream` then follows all earlier calls and replays."""

class KernelRunner:
    def __init__(
        self, launch: Launch, parameters: bytes, addresses: tuple[int, ...], numbers: tuple[tuple[int, bool], ...], /
    ) -> None:
        """The last two are offsets in the parameters. A number's comes with whether it is a double."""
    def __call__(self, stream: int, addresses: Sequence[int], numbers: Sequence[Any], /) -> None: ...

class Operation:
    """A subclass has `make_plan`, `find_detours`, `split_outputs` and `compute_on_host`."""

    def __init__(self, names: tuple[str, ...], outputs: int, most_plans: int, /) -> None: ...
    def __call__(self, inputs: tuple[Any, ...], numbers: tuple[Any, ...], out: Any, stream: Any, /) -> Any:
        """Returns the output, or a tuple of several."""

class Calls:
    """A subclass has `admit(collective)`, `check()`, `refuse_nested()` and `count_replays` (`ReplayCounts.add`)."""

    def enter(
        self, transport: str, description: object, collective: bool, nbytes: int = 0, captured: bool = False, /
    ) -> int:
        """Note a call, and return its serial."""
    def alert(self) -> None:
        """From now on, each call first asks `admit`."""
    def continue_call(self) -> None:
        """The next collective is part of the same call of the user, and takes no number of its own."""
    def count(self) -> int:
        """How many collectives the user has called."""
    def serial(self) -> int:
        """Of the latest call of any kind."""
    def entry(self, serial: int, /) -> tuple[int, str, Any, tuple[CodeType, int] | None] | None:
        """A call's number, its transport, its description or else its signature's words, and where it was made."""
    def in_handler(self) -> bool:
        """Whether the latest collective was made in a signal handler."""
    def has_captured(self) -> bool: ...
    def is_nested(self) -> bool:
        """Whether this thread is in a call."""
    def forget_turns(self) -> None: ...
    def totals(self) -> tuple[tuple[str, int, int], ...]:
        """Each operation's name, calls and bytes, outside graphs."""
    def stop_counting(self) -> None:
        """For the benchmark of what the totals cost."""
    def set_tracer(self, *tracer: Any) -> None:
        """A ring of notes and its length, the address of the GPU's `Trace`, and what numbers a label. Or nothing."""
    def trace_wait(self, nanoseconds: int, last_rank: int, /) -> None:
        """This thread's call has waited on the host. The rank is -1 if it is not known."""

class Turn:
    """Waits until no other thread uses these resources of the communicator. No resources means all."""

    def __init__(self, calls: Calls, resources: tuple[int, ...], /) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class FixedPlan:
    def __init__(self, calls: Calls, plan: Any, /) -> None: ...
    def run(self, stream: Any, /) -> None: ...

class PlanCache:
    """A subclass has `make(call, arrays, access)`, which returns a `Plan`."""

    def __init__(self, calls: Calls, /) -> None: ...
    def run(self, call: tuple[Any, ...], stream: Any, /, *arrays: Any) -> Any:
        """Make the call, and return its outputs: None, one array, or a tuple. adapters.py gets what is not plain."""
    def run_step(self, serial: int, replays: int, call: tuple[Any, ...], stream: int | None, /, *arrays: Any) -> None:
        """Part of a call that has been noted. Its kernel adds to the word at `replays`, unless that is 0."""
    def set_segments(self, segments: tuple[Any, ...], /) -> None:
        """Say where the arrays lie that peers can address, each as a `Segment` of memory/segments.py."""
    def set_capture(self, table_for: Callable[[int, int], int] | None, /) -> None:
        """While it is set, any input on a GPU counts as readable. A captured call asks it for a table."""
    def clear(self) -> None: ...

class PreparedCall:
    """A call with its plan found and its missing outputs allocated, for use on `stream`."""

    def __init__(self, cache: PlanCache, call: tuple[Any, ...], stream: Any, /, *arrays: Any) -> None: ...
    def plan(self) -> Any: ...
    def arrays(self) -> tuple[Any, ...]: ...
    def results(self) -> Any: ...
    def reserve(self) -> None:
        """Take a place among the communicator's calls, and note the user's line. Any thread may then `run` it."""
    def cancel(self) -> None:
        """Give up that place, unless the call is running."""
    def run(self, stream: Any, /) -> Any:
        """Returns `results()`."""
