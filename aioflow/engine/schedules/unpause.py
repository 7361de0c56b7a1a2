"""Unpausing a DAG, and counting the runs that this would start."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.schedule_states import Schedule, Schedules
from aioflow.engine.schedules.file_runs import PAGE
from aioflow.engine.schedules.named_schedules import NamedSchedules
from aioflow.engine.schedules.timetable_errors import timetable_errors
from aioflow.engine.support.commands import command
from aioflow.exceptions import InvalidRequest
from aioflow.model.host import ambient
from aioflow.model.schedules.files import Arrival, FileTimetable
from aioflow.model.schedules.schedule import bounds_of
from aioflow.model.schedules.timetable import Slot
from aioflow.model.support.tracebacks import summarise
from aioflow.secrets.masking import mask
from aioflow.store.queries.seen_files import file_key
from aioflow.store.schema import SEEN_FILES

MAX_COUNTED = 100_000
# A file loaded longer ago than this is loaded again before a catchup, in case its `start_date` moves.
STALE_AFTER = 3600.0
# Real seconds for which a listing of files may hold up an unpause that only counts them.
COUNTING_PATIENCE = 5.0


class Unpause(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        schedules: Schedules,
        assets: AssetQueues,
        named: NamedSchedules,
        host: LocalHost,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._schedules = schedules
        self._assets = assets
        self._named = named
        self._host = host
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
        files, too_old = await self._files_due(live, since)
        reply[0] = None if reply[0] is None or files is None else reply[0] + files
        if not dry_run:
            for arrival in too_old:
                for name in arrival.names:
                    self.commits.put(SEEN_FILES, (dag_id, file_key(name), arrival.version, 0.0))
            schedule.cursor.failures = 0
            if since is not None:
                schedule.cursor.cut_at(since)
                schedule.cursor.updates_from = min(since, self.now())
            self._schedules.save(schedule)
            self._catalog.pause(dag_id, False)
        return reply

    async def _files_due(self, live: LiveDag, since: float | None) -> tuple[int | None, list[Arrival]]:
        """How many files will get a run, and those that will not. One that comes later counts, however old it is."""
        if live.dag is None and since is not None:
            structure = await self.store.dags.structure(live.dag_id)
            if structure and str(structure.get("schedule")).startswith("NewFiles("):
                raise InvalidRequest(f"DAG {live.dag_id!r} is not loaded, so its files are unknown. Start its engine.")
        if live.dag is None or not isinstance(timetable := live.dag.timetable, FileTimetable):
            return 0, []
        token = ambient.set(self._host)
        try:
            async with asyncio.timeout(COUNTING_PATIENCE if since is None else None):
                listing = await timetable.listing(self._host)
        except Exception as error:
            if since is None:
                return None, []
            raise InvalidRequest(mask(f"The files to leave out cannot be listed: {summarise(error)}")) from None
        finally:
            ambient.reset(token)
        await self.commits.committed()
        due, too_old = 0, []
        for first in range(0, len(listing), PAGE):
            page = [(*each, list(map(file_key, each[0].names))) for each in listing[first : first + PAGE]]
            seen = await self.store.seen_files.versions(live.dag_id, [key for *_, keys in page for key in keys])
            for arrival, written_at, keys in page:
                if arrival.version in map(seen.get, keys):
                    continue
                if since is not None and written_at < since:
                    too_old.append(arrival)
                else:
                    due += 1
        return due, too_old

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
