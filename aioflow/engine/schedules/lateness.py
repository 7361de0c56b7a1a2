"""Alerts for late runs: tasks' SLAs and DAGs' deadlines.

Each is an alarm on its run, so it fires on time whether or not the run is in memory, and is dropped if the run ends
first. A miss is stored as a callback, which then runs at least once.
"""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node, Plan, reachable
from aioflow.core.records import MAPPED, LiveTask, MappedTask
from aioflow.core.verdicts import is_done
from aioflow.engine.events.stream import Notice
from aioflow.engine.execution.callback_calls import SlaMiss, call_for_deadline, call_for_sla
from aioflow.engine.execution.callbacks import Callback, Callbacks
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.model.dag import DAG
from aioflow.model.dag_run import DagRun, moment
from aioflow.model.support.tracebacks import format_error
from aioflow.store.schema import LATE_RUNS


class Miss(NamedTuple):
    task: LiveTask | None
    number: int
    """Stored as the callback's try number, to keep the rows of several alerts apart."""
    detail: str
    """Stored as the callback's error."""


class LateRuns(Part):
    """Lists the runs that have missed something, until they end."""

    def __init__(self, context: Context, runs: Runs) -> None:
        super().__init__(context)
        self._keys: set[int] = set()
        runs.on_retire.append(self._ended)

    async def restore(self) -> None:
        self._keys = await self.store.attention.late_keys()

    def add(self, run: LiveRun, what: str) -> None:
        if run.key not in self._keys:
            self._keys.add(run.key)
            self.commits.put(LATE_RUNS, (run.key, self.now(), what))

    def _ended(self, run: LiveRun) -> None:
        if run.key in self._keys:
            self._keys.remove(run.key)
            self.commits.drop(LATE_RUNS, run.key)


class Lateness(Part, ABC):
    alarm: str
    callback: str
    """The names under which its alarms and callbacks are stored."""
    late_runs: LateRuns

    def __init__(self, context: Context, runs: Runs, alarms: Alarms, callbacks: Callbacks) -> None:
        super().__init__(context)
        self._alarms = alarms
        self._callbacks = callbacks
        runs.on_accept.append(self._set_alarms)
        alarms.handlers[self.alarm] = self._fire
        callbacks.kinds[self.callback] = self._notify

    @abstractmethod
    def _due_times(self, run: LiveRun) -> Iterable[tuple[str, float]]:
        """A label and a time for each alarm."""

    @abstractmethod
    def _miss(self, run: LiveRun, label: str) -> Miss | None:
        """What to call back about, now that this alarm is due."""

    @abstractmethod
    async def _notify(self, callback: Callback) -> None: ...

    def _set_alarms(self, run: LiveRun) -> None:
        for label, when in self._due_times(run):
            self._alarms.add(run, f"{self.alarm} {label}", when)

    def _fire(self, run: LiveRun, name: str) -> None:
        if miss := self._miss(run, name.partition(" ")[2]):
            self.transitions().changes.callbacks.append((run, miss.task, self.callback, miss.number, miss.detail))


class Slas(Lateness):
    alarm, callback = "sla", "sla_miss"

    def __init__(self, context: Context, runs: Runs, alarms: Alarms, callbacks: Callbacks) -> None:
        super().__init__(context, runs, alarms, callbacks)
        self._by_plan: WeakKeyDictionary[Plan, dict[float, list[Node]]] = WeakKeyDictionary()

    def shortest(self, plan: Plan) -> float:
        return min(self._slas(plan), default=inf)

    def _slas(self, plan: Plan) -> dict[float, list[Node]]:
        slas = self._by_plan.get(plan)
        if slas is None:
            slas = self._by_plan[plan] = {}
            for node in plan.nodes.values():
                if node.operator.sla is not None:
                    slas.setdefault(node.operator.sla.total_seconds(), []).append(node)
        return slas

    def _due_times(self, run: LiveRun) -> Iterable[tuple[str, float]]:
        slas = self._slas(run.plan)
        return [(str(seconds), run.run_after + seconds) for seconds in slas] if slas else ()

    def _miss(self, run: LiveRun, label: str) -> Miss | None:
        due = dict.fromkeys(node.operator.task_id for node in self._slas(run.plan).get(float(label), ()))
        late = [node for task_id in due for node in run.plan.named(task_id) if not _has_met(run, node)]
        if not late or run.plan.dag is None:
            return None
        self.late_runs.add(run, f"Task {late[0].operator.task_id!r} has missed its sla of {late[0].operator.sla}.")
        transitions = self.transitions()
        for task in map(run.task, late):
            reason = f"The task has not succeeded within its sla of {task.node.operator.sla}."
            transitions.changes.events.append(
                (run.dag_id, run.run_id, task.task_id, -1, task.try_number, Notice.SLA_MISSED.value, reason)
            )
        if run.plan.dag.callbacks_for("sla_miss") or any(node.operator.email for node in late):
            # The callback belongs to this task, which may have no row yet.
            transitions.save(run.task(late[0]))
            return Miss(run.task(late[0]), 0, json.dumps([node.task_id for node in late]))
        return None

    async def _notify(self, callback: Callback) -> None:
        run, date = callback.run, moment(callback.run.logical_date)
        late = [run.plan.nodes[task_id] for task_id in json.loads(callback.error) if task_id in run.plan.nodes]
        holding = {node.task_id for node in (*late, *reachable(late, lambda node: node.upstream))}
        misses = [SlaMiss(run.dag_id, run.run_id, node.task_id, date, moment(self.now())) for node in late]
        emails = [node.operator.email for node in late if node.operator.email]
        await self._callbacks.call(callback, call_for_sla, misses, holding, emails)


class Deadlines(Lateness):
    alarm = callback = "deadline"

    def __init__(
        self, context: Context, runs: Runs, alarms: Alarms, callbacks: Callbacks, catalog: Catalog, host: LocalHost
    ) -> None:
        super().__init__(context, runs, alarms, callbacks)
        self._runs = runs
        self._host = host
        self._successes: dict[str, dict[int, tuple[float, float]]] = {}
        """For the DAGs that use AVERAGE_RUNTIME: the logical date and length of their latest successes, by key."""
        catalog.before_load.append(self.prepare)

    async def prepare(self, dag: DAG) -> None:
        """Read what its alerts need of past runs, since a run is accepted without waiting for the store."""
        if not (kept := _runs_kept(dag)):
            return
        if not self._successes:
            self._runs.on_retire.append(self._note_end)
        known = self._successes.setdefault(dag.dag_id, {})
        for run in await self.store.schedules.latest_successes(dag.dag_id, kept):
            known.setdefault(run.key, (run.logical_date, run.ended_at - run.started_at))

    def averaged(self) -> set[int]:
        """The keys of the runs whose lengths the next deadlines are worked out from."""
        return {key for known in self._successes.values() for key in known}

    def _note_end(self, run: LiveRun) -> None:
        known, dag = self._successes.get(run.dag_id), run.plan.dag
        if known is None or dag is None:
            return
        known.pop(run.key, None)
        if run.state == "success":
            known[run.key] = run.logical_date, run.ended_at - run.started_at
            if len(known) > _runs_kept(dag):
                del known[min(known, key=known.__getitem__)]

    def _due_times(self, run: LiveRun) -> Iterable[tuple[str, float]]:
        dag = run.plan.dag
        if dag is None or not dag.deadline:
            return ()
        lengths = [length for _, length in sorted(self._successes.get(run.dag_id, {}).values(), reverse=True)]
        times, queued_at = [], max(self.now(), run.run_after)
        for number, alert in enumerate(dag.deadline, 1):
            try:
                if (due := alert.due(DagRun(run, self._host, dag), queued_at, lengths)) is not None:
                    times.append((f"{number} {due}", due))
            except (Exception, SystemExit) as error:
                names = {"dag_id": run.dag_id, "run_id": run.run_id, "reason": format_error(error)}
                log(logging.ERROR, "a deadline's reference failed, so the run goes on without it", **names)
        return times

    def _miss(self, run: LiveRun, label: str) -> Miss:
        number, due = label.split()
        self.late_runs.add(run, "A deadline of the DAG has passed.")
        return Miss(None, int(number), due)

    async def _notify(self, callback: Callback) -> None:
        await self._callbacks.call(callback, call_for_deadline, callback.try_number, float(callback.error))


def _has_met(run: LiveRun, node: Node) -> bool:
    task = run.task(node)
    instances = task.unpacked if isinstance(task, MappedTask) and task.state == MAPPED else [task]
    return is_done(run, node) and all(each.state in ("success", "skipped") for each in instances)


def _runs_kept(dag: DAG) -> int:
    # More than are averaged, to replace those that are run again and fail.
    return 2 * max((alert.reference.max_runs for alert in dag.deadline), default=0)
