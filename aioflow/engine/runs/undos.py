"""Finds the code of each undo, and repairs undos by their own ids. `core/undo.py` says when they run."""

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import LiveTask, Step
from aioflow.core.transitions import Transitions
from aioflow.core.undo import Owed
from aioflow.engine.runs.limits import Limits
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.support.names import is_undo, split_caller, split_iteration
from aioflow.model.support.tracebacks import summarise
from aioflow.model.undo import names as undo_names
from aioflow.model.undo.operators import as_task, failing_undo, undo_operator


class UndoCode(Part):
    def __init__(self, context: Context, limits: Limits) -> None:
        super().__init__(context)
        self._limits = limits
        self.core.shell.undo_node = self._node

    def _node(self, undo: LiveTask, owner: LiveTask | None = None, owed: Owed | None = None) -> Node:
        """Without an owner the undo has ended, and only its callbacks are wanted."""
        dag = undo.run.plan.dag
        assert dag is not None
        if type(owner) is Step and owed is not None:
            name, code, untrusted = owner.name, undo_names.find(dag, owed.code), True
        else:
            name = split_iteration(split_caller(undo.task_id.rpartition(":")[0])[0])[0]
            declared = dag.task_dict.get(name)
            code, untrusted = declared and declared.undo_with, bool(declared and declared.xcom_from_outside)
        code = code or failing_undo(
            f"The code no longer has an undo for {name!r}. Restore it and clear this task, or undo the work "
            "yourself and mark this task as success."
        )
        try:
            operator = undo_operator(as_task(code), dag, owed.result if owed else "", untrusted)
        except Exception as error:
            operator = undo_operator(failing_undo(f"The undo cannot be made: {summarise(error)}"), dag)
        # All the undos of one task share its caps, and declare its limits once.
        operator.task_id = f"{name}:undo"
        slot_requests = self.admission.slot_requests_of(operator)
        self._limits.declare_step(operator)
        operator.task_id, operator.undoes = undo.task_id, owed.key if owed else ""
        return Node(operator, slot_requests)


def named_undos(run: LiveRun, task_ids: list[str] | None) -> list[LiveTask]:
    """The undos that a repair names, if it names any."""
    if not any(map(is_undo, task_ids or ())):
        return []
    records = run.undos.records if run.undos else {}
    for task_id in task_ids or ():
        if not is_undo(task_id):
            raise InvalidRequest("A repair names either undos or other tasks. Make a call for each.")
        if task_id not in records:
            raise AirflowNotFoundException(
                f"Run {run.run_id!r} has no undo {task_id!r}. {suggest(task_id, list(records))}"
            )
    return [records[task_id] for task_id in dict.fromkeys(task_ids or ())]


def repair_undos(transitions: Transitions, run: LiveRun, undos: list[LiveTask], state: str, dry_run: bool) -> None:
    """Mark them, or with no state, clear them. An aborted run stays so, and runs no other work again."""
    assert run.undos is not None
    for undo in undos:
        if not run.undos.can_retry(undo):
            raise InvalidRequest(
                f"The undo {undo.task_id!r} has ended as {undo.state}, so nothing is left for it to undo. "
                "To do the work again, clear the task itself."
            )
    if dry_run:
        return
    if state:
        run.undos.mark(transitions, undos, state, f"Marked as {state} by hand.")
    else:
        transitions.set_facts(run, run.facts._replace(stops_teardowns=False))
        run.undos.retry(transitions, undos)
