"""The versions of a DAG's graph, and whether a run that began on one can go on under another."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from aioflow.core.records import MAPPED, LiveTask
from aioflow.model.dag import DAG
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts
from aioflow.model.states import FINISHED
from aioflow.model.support.names import iteration_id, split_iteration
from aioflow.model.values.fingerprint import fingerprint
from aioflow.model.xcom_arg import references

_AUTOMATIC_NUMBER = re.compile(r"__\d+(?=\.|$)")


class TaskShape(NamedTuple):
    """What a live run depends on in a task's declaration. It is stored as a list, so fields are only ever appended."""

    upstream: Any = ()
    kind: str | None = None
    """Whether it is mapped, in a loop, both or neither. None if the store does not say."""
    is_teardown: bool = False
    was: Any = ()
    """The ids that it may have had."""
    gate_of: str | None = None
    """The loop whose gate it is."""
    call: str = ""
    """A digest of its arguments."""
    needs: Any = None
    """The task id and key of each result among its arguments. None if the store does not say."""
    items: str = ""
    """A digest of what it is mapped over, as far as that is written in the file."""
    sources: Any = ()
    """The tasks whose results it is mapped over."""


class Graph:
    def __init__(self, version: str, tasks: Mapping[str, TaskShape]) -> None:
        self.version = version
        self.tasks = tasks
        self._changes: dict[str, Change] = {}

    @classmethod
    def of(cls, dag: DAG) -> Self:
        in_detail = dag.dialect.holds_changed_runs
        tasks = {task_id: _shape(task, in_detail) for task_id, task in dag.task_dict.items()}
        # Arguments often differ at each start, and they matter only where they tell numbered ids apart.
        numbered = {task_id for family in _families(tasks).values() if len(family) > 1 for task_id in family}
        identity = [
            (task_id, dag.task_dict[task_id].trigger_rule, shape if task_id in numbered else shape._replace(call=""))
            for task_id, shape in tasks.items()
        ]
        return cls(fingerprint(identity), tasks)

    @classmethod
    def stored(cls, version: str, structure: Mapping[str, Any]) -> Self:
        if "graph" in structure:
            return cls(version, {task_id: TaskShape(*shape) for task_id, shape in structure["graph"].items()})
        # Schemas 1 and 2 kept only the description.
        looped = {task_id for loop in structure.get("loops", ()) for task_id in loop["tasks"]}
        shapes = {
            task["task_id"]: TaskShape([], _kind(task["mapped"], task["task_id"] in looped), task["is_teardown"])
            for task in structure["tasks"]
        }
        for loop in structure.get("loops", ()):
            shapes[loop["gate"]] = shapes[loop["gate"]]._replace(gate_of=loop["group_id"])
        for task in structure["tasks"]:
            for below in shapes.keys() & task["downstream"]:
                shapes[below].upstream.append(task["task_id"])
        return cls(version, shapes)

    @classmethod
    def shown_by(cls, records: Iterable[LiveTask]) -> Self:
        """For a run whose version is not stored."""
        return cls("", {_declared(task): TaskShape() for task in records if task.state != "removed"})

    def change_from(self, old: "Graph") -> "Change":
        if not old.version or old.version not in self._changes:
            self._changes[old.version] = Change(old.tasks, self.tasks)
        return self._changes[old.version]


class Change:
    """How a graph differs from an earlier one. Every id but those in `dropped` is the new graph's."""

    def __init__(self, old: Mapping[str, TaskShape], new: Mapping[str, TaskShape]) -> None:
        gone, came = old.keys() - new.keys(), new.keys() - old.keys()
        self.renames = {was: task_id for task_id in sorted(came) for was in _first(new[task_id].was, gone)}
        """New ids by old. Going back to the code from before a rename undoes it."""
        self.renames |= {task_id: was for task_id in sorted(gone) for was in _first(old[task_id].was, came)}
        # A gate is named after its loop's `until`, and has no `was` of its own.
        gates = {loop: task_id for task_id in came if (loop := new[task_id].gate_of)}
        self.renames |= {task_id: gates[loop] for task_id in gone if (loop := old[task_id].gate_of) in gates and loop}
        self._new = new
        self._heirs = {was: task_id for task_id, shape in new.items() for was in shape.was if was not in new}
        self._heirs |= self.renames
        self.dropped = gone - self.renames.keys()
        self.added = came - set(self.renames.values())
        before = {self._now(task_id): shape for task_id, shape in old.items() if task_id not in self.dropped}
        self._reshaped = {task_id for task_id, shape in before.items() if shape.kind not in (None, new[task_id].kind)}
        self._remapped = {
            task_id
            for task_id, shape in before.items()
            if shape.needs is not None
            and (shape.items, list(map(self._now, shape.sources))) != (new[task_id].items, list(new[task_id].sources))
        }
        self._shifted = _shifted(old, new)
        known = all(shape.needs is not None for shape in old.values())
        needed = {(self._now(source), key) for shape in old.values() for source, key in shape.needs or ()}
        self._new_needs = [
            (task_id, source, key)
            for task_id, shape in new.items()
            for source, key in shape.needs or ()
            if (source in self.added or known) and (source, key) not in needed
        ]

    def renames_in(self, records: Collection[LiveTask], original_ids: Mapping[str, str]) -> dict[str, str]:
        """New ids for a run's records, which an earlier deploy may have renamed, or left without a task."""
        renames: dict[str, str] = {}
        if self._heirs or original_ids:
            taken = started_ids(records)
            # The others have nothing to carry over, and would replace what the run has under the new id.
            used = {_declared(task) for task in records if task.try_number or task.state not in ("", "removed")}
            for task_id in sorted(used):
                original = original_ids.get(task_id, task_id)
                heir = self._heirs.get(task_id) or (original if original in self._new else self._heirs.get(original))
                if heir and task_id not in self._new and heir not in taken:
                    renames[task_id] = heir
                    taken.add(heir)
        return renames

    def hazard(self, records: Collection[LiveTask], facts: RunFacts = NO_RUN_FACTS) -> str:
        """Why a run with these records would repeat or bypass work under the new graph, or nothing if it would not."""
        renames = self.renames_in(records, facts.former_ids)
        by_id: defaultdict[str, list[LiveTask]] = defaultdict(list)
        for task in records:
            by_id[renames.get(task_id := _declared(task), task_id)].append(task)
        started = {renames.get(task_id, task_id) for task_id in started_ids(records)}
        if (dropped := self.left_behind(started, facts)) and (added := self.added - started):
            old, new = min(dropped), min(added)
            return (
                f"The new code drops {old!r}, which the run has started, and adds {new!r}. "
                f"If that is a rename, declare the new task with was={old!r}."
            )
        if shifted := started & self._shifted:
            return (
                f"The new code shifts numbered ids, so {min(shifted)!r}, which the run has started, names another "
                "call. Give each call the task_id that it had."
            )
        if reshaped := started & self._reshaped:
            return f"The new code changes whether {min(reshaped)!r}, which the run has started, is mapped or in a loop."
        for task_id in sorted(started & self._remapped):
            if not _has_ended(by_id[task_id]):
                return f"The new code maps {task_id!r} over other items, and the run is part of the way through them."
        for task_id, source, key in self._new_needs:
            never = _ended_without(by_id[source], key)
            if source in self.added:
                # A rollback adds a task whose result the run may have.
                never = task_id in started and (never or not _has_ended(by_id[source]))
            if never and not _has_ended(by_id[task_id]):
                return f"In the new code {task_id!r} needs the result {key!r} of {source!r}, which this run never gets."
        return ""

    def now_named(self, stored_id: str) -> str:
        """The id that the new graph has for a task that may have been renamed."""
        return renamed(stored_id, self._heirs)

    def left_behind(self, started: set[str], facts: RunFacts) -> set[str]:
        """Those of a run's started tasks that this change has dropped, or an earlier one."""
        return started.intersection([*self.dropped, *facts.former_ids, *facts.dropped]).difference(self._new)

    def lacking(self, records: Iterable[LiveTask]) -> Iterator[tuple[LiveTask, set[str]]]:
        """Tasks that have succeeded without results that only the new graph needs, with the keys of those."""
        needed: defaultdict[str, set[str]] = defaultdict(set)
        for _, source, key in self._new_needs:
            needed[source].add(key)
        for task in records if needed else ():
            if task.state in ("success", MAPPED) and (keys := needed[_declared(task)].difference(task.xcom or ())):
                yield task, keys

    def _now(self, task_id: str) -> str:
        return self.renames.get(task_id, task_id)


def renamed(stored_id: str, renames: Mapping[str, str]) -> str:
    root, colon, steps = stored_id.partition(":")
    task_id, iteration = split_iteration(root)
    task_id = renames.get(task_id, task_id)
    return (iteration_id(task_id, iteration) if iteration else task_id) + colon + steps


def _shape(task: BaseOperator, in_detail: bool) -> TaskShape:
    expansion = task.expansion
    kind = _kind(expansion is not None, task.loop_group is not None)
    loop = task.loop_group
    gate_of = loop.group_id if loop is not None and loop.gate_task_id == task.task_id else None
    shape = TaskShape(sorted(task.upstream_task_ids), kind, task.is_teardown, task.former_ids, gate_of)
    if not in_detail:
        return shape
    arguments = task.written_arguments()
    results = references(arguments) + (expansion.references if expansion else [])
    return TaskShape(
        *shape[:5],
        call=fingerprint(arguments),
        needs=sorted({(result.operator.task_id, result.key) for result in results}),
        items=expansion.fingerprint if expansion else "",
        sources=expansion.sources if expansion else (),
    )


def _first(task_ids: Iterable[str], among: set[str]) -> list[str]:
    return [task_id for task_id in task_ids if task_id in among][:1]


def _kind(mapped: bool, looped: bool) -> str:
    return " ".join(["mapped"] * mapped + ["looped"] * looped)


def _families(task_ids: Iterable[str]) -> dict[str, list[str]]:
    """Ids that differ only by the numbers that repeated calls get, such as `load` and `load__1`."""
    families = defaultdict(list)
    for task_id in task_ids:
        families[_AUTOMATIC_NUMBER.sub("", task_id) if "__" in task_id else task_id].append(task_id)
    return families


def _shifted(old: Mapping[str, TaskShape], new: Mapping[str, TaskShape]) -> set[str]:
    """The ids whose call has changed while their family grew or shrank, or has moved to another id of the family."""

    def call(shape: TaskShape) -> tuple[str, ...]:
        return shape.call, shape.items, *shape.upstream

    shifted: set[str] = set()
    new_families = _families(new)
    for stem, before in _families(old).items():
        after = new_families.get(stem, [])
        changed = [task_id for task_id in before if task_id in new and call(old[task_id]) != call(new[task_id])]
        moved = {call(new[task_id]) for task_id in changed}
        shifted.update(task_id for task_id in changed if len(before) != len(after) or call(old[task_id]) in moved)
    return shifted


def _declared(task: LiveTask) -> str:
    return split_iteration(task.task_id)[0]


def started_ids(records: Iterable[LiveTask]) -> set[str]:
    return {_declared(task) for task in records if task.try_number or task.state == "success"}


def _has_ended(tasks: list[LiveTask]) -> bool:
    """Whether these are all the records of a task that has nothing left to do."""
    lengths = sum(task.facts.length or 0 for task in tasks if task.state == MAPPED)
    instances = [task for task in tasks if task.state not in (MAPPED, "removed")]
    return len(instances) >= max(lengths, 1) and all(task.state in FINISHED for task in instances)


def _ended_without(tasks: list[LiveTask], key: str) -> bool:
    succeeded = [task for task in tasks if task.state == "success"]
    return bool(succeeded) and not any(key in (task.xcom or ()) for task in succeeded)
