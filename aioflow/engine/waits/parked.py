"""Tasks that hold no slot: parked ones, and those that wait for a retry.

A sensor looks for its signal once, and again only if that name was sent lately: a second look would double the cost of
parking. One read finds a signal's waiters and fetches their runs, so that they end in the signal's own commit. If they
all do, and no run has left memory since that read began, no run need be marked as needed.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.records import PARKED, Changes, LiveTask
from aioflow.core.steps import NO_CODE
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support import collector
from aioflow.engine.support.clock import resolve
from aioflow.engine.support.recent_set import RecentSet
from aioflow.engine.waits.checks_due import ChecksDue
from aioflow.engine.waits.poke_waits import PokeWaits
from aioflow.engine.waits.shared_checks import SharedChecks
from aioflow.engine.waits.watched import Watched
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.runtime.checks import Watcher
from aioflow.model.runtime.waits import CALLS, INPUT, Wait, dag_key
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import AT_ONCE, WAITS
from aioflow.store.signal_names import SIGNAL

# After a restart, polling waits make their first checks in slices, not all at once.
RESTART_SLICE = 500
RESTART_SPACING = 0.25
# How many waits are woken or set up before the loop has a turn.
SLICE = 1000


class Waits(Part):
    def __init__(self, context: Context, catalog: Catalog, run_cache: RunCache, host: LocalHost) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._watched = Watched(context)
        self.shared_checks = SharedChecks(host, self.timers, self._answered)
        self._poke_waits = host.service(Watcher).holder = PokeWaits(
            context, host, self.shared_checks, self._watched.add
        )
        self.conditions: dict[str, Callable[[LiveTask, Wait], bool]] = {}
        """By kind of wait: whether a task that is woken may go on."""
        self.answered: set[LiveTask] = set()
        """The tasks whose waits have ended with a signal's payload since the last commit."""
        self._keyed: dict[str, set[LiveTask]] = {}
        self._again: set[LiveTask] = set()
        self._firing: list[str] = []
        # Keys whose waiters were all brought into memory, with how many runs had left it before that.
        self._gathered: dict[str, int] = {}
        # The keys of signals that are not on disk yet, with the number of such sends; and those that landed lately.
        self._unlanded: Counter[str] = Counter()
        self._landed = RecentSet()
        self._restarted = (0.0, 0)
        self._closed = False
        self._checks_due = ChecksDue(self.resume)
        # Bound once, since every timer holds one.
        self._resume, self._poll = self.resume, self._check
        self.commits.before_commit += (self._fire_keys, self._checks_due.top_up)
        catalog.on_load.append(self._dag_loaded)
        shell = self.core.shell
        shell.retry_at, shell.resume, shell.end_wait = self._retry_at, self.resume, self.withdraw
        shell.arm_waits, shell.disarm_waits = self._rearm, self._forget

    async def restore(self) -> None:
        await self._watched.restore()

    def _dag_loaded(self, live: LiveDag) -> None:
        if (key := dag_key(live.dag_id)) in self._watched:
            self._firing.append(key)
            self.commits.wake()

    def _retry_at(self, task: LiveTask, due: float) -> None:
        task.timer = self.timers.call_at(due, self._retry, task)
        self._sleep(task)

    def park(self, task: LiveTask, outcome: Outcome, began: float) -> None:
        """`began` is when the attempt did, on the monotonic clock."""
        wait, old = outcome.wait, task.wait
        assert wait is not None
        transitions, looked = self.core, wait.checks > 0
        wait.since, wait.checks = (old.since, old.checks + wait.checks) if old else (transitions.now, wait.checks)
        wait.answer = None
        state = "awaiting_input" if wait.kind == INPUT else "deferred" if wait.deferred else "up_for_reschedule"
        if old is not None:
            self._disarm(task, old)
        task.wait = wait
        if task.state != state or outcome.xcom != (task.xcom or {}):
            task.run.replace_xcom(task, outcome.xcom or None)
            task.notes = outcome.shown or task.notes
            transitions.save(task)
        if task.state != state:
            transitions.record(task, state)
        if old is None or _stored_part(old) != _stored_part(wait):
            self.commits.put(WAITS, self.store.codec.of_wait(task, wait))
        self._arm(task, wait)
        wait.up_to_date = looked and wait.key is not None and not self._may_have_fired(wait.key, began)
        if task in self._again:
            self._again.remove(task)
            self.resume(task)
        elif wait.kind in self.conditions:
            # The answer may have come while it was parking.
            self.resume(task)
        elif wait.key and (old is None or old.key != wait.key) and not wait.up_to_date:
            # What it waits for may have come while it was parking, and be in this very commit.
            task.run.pin()
            self.commits.then(partial(self._first_look, task))

    def block(self, task: LiveTask, wait: Wait) -> None:
        """Let a task that has not started wait for a key."""
        if task.wait is not None:
            self._disarm(task, task.wait)
        if task.wait != wait:
            self.commits.put(WAITS, self.store.codec.of_wait(task, wait))
        task.wait = wait
        self._arm(task, wait)
        self.transitions().save(task)

    def _rearm(self, run: LiveRun, unfired_at: float) -> None:
        """Set up the waits of a run that has just been loaded.

        `unfired_at` is a time on the monotonic clock at which none of their keys had fired, if one is known.
        It must be certain: such waits take the payload of the next signal without asking the store.
        """
        self._in_slices(self._rearming(run, unfired_at))

    async def gather(self, key: str) -> None:
        """Bring in the first waiters of a key that is about to fire, unless some are in memory."""
        if key in self._keyed:
            return
        run_cache = self._run_cache
        departures, complete = run_cache.departures, True
        for form in self.store.codec.signal_names.key_forms([key]):
            complete &= await run_cache.load_waiters(form)
        if complete:
            self._gathered[key] = departures

    def resume(self, task: LiveTask) -> None:
        """Run a parked task again."""
        wait = task.wait
        if wait is None:
            return
        if task.attempt is not None:
            self._again.add(task)
            return
        if (may_go_on := self.conditions.get(wait.kind)) is not None and not may_go_on(task, wait):
            if task.timer is not None:
                # It may be the timer that called, just before the clock was set back.
                self._disarm(task, wait)
                self._arm(task, wait)
            return
        if not task.ticket:
            self._stop_clock(task, wait)
            transitions, admission = self.transitions(), self.admission
            wait.overdue = wait.deadline is not None and wait.deadline <= transitions.now
            transitions.requeue(task)
            if task.ticket and (admission.used >= admission.parallelism or admission.blocker(task) is not None):
                self._mind_deadline(task, wait)

    def _mind_deadline(self, task: LiveTask, wait: Wait) -> None:
        """The task has to wait for its turn, which must not put off its timeout."""
        if wait.deadline is not None and not wait.overdue and task.run.sleepers and task in task.run.sleepers:
            task.timer = self.timers.call_at(wait.deadline, self._go_first, task, wait)

    def _go_first(self, task: LiveTask, wait: Wait) -> None:
        task.timer = None
        if task.ticket:
            wait.overdue = True
            self.admission.withdraw(task)
            self.admission.push(task)
            self.commits.wake()
        elif task.attempt is None:
            self.resume(task)

    def current(self, task: LiveTask) -> Wait | None:
        """What the task waits for, whether it is parked or keeps its coroutine."""
        poking = self._poke_waits.of(task)
        return task.wait if poking is None else poking.wait

    def check_now(self, task: LiveTask) -> None:
        if (poking := self._poke_waits.of(task)) is not None:
            self._poke_waits.check_now(poking)
        elif task.wait is not None and task.wait.watch is not None and task.wait.answer is None:
            self.shared_checks.check_now(task.wait)
        else:
            self.resume(task)

    def withdraw(self, task: LiveTask) -> None:
        wait, task.wait = task.wait, None
        if wait is not None:
            self.shared_checks.give_up(wait)
            self._disarm(task, wait)
            self._again.discard(task)
            if wait.answer is not None and wait.key is not None:
                self.answered.add(task)
            self.commits.drop(WAITS, task.run.key, task.task_id, task.index)
        elif task.timer is not None:
            task.timer.cancel()
            task.timer = None
            self._wake(task)

    def _forget(self, run: LiveRun) -> None:
        """The run is leaving memory. Its rows say all that its timers did."""
        for task in list(run.sleepers or ()):
            if task.wait is not None:
                self._disarm(task, task.wait)
            elif task.timer is not None:
                task.timer.cancel()

    def fire(self, key: str, payload: str) -> None:
        """Wake all that wait for a signal, wherever they are, once the current changes are on disk.

        Those in memory that are owed no earlier send need not read the store, and go at once.
        """
        self._firing.append(key)
        self._unlanded[key] += 1
        self.commits.wake()
        owed, now = [], self.now()
        for task in self._keyed.get(key, ()):
            if (wait := task.wait) is not None and wait.up_to_date:
                wait.up_to_date = False
                if not task.run.is_past(wait.deadline, now):
                    wait.answer = payload
                    owed.append(task)
        if owed:
            self._in_slices(self._resuming([(key, owed)]))

    async def aclose(self) -> None:
        self._closed = True
        for run in self._run_cache.runs.values():
            for task in run.sleepers or ():
                collector.reveal(task, task.wait, task.timer, task.wait and task.wait.watch)
        await self.shared_checks.aclose()

    def _answered(self, waiter: "LiveTask | asyncio.Future[Any]", answer: Any) -> None:
        if not isinstance(waiter, LiveTask):
            resolve(waiter, answer)
        elif waiter.wait is not None:
            waiter.wait.answer = answer
            self._check(waiter)

    def _check(self, task: LiveTask) -> None:
        assert task.wait is not None
        if not self._checks_due.add(task, task.wait):
            self._stop_clock(task, task.wait)
            self._mind_deadline(task, task.wait)
        self.commits.wake()

    def _in_slices(self, steps: Iterator[object]) -> None:
        """Take the first steps now, and the rest between turns of the loop."""

        async def rest() -> None:
            while len(list(islice(steps, SLICE))) == SLICE:
                await asyncio.sleep(0)

        if len(list(islice(steps, SLICE))) == SLICE:
            self.background.spawn(rest())

    def _rearming(self, run: LiveRun, unfired_at: float) -> Iterator[None]:
        run.pin()
        for task in (*run.instances(), *run.unfinished_steps(), *run.undo_under_way()):
            wait = task.wait
            if wait is None or task.state not in PARKED or (run.sleepers and task in run.sleepers):
                continue
            # A step that polls gets its code, and with that its pace, from its caller's replay.
            needs_caller = not wait.durable and task.node is NO_CODE
            if not wait.durable and not needs_caller:
                wait.due = self._restart_time(task)
            self._arm(task, wait)
            # A caller that is due may have held slots, and queues for them ahead of the runs that are loaded after it.
            if needs_caller or (wait.kind == CALLS and wait.due is not None):
                self.resume(task)
            elif wait.key is not None:
                wait.up_to_date = not self._may_have_fired(wait.key, unfired_at)
                if not wait.up_to_date:
                    self.resume(task)
            yield
        self.unpin(run)

    def _may_have_fired(self, key: str, since: float) -> bool:
        # Only signals are tracked. A run's key fires only once its DAG is watched, so a change may have gone unseen.
        return not key.startswith(SIGNAL) or key in self._unlanded or self._landed.may_have(key, since)

    def _resume_all(self, keys: list[str]) -> None:
        if waiting := [(key, list(self._keyed[key])) for key in keys if key in self._keyed]:
            self._in_slices(self._resuming(waiting))

    def _resuming(self, waiting: list[tuple[str, list[LiveTask]]]) -> Iterator[None]:
        # The commit marks only runs that are outside memory, so one that left before its turn would never wake.
        for _, tasks in waiting:
            for task in tasks:
                task.run.pin()
        for key, tasks in waiting:
            for task in tasks:
                # Since the key fired, the task may have ended, or come to wait for another.
                if task in self._keyed.get(key, ()):
                    self.resume(task)
                self.unpin(task.run)
                yield

    def _arm(self, task: LiveTask, wait: Wait) -> None:
        self._sleep(task)
        if not wait.durable:
            task.run.pin()
        if wait.key is not None:
            self._keyed.setdefault(wait.key, set()).add(task)
            self._watched.add(wait.key)
        if wait.watch is not None:
            self.shared_checks.add(task, wait)
        elif (due := wait.wake_at) is not None:
            task.timer = self.timers.call_at(due, self._resume if wait.durable else self._poll, task)
        if not wait.durable and not self._closed:
            # It cannot leave memory. `_stop_clock` or `aclose` reveals it.
            collector.hide(task, wait, task.timer, wait.watch, task.notes)
            self._run_cache.hide(task.run)

    def _disarm(self, task: LiveTask, wait: Wait) -> None:
        run = task.run
        if not run.sleepers or task not in run.sleepers:
            return
        self._stop_clock(task, wait)
        self._wake(task)
        if not wait.durable:
            run.unpin()
        if wait.key is not None:
            waiters = self._keyed[wait.key]
            waiters.remove(task)
            if not waiters:
                del self._keyed[wait.key]

    def _stop_clock(self, task: LiveTask, wait: Wait) -> None:
        collector.reveal(task, wait, task.timer, wait.watch)
        if task.timer is not None:
            task.timer.cancel()
            task.timer = None
        if wait.watch is not None:
            self.shared_checks.remove(task, wait)

    @staticmethod
    def _sleep(task: LiveTask) -> None:
        run = task.run
        if run.sleepers is None:
            run.sleepers = set()
        run.sleepers.add(task)

    @staticmethod
    def _wake(task: LiveTask) -> None:
        if task.run.sleepers:
            task.run.sleepers.discard(task)

    def _retry(self, task: LiveTask) -> None:
        task.timer = None
        self._wake(task)
        self.transitions().requeue(task)

    def _first_look(self, task: LiveTask) -> None:
        self.resume(task)
        self.unpin(task.run)

    def _restart_time(self, task: LiveTask) -> float:
        now = self.now()
        began, count = self._restarted
        if began + count // RESTART_SLICE * RESTART_SPACING < now - RESTART_SPACING:
            began, count = now, 0
        self._restarted = began, count + 1
        delay = max(0.0, began + count // RESTART_SLICE * RESTART_SPACING - now)
        operator = task.node.operator
        interval = getattr(operator, "poke_interval", operator.dag.dialect.poke_interval)
        if isinstance(interval, timedelta):
            interval = interval.total_seconds()
        return now + (delay % interval if isinstance(interval, int | float) and interval > 0 else delay)

    def _fire_keys(self, changes: Changes) -> None:
        if self._watched.anything:
            self._firing += self._watched.fired_by(changes)
        if not self._firing:
            return
        keys, sent = list(dict.fromkeys(self._firing)), [key for key in self._firing if key.startswith(SIGNAL)]
        self._firing = []
        commits, departures = self.commits, self._run_cache.departures
        gathered, self._gathered = self._gathered, {}
        # The store needs no word of a key whose waiters were all in memory, and have all ended their waits by now.
        awaited = [key for key in keys if key in self._keyed or gathered.get(key) != departures]
        stored = self.store.codec.signal_names.key_forms(awaited)
        for key in stored:
            # In the same commit, so that a crash cannot come between the cause and the waking.
            commits.execute(self.store.runs.wake_waiters(key))
        commits.then(partial(self._fired, keys, stored, sent))

    def _fired(self, keys: list[str], stored: list[str], sent: list[str]) -> None:
        self._landed.add(sent)
        for key in sent:
            self._unlanded[key] -= 1
            if not self._unlanded[key]:
                del self._unlanded[key]
        self._poke_waits.notify(keys)
        self._resume_all(keys)
        if stored:
            self.background.spawn(self._load_waiters(stored))

    async def _load_waiters(self, keys: list[str]) -> None:
        for dag_id in await read_with_retry(self.store.runs.waiting_dags, keys):
            self._catalog.expect(self._catalog[dag_id], AT_ONCE)


def _stored_part(wait: Wait) -> tuple[Any, ...]:
    return wait.key, wait.kind, wait.deadline, wait.data, (wait.due, wait.last_answer) if wait.durable else None
