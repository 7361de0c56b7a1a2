"""Listing and counting what parked tasks wait for.

A quick list takes keys from its narrowest filter's index, and then reads their rows in batches. So its work is bounded
wherever the matches lie, and neither planner is tempted to read the table.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from aioflow.model.runtime.waits import CALLS
from aioflow.store.conditions import Condition
from aioflow.store.database import Query
from aioflow.store.labels import label_keys
from aioflow.store.pages import Page, Where, check_page
from aioflow.store.queries import scans
from aioflow.store.queries.base import Queries, distinct
from aioflow.store.queries.listings import likely
from aioflow.store.queries.listings.filters import Selection, add_labels, add_words, runs_labelled
from aioflow.store.queries.scans import NAMED, Scan, Walk, narrowest

_ORDER = "ORDER BY run, task_id, map_index"
_WALKED = {"run": int, "task_id": str, "map_index": int}
_LINK = " AND ".join(f"waits.{name} = walked.{name}_" for name in _WALKED)
_JOINED = "FROM waits CROSS JOIN runs"
_KINDS = f"SELECT kind FROM {distinct('waits', 'kind')} AS kinds"


class WaitSearch(NamedTuple):
    chosen: Selection
    kind: str | None
    words: Sequence[str]
    labels: Mapping[str, str]
    conditions: Sequence[Condition]
    """On `since`, or on `run`, which is a run's key."""

    @property
    def names_runs(self) -> bool:
        return bool(self.chosen.dag_id or self.chosen.run_id or self.words)

    @property
    def is_unfiltered(self) -> bool:
        return not (self._asked().sql or self.names_runs)

    def where(self) -> Where:
        where = self._asked()
        if self.kind is None and self.chosen.task_id is None:
            # A task that awaits durable calls waits for just what they do, and they are listed themselves.
            where.add(f"kind != '{CALLS}'")
        return where

    def _asked(self) -> Where:
        """Not on bare columns where those have an index: a list in another order would have to be sorted whole."""
        where = self.chosen.of_tasks(Where(), "waits")
        where.add("kind || '' = ?", self.kind)
        for condition in self.conditions:
            condition.add_to(where, {"since": "since + 0", "run": "waits.run"})
        add_labels(where, label_keys(self.labels), "waits.run")
        return where

    def joined(self) -> Where:
        where = self.chosen.of_runs(self.where())
        where.add("runs.key = waits.run")
        add_words(where, self.words, "what", "task_id", "run_id", "dag_id")
        return where


class ListedWait(NamedTuple):
    run: int
    task_id: str
    map_index: int
    dag_id: str
    run_id: str
    kind: str
    what: str
    since: float
    due: float
    deadline: float
    answer: str
    key: str


class WaitSlice(NamedTuple):
    page: Page[ListedWait]
    kinds: dict[str, int]
    """Whatever kind was asked for."""
    capped_kinds: list[str]
    """Those of which there may be more. Where the filters leave several slices, each kind has 0 and is among these."""


_COLUMNS = ", ".join((*ListedWait._fields[:-1], "waits.key"))


class WaitListing(Queries):
    async def page(self, search: WaitSearch, limit: int, offset: int) -> Iterator[ListedWait]:
        """Oldest run first. There may be a million, so they are converted as they are taken."""
        check_page(limit, offset)
        where, tables = search.joined(), _tables(search)
        sql = f"SELECT {_COLUMNS} {tables} {where.sql} {_ORDER} LIMIT ? OFFSET ?"
        return map(ListedWait._make, await self.rows(sql, *where.values, limit, offset))

    async def counts(self, search: WaitSearch) -> dict[str, int]:
        tables, where = (_tables(search), search.joined()) if search.words else ("FROM waits", search.where())
        if not search.words and (runs := search.chosen.of_runs(Where())).values:
            where.add(f"run IN (SELECT key FROM runs {runs.sql} AND wake_at >= 0)", *runs.values)
        return await self.pairs(f"SELECT kind, count(*) {tables} {where.sql} GROUP BY kind", *where.values)

    async def scan(self, search: WaitSearch, position: str, limit: int, offset: int) -> WaitSlice:
        """As `page` and `counts`, for one slice."""
        every_kind = [kind for (kind,) in await self.rows(_KINDS) if kind != CALLS or search.chosen.task_id]
        walked, is_of_kind = await self._walked(search, position, every_kind)
        tables, link = "waits CROSS JOIN runs", f"{_LINK} AND runs.key = waits.run"
        scan, any_kind = Scan(self, Walk("waits", walked, _WALKED), position, tables, link), search._replace(kind=None)
        rows = await scan.page(_COLUMNS, _test(search), limit, offset)
        page = rows.holding(list(map(ListedWait._make, rows.items)))
        if position == scans.START and not page.capped and not is_of_kind:
            return WaitSlice(page, await scan.counts("kind", _test(any_kind)), [])
        if not any_kind._replace(conditions=()).is_unfiltered:
            return WaitSlice(page, dict.fromkeys(every_kind, 0), every_kind)
        reads = [_counting(_of_kinds([kind], search)) for kind in every_kind]
        counts = await self.database.read(reads) if reads else []
        kinds = {kind: count for kind, ((count,),) in zip(every_kind, counts, strict=True) if count}
        return WaitSlice(page, kinds, [kind for kind, count in kinds.items() if count == scans.SLICE])

    async def _walked(self, search: WaitSearch, position: str, every_kind: list[str]) -> tuple[Where, bool]:
        """The runs whose waits are tested, and whether those leave out matches of other kinds."""
        where = Where()
        filters = runs_labelled(search.labels)
        if search.chosen.dag_id:
            runs = search.chosen.of_runs(Where())
            order = "" if search.chosen.run_id else "ORDER BY dag_id, state, wake_at, key"
            filters.append((f"SELECT key FROM runs {runs.sql} AND wake_at >= 0 {order}", runs.values))
        if search.conditions or search.kind:
            filters.append(_of_kinds(every_kind or [""], search))
        if position == NAMED:
            filters += [_of_kinds([search.kind], search)] if search.kind else []
            where.among_keys("run", await likely.waiting_runs(self, search.words, search.chosen.dag_id, filters))
            return where, False
        few, is_of_kind = await narrowest(self, filters), False
        if few is None and search.kind:
            few = await narrowest(self, [_of_kinds([search.kind], search)])
            is_of_kind = few is not None
        if few:
            where.add(f"run {few[0]}", *few[1])
        return where, is_of_kind


def _test(search: WaitSearch) -> Where:
    """For a wait whose row is already found. Its DAG is not asked of a bare column, so no other index can serve."""
    where = search.where()
    where.add("dag_id || '' = ?", search.chosen.dag_id)
    where.add("run_id = ?", search.chosen.run_id)
    add_words(where, search.words, "what", "task_id", "run_id", "dag_id")
    return where


def _tables(search: WaitSearch) -> str:
    return "FROM runs CROSS JOIN waits" if search.chosen.run_id else _JOINED


def _of_kinds(kinds: list[str], search: WaitSearch) -> Query:
    where = Where()
    where.among("kind", kinds)
    for condition in search.conditions:
        condition.add_to(where, {"since": "since"})
    return f"SELECT run FROM waits {where.sql} ORDER BY kind, since", where.values


def _counting(query: Query) -> Query:
    return f"SELECT count(*) FROM ({query[0]} LIMIT {scans.SLICE}) AS counted", query[1]
