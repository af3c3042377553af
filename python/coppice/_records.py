"""What all of the daemon's JSON is read with."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

Text = Annotated[str, BeforeValidator(lambda text: os.fsdecode(bytes(text)) if isinstance(text, list) else text)]
"""Bytes that aren't UTF-8 are escaped, as in `os.listdir`."""


class Record(BaseModel):
    """Fields that a later daemon adds are kept, and so are new words in a field that has a choice of them."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Event(Record):
    """Something that happened in a branch. A type from a later daemon is just this, with its fields as attributes."""

    type: str

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Marked(Event):
    """An effect, with whether a rollback takes it back."""

    reversibility: Literal["reversible", "compensable", "irreversible"] | str
