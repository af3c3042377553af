"""What the daemon can fail with."""

from collections.abc import Sequence


class CoppiceError(Exception):
    def __init__(self, message: str, hint: str | None = None, *, paths: Sequence[str] = ()) -> None:
        super().__init__(message + (f"\nhint: {hint}" if hint else ""))
        self.message, self.hint = message, hint
        self.paths = list(paths)
        """All that stand in the way of a merge or an apply."""
        self.errno: int | None = None
        """If the cause is a branch's file or program, or a timeout."""

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (type(self), self.args), self.__dict__


def _unpickle(kind: type[CoppiceError], args: tuple[object, ...]) -> CoppiceError:
    return kind.__new__(kind, *args)


class Invalid(CoppiceError):
    """The request makes no sense, whatever the store holds."""


class NotFound(CoppiceError):
    pass


class Conflict(CoppiceError):
    """The request is at odds with how things are now."""


class TimedOut(Conflict):
    """An `exec` was behind another for all of its timeout, and didn't run."""
