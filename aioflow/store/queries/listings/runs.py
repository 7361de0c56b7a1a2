"""The list of runs, and the runs that a change to many of them takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from aioflow.store.conditions import order_sql
from aioflow.store.database import Row
from aioflow.store.labels import among_many, combined, label_keys
from aioflow.store.pages import NO_LIMIT, Page, Where
from aioflow.store.queries import scans
from aioflow.store.queries.listings.filters import (
    HAS_LABEL,
    add_labels,
    choose_states,
    only_live,
    runs_of,
)
from aioflow.store.queries.listings.paging import Listing, worth_counting
from aioflow.store.queries.listings.run_search import (
    RUN_FIELDS,
    RunSearch,
    add_filters,
    led_by_keys,
    with_label,
)
from aioflow.store.queries.listings.run_walks import walk_of_runs
from aioflow.store.queries.runs import RUN_COLUMNS
from aioflow.store.queries.scans import Scan
from aioflow.store.records import RunInfo
from aioflow.store.rows import RunRow

_COMMON_LABEL = 5000
_RUN_OF_LABEL = "runs.key = run_labels.run"
_LABELLED_FIELDS = RUN_FIELDS | {"key": "run", "logical_date": "run_date"}


class RunName(NamedTuple):
    key: int
    dag_id: str
    run_id: str
    parent: int = 0


class RunListing(Listing):
    async def page(self, search: RunSearch, order: Sequence[str], limit: int, offset: int) -> Page[RunInfo]:
        tables, where, fields = await self._matching(search)
        rows = await self._rows(RUN_COLUMNS, tables, where, order_sql(order, fields, fields["key"]), limit, offset)
        tables, where = _to_count(search, tables, where)
        is_live = search.held or only_live(search.states)
        most = NO_LIMIT if is_live else worth_counting(limit, offset, costly=HAS_LABEL in where.sql)
        return self._described(await self._with_total(rows, tables, where, limit, offset, most))

    async def scan(
        self, search: RunSearch, order: Sequence[str], position: str, limit: int, offset: int
    ) -> Page[RunInfo]:
        """As `page`, for one slice."""
        walk = await walk_of_runs(self, search, order, position)
        link = f"runs.key = walked.{list(walk.columns)[-1]}_"
        test = led_by_keys(search._replace(held=False))
        if search.held:
            test.add("(SELECT run FROM held_runs WHERE run = runs.key) IS NOT NULL")
        return self._described(await Scan(self, walk, position, "runs", link).page(RUN_COLUMNS, test, limit, offset))

    async def around(self, dag_id: str, run_id: str, limit: int) -> tuple[Page[RunInfo], int | None]:
        """The page of the DAG's runs that has this one, and its offset. Far back, that is not counted, and is None."""
        own = await self.rows("SELECT logical_date, key FROM runs WHERE dag_id = ? AND run_id = ?", dag_id, run_id)
        sides = [Where(), Where()]
        for where, side, beyond in zip(sides, (">=", "<="), (">", "<="), strict=True):
            where.add("dag_id = ?", dag_id)
            for date, key in own:
                where.add(f"logical_date {side} ? AND (logical_date, key) {beyond} (?, ?)", date, date, key)
        later, earlier = sides
        oldest_first, latest_first = "logical_date, key", "logical_date DESC, key DESC"
        counted = f"SELECT 1 FROM runs {later.sql} ORDER BY {oldest_first} LIMIT {scans.SLICE}"
        before = await self.value(f"SELECT count(*) FROM ({counted}) AS counted", *later.values)
        if before < scans.SLICE:
            every, offset = RunSearch(dag_id, (), (), {}, False, (), {}, ()), before // limit * limit
            return await self.page(every, ["-logical_date"], limit, offset), offset
        rows = (await self._rows(RUN_COLUMNS, "FROM runs", later, oldest_first, limit // 2, 0))[::-1]
        rows += await self._rows(RUN_COLUMNS, "FROM runs", earlier, latest_first, limit - len(rows), 0)
        return self._described(Page(rows, before, capped=True)), None

    async def keys(self, search: RunSearch) -> list[int]:
        """Of all that match, oldest first."""
        tables, where, _ = await self._matching(search)
        return sorted(key for (key,) in await self.rows(f"SELECT key {tables} {where.sql}", *where.values))

    async def names(self, search: RunSearch) -> list[RunName]:
        """For a search whose conditions name a few keys. Those then lead, whatever else it asks for."""
        where = led_by_keys(search)
        rows = await self.rows(f"SELECT key, dag_id, run_id, extra FROM runs {where.sql} ORDER BY key", *where.values)
        return [RunName(key, dag_id, run_id, self.codec.parent_of(extra)) for key, dag_id, run_id, extra in rows]

    async def one_of_each_dag(self, search: RunSearch) -> list[RunName]:
        tables, where, _ = await self._matching(search)
        sql = (
            f"SELECT key, dag_id, run_id FROM runs WHERE key IN (SELECT max(key) {tables} {where.sql} GROUP BY dag_id)"
        )
        return [RunName(*row) for row in await self.rows(sql, *where.values)]

    def _described(self, page: Page[Row]) -> Page[RunInfo]:
        return page.holding([self.codec.run_info(RunRow._make(row)) for row in page.items])

    async def _matching(self, search: RunSearch) -> tuple[str, Where, Mapping[str, str]]:
        if search.held and not search.labels:
            return "FROM runs", led_by_keys(search), RUN_FIELDS
        tables, where, fields = await self._labelled(search.dag_id, search.states, search.labels)
        choose_states(where, "state", search.states)
        add_filters(where, search, fields)
        return tables, where, fields

    async def _labelled(
        self, dag_id: str | None, states: Collection[str], labels: Mapping[str, str]
    ) -> tuple[str, Where, Mapping[str, str]]:
        """The tables, first conditions and columns of a search for runs.

        It goes by the index of its labels' combination, if that has all their runs, and else by the rarest label's.
        """
        keys, live = label_keys(labels), only_live(states)
        if len(keys) > 1 and not await self._are_all_among_many(keys):
            keys = [combined(keys)]
        samples = {key: await self._sample(key, dag_id) for key in keys if live or len(keys) > 1}
        keys.sort(key=lambda key: samples.get(key, ()))
        # A common label has a long history, of which little is live.
        if keys and not (live and samples[keys[0]][0] == _COMMON_LABEL):
            where = with_label(keys.pop(0), dag_id)
            add_labels(where, keys, "run_labels.run")
            where.add(_RUN_OF_LABEL)
            return "FROM run_labels CROSS JOIN runs", where, _LABELLED_FIELDS
        where = runs_of(dag_id, states, of_runs=True)
        add_labels(where, keys)
        return "FROM runs", where, RUN_FIELDS

    async def _are_all_among_many(self, keys: Sequence[str]) -> bool:
        marked = " AND ".join(["EXISTS (SELECT 1 FROM run_labels WHERE label = ?)"] * len(keys))
        return bool(await self.value(f"SELECT 1 WHERE {marked}", *map(among_many, keys)))

    async def _sample(self, key: str, dag_id: str | None) -> tuple[int, int]:
        """Less for a rarer label. Of two common ones, that is the one whose runs lie further apart."""
        where = with_label(key, dag_id)
        some = f"SELECT run FROM run_labels {where.sql} LIMIT {_COMMON_LABEL}"
        sql = f"SELECT count(*), coalesce(min(run) - max(run), 0) FROM ({some}) AS sampled"
        ((count, closeness),) = await self.rows(sql, *where.values)
        return count, closeness


def _to_count(search: RunSearch, tables: str, where: Where) -> tuple[str, Where]:
    if not search.has_only_labels:
        return tables, where
    # Their index has the count. Each run that was read for it would cost a page of the store.
    alone = Where()
    alone.sql, alone.values = where.sql.removesuffix(f" AND {_RUN_OF_LABEL}"), where.values
    return "FROM run_labels", alone
