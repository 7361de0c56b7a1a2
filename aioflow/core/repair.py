"""Clearing tasks and marking their states by hand. The caller rebuilds the run afterwards.

What an abort skipped is told by its time and not by a flag, so that runs which older releases aborted resume too.
"""

from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from operator import attrgetter

from aioflow.core.changed_items import note_items
from aioflow.core.facts import NO_FACTS, TaskFacts
from aioflow.core.live_run import LiveRun
from aioflow.core.loops import later_iterations, note_restarts
from aioflow.core.plan import Mapping, Node, reachable
from aioflow.core.records import BETWEEN_TRIES, MAPPED, LiveTask, MappedTask
from aioflow.core.steps import calls_of
from aioflow.core.transitions import Transitions
from aioflow.core.trigger_rules import FAILED, SKIPPED, SUCCESS, UPSTREAM_FAILED
from aioflow.model.states import FINISHED


def select(
    run: LiveRun,
    task_ids: Collection[str] | None,
    map_index: int | None,
    *,
    downstream: bool = False,
    upstream: bool = False,
    only_failed: bool = False,
    unmade: bool = False,
) -> list[LiveTask]:
    """The records that a repair would touch. Inside a mapped group, an index reaches only the same index.

    With `unmade`, they include the instances that a wide mapping has not yet had room for.
    """
    plan = run.plan
    named = list(plan.nodes.values()) if task_ids is None else [node for name in task_ids for node in plan.named(name)]
    chosen = dict.fromkeys(named)
    if downstream:
        chosen |= reachable(named, plan.below)
    if upstream:
        chosen |= reachable(named, plan.above)
    narrowed = {node.mapping for node in named} if map_index is not None and map_index >= 0 else set()
    tasks: list[LiveTask] = []
    for node in chosen:
        mapped_task = run.task(node)
        if not isinstance(mapped_task, MappedTask) or mapped_task.state != MAPPED:
            tasks.append(mapped_task)
        elif map_index is not None and node.mapping in narrowed:
            tasks += [run.instance(node, map_index)] if map_index < (mapped_task.facts.length or 0) else []
        elif unmade:
            tasks += [mapped_task, *map(mapped_task.instance, range(mapped_task.facts.length or 0))]
        else:
            tasks += [mapped_task, *mapped_task.instances]
    if only_failed:
        return [task for task in tasks if task.state in (FAILED, UPSTREAM_FAILED) or skipped_by_abort(task)]
    return tasks


def all_to_clear(run: LiveRun, selected: list[LiveTask]) -> list[LiveTask]:
    """With all that must run again because these do.

    That is the work that an abort skipped, the setups and teardowns around any of it, and the iterations that a
    cleared gate had decided on.
    """
    if not selected:
        return []
    chosen = [task for task in selected if not skipped_by_abort(task)]
    revived = _aborted_work(run)
    more = [
        *revived,
        *_brackets(run, chosen),
        *_brackets(run, revived, only_closed=True),
        *select(run, later_iterations(run, nodes_of(chosen)), None),
    ]
    return list(dict.fromkeys([*selected, *more])) if more else selected


def skipped_by_abort(task: LiveTask) -> bool:
    facts = task.run.facts
    if task.state != SKIPPED or not facts.reason or task.ended_at < facts.aborted_at:
        return False
    return not (
        task.started_at or task.facts.passed_over or task.facts.marked_at or (task.mapped_task or task).facts.marked_at
    )


def _aborted_work(run: LiveRun) -> list[LiveTask]:
    """What an abort skipped, and what was undone after it."""
    if not run.facts.reason:
        return []
    return [*filter(skipped_by_abort, run.instances()), *(run.undos.undone_work() if run.undos else ())]


def _brackets(run: LiveRun, tasks: list[LiveTask], only_closed: bool = False) -> list[LiveTask]:
    """The setups of this work, and their teardowns: in a mapped group, those of its own index.

    With `only_closed`, a setup whose teardowns have not begun is left alone, since what it made is still there.
    """
    teardowns_of = cache(_teardowns_of)
    setups = {node: [setup for setup in _setups_of(node) if teardowns_of(setup)] for node in nodes_of(tasks)}
    places = dict.fromkeys(
        (setup, task.index if task.index >= 0 and setup.mapping is task.node.mapping else None)
        for task in (tasks if any(setups.values()) else ())
        for setup in setups[task.node]
    )
    found: list[LiveTask] = []
    for setup, index in places:
        bracket = [
            task
            for node in (setup, *teardowns_of(setup))
            for task in (
                [run.instance(node, index)]
                if index is not None and node.mapping is setup.mapping
                else select(run, [node.task_id], None)
            )
        ]
        if not only_closed or any(task.started_at for task in bracket if task.node is not setup):
            found += bracket
    return found


def nodes_of(tasks: Iterable[LiveTask]) -> Collection[Node]:
    return dict.fromkeys(map(attrgetter("node"), tasks))


def _setups_of(node: Node) -> list[Node]:
    setups = [] if node.operator.is_teardown else list(node.setups)
    return [*setups, node] if node.operator.is_setup else setups


def _teardowns_of(setup: Node) -> list[Node]:
    return [child for child in setup.downstream if child.operator.is_teardown]


def clear(transitions: Transitions, run: LiveRun, tasks: list[LiveTask]) -> None:
    """Let tasks run again, with all their retries."""
    note_restarts(transitions, run, nodes_of(task for task in tasks if not skipped_by_abort(task)))
    _resume(transitions, run)
    _reset_all(transitions, run, tasks)


def mark(transitions: Transitions, run: LiveRun, tasks: list[LiveTask], state: str) -> None:
    """Set final states. A success resumes an aborted run, and what the task had blocked gets another chance."""
    nodes = nodes_of(tasks)
    unexpanded = _partly_marked(run, nodes)
    reason = f"Marked as {state} by hand."
    error = reason if state == FAILED else ""
    # Most tasks of a large mark have the same facts, and then share the new ones.
    before = after = None
    for task in tasks:
        if task.state == MAPPED:
            continue
        if task.node.mapping in unexpanded:
            # Ending it now would leave its group nothing to expand, so each instance gets the state as it is made.
            task.facts = task.facts._replace(verdict=state, marked_at=transitions.now)
            transitions.save(task)
            continue
        was_live = bool(task.started_at) and task.state not in FINISHED
        transitions.recall(task)
        if task.state not in FINISHED and not (task.started_at and task.state in BETWEEN_TRIES):
            task.ended_at = transitions.now
        transitions.keep_try(task)
        if after is None or task.facts is not before:
            before = task.facts
            after = before._replace(
                error=error, marked_at=transitions.now, stopped=False, passed_over=False, item="", outdated=False
            )._replace(undone=False)
        task.facts = after
        transitions.record(task, state, reason)
        if was_live:
            transitions.call_back(task, state, error)
    if state == SUCCESS:
        if run.undos is not None:
            run.undos.let_stand(transitions, tasks)
        below = select(run, [node.task_id for node in reachable(nodes, run.plan.below)], None)
        revived = [*_aborted_work(run), *(task for task in below if task.state == UPSTREAM_FAILED)]
        _resume(transitions, run)
        for task in below:
            if task.facts.verdict == UPSTREAM_FAILED:
                _drop_verdict(transitions, task)
        just_marked = set(tasks)
        brackets = [task for task in _brackets(run, revived, only_closed=True) if task not in just_marked]
        _reset_all(transitions, run, list(dict.fromkeys([*revived, *brackets])))
    else:
        _save_mapped_tasks(transitions, run)


def is_marked_already(task: LiveTask, state: str) -> bool:
    """Marking a task that an abort skipped or stopped says that it is to stay so."""
    if task.run.undos is not None and task.run.undos.is_undone(task):
        return False
    return task.state == state and not skipped_by_abort(task) and not task.facts.stopped and not task.facts.outdated


def _resume(transitions: Transitions, run: LiveRun) -> None:
    if run.facts.reason:
        if run.undos is not None:
            run.undos.resume(transitions)
        # So that they run if their code comes back.
        for task in filter(skipped_by_abort, run.detached):
            transitions.record(task, "removed")
        transitions.set_facts(run, run.facts._replace(reason="", aborted_at=0, timed_out=False, stops_teardowns=False))
        for mapped_task in (*run.tasks.values(), *run.detached):
            if mapped_task.facts.verdict == SKIPPED and not mapped_task.facts.marked_at:
                _drop_verdict(transitions, mapped_task)


def _reset_all(transitions: Transitions, run: LiveRun, tasks: list[LiveTask]) -> None:
    transitions.shell.before_clear(run, tasks)
    mapped_tasks = {task.task_id for task in tasks if isinstance(task, MappedTask)}
    whole = [mapping for mapping in run.plan.mappings if all(node.task_id in mapped_tasks for node in mapping.nodes)]
    if fed := {mapping for node in nodes_of(tasks) for mapping in node.feeds}.difference(whole):
        note_items(transitions, run, filter(fed.__contains__, run.plan.mappings), set(tasks))
    # A mapping that was dropped from the code for a time has left its finished instances detached.
    for detached_task in run.detached:
        if detached_task.task_id in mapped_tasks and detached_task.state != "removed":
            reset(transitions, detached_task)
    for task in tasks:
        if task.state != MAPPED:
            reset(transitions, task)
    for mapped_task in dict.fromkeys([task.mapped_task or task for task in tasks]):
        _drop_verdict(transitions, mapped_task)
    for mapping in whole:
        _unmap(transitions, run, mapping)
    _save_mapped_tasks(transitions, run)


def _save_mapped_tasks(transitions: Transitions, run: LiveRun) -> None:
    """A task that joined a mapped group after the run had ended has its record only in memory so far."""
    for mapping in run.plan.mappings:
        for mapped_task in run.mapped_tasks(mapping):
            if mapped_task.state == MAPPED:
                transitions.save(mapped_task)


def reset(transitions: Transitions, task: LiveTask, state: str = "", reason: str = "") -> None:
    if not task.state and not task.decided:
        return
    transitions.recall(task)
    goes_on = task.state != SUCCESS
    if (calls := calls_of(task)) is not None:
        goes_on |= calls.keep
        transitions.steps.cleared(task)
    transitions.keep_try(task)
    task.xcom = task.notes = None
    old = task.facts
    task.facts = _fresh_facts(task.try_number, task.facts.still_running)
    if goes_on and (old.message or old.published):
        task.facts = task.facts._replace(message=old.message, published=old.published)
    if old.owed or old.generation:
        task.facts = task.facts._replace(owed=old.owed, generation=old.generation)
    task.started_at = task.ended_at = 0.0
    transitions.record(task, state, reason)


@lru_cache(64)
def _fresh_facts(tries: int, still_running: bool) -> TaskFacts:
    """Tasks that share their facts have them encoded once."""
    return TaskFacts(cleared=True, free_tries=tries, still_running=still_running) if tries else NO_FACTS


def _partly_marked(run: LiveRun, nodes: Collection[Node]) -> set[Mapping]:
    """The mapped groups that are yet to expand, and of which some task is not among these."""
    return {
        mapping
        for mapping in run.plan.mappings
        if mapping not in (run.map_progress or ()) and not all(node in nodes for node in mapping.nodes)
    }


def _drop_verdict(transitions: Transitions, mapped_task: LiveTask) -> None:
    """What was settled for all of a mapping's instances is judged again."""
    if mapped_task.facts.verdict:
        mapped_task.facts = mapped_task.facts._replace(verdict="", marked_at=0)
        transitions.save(mapped_task)


def _unmap(transitions: Transitions, run: LiveRun, mapping: Mapping) -> None:
    """A mapping that is cleared whole is sized again, since its input may have changed or be about to."""
    for mapped_task in map(run.task, mapping.nodes):
        if mapped_task.state == MAPPED:
            mapped_task.state, mapped_task.facts = "", TaskFacts(cleared=True)
            transitions.save(mapped_task)
