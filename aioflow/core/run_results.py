"""What tasks read of their run: the results and states of its other tasks."""

import marshal
from collections.abc import Collection
from typing import Any

from aioflow.core.plan import Plan
from aioflow.core.records import MAPPED, LiveTask, MappedTask
from aioflow.model.host import StateRow, shrunk_input
from aioflow.model.runtime.xcoms import RETURN_VALUE, argument, leave_loop
from aioflow.model.values import codec
from aioflow.model.values.items import Items


class RunResults:
    __slots__ = ("_inputs", "latest", "plan", "tasks")
    plan: Plan
    tasks: dict[str, LiveTask]
    latest: dict[str, str | None] | None
    """The last value of each XCom key, kept only once a task has pulled without naming another."""
    _inputs: dict[tuple[str, str], Any] | None

    def forget_inputs(self) -> None:
        self._inputs = self.latest = None

    def replace_xcom(self, task: LiveTask, xcom: dict[str, str] | None) -> None:
        """For a change other than the end of a try."""
        keys, task.xcom = {*(task.xcom or ()), *(xcom or ())}, xcom
        if self.latest is not None and keys:
            # A new dict, so that a thread's search that began before now leaves no stale answer.
            self.latest = {key: text for key, text in self.latest.copy().items() if key not in keys}

    # Threads call what follows while the loop changes the run, so each takes a copy before it iterates.

    def xcom(self, task_id: str, key: str, map_index: int) -> str | None:
        task = self.tasks.get(task_id)
        if map_index >= 0:
            return _pushed(task.record(map_index), key) if isinstance(task, MappedTask) else None
        return task.xcom.get(key) if task is not None and task.xcom else None

    def mapped_xcoms(self, task_id: str, key: str) -> list[str]:
        mapped_task = self.tasks.get(task_id)
        if not isinstance(mapped_task, MappedTask):
            return self._looped_xcoms(task_id, key)
        done = mapped_task.state == MAPPED and not mapped_task.left
        found: list[str] | None = (self._inputs or {}).get((task_id, key)) if done else None
        if found is None:
            records = mapped_task.snapshot()
            found = [text for index in sorted(records) if (text := _pushed(records[index], key))]
            if done:
                self._remember(task_id, key, found)
        return found

    def lacks_result(self, task_id: str, key: str, map_index: int) -> bool:
        def lacks(task: LiveTask | None) -> bool:
            if task is None or not (task.facts.passed_over or key in task.facts.lacks):
                return False
            return any(map(lacks, task.unpacked)) if isinstance(task, MappedTask) and task.state == MAPPED else True

        return any(lacks(self._peek(node.task_id, map_index)) for node in self.plan.named(task_id))

    def latest_xcom(self, key: str, without: Collection[str] = ()) -> str | None:
        if (latest := {} if without else self.latest) is None:
            latest = self.latest = {}
        if key in latest:
            return latest[key]
        tasks = (task for task in self._snapshot() if task.node.task_id not in without)
        # Of two that ended in the same instant, as on a virtual clock, the later made is the later.
        pushed = [(task.ended_at, xcom[key]) for task in tasks if (xcom := task.xcom) and key in xcom]
        return latest.setdefault(key, max(reversed(pushed), key=lambda pair: pair[0])[1] if pushed else None)

    def input_length(self, task_id: str, key: str) -> int | None:
        task = self.tasks.get(task_id)
        if isinstance(task, MappedTask):
            if task.state == MAPPED:
                return len(self.mapped_xcoms(task_id, key))
            return 0 if task.facts.length == 0 else None
        items = self._items(task_id, key)
        return None if items is None else items.length

    def input_item(self, task_id: str, key: str, index: int) -> Any:
        try:
            if isinstance(self.tasks.get(task_id), MappedTask):
                return argument(self.mapped_xcoms(task_id, key)[index])
            if (items := self._items(task_id, key)) is not None:
                leave_loop(items.size(index))
                return items[index]
        except IndexError:
            raise shrunk_input() from None
        raise LookupError(f"Task {task_id!r} no longer has the XCom {key!r}. Clear it with its downstream.")

    def task_states(self, task_id: str | None = None, map_index: int = -1) -> list[StateRow]:
        if task_id is None:
            names, tasks = list(self.plan.nodes), self._snapshot()
        else:
            names = [node.task_id for node in self.plan.named(task_id)]
            tasks = [task for name in names if (task := self._peek(name, map_index))]
        made: list[StateRow] = [
            (task.task_id, task.index, task.state or None, task.try_number, task.started_at, task.ended_at)
            for task in tasks
            if task.state != MAPPED
        ]
        return made + [(name, -1, None, 0, 0.0, 0.0) for name in names if name not in self.tasks]

    def _peek(self, task_id: str, index: int) -> LiveTask | None:
        task = self.tasks.get(task_id)
        if index < 0 or not isinstance(task, MappedTask):
            return task
        record = task.record(index)
        return task.as_task(index, record) if isinstance(record, bytes) else record

    def _looped_xcoms(self, task_id: str, key: str) -> list[str]:
        """Outside its loop, a task's results are those of all its iterations, in order."""
        found: list[str] = []
        for node in () if task_id in self.plan.nodes else self.plan.named(task_id):
            if node.mapping is not None:
                found += self.mapped_xcoms(node.task_id, key)
            elif text := self.xcom(node.task_id, key, -1):
                found.append(text)
        return found

    def _snapshot(self) -> list[LiveTask]:
        tasks = list(self.tasks.values())
        return tasks + [
            record if isinstance(record, LiveTask) else mapped_task.as_task(index, record)
            for mapped_task in tasks
            if isinstance(mapped_task, MappedTask)
            for index, record in sorted(mapped_task.snapshot().items())
        ]

    def _items(self, task_id: str, key: str) -> Items | None:
        items: Items | None = (self._inputs or {}).get((task_id, key))
        if items is None and (text := self.xcom(task_id, key, -1)) is not None and codec.may_have_items(text):
            items = Items(text)
            self._remember(task_id, key, items)
        return items

    def _remember(self, task_id: str, key: str, value: Any) -> None:
        inputs = self._inputs = self._inputs or {}
        inputs[task_id, key] = value


def _pushed(record: LiveTask | bytes | None, key: str) -> str | None:
    if isinstance(record, bytes):
        return marshal.loads(record)[3] or None if key == RETURN_VALUE else None
    return record.xcom.get(key) if record is not None and record.xcom else None
