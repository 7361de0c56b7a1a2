"""State callbacks. Each is recorded in its state's commit and dropped when it has run, so it runs at least once."""

import asyncio
import contextvars
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import CALLBACK_KINDS
from aioflow.core.records import Changes, LiveTask, Step
from aioflow.engine.execution.callback_calls import added_to_context, call_for_state, follow_try
from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.step_callbacks import operator_for_callbacks
from aioflow.engine.execution.watchdog import Watchdog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command
from aioflow.engine.support.log import log
from aioflow.engine.support.stopping import leave_behind
from aioflow.loading.dag_file import is_isolated
from aioflow.model.host import running
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.pending import without_blocking
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.names import is_undo
from aioflow.model.support.tracebacks import format_error
from aioflow.secrets.masking import mask
from aioflow.store.database import Row, storable
from aioflow.store.rows import CallbackRow
from aioflow.store.schema import CALLBACKS

# Per DAG, so that one DAG's slow callbacks hold up no other's.
MAX_CONCURRENT = 256


class Callback(Execution):
    waits_for_room = False

    def __init__(self, run: LiveRun, owner: LiveTask | None, state: str, try_number: int, error: str) -> None:
        super().__init__()
        self.run = run
        self.owner = owner
        self.state = state
        self.try_number = try_number
        self.error = error
        self.key = (run.key, owner.task_id if owner else "", owner.index if owner else -1, try_number, state)
        self.source: TaskInstance | None = None
        self.operator: BaseOperator | None = None
        """Set for a step whose own code is not in memory."""
        self.exception: BaseException | None = None
        self.revoked = False
        self.on_begin: Callable[[Callback], None] = lambda callback: None

    def start_timeout(self) -> None:
        self.on_begin(self)


class Callbacks(Part):
    def __init__(
        self, context: Context, host: LocalHost, runners: Runners, watchdog: Watchdog, run_cache: RunCache
    ) -> None:
        super().__init__(context)
        self._host = host
        self._runners = runners
        self._watchdog = watchdog
        self.running: dict[Callback, None] = {}
        self.kinds: dict[str, Callable[[Callback], Any]] = {}
        """Coroutine functions for callbacks that no state fires, by the name that stands in for the state."""
        self._fresh: dict[LiveTask, tuple[TaskInstance, BaseException | None]] = {}
        self._queues: dict[str, deque[Callback]] = {}
        self._counts: dict[str, int] = {}
        self._uncommitted: dict[Callback, None] = {}
        self._sharing: Counter[Row] = Counter()
        """How many callbacks each row stands for. A run that is repaired can end again before its first has run."""
        self.last_timeout: dict[str, float] = {}
        """By DAG, when a callback last ran out of time."""
        self._closed = False
        self.commits.closing.append(self._record)
        run_cache.on_restore.append(self._resume)
        watchdog.watch(self.running)

    @command("callbacks_done")
    async def all_done(self) -> None:
        while futures := [callback.future for callback in self.running if callback.future]:
            await asyncio.wait(futures)

    def remember(self, task: LiveTask, ti: TaskInstance, exception: BaseException | None) -> None:
        """Keep the real exception and the rendered task until the commit, in case a callback is due."""
        if not self._fresh:
            self.commits.then(self._forget_unused)
        self._fresh[task] = ti, exception

    def _record(self, changes: Changes) -> None:
        commits = self.commits
        for run, task, state, try_number, error in changes.callbacks:
            callback = Callback(run, task, state, try_number, error)
            if task is not None:
                callback.source, callback.exception = self._fresh.pop(task, (None, None))
            self._hold(callback)
            commits.put(CALLBACKS, (*callback.key, storable(mask(error))))
            self._uncommitted[callback] = None
            commits.then(partial(self._committed, callback))

    def revoke(self, run: LiveRun, task: LiveTask | None) -> None:
        """The success of this run, and of this task, will not be committed after all."""
        for callback in self._uncommitted:
            if callback.run is run and callback.owner in (None, task) and callback.state == "success":
                callback.revoked = True

    def _committed(self, callback: Callback) -> None:
        del self._uncommitted[callback]
        self._queue(callback)

    def _resume(self, run: LiveRun, rows: Sequence[CallbackRow]) -> None:
        renamed = {original: task_id for task_id, original in run.facts.original_ids.items()} if rows else {}
        for _, task_id, index, try_number, state, error in rows:
            task = run.find(task_id, index) or run.find(renamed.get(task_id, ""), index)
            operator = self._of_step(task) if type(task) is Step else None
            if task_id and (task is None or (type(task) is Step and operator is None)):
                # A held run's task may come back with the old code.
                if not run.facts.held:
                    self.commits.drop(CALLBACKS, run.key, task_id, index, try_number, state)
                continue
            if task is not None and is_undo(task_id) and task not in run.undo_under_way():
                task.node = self.core.shell.undo_node(task)
            callback = Callback(run, task, state, try_number, error)
            callback.key, callback.operator = (run.key, task_id, index, try_number, state), operator
            self._hold(callback)
            self._queue(callback)

    @staticmethod
    def _of_step(step: Step) -> BaseOperator | None:
        try:
            if (operator := operator_for_callbacks(step)) is not None:
                return operator
            reason = "The code does not declare it outside a running task."
        except Exception as error:
            reason = format_error(error)
        names = {"dag_id": step.run.dag_id, "run_id": step.run.run_id, "task_id": step.task_id}
        log(logging.WARNING, "a step's callback was cut off, and cannot run again", **names, reason=reason)
        return None

    def close(self) -> None:
        """Those that are cut off or not yet started keep their rows, so the next leader runs them."""
        self._closed = True
        for callback in self.running:
            callback.interrupt()

    def _hold(self, callback: Callback) -> None:
        callback.run.pin()
        self._sharing[callback.key] += 1

    def _let_go(self, callback: Callback) -> None:
        self._sharing[callback.key] -= 1
        if not self._sharing[callback.key]:
            del self._sharing[callback.key]
            self.commits.drop(CALLBACKS, *callback.key)
        self.unpin(callback.run)

    def _forget_unused(self) -> None:
        for task in [task for task in self._fresh if not task.dirty]:
            self._runners.let_go(self._fresh.pop(task)[0])
        if self._fresh:
            self.commits.then(self._forget_unused)

    def _queue(self, callback: Callback) -> None:
        if self._closed:
            return
        dag_id = callback.run.dag_id
        if self._counts.get(dag_id, 0) >= MAX_CONCURRENT:
            self._queues.setdefault(dag_id, deque()).append(callback)
            return
        self._counts[dag_id] = self._counts.get(dag_id, 0) + 1
        self.running[callback] = None
        callback.began, callback.on_begin = time.monotonic(), self._start_timeout
        self._watchdog.arm()
        callback.future = asyncio.get_running_loop().create_task(self._run(callback), context=contextvars.Context())

    async def _run(self, callback: Callback) -> None:
        run = callback.run
        try:
            await self._call(callback)
        except BaseException as error:
            if not self._closed and not callback.released:
                names = {"dag_id": run.dag_id, "run_id": run.run_id}
                log(logging.ERROR, "a callback failed", **names, reason=format_error(error))
        if not callback.released:
            self._release(callback)
        self._runners.let_go(callback.source)
        # These refer back to it, and would otherwise wait for the collector.
        callback.future = callback.ti = None  # type: ignore[assignment]

    def _start_timeout(self, callback: Callback) -> None:
        if (limit := self.config.callback_timeout) and callback.timer is None:
            callback.timer = self.timers.call_at(self.now() + limit, self._time_out, callback)

    def _time_out(self, callback: Callback) -> None:
        """Its place is free at once, since a thread, or code that ignores cancellation, may never end."""
        run, limit = callback.run, self.config.callback_timeout
        names = callback.names() if callback.owner else {"dag_id": run.dag_id, "run_id": run.run_id}
        log(logging.ERROR, "a callback outlasted callback_timeout", **names, state=callback.state, seconds=limit)
        self.last_timeout[run.dag_id] = self.now()
        callback.interrupt()
        assert callback.future is not None
        leave_behind(callback.future)
        self._release(callback)

    def _release(self, callback: Callback) -> None:
        callback.released = True
        del self.running[callback]
        if callback.timer is not None:
            callback.timer.cancel()
        if self._closed:
            return
        dag_id = callback.run.dag_id
        self._counts[dag_id] -= 1
        self._let_go(callback)
        if waiting := self._queues.get(dag_id):
            self._queue(waiting.popleft())

    async def _call(self, callback: Callback) -> None:
        run, owner = callback.run, callback.owner
        dag = run.plan.dag
        if dag is None or not run.plan.nodes or callback.revoked:
            return
        task = callback.task = owner or _telling_task(run)
        ti = callback.ti = self._instance(callback, task)
        if callback.state in self.kinds:
            await self.kinds[callback.state](callback)
            return
        kind = CALLBACK_KINDS[callback.state]
        reason = None if owner else callback.error or ("success" if callback.state == "success" else "task_failure")
        before = task.xcom
        await self.call(callback, call_for_state, kind, callback.error or task.facts.error, reason)
        # A retry or a clearing may have overtaken it, and what it holds then belongs to an earlier try.
        current = (task.state, task.try_number) == (callback.state, ti.try_number) and task.xcom is before
        if owner and current and not callback.released and ti.pushed != (before or {}):
            owner.run.replace_xcom(owner, ti.pushed)
            self.transitions().save(owner)

    def _instance(self, callback: Callback, task: LiveTask) -> TaskInstance:
        operator = callback.operator or task.node.operator
        try_number = callback.try_number or task.try_number
        ti = TaskInstance(operator, task.run, self._host, task.index, try_number, task.started_at)
        ti.handle, ti.ended_at, ti.free_tries = callback, task.ended_at, task.facts.free_tries
        ti.state = callback.state if callback.owner and callback.state in CALLBACK_KINDS else task.state
        ti.pushed, ti.shown = dict(task.xcom or ()), task.notes
        if callback.source is not None and task.try_number != try_number:
            # The retry has begun, and has wiped the XComs.
            ti.pushed = dict(callback.source.pushed)
        ti.keyed_by_item, ti.generation = (task.mapped_task or task).facts.keyed_by_item, task.facts.generation
        running.set(ti)
        return ti

    async def call(self, callback: Callback, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Have `function(ti, *args)` call the user's code, with what its try has left in `ti`."""
        ti, source, exception = callback.ti, callback.source, callback.exception
        remains = None if source is None else source.remains
        if is_isolated(ti.task.dag):
            from aioflow.engine.execution.workers.remote import PackedError, Remains

            remains = remains or Remains(None, None)
            if exception is not None and (remains.error is None or (source and source.stopping)):
                remains = remains._replace(error=PackedError.of(exception))
        else:
            left: dict[str, Any] = {}
            if remains is not None and remains.traces:
                left = remains.traces.decoded()
            elif remains is None and source is not None:
                left = {"task": source.task, "context": added_to_context(source)}
            await without_blocking(ti.host, partial(follow_try, ti, exception, **left))
        await self._runners.with_code(ti, function, *args, after=remains)


def _telling_task(run: LiveRun) -> LiveTask:
    """A run's callback gets the context of the task that failed, or else of the last to end."""
    tasks = run.instances() or [run.task(next(iter(run.plan.nodes.values())))]
    return max(tasks, key=lambda task: (task.state == "failed", task.ended_at))
