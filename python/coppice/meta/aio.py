"""The meta-agents for asyncio. Cancelling one pauses its agents."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from .._threads import P, R, in_thread
from . import _calls

__all__ = ["bisect", "evolve", "explore", "export", "optimize", "rollout", "supervise", "team", "vet"]


def _awaited(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        has_ended = threading.Event()

        def perform() -> R:
            try:
                return function(*args, **kwargs)
            finally:
                has_ended.set()

        try:
            return await in_thread(perform)
        except asyncio.CancelledError:
            # Until then the job counts as running, and the same call would be refused.
            await asyncio.to_thread(has_ended.wait)
            raise

    return call


supervise = _awaited(_calls.supervise)
explore = _awaited(_calls.explore)
bisect = _awaited(_calls.bisect)
optimize = _awaited(_calls.optimize)
evolve = _awaited(_calls.evolve)
rollout = _awaited(_calls.rollout)
vet = _awaited(_calls.vet)
team = _awaited(_calls.team)
export = _awaited(_calls.export)
