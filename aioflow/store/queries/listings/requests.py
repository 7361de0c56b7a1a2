"""The list of requests for a person's input."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from aioflow.model.runtime.input_forms import Question
from aioflow.model.states import TaskState
from aioflow.store.conditions import Condition
from aioflow.store.database import Row
from aioflow.store.labels import label_keys
from aioflow.store.pages import NO_LIMIT, Page, Where
from aioflow.store.queries.input_requests import WAITING, WITHDRAWN
from aioflow.store.queries.listings import likely
from aioflow.store.queries.listings.filters import (
    Selection,
    add_labels,
    add_words,
    runs_labelled,
)
from aioflow.store.queries.listings.paging import Listing
from aioflow.store.queries.scans import NAMED, Scan, Walk, narrowest

_JOIN = (
    "runs.key = asked.run AND tasks.run = asked.run AND tasks.task_id = asked.task_id "
    "AND tasks.map_index = asked.map_index"
)
# Nothing marks a request when its try ends some other way, so that is read from the task.
_STATE = (
    f"CASE WHEN asked.state = '{WAITING}' AND (tasks.try_number != asked.try_number OR tasks.state NOT IN "
    f"('{TaskState.RUNNING}', '{TaskState.AWAITING_INPUT}')) THEN '{WITHDRAWN}' ELSE asked.state END"
)
_ORDER = {"asked_at": float, "run": int, "task_id": str, "map_index": int, "number": int}
_COLUMNS = (
    f"dag_id, run_id, asked.task_id, asked.map_index, asked.try_number, number, {_STATE}, "
    "asked_at, deadline, closed_at, question, answer"
)
# A question is JSON, whose own words would match every search for them. One that holds a secret is encrypted.
_QUESTION_TEXT = reduce(
    lambda sql, word: f"replace({sql}, '{word}', ' ')",
    [f'"{name}":' for name in (*Question.__dataclass_fields__, "value", "required", "description", "schema")],
    "CASE WHEN question LIKE '!%' THEN '' ELSE question END",
)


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


class RequestSearch(NamedTuple):
    chosen: Selection
    number: int | None
    states: Sequence[str]
    words: Sequence[str]
    labels: Mapping[str, str]
    conditions: Sequence[Condition]

    def indexed(self) -> Where:
        """What the requests' own indexes serve."""
        where = Where()
        for condition in self.conditions:
            condition.add_to(where, {"created_at": "asked_at"})
        if self.states and {WAITING, WITHDRAWN}.issuperset(self.states):
            # Spelt out, so that the index of unclosed requests serves.
            where.add(f"asked.state = '{WAITING}'")
        return where

    def rest(self) -> Where:
        where = self.chosen.of_runs(self.chosen.of_tasks(Where(), "asked"))
        where.add("number = ?", self.number)
        where.among(_STATE, self.states)
        add_words(where, self.words, "asked.task_id", "run_id", "dag_id", _QUESTION_TEXT, has_json=True)
        add_labels(where, label_keys(self.labels))
        return where


class RequestListing(Listing):
    async def page(self, search: RequestSearch, newest_first: bool, limit: int, offset: int) -> Page[ListedRequest]:
        where = search.rest()
        where.add(_JOIN)
        where.add_all(search.indexed())
        order = ", ".join(f"asked.{column}{' DESC' * newest_first}" for column in _ORDER)
        # SQLite reads the tables in the order given. Left to choose, it passes every run of the DAG.
        one_run = search.chosen.dag_id and search.chosen.run_id
        first = ("runs", "input_requests AS asked") if one_run else ("input_requests AS asked", "runs")
        tables = f"FROM {' CROSS JOIN '.join(first)} CROSS JOIN tasks"
        return self._unsealed(await self._page(_COLUMNS, tables, where, order, limit, offset))

    async def scan(
        self, search: RequestSearch, newest_first: bool, position: str, limit: int, offset: int
    ) -> Page[ListedRequest]:
        """As `page`, for one slice."""
        walk = Walk("input_requests AS asked", search.indexed(), _ORDER, newest_first, cost=5)
        if (runs := await self._few_runs(search, position)).sql:
            # The limit keeps the order of the walk from choosing the index.
            table = f"(SELECT * FROM input_requests {runs.sql} LIMIT {NO_LIMIT}) AS asked"
            walk = walk._replace(table=table, table_values=runs.values)
        link = " AND ".join([*(f"asked.{name} = walked.{name}_" for name in [*_ORDER][1:]), _JOIN])
        scan = Scan(self, walk, position, "input_requests AS asked CROSS JOIN runs CROSS JOIN tasks", link)
        return self._unsealed(await scan.page(_COLUMNS, search.rest(), limit, offset))

    async def _few_runs(self, search: RequestSearch, position: str) -> Where:
        """Those whose requests are tested. It has no condition if they would be many."""
        where, filters = Where(), runs_labelled(search.labels)
        if search.chosen.dag_id:
            runs = search.chosen.of_runs(Where())
            filters.append((f"SELECT key FROM runs {runs.sql} ORDER BY dag_id, run_id", runs.values))
        if position == NAMED:
            where.among_keys("run", await likely.waiting_runs(self, search.words, search.chosen.dag_id, filters))
        elif few := await narrowest(self, filters):
            where.add(f"run {few[0]}", *few[1])
        return where

    def _unsealed(self, page: Page[Row]) -> Page[ListedRequest]:
        unseal = self.codec.unseal
        return page.holding(
            [ListedRequest._make((*row, unseal(question), unseal(answer))) for *row, question, answer in page.items]
        )
