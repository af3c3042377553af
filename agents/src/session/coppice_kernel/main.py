"""Takes cells from the shell's function `cell`, and lends each the streams of the command that runs it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import termios
import threading
import time
from typing import IO, NoReturn

from .api import provide
from .kernel import Cell, Kernel

# A job that never stops printing mustn't keep a cell from ending.
DRAIN_SECONDS = 2
WATCH_SECONDS = 0.05


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def await_drained() -> None:
    """The end of a cell is told on another pipe, and mustn't overtake its output."""
    deadline = time.monotonic() + DRAIN_SECONDS
    with contextlib.suppress(OSError):
        while any(fcntl.ioctl(1, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.0002)


def borrow(shell: str, fd: int, flags: int) -> int:
    borrowed = os.open(f"/proc/{shell}/fd/{fd}", flags | os.O_NONBLOCK)
    os.set_blocking(borrowed, True)
    return borrowed


def redirect(fd: int, *targets: int) -> None:
    # A cell may have closed a target, which this then is.
    spare = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    for target in targets:
        os.dup2(spare, target)
    os.close(spare)


class CellListener:
    def __init__(self) -> None:
        self.orders, self.reports = open(os.dup(0), "rb"), os.dup(1)
        redirect(os.open(os.devnull, os.O_RDONLY), 0)
        self.kernel = Kernel(provide)

    def report(self, ticket: str, status: int) -> None:
        os.write(self.reports, f"@{ticket} {status}\n".encode())

    def field(self) -> str:
        return b"".join(iter(lambda: self.orders.read(1) or os._exit(0), b"\0")).decode(errors="replace")

    def listen(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while True:
            order = [self.field() for _ in range(4)]
            try:
                self.attend(*order)
            except (OSError, ValueError):
                self.report(order[0], 125)

    def attend(self, ticket: str, shell: str, mode: str, code: str) -> None:
        redirect(borrow(shell, 8, os.O_WRONLY | os.O_APPEND), 1, 2)
        if mode == "alone":
            return self.run_alone(ticket, shell, code)
        with open(borrow(shell, 7, os.O_RDONLY), "rb") as told, open(borrow(shell, 9, os.O_WRONLY), "wb") as calls:
            try:
                self.converse(told, calls, code if mode == "begin" else None)
            finally:
                self.kernel.link.detach()
        self.report(ticket, 0)

    def run_alone(self, ticket: str, shell: str, code: str) -> None:
        """For a cell that no session attends to. It is interrupted if its command ends first, as at a timeout."""
        ended = threading.Event()

        def finish(succeeded: bool) -> None:
            ended.set()
            flush()
            self.report(ticket, int(not succeeded))

        cell = Cell(code, None, None, finish)

        def watch() -> None:
            while not ended.wait(WATCH_SECONDS) and self.kernel.cell is cell:
                # The shell has this descriptor only while it is in the function `cell`.
                if not os.path.lexists(f"/proc/{shell}/fd/8"):
                    self.kernel.interrupt()
                    ended.wait(1)

        self.kernel.submit(cell)
        threading.Thread(target=watch, name="coppice", daemon=True).start()

    def converse(self, told: IO[bytes], calls: IO[bytes], code: str | None) -> None:
        kernel, opening = self.kernel, json.loads(told.readline())

        def finish(succeeded: bool) -> None:
            flush()
            await_drained()
            kernel.link.call("done", cell=opening["cell"], succeeded=succeeded)

        # Before the cell can run, so that one which kills the kernel at once is known to have done so.
        os.write(calls.fileno(), b'{"call": "attached"}\n')
        if code is not None:
            kernel.submit(Cell(code, opening["cell"], opening["skills"], finish, opening["depth"]))
        elif kernel.cell is None or kernel.cell.name != opening["cell"]:
            print("The cell was cut short: other code ran in the kernel while it was waiting.")
            finish(False)
        for reply in opening["replies"]:
            kernel.link.settle(reply)
        kernel.link.attach(calls)
        for message in map(json.loads, told):
            if "id" in message:
                kernel.link.settle(message)
            elif "leave" in message:
                return
            else:
                kernel.interrupt()
        kernel.interrupt()


def main() -> NoReturn:
    listener = CellListener()
    # Only now, or a module of the project could take the place of one that the kernel needs.
    sys.path.insert(0, "")
    threading.Thread(target=listener.listen, name="coppice", daemon=True).start()
    listener.report("ready", 0)
    listener.kernel.serve()
