"""Undoing a failed run's work, latest first, one at a time.

A success that has an undo notes what it owes in its own facts, which outlast a clearing. When the run's other work has
ended and the run is to fail, it is aborted, so that no deploy adds work and no pause holds it. Each undo is then a task
record of its own, outside the plan, and its success strikes off what was owed. All else here derives from those rows.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count
from math import inf, nextafter
from typing import NamedTuple

from aioflow.core import step_repairs
from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Node, reachable
from aioflow.core.records import LiveTask, MappedTask, Step
from aioflow.core.repair import reset
from aioflow.core.steps import calls_of
from aioflow.core.transitions import Transitions, a_failure
from aioflow.core.trigger_rules import FAILED, SKIPPED, SUCCESS
from aioflow.core.unrolled import Unrolled
from aioflow.core.verdicts import is_done
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import FINISHED
from aioflow.model.support.names import is_undo, split_iteration, undo_id
from aioflow.model.values.large_text import whole


class Owed(NamedTuple):
    """It is stored as a list, so fields are only ever appended."""

    at: float
    """When the work succeeded. No two of a run are equal."""
    key: str
    """The work's idempotency key. A later success under the same key is the same work."""
    result: str
    code: str = ""
    """For a step, the name by which its undo is found."""
    number: int = 0
    """Set once its undo has begun, to tell that from others of the same task."""


def owed_by(task: LiveTask) -> list[Owed]:
    return [Owed(*each) for each in task.facts.owed]


def note_success(transitions: Transitions, task: LiveTask, ti: TaskInstance) -> None:
    """Just before the task ends."""
    run = task.run
    undos = run.undos = run.undos or Undos(run)
    # Otherwise it is a step of a teardown or of an undo, and nothing undoes those.
    if not run.facts.reason and not undos.under_way:
        undos.note(task, ti, transitions.now, task.xcom)
        undos.remember(transitions)


def note_without_code(transitions: Transitions, task: LiveTask, xcom: dict[str, str]) -> None:
    """Another process has done work that has an undo. Its key is worked out once the task has a place in the plan."""
    if not (run := task.run).finished:
        undos = run.undos = run.undos or Undos(run)
        undos.owe(task, "", transitions.now, xcom)
        undos.remember(transitions)
        transitions.save(task)


def note_stop(task: LiveTask) -> None:
    """Its code may yet run to its end, as a thread's does, and the work is then as real as any other."""
    run = task.run
    undos = run.undos = run.undos or Undos(run)
    if undos.current is None and (not run.facts.reason or task.started_at <= run.facts.aborted_at):
        undos.in_doubt.add(task)


def gather_undos(run: LiveRun) -> None:
    """Before a rebuild, which would take the rows of undos for those of tasks that the code has dropped."""
    undos = run.undos = run.undos or Undos(run)
    for task_id in [task_id for task_id in run.detached.by_id if is_undo(task_id)] if run.detached else ():
        [undos.records[task_id]] = run.take_detached(task_id)
    # A rename may have changed their ids, also of those that have just been read.
    undos.records = {undo.task_id: undo for undo in undos.records.values()}


class Undos:
    _current_owner: LiveTask

    def __init__(self, run: LiveRun) -> None:
        self.run = run
        self.records: dict[str, LiveTask] = {}
        self.current: LiveTask | None = None
        """The undo that is under way."""
        self.awaits_attempts = False
        """The next one waits for code that still runs, or for a child run. Whoever sees that end calls `spread`."""
        self.owing: dict[LiveTask, None] = {}
        self.in_doubt: set[LiveTask] = set()
        """Those that have an undo, and whose code has been told to stop and still runs."""
        self.held: dict[LiveTask, None] = {}
        """Teardowns that wait, since an undo may need what they remove."""
        self._unexamined: list[LiveTask] = []
        self._released: set[LiveTask] = set()
        # What is to be undone, the next one last.
        self._due: list[tuple[LiveTask, Owed]] = []
        self._failure: LiveTask | None = None
        self._work_left: list[Node] = []
        self._last_at = 0.0

    @property
    def under_way(self) -> bool:
        return self.current is not None or bool(self._due)

    def note(self, task: LiveTask, ti: TaskInstance, at: float, xcom: dict[str, str] | None) -> None:
        self.owe(task, _key_of(task, ti, at), at, xcom, ti.task.undo_name)

    def owe(self, task: LiveTask, key: str, at: float, xcom: dict[str, str] | None, code: str = "") -> None:
        at = self._last_at = max(at, nextafter(self._last_at, inf))
        # Facts are JSON, with no room for binary data beside the text.
        owed = Owed(at, key, whole((xcom or {}).get(RETURN_VALUE, "")), code)
        earlier = [each for each in owed_by(task) if each.key != key]
        task.facts = task.facts._replace(owed=(*earlier, owed), undo_noted=True)
        self.owing[task] = None

    def code_ended(self, transitions: Transitions, task: LiveTask, ti: TaskInstance) -> None:
        """Of a task that is `in_doubt`. It keeps its state either way."""
        self.in_doubt.remove(task)
        if ti.completed and ti.task.undo_with is not None and not self.run.finished:
            self.note(task, ti, transitions.now, ti.pushed)
            self.remember(transitions)
            transitions.save(task)
            self.run.stale |= bool(self.run.facts.reason)

    def remember(self, transitions: Transitions) -> None:
        """So that the run is looked at for undos even under code that has none."""
        if not self.run.facts.undoable:
            transitions.set_facts(self.run, self.run.facts._replace(undoable=True))

    # A rebuild calls these two, before and after it counts the run's tasks.

    def refresh(self, transitions: Transitions, live: bool) -> None:
        run, tasks = self.run, self.run.instances()
        # Those that succeeded before a deploy gave them an undo.
        unnoted = [task for task in tasks if task.state == SUCCESS and task.node.undo and _ran_unnoted(task)]
        self._last_at = 0.0
        for task in sorted(unnoted, key=lambda task: task.ended_at):
            self.note(task, instance_of(task), task.ended_at, task.xcom)
            if live:
                transitions.save(task)
        for task in [task for task in tasks if task.facts.owed and not all(owed.key for owed in owed_by(task))]:
            keyed = (o._replace(key=o.key or _key_of(task, instance_of(task), o.at)) for o in owed_by(task))
            task.facts = task.facts._replace(owed=list({owed.key: owed for owed in keyed}.values()))
            if live:
                transitions.save(task)
        shelved = chain(*run.plan.shelved.values()) if isinstance(run.plan, Unrolled) else ()
        records = chain(tasks, run.detached, shelved, run.steps())
        self.owing = {task: None for task in records if task.facts.owed and self._may_owe(task)}
        for task in list(self.owing):
            self._settle(transitions, task)
        self._last_at = max((owed.at for _, owed in self._all_owed()), default=0.0)
        if live and self.owing:
            self.remember(transitions)
        if live and run.facts.stops_teardowns:
            self.stop(transitions)
        elif live and not run.facts.reason:
            # It had no place in the plan when the run was repaired.
            for task in [task for task in tasks if task.facts.undone]:
                reset(transitions, task)
                task.decided = False

    def line_up(self, transitions: Transitions) -> None:
        run = self.run
        self.current = self._failure = None
        self.held, self._unexamined, self._released, self._work_left, self._due = {}, [], set(), [], []
        self.awaits_attempts = False
        undoing = run.facts.reason and not run.facts.stops_teardowns and not run.finished
        for owner, owed in sorted(self._all_owed(), key=lambda pair: pair[1].at):
            undo = self._undo_of(owner, owed)
            if undo is None:
                self._due += [(owner, owed)] if undoing else []
            elif undo.state == FAILED:
                self._failure = undo
            elif not undo.state and undo.attempt is None:
                self._due.append((owner, owed))
            else:
                self.current, self._current_owner, undo.decided = undo, owner, True
                if run.plan.dag is not None:
                    undo.node = transitions.shell.undo_node(undo, owner, owed)
        run.unfinished += len(self._due) + (self.current is not None)

    # While the run goes on.

    def holds_back(self, task: LiveTask) -> bool:
        """Asked of a task that its trigger rule lets run."""
        aborted = self.run.facts.reason
        if task is self.current or type(task) is Step:
            return False
        if self.under_way and not aborted:
            return True
        if not task.node.operator.is_teardown or isinstance(task, MappedTask) or task in self._released:
            return False
        if not self.under_way and (task.state or not (self.in_doubt or (self.owing and not aborted))):
            return False
        if task not in self.held:
            self.held[task] = None
            self._unexamined.append(task)
        return True

    def advance(self, transitions: Transitions) -> None:
        """After each change has spread."""
        run, ended = self.run, self.current
        if ended is not None and ended.state in FINISHED:
            self.current, self._failure = None, ended if ended.state == FAILED else self._failure
            self._settle(transitions, self._current_owner)
            # The work that a repair asked for can now begin.
            run.stale |= not run.facts.reason and not self._due
        if self._failure is not None and not run.facts.reason:
            error = self._failure.facts.error.partition("\n")[0]
            self._abort(transitions, f"The undo {self._failure.task_id!r} has failed again: {error}")
        if run.stale or self.current is not None:
            return
        must_end = run.facts.timed_out or run.facts.stops_teardowns
        self.awaits_attempts = bool(self.in_doubt) and run.verdict == FAILED and not must_end
        if self.awaits_attempts:
            return
        if self._due:
            self._start_next(transitions)
            return
        unexamined, self._unexamined = self._unexamined, []
        self._release(transitions, [task for task in unexamined if task in self.held and self._is_needed(task)])
        if run.facts.reason or ((self.held or not run.unfinished) and self._work_has_ended()):
            if run.leaf_failed and self.owing and not run.facts.reason:
                self._abort(transitions, a_failure(run) or "Some of its tasks could not run.")
            else:
                self._release(transitions, list(self.held))

    def stop(self, transitions: Transitions) -> None:
        """Fail those that have begun. The others stay owed."""
        reason = self.run.facts.reason
        for undo in [undo for undo in self.records.values() if undo.state not in FINISHED]:
            transitions.recall(undo)
            undo.facts, undo.ended_at = undo.facts._replace(error=reason), transitions.now
            transitions.record(undo, FAILED, reason)

    # Repairs. The caller rebuilds the run afterwards.

    def is_undone(self, task: LiveTask) -> bool:
        """Whether a task that shows as a success has been undone or is being, in whole or in one of its steps."""
        return task.state == SUCCESS and any(map(_is_undone, _with_steps(task)))

    def undone_work(self) -> list[LiveTask]:
        return list(filter(self.is_undone, self.run.instances()))

    def resume(self, transitions: Transitions) -> None:
        """Failed undos and undone steps run again. The caller clears the `undone_work` that it has found before."""
        self.retry(transitions, [undo for undo in self.records.values() if undo.state == FAILED])
        # The earliest first, which spares the others a search for the calls that followed them.
        for step in sorted(self.run.steps(), key=lambda step: step.order):
            if _is_undone(step):
                step_repairs.clear(transitions, step)

    def can_retry(self, undo: LiveTask) -> bool:
        return undo.state not in (SUCCESS, SKIPPED)

    def retry(self, transitions: Transitions, undos: Iterable[LiveTask]) -> None:
        for undo in undos:
            reset(transitions, undo)

    def mark(self, transitions: Transitions, undos: Iterable[LiveTask], state: str, reason: str) -> None:
        """With `success` the work counts as undone. With `skipped` it stands, and nothing more is owed for it."""
        for undo in undos:
            transitions.recall(undo)
            transitions.keep_try(undo)
            undo.ended_at = undo.ended_at if undo.state in FINISHED else transitions.now
            undo.facts = undo.facts._replace(error=reason if state == FAILED else "", marked_at=transitions.now)
            transitions.record(undo, state, reason)

    def let_stand(self, transitions: Transitions, tasks: Collection[LiveTask]) -> None:
        """These are marked as successes, so their undos are called off. They are owed again if the run fails."""
        for task in [each for marked in tasks for each in _with_steps(marked) if each.facts.owed or each.facts.undone]:
            begun = filter(None, (self._undo_of(task, owed) for owed in owed_by(task)))
            self.mark(transitions, begun, SKIPPED, "Its task was marked as success by hand.")
            task.facts = task.facts._replace(owed=[owed._replace(number=0) for owed in owed_by(task)], undone=False)
            transitions.save(task)

    def _undo_of(self, owner: LiveTask, owed: Owed) -> LiveTask | None:
        return self.records.get(undo_id(owner.task_id, owner.index, owed.number)) if owed.number else None

    def _all_owed(self) -> Iterator[tuple[LiveTask, Owed]]:
        return ((task, owed) for task in self.owing for owed in owed_by(task))

    def _may_owe(self, task: LiveTask) -> bool:
        """Code that has the task and no undo for it has withdrawn that, unless it has begun."""
        dag = self.run.plan.dag if type(task) is not Step else None
        declared = dag and dag.task_dict.get(split_iteration(task.task_id)[0])
        return not declared or declared.undo_with is not None or any(owed.number for owed in owed_by(task))

    def _settle(self, transitions: Transitions, owner: LiveTask) -> None:
        for owed in owed_by(owner):
            if (undo := self._undo_of(owner, owed)) is None or self.can_retry(undo):
                continue
            facts = owner.facts._replace(owed=[each for each in owed_by(owner) if each != owed])
            if undo.state == SUCCESS:
                facts = facts._replace(generation=facts.generation + 1, undone=owner.state == SUCCESS)
            owner.facts = facts
            transitions.save(owner)
        if not owner.facts.owed:
            self.owing.pop(owner, None)

    def _start_next(self, transitions: Transitions) -> None:
        run = self.run
        # A run that has timed out must end, so it does not wait for code that has been given up on.
        tasks = (*run.records(), *run.steps()) if run.attempts and run.facts.timed_out else ()
        given_up = sum(task.facts.still_running for task in tasks)
        self.awaits_attempts = run.attempts > given_up or run.awaits_children
        if self.awaits_attempts:
            return
        owner, owed = self._due.pop()
        number, self._current_owner = owed.number, owner
        if not number:
            taken = {each.number for each in owed_by(owner)}
            number = next(number for number in count(1) if number not in taken)
            begun = [each._replace(number=number) if each == owed else each for each in owed_by(owner)]
            owner.facts = owner.facts._replace(owed=begun)
            transitions.save(owner)
        name = undo_id(owner.task_id, owner.index, number)
        undo = self.current = self.records.setdefault(name, LiveTask(run, name))
        if undo.state:
            # It has undone an earlier run of the same task.
            transitions.steps.cleared(undo, drop=True)
            reset(transitions, undo)
        undo.node, undo.decided = transitions.shell.undo_node(undo, owner, owed), True
        transitions.save(undo)
        transitions.ready(undo)

    def _abort(self, transitions: Transitions, reason: str) -> None:
        transitions.abort(self.run, reason)
        self.run.stale = True

    def _release(self, transitions: Transitions, teardowns: list[LiveTask]) -> None:
        for teardown in teardowns:
            del self.held[teardown]
            self._released.add(teardown)
            transitions.review(teardown)

    def _is_needed(self, teardown: LiveTask) -> bool:
        """Whether other work waits for it, so that the run's outcome cannot be known first."""
        run = self.run

        def waiting_below(node: Node) -> list[Node]:
            # Work waits for a cleared task even past those that have finished.
            return [below for below in (*node.downstream, *node.guards) if run.reruns or not is_done(run, below)]

        below = reachable([teardown.node], waiting_below)
        return any(not node.operator.is_teardown and not is_done(run, node) for node in below)

    def _work_has_ended(self) -> bool:
        run, left = self.run, self._work_left
        while left and is_done(run, left[-1]):
            left.pop()
        if not left:
            # A loop may have added tasks since the last look.
            left += [n for n in run.plan.nodes.values() if not n.operator.is_teardown and not is_done(run, n)]
        return not left


def _key_of(task: LiveTask, ti: TaskInstance, at: float) -> str:
    try:
        return ti.idempotency_key
    except Exception:
        # The item that it ran on can no longer be read.
        return f"{task.run.dag_id} {task.run.run_id} {task.task_id} {task.index} {at}"


def _is_undone(task: LiveTask) -> bool:
    return task.state == SUCCESS and (task.facts.undone or any(owed.number for owed in owed_by(task)))


def _with_steps(task: LiveTask) -> list[LiveTask]:
    found = [task]
    for each in found:
        if (calls := calls_of(each)) is not None:
            found += calls.steps.values()
    return found


def _ran_unnoted(task: LiveTask) -> bool:
    facts = task.facts
    return bool(task.try_number) and not (facts.undo_noted or facts.marked_at)


def instance_of(task: LiveTask) -> TaskInstance:
    ti = TaskInstance(task.node.operator, task.run, None, task.index, task.try_number, 0.0)  # type: ignore[arg-type]
    ti.keyed_by_item, ti.generation = (task.mapped_task or task).facts.keyed_by_item, task.facts.generation
    return ti
