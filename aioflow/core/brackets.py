"""A setup and its teardown bracket some work. Code that has not stopped must not overlap the other side."""

from aioflow.core.records import LiveTask, Step


def is_bracket(task: LiveTask) -> bool:
    return task.node.operator.is_setup or task.node.operator.is_teardown


def must_wait(task: LiveTask, stuck: LiveTask) -> bool:
    # Work comes before its stuck teardown has ended only if somebody has marked its setup.
    return (is_bracket(task) and _encloses(task, stuck)) or (stuck.node.operator.is_teardown and _encloses(stuck, task))


def _encloses(task: LiveTask, other: LiveTask) -> bool:
    """Whether the other task is in the execution of this setup or teardown, or is the execution's other end."""
    while type(other) is Step and (caller := other.calls.caller) is not None:
        other = caller
    node, inner = task.node, other.node
    if task.index >= 0 and inner.mapping is node.mapping and other.index != task.index:
        return False
    setups = {node} if node.operator.is_setup else set(node.setups)
    return inner in node.upstream or inner in setups or not setups.isdisjoint(inner.setups)
