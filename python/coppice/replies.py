"""What operations return."""

from datetime import datetime
from typing import Literal

from ._records import Record, Text
from .events import Change, Outcome, Usage, _AnyEvent

__all__ = [
    "Executed",
    "FileChange",
    "FileEntry",
    "Finished",
    "Merge",
    "Notice",
    "PastEffect",
    "Refusal",
    "Rollback",
    "SessionStatus",
    "ShownStep",
    "Status",
    "Step",
    "Transfer",
]


class Step(Record):
    id: str
    step: int
    branch: str
    time: datetime
    parents: list[str]
    complete: bool
    events: list[_AnyEvent]
    tokens: Usage | None = None
    notes: list[_AnyEvent] = []
    """What was decided or scored at it afterwards."""

    @property
    def rev(self) -> str:
        return self.id


class ShownStep(Step):
    stdout: str
    stderr: str
    tool_results: list[tuple[str, str]]
    """The id and text of each that is new in the step's request."""
    changes: list[Change]


class Status(Record):
    name: str
    id: str
    step: int
    complete: bool
    state: Literal["stored", "running", "exited", "busy", "paused"] | str
    project: Text
    has_agent: bool
    awaits_user: bool = False
    """Whether its agent is resting at its prompt."""
    exit_status: int | None = None
    """Its agent's, if that has exited within the last five steps."""


class SessionStatus(Record):
    name: str
    parent: str | None
    title: str
    status: Literal["running", "idle", "inactive"] | str
    has_work: bool
    stop: dict[str, str] | None
    """The `cause` and `reason`, if it stands still though it may have more to do."""
    cost: dict[str, object]


class Refusal(Record):
    by: str
    reason: str
    was_undone: bool
    """Whether it had happened. Otherwise it never ran."""


class Executed(Record):
    status: int
    """The command's own, or 124 after a timeout, or 126 after a refusal."""
    stdout: str
    stderr: str
    step: Step
    refusal: Refusal | None

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def timed_out(self) -> bool:
        # The step also has the exits of the commands that ran beside this one.
        return any(isinstance(event, Outcome) and event.timed_out for event in self.step.events)


class Finished(Record):
    """How a command ended that ran beside others."""

    status: int
    """The command's own, or 128 and its signal's number, or 124 after a timeout, or 126 after a refusal."""
    timed_out: bool
    stdout_bytes: bytes
    stderr_bytes: bytes
    step: Step | None
    """None if it is to be the step of an `exec` which is still running."""
    refusal: Refusal | None

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class FileEntry(Record):
    path: Text
    kind: Literal["file", "folder", "other"]
    """For a link, that of what it leads to."""
    target: Text | None
    """Where it leads, if it is a link."""
    size: int
    mode: int
    user: str
    group: str
    modified_ns: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class FileChange(Record):
    path: Text
    """From the folder that is watched."""
    change: Literal["created", "written", "removed", "moved_away", "retouched"]


class PastEffect(Record):
    step: int | None
    effect: _AnyEvent
    reason: str | None
    """Why it isn't undone."""


class Rollback(Record):
    abandoned: str
    """The branch as it was. Rolling back to it undoes this rollback."""
    abandoned_complete: bool
    """False if that has only the files."""
    compensated: list[PastEffect]
    not_undone: list[PastEffect]
    applied: list[int]


class Merge(Record):
    step: Step | None
    """None for a dry run, or if the branch has that revision already."""
    changes: list[Change]
    refusal: Refusal | None


class Notice(Record):
    cursor: int
    """A watch from here starts with the next event."""
    time: datetime
    branch: str
    event: _AnyEvent


class Transfer(Record):
    name: str
    id: str
    step: int
    objects: int
    """Those that travelled."""
    bytes: int
