"""What has waited for long, for `health()` and metrics. It is worked out only when asked for."""

from collections import Counter
from collections.abc import Callable
from datetime import timedelta

from aioflow.core.admission import Limit
from aioflow.core.records import LiveTask
from aioflow.engine.execution.callbacks import Callbacks
from aioflow.engine.execution.limit_names import name_limit
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part

# Seconds for which a task or a run may wait for a slot before it is reported.
LONG_WAIT = 600.0
# Seconds for which a callback that ran out of time is reported.
REMEMBERED = 3600.0


class StuckWork(Part):
    def __init__(self, context: Context, catalog: Catalog, callbacks: Callbacks) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._callbacks = callbacks
        self.other_warnings: list[Callable[[], list[str]]] = []

    def longest_waits(self) -> dict[str, float]:
        """By loaded DAG, the seconds for which its oldest task has waited for a slot. Any thread may call this."""
        now, loaded = self.now(), [live for live in list(self._catalog.dags.values()) if live.dag is not None]
        waits = dict.fromkeys((live.dag_id for live in loaded), 0.0)
        return waits | {dag_id: max(now - task.waiting[1], 0) for dag_id, task in self.oldest().items()}

    def warnings(self) -> list[str]:
        now = self.now()
        found = [self._describe(task, now) for task in self.oldest().values() if now - task.waiting[1] >= LONG_WAIT]
        found += (warning for warnings in self.other_warnings for warning in warnings())
        return found + [
            f"A callback of DAG {dag_id!r} was given up {_span(now - at)} ago, as it outlasted callback_timeout."
            for dag_id, at in self._callbacks.last_timeout.items()
            if now - at < REMEMBERED
        ]

    async def waiting_runs(self) -> list[str]:
        """Runs that wait for their DAG's limits or for another DAG are outside memory, so this asks the store."""
        return [
            f"Run {run_id!r} of DAG {dag_id!r} {cause} `aioflow why {dag_id} {run_id}` says more."
            for dag_id, run_id, cause in await self.stranded()
        ] + [
            f"Run {run_id!r} of DAG {live.dag_id!r} was due {_span(self.now() - due)} ago, and waits for one of that "
            f"DAG's limits. `aioflow why {live.dag_id} {run_id}` says more."
            for live in list(self._catalog.dags.values())
            if live.dag is not None and live.dag.limits and not live.paused
            for run_id, due in await self.store.limits.first_waiting(live.dag_id)
            if self.now() - due >= LONG_WAIT
        ]

    async def stranded(self) -> list[tuple[str, str, str]]:
        """For each DAG that starts no runs, one run that waits for it: the ids of that, and the cause."""
        return [
            (dag_id, run_id, f"waits for DAG {awaited!r}, which {halt}.")
            for awaited, dag_id, run_id in await self.store.runs.one_waiter_of_each_dag()
            if awaited != dag_id and (halt := await self._halt(awaited))
        ]

    async def _halt(self, dag_id: str) -> str:
        live = self._catalog.dags.get(dag_id)
        if live is None or live.dag is None:
            return "is not loaded"
        if live.paused:
            return "is paused"
        # Runs of two capped DAGs may each wait for a child of the other.
        queued = await self.store.runs.next_due(dag_id, ("queued",), 1) if live.runs.room <= 0 else []
        is_late = any(self.now() - first.wake_at >= LONG_WAIT for first in queued)
        return "has long had runs queued behind its max_active_runs" if is_late else ""

    def oldest(self) -> dict[str, LiveTask]:
        """By loaded DAG that is not paused, the task that has waited longest for a slot."""
        oldest: dict[str, LiveTask] = {}
        for task in self.admission.queued_tasks():
            dag_id, (ticket, since) = task.run.dag_id, task.waiting
            # One whose wait has only just begun has no time yet.
            if ticket and ticket == task.ticket and (dag_id not in oldest or since < oldest[dag_id].waiting[1]):
                oldest[dag_id] = task
        lives = self._catalog.dags
        return {dag_id: task for dag_id, task in oldest.items() if lives[dag_id].dag and not lives[dag_id].paused}

    def _describe(self, task: LiveTask, now: float) -> str:
        run, count = task.run, self._catalog[task.run.dag_id].limit.backlog
        others = f", as the first of {count:,} in that DAG" if count > 1 else ""
        return (
            f"Task {task.task_id!r} of DAG {run.dag_id!r} has waited {_span(now - task.waiting[1])} for "
            f"{self.cause(self.admission.blocker(task))}{others}. `aioflow why {run.dag_id} {run.run_id}` says more."
        )

    def cause(self, blocker: Limit | None) -> str:
        if blocker is None:
            used = Counter({dag_id: live.limit.used for dag_id, live in self._catalog.dags.items()})
            [(dag_id, slots)] = used.most_common(1)
            return f"one of the engine's slots, of which DAG {dag_id!r} holds {slots:,}"
        return name_limit(blocker) + (", which has no slots" if blocker.kind == "pool" and not blocker.size else "")


def _span(seconds: float) -> timedelta:
    return timedelta(seconds=max(int(seconds), 0))
