"""What follows when the store refuses a row: it is left out, its owner fails, and the rest of the commit goes on.

Values are checked where they enter, so this is for what only the database can judge, such as an index's size limit.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from aioflow.core.facts import TaskFacts
from aioflow.core.live_run import LiveRun
from aioflow.core.rebuild import rebuild
from aioflow.core.records import MAPPED, LiveTask
from aioflow.engine.runs.commits import Draft, Receipt
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.log import log
from aioflow.exceptions import UnstorableValue
from aioflow.secrets.masking import mask
from aioflow.store.database import Refusal, Row, Step, Upsert
from aioflow.store.queries.events import STATE
from aioflow.store.retry import read_with_retry
from aioflow.store.rows import RunRow
from aioflow.store.schema import LARGE_XCOMS, RUNS, TASKS


class RejectedRows(Part):
    def __init__(
        self,
        context: Context,
        run_cache: RunCache,
        runs: Runs,
        revoke_success: Callable[[LiveRun, LiveTask | None], None],
    ) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._runs = runs
        self._revoke_success = revoke_success
        self.commits.on_refusal = self._set_aside

    async def _set_aside(self, draft: Draft, refusals: list[Refusal]) -> None:
        """Take the rows out of the draft, and fail their owners in memory. That must join the same commit."""
        reasons = {id(step.rows[0]): mask(str(error)) for step, error in refusals}
        # A run whose first row is refused leaves no trace. One that is stored already can only fail.
        never_stored = {
            key: reasons[id(row)]
            for row in [step.rows[0] for step, _ in refusals if _is_of(step, RUNS)]
            if not await read_with_retry(self.store.runs.exists, key := RunRow._make(row).key)
        }
        commits, in_memory = self.commits, self._run_cache.runs
        commits.never_stored = {run: reason for run, reason in commits.never_stored.items() if run.key in in_memory}
        commits.never_stored |= {in_memory[key]: reason for key, reason in never_stored.items() if key in in_memory}
        refused = {_mark_of(step): reasons[id(step.rows[0])] for step, _ in refusals}
        # Commands that have come since may have repeated the trigger of such a run.
        _tell([*draft.batch.receipts, *commits.batch.receipts], commits.never_stored)
        commanded = _tell(draft.batch.receipts, refused)
        for step, _ in refusals:
            [row] = step.rows
            reason, run = reasons[id(row)], in_memory.get(_run_key(step, row) or 0)
            names = {} if run is None else {"dag_id": run.dag_id, "run_id": run.run_id}
            where = step.table.name if isinstance(step, Upsert) else step.sql
            log(logging.ERROR, "a row is left out of its commit", **names, where=where, reason=reason)
            if run is not None and _mark_of(step) not in commanded:
                # The key of both tables is the run, the task id and the index.
                task = run.find(row[1], row[2]) if _is_of(step, TASKS, LARGE_XCOMS) else None
                self._fail(draft, run, task, reason)
        for key in never_stored.keys() & in_memory.keys():
            run = in_memory[key]
            draft.events = [event for event in draft.events if event[:2] != (run.dag_id, run.run_id)]
        draft.steps = [
            step._replace(rows=kept)
            for step in draft.steps
            if (
                kept := [row for row in step.rows if id(row) not in reasons and _run_key(step, row) not in never_stored]
            )
        ]

    def _fail(self, draft: Draft, run: LiveRun, task: LiveTask | None, reason: str) -> None:
        transitions = self.transitions()
        untrue: list[tuple[str | None, int]] = [(None, -1)]
        if task is not None and task.state != MAPPED and run.plan.dag is not None and not task.facts.refused:
            untrue.append((task.task_id, task.index))
            if task.state != "failed" and "failed" in task.node.callback_states:
                transitions.changes.callbacks.append((run, task, "failed", task.try_number, reason))
            transitions.recall(task)
            task.xcom = task.notes = None
            task.facts = TaskFacts(error=reason, refused=True, generation=task.facts.generation)
            task.ended_at = transitions.now
            transitions.record(task, "failed", reason)
            rebuild(transitions, run, run.plan)
        self._runs.fail(run, reason)
        # Nobody has heard of these successes yet, and nobody must.
        gone = {(run.dag_id, run.run_id, *instance) for instance in untrue}
        draft.events = [event for event in draft.events if event[STATE] != "success" or event[:4] not in gone]
        self._revoke_success(run, task)


def _tell(receipts: list[Receipt], reasons: Mapping[Any, str]) -> set[Hashable]:
    """Fail the commands that made these, and take back their changes, the latest first. Gives those that had one."""
    found = set()
    for receipt in reversed(receipts):
        for made, undo in reversed(receipt.made):
            if made in reasons:
                receipt.refuse(UnstorableValue(reasons[made]))
                found.add(made)
                if undo is not None:
                    undo()
    return found


def _mark_of(step: Step) -> Hashable:
    """What stands for a step's only row in a receipt."""
    [row] = step.rows
    return (step.table.name, tuple(row[: len(step.table.key)])) if isinstance(step, Upsert) else id(row)


def _is_of(step: Step, *tables: object) -> bool:
    return isinstance(step, Upsert) and step.table in tables


def _run_key(step: Step, row: Row) -> int | None:
    belongs = isinstance(step, Upsert) and (step.table is RUNS or step.table.key[0] == "run")
    return int(row[0]) if belongs else None
