"""One sentence on why something has not started. Each asks the part of the engine that decides."""

from collections.abc import Callable, Iterable

from aioflow.core.added_tasks import PASSED_OVER
from aioflow.core.admission import Limit
from aioflow.core.keyed_limits import Gate, KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import MAPPED, LiveTask, MappedTask, Step
from aioflow.core.repair import skipped_by_abort
from aioflow.core.steps import calls_of
from aioflow.core.verdicts import is_done, states_seen_by
from aioflow.engine.assets.explain_partitions import explain_partitions
from aioflow.engine.assets.queues import AssetQueues
from aioflow.engine.execution.attempts import Attempts
from aioflow.engine.execution.limit_names import CAPS, name_limit
from aioflow.engine.execution.pools import Pools
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.runs.schedule_states import Schedules
from aioflow.engine.support.commands import query
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.assets.partition import checked_key
from aioflow.model.states import FINISHED
from aioflow.model.support.names import is_undo
from aioflow.model.support.tracebacks import on_one_line
from aioflow.secrets.masking import mask
from aioflow.store.pages import COUNT_LIMIT
from aioflow.store.records import in_words


class Explainer(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        attempts: Attempts,
        pools: Pools,
        schedules: Schedules,
        assets: AssetQueues,
        run_limits: RunLimits,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._attempts = attempts
        self._pools = pools
        self._schedules = schedules
        self._assets = assets
        self._run_limits = run_limits
        self.watcher_failure: Callable[[LiveDag], str] = lambda live: ""
        self.named_schedules: Callable[[LiveDag], str] = lambda live: ""
        self.no_process: Callable[[Limit], str] = lambda gate: ""
        self.new_files: Callable[[LiveDag], str] = lambda live: ""

    @query("explain")
    async def explain(
        self,
        dag_id: str,
        run_id: str | None = None,
        task_id: str | None = None,
        map_index: int = -1,
        partition_key: str | None = None,
    ) -> str:
        live = await self._catalog.known(dag_id)
        # So that whatever is due at this instant has started.
        await self.commits.committed()
        if run_id is None:
            sentence, cursor = await self._dag_or_partitions(live, partition_key), self._schedules[dag_id].cursor
            unused = f" Updates set aside so far: {cursor.refusals:,}. The latest: {cursor.last_refusal}"
            return mask(sentence + unused if cursor.refusals else sentence)
        run = await self._run_cache.find(dag_id, run_id)
        if task_id is None or run.plan.dag is None or run.facts.held:
            return mask(self._run(run))
        if (step := run.step(task_id)) is not None:
            return mask(self._task(step))
        if is_undo(task_id) and (undo := run.find(task_id)) is not None:
            return mask(self._undo(undo))
        if not (nodes := run.plan.named(task_id)):
            raise AirflowNotFoundException(
                f"Run {run_id!r} has no task {task_id!r}. {suggest(task_id, [*run.plan.nodes])}"
            )
        whole = run.task(nodes[-1])
        if whole.state == MAPPED and map_index >= (length := whole.facts.length or 0):
            raise AirflowNotFoundException(f"Task {task_id!r} has {length} mapped instances, and none is {map_index}.")
        return mask(self._task(run.find(nodes[-1].task_id, map_index) or whole))

    async def _dag_or_partitions(self, live: LiveDag, key: str | None) -> str:
        if stopped := self._halted(live):
            return stopped
        if key is None and not self._schedules[live.dag_id].cursor.partitioned:
            return self._dag(live) + await self._held_runs(live)
        key, unmapped = None if key is None else checked_key(key), self._assets.partitions.unmapped[live.dag_id]
        sentence = await explain_partitions(self.store.partitions, live, key, unmapped)
        return sentence + self.watcher_failure(live) + await self._held_runs(live)

    async def _held_runs(self, live: LiveDag) -> str:
        if not (held := (await self.store.runs.held_counts()).get(live.dag_id)):
            return ""
        many = f"{held:,}{' or more' * (held == COUNT_LIMIT)}"
        return (
            f" A deploy holds {many} of its runs, and held runs count as running until you restore the old code, "
            f"cancel them or release them with `aioflow adopt {live.dag_id}`."
        )

    def _dag(self, live: LiveDag) -> str:
        assert live.dag is not None
        name = f"DAG {live.dag_id!r}"
        schedule, timetable = self._schedules[live.dag_id], live.dag.timetable
        coming, condition = schedule.cursor.coming, timetable.asset_condition
        if schedule.error:
            return f"{name} gets no scheduled runs, because its timetable raised {schedule.error}"
        if schedule.waits_for_room and live.runs.unasked:
            return f"{name} has a run due, which waits because its last one is still queued for the DAG's limits."
        if schedule.waits_for_room or (live.runs.queued and live.runs.room <= 0):
            most = schedule.limit if schedule.waits_for_room else live.dag.max_active_runs
            waiting = self._assets.runs_due(schedule)
            due = f"{waiting:,} runs due, which wait" if waiting > 1 else "a run due, which waits"
            return (
                f"{name} has {due} because it has {live.runs.active} running and {live.runs.queued} queued, "
                f"and max_active_runs is {most}."
            )
        causes = []
        if coming is not None:
            causes.append(f"at {in_words(coming.run_after)}, for the logical date {in_words(coming.start)}")
        if condition is not None:
            updated = self._assets.queues.get(live.dag_id, {})
            missing = _some(dict.fromkeys(str(ref) for ref in condition.leaves() if not ref.is_met(updated)))
            causes.append(
                f"when {condition} has been updated ({f'no update yet of {missing}' if missing else 'it has'})"
            )
        if causes and (coming is not None or not timetable.asset_gated):
            joint = ", but only " if timetable.asset_gated else ", or "
            return f"{name} runs next {joint.join(causes)}.{self.watcher_failure(live)}"
        if timetable.can_be_scheduled:
            ending = f" within its end_date, {in_words(schedule.bounds.latest)}" if schedule.bounds.latest else ""
            return f"{name} has no more runs on its schedule ({timetable.summary}){ending}."
        other = self.new_files(live) or self.named_schedules(live)
        return other or f"{name} has no schedule, so it runs only when it is triggered."

    def _run(self, run: LiveRun) -> str:
        if whole := self._run_as_a_whole(run):
            return whole
        if run.facts.reason and run.awaits_children and not any(run.undo_under_way()):
            dag_id, run_id = (*run.facts.unwinding, *run.facts.abandoned)[0]
            child = f"its cancelled child, run {run_id!r} of DAG {dag_id!r}"
            return f"Run {run.run_id!r} waits for the end of {child}. {self._halted(self._catalog[dag_id])}".rstrip()
        if run.undos is not None and (run.undos.under_way or run.undos.awaits_attempts):
            return self._undoing(run)
        unfinished = [task for task in run.instances() if task.state not in FINISHED and task.state != MAPPED]
        # A task that is ready says more than one that waits for it.
        task = min(unfinished, key=lambda task: (not task.decided, task.attempt is not None), default=None)
        return f"Run {run.run_id!r} is running." if task is None else self._task(task)

    def _undo(self, undo: LiveTask) -> str:
        if undo.state in FINISHED:
            return f"The undo {_name(undo)} has ended as {undo.state}{_cause(undo)}"
        return self._run_as_a_whole(undo.run) or self._undoing(undo.run)

    def _undoing(self, run: LiveRun) -> str:
        for undo in run.undo_under_way():
            return f"Run {run.run_id!r} is undoing its work. {self._task(undo)}"
        attempts = (*self._attempts.running, *self._attempts.lingering.values())
        running = _some(dict.fromkeys(_name(attempt.task) for attempt in attempts if attempt.run is run))
        return f"Run {run.run_id!r} undoes its work once the code of {running} has stopped."

    def _task(self, task: LiveTask) -> str:
        run, node = task.run, task.node
        if isinstance(task, MappedTask) and task.state == MAPPED:
            instances = [instance for instance in task.instances if instance.state not in FINISHED]
            if not instances:
                return f"Task {task.task_id!r} has finished {(task.facts.length or 0) - task.left} of its instances."
            task = min(instances, key=lambda instance: instance.attempt is not None)
        name = f"{'Step' if type(task) is Step else 'Task'} {_name(task)}"
        if task.state in FINISHED:
            still = " Its code is still running, and keeps its slots." if task.facts.still_running else ""
            undone = " It has been undone, and a repair runs it again." if task.facts.undone else ""
            return f"{name} has ended as {task.state}{_cause(task)}{still}{undone}"
        calls = calls_of(task)
        if calls is not None and calls.unfinished and not task.ticket and task.state in ("running", "deferred"):
            # One that is held up says more than one that runs.
            step = min(calls.unfinished, key=lambda step: step.attempt is not None)
            more = f" and {len(calls.unfinished) - 1:,} more" if len(calls.unfinished) > 1 else ""
            return f"{name} waits for its call {_name(step)}{more}. {self._task(step)}"
        if task.attempt is not None and task.wait is None:
            where = f", in the process {task.attempt.assignment.label}" if task.attempt.assignment else ""
            return f"{name} has been running since {in_words(task.started_at)}{where}."
        if whole := self._run_as_a_whole(run):
            return whole
        if type(task) is Step and task.wanted and (caller := task.calls.caller) is not None:
            return f"{name} goes on once its caller {_name(caller)} has come to it again."
        if (wait := task.wait) is not None and task.decided and not (task.ticket and self.admission.blocker(task)):
            until = f", until {in_words(wait.deadline)} at most" if wait.deadline else ""
            halted = self._halted(self._catalog[task.facts.child[0]]) if task.facts.child else ""
            return f"{name} waits for {wait.what}{until}. {halted}".rstrip()
        if task.ticket:
            return f"{name} is ready, but {self._obstacle(task)}."
        if (stopped := self._attempts.obstacle(task)) is not None:
            which = "its previous try" if stopped.task is task else _name(stopped.task)
            return f"{name} waits for {which}, which was told to stop and is still running."
        if task.state == "up_for_retry" and task.decided:
            return f"{name} failed try {task.try_number}, and is tried again at {in_words(task.facts.retry_at)}."
        if task.decided:
            return f"{name} has depends_on_past, and the previous run is being looked at."
        if (undos := run.undos) is not None and undos.under_way and (task in undos.held or not run.facts.reason):
            return f"{name} waits for the run's undos. {self._undoing(run)}"
        if undos is not None and task in undos.held:
            return f"{name} is a teardown, and waits for the run's other tasks, since a failure would need undos first."
        above = [
            parent.task_id
            for parent in dict.fromkeys((*node.upstream, *node.setups))
            if not FINISHED.issuperset(states_seen_by(task, parent))
        ] or [source.task_id for source in (node.mapping.sources if node.mapping else ()) if not is_done(run, source)]
        if not above and run.reruns and node in (run.below_reruns or ()):
            return f"{name} waits for {_some(map(_name, run.reruns))}, which was cleared and lies above it."
        if not above:
            return f"{name} waits for its turn among the instances of its mapping."
        return f"{name} waits for its upstream {_some(map(repr, above))}, under the rule {node.operator.trigger_rule}."

    def _halted(self, live: LiveDag) -> str:
        name = f"DAG {live.dag_id!r}"
        if live.paused:
            failures = self._schedules[live.dag_id].cursor.failures
            most = live.dag.max_consecutive_failed_dag_runs if live.dag else 0
            failed = "its last run" if failures == 1 else f"{failures} runs in a row"
            why = f", since {failed} failed" if most and failures >= most else ""
            return f"{name} is paused{why}; `aioflow unpause {live.dag_id}` lets it go on."
        if live.dag is None and not self._catalog.complete:
            return f"No engine is running on this home, so nothing of {name} starts; `aioflow serve` starts one."
        if live.dag is None:
            return f"{name} is not loaded, so its runs wait until its code is back; `aioflow dags` lists load errors."
        return ""

    def _run_as_a_whole(self, run: LiveRun) -> str:
        name, live = f"Run {run.run_id!r}", self._catalog[run.dag_id]
        if run.finished:
            failed = [_name(task) for task in (*run.instances(), *run.detached) if task.state == "failed"]
            why = run.facts.reason or (f"{_some(failed)} failed." if failed and run.state == "failed" else "")
            undos = [
                _name(undo) for undo in (run.undos.records.values() if run.undos else ()) if undo.state == "failed"
            ]
            standing = f" Some of its work still stands, since {_some(undos)} failed." if undos else ""
            return f"{name} has ended as {run.state}{f': {why}' if why else '.'}{standing}"
        if run.facts.held:
            advice = f"Restore the old code, or release it with `aioflow adopt {run.dag_id}`."
            return f"{name} is held, and starts nothing. {run.facts.held} {advice}"
        # The teardowns of an aborted run go on in spite of a pause.
        if (stopped := self._halted(live)) and (live.dag is None or not run.facts.reason):
            return stopped
        if run.state != "queued":
            return ""
        if run.facts.delayed:
            return f"{name} waits for its run_after, {in_words(run.run_after)}."
        limit = self._run_limits.obstacle(run)
        if isinstance(limit, Gate):
            return f"{name} is queued, because {self._closed(limit)}."
        if isinstance(limit, KeySlots):
            return f"{name} is queued, because {_slots_held(limit)} by other runs."
        if live.dag is not None and live.runs.room <= 0:
            most = live.dag.max_active_runs
            return f"{name} is queued, because its DAG has {live.runs.active} running and max_active_runs is {most}."
        return f"{name} is queued behind earlier runs, which have {live.limit.backlog} tasks waiting for a slot."

    def _obstacle(self, task: LiveTask) -> str:
        admission = self.admission
        limit = admission.blocker(task)
        if limit is None:
            if (free := admission.parallelism - admission.used) > 0:
                if admission.holds_its_share(task.slot_requests.dag, free):
                    return (
                        f"its DAG holds {task.slot_requests.dag.used} of the engine's parallelism of "
                        f"{admission.parallelism}, and what is left stays free for other DAGs"
                    )
                return "others are ahead of it in the queue"
            return f"the engine's parallelism of {admission.parallelism} is taken up by {self._holders(None)}"
        if isinstance(limit, Gate):
            return self._closed(limit)
        if isinstance(limit, KeySlots):
            return f"{_slots_held(limit)} by {self._holders(limit)}"
        if limit.kind == "processes":
            return self.no_process(limit)
        if limit.kind == "queue":
            return f"the Dask cluster of its queue {limit.name!r} has no slot for it yet, behind {self._holders(limit)}"
        if limit is admission.suspects:
            return f"it was running when the engine died, so it waits to run apart from {self._holders(limit)}"
        if limit.kind != "pool":
            return f"its {CAPS[limit.kind]} of {limit.size} is taken up by {self._holders(limit)}"
        slots = task.node.operator.pool_slots
        if limit.name not in self._pools.sizes:
            return f"its pool {limit.name!r} does not exist; `aioflow pools set {limit.name} SLOTS` creates it"
        if slots > limit.size:
            return f"it needs {slots} of the slots of pool {limit.name!r}, which has only {limit.size}"
        return f"{_slots_held(limit)} by {self._holders(limit)}"

    def _closed(self, gate: Gate) -> str:
        now = self.now()
        gate.refresh(now)
        if gate.rests_until > now:
            return f"{name_limit(gate)} rests until {in_words(gate.rests_until)}, since a task raised RetryAfter"
        rates = " and ".join(sorted(map(str, gate.of.rates)))
        return f"{name_limit(gate)} has used up its rate of {rates}, until {in_words(gate.opens_at)}"

    def _holders(self, limit: Limit | None) -> str:
        return _some(
            f"{_name(attempt.task)} of {attempt.run.dag_id} {attempt.run.run_id}"
            + " (told to stop, and still running)" * attempt.stuck
            for attempt in dict.fromkeys([*self._attempts.running, *self._attempts.lingering.values()])
            if (limit is not None and limit.kind in ("pool", "limit")) or not attempt.lent
            if limit is not None or not attempt.stuck
            if limit is None or any(claimed is limit for claimed, _ in attempt.slot_requests.slots)
        )


def _slots_held(limit: Limit) -> str:
    name = name_limit(limit)
    if limit.size == 1:
        return f"the only slot of {name} is held"
    some = f"{limit.used} of " * (limit.used < limit.size)
    return f"{some}the {limit.size} slots of {name} {'is' if limit.used == 1 else 'are'} held"


def _cause(task: LiveTask) -> str:
    if task.facts.marked_at:
        return f", marked so by hand at {in_words(task.facts.marked_at)}."
    if task.facts.passed_over:
        return f". {PASSED_OVER}"
    if skipped_by_abort(task):
        return f", and runs if the run is resumed. {task.run.facts.reason}"
    if error := task.facts.error:
        return f": {on_one_line(error)}"
    if task.started_at or task.state == "success" or is_undo(task.task_id):
        return "."
    for other in task.run.instances():
        if any(task.node in task.run.plan.named(name, other.node) for name in other.facts.skip):
            return f", because {_name(other)} chose not to run it."
    above = [
        f"{parent.task_id!r} ({', '.join(sorted(states))})"
        for parent in task.node.upstream
        if (states := FINISHED.intersection(states_seen_by(task, parent)))
    ]
    return f", by the rule {task.node.operator.trigger_rule} on its upstream {_some(above)}." if above else "."


def _name(task: LiveTask) -> str:
    return repr(task.task_id if task.index < 0 else f"{task.task_id}[{task.index}]")


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if listed[3:] else "")
