"""The list of task instances, across runs or filtered."""

from collections.abc import Collection, Mapping, Sequence

from aioflow.core.records import MAPPED
from aioflow.model.states import TaskState
from aioflow.store import pages
from aioflow.store.conditions import Condition, order_sql
from aioflow.store.database import Row
from aioflow.store.labels import label_keys
from aioflow.store.pages import Page
from aioflow.store.queries.listings.filters import (
    Selection,
    add_words,
    choose_states,
    only_live,
    runs_of,
    times_of,
)
from aioflow.store.queries.listings.paging import Listing, needs_count, worth_counting
from aioflow.store.records import Instance, moment
from aioflow.store.rows import TASK_COLUMNS

_FIELDS = (
    {name: name for name in ("key", "dag_id", "run_id", "task_id", "map_index", "try_number")}
    | {"state": "tasks.state"}
    | times_of("tasks")
)
_COLUMNS = f"run, dag_id, run_id, logical_date, run_after, {TASK_COLUMNS}"


class InstanceListing(Listing):
    async def page(
        self,
        chosen: Selection,
        states: Collection[str],
        words: Sequence[str],
        labels: Mapping[str, str],
        conditions: Sequence[Condition],
        order: Sequence[str],
        limit: int,
        offset: int,
    ) -> Page[Instance]:
        """Those that have a state, by default the latest run's first."""
        dag_id, run_id = chosen.dag_id, chosen.run_id
        where = chosen.of_tasks(runs_of(dag_id, states), "tasks")
        where.add("tasks.run = runs.key")
        where.add("run_id = ?", run_id)
        if not states:
            where.add(f"tasks.state NOT IN ('', '{MAPPED}')")
        for condition in conditions:
            condition.add_to(where, _FIELDS)
        add_words(where, words, "task_id", "run_id")
        for key in label_keys(labels):
            where.add("runs.key IN (SELECT run FROM run_labels WHERE label = ?)", key)
        failures = set(states) == {TaskState.FAILED}
        choose_states(where, "tasks.state", states)
        # SQLite reads the tables in the order given. With nothing to narrow the runs, one pass over tasks is quickest.
        by_task = dag_id is None and run_id is None and not only_live(states) and not labels
        # All the store's failures are likely to be fewer than the runs of a DAG that has very many.
        tasks_first = by_task or (failures and run_id is None and await self._has_many_runs(dag_id))
        tables = "FROM tasks CROSS JOIN runs" if tasks_first else "FROM runs CROSS JOIN tasks"
        by = f"{'run' if by_task else 'key' if dag_id is None else 'logical_date DESC, key'} DESC, task_id, map_index"
        if order:
            by = order_sql(order, _FIELDS, "key", "task_id", "map_index")
        rows = await self._rows(_COLUMNS, tables, where, by, limit, offset)
        found = list(map(self._described, rows))
        if not needs_count(rows, limit, offset):
            return Page(found, offset + len(rows))
        before = offset + len(rows) if by_task and rows and not order else 0
        if before:
            # The count goes on from the page's end, so that the table is read once in all.
            (key, *_), last = rows[-1], found[-1].task
            rest = "run <= ? AND (run < ? OR (task_id, map_index) > (?, ?))"
            where.add(rest, key, key, last.task_id, last.map_index)
        most = worth_counting(limit, offset)
        total = before + await self._count(tables, where, most - before)
        return Page(found, total, total == most)

    async def named(self, names: Sequence[tuple[str, str, str, int]]) -> list[Instance | None]:
        """By DAG id, run id, task id and map index, in one trip to the store."""
        sql = f"SELECT {_COLUMNS} FROM runs CROSS JOIN tasks WHERE tasks.run = runs.key "
        sql += "AND dag_id = ? AND run_id = ? AND task_id = ? AND map_index = ?"
        found = await self.database.read([(sql, name) for name in names]) if names else []
        return [self._described(rows[0]) if rows else None for rows in found]

    def _described(self, row: Row) -> Instance:
        _, dag_id, run_id, logical_date, run_after, *task = row
        return Instance(dag_id, run_id, moment(logical_date), moment(run_after), self.codec.task_info(task))

    async def _has_many_runs(self, dag_id: str | None) -> bool:
        return bool(await self.rows("SELECT 1 FROM runs WHERE dag_id = ? LIMIT 1 OFFSET ?", dag_id, pages.COUNT_LIMIT))
