"""What a search for runs asks, and its filters as SQL."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from aioflow.store.conditions import Condition
from aioflow.store.labels import label_keys
from aioflow.store.pages import Where
from aioflow.store.queries.listings.filters import (
    add_labels,
    add_words,
    times_of,
)
from aioflow.store.records import timestamp

RUN_FIELDS = {name: name for name in ("key", "dag_id", "run_id", "state")} | times_of("runs")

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
        add_filters(where := Where(), self, RUN_FIELDS)
        return not (where.sql or self.dag_id or self.states or self.labels)

    @property
    def has_only_labels(self) -> bool:
        """Apart from its DAG, which the labels' index has too."""
        return bool(self.labels) and self._replace(dag_id=None, labels={}).is_unfiltered


def led_by_keys(search: RunSearch) -> Where:
    """Nothing is asked of a bare column, so that no other index can serve."""
    where = Where()
    where.add("dag_id || '' = ?", search.dag_id)
    add_labels(where, label_keys(search.labels))
    where.among("state || ''", search.states)
    add_filters(where, search, RUN_FIELDS | {"logical_date": "logical_date + 0"})
    return where


def add_dates(where: Where, search: RunSearch, column: str | None) -> None:
    """The bounds on the logical date, if there is a column for it."""
    if column:
        dates = {name: ends for name, ends in search.dates.items() if name == "logical_date"}
        conditions = [one for one in search.conditions if one.field == "logical_date"]
        add_filters(where, RunSearch(None, (), (), {}, False, (), dates, conditions), {"logical_date": column})


def add_filters(where: Where, search: RunSearch, fields: Mapping[str, str]) -> None:
    """All but the DAG, the states and the labels."""
    where.among("run_type", search.run_types)
    if search.held:
        where.add("key IN (SELECT run FROM held_runs)")
    # Within one DAG, a word of its id would match every run.
    add_words(where, search.words, *(["run_id"] if search.dag_id else ["run_id", "dag_id"]))
    for column, (first, last) in search.dates.items():
        Condition(column, ">=", first and timestamp(first)).add_to(where, fields)
        Condition(column, "<=", last and timestamp(last)).add_to(where, fields)
    for condition in search.conditions:
        condition.add_to(where, fields)


def with_label(key: str, dag_id: str | None) -> Where:
    where = Where()
    where.add("label = ?", key)
    where.add("run_dag = ?", dag_id)
    return where
