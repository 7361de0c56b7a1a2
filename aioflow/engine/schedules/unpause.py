"""Unpausing a DAG, and counting the runs that this would start."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.schedule_states import Schedule, Schedules
from aioflow.engine.schedules.named_schedules import NamedSchedules
from aioflow.engine.schedules.timetable_errors import timetable_errors
from aioflow.engine.support.commands import command
from aioflow.model.schedules.schedule import bounds_of
from aioflow.model.schedules.timetable import Slot

MAX_COUNTED = 100_000
# A file loaded longer ago than this is loaded again before a catchup, in case its `start_date` moves.
STALE_AFTER = 3600.0


class Unpause(Part):
    def __init__(
        self, context: Context, catalog: Catalog, schedules: Schedules, assets: AssetQueues, named: NamedSchedules
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._schedules = schedules
        self._assets = assets
        self._named = named
        self.reload: Callable[[list[str]], Awaitable[object]] | None = None
        """Loads files again, where the DAGs come from files."""

    @command("unpause")
    async def unpause(self, dag_id: str, since: float | None = None, dry_run: bool = False) -> list[Any]:
        """The reply is how many runs are due, whether more follow uncounted, and the first and last dates."""
        live = await self._catalog.known(dag_id)
        schedule = self._schedules[dag_id]
        stale = schedule.bounds.catchup and self.now() - schedule.loaded_at > STALE_AFTER
        if live.paused and stale and self.reload is not None and live.dag is not None and live.dag.origin:
            await self.reload([live.dag.origin.file])
        with timetable_errors(dag_id):
            reply = await self._count_due(schedule, since)
        if not dry_run:
            schedule.cursor.failures = 0
            if since is not None:
                schedule.cursor.cut_at(since)
                schedule.cursor.updates_from = min(since, self.now())
            self._schedules.save(schedule)
            self._catalog.pause(dag_id, False)
        return reply

    async def _count_due(self, schedule: Schedule, since: float | None) -> list[Any]:
        dag, cursor, now = schedule.live.dag, schedule.cursor.copy(), self.now()
        if dag is None:
            return [None, False, None, None]
        count, first, last = await self._assets.runs_due_from(schedule, since), None, None
        if since is not None:
            cursor.cut_at(since)
        bounds = cursor.adopt(dag.timetable, bounds_of(dag), now, paused=False)
        due: Iterator[Slot] = takewhile(lambda slot: slot.run_after <= now, cursor.upcoming(dag.timetable, bounds, now))
        if dag.timetable.asset_gated:
            # The updates that wait are enough for one run at most.
            count, due = 0, islice(due, count)
        while count < MAX_COUNTED and (page := list(islice(due, 500))):
            count, first, last = count + len(page), page[0].start if first is None else first, page[-1].start
            await asyncio.sleep(0)
        cut = cursor.updates_from if since is None else min(since, now)
        ticks, more = await self._named.ticks_due(dag, cut, MAX_COUNTED - count)
        dates = ticks if first is None or last is None else [*ticks, first, last]
        more |= next(due, None) is not None
        return [count + len(ticks), more, min(dates, default=None), max(dates, default=None)]
