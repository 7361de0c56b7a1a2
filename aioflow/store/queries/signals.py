"""Signals, and sensors' claims on them. `engine/waits/signals.py` has the rules."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.model.support.names import split_iteration
from aioflow.store.database import Query, marks
from aioflow.store.queries.base import Queries
from aioflow.store.signal_names import ENCRYPTED_RANGE
from aioflow.store.structure import any_iteration

_INSTANCE = "run = ? AND task_id = ? AND map_index = ?"
_LOOK = (
    "SELECT claim.first, name, seq, last_run, sent_at, payload FROM (SELECT coalesce(min(first), 0) AS first "
    f"FROM signal_claims WHERE {_INSTANCE} AND name IN ({{0}})) AS claim "
    "LEFT JOIN signals ON name IN ({0}) AND seq = CASE WHEN claim.first > 0 "
    "THEN (SELECT min(seq) FROM signals WHERE name IN ({0}) AND seq >= claim.first) "
    "ELSE (SELECT max(seq) FROM signals WHERE name IN ({0})) END"
)
_EARLIEST_CLAIM = (
    "SELECT last_run, last_seq FROM signal_claims WHERE name = ? AND dag_id = ? AND sensor = ? AND first <= ? "
    "AND first > (SELECT coalesce(max(seq), 0) FROM signals WHERE name = ? AND seq < ?) "
    "ORDER BY first, last_run, last_seq LIMIT 1"
)


class Send(NamedTuple):
    stored_name: str
    seq: int
    last_run: int
    sent_at: float
    payload: str


class Claim(NamedTuple):
    last_run: int
    last_seq: int


class Uses(NamedTuple):
    claims: list[Claim]
    """Each sensor's earliest on the send."""
    iteration_start: int
    """The seq at which the gate began the next iteration, or 0."""


class SignalQueries(Queries):
    async def load_name_forms(self) -> None:
        """While no name is encrypted, nothing needs to look for that form."""
        sql = (
            "SELECT 1 WHERE EXISTS (SELECT 1 FROM signals WHERE name > ? AND name < ?) "
            "OR EXISTS (SELECT 1 FROM signal_claims WHERE name > ? AND name < ?)"
        )
        self.codec.signal_names.any_encrypted = bool(await self.value(sql, *ENCRYPTED_RANGE * 2, urgent=True))

    async def sensors(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for dag_id, sensor in await self.rows("SELECT dag_id, sensor FROM signal_sensors", urgent=True):
            found.setdefault(dag_id, set()).add(sensor)
        return found

    async def look(self, task: LiveTask, name: str) -> tuple[bool, Send | None]:
        """Whether the instance has a claim, and the send that answers it. Without a claim, the latest send."""
        forms = self.codec.signal_names.forms(name)
        [(claimed, *send, payload)] = await self.rows(
            _LOOK.format(marks(forms)), task.run.key, task.task_id, task.index, *forms * 4, urgent=True
        )
        return bool(claimed), None if payload is None else Send._make((*send, self.codec.unseal(payload)))

    async def uses(self, send: Send, run: LiveRun, sensors: Sequence[str], gate: str) -> Uses | None:
        """None if the send has just been pruned, along with its claims."""
        name, seq = send.stored_name, send.seq
        *claims, starts, kept = await self.database.read(
            [
                *((_EARLIEST_CLAIM, (name, run.dag_id, sensor, seq, name, seq)) for sensor in sensors),
                (f"SELECT seq FROM iteration_starts WHERE {_INSTANCE}", (run.key, gate, -1)),
                ("SELECT 1 FROM signals WHERE name = ? AND seq = ?", (name, seq)),
            ],
            urgent=True,
        )
        return Uses(list(map(Claim._make, chain(*claims))), starts[0][0] if starts else 0) if kept else None

    async def used_before_upgrade(self, send: Send, name: str, task: LiveTask) -> bool:
        """Judged by the sensor's successes since the send, less those that are known to have had another name."""
        run, sensor = task.run, split_iteration(task.task_id)[0]
        looped, prefix = any_iteration(sensor)
        return bool(
            await self.value(
                "SELECT 1 FROM runs JOIN tasks ON tasks.run = runs.key WHERE dag_id = ? AND key <= ? "
                f"AND (task_id = ? OR {looped}) AND tasks.state = 'success' AND tasks.ended_at >= ? "
                "AND ((key < ? AND tasks.ended_at <= ?) OR (key = ? AND task_id != ?)) "
                """AND (tasks.extra NOT LIKE '%"rendered"%' OR replace(tasks.extra, ?, '') != tasks.extra) LIMIT 1""",
                *(run.dag_id, send.last_run, sensor, prefix, send.sent_at, run.key, run.started_at, run.key),
                *(task.task_id, json.dumps(name)),
            )
        )

    @staticmethod
    def drop_claims(task: LiveTask) -> Query:
        return f"DELETE FROM signal_claims WHERE {_INSTANCE}", (task.run.key, task.task_id, task.index)

    @staticmethod
    def drop_unanswered_claims(task: LiveTask) -> Query:
        answered = "SELECT 1 FROM signals WHERE signals.name = signal_claims.name AND seq >= signal_claims.first"
        sql = f"DELETE FROM signal_claims WHERE {_INSTANCE} AND NOT EXISTS ({answered})"
        return sql, (task.run.key, task.task_id, task.index)

    @staticmethod
    def rename(old: str, new: str) -> list[Query]:
        return [(f"UPDATE {table} SET name = ? WHERE name = ?", (new, old)) for table in ("signals", "signal_claims")]
