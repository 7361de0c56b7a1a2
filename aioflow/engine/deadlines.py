"""A DAG's deadline alerts. Each is an alarm on its run, which is dropped if the run ends first."""

from typing import TYPE_CHECKING

from aioflow.core.records import Run
from aioflow.engine.callbacks import Callback
from aioflow.model.attempt import run_callbacks
from aioflow.model.dag_run import moment

if TYPE_CHECKING:
    from aioflow.engine.leader import Leader


class Deadlines:
    def __init__(self, leader: "Leader") -> None:
        self.leader = leader
        leader.runs.on_accept.append(self._set_alarms)
        leader.runs.alarms["deadline"] = self._ring
        leader.callbacks.kinds["deadline"] = self._call_back

    def _set_alarms(self, run: Run) -> None:
        dag = run.plan.dag
        if dag is not None and dag.deadline:
            for number, alert in enumerate(dag.deadline, 1):
                due = alert.due(run, self.leader.now())
                self.leader.runs.add_alarm(run, f"deadline {number} {due}", due)

    def _ring(self, run: Run, name: str) -> None:
        # The alert's number stands where a try's would, and keeps the rows of several alerts apart.
        _, number, due = name.split()
        self.leader.rules().changes.callbacks.append((run, None, "deadline", int(number), due))

    async def _call_back(self, callback: Callback) -> None:
        ti, number = callback.ti, callback.try_number
        # The DAG may have lost the alert since the run began.
        for alert in ti.task.dag.deadline[number - 1 : number]:
            context = ti.context
            context["deadline"] = {"name": alert.name, "deadline_time": moment(float(callback.error))}
            await run_callbacks(ti, [alert.callback.bound_to(context)])
