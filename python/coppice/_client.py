"""The way to a store's daemon."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

from ._branches import Branch, Rev, Revision, fresh_name, rev_of
from ._elsewhere import ImageLike, image_request, remote_request
from ._errors import Conflict, Invalid, NotFound
from ._handlers import Decide, Handler
from ._policy import PathLike, Policy, milliseconds, permissions
from ._sessions import Session, SessionOptions, setup_request
from ._streams import Watch
from ._wire import Json, Wire, os_text

_PASSED_ON = re.compile("PATH|HOME|USER|TERM|LANG|LANGUAGE|LC_.*")
_PRIVATE = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")


def _inherited() -> Json:
    return {name: os_text(value) for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


def _create(
    name: str,
    dir: PathLike | None,
    env: Mapping[str, str] | None,
    policy: Policy | None,
    image: ImageLike | None = None,
    only_dir: bool = True,
) -> Json:
    # `os.umask` can't read it without setting it, for every thread.
    umask = Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0]
    return {
        "name": name,
        "dir": "" if dir is None else os_text(Path(dir).absolute()),
        "whole_repository": not only_dir,
        "env": {name: os_text(value) for name, value in (env or {}).items()},
        "inherited": _inherited(),
        "image": image_request(image),
        "home": os_text(Path.home()),
        "private": [os_text(os.environ[name]) for name in _PRIVATE if name in os.environ],
        "umask": int(umask, 8),
        "permissions": permissions(policy),
    }


def _profile(profile: str | Literal[False] | None) -> Json:
    return {"profile": profile or None, "no_profile": profile is False}


class Client:
    """Starts the daemon when there is none. Threads can share it.

    The store is by default `$COPPICE_HOME`, and the model keys are those in the environment at each call.
    """

    def __init__(self, home: PathLike | None = None, *, executable: PathLike | None = None) -> None:
        self._wire = Wire(os.path.abspath(home) if home else None, os.fspath(executable) if executable else None)

    def new(
        self,
        name: str | None = None,
        dir: PathLike | None = ".",
        *,
        image: ImageLike | None = None,
        env: Mapping[str, str] | None = None,
        policy: Policy | None = None,
        only_dir: bool = False,
    ) -> Branch:
        """Starts a branch on a folder. On an image that may be None, and its working directory is the project.

        In a subfolder of a git repository the project is the repository, unless `only_dir` is set.
        """
        name = name or fresh_name("branch")
        self._wire.call("create", _create(name, dir, env, policy, image, only_dir))
        return Branch(self._wire, name)

    def run(
        self,
        program: Sequence[PathLike],
        name: str | None = None,
        dir: PathLike | None = ".",
        *,
        image: ImageLike | None = None,
        source: Rev | None = None,
        profile: str | Literal[False] | None = None,
        upstream: str | None = None,
        env: Mapping[str, str] | None = None,
        policy: Policy | None = None,
        only_dir: bool = False,
        handlers: Sequence[Decide] = (),
        handler_timeout: float | None = None,
        input: str | bytes | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_time: float | None = None,
    ) -> Branch:
        """Starts an agent in the background, on a folder or on the revision `source`. Each model request is a step.

        It gets the profile that names its program, unless `profile` names another or is False.
        """
        if isinstance(program, str):
            raise TypeError(f"the program is a list of words, such as {program.split()}")
        if source is not None and (env or image):
            raise ValueError("a run that starts from a revision has that one's environment and image")
        name = name or fresh_name("run")
        request = {
            "branch": _create(name, dir, env, policy, image, only_dir) | _profile(profile),
            "program": [os_text(word) for word in program],
            "from": source and rev_of(source),
            "upstream": upstream,
            "budget": {"steps": max_steps, "tokens": max_tokens, "time_ms": milliseconds(max_time)},
            "detach": True,
            "has_input": input is not None,
            "is_input_whole": True,
        }
        with self._upcoming(name, handlers, handler_timeout) as asked:
            self._wire.call("run", request, input.encode() if isinstance(input, str) else input or b"")
        return Branch(self._wire, name, asked)

    @contextlib.contextmanager
    def _upcoming(self, branch: str, handlers: Sequence[Decide], timeout: float | None) -> Iterator[list[Handler]]:
        """Puts them on a branch that the block makes."""
        asked: list[Handler] = []
        try:
            asked.extend(self.handle(decide, branch, timeout=timeout, upcoming=True) for decide in handlers)
            yield asked
        except BaseException as error:
            # After an interruption the branch may be there, and then they must go on refusing.
            is_unmade = isinstance(error, Invalid | NotFound | Conflict | TypeError)
            for handler in asked:
                handler.release() if is_unmade else handler.disconnect()
            raise

    def pull(
        self,
        remote: PathLike,
        rev: str,
        name: str | None = None,
        *,
        upstream: str | None = None,
        policy: Policy | None = None,
    ) -> Branch:
        """Takes a revision from a remote store, as a branch that runs nothing yet.

        It gets no host unless `policy` allows it, and none of its own gates, reviews or upstream.
        """
        request = {"rev": rev, "name": name, "upstream": upstream, "permissions": permissions(policy)}
        pulled = self._wire.call("pull", request | {"remote": remote_request(remote), "inherited": _inherited()})
        return Branch(self._wire, pulled["name"])

    def session(
        self,
        name: str | None = None,
        dir: PathLike | None = ".",
        *,
        image: ImageLike | None = None,
        source: Rev | None = None,
        env: Mapping[str, str] | None = None,
        policy: Policy | None = None,
        only_dir: bool = False,
        **options: Unpack[SessionOptions],
    ) -> Session:
        """Starts the built-in agent on a folder or on the revision `source`, or opens the session of that name."""
        request = {"branch": _create(name or "", dir, env, policy, image, only_dir), "from": source and rev_of(source)}
        return Session(self._wire, self._wire.call("session/open", request | {"setup": setup_request(options)})["name"])

    def branch(self, name: str) -> Branch:
        return Branch(self._wire, name)

    def revision(self, rev: Rev) -> Revision:
        return Revision(self._wire, rev_of(rev))

    def branches(self) -> list[Branch]:
        return [Branch(self._wire, branch["name"]) for branch in self._wire.call("branches", {})]

    def watch(self, *branches: Rev, cursor: int | None = None, only_new: bool = False, follow: bool = True) -> Watch:
        """Each branch from its start, or with none every branch from now on."""
        return Watch(self._wire, [rev_of(branch) for branch in branches], cursor, only_new, follow)

    def handle(
        self,
        decide: Decide,
        *branches: Rev,
        name: str | None = None,
        timeout: float | None = None,
        upcoming: bool = False,
    ) -> Handler:
        """As `Branch.handle`, for several. With `upcoming` they are names, of branches that are yet to be made."""
        return Handler(self._wire, decide, [rev_of(branch) for branch in branches], name, timeout, upcoming)

    def call(self, route: str, /, **request: Any) -> Any:
        """Any operation of the API, with its result as JSON. `coppice schema api` lists them."""
        return self._wire.call(route, request)
