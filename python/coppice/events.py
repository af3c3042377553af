"""What happens in a branch, and what a handler is asked about. `docs/format.md` describes each event."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag, model_validator

from ._records import Record, Text

__all__ = [
    "Action",
    "AgentExited",
    "Answered",
    "Change",
    "Command",
    "CommandIntent",
    "Committed",
    "Connection",
    "ConnectionIntent",
    "Decided",
    "Evaluation",
    "Event",
    "Feedback",
    "FilesChanged",
    "Forked",
    "Intent",
    "Marked",
    "Merged",
    "ModelRequest",
    "ModelResponse",
    "Observation",
    "Outcome",
    "Paused",
    "Refused",
    "RolledBack",
    "Scored",
    "StateUpdate",
    "StepIntent",
    "ToolCall",
    "ToolCallIntent",
    "ToolResult",
    "Usage",
]


class Change(Record):
    path: Text
    """Relative inside the project, else absolute."""
    change: Literal["added", "modified", "deleted"]
    old_mode: int | None
    new_mode: int | None
    patch: dict[str, Any] | None = Field(default=None, repr=False)
    left_out: Literal["git", "ignored", "outside"] | None = None
    """Why it is no part of the work, and so isn't in what `coppice diff` prints."""

    @model_validator(mode="before")
    @classmethod
    def _with_exact_path(cls, fields: Any) -> Any:
        return {**fields, "path": fields["path_bytes"]} if "path_bytes" in fields else fields

    @property
    def hunks(self) -> str | None:
        """Of a unified diff, if it was asked for and the file is text."""
        hunks = (self.patch or {}).get("hunks")
        return bytes(hunks).decode(errors="replace") if isinstance(hunks, list) else hunks


class Usage(Record):
    input_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int


class Event(Record):
    """One that has no class of its own is just this, with its fields as attributes."""

    type: str

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Marked(Event):
    """An effect, with whether a rollback takes it back."""

    reversibility: Literal["reversible", "compensable", "irreversible"]


class Command(Marked):
    type: Literal["command"]
    command: Text


class Outcome(Event):
    type: Literal["outcome"]
    status: int
    timed_out: bool
    duration_us: int


class FilesChanged(Marked):
    type: Literal["files_changed"]
    added: int
    modified: int
    deleted: int


class ModelRequest(Event):
    type: Literal["model_request"]
    call: int
    model: str | None
    messages: int


class ModelResponse(Marked):
    type: Literal["model_response"]
    call: int
    status: int | None
    text: str
    usage: Usage | None
    withheld: bool = False


class ToolCall(Marked):
    type: Literal["tool_call"]
    id: str
    name: str
    arguments: str


class ToolResult(Event):
    type: Literal["tool_result"]
    id: str
    is_error: bool


class Connection(Marked):
    type: Literal["connection"]
    host: str
    port: int
    request: str | None


class Refused(Event):
    type: Literal["refused"]
    effect: dict[str, Any]
    by: str
    reason: str


class Answered(Event):
    type: Literal["answered"]
    effect: dict[str, Any]
    by: str
    answer: dict[str, Any]


class Forked(Event):
    type: Literal["forked"]
    source: str = Field(alias="from")


class RolledBack(Event):
    type: Literal["rolled_back"]
    source: str = Field(alias="from")
    to: str


class Merged(Event):
    type: Literal["merged"]
    source: str = Field(alias="from")


class Paused(Event):
    type: Literal["paused"]
    reason: str


class AgentExited(Event):
    type: Literal["agent_exited"]
    status: int


class Observation(Event):
    """Something that the built-in agent's model was told."""

    type: Literal["observation"]
    sender: Literal["user", "agent", "cell", "prompt", "notice"] = Field(alias="from")
    text: str
    is_error: bool = False


class Action(Event):
    """A reply of the built-in agent's model."""

    type: Literal["action"]
    model: str
    text: str
    tool_calls: list[dict[str, str]]
    usage: Usage | None


class StateUpdate(Event):
    type: Literal["state_update"]
    update: str


class Evaluation(Event):
    type: Literal["evaluation"]
    command: str
    passed: bool
    output: str


class Feedback(Event):
    type: Literal["feedback"]
    text: str
    score: float | None


class Decided(Event):
    type: Literal["decided"]
    by: str
    about: str
    action: str


class Scored(Event):
    type: Literal["scored"]
    by: str
    reward: float


class Committed(Event):
    """Only in a watch: the events before it are now a step."""

    type: Literal["committed"]
    id: str
    step: int
    complete: bool


def _by_type() -> Any:
    classes = [each for each in Event.__subclasses__() + Marked.__subclasses__() if each is not Marked]
    known = {each.__annotations__["type"].__args__[0]: each for each in classes}

    def tag(event: Any) -> str:
        kind = event.type if isinstance(event, Event) else event["type"]
        return str(kind) if kind in known else ""

    members = tuple(Annotated[each, Tag(kind)] for kind, each in {**known, "": Event}.items())
    return Annotated[Union[members], Discriminator(tag)]  # noqa: UP007


if TYPE_CHECKING:
    _AnyEvent = Event
else:
    _AnyEvent = _by_type()


class CommandIntent(Record):
    """A command that has yet to run."""

    branch: str
    command: Text


class ToolCallIntent(Record):
    """A call that the model has asked for, and the agent hasn't seen."""

    branch: str
    id: str
    tool: str
    arguments: Any
    """Parsed JSON, or for a free-form tool a string."""
    namespace: str | None = None
    """The namespace or toolset that the tool is in."""


class ConnectionIntent(Record):
    """A connection that the policy allows, and that has yet to be made."""

    branch: str
    host: str
    port: int
    request: str | None
    """Such as `GET /simple/`. A tunnel has none."""


class StepIntent(Record):
    """A step that is taken and not committed."""

    branch: str
    id: str
    """A revision, which can be read or forked."""
    events: list[_AnyEvent]
    changes: list[Change]


Intent = CommandIntent | ToolCallIntent | ConnectionIntent | StepIntent
