"""What the meta-agents are given. Times are in seconds."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .._client import Client, _create, _profile
from .._elsewhere import ImageLike, image_request
from .._policy import PathLike, Policy, milliseconds
from .._records import Record
from .._wire import Json, os_text

if TYPE_CHECKING:
    from ..ray import Cluster


def absolute(path: PathLike | None) -> str | list[int] | None:
    return None if path is None else os_text(Path(path).absolute())


@dataclass(frozen=True)
class Check:
    """For bash, in a throwaway fork. Status 0 is a reward of 1, 125 says that it can't judge, and any other is 0."""

    command: str
    _: KW_ONLY
    prints_reward: bool = False
    """With status 0, the reward is the last line of its output: a number, or JSON with a `reward` and its parts."""
    files: PathLike | None = None
    """Agents can't see these, and the command finds them in the folder `$CHECKS`."""
    sees: Literal["project", "files", "processes"] = "project"
    timeout: float | None = None
    pass_at: float | None = None
    range: tuple[float, float] | None = None
    """The lowest and the highest reward that it may print. Work on which it fails gets the lowest."""
    protect: Sequence[str] = ()
    """Patterns as in a `.gitignore`, for paths that it gets as they were at the start."""


def listed(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"it takes a list, such as [{texts!r}]")
    return list(texts)


def check_request(check: Check | str) -> Json:
    fields = vars(Check(check) if isinstance(check, str) else check).copy()
    timeout = fields.pop("timeout")
    return fields | {
        "timeout_ms": milliseconds(timeout),
        "files": absolute(fields["files"]),
        "protect": listed(fields["protect"]),
    }


@dataclass(frozen=True)
class Task:
    dir: PathLike | None
    """With an image it may be None, and the image's working directory is then the project."""
    prompt: str
    check: Check | str
    _: KW_ONLY
    name: str = ""
    image: ImageLike | None = None
    setup: str | None = None
    solution: str | None = None
    """A command that solves it, for `vet`."""
    held_out: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    """For its setup, its agents and its check. Its rows have them too."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Any JSON that its rows are to have. No agent sees it."""


def _task_parts(task: Task) -> Json:
    return {
        "dir": absolute(task.dir) or "",
        "image": image_request(task.image),
        "check": check_request(task.check),
        "env": dict(task.env),
        "metadata": dict(task.metadata),
    }


def tasks_request(tasks: PathLike | Sequence[Task]) -> Json:
    if isinstance(tasks, str | os.PathLike):
        return {"file": absolute(tasks)}
    return {"list": [vars(task) | _task_parts(task) for task in tasks]}


@dataclass(frozen=True)
class Agent:
    program: Sequence[PathLike] = ()
    """The word `{prompt}` stands for the task's. Without one, that is the program's input.

    In a rollout, a pool or a team, an agent without a program is the built-in one.
    """
    _: KW_ONLY
    model: str | None = None
    """In place of the one that the agent names."""
    upstream: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields to set in each of its requests, such as `temperature`."""
    env: Mapping[str, str] | None = None
    policy: Policy | None = None
    image: ImageLike | None = None
    """For the tasks that name none."""
    install: str | None = None
    """A command that installs it, once for each task."""
    profile: str | Literal[False] | None = None
    """By default the one that names its program. False is none."""
    side_calls: bool = True
    """False tells a rollout or a pool that each of its calls to the policy's model is a turn."""


def agent_request(agent: Agent, only_dir: bool = True) -> Json:
    if not isinstance(agent, Agent):
        raise TypeError(f"the agent is an Agent, such as Agent(['python3', 'agent.py']), and not {agent!r}")
    if isinstance(agent.program, str):
        raise TypeError(f"the program is a list of words, such as {agent.program.split()}")
    return {
        "program": [os_text(word) for word in agent.program],
        "model": agent.model,
        "upstream": agent.upstream,
        "settings": dict(agent.settings),
        "sandbox": _create("", ".", agent.env, agent.policy, agent.image, only_dir) | _profile(agent.profile),
        "install": agent.install,
        "no_side_calls": not agent.side_calls,
    }


@dataclass(frozen=True, kw_only=True)
class Strategy:
    say: str | None = None
    model: str | None = None
    upstream: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Progress(Record):
    task: str
    """What is counted."""
    done: int
    total: int | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """How the work is done. The fields are the commands' options."""

    name: str | None = None
    restart: bool = False
    jobs: int | None = None
    retries: int = 2
    max_steps: int | None = None
    max_tokens: int | None = None
    max_time: float | None = None
    total_calls: int | None = None
    total_tokens: int | None = None
    check_env: Mapping[str, str] = field(default_factory=dict)
    protect: Sequence[str] = ()
    on_progress: Callable[[Progress], object] | None = None
    client: Client | None = None
    cluster: "Cluster | None" = None
    """Spreads `rollout`, `explore`, `optimize`, `team` and a pool over its nodes, each of which runs `jobs` at once."""


def controls_request(job: Job) -> Json:
    budget = {"steps": job.max_steps, "tokens": job.max_tokens, "time_ms": milliseconds(job.max_time)}
    same = "name", "restart", "jobs", "retries", "total_calls", "total_tokens"
    return {
        "budget": budget,
        "cluster": job.cluster and job.cluster._request(),
        "check_env": dict(job.check_env),
        "protect": listed(job.protect),
    } | {name: getattr(job, name) for name in same}
