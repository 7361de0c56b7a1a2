"""What may need a person: recent failures, and late, held and asking runs. And how much work was done when."""

from typing import NamedTuple

from aioflow.model.runtime.waits import INPUT
from aioflow.store import pages
from aioflow.store.database import Query, Row
from aioflow.store.pages import Where
from aioflow.store.queries import scans
from aioflow.store.queries.base import Queries, distinct
from aioflow.store.queries.runs import held_count
from aioflow.store.rows import TASK_COLUMNS
from aioflow.store.structure import IN_GRAPH

# About how many rows of each kind are read, however many there are.
MOST = 1000
_DAGS_AT_ONCE = 250
_FAILED = "FROM runs WHERE state = 'failed' AND runs.dag_id = {} AND ended_at >= ?"


class Finding(NamedTuple):
    """One or more pieces of work that have the same trouble, and the first of them."""

    cause: str
    dag_id: str
    run_id: str | None
    task_id: str | None
    since: float
    amount: int = 1
    more: bool = False
    """Whether there may be others like it that were not read."""


class Activity(NamedTuple):
    step: int
    tasks_succeeded: int
    tasks_failed: int
    runs_succeeded: int
    runs_failed: int
    longest_wait: float
    waiting_since: float
    """When the oldest task that was waiting had begun to, or 0."""


class AttentionQueries(Queries):
    async def failures(self, since: float) -> list[Finding]:
        """Each DAG's latest, so that a flood in one hides nothing in another."""
        failing = f"SELECT dag_id FROM dags WHERE (SELECT max(ended_at) {_FAILED.format('dags.dag_id')}) > 0"
        dag_ids = [dag_id for (dag_id,) in await self.rows(failing, since)]
        share = max(MOST // (len(dag_ids) or 1), 2)
        latest = (
            f"SELECT dag_id, run_id, ended_at, extra {_FAILED.format('?')} ORDER BY ended_at DESC LIMIT {share + 1}"
        )
        by_dag: dict[str, list[Row]] = {}
        for first in range(0, len(dag_ids), _DAGS_AT_ONCE):
            some = dag_ids[first : first + _DAGS_AT_ONCE]
            sql = " UNION ALL ".join([f"SELECT * FROM ({latest}) AS latest"] * len(some))
            for row in await self.rows(sql, *(value for dag_id in some for value in (dag_id, since))):
                by_dag.setdefault(row[0], []).append(row)
        return [
            Finding(facts.reason or facts.failure, dag_id, run_id, None, ended_at, more=len(rows) > share)
            for rows in by_dag.values()
            for dag_id, run_id, ended_at, extra in sorted(rows, key=lambda row: -row[2])[:share]
            for facts in [self.codec.run_facts(extra)]
        ]

    async def failures_in_running_runs(self, since: float) -> list[Finding]:
        """One failed task of each. Such a run may wait for days before it ends, and fails."""
        running = "dag_id IN (SELECT dag_id FROM dags) AND state = 'running' AND wake_at >= 0"
        keys, where = f"SELECT key FROM runs WHERE {running} ORDER BY dag_id, state, wake_at, key", Where()
        where.add("state = 'failed'")
        if few := await scans.narrowest(self, [(keys, ())]):
            where.add(f"run {few[0]}")
        failed = f"SELECT * FROM tasks {where.sql} ORDER BY run DESC LIMIT {scans.SLICE}"
        rows = await self.rows(
            f"SELECT dag_id, run_id, {TASK_COLUMNS} FROM ({failed}) AS tasks CROSS JOIN runs WHERE key = tasks.run "
            f"AND runs.state || '' = 'running' AND tasks.ended_at >= ? AND {IN_GRAPH} LIMIT {MOST + 1}",
            since,
        )
        found: dict[tuple[str, str], Finding] = {}
        for dag_id, run_id, *row in rows:
            if (dag_id, run_id) not in found:
                task = self.codec.task_info(row)
                if task.ended_at and task.notes.keys().isdisjoint(("marked_at", "stopped")):
                    about = dag_id, run_id, task.task_id, task.ended_at.timestamp()
                    found[dag_id, run_id] = Finding(task.error or "A task failed.", *about, more=len(rows) > MOST)
        return list(found.values())

    async def late_keys(self) -> set[int]:
        return {key for (key,) in await self.rows("SELECT run FROM late_runs", urgent=True)}

    async def late(self) -> list[Finding]:
        return await self._some(
            "SELECT what, dag_id, run_id, NULL, at FROM late_runs CROSS JOIN runs WHERE key = run "
            "AND state || '' IN ('queued', 'running') ORDER BY run"
        )

    async def asking(self) -> list[Finding]:
        """By their waits. A request that was withdrawn stays open in its own table, and those pile up."""
        # Not joins, for which PostgreSQL would read every run.
        names = ", ".join(f"(SELECT {name} FROM runs WHERE runs.key = run)" for name in ("dag_id", "run_id"))
        # An answer makes the wait due. PostgreSQL expects most to pass a test of this form, so it uses the index.
        is_open = "CASE WHEN due = 0 THEN 1 END IS NOT NULL"
        return await self._some(
            f"SELECT '', {names}, task_id, since FROM waits WHERE kind = '{INPUT}' AND {is_open} ORDER BY since"
        )

    async def held(self) -> list[Finding]:
        """For each DAG, with the reason of its first."""
        first = "SELECT run FROM held_runs WHERE held_runs.dag_id = holding.dag_id ORDER BY dag_id, run LIMIT 1"
        firsts = self.database.in_few.format(f"SELECT ({first}) FROM {distinct('held_runs', 'dag_id')} AS holding")
        rows = await self.rows(
            f"SELECT dag_id, run_id, extra, {held_count('runs.dag_id')} FROM runs WHERE key {firsts}"
        )
        return [
            Finding(facts.held, dag_id, run_id, None, facts.held_since, amount, amount == pages.COUNT_LIMIT)
            for dag_id, run_id, extra, amount in rows
            for facts in [self.codec.run_facts(extra)]
        ]

    async def _some(self, sql: str) -> list[Finding]:
        rows = await self.rows(f"{sql} LIMIT {MOST + 1}")
        return [Finding._make((*row, 1, len(rows) > MOST)) for row in rows[:MOST]]

    @staticmethod
    def add_activity(row: Row) -> Query:
        """Two leaders may each have had a part of one minute."""
        sums = ", ".join(f"{name} = activity.{name} + excluded.{name}" for name in Activity._fields[1:5])
        return f"INSERT INTO activity VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (at) DO UPDATE SET {sums}", row

    async def activity(self, first: int, step: int) -> list[Activity]:
        """From the second `first` on, summed by the number of whole `step`s since then."""
        sums = ", ".join(f"CAST(sum({name}) AS BIGINT)" for name in Activity._fields[1:5])
        rows = await self.rows(
            f"SELECT (at - {first:d}) / {step:d}, {sums}, max(longest_wait), "
            "coalesce(min(nullif(waiting_since, 0)), 0) FROM activity WHERE at >= ? GROUP BY 1",
            first,
        )
        return list(map(Activity._make, rows))
