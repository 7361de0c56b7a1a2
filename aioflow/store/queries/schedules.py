"""Each DAG's cursor, and the runs that schedules and deadlines go by."""

from collections.abc import Sequence

from aioflow.core.cursor import Cursor
from aioflow.store.database import marks
from aioflow.store.histories import UNNAMED
from aioflow.store.queries.base import Queries
from aioflow.store.rows import RunOutline
from aioflow.store.schema import RUNS


class ScheduleQueries(Queries):
    async def cursors(self) -> dict[str, Cursor]:
        texts = await self.pairs("SELECT dag_id, cursor FROM schedules", urgent=True)
        return {dag_id: Cursor.load(text) for dag_id, text in texts.items()}

    async def of(self, dag_ids: Sequence[str]) -> dict[str, Cursor]:
        sql = f"SELECT dag_id, cursor FROM schedules WHERE dag_id IN ({marks(dag_ids) or 'NULL'})"
        return {dag_id: Cursor.load(text) for dag_id, text in await self.rows(sql, *dag_ids)}

    async def running(self, run_types: Sequence[str]) -> list[RunOutline]:
        where = f"WHERE wake_at >= 0 AND state = 'running' AND run_type IN ({marks(run_types)}) AND {UNNAMED}"
        return await self.select(RunOutline, RUNS, where, *run_types, urgent=True)

    async def latest_successes(self, dag_id: str, limit: int) -> list[RunOutline]:
        clauses = "WHERE dag_id = ? AND state = 'success' AND started_at > 0 ORDER BY logical_date DESC LIMIT ?"
        return await self.select(RunOutline, RUNS, clauses, dag_id, limit, urgent=True)
