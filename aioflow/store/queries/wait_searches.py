"""Listing and counting what parked tasks wait for.

A quick list takes keys from its narrowest filter's index, and then reads their rows in batches. So its work is bounded
wherever the matches lie, and neither planner is tempted to read the table.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from aioflow.store.conditions import Condition
from aioflow.store.database import Query, Row
from aioflow.store.labels import label_keys
from aioflow.store.pages import Where, check_page
from aioflow.store.queries import searches
from aioflow.store.queries.base import Queries
from aioflow.store.queries.listings import Selection
from aioflow.store.queries.searches import add_labels, add_words

_ORDER = "ORDER BY run, task_id, map_index"
_JOINED = "FROM waits CROSS JOIN runs"
# Each step is one look at the index.
_KINDS = (
    "WITH RECURSIVE kinds (kind) AS (SELECT min(kind) FROM waits UNION ALL "
    "SELECT (SELECT min(kind) FROM waits WHERE waits.kind > kinds.kind) FROM kinds WHERE kind IS NOT NULL) "
    "SELECT kind FROM kinds WHERE kind IS NOT NULL"
)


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
        return not (self.where().sql or self.names_runs)

    def where(self) -> Where:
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


class Glance(NamedTuple):
    """What a quick search finds."""

    waits: list[ListedWait]
    kinds: dict[str, int]
    """Whatever kind was asked for."""
    capped_kinds: list[str]
    """Those of which there may be more."""
    in_part: bool
    """Whether some that match may have been missed."""


_COLUMNS = ", ".join((*ListedWait._fields[:-1], "waits.key"))


class WaitQueries(Queries):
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

    async def glance(self, search: WaitSearch, limit: int, offset: int) -> Glance:
        """As `page` and `counts`, with work that does not grow with the store."""
        check_page(limit, offset)
        window = max(searches.WINDOW, offset + limit + 1)
        every_kind = [kind for (kind,) in await self.rows(_KINDS)]
        any_kind = search._replace(kind=None)
        if any_kind._replace(conditions=()).is_unfiltered:
            reads = [_counting(_of_kinds([kind], search), window) for kind in every_kind]
            counts = await self.database.read(reads) if reads else []
            kinds = {kind: count for kind, ((count,),) in zip(every_kind, counts, strict=True) if count}
            capped = [kind for kind, count in kinds.items() if count == window]
            found, in_part, _ = await self._matches(search, every_kind, window, offset + limit)
        else:
            found, in_part, is_cut = await self._matches(any_kind, every_kind, window, window)
            kinds = dict(Counter(kind for _, kind in found))
            capped = list(kinds) if is_cut else []
            if search.kind and is_cut:
                found, in_part, is_cut = await self._matches(search, every_kind, window, window)
                kinds[search.kind] = len(found)
                capped = [kind for kind in kinds if kind != search.kind or is_cut]
        runs = [run for run, kind in found if search.kind in (None, kind)]
        if not (shown := runs[offset : offset + limit]):
            return Glance([], kinds, capped, in_part)
        where = _among(search, shown)
        sql = f"SELECT {_COLUMNS} {_JOINED} {where.sql} {_ORDER} LIMIT ? OFFSET ?"
        rows = await self.rows(sql, *where.values, limit, offset - runs.index(shown[0]))
        return Glance(list(map(ListedWait._make, rows)), kinds, capped, in_part)

    async def _matches(
        self, search: WaitSearch, every_kind: list[str], window: int, needed: int
    ) -> tuple[list[Row], bool, bool]:
        """The run and the kind of each, in order; whether some may have been missed; and whether more may follow."""
        keys, in_part = await self._runs_to_read(search, every_kind, window, needed)
        pieces = [_among(search, some) for some in searches.in_pieces(keys)]
        reads = [(f"SELECT run, kind {_JOINED} {where.sql} {_ORDER} LIMIT {window}", where.values) for where in pieces]
        found = [row for rows in await self.database.read(reads) for row in rows] if reads else []
        return found, in_part, max(len(keys), len(found)) >= window

    async def _runs_to_read(
        self, search: WaitSearch, every_kind: list[str], window: int, needed: int
    ) -> tuple[list[int], bool]:
        """The keys that the narrowest filter's index gives, and whether that leaves out waits that might match."""
        leads: list[Query] = []
        if (runs := search.chosen.of_runs(Where())).values:
            leads.append((f"SELECT key FROM runs {runs.sql} AND wake_at >= 0", runs.values))
        if search.kind or search.conditions:
            leads.append(_of_kinds([search.kind] if search.kind else every_kind or [""], search))
        is_exact = len(leads) <= 1 and not (search.words or search.labels or search.chosen.task_id)
        leads += [
            ("SELECT run FROM run_labels WHERE label = ? ORDER BY run DESC", [key]) for key in label_keys(search.labels)
        ]
        if not leads:
            leads, window = [(f"SELECT run FROM waits {_ORDER}", ())], needed if is_exact else window
        elif len(leads) > 1:
            sizes = await self.database.read([_counting(lead, window) for lead in leads])
            leads = [min(zip(sizes, leads, strict=True), key=lambda pair: pair[0][0][0])[1]]
        ((sql, values),) = leads
        keys = [key for (key,) in await self.rows(f"{sql} LIMIT {window}", *values)]
        # A DAG's live runs need not all be waiting.
        in_part = len(keys) == window and (not is_exact or bool(runs.values))
        if in_part and search.words:
            keys += await searches.keys_of(self, [*searches.by_number("SELECT run FROM waits", "what", search.words)])
            keys += await searches.runs_named(self, search.words, search.chosen.dag_id)
        return keys, in_part


def _tables(search: WaitSearch) -> str:
    return "FROM runs CROSS JOIN waits" if search.chosen.run_id else _JOINED


def _of_kinds(kinds: list[str], search: WaitSearch) -> Query:
    where = Where()
    where.among("kind", kinds)
    for condition in search.conditions:
        condition.add_to(where, {"since": "since"})
    return f"SELECT run FROM waits {where.sql} ORDER BY kind, since", where.values


def _counting(query: Query, most: int) -> Query:
    return f"SELECT count(*) FROM ({query[0]} LIMIT {most}) AS counted", query[1]


def _among(search: WaitSearch, runs: Sequence[int]) -> Where:
    # Not as a column, so that the DAG's index cannot lead.
    where = search._replace(chosen=search.chosen._replace(dag_id=None)).joined()
    where.add("dag_id || '' = ?", search.chosen.dag_id)
    where.among_keys("waits.run", runs)
    return where
