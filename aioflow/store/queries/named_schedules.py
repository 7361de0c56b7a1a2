"""The schedules that `set_schedule` has stored."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from aioflow.model.schedules.named import Timing
from aioflow.model.values.json_text import dumps, loads
from aioflow.store.database import Query, Row, marks, storable
from aioflow.store.pages import Page, Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.scans import NAMED, Scan, Walk
from aioflow.store.schema import NAMED_SCHEDULES, NEVER


class Spec(NamedTuple):
    """What the caller gave. It is stored as a list, in this order."""

    schedule: str | float
    timezone: str
    conf: str
    labels: dict[str, str]
    catchup: bool
    paused: bool

    @property
    def timing(self) -> Timing:
        return Timing(self.schedule, self.timezone)


class _Stored(NamedTuple):
    name: str
    dag_id: str
    spec: str
    last_tick: float
    next_at: float
    active: str


class NamedSchedule(NamedTuple):
    name: str
    dag_id: str
    spec: Spec
    last_tick: float
    """Runs are owed only for later ticks. At first it is the time of the call."""
    next_at: float
    """When to look at it again."""
    active: Sequence[int] = ()
    """The keys of its runs that had not ended at the last look."""

    @classmethod
    def load(cls, row: _Stored) -> Self:
        return cls(row.name, row.dag_id, Spec(*loads(row.spec)), row.last_tick, row.next_at, loads(row.active))

    def row(self) -> Row:
        return self.name, self.dag_id, dumps(list(self.spec)), self.last_tick, self.next_at, dumps(list(self.active))


class NamedScheduleQueries(Queries):
    async def find(self, name: str) -> NamedSchedule | None:
        return next(iter(await self._load("WHERE name = ?", storable(name), urgent=True)), None)

    async def earliest(self, dag_id: str, limit: int) -> list[NamedSchedule]:
        clauses = f"WHERE dag_id = ? AND next_at < {NEVER} ORDER BY next_at LIMIT ?"
        return await self._load(clauses, dag_id, limit, urgent=True)

    async def first_times(self) -> dict[str, float]:
        """By DAG. It goes by the DAGs, since there may be a million schedules."""
        first = "SELECT min(next_at) FROM named_schedules AS named WHERE named.dag_id = dags.dag_id"
        found = await self.pairs(f"SELECT dag_id, ({first}) FROM dags", urgent=True)
        return {dag_id: time for dag_id, time in found.items() if time is not None}

    async def unfinished(self, keys: Sequence[int]) -> set[int]:
        sql = f"SELECT key, state FROM runs WHERE key IN ({marks(keys)})"
        states = await self.pairs(sql, *keys, urgent=True) if keys else {}
        return {key for key, state in states.items() if state in ("queued", "running")}

    async def page(
        self, dag_id: str | None, name: str | None, search: str, scan: str | None, limit: int, offset: int
    ) -> Page[NamedSchedule]:
        indexed, test = Where(), Where()
        indexed.add("dag_id = ?", dag_id)
        indexed.add("name = ?", name)
        for word in search.split():
            # The stores lower only ASCII letters.
            test.contains("lower(name)", word.lower(), storable(word).encode().lower().decode())
        if scan is None:
            indexed.add_all(test)
            page = await self.select_page(_Stored, NAMED_SCHEDULES, indexed, "name", limit, offset)
            return page.holding(list(map(NamedSchedule.load, page.items)))
        if scan == NAMED:
            indexed.add("name >= ? AND name < ?", search, f"{search}\U0010ffff")
        walk = Walk("named_schedules", indexed, {"name": str})
        scanning = Scan(self, walk, scan, "named_schedules", "name = walked.name_")
        rows = await scanning.page(", ".join(_Stored._fields), test, limit, offset)
        stored = map(_Stored._make, rows.items)
        return rows.holding([NamedSchedule.load(row._replace(spec=self.codec.unseal(row.spec))) for row in stored])

    @staticmethod
    def look_at(name: str, now: float) -> Query:
        return f"UPDATE named_schedules SET next_at = ? WHERE name = ? AND next_at < {NEVER}", (now, name)

    async def _load(self, clauses: str, *parameters: object, urgent: bool = False) -> list[NamedSchedule]:
        rows = await self.select(_Stored, NAMED_SCHEDULES, clauses, *parameters, urgent=urgent)
        return list(map(NamedSchedule.load, rows))
