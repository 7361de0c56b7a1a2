"""Waiting for a run, tasks or a group of another DAG."""

from collections.abc import Callable, Collection, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Unpack

from aioflow.exceptions import (
    AirflowSkipException,
    DuplicateStateError,
    ExternalDagFailedError,
    ExternalDagNotFoundError,
    ExternalTaskFailedError,
    ExternalTaskGroupFailedError,
    ExternalTaskGroupNotFoundError,
    ExternalTaskNotFoundError,
)
from aioflow.model.arguments import aware, moment
from aioflow.model.host import overridable
from aioflow.model.options import OperatorOptions, SensorOptions
from aioflow.model.runtime.checks import NotYet
from aioflow.model.runtime.invoke import invoke_with_context
from aioflow.model.runtime.stored_runs import tasks_in_group
from aioflow.model.runtime.waits import OR_ANY_FAULT, RUN_STATE, Wait, run_key
from aioflow.model.sensor import BaseSensor
from aioflow.model.states import FINISHED, RunState, TaskState
from aioflow.model.support.names import hint
from aioflow.operators.empty import EmptyOperator
from aioflow.sensors._external_states import ids_of, look, name_run


class ExternalTaskSensor(BaseSensor):
    """Waits until the other DAG's run, or all the named tasks in it, are in `allowed_states`.

    It looks at the latest run with the same logical date, unless `execution_delta`, `execution_date_fn` or
    `external_run_id` chooses another. That run's events wake it, so it polls only for several dates.
    """

    template_fields = (
        "external_dag_id",
        "external_task_id",
        "external_task_ids",
        "external_task_group_id",
        "external_run_id",
    )
    ui_color = "#4db7db"
    may_store_run_ids = True
    # The run ids or logical dates that the last check looked at.
    _runs: Collection[str | float] = ()
    _part: str | None = None

    def __init__(
        self,
        *,
        external_dag_id: Any,
        external_task_id: Any = None,
        external_task_ids: Any = None,
        external_task_group_id: Any = None,
        external_run_id: Any = None,
        allowed_states: Iterable[str | None] | None = None,
        skipped_states: Iterable[str | None] | None = None,
        failed_states: Iterable[str | None] | None = None,
        execution_delta: timedelta | float | None = None,
        execution_date_fn: Callable[..., Any] | None = None,
        check_existence: bool = False,
        poll_interval: timedelta | float | None = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        if poll_interval is not None:
            kwargs.setdefault("poke_interval", poll_interval)
        super().__init__(**kwargs)
        self._at_most_one(
            external_task_id=external_task_id,
            external_task_ids=external_task_ids or None,
            external_task_group_id=external_task_group_id,
        )
        self._at_most_one(
            execution_delta=execution_delta, execution_date_fn=execution_date_fn, external_run_id=external_run_id
        )
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.external_task_ids = (external_task_ids or None) if external_task_id is None else [external_task_id]
        self.external_task_group_id = external_task_group_id
        self.external_run_id = external_run_id
        self.allowed_states = self._states("allowed_states", allowed_states or ["success"])
        self.skipped_states = self._states("skipped_states", skipped_states or [])
        self.failed_states = self._states("failed_states", failed_states or [])
        named = [*self.allowed_states, *self.skipped_states, *self.failed_states]
        if len(set(named)) < len(named):
            raise DuplicateStateError(
                *self.refusal("has a state in more than one of allowed_states, skipped_states and failed_states.").args
            )
        if isinstance(execution_delta, int | float):
            execution_delta = timedelta(seconds=execution_delta)
        self.execution_delta = execution_delta
        self.execution_date_fn = execution_date_fn
        self.check_existence = check_existence

    @overridable
    async def poke(self, context: Any) -> Any:
        ti = context["ti"]
        self._runs = await self._wanted_runs(context)
        task_ids = await self._wanted_tasks(ti)
        if task_ids == []:
            return NotYet(f"DAG {self.external_dag_id!r} has no group {self.external_task_group_id!r} with tasks")
        status, why, task_id = await look(ti.host, self, self._runs, task_ids)
        self._part = self._part_to_watch(task_id, task_ids)
        if status != "waiting" and ti.task.dag.dialect.stores_external_run_ids:
            ti.xcom_push("external_run_ids", await ids_of(ti.host, self.external_dag_id, self._runs))
        if status == "skipped" or (status == "failed" and self.soft_fail):
            raise AirflowSkipException(f"{why}.")
        if status == "failed":
            of_tasks = ExternalTaskFailedError if self.external_task_group_id is None else ExternalTaskGroupFailedError
            raise (ExternalDagFailedError if task_ids is None else of_tasks)(f"{why}.")
        return status == "success" or NotYet(why)

    def plan_wait(self, wait: Wait, context: Any) -> None:
        wait.kind, wait.what = "external", f"DAG {self.external_dag_id}"
        # A wait has one key, so several runs are polled.
        if len(self._runs) == 1:
            (run,) = self._runs
            wait.due, wait.key = None, run_key(self.external_dag_id, run, self._part)
            wait.what = name_run(self.external_dag_id, run)

    def _part_to_watch(self, waited_for: str | None, task_ids: list[str] | None) -> str | None:
        """The least of the run whose change could end the wait."""
        if waited_for is None or task_ids is None:
            return RUN_STATE
        ends_early = {*self.failed_states, *self.skipped_states}
        if "success" in ends_early or not FINISHED.issuperset([*self.allowed_states, *ends_early]):
            return None
        return waited_for + OR_ANY_FAULT * (bool(ends_early) and len(task_ids) > 1)

    async def _wanted_runs(self, context: Any) -> list[str | float]:
        if self.external_run_id is not None:
            return [str(self.external_run_id)]
        if self.execution_date_fn is not None:
            dates = await invoke_with_context(self.execution_date_fn, context, context["logical_date"])
        else:
            dates = datetime.fromtimestamp(context["ti"].run.logical_date, UTC) - (self.execution_delta or timedelta())
        listed = dates if isinstance(dates, list | tuple | set) else [dates]
        return [aware("The result of execution_date_fn", date).timestamp() for date in listed]

    async def _wanted_tasks(self, ti: Any) -> list[str] | None:
        given, group = self.external_task_ids, self.external_task_group_id
        task_ids = [given] if isinstance(given, str) else list(given) if given else None
        if group is None and not self.check_existence:
            return task_ids
        structure = await ti.host.request("dag_structure", dag_id=self.external_dag_id)
        if self.check_existence or ti.task.dag.dialect.awaited_groups_must_exist:
            self._check_existence(structure, task_ids or [])
        return task_ids if group is None else tasks_in_group(structure, group)

    def _check_existence(self, structure: dict[str, Any] | None, task_ids: list[str]) -> None:
        if structure is None:
            advice = "drop check_existence" if self.check_existence else "correct external_dag_id"
            raise ExternalDagNotFoundError(f"There is no DAG {self.external_dag_id!r}. Load it, or {advice}.")
        group_ids = [] if self.external_task_group_id is None else [self.external_task_group_id]
        for kind, wanted, error in (
            ("task", task_ids, ExternalTaskNotFoundError),
            ("group", group_ids, ExternalTaskGroupNotFoundError),
        ):
            known = {item[f"{kind}_id"] for item in structure[f"{kind}s"]}
            for name in wanted:
                if name not in known:
                    raise error(f"DAG {self.external_dag_id!r} has no {kind} {name!r}.{hint(name, known)}")

    def _at_most_one(self, **arguments: Any) -> None:
        given = [name for name, value in arguments.items() if value is not None]
        if len(given) > 1:
            raise self.refusal(f"has {' and '.join(given)}. Keep one.")

    def _states(self, argument: str, given: Iterable[str | None]) -> list[str | None]:
        of_tasks = self.external_task_ids is not None or self.external_task_group_id is not None
        valid: list[str] = list(TaskState if of_tasks else RunState)
        states: list[str | None] = [given] if isinstance(given, str) else list(dict.fromkeys(given))
        for state in states:
            if state not in valid and not (state is None and of_tasks):
                raise self.refusal(
                    f"has {str(state)!r} in {argument}, which is not a state of a {'task' if of_tasks else 'run'}. "
                    f"Use {', '.join(valid)}."
                )
        return states


class ExternalTaskMarker(EmptyOperator):
    """An empty task that a task of another DAG depends on. Clearing it clears that task, and all below that.

    Markers among those are followed in turn, up to `recursion_depth`. If one cannot be, nothing is cleared.
    """

    template_fields = ("external_dag_id", "external_task_id", "logical_date")
    ui_color = "#4db7db"

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str,
        logical_date: datetime | str | None = None,
        execution_date: datetime | str | None = None,
        recursion_depth: int = 10,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.logical_date = self.execution_date = logical_date or execution_date
        self.recursion_depth = recursion_depth

    def marked_task(self, own_date: float) -> tuple[str, str, float, int]:
        """The DAG, task and logical date that a clear goes on to, and how many markers in a row it may follow."""
        date = moment("logical_date", self.logical_date).timestamp() if self.logical_date else own_date
        return str(self.external_dag_id), str(self.external_task_id), date, self.recursion_depth
