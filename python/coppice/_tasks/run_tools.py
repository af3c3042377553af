"""The tools with which a model reads and steers a run that its task was given."""

from collections.abc import Callable

from .._branches import Branch, Revision
from .._errors import Conflict
from .run import Run, TaskError
from .tool import Tool

_MAX_EVENT_CHARS = 400


def _retry(run: Revision, step: int, say: str) -> tuple[Branch, str]:
    """The fork, and what became of it."""
    if isinstance(run, Run):
        try:
            again = run.retry(step, say)
        except TaskError as error:
            return error.run, error.message
        return again, f"returned {again.value!r}"
    fork = run.at(step).fork(say=say)
    try:
        return fork, f"exited with status {fork.wait()}"
    except Conflict as error:
        return fork, error.message


def _patches(revision: Revision) -> str:
    work = [each for each in revision.diff(patches=True) if each.left_out in (None, "outside")]
    return "".join(f"{each.change} {each.path}\n{each.hunks or ''}" for each in work) or "No file changed."


def tools_for_run(prefix: str, run: Revision, may_change: bool) -> list[Tool]:
    def log() -> str:
        """List the run's steps, with their commands, tool calls, refusals and exits."""
        shown = {"type", "command", "status", "name", "arguments", "text", "reason"}
        lines = (
            f"{step.step} {event.model_dump_json(include=shown)[:_MAX_EVENT_CHARS]}"
            for step in run.log()
            for event in step.events
            if len(shown & dict(event).keys()) > 1
        )
        return "\n".join(lines)

    def show(step: int) -> str:
        """Show what one step printed, the tool results that it had, and the files that it changed."""
        return run.at(step).show().model_dump_json(include={"stdout", "stderr", "tool_results", "changes"})

    def diff() -> str:
        """Show all that the run changed, as patches."""
        return _patches(run)

    def read(path: str, step: int = -1) -> str:
        """Read a file as it was at a step; by default, the last."""
        return run.at(step).read_text(path)

    def fork(step: int, say: str) -> str:
        """Fork the run at a step of its log, tell its agent something, and wait for the outcome."""
        forked, outcome = _retry(run, step, say)
        return f"The fork {forked.name}: {outcome}.\n{_patches(forked)}"

    functions: list[Callable[..., object]] = [log, show, diff, read]
    if may_change:
        functions.append(fork)
    if may_change and isinstance(run, Branch):

        def say(text: str) -> None:
            """Add a message to the next request of the run's agent."""
            run.say(text)

        def rollback(step: int) -> None:
            """Put the run's files, processes and conversation back to a step, from which it goes on."""
            run.rollback(step)

        functions += [say, rollback]
    return [Tool.of(function, f"{prefix}_{function.__name__}") for function in functions]
