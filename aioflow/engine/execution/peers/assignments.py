"""The leader's record of the attempts that other processes own, and what it makes of their reports."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

from aioflow.core.admission import SlotRequests
from aioflow.core.interrupts import engine_crashed
from aioflow.core.keyed_limits import KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.core.undo import note_stop, note_without_code
from aioflow.engine.execution.attempts import Attempt, Attempts
from aioflow.engine.execution.peers import protocol
from aioflow.engine.execution.peers.profile import Profile
from aioflow.engine.execution.peers.protocol import Entry, Result, SentRun, job_entry
from aioflow.engine.execution.runners import with_remote_trigger
from aioflow.engine.execution.suspects import Suspects
from aioflow.engine.execution.workers.remote import PackedError, unpack_outcome
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.support.tracebacks import summarise
from aioflow.secrets import masking
from aioflow.store.schema import ASSIGNMENTS

# The kinds of limit that an attempt passes, but does not hold.
GATES = ("rate", "processes")


class Peer:
    """Another process, for as long as one lease of its lasts."""

    def __init__(self, process: str) -> None:
        self.id = process
        self.profile: Profile | None = None
        self.has_answered = False
        """It has been heard from under this leader. A row alone may be a dead process's, or come from a backup."""
        self.owned: dict[int, Assignment] = {}
        self.unbegun: dict[int, float] = {}
        """When each was assigned, oldest first."""
        self.outbox: list[Entry] = []
        self.room = 0
        self.busy_until = 0.0
        """When it will have worked off what it was given, by the leader's estimate."""

    @property
    def label(self) -> str:
        return self.id if self.profile is None else self.profile.label

    @property
    def used(self) -> int:
        """Of its `parallelism`, counted as `Admission` does."""
        return sum(1 - each.attempt.lent - each.attempt.stuck for each in self.owned.values())


class Assignment:
    """It is `attempt.assignment`."""

    __slots__ = ("_book", "attempt", "id", "is_placed", "peer", "waiting")

    def __init__(self, book: "Assignments", number: int, peer: Peer, attempt: Attempt) -> None:
        self._book = book
        self.id = number
        self.peer = peer
        self.attempt = attempt
        self.waiting: ExitStack | None = None
        self.is_placed: Callable[[Attempt], bool] = lambda attempt: True
        """Whether the loaded code has its task, which it may not if the attempt was adopted."""
        peer.owned[number] = attempt.assignment = self
        # Its code counts as a thread that has yet to end, so it keeps its slots until its owner says otherwise.
        attempt.remote, attempt.threads = True, 1

    @property
    def label(self) -> str:
        return self.peer.label

    def stop(self, cause: BaseException) -> None:
        self._book.tell(self.peer, (protocol.STOP, self.id, PackedError.of(cause)))


class Assignments(Part):
    def __init__(self, context: Context, runs: Runs, attempts: Attempts, suspects: Suspects) -> None:
        super().__init__(context)
        self._runs = runs
        self._attempts = attempts
        self._suspects = suspects
        self.addressed: dict[Peer, None] = {}
        """Those that the next commit has entries for."""
        self.on_moved: Callable[[LiveTask], None] = lambda task: None
        # From a random start, since a failover may lose the record of ids that were given out.
        self._ids = count(secrets.randbits(62))
        self._keep_results, self.core.shell.before_clear = self.core.shell.before_clear, self._before_clear

    def tell(self, peer: Peer, entry: Entry) -> None:
        peer.outbox.append(entry)
        self.addressed[peer] = None
        self.commits.wake()

    def assign(self, placed: list[tuple[Attempt, Peer]]) -> None:
        """The owner's row and its job share the commit that starts the try."""
        runs: dict[LiveRun, SentRun] = {}
        slots: dict[SlotRequests, str] = {}
        now = time.monotonic()
        for attempt, peer in placed:
            if attempt.released:
                continue
            assert peer.profile is not None
            number, task, run, requests = next(self._ids), attempt.task, attempt.run, attempt.slot_requests
            Assignment(self, number, peer, attempt)
            attempt.began = peer.unbegun[number] = now
            held = slots.get(requests) or slots.setdefault(requests, _stored_slots(requests))
            self.commits.put(ASSIGNMENTS, (run.key, number, task.task_id, task.index, task.try_number, peer.id, held))
            sent = runs.get(run) or runs.setdefault(run, SentRun.of(run))
            peer.outbox.append(job_entry(number, peer.profile.codes[run.dag_id], sent, task, attempt.ti, attempt.quiet))
            self.addressed[peer] = None

    def apply(self, peer: Peer, entries: list[Entry]) -> None:
        """Only what a process says of its own attempts counts."""
        self.transitions()
        for entry in entries:
            kind = entry[0]
            if kind == protocol.SECRET:
                masking.register(entry[1])
            elif kind == protocol.LEFT:
                self.take_back(peer, "The process that ran this try was shut down.", died=False)
            elif kind != protocol.HELLO and (assignment := peer.owned.get(entry[1])) is not None:
                self._apply(assignment, kind, entry[2:])

    def take_back(self, peer: Peer, reason: str, died: bool) -> None:
        """None of its code runs any longer."""
        owned = list(peer.owned.values())
        if died and owned:
            log(logging.ERROR, "a process was lost, and its tasks are run again", process=peer.label, tasks=len(owned))
            self._suspects.narrow([each.attempt for each in owned])
        for assignment in owned:
            attempt = assignment.attempt
            if attempt.returned:
                self._gone(assignment)
            else:
                self._end(assignment, protocol.CUT_OFF if died else protocol.RETURNED, False, reason)

    def _before_clear(self, run: LiveRun, cleared: list[LiveTask]) -> None:
        """An attempt that reads the store must be able to tell a cleared result from none."""
        self._keep_results(run, cleared)
        if run.attempts and cleared:
            self.core.set_facts(run, run.facts._replace(clears_under_way=run.facts.clears_under_way + 1))

    def _apply(self, assignment: Assignment, kind: str, details: Entry) -> None:
        attempt = assignment.attempt
        if kind == protocol.LOG:
            attempt.ti.host.write_log(attempt.ti, *details)
        elif kind == protocol.BEGUN:
            assignment.peer.unbegun.pop(assignment.id, None)
            # A virtual clock waits for its owner from here on.
            attempt.sleeping = 1
            if attempt.starts is not None:
                attempt.starts.begin()
                attempt.starts = None
        elif kind == protocol.IDLE:
            self._set_idle(assignment, *details)
        elif kind == protocol.PUSH:
            attempt.push(*details)
        elif kind == protocol.COMPLETED:
            self._completed(assignment, *details)
        elif kind == protocol.GONE and attempt.returned:
            self._gone(assignment)
        elif kind == protocol.GONE:
            # An earlier leader took its outcome.
            self._end(assignment, protocol.RETURNED, False, "")
        else:
            self._end(assignment, kind, *details)

    def _completed(self, assignment: Assignment, xcom: dict[str, str], succeeds: bool) -> None:
        attempt = assignment.attempt
        attempt.ti.completed, attempt.ti.pushed = True, xcom
        if not assignment.is_placed(attempt):
            note_without_code(self.core, attempt.task, xcom)
        elif attempt.task.node.undo and not succeeds:
            note_stop(attempt.task)

    @staticmethod
    def _set_idle(assignment: Assignment, is_idle: bool) -> None:
        if is_idle and assignment.waiting is None:
            assignment.waiting = ExitStack()
            assignment.waiting.enter_context(assignment.attempt.idle())
        elif not is_idle and assignment.waiting is not None:
            assignment.waiting.close()
            assignment.waiting = None

    def _end(self, assignment: Assignment, kind: str, still_runs: bool, detail: Any) -> None:
        attempt = assignment.attempt
        task, ti = attempt.task, attempt.ti
        assignment.peer.unbegun.pop(assignment.id, None)
        if assignment.waiting is not None:
            self._set_idle(assignment, False)
        if not still_runs:
            attempt.threads = 0
            self._drop(assignment)
        elif kind == protocol.ENDED and task.node.undo:
            # Its owner may have stopped it unasked, at a timeout.
            note_stop(task)
        is_placed = assignment.is_placed(attempt)
        if kind == protocol.ENDED and is_placed:
            try:
                outcome = self._outcome(attempt, detail)
            except Exception as error:
                kind, detail = protocol.CUT_OFF, f"The leader cannot read this try's outcome: {summarise(error)}"
            else:
                self._attempts.end(attempt, outcome)
                return
        # What follows is for an attempt with no outcome that the rules could take.
        is_current, is_check = task.attempt is attempt, attempt.quiet
        if is_current:
            task.attempt = None
            if isinstance(detail, str) and kind != protocol.MOVED:
                ti.host.write_log(ti, detail)
        self._attempts.end(attempt, Outcome("failed", {}, error="cut off"))
        if is_current and is_placed:
            self._start_again(task, kind, detail, is_check)
        elif is_current and kind == protocol.ENDED and isinstance(detail, dict) and task.state == "running":
            # With no code to say what follows from it, only a plain success is kept. All else runs again.
            task.xcom, task.ended_at = detail, self.core.now
            self.core.record(task, "success")
        self._runs.wind_down(attempt.run)

    def _start_again(self, task: LiveTask, kind: str, reason: str, is_check: bool) -> None:
        transitions = self.transitions()
        if kind == protocol.MOVED:
            self.on_moved(task)
        if is_check:
            transitions.shell.resume(task)
        elif kind == protocol.CUT_OFF:
            engine_crashed(transitions, task)
        else:
            transitions.recall(task)
            transitions.hand_back(task, reason)

    @staticmethod
    def _outcome(attempt: Attempt, result: Result) -> Outcome:
        if isinstance(result, dict):
            attempt.ti.pushed, attempt.ti.completed = result, True
            return Outcome("success", result)
        return with_remote_trigger(attempt.ti, unpack_outcome(result, attempt.ti))

    def _gone(self, assignment: Assignment) -> None:
        self._drop(assignment)
        assignment.attempt.thread_ended()
        self._runs.wind_down(assignment.attempt.run)

    def _drop(self, assignment: Assignment) -> None:
        del assignment.peer.owned[assignment.id]
        self.commits.drop(ASSIGNMENTS, assignment.attempt.run.key, assignment.id)
        assignment.attempt.assignment = None


def _stored_slots(requests: SlotRequests) -> str:
    """So that the next leader counts just what the attempt holds, whatever code that one has."""
    return json.dumps(
        [
            ["key", f"{limit.digest} {limit.of.stored_name}", slots]
            if isinstance(limit, KeySlots)
            else [limit.kind, limit.name, slots]
            for limit, slots in requests.slots
            if limit.kind not in GATES
        ]
    )
