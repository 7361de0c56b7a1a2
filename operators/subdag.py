"""Running a whole DAG as one task of another, as Airflow 1.10 and 2 do."""

from collections.abc import Mapping
from datetime import timedelta
from enum import Enum
from typing import Any, Unpack

from aioflow.exceptions import AirflowException, AirflowSensorTimeout, AirflowSkipException, DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.dag import DAG
from aioflow.model.host import overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.triggers import check_execution_timeout, try_deadline
from aioflow.model.runtime.waits import RUN_STATE, Park, Wait, run_key
from aioflow.model.schedules.timetables import NullTimetable
from aioflow.model.states import FINISHED
from aioflow.model.values import codec
from aioflow.operators.branch import SkipMixin


class SkippedStatePropagationOptions(Enum):
    ALL_LEAVES = "all_leaves"
    ANY_LEAF = "any_leaf"


class SubDagOperator(BaseOperator, SkipMixin):
    """Runs a DAG whose id is `parent.task` as one task. It holds no slot while it waits, and cannot be mapped.

    The inner run has the outer run's dates. A retry runs the inner tasks that failed, and clearing runs them all.
    `propagate_skipped_state` skips this task's children if any, or all, of the inner leaves were skipped. Cancelling
    the parent cancels the inner run, and pausing it does not stop one that has begun. `mode` and `poke_interval`
    change nothing.
    """

    ui_color = "#555"
    ui_fgcolor = "#fff"
    subdag: DAG

    def __init__(
        self,
        *,
        subdag: DAG,
        conf: Mapping[str, Any] | None = None,
        propagate_skipped_state: SkippedStatePropagationOptions | None = None,
        timeout: timedelta | float = timedelta(days=7),
        soft_fail: bool = False,
        mode: str = "poke",
        poke_interval: timedelta | float = 60,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        if self.expansion is not None:
            raise DagDefinitionError(f"Task {self.task_id!r}: a SubDAG cannot be mapped. Map a task group instead.")
        names = [f"{self.dag.dag_id}.{name}" for name in (self.task_id, kwargs["task_id"])]
        if not isinstance(subdag, DAG) or subdag.dag_id not in names:
            raise DagDefinitionError(
                f"Task {self.task_id!r}: subdag must be a DAG with the id {names[1]!r}, but it is {subdag!r}."
            )
        self.subdag = subdag
        self.conf = check.mapping("conf", conf or {})
        self.propagate_skipped_state = propagate_skipped_state and SkippedStatePropagationOptions(
            propagate_skipped_state
        )
        self.timeout = check.duration("timeout", timeout)
        self.soft_fail = soft_fail
        self.mode = mode
        self.poke_interval = poke_interval
        # Its runs come from this task alone, whatever schedule it copied from its parent.
        subdag.parent_dag, subdag.timetable, subdag.is_paused_upon_creation = self.dag, NullTimetable(), False
        subdag.auto_register = True

    @overridable
    async def execute(self, context: Any) -> None:
        ti: TaskInstance = context["ti"]
        dag_id = self.subdag.dag_id
        run_id = await self._start(ti) if ti.wait is None else ti.wait.data
        leaves = [task.task_id for task in self.subdag.leaves] if self.propagate_skipped_state else []
        found = await ti.host.request("external_state", dag_id=dag_id, run_id=run_id, task_ids=leaves)
        state = found["state"] if found else "deleted"
        if state == "success":
            self._pass_on_skips(ti, [leaf_state == "skipped" for *_, leaf_state in found["tasks"]])
            return
        name = f"run {run_id} of the SubDAG {dag_id!r}"
        if state in FINISHED or found is None:
            raise AirflowException(f"The {name} is {state}. Its tasks' logs say why.")
        # A cluster policy may have assigned a number.
        timeout = check.duration("timeout", self.timeout)
        now, limit = ti.host.now(), (ti.first_started_at or ti.started_at) + timeout.total_seconds()
        check_execution_timeout(ti, now)
        if now >= limit:
            error = AirflowSkipException if self.soft_fail else AirflowSensorTimeout
            raise error(f"The {name} did not end within the task's timeout of {timeout}.")
        deadline = min(limit, try_deadline(ti) or limit)
        raise Park(Wait(name, "external", deadline=deadline, key=run_key(dag_id, run_id, RUN_STATE), data=run_id))

    async def _start(self, ti: TaskInstance) -> str:
        run_id: str = await ti.host.request(
            "start_subdag",
            dag_id=self.subdag.dag_id,
            parent=[ti.dag_id, ti.run_id],
            conf=codec.encode(self.conf, limit=codec.MAX_INPUT_BYTES),
            afresh=not ti.first_started_at,
        )
        self.log.info("Waiting for run %s of the SubDAG %s.", run_id, self.subdag.dag_id)
        return run_id

    def _pass_on_skips(self, ti: TaskInstance, skipped: list[bool]) -> None:
        enough = all if self.propagate_skipped_state is SkippedStatePropagationOptions.ALL_LEAVES else any
        if skipped and enough(skipped):
            self.skip(ti, sorted(self.downstream_task_ids))
