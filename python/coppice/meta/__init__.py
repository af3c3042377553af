"""The meta-agents, for any agent that `coppice run` can record. `meta.aio` has the same for asyncio.

    done = meta.rollout("tasks.toml", meta.Agent(["mini", "-y", "-t", "{prompt}"], upstream="http://localhost:8000"))

A job that is killed, or is left with `job.failures`, goes on when the same call is made again.
"""

from . import aio
from ._calls import bisect, evolve, explore, export, optimize, rollout, supervise, team, vet
from ._requests import Agent, Check, Job, Progress, Strategy, Task
from ._results import (
    Bisected,
    Cost,
    Decision,
    Ending,
    Evolved,
    Explored,
    Failure,
    Optimized,
    Pair,
    Probe,
    Proposal,
    RolledOut,
    Savings,
    Score,
    Soundness,
    Standing,
    Supervised,
    Teamed,
    TeamWorker,
    Trial,
    Variant,
    Verdict,
    Vetted,
    Worker,
)

__all__ = [
    "Agent",
    "Bisected",
    "Check",
    "Cost",
    "Decision",
    "Ending",
    "Evolved",
    "Explored",
    "Failure",
    "Job",
    "Optimized",
    "Pair",
    "Probe",
    "Progress",
    "Proposal",
    "RolledOut",
    "Soundness",
    "Vetted",
    "Savings",
    "Score",
    "Standing",
    "Strategy",
    "Supervised",
    "Task",
    "TeamWorker",
    "Teamed",
    "Trial",
    "Variant",
    "Verdict",
    "Worker",
    "aio",
    "bisect",
    "evolve",
    "explore",
    "export",
    "optimize",
    "rollout",
    "vet",
    "supervise",
    "team",
]
