"""What the daemon tells as it happens."""

from collections.abc import Sequence
from contextvars import copy_context
from typing import Generic, Self, TypeVar

from ._errors import CoppiceError
from ._wire import Cancellation, Json, Wire, cancellation
from .replies import Notice

T = TypeVar("T")


class Updates(Generic[T]):
    """An iterator that has begun by the time it is made."""

    def __init__(self, wire: Wire, route: str, request: Json) -> None:
        self._lines, self._scope, context = wire.lines(route, request), Cancellation(), copy_context()
        context.run(cancellation.set, self._scope)
        self._first: Json = context.run(next, self._lines)

    def _item(self, line: Json) -> T | None:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            for line in self._lines:
                if self._scope.is_cancelled:
                    break
                if (item := self._item(line)) is not None:
                    return item
        except CoppiceError:
            if not self._scope.is_cancelled:
                raise
        raise StopIteration

    def close(self) -> None:
        """Any thread may call this."""
        self._scope.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Watch(Updates[Notice]):
    """An iterator that has begun by the time it is made. It ends when it is closed, or its branches are discarded."""

    def __init__(self, wire: Wire, branches: Sequence[str], cursor: int | None, only_new: bool, follow: bool) -> None:
        request = {"branches": list(branches), "from": cursor, "only_new": only_new, "no_follow": not follow}
        super().__init__(wire, "watch", request)
        self.cursor: int = self._first["cursor"]
        """A later watch from here goes on with the next event."""

    def _item(self, line: Json) -> Notice | None:
        if line["type"] != "notice":
            return None
        event = line["notice"]
        frame = {name: event.pop(name) for name in ("cursor", "time", "branch")}
        self.cursor = frame["cursor"]
        return Notice.model_validate({**frame, "event": event})
