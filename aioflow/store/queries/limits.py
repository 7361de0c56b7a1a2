"""What limits remember across a restart: recent starts, rests, runs' lanes and absorbed triggers."""

from collections.abc import Sequence
from typing import NamedTuple

from aioflow.store.database import Query, Row, marks
from aioflow.store.queries.base import Queries
from aioflow.store.queries.runs import ExistingRun
from aioflow.store.schema import IN_LANE, LIMIT_MARKS

START, PENDING, REST = "start", "pending", "rest"


class Mark(NamedTuple):
    seq: int
    name: str
    digest: str
    kind: str
    """`PENDING` is a start whose code had yet to begin."""
    at: float
    until: float


class LimitQueries(Queries):
    async def marks(self) -> list[Mark]:
        return await self.select(Mark, LIMIT_MARKS, "ORDER BY at", urgent=True)

    @staticmethod
    def drop_marks(before: float) -> Query:
        return f"DELETE FROM limit_marks WHERE until <= ? AND kind != '{PENDING}'", (before,)

    @staticmethod
    def drop_rests(name: str, digest: str, last_seq: int) -> Query:
        sql = f"DELETE FROM limit_marks WHERE name = ? AND digest = ? AND kind = '{REST}' AND seq <= ?"
        return sql, (name, digest, last_seq)

    async def runs(self, after: int, limit: int) -> list[Row]:
        """The key, DAG, lane, state, `wake_at`, type and schedule of runs that hold limits or wait for them."""
        sql = "SELECT key, dag_id, lane, state, wake_at, run_type, schedule FROM runs WHERE lane > ''"
        return await self.rows(f"{sql} AND key > ? ORDER BY key LIMIT ?", after, limit, urgent=True)

    @staticmethod
    def drop_lane(key: int) -> Query:
        return "UPDATE runs SET lane = '' WHERE key = ?", (key,)

    async def first_waiting(self, dag_id: str) -> list[Row]:
        """The id and `run_after` of the DAG's oldest run that waits for a limit, if any does."""
        sql = "SELECT run_id, run_after FROM runs WHERE dag_id = ? AND state = 'queued' AND wake_at >= 0"
        # A range, for the reason given in `in_line`.
        sql += " AND wake_at BETWEEN ? AND ? ORDER BY wake_at, key LIMIT 1"
        return await self.rows(sql, dag_id, IN_LANE, IN_LANE, urgent=True)

    async def maybe_unchecked(self, dag_id: str) -> list[int]:
        """The keys of the queued runs that have no lane and may have been made without their DAG, oldest first."""
        sql = "SELECT key FROM runs WHERE dag_id = ? AND state = 'queued' AND wake_at >= 0 AND wake_at < ?"
        # Facts that hold a secret are encrypted.
        sql += " AND lane = '' AND (extra LIKE ? OR extra LIKE ?)"
        return sorted(key for (key,) in await self.rows(sql, dag_id, IN_LANE, '%"unchecked"%', "!%", urgent=True))

    async def dags_with_absorbed(self) -> list[str]:
        its = "SELECT 1 FROM absorbed_triggers AS asked WHERE asked.dag_id = dags.dag_id"
        return [dag_id for (dag_id,) in await self.rows(f"SELECT dag_id FROM dags WHERE EXISTS ({its})", urgent=True)]

    async def absorbed(self, dag_id: str, run_ids: Sequence[str]) -> dict[str, ExistingRun]:
        """By a trigger's id: the run that took it in, with that trigger's own `conf` and date."""
        sql = (
            "SELECT asked.run_id, run, runs.run_id, asked.conf, asked.logical_date FROM absorbed_triggers AS asked "
            f"JOIN runs ON runs.key = run WHERE asked.dag_id = ? AND asked.run_id IN ({marks(run_ids)})"
        )
        return {
            asked: ExistingRun(key, run_id, self.codec.unseal(conf), date)
            for asked, key, run_id, conf, date in await self.rows(sql, dag_id, *run_ids, urgent=True)
        }

    @staticmethod
    def replace_run_after(key: int, run_after: float) -> Query:
        return "UPDATE runs SET run_after = ? WHERE key = ?", (run_after, key)
