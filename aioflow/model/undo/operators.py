"""`@task(undo=refund)`: checking the argument, and making the operator that runs it on one result."""

from contextvars import Context
from typing import TYPE_CHECKING, Any, NoReturn

from aioflow.exceptions import AirflowFailException, DagDefinitionError
from aioflow.model.arguments import function
from aioflow.model.durable.calls import Argument
from aioflow.model.support.signature import signature_of
from aioflow.model.taskflow import Task, task
from aioflow.model.templates.rendering import literal

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.operator import BaseOperator

# An undo has no place in the graph, no undo of its own, and runs in the engine, since no other process could find it.
_FIXED = {"task_id": "undo", "dag": None, "task_group": None, "undo": None, "queue": None}


def as_task(undo: Any) -> "Task[..., Any, Any, ...]":
    return undo if isinstance(undo, Task) else task(undo)


def checked_undo(task_id: str, undo: Any) -> "Task[..., Any, Any, ...]":
    """As a task. It is built once now, so that a bad setting does not wait for a failure to show."""
    where = f"Task {task_id!r}: undo"
    declared = as_task(function(where, undo))
    if declared.kwargs.get("runner") == "process" or declared.kwargs.get("queue") not in (None, "default"):
        raise DagDefinitionError(f"{where} runs in the engine's own process. Remove its runner= and queue=.")
    if declared.is_setup or declared.is_teardown:
        raise DagDefinitionError(f"{where} cannot be a setup or a teardown. Give a plain task or a function.")
    try:
        _build(declared, Argument("", False), {})
    except DagDefinitionError as error:
        raise DagDefinitionError(f"{where}: {error}") from None
    return declared


def undo_operator(
    undo: "Task[..., Any, Any, ...]", dag: "DAG", result: str = "", untrusted: bool = False
) -> "BaseOperator":
    operator = _build(undo, Argument(result, untrusted), dag.default_args)
    operator._dag = dag
    return operator


def failing_undo(reason: str) -> "Task[..., Any, Any, ...]":
    """Stands in for an undo that cannot run, so that it shows as a failed one."""

    async def missing() -> NoReturn:
        raise AirflowFailException(reason)

    return task(missing)


def _build(undo: "Task[..., Any, Any, ...]", result: Argument, default_args: Any) -> "BaseOperator":
    settings: dict[str, Any] = {"runner": None, **undo.kwargs, **_FIXED, "weight_rule": "absolute"}
    settings["default_args"] = {**default_args, **(undo.kwargs.get("default_args") or {})}
    signature = signature_of(undo.function)
    takes_it = signature.takes_any_positional or (signature.positional and signature.positional[0] not in undo._shared)
    shared = {name: literal(value) for name, value in undo._shared.items()}
    # In a context of its own no DAG is open, so it joins none.
    return Context().run(undo.override(**settings)._add, (result,) if takes_it else (), shared)
