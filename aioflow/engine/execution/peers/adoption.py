"""A new leader takes on the attempts that other processes are running, so that those go on."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from math import inf

from aioflow.core.admission import Limit, SlotRequests
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import PARKED
from aioflow.core.undo import note_stop
from aioflow.engine.execution.attempts import Attempt, Attempts
from aioflow.engine.execution.peers import protocol
from aioflow.engine.execution.peers.assignments import Assignment, Assignments, Peer
from aioflow.engine.execution.workers.remote import PackedError
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Limits
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.exceptions import AirflowException
from aioflow.model.dag import DAG
from aioflow.model.operator import BaseOperator
from aioflow.model.support.names import split_iteration
from aioflow.store.queries.processes import StoredAssignment
from aioflow.store.schema import ASSIGNMENTS

_STOPPED = "The task was stopped from outside."


class Adoption(Part):
    def __init__(
        self,
        context: Context,
        run_cache: RunCache,
        runs: Runs,
        attempts: Attempts,
        limits: Limits,
        assignments: Assignments,
        peer_of: Callable[[str], Peer],
    ) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._runs = runs
        self._attempts = attempts
        self._limits = limits
        self._assignments = assignments
        self._peer_of = peer_of
        self._rows: defaultdict[int, list[StoredAssignment]] = defaultdict(list)
        self._arriving: list[Attempt] = []

    def expect(self, rows: Iterable[StoredAssignment]) -> None:
        """Whatever loads one of their runs from now on finds its attempts running."""
        for row in rows:
            self._rows[row.run].append(row)
        self._run_cache.before_fit.append(self._attach)
        self._run_cache.on_restore.append(self._take_operators)

    async def adopt(self) -> None:
        """Once this returns, every slot that another process holds is counted."""
        async for page in self._run_cache.pages(list(self._rows)):
            for run in page:
                self._runs.wind_down(run)
        self._run_cache.before_fit.remove(self._attach)
        while self._rows:
            for row in self._rows.popitem()[1]:
                self._disown(row)

    def _attach(self, run: LiveRun) -> None:
        """Before the rules see the run, or they would take its running tasks to have died with the last leader."""
        rows = self._rows.pop(run.key, ())
        tasks = {(task.task_id, task.index): task for task in run.detached} if rows else {}
        # A run that has ended keeps its place until its code has stopped.
        run.counted |= bool(rows) and run.finished
        for row in rows:
            task = tasks.pop((row.task_id, row.map_index), None)
            if task is None:
                self._disown(row)
                continue
            task.slot_requests = self._slot_requests(run, row.slots)
            task.node = Node(self._unknown, task.slot_requests)
            attempt = self._attempts.adopt(task, row.try_number)
            assignment = Assignment(self._assignments, row.id, self._peer_of(row.process), attempt)
            assignment.is_placed = self._is_placed
            attempt.began, attempt.quiet = -inf, task.state in PARKED
            self._arriving.append(attempt)
            if task.try_number != row.try_number or not (task.state == "running" or attempt.quiet):
                # It was cleared, marked or timed out, and its code may still run.
                self.core.shell.stop_attempt(task)
                declared = run.plan.dag and run.plan.dag.task_dict.get(split_iteration(task.task_id)[0])
                if not declared or declared.undo_with is not None:
                    note_stop(task)

    def _take_operators(self, run: LiveRun, callbacks: object) -> None:
        while self._arriving:
            if (attempt := self._arriving.pop()).ti is not None:
                _take_operator(attempt)

    def _is_placed(self, attempt: Attempt) -> bool:
        """A held run, or one whose DAG is not loaded, may have no place for it."""
        _take_operator(attempt)
        return attempt.task.node.operator is not self._unknown

    def _disown(self, row: StoredAssignment) -> None:
        """Its run is gone, or cannot be read."""
        self.commits.drop(ASSIGNMENTS, row.run, row.id)
        stop = protocol.STOP, row.id, PackedError.of(AirflowException(_STOPPED))
        self._assignments.tell(self._peer_of(row.process), stop)

    def _slot_requests(self, run: LiveRun, stored: str) -> SlotRequests:
        slots = tuple((self._limit(run, kind, name), count) for kind, name, count in json.loads(stored))
        return SlotRequests(slots[0][0], slots[1][0], slots)

    def _limit(self, run: LiveRun, kind: str, name: str) -> Limit:
        if kind == "key":
            digest, of, name = name.split(" ", 2)
            return self._limits.named(of, name).stored(digest)
        if kind == "task in run":
            run.caps = run.caps or {}
            return run.caps.setdefault(name, Limit(kind, name, 0))
        return self.admission.suspects if kind == "suspects" else self.admission.limit(kind, name)

    @cached_property
    def _unknown(self) -> BaseOperator:
        """It stands for a task's operator until the run has been fitted to the loaded code."""
        return BaseOperator(task_id="unknown", dag=DAG("unknown"))


def _take_operator(attempt: Attempt) -> None:
    """With all that the idempotency key depends on, since an undo is owed under that."""
    task, ti = attempt.task, attempt.ti
    ti.task = task.node.operator
    ti.keyed_by_item = task.mapped_task is None or task.mapped_task.facts.keyed_by_item
    if ti.task.loop_group is not None and ti.loop is None:
        ti.task.loop_group.enter(ti)
