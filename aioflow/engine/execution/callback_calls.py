"""The part of a callback that runs users' code: in the engine, or in a process of an Airflow file's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aioflow.core.plan import sends_email
from aioflow.exceptions import RemoteError
from aioflow.model.dag_run import moment
from aioflow.model.host import on_loop
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.attempt import run_callbacks
from aioflow.model.runtime.context import CONTEXT_KEYS
from aioflow.model.runtime.pending import WouldBlock
from aioflow.model.runtime.task_instance import TaskInstance


def added_to_context(ti: TaskInstance) -> dict[str, Any]:
    worked_out = CONTEXT_KEYS - ti.written_keys
    return {key: value for key, value in (ti.context_values or {}).items() if key not in worked_out}


def follow_try(
    ti: TaskInstance,
    exception: BaseException | None,
    task: BaseOperator | None = None,
    attributes: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
) -> None:
    """Give a callback's `ti` what the try left: its copy of the task, or else the attributes that it set on that."""
    ti.context_values = {**(ti.context_values or {}), **(context or {}), "exception": exception}
    declared = ti.task
    if task is not None and task is not declared:
        ti.task = task
        return
    ti.preparing = True
    try:
        ti.task = declared.prepare(ti)
        vars(ti.task).update(attributes or {})
    except Exception as error:
        # The task may have failed for this very reason. Its callback then sees the fields unrendered.
        ti.task = declared
        if isinstance(error, WouldBlock) and on_loop():
            raise
    finally:
        ti.preparing = False


async def call_for_state(ti: TaskInstance, kind: str, error: str, reason: str | None) -> None:
    """A `reason` makes it the run's callback, and not the task's."""
    dag = ti.task.dag
    functions = list((dag.task_dict.get(ti.task_id, ti.task) if reason is None else dag).callbacks_for(kind))
    if reason is None and sends_email(ti.task, kind):
        from aioflow.hooks.mail_alerts import send_alert

        functions.insert(0, send_alert)
    context = ti.context
    context["exception"] = context["exception"] or (RemoteError(error) if error else None)
    if reason is not None:
        context["reason"] = reason
    await run_callbacks(ti, functions, context)


@dataclass(frozen=True, slots=True)
class SlaMiss:
    dag_id: str
    run_id: str
    task_id: str
    logical_date: datetime
    timestamp: datetime

    @property
    def execution_date(self) -> datetime:
        return self.logical_date


async def call_for_sla(ti: TaskInstance, misses: list[SlaMiss], holding: set[str], emails: list[Any]) -> None:
    """`holding` are the late tasks and all above them."""
    dag, date = ti.task.dag, ti.logical_date.isoformat()
    blocking = [
        task
        for task in ti.dag_run.get_task_instances()
        if task.task_id in holding and task.state not in ("success", "skipped")
    ]
    lists = ["\n".join(f"{each.task_id} on {date}" for each in tasks) for tasks in (misses, blocking)]
    if emails:
        from aioflow.hooks.mail_alerts import send_sla_alert

        await run_callbacks(ti, [send_sla_alert], ti, emails, *lists)
    await run_callbacks(ti, dag.callbacks_for("sla_miss"), dag, *lists, misses, blocking)


async def call_for_deadline(ti: TaskInstance, number: int, due: float) -> None:
    # The DAG may have lost the alert since the run began.
    for alert in ti.task.dag.deadline[number - 1 : number]:
        context = ti.context
        context["deadline"] = {"name": alert.name, "deadline_time": moment(due)}
        await run_callbacks(ti, [alert.callback.bound_to(context)])
