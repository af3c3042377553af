"""Samples trees for a trainer while it trains."""

import contextlib
import itertools
import json
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from .._client import Client
from .._errors import Conflict, CoppiceError, Invalid, NotFound, TimedOut
from .._policy import PathLike
from .._wire import Json, error_of, log
from ._requests import Agent, Job, Task, agent_request, controls_request, tasks_request
from ._results import Group

_MAX_GROUP = 1024


@dataclass
class _Tree:
    number: int
    wanted: Json
    state: Literal["waiting", "running", "held", "done"] = "waiting"
    weights: str = ""
    outcome: Group | CoppiceError | None = None


class Pool:
    """Keeps tasks set up, and gives the group of each tree as soon as that is whole. Any thread may use it.

        with meta.Pool("tasks.toml", agent) as pool:
            for step in range(1, 101):
                train(list(pool.sample(random.sample(pool.tasks, 8))))
                pool.resume(weights=str(step))

    At most `ahead` trees are under way or unread at a time, by default enough to fill the job's slots twice.
    `warm` tasks stay set up while no tree needs them. The steps of the last `keep` groups read stay in the store.
    """

    def __init__(
        self,
        tasks: PathLike | Sequence[Task],
        agent: Agent,
        *,
        roots: int = 8,
        siblings: int = 4,
        fork_at: Literal["uniform", "entropy", "meta"] = "uniform",
        seed: int | None = None,
        token_ids: bool = True,
        weights: str = "0",
        mix_weights: bool = False,
        tree_header: str | None = None,
        ahead: int | None = None,
        warm: int = 256,
        keep: int = 32,
        meta_model: str | None = None,
        meta_upstream: str | None = None,
        job: Job | None = None,
    ) -> None:
        if ahead is not None and ahead < 1 or keep < 0:
            raise Invalid(f"ahead must be 1 or more and keep 0 or more, and they are {ahead} and {keep}")
        job = job or Job()
        sampling = {
            "tasks": tasks_request(tasks),
            "agent": agent_request(agent),
            "roots": roots,
            "siblings": siblings,
            "fork_at": fork_at,
            "seed": seed,
            "no_token_ids": not token_ids,
            "weights": weights,
            "mix_weights": mix_weights,
            "tree_header": tree_header,
            "meta": {"model": meta_model, "upstream": meta_upstream},
            "controls": controls_request(job),
        }
        self._shape, self._mixes, self._keep = (roots, siblings), mix_weights, keep
        self._weights, self._model = weights, agent.model
        self._changed, self._numbers = threading.Condition(), itertools.count(1)
        self._trees: dict[int, _Tree] = {}
        """Those that have been started and not read."""
        self._waiting: dict[int, _Tree] = {}
        self._done: list[int] = []
        self._read: deque[int] = deque()
        self._paused_by: int | None = None
        self._end: CoppiceError | None = None
        self._process, self._socket = (job.client or Client())._wire.start_job(is_apart=True)
        self._lines = self._socket.makefile("rb")
        try:
            self._send({"pool": {"sampling": sampling, "warm": warm}})
            ready = next(self._news())
        except BaseException:
            self._hang_up()
            self._lines.close()
            raise
        self.name: str = ready["name"]
        self.tasks: list[str] = [name for name, is_held_out in ready["tasks"] if not is_held_out]
        """The names of those that aren't held out."""
        self.held_out: list[str] = [name for name, is_held_out in ready["tasks"] if is_held_out]
        self._known = {*self.tasks, *self.held_out}
        self._ahead = ahead or 2 * math.ceil(ready["width"] / roots)
        self._reader = threading.Thread(target=self._read_news, name="coppice-pool", daemon=True)
        self._reader.start()

    @property
    def weights(self) -> str:
        """The label that new trees get."""
        return self._weights

    def _send(self, order: Json) -> None:
        line = json.dumps(order, allow_nan=False).encode() + b"\n"
        # The reader finds out why.
        with contextlib.suppress(OSError):
            self._socket.sendall(line, socket.MSG_NOSIGNAL)

    def _news(self) -> Generator[Json, None, None]:
        """It ends with an error."""
        with contextlib.suppress(OSError, json.JSONDecodeError):
            for news in map(json.loads, self._lines):
                if news["type"] == "error":
                    raise error_of(news)
                if news["type"] in ("warning", "remark"):
                    (log.warning if news["type"] == "warning" else log.info)("%s", news["message"])
                elif news["type"] not in ("progress", "done"):
                    yield news
        raise CoppiceError("the pool's process has ended")

    def _read_news(self) -> None:
        try:
            for news in self._news():
                with self._changed:
                    if tree := self._trees.get(news["number"]):
                        self._note(tree, news)
                    self._changed.notify_all()
        except Exception as error:
            with self._changed, self._lines:
                self._end = self._end or (error if isinstance(error, CoppiceError) else CoppiceError(repr(error)))
                self._changed.notify_all()

    def _note(self, tree: _Tree, news: Json) -> None:
        if news["type"] == "held":
            tree.state = "held"
            return self._start_more()
        if news["type"] == "refused":
            tree.outcome = error_of(news["error"])
        else:
            about = {"tree": self._name_of(tree), "task": tree.wanted["task"], "weights": tree.weights}
            tree.outcome = Group.model_validate(about | {"rows": news["rows"], "job": news["job"]})
        tree.state = "done"
        self._done.append(tree.number)

    def _name_of(self, tree: _Tree) -> str:
        return f"{self.name}.g{tree.number}"

    def _number_of(self, tree: str) -> int:
        number = tree.removeprefix(f"{self.name}.g")
        return int(number) if number.isdecimal() else 0

    def _start(self, tree: _Tree) -> None:
        self._waiting.pop(tree.number, None)
        self._trees[tree.number], tree.state, tree.weights = tree, "running", self._weights
        self._send({"sample": tree.wanted | {"number": tree.number, "weights": self._weights, "model": self._model}})

    def _has_room(self) -> bool:
        return self._paused_by is None and len(self._trees) < self._ahead

    def _in_state(self, state: str) -> list[_Tree]:
        return [tree for tree in self._trees.values() if tree.state == state]

    def _start_more(self) -> None:
        for tree in self._in_state("held") if self._paused_by is None else ():
            self._start(tree)
        while self._waiting and self._has_room():
            self._start(next(iter(self._waiting.values())))

    def _check_open(self) -> None:
        if self._end:
            raise self._end

    def submit(
        self,
        task: str,
        *,
        roots: int | None = None,
        siblings: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> str:
        """Asks for a tree of the task of that name, and returns the tree's. `settings` go over the agent's."""
        if task not in self._known:
            raise NotFound(f"the pool has no task {task!r}", "its `tasks` and `held_out` have their names")
        shape = [usual if own is None else own for own, usual in zip((roots, siblings), self._shape, strict=True)]
        for name, count, least in zip(("roots", "siblings"), shape, (1, 0), strict=True):
            if type(count) is not int or not least <= count <= _MAX_GROUP:
                raise Invalid(f"the number of {name} must be from {least} to {_MAX_GROUP}, and is {count!r}")
        fields = json.loads(json.dumps(dict(settings or {}), allow_nan=False))
        with self._changed:
            self._check_open()
            wanted = {"task": task, "roots": shape[0], "siblings": shape[1], "settings": fields}
            tree = _Tree(next(self._numbers), wanted)
            self._waiting[tree.number] = tree
            self._start_more()
        return self._name_of(tree)

    def _take(self, numbers: Collection[int] | None, timeout: float | None) -> Group | None:
        """That of the first of those trees to be done, or of any. None if none of them is due."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            while not (done := [number for number in self._done if numbers is None or number in numbers]):
                self._check_open()
                due = (tree for all in (self._trees, self._waiting) for tree in all.values())
                first = next((tree for tree in due if numbers is None or tree.number in numbers), None)
                if not first:
                    return None
                if not self._in_state("running"):
                    if self._paused_by == threading.get_ident():
                        raise Conflict("the pool is drained or held, so no group will come", "call its `resume`")
                    # Groups that nobody reads mustn't keep out the one that is waited for.
                    if self._paused_by is None:
                        self._start(first)
                if not self._changed.wait(None if deadline is None else deadline - time.monotonic()):
                    raise TimedOut(f"no group was finished within {timeout} s")
            self._done.remove(done[0])
            outcome = self._trees.pop(done[0]).outcome
            self._read.append(done[0])
            if len(self._read) > self._keep:
                self._send({"drop": self._read.popleft()})
            self._start_more()
            self._changed.notify_all()
        if not isinstance(outcome, Group):
            raise outcome or CoppiceError("the tree has no outcome")
        return outcome

    def get(self, tree: str | None = None, *, timeout: float | None = None) -> Group:
        """Waits for that tree's group, or for the next one of any."""
        if group := self._take(None if tree is None else [self._number_of(tree)], timeout):
            return group
        raise NotFound(
            f"no {'such ' * bool(tree)}tree is under way", "it was cancelled, read already, or never submitted"
        )

    def sample(
        self,
        tasks: Iterable[str],
        *,
        roots: int | None = None,
        siblings: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Generator[Group, None, None]:
        """Yields a group for each name, as they finish. The names may have no end, and closing it cancels the rest."""
        if isinstance(tasks, str):
            raise TypeError(f"it takes a list, such as [{tasks!r}]")
        names, own = iter(tasks), dict[int, str]()

        def submit_more() -> None:
            # Twice as many, so that the next starts when a group is read and not when this is next asked.
            for task in itertools.islice(names, 2 * self._ahead - len(own)):
                tree = self.submit(task, roots=roots, siblings=siblings, settings=settings)
                own[self._number_of(tree)] = tree

        try:
            while True:
                with self._changed:
                    own = {it: own[it] for it in own if it in self._trees or it in self._waiting}
                submit_more()
                if not own:
                    return
                if group := self._take(own, None):
                    yield group
        finally:
            for tree in own.values():
                self.cancel(tree)

    def cancel(self, tree: str | None = None) -> None:
        """Ends that tree, or all that are unread. They give no group."""
        with self._changed:
            for number in [*self._waiting, *self._trees] if tree is None else [self._number_of(tree)]:
                self._waiting.pop(number, None)
                if self._trees.pop(number, None):
                    self._send({"drop": number})
            self._done = [number for number in self._done if number in self._trees]
            self._start_more()
            self._changed.notify_all()

    def drain(self) -> None:
        """Starts no more trees until `resume`, and returns once those under way are whole."""
        with self._changed:
            self._paused_by = threading.get_ident()
            self._changed.wait_for(lambda: self._end or not self._in_state("running"))
            self._check_open()

    def hold(self) -> None:
        """Pauses every run until `resume`, and returns once none asks its model."""
        with self._changed:
            for tree in self._in_state("running"):
                self._send({"hold": tree.number})
            self.drain()

    def resume(self, weights: str | None = None, *, model: str | None = None) -> None:
        """Goes on, with a new label if the server's weights have changed, and with `model` if they have a new name.

        After such a change a held tree starts anew, unless the pool mixes weights. Trees that are under way must be
        drained or held before it, except where the old weights are still served under their own name.
        """
        if weights is not None and not (isinstance(weights, str) and weights.strip() and weights.isascii()):
            raise Invalid(f"the label of the weights must be ASCII text, and is {weights!r}")
        with self._changed:
            self._check_open()
            is_new, is_renamed = weights not in (None, self._weights), model not in (None, self._model)
            if is_renamed and not is_new:
                raise Invalid("another model needs another label for its weights")
            if is_new and not is_renamed and self._in_state("running"):
                if not self._mixes:
                    message = "trees are under way, and would mix two versions of the weights"
                    raise Conflict(message, "call `hold` and then this again; in future, `drain` before the change")
                self.hold()
            self._weights, self._model, self._paused_by = weights or self._weights, model or self._model, None
            self._start_more()
            self._changed.notify_all()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._process.wait()
        self._socket.close()

    def close(self) -> None:
        """Ends every run, and takes the tasks down."""
        with self._changed:
            self._end = self._end or Conflict("the pool is closed")
            self._changed.notify_all()
        self._hang_up()
        self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
