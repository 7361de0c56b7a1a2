"""Loops in a run: a gate adds the next iteration, and the rows say how many there are."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node, Plan
from aioflow.core.records import MAPPED, LiveTask, MappedTask
from aioflow.core.trigger_rules import SUCCESS
from aioflow.core.unrolled import Unrolled, is_gate
from aioflow.core.verdicts import count, is_done
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration

if TYPE_CHECKING:
    from aioflow.core.transitions import Transitions
    from aioflow.model.loop import LoopTaskGroup


def go_round(transitions: "Transitions", gate: LiveTask) -> None:
    """Start the iteration after a gate's, unless it is there already. Nothing has heard of the gate's end yet."""
    run, plan, loop = gate.run, gate.run.plan, gate.node.operator.loop_group
    # New code may have dropped the loop while its gate ran.
    if loop is None or not isinstance(plan, Unrolled) or plan.lengths.get(loop) != gate.node.operator.loop_iteration:
        return
    tasks = [_record_for(transitions, run, plan, node) for node in plan.extend(loop)]
    run.unfinished += len(tasks)
    # This row tells readers of the store that the loop goes on, even while none of its tasks has a state.
    transitions.save(next(task for task in tasks if is_gate(task.node)))
    for task in [task for task in tasks if _catch_up(plan, task)]:
        transitions.skip(task)
    for task in tasks:
        transitions.review(task)


def unrolled_for(run: LiveRun, plan: Plan) -> Plan:
    """The plan with as many iterations as the run's records show. Those of dropped ones are detached again."""
    if isinstance(run.plan, Unrolled):
        run.detach(task for shelf in run.plan.shelved.values() for task in shelf)
    if not isinstance(plan, Unrolled):
        return plan
    lengths: dict[LoopTaskGroup, int] = {}
    for task in (*run.tasks.values(), *run.detached):
        loop, index = _place(plan, task)
        if loop is not None and task.state not in ("", "removed"):
            lengths[loop] = max(lengths.get(loop, 1), index + (task.state == SUCCESS and task.facts.again))
    return Unrolled(plan.declared, lengths)


def shelve_dropped(transitions: "Transitions", run: LiveRun, plan: Unrolled) -> None:
    """Move the detached records of dropped iterations aside, to be used again if the loop gets that far."""
    detached = []
    for task in run.detached:
        if task.task_id in plan.nodes or _place(plan, task)[0] is None:
            detached.append(task)
            continue
        plan.shelved.setdefault(task.task_id, []).append(task)
        if task.state != "removed" and not run.facts.held:
            transitions.record(task, "removed")
    run.detached = ()
    run.detach(detached)


def later_iterations(run: LiveRun, nodes: Iterable[Node]) -> list[str]:
    """The tasks that are there only because of what the gates among these decided."""
    cuts = _first_gates(nodes)
    return [
        node.task_id
        for node in (run.plan.nodes.values() if cuts else ())
        if (loop := node.operator.loop_group) in cuts and node.operator.loop_iteration > cuts[loop]
    ]


def note_restarts(transitions: "Transitions", run: LiveRun, cleared: Iterable[Node]) -> None:
    """What follows a cleared gate is a fresh pass through its loop, as its tasks can read in `loop`."""
    for loop, index in _first_gates(cleared).items():
        restarts, name = run.facts.loop_restarts, str(loop.group_id)
        restarts = {**restarts, name: [*restarts.get(name, ()), index + 1]}
        transitions.set_facts(run, run.facts._replace(loop_restarts=restarts))


def _first_gates(nodes: Iterable[Node]) -> "dict[LoopTaskGroup, int]":
    first: dict[LoopTaskGroup, int] = {}
    for node in nodes:
        operator = node.operator
        if (loop := operator.loop_group) is not None and is_gate(node):
            first[loop] = min(first.get(loop, operator.loop_iteration), operator.loop_iteration)
    return first


def _place(plan: Unrolled, task: LiveTask) -> "tuple[LoopTaskGroup | None, int]":
    task_id, index = split_iteration(task.task_id)
    node = plan.declared.nodes.get(task_id) if index else None
    return (None if node is None else node.operator.loop_group), index


def _record_for(transitions: "Transitions", run: LiveRun, plan: Unrolled, node: Node) -> LiveTask:
    shelf = plan.shelved.pop(node.task_id, ())
    for old in shelf:
        if old.index < 0:
            task = run.tasks[node.task_id] = transitions.as_kind(old, node.mapping is not None, live=True)
            task.node, task.pending, task.state, task.decided = node, len(node.upstream), "", False
            transitions.save(task)
    if shelf:
        run.detach(old for old in shelf if old.index >= 0)
    return run.task(node)


def _catch_up(plan: Unrolled, task: LiveTask) -> bool:
    """Count what has ended outside the loop before this iteration began. True if any of that skips the task."""
    run, operator, skipped = task.run, task.node.operator, False
    for parent in task.node.upstream:
        if parent.operator.loop_group is operator.loop_group:
            continue
        above = run.task(parent)
        states, skips = plan.outcomes.get(parent) or _outcome(above)
        if is_done(run, parent):
            plan.outcomes[parent] = states, skips
        unfinished = above.left if isinstance(above, MappedTask) and above.state == MAPPED else not states
        # No rule tells one instance in a state from many.
        task.pending += unfinished + len(states) - 1
        for state in states:
            count(task, state)
        skipped |= operator.task_id in skips
    return skipped


def _outcome(task: LiveTask) -> tuple[set[str], set[str]]:
    expanded = isinstance(task, MappedTask) and task.state == MAPPED
    instances = task.unpacked if isinstance(task, MappedTask) and expanded else [task]
    states = {each.state for each in instances if each.state in FINISHED}
    if isinstance(task, MappedTask) and task.packed:
        states.add(SUCCESS)
    if task.node.mapping is not None and len(task.node.mapping.nodes) > 1:
        # In a mapped group, a task skips only instances of its own index.
        return states, set()
    return states, {name for each in instances if each.state == SUCCESS for name in each.facts.skip}
