"""What a run's tasks have published."""

from datetime import datetime
from typing import Any, NamedTuple

from aioflow.core.records import LiveTask
from aioflow.model.values import codec
from aioflow.store.queries.base import Queries
from aioflow.store.records import moment

PAGE = 50


class Update(NamedTuple):
    seq: int
    at: datetime
    task_id: str
    map_index: int
    value: Any


class UpdateQueries(Queries):
    async def after(self, run: int, since: int) -> tuple[str | None, list[Update]]:
        """The run's state and a page of its updates, from one snapshot: a run that has ended gets no more."""
        sql = f"SELECT {', '.join(Update._fields)} FROM updates WHERE run = ? AND seq > ? ORDER BY seq LIMIT {PAGE}"
        runs, rows = await self.database.read([("SELECT state FROM runs WHERE key = ?", (run,)), (sql, (run, since))])
        return runs[0][0] if runs else None, [
            Update(seq, moment(at), task_id, index, codec.decode(self.codec.unseal(value)))
            for seq, at, task_id, index, value in rows
        ]

    async def count(self, run: int) -> int:
        return await self.value("SELECT max(seq) FROM updates WHERE run = ?", run) or 0

    async def repeats(self, task: LiveTask, number: int, value: str) -> bool:
        """Whether the task's update of that number is from its present try, or has this value."""
        sql = "SELECT try_number, value FROM updates WHERE run = ? AND task_id = ? AND map_index = ? AND number = ? "
        sql += "ORDER BY seq DESC LIMIT 1"
        rows = await self.rows(sql, task.run.key, task.task_id, task.index, number, urgent=True)
        return any(try_number == task.try_number or self.codec.unseal(old) == value for try_number, old in rows)
