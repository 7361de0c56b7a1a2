"""Fires the alarms of queued runs, and releases those whose `run_after` has come.

A running run is loaded when its alarm nears. A queued run's `wake_at` is its place in the queue, so the time of its
next alarm has a row of its own. So has that of a run which `overflow.py` has sent back to the store.
"""

from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import PAGE, RunCache
from aioflow.engine.support.clock import Timer
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import NEVER, QUEUED_ALARMS


class QueuedAlarms(Part):
    def __init__(self, context: Context, run_cache: RunCache, alarms: Alarms, runs: Runs) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._alarms = alarms
        self._runs = runs
        run_cache.on_queued_alarm.append(self._expect)
        self._next = NEVER
        self._timer: Timer | None = None
        self._firing = False

    def start(self) -> None:
        self._expect(self.now())

    def _expect(self, when: float) -> None:
        if when < self._next:
            self._next = when
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._next < NEVER and not self._firing:
            self._timer = self.timers.call_at(self._next, self._due)

    def _due(self) -> None:
        if not self.background.stopping:
            self._next, self._timer, self._firing = NEVER, None, True
            self.background.spawn(self._fire_page())

    async def _fire_page(self) -> None:
        await self.commits.committed()
        rows = await read_with_retry(self.store.runs.next_queued_alarms, PAGE)
        now = self.now()
        due = [alarm for alarm in rows if alarm.at <= now]
        await read_with_retry(self._run_cache.load, [alarm.run for alarm in due if alarm.is_needed])
        for alarm in due:
            # The row of a run that has started, or has been pruned, is just dropped.
            self.commits.drop(QUEUED_ALARMS, alarm.run)
            if run := self._run_cache.runs.get(alarm.run):
                # The commit then writes the row of whatever time is next. A running run has its timers in memory now.
                self.transitions().touch(run)
                if run.state == "queued" and run.run_after <= now:
                    self._runs.end_delay(run)
                if run.state == "queued" and run.plan.dag is not None:
                    self._alarms.fire(run)
        if rows:
            self._next = min(self._next, rows[len(due)].at if rows[len(due) :] else now)
        self._firing = False
        self._set_timer()
