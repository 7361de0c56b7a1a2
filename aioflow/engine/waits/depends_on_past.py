"""`depends_on_past` and `wait_for_downstream`. A blocked task waits on a key, so its run can leave memory."""

from collections.abc import Callable

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import LiveTask
from aioflow.core.trigger_rules import SKIPPED
from aioflow.core.verdicts import judge
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.waits.parked import Waits
from aioflow.model.runtime.waits import Wait, run_key
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration
from aioflow.store.retry import read_with_retry

PAST = "past"
_CLEAR = ("success", "skipped", "removed")


class DependsOnPast(Part):
    def __init__(self, context: Context, catalog: Catalog, run_cache: RunCache, runs: Runs, waits: Waits) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._runs = runs
        self._waits = waits
        self.is_exempt: Callable[[LiveRun], bool] = lambda run: False
        self.core.shell.gate = self.check
        waits.conditions[PAST] = self._look_again
        # The instances of a mapped task share one look at the previous run.
        self._asking: dict[tuple[LiveRun, Node], set[LiveTask]] = {}

    def check(self, task: LiveTask) -> None:
        name = (task.run, task.node)
        if task.run.facts.opens_backfill or self.is_exempt(task.run):
            self._waits.withdraw(task)
            self._release(task)
            return
        if name not in self._asking:
            self._asking[name] = set()
            task.run.pin()
            self.background.spawn(self._look(*name))
        self._asking[name].add(task)

    def _look_again(self, task: LiveTask, wait: Wait) -> bool:
        self.check(task)
        return False

    async def _look(self, run: LiveRun, node: Node) -> None:
        await self.commits.committed()
        tasks = self._asking.pop((run, node))
        wait = await read_with_retry(self._obstacle, run, node)
        for task in sorted(tasks, key=lambda task: task.index):
            old = task.wait
            if old is not None and old.kind != PAST:
                continue
            if not _is_blocked(task) or task.node is not node:
                if old is not None:
                    self._waits.withdraw(task)
            elif wait is None:
                self._waits.withdraw(task)
                self._release(task)
                self.core.spread(run)
            else:
                armed = old is not None and old.key == wait.key and task in (run.sleepers or ())
                self._waits.block(task, Wait(wait.what, PAST, key=wait.key, since=old.since if old else self.now()))
                if not armed:
                    # The previous run may have changed between the read and now.
                    self.check(task)
        self.unpin(run)

    def _release(self, task: LiveTask) -> None:
        transitions = self.transitions()
        if judge(task) == SKIPPED:
            transitions.end(task, SKIPPED)
        else:
            transitions.ready(task)

    async def _obstacle(self, run: LiveRun, node: Node) -> Wait | None:
        operator = node.operator
        dag = operator.dag
        in_sequence = dag.catchup and dag.timetable.can_be_scheduled
        previous = await self.store.runs.preceding(
            run.dag_id, run.logical_date, run.key, "manual" if in_sequence else "", run.schedule
        )
        if previous is None:
            return None
        needed = [node, *node.downstream] if operator.wait_for_downstream else [node]
        present = self._catalog[run.dag_id].plan.on(previous.logical_date).named
        names = [each.task_id for each in needed if present(each.operator.task_id)]
        found = await self.store.history.external_state(run.dag_id, previous.run_id, task_ids=names)
        if found is None or not present(operator.task_id):
            return None
        states = {} if found["state"] in FINISHED else dict.fromkeys(names, "")
        for task_id, _, _ in found["tasks"]:
            states.pop(task_id, None)
        states |= {task_id: state or "" for task_id, _, state in found["tasks"] if state not in _CLEAR}
        if not states:
            return None
        if found["state"] == "queued":
            await self._let_in(previous.key)
        task_id = next(name for name in names if name in states)
        rule = "depends_on_past" if task_id == node.task_id else "wait_for_downstream"
        stands = f"has ended as {states[task_id]}" if states[task_id] in FINISHED else "has not finished"
        what = f"task {task_id!r} of the previous run, {previous.run_id}, which {stands} ({rule})"
        return Wait(what, PAST, key=run_key(run.dag_id, previous.run_id, split_iteration(task_id)[0]))

    async def _let_in(self, key: int) -> None:
        """Later runs may fill `max_active_runs` while they wait for this one, which would then never get its turn."""
        await self._run_cache.load([key])
        if (run := self._run_cache.runs.get(key)) and run.state == "queued":
            live = self._catalog[run.dag_id]
            if live.dag is not None and live.runs.room <= 0:
                self._runs.start_queued(run)


def _is_blocked(task: LiveTask) -> bool:
    waiting = task.decided and not task.state and not task.ticket and task.attempt is None and task.timer is None
    return waiting and task.run.state == "running" and task.run.find(task.task_id, task.index) is task
