"""Finds a step's callbacks again after a restart. Its code is not stored, and its caller may have ended."""

from typing import Any

from aioflow.core.records import LiveTask, Step
from aioflow.core.undo import instance_of
from aioflow.model.operator import BaseOperator
from aioflow.model.taskflow import task
from aioflow.model.undo import names as undo_names


def operator_for_callbacks(step: Step) -> BaseOperator | None:
    """It lacks the step's arguments."""
    dag, name = step.run.plan.dag, step.facts.callbacks
    assert dag is not None
    decorated = undo_names.find(dag, name) if name else task(_nothing)
    if decorated is None:
        return None
    operator: BaseOperator = decorated.as_step(dag)
    operator.task_id = step.task_id
    if (caller := _identity(step.calls.caller)) is not None:
        operator.step_identity = (*caller, step.name, step.number, step.digest)
    return operator


def _nothing() -> None:
    """Stands for a step that has only the callbacks of its DAG's `default_args`."""


def _identity(record: LiveTask | None) -> tuple[Any, ...] | None:
    """As `TaskInstance.identity`, unless it is below an undo or a task that the code has dropped."""
    if type(record) is not Step:
        return instance_of(record).identity if record is not None and record.task_id in record.run.tasks else None
    caller, again = _identity(record.calls.caller), [f"again {record.facts.generation}"] * bool(record.facts.generation)
    return caller and (*caller, record.name, record.number, record.digest, *again)
