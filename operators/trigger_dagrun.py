"""Starting a run of another DAG from a task."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Unpack

from aioflow.exceptions import (
    AirflowException,
    AirflowSkipException,
    DagDefinitionError,
    InvalidRequest,
    RunConflict,
)
from aioflow.model import arguments as check
from aioflow.model.host import overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.stored_runs import runs_matching
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.triggers import check_execution_timeout, try_deadline
from aioflow.model.runtime.waits import RUN_STATE, Park, Wait, run_key
from aioflow.model.schedules.timetable import iso, seconds
from aioflow.model.states import FINISHED, RunState
from aioflow.model.values import codec


class TriggerDagRunOperator(BaseOperator):
    """Starts a run, and may wait for it. The wait holds no slot, and is woken by the run's own events.

    So `poke_interval` and `deferrable` change only how the wait is shown. A try that follows one which a crash or a
    shutdown cut off finds that try's run, and does not start another.

    An ordinary retry does start another. If the named run exists, the task fails, unless it has `reset_dag_run` or
    `skip_when_already_exists`. The run's id is the XCom `trigger_run_id`. In a native DAG, cancelling the parent
    cancels a run that it waits for.

    Under `aioflow run`, a run that it waits for needs its DAG in the given file or folder. One that it does not wait
    for is left `queued` for the home's next engine.
    """

    template_fields: Collection[str] = (
        "trigger_dag_id",
        "trigger_run_id",
        "logical_date",
        "conf",
        "wait_for_completion",
        "skip_when_already_exists",
    )
    template_fields_renderers = {"conf": "py"}
    ui_color = "#ffefeb"
    # The id of the run may have been made from `conf`.
    xcom_from_outside = True

    def __init__(
        self,
        *,
        trigger_dag_id: str,
        trigger_run_id: str | None = None,
        conf: Mapping[str, Any] | str | None = None,
        logical_date: datetime | str | None = None,
        execution_date: datetime | str | None = None,
        reset_dag_run: bool = False,
        wait_for_completion: bool | str = False,
        poke_interval: timedelta | float = 60,
        allowed_states: Sequence[str] | None = None,
        failed_states: Sequence[str] | None = None,
        skip_when_already_exists: bool | str = False,
        fail_when_dag_is_paused: bool = False,
        deferrable: bool = False,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.trigger_dag_id = trigger_dag_id
        self.trigger_run_id = trigger_run_id
        self.conf = conf
        self.logical_date = logical_date or execution_date
        self.reset_dag_run = reset_dag_run
        self.wait_for_completion = wait_for_completion
        self.poke_interval = poke_interval
        self.allowed_states = list(allowed_states or [RunState.SUCCESS])
        self.failed_states = list([RunState.FAILED] if failed_states is None else failed_states)
        self.skip_when_already_exists = skip_when_already_exists
        self.fail_when_dag_is_paused = fail_when_dag_is_paused
        self.deferrable = deferrable
        for state in (*self.allowed_states, *self.failed_states):
            if state not in list(RunState):
                raise DagDefinitionError(f"Task {self.task_id!r}: a run is {', '.join(RunState)}, never {state!r}.")

    @overridable
    async def execute(self, context: Any) -> None:
        ti = instance_of(context)
        number = ti.runs_triggered
        ti.runs_triggered += 1
        # Parking runs the whole task again, so it is not for a call from another operator's code, or from a loop.
        parks = number == 0 and ti.task is self
        run_id = ti.wait.data if parks and ti.wait is not None else await self._trigger(ti, number)
        ti.show("triggered", [self.trigger_dag_id, run_id])
        name = f"run {run_id} of DAG {self.trigger_dag_id!r}"
        while _is_true(self.wait_for_completion) and not await self._has_arrived(ti, run_id, name):
            check_execution_timeout(ti, ti.host.now())
            if parks:
                key, deadline = run_key(self.trigger_dag_id, run_id, RUN_STATE), try_deadline(ti)
                raise Park(Wait(name, "external", deadline=deadline, key=key, data=run_id, deferred=self.deferrable))
            with ti.host.idle(ti):
                await ti.host.sleep(check.duration("poke_interval", self.poke_interval).total_seconds())

    async def _has_arrived(self, ti: TaskInstance, run_id: str, name: str) -> bool:
        found = await ti.host.request("external_state", dag_id=self.trigger_dag_id, run_id=run_id, task_ids=[])
        state = found["state"] if found else "deleted"
        if state in self.allowed_states and state not in self.failed_states:
            return True
        if state in self.failed_states or state in FINISHED or found is None:
            raise AirflowException(
                f"The {name} is {state}, and this task needs it to be {' or '.join(self.allowed_states)}."
            )
        return False

    async def _trigger(self, ti: TaskInstance, number: int) -> str:
        date = seconds(ti.task.dag.moment("logical_date", self.logical_date)) if self.logical_date else None
        run_id, is_own = await ti.host.request(
            "trigger_from_task",
            source=[ti.dag_id, ti.run_id, ti.task.stored_id, ti.map_index, ti.try_number],
            number=number,
            dag_id=self.trigger_dag_id,
            run_id=str(self.trigger_run_id) if self.trigger_run_id else None,
            logical_date=date,
            conf=codec.encode(self._conf(), limit=codec.MAX_INPUT_BYTES),
            reset=self.reset_dag_run,
            refuse_paused=self.fail_when_dag_is_paused,
            awaited=_is_true(self.wait_for_completion),
        )
        if not is_own:
            problem = f"DAG {self.trigger_dag_id!r} already has the run {run_id}."
            if _is_true(self.skip_when_already_exists):
                raise AirflowSkipException(problem)
            raise RunConflict(f"{problem} Set reset_dag_run to run it again, or skip_when_already_exists.")
        self.log.info("Triggered run %s of DAG %s.", run_id, self.trigger_dag_id)
        ti.xcom_push("trigger_run_id", run_id)
        if ti.task.dag.dialect.triggered_runs_look_manual:
            # In the zone that it was given in, as Airflow leaves it.
            given = (
                self.logical_date or (await runs_matching(dag_id=self.trigger_dag_id, run_id=run_id))[0].logical_date
            )
            in_its_zone = check.aware("logical_date", given, ti.task.dag.default_timezone)
            ti.xcom_push("trigger_logical_date_iso", in_its_zone.isoformat())
        elif date is not None:
            ti.xcom_push("trigger_logical_date_iso", iso(date))
        return str(run_id)

    def _conf(self) -> dict[str, Any]:
        conf: Any = self.conf or {}
        try:
            conf = json.loads(conf) if isinstance(conf, str) else conf
        except ValueError as error:
            raise InvalidRequest(f"conf is text, but not JSON ({error}). Give a dict, or use `| tojson`.") from None
        if not isinstance(conf, Mapping) or not all(isinstance(name, str) for name in conf):
            raise InvalidRequest(f"conf must be a dict with text keys, not {conf!r:.80}.")
        return dict(conf)


def _is_true(flag: object) -> bool:
    """A template gives text."""
    return flag.strip().lower() not in ("", "false", "no", "0", "none") if isinstance(flag, str) else bool(flag)
