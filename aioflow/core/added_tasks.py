"""Tasks that a deploy adds above work that has already started are passed over, since they would come too late."""

from collections.abc import Container, Iterator

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import BETWEEN_TRIES, MAPPED, LiveTask, MappedTask
from aioflow.core.transitions import Transitions
from aioflow.core.trigger_rules import SKIPPED, SUCCESS
from aioflow.model.states import FINISHED

PASSED_OVER = "A deploy added it when the tasks below it had already started, so it was passed over."


def settle_added(transitions: Transitions, run: LiveRun, added: Container[str]) -> None:
    """Pass over those of the added tasks that come too late, and bring back any that no longer do."""
    earlier = [task for task in run.instances() if task.facts.passed_over]
    new = [
        task
        for node in (run.plan.nodes.values() if added else ())
        if node.operator.task_id in added
        for task in _instances(run, node)
        if not task.state
    ]
    late = {*earlier, *new}
    while late:
        known: dict[tuple[Node, bool], bool] = {}
        if not (in_time := {task for task in late if not _is_late(task, late, known)}):
            break
        late -= in_time
    for task in earlier:
        if task not in late:
            task.facts, task.ended_at, task.decided = task.facts._replace(passed_over=False), 0.0, False
            transitions.record(task, "")
    for task in new:
        if task in late:
            # One that an earlier deploy dropped may still owe an undo, so its other facts stay.
            task.facts, task.ended_at, task.decided = task.facts._replace(passed_over=True), transitions.now, True
            transitions.record(task, SKIPPED, PASSED_OVER)


def _is_late(task: LiveTask, late: set[LiveTask], known: dict[tuple[Node, bool], bool]) -> bool:
    run, node, passed = task.run, task.node, task.facts.passed_over

    def has_begun(other: LiveTask) -> bool:
        if other in late or other.facts.passed_over:
            return other in late
        # One that waits for a retry can still wait for a new task, but does not bring back one that was passed over.
        between_tries = other.state in BETWEEN_TRIES and not passed
        return other.state in FINISHED or (bool(other.started_at) and not between_tries)

    if node.operator.is_teardown and any(setup.state == SUCCESS for setup in _setups(task)):
        # What was set up must be removed, however late.
        return False
    for below in _dependants(task):
        if task.index >= 0 and below.mapping is node.mapping:
            begun = has_begun(run.instance(below, task.index))
        else:
            if (below, passed) not in known:
                known[below, passed] = all(map(has_begun, _instances(run, below)))
            begun = known[below, passed]
        if not begun:
            return False
    return bool(node.downstream)


def _setups(teardown: LiveTask) -> Iterator[LiveTask]:
    for setup in teardown.node.setups:
        if teardown.index >= 0 and setup.mapping is teardown.node.mapping:
            yield teardown.run.instance(setup, teardown.index)
        else:
            yield from _instances(teardown.run, setup)


def _dependants(task: LiveTask) -> Iterator[Node]:
    node = task.node
    for below in (*node.downstream, *node.guards):
        yield below
        if (loop := below.operator.loop_group) is not None and loop is not node.operator.loop_group:
            # Until its last gate has decided, a loop has iterations that have not started.
            yield task.run.plan.named(loop.gate_task_id)[-1]
    if node.operator.is_teardown:
        # It is in time for as long as a setup of its own is still to run.
        yield from node.setups
    if node.mapping is not None and task.index < 0:
        yield from node.mapping.nodes


def _instances(run: LiveRun, node: Node) -> list[LiveTask]:
    mapped_task = run.task(node)
    if isinstance(mapped_task, MappedTask) and mapped_task.state == MAPPED:
        return list(map(mapped_task.instance, range(mapped_task.facts.length or 0)))
    return [mapped_task]
