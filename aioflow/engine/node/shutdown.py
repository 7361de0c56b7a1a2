"""Stopping a leader: running attempts get their grace, and the rest are handed back at no cost in retries."""

import asyncio
import logging
import time

from aioflow.engine.execution.attempts import Attempts
from aioflow.engine.execution.callbacks import Callbacks
from aioflow.engine.execution.execution import Execution
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.engine.support.stopping import UNWIND, leave_behind, until
from aioflow.exceptions import EngineStopped

# Seconds to wait for the last commit.
LAST_COMMIT = 5.0


class Shutdown(Part):
    def __init__(self, context: Context, attempts: Attempts, callbacks: Callbacks) -> None:
        super().__init__(context)
        self._attempts = attempts
        self._callbacks = callbacks
        self._hub = context.hub

    async def drain(self) -> None:
        """Commands are still taken meanwhile, so that other processes' callers do not wait out the grace.

        The attempts of other processes go on, and the next leader takes their results.
        """
        attempts, callbacks, hub = self._attempts, self._callbacks, self._hub
        cause = EngineStopped("The engine was shut down during this try.")
        deadline = time.monotonic() + self.config.grace

        def attempts_ended() -> bool:
            # A sensor that only waits has nothing to finish.
            for attempt in [attempt for attempt in attempts.here if attempt.lent and not attempt.awaited_runs]:
                attempts.stop(attempt, cause)
            return self.background.failure.done() or not attempts.here

        await until(attempts_ended, deadline)
        await self._commit(deadline - time.monotonic())
        last_seq = hub.last_seq
        await until(
            lambda: self.background.failure.done() or (not callbacks.running and hub.is_handled(last_seq)), deadline
        )

        stuck = (attempt for attempt in attempts.lingering.values() if attempt.assignment is None)
        left: list[Execution] = [*attempts.here, *callbacks.running, *stuck]
        for attempt in attempts.here:
            attempts.stop(attempt, cause)
        callbacks.close()
        await until(lambda: not attempts.here and not callbacks.running, time.monotonic() + UNWIND)
        for attempt in attempts.here:
            attempts.abandon(attempt)
        for execution in dict.fromkeys(left):
            if execution.future is not None and not execution.future.done():
                leave_behind(execution.future)
            elif not execution.threads:
                continue
            log(logging.WARNING, "a task would not stop, and was left behind", **execution.names())
        await self._commit(LAST_COMMIT)

    async def _commit(self, seconds: float) -> None:
        if not self.background.failure.done():
            committed = self.commits.committed()
            await asyncio.wait(
                [committed, self.background.failure], timeout=max(seconds, 0), return_when=asyncio.FIRST_COMPLETED
            )
            committed.cancel()
