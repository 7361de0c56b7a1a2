"""What people have written about runs and task instances."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from aioflow.store.database import Row
from aioflow.store.pages import COUNT_LIMIT, Page, Where, check_page
from aioflow.store.queries.base import Queries

_COLUMNS = "dag_id, run_id, task_id, map_index, text, author, at"


class NoteRow(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    """Empty for the run's own."""
    map_index: int
    text: str
    author: str
    at: float


class NoteQueries(Queries):
    async def page(
        self, dag_id: str | None, run_id: str | None, words: Sequence[str], limit: int, offset: int
    ) -> Page[NoteRow]:
        """Latest first."""
        check_page(limit, offset)
        where = Where()
        where.add("runs.key = notes.run")
        where.add("dag_id = ?", dag_id)
        where.add("run_id = ?", run_id)
        for word in words:
            where.contains("words", word.lower())
        # SQLite reads the tables in the order given, and a DAG has far more runs than there are notes.
        tables = "runs CROSS JOIN notes" if dag_id and run_id else "notes CROSS JOIN runs"
        found, most = f"FROM {tables} {where.sql}", max(COUNT_LIMIT, offset + limit + 1)
        order = "at DESC, run DESC, task_id, map_index"
        rows, [(total,)] = await self.database.read(
            [
                (f"SELECT {_COLUMNS} {found} ORDER BY {order} LIMIT ? OFFSET ?", (*where.values, limit, offset)),
                (f"SELECT count(*) FROM (SELECT 1 {found} LIMIT ?) AS counted", (*where.values, most)),
            ]
        )
        return Page(list(map(NoteRow._make, rows)), total, total == most)

    async def of_runs(self, runs: Collection[tuple[str, str]]) -> list[NoteRow]:
        """Those of these runs and their tasks, given each run's DAG id and run id."""
        if not runs:
            return []
        pairs = ", ".join(["(CAST(? AS TEXT), CAST(? AS TEXT))"] * len(runs))
        rows: list[Row] = await self.rows(
            f"WITH asked (dag, name) AS (VALUES {pairs}) SELECT {_COLUMNS} FROM asked CROSS JOIN runs CROSS JOIN notes "
            "WHERE dag_id = asked.dag AND run_id = asked.name AND notes.run = runs.key",
            *(name for run in runs for name in run),
        )
        return list(map(NoteRow._make, rows))
