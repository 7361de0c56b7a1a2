"""Following an `ExternalTaskMarker` into another DAG, so that clearing it also clears what depends on it there."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from aioflow.core import repair
from aioflow.core.live_run import LiveRun
from aioflow.core.records import MAPPED, LiveTask
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.exceptions import InvalidRequest
from aioflow.model.host import Host
from aioflow.model.runtime.pending import without_blocking
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.tracebacks import summarise


class Markers(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        host: Host,
        with_code: Callable[..., Awaitable[Any]],
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._host = host
        self._with_code = with_code

    async def marked_elsewhere(
        self, tasks: list[LiveTask], only_failed: bool, held: ExitStack
    ) -> dict[LiveRun, list[str]]:
        """The tasks that the markers among these name, and so on below those. `held` keeps their runs in memory."""
        found: dict[LiveRun, list[str]] = {}
        pending: deque[tuple[LiveTask, int | None]] = deque((task, None) for task in _markers(tasks))
        while pending:
            marker, left = pending.popleft()
            dag_id, task_id, date, depth = await self._target(marker)
            schedule = marker.run.schedule
            other = await self.store.history.external_state(dag_id, logical_date=date, task_ids=[], schedule=schedule)
            if other is None:
                continue
            live = await self._catalog.with_code(dag_id)
            run = held.enter_context(self._run_cache.holding(await self._run_cache.find(dag_id, other["run_id"])))
            if task_id in found.get(run, ()):
                continue
            left = depth if left is None else left
            name = f"Clearing {marker.task_id!r} of DAG {marker.run.dag_id!r} clears {task_id!r} of DAG {dag_id!r}"
            if live.dag is None:
                raise InvalidRequest(
                    f"{name}, which is not loaded. Nothing was cleared. Start an engine that has both."
                )
            if task_id not in live.dag.task_dict:
                raise InvalidRequest(f"{name}, which has no such task. Nothing was cleared. Correct external_task_id.")
            if left < 1:
                raise InvalidRequest(f"{name}, which is past the first marker's recursion_depth. Nothing was cleared.")
            if run.plan.named(task_id):
                found.setdefault(run, []).append(task_id)
                below = repair.select(run, [task_id], None, downstream=True, only_failed=only_failed)
                pending += ((task, left - 1) for task in _markers(below))
        return found

    async def _target(self, task: LiveTask) -> tuple[str, str, float, int]:
        operator = task.node.operator
        ti = TaskInstance(operator, task.run, self._host, task.index, task.try_number, task.started_at)
        try:
            target: tuple[str, str, float, int] = await self._with_code(ti, _marked_task)
        except Exception as error:
            raise InvalidRequest(
                f"The marker {task.task_id!r} does not say what it clears, so nothing was cleared: {summarise(error)}"
            ) from None
        return target


async def _marked_task(ti: TaskInstance) -> Any:
    marker: Any = await without_blocking(ti.host, ti.task.prepare, ti)
    return marker.marked_task(ti.run.logical_date)


def _markers(tasks: list[LiveTask]) -> list[LiveTask]:
    markers = {node for node in repair.nodes_of(tasks) if hasattr(node.operator.operator_class, "marked_task")}
    # A mapped marker that has no instances yet names nothing.
    return [
        task
        for task in tasks
        if task.node in markers and task.state != MAPPED and (task.index >= 0 or task.node.mapping is None)
    ]
