"""A task's fields as a run would fill them in, with no run."""

import time
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.engine.oneshot.single_run import OneShotEngine
from aioflow.exceptions import AirflowException, InvalidRequest
from aioflow.model.host import running
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.schedules.schedule import manual_interval, manual_partition
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.secrets.masking import mask_value


class _ImaginedRun(LiveRun):
    """No task has run, so each XCom is a note that says where it would come from."""

    def xcom(self, task_id: str, key: str, map_index: int) -> str:
        return codec.encode(f"<{key} of {task_id}>")


async def rendered_fields(
    engine: OneShotEngine, task: BaseOperator, when: float | None, conf: str, map_index: int, partition_key: str | None
) -> dict[str, Any]:
    """With secrets masked. `engine` is a scratch one that has not been entered."""
    partition = None if partition_key is None else manual_partition(task.dag, partition_key)
    if when is None:
        when = time.time() if partition is None or partition.date is None else partition.date
    async with engine:
        leader = engine.leader
        run = _ImaginedRun(0, leader.catalog.dags[task.dag_id].plan, task.dag_id, "manual__render", when, when)
        run.conf, run.started_at = conf, leader.context.clock.now()
        run.facts = RunFacts(partition=partition)
        run.interval_start, run.interval_end = manual_interval(task.dag, when)
        ti = TaskInstance(task, run, leader.host, _instance(task, run, map_index), 1, run.started_at)
        running.set(ti)
        try:
            fields: dict[str, Any] = mask_value(await leader.runners.with_code(ti, _fields))
        except Exception as error:
            raise AirflowException(f"Task {task.task_id!r} cannot be rendered: {summarise(error)}") from error
        finally:
            running.set(None)
    return fields


async def _fields(ti: TaskInstance) -> dict[str, Any]:
    rendered = await call(ti, ti.task.prepare, ti)
    return {name: codec.plain(getattr(rendered, name)) for name in rendered.template_fields}


def _instance(task: BaseOperator, run: LiveRun, map_index: int) -> int:
    if task.expansion is None:
        return -1
    if task.expansion.sources:
        sources = ", ".join(sorted(task.expansion.sources))
        raise InvalidRequest(
            f"Task {task.task_id!r} expands over the result of {sources}, so only a run can render it."
        )
    length = task.expansion.length(run) or 0
    if map_index >= length:
        raise InvalidRequest(f"Task {task.task_id!r} has {length} instances. --map-index counts from 0.")
    return map_index
