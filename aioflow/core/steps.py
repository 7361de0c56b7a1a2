"""The records of durable calls: what a replay is held to, and what the end or repair of a caller does to them.

A call that was cancelled, or that followed a failure which is to be retried, is loose: a replay may leave it out. If it
is made again, it keeps its row and its idempotency key.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from aioflow.core.graphs import renamed
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import LOOSE, PARKED, Calls, LiveTask, Step
from aioflow.core.trigger_rules import FAILED, SKIPPED, SUCCESS, always
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.waits import RECEIVE
from aioflow.model.states import FINISHED
from aioflow.model.support.names import caller_id, split_step

if TYPE_CHECKING:
    from aioflow.core.transitions import Transitions

CANCELLED = "Its caller no longer waits for it."


def _blank() -> Node:
    operator = object.__new__(BaseOperator)
    operator.task_id = ""
    no_slots: Any = None
    node = Node(operator, no_slots)
    node.rule = always
    return node


NO_CODE = _blank()
"""The node of a call that runs no code, and of a step whose caller has not called it since its run was loaded."""


def calls_named(run: LiveRun, caller: str) -> Calls:
    if run.calls is None:
        run.calls = {}
    if (calls := run.calls.get(caller)) is None:
        calls = run.calls[caller] = Calls(run, caller)
    return calls


def calls_of(task: LiveTask) -> Calls | None:
    calls = task.run.calls
    return calls.get(task.task_id if task.index < 0 else caller_id(task.task_id, task.index)) if calls else None


def restore_step(run: LiveRun, step_id: str, state: str, record: str) -> Step:
    """`record` is the call's kind, digest, `seen`, `order` and `joined`, as the store has them."""
    caller, name, number = split_step(step_id)
    kind, digest, seen, order, joined = record.split()
    step = Step(calls_named(run, caller), step_id, NO_CODE, kind, name, number, digest)
    step.seen, step.order, step.joined, step.state = int(seen), int(order), joined == "1", state
    calls = step.calls
    calls.steps[number] = step
    if number > calls.last_number:
        calls.last_number = number
    if step.order > calls.last_order:
        calls.last_order = step.order
    if state not in FINISHED and (state or step.seen != LOOSE):
        calls.unfinished[step] = None
    return step


def regroup(run: LiveRun, renames: Mapping[str, str]) -> None:
    """After a rename, which has changed the ids of callers."""
    every = list((run.calls or {}).values())
    for calls in every:
        calls.caller_id = renamed(calls.caller_id, renames)
    run.calls = {calls.caller_id: calls for calls in every}


class Steps:
    def __init__(self, transitions: "Transitions") -> None:
        self._transitions = transitions

    def bind(self, step: Step, seen: int) -> None:
        """Hold replays to a call that is new or loose. One that has an answer gives that again."""
        step.seen, step.calls.steps[step.number] = seen, step
        # A new one has a row once it starts, or really has to wait.
        if step.try_number or step.state:
            self._transitions.save(step)
        if step.state in FINISHED:
            self._answer(step)
        else:
            step.calls.unfinished[step] = None

    def ended(self, task: LiveTask) -> bool:
        """True if it is a step, whose end concerns only its caller."""
        self.try_ended(task)
        if type(task) is not Step:
            return False
        task.calls.unfinished.pop(task, None)
        task.wanted = False
        if task.kind == RECEIVE:
            self._transitions.shell.receive_ended(task)
        if task.seen != LOOSE:
            self._answer(task)
        return True

    def try_ended(self, task: LiveTask) -> None:
        if (calls := calls_of(task)) is not None:
            self.close(calls)
            if task.facts.first_request and task.state != SUCCESS:
                # Another try asks afresh, and may go another way on the answer.
                self._loosen_all(calls)

    def lacks_code(self, task: LiveTask) -> bool:
        """If it does, its caller is asked for it."""
        if type(task) is not Step or task.node is not NO_CODE:
            return False
        self.want(task)
        return True

    def _answer(self, step: Step) -> None:
        calls = step.calls
        step.order = calls.last_order = calls.last_order + 1
        step.joined = False
        if calls.listener is not None:
            calls.listener.answered(step)
        else:
            self._transitions.shell.wake_caller(calls)

    def answer_again(self, step: Step) -> None:
        """Its answer, which the caller has yet to get, moves behind all others."""
        if step.order:
            self._answer(step)
            self._transitions.save(step)

    def want(self, step: Step) -> None:
        """It can go on only once its caller has come to this call again."""
        step.wanted = True
        if step.calls.listener is not None:
            step.calls.listener.wanted(step)
        else:
            self._transitions.shell.wake_caller(step.calls)

    def cancel(self, step: Step, reason: str = CANCELLED) -> None:
        """Its caller never got an answer, and gets none unless it makes the call again."""
        transitions = self._transitions
        self._loosen(step)
        if step.state in FINISHED:
            return
        if not step.state and not step.try_number:
            step.state, step.calls.steps[step.number] = SKIPPED, step
        if step.facts.child:
            transitions.shell.abandon_child(step)
        transitions.end(step, SKIPPED, reason)

    def close(self, calls: Calls) -> None:
        """The caller's try is over. If it is tried again, so is each failure that it had not gone on from."""
        for step in list(calls.unfinished):
            self.cancel(step)
        if failed := [step for step in calls.steps.values() if step.state == FAILED and step.order]:
            last_seen = max(step.seen for step in calls.steps.values())
            self.reopen([step for step in failed if step.order > last_seen])

    def reopen(self, steps: list[Step]) -> None:
        """These calls of one caller may get other answers, so nothing that followed from theirs need happen again."""
        if not steps:
            return
        if orders := [step.order for step in steps if step.order]:
            for later in self.following(steps[0].calls, min(orders)):
                self.cancel(later)
        for step in steps:
            self.cancel(step)

    @staticmethod
    def following(calls: Calls, order: int) -> list[Step]:
        """The calls that were made after the caller got that answer."""
        return [step for step in calls.steps.values() if step.seen >= order]

    def _loosen(self, step: Step) -> None:
        if step.seen != LOOSE:
            step.seen, step.order = LOOSE, 0
            self._transitions.save(step)

    def adopt(self, run: LiveRun) -> None:
        """New code need not make the calls that the old code made. Those that it does make keep their answers."""
        for calls in (run.calls or {}).values():
            caller = calls.caller
            if calls.listener is None and caller is not None and caller.state != SUCCESS:
                self._loosen_all(calls)

    def _loosen_all(self, calls: Calls) -> None:
        for step in calls.steps.values():
            if step.state != SUCCESS and step.order:
                # The code went on from this failure, which therefore stands.
                step.facts = step.facts._replace(stands=True)
            self._loosen(step)

    def cleared(self, task: LiveTask, drop: bool = False) -> None:
        """A caller that had succeeded starts afresh. Any other goes on from its record, unless that is to `drop`."""
        if (calls := calls_of(task)) is None:
            return
        keep, calls.keep = calls.keep, False
        self.try_ended(task)
        if drop or (task.state == SUCCESS and not keep):
            for step in calls.steps.values():
                self.drop(step)

    def drop(self, step: Step) -> None:
        if step.state != "removed":
            self.cancel(step)
            self.cleared(step, drop=True)
            self._transitions.keep_try(step)
            step.xcom = None
            self._transitions.record(step, "removed")

    def run_ended(self, run: LiveRun) -> None:
        for calls in (run.calls or {}).values():
            for step in list(calls.unfinished):
                self.cancel(step)

    def rebuild(self, run: LiveRun, live: bool) -> None:
        """Set going the unfinished calls of a run that has been loaded, repaired or released."""
        transitions = self._transitions
        for calls in list((run.calls or {}).values()):
            if not calls.unfinished:
                continue
            if (caller := calls.caller) is None or caller.state in FINISHED:
                self.close(calls)
            for step in list(calls.unfinished):
                if not live:
                    if step.ticket:
                        transitions.admission.withdraw(step)
                elif step.attempt is None and not step.ticket and step.state not in PARKED:
                    self._set_going(step)

    def _set_going(self, step: Step) -> None:
        transitions = self._transitions
        if step.state == "running":
            # What follows a crash depends on the step's own settings.
            self.want(step)
            return
        transitions.recall(step)
        if step.state == "up_for_retry":
            transitions.shell.retry_at(step, step.facts.retry_at)
        else:
            transitions.requeue(step)
