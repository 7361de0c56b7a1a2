"""Gives each attempt that makes durable calls its journal, carries those calls out, and parks and wakes the callers."""

import asyncio
import contextvars
import json
from typing import Any

from aioflow.core import repair
from aioflow.core.interrupts import engine_crashed
from aioflow.core.loans import Loans, kept_slots
from aioflow.core.records import PARKED, Calls, LiveTask, Step
from aioflow.core.steps import NO_CODE, calls_named, calls_of
from aioflow.engine.execution.attempts import Attempt, Attempts
from aioflow.engine.execution.limit_names import name_limit
from aioflow.engine.runs.child_runs import ChildRuns
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.steps.children import Children
from aioflow.engine.steps.journal import Journal
from aioflow.engine.steps.nodes import StepNode, StepNodes
from aioflow.engine.steps.receives import Receives, message_in
from aioflow.engine.waits.mailboxes import Mailboxes
from aioflow.engine.waits.parked import Waits
from aioflow.exceptions import AirflowException, AirflowFailException, AirflowSkipException
from aioflow.model.durable.calls import STEP
from aioflow.model.durable.errors import ERROR, decode_error, encode_error
from aioflow.model.runtime.attempt import Outcome, outcome_of
from aioflow.model.runtime.human_input import RERUN
from aioflow.model.runtime.messages import describe
from aioflow.model.runtime.triggers import try_deadline
from aioflow.model.runtime.waits import CALLS, RECEIVE, RUN_DAG, SLEEP, Park, Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import FINISHED
from aioflow.model.support.names import caller_id
from aioflow.store.records import in_words
from aioflow.store.schema import WAITS


class DurableCalls(Part):
    def __init__(
        self,
        context: Context,
        run_cache: RunCache,
        deploys: Deploys,
        attempts: Attempts,
        waits: Waits,
        mailboxes: Mailboxes,
        child_runs: ChildRuns,
        nodes: StepNodes,
    ) -> None:
        super().__init__(context)
        self._deploys = deploys
        self._waits = waits
        self._loans = Loans(self.admission)
        self._children = Children(context, run_cache, waits, child_runs, self._loans)
        self.attempts = attempts
        self.nodes = nodes
        self.receives = Receives(context, run_cache, mailboxes)
        self.context = contextvars.Context()
        attempts.open_journal, attempts.on_return = self._open, self._returned
        self.core.shell.wake_caller, self.core.shell.receive_ended = self._wake, self.receives.ended
        waits.conditions |= dict.fromkeys((SLEEP, RECEIVE, RUN_DAG), self._look)
        run_cache.on_evict.append(self._loans.forget)

    def _open(self, attempt: Attempt) -> Journal:
        if attempt.released:
            # From a branch that its code left behind.
            raise asyncio.CancelledError
        task = attempt.task
        calls = calls_named(task.run, caller_id(task.task_id, task.index))
        journal = attempt.ti.journal = calls.listener = Journal(self, attempt, calls)
        if kept := kept_slots(self.admission, attempt.slot_requests):
            journal.holds_slots = True
            self._loans.open(calls, kept)
            self._children.lend_again(calls.unfinished)
        return journal

    def warnings(self) -> list[str]:
        ring = self._loans.deadlock()
        links = ", which is held by ".join(
            f"task {calls.caller_id!r} of run {calls.run.run_id!r} of DAG {calls.run.dag_id!r}, "
            f"whose step or child run waits for {name_limit(limit)}"
            for calls, limit in ring
        )
        advice = "Cancel one of these runs. To prevent it, take limits in one order, or all on the calling task."
        return [f"There is a deadlock: {links}, which is held by the first. {advice}"] if ring else []

    # Calls.

    def begin(self, journal: Journal, step: Step, details: Any, seen: int) -> None:
        """Carry out a call that is new, or that the record does not hold the code to."""
        transitions = self.transitions()
        if step.state:
            self._take_up(journal, step, details, seen)
            return
        if journal.attempt.task.facts.crashes and not step.try_number:
            self.acquit(journal.attempt.task)
        transitions.steps.bind(step, seen)
        if step.kind == STEP:
            _give_code(journal, step, details)
            if not step.run.facts.held:
                transitions.ready(step)
        else:
            wait = self._wait_for(step, details)
            wait.deferred, step.try_number, step.started_at = True, step.try_number + 1, transitions.now
            self._waits.park(step, Outcome("parked", {}, wait=wait), 0.0)
            if step.kind == RECEIVE:
                self.receives.join(step)

    def _take_up(self, journal: Journal, step: Step, details: Any, seen: int) -> None:
        """A loose call keeps its answer, unless that was a failure or a cancellation which is to be tried again."""
        transitions = self.transitions()
        if step.state in FINISHED and step.state != "success" and not step.facts.stands:
            repair.reset(transitions, step)
            self.begin(journal, step, details, seen)
            return
        if step.facts.stands and not step.facts.marked_at:
            step.facts = step.facts._replace(stands=False)
        transitions.steps.bind(step, seen)
        if step.state not in FINISHED:
            self.carry_on(journal, step, details)

    def carry_on(self, journal: Journal, step: Step, details: Any) -> None:
        """A replay has come to a call that is under way."""
        if step.kind in (RECEIVE, SLEEP):
            self.receives.join(step)
        if step.kind != STEP or step.attempt is not None or step.ticket:
            return
        _give_code(journal, step, details)
        wanted, step.wanted = step.wanted, False
        if step.state == "running":
            engine_crashed(self.transitions(), step)
        elif wanted and step.state in PARKED:
            self._waits.resume(step)
        elif wanted:
            self.transitions().requeue(step)

    def _wait_for(self, step: Step, details: Any) -> Wait:
        if step.kind == RUN_DAG:
            return self._children.wait_for(step, *details)
        if step.kind == RECEIVE:
            names, timeout = details
            deadline = None if timeout is None else self.now() + timeout
            return Wait(describe(names), RECEIVE, deadline=deadline, data=json.dumps(names))
        seconds, until = details
        due = self.now() + seconds if until is None else max(until, self.now())
        return Wait(f"the end of a sleep, at {in_words(due)}", SLEEP, due=due)

    def _look(self, task: LiveTask, wait: Wait) -> bool:
        """These calls have no code to run again, so they end here."""
        assert type(task) is Step
        (self._children if wait.kind == RUN_DAG else self.receives).look(task, wait)
        return False

    def value_of(self, journal: Journal, step: Step) -> Any:
        """Give a call's result, or raise its error."""
        xcom = step.xcom
        if step.node is not NO_CODE and not step.node.callback_states and not step.facts.marked_at:
            # Its arguments may be large.
            step.node = NO_CODE
        if step.state == "success":
            text = xcom.get(RETURN_VALUE) if xcom else None
            if step.kind != RECEIVE:
                return None if text is None else journal.large_answers.take(step, text)
            journal.ti.note_untrusted(text)
            return message_in(xcom)
        if step.state == "skipped":
            raise AirflowSkipException(f"The step {step.task_id!r} was skipped.")
        error = decode_error(xcom[ERROR]) if xcom and ERROR in xcom else AirflowException(step.facts.error)
        error.add_note(f"From the call {step.task_id!r}.")
        journal.raised.append((error, step))
        try:
            raise error
        finally:
            # The error refers to this frame, and would keep its callers' values until a full collection.
            del error

    # Callers.

    def acquit(self, task: LiveTask) -> None:
        """It has got further, or has come to rest, since the engine's crashes. So it was not their cause."""
        task.facts = task.facts._replace(crashes=0)
        self.transitions().save(task)

    def leave(self, journal: Journal) -> None:
        self.attempts.stop(journal.attempt, Park(Wait("", CALLS)))

    def diverged(self, journal: Journal, missed: Step, unknown: list[Step], in_a_set: bool = False) -> None:
        """The code has not made a call that it made before."""
        caller, run = journal.calls.caller_id, missed.run
        if not in_a_set and any((step.kind, step.name) == (missed.kind, missed.name) for step in unknown):
            problem = (
                f"Task {caller!r} ran again and called {missed.name} with other arguments than {missed.task_id!r} "
                "had, so the call is not repeated. Get times, random values and the results of I/O from steps. "
                "To start afresh, clear the task with its steps."
            )
        else:
            problem = f"Task {caller!r} ran again and no longer makes the call {missed.task_id!r}, which is recorded."
            if in_a_set:
                # Another member looks just like a changed argument, and only a person can say which it is.
                problem = (
                    f"Task {caller!r} ran again, and its loop over a set came to a new call before {missed.task_id!r}. "
                    "If only the order has changed, adopt the run: it keeps the results of its finished steps. To "
                    "prevent this, sort the set, or use asyncio.as_completed in place of asyncio.wait."
                )
            if not run.facts.reason:
                journal.restart()
                self._deploys.hold_for_steps(run, problem)
                return
        self.attempts.stop(journal.attempt, AirflowFailException(problem))
        journal.ti.stopping = journal.ti.stopping or AirflowFailException(problem)

    def _returned(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        """For each attempt in a run that has durable calls, before its task is settled."""
        task, ti = attempt.task, attempt.ti
        if isinstance(task.node, StepNode):
            ti.declared = task.node.declared
        journal: Any = ti.journal
        if journal is None and (calls := calls_of(task)) is not None and calls.steps:
            journal = Journal(self, attempt, calls)
        if journal is not None:
            is_current = task.attempt is attempt
            if is_current and outcome.state == "success" and (missed := journal.first_unmade()) is not None:
                self.diverged(journal, missed, [])
                outcome = outcome_of(ti, ti.stopping or Park(Wait("", CALLS)))
            blamed = _behind(outcome.exception, journal.raised) if journal.raised else []
            self._close(journal)
            if is_current:
                self.core.steps.reopen(blamed)
                if outcome.wait is not None and outcome.wait.kind == CALLS:
                    self._describe(journal, outcome.wait)
        if outcome.exception is not None and type(task) is Step and outcome.state == "failed":
            outcome.xcom = {**outcome.xcom, ERROR: encode_error(outcome.exception)}
        return outcome

    def _close(self, journal: Journal) -> None:
        journal.close()
        if journal.calls.listener is journal:
            journal.calls.listener = None
        if journal.holds_slots:
            self._loans.close(journal.calls)

    def _describe(self, journal: Journal, wait: Wait) -> None:
        """Fill in the wait of a caller that leaves memory."""
        waiting = journal.calls.unfinished
        first = next(iter(waiting), None)
        what = "its replay" if first is None else first.wait.what if first.wait else f"its step {first.task_id!r}"
        wait.what = f"{what}, and {len(waiting) - 1} more" if len(waiting) > 1 else what
        wait.deferred, wait.deadline = True, try_deadline(journal.ti)
        if journal.has_news or journal.holds_slots or not waiting:
            wait.due = self.now()
        if journal.ti.replay is not None:
            wait.data = RERUN

    def _wake(self, calls: Calls) -> None:
        caller = calls.caller
        if caller is None or (wait := caller.wait) is None or wait.kind != CALLS:
            return
        if wait.due is None:
            # It may have to queue for a slot, and a restart meanwhile must not forget that it can go on.
            wait.due = self.now()
            self.commits.put(WAITS, self.store.codec.of_wait(caller, wait))
        # Otherwise its run is held, or its DAG is not loaded. The stored wait then wakes it.
        if caller in (caller.run.sleepers or ()):
            self._waits.resume(caller)


def _give_code(journal: Journal, step: Step, node: StepNode) -> None:
    if journal.identity is None:
        journal.identity = journal.ti.identity
    step.node, node.step_id, node.name = node, step.task_id, step.name
    node.caller, node.number, node.digest = journal.identity, step.number, step.digest
    if node.callback_states:
        step.facts = step.facts._replace(callbacks=node.declared.callbacks_name)


def _behind(error: BaseException | None, raised: list[tuple[BaseException, Step]]) -> list[Step]:
    """The calls whose errors led to this one."""
    links, seen = [error], set()
    while links:
        if (link := links.pop()) is not None and id(link) not in seen:
            seen.add(id(link))
            links += (link.__cause__, link.__context__)
            links += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return [step for own, step in raised if id(own) in seen]
