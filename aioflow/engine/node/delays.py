"""What only the leader knows of work that is held up, for `engine.health()` and `engine.attention()`."""

from collections.abc import Iterator
from typing import Any

from aioflow.engine.execution.attempts import Attempt, Attempts
from aioflow.engine.execution.stuck_work import LONG_WAIT, StuckWork
from aioflow.engine.node.deadlocks import DeadlockSearch
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.runs.schedule_states import Schedules
from aioflow.engine.schedules.named_schedules import NamedSchedules
from aioflow.engine.support.commands import query
from aioflow.secrets.masking import mask
from aioflow.store.queries.attention import Finding


class Delays(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        schedules: Schedules,
        named_schedules: NamedSchedules,
        attempts: Attempts,
        stuck_work: StuckWork,
        run_limits: RunLimits,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._schedules = schedules
        self._named_schedules = named_schedules
        self._attempts = attempts
        self._stuck_work = stuck_work
        self._run_limits = run_limits

    @query("warnings")
    async def warnings(self) -> list[str]:
        waiting = await self._stuck_work.waiting_runs() + await self._named_schedules.orphans()
        found = await self._deadlocks()
        for dag_id, runs in self._missing_dags().items():
            found.append(f"DAG {dag_id!r} is not loaded, and {runs} of its runs wait{'s' * (runs == 1)} for it.")
        if stuck := self._still_running():
            first = f"{stuck[0].task.task_id!r} of DAG {stuck[0].run.dag_id!r}"
            found.append(
                f"1 task was told to stop and is still running, so it keeps its slots. It is {first}."
                if len(stuck) == 1
                else f"{len(stuck):,} tasks were told to stop and are still running, so they keep their slots. "
                f"One is {first}."
            )
        return list(map(mask, found + self._stuck_work.warnings() + waiting))

    @query("delays")
    async def find(self) -> dict[str, list[list[Any]]]:
        """The fields of each `Finding`, by the kind of concern."""
        stuck = [*self._stuck(), *await self._waiting_for_limits()]
        for dag_id, run_id, cause in await self._stuck_work.stranded():
            stuck.append(Finding(f"A run {cause}", dag_id, run_id, None, 0, more=True))
        stuck += (Finding(warning, "", None, None, 0) for warning in await self._deadlocks())
        return {"stuck": list(map(list, stuck)), "late": list(map(list, self._overdue()))}

    async def _deadlocks(self) -> list[str]:
        return await DeadlockSearch(self.store, self._catalog, self._run_limits).warnings()

    def _missing_dags(self) -> dict[str, int]:
        """How many runs wait for each."""
        missing = (live for live in self._catalog.dags.values() if live.dag is None)
        return {live.dag_id: live.runs.unfinished for live in missing if live.runs.unfinished}

    def _still_running(self) -> list[Attempt]:
        return [attempt for attempt in self._attempts.lingering.values() if attempt.released]

    def _overdue(self) -> Iterator[Finding]:
        for dag_id, schedule in self._schedules.by_dag.items():
            dag, coming = schedule.live.dag, schedule.cursor.coming
            # One that also needs an asset's update is meant to wait.
            on_time_alone = dag is not None and not dag.timetable.asset_gated and not schedule.live.paused
            if on_time_alone and coming is not None and self.now() - coming.run_after >= LONG_WAIT:
                yield Finding(
                    "A scheduled run is overdue, and has not been made.", dag_id, None, None, coming.run_after
                )

    def _stuck(self) -> Iterator[Finding]:
        work = self._stuck_work
        for dag_id, task in work.oldest().items():
            if self.now() - (since := task.waiting[1]) >= LONG_WAIT:
                cause = f"Tasks wait for {work.cause(self.admission.blocker(task))}."
                yield Finding(cause, dag_id, task.run.run_id, task.task_id, since, self._catalog[dag_id].limit.backlog)
        for dag_id, runs in self._missing_dags().items():
            yield Finding("Runs wait for a DAG that is not loaded.", dag_id, None, None, 0, runs)
        for attempt in self._still_running():
            cause = "Tasks were told to stop and are still running, so they keep their slots."
            yield Finding(cause, attempt.run.dag_id, attempt.run.run_id, attempt.task.task_id, 0)
        for warnings in work.other_warnings:
            yield from (Finding(warning, "", None, None, 0) for warning in warnings())

    async def _waiting_for_limits(self) -> list[Finding]:
        return [
            Finding("Runs wait for a limit of their DAG.", live.dag_id, run_id, None, due, more=True)
            for live in list(self._catalog.dags.values())
            if live.dag is not None and live.dag.limits and not live.paused
            for run_id, due in await self.store.limits.first_waiting(live.dag_id)
            if self.now() - due >= LONG_WAIT
        ]
