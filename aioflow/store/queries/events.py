"""Stored events, a row for each commit, and the positions of named subscriptions among them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter, not_
from typing import NamedTuple

from aioflow.core.records import EventRow
from aioflow.store.database import Execute, Query, Row, delete
from aioflow.store.queries.base import Queries
from aioflow.store.schema import SUBSCRIPTIONS

# About how many events one read gives.
SLICE = 1000
# Places in an `EventRow`, which is a plain tuple for speed.
DAG_ID, RUN_ID, TASK_ID, MAP_INDEX, TRY_NUMBER, STATE, REASON = range(7)
state_of, _task_of = itemgetter(STATE), itemgetter(TASK_ID)


def of_runs(rows: Sequence[EventRow]) -> Iterator[EventRow]:
    """Those that are about a run itself. Every event passes here, so the search is done in C."""
    return compress(rows, map(not_, map(_task_of, rows)))


class Commit(NamedTuple):
    last_seq: int
    at: float
    rows: Sequence[EventRow]

    @property
    def follows(self) -> int:
        """The seq of the event before its first."""
        return self.last_seq - len(self.rows)


def commits_after(seq: int) -> Query:
    """At least one commit, and about a slice of events."""
    first = "SELECT min(last_seq) FROM events WHERE last_seq > ?"
    chosen = f"last_seq > ? AND last_seq <= ({first}) + {SLICE}"
    return f"SELECT last_seq, at, events FROM events WHERE {chosen} ORDER BY last_seq", (seq, seq)


def as_commits(rows: Iterable[Row]) -> list[Commit]:
    return [Commit(last_seq, at, json.loads(text)) for last_seq, at, text in rows]


class EventQueries(Queries):
    async def after(self, seq: int) -> list[Commit]:
        [rows] = await self.database.read([commits_after(seq)])
        return as_commits(rows)

    async def range(self) -> tuple[int, int]:
        """The last seq of the first commit that is kept, and that of the last."""
        [(first, last)] = await self.rows(
            "SELECT (SELECT min(last_seq) FROM events), (SELECT max(last_seq) FROM events)"
        )
        return first or 0, last or 0

    async def positions(self) -> dict[str, int]:
        return await self.pairs("SELECT name, seq FROM subscriptions ORDER BY name")

    async def position(self, name: str) -> int | None:
        seq: int | None = await self.value("SELECT seq FROM subscriptions WHERE name = ?", name, urgent=True)
        return seq

    @staticmethod
    def subscribe_if_new(name: str, seq: int) -> Execute:
        return Execute("INSERT INTO subscriptions VALUES (?, ?) ON CONFLICT DO NOTHING", [(name, seq)])

    @staticmethod
    def advance(name: str, seq: int) -> Execute:
        # A store that has lost events must not be told that their numbers are handled.
        known = "? <= (SELECT max(last_seq) FROM events)"
        return Execute(
            f"UPDATE subscriptions SET seq = ? WHERE name = ? AND seq < ? AND {known}", [(seq, name, seq, seq)]
        )

    @staticmethod
    def unsubscribe(name: str) -> Execute:
        return delete(SUBSCRIPTIONS, [(name,)])
