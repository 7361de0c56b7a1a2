"""Limits on DAGs. A run that waits for one is `queued` in a lane, outside its DAG's own queue.

With many keys, most runs are their lane's only run. So one that finds its keys free makes no gate or heap entry.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice

from aioflow.core.admission import Limit
from aioflow.core.keyed_limits import KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes
from aioflow.core.run_lanes import RunAdmission, RunLane
from aioflow.engine.runs import lifecycle
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.commits import BURST
from aioflow.engine.runs.limits import RUNS, Limits, Starts, Trigger
from aioflow.engine.runs.next_runs import NextRuns
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import PAGE, RunCache
from aioflow.engine.runs.schedule_states import Schedules
from aioflow.exceptions import InvalidRequest
from aioflow.model.limits.keys import NoKey
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import IN_LANE, NEVER

# How many rows a new leader reads at a time.
RESTORED_AT_ONCE = 20_000
# Runs of these types are made by their DAG's own schedule, unless they have a named one, which counts its runs itself.
_UNASKED = ("scheduled", "asset_triggered")

Job = Callable[[LiveDag], Awaitable[None]]


class RunLimits(Part):
    recovers = False
    """Whether this leader takes up the runs that others have left."""
    apply_overlap: Job
    """To the triggers that came while the DAG was not loaded."""

    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        runs: lifecycle.Runs,
        schedules: Schedules,
        limits: Limits,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._runs = runs
        self._schedules = schedules
        self._limits = limits
        self._admission = RunAdmission()
        self._lanes: defaultdict[str, dict[str, RunLane]] = defaultdict(dict)
        self._next_runs = NextRuns(context)
        # Only the lanes that have several keys. Any other has the name of its key.
        self._by_key: dict[tuple[str, KeySlots], list[RunLane]] = {}
        self._rooms: dict[LiveDag, Limit] = {}
        self._names: dict[str, set[str]] = {}
        # Lanes of limits that a deploy has changed. Their runs go back to their DAG's queue.
        self._outdated: deque[RunLane] = deque()
        # Without `recovers`, the lanes have only these runs, and not those that another leader has left.
        self._own: set[int] = set()
        self._catching_up: dict[LiveDag, asyncio.Event] = {}
        self._loaded: set[LiveDag] = set()
        # By DAG and lane, the runs that wait there while their parents hold slots.
        self._borrowers: dict[LiveDag, dict[RunLane, set[int]]] = {}
        self._loading = self._sorting = False
        runs.limited = self
        limits.on_room[RUNS] = self._admission.look_at
        catalog.on_declare.append(self._declare)

    async def restore(self) -> None:
        after, stopping = 0, await self.store.processes.ended_runs() if self.recovers else {}
        for dag_id in stopping.values():
            self._catalog[dag_id].runs.active += 1
        while self.recovers and (rows := await self.store.limits.runs(after, RESTORED_AT_ONCE)):
            for after, dag_id, name, state, wake_at, run_type, schedule in rows:
                if state not in ("queued", "running") and after not in stopping:
                    self.commits.execute(self.store.limits.drop_lane(after))
                    continue
                live = self._catalog[dag_id]
                pairs = (part.split("=") for part in name.split())
                lane = self._lanes[dag_id].get(name) or self._add_lane(
                    live, name, [self._limits.named(RUNS, limit).stored(digest) for limit, digest in pairs]
                )
                if state != "queued":
                    self._admission.hold(lane, after)
                elif wake_at == IN_LANE:
                    self._admission.wait(lane, after)
                    live.runs.in_lanes += 1
                    live.runs.unasked += run_type in _UNASKED and not schedule
                else:
                    lane.delay(after)

    def admit(self, run: LiveRun, live: LiveDag) -> bool:
        """True if it has taken its slots, and must start now. Otherwise it has joined its lane."""
        if run.lane:
            self.forget(run)
        lane = self._enter(run, live)
        if self._admission.is_free(lane) and self._measure(lane.room, live):
            self._admission.hold(lane, run.key)
            if starts := self._limits.run_admitted(lane.keys):
                starts.begin()
            return True
        self._set_waiting(run, True)
        self._admission.wait(lane, run.key)
        if self.recovers:
            self._next_runs.offer(run, lane.waiting)
        if run.facts.lenders:
            self.note_borrower(run)
        return False

    def note_borrower(self, run: LiveRun) -> None:
        """No backlog holds up its lane for as long as it waits there."""
        if (lane := self._lanes[run.dag_id].get(run.lane)) is not None:
            self._borrowers.setdefault(self._catalog[run.dag_id], {}).setdefault(lane, set()).add(run.key)
            self.commits.wake()

    def occupy(self, run: LiveRun) -> None:
        live = self._catalog[run.dag_id]
        if live.runs.limits:
            with suppress(NoKey):
                self._admission.hold(self._enter(run, live), run.key)

    def note_delayed(self, run: LiveRun) -> None:
        """Let later triggers find it while it waits for its `run_after`."""
        self.forget(run)
        self._enter(run, self._catalog[run.dag_id]).delay(run.key)

    def forget(self, run: LiveRun) -> None:
        """It gives up its slots, or its place."""
        if not run.lane:
            return
        lane, waited, key = self._lanes[run.dag_id].get(run.lane), run.in_lane, run.key
        self._drop_borrower(run, lane)
        self._set_lane(run, "")
        if lane is None or not (self.recovers or key in self._own):
            run.in_lane = False
            return
        if not self.recovers:
            self._own.remove(key)
        if waited:
            self._set_waiting(run, False)
        if key in lane.holders:
            self._admission.release(lane, key)
        elif waited:
            lane.leave(key)
        else:
            lane.undelay(key)
        if not (lane.waiting or lane.holders or lane.delayed):
            self._drop(lane)

    def lanes_of(self, dag_id: str, key: KeySlots) -> list[RunLane]:
        return [*filter(None, [self._lanes[dag_id].get(key.label)]), *self._by_key.get((dag_id, key), ())]

    def keys_of(self, dag_id: str, lane: str) -> list[KeySlots]:
        return found.keys if (found := self._lanes[dag_id].get(lane)) else []

    def holders(self, key: KeySlots) -> list[int]:
        return [run for dag_id in list(self._lanes) for lane in self.lanes_of(dag_id, key) for run in lane.holders]

    def refuse_deadlock(self, parent: LiveRun, live: LiveDag, child: Trigger) -> None:
        """If parents that wait for their children took all of a key's slots, no child could start."""
        held = parent.keys_held.split()
        if not held or live.dag is None:
            return
        for key in self._limits.keys_of_trigger(live, [limit for limit in live.dag.limits if limit.slots], child):
            if key.label in held:
                raise InvalidRequest(
                    f"A run of DAG {live.dag_id!r} needs a slot of the limit {key.name!r} for the key that this run "
                    "or one that waits for it holds, so this run could wait for ever. Give that DAG a limit with "
                    "another name, or do not wait."
                )

    def is_in_its_lane(self, run: LiveRun) -> bool:
        """False if its keys have changed."""
        try:
            return run.lane == _name(self._limits.keys_of_run(run))
        except NoKey:
            return False

    def is_picked(self, run: LiveRun) -> bool:
        """Whether it has its slots, and is about to start."""
        return run.key in self._admission.picked

    def obstacle(self, run: LiveRun) -> Limit | None:
        """The declared limit that keeps a run waiting, if one does."""
        if (lane := self._lanes[run.dag_id].get(run.lane)) is None:
            return None
        try:
            # After a restart the keys are known only by their digests.
            self._limits.keys_of_run(run)
        except NoKey:
            return None
        limits = *lane.keys, *(key.gate for key in lane.keys)
        return next((limit for limit in limits if limit.used >= limit.size), None)

    def _enter(self, run: LiveRun, live: LiveDag) -> RunLane:
        keys = self._limits.keys_of_run(run)
        name = _name(keys)
        if (lane := self._lanes[live.dag_id].get(name)) is None:
            lane = self._add_lane(live, name, keys)
            lane.load_id = live.load_id
        self._set_lane(run, lane.name)
        if not self.recovers:
            self._own.add(run.key)
        return lane

    def _set_lane(self, run: LiveRun, name: str) -> None:
        changes = self.core.changes
        # Otherwise a commit is already due, as it mostly is when a run is made or ends.
        if not changes.runs:
            self.commits.wake()
        run.lane, run.dirty, changes.runs[run] = name, True, None

    def _add_lane(self, live: LiveDag, name: str, keys: list[KeySlots]) -> RunLane:
        lane = self._lanes[live.dag_id][name] = RunLane(live.dag_id, name, keys, self._room(live))
        for key in keys if len(keys) > 1 else ():
            self._by_key.setdefault((live.dag_id, key), []).append(lane)
        return lane

    def _room(self, live: LiveDag) -> Limit:
        if live not in self._rooms:
            if not self._rooms:
                # Only now, so that an engine without such limits does nothing for them.
                self.commits.before_start.append(self._advance)
                self.commits.closing.append(self._look_again)
            self._rooms[live] = Limit("runs", live.dag_id, 0)
        return self._rooms[live]

    def _drop(self, lane: RunLane) -> None:
        del self._lanes[lane.dag_id][lane.name]
        for key in lane.keys if len(lane.keys) > 1 else ():
            others = self._by_key[lane.dag_id, key]
            others.remove(lane)
            if not others:
                del self._by_key[lane.dag_id, key]

    def _set_waiting(self, run: LiveRun, waits: bool) -> None:
        run.in_lane, queue = waits, self._catalog[run.dag_id].runs
        queue.in_lanes += 1 if waits else -1
        if not waits:
            self._next_runs.release(run)
        if run.run_type in _UNASKED and not run.schedule:
            queue.unasked += 1 if waits else -1
            self._schedules.wake(self._schedules[run.dag_id])

    def _drop_borrower(self, run: LiveRun, lane: RunLane | None) -> None:
        if self._borrowers and lane in (lanes := self._borrowers.get(live := self._catalog[run.dag_id], {})):
            lanes[lane].discard(run.key)
            if not lanes[lane]:
                del lanes[lane]
            if not lanes:
                del self._borrowers[live]

    def _declare(self, live: LiveDag) -> None:
        if live.dag is None:
            self._loaded.discard(live)
            return
        limits = live.runs.limits = live.dag.limits
        live.runs.overlap = next((limit for limit in limits if limit.overlap != "queue"), None)
        if limits:
            self._room(live)
        names, work = {limit.name for limit in limits}, list[Job]()
        if self._names.get(live.dag_id) != names:
            self._names[live.dag_id] = names
            self._outdated += (lane for lane in self._lanes.get(live.dag_id, {}).values() if self._is_outdated(lane))
            if self.recovers and any(limit.slots for limit in limits) and self._has_uncounted(live):
                work.append(self._count_running)
        if self.recovers and live.runs.overlap is not None and live not in self._loaded:
            work.append(self.apply_overlap)
        self._loaded.add(live)
        for job in work:
            earlier, self._catching_up[live] = self._catching_up.get(live), asyncio.Event()
            live.runs.catching_up = True
            self.background.spawn(self._catch_up(live, job, earlier, self._catching_up[live]))

    async def _catch_up(self, live: LiveDag, job: Job, earlier: asyncio.Event | None, done: asyncio.Event) -> None:
        if earlier is not None:
            await earlier.wait()
        await self.commits.committed()
        await job(live)
        if self._catching_up[live] is done:
            del self._catching_up[live]
            live.runs.catching_up = False
            self._catalog.expect(live, NEVER)
        done.set()
        self.commits.wake()

    def _is_outdated(self, lane: RunLane) -> bool:
        return {key.name for key in lane.keys} != self._names[lane.dag_id]

    def _has_uncounted(self, live: LiveDag) -> bool:
        lanes = [lane for lane in self._lanes[live.dag_id].values() if not self._is_outdated(lane)]
        return live.runs.active > sum(len(lane.holders) - lane.picked for lane in lanes)

    async def _count_running(self, live: LiveDag) -> None:
        """Runs that began before a deploy gave their DAG a limit take its slots too, even more than it has."""
        async for page in self._run_cache.pages(await read_with_retry(self.store.runs.running_keys, live.dag_id)):
            for run in page:
                if run.counted and live.runs.limits and not self.is_in_its_lane(run):
                    self.forget(run)
                    self.occupy(run)

    async def caught_up(self, live: LiveDag) -> None:
        """Wait until the DAG's lanes have all the runs that a new trigger must see."""
        while (done := self._catching_up.get(live)) is not None:
            await done.wait()

    def _measure(self, room: Limit, live: LiveDag) -> bool:
        """True if the DAG has room for another run."""
        room.size = live.runs.room if live.limit.pressure < lifecycle.BACKLOG and not live.runs.catching_up else 0
        return room.used < room.size

    def _measure_all(self) -> None:
        for live, room in self._rooms.items():
            self._measure(room, live)
            self._admission.look_at(room)

    def _past_backlog(self) -> RunLane | None:
        """A borrower's lane whose first run only a backlog holds back. A key's runs still start in their order."""
        for live, lanes in self._borrowers.items():
            held_back = live.limit.pressure >= lifecycle.BACKLOG and not live.runs.catching_up
            for lane in lanes if held_back and self._rooms[live].used < live.runs.room else ():
                if lane.waiting and self._admission.has_slots(lane):
                    return lane
        return None

    def _has_work(self) -> bool:
        return self._admission.has_work or self._past_backlog() is not None

    def _pick(self) -> tuple[RunLane, int] | None:
        if (picked := self._admission.pick()) is not None or (lane := self._past_backlog()) is None:
            return picked
        self._admission.hold(lane, key := lane.pop())
        return lane, key

    def _look_again(self, changes: Changes) -> None:
        """Room may have come free since `_advance`, in the making of this very commit."""
        self._measure_all()
        if self._has_work() and not self._loading and not self.background.stopping:
            self.commits.then(self.commits.wake)

    def _advance(self) -> None:
        self._measure_all()
        for live in self._rooms:
            unsorted = live.runs.queued and live.runs.limits and not live.runs.catching_up
            if unsorted and live.dag and self.recovers and not self._sorting:
                self._sorting = True
                self.background.spawn(self._sort_queued(live))
        if self._loading:
            return
        if self._outdated:
            self._loading = True
            self.background.spawn(self._requeue_outdated())
        elif self._has_work():
            self._start_next()

    def _start_next(self) -> None:
        to_load: list[tuple[RunLane, int, Starts | None]] = []
        for lane, key in islice(iter(self._pick, None), BURST):
            starts = self._limits.run_admitted(lane.keys)
            # None may overtake one that has to be loaded.
            if to_load or (run := self._run_cache.runs.get(key)) is None:
                self._admission.await_load(lane, key)
                to_load.append((lane, key, starts))
                continue
            if starts is not None:
                starts.begin()
            lane.room.size -= 1
            self._start(run, lane, self._catalog[lane.dag_id])
        if to_load:
            self._loading = True
            self.background.spawn(self._load_and_start(to_load))

    def _start(self, run: LiveRun, lane: RunLane, live: LiveDag) -> None:
        """A deploy may have changed how keys are worked out, which only the run itself can show."""
        if lane.load_id == live.load_id or self.is_in_its_lane(run):
            self._drop_borrower(run, lane)
            self._set_waiting(run, False)
            self._runs.start_admitted(run, live)
        else:
            self._runs.start_within_limits(run)

    async def _load_and_start(self, picked: list[tuple[RunLane, int, Starts | None]]) -> None:
        await read_with_retry(self._run_cache.load, [key for _, key, _ in picked])
        admission, put_back = self._admission, []
        for lane, key, starts in picked:
            if starts is not None:
                starts.begin()
            if key not in admission.picked:
                # It was cancelled meanwhile.
                continue
            admission.unpick(lane, key)
            run, live = self._run_cache.runs.get(key), self._catalog[lane.dag_id]
            if run is not None and live.runs.room > 0 and not self._is_outdated(lane):
                self._start(run, lane, live)
                continue
            admission.release(lane, key)
            # A run that cannot be read waits for a leader that can.
            if run is not None:
                put_back.append((lane, key))
        for lane, key in reversed(put_back):
            admission.wait(lane, key, at_front=True)
        self._done_loading()

    async def _requeue_outdated(self) -> None:
        keys: list[int] = []
        while self._outdated and len(keys) < PAGE:
            lane = self._outdated[0]
            if lane.waiting and self._is_outdated(lane):
                # As holders for the moment, so that they can be cancelled while they are read.
                self._admission.hold(lane, key := lane.pop())
                keys.append(key)
            else:
                self._outdated.popleft()
        await read_with_retry(self._run_cache.load, keys)
        for run in filter(None, map(self._run_cache.runs.get, keys)):
            if run.in_lane:
                self.forget(run)
                self._catalog[run.dag_id].runs.enqueue(run)
        self._done_loading()

    def _done_loading(self) -> None:
        self._loading = False
        self.commits.wake()

    async def _sort_queued(self, live: LiveDag) -> None:
        """Runs that were queued without their keys join their lanes, even while `max_active_runs` is full."""
        await self.commits.committed()
        rows = await read_with_retry(self.store.runs.next_due, live.dag_id, ("queued",), PAGE)
        await read_with_retry(self._run_cache.load, [row.key for row in rows])
        for run in filter(None, (self._run_cache.runs.get(row.key) for row in rows)):
            if run.state == "queued" and live.dag is not None and live.runs.limits:
                self._runs.start_queued(run)
        # So that another DAG goes first next time.
        self._rooms[live] = self._rooms.pop(live)
        self._sorting = False
        if rows:
            self.commits.wake()


def _name(keys: list[KeySlots]) -> str:
    return keys[0].label if len(keys) == 1 else " ".join(key.label for key in keys)
