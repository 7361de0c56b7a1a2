"""Prometheus metrics, counted from events by a named subscription."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from aioflow.engine.api.engine import Engine
from aioflow.engine.events.stream import Event, Notice
from aioflow.exceptions import AirflowNotFoundException, MissingExtra
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError:
    raise MissingExtra("aioflow.metrics", "prometheus") from None

BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800, 7200, 43200)
_TRY_ENDS = ("success", "failed", "skipped", "up_for_retry")


def export_metrics(engine: Engine, registry: CollectorRegistry = REGISTRY, *, name: str = "prometheus") -> None:
    """Keep aioflow's metrics in a registry. Of several processes one counts at a time, so sum over them.

    - `aioflow_runs_total`, `aioflow_tasks_total`: runs and task instances that entered each state.
    - `aioflow_run_duration_seconds`, `aioflow_task_duration_seconds`: histograms of runs, and of tries.
    - `aioflow_tasks_running`: tries that began since this process took up the counting.
    - `aioflow_oldest_waiting_task_seconds`: how long each DAG's oldest ready task has waited for a slot. Only the
      leader's own registry has it, and not in multiprocess mode.

    Each has the label `dag_id`. The totals and the durations of runs also have `state`, and tasks' totals and durations
    have `task_id`.

    For workers behind one port, use prometheus_client's multiprocess mode. The counting is the subscription `name`:
    unsubscribe it if you stop exporting, or it keeps events from being pruned. It needs the `prometheus` extra.
    """
    engine.subscribe(name, _Metrics(engine, registry).count, retries=3)
    registry.register(_LongestWaits(engine))


class _LongestWaits(Collector):
    """No event marks the passing of time, so this is read from the leader at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        ages = GaugeMetricFamily(
            "aioflow_oldest_waiting_task_seconds",
            "The longest present wait for a slot.",
            labels=["dag_id"],
        )
        if (session := self._engine._session) is not None and (leader := session.leader) is not None:
            for dag_id, seconds in leader.stuck_work.longest_waits().items():
                ages.add_metric([dag_id], seconds)
        yield ages


class _Metrics:
    def __init__(self, engine: Engine, registry: CollectorRegistry) -> None:
        self._engine = engine
        self._began: dict[tuple[str, str, str | None, int], datetime] = {}
        run, task = ["dag_id", "state"], ["dag_id", "task_id", "state"]
        self._runs = Counter("aioflow_runs", "Runs that entered a state.", run, registry=registry)
        self._tasks = Counter("aioflow_tasks", "Task instances that entered a state.", task, registry=registry)
        self._run_seconds = Histogram(
            "aioflow_run_duration_seconds", "From a run's start to its end.", run, buckets=BUCKETS, registry=registry
        )
        self._task_seconds = Histogram(
            "aioflow_task_duration_seconds", "How long tries ran.", task[:2], buckets=BUCKETS, registry=registry
        )
        self._running = Gauge(
            "aioflow_tasks_running", "Tries that are running.", run[:1], multiprocess_mode="livesum", registry=registry
        )

    async def count(self, event: Event) -> None:
        if event.task_id is None:
            await self._count_run(event)
        else:
            self._count_task(event)

    async def _count_run(self, event: Event) -> None:
        if isinstance(event.state, Notice):
            return
        # A run may last for weeks and outlive this process, so its start is read rather than remembered.
        with suppress(AirflowNotFoundException):
            if event.state in FINISHED:
                info = await (await self._engine.get_run(event.dag_id, event.run_id)).info()
                if info.started_at and info.ended_at:
                    seconds = (info.ended_at - info.started_at).total_seconds()
                    self._run_seconds.labels(event.dag_id, event.state).observe(seconds)
        self._runs.labels(event.dag_id, event.state).inc()

    def _count_task(self, event: Event) -> None:
        # A label for each iteration of a loop would make series without end.
        task_id, _ = split_iteration(event.task_id or "")
        self._tasks.labels(event.dag_id, task_id, event.state or "cleared").inc()
        if isinstance(event.state, Notice):
            return
        instance = event.dag_id, event.run_id, event.task_id, event.map_index
        if (began := self._began.pop(instance, None)) is not None:
            self._running.labels(event.dag_id).dec()
            if event.state in _TRY_ENDS:
                self._task_seconds.labels(event.dag_id, task_id).observe((event.at - began).total_seconds())
        if event.state == "running":
            self._began[instance] = event.at
            self._running.labels(event.dag_id).inc()
