"""Stopping a leader: running attempts get their grace, and the rest are handed back at no cost in retries."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from aioflow.engine.journal import log
from aioflow.engine.scope import Scope
from aioflow.exceptions import EngineStopped

if TYPE_CHECKING:
    from aioflow.engine.leader import Leader

# Seconds for stopped attempts to clean up, and then for the last commit.
UNWIND = 1.0
LAST_COMMIT = 5.0


async def wind_down(leader: "Leader") -> None:
    attempts, callbacks, commits = leader.attempts, leader.callbacks, leader.commits
    cause = EngineStopped("The engine was shut down during this try.")

    def calm() -> bool:
        # A sensor that only waits has nothing to finish.
        for attempt in [attempt for attempt in attempts.running if attempt.lent]:
            attempts.stop(attempt, cause)
        return leader.failure.done() or (not attempts.running and not callbacks.running and commits.idle)

    await _until(calm, leader.settings.grace)
    left: list[Scope] = [*attempts.running, *callbacks.running, *attempts.lingering.values()]
    for attempt in list(attempts.running):
        attempts.stop(attempt, cause)
    for callback in callbacks.running:
        callback.interrupt()
    await _until(lambda: not attempts.running and not callbacks.running, UNWIND)
    for attempt in list(attempts.running):
        attempts.abandon(attempt)
    for scope in left:
        if scope.future is not None and not scope.future.done():
            # `asyncio.run` would otherwise wait for it for ever, and the process could not exit.
            asyncio.tasks._unregister_task(scope.future)
        elif not scope.threads:
            continue
        log(logging.WARNING, "a task would not stop, and was left behind", **scope.names())
    if not leader.failure.done():
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_COMMIT):
                await commits.committed()


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.02)
