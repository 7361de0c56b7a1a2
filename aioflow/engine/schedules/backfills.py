"""Backfills. Each is one stored row, and makes its runs only as there is room for them."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from aioflow.core import repair
from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.schedule_states import DEFAULT_ACTIVE_RUNS, Schedules
from aioflow.engine.schedules.timetable_errors import timetable_errors
from aioflow.engine.support.commands import command
from aioflow.engine.support.log import log
from aioflow.exceptions import InvalidRequest, RunConflict
from aioflow.model.params import check_conf
from aioflow.model.schedules.schedule import following
from aioflow.model.schedules.timetable import Bounds, Slot, iso, seconds
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.store.queries.backfills import Job
from aioflow.store.records import moment
from aioflow.store.retry import read_with_retry
from aioflow.store.rows import RunOutline
from aioflow.store.schema import BACKFILLS

PAGE = 256
MAX_RUNS = 200_000
# How many of its runs the reply to a request lists.
LISTED = 1000
# The states of existing runs that each choice runs again.
REPROCESS = {"none": (), "failed": ("failed",), "completed": ("failed", "success")}


class Backfills(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        deploys: Deploys,
        runs: Runs,
        schedules: Schedules,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._deploys = deploys
        self._runs = runs
        self._schedules = schedules
        self._jobs: dict[str, Job] = {}
        """The one that is under way, by DAG."""
        self.resumes_at_start = False
        """Whether those that an earlier leader left go on at once, with `RunLoader` to bring their runs back."""
        self._suspended: set[int] = set()
        """Otherwise, their ids. Each goes on once it is asked for again."""
        self._stepping: dict[str, bool] = {}
        """The DAGs whose worker is running, and whether it has to make another pass."""
        self._last_id = 0
        catalog.on_change.append(lambda live: self._wake(live.dag_id))
        runs.on_start.append(self._room_changed)
        runs.on_retire.append(self._room_changed)
        self.commits.before_commit.append(self._count_ended)

    async def restore(self) -> None:
        self._last_id = await self.store.backfills.last_id()
        self._jobs = {job.dag_id: job for job in await self.store.backfills.running()}
        self._suspended = set() if self.resumes_at_start else {job.id for job in self._jobs.values()}

    @command("backfill")
    async def backfill(
        self,
        dag_id: str,
        start: float,
        end: float,
        reprocess: str = "none",
        max_active_runs: int | None = None,
        conf: str = "{}",
        dry_run: bool = False,
        zoneless: Sequence[bool] = (False, False),
    ) -> list[Any]:
        """The reply is its id (0 if nothing was started), its size, how many runs it skips, and its first runs."""
        dag = (await self._catalog.known(dag_id)).dag
        if dag is None:
            raise InvalidRequest(f"DAG {dag_id!r} is not loaded, and a backfill needs its schedule. Start its engine.")
        if not (dag.timetable.can_be_scheduled and dag.timetable.periodic):
            raise InvalidRequest(
                f"DAG {dag_id!r} has no repeating schedule ({dag.timetable.summary}), so a range holds no runs. "
                "Trigger it with a logical date instead."
            )
        if dag.timetable.partitioned:
            local = dag.timetable.localize_partition_datetime
            with timetable_errors(dag_id):
                start, end = (
                    seconds(local(moment(at))) if bare else at for at, bare in zip((start, end), zoneless, strict=True)
                )
        if start > end:
            raise InvalidRequest(f"The range starts at {iso(start)}, after its end at {iso(end)}. Swap the two.")
        if reprocess not in REPROCESS:
            raise InvalidRequest(f"reprocess is one of {', '.join(REPROCESS)}, not {reprocess!r}.")
        if max_active_runs is not None and (type(max_active_runs) is not int or max_active_runs < 1):
            raise InvalidRequest(f"max_active_runs must be a whole number, 1 or more, not {max_active_runs!r}.")
        check_conf(dag, codec.decode(conf))
        job = Job(dag_id, start, end, reprocess, max_active_runs or dag.max_active_runs or DEFAULT_ACTIVE_RUNS, conf)
        with timetable_errors(dag_id):
            listed = await self._survey(job, self.now())
        if job.total and not dry_run:
            job = self._add(job)
        return [job.id, job.total, job.existing, listed]

    @command("cancel_backfill")
    async def cancel_backfill(self, dag_id: str, backfill_id: int) -> None:
        job = self._jobs.get(dag_id)
        if job is None or job.id != backfill_id:
            return
        while absent := [key for key in job.active if key not in self._run_cache.runs]:
            if await self._run_cache.load(absent) or absent[0] not in self._run_cache.runs:
                break
        if job.state == "running":
            self._stop(job, "cancelled")
            for key in job.active:
                if run := self._run_cache.runs.get(key):
                    self._runs.cancel(run, "Its backfill was cancelled.")

    async def _survey(self, job: Job, now: float) -> list[list[Any]]:
        """Count the job's runs. Returns the first of them, each with what would be done about it."""
        schedule = self._schedules[job.dag_id]
        dag, cursor = schedule.live.dag, schedule.cursor
        assert dag is not None
        known = cursor.last or following(dag.timetable, None, schedule.bounds, now)
        job.first = dag.timetable.earliest_for(dag.timetable.align(job.start, known) if known else job.start)
        job.final = job.end
        slots, final = self._slots(job, now), job.start
        listed: list[list[Any]] = []
        while page := list(islice(slots, PAGE * 4)):
            job.total += len(page)
            if job.total > MAX_RUNS:
                raise InvalidRequest(f"That range holds over {MAX_RUNS:,} runs. Backfill it in parts.")
            for slot, row in await self._with_existing(job, page):
                action = "create" if row is None else "rerun" if row.state in REPROCESS[job.reprocess] else "skip"
                job.existing += action == "skip"
                if len(listed) < LISTED:
                    listed.append([*slot[:3], action, slot.partition and slot.partition.key])
            final = page[-1].start
        job.final = final
        return listed

    def _add(self, job: Job) -> Job:
        """A request that repeats the one under way returns that one."""
        current = self._jobs.get(job.dag_id)
        if current is not None and current.request != job.request:
            raise RunConflict(
                f"DAG {job.dag_id!r} already has a backfill under way, from {iso(current.start)} to "
                f"{iso(current.end)}. Wait for it, or cancel it with `aioflow backfill {job.dag_id} --cancel`."
            )
        if current is None:
            job.id = self._last_id = self._last_id + 1
            job.created_at = self.now()
            current = self._jobs[job.dag_id] = job
            schedule = self._schedules[job.dag_id]
            schedule.cursor.backfilled.append([job.start, job.final])
            self._schedules.save(schedule)
            self._save(job)
        recover = current.id in self._suspended
        self._suspended.discard(current.id)
        self._wake(job.dag_id, recover)
        return current

    def _stop(self, job: Job, state: str, reason: str = "") -> None:
        """Make no more runs. The dates that it has not reached go back to the scheduler."""
        schedule = self._schedules[job.dag_id]
        spans = schedule.cursor.backfilled
        if [job.start, job.final] in spans:
            spans.remove([job.start, job.final])
            spans += [[job.start, job.last[0]]] if job.last else []
            self._schedules.save(schedule)
        job.state, job.reason = state, reason
        self._save(job)

    def _room_changed(self, run: LiveRun) -> None:
        if self._jobs:
            self._wake(run.dag_id)

    def _wake(self, dag_id: str, recover: bool = False) -> None:
        job = self._jobs.get(dag_id)
        if job is None or job.id in self._suspended or self.background.stopping:
            return
        if dag_id not in self._stepping:
            self.background.spawn(self._work(dag_id, recover))
        self._stepping[dag_id] = True

    async def _work(self, dag_id: str, recover: bool) -> None:
        if recover:
            await self._recover(dag_id)
        while self._stepping[dag_id]:
            self._stepping[dag_id] = False
            while (job := self._jobs.get(dag_id)) and not job.exhausted and self._has_room(job):
                await read_with_retry(self._step, job)
        del self._stepping[dag_id]

    async def _recover(self, dag_id: str) -> None:
        """Bring a suspended backfill's runs back, since this leader recovers no runs by itself."""
        job = self._jobs.get(dag_id)
        absent = [key for key in job.active if key not in self._run_cache.runs] if job else []
        await read_with_retry(self._run_cache.load, absent)
        for run in filter(None, map(self._run_cache.runs.get, absent)):
            self._runs.take_over(run)

    def _has_room(self, job: Job) -> bool:
        live = self._catalog[job.dag_id]
        free = not self.background.stopping and not live.runs.queued and live.runs.room > 0
        return free and len(job.active) < job.max_active_runs

    async def _step(self, job: Job) -> None:
        # Runs that the scheduler made before the range was reserved must be in the store by the time it is read.
        await self.commits.committed()
        if self._jobs.get(job.dag_id) is not job or not self._has_room(job):
            return
        try:
            size = min(PAGE, job.max_active_runs * 2)
            page = list(islice(self._slots(job, self.now()), size))
        except Exception as error:
            log(logging.ERROR, "a backfill's timetable failed", dag_id=job.dag_id, reason=summarise(error))
            self._stop(job, "failed", summarise(error))
            return
        found = await self._with_existing(job, page)
        again = REPROCESS[job.reprocess]
        await self._run_cache.load(row.key for _, row in found if row is not None and row.state in again)
        if self._jobs.get(job.dag_id) is not job:
            return
        for slot, row in found:
            if not self._has_room(job):
                break
            self._handle_slot(job, slot, row)
            job.last = list(slot)
        else:
            job.exhausted = len(page) < size
        self._save(job)

    def _handle_slot(self, job: Job, slot: Slot, row: RunOutline | None) -> None:
        live = self._catalog[job.dag_id]
        opens = job.last is None and live.dag is not None and live.dag.dialect.backfill_ignores_earlier_runs
        if row is None:
            facts = slot.facts._replace(opens_backfill=True) if opens else slot.facts
            run_id = f"backfill__{iso(slot.start)}"
            made = self._runs.create(
                live, run_id, slot.start, conf=job.conf, interval=slot[:2], run_type="backfill", facts=facts
            )
            job.active.append(made.key)
        elif (run := self._run_cache.runs.get(row.key)) and run.state in REPROCESS[job.reprocess]:
            self._deploys.before_repair(run)
            self.transitions().set_facts(run, run.facts._replace(opens_backfill=opens))
            if job.conf != "{}":
                run.conf = job.conf
                self.commits.execute(self.store.runs.replace_conf(run.key, job.conf))
            repair.clear(self.transitions(), run, repair.select(run, None, None))
            self._runs.repaired(run, adopt=True)
            job.active.append(run.key)
        else:
            job.skipped += 1

    def _slots(self, job: Job, now: float) -> Iterator[Slot]:
        dag = self._catalog[job.dag_id].dag
        assert dag is not None
        slot, bounds = Slot.load(job.last) if job.last else None, Bounds(job.first, None, True)
        while (
            (slot := following(dag.timetable, slot, bounds, now)) and slot.start <= job.final and slot.run_after <= now
        ):
            if slot.start >= job.start:
                yield slot

    async def _with_existing(self, job: Job, page: list[Slot]) -> list[tuple[Slot, RunOutline | None]]:
        if not page:
            return []
        dag = self._catalog[job.dag_id].dag
        manual = dag is not None and dag.dialect.checks_manual_dates and not dag.timetable.partitioned
        rows = await self.store.backfills.runs_between(job.dag_id, page[0].start - 1, page[-1].start + 1, manual)
        # Matched by the text that a run's id is made from, since two runs with one id would fail the commit.
        existing = {iso(row.logical_date): row for row in rows}
        return [(slot, existing.get(iso(slot.start))) for slot in page]

    def _count_ended(self, changes: Changes) -> None:
        if self._jobs:
            for dag_id in self._tally(changes.runs):
                self._save(self._jobs[dag_id])
                self._wake(dag_id)

    def _tally(self, runs: Iterable[LiveRun]) -> set[str]:
        """Returns the DAGs whose jobs changed. A job's row lists its active runs, so it is saved once a commit."""
        active: dict[str, dict[int, None]] = {}
        changed = set()
        for run in runs:
            if (job := self._jobs.get(run.dag_id)) is None or not (run.finished or run.facts.failed_in):
                continue
            if (keys := active.get(run.dag_id)) is None:
                keys = active[run.dag_id] = dict.fromkeys(job.active)
            if run.state != "failed" and run.facts.failed_in == job.id:
                # A failed run has been cleared or marked, so its new end counts instead.
                self.core.set_facts(run, run.facts._replace(failed_in=0))
                job.failed -= 1
                keys[run.key] = None
                changed.add(run.dag_id)
            if run.finished and run.key in keys:
                del keys[run.key]
                if run.state == "failed":
                    job.failed += 1
                    self.core.set_facts(run, run.facts._replace(failed_in=job.id))
                else:
                    job.success += 1
                changed.add(run.dag_id)
        for dag_id in changed:
            self._jobs[dag_id].active = list(active[dag_id])
        return changed

    def _save(self, job: Job) -> None:
        job.updated_at = self.now()
        if job.state == "running" and job.exhausted and not job.active:
            job.state = "failed" if job.failed else "success"
        if job.state != "running":
            del self._jobs[job.dag_id]
        self.commits.put(BACKFILLS, (job.id, job.dag_id, job.state, json.dumps(vars(job))))
