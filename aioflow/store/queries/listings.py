"""The searches behind the engine's listings, a page at a time."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import reduce
from typing import NamedTuple

from aioflow.core.records import MAPPED
from aioflow.model.runtime.input_forms import Question
from aioflow.model.states import FINISHED, TaskState
from aioflow.store.conditions import Condition, order_sql
from aioflow.store.database import Query, Row
from aioflow.store.labels import among_many, combined, label_keys
from aioflow.store.pages import COUNT_LIMIT, NO_LIMIT, Page, Where, check_page
from aioflow.store.queries import searches
from aioflow.store.queries.base import Queries
from aioflow.store.queries.input_requests import WAITING, WITHDRAWN
from aioflow.store.queries.runs import HELD_COUNTS, RUN_COLUMNS
from aioflow.store.queries.searches import HAS_LABEL, add_labels, add_words
from aioflow.store.records import DagInfo, Instance, RunBrief, RunInfo, TaskInfo, moment, moment_if, timestamp
from aioflow.store.rows import TASK_COLUMNS, RunRow
from aioflow.store.structure import IN_GRAPH, any_iteration

# How many matches past its page a quick search gathers, for its count.
_SHOWN_AHEAD = 500
_COMMON_LABEL = 5000
# This test reads a page of the store for each run, so a search that needs it counts fewer.
_LATEST = "FROM runs WHERE runs.dag_id = {} ORDER BY logical_date DESC, key DESC LIMIT"
_CARDS = "FROM dag_cards LEFT JOIN dag_states USING (dag_id)"
_REQUEST_JOIN = (
    "runs.key = asked.run AND tasks.run = asked.run AND tasks.task_id = asked.task_id "
    "AND tasks.map_index = asked.map_index"
)
# Nothing marks a request when its try ends some other way, so that is read from the task.
_REQUEST_STATE = (
    f"CASE WHEN asked.state = '{WAITING}' AND (tasks.try_number != asked.try_number OR tasks.state NOT IN "
    f"('{TaskState.RUNNING}', '{TaskState.AWAITING_INPUT}')) THEN '{WITHDRAWN}' ELSE asked.state END"
)
_REQUEST_COLUMNS = (
    f"dag_id, run_id, asked.task_id, asked.map_index, asked.try_number, number, {_REQUEST_STATE}, "
    "asked_at, deadline, closed_at, question, answer"
)
# A question is JSON, whose own words would match every search for them. One that holds a secret is encrypted.
_QUESTION_TEXT = reduce(
    lambda sql, word: f"replace({sql}, '{word}', ' ')",
    [f'"{name}":' for name in (*Question.__dataclass_fields__, "value", "required", "description", "schema")],
    "CASE WHEN question LIKE '!%' THEN '' ELSE question END",
)


def _times_of(table: str) -> dict[str, str]:
    start, end = f"nullif({table}.started_at, 0)", f"nullif({table}.ended_at, 0)"
    return {
        "logical_date": "logical_date",
        "run_after": "run_after",
        "started_at": start,
        "ended_at": end,
        "updated_at": f"coalesce({end}, {start}, run_after)",
        "duration": f"({end} - {start})",
    }


RUN_FIELDS = {name: name for name in ("key", "dag_id", "run_id", "state")} | _times_of("runs")
_RUN_OF_LABEL = "runs.key = run_labels.run"
_LABELLED_FIELDS = RUN_FIELDS | {"key": "run", "logical_date": "run_date"}
INSTANCE_FIELDS = (
    {name: name for name in ("key", "dag_id", "run_id", "task_id", "map_index", "try_number")}
    | {"state": "tasks.state"}
    | _times_of("tasks")
)

Dates = Mapping[str, tuple[datetime | None, datetime | None]]


class RunSearch(NamedTuple):
    dag_id: str | None
    states: Collection[str]
    run_types: Collection[str]
    labels: Mapping[str, str]
    held: bool
    words: Sequence[str]
    dates: Dates
    conditions: Sequence[Condition]

    @property
    def is_unfiltered(self) -> bool:
        _add_filters(where := Where(), self, RUN_FIELDS)
        return not (where.sql or self.dag_id or self.states or self.labels)

    @property
    def has_only_labels(self) -> bool:
        """Apart from its DAG, which the labels' index has too."""
        return bool(self.labels) and self._replace(dag_id=None, labels={}).is_unfiltered


class RunName(NamedTuple):
    key: int
    dag_id: str
    run_id: str


class Selection(NamedTuple):
    """The task instances that a listing is about. None stands for any."""

    dag_id: str | None
    run_id: str | None
    task_id: str | None
    map_index: int | None
    looped: bool
    """Whether the task is in a loop, so that its id means every iteration."""

    def of_runs(self, where: Where) -> Where:
        where.add("dag_id = ?", self.dag_id)
        where.add("run_id = ?", self.run_id)
        return where

    def of_tasks(self, where: Where, table: str) -> Where:
        if self.looped and self.task_id:
            where.add(*any_iteration(self.task_id, f"{table}.task_id"))
        else:
            where.add(f"{table}.task_id = ?", self.task_id)
        where.add(f"{table}.map_index = ?", self.map_index)
        return where


class ListedRequest(NamedTuple):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    number: int
    state: str
    asked_at: float
    deadline: float
    closed_at: float
    question: str
    answer: str


class ListingQueries(Queries):
    async def dags(
        self,
        search: str,
        dag_id: str | None,
        tags: Sequence[str],
        all_tags: bool,
        paused: bool | None,
        loaded: bool | None,
        last_state: str | None,
        running: bool | None,
        recent: int,
        descending: bool,
        owners: Sequence[str],
        conditions: Sequence[Condition],
        limit: int,
        offset: int,
    ) -> Page[DagInfo]:
        where = Where()
        for condition in conditions:
            condition.add_to(where, {"dag_id": "dag_id"})
        if owners:
            cards = await self.rows("SELECT dag_id, card FROM dag_cards")
            owned = [name for name, card in cards if not set(owners).isdisjoint(json.loads(card)["owners"])]
            Condition("dag_id", "in", owned).add_to(where, {"dag_id": "dag_id"})
        for word in search.lower().split():
            where.contains("words", word)
        if tags:
            # Not by LIKE, which ignores case in one dialect and not in the other.
            tests = (" AND " if all_tags else " OR ").join(["replace(tags, ?, '') != tags"] * len(tags))
            where.add(f"({tests})", *(f"\n{tag}\n" for tag in tags))
        where.add("dag_id = ?", dag_id)
        if paused is not None:
            where.add(f"coalesce(paused, 0) {'!=' if paused else '='} 0")
        where.add("loaded = ?", None if loaded is None else int(loaded))
        where.add(f"(SELECT state {_LATEST.format('dag_cards.dag_id')} 1) = ?", last_state)
        if running is not None:
            live = "runs.dag_id = dag_cards.dag_id AND state = 'running' AND wake_at >= 0"
            where.add(f"(SELECT 1 FROM runs WHERE {live} LIMIT 1) IS {'NOT ' * running}NULL")
        order = "dag_id DESC" if descending else "dag_id"
        page = await self._page("dag_id, loaded, paused, card", _CARDS, where, order, limit, offset)
        sql = f"SELECT run_id, state, logical_date, started_at {_LATEST.format('?')} ?"
        reads: list[Query] = [(sql, (name, recent)) for name, *_ in page.items]
        *runs, counts = await self.database.read([*reads, (HELD_COUNTS, ())])
        held = dict(map(tuple, counts))
        found = []
        for (name, is_loaded, is_paused, card), latest in zip(page.items, runs, strict=True):
            briefs = [RunBrief(run_id, state, moment(date)) for run_id, state, date, _ in latest]
            about = json.loads(card) | {"held_runs": held.get(name, 0)}
            about["last_started_at"] = moment_if(max((started for *_, started in latest), default=0))
            found.append(DagInfo(name, bool(is_loaded), bool(is_paused), briefs, **about))
        return Page(found, page.total)

    async def runs(
        self, search: RunSearch, order: Sequence[str], limit: int, offset: int, quick: bool = False
    ) -> Page[RunInfo]:
        keys = (
            await self._worth_searching(search, order, offset + limit + _SHOWN_AHEAD)
            if quick and search.words
            else None
        )
        if keys is None:
            tables, where, fields = await self._matching(search, quick)
        else:
            tables, where, fields = "FROM runs", _led_by_keys(search), RUN_FIELDS
            where.among_keys("key", keys)
        by, exact = order_sql(order, fields, fields["key"]), not quick and (search.held or _only_live(search.states))
        rows = await self._rows(RUN_COLUMNS, tables, where, by, limit, offset)
        tables, where = _to_count(search, tables, where)
        page = await self._with_total(rows, tables, where, limit, offset, exact, costly=HAS_LABEL in where.sql)
        found = [self.codec.run_info(RunRow._make(row)) for row in page.items]
        return Page(found, page.total, page.capped, in_part=keys is not None)

    async def _worth_searching(self, search: RunSearch, order: Sequence[str], needed: int) -> list[int] | None:
        """The keys of the runs that a quick search looks at, or None if the other filters leave few enough."""
        tables, where, fields = await self._matching(others := search._replace(words=()), quick=True)
        if await self._count(*_to_count(others, tables, where), searches.WINDOW + 1) <= searches.WINDOW:
            return None
        by, named = order_sql(order, fields, fields["key"]), Where()
        add_words(named, search.words, "run_id")
        window = f"SELECT key, run_id {tables} {where.sql} ORDER BY {by} LIMIT {searches.WINDOW}"
        matching = f"SELECT key FROM ({window}) AS latest {named.sql} LIMIT {needed}"
        keys = await searches.keys_of(self, [(matching, (*where.values, *named.values))])
        return keys + await searches.runs_named(self, search.words, search.dag_id)

    async def later_runs(self, dag_id: str, run_id: str) -> int:
        """How many of the DAG's runs are listed before this one."""
        own = "FROM runs WHERE dag_id = ? AND run_id = ?"
        for date, key in await self.rows(f"SELECT logical_date, key {own}", dag_id, run_id):
            later = "SELECT count(*) FROM runs WHERE dag_id = ? AND logical_date"
            return int(await self.value(f"SELECT ({later} > ?) + ({later} = ? AND key > ?)", *(dag_id, date) * 2, key))
        return 0

    async def run_keys(self, search: RunSearch) -> list[int]:
        """Of all that match, oldest first."""
        tables, where, _ = await self._matching(search)
        return sorted(key for (key,) in await self.rows(f"SELECT key {tables} {where.sql}", *where.values))

    async def run_names(self, search: RunSearch) -> list[RunName]:
        """For a search whose conditions name a few keys. Those then lead, whatever else it asks for."""
        where = _led_by_keys(search)
        rows = await self.rows(f"SELECT key, dag_id, run_id FROM runs {where.sql} ORDER BY key", *where.values)
        return list(map(RunName._make, rows))

    async def one_run_of_each_dag(self, search: RunSearch) -> list[RunName]:
        tables, where, _ = await self._matching(search)
        sql = (
            f"SELECT key, dag_id, run_id FROM runs WHERE key IN (SELECT max(key) {tables} {where.sql} GROUP BY dag_id)"
        )
        return list(map(RunName._make, await self.rows(sql, *where.values)))

    async def _matching(self, search: RunSearch, quick: bool = False) -> tuple[str, Where, Mapping[str, str]]:
        if search.held and not search.labels:
            return "FROM runs", _led_by_keys(search), RUN_FIELDS
        states = search.states
        if quick and _only_live(states):
            # Gathering and sorting very many live runs costs more than passing the others.
            live = _live_runs(search.dag_id, states)
            states = () if await self._count("FROM runs", live, searches.WINDOW) == searches.WINDOW else states
        tables, where, fields = await self._labelled(search.dag_id, states, search.labels)
        _choose_states(where, "state", search.states)
        _add_filters(where, search, fields)
        return tables, where, fields

    async def _labelled(
        self, dag_id: str | None, states: Collection[str], labels: Mapping[str, str]
    ) -> tuple[str, Where, Mapping[str, str]]:
        """The tables, first conditions and columns of a search for runs.

        It goes by the index of its labels' combination, if that has all their runs, and else by the rarest label's.
        """
        keys, live = label_keys(labels), _only_live(states)
        if len(keys) > 1 and not await self._are_all_among_many(keys):
            keys = [combined(keys)]
        samples = {key: await self._sample(key, dag_id) for key in keys if live or len(keys) > 1}
        keys.sort(key=lambda key: samples.get(key, ()))
        # A common label has a long history, of which little is live.
        if keys and not (live and samples[keys[0]][0] == _COMMON_LABEL):
            where = _with_label(keys.pop(0), dag_id)
            add_labels(where, keys, "run_labels.run")
            where.add(_RUN_OF_LABEL)
            return "FROM run_labels CROSS JOIN runs", where, _LABELLED_FIELDS
        where = _runs_of(dag_id, states, of_runs=True)
        add_labels(where, keys)
        return "FROM runs", where, RUN_FIELDS

    async def _are_all_among_many(self, keys: Sequence[str]) -> bool:
        marked = " AND ".join(["EXISTS (SELECT 1 FROM run_labels WHERE label = ?)"] * len(keys))
        return bool(await self.value(f"SELECT 1 WHERE {marked}", *map(among_many, keys)))

    async def _sample(self, key: str, dag_id: str | None) -> tuple[int, int]:
        """Less for a rarer label. Of two common ones, that is the one whose runs lie further apart."""
        where = _with_label(key, dag_id)
        some = f"SELECT run FROM run_labels {where.sql} LIMIT {_COMMON_LABEL}"
        sql = f"SELECT count(*), coalesce(min(run) - max(run), 0) FROM ({some}) AS sampled"
        ((count, closeness),) = await self.rows(sql, *where.values)
        return count, closeness

    async def instances(
        self,
        chosen: Selection,
        states: Collection[str],
        words: Sequence[str],
        labels: Mapping[str, str],
        conditions: Sequence[Condition],
        order: Sequence[str],
        limit: int,
        offset: int,
    ) -> Page[Instance]:
        """Those that have a state, by default the latest run's first."""
        dag_id, run_id = chosen.dag_id, chosen.run_id
        where = chosen.of_tasks(_runs_of(dag_id, states), "tasks")
        where.add("tasks.run = runs.key")
        where.add("run_id = ?", run_id)
        if not states:
            where.add(f"tasks.state NOT IN ('', '{MAPPED}')")
        for condition in conditions:
            condition.add_to(where, INSTANCE_FIELDS)
        add_words(where, words, "task_id", "run_id")
        for key in label_keys(labels):
            where.add("runs.key IN (SELECT run FROM run_labels WHERE label = ?)", key)
        failures = set(states) == {TaskState.FAILED}
        _choose_states(where, "tasks.state", states)
        # SQLite reads the tables in the order given. With nothing to narrow the runs, one pass over tasks is quickest.
        by_task = dag_id is None and run_id is None and not _only_live(states) and not labels
        # All the store's failures are likely to be fewer than the runs of a DAG that has very many.
        tasks_first = by_task or (failures and run_id is None and await self._has_many_runs(dag_id))
        tables = "FROM tasks CROSS JOIN runs" if tasks_first else "FROM runs CROSS JOIN tasks"
        by = f"{'run' if by_task else 'key' if dag_id is None else 'logical_date DESC, key'} DESC, task_id, map_index"
        if order:
            by = order_sql(order, INSTANCE_FIELDS, "key", "task_id", "map_index")
        columns = f"run, dag_id, run_id, logical_date, run_after, {TASK_COLUMNS}"
        rows = await self._rows(columns, tables, where, by, limit, offset)
        found = [
            Instance(its_dag, its_run, moment(logical_date), moment(run_after), self.codec.task_info(task))
            for _, its_dag, its_run, logical_date, run_after, *task in rows
        ]
        if not _needs_count(rows, limit, offset):
            return Page(found, offset + len(rows))
        before = offset + len(rows) if by_task and rows and not order else 0
        if before:
            # The count goes on from the page's end, so that the table is read once in all.
            (key, *_), last = rows[-1], found[-1].task
            rest = "run <= ? AND (run < ? OR (task_id, map_index) > (?, ?))"
            where.add(rest, key, key, last.task_id, last.map_index)
        most = _worth_counting(limit, offset)
        total = before + await self._count(tables, where, most - before)
        return Page(found, total, total == most)

    async def has_failed(self, key: int, task_id: str) -> bool:
        """Whether any instance of the task, in any iteration, is `failed` or `upstream_failed`."""
        looped, prefix = any_iteration(task_id)
        sql = f"SELECT 1 FROM tasks WHERE run = ? AND (task_id = ? OR {looped}) "
        return bool(await self.value(f"{sql} AND state IN ('failed', 'upstream_failed') LIMIT 1", key, task_id, prefix))

    async def first_failure(self, key: int) -> TaskInfo | None:
        """The run's task that failed first. One that was only stopped by an abort comes no earlier than its cause."""
        sql = f"SELECT {TASK_COLUMNS} FROM tasks WHERE run = ? AND state = 'failed' AND {IN_GRAPH} "
        sql += "ORDER BY ended_at, task_id, map_index"
        found = map(self.codec.task_info, await self.rows(f"{sql} LIMIT 1000", key))
        return min(found, key=lambda task: bool(task.notes.get("stopped")), default=None)

    async def input_requests(
        self,
        chosen: Selection,
        number: int | None,
        states: Sequence[str],
        words: Sequence[str],
        labels: Mapping[str, str],
        conditions: Sequence[Condition],
        newest_first: bool,
        quick: bool,
        limit: int,
        offset: int,
    ) -> Page[ListedRequest]:
        where = chosen.of_runs(chosen.of_tasks(Where(), "asked"))
        where.add(_REQUEST_JOIN)
        where.add("number = ?", number)
        where.among(_REQUEST_STATE, states)
        add_words(where, words, "asked.task_id", "run_id", "dag_id", _QUESTION_TEXT, has_json=True)
        add_labels(where, label_keys(labels))
        # What the requests' own indexes serve.
        own = Where()
        for condition in conditions:
            condition.add_to(own, {"created_at": "asked_at"})
        if states and {WAITING, WITHDRAWN}.issuperset(states):
            # Spelt out, so that the index of unclosed requests serves.
            own.add(f"asked.state = '{WAITING}'")
        where.add_all(own)
        direction = " DESC" if newest_first else ""
        order = ", ".join(
            column + direction for column in ("asked_at", "asked.run", "asked.task_id", "asked.map_index", "number")
        )
        # SQLite reads the tables in the order given. Left to choose, it passes every run of the DAG.
        one_run = chosen.dag_id and chosen.run_id
        first = ("runs", "input_requests AS asked") if one_run else ("input_requests AS asked", "runs")
        tables = f"FROM {' CROSS JOIN '.join(first)} CROSS JOIN tasks"
        edge = f"SELECT asked_at FROM input_requests AS asked {own.sql} ORDER BY asked_at{direction} LIMIT 1 OFFSET ?"
        last = await self.value(edge, *own.values, searches.WINDOW) if quick and words and not one_run else None
        if last is not None:
            window = f"{where.sql} AND asked_at {'>' if newest_first else '<'}= ? ORDER BY {order} LIMIT ?"
            matching = f"SELECT asked.run {tables} {window}", (*where.values, last, offset + limit + _SHOWN_AHEAD)
            keys = await searches.keys_of(self, [matching]) + await searches.runs_named(self, words, chosen.dag_id)
            where.among_keys("runs.key", keys)
            tables = "FROM runs CROSS JOIN input_requests AS asked CROSS JOIN tasks"
        rows, unseal = await self._rows(_REQUEST_COLUMNS, tables, where, order, limit, offset), self.codec.unseal
        page = await self._with_total(rows, tables, where, limit, offset, exact=not quick)
        found = [ListedRequest._make((*row, unseal(question), unseal(answer))) for *row, question, answer in rows]
        return Page(found, page.total, page.capped, in_part=last is not None)

    async def _has_many_runs(self, dag_id: str | None) -> bool:
        return bool(await self.rows("SELECT 1 FROM runs WHERE dag_id = ? LIMIT 1 OFFSET ?", dag_id, COUNT_LIMIT))

    async def _page(self, columns: str, tables: str, where: Where, order: str, limit: int, offset: int) -> Page[Row]:
        rows = await self._rows(columns, tables, where, order, limit, offset)
        return await self._with_total(rows, tables, where, limit, offset, exact=True)

    async def _with_total(
        self, rows: list[Row], tables: str, where: Where, limit: int, offset: int, exact: bool, costly: bool = False
    ) -> Page[Row]:
        if not _needs_count(rows, limit, offset):
            return Page(rows, offset + len(rows))
        most = NO_LIMIT if exact else _worth_counting(limit, offset, costly)
        total = await self._count(tables, where, most)
        return Page(rows, total, total == most)

    async def _count(self, tables: str, where: Where, most: int) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 {tables} {where.sql} LIMIT {most}) AS counted"
        return int(await self.value(sql, *where.values))

    async def _rows(self, columns: str, tables: str, where: Where, order: str, limit: int, offset: int) -> list[Row]:
        check_page(limit, offset)
        sql = f"SELECT {columns} {tables} {where.sql} ORDER BY {order} LIMIT ? OFFSET ?"
        return await self.rows(sql, *where.values, limit, offset)


def _to_count(search: RunSearch, tables: str, where: Where) -> tuple[str, Where]:
    if not search.has_only_labels:
        return tables, where
    # Their index has the count. Each run that was read for it would cost a page of the store.
    alone = Where()
    alone.sql, alone.values = where.sql.removesuffix(f" AND {_RUN_OF_LABEL}"), where.values
    return "FROM run_labels", alone


def _led_by_keys(search: RunSearch) -> Where:
    """Nothing is asked of a bare column, so that no other index can serve."""
    where = Where()
    where.add("dag_id || '' = ?", search.dag_id)
    add_labels(where, label_keys(search.labels))
    where.among("state || ''", search.states)
    _add_filters(where, search, RUN_FIELDS | {"logical_date": "logical_date + 0"})
    return where


def _add_filters(where: Where, search: RunSearch, fields: Mapping[str, str]) -> None:
    """All but the DAG, the states and the labels."""
    where.among("run_type", search.run_types)
    if search.held:
        where.add("key IN (SELECT run FROM held_runs)")
    add_words(where, search.words, "run_id")
    for column, (first, last) in search.dates.items():
        Condition(column, ">=", first and timestamp(first)).add_to(where, fields)
        Condition(column, "<=", last and timestamp(last)).add_to(where, fields)
    for condition in search.conditions:
        condition.add_to(where, fields)


def _with_label(key: str, dag_id: str | None) -> Where:
    where = Where()
    where.add("label = ?", key)
    where.add("run_dag = ?", dag_id)
    return where


def _runs_of(dag_id: str | None, states: Collection[str], of_runs: bool = False) -> Where:
    """`states` are those of tasks, unless they are `of_runs`."""
    where = Where()
    if _only_live(states):
        # The DAG is named only inside, or the search would pass all its runs by date, not the small index of live ones.
        live = _live_runs(dag_id, states if of_runs else ())
        where.add(f"key IN (SELECT key FROM runs {live.sql})", *live.values)
    else:
        where.add("dag_id = ?", dag_id)
    return where


def _live_runs(dag_id: str | None, states: Collection[str]) -> Where:
    where = Where()
    where.add("dag_id = ?", dag_id)
    if states and dag_id is None:
        # The index begins with the DAG.
        where.add("dag_id IN (SELECT dag_id FROM dags)")
    where.among("state", states)
    where.add("wake_at >= 0")
    return where


def _choose_states(where: Where, column: str, states: Collection[str]) -> None:
    if set(states) == {"failed"}:
        # Spelt out, since only then may an index of failures serve.
        where.add(f"{column} = 'failed'")
    else:
        where.among(column, states)


def _only_live(states: Collection[str]) -> bool:
    return bool(states) and FINISHED.isdisjoint(states)


def _worth_counting(limit: int, offset: int, costly: bool = False) -> int:
    """Always past the page's end, so that whoever pages on sees that there is more. With no page, the count is all."""
    return max(COUNT_LIMIT // 10 if costly else COUNT_LIMIT, offset + limit + 1) if limit else NO_LIMIT


def _needs_count(rows: Sequence[Row], limit: int, offset: int) -> bool:
    """A page that is neither full nor past the end tells the total by itself."""
    return len(rows) == limit or (not rows and offset > 0)
