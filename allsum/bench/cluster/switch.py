"""An Ethernet switch that holds each frame for a fixed time. Not every kernel has netem.

`python -m allsum.bench.cluster.switch PORTS SECONDS` makes the tap devices `port0` and on, prints a line, and runs
until its input closes.
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002  # of linux/if_tun.h
_MOST_FRAME_BYTES = 1 << 16


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def _forward(taps: list[int], delay_seconds: float) -> None:
    held = collections.deque[tuple[float, int, bytes]]()
    tap_of: dict[bytes, int] = {}  # by Ethernet address
    while True:
        readable = select.select([sys.stdin, *taps], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]
        if sys.stdin in readable:
            return
        for tap in set(taps).intersection(readable):
            frame = os.read(tap, _MOST_FRAME_BYTES)
            tap_of[frame[6:12]] = tap
            targets = [tap_of[frame[:6]]] if frame[:6] in tap_of else set(taps) - {tap}
            held += ((time.monotonic() + delay_seconds, target, frame) for target in targets)
        while held and held[0][0] <= time.monotonic():
            _, target, frame = held.popleft()
            try:
                os.write(target, frame)
            except OSError:  # that host's link is down
                continue


if __name__ == "__main__":
    ports = [_open_tap(f"port{index}") for index in range(int(sys.argv[1]))]
    print(flush=True)
    _forward(ports, float(sys.argv[2]))
