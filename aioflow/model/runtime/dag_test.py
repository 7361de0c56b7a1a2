"""What `dag.test()` returns."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from aioflow.model.dag import DAG
from aioflow.model.runtime.task_info import TaskInfo
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import RunState
from aioflow.model.support.names import is_named, split_iteration
from aioflow.model.values import codec


@dataclass(frozen=True)
class DagTestResult:
    """A finished run, which outlives its temporary engine.

    It has the run's `state` and its `tasks`.
    """

    dag: DAG
    run_id: str
    state: RunState
    tasks: list[TaskInfo]
    _xcoms: Mapping[tuple[str, int], Mapping[str, str]] = field(repr=False)
    _logs: dict[tuple[str, int], list[str]] = field(repr=False)

    if TYPE_CHECKING:
        # On a loop `dag.test()` is awaited, and one type has to describe both uses.
        def __await__(self) -> Generator[Any, None, Self]: ...

    def get_task_instances(self) -> list[TaskInfo]:
        return self.tasks

    def get_task_instance(self, task_id: str, map_index: int = -1) -> TaskInfo | None:
        return next((task for task in reversed(self._named(task_id)) if task.map_index == map_index), None)

    def xcom(self, task_id: str, key: str = RETURN_VALUE) -> Any:
        """The task's value, or for a mapped or looped task the list of its instances' values."""
        declared_id, iteration = split_iteration(task_id)
        declared = self.dag.get_task(declared_id)
        mapped = declared.expansion is not None or (declared.loop_group is not None and not iteration)
        xcoms = (self._xcoms.get((task.task_id, task.map_index), {}) for task in self._named(task_id))
        values = [codec.decode(xcom[key]) for xcom in xcoms if key in xcom]
        return values if mapped else next(iter(values), None)

    def log(self, task_id: str, map_index: int = -1) -> str:
        """The log of all the task's tries."""
        self.dag.get_task(split_iteration(task_id)[0])
        ids = dict.fromkeys(task.task_id for task in self._named(task_id))
        return "".join(text for stored_id in ids for text in self._logs.get((stored_id, map_index), ()))

    def _named(self, task_id: str) -> list[TaskInfo]:
        return [task for task in self.tasks if is_named(task.task_id, (task_id,))]
