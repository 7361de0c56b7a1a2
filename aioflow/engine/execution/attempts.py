"""Attempts under a leader: started after their commit, stopped when they must be, and never overlapping."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from aioflow.core.admission import SlotRequests
from aioflow.core.brackets import is_bracket, must_wait
from aioflow.core.earlier_results import EarlierResults, snapshot
from aioflow.core.facts import NO_FACTS
from aioflow.core.interrupts import worker_lost
from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.core.undo import note_stop, note_success
from aioflow.engine.execution.callbacks import Callbacks
from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.suspects import Suspects
from aioflow.engine.execution.task_logs import TaskLogs
from aioflow.engine.execution.watchdog import Watchdog
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Limits, Starts
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.exceptions import AirflowException, EngineStopped, WorkerLost
from aioflow.model.durable.calls import Journal
from aioflow.model.host import RunData
from aioflow.model.runtime.attempt import Outcome, outcome_of, run_attempt
from aioflow.model.runtime.effects import NO_EFFECTS
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.triggers import has_fired
from aioflow.model.runtime.waits import CALLS, Park, Wait
from aioflow.model.support.tracebacks import summarise
from aioflow.secrets.masking import mask

if TYPE_CHECKING:
    from aioflow.engine.execution.peers.assignments import Assignment
    from aioflow.engine.execution.peers.placement import Placement

# Real seconds that a stopped attempt gets to clean up before its task goes on without its outcome.
STOP_GRACE = 5.0
# How many attempts start in one turn of the loop. More would hold up the host's own coroutines.
TURN = 64


class Attempt(Execution):
    assignment: "Assignment | None" = None
    """Set if another process owns it. It then has no `future`."""
    shared: SlotRequests | None = None
    blocked: dict[LiveTask, None] | None = None
    """The tasks that wait for that code to end."""
    data: RunData | None = None
    """What it reads in place of its run, since tasks of that were cleared."""

    def __init__(self, owner: "Attempts", task: LiveTask, ti: TaskInstance) -> None:
        Execution.__init__(self)
        self._owner = owner
        self.task = task
        self.ti = ti
        self.slot_requests = task.slot_requests
        self.run = task.run
        self.starts: Starts | None = None
        """Its places under rates, until its code begins or it ends without that."""
        self.lent = False
        """It only waits in its coroutine, and has lent its shared slots to other tasks."""
        self.poke_wait: Any = None
        """What it waits for, if it is a sensor in `poke` mode."""
        self.stuck = False
        """It has been told to stop, or has ended, and its code still runs. It keeps its slots."""

    def start_timeout(self) -> None:
        """Its runner calls this once the task's own code is about to begin."""
        self._owner.start_timeout(self)

    def stop(self, cause: BaseException) -> None:
        self._owner.stop(self, cause)

    def push(self, key: str, text: str) -> None:
        """Its process has pushed an XCom, which other tasks now see, and which outlives that process."""
        self.ti.pushed[key] = text
        # A sensor's check writes nothing until it ends.
        if self.task.attempt is self and not self.quiet:
            self.run.replace_xcom(self.task, dict(self.ti.pushed))
            self._owner.transitions().save(self.task)

    def idle(self) -> AbstractContextManager[None]:
        return self._owner.idle(self)

    def open_journal(self) -> Journal:
        self._owner.reclaim(self)
        self.shared = self.slot_requests.only(*self._owner.admission.shared_by(self.slot_requests))
        return self._owner.open_journal(self)

    def thread_ended(self) -> None:
        self.threads -= 1
        if self.returned:
            self._owner.thread_ended(self)


class _Blocked:
    """A task that waits for a stuck attempt to end. It is kept as `task.timer`, so that a repair cancels it."""

    def __init__(self, task: LiveTask, stuck: Attempt) -> None:
        self._task = task
        self._blocked = stuck.blocked = stuck.blocked or {}
        self._blocked[task] = None

    def cancel(self) -> None:
        self._blocked.pop(self._task, None)


class Attempts(Part):
    open_journal: Callable[[Attempt], Journal]

    def __init__(
        self,
        context: Context,
        host: LocalHost,
        runners: Runners,
        runs: Runs,
        callbacks: Callbacks,
        logs: TaskLogs,
        suspects: Suspects,
        watchdog: Watchdog,
        limits: Limits,
    ) -> None:
        super().__init__(context)
        self._host = host
        self._runners = runners
        self._runs = runs
        self._callbacks = callbacks
        self._logs = logs
        self._suspects = suspects
        self._watchdog = watchdog
        self._limits = limits
        self.running: dict[Attempt, None] = {}
        self.lingering: dict[LiveTask, Attempt] = {}
        """Attempts that have been told to stop, but whose code still runs."""
        self.on_park: Callable[[LiveTask, Outcome, float], None] = lambda task, outcome, began: None
        self.on_return: Callable[[Attempt, Outcome], Outcome] = lambda attempt, outcome: outcome
        """Has the last word on an outcome, in a run that has durable calls."""
        self.on_asset_updates: Callable[[list[dict[str, Any]], LiveTask], object] = lambda updates, task: None
        self.placement: Placement | None = None
        """None for as long as this process is alone."""
        self._loop = asyncio.get_running_loop()
        self.commits.starter = self
        self.core.shell.stop_attempt, self.core.shell.before_clear = self._withdraw, self._keep_results
        watchdog.watch(self.running)

    def admit(self, most: int, starting: list[Attempt]) -> bool:
        transitions, host, placement = self.core, self._host, self.placement
        at_once: list[Attempt] = []
        if placement is not None:
            most = max(most - len(placement.unstarted), 0)
        for task in self.admission.admit(most):
            if task.mapped_task is not None:
                transitions.mappings.dequeued(task.mapped_task.progress, task)
            if self.lingering and (stuck := self.obstacle(task)) is not None:
                self.admission.release(task.slot_requests)
                task.run.unpin()
                task.timer = _Blocked(task, stuck)
                continue
            if placement is not None and not placement.choose(task):
                continue
            wait, run = task.wait, task.run
            if wait is None:
                transitions.start_try(task)
            ti = TaskInstance(task.node.operator, run, host, task.index, task.try_number, task.started_at)
            attempt = task.attempt = ti.handle = Attempt(self, task, ti)
            if task.mapped_task is not None and not task.mapped_task.facts.keyed_by_item:
                ti.keyed_by_item = False
            if (facts := task.facts) is not NO_FACTS:
                ti.free_tries, ti.first_started_at, ti.held_for = (
                    facts.free_tries,
                    facts.first_started_at,
                    facts.held_for,
                )
                ti.generation = facts.generation
                self._suspects.enter(attempt)
            run.attempts += 1
            self.running[attempt] = None
            if wait is not None:
                ti.wait, ti.pushed = wait, dict(task.xcom or ())
                if wait.kind == CALLS:
                    # A replay is harmless to repeat, and what follows it is committed before it starts.
                    transitions.shell.end_wait(task)
                    transitions.record(task, "running")
                    at_once.append(attempt)
                    continue
                # A check is harmless to repeat, so it needs no commit. Work that follows a trigger may not be.
                attempt.quiet = not has_fired(wait, transitions.now)
                if not attempt.quiet:
                    transitions.record(task, "running")
            if placement is None or not placement.takes(attempt):
                (at_once if attempt.quiet or run.plan.pipelined else starting).append(attempt)
        if self.admission.limited:
            self._note_limited(at_once, starting)
        if placement is not None:
            placement.send()
        if at_once:
            self.launch(at_once)
        return bool(at_once)

    def adopt(self, task: LiveTask, try_number: int) -> Attempt:
        """Count an attempt that an earlier leader gave to another process."""
        ti = TaskInstance(task.node.operator, task.run, self._host, task.index, try_number, task.started_at)
        ti.wait, ti.pushed = task.wait, dict(task.xcom or ())
        ti.free_tries, ti.generation = task.facts.free_tries, task.facts.generation
        attempt = task.attempt = ti.handle = Attempt(self, task, ti)
        self.running[attempt] = None
        self.admission.retake(task.slot_requests)
        self._suspects.enter(attempt)
        task.run.attempts += 1
        task.run.pin()
        return attempt

    @property
    def here(self) -> list[Attempt]:
        """The running attempts that no other process owns."""
        return [attempt for attempt in self.running if attempt.assignment is None]

    def _note_limited(self, at_once: list[Attempt], starting: list[Attempt]) -> None:
        tasks, self.admission.limited = self.admission.limited, []
        for task in tasks:
            starts = self._limits.task_admitted(task.slot_requests)
            attempt = task.attempt
            if attempt is None:
                # It has turned out to wait for stuck code. Counting a start too many is safe.
                if starts is not None:
                    starts.begin()
            elif (fault := self._limits.fault_of(task)) is not None:
                self.stop(attempt, fault)
            elif starts is not None:
                attempt.starts = starts
                if attempt in at_once:
                    # A start that a crash could hide would let the next leader exceed the rate.
                    at_once.remove(attempt)
                    starting.append(attempt)

    def obstacle(self, task: LiveTask) -> Attempt | None:
        """Stuck code that a task must not overlap: its own last try, its teardown, or what it sets up or tears down."""
        if task in self.lingering or not (task.node.setups or is_bracket(task)) or task.run.facts.timed_out:
            return self.lingering.get(task)
        stuck = self.lingering.values() if task.run.attempts else ()
        return next((other for other in stuck if other.run is task.run and must_wait(task, other.task)), None)

    def _keep_results(self, run: LiveRun, cleared: list[LiveTask]) -> None:
        """Attempts that are under way go on reading what the cleared tasks had returned."""
        if not run.attempts or not ((frozen := snapshot(run, cleared)).tasks or run.facts.original_ids):
            return
        for task in run.instances():
            if (attempt := task.attempt) is not None:
                ti = attempt.ti
                ti.run = attempt.data = EarlierResults(attempt.data or run, frozen)
                if ti.task.loop_group is not None:
                    ti.task.loop_group.enter(ti)

    def launch(self, attempts: list[Attempt]) -> None:
        self._watchdog.arm()
        create_task, began = self._loop.create_task, time.monotonic()
        for attempt in attempts[:TURN]:
            if not attempt.released:
                attempt.began = began
                attempt.future = create_task(self._run(attempt), context=contextvars.Context())
        if len(attempts) > TURN:
            self._loop.call_soon(self.launch, attempts[TURN:], context=contextvars.Context())

    def _withdraw(self, task: LiveTask) -> None:
        """The task has been settled from outside, so whatever its attempt comes to is ignored."""
        attempt, task.attempt = task.attempt, None
        self._count_as_stuck(attempt)
        self.stop(attempt, AirflowException(task.facts.error or "The task was stopped from outside."))

    def stop_sensors(self, run: LiveRun) -> None:
        """Those that wait in their coroutines could time out while a deploy holds the run."""
        for task in (*run.records(), *run.unfinished_steps()):
            if task.attempt is not None and task.attempt.lent and not task.attempt.awaited_runs:
                self.stop(task.attempt, EngineStopped("A deploy has held the run."))

    def stop(self, attempt: Attempt, cause: BaseException) -> None:
        ti = attempt.ti
        if ti.stopping is not None or attempt.released:
            return
        if ti.journal is not None and isinstance(cause, EngineStopped) and attempt.lent:
            cause = Park(Wait("", CALLS))
        ti.stopping = cause
        if attempt.assignment is not None:
            attempt.assignment.stop(cause)
        elif attempt.future is None:
            self.end(attempt, Outcome("failed", {}))
            return
        else:
            # A task that is cancelled before its first step never runs its own ending.
            attempt.future.add_done_callback(lambda _: self.end(attempt, Outcome("failed", ti.pushed)))
            attempt.kill()
        if attempt.task.node.undo and not isinstance(cause, Park | EngineStopped):
            note_stop(attempt.task)
        if attempt.timer is not None:
            attempt.timer.cancel()
        attempt.timer = self._loop.call_later(STOP_GRACE, self.abandon, attempt, context=contextvars.Context())

    def abandon(self, attempt: Attempt) -> None:
        if not attempt.released:
            self._release(attempt, Outcome("failed", dict(attempt.ti.pushed)))
            self._linger(attempt)

    @contextmanager
    def idle(self, attempt: Attempt) -> Iterator[None]:
        """A sensor that sleeps keeps its pool slot, as in Airflow, but not what all other tasks need too."""
        if attempt.lent or attempt.released:
            yield
            return
        self.lend(attempt)
        try:
            yield
        finally:
            self.reclaim(attempt)

    def lend(self, attempt: Attempt) -> None:
        if not attempt.lent and not attempt.released:
            attempt.lent = True
            self.admission.release(self._shared_slots(attempt))
            self._suspects.leave(attempt)
            self.commits.wake()

    def reclaim(self, attempt: Attempt) -> None:
        if attempt.lent:
            attempt.lent = False
            self.admission.retake(self._shared_slots(attempt))
            self._suspects.enter(attempt)

    def start_timeout(self, attempt: Attempt) -> None:
        if attempt.starts is not None:
            # After the code's first step, or a pause just before that would shorten the window that the code sees.
            self._loop.call_soon(attempt.starts.begin, context=contextvars.Context())
            attempt.starts = None
        if attempt.task.node.timeout is not None and attempt.timer is None and not attempt.released:
            attempt.set_deadline(self.now())
            attempt.timer = self.timers.call_at(attempt.deadline, self._time_out, attempt)

    def thread_ended(self, attempt: Attempt) -> None:
        if not attempt.threads and attempt.stuck:
            self._free_slots(attempt)
            self._gone(attempt)

    async def _run(self, attempt: Attempt) -> None:
        ti, node = attempt.ti, attempt.task.node
        try:
            if not self.election.is_trusted():
                await self._runners.until_trusted()
            runner: Callable[[TaskInstance], Awaitable[Outcome]] = node.runner or self._runners.choose(node)
            if runner is run_attempt and node.timed:
                self.start_timeout(attempt)
            outcome = await (runner(ti) if attempt.meter is None else attempt.meter.measure(attempt, runner(ti)))
        except BaseException as error:
            outcome = outcome_of(ti, error)
        if attempt.killing is not None:
            await asyncio.wait([attempt.killing])
        try:
            self.end(attempt, outcome)
        except Exception as error:
            self.background.fail(error)

    def _time_out(self, attempt: Attempt) -> None:
        self.stop(attempt, attempt.timeout_error())

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        if attempt.returned:
            return
        attempt.returned = True
        if not attempt.threads:
            self._free_slots(attempt)
        if not attempt.released:
            self._release(attempt, outcome)
            if attempt.threads:
                self._linger(attempt)
        if not attempt.threads:
            self._gone(attempt)

    def _shared_slots(self, attempt: Attempt) -> SlotRequests:
        return attempt.shared or attempt.slot_requests.only(attempt.slot_requests.dag, self.admission.suspects)

    def _free_slots(self, attempt: Attempt) -> None:
        if attempt.lent:
            attempt.lent = False
            self.admission.retake(self._shared_slots(attempt))
        self.admission.release(attempt.slot_requests)
        attempt.run.attempts -= 1

    def _release(self, attempt: Attempt, outcome: Outcome) -> None:
        """Settle the attempt's task. Its code may still be running."""
        task, ti = attempt.task, attempt.ti
        attempt.released = True
        del self.running[attempt]
        if attempt.poke_wait is not None:
            attempt.poke_wait.release(attempt)
        if self._suspects.awake:
            self._suspects.leave(attempt)
        transitions = self.transitions()
        if attempt.starts is not None:
            attempt.starts.begin()
        if attempt.timer is not None or ti.stopping is not None:
            outcome = attempt.settle(outcome, transitions.now)
        if task.run.calls is not None:
            outcome = self.on_return(attempt, outcome)
        if attempt.quiet:
            self._logs.unmute(attempt, keep=outcome.state != "parked")
        if task.attempt is attempt:
            task.attempt = None
            self._apply(attempt, outcome)

    def _apply(self, attempt: Attempt, outcome: Outcome) -> None:
        task = attempt.task
        transitions, state = self.core, outcome.state
        if attempt.ti.stopping is not None and isinstance(attempt.ti.stopping, EngineStopped):
            if not attempt.quiet:
                transitions.recall(task)
                transitions.hand_back(task, summarise(attempt.ti.stopping))
            return
        effects = outcome.effects
        if effects is not NO_EFFECTS and (effects.skip or effects.again):
            task.facts = task.facts._replace(skip=(*task.facts.skip, *effects.skip), again=effects.again)
            transitions.save(task)
        if outcome.wait is not None:
            self.on_park(task, outcome, attempt.began)
            return
        task.xcom = outcome.xcom
        if task.run.latest is not None:
            task.run.latest.update(outcome.xcom)
        if outcome.shown:
            task.notes = {**(task.notes or {}), **outcome.shown}
        if effects.asset_updates and state == "success":
            self.on_asset_updates(list(effects.asset_updates), task)
        if task.node.callback_states:
            self._callbacks.remember(task, attempt.ti, outcome.exception)
        if task.node.undo and state == "success":
            note_success(transitions, task, attempt.ti)
        if state != "failed":
            transitions.finish(task, state)
            return
        # The error's frames refer to the outcome, and the two would otherwise wait for the collector.
        error, outcome.exception = outcome.exception, None
        if isinstance(error, WorkerLost):
            worker_lost(transitions, task, str(error))
            return
        if outcome.traceback:
            instance = (task.run.dag_id, task.run.run_id, task.task_id, task.index, task.try_number)
            transitions.changes.errors[instance] = error, outcome.traceback
        if (retry := effects.retry) is not None and retry.rests is not None:
            self._limits.rest(attempt.slot_requests.limits, retry.rests, retry.delay or 0)
        transitions.fail_try(task, mask(outcome.error), outcome.retryable, effects.retry)

    def _count_as_stuck(self, attempt: Attempt) -> None:
        if not attempt.stuck:
            attempt.stuck, self.lingering[attempt.task] = True, attempt
            self.admission.count_stuck(attempt.slot_requests, 1)

    def _linger(self, attempt: Attempt) -> None:
        self._count_as_stuck(attempt)
        self._show_still_running(attempt.task, True)
        self._let_undos_go_on(attempt.run)
        log(logging.WARNING, "a stopped task is still running, and keeps its slots until it ends", **attempt.names())

    def _let_undos_go_on(self, run: LiveRun) -> None:
        """Later, since an attempt can end in the midst of a change to its run."""

        def look() -> None:
            self.transitions().spread(run)
            self.unpin(run)

        if run.undos is not None and run.undos.awaits_attempts:
            run.pin()
            self.commits.then(look)

    def _show_still_running(self, task: LiveTask, still_running: bool) -> None:
        if task.facts.still_running != still_running:
            task.facts = task.facts._replace(still_running=still_running)
            self.transitions().save(task)

    def _gone(self, attempt: Attempt) -> None:
        run = attempt.run
        if attempt.stuck:
            attempt.stuck, transitions = False, self.transitions()
            del self.lingering[attempt.task]
            self.admission.count_stuck(attempt.slot_requests, -1)
            self._show_still_running(attempt.task, False)
            while attempt.blocked:
                task, _ = attempt.blocked.popitem()
                task.timer = None
                transitions.requeue(task)
            if not run.attempts and run.finished:
                self._runs.retire(run)
        if run.undos is not None:
            if attempt.task in run.undos.in_doubt:
                run.undos.code_ended(self.transitions(), attempt.task, attempt.ti)
            self._let_undos_go_on(run)
        self.unpin(run)
        if attempt.task.wait is None and not attempt.task.node.callback_states:
            attempt.ti.shed()
        # The two refer to each other, and would otherwise wait for the collector.
        attempt.future = attempt.ti = None  # type: ignore[assignment]
