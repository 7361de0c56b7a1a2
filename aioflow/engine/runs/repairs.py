"""Clearing and marking tasks."""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from aioflow.core import repair, step_repairs
from aioflow.core.live_run import LiveRun
from aioflow.core.records import MAPPED, LiveTask, Step
from aioflow.engine.runs.catalog import LOAD
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.markers import Markers
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.undos import named_undos, repair_undos
from aioflow.engine.support.commands import command
from aioflow.engine.support.pacing import LONG_STEP, give_way
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.states import FINISHED
from aioflow.model.support.names import root_of


class Repairs(Part):
    def __init__(self, context: Context, run_cache: RunCache, deploys: Deploys, runs: Runs, markers: Markers) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._deploys = deploys
        self._runs = runs
        self._markers = markers

    @command("clear")
    async def clear(
        self,
        dag_id: str,
        run_id: str,
        task_ids: list[str] | None = None,
        map_index: int | None = None,
        dry_run: bool = False,
        downstream: bool = False,
        upstream: bool = False,
        only_failed: bool = False,
        steps: bool = False,
    ) -> list[list[Any]]:
        real = await self._find(dag_id, run_id)
        if undos := named_undos(real, task_ids):
            return self._repair_undos(real, undos, "", dry_run)
        if task_ids and any(":" in task_id for task_id in task_ids):
            named = [step for step in self._steps(real, task_ids, dry_run) if not only_failed or step.state == "failed"]
            return self._repair_steps(real, named, None, dry_run, downstream, steps)
        run, task_ids = self._prepare(real, task_ids, map_index, dry_run)
        scope = {"downstream": downstream, "upstream": upstream, "only_failed": only_failed}
        with ExitStack() as held:
            held.enter_context(self._run_cache.holding(real))
            marked = await self._markers.marked_elsewhere(
                repair.select(run, task_ids, map_index, **scope), only_failed, held
            )
        # Chosen afresh, since the run may have moved on during those reads.
        chosen = {run: repair.select(run, task_ids, map_index, **scope)}
        for other, names in marked.items():
            other = run if other is real else self._deploys.before_repair(other, dry_run)
            below = repair.select(other, names, None, downstream=True, only_failed=only_failed)
            chosen[other] = list(dict.fromkeys([*chosen.get(other, ()), *below]))
        # All of it is to run again, so new code can repeat or bypass nothing that was not asked for.
        whole = task_ids is None and map_index is None and not only_failed
        touched = []
        for each, selected in chosen.items():
            tasks = repair.all_to_clear(each, selected)
            touched.append(_touched(tasks, None if each is run else [each.dag_id, each.run_id]))
            if tasks and not dry_run:
                if each.finished:
                    self.transitions().set_facts(each, each.facts._replace(clears=each.facts.clears + 1))
                for task in selected if steps else ():
                    if task.facts.message or task.facts.published:
                        task.facts = task.facts._replace(message=0, published=0)
                for task in selected if each.calls else ():
                    # Ahead of the clearing, which keeps the record of a task whose steps were undone.
                    if steps or (each.undos is not None and task.state == "success"):
                        self.transitions().steps.cleared(task, drop=True)
                repair.clear(self.transitions(), each, tasks)
                if not whole:
                    self._replay_again(each)
                self._runs.repaired(each, adopt=whole and each is run)
        return touched

    @command("mark")
    async def mark(
        self,
        dag_id: str,
        run_id: str,
        state: str,
        task_ids: list[str] | None = None,
        map_index: int | None = None,
        dry_run: bool = False,
        only_unfinished: bool = False,
        downstream: bool = False,
        upstream: bool = False,
    ) -> list[list[Any]]:
        scope = {"downstream": downstream, "upstream": upstream}
        if state not in ("success", "failed", "skipped"):
            raise InvalidRequest(f"A task can be marked success, failed or skipped, not {state!r}.")
        run = await self._find(dag_id, run_id)
        if undos := named_undos(run, task_ids):
            undos = [undo for undo in undos if undo.state != state and not (only_unfinished and undo.state in FINISHED)]
            return self._repair_undos(run, undos, str(state), dry_run)
        if task_ids and any(":" in task_id for task_id in task_ids):
            named = [
                step
                for step in self._steps(run, task_ids, dry_run)
                if step.state != state and not (only_unfinished and step.state in FINISHED)
            ]
            return self._repair_steps(run, named, str(state), dry_run, downstream=True)
        run, task_ids = self._prepare(run, task_ids, map_index, dry_run)
        tasks = [
            task
            for task in repair.select(run, task_ids, map_index, unmade=True, **scope)
            if not repair.is_marked_already(task, state) and not (only_unfinished and task.state in FINISHED)
        ]
        touched = [_touched(tasks)]
        changes = any(task.state != MAPPED for task in tasks) or (task_ids is None and state == "success")
        if changes and not dry_run:
            repair.mark(self.transitions(), run, tasks, str(state))
            self._replay_again(run)
            self._runs.repaired(run)
        return touched

    def _steps(self, run: LiveRun, step_ids: list[str], dry_run: bool) -> list[Step]:
        if not dry_run:
            self._deploys.before_repair(run)
        found = []
        for name in dict.fromkeys(step_ids):
            if ":" not in name:
                raise InvalidRequest(f"{name!r} is a task, and the others are steps. Repair each kind on its own.")
            step = run.step(name) or run.step(self._deploys.change_for(run).now_named(name))
            if step is None or step.state == "removed":
                raise AirflowNotFoundException(
                    f"Run {run.run_id!r} has no step {name!r}. `aioflow steps {run.dag_id} {run.run_id}` lists them."
                )
            found.append(step)
        return found

    def _repair_steps(
        self, run: LiveRun, steps: list[Step], mark: str | None, dry_run: bool, downstream: bool, drop: bool = False
    ) -> list[list[Any]]:
        """Clear them, or `mark` them. A task that had ended above one of them runs again, and replays the rest."""
        roots = dict.fromkeys(filter(None, (run.find(*root_of(step.task_id)) for step in steps)))
        if mark is None:
            ended = [root for root in roots if root.state in FINISHED]
        else:
            failed = [step for step in steps if mark == "success" and step_repairs.has_failed_caller(step)]
            ended = [root for root in roots if root.state in FINISHED and failed]
        below = [
            task
            for root in (ended if downstream else ())
            for task in repair.select(run, [root.task_id], root.index, downstream=True, only_failed=mark is not None)
        ]
        tasks = repair.all_to_clear(run, list(dict.fromkeys([*ended, *below])))
        touched = [_touched([*steps, *tasks])]
        if dry_run or not steps:
            return touched
        transitions = self.transitions()
        for step in steps:
            if drop:
                transitions.steps.cleared(step, drop=True)
            if mark is not None:
                step_repairs.mark(transitions, step, mark)
            elif step.state != "removed":
                step_repairs.clear(transitions, step, downstream)
        if tasks:
            repair.clear(transitions, run, tasks)
        self._replay_again(run)
        self._runs.repaired(run)
        return touched

    def _replay_again(self, run: LiveRun) -> None:
        """The repair may have mended what a replay was held for. If not, the next one holds the run again."""
        if run.facts.held_by.startswith(LOAD):
            self.transitions().set_facts(run, run.facts._replace(held_by=""))

    def _repair_undos(self, run: LiveRun, undos: list[LiveTask], state: str, dry_run: bool) -> list[list[Any]]:
        touched = [_touched(undos)]
        repair_undos(self.transitions(), run, undos, state, dry_run)
        if not dry_run:
            self._runs.repaired(run)
        return touched

    async def _find(self, dag_id: str, run_id: str) -> LiveRun:
        was_loaded = (dag_id, run_id) in self._run_cache.by_id
        run = await self._run_cache.find(dag_id, run_id)
        if not was_loaded and run.size > LONG_STEP:
            # Loading it and repairing it are each a long step, so the host gets a turn between them.
            with self._run_cache.holding(run):
                await give_way()
        if run.plan.dag is None:
            raise InvalidRequest(
                f"DAG {dag_id!r} is not loaded, and a repair needs its graph. Start an engine that has it."
            )
        return run

    def _prepare(
        self, run: LiveRun, task_ids: list[str] | None, map_index: int | None, dry_run: bool
    ) -> tuple[LiveRun, list[str] | None]:
        """The run and the ids, both as the new code names its tasks."""
        if map_index is not None and type(map_index) is not int:
            raise InvalidRequest(f"map_index must be a whole number, not {map_index!r}.")
        run = self._deploys.before_repair(run, dry_run)
        task_ids = task_ids and list(map(self._deploys.change_for(run).now_named, task_ids))
        for task_id in task_ids or ():
            if not run.plan.named(task_id):
                raise AirflowNotFoundException(
                    f"DAG {run.dag_id!r} has no task {task_id!r}. {suggest(task_id, list(run.plan.nodes))}"
                )
        if task_ids and map_index is not None and map_index >= 0:
            mapped_tasks = [run.task(node) for task_id in task_ids for node in run.plan.named(task_id)]
            length = max(
                (mapped_task.facts.length or 0) if mapped_task.state == MAPPED else 0 for mapped_task in mapped_tasks
            )
            if map_index >= length:
                raise InvalidRequest(
                    f"In run {run.run_id!r}, {', '.join(map(repr, task_ids))} has {length} mapped instances, so none "
                    f"has map_index {map_index}. Leave the index out to mean the whole task."
                )
        return run, task_ids


def _touched(tasks: list[LiveTask], other_run: list[str] | None = None) -> list[Any]:
    """In columns, since a list for each task would set off full garbage collections in the middle of the repair."""
    shown = [task for task in tasks if task.state != MAPPED]
    return [other_run, *(list(map(attrgetter(name), shown)) for name in ("task_id", "index", "state", "try_number"))]
