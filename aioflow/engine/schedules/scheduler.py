"""Makes each run when it is due and there is room for it. An idle schedule is one timer."""

import logging
from math import inf

from aioflow.core.live_run import LiveRun
from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Trigger
from aioflow.engine.runs.overlaps import Overlaps
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.schedule_states import Schedule, Schedules
from aioflow.engine.schedules.lateness import Slas
from aioflow.engine.support.log import log
from aioflow.model.runtime.run_facts import REPLACED
from aioflow.model.schedules.timetable import Slot, iso
from aioflow.model.support.tracebacks import summarise

# How many steps of schedules go into one turn of the loop.
STEPS = 256
RETRY_BROKEN_AFTER = 60.0
# An SLA that passed longer ago than this belongs to a catchup, whose runs are made only as there is room.
LONG_OVERDUE = 60.0
_AUTOMATIC = ("scheduled", "asset_triggered")


class Scheduler(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        runs: Runs,
        schedules: Schedules,
        assets: AssetQueues,
        slas: Slas,
        overlaps: Overlaps,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._runs = runs
        self._schedules = schedules
        self._assets = assets
        self._slas = slas
        self._overlaps = overlaps
        self._due: dict[Schedule, None] = {}
        schedules.wake = self._wake
        runs.on_start.append(self._run_started)
        runs.on_retire.append(self._run_retired)
        self.commits.before_start.append(self._advance)

    async def restore(self) -> None:
        for run in await self.store.schedules.running(_AUTOMATIC):
            self._schedules[run.dag_id].active.add(run.key)

    def _wake(self, schedule: Schedule) -> None:
        """Look at it before the next commit. Runs are never made here: the caller may be in the middle of a change."""
        self._due[schedule] = None
        self.commits.wake()

    def _advance(self) -> None:
        steps = STEPS
        while self._due and steps > 0:
            schedule = next(iter(self._due))
            del self._due[schedule]
            steps -= 1 + self._make_runs(schedule, steps)
        if self._due:
            self.commits.then(self.commits.wake)

    def _make_runs(self, schedule: Schedule, most: int) -> int:
        """Make up to `most` runs, and return the number of steps taken."""
        live, cursor = schedule.live, schedule.cursor
        if schedule.timer is not None:
            schedule.timer.cancel()
        schedule.timer, schedule.waits_for_room = None, False
        if live.dag is None or live.paused:
            return 0
        now, before, taken = self.now(), (cursor.last, cursor.coming), 0
        gated = live.dag.timetable.asset_gated
        # With catchup, every interval is owed a run.
        judged = live.runs.overlap is not None and live.dag.timetable.periodic and not schedule.bounds.catchup
        while live.dag.timetable.can_be_scheduled:
            try:
                slot = cursor.next(live.dag.timetable, schedule.bounds, now)
                run_id = slot and f"scheduled__{iso(slot.start)}"
            except (Exception, SystemExit) as error:
                self._report(schedule, summarise(error))
                break
            schedule.error = ""
            if slot is None:
                break
            if slot.run_after > now:
                schedule.timer = self.timers.call_at(slot.run_after, self._wake, schedule)
                break
            if gated and not self._assets.is_met(schedule):
                break
            if judged and not self._overlaps.lets_tick(live, Trigger("{}", run_id, slot.start, {}, None)):
                cursor.take(slot)
                continue
            if not schedule.has_room and not self._is_late_now(schedule, slot, now):
                schedule.waits_for_room = True
                break
            if taken == most:
                self._wake(schedule)
                break
            if gated and not self._assets.is_ready(schedule):
                break
            taken += 1
            if cursor.take(slot):
                facts = slot.facts._replace(asset_events=self._assets.take(schedule)) if gated else slot.facts
                self._runs.create(
                    live,
                    run_id,
                    slot.start,
                    interval=slot[:2],
                    run_type="scheduled",
                    run_after=slot.run_after,
                    facts=facts,
                )
            if live.paused:
                break
        if schedule.unsaved or (cursor.last, cursor.coming) != before:
            self._schedules.save(schedule)
        return taken + self._assets.start_runs(schedule, most - taken, gated)

    def _is_late_now(self, schedule: Schedule, slot: Slot, now: float) -> bool:
        """A run with no room is still made, as queued, at its first SLA, so that the miss is reported on time."""
        live = schedule.live
        deadline = slot.run_after + self._slas.shortest(live.plan)
        if deadline == inf or live.runs.room > 0 or (live.runs.queued and not schedule.bounds.catchup):
            return False
        if deadline > now:
            schedule.timer = self.timers.call_at(deadline, self._wake, schedule)
        return now - LONG_OVERDUE < deadline <= now

    def _report(self, schedule: Schedule, error: str) -> None:
        if error != schedule.error:
            log(logging.ERROR, "a timetable failed, so it makes no runs", dag_id=schedule.live.dag_id, reason=error)
        schedule.error = error
        schedule.timer = self.timers.call_at(self.now() + RETRY_BROKEN_AFTER, self._wake, schedule)

    def _run_started(self, run: LiveRun) -> None:
        if (schedule := self._schedules.by_dag.get(run.dag_id)) is not None:
            if run.run_type in _AUTOMATIC and not run.schedule:
                schedule.active.add(run.key)
            if schedule.waits_for_room:
                self._wake(schedule)

    def _run_retired(self, run: LiveRun) -> None:
        most = run.plan.dag.max_consecutive_failed_dag_runs if run.plan.dag is not None else 0
        # One named schedule's failures must not pause all the others, and a run that gave way has not failed.
        if most and not run.schedule and run.facts.reason != REPLACED:
            self._count_failures(self._schedules[run.dag_id], run.state == "failed", most)
        if (schedule := self._schedules.by_dag.get(run.dag_id)) is not None:
            schedule.active.discard(run.key)
            if schedule.waits_for_room:
                self._wake(schedule)

    def _count_failures(self, schedule: Schedule, failed: bool, most: int) -> None:
        cursor, live = schedule.cursor, schedule.live
        if not failed and not cursor.failures:
            return
        cursor.failures = cursor.failures + 1 if failed else 0
        self._schedules.save(schedule)
        if cursor.failures >= most and not live.paused:
            log(logging.ERROR, f"the DAG is paused, since {cursor.failures} runs in a row failed", dag_id=live.dag_id)
            self._catalog.pause(live.dag_id, True)
