"""Runs that a task starts: a SubDAG's, or one that it triggers or awaits. A task that is tried again finds its run."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aioflow.core.interrupts import INTERRUPTED
from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Trigger
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.repairs import Repairs
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.engine.support.commands import command
from aioflow.exceptions import AirflowNotFoundException, EngineStopped, InvalidRequest, RunConflict
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.schedules.timetable import iso
from aioflow.model.support.names import triggered_run_id
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import NEVER


class ChildRuns(Part):
    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        run_cache: RunCache,
        runs: Runs,
        run_commands: RunCommands,
        repairs: Repairs,
        run_limits: RunLimits,
    ) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._runs = runs
        self._run_commands = run_commands
        self._repairs = repairs
        self._run_limits = run_limits
        self.before_trigger: list[Callable[[str, bool], Awaitable[None]]] = []
        """Each gets the DAG's id, and whether the task will wait for the run."""
        self.on_trigger: list[Callable[[LiveRun, bool], None]] = []
        self._cancelling: dict[LiveRun, asyncio.Event] = {}
        # By a cancelled child's ids, the parent that stays in memory until that has ended.
        self._unwinding: dict[tuple[str, str], LiveRun] = {}
        self.core.shell.abandon_child = self.abandon
        run_cache.on_restore.append(lambda run, _: self._cancel_soon(run, restored=True))

    async def start_or_resume(self, parent: LiveRun, dag_id: str, run_id: str, conf: str) -> LiveRun | None:
        """For a run that the parent waits for, and whose id is its own. If it has failed, that part runs again.

        While its DAG is not loaded, a new run is queued. One that exists cannot be resumed, which gives None.
        """
        await self._after_cancels(parent)
        for prepare in self.before_trigger:
            await prepare(dag_id, True)
        live, labels = await self._catalog.known(dag_id), parent.facts.labels
        self._run_limits.refuse_deadlock(parent, live, Trigger(conf, run_id, None, labels, None))
        capped = live.dag is not None and live.dag.max_active_runs is not None
        if capped and dag_id in _held_by(parent).split():
            raise InvalidRequest(
                f"DAG {dag_id!r} has max_active_runs, so runs that wait for its own runs, directly or through others, "
                "could wait for ever. Drop that, or put the child's work in another DAG."
            )
        if await self._exists(dag_id, run_id):
            try:
                await self._repairs.clear(dag_id, run_id, only_failed=True)
            except InvalidRequest:
                if live.dag is None:
                    return None
                raise
        else:
            await self._run_commands.trigger_many(
                dag_id, [[conf, run_id]], vouched=True, labels=labels, queues=True, schedule=parent.schedule
            )
        run = await self._run_cache.find(dag_id, run_id)
        self._stop_awaiting(run)
        self.transitions().set_facts(run, run.facts._replace(parent=parent.key, held_above=_held_by(parent)))
        for observe in self.on_trigger:
            observe(run, True)
        return run

    def let_past_backlog(self, child: LiveRun) -> None:
        """The backlog that keeps a borrower queued may itself be waiting for the lender's slots."""
        live = self._catalog[child.dag_id]
        queue = live.runs
        if child.state == "queued" and queue.room > 0 and not (queue.on_request or queue.catching_up):
            self._runs.start_queued(child)
        if child.in_lane:
            self._run_limits.note_borrower(child)
        elif child.state == "queued" and not child.facts.delayed and child.key not in queue.borrowers:
            queue.borrowers[child.key] = None
            self._catalog.expect(live, NEVER)

    def abandon(self, task: LiveTask) -> None:
        """Cancel the task's child. The parent notes that in this commit, since the child may have to be loaded."""
        run = task.run
        if not task.facts.detached:
            abandoned = (*run.facts.abandoned, task.facts.child)
            self.transitions().set_facts(run, run.facts._replace(abandoned=abandoned))
            self._cancel_soon(run)

    def _cancel_soon(self, parent: LiveRun, restored: bool = False) -> None:
        if (parent.facts.abandoned or (restored and parent.facts.unwinding)) and parent not in self._cancelling:
            parent.pin()
            self._cancelling[parent] = asyncio.Event()
            self.background.spawn(self._cancel_abandoned(parent))

    async def _cancel_abandoned(self, parent: LiveRun) -> None:
        reason = f"Its parent, run {parent.run_id!r} of DAG {parent.dag_id!r}, no longer waits for it."
        for dag_id, run_id in parent.facts.unwinding:
            self._await_end(parent, (dag_id, run_id), await self._find(dag_id, run_id))
        while children := parent.facts.abandoned:
            for dag_id, run_id in children:
                if (child := await self._find(dag_id, run_id)) is not None:
                    self._runs.cancel(child, reason)
                    if parent.undos is not None or parent.facts.parent:
                        self._await_end(parent, (dag_id, run_id), child)
            left = parent.facts.abandoned[len(children) :]
            self.transitions().set_facts(parent, parent.facts._replace(abandoned=tuple(left)))
        self._cancelling.pop(parent).set()
        self._go_on(parent)

    async def _find(self, dag_id: str, run_id: str) -> LiveRun | None:
        with suppress(AirflowNotFoundException):
            return await read_with_retry(self._run_cache.find, dag_id, run_id)
        return None

    def _await_end(self, parent: LiveRun, name: tuple[str, str], child: LiveRun | None) -> None:
        """The child's work came after the parent's, so it is undone first."""
        is_live = child is not None and not child.finished
        self._note_unwinding(parent, name, is_live)
        if is_live and name not in self._unwinding:
            if self._stop_awaiting not in self._runs.on_end:
                self._runs.on_end.append(self._stop_awaiting)
            self._unwinding[name] = parent
            parent.pin()

    def _stop_awaiting(self, child: LiveRun) -> None:
        if (parent := self._unwinding.pop(name := (child.dag_id, child.run_id), None)) is not None:
            self._note_unwinding(parent, name, False)
            # Later, since this may be in the midst of a change to a run.
            self.commits.then(lambda: self._go_on(parent))

    def _note_unwinding(self, parent: LiveRun, name: tuple[str, str], is_live: bool) -> None:
        others = [each for each in parent.facts.unwinding if tuple(each) != name]
        self.transitions().set_facts(parent, parent.facts._replace(unwinding=(*others, *[name] * is_live)))

    def _go_on(self, parent: LiveRun) -> None:
        if parent.plan.dag is not None:
            self.transitions().spread(parent)
        self.unpin(parent)

    async def _after_cancels(self, parent: LiveRun) -> None:
        """Or a child that a repair resumes could be cancelled afterwards."""
        while cancelling := self._cancelling.get(parent):
            await cancelling.wait()

    def _note_child(self, task: LiveTask | None, dag_id: str, run_id: str) -> None:
        if task is not None:
            task.facts = task.facts._replace(child=(dag_id, run_id))
            self.transitions().save(task)
            if task.facts.stopped:
                self.abandon(task)

    @command("start_subdag")
    async def start_subdag(self, dag_id: str, parent: list[str], conf: str, afresh: bool) -> str:
        """Each run of the parent has one run of the SubDAG, with its dates. The reply is that run's id.

        If it is there already, `afresh` runs all of it again. Otherwise only what failed is run again.
        """
        live, outer = await self._catalog.known(dag_id), await self._run_cache.find(*parent)
        await self._after_cancels(outer)
        starter = next((task for task in outer.tasks.values() if _runs_subdag(task, dag_id)), None)
        run_id = f"subdag__{outer.run_id.removeprefix('subdag__')}"
        self._run_limits.refuse_deadlock(
            outer, live, Trigger(conf, run_id, outer.logical_date, outer.facts.labels, None)
        )
        async with self._runs.claiming(dag_id, [run_id]) as existing:
            if run_id not in existing:
                interval = outer.interval_start, outer.interval_end
                facts = RunFacts(labels=outer.facts.labels, parent=outer.key, held_above=_held_by(outer))
                self._runs.create(
                    live, run_id, outer.logical_date, conf=conf, interval=interval, facts=facts, schedule=outer.schedule
                )
        if run_id in existing:
            await self._repairs.clear(dag_id, run_id, only_failed=not afresh)
        self._note_child(starter, dag_id, run_id)
        return run_id

    @command("trigger_from_task")
    async def trigger(
        self,
        source: list[Any],
        dag_id: str,
        run_id: str | None,
        logical_date: float | None,
        conf: str,
        reset: bool,
        refuse_paused: bool,
        awaited: bool,
        number: int = 0,
    ) -> list[Any]:
        """`source` is the calling try, and `number` counts the runs that it has triggered before this one.

        The reply is the run's id, and whether the run is that try's own.
        """
        for prepare in self.before_trigger:
            await prepare(dag_id, awaited)
        live = await self._catalog.known(dag_id)
        if refuse_paused and live.paused:
            raise InvalidRequest(f"DAG {dag_id!r} is paused, and the task has fail_when_dag_is_paused. Unpause it.")
        token = await self._token(*source) + (f"_{number}" if number else "")
        parent = await self._run_cache.find(*source[:2])
        run_id = run_id or (_name_for(token, parent) if logical_date is None else _id_for_date(logical_date, parent))
        await self._after_cancels(parent)
        labels = parent.facts.labels
        if awaited:
            self._run_limits.refuse_deadlock(parent, live, Trigger(conf, run_id, logical_date, labels, None))
        new = not await self._exists(dag_id, run_id)
        # Another task may take the id during these reads. The run then has that task's token, or another conf.
        if new:
            try:
                entries = [[conf, run_id]]
                [[_, run_id]] = await self._run_commands.trigger_many(
                    dag_id, entries, logical_date, labels=labels, queues=True, schedule=parent.schedule
                )
            except RunConflict:
                new = False
                if logical_date is not None and not await self._exists(dag_id, run_id):
                    if parent.schedule:
                        # The DAG takes one run for each date, and that one is not this schedule's to reset.
                        raise
                    run_id = await self._run_commands.run_on(dag_id, logical_date) or run_id
        run = await self._run_cache.find(dag_id, run_id)
        if (run.facts.triggered_by or (token if new else None)) != token:
            if not reset:
                return [run_id, False]
            await self._repairs.clear(dag_id, run_id)
        key, held = (parent.key, _held_by(parent)) if awaited else (0, "")
        self.transitions().set_facts(run, run.facts._replace(triggered_by=token, parent=key, held_above=held))
        if awaited and parent.plan.dag is not None and parent.plan.dag.dialect.cancels_triggered_runs:
            self._note_child(parent.find(*source[2:4]), dag_id, run_id)
        for observe in self.on_trigger:
            observe(run, awaited)
        return [run_id, True]

    async def _exists(self, dag_id: str, run_id: str) -> bool:
        return (dag_id, run_id) in self._run_cache.by_id or bool(
            await self.store.runs.find(dag_id, run_id, urgent=True)
        )

    async def _token(self, dag_id: str, run_id: str, task_id: str, map_index: int, try_number: int) -> str:
        """Identifies a try. One that replaces a try which the engine's own stop cut off gets that try's token."""
        key = (await self._run_cache.find(dag_id, run_id)).key
        errors = await self.store.runs.try_errors(key, task_id, map_index)
        while _was_cut_off(errors.get(try_number - 1, "")):
            try_number -= 1
        return hashlib.blake2b(repr((key, task_id, map_index, try_number)).encode(), digest_size=8).hexdigest()


def _held_by(parent: LiveRun) -> str:
    """What stays taken while it waits: keys of limits, and by each DAG's id, a place under `max_active_runs`."""
    return " ".join(dict.fromkeys([*parent.keys_held.split(), parent.dag_id]))


def _runs_subdag(task: LiveTask, dag_id: str) -> bool:
    subdag = task.node.operator.subdag
    return subdag is not None and subdag.dag_id == dag_id and task.attempt is not None


def _name_for(token: str, parent: LiveRun) -> str:
    """Airflow files tell a triggered run by its prefix. The time is one that a repeated try finds again."""
    if parent.schedule or parent.plan.dag is None or not parent.plan.dag.dialect.triggered_runs_look_manual:
        return triggered_run_id(token, parent.schedule)
    return f"manual__{iso(parent.run_after)}__t{token}"


def _id_for_date(logical_date: float, parent: LiveRun) -> str:
    """Many named schedules share a date, and none of them may take another's child for its own."""
    return triggered_run_id(iso(logical_date), parent.schedule) if parent.schedule else f"manual__{iso(logical_date)}"


def _was_cut_off(error: str) -> bool:
    return error == INTERRUPTED or EngineStopped.__name__ in error.partition(":")[0]
