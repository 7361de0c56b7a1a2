"""Brings runs back from the store: after a restart, when their time nears, and when there is room to start them.

Only under a leader that has this part do waiting runs leave memory.
"""

import logging
from collections.abc import Callable
from itertools import islice

from aioflow.core.admission import keeps_slots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.lifecycle import BACKLOG, Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import PAGE, RunCache
from aioflow.engine.support.clock import Timer
from aioflow.engine.support.log import log
from aioflow.model.dag import DAG
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import AT_ONCE, IN_MEMORY, NEVER

# A run that is needed again sooner than this stays in memory.
HORIZON = 30.0
# Runs are loaded this long before they are due, so that their timers fire on time.
LEAD = 5.0
# A large run costs much to load again, so it stays in case more happens to it: this long for each of its tasks.
LARGE_RUN = 100
STAY_PER_TASK = 0.6
# Of each DAG, a new leader loads at most this many runs before it starts anything.
MOST_HOLDERS = 10_000


class RunLoader(Part):
    def __init__(self, context: Context, catalog: Catalog, run_cache: RunCache, runs: Runs) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._runs = runs
        self._started = False
        self._timers: dict[LiveDag, Timer] = {}
        self._loading: set[LiveDag] = set()
        self._throttled: set[LiveDag] = set()
        self.recovering: set[LiveDag] = set()
        """The DAGs of which some runs that the last leader had in memory have yet to be loaded."""
        self.on_recovered: Callable[[LiveDag], None] = lambda live: None
        self._holders: dict[LiveDag, list[int]] = {}
        run_cache.idle_until = self._idle_until
        catalog.before_load.append(self._find_holders)
        catalog.on_change.append(self._poke)
        catalog.on_due.append(self._poke)
        runs.on_retire.append(self._make_room)
        self.commits.before_commit.append(self._unthrottle)

    async def restore(self) -> None:
        for count in await self.store.runs.live_counts():
            live = self._catalog[count.dag_id]
            live.runs.restore(count.state, count.runs)
            if count.state != "queued":
                live.next_wake = min(live.next_wake, max(count.first_wake_at, AT_ONCE))
                if live.next_wake == AT_ONCE:
                    self.recovering.add(live)

    def start(self) -> None:
        self._started = True
        for live in self._catalog.dags.values():
            self._poke(live)
            if live.dag is None and (runs := live.runs.unfinished):
                log(logging.WARNING, "runs are waiting for a DAG that is not loaded", dag_id=live.dag_id, runs=runs)

    async def _find_holders(self, dag: DAG) -> None:
        """The runs in which a task may have held slots while it waited for its durable calls."""
        live = self._catalog[dag.dag_id]
        if live in self.recovering and live.dag is None and any(map(keeps_slots, dag.task_dict.values())):
            self._holders[live] = await read_with_retry(self.store.runs.left_in_calls, dag.dag_id, MOST_HOLDERS)

    async def _load_holders(self, keys: list[int]) -> None:
        async for _ in self._run_cache.pages(keys):
            pass
        self.admission.awaits_holders -= 1
        self.commits.wake()

    def _idle_until(self, run: LiveRun) -> float:
        now = self.core.now
        if now < run.stay_until:
            return IN_MEMORY
        large = bool(run.map_progress) or len(run.tasks) > LARGE_RUN
        if run.stay_until or not large:
            timers = [task.timer.when for task in run.sleepers or () if task.timer is not None]
            if (wake_at := min([NEVER, *timers, *run.facts.alarms.values()])) > now + HORIZON:
                return float(wake_at)
        if large:
            run.stay_until = now + max(run.size, LARGE_RUN) * STAY_PER_TASK
            self.timers.call_at(run.stay_until, self._look_again, run.key)
        return IN_MEMORY

    def _look_again(self, key: int) -> None:
        if run := self._run_cache.runs.get(key):
            self.transitions().touch(run)

    def _make_room(self, run: LiveRun) -> None:
        if (live := self._catalog[run.dag_id]).runs.queued:
            self._poke(live)

    def _poke(self, live: LiveDag) -> None:
        if live in self._loading or live.dag is None or self.background.stopping or not self._started:
            return
        if holders := self._holders.pop(live, None):
            self.admission.awaits_holders += 1
            self.background.spawn(self._load_holders(holders))
        due, timer = live.next_wake - LEAD, self._timers.get(live)
        if due > self.now():
            if timer is None or timer.when != due or not timer.pending:
                if timer is not None:
                    self._timers.pop(live).cancel()
                if live.next_wake < NEVER:
                    self._timers[live] = self.timers.call_at(due, self._poke, live)
            if not self._can_start(live):
                return
        self._loading.add(live)
        self.background.spawn(self._load_page(live))

    def _can_start(self, live: LiveDag) -> bool:
        """A backlog holds back queued runs, and never those that are due."""
        if not _has_room(live):
            return False
        if live.limit.pressure < BACKLOG or live.runs.borrowers:
            return True
        self._throttled.add(live)
        return False

    def _unthrottle(self, changes: Changes) -> None:
        if self._throttled:
            for live in [live for live in self._throttled if live.limit.pressure < BACKLOG]:
                self._throttled.remove(live)
                self._poke(live)

    async def _load_page(self, live: LiveDag) -> None:
        found = 0
        if live.next_wake - LEAD <= self.now():
            found += await read_with_retry(self._wake_due, live)
        if self._can_start(live):
            found += await read_with_retry(self._start_queued, live)
        # The next page must not see the rows of this one.
        await self.commits.committed()
        self._loading.remove(live)
        # Queued runs that are still in memory were not found. `RunCache.evict` reports each as it leaves.
        if found or not self._can_start(live):
            self._poke(live)
        else:
            self.timers.call_at(self.now() + 0.05, self._poke, live)

    async def _wake_due(self, live: LiveDag) -> int:
        live.next_wake = NEVER
        rows = await self.store.runs.next_due(live.dag_id, ("running", "success", "failed"), PAGE + 1)
        limit = self.now() + LEAD
        keys = [row.key for row in rows[:PAGE] if row.wake_at <= limit]
        if len(rows) > len(keys):
            live.next_wake = min(live.next_wake, rows[len(keys)].wake_at)
        await self._run_cache.load(keys)
        for key in keys:
            if run := self._run_cache.runs.get(key):
                run.dirty = True
                self.transitions().touch(run)
        if live in self.recovering and not any(row.wake_at <= AT_ONCE for row in rows[len(keys) :]):
            self.recovering.remove(live)
            self.on_recovered(live)
        return len(keys)

    async def _start_queued(self, live: LiveDag) -> int:
        queue, most = live.runs, min(PAGE, max(live.runs.room, 0))
        if live.limit.pressure < BACKLOG:
            keys = [row.key for row in await self.store.runs.next_due(live.dag_id, ("queued",), most)]
        else:
            keys = list(islice(queue.borrowers, most))
        await self._run_cache.load(keys)
        for key in keys:
            if (run := self._run_cache.runs.get(key)) is None:
                queue.borrowers.pop(key, None)
            elif run.state == "queued" and queue.room > 0:
                self._runs.start_queued(run)
        return len(keys)


def _has_room(live: LiveDag) -> bool:
    return bool(live.runs.queued) and live.runs.room > 0 and not live.runs.catching_up
