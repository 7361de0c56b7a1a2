"""What an attempt reads when tasks of its run are cleared while it runs."""

from copy import copy
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask, MappedTask
from aioflow.model.host import RunData
from aioflow.model.runtime.run_facts import RunFacts


def snapshot(run: LiveRun, cleared: list[LiveTask]) -> LiveRun:
    """A copy of the run that holds only these tasks, as they are now, if they have results."""
    frozen = copy(run)
    frozen.forget_inputs()
    frozen.tasks = {}
    for task in cleared:
        if task.xcom and task.task_id not in frozen.tasks:
            whole = frozen.tasks[task.task_id] = copy(task.mapped_task or task)
            if isinstance(whole, MappedTask):
                whole.records = {index: copy(instance) for index, instance in whole.records.items()}
                whole.packed = whole.packed.copy()
    return frozen


class EarlierResults:
    """`RunData` in which cleared tasks keep the results that they had when the attempt was let through."""

    def __init__(self, run: RunData, frozen: LiveRun) -> None:
        if isinstance(run, EarlierResults):
            # Of a task that is cleared twice, the first result counts.
            run, frozen = EarlierResults(run._run, frozen), run._frozen
        self._run: RunData = run
        self._frozen: LiveRun = frozen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    @property
    def facts(self) -> RunFacts:
        """The attempt's idempotency key must not change with a rename."""
        facts: RunFacts = self._run.facts
        return facts._replace(original_ids=self._frozen.facts.original_ids)

    def xcom(self, task_id: str, key: str, map_index: int) -> str | None:
        return self._frozen.xcom(task_id, key, map_index) or self._run.xcom(task_id, key, map_index)

    def mapped_xcoms(self, task_id: str, key: str) -> list[str]:
        if task_id in self._frozen.tasks:
            return self._frozen.mapped_xcoms(task_id, key)
        # The task may be one of a loop, of which only some iterations were cleared.
        nodes = self._frozen.plan.named(task_id)
        if not any(node.task_id in self._frozen.tasks for node in nodes):
            return self._run.mapped_xcoms(task_id, key)
        return [
            text
            for node in nodes
            for text in (self.mapped_xcoms(node.task_id, key) if node.mapping else [self.xcom(node.task_id, key, -1)])
            if text
        ]

    def input_length(self, task_id: str, key: str) -> int | None:
        return self._source(task_id).input_length(task_id, key)

    def input_item(self, task_id: str, key: str, index: int) -> Any:
        return self._source(task_id).input_item(task_id, key, index)

    def _source(self, task_id: str) -> RunData:
        return self._frozen if task_id in self._frozen.tasks else self._run
