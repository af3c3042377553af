"""Revisions, and the branches that move through them."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol, Self, Unpack

from ._elsewhere import remote_request
from ._errors import NotFound
from ._files import Files
from ._handlers import Decide, Handler
from ._policy import PathLike, Policy, hook, milliseconds, permissions
from ._spawned import Command, CommandOptions, OnOutput, Output, spawn_request
from ._streams import Watch
from ._wire import Input, Json, Wire, chunks_of, os_text
from .events import Change
from .replies import Executed, Finished, Merge, Rollback, ShownStep, Status, Step, Transfer


class HasRev(Protocol):
    @property
    def rev(self) -> str: ...


class HasId(Protocol):
    @property
    def id(self) -> str: ...


Rev = str | HasRev
"""A branch, a revision, a step, or its name."""


OnConflict = Literal["refuse", "keep", "take", "markers"]

_READ_BY_GIT = re.compile(r"HOME|PATH|EMAIL|TZ|XDG_CONFIG_HOME|GIT_CONFIG_GLOBAL|GIT_(AUTHOR|COMMITTER)_.*")


def _git_variables() -> Json:
    return {name: os_text(value) for name, value in os.environ.items() if _READ_BY_GIT.fullmatch(name)}


def _paths(paths: Sequence[PathLike], place: Callable[[str], str] = str) -> list[str | list[int]]:
    if isinstance(paths, str):
        raise TypeError(f"paths come as a list, such as [{paths!r}]")
    return [os_text(place(os.fspath(path))) for path in paths]


def _folder(dir: PathLike | None) -> str | list[int] | None:
    return os_text(os.path.abspath(dir)) if dir else None


def _choices(on_conflict: OnConflict, keep: Sequence[PathLike], take: Sequence[PathLike], git: bool) -> Json:
    return {"on_conflict": on_conflict, "keep": _paths(keep), "take": _paths(take), "no_git": not git}


def rev_of(rev: Rev) -> str:
    return rev if isinstance(rev, str) else rev.rev


def fresh_name(stem: str) -> str:
    return f"{stem[:80]}-{secrets.token_hex(3)}"


def _changes(changes: list[Json]) -> list[Change]:
    return [Change.model_validate(change) for change in changes]


class Revision:
    """`NAME`, `NAME@N` or a commit id. It is looked up each time that it is used."""

    def __init__(self, wire: Wire, rev: str) -> None:
        self._wire, self.rev = wire, rev

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.rev}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Revision) and (self._wire.home, self.rev) == (other._wire.home, other.rev)

    def __hash__(self) -> int:
        return hash(self.rev)

    def _name(self, rev: Rev | int) -> str:
        return rev_of(self.at(rev) if isinstance(rev, int) else rev)

    def at(self, step: int) -> "Revision":
        """A negative step counts from the end, in which -1 is the last."""
        number = step if step >= 0 else self.log(limit=1)[0].step + 1 + step
        return Revision(self._wire, f"{self.rev.partition('@')[0]}@{number}")

    def log(self, limit: int | None = None) -> list[Step]:
        """Oldest first."""
        return [Step.model_validate(step) for step in self._wire.call("log", {"rev": self.rev, "limit": limit})]

    def show(self) -> ShownStep:
        return ShownStep.model_validate(self._wire.call("show", {"rev": self.rev}))

    def diff(
        self, since: Rev | int | None = None, *, patches: bool = False, paths: Sequence[PathLike] = ()
    ) -> list[Change]:
        """By default, since step 0 or the last sync. Those that are no part of the work have a `left_out`."""
        start = None if since is None else self._name(since)
        request = {"to": self.rev, "from": start, "with_patches": patches, "paths": _paths(paths)}
        return _changes(self._wire.call("diff", request))

    def read_bytes(self, path: PathLike) -> bytes:
        data = bytearray()
        self._wire.call("cat", {"rev": self.rev, "path": os_text(path)}, on_output=lambda _, more: data.extend(more))
        return bytes(data)

    def read_text(self, path: PathLike) -> str:
        return self.read_bytes(path).decode()

    def read_archive(self, path: PathLike, *, service: str | None = None, exclude: Sequence[str] = ()) -> bytes:
        """A file or folder as a tar archive, under its own name. `exclude` has patterns, as for tar."""
        data = bytearray()
        request = {"rev": self.rev, "path": os_text(path), "service": service, "exclude": _paths(exclude)}
        self._wire.call("pack", request, on_output=lambda _, more: data.extend(more))
        return bytes(data)

    def apply(
        self,
        *,
        dry_run: bool = False,
        dir: PathLike | None = None,
        replace: bool = False,
        on_conflict: OnConflict = "refuse",
        keep: Sequence[PathLike] = (),
        take: Sequence[PathLike] = (),
        git: bool = True,
    ) -> list[Change]:
        """Merges the project's changes into the real folder, or into `dir`: all of them or none.

        `replace` takes back what other branches have applied. In a conflict, `keep` is the folder's side.
        """
        request = {
            "rev": self.rev,
            "dry_run": dry_run,
            "dir": _folder(dir),
            "replace": replace,
            "env": _git_variables(),
        }
        return _changes(self._wire.call("apply", request | _choices(on_conflict, keep, take, git)))

    def git_branch(
        self, name: str, *, message: str | None = None, dir: PathLike | None = None, take: Sequence[PathLike] = ()
    ) -> str:
        """Makes a git branch of its commits, and one more for the rest. Returns git's id of the last."""
        request = {"rev": self.rev, "name": name, "message": message, "dir": _folder(dir), "env": _git_variables()}
        return str(self._wire.call("git-branch", request | {"take": _paths(take)})["commit"])

    def checkout(self, dir: PathLike) -> None:
        """Writes its project to a new or empty folder."""
        self._wire.call("checkout", {"rev": self.rev, "dir": _folder(dir)})

    def push(self, remote: PathLike, name: str | None = None, *, with_login: bool = False) -> Transfer:
        """To a folder or `s3://BUCKET/PREFIX`, with its history and all that its processes have in memory.

        Processes that have held your login go only `with_login`.
        """
        request = {"rev": self.rev, "remote": remote_request(remote), "name": name, "with_login": with_login}
        return Transfer.model_validate(self._wire.call("push", request))

    def fork(
        self,
        name: str | None = None,
        *,
        say: str | None = None,
        model: str | None = None,
        upstream: str | None = None,
        policy: Policy | None = None,
        paused: bool = False,
        files_only: bool = False,
        reseed: bool = False,
    ) -> "Branch":
        """With this step's files and processes. Its agent goes on in the background, and is told `say`."""
        return self._fork(
            name, None, say, model, upstream, policy, paused=paused, files_only=files_only, reseed=reseed
        )[0]

    def forks(
        self,
        count: int,
        name: str | None = None,
        *,
        say: str | None = None,
        model: str | None = None,
        upstream: str | None = None,
        policy: Policy | None = None,
        paused: bool = False,
        files_only: bool = False,
        reseed: bool = False,
    ) -> list["Branch"]:
        """`NAME-1` to `NAME-N`: all of them or none."""
        return self._fork(
            name, count, say, model, upstream, policy, paused=paused, files_only=files_only, reseed=reseed
        )

    def _fork(
        self,
        name: str | None,
        count: int | None,
        say: str | None,
        model: str | None,
        upstream: str | None,
        policy: Policy | None,
        **flags: bool,
    ) -> list["Branch"]:
        orders = [] if say is None else [{"order": "say", "text": say}]
        orders += [] if model is None else [{"order": "model", "name": model}]
        orders += [] if upstream is None else [{"order": "upstream", "url": upstream}]
        request = {
            "rev": self.rev,
            "name": name or fresh_name("fork"),
            "count": count,
            "orders": orders,
            "permissions": permissions(policy),
            **flags,
        }
        return [Branch(self._wire, fork["name"]) for fork in self._wire.call("fork", request)]


class Branch(Revision):
    """A running sandbox with a history. As a revision it is the branch as it is now. A `with` block discards it."""

    def __init__(self, wire: Wire, name: str, handlers: Sequence[Handler] = ()) -> None:
        super().__init__(wire, name)
        self.name = name
        self.handlers = list(handlers)
        """Those that it was started with. They go on until they are released, or have no branch left."""

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"handlers": []}

    def exec(
        self,
        command: str,
        *,
        timeout: float | None = None,
        input: Input | None = None,
        undo: str | None = None,
        on_output: Callable[[str, bytes], None] | None = None,
        spares_children: bool = False,
        user: str | int | None = None,
        service: str | None = None,
    ) -> Executed:
        """Runs one string in the branch's persistent bash, and commits a step.

        `undo` is a host command that a rollback past it runs. `on_output` gets "stdout" or "stderr" with the bytes.
        With `spares_children`, what the command's programs started outlives a timeout or an interruption.
        With a `user` of the branch's image, or in a `service`, it has a shell of its own.
        Each waits for the one before, and that counts against its `timeout`. If all of it passes, `TimedOut` is raised.
        """
        streams = {"stdout": bytearray(), "stderr": bytearray()}

        def collect(stream: str, data: bytes) -> None:
            streams[stream] += data
            if on_output:
                on_output(stream, data)

        mark = None if undo is None else {"reversibility": "compensable", "undo": hook(undo)}
        request = {
            "branch": self.name,
            "command": os_text(command),
            "timeout_ms": milliseconds(timeout),
            "has_input": input is not None,
            "mark": mark,
            "spares_children": spares_children,
            "user": None if user is None else str(user),
            "service": service,
        }
        reply = self._wire.call("exec", request, chunks_of(b"" if input is None else input), collect)
        return Executed.model_validate(reply | {name: data.decode(errors="replace") for name, data in streams.items()})

    def run(
        self,
        command: str | Sequence[PathLike],
        *,
        input: Input | None = None,
        on_output: OnOutput | None = None,
        **options: Unpack[CommandOptions],
    ) -> Finished:
        """Runs a line in a shell of its own, or a program with its arguments, beside all other commands.

        Its exit is a step. If this is interrupted, the command is ended.
        """
        return Command._run(self._wire, spawn_request(self.name, command, options), input, on_output)

    def spawn(
        self, command: str | Sequence[PathLike], *, stdin: bool = False, **options: Unpack[CommandOptions]
    ) -> Command:
        """Like `run`, but returns once it has started. With `stdin` or a terminal, it can be sent input."""
        return Command._spawn(self._wire, spawn_request(self.name, command, options) | {"has_input": stdin})

    def commands(self) -> list[Command]:
        """The spawned ones that are running, oldest first."""
        running = self._wire.call("spawned", {"branch": self.name})
        return [Command(self._wire, self.name, each["id"], each["pid"], each["tag"]) for each in running]

    def command(self, id: str | HasId) -> Command:
        """This branch's copy of a spawned command, which may have ended."""
        names = {"branch": self.name, "id": id if isinstance(id, str) else id.id}
        with Output(self._wire, "join", names | {"only_new": True}) as joined:
            return Command(self._wire, self.name, names["id"], joined._first["pid"], joined._first["tag"])

    @property
    def files(self) -> Files:
        return Files(self._wire, self.name)

    def forward_port(self, port: int, host_port: int | None = None) -> str:
        """Returns the address on the host's loopback, as `HOST:PORT`, that leads to a port of the branch's."""
        request = {"branch": self.name, "port": port, "host_port": host_port}
        return str(self._wire.call("forward-port", request)["address"])

    def close_port(self, port: int) -> None:
        self._wire.call("close-port", {"branch": self.name, "port": port})

    def rollback(
        self,
        to: Rev | int,
        *,
        say: str | None = None,
        paused: bool = False,
        files_only: bool = False,
        force: bool = False,
    ) -> Rollback:
        """Saves the branch first. `force` gives up its work since the last step instead. Its agent is told `say`."""
        request = {
            "branch": self.name,
            "rev": self._name(to),
            "orders": [] if say is None else [{"order": "say", "text": say}],
            "paused": paused,
            "files_only": files_only,
            "force": force,
        }
        return Rollback.model_validate(self._wire.call("rollback", request))

    def undo(self, to: str | None = None, *, files_only: bool = False) -> Rollback:
        """Goes back to just before the last prompt or command, or the last with the words `to`. It reruns nothing."""
        request = {"branch": self.name, "words": to, "files_only": files_only}
        return Rollback.model_validate(self._wire.call("undo", request))

    def redo(self) -> Rollback:
        """Brings back what the last undo or rollback took, unless the branch has gone another way since."""
        return Rollback.model_validate(self._wire.call("redo", {"branch": self.name}))

    def allow(
        self,
        *hosts: str,
        env: Mapping[str, str] | None = None,
        read_only: Sequence[PathLike] = (),
        writable: Sequence[PathLike] = (),
        replace_hosts: bool = False,
    ) -> None:
        """Lets it reach more hosts, and gives its later commands variables and private paths. That is recorded.

        With `replace_hosts` it loses the hosts that it has, and if those were more, its connections.
        """
        request = {
            "branch": self.name,
            "hosts": hosts,
            "replaces_hosts": replace_hosts,
            "env": {name: os_text(value) for name, value in (env or {}).items()},
            "read_only": _paths(read_only, os.path.abspath),
            "writable": _paths(writable, os.path.abspath),
        }
        self._wire.call("allow", request)

    def merge(
        self,
        source: Rev,
        *,
        project_only: bool = False,
        on_conflict: OnConflict = "refuse",
        keep: Sequence[PathLike] = (),
        take: Sequence[PathLike] = (),
        git: bool = True,
        dry_run: bool = False,
    ) -> Merge:
        """As one step. A conflict changes nothing, and raises `Conflict` with its `paths`."""
        request = {
            "from": rev_of(source),
            "into": self.name,
            "project_only": project_only,
            "dry_run": dry_run,
        }
        return Merge.model_validate(self._wire.call("merge", request | _choices(on_conflict, keep, take, git)))

    def sync_folder(
        self,
        *,
        dir: PathLike | None = None,
        on_conflict: OnConflict = "refuse",
        keep: Sequence[PathLike] = (),
        take: Sequence[PathLike] = (),
        git: bool = True,
        dry_run: bool = False,
    ) -> Merge:
        """Merges your edits of the real folder into it, as one step. In a conflict, `keep` is the branch's side."""
        request = {"branch": self.name, "dir": _folder(dir), "dry_run": dry_run}
        return Merge.model_validate(self._wire.call("sync", request | _choices(on_conflict, keep, take, git)))

    def watch(self, *, cursor: int | None = None, only_new: bool = False, follow: bool = True) -> Watch:
        """By default, from the branch's start."""
        return Watch(self._wire, [self.name], cursor, only_new, follow)

    def handle(self, decide: Decide, *, name: str | None = None, timeout: float | None = None) -> Handler:
        """Has `decide` asked about effects. After `timeout` seconds, by default 60, one is refused."""
        return Handler(self._wire, decide, [self.name], name, timeout)

    def wait(self) -> int:
        """Returns the agent's exit status. Raises `Conflict` if the run pauses itself."""
        return int(self._wire.call("wait", {"branch": self.name})["status"])

    def say(self, text: str) -> None:
        """Adds a user's message to the agent's next request."""
        self._wire.call("say", {"branch": self.name, "text": text})

    def pause(self) -> None:
        self._wire.call("pause", {"branch": self.name})

    def resume(self) -> None:
        self._wire.call("resume", {"branch": self.name})

    def status(self) -> Status:
        for branch in self._wire.call("branches", {}):
            if branch["name"] == self.name:
                return Status.model_validate(branch)
        raise NotFound(f"there is no branch {self.name!r}")

    def discard(self, *, force: bool = False) -> Revision:
        """Saves it, and returns it as it was. `force` gives up its work since the last step instead."""
        return Revision(self._wire, self._wire.call("discard", {"branch": self.name, "force": force})["id"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(NotFound):
            self.discard()
