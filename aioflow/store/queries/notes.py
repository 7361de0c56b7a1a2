"""What people have written about runs and task instances."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from aioflow.store.database import Row
from aioflow.store.pages import Page, Where
from aioflow.store.queries.base import Queries
from aioflow.store.schema import NOTES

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
        self, dag_id: str | None, run_id: str | None, words: Sequence[str], limit: int, offset: int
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
        page = await self.select_page(_Stored, NOTES, where, "at DESC, run DESC, task_id, map_index", limit, offset)
        names = await self.names_of_runs([row.run for row in page.items])
        found = [NoteRow._make(names[row.run] + row[1:]) for row in page.items if row.run in names]
        return Page(found, page.total, page.capped)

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
