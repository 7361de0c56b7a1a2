"""Backfills, and the runs that already exist in their ranges."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aioflow.store.database import marks
from aioflow.store.histories import UNNAMED
from aioflow.store.pages import Page, Where
from aioflow.store.queries.base import Queries
from aioflow.store.rows import RunOutline
from aioflow.store.schema import BACKFILLS, RUNS


@dataclass
class Job:
    """A backfill's request and progress. The field names are stored."""

    dag_id: str
    start: float
    end: float
    reprocess: str
    max_active_runs: int
    conf: str
    id: int = 0
    state: str = "running"
    reason: str = ""
    first: float = 0
    final: float = 0
    """The logical dates of its first and last runs."""
    last: list[Any] | None = None
    """The latest slot that has been handled."""
    exhausted: bool = False
    """Whether every slot has been handled."""
    active: list[int] = field(default_factory=list)
    """The keys of its unfinished runs."""
    total: int = 0
    existing: int = 0
    success: int = 0
    failed: int = 0
    skipped: int = 0
    created_at: float = 0
    updated_at: float = 0

    @property
    def request(self) -> tuple[Any, ...]:
        return self.start, self.end, self.reprocess, self.conf


class _Stored(NamedTuple):
    job: str


class BackfillQueries(Queries):
    async def last_id(self) -> int:
        return await self.value("SELECT max(id) FROM backfills", urgent=True) or 0

    async def running(self) -> list[Job]:
        return await self._jobs("state = 'running'", urgent=True)

    async def find(self, backfill_id: int) -> Job | None:
        return next(iter(await self._jobs("id = ?", backfill_id)), None)

    async def page(
        self, dag_id: str | None, words: Sequence[str], state: str | None, latest_first: bool, limit: int, offset: int
    ) -> Page[Job]:
        where = Where()
        where.add("dag_id = ?", dag_id)
        where.add("state = ?", state)
        for word in words:
            where.contains("lower(dag_id || ' ' || state)", word.lower())
        page = await self.select_page(_Stored, BACKFILLS, where, "id DESC" if latest_first else "id", limit, offset)
        return Page([Job(**json.loads(row.job)) for row in page.items], page.total, page.capped)

    async def earliest_unfinished(self, job: Job) -> str | None:
        """The id of that run."""
        keys = job.active[:500]
        sql = f"SELECT run_id FROM runs WHERE key IN ({marks(keys)}) ORDER BY logical_date LIMIT 1"
        return await self.value(sql, *keys) if keys else None

    async def runs_between(self, dag_id: str, start: float, end: float, manual: bool) -> list[RunOutline]:
        """Those that a schedule or a backfill made. If `manual` ones count too, they come first."""
        where = (
            "WHERE dag_id = ? AND logical_date BETWEEN ? AND ? AND run_type IN ('scheduled', 'backfill', ?) "
            f"AND {UNNAMED} ORDER BY run_type != 'manual'"
        )
        return await self.select(RunOutline, RUNS, where, dag_id, start, end, "manual" if manual else "", urgent=True)

    async def _jobs(self, where: str, *parameters: Any, urgent: bool = False) -> list[Job]:
        rows = await self.rows(f"SELECT job FROM backfills WHERE {where}", *parameters, urgent=urgent)
        return [Job(**json.loads(self.codec.unseal(text))) for (text,) in rows]
