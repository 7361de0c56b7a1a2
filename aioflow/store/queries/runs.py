"""Runs as the leader needs them: which are due, and all that brings one back into memory."""

import re
from ast import literal_eval
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from aioflow.exceptions import InvalidRequest
from aioflow.store import pages
from aioflow.store.database import Execute, Query, Row, marks, storable
from aioflow.store.histories import UNNAMED, history_of, seen_from
from aioflow.store.queries.base import Queries, distinct
from aioflow.store.rows import CallbackRow, RunOutline, RunRow, StoredRun
from aioflow.store.schema import (
    AT_ONCE,
    BY_RUN,
    CALLBACKS,
    DELAYED,
    FAILED_UNDO,
    IN_MEMORY,
    LARGE_XCOMS,
    LAST_LINE,
    NEVER,
    RUNS,
    TASKS,
    WAITS,
    XCOM_COLUMNS,
)
from aioflow.store.structure import IN_GRAPH

RUN_COLUMNS = ", ".join(RUNS.columns)
_WHOLE_RUN = (
    f"SELECT {RUN_COLUMNS} FROM runs WHERE key IN",
    f"SELECT {', '.join(TASKS.columns[:-2])}, {XCOM_COLUMNS} FROM tasks WHERE run IN",
    *(f"SELECT {', '.join(table.columns)} FROM {table.name} WHERE run IN" for table in (WAITS, CALLBACKS)),
)
# With a DAG's id, the name in `meta` of when one of its runs last started.
LAST_START = "started "
_RUN_KEY = re.compile(r"""run (\S+) (['"].*['"])(?: /\S*)?$""")
# The first condition lets the database use the partial index `runs_live`.
_LIVE = "dag_id = ? AND state = ? AND wake_at >= 0"
# A renamed task's other rows are written anew from memory. A callback's stays, since the callback may be running.
_RENAMED_IN_PLACE = [
    table for table in BY_RUN if "task_id" in table.columns and table not in (TASKS, LARGE_XCOMS, WAITS, CALLBACKS)
]
_WAITERS = "SELECT run FROM waits WHERE key > '' AND key"
_KEYS_AT_ONCE = 500
# For the searches that task code makes.
MOST_RUNS = 10_000
_FILTERS = ("dag_id", "run_id", "logical_date", "state", "run_type")
_FOUND = (*_FILTERS, "interval_start", "interval_end", "started_at", "ended_at", "conf")


class RunCount(NamedTuple):
    dag_id: str
    state: str
    runs: int
    first_wake_at: float


class DueRun(NamedTuple):
    key: int
    wake_at: float


class ExistingRun(NamedTuple):
    key: int
    run_id: str
    conf: str
    logical_date: float


class QueuedAlarm(NamedTuple):
    run: int
    at: float
    run_state: str | None
    wake_at: float | None

    @property
    def is_needed(self) -> bool:
        """Whether nothing else would bring its run into memory."""
        return self.run_state == "queued" or (self.wake_at or 0) > NEVER


class RunQueries(Queries):
    async def find(self, dag_id: str, run_id: str, urgent: bool = False) -> RunRow | None:
        sql = f"SELECT {RUN_COLUMNS} FROM runs WHERE dag_id = ? AND run_id = ?"
        return next(map(RunRow._make, await self.rows(sql, dag_id, run_id, urgent=urgent)), None)

    async def exists(self, key: int) -> bool:
        return bool(await self.value("SELECT 1 FROM runs WHERE key = ?", key))

    async def state(self, key: int) -> str | None:
        state: str | None = await self.value("SELECT state FROM runs WHERE key = ?", key)
        return state

    async def count(self, **filters: Any) -> int:
        where, values = _where(**filters)
        return int(await self.value(f"SELECT count(*) FROM runs WHERE {where}", *values))

    async def search(self, **filters: Any) -> list[dict[str, Any]]:
        where, values = _where(**filters)
        sql = f"SELECT {', '.join(_FOUND)} FROM runs WHERE {where} ORDER BY logical_date, key LIMIT {MOST_RUNS + 1}"
        rows = await self.rows(sql, *values)
        if len(rows) > MOST_RUNS:
            raise InvalidRequest(f"Over {MOST_RUNS:,} runs match. Narrow the search by date or state.")
        return [dict(zip(_FOUND, (*row, self.codec.unseal(conf)), strict=True)) for *row, conf in rows]

    async def held_counts(self) -> dict[str, int]:
        """By DAG, each up to `COUNT_LIMIT`."""
        sql = f"SELECT dag_id, {held_count('holding.dag_id')} FROM {distinct('held_runs', 'dag_id')} AS holding"
        return await self.pairs(f"{sql} ORDER BY dag_id", urgent=True)

    async def failed_undos(self, limit: int) -> list[Row]:
        """The ids of the DAG, the run and the undo, and when that failed."""
        first = f"SELECT run, task_id, ended_at AS failed_at FROM tasks WHERE {FAILED_UNDO} ORDER BY 1, 2 LIMIT ?"
        sql = f"SELECT dag_id, run_id, task_id, failed_at FROM ({first}) AS undos JOIN runs ON runs.key = run"
        return await self.rows(f"{sql} ORDER BY 1, 2, 3", limit, urgent=True)

    async def on_old_code(self, dag_id: str) -> list[int]:
        """The keys of the running runs whose graph is not the one that was last loaded, or that are held."""
        loaded = "SELECT substr(version, 1, 16) FROM dags WHERE dag_id = ?"
        sql = f"SELECT key FROM runs WHERE {_LIVE} AND (version != ({loaded}) OR key IN (SELECT run FROM held_runs))"
        return [key for (key,) in await self.rows(sql, dag_id, "running", dag_id)]

    async def with_ids(self, dag_id: str, run_ids: Sequence[str]) -> list[ExistingRun]:
        where = f"WHERE dag_id = ? AND run_id IN ({marks(run_ids)})"
        return await self.select(ExistingRun, RUNS, where, dag_id, *run_ids, urgent=True)

    async def id_on(self, dag_id: str, logical_date: float) -> str | None:
        """Of the first run that has this logical date."""
        sql = "SELECT run_id FROM runs WHERE dag_id = ? AND logical_date BETWEEN ? AND ? "
        sql += f"AND {UNNAMED} ORDER BY key LIMIT 1"
        found: str | None = await self.value(sql, dag_id, logical_date - 5e-7, logical_date + 5e-7, urgent=True)
        return found

    async def preceding(
        self, dag_id: str, logical_date: float, key: int, except_type: str, schedule: str = ""
    ) -> RunOutline | None:
        """A run that is not due yet comes before no other."""
        condition, values = history_of(dag_id, schedule)
        sql = (
            f"SELECT {', '.join(RunOutline._fields)} FROM runs WHERE {condition} AND logical_date <= ? "
            f"AND (logical_date < ? OR key < ?) AND run_type != ? AND wake_at != {DELAYED} "
            f"ORDER BY logical_date DESC, key DESC LIMIT 1"
        )
        rows = await self.rows(sql, *values, logical_date, logical_date, key, except_type, urgent=True)
        return next(map(RunOutline._make, rows), None)

    async def try_errors(self, key: int, task_id: str, map_index: int) -> dict[int, str]:
        sql = "SELECT try_number, error FROM tries WHERE run = ? AND task_id = ? AND map_index = ?"
        return await self.pairs(sql, key, task_id, map_index, urgent=True)

    async def live_counts(self) -> list[RunCount]:
        """Of the runs that the engine still has something to do for, apart from delayed ones."""
        sql = "SELECT dag_id, state, count(*), min(wake_at) FROM runs "
        sql += f"WHERE wake_at >= 0 AND wake_at < {DELAYED} GROUP BY dag_id, state"
        return list(map(RunCount._make, await self.rows(sql, urgent=True)))

    async def next_due(self, dag_id: str, states: Sequence[str], limit: int) -> list[DueRun]:
        """The runs outside memory that are needed first."""
        sql = f"SELECT key, wake_at FROM runs WHERE {_LIVE} AND wake_at > 0 AND wake_at < {DELAYED} "
        sql += "ORDER BY wake_at, key LIMIT ?"
        found = await self.database.read([(sql, (dag_id, state, limit)) for state in states], urgent=True)
        return sorted((DueRun(*row) for rows in found for row in rows), key=lambda run: run.wake_at)[:limit]

    async def left_in_calls(self, dag_id: str, limit: int) -> list[int]:
        """The keys of the runs that the last leader had in memory, and that have made durable calls."""
        has_calls = f"EXISTS (SELECT 1 FROM tasks WHERE run = runs.key AND NOT ({IN_GRAPH}))"
        sql = f"SELECT key FROM runs WHERE {_LIVE} AND wake_at = {AT_ONCE} AND {has_calls} LIMIT ?"
        return [key for (key,) in await self.rows(sql, dag_id, "running", limit, urgent=True)]

    async def running_keys(self, dag_id: str) -> list[int]:
        return [
            key for (key,) in await self.rows(f"SELECT key FROM runs WHERE {_LIVE}", dag_id, "running", urgent=True)
        ]

    async def overflow_lines(self) -> list[Row]:
        """The DAG and the `wake_at` of each line of runs that wait for slots in the store."""
        sql = "SELECT DISTINCT dag_id, wake_at FROM runs WHERE wake_at >= 0 AND wake_at > ? AND wake_at <= ?"
        return await self.rows(sql, NEVER, LAST_LINE, urgent=True)

    async def in_line(self, dag_id: str, wake_at: float, limit: int) -> list[int]:
        # Given `=` beside the index's own `>= 0`, SQLite would read and sort all the DAG's live runs.
        sql = f"SELECT key FROM runs WHERE {_LIVE} AND wake_at BETWEEN ? AND ? ORDER BY wake_at, key LIMIT ?"
        return [key for (key,) in await self.rows(sql, dag_id, "running", wake_at, wake_at, limit, urgent=True)]

    async def next_queued_alarms(self, limit: int) -> list[QueuedAlarm]:
        sql = "SELECT run, at, state, wake_at FROM queued_alarms LEFT JOIN runs ON runs.key = run ORDER BY at LIMIT ?"
        return list(map(QueuedAlarm._make, await self.rows(sql, limit, urgent=True)))

    async def whole(self, keys: Sequence[int]) -> list[StoredRun]:
        queries = [(f"{select} ({marks(keys)})", keys) for select in _WHOLE_RUN]
        return _by_run(*await self.database.read(queries, urgent=True))

    async def part(self, key: int, task_id: str | None, map_index: int | None) -> StoredRun | None:
        """A run with the rows of only one task, in all its iterations, or of one instance. None stands for all."""
        tasks, values = f"{_WHOLE_RUN[1]} (?)", list[Any]([key])
        if task_id is not None:
            declared = task_id.partition("@")[0]
            tasks += " AND task_id >= ? AND task_id < ? AND (task_id = ? OR task_id > ?)"
            values += declared, f"{declared}A", declared, f"{declared}@"
        if map_index is not None:
            tasks += " AND map_index IN (?,?)"
            values += -1, map_index
        runs, rows = await self.database.read([(f"{_WHOLE_RUN[0]} (?)", [key]), (tasks, values)])
        return next(iter(_by_run(runs, rows, [], [])), None)

    async def waiting_on(self, key: str, most_waits: int, most_rows: int) -> tuple[list[StoredRun], bool]:
        """The first runs that wait for a key, and whether they are whole: no more than `most_rows` are read."""
        waiters = f"(SELECT run FROM waits WHERE key = ? AND key > '' ORDER BY run LIMIT {most_waits})"
        found = await self.database.read_to_change([(f"{s} {waiters} LIMIT {most_rows}", (key,)) for s in _WHOLE_RUN])
        return _by_run(*found), max(map(len, found)) < most_rows

    async def one_waiter_of_each_dag(self) -> list[Row]:
        """Each DAG for whose code or runs a task waits, with the ids of one such task's DAG and run."""
        first = "SELECT run FROM waits WHERE waits.key > '' AND {} LIMIT 1"
        for_code = first.format("waits.key = 'dag ' || dags.dag_id")
        for_run = first.format("waits.key >= 'run ' || dags.dag_id || ' ' AND waits.key < 'run ' || dags.dag_id || '!'")
        sql = "SELECT dags.dag_id, runs.dag_id, run_id FROM dags CROSS JOIN runs "
        return await self.rows(f"{sql}WHERE runs.key = coalesce(({for_code}), ({for_run})) ORDER BY 1", urgent=True)

    async def awaited_by(self, key: int) -> tuple[str, list[RunRow]]:
        """A run's name for people, and the first of the runs that it waits for by id."""
        sql = "SELECT dag_id, run_id, waits.key FROM runs JOIN waits ON run = runs.key "
        waits = await self.rows(f"{sql}WHERE runs.key = ? AND waits.key LIKE 'run %' LIMIT 20", key)
        names = [match.groups() for *_, awaited in waits if (match := _RUN_KEY.match(awaited))]
        found = [await self.find(dag_id, literal_eval(run_id)) for dag_id, run_id in names]
        return f"run {waits[0][1]!r} of DAG {waits[0][0]!r}" if waits else "", list(filter(None, found))

    async def waiting_dags(self, keys: Sequence[str]) -> set[str]:
        found: set[str] = set()
        for first in range(0, len(keys), _KEYS_AT_ONCE):
            some = [storable(key) for key in keys[first : first + _KEYS_AT_ONCE]]
            sql = f"SELECT DISTINCT dag_id FROM runs WHERE key IN ({_WAITERS} IN ({marks(some)}))"
            found.update(dag_id for (dag_id,) in await self.rows(sql, *some, urgent=True))
        return found

    @staticmethod
    def wake_waiters(key: str) -> Query:
        sql = f"UPDATE runs SET wake_at = {AT_ONCE} WHERE wake_at > {AT_ONCE} AND key IN ({_WAITERS} = ?)"
        return sql, (storable(key),)

    @staticmethod
    def wake_abandoned(counts: Sequence[RunCount]) -> Execute:
        """Make due the runs that the last leader had in memory."""
        sql = f"UPDATE runs SET wake_at = {AT_ONCE} WHERE {_LIVE} AND wake_at <= 0"
        return Execute(sql, [(count.dag_id, count.state) for count in counts if count.first_wake_at == IN_MEMORY])

    @staticmethod
    def wake_running(dag_id: str) -> Query:
        return f"UPDATE runs SET wake_at = {AT_ONCE} WHERE {_LIVE} AND wake_at > 0", (dag_id, "running")

    @staticmethod
    def wake_held(dag_id: str) -> Query:
        held = "SELECT run FROM held_runs WHERE dag_id = ?"
        return f"UPDATE runs SET wake_at = {AT_ONCE} WHERE wake_at > {AT_ONCE} AND key IN ({held})", (dag_id,)

    @staticmethod
    def leave_to_next_leader(key: int) -> Query:
        return f"UPDATE runs SET wake_at = {IN_MEMORY} WHERE key = ? AND wake_at > 0", (key,)

    def replace_conf(self, key: int, conf: str) -> Query:
        """A run's row is otherwise written without its `conf`, once it exists."""
        return "UPDATE runs SET conf = ? WHERE key = ?", (self.codec.seal(conf), key)

    @staticmethod
    def rename_task(key: int, old: str, new: str) -> list[Query]:
        sql = "UPDATE {} SET task_id = ? WHERE run = ? AND task_id = ?"
        return [(sql.format(table.name), (new, key, old)) for table in _RENAMED_IN_PLACE]


def held_count(dag_id: str) -> str:
    """SQL that counts a DAG's held runs, up to `COUNT_LIMIT`. One deploy can hold a million."""
    held = f"SELECT 1 FROM held_runs WHERE held_runs.dag_id = {dag_id} ORDER BY run LIMIT {pages.COUNT_LIMIT}"
    return f"(SELECT count(*) FROM ({held}) AS counted)"


def _where(
    among: dict[str, list[Any]], first: float | None = None, last: float | None = None, asker: Sequence[str] = ("", "")
) -> tuple[str, list[Any]]:
    """`asker` is the DAG and the named schedule of the run that searches."""
    terms = [(f"{name} IN ({marks(among[name]) or 'NULL'})", among[name]) for name in _FILTERS if name in among]
    terms += [(f"logical_date {sign} ?", [date]) for sign, date in ((">=", first), ("<=", last)) if date is not None]
    if "run_id" not in among:
        terms.append(seen_from(*asker))
    values = [value for _, some in terms for value in some]
    if len(values) > MOST_RUNS:
        raise InvalidRequest(f"A search for runs names over {MOST_RUNS:,} ids and dates. Ask for fewer at a time.")
    return " AND ".join(term for term, _ in terms), values


def _by_run(runs: list[Row], tasks: list[Row], waits: list[Row], callbacks: list[Row]) -> list[StoredRun]:
    grouped: list[defaultdict[int, list[Row]]] = [defaultdict(list), defaultdict(list), defaultdict(list)]
    for rows, group in zip((tasks, waits, callbacks), grouped, strict=True):
        for row in rows:
            group[row[0]].append(row)
    its_tasks, its_waits, its_callbacks = grouped
    return [
        StoredRun(run, its_tasks[run.key], its_waits[run.key], list(map(CallbackRow._make, its_callbacks[run.key])))
        for run in map(RunRow._make, runs)
    ]
