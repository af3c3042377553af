"""Each meta-agent as a function."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

from .._branches import Rev, rev_of
from .._client import Client
from .._policy import PathLike, milliseconds
from .._sessions import SessionOptions, setup_request
from .._wire import Json, log
from ._requests import (
    Agent,
    Check,
    Job,
    Progress,
    Strategy,
    Task,
    absolute,
    agent_request,
    check_request,
    controls_request,
    listed,
    tasks_request,
)
from ._results import Bisected, Evolved, Explored, Optimized, RolledOut, Supervised, Teamed, Vetted


def _perform(command: str, job: Job | None, **request: Any) -> Any:
    controls = job or Job()

    def on_news(news: Json) -> None:
        if (kind := news.pop("type")) != "progress":
            (log.warning if kind == "warning" else log.info)("%s", news["message"])
        elif controls.on_progress:
            controls.on_progress(Progress.model_validate(news))

    wire = (controls.client or Client())._wire
    return wire.perform({command: request | {"controls": controls_request(controls)}}, on_news)


def supervise(
    dir: PathLike,
    workers: Sequence[str],
    check: Check | str,
    agent: Agent,
    *,
    setup: str | None = None,
    only_dir: bool = False,
    interval: float | None = None,
    rounds: int = 100,
    meta_model: str | None = None,
    meta_upstream: str | None = None,
    job: Job | None = None,
) -> Supervised:
    """Has a model watch one worker for each prompt and step in, then merges and checks their work."""
    done = _perform(
        "supervise",
        job,
        dir=absolute(dir),
        workers=listed(workers),
        check=check_request(check),
        agent=agent_request(agent, only_dir),
        setup=setup,
        interval_ms=milliseconds(interval),
        rounds=rounds,
        meta={"model": meta_model, "upstream": meta_upstream},
    )
    return Supervised.model_validate(done)


def explore(
    rev: Rev,
    check: Check | str,
    strategies: Sequence[Strategy] = (),
    *,
    samples: int | None = None,
    job: Job | None = None,
) -> Explored:
    """Forks one step of a run into each strategy at once, and scores how they end."""
    each = [vars(strategy) | {"settings": dict(strategy.settings)} for strategy in strategies]
    done = _perform("explore", job, rev=rev_of(rev), check=check_request(check), strategies=each, samples=samples)
    return Explored.model_validate(done)


def bisect(rev: Rev, check: Check | str, *, good: int | None = None, job: Job | None = None) -> Bisected:
    """Finds the step at which a check began to fail."""
    return Bisected.model_validate(_perform("bisect", job, rev=rev_of(rev), check=check_request(check), good=good))


def optimize(
    workflow: PathLike,
    tasks: PathLike | Sequence[Task],
    agent: Agent,
    *,
    rounds: int = 8,
    masks: Sequence[str] = (),
    full_reruns: bool = False,
    out: PathLike | None = None,
    meta_model: str | None = None,
    meta_upstream: str | None = None,
    job: Job | None = None,
) -> Optimized:
    """Has a model improve a workflow's files, replaying only what each edit changes."""
    done = _perform(
        "optimize",
        job,
        workflow=absolute(workflow),
        tasks=tasks_request(tasks),
        agent=agent_request(agent),
        rounds=rounds,
        masks=listed(masks),
        full_reruns=full_reruns,
        out=absolute(out),
        meta={"model": meta_model, "upstream": meta_upstream},
    )
    return Optimized.model_validate(done)


def evolve(
    tasks: PathLike | Sequence[Task],
    *,
    candidate: PathLike | None = None,
    refinement: int | None = None,
    rounds: int = 4,
    repeats: int = 5,
    alpha: float = 0.05,
    dry_run: bool = False,
    sandbox: Agent | None = None,
    meta_model: str | None = None,
    meta_upstream: str | None = None,
    job: Job | None = None,
    **session: Unpack[SessionOptions],
) -> Evolved:
    """Keeps an edit to the built-in agent's `harness`, by default this folder's, only for a gain on held-out tasks.

    The edit is another harness, one of its refinements, or else a model's. Of `sandbox`, only the image, the
    variables and the policy count.
    """
    if candidate is not None and refinement is not None:
        raise TypeError("give a candidate or a refinement, and not both")
    given: Json | str = {"folder": absolute(candidate)} if candidate else "proposed"
    if refinement is not None:
        given = {"refinement": refinement}
    done = _perform(
        "evolve",
        job,
        tasks=tasks_request(tasks),
        setup=setup_request(session),
        sandbox=agent_request(sandbox or Agent())["sandbox"],
        meta={"model": meta_model, "upstream": meta_upstream},
        candidate=given,
        rounds=rounds,
        repeats=repeats,
        alpha=alpha,
        dry_run=dry_run,
    )
    return Evolved.model_validate(done)


def rollout(
    tasks: PathLike | Sequence[Task],
    agent: Agent,
    *,
    roots: int = 8,
    siblings: int = 4,
    fork_at: Literal["uniform", "entropy", "meta"] = "uniform",
    seed: int | None = None,
    token_ids: bool = True,
    keep: bool = False,
    weights: str | None = None,
    mix_weights: bool = False,
    tree_header: str | None = None,
    out: PathLike | None = None,
    meta_model: str | None = None,
    meta_upstream: str | None = None,
    job: Job | None = None,
) -> RolledOut:
    """Samples a tree of runs for each task, and writes tokens and advantages for a GRPO trainer."""
    done = _perform(
        "rollout",
        job,
        tasks=tasks_request(tasks),
        agent=agent_request(agent),
        roots=roots,
        siblings=siblings,
        fork_at=fork_at,
        seed=seed,
        no_token_ids=not token_ids,
        keep=keep,
        weights=weights,
        mix_weights=mix_weights,
        tree_header=tree_header,
        out=absolute(out),
        meta={"model": meta_model, "upstream": meta_upstream},
    )
    return RolledOut.model_validate(done)


def vet(tasks: PathLike | Sequence[Task], agent: Agent | None = None, *, job: Job | None = None) -> Vetted:
    """Scores each task's solution, and the task untouched. Of `agent`, only the variables and the policy count."""
    sandbox = agent_request(agent or Agent())["sandbox"]
    return Vetted.model_validate(_perform("vet", job, tasks=tasks_request(tasks), sandbox=sandbox))


def team(
    dir: PathLike,
    goal: str,
    check: Check | str,
    agent: Agent,
    *,
    workers: int = 4,
    setup: str | None = None,
    only_dir: bool = False,
    protect: Sequence[str] = (),
    loop: str | None = None,
    deadline: float | None = None,
    stagger: float = 0.5,
    nudge: float = 600,
    claim_time: float = 1800,
    job: Job | None = None,
) -> Teamed:
    """Has many workers reach one goal with no leader. An agent without a program is the built-in one."""
    done = _perform(
        "team",
        job,
        dir=absolute(dir),
        goal=goal,
        check=check_request(check),
        agent=agent_request(agent, only_dir),
        workers=workers,
        setup=setup,
        protected=listed(protect),
        prompt=loop,
        deadline_ms=milliseconds(deadline),
        stagger_ms=round(stagger * 1000),
        nudge_ms=milliseconds(nudge),
        claim_ms=milliseconds(claim_time),
    )
    return Teamed.model_validate(done)


def export(rev: Rev, *, client: Client | None = None) -> dict[str, Any]:
    """A history as ATIF, Harbor's trajectory format."""
    return dict((client or Client())._wire.perform({"export": rev_of(rev)}, lambda _: None))
