"""The client for asyncio. Each method is its namesake's, awaited. Cancelling one interrupts its command.

Each object has its blocking namesake as `sync`.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, Self, TypeVar

from . import _branches, _client, _files, _handlers, _sessions, _spawned, _streams
from ._policy import PathLike
from ._tasks import run as _run
from ._tasks.grants import GitRepo
from ._threads import P, R, in_thread
from .replies import FileChange, Notice

__all__ = ["Branch", "Client", "Command", "Files", "Handler", "Revision", "Run", "Session", "Updates", "Watch"]

_T = TypeVar("_T")


def _wrapping(
    method: Callable[Concatenate[Any, P], R], wrap: Callable[[R], _T]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> _T:
        return wrap(await in_thread(getattr(self.sync, method.__name__), *args, **kwargs))

    return call


def _awaited(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    return _wrapping(method, lambda result: result)


def _branch(sync: _branches.Branch) -> "Branch":
    return Branch(sync)


def _all_branches(sync: list[_branches.Branch]) -> list["Branch"]:
    return [Branch(each) for each in sync]


def _revision(sync: _branches.Revision) -> "Revision":
    return Revision(sync)


class Updates(Generic[_T]):
    """A wait for its next item can be cancelled, and loses none."""

    def __init__(self, sync: _streams.Updates[_T]) -> None:
        self.sync, self.close = sync, sync.close
        self._next: asyncio.Task[_T | None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def _read(self) -> _T | None:
        try:
            return await in_thread(lambda: next(self.sync, None))
        except asyncio.CancelledError:
            # The loop is ending.
            self.close()
            raise

    async def __anext__(self) -> _T:
        self._next = self._next or asyncio.create_task(self._read())
        item, self._next = await asyncio.shield(self._next), None
        if item is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class Watch(Updates[Notice]):
    sync: _streams.Watch

    def __init__(self, sync: _streams.Watch) -> None:
        super().__init__(sync)
        self.cursor = sync.cursor

    async def __anext__(self) -> Notice:
        notice = await super().__anext__()
        self.cursor = notice.cursor
        return notice


class Command:
    def __init__(self, sync: _spawned.Command) -> None:
        self.sync, self.id, self.pid, self.tag = sync, sync.id, sync.pid, sync.tag

    wait = _awaited(_spawned.Command.wait)
    output = _wrapping(_spawned.Command.output, Updates[tuple[str, bytes]])
    send = _awaited(_spawned.Command.send)
    close_input = _awaited(_spawned.Command.close_input)
    resize = _awaited(_spawned.Command.resize)
    signal = _awaited(_spawned.Command.signal)
    kill = _awaited(_spawned.Command.kill)


def _all_commands(sync: list[_spawned.Command]) -> list[Command]:
    return [Command(each) for each in sync]


class Files:
    def __init__(self, sync: _files.Files) -> None:
        self.sync = sync

    def of(self, user: str | int | None = None, *, service: str | None = None) -> "Files":
        return Files(self.sync.of(user, service=service))

    read_bytes = _awaited(_files.Files.read_bytes)
    read_text = _awaited(_files.Files.read_text)
    write = _awaited(_files.Files.write)
    stat = _awaited(_files.Files.stat)
    exists = _awaited(_files.Files.exists)
    list = _awaited(_files.Files.list)
    make_folder = _awaited(_files.Files.make_folder)
    remove = _awaited(_files.Files.remove)
    move = _awaited(_files.Files.move)
    watch = _wrapping(_files.Files.watch, Updates[FileChange])
    upload = _awaited(_files.Files.upload)
    download = _awaited(_files.Files.download)


class Handler:
    def __init__(self, sync: _handlers.Handler) -> None:
        self.sync, self.name, self.disconnect = sync, sync.name, sync.disconnect

    release = _awaited(_handlers.Handler.release)
    __aexit__ = _awaited(_handlers.Handler.__exit__)

    async def __aenter__(self) -> Self:
        return self


class Revision:
    def __init__(self, sync: _branches.Revision) -> None:
        self.sync, self.rev = sync, sync.rev

    def __repr__(self) -> str:
        return repr(self.sync)

    at = _wrapping(_branches.Revision.at, _revision)
    log = _awaited(_branches.Revision.log)
    show = _awaited(_branches.Revision.show)
    diff = _awaited(_branches.Revision.diff)
    read_bytes = _awaited(_branches.Revision.read_bytes)
    read_archive = _awaited(_branches.Revision.read_archive)
    read_text = _awaited(_branches.Revision.read_text)
    apply = _awaited(_branches.Revision.apply)
    git_branch = _awaited(_branches.Revision.git_branch)
    checkout = _awaited(_branches.Revision.checkout)
    push = _awaited(_branches.Revision.push)
    fork = _wrapping(_branches.Revision.fork, _branch)
    forks = _wrapping(_branches.Revision.forks, _all_branches)


class Branch(Revision):
    sync: _branches.Branch

    def __init__(self, sync: _branches.Branch) -> None:
        super().__init__(sync)
        self.name, self.handlers = sync.name, [Handler(handler) for handler in sync.handlers]
        self.files = Files(sync.files)

    exec = _awaited(_branches.Branch.exec)
    run = _awaited(_branches.Branch.run)
    spawn = _wrapping(_branches.Branch.spawn, Command)
    commands = _wrapping(_branches.Branch.commands, _all_commands)
    command = _wrapping(_branches.Branch.command, Command)
    forward_port = _awaited(_branches.Branch.forward_port)
    close_port = _awaited(_branches.Branch.close_port)
    rollback = _awaited(_branches.Branch.rollback)
    undo = _awaited(_branches.Branch.undo)
    redo = _awaited(_branches.Branch.redo)
    allow = _awaited(_branches.Branch.allow)
    merge = _awaited(_branches.Branch.merge)
    sync_folder = _awaited(_branches.Branch.sync_folder)
    watch = _wrapping(_branches.Branch.watch, Watch)
    handle = _wrapping(_branches.Branch.handle, Handler)
    wait = _awaited(_branches.Branch.wait)
    say = _awaited(_branches.Branch.say)
    pause = _awaited(_branches.Branch.pause)
    resume = _awaited(_branches.Branch.resume)
    status = _awaited(_branches.Branch.status)
    discard = _wrapping(_branches.Branch.discard, _revision)
    __aexit__ = _awaited(_branches.Branch.__exit__)

    async def __aenter__(self) -> Self:
        return self


class Run(Branch, Generic[_T]):
    sync: _run.Run[_T]

    @property
    def value(self) -> _T:
        return self.sync.value

    @property
    def repo(self) -> GitRepo:
        return self.sync.repo

    async def retry(self, step: int, say: str | None = None) -> "Run[_T]":
        return Run(await in_thread(self.sync.retry, step, say))


def _session(sync: _sessions.Session) -> "Session":
    return Session(sync)


class Session:
    def __init__(self, sync: _sessions.Session) -> None:
        self.sync, self.name, self.branch = sync, sync.name, Branch(sync.branch)

    ask = _awaited(_sessions.Session.ask)
    say = _awaited(_sessions.Session.say)
    wait = _awaited(_sessions.Session.wait)
    set_goal = _awaited(_sessions.Session.set_goal)
    interrupt = _awaited(_sessions.Session.interrupt)
    resume = _awaited(_sessions.Session.resume)
    fork = _wrapping(_sessions.Session.fork, _session)
    rollback = _awaited(_sessions.Session.rollback)
    status = _awaited(_sessions.Session.status)
    remove = _awaited(_sessions.Session.remove)
    __aexit__ = _awaited(_sessions.Session.__exit__)

    async def __aenter__(self) -> Self:
        return self


class Client:
    def __init__(self, home: PathLike | None = None, *, executable: PathLike | None = None) -> None:
        self.sync = _client.Client(home, executable=executable)

    new = _wrapping(_client.Client.new, _branch)
    run = _wrapping(_client.Client.run, _branch)
    session = _wrapping(_client.Client.session, Session)
    pull = _wrapping(_client.Client.pull, _branch)
    watch = _wrapping(_client.Client.watch, Watch)
    handle = _wrapping(_client.Client.handle, Handler)
    call = _awaited(_client.Client.call)

    def branch(self, name: str) -> Branch:
        return Branch(self.sync.branch(name))

    def revision(self, rev: _branches.Rev) -> Revision:
        return Revision(self.sync.revision(rev))

    branches = _wrapping(_client.Client.branches, _all_branches)
