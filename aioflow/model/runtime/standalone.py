"""Operators in unit tests: a try that runs in the caller's own thread, with no engine, so that mocks apply."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, copy_context
from datetime import datetime
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from aioflow.exceptions import AirflowException
from aioflow.model.dag import DAG
from aioflow.model.host import ambient, on_loop
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.attempt import drive, run_attempt, run_callbacks
from aioflow.model.runtime.run_facts import NO_RUN_FACTS
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.schedules.schedule import following, manual_interval
from aioflow.model.schedules.timetable import Bounds, iso
from aioflow.secrets.masking import mask

T = TypeVar("T")

LOGGER = logging.getLogger("aioflow.task")

_runs: "WeakKeyDictionary[DAG, dict[float, StandaloneRun]]" = WeakKeyDictionary()
"""By logical date, so that a task finds the XComs of those that the test ran before it."""


def _needs_engine() -> AirflowException:
    return AirflowException("This needs an engine, and the task was run without one. Use dag.test().")


class StandaloneHost:
    resources: Mapping[str, Any] = {}
    trust_conf = keeps_services = False
    base_url = "http://localhost:8080"

    def __init__(self) -> None:
        self._secrets = ambient.get()

    def variable(self, key: str) -> str | None:
        return None if self._secrets is None else self._secrets.variable(key)

    def connection(self, conn_id: str) -> str | None:
        return None if self._secrets is None else self._secrets.connection(conn_id)

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def idle(self, ti: TaskInstance) -> AbstractContextManager[None]:
        return nullcontext()

    def service(self, factory: Callable[[], T]) -> T:
        return factory()

    async def request(self, name: str, /, **arguments: Any) -> Any:
        if name not in ("previous_run", "publish"):
            raise _needs_engine()

    def write_log(self, ti: TaskInstance, text: str) -> None:
        LOGGER.info("%s", mask(text.rstrip()))

    async def to_thread(self, function: Callable[..., T], /, *args: Any) -> T:
        return await asyncio.to_thread(function, *args)

    def on_own_loop(self) -> bool:
        return bool(on_loop())

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run(coroutine)


class StandaloneRun:
    run_type, state, partition, facts, asset_events = "manual", "running", None, NO_RUN_FACTS, ()
    schedule = ""

    def __init__(self, dag: DAG, logical_date: float, interval: tuple[float, float] | None = None) -> None:
        self.dag_id, self.run_id, self.conf = dag.dag_id, f"manual__{iso(logical_date)}", "{}"
        self.logical_date = self.run_after = logical_date
        self.interval_start, self.interval_end = interval or manual_interval(dag, logical_date)
        self.started_at = time.time()
        self.ended: dict[str, tuple[str, dict[str, str]]] = {}
        """The state and the XComs of each task that has run."""

    def xcom(self, task_id: str, key: str, map_index: int) -> str | None:
        return self.ended[task_id][1].get(key) if task_id in self.ended else None

    def latest_xcom(self, key: str, without: Collection[str] = ()) -> str | None:
        pushed = (self.xcom(task_id, key, -1) for task_id in reversed(self.ended) if task_id not in without)
        return next(filter(None, pushed), None)

    def lacks_result(self, *which: Any) -> bool:
        return False

    def task_states(self, task_id: str | None = None, map_index: int = -1) -> list[Any]:
        return [(name, -1, state, 1, 0.0, 0.0) for name, (state, _) in self.ended.items()]

    def mapped_xcoms(self, *which: Any) -> Any:
        raise _needs_engine()

    input_length = input_item = mapped_xcoms


class StandaloneInstance(TaskInstance):
    can_park = False

    def __init__(self, task: BaseOperator, run: StandaloneRun) -> None:
        super().__init__(task, run, StandaloneHost(), -1, 1, time.time())
        self._declared, self._run = task, run

    def render_templates(self, context: Any = None, jinja_env: Any = None) -> BaseOperator:
        """In place, since the test goes on to read the operator that it holds."""
        self.task.render_template_fields(self.context if context is None else context, jinja_env)
        return self.task

    def attempt(self) -> None:
        """One try, with its callbacks. Raises what the task raises."""
        if self._declared.expansion is not None or on_loop():
            raise _needs_engine()
        copy_context().run(self._attempt)

    def _attempt(self) -> None:
        self.task, self.state, self.context_values, self.pushed = self._declared, "running", None, {}
        outcome = drive(run_attempt(self))
        self.state, self.ended_at = outcome.state, time.time()
        if outcome.state == "parked":
            raise _needs_engine()
        self._run.ended |= {task_id: ("skipped", {}) for task_id in outcome.effects.skip}
        self._run.ended[self.task_id] = outcome.state, outcome.xcom
        self.context["exception"] = outcome.exception
        kind = "failure" if outcome.state == "failed" else outcome.state
        drive(run_callbacks(self, self.task.callbacks_for(kind), self.context))
        if outcome.exception is not None:
            raise outcome.exception


def run_on(dag: DAG, logical_date: float, interval: tuple[float, float] | None = None) -> StandaloneRun:
    runs = _runs.setdefault(dag, {})
    if logical_date not in runs:
        runs[logical_date] = StandaloneRun(dag, logical_date, interval)
    return runs[logical_date]


def run_named(dag: DAG, run_id: str | None) -> StandaloneRun | None:
    return next((run for run in _runs.get(dag, {}).values() if run.run_id == run_id), None)


def forget_runs(dag: DAG) -> int:
    """Gives how many task instances that was."""
    return sum(len(run.ended) for run in _runs.pop(dag, {}).values())


def run_between(task: BaseOperator, start_date: datetime | None, end_date: datetime | None) -> None:
    """Once for the first date, and once for each later one that the schedule has up to the last."""
    dag, now = task.dag, time.time()
    first, last = (
        dag.moment(name, date).timestamp() if (date := given or getattr(task, name)) else now
        for name, given in (("start_date", start_date), ("end_date", end_date))
    )
    bounds = Bounds(first, last, True)
    slot = following(dag.timetable, None, bounds, now)
    if slot is None or slot.start != first:
        StandaloneInstance(task, run_on(dag, first)).attempt()
    while slot is not None:
        StandaloneInstance(task, run_on(dag, slot.start, slot[:2])).attempt()
        slot = following(dag.timetable, slot, bounds, now)


def instance_for(context: Any, task: BaseOperator | None) -> TaskInstance:
    """The context's own `ti` if it is a real one, or else one that has the context's logical date."""
    given = context if isinstance(context, Mapping) else {}
    if isinstance(ti := given.get("ti"), TaskInstance):
        return ti
    if task is None or not task.has_dag():
        # In a context of its own, so that a file which is loading does not gain this DAG.
        dag: DAG = Context().run(DAG, "adhoc")
        task = BaseOperator(task_id="adhoc" if task is None else task.task_id, dag=dag, task_group=dag.task_group)
    date = given.get("logical_date") or given.get("execution_date")
    run = StandaloneRun(
        task.dag, task.dag.moment("date", date).timestamp() if isinstance(date, datetime) else time.time()
    )
    return StandaloneInstance(task, run)
