"""Updates of assets, and the runs that they start.

An update is stored and queued for each DAG that waits for it in the commit of its task's success. It leaves the queue
in the commit that makes its run. So each update counts exactly once.

Where more updates have gathered than one run can take, the rest are owed further runs: they do not wait for the
condition to be met a second time.
"""

import json
from typing import Any

from aioflow.core.records import LiveTask
from aioflow.engine.assets.backlog import Backlog
from aioflow.engine.assets.history import AssetHistory
from aioflow.engine.assets.partition_queues import PartitionQueues
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.schedule_states import Schedule, Schedules
from aioflow.engine.support.commands import command
from aioflow.model.assets.asset_events import spread
from aioflow.model.dag import DAG
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.schedules.schedule import batches_updates
from aioflow.model.schedules.timetable import iso
from aioflow.store.database import storable
from aioflow.store.queries.assets import OWED, Update
from aioflow.store.schema import META

# A DAG that takes no updates is reported once this many wait for it. They are kept, since each must count.
MANY_WAITING = 10_000


class AssetQueues(Part):
    def __init__(
        self, context: Context, schedules: Schedules, runs: Runs, updates: AssetHistory, partitions: PartitionQueues
    ) -> None:
        super().__init__(context)
        self._schedules = schedules
        self._runs = runs
        self._updates = updates
        self.partitions = partitions
        self.queues: dict[str, dict[str, Backlog]] = {}
        """The updates that no run has taken yet, by DAG and key. An empty backlog would count as an update."""
        self._owed: dict[str, int] = {}
        """By DAG, the id up to which updates are owed a run."""
        self._loading: set[str] = set()
        self._consumers: dict[str, dict[Schedule, None]] = {}
        schedules.on_load.append(self._subscribe)

    async def restore(self) -> None:
        # From the cursors, so that a DAG whose code is absent for a while misses nothing.
        for schedule in self._schedules.by_dag.values():
            for key in schedule.cursor.asset_keys:
                self._consumers.setdefault(key, {})[schedule] = None
        for dag_id, key, count in await self.store.assets.queue_sizes():
            self.queues.setdefault(dag_id, {})[key] = Backlog(self.commits, self.store.assets, dag_id, key, count)
        self._owed = await self.store.assets.owed()

    @command("update_assets")
    def update_assets(self, updates: list[Update]) -> list[str]:
        return sorted(self.record(updates))

    def _subscribe(self, schedule: Schedule, dag: DAG) -> None:
        condition = dag.timetable.asset_condition
        keys = sorted({storable(ref.key) for ref in condition.leaves()}) if condition else []
        for key in set(schedule.cursor.asset_keys).difference(keys):
            del self._consumers[key][schedule]
            self._discard(schedule.live.dag_id, key)
        for key in keys:
            self._consumers.setdefault(key, {})[schedule] = None
            if schedule.cursor.partitioned:
                self._discard(schedule.live.dag_id, key)
        schedule.cursor.asset_keys, schedule.cursor.batches = keys, batches_updates(dag)

    def record(self, updates: list[Update], task: LiveTask | None = None) -> set[str]:
        """Store updates and queue them. Returns the ids of the DAGs that they reach."""
        reached = set()
        for update in updates:
            record, keys = self._updates.add({**update, "source": task and _source(task)})
            consumers: dict[Schedule, list[str]] = {}
            for key in keys:
                for schedule in self._consumers.get(key, ()):
                    consumers.setdefault(schedule, []).append(key)
            event = next(spread(record))
            for schedule, its_keys in consumers.items():
                reached.add(schedule.live.dag_id)
                if event["partition"] is not None:
                    self.partitions.add(schedule, record)
                elif schedule.cursor.partitioned:
                    self.partitions.report_unused(schedule, f"An update of {event['name']} has no partition key.")
                else:
                    self._enqueue(schedule, its_keys, event)
        return reached

    def warnings(self) -> list[str]:
        found = []
        for dag_id, backlogs in self.queues.items():
            if (waiting := sum(backlog.count for backlog in backlogs.values())) < MANY_WAITING:
                continue
            schedule, many = self._schedules[dag_id], f"{waiting:,} updates of assets wait for it on disk"
            if schedule.live.dag is None:
                remedy = "If it is gone for good, load it once with schedule=None, which drops them and stops more."
                found.append(f"DAG {dag_id!r} is not loaded, and {many}. {remedy}")
            elif schedule.live.paused:
                remedy = f"`aioflow unpause {dag_id} --from now` goes on without them."
                found.append(f"DAG {dag_id!r} is paused, and {many}. {remedy}")
            elif not self._is_due(schedule):
                found.append(f"DAG {dag_id!r} is not due, though {many}. `aioflow why {dag_id}` gives the reason.")
        return found

    def is_met(self, schedule: Schedule) -> bool:
        dag, queue = schedule.live.dag, self.queues.get(schedule.live.dag_id)
        condition = dag and dag.timetable.asset_condition
        return bool(queue and condition and condition.is_met(queue))

    def runs_due(self, schedule: Schedule) -> int:
        """Updates that share runs count as one, though a very large batch is split."""
        if not self._is_due(schedule):
            return 0
        backlogs = self.queues.get(schedule.live.dag_id, {}).values()
        return 1 if schedule.cursor.batches else sum(backlog.count for backlog in backlogs)

    async def runs_due_from(self, schedule: Schedule, since: float | None) -> int:
        """The same, if the updates before that moment are left out."""
        condition = schedule.live.dag and schedule.live.dag.timetable.asset_condition
        if since is None or not condition:
            return self.runs_due(schedule)
        await self.commits.committed()
        backlogs = list(self.queues.get(schedule.live.dag_id, {}).items())
        counts = {key: n for key, backlog in backlogs if (n := await backlog.count_from(since, self._updates.last_id))}
        return int(condition.is_met(counts)) if schedule.cursor.batches else sum(counts.values())

    def is_ready(self, schedule: Schedule) -> bool:
        """Whether a run of the timetable can take updates now. If they must first be read, it is woken after that."""
        return schedule.live.dag_id not in self._owed and self._prepare(schedule)

    def take(self, schedule: Schedule) -> list[Update]:
        """Remove and return the updates of its next run."""
        dag_id = schedule.live.dag_id
        backlogs = list(self.queues.get(dag_id, {}).values())
        on_disk = [backlog for backlog in backlogs if not backlog.in_memory]
        owed = self._owed.get(dag_id, self._updates.last_id)
        if schedule.cursor.batches:
            last = min([owed, *(backlog.read_to for backlog in on_disk)])
        else:
            last = min((backlog.oldest[0]["id"] for backlog in backlogs), default=0)
        taken = {}
        for backlog in backlogs:
            while backlog.oldest and backlog.oldest[0]["id"] <= last:
                event = backlog.pop()
                taken[event["id"]] = event
        split = schedule.cursor.batches and last < owed and any(backlog.page_was_full for backlog in on_disk)
        self._owe(schedule, owed if split else None)
        for backlog in on_disk if schedule.cursor.batches else ():
            backlog.unload()
        self._drop_empty(dag_id)
        return [taken[number] for number in sorted(taken)]

    def start_runs(self, schedule: Schedule, most: int, gated: bool) -> int:
        """Make up to `most` of the runs that its updates call for, and return how many."""
        if schedule.cursor.partitioned:
            # Its worker makes them later.
            self.partitions.wake(schedule)
            return 0
        made = 0
        while schedule.live.dag_id in self._owed or (not gated and self.is_met(schedule)):
            if not schedule.has_room:
                schedule.waits_for_room = True
                break
            if made >= most:
                self._schedules.wake(schedule)
                break
            if not self._prepare(schedule):
                break
            if events := self.take(schedule):
                self._start_run(schedule, events)
            made += 1
        return made

    def _is_due(self, schedule: Schedule) -> bool:
        return schedule.live.dag_id in self._owed or self.is_met(schedule)

    def _prepare(self, schedule: Schedule) -> bool:
        """Whether a run is due and its updates are in memory. If they are not, this starts to read them."""
        dag_id, since = schedule.live.dag_id, schedule.cursor.updates_from
        if dag_id in self._loading:
            return False
        if since:
            for backlog in self.queues.get(dag_id, {}).values():
                while backlog.oldest and backlog.oldest[0]["at"] < since:
                    backlog.pop()
            self._drop_empty(dag_id)
        if not self._is_due(schedule):
            return False
        if unread := {each: each.count for each in self.queues.get(dag_id, {}).values() if not each.oldest}:
            self._loading.add(dag_id)
            self.background.spawn(self._load(schedule, unread, self._updates.last_id))
        return not unread

    async def _load(self, schedule: Schedule, counts: dict[Backlog, int], last_id: int) -> None:
        await self.commits.committed()
        for backlog, count in counts.items():
            await backlog.load(last_id, count)
        self._loading.remove(schedule.live.dag_id)
        self._drop_empty(schedule.live.dag_id)
        self._schedules.wake(schedule)

    def _owe(self, schedule: Schedule, last_id: int | None) -> None:
        """Record that the updates up to this id get a further run, or with None that none do."""
        dag_id = schedule.live.dag_id
        if last_id is not None:
            self._owed[dag_id] = last_id
            self.commits.put(META, (OWED + dag_id, str(last_id)))
        elif self._owed.pop(dag_id, None) is not None:
            self.commits.drop(META, OWED + dag_id)
            # A run of the timetable may have waited behind these.
            self._schedules.wake(schedule)

    def _start_run(self, schedule: Schedule, events: list[Update]) -> None:
        live = schedule.live
        assert live.dag is not None
        date = round(self.now() if schedule.cursor.batches else events[0]["at"], 6)
        interval = date, date
        if live.dag.dialect.legacy_context:
            spans = [event["source"]["dates"][1:] if event["source"] else [event["at"]] * 2 for event in events]
            interval = min(start for start, _ in spans), max(end for _, end in spans)
        self._runs.create(
            live,
            f"{live.dag.dialect.asset_run_type}__{iso(date)}__{events[-1]['id']}",
            date,
            interval=interval,
            run_type="asset_triggered",
            run_after=date,
            facts=RunFacts(asset_events=events),
        )

    def _enqueue(self, schedule: Schedule, keys: list[str], event: Update) -> None:
        dag_id, text = schedule.live.dag_id, json.dumps(event)
        backlogs = self.queues.setdefault(dag_id, {})
        for key in keys:
            if key not in backlogs:
                backlogs[key] = Backlog(self.commits, self.store.assets, dag_id, key)
            backlogs[key].add(event, text)
        self._schedules.wake(schedule)

    def _discard(self, dag_id: str, key: str) -> None:
        if (backlog := self.queues.get(dag_id, {}).pop(key, None)) is not None:
            backlog.discard(self._updates.last_id)

    def _drop_empty(self, dag_id: str) -> None:
        self.queues[dag_id] = {key: backlog for key, backlog in self.queues.get(dag_id, {}).items() if backlog.count}


def _source(task: LiveTask) -> dict[str, Any]:
    run = task.run
    dates = [run.logical_date, run.interval_start, run.interval_end]
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "task_id": task.task_id,
        "map_index": task.index,
        "dates": dates,
        "partition": run.partition,
    }
