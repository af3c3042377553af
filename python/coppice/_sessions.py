"""Sessions of the built-in agent."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, Self, TypedDict

from ._branches import Branch, Rev, rev_of
from ._errors import Conflict, NotFound
from ._policy import PathLike, milliseconds
from ._wire import Json, Wire, os_text
from .replies import SessionStatus


class SessionOptions(TypedDict, total=False):
    """Those of `coppice agent`. What isn't given stays as it was."""

    model: str
    upstream: str
    settings: Mapping[str, Any]
    """Fields to set in each request."""
    python: str
    harness: PathLike
    gate: str
    """A command that must succeed before the agent may finish."""
    max_steps: int
    """For the work that one message sets going, as are the next two."""
    max_tokens: int
    max_time: float
    max_depth: int
    compact_at: int
    cell_timeout: float
    retries: int


def setup_request(options: SessionOptions) -> Json:
    if unknown := options.keys() - SessionOptions.__annotations__.keys():
        raise TypeError(f"a session has no option {min(unknown)!r}")
    setup: Json = dict(options)
    steps, tokens, time = (setup.pop(name, None) for name in ("max_steps", "max_tokens", "max_time"))
    if "harness" in setup:
        setup["harness"] = os_text(os.path.abspath(setup["harness"]))
    setup["cell_timeout_ms"] = milliseconds(setup.pop("cell_timeout", None))
    return setup | {"limits": {"steps": steps, "tokens": tokens, "time_ms": milliseconds(time)}}


class Session:
    """It works in the daemon, so it goes on when this program ends. A `with` block removes it."""

    def __init__(self, wire: Wire, name: str) -> None:
        self._wire, self.name, self.branch = wire, name, Branch(wire, name)

    def __repr__(self) -> str:
        return f"<Session {self.name}>"

    def _instruct(self, type: str, **fields: Any) -> Any:
        return self._wire.call("session/instruct", {"session": self.name, "instruction": {"type": type, **fields}})

    def ask(self, text: str) -> str:
        """Says something, and returns the answer once the work is done."""
        self.say(text)
        return self.wait()

    def say(self, text: str, *, queue: bool = False) -> None:
        """The model reads it after the cell that is running, or with `queue` once it has finished."""
        self._instruct("queue" if queue else "say", text=text)

    def wait(self) -> str:
        """Returns its last answer, once it and its children have nothing to do. Raises `Conflict` if it has stopped."""
        entries: list[Json] = []
        for line in self._wire.lines("session/follow", {"session": self.name, "until_settled": True}):
            if line["type"] == "session" and line["news"]["type"] == "entries":
                entries[line["news"]["from"] :] = line["news"]["entries"]
        if stop := line["result"]["stop"]:
            raise Conflict(f"{self.name} has stopped: {stop['reason']}", "nothing is lost; `resume()` goes on")
        # An answer that was cut off goes on in the next.
        actions = [entry for entry in entries if entry["type"] == "action"]
        parts = [actions.pop()] if actions else []
        while actions and actions[-1].get("is_cut_off"):
            parts.insert(0, actions.pop())
        return "".join(part["text"] for part in parts)

    def set_goal(self, text: str, *, max_tokens: int | None = None) -> None:
        """It works until that is reached. An empty text drops the goal."""
        self._instruct("goal", text=text, budget_tokens=max_tokens)

    def interrupt(self) -> None:
        """Returns once it and its children stand still."""
        self._instruct("interrupt", with_children=True)

    def resume(self) -> None:
        self._instruct("resume")

    def fork(self, at: Rev | int | None = None, name: str | None = None) -> Self:
        """With the conversation, kernel and files of that step, or else of now."""
        rev = None if at is None else str(at) if isinstance(at, int) else rev_of(at)
        return type(self)(self._wire, self._instruct("fork", rev=rev, name=name)["name"])

    def rollback(self, to: Rev | int) -> None:
        self._instruct("rollback", rev=str(to) if isinstance(to, int) else rev_of(to))

    def status(self) -> SessionStatus:
        for session in self._wire.call("session/list", {}):
            if session["name"] == self.name:
                return SessionStatus.model_validate(session)
        raise NotFound(f"there is no session {self.name!r}")

    def remove(self) -> None:
        """Discards its branch, and those of its children."""
        self._instruct("remove")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(NotFound):
            self.remove()
