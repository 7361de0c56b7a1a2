"""The list of DAGs, each with its latest runs."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from aioflow.store.conditions import Condition
from aioflow.store.pages import Page, Where
from aioflow.store.queries.listings.paging import Listing
from aioflow.store.queries.runs import LAST_START, held_count
from aioflow.store.records import DagInfo, RunBrief, moment, moment_if

_LATEST = "FROM runs WHERE runs.dag_id = {} ORDER BY logical_date DESC, key DESC LIMIT"
_RUNNING = "runs.dag_id = dag_cards.dag_id AND state = 'running' AND wake_at >= 0"
_NOTED_START = f"(SELECT value FROM meta WHERE name = '{LAST_START}' || dag_cards.dag_id)"
_CARDS = "FROM dag_cards LEFT JOIN dag_states USING (dag_id)"


class DagSearch(NamedTuple):
    words: Sequence[str]
    dag_id: str | None
    tags: Sequence[str]
    all_tags: bool
    paused: bool | None
    loaded: bool | None
    last_state: str | None
    running: bool | None
    owners: Sequence[str]
    conditions: Sequence[Condition]


class DagListing(Listing):
    async def page(self, search: DagSearch, recent: int, descending: bool, limit: int, offset: int) -> Page[DagInfo]:
        columns = f"dag_id, loaded, paused, card, {held_count('dag_cards.dag_id')}, {_NOTED_START}"
        order = "dag_id DESC" if descending else "dag_id"
        page = await self._page(columns, _CARDS, await self._where(search), order, limit, offset)
        names = [name for name, *_ in page.items]
        sql = f"SELECT run_id, state, logical_date, started_at {_LATEST.format('?')} ?"
        runs = await self.database.read([(sql, (name, recent)) for name in names]) if names else []
        found = []
        for (name, is_loaded, is_paused, card, held, noted), latest in zip(page.items, runs, strict=True):
            briefs = [RunBrief(run_id, state, moment(date)) for run_id, state, date, _ in latest]
            last_start = max([float(noted or 0), *(started for *_, started in latest)])
            about = json.loads(card) | {"held_runs": held, "last_started_at": moment_if(last_start)}
            found.append(DagInfo(name, bool(is_loaded), bool(is_paused), briefs, **about))
        return page.holding(found)

    async def _where(self, search: DagSearch) -> Where:
        where = Where()
        for condition in search.conditions:
            condition.add_to(where, {"dag_id": "dag_id"})
        if search.owners:
            cards = await self.rows("SELECT dag_id, card FROM dag_cards")
            owned = [name for name, card in cards if not set(search.owners).isdisjoint(json.loads(card)["owners"])]
            Condition("dag_id", "in", owned).add_to(where, {"dag_id": "dag_id"})
        for word in search.words:
            where.contains("words", word.lower())
        if tags := search.tags:
            # Not by LIKE, which ignores case in one dialect and not in the other.
            tests = (" AND " if search.all_tags else " OR ").join(["replace(tags, ?, '') != tags"] * len(tags))
            where.add(f"({tests})", *(f"\n{tag}\n" for tag in tags))
        where.add("dag_id = ?", search.dag_id)
        if search.paused is not None:
            where.add(f"coalesce(paused, 0) {'!=' if search.paused else '='} 0")
        where.add("loaded = ?", None if search.loaded is None else int(search.loaded))
        where.add(f"(SELECT state {_LATEST.format('dag_cards.dag_id')} 1) = ?", search.last_state)
        if search.running is not None:
            where.add(f"(SELECT 1 FROM runs WHERE {_RUNNING} LIMIT 1) IS {'NOT ' * search.running}NULL")
        return where
