"""Clearing and marking steps. Their callers run again, and replay all else.

A task of the graph that has ended above one of them is left for the repair to clear, with its record kept.
"""

from aioflow.core import repair
from aioflow.core.records import LOOSE, Calls, Step
from aioflow.core.transitions import Transitions
from aioflow.core.trigger_rules import FAILED, SUCCESS
from aioflow.model.states import FINISHED


def clear(transitions: Transitions, step: Step, downstream: bool = False) -> None:
    """With `downstream`, the calls that followed its answer are dropped."""
    steps = transitions.steps
    later = steps.following(step.calls, step.order) if downstream and step.order else []
    steps.reopen([step])
    for each in later:
        steps.drop(each)
    repair.reset(transitions, step)
    _run_again(transitions, step.calls)


def mark(transitions: Transitions, step: Step, state: str) -> None:
    """A success gives a caller that has failed another chance."""
    steps, reason = transitions.steps, f"Marked as {state} by hand."
    error = reason if state == FAILED else ""
    if step in step.calls.unfinished:
        if step.facts.child:
            transitions.shell.abandon_child(step)
        transitions.end(step, state, error)
        step.facts = step.facts._replace(error=error, marked_at=transitions.now, stands=True)
        return
    steps.reopen([step])
    transitions.keep_try(step)
    step.xcom, step.seen = None, LOOSE
    step.facts = step.facts._replace(error=error, marked_at=transitions.now, stands=True)
    transitions.record(step, state, reason)
    caller = step.calls.caller
    if (caller is not None and caller.state not in FINISHED) or (state == SUCCESS and has_failed_caller(step)):
        _run_again(transitions, step.calls)


def has_failed_caller(step: Step) -> bool:
    caller = step.calls.caller
    return caller is not None and caller.state == FAILED


def _run_again(transitions: Transitions, calls: Calls) -> None:
    caller = calls.caller
    if caller is None:
        return
    if caller.state not in FINISHED:
        if calls.listener is not None:
            calls.listener.restart()
        else:
            transitions.shell.wake_caller(calls)
        return
    calls.keep = True
    if type(caller) is Step:
        clear(transitions, caller)
