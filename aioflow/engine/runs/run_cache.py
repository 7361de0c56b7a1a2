"""Memory holds only live work: runs leave it when they end or only wait, and are loaded when needed."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import inf

from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support import collector
from aioflow.engine.support.log import log
from aioflow.engine.support.recent_set import RecentSet
from aioflow.exceptions import AirflowException, AirflowNotFoundException, StoreError
from aioflow.model.states import FINISHED
from aioflow.store.database import Row
from aioflow.store.retry import read_with_retry
from aioflow.store.rows import SLICE, CallbackRow, RunRow, StoredRun
from aioflow.store.schema import AT_ONCE, DELAYED, DONE, IN_LANE, IN_MEMORY, LAST_LINE, NEVER, QUEUED_ALARMS

PAGE = 128
# A signal loads the runs of this many of its waiters itself. The run loader brings the rest.
FIRST_WAITERS = 64


class RunCache(Part):
    def __init__(self, context: Context, catalog: Catalog, deploys: Deploys, alarms: Alarms) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._deploys = deploys
        self._alarms = alarms
        self.idle_until: Callable[[LiveRun], float] = lambda run: IN_MEMORY
        """When a running run that nothing pins is next needed. It leaves only where something will bring it back."""
        self.before_fit: list[Callable[[LiveRun], None]] = []
        """Called for a run that has been read, while its tasks are still detached."""
        self.on_restore: list[Callable[[LiveRun, list[CallbackRow]], None]] = []
        self.on_queued_alarm: list[Callable[[float], None]] = []
        self.on_evict: list[Callable[[LiveRun], None]] = []
        self.overflowing: dict[LiveRun, float] = {}
        """Runs that leave with the commit that is being taken, in spite of their queued tasks, and their `wake_at`."""
        self.leave_queue: Callable[[LiveRun], None] = lambda run: None
        self.commits.cache = self
        catalog.on_load.append(self._refit)
        self.runs: dict[int, LiveRun] = {}
        self.by_id: dict[tuple[str, str], LiveRun] = {}
        self.departures = 0
        """How many runs have left memory."""
        self._loading: dict[int, asyncio.Event] = {}
        # Reads that do not know yet which runs they will find, and the runs that have left memory meanwhile.
        self._open_reads = 0
        self._departed = RecentSet()
        # Runs that were loaded without their code and that other processes' attempts keep here, with what is due.
        self._without_code: dict[LiveRun, list[CallbackRow]] = {}

    async def restore(self) -> None:
        """Recovery is no more than this: what the last leader had in memory is due at once."""
        abandoned = self.store.runs.wake_abandoned(await self.store.runs.live_counts())
        if abandoned.rows:
            await self.commits.write([abandoned])

    def add(self, run: LiveRun) -> None:
        self.runs[run.key] = self.by_id[run.dag_id, run.run_id] = run

    def hide(self, run: LiveRun) -> None:
        """Keep a run that will stay for long from the garbage collector, until it leaves."""
        if not run.hidden:
            run.hidden = run.tasks, run.sleepers, *(task for task in run.tasks.values() if task.ended_at)
            collector.hide(run, run.hidden, *run.hidden)

    @staticmethod
    def _reveal(run: LiveRun) -> None:
        parts, run.hidden = run.hidden, ()
        collector.reveal(run, *parts)

    async def aclose(self) -> None:
        for run in self.runs.values():
            self._reveal(run)

    @contextmanager
    def holding(self, run: LiveRun) -> Iterator[LiveRun]:
        """Keep a run in memory across an await."""
        run.pin()
        try:
            yield run
        finally:
            self.unpin(run)

    async def find(self, dag_id: str, run_id: str) -> LiveRun:
        """The run, in memory until the caller next awaits."""
        while (run := self.by_id.get((dag_id, run_id))) is None:
            row = await self.store.runs.find(dag_id, run_id, urgent=True)
            if row is None:
                raise no_such_run(dag_id, run_id)
            unreadable = await self.load([row.key])
            if unreadable:
                raise unreadable[0]
        return run

    async def load(self, keys: Iterable[int]) -> list[Exception]:
        """Bring runs into memory, where they are until the caller next awaits. Gives the errors of unreadable ones."""
        keys = list(dict.fromkeys(keys))
        while pending := next((self._loading[key] for key in keys if key in self._loading), None):
            await pending.wait()
        if all(key in self.runs for key in keys):
            return []
        with ExitStack() as held:
            for run in filter(None, map(self.runs.get, keys)):
                held.enter_context(self.holding(run))
            wanted, lift = self.bar(keys)
            held.callback(lift)
            began = time.monotonic()
            found = await self.store.runs.whole(wanted)
            await self._deploys.read_graphs((stored.row.dag_id, stored.row.version) for stored in found)
            return await self._restore_all(found, began)

    async def pages(self, keys: Sequence[int]) -> AsyncIterator[list[LiveRun]]:
        """Load any number of runs, and give the readable ones. Each page is in memory until the caller next awaits."""
        for first in range(0, len(keys), PAGE):
            await read_with_retry(self.load, page := keys[first : first + PAGE])
            yield [run for run in map(self.runs.get, page) if run is not None]

    async def load_waiters(self, key: str) -> bool:
        """Bring in the first runs that wait for a key, and say whether the store had no others.

        One read finds and fetches them, unless they are large.
        """
        began, most_rows = time.monotonic(), SLICE // 2
        self._open_reads += 1
        try:
            found, whole = await self.store.runs.waiting_on(key, FIRST_WAITERS, most_rows)
            current = [stored for stored in found if not self._departed.may_have(stored.row.key, began)]
        finally:
            self._open_reads -= 1
            if not self._open_reads:
                self._departed.clear()
        waits = sum(len(stored.waits) for stored in found)
        if whole:
            # Too few rows for a turn of the loop to come between them.
            await self._restore_all([stored for stored in current if self._may_restore(stored.row)], began)
        unreadable = await self.load(stored.row.key for stored in found)
        # These are all the waits of those runs, so if they reach neither limit, no waiter was cut off.
        return waits < min(FIRST_WAITERS, most_rows) and not unreadable

    def _may_restore(self, row: RunRow) -> bool:
        return (
            row.key not in self.runs and row.key not in self._loading and self._deploys.knows(row.dag_id, row.version)
        )

    def bar(self, keys: Iterable[int]) -> tuple[list[int], Callable[[], None]]:
        """Keep those of these runs that are outside memory from being loaded, until the function is called."""
        barred, lifted = [key for key in keys if key not in self.runs and key not in self._loading], asyncio.Event()
        self._loading.update(dict.fromkeys(barred, lifted))

        def lift() -> None:
            for key in barred:
                del self._loading[key]
            lifted.set()

        return barred, lift

    def _refit(self, live: LiveDag) -> None:
        if not live.runs.active and not live.runs.queued:
            return
        for run in [run for run in self.runs.values() if run.dag_id == live.dag_id and not run.finished]:
            if run.plan.dag is None and run.state == "running":
                # It was loaded without its alarms and callbacks. Any other is about to leave, and comes back whole.
                if run in self._without_code:
                    self._set_going(run, self._without_code.pop(run), -inf)
                continue
            with self.admission.keeping_places(run.instances()):
                self._deploys.fit(run)
            if not run.facts.held:
                self.core.shell.arm_waits(run, -inf)

    def review(self, runs: Iterable[LiveRun]) -> tuple[list[Row], list[LiveRun]]:
        rows, leaving = [], []
        of_run = self.store.codec.of_run
        for run in runs:
            # A queued run keeps its place in the queue even while something holds it in memory.
            wake_at = IN_MEMORY if run.pins and run.state != "queued" else self._wake_time(run)
            if self.overflowing:
                wake_at = self.overflowing.pop(run, wake_at)
            if wake_at != IN_MEMORY:
                leaving.append(run)
            if run.dirty or wake_at != run.wake_at:
                run.dirty, run.wake_at = False, wake_at
                rows.append(of_run(run))
        return rows, leaving

    def evict(self, leaving: Sequence[LiveRun]) -> None:
        touched = self.core.changes.runs
        if self._open_reads:
            self._departed.add(run.key for run in leaving)
        for run in leaving:
            if run in touched or self.runs.get(run.key) is not run:
                continue
            if NEVER < run.wake_at <= LAST_LINE:
                self.leave_queue(run)
            if run.pins or run in touched:
                continue
            for observe in self.on_evict:
                observe(run)
            del self.runs[run.key], self.by_id[run.dag_id, run.run_id]
            self.departures += 1
            if self._without_code:
                self._without_code.pop(run, None)
            if run.timer is not None:
                run.timer.cancel()
            if run.sleepers:
                self.core.shell.disarm_waits(run)
            if run.hidden:
                self._reveal(run)
            run.dissolve()
            if run.wake_at != DONE:
                self._catalog.expect(self._catalog[run.dag_id], NEVER if run.state == "queued" else run.wake_at)

    def store_alarm(self, run: LiveRun, when: float) -> None:
        """For a run whose `wake_at` is its place in a queue."""
        self.commits.put(QUEUED_ALARMS, (run.key, when))
        for observe in self.on_queued_alarm:
            observe(when)

    def _wake_time(self, run: LiveRun) -> float:
        if run.state == "queued":
            # Without its DAG it cannot act on an alarm, and does so when it starts.
            first = min(run.facts.alarms.values()) if run.facts.alarms and run.plan.dag is not None else NEVER
            if run.facts.delayed:
                first = min(first, run.run_after)
            if first < NEVER:
                self.store_alarm(run, first)
            if run.in_lane:
                return IN_LANE
            return DELAYED if run.facts.delayed else max(run.run_after, AT_ONCE)
        if run.plan.dag is None:
            return DONE if run.state in FINISHED and run.wake_at == DONE else AT_ONCE
        if run.state in FINISHED:
            return DONE
        if run.facts.held:
            live = self._catalog[run.dag_id]
            return NEVER if run.facts.held_by in (live.graph.version, live.load_id) else AT_ONCE
        return self.idle_until(run)

    async def _restore_all(self, found: list[StoredRun], began: float) -> list[Exception]:
        """They all enter memory together, after the last turn of the loop that decoding takes."""
        decoded, errors = [], []
        for stored in found:
            try:
                decoded.append((await self.store.codec.run(stored, self._catalog[stored.row.dag_id].plan), stored))
            except StoreError as error:
                errors.append(self._set_aside(stored.row, error))
        for run, stored in decoded:
            self._restore(run, stored.callbacks, began)
        return errors

    def _restore(self, run: LiveRun, callbacks: list[CallbackRow], began: float) -> None:
        live = self._catalog[run.dag_id]
        run.counted = run.state == "running"
        self.add(run)
        transitions = self.transitions()
        transitions.touch(run)
        run.plan = live.plan.on(run.logical_date)
        for task in run.detached if run.wake_at == AT_ONCE else ():
            if task.facts.still_running:
                # That code ended with the last leader, or is no longer this engine's to wait for.
                task.facts = task.facts._replace(still_running=False)
                transitions.save(task)
        for prepare in self.before_fit:
            prepare(run)
        if live.dag is None and run.attempts:
            self._without_code[run] = callbacks
        self._set_going(run, callbacks, began)

    def _set_going(self, run: LiveRun, callbacks: list[CallbackRow], began: float) -> None:
        self._deploys.fit(run)
        if self._catalog[run.dag_id].dag is not None:
            if not run.facts.held:
                # A key that fires makes the rows of its waiters say that they are needed at once.
                # A run that left with tasks in the queue may have been woken before that.
                self.core.shell.arm_waits(run, began if AT_ONCE < run.wake_at <= NEVER else -inf)
            self._alarms.set_timer(run)
            for observe in self.on_restore:
                observe(run, callbacks)

    def _set_aside(self, row: RunRow, error: StoreError) -> Exception:
        """A run that cannot be decrypted waits for a leader with the right key, and holds up no other."""
        log(logging.ERROR, "a run cannot be read", dag_id=row.dag_id, run_id=row.run_id, reason=str(error))
        self.commits.execute(self.store.runs.leave_to_next_leader(row.key))
        return error


def no_such_run(dag_id: str, run_id: str) -> AirflowException:
    return AirflowNotFoundException(
        f"DAG {dag_id!r} has no run {run_id!r}. Check the ids: `aioflow runs {dag_id}` lists its runs."
    )
