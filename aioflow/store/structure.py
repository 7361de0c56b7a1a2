"""A DAG as the store describes it, and the task ids that a run has by that: for readers that lack its code."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.states import FINISHED
from aioflow.model.support.names import iteration_id, split_iteration

Structure = Mapping[str, Any]
# An SQL condition that leaves out the rows of steps, whose ids hold those of their callers.
IN_GRAPH = "task_id NOT LIKE '%:%'"


class DagStructure(dict[str, Any]):
    """What `DAG.describe()` gave. Its readers share it, and must not change it."""

    @classmethod
    def stored(cls, text: str) -> Self:
        structure = cls(json.loads(text))
        # Only deploys read this part.
        structure.pop("graph", None)
        return structure

    @cached_property
    def tasks_by_id(self) -> dict[str, dict[str, Any]]:
        return {task["task_id"]: task for task in self["tasks"]}


def version_ran(state: str, started_at: float, version: str) -> str:
    """A run that has yet to start has no graph of its own: it takes the one that is loaded then."""
    return "" if state == "queued" and not started_at else version


def left_out(structure: dict[str, Any], logical_date: float, facts: RunFacts) -> set[str]:
    """The tasks that a run lacks, because of their own dates or because it has them under other ids."""
    outside = {task_id for task_id, start, end in structure.get("windows", ()) if not start <= logical_date <= end}
    return outside.union(facts.version_ids.values())


def loop_of(structure: Structure | None, task_id: str | None) -> Mapping[str, Any] | None:
    """The description of the loop that a declared task is in."""
    return next((loop for loop in (structure or {}).get("loops", ()) if task_id in loop["tasks"]), None)


def declared_as(structure: Structure, stored_id: str) -> str:
    task_id, _ = split_iteration(str(stored_id))
    return task_id if loop_of(structure, task_id) else stored_id


def any_iteration(task_id: str, column: str = "task_id") -> tuple[str, str]:
    """An SQL condition, and its value, for the rows of all a task's iterations."""
    prefix = f"{task_id}@"
    return f"(substr({column}, 1, {len(prefix)}) = ? AND {column} NOT LIKE '%:%')", prefix


def ids_in_run(structure: Structure, states: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The ids that a run has, in the DAG's order and iteration by iteration, each with its declared id.

    `states` has the stored id and the state of each task's row.
    """
    loops = {task_id: loop for loop in structure.get("loops", ()) for task_id in loop["tasks"]}
    lengths = {loop["group_id"]: 1 for loop in loops.values()}
    for stored_id, state in states if loops else ():
        task_id, index = split_iteration(stored_id)
        if task_id in loops and state != "removed":
            group_id = loops[task_id]["group_id"]
            lengths[group_id] = max(lengths[group_id], index)
    ids: dict[str, str] = {}
    for task in structure["tasks"]:
        if (loop := loops.get(task["task_id"])) is None:
            ids[task["task_id"]] = task["task_id"]
            continue
        for index in range(lengths.pop(loop["group_id"], 0)):
            ids |= {iteration_id(task_id, index + 1): task_id for task_id in loop["tasks"]}
    return ids


def as_declared(structure: Structure, tasks: list[list[Any]], task_ids: Sequence[str]) -> list[list[Any]]:
    """Of rows of task id, count and state, those of some tasks. One in a loop is unfinished until the loop ends."""
    ids, wanted = ids_in_run(structure, ((stored_id, state) for stored_id, _, state in tasks)), set(task_ids)
    last = {task_id: stored_id for stored_id, task_id in ids.items()}
    ended = {stored_id for stored_id, _, state in tasks if state in FINISHED}
    # A task that has moved into a loop may have left a row under its declared id.
    found = [[name, *rest] for name, *rest in tasks if name in wanted and not loop_of(structure, name)]
    found += [[ids[name], *rest] for name, *rest in tasks if name not in wanted and ids.get(name) in wanted]
    for task_id in task_ids:
        if (loop := loop_of(structure, task_id)) and last[loop["gate"]] not in ended:
            found.append([task_id, 1, None])
    return found
