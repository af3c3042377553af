"""Waits in calls that time out after a second, and says how each ended, and whether it was early."""

import ctypes
import errno
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

libc = ctypes.CDLL(None, use_errno=True)
if sys.argv[1:] == ["undumpable"]:
    assert libc.prctl(4, 0, 0, 0, 0) == 0


def timed(each: socket.socket, seconds: int = 1) -> int:
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        each.setsockopt(socket.SOL_SOCKET, option, struct.pack("2q", seconds, 0))
    return each.fileno()


def outcome(call: Callable[[], int]) -> str:
    start, result = time.monotonic(), call()
    return (errno.errorcode[ctypes.get_errno()] if result < 0 else str(result)) + "-early" * (
        time.monotonic() - start < 0.9
    )


silent, answered = socket.socketpair(), socket.socketpair()
listener, poller, buffer = socket.create_server(("127.0.0.1", 0)), select.epoll(), ctypes.create_string_buffer(4096)
silent[0].send(bytes(8 << 20), socket.MSG_DONTWAIT)
calls = [
    lambda: libc.recv(timed(silent[0]), buffer, 9, 0),
    lambda: libc.write(timed(silent[0]), buffer, 9),
    lambda: libc.accept(timed(listener), None, None),
    lambda: libc.epoll_wait(poller.fileno(), buffer, 1, 1000),
]
with ThreadPoolExecutor(9) as pool:
    last = pool.submit(outcome, lambda: libc.read(timed(answered[0], 600), buffer, 9))
    outcomes = pool.map(outcome, calls)
    os.mknod("ready")
    print(*outcomes, end=" ")
    answered[1].send(b"abc")
    print(last.result().removesuffix("-early"))
