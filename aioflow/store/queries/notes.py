"""What people have written about runs and task instances."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from aioflow.store.database import Row
from aioflow.store.pages import Page, Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.scans import Scan, Walk
from aioflow.store.schema import NOTES

_ORDER = {"at": float, "run": int, "task_id": str, "map_index": int}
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


class _Stored(NamedTuple):
    run: int
    task_id: str
    map_index: int
    text: str
    author: str
    at: float


class NoteQueries(Queries):
    async def page(
        self, dag_id: str | None, run_id: str | None, words: Sequence[str], scan: str | None, limit: int, offset: int
    ) -> Page[NoteRow]:
        """Latest first."""
        where = Where()
        if dag_id is not None and run_id is not None:
            where.add("run = (SELECT key FROM runs WHERE dag_id = ? AND run_id = ?)", dag_id, run_id)
        else:
            # Not as a join, which could pass all the DAG's runs. It has far more of those than there are notes.
            where.add("(SELECT dag_id FROM runs WHERE key = run) = ?", dag_id)
            where.add("(SELECT run_id FROM runs WHERE key = run) = ?", run_id)
        for word in words:
            where.contains("words", word.lower())
        if scan is None:
            order = ", ".join(f"{column} DESC" for column in _ORDER)
            page = await self.select_page(_Stored, NOTES, where, order, limit, offset)
        else:
            link = " AND ".join(f"{name} = walked.{name}_" for name in [*_ORDER][1:])
            scanning = Scan(self, Walk("notes", Where(), _ORDER, descending=True), scan, "notes", link)
            rows = await scanning.page(", ".join(_Stored._fields), where, limit, offset)
            page = rows.holding(list(map(_Stored._make, rows.items)))
        names = await self.names_of_runs([row.run for row in page.items])
        return page.holding([NoteRow._make(names[row.run] + row[1:]) for row in page.items if row.run in names])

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
