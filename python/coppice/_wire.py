"""HTTP to the daemon's socket: a request in, lines of JSON out."""

import base64
import contextlib
import errno
import functools
import http.client
import itertools
import json
import logging
import os
import re
import select
import shutil
import socket
import subprocess
import sysconfig
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import ContextVar
from typing import IO, Any

from ._errors import Conflict, CoppiceError, Invalid, NotFound, TimedOut

Json = dict[str, Any]
Input = str | bytes | bytearray | memoryview | IO[bytes] | IO[str] | Iterable[bytes]
"""Text, bytes, an open file, or pieces of bytes."""
CHUNK_BYTES = 1 << 20
_ERRORS: dict[str, type[CoppiceError]] = {"invalid": Invalid, "not_found": NotFound, "conflict": Conflict}
_MAX_IDLE = 8
VERSION = (0, 2, 0)
_READ_PROFILES = {
    "create",
    "run",
    "replay",
    "policy",
    "profiles",
    "inspect",
    "bring-transcripts",
    "add-image",
    "build-image",
    "session/open",
}
_MAX_VARIABLE_BYTES = 4 << 10
_MAX_VARIABLES_BYTES = 48 << 10
log = logging.getLogger("coppice")


class Cancellation:
    """Hangs up on the calls that are made under it, which interrupts a command and ends a stream."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self.sockets: set[socket.socket] = set()

    def cancel(self) -> None:
        self.is_cancelled = True
        for each in list(self.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


@contextlib.contextmanager
def under(scope: Cancellation | None) -> Iterator[None]:
    """With None, the calls in the block go on even if the one around them is cancelled."""
    token = cancellation.set(scope)
    try:
        yield
    finally:
        cancellation.reset(token)


def os_text(text: str | os.PathLike[str]) -> str | list[int]:
    """The API takes what isn't UTF-8 as its bytes."""
    raw = os.fsencode(text)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)


def chunks_of(data: Input) -> Iterator[bytes]:
    """What can be told at once to be no input is refused at once."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        pieces: Iterable[object] = [data]
    elif hasattr(data, "read"):
        # `read1` gives what a pipe has so far.
        read = getattr(data, "read1", data.read)
        pieces = itertools.takewhile(bool, map(read, itertools.repeat(CHUNK_BYTES)))
    elif isinstance(data, Iterable):
        pieces = data
    else:
        raise TypeError(f"input is text, bytes, an open file or pieces of bytes, and not {type(data).__name__}")

    def cut() -> Iterator[bytes]:
        for piece in pieces:
            view = memoryview(piece.encode() if isinstance(piece, str) else piece)  # type: ignore[arg-type]
            yield from (bytes(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))

    return cut()


def _default_home() -> str:
    if named := os.environ.get("COPPICE_HOME"):
        return os.path.abspath(named)
    data = os.environ.get("XDG_DATA_HOME", "")
    return os.path.join(data if os.path.isabs(data) else os.path.expanduser("~/.local/share"), "coppice")


def _daemon_version(home: str) -> tuple[int, ...]:
    """A daemon writes it into its lock, and the first release left that empty. A relay to another machine has none."""
    try:
        with open(f"{home}/daemon.lock", "rb") as lock:
            return tuple(map(int, re.findall(rb"\d+", lock.read())))
    except OSError:
        return VERSION


def _default_executable() -> str:
    # The one that pip installed with this package needn't be on the path.
    found = shutil.which("coppice", path=sysconfig.get_path("scripts")) or shutil.which("coppice")
    if not found:
        raise CoppiceError("there is no coppice executable", "install coppice-sdk with pip, or put it on the path")
    return found


@functools.lru_cache(1)
def _keys_header(variables: tuple[tuple[str, str], ...]) -> str:
    keys = {name.removesuffix("_API_KEY").lower(): key.strip() for name, key in variables if key.strip()}
    return base64.b64encode(json.dumps(keys).encode()).decode()


def _variables_header() -> str:
    """The variables that a profile could name, as far as a request's head has room. Keys have their own header."""
    variables, room = {}, _MAX_VARIABLES_BYTES
    for name, value in os.environ.copy().items():
        with contextlib.suppress(UnicodeEncodeError):
            size = len(json.dumps([name, value], ensure_ascii=False).encode())
            if not name.endswith("_API_KEY") and size <= min(room, _MAX_VARIABLE_BYTES):
                variables[name], room = value, room - size
    return base64.b64encode(json.dumps(variables, ensure_ascii=False).encode()).decode()


def _close_all(pools: Iterable[list[socket.socket]]) -> None:
    for connection in itertools.chain(*pools):
        connection.close()


def error_of(told: Json) -> CoppiceError:
    kind = TimedOut if told.get("errno") == errno.ETIMEDOUT else _ERRORS.get(told["kind"], CoppiceError)
    error = kind(told["message"], told["hint"], paths=told.get("paths", ()))
    error.errno = told.get("errno")
    return error


def _unless_error(last: Json) -> Json:
    if last["type"] == "error":
        raise error_of(last)
    return last


class Wire:
    def __init__(self, home: str | None, executable: str | None) -> None:
        self._home, self._executable = home, executable
        # By process and store: a child of `fork` mustn't share its parent's.
        self._idle: dict[tuple[int, str], list[socket.socket]] = {}
        weakref.finalize(self, _close_all, self._idle.values())

    def __reduce__(self) -> tuple[object, ...]:
        return Wire, (self.home, self._executable)

    @property
    def home(self) -> str:
        return self._home or _default_home()

    def _connect(self, home: str) -> socket.socket:
        # The socket's own path may be too long for an address.
        folder, connection = os.open(home, os.O_PATH), socket.socket(socket.AF_UNIX)
        try:
            connection.connect(f"/proc/self/fd/{folder}/daemon.sock")
        except OSError:
            connection.close()
            raise
        finally:
            os.close(folder)
        return connection

    def _take(self, home: str) -> socket.socket:
        with contextlib.suppress(IndexError):
            while connection := self._idle.get((os.getpid(), home), []).pop():
                has_ended = select.poll()
                has_ended.register(connection, select.POLLIN)
                if not has_ended.poll(0):
                    return connection
                connection.close()
        with contextlib.suppress(OSError):
            if _daemon_version(home) >= VERSION:
                return self._connect(home)
        # `daemon start` also replaces an older daemon, or says why it can't.
        command = [self._executable or _default_executable(), "daemon", "start"]
        env = {**os.environ, "COPPICE_HOME": home}
        started = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if started.returncode:
            raise CoppiceError(started.stderr.removeprefix("error: ").strip())
        if _daemon_version(home) < VERSION:
            self._check_version(home, command[0])
        return self._connect(home)

    def _check_version(self, home: str, executable: str) -> None:
        with self._connect(home) as connection, self._send(connection, "POST", "status", b"{}") as response:
            version = _unless_error(json.load(response))["result"]["version"]
        if tuple(map(int, re.findall(r"\d+", version))) < VERSION:
            message = f"{executable} starts coppice {version}, which is older than this package"
            raise Conflict(message, "upgrade it, and run `coppice daemon stop`")

    def connect(self) -> socket.socket:
        """For a caller that speaks HTTP itself."""
        return self._take(self.home)

    def _send(self, connection: socket.socket, method: str, route: str, body: bytes) -> http.client.HTTPResponse:
        keys = _keys_header(tuple((name, os.environ.get(name, "")) for name in os.environ if name.endswith("_API_KEY")))
        head = f"{method} /v1/{route} HTTP/1.1\r\nhost: coppice\r\ncoppice-keys: {keys}\r\n"
        head += f"coppice-variables: {_variables_header()}\r\n" if route in _READ_PROFILES else ""
        # The daemon may have answered before it has read all, as for a request that is too large.
        with contextlib.suppress(BrokenPipeError):
            connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body, socket.MSG_NOSIGNAL)
        response = http.client.HTTPResponse(connection)
        response.begin()
        if response.status == http.HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
            raise Invalid(f"a request of {len(body)} bytes is more than the daemon takes")
        return response

    def _feed(self, token: int, data: Input, call: socket.socket, failures: list[BaseException]) -> None:
        """An input that breaks off interrupts its call, which then raises the cause."""

        def has_sent(part: bytes) -> bool:
            # The command needn't read all of it.
            with contextlib.suppress(OSError):
                connection.sendall(part, socket.MSG_NOSIGNAL)
                return True
            return False

        head = f"PUT /v1/input/{token} HTTP/1.1\r\nhost: coppice\r\ntransfer-encoding: chunked\r\n\r\n".encode()
        with contextlib.ExitStack() as stack:
            try:
                connection = stack.enter_context(self._connect(self.home))
                parts = (b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks_of(data))
                if all(map(has_sent, itertools.chain([head], parts, [b"0\r\n\r\n"]))):
                    # Hanging up before the answer would break it off.
                    with contextlib.suppress(OSError):
                        connection.recv(1)
            except BaseException as error:
                failures.append(error)
                with contextlib.suppress(OSError):
                    call.shutdown(socket.SHUT_RDWR)

    def lines(self, route: str, request: Json, data: Input = b"") -> Generator[Json, None, None]:
        """The updates, and last the line with the result. Closing it hangs up."""
        failures: list[BaseException] = []
        has_input = False
        home, scope = self.home, cancellation.get() or Cancellation()
        connection, last = self._take(home), None
        scope.sockets.add(connection)
        try:
            if not scope.is_cancelled:
                with self._send(connection, "POST", route, json.dumps(request).encode()) as response:
                    for line in map(json.loads, response):
                        if line["type"] in ("done", "error"):
                            response.read()
                            last = line
                        elif line["type"] == "input":
                            has_input, arguments = True, (line["token"], data, connection, failures)
                            threading.Thread(target=self._feed, args=arguments, daemon=True).start()
                        elif line["type"] == "raw":
                            yield line | {"data": response.read(line["size"])}
                        elif line["type"] == "warning":
                            log.warning("%s", line["message"])
                        elif line["type"] == "remark":
                            log.info("%s", line["message"])
                        else:
                            yield line
        except (OSError, http.client.HTTPException, json.JSONDecodeError):
            pass
        finally:
            scope.sockets.discard(connection)
            idle = self._idle.setdefault((os.getpid(), home), [])
            # Its input may yet fail, and hang up.
            if last and not (scope.is_cancelled or has_input) and len(idle) < _MAX_IDLE:
                idle.append(connection)
            else:
                connection.close()
        if failures:
            raise failures[0]
        if not last:
            lost = CoppiceError("the daemon ended before it answered", "every committed step is intact")
            raise CoppiceError("the call was cancelled") if scope.is_cancelled else lost
        yield _unless_error(last)

    def start_job(self, is_apart: bool = False) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """The executable, ready for a meta-agent's request. One that `is_apart` doesn't get the terminal's Ctrl-C."""
        command, env = [self._executable or _default_executable(), "perform"], {**os.environ, "COPPICE_HOME": self.home}
        ours, theirs = socket.socketpair()
        with theirs:
            end = theirs.fileno()
            return subprocess.Popen(command, env=env, stdin=end, stdout=end, start_new_session=is_apart), ours

    def perform(self, request: Json, on_news: Callable[[Json], None]) -> Any:
        """Has the executable do a meta-agent's job. Hanging up on it pauses the job's agents."""
        scope, (process, ours) = cancellation.get() or Cancellation(), self.start_job()
        scope.sockets.add(ours)
        try:
            with process, ours, ours.makefile("rb") as lines:
                if not scope.is_cancelled:
                    ours.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
                    for line in map(json.loads, lines):
                        if line["type"] in ("done", "error"):
                            return _unless_error(line)["result"]
                        on_news(line)
        finally:
            scope.sockets.discard(ours)
        raise CoppiceError("the job was cancelled or killed", "the same call goes on with it")

    def call(
        self, route: str, request: Json, data: Input = b"", on_output: Callable[[str, bytes], None] | None = None
    ) -> Any:
        with contextlib.closing(self.lines(route, request, data)) as lines:
            for line in lines:
                if on_output and line["type"] in ("stdout", "stderr"):
                    on_output(line["type"], base64.b64decode(line["data"]))
        return line["result"]
