"""The searches behind the engine's listings, a page at a time."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import reduce
from typing import NamedTuple

from aioflow.core.records import MAPPED
from aioflow.exceptions import InvalidRequest
from aioflow.model.runtime.input_forms import Question
from aioflow.model.states import FINISHED, TaskState
from aioflow.store.conditions import Condition, order_sql
from aioflow.store.database import Query, Row
from aioflow.store.labels import among_many, combined, label_keys
from aioflow.store.pages import COUNT_LIMIT, NO_LIMIT, Page, Where, check_page
from aioflow.store.queries import scans, searches
from aioflow.store.queries.base import Queries
from aioflow.store.queries.input_requests import WAITING, WITHDRAWN
from aioflow.store.queries.runs import RUN_COLUMNS
from aioflow.store.queries.scans import NAMED, Scan, Walk, narrowest
from aioflow.store.queries.searches import HAS_LABEL, add_labels, add_words
from aioflow.store.records import DagInfo, Instance, RunBrief, RunInfo, TaskInfo, moment, moment_if, timestamp
from aioflow.store.rows import TASK_COLUMNS, RunRow
from aioflow.store.structure import IN_GRAPH, any_iteration

_COMMON_LABEL = 5000
_LATEST = "FROM runs WHERE runs.dag_id = {} ORDER BY logical_date DESC, key DESC LIMIT"
# A backfill, or a run that was cleared, may be running far behind the latest ones.
_LAST_RUNNING_START = (
    "(SELECT max(started_at) FROM (SELECT started_at FROM runs WHERE runs.dag_id = dag_cards.dag_id "
    "AND state = 'running' AND wake_at >= 0 ORDER BY wake_at, key LIMIT 25) AS running)"
)
_HELD = "(SELECT count(*) FROM held_runs WHERE held_runs.dag_id = dag_cards.dag_id)"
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
_REQUEST_ORDER = {"asked_at": float, "run": int, "task_id": str, "map_index": int, "number": int}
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
        page = await self._page(
            f"dag_id, loaded, paused, card, {_HELD}, {_LAST_RUNNING_START}", _CARDS, where, order, limit, offset
        )
        sql = f"SELECT run_id, state, logical_date, started_at {_LATEST.format('?')} ?"
        reads: list[Query] = [(sql, (name, recent)) for name, *_ in page.items]
        runs = await self.database.read(reads) if reads else []
        found = []
        for (name, is_loaded, is_paused, card, held, running_since), latest in zip(page.items, runs, strict=True):
            briefs = [RunBrief(run_id, state, moment(date)) for run_id, state, date, _ in latest]
            about = json.loads(card) | {"held_runs": held}
            about["last_started_at"] = moment_if(max([running_since or 0, *(started for *_, started in latest)]))
            found.append(DagInfo(name, bool(is_loaded), bool(is_paused), briefs, **about))
        return Page(found, page.total)

    async def runs(
        self, search: RunSearch, order: Sequence[str], limit: int, offset: int, scan: str | None = None
    ) -> Page[RunInfo]:
        if scan is None:
            tables, where, fields = await self._matching(search)
            rows = await self._rows(RUN_COLUMNS, tables, where, order_sql(order, fields, fields["key"]), limit, offset)
            tables, where = _to_count(search, tables, where)
            exact = search.held or _only_live(search.states)
            page = await self._with_total(rows, tables, where, limit, offset, exact, costly=HAS_LABEL in where.sql)
        else:
            walk = await self._walk_of_runs(search, order, scan)
            link = f"runs.key = walked.{list(walk.columns)[-1]}_"
            test = _led_by_keys(search._replace(held=False))
            if search.held:
                test.add("(SELECT run FROM held_runs WHERE run = runs.key) IS NOT NULL")
            page = await Scan(self, walk, scan, "runs", link).page(RUN_COLUMNS, test, limit, offset)
        return page.holding([self.codec.run_info(RunRow._make(row)) for row in page.items])

    async def _walk_of_runs(self, search: RunSearch, order: Sequence[str], scan: str) -> Walk:
        field, descending = order[0].removeprefix("-"), order[0].startswith("-")
        by_date = field == "logical_date" and search.dag_id is not None
        if len(order) > 1 or not (by_date or field == "key"):
            raise InvalidRequest("A scan lists runs as they were made, or one DAG's by logical date. Order them so.")
        columns: dict[str, type] = {"logical_date": float, "key": int} if by_date else {"key": int}
        where = Where()
        if scan == NAMED:
            where.among_keys("key", await searches.runs_named(self, search.words, search.dag_id))
            return Walk("runs", where, columns, descending)
        if few := await narrowest(self, _indexed_runs(search, by_date)):
            where.add(f"key {few[0]}", *few[1])
            return Walk("runs", where, columns, descending)
        if search.held and not by_date:
            where.add("dag_id = ?", search.dag_id)
            return Walk("held_runs", where, {"run": int}, descending)
        if search.labels and not _are_failed(search.states):
            where = _with_label(label_keys(search.labels)[0], search.dag_id if by_date else None)
            _add_dates(where, search, "run_date" if by_date else None)
            return Walk("run_labels", where, {"run_date": float, "run": int} if by_date else {"run": int}, descending)
        if _are_failed(search.states):
            _choose_states(where, "state", search.states)
        if by_date:
            where.add("dag_id = ?", search.dag_id)
            _add_dates(where, search, "logical_date")
        return Walk("runs", where, columns, descending)

    async def runs_around(self, dag_id: str, run_id: str, limit: int) -> tuple[Page[RunInfo], int | None]:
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
            return await self.runs(every, ["-logical_date"], limit, offset), offset
        rows = (await self._rows(RUN_COLUMNS, "FROM runs", later, oldest_first, limit // 2, 0))[::-1]
        rows += await self._rows(RUN_COLUMNS, "FROM runs", earlier, latest_first, limit - len(rows), 0)
        return Page([self.codec.run_info(RunRow._make(row)) for row in rows], before, capped=True), None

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

    async def _matching(self, search: RunSearch) -> tuple[str, Where, Mapping[str, str]]:
        if search.held and not search.labels:
            return "FROM runs", _led_by_keys(search), RUN_FIELDS
        tables, where, fields = await self._labelled(search.dag_id, search.states, search.labels)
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
        scan: str | None,
        limit: int,
        offset: int,
    ) -> Page[ListedRequest]:
        where = chosen.of_runs(chosen.of_tasks(Where(), "asked"))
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
        if scan is None:
            where.add(_REQUEST_JOIN)
            where.add_all(own)
            order = ", ".join(f"asked.{column}{' DESC' * newest_first}" for column in _REQUEST_ORDER)
            # SQLite reads the tables in the order given. Left to choose, it passes every run of the DAG.
            one_run = chosen.dag_id and chosen.run_id
            first = ("runs", "input_requests AS asked") if one_run else ("input_requests AS asked", "runs")
            tables = f"FROM {' CROSS JOIN '.join(first)} CROSS JOIN tasks"
            page = await self._page(_REQUEST_COLUMNS, tables, where, order, limit, offset)
        else:
            walk = Walk("input_requests AS asked", own, _REQUEST_ORDER, newest_first, cost=5)
            walk = await self._narrowed_requests(walk, chosen, labels)
            link = " AND ".join([*(f"asked.{name} = walked.{name}_" for name in [*_REQUEST_ORDER][1:]), _REQUEST_JOIN])
            tables = "input_requests AS asked CROSS JOIN runs CROSS JOIN tasks"
            page = await Scan(self, walk, scan, tables, link).page(_REQUEST_COLUMNS, where, limit, offset)
        unseal = self.codec.unseal
        return page.holding(
            [ListedRequest._make((*row, unseal(question), unseal(answer))) for *row, question, answer in page.items]
        )

    async def _narrowed_requests(self, walk: Walk, chosen: Selection, labels: Mapping[str, str]) -> Walk:
        filters = searches.runs_labelled(labels)
        if chosen.dag_id:
            runs = chosen.of_runs(Where())
            filters.append((f"SELECT key FROM runs {runs.sql} ORDER BY dag_id, run_id", runs.values))
        if (few := await narrowest(self, filters)) is None:
            return walk
        # The limit keeps the order of the walk from choosing the index.
        table = f"(SELECT * FROM input_requests WHERE run {few[0]} LIMIT {NO_LIMIT}) AS asked"
        return walk._replace(table=table, table_values=few[1])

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


def _indexed_runs(search: RunSearch, by_date: bool) -> list[Query]:
    """For each filter that an index serves, the keys of the runs that pass it."""
    filters = searches.runs_labelled(search.labels)
    if search.held:
        filters.append(("SELECT run FROM held_runs ORDER BY run", ()))
    if _only_live(search.states):
        live = _live_runs(search.dag_id, search.states)
        filters.append((f"SELECT key FROM runs {live.sql} ORDER BY dag_id, state, wake_at, key", live.values))
    _add_dates(dated := Where(), search, "logical_date")
    if not by_date and (dated.sql or search.dag_id):
        dated.add("dag_id = ?", search.dag_id)
        # The index begins with the DAG.
        dated.add("dag_id IN (SELECT dag_id FROM dags)")
        filters.append((f"SELECT key FROM runs {dated.sql} ORDER BY dag_id, logical_date", dated.values))
    return filters


def _add_dates(where: Where, search: RunSearch, column: str | None) -> None:
    """The bounds on the logical date, if there is a column for it."""
    if column:
        dates = {name: ends for name, ends in search.dates.items() if name == "logical_date"}
        conditions = [one for one in search.conditions if one.field == "logical_date"]
        _add_filters(where, RunSearch(None, (), (), {}, False, (), dates, conditions), {"logical_date": column})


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
    if _are_failed(states):
        # Spelt out, since only then may an index of failures serve.
        where.add(f"{column} = 'failed'")
    else:
        where.among(column, states)


def _are_failed(states: Collection[str]) -> bool:
    return set(states) == {"failed"}


def _only_live(states: Collection[str]) -> bool:
    return bool(states) and FINISHED.isdisjoint(states)


def _worth_counting(limit: int, offset: int, costly: bool = False) -> int:
    """Always past the page's end, so that whoever pages on sees that there is more. With no page, the count is all."""
    return max(COUNT_LIMIT // 10 if costly else COUNT_LIMIT, offset + limit + 1) if limit else NO_LIMIT


def _needs_count(rows: Sequence[Row], limit: int, offset: int) -> bool:
    """A page that is neither full nor past the end tells the total by itself."""
    return len(rows) == limit or (not rows and offset > 0)
