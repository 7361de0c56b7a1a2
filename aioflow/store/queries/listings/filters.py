"""The filters that several listings have."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from aioflow.model.states import FINISHED
from aioflow.store.database import Query, storable
from aioflow.store.labels import label_keys
from aioflow.store.pages import Where
from aioflow.store.structure import any_iteration

HAS_LABEL = "EXISTS (SELECT 1 FROM run_labels AS other"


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


def times_of(table: str) -> dict[str, str]:
    start, end = f"nullif({table}.started_at, 0)", f"nullif({table}.ended_at, 0)"
    return {
        "logical_date": "logical_date",
        "run_after": "run_after",
        "started_at": start,
        "ended_at": end,
        "updated_at": f"coalesce({end}, {start}, run_after)",
        "duration": f"({end} - {start})",
    }


def add_words(where: Where, words: Sequence[str], *columns: str, has_json: bool = False) -> None:
    """Each must be somewhere in one of the columns, in any case."""
    text = " || ' ' || ".join(columns)
    for word in words:
        # The stores lower only ASCII letters, so the others are tried in each of their usual cases.
        cases = _cases(word)
        cases += [json.dumps(case)[1:-1] for case in cases if has_json]
        where.contains(f"lower({text})", *dict.fromkeys(case.encode().lower().decode() for case in cases))


def add_labels(where: Where, keys: Sequence[str], run: str = "runs.key") -> None:
    for key in keys:
        where.add(f"{HAS_LABEL} WHERE other.run = {run} AND other.label = ?)", key)


def runs_labelled(labels: Mapping[str, str]) -> list[Query]:
    """For each label, the keys of its runs, newest first."""
    return [
        ("SELECT run FROM run_labels WHERE label = ? ORDER BY label DESC, run DESC", [key])
        for key in label_keys(labels)
    ]


def runs_of(dag_id: str | None, states: Collection[str], of_runs: bool = False) -> Where:
    """`states` are those of tasks, unless they are `of_runs`."""
    where = Where()
    if only_live(states):
        # The DAG is named only inside, or the search would pass all its runs by date, not the small index of live ones.
        live = live_runs(dag_id, states if of_runs else ())
        where.add(f"key IN (SELECT key FROM runs {live.sql})", *live.values)
    else:
        where.add("dag_id = ?", dag_id)
    return where


def live_runs(dag_id: str | None, states: Collection[str]) -> Where:
    where = Where()
    where.add("dag_id = ?", dag_id)
    if states and dag_id is None:
        # The index begins with the DAG.
        where.add("dag_id IN (SELECT dag_id FROM dags)")
    where.among("state", states)
    where.add("wake_at >= 0")
    return where


def choose_states(where: Where, column: str, states: Collection[str]) -> None:
    if are_failed(states):
        # Spelt out, since only then may an index of failures serve.
        where.add(f"{column} = 'failed'")
    else:
        where.among(column, states)


def are_failed(states: Collection[str]) -> bool:
    return set(states) == {"failed"}


def only_live(states: Collection[str]) -> bool:
    return bool(states) and FINISHED.isdisjoint(states)


def _cases(word: str) -> list[str]:
    return [storable(case) for case in (word, word.lower(), word.upper(), word.capitalize())]
