"""`run_dag`: starting a call's child run, and ending the call when that has ended."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.loans import Loans
from aioflow.core.records import Step
from aioflow.core.steps import calls_of
from aioflow.engine.runs.child_runs import ChildRuns
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.results import pushed_by, result_task, traceback_in
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.waits.parked import Waits
from aioflow.exceptions import AirflowException, InvalidRequest, RunFailed, StoreDamaged
from aioflow.model.durable.errors import ERROR, encode_error
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.runtime.waits import RUN_DAG, RUN_STATE, Wait, dag_key, run_key
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.support.names import triggered_run_id
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec
from aioflow.model.values.stored_objects import classes_beside
from aioflow.secrets.masking import mask
from aioflow.store.retry import read_with_retry


class Children(Part):
    def __init__(
        self, context: Context, run_cache: RunCache, waits: Waits, child_runs: ChildRuns, loans: Loans
    ) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._waits = waits
        self._child_runs = child_runs
        self._loans = loans
        # The calls whose child is being looked at, each with whether it has changed again meanwhile.
        self._looking: dict[Step, bool] = {}

    def wait_for(self, step: Step, dag_id: str, conf: str, detach: bool) -> Wait:
        """The child's id follows from the call's, so that a crash or a retry finds the same run again."""
        call = step.run.key, step.calls.caller_id, step.number, step.digest
        token = hashlib.blake2b(repr(call).encode(), digest_size=8).hexdigest()
        run_id = step.facts.child[1] if step.facts.child else triggered_run_id(token, step.run.schedule)
        data = json.dumps([dag_id, run_id, conf, detach, self._loans.lenders(step)])
        return _wait(data)

    def look(self, step: Step, wait: Wait) -> None:
        again = step in self._looking
        self._looking[step] = again
        if not again:
            step.run.pin()
            self.background.spawn(self._look(step))

    def lend_again(self, steps: Iterable[Step]) -> None:
        """The children below these calls may have begun under other code, with other lenders."""
        for step in list(steps):
            if step.kind == RUN_DAG and step.facts.child and step.wait is not None:
                self.look(step, step.wait)
            elif (calls := calls_of(step)) is not None:
                self.lend_again(calls.unfinished)

    async def _look(self, step: Step) -> None:
        while (wait := step.wait) is not None:
            self._looking[step] = False
            try:
                await read_with_retry(self._follow, step, wait)
            except StoreDamaged:
                raise
            except AirflowException as error:
                self._end(step, wait, None, error)
            if not self._looking[step]:
                break
        del self._looking[step]
        self.unpin(step.run)

    async def _follow(self, step: Step, wait: Wait) -> None:
        dag_id, run_id, conf, detach, lenders = json.loads(wait.data)
        if not step.facts.child:
            child = await self._child_runs.start_or_resume(step.run, dag_id, run_id, conf)
            if child is None:
                self._change_wait(step, wait, _wait(wait.data, for_code=True))
                return
            step.facts = step.facts._replace(child=(dag_id, run_id), detached=detach)
            self.transitions().save(step)
            self._lend_to(child, lenders)
            if step.wait is not wait:
                self._child_runs.abandon(step)
        self._change_wait(step, wait, _wait(wait.data))
        child = await self._run_cache.find(dag_id, run_id)
        if step.wait is not wait:
            return
        if not child.finished:
            self._lend_to(child, self._loans.lenders(step))
            return
        with self._run_cache.holding(child):
            await self.commits.committed()
            result, failure = await self._result(child)
        # Otherwise a repair has begun it again.
        if child.finished:
            self._end(step, wait, result, failure)

    def _change_wait(self, step: Step, old: Wait, new: Wait) -> None:
        """That brings another look."""
        if step.wait is old and old.key != new.key:
            new.deferred = True
            self.transitions().touch(step.run)
            self._waits.park(step, Outcome("parked", {}, wait=new), 0.0)

    def _lend_to(self, child: LiveRun, lenders: list[str]) -> None:
        if not set(lenders).issubset(child.facts.lenders):
            self.transitions().set_facts(child, child.facts._replace(lenders=lenders))
            steps = child.unfinished_steps()
            for task in (*child.instances(), *child.undo_under_way(), *steps):
                self._loans.queue_again(task)
            if child.plan.dag is not None and not child.facts.held:
                self.lend_again(step for step in steps if step.kind == RUN_DAG)
        if lenders:
            self._child_runs.let_past_backlog(child)

    async def _result(self, child: LiveRun) -> tuple[str | None, RunFailed | None]:
        if child.state == "failed":
            return None, await self._failure(child, f"has failed. {child.facts.reason or child.facts.failure}")
        structure = await self.store.dags.structure_of(child.key, child.dag_id)
        try:
            task_id = result_task(structure)
        except InvalidRequest:
            return None, None
        if await self.store.tasks.has_failed(child.key, task_id):
            return None, await self._failure(child, f"has no result, since its task {task_id!r} did not succeed.")

        async def declared(name: str) -> Mapping[str, Any]:
            return structure.tasks_by_id[name]

        # From the store, since a deploy may have changed the child's DAG after it ended.
        found = await pushed_by(self.store, child.key, child.dag_id, task_id, RETURN_VALUE, None, declared)
        if isinstance(found, list):
            with classes_beside(structure.get("fileloc", "")):
                return codec.encode(list(map(codec.decode_with_classes, found)), note_classes=True), None
        return found, None

    async def _failure(self, child: LiveRun, what: str) -> RunFailed:
        message = mask(f"Run {child.run_id!r} of DAG {child.dag_id!r} {what}".rstrip())
        if (task := await self.store.tasks.first_failure(child.key)) is None:
            return RunFailed(message)
        chunks = await self.store.tasks.log(child.key, task.task_id, task.map_index, task.try_number)
        log = mask("".join(chunk.text for chunk in chunks))
        return RunFailed(message, task.task_id, task.map_index, traceback_in(log, task.error))

    def _end(self, step: Step, wait: Wait, result: str | None, error: BaseException | None) -> None:
        if step.wait is not wait:
            return
        if error is None:
            step.xcom = {RETURN_VALUE: result} if result else None
            self.transitions().finish(step, "success")
        else:
            step.xcom = {ERROR: encode_error(error)}
            self.transitions().finish(step, "failed", summarise(error))


def _wait(data: str, for_code: bool = False) -> Wait:
    dag_id, run_id, *_ = json.loads(data)
    if for_code:
        what = f"the code of DAG {dag_id!r} to be loaded again, which resumes its run {run_id}"
        return Wait(what, RUN_DAG, key=dag_key(dag_id), data=data)
    return Wait(f"run {run_id} of DAG {dag_id!r}", RUN_DAG, key=run_key(dag_id, run_id, RUN_STATE), data=data)
