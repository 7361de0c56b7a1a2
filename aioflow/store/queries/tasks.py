"""Single task instances, their logs, and the summary of each task that a grid of runs shows."""

from collections.abc import Sequence
from typing import NamedTuple

from aioflow.core.records import MAPPED
from aioflow.model.states import FINISHED
from aioflow.store.database import Query, storable
from aioflow.store.pages import NO_LIMIT
from aioflow.store.queries.base import Queries
from aioflow.store.records import Cell, RunInfo, TaskInfo
from aioflow.store.rows import TASK_COLUMNS
from aioflow.store.schema import LOGS, TASKS
from aioflow.store.structure import IN_GRAPH, any_iteration

_OF_RUN = "WHERE run = (SELECT key FROM runs WHERE dag_id = ? AND run_id = ?)"
_OWN_ROWS = (
    f"SELECT task_id, state, try_number, started_at, ended_at, "
    f"CASE WHEN state = '{MAPPED}' OR try_number > 1 THEN extra END "
    f"FROM tasks {_OF_RUN} AND map_index = -1 AND {IN_GRAPH}"
)
_EARLIER_TRIES = (
    "SELECT task_id, try_number, min(state), min(started_at), max(ended_at) "
    f"FROM tries {_OF_RUN} AND started_at > 0 AND {IN_GRAPH} GROUP BY task_id, try_number ORDER BY 4"
)
_INSTANCES_BY_STATE = (
    "SELECT state, max(try_number), min(nullif(started_at, 0)), max(ended_at), count(*) "
    f"FROM tasks {_OF_RUN} AND task_id = ? AND map_index >= 0 AND state != '' GROUP BY state"
)


class Try(NamedTuple):
    state: str
    try_number: int
    started_at: float
    ended_at: float


class LogChunk(NamedTuple):
    seq: int
    text: str


class TaskQueries(Queries):
    async def has_failed(self, key: int, task_id: str) -> bool:
        """Whether any instance of the task, in any iteration, is `failed` or `upstream_failed`."""
        looped, prefix = any_iteration(task_id)
        sql = f"SELECT 1 FROM tasks WHERE run = ? AND (task_id = ? OR {looped}) "
        return bool(await self.value(f"{sql} AND state IN ('failed', 'upstream_failed') LIMIT 1", key, task_id, prefix))

    async def first_failure(self, key: int) -> TaskInfo | None:
        """The run's task that failed first. One that was only stopped by an abort comes no earlier than its cause."""
        sql = f"SELECT {TASK_COLUMNS} FROM tasks WHERE run = ? AND state = 'failed' AND {IN_GRAPH} "
        sql += "ORDER BY ended_at, task_id, map_index"
        found = map(self.codec.task_info, await self.rows(f"{sql} LIMIT 1000", key))
        return min(found, key=lambda task: bool(task.notes.get("stopped")), default=None)

    async def latest_try(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> Try | None:
        where = f"{_OF_RUN} AND task_id = ? AND map_index = ?"
        return next(iter(await self.select(Try, TASKS, where, dag_id, run_id, task_id, map_index, urgent=True)), None)

    async def exists(self, run: int, task_id: str) -> bool:
        return bool(await self.value("SELECT 1 FROM tasks WHERE run = ? AND task_id = ? LIMIT 1", run, task_id))

    async def log(
        self,
        run: int,
        task_id: str,
        map_index: int,
        try_number: int,
        after: int = 0,
        before: int = NO_LIMIT,
        limit: int = NO_LIMIT,
        backwards: bool = False,
    ) -> list[LogChunk]:
        where = "WHERE run = ? AND task_id = ? AND map_index = ? AND try_number = ? AND seq > ? AND seq < ?"
        values = run, storable(task_id), map_index, try_number, after, before, limit
        return await self.select(LogChunk, LOGS, f"{where} ORDER BY seq {'DESC' * backwards} LIMIT ?", *values)

    async def cells(self, runs: Sequence[RunInfo]) -> list[dict[str, Cell]]:
        """For each run, its tasks by stored id."""
        grid: list[dict[str, Cell]] = [{} for _ in runs]
        mappings: list[tuple[dict[str, Cell], str, int]] = []
        reads: list[Query] = []
        found = await self.database.read(
            [(sql, (run.dag_id, run.run_id)) for run in runs for sql in (_OWN_ROWS, _EARLIER_TRIES)]
        )
        for run, cells, rows, tries in zip(runs, grid, found[::2], found[1::2], strict=True):
            earlier: dict[str, list[Try]] = {}
            for task_id, number, state, began, ended in tries:
                earlier.setdefault(task_id, []).append(Try(state, number, began, max(began, ended)))
            for task_id, state, try_number, started_at, ended_at, extra in rows:
                cells[task_id] = Cell(state, try_number, started_at or 0, ended_at or 0)
                if task_id in earlier:
                    first = (self.codec.notes(extra or "") or {}).get("first_started_at")
                    cells[task_id] = _with_tries(cells[task_id], earlier[task_id], first)
                if state == MAPPED:
                    mappings.append((cells, task_id, self.codec.mapped_length(extra)))
                    reads.append((_INSTANCES_BY_STATE, (run.dag_id, run.run_id, task_id)))
        found = await self.database.read(reads) if reads else []
        for (cells, task_id, length), rows in zip(mappings, found, strict=True):
            parts = [Cell(state, tries, began, ended, {state: count}) for state, tries, began, ended, count in rows]
            if (unstarted := length - sum(count for *_, count in rows)) > 0:
                parts.append(Cell("", 0, 0, 0, {"": unstarted}))
            cells[task_id] = Cell.summing(parts)._replace(earlier=cells[task_id].earlier)
        return grid


def _with_tries(cell: Cell, tries: list[Try], first_started_at: float | None) -> Cell:
    """`first_started_at` is that of the first try since the task was last cleared."""
    if cell.state in FINISHED and cell.started_at:
        # A mark keeps a copy of the latest try.
        tries = [one for one in tries if one.try_number != cell.try_number]
    began = min(first_started_at or cell.started_at, cell.started_at)
    cleared = sum(one.ended_at - one.started_at for one in tries if not began or one.ended_at <= began)
    earlier = [(one.state, one.started_at, one.ended_at) for one in tries]
    return cell._replace(earlier=earlier, seconds_before=cleared + cell.started_at - began)
