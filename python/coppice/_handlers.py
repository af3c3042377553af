"""Functions that decide about effects before they happen."""

import contextlib
import inspect
import secrets
import threading
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from . import events
from ._errors import Conflict, CoppiceError, NotFound
from ._policy import hook, milliseconds
from ._records import Record
from ._threads import home_loop, settled
from ._wire import Cancellation, Json, Wire, cancellation, log
from .events import CommandIntent, ConnectionIntent, StepIntent, ToolCallIntent

_KINDS: dict[str, type[Record]] = {
    "command": CommandIntent,
    "tool_call": ToolCallIntent,
    "connection": ConnectionIntent,
    "step": StepIntent,
}


@dataclass(frozen=True, kw_only=True)
class Allow:
    undo: str | None = None
    """A host command that makes up for the effect. A rollback past it runs that, with its event on the input."""
    irreversible: bool = False


@dataclass(frozen=True)
class Refuse:
    reason: str


@dataclass(frozen=True)
class Answer:
    """Stands in for the effect's result."""

    output: str = ""
    status: int | None = None
    """An exit status, or for a connection an HTTP status."""
    _: KW_ONLY
    files: Mapping[str, str | None] = field(default_factory=dict)
    """For a step: the text that each of these paths is to have instead, or None for no file."""


Verdict = Allow | Refuse | Answer | None
Decide = Callable[[Any], Verdict | Awaitable[Verdict]]
"""Its parameter's annotation says what it is asked about: one intent, a union of them, or with none all four."""


def _kinds_of(decide: Decide) -> list[str]:
    first, *_ = inspect.signature(decide).parameters.values()
    if first.annotation is first.empty:
        return list(_KINDS)
    annotation = first.annotation
    # Only this annotation is evaluated, since the others may name what exists only for a type checker.
    if isinstance(annotation, str):
        annotation = eval(annotation, {**vars(events), **getattr(inspect.unwrap(decide), "__globals__", {})})
    named = typing.get_args(annotation) or (annotation,)
    if not set(named) <= set(_KINDS.values()):
        raise TypeError(f"a handler takes CommandIntent, ToolCallIntent, ConnectionIntent or StepIntent, not {first}")
    return [kind for kind, intent in _KINDS.items() if intent in named]


def _encode(verdict: object) -> Json:
    match verdict:
        case Allow(undo=str(undo)):
            return {"verdict": "allow", "mark": {"reversibility": "compensable", "undo": hook(undo)}}
        case Allow(irreversible=True):
            return {"verdict": "allow", "mark": {"reversibility": "irreversible"}}
        case None | Allow():
            return {"verdict": "allow"}
        case Refuse(reason):
            return {"verdict": "refuse", "reason": reason}
        case Answer(output, status, files=files):
            return {"verdict": "answer", "answer": {"output": output, "status": status, "files": dict(files)}}
    raise TypeError(f"a handler returns Allow, Refuse, Answer or None, not {verdict!r}")


class Handler:
    """Is asked from when it is made until it is released, about its branches and their later forks.

    If it raises, times out or is left without being released, the effect is refused. A `with` block releases it, unless
    the block ends in an exception.
    """

    def __init__(
        self,
        wire: Wire,
        decide: Decide,
        branches: Sequence[str],
        name: str | None = None,
        timeout: float | None = None,
        upcoming: bool = False,
    ) -> None:
        self.name = name or f"handler-{secrets.token_hex(4)}"
        self._wire, self._decide, self._loop, self._scope = wire, decide, home_loop.get(), Cancellation()
        request = {
            "name": self.name,
            "branches": list(branches),
            "effects": _kinds_of(decide),
            "timeout_ms": milliseconds(timeout),
            "upcoming": upcoming,
        }
        self._lines, context = wire.lines("handle", request), copy_context()
        context.run(cancellation.set, self._scope)
        context.run(next, self._lines)
        self._reading, self._spare = threading.Lock(), threading.Semaphore(0)
        self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, name=self.name, daemon=True).start()

    def _serve(self) -> None:
        """The thread that reads a question answers it, and another reads on meanwhile."""
        while True:
            try:
                with self._reading:
                    line = next((line for line in self._lines if line["type"] == "question"), None)
            except CoppiceError as error:
                if not self._scope.is_cancelled:
                    log.warning("%s is no longer asked, so its effects are refused: %s", self.name, error)
                return
            if line is None:
                return
            if not self._spare.acquire(blocking=False):
                self._add_thread()
            self._answer(line["question"], line["intent"])
            self._spare.release()

    def _answer(self, question: int, intent: Json) -> None:
        def send(verdict: object) -> None:
            # It may have timed out meanwhile.
            with contextlib.suppress(Conflict):
                self._wire.call("decide", {"question": question, "verdict": _encode(verdict)})

        try:
            send(settled(self._decide(_KINDS[intent["type"]].model_validate(intent)), self._loop))
        except BaseException as error:
            log.exception("%s failed, so the effect is refused", self.name)
            send(Refuse(f"the handler failed: {error!r}"))

    def release(self) -> None:
        with contextlib.suppress(NotFound):
            self._wire.call("release", {"name": self.name})

    def disconnect(self) -> None:
        """Its effects are refused until it is released, or another takes its name."""
        self._scope.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.disconnect()
        else:
            self.release()
