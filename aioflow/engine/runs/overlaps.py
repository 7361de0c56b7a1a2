"""What a trigger or a tick does to the runs of its key, where the DAG's limit says "skip", "replace" or "latest"."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from math import inf
from typing import Any

from aioflow.core.keyed_limits import KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.catalog import LiveDag
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Limits, Trigger
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.support.log import log
from aioflow.model.limits.keys import NoKey
from aioflow.model.runtime.run_facts import REPLACED
from aioflow.model.states import FINISHED
from aioflow.secrets.masking import mask
from aioflow.store.retry import read_with_retry

# "latest" puts a run off to at most this many times its first delay.
LONGEST_PUT_OFF = 10
# A key has more waiting runs than this only if they were not triggered under its `overlap`.
MOST_LOOKED_AT = 128

Create = Callable[[Trigger], Any]


class Overlaps(Part):
    def __init__(self, context: Context, run_cache: RunCache, runs: Runs, limits: Limits, lanes: RunLimits) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._runs = runs
        self._limits = limits
        self._lanes = lanes
        lanes.apply_overlap = self._apply_late

    async def trigger(self, live: LiveDag, triggers: list[Trigger], create: Create) -> list[Any]:
        """Gives each trigger's run, as its key and id. `create` makes a run, and gives the same."""
        await self._lanes.caught_up(live)
        keys = [self._key_of(live, trigger) for trigger in triggers]
        if unreadable := await self._load(live, keys):
            raise unreadable[0]
        return [self._apply(live, trigger, key, create) for trigger, key in zip(triggers, keys, strict=True)]

    def lets_tick(self, live: LiveDag, tick: Trigger) -> bool:
        """Whether a schedule's tick gets a run. This cannot wait for a read, so it goes by the lanes alone."""
        if live.runs.overlap is None or (key := self._key_of(live, tick)) is None:
            return True
        mode, lanes = live.runs.overlap.overlap, self._lanes.lanes_of(live.dag_id, key)
        waiting = sum(lane.waiting for lane in lanes)
        is_full = bool(waiting or any(lane.holders for lane in lanes)) and key.used + waiting >= key.size
        if mode == "replace":
            if is_full:
                self.background.spawn(self._make_way(live, tick, before=self._runs.next_key))
        elif is_full if mode == "skip" else waiting:
            log(logging.INFO, "a tick gets no run, since its key is busy", dag_id=live.dag_id, run_id=tick.run_id)
            return False
        return True

    async def _make_way(self, live: LiveDag, tick: Trigger, before: int) -> None:
        if (key := self._key_of(live, tick)) is not None:
            await read_with_retry(self._load, live, [key])
            self._replace(_staying(self._runs_before(live, key, before)), key)

    def _runs_before(self, live: LiveDag, key: KeySlots, before: float) -> list[LiveRun]:
        return [run for run in map(self._run_cache.runs.get, sorted(self._live(live, key))) if run and run.key < before]

    def _replace(self, staying: list[LiveRun], key: KeySlots) -> None:
        for run in staying[: max(len(staying) - key.size + 1, 0)]:
            self._runs.cancel(run, REPLACED)

    async def _load(self, live: LiveDag, keys: list[KeySlots | None]) -> list[Exception]:
        # Until all are in memory at once, since other runs may come while these are read.
        asked: set[int] = set()
        while (wanted := self._keys_of_runs(live, keys)).difference(self._run_cache.runs, asked):
            if unreadable := await self._run_cache.load(wanted):
                return unreadable
            asked = wanted
        return []

    async def _apply_late(self, live: LiveDag) -> None:
        """Only the DAG's code knows a key, so each of those triggers has made a run. They are judged in their order."""
        found = await read_with_retry(self.store.limits.maybe_unchecked, live.dag_id)
        async for page in self._run_cache.pages(found):
            with ExitStack() as held:
                runs = [held.enter_context(self._run_cache.holding(run)) for run in page]
                keys = [self._key_of(live, _trigger_of(run)) if _came_from_outside(run) else None for run in runs]
                await read_with_retry(self._load, live, keys)
                for run, key in zip(runs, keys, strict=True):
                    if live.dag is not None and run.state == "queued" and not run.lane:
                        self._judge(live, run, key)

    def _judge(self, live: LiveDag, run: LiveRun, key: KeySlots | None) -> None:
        def keep(_: Trigger) -> list[Any]:
            self._runs.start_queued(run)
            return [run.key, run.run_id]

        its_key, its_id = self._apply(live, _trigger_of(run), key, keep, before=run.key)
        if its_key != run.key:
            self._runs.cancel(run, f"Run {its_id!r}, which has the same key, took this trigger in.")

    def _key_of(self, live: LiveDag, trigger: Trigger) -> KeySlots | None:
        limits = [] if live.runs.overlap is None else [live.runs.overlap]
        return next(iter(self._limits.keys_of_trigger(live, limits, trigger)), None)

    def _keys_of_runs(self, live: LiveDag, keys: list[KeySlots | None]) -> set[int]:
        return {run for key in dict.fromkeys(keys) if key is not None for run in self._live(live, key)}

    def _live(self, live: LiveDag, key: KeySlots) -> Iterator[int]:
        for lane in self._lanes.lanes_of(live.dag_id, key):
            yield from chain(lane.holders, islice(lane.waiters(), MOST_LOOKED_AT), lane.delayed or ())

    def _apply(self, live: LiveDag, trigger: Trigger, key: KeySlots | None, create: Create, before: float = inf) -> Any:
        if key is None or live.dag is None or live.runs.overlap is None:
            return create(trigger)
        mode = live.runs.overlap.overlap
        runs = self._runs_before(live, key, before)
        if mode == "latest":
            if (run := next(filter(_is_updatable, runs), None)) is not None:
                self._update(run, trigger)
                return self._absorb(run, trigger)
            return self._make_updatable(create(trigger))
        staying = _staying(runs)
        if mode == "skip":
            # Another DAG's runs may hold the slots too, but the reply must be a run of this one.
            outside = sum(run.facts.delayed or (run.in_lane and not self._lanes.is_picked(run)) for run in runs)
            if staying and key.used + outside - (len(runs) - len(staying)) >= key.size:
                return self._absorb(staying[-1], trigger)
        else:
            self._replace(staying, key)
        made = create(trigger)
        if (run := self._run_cache.runs[made[0]]).facts.delayed:
            self._file(run)
        return made

    def _make_updatable(self, made: list[Any]) -> list[Any]:
        run, now = self._run_cache.runs[made[0]], self.now()
        if run.state == "queued":
            run.facts = run.facts._replace(latest_by=now + LONGEST_PUT_OFF * max(run.run_after - now, 0))
            self._file(run)
        return made

    def _absorb(self, run: LiveRun, trigger: Trigger) -> list[Any]:
        self.commits.confirm_with_commit(run)
        if trigger.run_id is not None:
            date = run.logical_date if trigger.logical_date is None else trigger.logical_date
            self._runs.remember_trigger(run, trigger.run_id, trigger.conf, date)
        return [run.key, run.run_id]

    def _update(self, run: LiveRun, trigger: Trigger) -> None:
        commits, facts, now = self.commits, run.facts, self.now()
        if not facts.updated:
            # Repeating the first trigger must still give this run, though that has another `conf` now.
            self._runs.remember_trigger(run, run.run_id, run.conf, run.logical_date)
        run.conf = trigger.conf
        commits.execute(self.store.runs.replace_conf(run.key, run.conf))
        self.transitions().set_facts(run, facts._replace(labels=trigger.labels, updated=True))
        self._runs.index_labels(run, facts.labels)
        due = max(now, min(trigger.run_after or now, facts.latest_by))
        if due > now or facts.delayed:
            commits.execute(self.store.limits.replace_run_after(run.key, due))
            self._runs.put_off(run, due)
            if due <= now:
                self._runs.end_delay(run)
                self._runs.start_queued(run)
        self._file(run)

    def _file(self, run: LiveRun) -> None:
        """Put it where its keys say, which a new `conf` may have changed."""
        try:
            if run.facts.delayed:
                self._lanes.note_delayed(run)
            elif run.in_lane and not self._lanes.is_in_its_lane(run):
                self._runs.start_within_limits(run)
        except NoKey as fault:
            self._runs.cancel(run, mask(str(fault)))


def _staying(runs: list[LiveRun]) -> list[LiveRun]:
    """One that has been cancelled keeps its slot until it has stopped, but will not do a trigger's work."""
    return [run for run in runs if not run.facts.reason and not run.finished]


def _trigger_of(run: LiveRun) -> Trigger:
    run_after = run.run_after if run.facts.delayed else None
    return Trigger(run.conf, run.run_id, run.logical_date, run.facts.labels, run_after)


def _came_from_outside(run: LiveRun) -> bool:
    facts = run.facts
    return facts.unchecked and run.run_type == "manual" and not (facts.parent or facts.triggered_by or facts.partition)


def _is_updatable(run: LiveRun) -> bool:
    """A task that was marked while its run waited would never see a later trigger's `conf`."""
    waits = run.state == "queued" and bool(run.facts.latest_by) and not run.started_at
    return waits and not any(task.state in FINISHED for task in run.records())
