"""The durable calls that a run's tasks have made."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from aioflow.model.states import TaskState
from aioflow.model.support.names import call_path, split_step
from aioflow.store.database import Row, marks, storable
from aioflow.store.pages import Page
from aioflow.store.queries.base import Queries
from aioflow.store.rows import CALL, TASK_COLUMNS, TaskRow, split_call

_IDS_AT_ONCE = 500


@dataclass(frozen=True, slots=True)
class StepInfo:
    """One durable call. Its `task_id`, such as `agent:ask.3`, serves wherever that of a task does."""

    task_id: str
    caller: str
    """The id of the task or step that made it. That of a mapped instance ends with its index, as in `agent:7`."""
    name: str
    kind: str
    """`step`, `sleep`, `receive` or `run_dag`."""
    depth: int
    """How many steps lie between it and its task."""
    state: TaskState | None
    """A call that was cancelled is `skipped`, and one that a clearing dropped is `removed`."""
    try_number: int
    started_at: datetime | None
    ended_at: datetime | None
    error: str
    what: str
    """What it waits for, while it does."""
    child: tuple[str, str] | None
    """The DAG's and the run's ids of the run that it started."""


class StepQueries(Queries):
    async def page(self, key: int, caller: str | None, limit: int, offset: int) -> Page[StepInfo]:
        """In the order of the calls, with nested ones after their caller."""
        prefix = "" if caller is None else storable(f"{caller}:")
        sql = f"SELECT task_id FROM tasks WHERE run = ? AND substr(task_id, 1, {len(prefix)}) = ? "
        found = await self.rows(f"{sql} AND substr(extra, 1, {len(CALL)}) = '{CALL}'", key, prefix)
        ids = await asyncio.to_thread(sorted, [task_id for (task_id,) in found], key=call_path)
        shown = ids[offset : offset + limit]
        rows: dict[str, Row] = {}
        sql = f"SELECT {TASK_COLUMNS}, coalesce(what, '') FROM tasks LEFT JOIN waits ON waits.run = tasks.run "
        sql += "AND waits.task_id = tasks.task_id WHERE tasks.run = ? AND tasks.task_id IN"
        for first in range(0, len(shown), _IDS_AT_ONCE):
            some = shown[first : first + _IDS_AT_ONCE]
            rows |= {row[0]: row for row in await self.rows(f"{sql} ({marks(some)})", key, *some)}
        return Page([self._info(rows[task_id]) for task_id in shown if task_id in rows], len(ids))

    def _info(self, row: Row) -> StepInfo:
        *columns, what = row
        task, extra = self.codec.task_info(columns), TaskRow._make(columns).extra
        caller, name, _ = split_step(task.task_id)
        kind = split_call(extra)[0].partition(" ")[0]
        depth = sum(not part.isdecimal() for part in caller.split(":")[1:])
        child = (self.codec.notes(extra) or {}).get("child")
        return StepInfo(
            *(task.task_id, caller, name, kind, depth),
            *(task.state, task.try_number, task.started_at, task.ended_at, task.error),
            what=what,
            child=child and tuple(child),
        )
