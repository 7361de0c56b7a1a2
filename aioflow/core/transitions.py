"""How a run moves: each change to a task costs its own edges, and nothing rescans the run."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aioflow.core.admission import Admission
from aioflow.core.changed_items import fail_if_outdated
from aioflow.core.facts import NO_FACTS
from aioflow.core.live_run import LiveRun
from aioflow.core.loops import go_round
from aioflow.core.mappings import Mappings
from aioflow.core.plan import Node
from aioflow.core.records import BETWEEN_TRIES, MAPPED, Calls, Changes, EventRow, LiveTask, MappedTask, Step
from aioflow.core.retries import reschedule, retry_delay
from aioflow.core.steps import Steps
from aioflow.core.trigger_rules import FAILED, RUN, SKIPPED, SUCCESS, UPSTREAM_FAILED
from aioflow.core.verdicts import count, is_done, judge
from aioflow.model.runtime.effects import RetryRequest
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.states import FINISHED


def _nothing(*arguments: object) -> None:
    pass


@dataclass(slots=True)
class Shell:
    """The effects that the rules ask for. Each part of the engine fills in its own."""

    retry_at: Callable[[LiveTask, float], None] = _nothing
    """Call `requeue` at that time."""
    gate: Callable[[LiveTask], None] = _nothing
    """Call `ready` once the previous run allows it."""
    resume: Callable[[LiveTask], None] = _nothing
    """Have a parked task look again at what it waits for."""
    stop_attempt: Callable[[LiveTask], None] = _nothing
    end_wait: Callable[[LiveTask], None] = _nothing
    """Drop the task's wait, or the timer of its retry."""
    arm_waits: Callable[[LiveRun, float], None] = _nothing
    """Set up a run's stored waits, whose keys had not fired at that time on the monotonic clock."""
    disarm_waits: Callable[[LiveRun], None] = _nothing
    rebuild: Callable[[LiveRun], None] = _nothing
    before_clear: Callable[[LiveRun, list[LiveTask]], None] = _nothing
    """These are about to lose their results, which attempts that are running may still have to read."""
    run_ended: Callable[[LiveRun], None] = _nothing
    wake_caller: Callable[[Calls], None] = _nothing
    """Have a task that has left memory to wait for these calls run again."""
    receive_ended: Callable[[Step], None] = _nothing
    abandon_child: Callable[[LiveTask], None] = _nothing
    """The task is being stopped while it waits for a child run."""
    undo_node: Callable[..., Any] = _nothing
    """Gives the node for an undo, its owner and what that owes."""


class Transitions:
    """Callers set `now`, call methods, and take `changes` to commit them."""

    def __init__(self, admission: Admission, shell: Shell) -> None:
        self.admission = admission
        self.shell = shell
        self.now = 0.0
        self.changes = Changes()
        self.mappings = Mappings(self)
        self.steps = Steps(self)
        # Queued tasks whose rows do not say so yet. Most start before that is worth writing.
        self.unrecorded: deque[LiveTask] = deque()
        self.sole_suspect: tuple[int, str, int] | None = None
        """The run key, task id and index of the only suspect that was running when the last leader died."""
        self._ended: deque[LiveTask] = deque()

    def touch(self, run: LiveRun) -> None:
        self.changes.runs[run] = None

    def set_facts(self, run: LiveRun, facts: RunFacts) -> None:
        run.facts, run.dirty = facts, True
        self.changes.runs[run] = None

    def save(self, task: LiveTask) -> None:
        if not task.dirty:
            task.dirty = True
            changes = self.changes
            changes.tasks.append(task)
            changes.runs[task.run] = None

    def record(self, task: LiveTask, state: str, reason: str = "") -> None:
        task.state = state
        run, changes = task.run, self.changes
        if not task.dirty:
            task.dirty = True
            changes.tasks.append(task)
            changes.runs[run] = None
        event = (run.dag_id, run.run_id, task.task_id, task.index, task.try_number, state)
        changes.events.append(_with_reason(event, reason) if reason else event)

    def record_run(self, run: LiveRun, state: str, reason: str = "") -> None:
        run.state = state
        run.dirty = True
        self.changes.runs[run] = None
        event = (run.dag_id, run.run_id, None, -1, 0, state)
        self.changes.events.append(_with_reason(event, reason) if reason else event)

    def record_queued(self, most: int) -> None:
        waiting = self.unrecorded
        while waiting and most:
            task = waiting.popleft()
            if not task.ticket:
                continue
            if task.waiting[0] != task.ticket:
                task.waiting = task.ticket, self.now
            if task.wait is None and task.state != "scheduled":
                self.record(task, "scheduled")
                most -= 1

    def start_run(self, run: LiveRun) -> None:
        plan = run.plan
        run.started_at = self.now
        run.unfinished = len(plan.nodes)
        self.record_run(run, "running")
        for node in plan.roots:
            self.review(run.task(node))
        for mapping in plan.mappings:
            self.mappings.resolve(run, mapping)
        self.spread(run)

    def start_try(self, task: LiveTask) -> None:
        if task.try_number:
            task.facts, task.notes = task.facts.for_next_try(task.started_at), None
            task.run.replace_xcom(task, None)
            task.ended_at = 0.0
        task.try_number += 1
        task.started_at = self.now
        self.record(task, "running")

    def finish(self, task: LiveTask, state: str, error: str = "") -> None:
        """End a task for good, and carry that down the graph."""
        self.end(task, state, error)
        run = task.run
        if run.calls is not None and type(task) is Step:
            return
        if state == FAILED and run.plan.fail_fast and not run.facts.reason:
            self.abort(run, f"Task {task.task_id!r} failed, and the DAG has fail_fast.")
            self._ended.clear()
            self.shell.rebuild(run)
        elif run.facts.held:
            # What follows from it is derived when the run is released.
            self._ended.clear()
        else:
            if task.facts is not NO_FACTS and not fail_if_outdated(self, task) and state == SUCCESS:
                if task.facts.again:
                    go_round(self, task)
                if task.facts.skip:
                    self.apply_skips(task)
            self.spread(run)

    def fail_try(
        self, task: LiveTask, error: str, retryable: bool, request: RetryRequest | None = None, *, cut_off: bool = False
    ) -> None:
        if not cut_off and task.run.calls is not None:
            self.steps.try_ended(task)
        if not cut_off and task.facts.first_request:
            task.facts = task.facts._replace(first_request=0)
        delay = free_delay = reschedule(task, request, self.now) if retryable else None
        if retryable and delay is None:
            delay = retry_delay(task, request)
        if delay is None:
            self.finish(task, FAILED, error)
            return
        self.recall(task)
        task.ended_at = self.now
        reschedules = () if free_delay is None else task.facts.reschedules
        task.facts = task.facts._replace(error=error, retry_at=self.now + delay, reschedules=reschedules)
        self.archive_try(task, FAILED)
        self.record(task, "up_for_retry", error)
        if free_delay is None:
            self.call_back(task, "up_for_retry", error)
        self.shell.retry_at(task, self.now + delay)

    def hand_back(self, task: LiveTask, reason: str) -> None:
        """Queue a task again after an attempt that was cut off through no fault of its own."""
        task.ended_at = self.now
        task.facts = task.facts._replace(error=reason, retry_at=self.now, free_tries=task.facts.free_tries + 1)
        self.archive_try(task, "restarting")
        self.record(task, "scheduled", reason)
        self.requeue(task)

    def keep_try(self, task: LiveTask) -> None:
        """Keep the latest try as it really went, before its task gets another state. That may have been done."""
        facts = task.facts
        kept = task.state in BETWEEN_TRIES or facts.retry_at or facts.marked_at or facts.outdated
        if task.started_at and task.try_number and not kept:
            self.archive_try(task, task.state if task.state in FINISHED else "restarting")

    def archive_try(self, task: LiveTask, state: str) -> None:
        self.changes.tries.append(
            (
                task.run.key,
                task.task_id,
                task.index,
                task.try_number,
                state,
                task.started_at,
                task.ended_at,
                task.facts.error,
            )
        )

    def abort(self, run: LiveRun, reason: str, teardowns_too: bool = False) -> None:
        """The rebuild that follows fails what has started and skips the rest."""
        facts = run.facts
        aborted_at, teardowns_too = facts.aborted_at or self.now, teardowns_too or facts.stops_teardowns
        self.set_facts(run, facts._replace(reason=reason, aborted_at=aborted_at, stops_teardowns=teardowns_too))

    def stop_work(self, run: LiveRun) -> None:
        for node in run.plan.nodes.values():
            if node.operator.is_teardown and not run.facts.stops_teardowns:
                continue
            mapped_task = run.task(node)
            for task in [mapped_task, *mapped_task.unpacked] if isinstance(mapped_task, MappedTask) else [mapped_task]:
                if task.started_at and task.state not in FINISHED:
                    task.facts = task.facts._replace(stopped=True)
                    if task.facts.child:
                        self.shell.abandon_child(task)
                    self.end(task, FAILED, run.facts.reason)
                else:
                    self.skip(task)

    def review(self, task: LiveTask) -> None:
        node = task.node
        if node.mapping is not None and task.index < 0:
            self.mappings.resolve(task.run, node.mapping, task)
        elif not task.decided and (verdict := judge(task)) is not None:
            task.decided = True
            if node.gated and _waits_for_past(task, verdict):
                self.shell.gate(task)
            elif verdict != RUN:
                self.end(task, verdict)
            elif task.wait is None:
                self.ready(task)
            elif task.started_at:
                self.shell.resume(task)
            else:
                self.recall(task)
                self.ready(task)

    def requeue(self, task: LiveTask) -> None:
        """Queue a task that was let through before. A repair or a deploy may have changed its upstream since."""
        if task.run.facts.held or (task.run.calls is not None and self.steps.lacks_code(task)):
            return
        verdict = judge(task)
        task.decided = verdict is not None
        if verdict == RUN:
            self._enqueue(task)
        elif verdict is not None:
            self.end(task, verdict)
            self.spread(task.run)

    def ready(self, task: LiveTask) -> None:
        if task.node.is_noop:
            task.started_at = self.now
            self.end(task, SUCCESS)
        else:
            self._enqueue(task)

    def _enqueue(self, task: LiveTask) -> None:
        self.admission.push(task)
        if task.mapped_task is not None:
            self.mappings.enqueued(task.mapped_task.progress, task)
        self.unrecorded.append(task)
        if task.run.facts.reason:
            self.admission.expedite(task, task.run.facts.timed_out)

    def recall(self, task: LiveTask) -> None:
        """Take a task out of the queue, and stop whatever it is doing or waiting for."""
        if task.ticket:
            self.admission.withdraw(task)
            if task.mapped_task is not None:
                self.mappings.dequeued(task.mapped_task.progress, task)
        if task.attempt is not None:
            self.shell.stop_attempt(task)
        if task.timer is not None or task.wait is not None:
            self.shell.end_wait(task)

    def end(self, task: LiveTask, state: str, error: str = "") -> None:
        """Give a task its final state. `spread` tells those below it."""
        if error:
            task.facts = task.facts._replace(error=error)
        if task.ticket or task.attempt is not None or task.timer is not None or task.wait is not None:
            self.recall(task)
        task.decided = True
        task.ended_at = self.now
        self.record(task, state, error)
        if task.node.callback_states and task.started_at:
            self.call_back(task, state, error)
        if task.run.calls is None or not self.steps.ended(task):
            self._ended.append(task)

    def skip(self, task: LiveTask) -> None:
        """Skip a task, whatever its rule, unless it has started."""
        if task.state in FINISHED or task.started_at:
            return
        if isinstance(task, MappedTask):
            if not task.facts.marked_at:
                task.facts = task.facts._replace(verdict=SKIPPED)
            self.save(task)
            self.review(task)
        else:
            self.end(task, SKIPPED)

    def as_kind(self, task: LiveTask, mapped: bool, live: bool) -> LiveTask:
        """A task that became mapped, or ceased to be, starts afresh unless it had finished."""
        if isinstance(task, MappedTask):
            task.records = {}
        if isinstance(task, MappedTask) == mapped:
            return task
        self.recall(task)
        other = (MappedTask if mapped else LiveTask)(task.run, task.task_id)
        other.try_number = task.try_number
        if task.state in FINISHED or (mapped and task.state in (MAPPED, "")):
            other.state, other.xcom, other.facts, other.notes = task.state, task.xcom, task.facts, task.notes
            other.started_at, other.ended_at = task.started_at, task.ended_at
        if task.dirty or (live and other.state != task.state):
            self.save(other)
        return other

    def apply_skips(self, task: LiveTask) -> None:
        run, mapping = task.run, task.node.mapping
        grouped = mapping is not None and len(mapping.nodes) > 1
        for task_id in task.facts.skip:
            for node in run.plan.named(task_id, task.node):
                if grouped and node.mapping is mapping:
                    self.skip(run.instance(node, task.index))
                elif task.index >= 0 and node.mapping and node.operator.dag.dialect.mapped_tasks_skip_by_index:
                    self._skip_index(run.task(node), task)
                elif not grouped:
                    self.skip(run.task(node))

    def _skip_index(self, mapped_task: LiveTask, above: LiveTask) -> None:
        """The instance may not exist yet, so the mapped task notes where `judge` is to look."""
        if above.task_id not in mapped_task.facts.skippers:
            mapped_task.facts = mapped_task.facts._replace(skippers=(*mapped_task.facts.skippers, above.task_id))
            self.save(mapped_task)
        if (instance := mapped_task.run.find(mapped_task.task_id, above.index)) is not None:
            self.skip(instance)

    def spread(self, run: LiveRun) -> None:
        """Carry the tasks that have just ended to those below them, and end the run after its last."""
        ended = self._ended
        while ended:
            task = ended.popleft()
            node = task.node
            self.tally(task)
            state = task.state
            for child in node.downstream:
                below = (task.index < 0 and task.run.tasks.get(child.task_id)) or self.below(task, child)
                if count(below, state):
                    self.review(below)
            if node.guards or node.feeds:
                self._tell_dependants(task, node)
        if run.state != "running" or run.facts.held:
            return
        if run.undos is not None and not run.stale and run.plan.dag is not None:
            run.undos.advance(self)
            if ended:
                return self.spread(run)
        if run.stale:
            self.shell.rebuild(run)
        elif (
            not run.unfinished
            and (run.undos is None or not run.undos.awaits_attempts)
            # A cancelled child ends after its own children, since its parent's undos wait only for it.
            and not (run.facts.parent and run.facts.reason and run.awaits_children)
        ):
            self.end_run(run, run.verdict)

    def tally(self, task: LiveTask) -> None:
        run = task.run
        run.unfinished -= 1
        if task.mapped_task is not None:
            task.mapped_task.left -= 1
        if task.state != SUCCESS and task.state in (FAILED, UPSTREAM_FAILED):
            undone = task.facts.stopped or task.facts.outdated
            run.leaf_failed |= task.node.decides_run or (undone and not task.node.operator.is_teardown)
        if run.reruns is not None:
            run.reruns.discard(task)
            if task.mapped_task is not None and not task.mapped_task.left:
                run.reruns.discard(task.mapped_task)
            run.stale |= not run.reruns

    @staticmethod
    def below(task: LiveTask, child: Node) -> LiveTask:
        if task.index >= 0 and child.mapping is task.node.mapping:
            return task.run.instance(child, task.index)
        return task.run.task(child)

    def end_run(self, run: LiveRun, state: str) -> None:
        if run.calls is not None:
            self.steps.run_ended(run)
        run.ended_at = self.now
        reason = run.facts.reason
        if state == FAILED:
            self.note_failure(run)
        self.record_run(run, state, reason or run.facts.failure)
        if state in run.plan.callback_states:
            self.changes.callbacks.append((run, None, state, 0, reason))
        self.shell.run_ended(run)

    def note_failure(self, run: LiveRun) -> None:
        failure = a_failure(run) if run.leaf_failed and not run.facts.reason else ""
        if failure != run.facts.failure:
            self.set_facts(run, run.facts._replace(failure=failure))

    def _tell_dependants(self, task: LiveTask, node: Node) -> None:
        run = task.run
        done = is_done(run, node)
        for guarded in node.guards:
            if done or guarded.mapping is node.mapping:
                self.review(self.below(task, guarded))
        if done:
            for mapping in node.feeds:
                if run.map_progress and mapping in run.map_progress:
                    self.mappings.follow_input(run.map_progress[mapping])
                else:
                    self.mappings.resolve(run, mapping)

    def call_back(self, task: LiveTask, state: str, error: str) -> None:
        if state in task.node.callback_states:
            self.changes.callbacks.append((task.run, task, state, task.try_number, error))


def _waits_for_past(task: LiveTask, verdict: str) -> bool:
    """A task that has begun waits no more, and nothing holds up the teardowns of an aborted run."""
    in_turn = verdict == RUN or (verdict == SKIPPED and task.node.skips_in_turn)
    return in_turn and not task.started_at and not task.run.facts.reason


def _with_reason(event: EventRow, reason: str) -> EventRow:
    """An error may quote a file name that is not Unicode, and events are stored as UTF-8."""
    return (*event, reason.encode(errors="backslashreplace").decode())


def a_failure(run: LiveRun) -> str:
    """For whoever hears only of the run's end."""
    for first in run.tasks.values():
        for task in first.records.values() if isinstance(first, MappedTask) and first.records else (first,):
            if task.state == FAILED:
                index = f"[{task.index}]" if task.index >= 0 else ""
                error = task.facts.error.partition("\n")[0]
                return f"Task {task.task_id!r}{index} failed{f': {error}' if error else '.'}"
    return ""
