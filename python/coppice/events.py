"""What happens in a branch, and what a handler is asked about. `docs/format.md` describes each event."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag, model_validator

from . import _event_models
from ._event_models import *  # noqa: F403
from ._records import Event, Marked, Record, Text

__all__ = ["Change", "CommandIntent", "ConnectionIntent", "Event", "Intent", "Marked", "StepIntent", "ToolCallIntent"]
__all__ += _event_models.__all__


class Change(Record):
    path: Text
    """Relative inside the project, else absolute."""
    change: Literal["added", "modified", "deleted"]
    old_mode: int | None
    new_mode: int | None
    patch: dict[str, Any] | None = Field(default=None, repr=False)
    left_out: Literal["git", "ignored", "outside"] | str | None = None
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
