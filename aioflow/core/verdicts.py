"""Whether one task may run, must wait, or is settled by what lies above it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from aioflow.core.facts import NO_FACTS, TaskFacts
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node
from aioflow.core.records import MAPPED, LiveTask, MappedTask
from aioflow.core.trigger_rules import FAILED, RUN, SKIPPED, SUCCESS, UPSTREAM_FAILED, Rule, all_success, one_success
from aioflow.model.states import FINISHED, TriggerRule


def judge(task: LiveTask) -> str | None:
    """RUN, a final state, or None while it must wait."""
    node, mapped_task = task.node, task.mapped_task
    if (facts := (mapped_task or task).facts) is not NO_FACTS and not task.started_at:
        if facts.skippers and mapped_task is not None and _is_skipped_by_index(task, facts.skippers):
            return SKIPPED
        if facts.verdict:
            return facts.verdict
    if (below_reruns := task.run.below_reruns) is not None and node in below_reruns:
        return None
    if mapped_task is None:
        verdict = node.rule(task.pending, task.success, task.failed, task.blocked, task.skipped)
    else:
        verdict = node.rule(
            task.pending + mapped_task.pending,
            task.success + mapped_task.success,
            task.failed + mapped_task.failed,
            task.blocked + mapped_task.blocked,
            task.skipped + mapped_task.skipped,
        )
    if node.setups:
        if not node.operator.is_teardown:
            by_setups = _judge_setups(task, all_success)
            verdict = verdict if by_setups == RUN else by_setups
        elif verdict == RUN and node.operator.trigger_rule == TriggerRule.ALL_DONE_SETUP_SUCCESS:
            verdict = _judge_setups(task, one_success)
            # What such a setup made is still there.
            if verdict == UPSTREAM_FAILED and any(each.outdated for each in _facts_of(task, node.setups)):
                verdict = RUN
    if node.awaited and verdict == RUN and not all(is_done(task.run, other) for other in node.awaited):
        return None
    if verdict == SKIPPED and task.started_at:
        verdict = RUN if any(each.passed_over for each in _facts_of(task, (*node.upstream, *node.setups))) else verdict
    if (undos := task.run.undos) is not None and verdict == RUN and undos.holds_back(task):
        return None
    return verdict


def count(task: LiveTask, state: str) -> bool:
    """Count one finished upstream instance. False means that no rule could see a difference."""
    task.pending -= 1
    if state == SUCCESS:
        task.success = total = task.success + 1
    elif state == FAILED:
        task.failed = total = task.failed + 1
    elif state == UPSTREAM_FAILED:
        task.blocked = total = task.blocked + 1
    else:
        task.skipped = total = task.skipped + 1
    return total == 1 or not task.pending


def is_done(run: LiveRun, node: Node) -> bool:
    """Whether every instance of a task has finished."""
    task = run.task(node)
    return not task.left if isinstance(task, MappedTask) and task.state == MAPPED else task.state in FINISHED


def states_seen_by(task: LiveTask, node: Node) -> list[str]:
    """The states of another task's instances that bear on this one: in its own mapped group, only its index."""
    other = task.run.task(node)
    if not isinstance(other, MappedTask) or other.state != MAPPED:
        return [other.state]
    if node.mapping is task.node.mapping and task.index >= 0:
        return [task.run.instance(node, task.index).state]
    return [""] if other.left else list(other.final_states())


def _facts_of(task: LiveTask, above: Sequence[Node]) -> Iterator[TaskFacts]:
    """Those of the instances that bear on this task: in its own mapped group, only its index."""
    for node in above:
        if node.mapping is task.node.mapping and task.index >= 0:
            yield task.run.instance(node, task.index).facts
            continue
        other = task.run.task(node)
        yield other.facts
        if isinstance(other, MappedTask):
            yield from (instance.facts for instance in other.unpacked)


def _is_skipped_by_index(task: LiveTask, skippers: Sequence[str]) -> bool:
    above = (task.run.find(task_id, task.index) for task_id in skippers)
    return any(each and each.state == SUCCESS and task.task_id in each.facts.skip for each in above)


def _judge_setups(task: LiveTask, rule: Rule) -> str | None:
    states: Counter[str] = Counter()
    # The last is the likeliest to be unfinished, so a task with many setups seldom looks at them all.
    for setup in reversed(task.node.setups):
        seen = states_seen_by(task, setup)
        if not FINISHED.issuperset(seen):
            return None
        states.update(seen)
    return rule(0, states[SUCCESS], states[FAILED], states[UPSTREAM_FAILED], states[SKIPPED])
