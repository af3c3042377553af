"""What a cell finds defined. Each call is made at once, and awaiting its result changes nothing."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from .kernel import Kernel
from .skills import shadow_of

if TYPE_CHECKING:
    from typing import Union

    Path = Union[str, "os.PathLike[str]"]
    Paths = Union[Path, Iterable[Path]]


class Ready:
    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self


class Text(Ready, str):
    pass


class Items(Ready, list):  # type: ignore[type-arg]
    pass


class Fields(Ready, dict):  # type: ignore[type-arg]
    pass


def absolute(paths: Paths) -> list[str]:
    return [
        os.path.abspath(os.path.expanduser(path))
        for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)
    ]


class Part:
    kernel: Kernel

    def _check(self) -> None:
        self.kernel.session_cell()

    def _call(self, operation: str, /, **arguments: Any) -> Any:
        self._check()
        result = self.kernel.link.call(operation, **arguments).result()
        return (Text if isinstance(result, str) else Items if isinstance(result, list) else Fields)(result)


class Child(Ready, Part):
    """A handle of a sub-agent."""

    def __init__(self, name: str) -> None:
        self.name, self._depth = name, self.kernel.session_cell().depth

    def _check(self) -> None:
        if self.kernel.session_cell().depth != self._depth:
            raise RuntimeError(f"{self.name} is no child of yours: you have inherited its handle")

    def __repr__(self) -> str:
        return f"<subagent {self.name}>"

    async def wait(self, timeout: float | None = None) -> Any:
        """Returns its last reply once it has nothing left to do, and raises if it stopped short."""
        self._check()
        reply = self.kernel.link.call("wait", name=self.name)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(reply), timeout)
        finally:
            if reply.cancel():
                self.kernel.link.call("stop_waiting", name=self.name)

    def send(self, text: str) -> Any:
        """Steers it, or gives it another turn."""
        return self._call("send", text=text, role="child", name=self.name)

    def status(self) -> Any:
        return self._call("status", name=self.name)

    def stop(self) -> Any:
        """Interrupts it. A message lets it go on."""
        return self._call("stop", name=self.name)

    def history(self) -> Any:
        return self._call("history", name=self.name)

    def changes(self) -> Any:
        """The files that it has changed."""
        return self._call("changes", name=self.name)

    def merge(self, on_conflict: str = "refuse") -> Any:
        """Merges its changes to the project into yours. `keep` settles conflicts with your files, `take` with its."""
        self._check()
        return Items(self.kernel.call_at_step("merge", name=self.name, on_conflict=on_conflict))


class Harness(Part):
    """Kinds are note, skill, memory and subagent. A skill's text is its SKILL.md, and its code the module."""

    def _edit(self, how: str, **arguments: Any) -> Any:
        refinement = self._call("edit", how=how, **arguments)
        self.kernel.sync_skills()
        return refinement

    def create(self, kind: str, name: str, text: str, code: str | None = None) -> Any:
        if kind == "skill" and (shadow := shadow_of(name)):
            raise RuntimeError(f"`import {name}` gives {shadow}, so a skill needs another name")
        return self._edit("create", kind=kind, name=name, text=text, code=code)

    def update(self, kind: str, name: str, text: str | None = None, code: str | None = None) -> Any:
        return self._edit("update", kind=kind, name=name, text=text, code=code)

    def delete(self, kind: str, name: str) -> Any:
        return self._edit("delete", kind=kind, name=name)

    def read(self, kind: str, name: str) -> Any:
        return self._call("read", kind=kind, name=name)

    def list(self, kind: str | None = None) -> Any:
        return self._call("entries", kind=kind)


class Rlm(Part):
    harness = Harness()

    def __call__(
        self,
        prompt: str,
        name: str | None = None,
        model: str | None = None,
        *,
        agent: str | None = None,
        read_only: Paths = (),
        writable: Paths = (),
        hidden: Paths = (),
        hosts: list[str] | None = None,
        files_only: bool = False,
    ) -> Any:
        """Starts a sub-agent in a fork of this kernel, its files and its servers. `agent` names a definition."""
        paths = {"read_only": absolute(read_only), "writable": absolute(writable), "hidden": absolute(hidden)}
        wish = {"prompt": prompt, "name": name, "model": model, "agent": agent, "files_only": files_only}
        return Child(self.kernel.call_at_step("spawn", hosts=hosts, **paths, **wish))

    def list_subagents(self) -> Any:
        return Items(map(Child, self._call("children")))

    def history(self) -> Any:
        """Every event of this session, with its step, compacted or not."""
        return self._call("history", name=None)

    def output(self, step: int) -> Any:
        """All that a step's cell printed."""
        return self._call("output", step=step)


class AgentMessage(Part):
    def send(self, text: str, receiver_role: str = "parent", receiver_name: str | None = None) -> Any:
        """Roles are parent, sibling and child. Without a name, it goes to all who have that role."""
        return self._call("send", text=text, role=receiver_role, name=receiver_name)


class Compact(Part):
    def run(self, instructions: str = "") -> Any:
        """After this cell, a summary takes the place of the conversation."""
        return self._call("compact", instructions=instructions)

    def status(self) -> Any:
        return self._call("compact_status")

    def variables(self) -> Items:
        """The largest, each with the number of cells since one named it."""
        return Items(self.kernel.variables.largest())


class Refine(Part):
    def run(self, instructions: str = "") -> Any:
        """Plans an edit to the harness in the background."""
        return self._call("refine", instructions=instructions)

    def status(self) -> Any:
        return self._call("refine_status")

    def rollback(self, id: int) -> Any:
        return self._call("undo", refinement=id)


class Goal(Part):
    def complete(self) -> Any:
        return self._call("complete")

    def status(self) -> Any:
        return self._call("goal_status")


class Heartbeat(Part):
    def set(self, seconds: float, text: str = "") -> Any:
        """Wakes you with this text whenever you have been idle that long."""
        return self._call("heartbeat", seconds=seconds, text=text)

    def clear(self) -> Any:
        return self._call("heartbeat", seconds=None, text="")


def provide(kernel: Kernel) -> dict[str, Any]:
    Part.kernel = kernel
    parts = {"agent_message": AgentMessage, "compact": Compact, "refine": Refine, "goal": Goal, "heartbeat": Heartbeat}
    return {"rlm": Rlm(), **{name: part() for name, part in parts.items()}}
