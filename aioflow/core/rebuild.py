"""Derive a run's counters from its records: after a load, a change of code, or a repair."""

from collections.abc import Container
from itertools import groupby
from operator import attrgetter

from aioflow.core.added_tasks import settle_added
from aioflow.core.interrupts import engine_crashed
from aioflow.core.live_run import LiveRun
from aioflow.core.loops import later_iterations, shelve_dropped, unrolled_for
from aioflow.core.mappings import input_length
from aioflow.core.plan import Mapping, Plan, reachable
from aioflow.core.records import MAPPED, LiveTask, MappedTask, MapProgress, adopt
from aioflow.core.repair import reset
from aioflow.core.transitions import Transitions
from aioflow.core.trigger_rules import FAILED, RUN, SUCCESS, UPSTREAM_FAILED
from aioflow.core.undo import gather_undos
from aioflow.core.unrolled import Unrolled
from aioflow.core.verdicts import count, is_done, judge
from aioflow.model.states import FINISHED

_SETTLED = FINISHED | {"", MAPPED}


def rebuild(transitions: Transitions, run: LiveRun, plan: Plan, added: Container[str] = ()) -> None:
    """Fit a run's records to a plan. If the run is live, also judge again whatever is not running, and set it going.

    `added` names the tasks that a deploy has just added.
    """
    live = run.state == "running" and plan.dag is not None and not run.facts.held
    records = run.instances()
    if plan.has_undos or run.facts.undoable:
        gather_undos(run)
    undos = run.undos
    # These were queued, or would have been but for their upstream.
    due = {task for task in (*records, *run.undo_under_way()) if task.ticket or (task.started_at and not task.decided)}
    for task in due:
        if task.ticket:
            transitions.admission.withdraw(task)
    _attach(transitions, run, plan, records, live)
    if live:
        settle_added(transitions, run, added)
    if undos is not None:
        undos.refresh(transitions, live)
    tasks = _count(transitions, run)
    if undos is not None:
        undos.line_up(transitions)
    if live:
        _set_going(transitions, run, tasks, due)
    if run.calls is not None:
        transitions.steps.rebuild(run, live)


def _attach(transitions: Transitions, run: LiveRun, plan: Plan, records: list[LiveTask], live: bool) -> None:
    """Give each record its node in the plan."""
    transitions.mappings.drop_jobs(run)
    plan = run.plan = unrolled_for(run, plan)
    run.forget_inputs()
    run.reruns = run.below_reruns = None
    records += run.detached
    run.tasks, run.detached = {}, ()
    for task in records:
        task.success = task.failed = task.blocked = task.skipped = 0
    for task in [task for task in records if task.index < 0]:
        if (node := plan.nodes.get(task.task_id)) is None:
            _set_aside(transitions, run, [task], live)
            continue
        task = run.tasks[task.task_id] = transitions.as_kind(task, node.mapping is not None, live)
        task.node, task.pending = node, len(node.upstream)
        _take_back(transitions, task, live)
    instances: dict[str, list[LiveTask]] = {}
    for task_id, some in groupby([task for task in records if task.index >= 0], attrgetter("task_id")):
        instances.setdefault(task_id, []).extend(some)
    for mapping in plan.mappings:
        mapped_tasks = run.mapped_tasks(mapping)
        _settle_length(transitions, mapping, mapped_tasks, live)
        for mapped_task in mapped_tasks:
            _attach_instances(transitions, mapped_task, instances.pop(mapped_task.task_id, []), live)
    for unplanned in instances.values():
        _set_aside(transitions, run, unplanned, live)
    if isinstance(plan, Unrolled):
        shelve_dropped(transitions, run, plan)


def _count(transitions: Transitions, run: LiveRun) -> list[LiveTask]:
    plan = run.plan
    run.map_progress, run.leaf_failed, run.unfinished, run.stale = None, False, len(plan.nodes), False
    for mapping in plan.mappings:
        mapped_tasks = [run.task(node) for node in mapping.nodes]
        if mapped_tasks[0].state == MAPPED:
            transitions.mappings.widen(run, mapping, mapped_tasks[0].facts.length or 0)
        elif any(mapped_task.state in FINISHED for mapped_task in mapped_tasks):
            transitions.mappings.add_progress(run, mapping, 0)
    tasks = run.instances()
    for task in tasks:
        if task.state in FINISHED:
            transitions.tally(task)
            for child in task.node.downstream:
                count(transitions.below(task, child), task.state)
    return tasks


def _set_going(transitions: Transitions, run: LiveRun, tasks: list[LiveTask], due: set[LiveTask]) -> None:
    plan = run.plan
    _find_reruns(transitions, run, tasks)
    if run.facts.reason:
        transitions.stop_work(run)
    for task in tasks:
        if task.state == SUCCESS and task.facts.skip:
            transitions.apply_skips(task)
    cut_off = []
    for task in (*tasks, *run.undo_under_way()):
        if task.attempt is None and task.state not in _SETTLED and not task.ticket:
            if task.state == "running":
                cut_off.append(task)
            else:
                _judge_again(transitions, task, task in due)
    for node in plan.roots:
        run.task(node)
    for node in plan.nodes.values():
        # A task that nothing has reached yet cannot be decided, and gets its record when something does.
        if node.task_id in run.tasks or node.setups:
            transitions.review(run.task(node))
    map_progress: dict[Mapping, MapProgress] = run.map_progress or {}
    for progress in map_progress.values():
        if progress.length:
            transitions.mappings.follow_input(progress)
            if not progress.opening:
                transitions.mappings.open(progress)
    # Last, since ending one spreads its state through the run.
    for task in cut_off:
        if task.state == "running":
            engine_crashed(transitions, task)
    transitions.spread(run)


def _judge_again(transitions: Transitions, task: LiveTask, was_due: bool) -> None:
    parked = task.wait is not None and bool(task.started_at)
    if not parked:
        transitions.recall(task)
    if task.state == "up_for_retry" and not was_due:
        transitions.shell.retry_at(task, task.facts.retry_at)
    elif (verdict := judge(task)) == RUN:
        if not parked:
            transitions.requeue(task)
        elif was_due:
            transitions.shell.resume(task)
    elif verdict is not None:
        transitions.end(task, verdict)
    else:
        task.decided = False
        if not task.started_at:
            transitions.record(task, "")


def _find_reruns(transitions: Transitions, run: LiveRun, tasks: list[LiveTask]) -> None:
    """A task may read the result of any task above it, so it waits for a cleared one even past one that has begun."""
    cleared = [task for task in tasks if task.facts.cleared and task.state not in FINISHED]

    def is_through(task: LiveTask) -> bool:
        return task.state in FINISHED or task.attempt is not None

    through = {task.node for task in tasks if is_through(task)} if cleared else set()

    def has_child_through(task: LiveTask) -> bool:
        for child in task.node.downstream:
            if child.mapping is None or child.mapping is not task.node.mapping:
                if child in through:
                    return True
            elif task.index >= 0 and is_through(transitions.below(task, child)):
                return True
        return False

    reruns = [task for task in cleared if not is_done(run, task.node) and has_child_through(task)]
    if reruns:
        below = reachable({task.node for task in reruns}, run.plan.below)
        below |= dict.fromkeys(map(run.plan.nodes.__getitem__, later_iterations(run, below)))
        # Those that wait for another rerun get their turn in the rebuild that follows its end.
        run.below_reruns, run.reruns = below, {task for task in reruns if task.node not in below}


def _settle_length(transitions: Transitions, mapping: Mapping, mapped_tasks: list[MappedTask], live: bool) -> None:
    """Leave the tasks of a mapping either all expanded to one length, or all unexpanded."""
    run, expanded = mapped_tasks[0].run, [mapped_task for mapped_task in mapped_tasks if mapped_task.state == MAPPED]
    if expanded:
        length = max(mapped_task.facts.length or 0 for mapped_task in expanded)
        for mapped_task in mapped_tasks:
            # A task that has joined the group since it expanded.
            if mapped_task.state != MAPPED or mapped_task.facts.length != length:
                mapped_task.state = MAPPED
                mapped_task.facts = mapped_task.facts._replace(length=length, keyed_by_item=True)
                if not run.finished and not run.facts.held:
                    transitions.save(mapped_task)
    elif (
        live
        and not all(mapped_task.state in FINISHED for mapped_task in mapped_tasks)
        and not _has_nothing_to_expand(run, mapping)
    ):
        for mapped_task in mapped_tasks:
            if mapped_task.state in FINISHED:
                # Part of the group was cleared, and may yet expand. The rest keeps its state, in each instance.
                mapped_task.facts = mapped_task.facts._replace(verdict=mapped_task.state)
                mapped_task.state, mapped_task.decided = "", False
                transitions.save(mapped_task)


def _has_nothing_to_expand(run: LiveRun, mapping: Mapping) -> bool:
    return all(run.task(source).state in FINISHED for source in mapping.sources) and not input_length(run, mapping)


def _attach_instances(transitions: Transitions, mapped_task: MappedTask, instances: list[LiveTask], live: bool) -> None:
    length = mapped_task.facts.length or 0 if mapped_task.state == MAPPED else 0
    for task in instances:
        if task.index < length:
            adopt(mapped_task, task)
            mapped_task.records[task.index] = task
            _take_back(transitions, task, live)
    if beyond := [task for task in instances if task.index >= length]:
        _set_aside(transitions, mapped_task.run, beyond, live, unsized=not mapped_task.state)
    # A failed teardown stays in view, since what it was to remove may still be there.
    for task in beyond if live and length and not mapped_task.node.operator.is_teardown else ():
        # It no longer counts, and would look like a failure that the run has overlooked.
        if task.state in (FAILED, UPSTREAM_FAILED):
            reset(transitions, task, "removed", "Its mapping has shrunk, and has no item for it.")


def _take_back(transitions: Transitions, task: LiveTask, live: bool) -> None:
    if live and task.state == "removed":
        # A mapping that had expanded keeps its length, and so its finished instances.
        expanded = isinstance(task, MappedTask) and task.facts.length
        task.state, task.started_at = MAPPED if expanded else "", 0.0
        task.facts = task.facts._replace(first_started_at=0, held_for=0, item="", outdated=False)
        transitions.save(task)
    if not task.state and task.timer is not None:
        transitions.recall(task)
    task.decided = bool(task.state) or task.attempt is not None


def _set_aside(
    transitions: Transitions, run: LiveRun, tasks: list[LiveTask], live: bool, unsized: bool = False
) -> None:
    run.detach(tasks)
    for task in tasks if live else ():
        transitions.recall(task)
        # A finished try is history, and keeps its state. A mapping that is yet to be sized may want the rest.
        if not unsized and task.state not in FINISHED:
            transitions.record(task, "removed")
