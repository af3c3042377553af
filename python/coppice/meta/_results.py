"""What the meta-agents return: the same as their commands print with `--json`."""

from typing import Any, Literal

from .._records import Record, Text
from ..events import Usage
from ..replies import Step
from ._requests import Strategy


class Cost(Usage):
    calls: int
    recalled_calls: int


class Failure(Record):
    """Work that has no result, which is not the same as a reward of zero."""

    work: str
    cause: str


class Standing(Record):
    name: str
    cost: Cost
    failures: list[Failure]
    retried_runs: int
    """The runs that were taken up or started again after a failure that was no fault of their policy's."""
    retried_checks: int
    """The steps whose check was run again because it hadn't judged."""
    stopped: str | None
    """Why work was left unstarted."""

    @property
    def is_finished(self) -> bool:
        return not self.failures and self.stopped is None


class Ending(Record):
    type: Literal["exited", "stopped"] | str
    status: int | None = None
    reason: str | None = None


class Checked(Record):
    passed: bool
    timed_out: bool
    status: int
    output: str
    restored: list[str]
    """The protected paths that the work had changed, and that the check got as they were at the start."""


class Score(Checked):
    reward: float
    parts: dict[str, float]


class Worker(Record):
    branch: str
    ending: Ending | None


class Decision(Record):
    round: int
    worker: int
    action: str


class Supervised(Record):
    branch: str | None
    """The one with all the workers' files, unless they conflict."""
    conflicts: list[str]
    score: Score | None
    workers: list[Worker]
    decisions: list[Decision]
    job: Standing


class Trial(Score):
    branch: str
    rev: str
    strategy: Strategy
    ending: Ending
    cost: Cost
    time_ms: int
    files_changed: int
    insertions: int
    deletions: int


class Summary(Record):
    """The rewards of one strategy's trials."""

    strategy: Strategy
    samples: int
    mean: float
    deviation: float | None
    min: float
    max: float


class Explored(Record):
    trials: list[Trial]
    """The best is first."""
    strategies: list[Summary]
    """The best mean is first."""
    job: Standing


class Probe(Score):
    step: int


class Bisected(Record):
    first_bad: Step
    last_good: int
    probes: list[Probe]
    job: Standing


class Variant(Record):
    number: int
    parent: int | None
    reason: str
    diff: str
    rewards: dict[str, float]
    forked_at: dict[str, int]
    rejection: str | None
    mean_reward: float | None
    held_out_reward: float | None


class Savings(Record):
    calls: int
    recalled_calls: int
    full_calls: int
    time_ms: int
    full_time_ms: int


class Optimized(Record):
    variants: list[Variant]
    winner: int
    diff: str
    savings: Savings
    job: Standing


class Pair(Record):
    """Two runs on a held-out task: without the edit, and with it."""

    task: str
    rewards: tuple[float, float]
    revs: tuple[str, str]


class Evolved(Record):
    harness: Text
    """The folder of the one that was on trial."""
    variants: list[Variant]
    finalist: int | None
    diff: str
    pairs: list[Pair]
    p_value: float | None
    is_gain: bool
    refinement: int | None
    """The change to the harness, if there was one."""
    job: Standing


class Soundness(Record):
    task: str
    untouched: float | None
    solved: float | None
    fault: str | None
    """None for a sound task: its solution passes, and doing nothing doesn't."""


class Vetted(Record):
    tasks: list[Soundness]
    job: Standing


class RolledOut(Record):
    out: Text | None
    rows: int
    tasks_left_out: list[str]
    roots: int
    siblings: int
    crashed: int
    stopped: int
    mean_reward: float
    turns: int
    turns_saved: int
    turns_left_out: int
    side_calls: int
    runs_restored: int
    job: Standing


class Turn(Record):
    turn: int
    step: int
    advantage: float
    span: tuple[int, int] | None = None
    """Its tokens among the row's `completion_ids`."""
    model: str | None = None
    weights: str | None = None
    stop_reason: str | None = None


class Row(Record):
    """One sequence of tokens of one run: a line of a rollout's file."""

    task: str
    held_out: bool
    tree: str
    root: int
    sibling: int | None
    fork_turn: int | None
    rev: str
    reward: float
    parts: dict[str, float]
    check: Checked
    ending: Ending
    env: dict[str, str]
    metadata: dict[str, Any]
    turns: list[Turn]
    prompt_ids: list[int] = []
    completion_ids: list[int] = []
    env_mask: list[int] = []
    logprobs: list[float] = []
    advantages: list[float] = []


class Group(Record):
    """The rows of one tree. A run that is among the job's `failures` has none."""

    tree: str
    task: str
    weights: str
    """The pool's label when the tree was last started or resumed."""
    rows: list[Row]
    job: Standing


class TeamWorker(Record):
    name: str
    state: Literal["working", "waiting", "idle", "done"] | str
    turns: int
    cost: Cost


class Verdict(Record):
    type: Literal["merged", "returned"] | str
    rev: str | None = None
    files: list[str] = []
    reason: str | None = None


class Proposal(Record):
    id: int
    author: str
    title: str
    rev: str | None
    comments: list[str]
    verdict: Verdict | None


class Teamed(Record):
    name: str
    """Its main line is the branch `NAME.main`."""
    ended: str | None
    main: str
    first_score: Score
    score: Score
    workers: list[TeamWorker]
    proposals: list[Proposal]
    job: Standing
