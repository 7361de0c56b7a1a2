"""Schedules as data. Each is a row with the time at which it is next due, and memory holds one time for each DAG."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Trigger
from aioflow.engine.runs.overlaps import Overlaps
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.runs.schedule_states import DEFAULT_ACTIVE_RUNS, Schedules
from aioflow.engine.support.clock import Timer
from aioflow.engine.support.commands import command, query
from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import paced
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.params import check_conf
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.schedules.named import timetable_of
from aioflow.model.schedules.schedule import bounds_of, following
from aioflow.model.schedules.timetable import Bounds, Slot, iso
from aioflow.model.support.names import scheduled_run_id
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.queries.named_schedules import NamedSchedule, Spec
from aioflow.store.records import in_words
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import NAMED_SCHEDULES, NEVER

PAGE = 256
# How many schedules are read to count the runs that are due.
COUNTED = 10_000
# A schedule with no room is woken when one of its runs ends. This is for an end that this leader does not hear of.
LOOK_AGAIN = 60.0
_ANY_TIME = Bounds(None, None, False)


def next_tick(spec: Spec, last_tick: float, now: float, bounds: Bounds = _ANY_TIME) -> float:
    """Without catchup, of the ticks that have passed only the latest counts."""
    last = Slot(last_tick, last_tick, last_tick)
    slot = following(timetable_of(spec.timing), last, Bounds(bounds.earliest, None, spec.catchup), now)
    return NEVER if slot is None else slot.run_after


def _last_due(now: float, bounds: Bounds) -> float:
    """Now, or the DAG's `end_date` if that has passed."""
    return min(now, bounds.latest or NEVER)


def _last_dealt_with(row: NamedSchedule, bounds: Bounds, since: float) -> float:
    """Its last tick, once those before `since` are left out."""
    if since <= row.last_tick:
        return row.last_tick
    spec, last = row.spec._replace(catchup=False), row.last_tick
    # A tick that falls on `since` is kept. Durations are rounded, so a smaller margin could miss the one before it.
    tick = next_tick(spec, last, since - 0.5, bounds)
    while tick < since:
        last, tick = tick, next_tick(spec, tick, tick, bounds)
    return last


class NamedSchedules(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        runs: Runs,
        run_commands: RunCommands,
        schedules: Schedules,
        overlaps: Overlaps,
    ) -> None:
        super().__init__(context)
        self._schedules = schedules
        self._catalog = catalog
        self._runs = runs
        self._overlaps = overlaps
        self._run_commands = run_commands
        self.makes_runs = False
        """Otherwise this leader only stores them."""
        self._next: dict[str, float] = {}
        """For each DAG that has any, a time no later than the first at which one is due."""
        self._bounds: dict[str, Bounds] = {}
        """For those of them that are loaded and not paused."""
        self._timer: Timer | None = None
        self._started = self._stepping = False
        self._changing: dict[str, asyncio.Event] = {}
        self._stale: set[str] = set()
        """The schedules that have changed, or had a run end, since the step under way began to read."""
        self._full: set[str] = set()
        self._broken: dict[str, str] = {}
        """Why each of these could not be worked out at the last look."""
        catalog.on_change.append(self._dag_changed)

    async def restore(self) -> None:
        if self.makes_runs:
            self._next = await self.store.named_schedules.first_times()

    def start(self) -> None:
        self._started = self.makes_runs
        self._set_timer()

    def explain(self, live: LiveDag) -> str:
        if (first := self._next.get(live.dag_id, NEVER)) >= NEVER:
            return ""
        return (
            f"DAG {live.dag_id!r} runs by the schedules that `aioflow schedules list {live.dag_id}` shows, and none is "
            f"due before {in_words(first)}. Each waits while {_cap(live.dag)} of its own runs have not ended."
        )

    async def orphans(self) -> list[str]:
        """Warnings for the DAGs that are gone. Memory would not know that their schedules have been deleted."""
        lives, now = self._catalog, self.now()
        gone = [dag_id for dag_id, due in self._next.items() if due <= now and lives[dag_id].dag is None]
        return [
            f"DAG {dag_id!r} is not loaded, so its stored schedules have made no runs since {in_words(row.next_at)}. "
            f"Restore it, or move or delete those that `aioflow schedules list {dag_id}` shows."
            for dag_id in gone
            for row in await self.store.named_schedules.earliest(dag_id, 1)
            if row.next_at <= now
        ]

    def warnings(self) -> list[str]:
        if not self._broken:
            return []
        name, error = next(iter(self._broken.items()))
        others = f", nor do {len(self._broken) - 1:,} more" if len(self._broken) > 1 else ""
        return [f"The schedule {name!r} makes no runs{others}. Set it again, or delete it. The cause: {error}"]

    async def ticks_due(self, dag: DAG, since: float, most: int) -> tuple[list[float], bool]:
        """Up to `most` of the ticks that are owed a run, from `since` on, and whether there may be more."""
        now, bounds = self.now(), bounds_of(dag)
        until = _last_due(now, bounds)

        def ticks(row: NamedSchedule) -> Iterator[float]:
            # One that cannot be worked out makes no runs.
            with suppress(InvalidRequest):
                tick = _last_dealt_with(row, bounds, since)
                while (tick := next_tick(row.spec, tick, now, bounds)) <= until:
                    yield tick

        rows = await self.store.named_schedules.earliest(dag.dag_id, COUNTED)
        found: list[float] = []
        async for tick in paced(tick for row in rows for tick in ticks(row)):
            if len(found) >= most:
                return found, True
            found.append(tick)
        return found, len(rows) == COUNTED and rows[-1].next_at <= until

    @command("set_schedule")
    async def set_schedule(
        self, name: str, dag_id: str, spec: list[Any], dry_run: bool = False, checked: bool = False
    ) -> None:
        """One that was `checked` before its caller's commit stands, whatever has been deployed since."""
        given = Spec(*spec)
        if not checked:
            await self._run_commands.trigger_many(dag_id, [[given.conf, None]], dry_run=True)
        if dry_run:
            return
        async with self._changing_one(name) as old:
            self._replace(old, name, dag_id, given)

    @command("update_schedule")
    async def update_schedule(self, name: str, changes: dict[str, Any]) -> None:
        async with self._changing_one(name) as old:
            if old is None:
                raise AirflowNotFoundException(f"There is no schedule {name!r}. Make it with set_schedule.")
            given = old.spec._replace(**changes)
            timetable_of(given.timing)
            self._replace(old, name, old.dag_id, given)

    def _replace(self, old: NamedSchedule | None, name: str, dag_id: str, given: Spec) -> None:
        now = round(self.now(), 6)
        if old is not None and old.dag_id != dag_id:
            old = None
        if old is not None and old.spec == given:
            return
        # The same ticks go on, unless it was paused and is not to make up for that.
        goes_on = old is not None and old.spec.timing == given.timing and (given.catchup or not old.spec.paused)
        last = now if old is None else old.last_tick if goes_on else max(now, old.last_tick)
        next_at = NEVER if given.paused else next_tick(given, last, now)
        self.commits.put(
            NAMED_SCHEDULES, NamedSchedule(name, dag_id, given, last, next_at, old.active if old else ()).row()
        )
        self._expect(dag_id, next_at)

    @command("delete_schedule")
    async def delete_schedule(self, name: str) -> bool:
        async with self._changing_one(name) as old:
            if old is not None:
                self.commits.drop(NAMED_SCHEDULES, name)
            return old is not None

    @query("is_latest_tick")
    async def is_latest_tick(self, name: str, tick: float) -> bool:
        """Whether the schedule's next tick is still to come. One that has been deleted has none."""
        row, now = await self.store.named_schedules.find(name), self.now()
        return row is None or now < next_tick(row.spec, tick, now)

    @asynccontextmanager
    async def _changing_one(self, name: str) -> AsyncIterator[NamedSchedule | None]:
        """Give its row. Neither another command nor a step changes that meanwhile."""
        while (other := self._changing.get(name)) is not None:
            await other.wait()
        done = self._changing[name] = asyncio.Event()
        if self._stepping:
            self._stale.add(name)
        try:
            await self.commits.committed()
            yield await self.store.named_schedules.find(name)
            self._broken.pop(name, None)
        finally:
            del self._changing[name]
            done.set()

    def _dag_changed(self, live: LiveDag) -> None:
        if live.dag_id in self._next:
            if self.makes_runs and self._run_ended not in self._runs.on_end:
                self._runs.on_end.append(self._run_ended)
            self._bounds.pop(live.dag_id, None)
            if live.dag is not None and not live.paused:
                self._bounds[live.dag_id] = bounds_of(live.dag)
            self._set_timer()

    def _expect(self, dag_id: str, when: float) -> None:
        known = self._next.get(dag_id)
        if known is None or when < known:
            self._next[dag_id] = when
            if known is None:
                self._dag_changed(self._catalog[dag_id])
            self._set_timer()

    def _first_due(self) -> tuple[float, str]:
        due = [
            (max(self._next[dag_id], earliest or 0), dag_id)
            for dag_id, (earliest, latest, _) in self._bounds.items()
            if latest is None or self._next[dag_id] <= latest
        ]
        return min(due, default=(NEVER, ""))

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        ready = self._started and not self._stepping
        when = self._first_due()[0] if ready else NEVER
        self._timer = self.timers.call_at(when, self._due) if when < NEVER else None

    def _due(self) -> None:
        self._timer = None
        when, dag_id = self._first_due()
        if when > self.now():
            self._set_timer()
        elif not self.background.stopping:
            self._stepping, self._stale, self._next[dag_id] = True, set(self._changing), NEVER
            self.background.spawn(self._step(self._catalog[dag_id]))

    async def _step(self, live: LiveDag) -> None:
        queries = self.store.named_schedules
        await self.commits.committed()
        rows = await read_with_retry(queries.earliest, live.dag_id, PAGE)
        until = self._until(live)
        due = [row for row in rows if row.next_at <= until]
        unfinished = await read_with_retry(queries.unfinished, [key for row in due for key in row.active])
        times, made = [row.next_at for row in (rows[len(due) :] or rows[PAGE - 1 :])[:1]], 0
        for row in due:
            if made < PAGE and row.name not in self._stale and live.dag_id in self._bounds:
                active = [key for key in row.active if key in unfinished]
                after = self._make_runs(live, row, active.copy())
                made += len(after.active) - len(active)
                self.commits.put(NAMED_SCHEDULES, after.row())
                times.append(after.next_at)
            else:
                times.append(row.next_at)
        self._next[live.dag_id] = min([self._next[live.dag_id], *times])
        self._stepping = False
        self._set_timer()

    def _until(self, live: LiveDag) -> float:
        bounds = self._bounds.get(live.dag_id) or (_ANY_TIME if live.dag is None else bounds_of(live.dag))
        return _last_due(self.now(), bounds)

    def _make_runs(self, live: LiveDag, row: NamedSchedule, active: list[int]) -> NamedSchedule:
        dag, bounds, spec, now = live.dag, self._bounds[live.dag_id], row.spec, self.now()
        assert dag is not None
        last, until = row.last_tick, _last_due(now, bounds)
        self._full.discard(row.name)
        known_error = self._broken.pop(row.name, None)
        own = self._schedules.by_dag.get(live.dag_id)
        while True:
            try:
                if own is not None and last == row.last_tick:
                    last = _last_dealt_with(row, bounds, own.cursor.updates_from)
                if (tick := next_tick(spec, last, now, bounds)) > until:
                    break
                # A `conf` that a deploy has outdated then fails its run, which says why.
                unchecked = live.plan.has_params and not _fits(dag, spec.conf)
            except Exception as error:
                # It was good when it was set, but this machine may lack its time zone, for one.
                reason = self._broken[row.name] = mask(summarise(error))
                if reason != known_error:
                    log(logging.ERROR, f"the schedule {row.name!r} makes no runs", dag_id=live.dag_id, reason=reason)
                return row._replace(last_tick=last, next_at=now + LOOK_AGAIN, active=active)
            run_id = scheduled_run_id(iso(tick), row.name)
            if not spec.catchup and not self._overlaps.lets_tick(
                live, Trigger(spec.conf, run_id, tick, spec.labels, None)
            ):
                last = tick
                continue
            if len(active) >= _cap(dag):
                self._full.add(row.name)
                return row._replace(last_tick=last, next_at=now + LOOK_AGAIN, active=active)
            run = self._runs.create(
                live,
                run_id,
                tick,
                conf=spec.conf,
                interval=(tick, tick),
                run_type="scheduled",
                schedule=row.name,
                run_after=tick,
                facts=RunFacts(labels=spec.labels, unchecked=unchecked),
            )
            last = tick
            active.append(run.key)
        return row._replace(last_tick=last, next_at=tick, active=active)

    def _run_ended(self, run: LiveRun) -> None:
        if run.run_type != "scheduled" or not (name := run.schedule):
            return
        until = self._until(self._catalog[run.dag_id])
        # Past the DAG's end_date, nothing else comes back for the ticks that a full schedule still owes.
        if name in self._full or until < self.now():
            self._full.discard(name)
            self.commits.execute(self.store.named_schedules.look_at(name, until))
            self._expect(run.dag_id, until)
        if self._stepping:
            self._stale.add(name)


def _cap(dag: DAG | None) -> int:
    return min((dag and dag.max_active_runs) or DEFAULT_ACTIVE_RUNS, DEFAULT_ACTIVE_RUNS)


def _fits(dag: DAG, conf: str) -> bool:
    try:
        check_conf(dag, codec.decode(conf))
    except InvalidRequest:
        return False
    return True
