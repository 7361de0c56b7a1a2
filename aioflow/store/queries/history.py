"""What a run's tasks have done: their states, tries and XComs. It needs none of the DAGs' code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aioflow.core.records import MAPPED
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import FINISHED, TaskState
from aioflow.model.support.names import call_path, root_of, split_iteration
from aioflow.secrets.masking import mask
from aioflow.store.database import marks
from aioflow.store.histories import History, history_of
from aioflow.store.pages import Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.dags import RUN_VERSION, DagQueries
from aioflow.store.records import TaskInfo, moment_if
from aioflow.store.rows import CALL, TASK_COLUMNS, TaskRow
from aioflow.store.schema import XCOM_COLUMNS
from aioflow.store.structure import IN_GRAPH, any_iteration, ids_in_run, left_out, loop_of, version_ran


class XComRow(NamedTuple):
    task_id: str
    map_index: int
    state: str
    texts: dict[str, str]
    """The encoded values, by key."""


class HistoryQueries(Queries):
    def __init__(self, dags: DagQueries) -> None:
        super().__init__(dags.database, dags.codec)
        self._dags = dags

    async def tasks(self, key: int, dag_id: str) -> list[TaskInfo]:
        """Every instance of a run in the DAG's order, with those that have no row yet. Steps follow their task."""
        runs, rows = await self.database.read(
            [
                (f"SELECT {RUN_VERSION}, logical_date, extra FROM runs WHERE key = ?", (key,)),
                (f"SELECT {TASK_COLUMNS} FROM tasks WHERE run = ? ORDER BY task_id, map_index", (key,)),
            ]
        )
        if not runs:
            return []
        [(state, started_at, version, logical_date, extra)] = runs
        structure = await self._dags.structure_or_empty(dag_id, version_ran(state, started_at, version))
        live, codec, tasks = state not in FINISHED, self.codec, list(map(TaskRow._make, rows))
        ids = ids_in_run(structure, ((row.task_id, row.state) for row in tasks))
        by_task: dict[str, dict[int, TaskRow]] = {task_id: {} for task_id in ids}
        steps: dict[tuple[str, int], list[TaskInfo]] = {}
        for row in sorted([row for row in tasks if row.extra.startswith(CALL)], key=lambda row: call_path(row.task_id)):
            steps.setdefault(root_of(row.task_id), []).append(codec.task_info(row))
        for row in tasks:
            if not row.extra.startswith(CALL):
                by_task.setdefault(row.task_id, {})[row.map_index] = row
        absent = left_out(structure, logical_date, codec.run_facts(extra)) if live else set()
        found: list[TaskInfo] = []
        for task_id, instances in by_task.items():
            own = instances.pop(-1, None)
            if own is None:
                found += [TaskInfo(task_id, -1, None)] if live and ids.get(task_id) not in absent else []
            elif own.state != MAPPED:
                found.append(codec.task_info(own))
            elif live:
                for index in range(codec.mapped_length(own.extra)):
                    made = instances.pop(index, None)
                    found.append(TaskInfo(task_id, index, None) if made is None else codec.task_info(made))
            found += [codec.task_info(row) for row in instances.values() if row.state]
        if steps:
            return [each for task in found for each in (task, *steps.get((task.task_id, task.map_index), ()))]
        return found

    async def latest(self, key: int, dag_id: str, task_id: str) -> str:
        """For the declared id of a task in a loop, that of its latest iteration. Any other id stays as it is."""
        structure = await self._dags.structure_of(key, dag_id)
        if loop_of(structure, task_id) is None:
            return task_id
        states = await self.pairs("SELECT task_id, state FROM tasks WHERE run = ? AND map_index = -1", key)
        return [name for name, declared in ids_in_run(structure, states.items()).items() if declared == task_id][-1]

    async def renamed(self, key: int, task_id: str) -> str | None:
        """The id that a repair under later code gave to a task of the run's own graph, if one did."""
        facts = self.codec.run_facts(await self.value("SELECT extra FROM runs WHERE key = ?", key) or "")
        return next((new for new, old in facts.version_ids.items() if old == task_id), None)

    async def tries(self, key: int, task_id: str, map_index: int) -> list[TaskInfo]:
        """The earlier tries, then the current one."""
        where, instance = "WHERE run = ? AND task_id = ? AND map_index = ?", (key, task_id, map_index)
        earlier, current = await self.database.read(
            [
                (f"SELECT state, try_number, started_at, ended_at, error FROM tries {where} ORDER BY 2", instance),
                (f"SELECT {TASK_COLUMNS} FROM tasks {where}", instance),
            ]
        )
        found = {
            number: TaskInfo(
                task_id, map_index, TaskState(state), number, moment_if(began), moment_if(ended), mask(why)
            )
            for state, number, began, ended, why in earlier
        }
        for row in map(TaskRow._make, current):
            if row.try_number:
                found.setdefault(row.try_number, self.codec.task_info(row))
        return list(found.values())

    async def xcoms(self, key: int, task_id: str | None = None, map_index: int | None = None) -> list[XComRow]:
        where = Where()
        where.add("run = ?", key)
        where.add("task_id = ?", task_id)
        where.add("map_index = ?", map_index)
        return await self._xcoms(f"{where.sql} ORDER BY task_id, map_index", *where.values)

    async def looped_xcoms(self, key: int, task_id: str) -> list[XComRow]:
        """Of each instance in every iteration of a task, in order."""
        condition, prefix = any_iteration(task_id)
        rows = await self._xcoms(f"WHERE run = ? AND {condition}", key, prefix)
        return sorted(rows, key=lambda row: (split_iteration(row.task_id), row.map_index))

    async def _xcoms(self, clauses: str, *parameters: Any) -> list[XComRow]:
        sql = f"SELECT task_id, map_index, state, {XCOM_COLUMNS} FROM tasks {clauses}"
        rows, texts = await self.rows(sql, *parameters), self.codec.xcoms
        return [XComRow(task_id, index, state, await texts(*xcoms)) for task_id, index, state, *xcoms in rows]

    # What tasks ask about other runs.

    async def external_state(
        self,
        dag_id: str,
        run_id: str | None = None,
        logical_date: float | None = None,
        task_ids: Sequence[str] | None = None,
        schedule: str = "",
    ) -> dict[str, Any] | None:
        """`tasks` has a task id, a number of its instances, and the state that those share."""
        named = _runs_named(dag_id, run_id, logical_date, False, await self._if_any(dag_id, schedule))
        key = f"SELECT max(key) FROM runs WHERE {named.condition}"
        only = "" if task_ids is None else f"AND task_id IN ({marks(task_ids) or 'NULL'})"
        runs, rows = await self.database.read(
            [
                (f"SELECT run_id, state FROM runs WHERE key = ({key})", named.values),
                (
                    f"SELECT task_id, count(*), state, max(CASE WHEN state = '{MAPPED}' THEN extra ELSE '' END) "
                    f"FROM tasks WHERE run = ({key}) AND {IN_GRAPH} {only} "
                    "GROUP BY task_id, state ORDER BY task_id, state",
                    (*named.values, *(task_ids or ())),
                ),
            ],
            urgent=True,
        )
        if not runs:
            return None
        tasks: list[list[Any]] = [
            [task_id, count, state or None] for task_id, count, state, _ in rows if state != MAPPED
        ]
        unmade = {task_id: self.codec.mapped_length(extra) for task_id, _, _, extra in rows if extra}
        for task_id, count, state in tasks:
            if task_id in unmade and state != "removed":
                unmade[task_id] -= count
        tasks += [[task_id, count, None] for task_id, count in unmade.items() if count > 0]
        [(run_id, run_state)] = runs
        return {"run_id": run_id, "state": run_state, "tasks": tasks}

    async def _if_any(self, dag_id: str, schedule: str) -> str:
        """In a DAG where its named schedule has no runs, a run sees those that have none."""
        if not schedule:
            return ""
        runs = history_of(dag_id, schedule)
        sql = f"SELECT 1 FROM runs WHERE {runs.condition} LIMIT 1"
        return schedule if await self.value(sql, *runs.values, urgent=True) else ""

    async def previous_run(
        self, dag_id: str, before: float, state: str | None = None, schedule: str = ""
    ) -> dict[str, Any] | None:
        names = ("run_id", "logical_date", "interval_start", "interval_end", "started_at", "ended_at", "state")
        condition, values = history_of(dag_id, await self._if_any(dag_id, schedule))
        rows = await self.rows(
            f"SELECT {', '.join(names)} FROM runs WHERE {condition} AND logical_date < ? AND ? IN ('', state) "
            f"ORDER BY logical_date DESC LIMIT 1",
            *(*values, float(before), str(state or "")),
            urgent=True,
        )
        return dict(zip(names, rows[0], strict=True)) if rows else None

    async def xcom(
        self,
        dag_id: str,
        task_id: str | None,
        key: str = RETURN_VALUE,
        map_index: int = -1,
        logical_date: float | None = None,
        run_id: str | None = None,
        include_prior_dates: bool = False,
        schedule: str = "",
    ) -> str | None:
        runs = _runs_named(dag_id, run_id, logical_date, include_prior_dates, await self._if_any(dag_id, schedule))
        column = "result" if key == RETURN_VALUE else "xcom"
        looped, prefix = any_iteration(task_id or "")
        offset = 0
        while rows := await self.rows(
            f"SELECT {XCOM_COLUMNS} FROM runs JOIN tasks ON tasks.run = runs.key WHERE {runs.condition} "
            f"AND (? IN ('', task_id) OR {looped}) AND map_index = ? AND {column} != '' "
            f"AND (task_id = ? OR {IN_GRAPH}) "
            f"ORDER BY logical_date DESC, runs.key DESC, tasks.ended_at DESC, length(task_id) DESC, task_id DESC "
            "LIMIT 50 OFFSET ?",
            *(*runs.values, task_id or "", prefix, map_index, task_id or "", offset),
        ):
            for row in rows:
                if (text := (await self.codec.xcoms(*row)).get(key)) is not None:
                    return text
            offset += len(rows)
        return None

    async def mapped_xcoms(
        self,
        dag_id: str,
        task_id: str,
        key: str,
        logical_date: float | None = None,
        run_id: str | None = None,
        include_prior_dates: bool = False,
        schedule: str = "",
    ) -> list[str]:
        """In order of index, from the latest of the chosen runs in which an instance stored any XCom of that kind."""
        runs = _runs_named(dag_id, run_id, logical_date, include_prior_dates, await self._if_any(dag_id, schedule))
        column = "result" if key == RETURN_VALUE else "xcom"
        run = await self.value(
            f"SELECT key FROM runs WHERE {runs.condition} AND EXISTS (SELECT 1 FROM tasks WHERE "
            f"tasks.run = runs.key AND task_id = ? AND map_index >= 0 AND {column} != '') "
            f"ORDER BY logical_date DESC, runs.key DESC LIMIT 1",
            *(*runs.values, task_id),
        )
        return [] if run is None else [row.texts[key] for row in await self.xcoms(run, task_id) if key in row.texts]


def _runs_named(
    dag_id: str, run_id: str | None, logical_date: float | None, or_earlier: bool, schedule: str
) -> History:
    """An id names any of the DAG's runs. A date names only those of one history, since many schedules share it."""
    if run_id is not None:
        return History("dag_id = ? AND run_id = ?", (dag_id, run_id))
    runs = history_of(dag_id, schedule)
    condition = f"{runs.condition} AND logical_date {'<=' if or_earlier else '='} ?"
    return History(condition, (*runs.values, float(logical_date or 0)))
