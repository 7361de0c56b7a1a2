"""Moving runs onto changed code. A run that could repeat or bypass work there is held instead.

A function can change while the graph does not. So a run that is held for its steps is held by its DAG's `load_id`, and
each new load replays it once.
"""

import json
import logging
from collections.abc import Callable, Container, Iterable, Mapping
from copy import copy
from math import inf

from aioflow.core.graphs import Change, Graph, renamed, started_ids
from aioflow.core.live_run import LiveRun
from aioflow.core.rebuild import rebuild
from aioflow.core.records import LiveTask
from aioflow.core.steps import regroup
from aioflow.core.transitions import Shell, Transitions
from aioflow.core.unrolled import Unrolled
from aioflow.engine.runs.alarms import Alarms
from aioflow.engine.runs.catalog import LOAD, Catalog, LiveDag
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration
from aioflow.store.schema import AT_ONCE, HELD_RUNS, LARGE_XCOMS, TASKS, WAITS


class Deploys(Part):
    def __init__(self, context: Context, catalog: Catalog, alarms: Alarms) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._alarms = alarms
        self.on_hold: list[Callable[[LiveRun], None]] = []
        self.on_dropped: list[Callable[[LiveRun], None]] = []
        """Called after a rebuild that leaves the run with tasks which are not in its plan."""
        self.core.shell.rebuild = self.fit
        catalog.on_load.append(self._remember)
        self._graphs: dict[tuple[str, str], Graph | None] = {}
        self._reported: set[tuple[str, str]] = set()
        self._holding: set[str] = set()

    async def restore(self) -> None:
        self._holding.update(await self.store.runs.held_counts())

    def _remember(self, live: LiveDag) -> None:
        self._graphs[live.dag_id, live.graph.version] = live.graph
        if live.dag_id in self._holding:
            # Only a replay tells whether this code makes the steps that a held run has recorded.
            self.commits.execute(self.store.runs.wake_held(live.dag_id))
            self.commits.then(lambda: self._catalog.expect(live, AT_ONCE))

    def knows(self, dag_id: str, version: str) -> bool:
        return (dag_id, version) in self._graphs

    async def read_graphs(self, versions: Iterable[tuple[str, str]]) -> None:
        """Before runs of these DAGs and versions enter memory, since `fit` cannot wait for the store."""
        for name in set(versions).difference(self._graphs):
            text = await self.store.dags.structure_text(*name, urgent=True)
            self._graphs.setdefault(name, Graph.stored(name[1], json.loads(text)) if text else None)

    def graph_of(self, run: LiveRun) -> Graph:
        return self._graphs.get((run.dag_id, run.version)) or Graph.shown_by(run.records())

    def fit(self, run: LiveRun, adopt: bool = False) -> None:
        """Derive a run's counters under the code that is loaded now, and let it go on if that is safe."""
        live, transitions = self._catalog[run.dag_id], self.transitions()
        added: Container[str] = ()
        facts = run.facts
        if facts.held and facts.held_by == live.load_id and not (adopt or facts.reason):
            rebuild(transitions, run, run.plan)
            return
        if adopt and facts.held_by.startswith(LOAD):
            transitions.steps.adopt(run)
        if live.dag is not None and (adopt or run.state == "running") and _may_differ(run, live):
            change = self.change_for(run)
            careful = live.dag.dialect.holds_changed_runs
            # An aborted run only runs its teardowns. It keeps its version, and is judged if it is ever resumed.
            if careful and not (adopt or facts.reason) and (hazard := change.hazard(run.records(), facts)):
                self._hold(run, hazard, live.graph.version)
                return
            self.release(run)
            self._rename(run, change)
            if not run.facts.reason:
                self._move(run, live, change, accepted=adopt or bool(facts.held))
                added = change.added if careful else ()
        # While its DAG is away, a run that is in memory keeps the plan that its running attempts belong to.
        rebuild(transitions, run, run.plan if live.dag is None else live.plan.on(run.logical_date), added)
        for observe in self.on_dropped if run.detached else ():
            observe(run)
        if live.dag is not None and run.version != live.graph.version:
            self._link_ids(run, self.change_for(run))
        if facts.held and not run.facts.held:
            self.core.shell.arm_waits(run, -inf)
            self._alarms.set_timer(run)

    def before_repair(self, run: LiveRun, dry_run: bool = False) -> LiveRun:
        """A repair names tasks as the new code does, also in a run that has ended or is held. A dry run gets a copy."""
        live = self._catalog[run.dag_id]
        if live.dag is None or not _may_differ(run, live) or (run.state == "running" and not run.facts.held):
            return run
        change, plan = self.change_for(run), live.plan.on(run.logical_date)
        if dry_run:
            run = _renamed_copy(run, change.renames_in(run.records(), run.facts.former_ids))
            rebuild(Transitions(self.admission, Shell()), run, plan)
        else:
            self._rename(run, change)
            rebuild(self.transitions(), run, plan)
        return run

    def change_for(self, run: LiveRun) -> Change:
        return self._catalog[run.dag_id].graph.change_from(self.graph_of(run))

    def hold_for_steps(self, run: LiveRun, hazard: str) -> None:
        """A replay has gone another way. The run tries again whenever its DAG is loaded anew."""
        if not run.facts.held:
            self._holding.add(run.dag_id)
            self._hold(run, hazard, self._catalog[run.dag_id].load_id)

    def _hold(self, run: LiveRun, hazard: str, by: str) -> None:
        facts = run.facts
        transitions = self.transitions()
        if not facts.held:
            self.commits.put(HELD_RUNS, (run.key, run.dag_id))
        since = facts.held_since if facts.held else transitions.now
        transitions.set_facts(run, facts._replace(held=hazard, held_since=since, held_by=by))
        if (run.dag_id, hazard) not in self._reported:
            self._reported.add((run.dag_id, hazard))
            advice = f"restore the old code, or release them with `aioflow adopt {run.dag_id}`"
            log(logging.WARNING, f"runs are held; {advice}", dag_id=run.dag_id, run_id=run.run_id, reason=hazard)
        self.core.shell.disarm_waits(run)
        self._alarms.set_timer(run)
        for observe in self.on_hold:
            observe(run)
        rebuild(transitions, run, run.plan)

    def release(self, run: LiveRun) -> None:
        """The time for which it was held does not count towards its timeouts."""
        facts = run.facts
        if not facts.held:
            return
        transitions, commits = self.transitions(), self.commits
        lost = transitions.now - facts.held_since
        alarms = {name: due + lost * (name == "timeout") for name, due in facts.alarms.items()}
        transitions.set_facts(run, facts._replace(held="", held_since=0, held_by="", alarms=alarms))
        commits.drop(HELD_RUNS, run.key)
        self._reported.discard((run.dag_id, facts.held))
        self.core.shell.disarm_waits(run)
        for task in (*run.records(), *run.unfinished_steps(), *run.undo_under_way()):
            if task.started_at and task.state not in FINISHED:
                task.facts = task.facts._replace(held_for=task.facts.held_for + lost)
                transitions.save(task)
                if (wait := task.wait) is not None and wait.deadline is not None:
                    wait.deadline += lost
                    commits.put(WAITS, self.store.codec.of_wait(task, wait))
                if task.facts.open_request:
                    commits.execute(self.store.input_requests.postpone(task, lost))

    def _link_ids(self, run: LiveRun, change: Change) -> None:
        """A mark can give a first state to a task under its new id, and a rollback must find that too."""
        known = run.facts.version_ids
        linked = {new: old for old, new in change.renames.items() if (task := run.tasks.get(new)) and task.state}
        if linked.keys() - known.keys():
            self.core.set_facts(run, run.facts._replace(version_ids={**linked, **known}))

    def _move(self, run: LiveRun, live: LiveDag, change: Change, accepted: bool) -> None:
        if run.version == live.graph.version:
            return
        old, run.version = self.graph_of(run), live.graph.version
        unplaced = {new: was for new, was in run.facts.version_ids.items() if new not in live.graph.tasks}
        # Whoever released it onto added tasks has answered whether those are renames.
        dropped = () if accepted and change.added else change.left_behind(started_ids(run.records()), run.facts)
        self.core.set_facts(run, run.facts._replace(version_ids=unplaced, dropped=tuple(sorted(dropped))))
        for task, keys in change.lacking(run.records()):
            task.facts = task.facts._replace(lacks=sorted(keys.union(task.facts.lacks)))
            self.core.save(task)
        present = {task.task_id for task in run.records()}.union(unplaced.values()) if change.dropped else set()
        if any(task.state for task in run.records()):
            # So that they show as removed. No run has a loop's task under its declared id.
            absent = [name for name in sorted(change.dropped - present) if "looped" not in (old.tasks[name].kind or "")]
            run.detach(LiveTask(run, task_id) for task_id in absent)

    def _rename(self, run: LiveRun, change: Change) -> None:
        records = run.records()
        if run.attempts:
            # They run the old code, which reads results by the old ids.
            tasks = self._catalog[run.dag_id].graph.tasks
            gone = [task for task in run.instances() if split_iteration(task.task_id)[0] not in tasks]
            self.core.shell.before_clear(run, gone)
        if not (renames := change.renames_in(records, run.facts.former_ids)):
            return
        transitions, commits = self.transitions(), self.commits
        records += (*run.steps(), *(run.undos.records.values() if run.undos else ()))
        moves = {old: new for old in {task.task_id for task in records} if (new := renamed(old, renames)) != old}
        taken = set(moves.values())
        # Under a new id the run can have only placeholders, or the rows that an abort or an earlier deploy left.
        for task in [task for task in records if task.task_id in taken]:
            transitions.recall(task)
        run.drop_records(taken)
        transitions.changes.tasks = [t for t in transitions.changes.tasks if t.run is not run or t.task_id not in taken]
        for task in [task for task in records if task.task_id in moves]:
            for table in (TASKS, LARGE_XCOMS, WAITS):
                commits.drop(table, run.key, task.task_id, task.index)
            task.task_id = moves[task.task_id]
            # This very commit may be about to delete them, if it also holds the opposite rename.
            for table in (TASKS, LARGE_XCOMS):
                commits.keep(table, run.key, task.task_id, task.index)
            transitions.save(task)
            if task.wait is not None:
                commits.put(WAITS, self.store.codec.of_wait(task, task.wait))
        if run.calls:
            regroup(run, renames)
        for old, new in moves.items():
            if run.caps and old in run.caps:
                run.caps[new] = run.caps.pop(old)
            for statement in self.store.runs.rename_task(run.key, old, new):
                commits.execute(statement)
        original_ids, version_ids = (_follow(ids, renames) for ids in (run.facts.original_ids, run.facts.version_ids))
        transitions.set_facts(run, run.facts._replace(original_ids=original_ids, version_ids=version_ids))


def _renamed_copy(run: LiveRun, renames: Mapping[str, str]) -> LiveRun:
    """Its records are detached, and share nothing that a rebuild changes."""
    other = copy(run)
    other.tasks, other.detached, other.calls, other.undos = {}, (), None, None
    other.plan = run.plan.declared if isinstance(run.plan, Unrolled) else run.plan
    for task in map(copy, run.records()):
        if split_iteration(task.task_id)[0] not in renames.values():
            task.run, task.task_id = other, renamed(task.task_id, renames)
            task.ticket, task.attempt, task.timer, task.wait = 0, None, None, None
            other.detach([task])
    return other


def _follow(former_ids: Mapping[str, str], renames: Mapping[str, str]) -> dict[str, str]:
    followed = dict(former_ids)
    for old, new in renames.items():
        followed[new] = followed.pop(old, old)
    return {task_id: former for task_id, former in followed.items() if task_id != former}


def _may_differ(run: LiveRun, live: LiveDag) -> bool:
    return run.version != live.graph.version or bool(run.facts.held or run.facts.original_ids or run.facts.version_ids)
