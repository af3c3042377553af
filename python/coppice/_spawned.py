"""Commands that run side by side in a branch."""

import base64
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from typing import Self, TypedDict

from ._errors import CoppiceError, NotFound
from ._policy import PathLike, hook, milliseconds
from ._streams import Updates
from ._wire import Input, Json, Wire, chunks_of, os_text, under
from .replies import Finished

OnOutput = Callable[[str, bytes], None]
"""Is given "stdout" or "stderr", with the bytes."""


class CommandOptions(TypedDict, total=False):
    cwd: PathLike | None
    """A relative one starts at the branch's working directory."""
    env: Mapping[str, str] | None
    """Beside the branch's own. Their values are in no log, export or gate, but the store has them."""
    user: str | int | None
    """One of the branch's image."""
    service: str | None
    timeout: float | None
    """After so many seconds the command and all that it has started are ended, and its status is 124."""
    terminal: tuple[int, int] | None
    """Gives it a terminal of these rows and columns. All that it prints is then its output."""
    tag: str | None
    undo: str | None
    """A host command that a rollback past it runs."""


def spawn_request(branch: str, command: str | Sequence[PathLike], options: CommandOptions) -> Json:
    if unknown := options.keys() - CommandOptions.__annotations__.keys():
        raise TypeError(f"a command has no option {min(unknown)!r}")
    cwd, user, terminal, undo = (options.get("cwd"), options.get("user"), options.get("terminal"), options.get("undo"))
    env = {**({"TERM": "xterm-256color"} if terminal else {}), **(options.get("env") or {})}
    return {
        "branch": branch,
        **({"command": os_text(command)} if isinstance(command, str) else {"program": list(map(os_text, command))}),
        "cwd": None if cwd is None else os_text(cwd),
        "env": {name: os_text(value) for name, value in env.items()},
        "user": None if user is None else str(user),
        "service": options.get("service"),
        "timeout_ms": milliseconds(options.get("timeout")),
        "terminal": terminal and {"rows": terminal[0], "columns": terminal[1]},
        "tag": options.get("tag"),
        "mark": None if undo is None else {"reversibility": "compensable", "undo": hook(undo)},
    }


def _finish(lines: Iterator[Json], on_output: OnOutput | None) -> Finished:
    streams = {"stdout": bytearray(), "stderr": bytearray()}
    for line in lines:
        if line["type"] in streams:
            data = base64.b64decode(line["data"])
            streams[line["type"]] += data
            if on_output:
                on_output(line["type"], data)
    return Finished.model_validate(line["result"] | {f"{name}_bytes": bytes(data) for name, data in streams.items()})


class Output(Updates[tuple[str, bytes]]):
    """Each piece that a command prints, with "stdout" or "stderr". Closing it leaves the command running."""

    def _item(self, line: Json) -> tuple[str, bytes] | None:
        return (line["type"], base64.b64decode(line["data"])) if line["type"] in ("stdout", "stderr") else None


class Command:
    """A spawned command. Any process can make this again with `branch.command(id)`, and so can any fork."""

    def __init__(self, wire: Wire, branch: str, id: str, pid: int, tag: str | None = None) -> None:
        self._wire, self._names = wire, {"branch": branch, "id": id}
        self.id, self.pid, self.tag = id, pid, tag
        self._answer: Finished | None = None
        """A gate's, in place of a command that never ran."""

    def __repr__(self) -> str:
        return f"<Command {self.id} in {self._names['branch']}>"

    @classmethod
    def _spawn(cls, wire: Wire, request: Json) -> Self:
        lines = list(wire.lines("spawn", request))
        started = lines[-1]["result"]
        command = cls(wire, request["branch"], started["id"], started["pid"], request["tag"])
        command._answer = None if command.id else _finish(iter(lines), None)
        return command

    @classmethod
    def _run(cls, wire: Wire, request: Json, input: Input | None, on_output: OnOutput | None) -> Finished:
        chunks, failures = None if input is None else chunks_of(input), list[BaseException]()

        def feed(command: Self, chunks: Iterator[bytes]) -> None:
            try:
                # The command needn't read all of it.
                with contextlib.suppress(CoppiceError):
                    command.send(chunks)
                    command.send(b"\x04") if request["terminal"] else command.close_input()
            except BaseException as error:
                failures.append(error)
                command.kill()

        def lines() -> Iterator[Json]:
            whole = request | {"following": "foreground", "has_input": chunks is not None}
            with contextlib.closing(wire.lines("spawn", whole)) as all:
                for line in all:
                    if line["type"] == "joined" and chunks:
                        command = cls(wire, request["branch"], line["id"], line["pid"])
                        threading.Thread(target=copy_context().run, args=(feed, command, chunks), daemon=True).start()
                    yield line

        with contextlib.closing(lines()) as told:  # type: ignore[type-var]
            finished = _finish(told, on_output)
        if failures:
            raise failures[0]
        return finished

    def wait(self, on_output: OnOutput | None = None) -> Finished:
        """Returns all that it has printed, from its start. If this is interrupted, the command runs on."""
        if self._answer:
            return self._answer
        with contextlib.closing(self._wire.lines("join", self._names)) as lines:
            return _finish(lines, on_output)

    def output(self, *, only_new: bool = False) -> Output:
        """From its start, or from now. It ends with the command."""
        return Output(self._wire, "join", self._names | {"only_new": only_new})

    def send(self, data: Input) -> None:
        """Waits while the command has a megabyte unread."""
        for chunk in chunks_of(data):
            self._wire.call("send", self._names | {"input": base64.b64encode(chunk).decode()})

    def close_input(self) -> None:
        self._wire.call("send", self._names | {"ends_input": True})

    def resize(self, rows: int, columns: int) -> None:
        self._wire.call("send", self._names | {"size": {"rows": rows, "columns": columns}})

    def signal(self, number: int) -> None:
        """Signals its process group."""
        self._wire.call("send", self._names | {"signal": number})

    def kill(self) -> bool:
        """Returns whether it was running."""
        try:
            with under(None):
                self.signal(signal.SIGKILL)
        except NotFound:
            return False
        return True
