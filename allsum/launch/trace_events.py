"""From one communicator's rings to the events of Chrome's trace format. A rank is a process there."""

import json
import mmap
import os
import time
from collections.abc import Hashable, Iterator

from allsum.launch import trace_rings
from allsum.launch.trace_rings import Label, Record, Ring

_MOST_AT_ONCE = 4096  # records of one ring, so that a busy rank does not starve the others
_MOST_CAPTURED = 1 << 16


class Tracks:
    """Numbers the threads and GPU queues of all ranks, and names each when it is first used."""

    def __init__(self) -> None:
        self._places: dict[Hashable, str] = {}
        self._ranks: set[int] = set()
        self.events: list[str] = []

    def place(self, rank: int, key: Hashable, name: str) -> str:
        if rank not in self._ranks:
            self._ranks.add(rank)
            self._describe("process_name", rank, 0, name=f"rank {rank}")
            self._describe("process_sort_index", rank, 0, sort_index=rank)
        if (rank, key) not in self._places:
            track = (1 << 20) + len(self._places)  # viewers take a thread with a process's number for its main one
            self._places[rank, key] = f'"pid":{rank},"tid":{track}'
            self._describe("thread_name", rank, track, name=name)
        return self._places[rank, key]

    def _describe(self, what: str, rank: int, track: int, **arguments: object) -> None:
        self.events.append(json.dumps({"ph": "M", "name": what, "pid": rank, "tid": track, "args": arguments}))


class Source:
    def __init__(self, descriptor: int, tracks: Tracks, origin_ns: int) -> None:
        """`origin_ns` is on this machine's monotonic clock."""
        self._descriptor, self._tracks, self._origin_ns = descriptor, tracks, origin_ns
        self._memory = mmap.mmap(descriptor, trace_rings.LINES_AT, prot=mmap.PROT_READ)
        self._notes = Ring(self._memory, trace_rings.NOTES_AT, trace_rings.NOTE)
        self._timings = Ring(self._memory, trace_rings.TIMINGS_AT, trace_rings.TIMING)
        self._read_at = trace_rings.LINES_AT
        about, *labels = self._new_lines()
        self._rank, self._members, self._group = json.loads(about)
        self._labels = list(map(self._rendered, labels))
        self._captured: dict[int, Record] = {}
        self._gpu_free_ns = 0
        self._gpu_key = object()

    def is_behind(self) -> bool:
        return self._notes.is_behind() or self._timings.is_behind()

    def events(self) -> Iterator[str]:
        for note in self._notes.take(_MOST_AT_ONCE):
            yield from self._on_host(note)
        for timing in self._timings.take(_MOST_AT_ONCE):
            yield from self._on_gpu(timing)
        if dropped := self._notes.dropped + self._timings.dropped:
            self._notes.dropped = self._timings.dropped = 0
            at = (time.monotonic_ns() - self._origin_ns) / 1000
            place = self._tracks.place(self._rank, None, "dropped")
            yield f'{{"ph":"i","s":"p","name":"dropped",{place},"ts":{at:.3f},"args":{{"calls":{dropped}}}}}'

    def last_events(self, ended_ns: int) -> Iterator[str]:
        """The calls that the rank never finished, such as the one that it was killed in."""
        for note in self._notes.unfinished():
            yield from self._on_host(note, ended_ns)
        for timing in self._timings.unfinished():
            yield from self._on_gpu(timing, ended_ns)

    def close(self) -> None:
        self._memory.close()
        os.close(self._descriptor)

    def _on_host(self, note: Record, ended_ns: int = 0) -> Iterator[str]:
        _, _, thread, _, is_captured, end_ns, waited_ns, last_rank, start_ns, serial, _ = note
        if is_captured and len(self._captured) < _MOST_CAPTURED:
            self._captured[serial] = note
        place, extra = self._tracks.place(self._rank, thread, "host"), ',"captured":true' * is_captured
        return self._slices(note, place, start_ns, ended_ns or end_ns, waited_ns, last_rank, extra, bool(ended_ns))

    def _on_gpu(self, timing: Record, ended_ns: int = 0) -> Iterator[str]:
        end_ns, waited_ns, last_rank, start_ns, serial, _ = timing
        if not (note := self._captured.get(serial) or self._notes.read(serial)):
            self._timings.dropped += 1
            return iter(())
        offset_ns = trace_rings.CLOCK.unpack_from(self._memory)[0]
        # A correction of the offset must not make a call overlap the one before.
        began_ns = max(start_ns + offset_ns, self._gpu_free_ns)
        self._gpu_free_ns = ended_ns or began_ns + end_ns - start_ns
        place = self._tracks.place(self._rank, self._gpu_key, f"GPU, {self._group}")
        extra = ',"replayed":true' * note[4]
        return self._slices(note, place, began_ns, self._gpu_free_ns, waited_ns, last_rank, extra, bool(ended_ns))

    def _slices(
        self, note: Record, place: str, start_ns: int, end_ns: int, waited_ns: int, last: int, extra: str, is_cut: bool
    ) -> Iterator[str]:
        if note[3] >= len(self._labels):
            self._labels += map(self._rendered, self._new_lines())
        (name, fields), length_ns = self._labels[note[3]], max(end_ns - start_ns, 0)
        head = f'{{"ph":"X",{place},"ts":{(start_ns - self._origin_ns) / 1000:.3f}'
        waited_ns = min(waited_ns, length_ns)
        times = f'"waiting_us":{waited_ns / 1000},"moving_us":{(length_ns - waited_ns) / 1000}'
        times = '"unfinished":true' if is_cut else times
        yield (
            f'{head},"dur":{length_ns / 1000},"cat":"call","name":{name},'
            f'"args":{{"call":{note[0]},"bytes":{note[1]},{fields},{times}{extra}}}}}'
        )
        if waited_ns:
            whom = f" for rank {self._members[last - 1]}" if 0 < last <= len(self._members) else ""
            yield f'{head},"dur":{waited_ns / 1000},"cat":"wait","name":"waiting{whom}"}}'

    def _rendered(self, line: bytes) -> tuple[str, str]:
        fields = Label(*json.loads(line))._asdict() | {"group": self._group}
        return json.dumps(fields.pop("operation")), json.dumps(fields, separators=(",", ":"))[1:-1]

    def _new_lines(self) -> list[bytes]:
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - self._read_at, self._read_at)
        *lines, unfinished = data.split(b"\n")
        self._read_at += len(data) - len(unfinished)
        return lines
