"""Runs cells on the main thread, one at a time, with an event loop that goes on between them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, Callable, NamedTuple, NoReturn

from . import shells, skills
from .link import Link
from .loop import Loop, step_out
from .variables import Variables

# How long the programs of an interrupted cell have to tidy up once the cell has ended.
GRACE_SECONDS = 0.5


class Cell(NamedTuple):
    code: str
    # A cell that no session runs has neither of these. The second is a digest of the skills that it is to find.
    name: str | None
    skills: str | None
    finish: Callable[[bool], None]
    depth: int = 0


def children_of(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [
            int(word) for tasks in Path(f"/proc/{pid}/task").glob("*/children") for word in tasks.read_text().split()
        ]
    return []


def start_of(pid: int) -> str | None:
    """When a process started, which tells it from a later one with its pid. None once it has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return None if fields[0] == "Z" else fields[19]
    return None


class Kernel:
    def __init__(self, provide: Callable[[Kernel], dict[str, Any]]) -> None:
        self.link, self.pid = Link(), os.getpid()
        self.shell = shells.best(self._run_async)
        self.shell.names.update(provide(self))
        self.variables = Variables(self.shell.names)
        self.cell: Cell | None = None
        self._loop = Loop()
        self._next: Future[Cell] = Future()
        self._skills = ""
        self._is_paused = self._is_running = False
        self._older_children: list[int] = []
        self._interrupted: dict[int, str | None] = {}
        self._older_tasks: set[asyncio.Task[Any]] = set()

    def submit(self, cell: Cell) -> None:
        """It takes the place of any that has yet to end."""
        if self._is_paused:
            self.link.forget()
        else:
            self.interrupt()
        self.cell = cell
        if self._next.done():
            self._next = Future()
        self._next.set_result(cell)

    def interrupt(self) -> None:
        """Like Ctrl-C, but what earlier cells started is spared."""
        if not self._is_running:
            return
        processes = [pid for pid in children_of(self.pid) if pid not in self._older_children]
        for pid in processes:
            processes.extend(children_of(pid))
        self._interrupted = {**self._interrupted, **{pid: start_of(pid) for pid in processes}}
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        for pid in processes:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGINT)

    def _end_interrupted(self) -> None:
        """Kills those of an interrupted cell's programs that ignore SIGINT, as a shell's background jobs do."""
        started, self._interrupted, deadline = self._interrupted, {}, time.monotonic() + GRACE_SECONDS
        while left := [pid for pid, start in started.items() if start and start_of(pid) == start]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        for pid in left:
            left.extend(children_of(pid))
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _on_interrupt(self, *_: object) -> None:
        if self._is_running or os.getpid() != self.pid:
            raise KeyboardInterrupt

    def _run_async(self, work: Coroutine[Any, Any, Any]) -> Any:
        asyncio.events._set_running_loop(None)
        task = self._loop.create_task(work)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if not task.done():
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task]))

    def _await_cell(self) -> Cell:
        while True:
            if self._loop.is_closed():
                self._loop = Loop()
            asyncio.set_event_loop(self._loop)
            if self._next.done():
                cell, self._next = self._next.result(), Future()
                return cell
            # A task may stop the loop, or exit.
            with contextlib.suppress(BaseException):
                self._loop.run_until_complete(asyncio.wrap_future(self._next, loop=self._loop))

    def sync_skills(self) -> None:
        known = self.link.call("skills").result()
        if known["digest"] != self._skills:
            skills.install(known["files"])
            self._skills = known["digest"]

    def _run(self, cell: Cell) -> bool:
        self._older_children, self._older_tasks = children_of(self.pid), asyncio.all_tasks(self._loop)
        # That needs a running loop, and a cell that awaits nothing runs outside it so that it can run its own.
        if "create_task(" in cell.code and not re.search(r"asyncio\.run\(|run_until_complete", cell.code):
            asyncio.events._set_running_loop(self._loop)
        signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            self._is_running = True
            if cell.skills not in (None, self._skills):
                self.sync_skills()
            return self.shell.run(cell.code)
        except (KeyboardInterrupt, asyncio.CancelledError, OSError, RuntimeError) as error:
            print(repr(error), file=sys.__stderr__)
            return False
        finally:
            self._is_running = False
            asyncio.events._set_running_loop(None)

    def serve(self) -> NoReturn:
        while True:
            cell = self._await_cell()
            succeeded = self._run(cell)
            if os.getpid() != self.pid:
                # The cell forked.
                os._exit(0)
            self._end_interrupted()
            if cell.name is not None:
                self.variables.note_cell(cell.code)
            cell.finish(succeeded)

    def session_cell(self) -> Cell:
        if os.getpid() != self.pid or self.cell is None or self.cell.name is None or not self._is_running:
            raise RuntimeError("this works only while one of the session's own cells runs, in the kernel's process")
        return self.cell

    def call_at_step(self, operation: str, /, **arguments: Any) -> Any:
        """For what needs a step of the branch as it is now. In a fork that is given another cell, it never returns."""
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("this takes a step, so it works only on the main thread")
        self.session_cell()
        self._is_paused = True
        try:
            reply = self.link.call(operation, **arguments)
            either: list[Future[Any]] = [reply, self._next]
            wait(either, return_when=FIRST_COMPLETED)
        finally:
            self._is_paused = False
        if not reply.done():
            self._leave_cell_behind()
        return reply.result()

    def _leave_cell_behind(self) -> NoReturn:
        """Unwinding it would run its `finally` blocks, which might stop the servers that a child is to inherit."""
        self._is_running, sys.stdout, sys.stderr = False, sys.__stdout__, sys.__stderr__
        self._loop.park(asyncio.all_tasks(self._loop) - self._older_tasks)
        step_out()
        self.serve()
