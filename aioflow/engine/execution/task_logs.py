"""Tries' logs, gathered from any thread and stored in chunks. A silent try writes none."""

import asyncio
import contextvars
import logging
from collections import deque
from contextlib import suppress

from aioflow.core.records import Changes
from aioflow.engine.execution.execution import Execution
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.secrets.masking import mask
from aioflow.store.database import storable
from aioflow.store.schema import LOGS

MAX_LOG_CHARACTERS = 64 * 2**20
# Lines ride along with other commits, and cause one of their own after this many seconds.
LINGER = 0.1

# A try's execution, map index and number, and its task's id if that is echoed. Its `ti` would keep its arguments alive.
Writer = tuple[Execution, int, int, str]


class TaskLogs(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_seq = 0
        self._lines: deque[tuple[Writer, str]] = deque()
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._expected = False
        self._echo = self.config.echo
        self.commits.before_commit.append(self._flush)

    async def restore(self) -> None:
        self._last_seq = await self.store.meta.last_log_seq()

    def write(self, ti: TaskInstance, text: str) -> None:
        execution: Execution = ti.handle
        if execution.logged > MAX_LOG_CHARACTERS:
            return
        room = MAX_LOG_CHARACTERS - execution.logged
        execution.logged += len(text)
        if len(text) > room:
            text = f"{mask(text)[:room]}\n[The log stops here, at its limit of {MAX_LOG_CHARACTERS >> 20} MB.]"
        if not text.endswith("\n"):
            text += "\n"
        if execution.quiet:
            execution.muted = execution.muted or []
            execution.muted.append(text)
        else:
            self._add(ti, text)

    def unmute(self, execution: Execution, keep: bool) -> None:
        execution.quiet = not keep
        if keep and execution.muted:
            self._add(execution.ti, "".join(execution.muted))
        execution.muted = None

    def _add(self, ti: TaskInstance, text: str) -> None:
        self._lines.append(((ti.handle, ti.map_index, ti.try_number, ti.task.stored_id if self._echo else ""), text))
        if not self._expected:
            self._expected = True
            # A stuck thread may print long after the loop has closed.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._loop.call_later, LINGER, self._wake, context=self._context)

    def _wake(self) -> None:
        self._expected = False
        if self._lines:
            self.commits.wake()

    def _flush(self, changes: Changes) -> None:
        lines = self._lines
        if not lines:
            return
        chunks: dict[Writer, list[str]] = {}
        for _ in range(len(lines)):
            writer, text = lines.popleft()
            chunks.setdefault(writer, []).append(text)
        echo = self._echo
        for (execution, index, try_number, task_id), texts in chunks.items():
            text = storable(mask("".join(texts)))
            self._last_seq += 1
            self.commits.put(LOGS, (self._last_seq, execution.run.key, execution.task.task_id, index, try_number, text))
            if echo is not None:
                try:
                    echo(task_id, index, text)
                except Exception as error:
                    echo = self._echo = None
                    log(logging.ERROR, "echo raised, and gets no more of the tasks' logs", reason=repr(error))
