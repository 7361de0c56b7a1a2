"""The engine's methods for schedules, backfills and assets."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from aioflow.engine.api.base import EngineBase
from aioflow.engine.api.inputs import encode_conf
from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.node.reloader import Reloader
from aioflow.engine.schedules.backfills import Backfills
from aioflow.engine.schedules.explain import Explainer
from aioflow.engine.schedules.unpause import Unpause
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.assets.asset import AssetRef
from aioflow.model.assets.asset_events import keyed, update_of
from aioflow.model.support.backoff import backoff
from aioflow.model.values import codec
from aioflow.store.pages import NO_LIMIT, Page
from aioflow.store.queries.backfills import Job
from aioflow.store.records import moment, timestamp


@dataclass(frozen=True, slots=True)
class Unpaused:
    """How many runs are due, and their first and last logical dates. `more` says that counting stopped at 100,000."""

    runs: int | None
    """How many runs are due. None if the DAG's code is not loaded, or its files cannot be listed."""
    more: bool
    """Whether counting stopped early."""
    first: datetime | None
    last: datetime | None


@dataclass(frozen=True, slots=True)
class NextRun:
    """The run that a DAG's schedule makes next."""

    logical_date: datetime
    data_interval_start: datetime
    data_interval_end: datetime
    run_after: datetime


@dataclass(frozen=True, slots=True)
class PlannedRun:
    """One date of a backfill, and what the backfill does about it."""

    logical_date: datetime
    data_interval_end: datetime
    run_after: datetime
    action: str
    """create, rerun or skip."""
    partition_key: str | None = None


@dataclass(frozen=True, slots=True)
class BackfillProgress:
    """A backfill's state, and its runs by outcome."""

    state: str
    """running, success, failed or cancelled; or planned, for a dry run."""
    total: int
    running: int = 0
    success: int = 0
    failed: int = 0
    skipped: int = 0
    reason: str = ""

    @property
    def done(self) -> int:
        """How many of its dates need nothing more."""
        return self.success + self.failed + self.skipped


@dataclass(frozen=True, slots=True)
class BackfillInfo:
    """What a backfill was asked for, and its progress."""

    start: datetime
    end: datetime
    reprocess: str
    max_active_runs: int
    conf: dict[str, Any]
    created_at: datetime
    updated_at: datetime
    """When it last made a run or counted one, or ended."""
    progress: BackfillProgress


@dataclass(frozen=True, slots=True)
class Backfill:
    """The handle on a backfill. `planned` has the first 1,000 of its `total` runs."""

    _engine: EngineBase = field(repr=False, compare=False)
    id: int
    """0 if nothing was started: a dry run, or a range with no runs."""
    dag_id: str
    start: datetime
    end: datetime
    total: int
    existing: int
    """How many of the range's dates have a run that it leaves alone."""
    planned: list[PlannedRun] = field(default_factory=list, repr=False)
    """The first 1,000 runs."""

    async def progress(self) -> BackfillProgress:
        """Its state and counts now."""
        if (job := await self._engine._store.backfills.find(self.id)) is None:
            return BackfillProgress("planned" if self.total else "success", self.total)
        return _progress(job)

    async def info(self) -> BackfillInfo:
        """What was asked for and when, with its progress."""
        if (job := await self._engine._store.backfills.find(self.id)) is None:
            raise AirflowNotFoundException("This backfill is not stored: it was a dry run, or its range has no runs.")
        asked = moment(job.start), moment(job.end), job.reprocess, job.max_active_runs, codec.decode(job.conf)
        return BackfillInfo(*asked, moment(job.created_at), moment(job.updated_at), _progress(job))

    async def explain(self) -> str:
        """One sentence on what its earliest unfinished run waits for, or why it makes none."""
        backfills = self._engine._store.backfills
        job = await backfills.find(self.id)
        run_id = None if job is None else await backfills.earliest_unfinished(job)
        return await self._engine._submit(Explainer.explain, dag_id=self.dag_id, run_id=run_id)

    async def wait(self) -> BackfillProgress:
        """Wait for its last run to end. Cancelling this leaves the backfill alone."""
        polls = 0
        while (progress := await self.progress()).state == "running":
            await asyncio.sleep(backoff(polls, 0.005, 0.25))
            polls += 1
        return progress

    async def cancel(self) -> None:
        """Make no more runs, and cancel those that are running."""
        await self._engine._submit(Backfills.cancel_backfill, dag_id=self.dag_id, backfill_id=self.id)


def _progress(job: Job) -> BackfillProgress:
    running = len(job.active) if job.state == "running" else 0
    return BackfillProgress(job.state, job.total, running, job.success, job.failed, job.skipped, job.reason)


def _handle(engine: EngineBase, job: Job) -> Backfill:
    return Backfill(engine, job.id, job.dag_id, moment(job.start), moment(job.end), job.total, job.existing)


def _is_zoneless(date: datetime | str) -> bool:
    return (date if isinstance(date, datetime) else datetime.fromisoformat(str(date).strip().upper())).tzinfo is None


class ScheduleMethods(EngineBase):
    async def unpause(self, dag_id: str, *, since: datetime | str | None = None, dry_run: bool = False) -> Unpaused:
        """Let a DAG run, and say how many runs that starts. Those that were due before `since` are never made.

        Updates of assets and ticks of stored schedules that have come before `since` start no run either. Until the
        next run of the DAG's own schedule is made, another `since` replaces the first, so a mistyped date can be
        corrected. Under `NewFiles`, the files that are there and were written before `since` count as done for good.
        """
        cut_over = None
        if since is not None:
            cut_over = self._clock.now() if since == "now" else timestamp(since, "The cut-over")
        runs, more, *dates = await self._submit(Unpause.unpause, dag_id=dag_id, since=cut_over, dry_run=dry_run)
        return Unpaused(runs, more, *(None if date is None else moment(date) for date in dates))

    async def backfill(
        self,
        dag_id: str,
        start: datetime | str,
        end: datetime | str,
        *,
        reprocess: str = "none",
        max_active_runs: int | None = None,
        conf: Mapping[str, Any] | None = None,
        dry_run: bool = False,
    ) -> Backfill:
        """Run the schedule's logical dates from `start` to `end`, both included. Returns once that is on disk.

        The range may lie before `start_date`. Intervals that have not ended are left out. A date that has a run is
        skipped, unless `reprocess` is "failed" or "completed": then that run is cleared, and takes the backfill's
        `conf` if it has one.

        A DAG has one backfill at a time, of up to 200,000 runs. The same call again gives the one under way. It shares
        the DAG's `max_active_runs`, waits while the DAG is paused, and goes on after a restart.
        """
        first, last = timestamp(start, "The start"), timestamp(end, "The end")
        number, total, existing, listed = await self._submit(
            Backfills.backfill,
            dag_id=dag_id,
            start=first,
            end=last,
            reprocess=reprocess,
            max_active_runs=max_active_runs,
            conf=encode_conf({} if conf is None else conf),
            dry_run=dry_run,
            zoneless=[_is_zoneless(start), _is_zoneless(end)],
        )
        planned = [PlannedRun(moment(date), moment(until), moment(due), *rest) for date, until, due, *rest in listed]
        return Backfill(self, number, dag_id, moment(first), moment(last), total, existing, planned)

    async def next_runs(self, dag_ids: Sequence[str]) -> dict[str, NextRun]:
        """The coming run of each of these DAGs that has one. A paused DAG has none."""
        slots = {dag_id: cursor.coming for dag_id, cursor in (await self._store.schedules.of(dag_ids)).items()}
        return {
            dag_id: NextRun(*map(moment, (slot.start, slot.start, slot.end, slot.run_after)))
            for dag_id, slot in slots.items()
            if slot
        }

    async def backfills(
        self, dag_id: str | None = None, limit: int | None = 100, *, search: str = ""
    ) -> list[Backfill]:
        """A DAG's backfills, or all, the latest first. A `limit` of None gives all.

        Each word of `search` is in the DAG's id or the state.
        """
        return (await self._backfill_page(dag_id, search, None, True, NO_LIMIT if limit is None else limit, 0)).items

    async def _backfill_page(
        self, dag_id: str | None, search: str, state: str | None, latest_first: bool, limit: int, offset: int
    ) -> Page[Backfill]:
        page = await self._store.backfills.page(dag_id, search.split(), state, latest_first, limit, offset)
        return Page([_handle(self, job) for job in page.items], page.total, page.capped)

    async def get_backfill(self, backfill_id: int) -> Backfill:
        """The handle on an earlier backfill."""
        if (job := await self._store.backfills.find(backfill_id)) is None:
            raise AirflowNotFoundException(f"There is no backfill {backfill_id}. List a DAG's backfills for their ids.")
        return _handle(self, job)

    async def explain(
        self,
        dag_id: str,
        run_id: str | None = None,
        task_id: str | None = None,
        map_index: int = -1,
        *,
        partition_key: str | None = None,
    ) -> str:
        """One sentence on why a DAG's next run, the run of a partition, a run or a task has not started."""
        if run_id is not None and partition_key is not None:
            raise InvalidRequest("Give either a run_id or a partition_key to explain, not both.")
        if run_id is None and task_id is not None:
            raise InvalidRequest(f"Say which run's task {task_id!r} to explain: give its run_id.")
        if run_id is not None and (absorbed := await self._store.limits.absorbed(dag_id, [run_id])):
            run_id = absorbed[run_id].run_id
        return await self._submit(
            Explainer.explain,
            dag_id=dag_id,
            run_id=run_id,
            task_id=task_id,
            map_index=map_index,
            partition_key=partition_key,
        )

    async def update_asset(
        self, asset: AssetRef | str, extra: Mapping[str, Any] | None = None, partition_key: str | None = None
    ) -> list[str]:
        """Record that an asset has changed, as an outlet would. Gives the ids of the active DAGs scheduled on it."""
        update = keyed(update_of(asset, extra or {}), partition_key, untrusted=True)
        return await self._submit(AssetQueues.update_assets, updates=[update])

    async def reload(self) -> list[str]:
        """Load changed DAG files now, not at the next look. Gives the ids of the DAGs that changed.

        The engine looks by itself every 2 s, or up to 60 s apart if the folder is slow to read.
        """
        return await self._submit(Reloader.reload_now)
