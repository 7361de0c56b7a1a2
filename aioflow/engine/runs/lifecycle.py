"""The life of a run under a leader: made, queued or started, timed out, and retired."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import filterfalse, repeat
from typing import Protocol

from aioflow.core.graphs import TaskShape
from aioflow.core.live_run import LiveRun
from aioflow.core.records import MAPPED
from aioflow.core.undo import note_stop
from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.exceptions import InvalidRequest
from aioflow.model.limits.keys import NoKey
from aioflow.model.params import check_conf
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts
from aioflow.model.schedules.schedule import manual_interval, manual_partition
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.database import storable
from aioflow.store.labels import index_keys
from aioflow.store.queries.runs import LAST_START, ExistingRun
from aioflow.store.records import in_words
from aioflow.store.schema import ABSORBED_TRIGGERS, CALLBACKS, DELAYED_RUNS, META, RUN_LABELS

# The ids that the engine makes, which it does not look up first.
RESERVED_ID = re.compile(r"manual__.*__\d+$|(scheduled|backfill|asset_triggered|dataset_triggered)__")
# While this many of a DAG's tasks wait for a slot, its other runs stay in the store.
BACKLOG = 10_000


class Limited(Protocol):
    """What keeps the limits that DAGs declare."""

    def admit(self, run: LiveRun, live: LiveDag) -> bool:
        """True if it has taken its slots, and must start now. Otherwise it has joined its lane."""

    def occupy(self, run: LiveRun) -> None:
        """Count a run that waits for no limit, such as one that was aborted in the queue and has teardowns."""

    def note_delayed(self, run: LiveRun) -> None:
        """Let later triggers find it while it waits for its `run_after`."""

    def forget(self, run: LiveRun) -> None:
        """It gives up its slots, or its place."""


class Runs(Part):
    limited: Limited

    def __init__(
        self, context: Context, catalog: Catalog, run_cache: RunCache, deploys: Deploys, alarms: Alarms
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._deploys = deploys
        self._alarms = alarms
        self.on_accept: list[Callable[[LiveRun], None]] = []
        """These set the alarms that count whether or not the run has started."""
        self.on_start: list[Callable[[LiveRun], None]] = []
        self.on_retire: list[Callable[[LiveRun], None]] = []
        """Called once a run has ended and its attempts have stopped, so that another may take its place."""
        self.on_end: list[Callable[[LiveRun], None]] = []
        """Called as soon as a run has ended, even one that never left the queue."""
        self.with_attempts_elsewhere: set[int] = set()
        """For a leader that only stands in. Just the next one can stop those, and learn what they have done."""
        self._last_key = 0
        self._hub = context.hub
        self._claimed: dict[tuple[str, str], asyncio.Event | None] = {}
        # Absorbed triggers that a read of the store may not show yet.
        self._absorbed: dict[tuple[str, str], ExistingRun] = {}
        # The DAGs that have any, even if a deploy has since taken away their `overlap`.
        self._have_absorbed: set[str] = set()
        self._second = (0, "")
        alarms.handlers["timeout"] = self._time_out
        self.core.shell.run_ended = self._ended

    async def restore(self) -> None:
        # A caller may hold a run that a failover has lost, so its key is not used again.
        self._last_key = max(self._hub.highest_lost_seq, await self.store.meta.last_run_key())
        self._have_absorbed.update(await self.store.limits.dags_with_absorbed())

    def create(
        self,
        live: LiveDag,
        run_id: str | None,
        logical_date: float,
        *,
        conf: str = "{}",
        interval: tuple[float, float] | None = None,
        run_type: str = "manual",
        run_after: float | None = None,
        facts: RunFacts = NO_RUN_FACTS,
        schedule: str = "",
    ) -> LiveRun:
        """Add a run, and start it if there is room. The caller makes sure that its id is free: see `claiming`."""
        if interval is None and live.dag is not None:
            try:
                interval = manual_interval(live.dag, logical_date)
            except (Exception, SystemExit) as error:
                raise InvalidRequest(
                    f"DAG {live.dag_id!r} has no interval for the logical date {in_words(logical_date)}: its timetable "
                    f"raised {summarise(error)}. Check the date, and the timetable with `aioflow preview`."
                ) from error
        transitions = self.transitions()
        key = self._last_key = self._last_key + 1
        run_id = run_id or f"manual__{self._stamp(transitions.now)}__{key}"
        run = LiveRun(key, live.plan.on(logical_date), live.dag_id, run_id, logical_date, run_after or transitions.now)
        run.conf, run.run_type, run.facts, run.version = conf, run_type, facts, live.graph.version
        run.schedule = schedule
        if interval is None:
            run.facts = facts._replace(unchecked=True)
        else:
            run.interval_start, run.interval_end = interval
        self._run_cache.add(run)
        self.commits.attribute(run)
        if facts.labels:
            self.index_labels(run)
        if facts.delayed:
            self.commits.put(DELAYED_RUNS, (key, transitions.now))
        self._start_or_queue(run, live)
        return run

    def index_labels(self, run: LiveRun, former: Mapping[str, str] | None = None) -> None:
        """Let `runs(labels=)` find the run by the labels in its facts, and no longer by its `former` ones."""
        for label in index_keys(former or {}):
            self.commits.drop(RUN_LABELS, run.key, label)
        for label in index_keys(run.facts.labels):
            self.commits.put(RUN_LABELS, (run.key, label, run.dag_id, run.logical_date))

    @asynccontextmanager
    async def claiming(self, dag_id: str, run_ids: Sequence[str]) -> AsyncIterator[dict[str, ExistingRun]]:
        """Give the runs that have these ids. Nobody else can take the free ones meanwhile."""
        names = set(zip(repeat(dag_id), run_ids))
        while taken := self._claimed.keys() & names:
            # Made only when two meet, which is seldom.
            name = taken.pop()
            released = self._claimed[name] = self._claimed[name] or asyncio.Event()
            await released.wait()
        self._claimed.update(dict.fromkeys(names))
        try:
            found = self._in_memory(names)
            if unknown := list(filterfalse(found.__contains__, run_ids)):
                for row in await self.store.runs.with_ids(dag_id, unknown):
                    found[row.run_id] = row
            absorbed = {}
            if run_ids and dag_id in self._have_absorbed:
                absorbed = await self.store.limits.absorbed(dag_id, run_ids)
            for name in self._absorbed.keys() & names:
                absorbed[name[1]] = self._absorbed[name]
            yield found | self._in_memory(names) | absorbed
        finally:
            for awaited in filter(None, map(self._claimed.pop, names)):
                awaited.set()

    def _in_memory(self, names: Iterable[tuple[str, str]]) -> dict[str, ExistingRun]:
        runs = filter(None, map(self._run_cache.by_id.get, names))
        return {run.run_id: ExistingRun(run.key, run.run_id, run.conf, run.logical_date) for run in runs}

    def remember_trigger(self, run: LiveRun, run_id: str, conf: str, logical_date: float) -> None:
        """From now on `claiming` gives this run for that id, as if it had that `conf` and date."""
        name = run.dag_id, run_id
        self._have_absorbed.add(run.dag_id)
        self._absorbed[name] = ExistingRun(run.key, run.run_id, conf, logical_date)
        self.commits.put(
            ABSORBED_TRIGGERS, (*name, run.key, conf, logical_date), lambda: self._absorbed.pop(name, None)
        )

        def landed() -> None:
            if name in self._claimed:
                self.commits.then(landed)
            else:
                self._absorbed.pop(name, None)

        self.commits.then(landed)

    @property
    def next_key(self) -> int:
        return self._last_key + 1

    def start_queued(self, run: LiveRun) -> None:
        # Since the caller read its row, it may have left the DAG's queue for another wait.
        if not run.in_lane and not run.facts.delayed:
            self._catalog[run.dag_id].runs.dequeue(run)
            self.start_within_limits(run)

    def start_admitted(self, run: LiveRun, live: LiveDag) -> None:
        if run.plan.dag is not live.dag:
            # It was in a lane, and in memory, during a deploy.
            self._deploys.fit(run)
        self._start(run, live)

    def put_off(self, run: LiveRun, run_after: float) -> None:
        """Have a queued run wait for another `run_after`, from which its SLAs and deadlines then count."""
        if not run.facts.delayed:
            self._leave_queue(run)
            self.commits.put(DELAYED_RUNS, (run.key, self.now()))
        run.run_after = run_after
        self.transitions().set_facts(run, run.facts._replace(delayed=True, alarms={}, accepted=False))
        self._alarms.set_timer(run)
        self._accept_queued(run)

    def end_delay(self, run: LiveRun) -> None:
        """A run that waits for its `run_after` is outside its DAG's queue and counts. Make it an ordinary one."""
        if run.facts.delayed:
            self.transitions().set_facts(run, run.facts._replace(delayed=False))
            self._catalog[run.dag_id].runs.enqueue(run)

    def _leave_queue(self, run: LiveRun) -> None:
        self.end_delay(run)
        if not run.in_lane:
            self._catalog[run.dag_id].runs.dequeue(run)
        self.limited.forget(run)

    def start_within_limits(self, run: LiveRun, announce: bool = False) -> None:
        """For a run that is not in its DAG's queue. With `announce`, it is not known to be queued yet."""
        live, fault = self._catalog[run.dag_id], ""
        try:
            if not live.runs.limits:
                self.limited.forget(run)
            if not live.runs.limits or self.limited.admit(run, live):
                self.start_admitted(run, live)
                return
        except NoKey as error:
            fault = mask(str(error))
        if announce:
            self.core.record_run(run, "queued")
        if fault:
            live.runs.enqueue(run)
            self._abort(run, fault, teardowns_too=not run.started_at)
        else:
            self._accept_queued(run)

    def take_over(self, run: LiveRun) -> None:
        """Count a run that an earlier leader left, and start it if it is queued, where no `RunLoader` does."""
        live = self._catalog[run.dag_id]
        if run.state == "queued":
            self.start_within_limits(run)
        elif run.started_at:
            live.runs.activate(run)

    def _start(self, run: LiveRun, live: LiveDag) -> None:
        dag = live.dag
        assert dag is not None
        transitions = self.transitions()
        live.runs.activate(run)
        now = transitions.now
        # An index by start would cost every run a write. Those that are dated now are found by their dates instead.
        if abs(now - live.noted_start) >= 1 or abs(now - run.logical_date) >= 1 or run.started_at:
            live.noted_start = now
            self.commits.put(META, (LAST_START + live.dag_id, repr(now)))
        if run.facts.unchecked and not self._check_late(run, live):
            return
        self._accept(run)
        if dag.dagrun_timeout:
            self._alarms.add(run, "timeout", transitions.now + dag.dagrun_timeout.total_seconds())
        for observe in self.on_start:
            observe(run)
        if not run.tasks and not run.detached:
            run.version = live.graph.version
            transitions.start_run(run)
            return
        run.started_at, run.ended_at = transitions.now, 0.0
        transitions.record_run(run, "running")
        self._deploys.fit(run)

    def repaired(self, run: LiveRun, adopt: bool = False) -> None:
        """Go on after a clear or a mark. A run that had ended starts again if it has work, or another verdict."""
        live, transitions, ended = self._catalog[run.dag_id], self.transitions(), run.finished
        limit = live.dag and live.dag.dagrun_timeout
        transitions.touch(run)
        self._deploys.fit(run, adopt)
        if ended and (run.unfinished or run.verdict != run.state):
            live.runs.deactivate(run)
            self.limited.forget(run)
            early = run.run_type == "manual" and not run.started_at and run.run_after > transitions.now
            transitions.set_facts(run, run.facts._replace(failure="", alarms={}, delayed=early))
            run.ended_at = 0.0
            self._start_or_queue(run, live)
            if early and live.runs.overlap is not None:
                with suppress(NoKey):
                    self.limited.note_delayed(run)
        elif ended:
            transitions.note_failure(run)
        elif limit and run.state == "running" and not run.facts.reason and "timeout" not in run.facts.alarms:
            # It had timed out, and was resumed before its teardowns ended.
            self._alarms.add(run, "timeout", transitions.now + limit.total_seconds())

    def cancel(self, run: LiveRun, reason: str, stop_teardowns: bool = False) -> None:
        """Repeating it changes nothing, and a run that has ended is left as it is."""
        if not run.finished and (stop_teardowns or not run.facts.reason):
            self._abort(run, run.facts.reason or reason, teardowns_too=stop_teardowns or not run.started_at)

    def fail(self, run: LiveRun, reason: str) -> None:
        """As `cancel`, but a run that has succeeded becomes failed too. Its tasks keep their states."""
        if run.state == "success":
            transitions = self.transitions()
            transitions.set_facts(run, run.facts._replace(reason=reason, aborted_at=transitions.now))
            if run.undos is not None and run.undos.owing:
                self.repaired(run)
            else:
                transitions.end_run(run, "failed")
        self.cancel(run, reason)

    def _abort(self, run: LiveRun, reason: str, teardowns_too: bool) -> None:
        live, transitions = self._catalog[run.dag_id], self.transitions()
        transitions.abort(run, reason, teardowns_too)
        queued = run.state == "queued"
        if queued:
            self._leave_queue(run)
            transitions.record_run(run, "running")
        if run.plan.dag is not None:
            self._deploys.fit(run)
        elif teardowns_too:
            self._fail_without_code(run, reason)
        else:
            self.wind_down(run)
        if queued and not run.finished:
            live.runs.activate(run)
            self.limited.occupy(run)

    def wind_down(self, run: LiveRun) -> None:
        """Stop an aborted run whose DAG is not loaded. It ends once it is known to owe no undo and no teardown."""
        if run.plan.dag is not None or run.finished or not run.facts.reason:
            return
        shapes = self._deploys.graph_of(run).tasks
        for task in [task for task in run.detached if task.attempt is not None]:
            if not shapes.get(split_iteration(task.task_id)[0], TaskShape()).is_teardown:
                self.core.shell.stop_attempt(task)
                note_stop(task)
        in_doubt = run.attempts or run.key in self.with_attempts_elsewhere
        if not (in_doubt or self._owes_teardown(run) or (run.undos and run.undos.owing)):
            self._fail_without_code(run, run.facts.reason)

    def _owes_teardown(self, run: LiveRun) -> bool:
        """Such a run ends only once its code is back, or what its setup made would never be removed."""
        states = {(split_iteration(task.task_id)[0], task.state) for task in run.detached if task.state != MAPPED}
        return any(
            any((above, "success") in states for above in shape.upstream)
            and not FINISHED.issuperset([state for name, state in states if name == task_id] or [""])
            for task_id, shape in self._deploys.graph_of(run).tasks.items()
            if shape.is_teardown
        )

    def _ended(self, run: LiveRun) -> None:
        if run.facts.alarms:
            run.facts = run.facts._replace(alarms={})
            self._alarms.set_timer(run)
        for observe in self.on_end:
            observe(run)
        if not run.attempts:
            self.retire(run)

    def retire(self, run: LiveRun) -> None:
        if run.lane:
            self.limited.forget(run)
        if self._catalog[run.dag_id].runs.deactivate(run):
            for observe in self.on_retire:
                observe(run)

    def _fail_without_code(self, run: LiveRun, reason: str) -> None:
        """Only the DAG's code knows its failure callbacks, so they are recorded as due for when it returns."""
        transitions, commits = self.core, self.commits
        commits.put(CALLBACKS, (run.key, "", -1, 0, "failed", storable(reason)))
        for task in run.detached:
            if task.state not in FINISHED and task.state != MAPPED:
                transitions.recall(task)
                task.ended_at = transitions.now
                if task.started_at:
                    task.facts = task.facts._replace(error=reason, stopped=True)
                    if task.facts.child:
                        transitions.shell.abandon_child(task)
                transitions.record(task, "failed" if task.started_at else "skipped")
                if task.started_at:
                    commits.put(
                        CALLBACKS, (run.key, task.task_id, task.index, task.try_number, "failed", storable(reason))
                    )
        if run.undos is not None:
            run.undos.stop(transitions)
        self._deploys.release(run)
        transitions.end_run(run, "failed")

    def _time_out(self, run: LiveRun, name: str) -> None:
        limit = run.plan.dag and run.plan.dag.dagrun_timeout
        if limit and not run.finished:
            run.facts = run.facts._replace(timed_out=True)
            reason = run.facts.reason or f"The run outlasted its dagrun_timeout of {limit}."
            self._abort(run, reason, teardowns_too=False)

    def _start_or_queue(self, run: LiveRun, live: LiveDag) -> None:
        queue = live.runs
        if run.facts.delayed:
            self.core.record_run(run, "queued")
            if live.dag is not None:
                self._accept_queued(run)
        elif queue.limits and live.dag is not None and not queue.on_request and (queue.overlap or not queue.queued):
            self.start_within_limits(run, announce=True)
        elif queue.is_open and live.limit.pressure < BACKLOG:
            self._start(run, live)
        else:
            queue.enqueue(run)
            self.core.record_run(run, "queued")
            if live.dag is not None:
                self._accept_queued(run)

    def _accept_queued(self, run: LiveRun) -> None:
        self._accept(run)
        if run.facts.alarms:
            run.facts = run.facts._replace(accepted=True)

    def _accept(self, run: LiveRun) -> None:
        # A run that a repair starts again has had its deadlines.
        if run.plan.can_be_late and not run.started_at and not run.facts.accepted:
            for observe in self.on_accept:
                observe(run)

    def _check_late(self, run: LiveRun, live: LiveDag) -> bool:
        """A run that was accepted while its DAG was not loaded meets the DAG's params only now."""
        assert live.dag is not None
        run.facts = run.facts._replace(unchecked=False)
        try:
            check_conf(live.dag, codec.decode(run.conf))
            if run.partition is not None:
                run.facts = run.facts._replace(partition=manual_partition(live.dag, run.partition.key))
            run.interval_start, run.interval_end = manual_interval(live.dag, run.logical_date)
        except Exception as error:
            run.facts = run.facts._replace(reason=str(error))
            self.core.end_run(run, "failed")
            return False
        return True

    def _stamp(self, now: float) -> str:
        if self._second[0] != int(now):
            self._second = (int(now), time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(now)))
        return self._second[1]
