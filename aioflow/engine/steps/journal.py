"""The durable calls of one attempt: matching them to the record, and answering them in its order.

Code goes the same way again if it gets the same answers at the same points. So an answer is given only once every call
that first came before it has been made, and the code gets a few turns of the loop to act on it before the next.
A replay that can get no further in that order is given the earliest answer that it waits for: a loop over a set, such
as the one that `asyncio.wait` returns, makes the same calls in another order each time.
"""

import asyncio
import time
from collections import deque
from itertools import filterfalse, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from aioflow.core.records import LOOSE, PARKED, Calls, Step
from aioflow.core.steps import NO_CODE
from aioflow.engine.execution.attempts import Attempt
from aioflow.engine.runs.run_loader import HORIZON
from aioflow.engine.steps.idleness import loops_over_a_set, only_waits
from aioflow.engine.steps.large_answers import LargeAnswers, large_result
from aioflow.engine.steps.receives import RIVALS
from aioflow.engine.support.clock import Timer, resolve
from aioflow.exceptions import AirflowFailException
from aioflow.model.runtime.human_input import REQUEST_STEP
from aioflow.model.runtime.waits import RECEIVE, SLEEP
from aioflow.model.states import FINISHED
from aioflow.model.support.names import step_id

if TYPE_CHECKING:
    from aioflow.engine.steps.durable_calls import DurableCalls

MOST_CALLS = 1_000_000
# Of a step's id, which holds those of all its callers.
LONGEST_ID = 1000
# Turns of the loop between two answers. It takes three for one to pass through `asyncio.wait` and cancel its rivals.
SETTLING_TURNS = 8
# Once this many answers are waiting, further ones are given together, and the record says so.
BACKLOG = 8
# Seconds for which a task that only waits stays in memory, and as many more for each thousand calls that it has made.
LINGER = 1.0
# Real seconds for which a replay may stand at a lock or a queue before it is taken to have gone another way.
LOCK_PATIENCE = 5.0
# The same for one that stands at anything else, since that may be only another library's way to wait for a branch.
PATIENCE = 600.0
_REPLAYED_PER_TURN = 500
_FIRST_LOOK = 0.001
_OFFERED = RECEIVE, SLEEP


class Journal:
    def __init__(self, part: "DurableCalls", attempt: Attempt, calls: Calls) -> None:
        self._part = part
        self._loop = part.commits.loop
        self.attempt = attempt
        self.calls = calls
        self.ti = attempt.ti
        self.identity: tuple[Any, ...] | None = None
        self.holds_slots = self.closed = self._asleep = self._out_of_turn = False
        self.raised: list[tuple[BaseException, Step]] = []
        self.delivered = self._made = self._turns_left = 0
        """The highest order among the answers that the code has got."""
        self._waiters: dict[Step, asyncio.Future[None]] = {}
        self._branches: dict[asyncio.Task[Any], None] = {}
        self._offers: dict[Step, None] = {}
        """Receives for which there may be a message, and those and sleeps whose time is up."""
        self._receiving: Step | None = None
        """The one whose turn it is to look."""
        self._held: dict[Step, tuple[Any, int]] = {}
        """Calls that start only after the replay, which may yet cancel them, or show that they are not to be made."""
        self._last_called = self._last_node = None
        self.callee = ""
        self._callees: dict[str, Any] = {}
        """The first binding that each callee had."""
        self.large_answers = LargeAnswers(attempt.ti, part.background)
        self._timer: Timer | None = None
        self._stall_check: asyncio.TimerHandle | None = None

        self._recorded: dict[str, list[Step]] = {}
        self._owed: deque[Step] = deque()
        """The calls that the replay has yet to make, in their order. Only the first is sure to be among `_unmade`."""
        self._unmade: set[Step] = set()
        self._answers: deque[Step] = deque()
        self._unseen: set[Step] = set()
        """Recorded answers from which no call followed. What came before them may yet go first."""
        self._awaits_request = False
        """A person answered before the first of those came, and the request's step has yet to end."""
        self._last_recorded, self._holding = 0, False
        if calls.steps:
            self._read_record()

    def _read_record(self) -> None:
        steps = self.calls.steps
        recorded = [steps[number] for number in sorted(steps, reverse=True)]
        for step in recorded:
            if step.state != "removed":
                self._recorded.setdefault(step.digest, []).append(step)
        owed = sorted([step for step in reversed(recorded) if step.seen != LOOSE], key=attrgetter("seen"))
        self._owed += owed
        self._unmade.update(owed)
        self._answers += sorted([step for step in owed if step.order], key=attrgetter("order"))
        self._last_recorded = self._answers[-1].order if self._answers else 0
        self._unseen = {step for step in self._answers if step.order > owed[-1].seen and step.kind not in _OFFERED}
        self._holding = bool(owed)

    @property
    def replaying(self) -> bool:
        return bool(self._unmade) or (bool(self._answers) and 0 < self._answers[0].order <= self._last_recorded)

    @property
    def has_news(self) -> bool:
        """Whether the code would get further if it ran again."""
        return bool(self._holding or self._answers or any(step.wanted for step in self.calls.unfinished))

    def first_unmade(self) -> Step | None:
        return self._owed[0] if self._owed else None

    def has_recorded(self, digest: str) -> bool:
        return bool(self._recorded.get(digest))

    def node_for(self, decorated: Any) -> Any:
        if decorated is not self._last_called:
            node = self._part.nodes.of(decorated, self.ti.task.dag)
            binding = node.binding or decorated.binding(node.declared)
            callee = node.task_id + binding.digest
            if (first := self._callees.setdefault(callee, binding)) is not binding and not first.is_like(binding):
                raise AirflowFailException(
                    f"Task {self.calls.caller_id!r} calls two different steps named {node.task_id!r}, and a replay "
                    "could not tell them apart. They differ in their function, its `self` or closure, or a setting "
                    "such as params. Give each a name, as in step.override(task_id=...), or use one with arguments."
                )
            self._last_node, self._last_called, self.callee = node, node.binding and decorated, callee
        return self._last_node

    async def call(self, kind: str, name: str, digest: str, details: Any) -> Any:
        if self._is_leaving():
            raise self.ti.leaving or asyncio.CancelledError
        step, branch = self._claim(kind, name, digest), asyncio.current_task(self._loop)
        if branch is not self.attempt.future:
            self._branches[branch] = None  # type: ignore[index]
        elif self._answers and self._is_next(step) and self._made % _REPLAYED_PER_TURN and not large_result(step):
            self.delivered = max(self.delivered, self._answers.popleft().order)
            return self._part.value_of(self, step)
        try:
            self._waiters[step] = future = self._loop.create_future()
            if step.seen == LOOSE and not (self._holding or self._held or step.state):
                # An answer that is there at once waits for `_go_on` below.
                self._turns_left += 1
                self._part.begin(self, step, details, self.delivered)
                self._turns_left -= 1
            elif step.seen == LOOSE:
                self._held[step] = details, self.delivered
            elif step.state not in FINISHED:
                self._part.carry_on(self, step, details)
            self._go_on()
            # An answer that is there at once takes a turn too, or a loop of such calls would hold up the engine.
            await (asyncio.sleep(0) if future.done() else future)
            while kind in _OFFERED and not 0 < step.order <= self.delivered and not await self._receive(step):
                self._waiters[step] = future = self._loop.create_future()
                self._go_on()
                await future
        except asyncio.CancelledError:
            self._give_up(step)
            raise
        return self._part.value_of(self, step)

    def interrupt(self, park: BaseException) -> None:
        for future in self._waiters.values():
            if not future.done():
                future.set_exception(park)

    def _is_leaving(self) -> bool:
        return self.closed or self.ti.stopping is not None or self.ti.leaving is not None

    def _claim(self, kind: str, name: str, digest: str) -> Step:
        self._made += 1
        if recorded := self._recorded.get(digest):
            step, owed, unmade = recorded.pop(), self._owed, self._unmade
            unmade.discard(step)
            while owed and owed[0] not in unmade:
                owed.popleft()
            if (following := self.calls.steps.get(step.number + 1)) is not None and following.seen == LOOSE:
                # No answer waits for that call, but a branch that was cancelled in it must get as far again.
                self._let_turns_pass()
            return step
        calls = self.calls
        number = calls.last_number = calls.last_number + 1
        own_id = step_id(calls.caller_id, name, number)
        if self._made > MOST_CALLS:
            raise AirflowFailException(
                f"Task {calls.caller_id!r} has made {MOST_CALLS:,} durable calls, the most that one may. "
                "Go on in a new run."
            )
        if len(own_id) > LONGEST_ID:
            raise AirflowFailException(
                f"Steps are nested too deep: the id of {name!r}, with those of its callers, would have over "
                f"{LONGEST_ID:,} characters. Use a loop in place of recursion."
            )
        return Step(calls, own_id, NO_CODE, kind, name, number, digest)

    async def _receive(self, step: Step) -> bool:
        """The message is taken by the code that gets it, with no await between, so a cancellation never loses one."""
        receives, rivals = self._part.receives, list(islice(self._offers, RIVALS))
        delivered = self.delivered
        await receives.prepare([step, *rivals])
        self._receiving = None
        if self._is_leaving():
            raise self.ti.leaving or asyncio.CancelledError
        if 0 < step.order <= self.delivered:
            return True
        if step.state in FINISHED:
            return False
        answers = self._answers
        overtaken = self._held or self.delivered != delivered or receives.has_older(rivals, step)
        if not overtaken and answers and not receives.precedes(step, answers[0]):
            self._unseen.discard(answers[0])
        if overtaken or (answers and answers[0] not in self._unseen) or receives.follows_answer(step):
            self._offers[step] = None
            return False
        # So that its answer is not handed on as another's would be.
        self._turns_left += 1
        settled = receives.settle(step)
        self._turns_left -= 1
        if settled:
            self._put_first()
            self.delivered = answers.popleft().order
            self._settle()
        return settled

    def _put_first(self) -> None:
        """The newest answer is for something that came before the others."""
        self._turns_left += 1
        for later in [self._answers.popleft() for _ in range(len(self._answers) - 1)]:
            self._part.transitions().steps.answer_again(later)
        self._turns_left -= 1

    def _give_up(self, step: Step) -> None:
        self._waiters.pop(step, None)
        self._held.pop(step, None)
        self._offers.pop(step, None)
        if self._receiving is step:
            self._receiving = None
        if not self._is_leaving():
            # Even one that never began is recorded, or a replay would take a later call's answer for it.
            self._part.transitions().steps.cancel(step)
            self._go_on()

    # What the rules tell it.

    def answered(self, step: Step) -> None:
        answers = self._answers
        step.joined = len(answers) >= BACKLOG and not self._holding and not large_result(step)
        answers.append(step)
        if self._offers:
            self._offers.pop(step, None)
        if self._awaits_request and step.name == REQUEST_STEP:
            self._awaits_request = False
            self._put_first()
        self._go_on()

    def wanted(self, step: Step) -> None:
        if step.kind in _OFFERED and step in self._waiters:
            self._offers[step] = None
            self._go_on()

    def restart(self) -> None:
        self._holding = True
        self._part.leave(self)

    # Answering.

    def _is_due(self, step: Step) -> bool:
        return not self._owed or self._owed[0].seen >= step.order

    def _is_next(self, step: Step) -> bool:
        return self._answers[0] is step and not self._waiters and not self._turns_left and self._is_due(step)

    def _may_be_overtaken(self, step: Step) -> bool:
        if step not in self._unseen or self._held:
            return False
        follows_answer = self._part.receives.follows_answer
        self._awaits_request = follows_answer(step)
        looks = self._receiving is not None and self._receiving.state not in FINISHED
        return self._awaits_request or looks or not all(map(follows_answer, self._offers))

    def _go_on(self) -> None:
        if self._turns_left or self._is_leaving():
            return
        answers = self._answers
        while answers and not answers[0].order:
            answers.popleft()
        if answers and self._is_due(answers[0]) and not (self._unseen and self._may_be_overtaken(answers[0])):
            self._deliver()
        elif self._owed:
            self._watch_for_stall()
        elif self._held:
            self._begin_held()
        elif self._receiving is not None and self._receiving.state not in FINISHED:
            # Its code is about to go on, so the task is not at rest.
            self._holding = False
        elif self._offers and (step := next(filterfalse(self._part.receives.follows_answer, self._offers), None)):
            self._holding = False
            del self._offers[step]
            self._receiving = step
            self._resume([step])
        else:
            self._holding = False
            self._rest()

    def _deliver(self) -> None:
        answers = self._answers
        if large_result(first := answers[0]) and not self.large_answers.prepare(first, self._go_on):
            self._stir()
            return
        steps = [answers.popleft()]
        while answers and answers[0].joined and answers[0].order and self._is_due(answers[0]):
            steps.append(answers.popleft())
        if steps[-1].order > self.delivered:
            self.delivered = steps[-1].order
        self._resume(steps)

    def _begin_held(self) -> None:
        held, self._held, self._holding = self._held, {}, False
        self._turns_left += 1
        for step, (details, seen) in held.items():
            if not self._waiters[step].done():
                self._part.begin(self, step, details, seen)
        self._turns_left -= 1
        self._go_on()

    def _resume(self, steps: list[Step]) -> None:
        self._stir()
        for step in steps:
            if (future := self._waiters.pop(step, None)) is not None:
                resolve(future)
        self._part.commits.code_goes_on.append(self._reclaim)
        self._settle()

    def _settle(self) -> None:
        """Code that has only one branch has nothing to race with."""
        if self._waiters or (self._branches and self._live_branches()):
            self._let_turns_pass()
            self._part.commits.wake()

    def _let_turns_pass(self) -> None:
        if not self._turns_left:
            self._loop.call_soon(self._turn, context=self._part.context)
        self._turns_left = SETTLING_TURNS

    def _live_branches(self) -> "dict[asyncio.Task[Any], None]":
        self._branches = {branch: None for branch in self._branches if not branch.done()}
        return self._branches

    def _turn(self) -> None:
        self._turns_left -= 1
        if self._turns_left:
            self._loop.call_soon(self._turn, context=self._part.context)
        else:
            self._part.background.guard(self._go_on)

    # Waiting.

    def _stir(self) -> None:
        if self._asleep:
            self._asleep = False
            self.attempt.sleeping -= 1
            self.attempt.began = time.monotonic()

    def _reclaim(self) -> None:
        """Before anything more is admitted. Code that has gone straight to its next call needs no slots back."""
        if not self._waiters and not self.closed:
            self._part.attempts.reclaim(self.attempt)

    def _rest(self) -> None:
        if not self._waiters:
            self._stir()
            self._reclaim()
            return
        if not self.attempt.lent:
            self._part.attempts.lend(self.attempt)
        if not self._asleep:
            self._asleep = True
            self.attempt.sleeping += 1
            self._part.clock.nudge()
        if self._timer is None and (not self.holds_slots or self.attempt.task.facts.crashes):
            self._linger(LINGER)

    def _linger(self, seconds: float) -> None:
        due = self._part.now() + seconds + LINGER * self._made / 1000
        self._timer = self._part.timers.call_at(due, self._consider_leaving, self._made, self.delivered, seconds)

    def _consider_leaving(self, made: int, delivered: int, waited: float) -> None:
        self._timer = None
        if not self._waiters or self._is_leaving():
            return
        if (made, delivered) != (self._made, self.delivered):
            self._linger(LINGER)
        elif self._asleep and all(map(self._is_far_off, self._waiters)) and self._only_waits():
            if self.attempt.task.facts.crashes:
                self._part.acquit(self.attempt.task)
            if not self.holds_slots:
                self._part.leave(self)
        else:
            self._linger(waited * 2)

    def _is_far_off(self, step: Step) -> bool:
        if step.attempt is not None or step.ticket or step.wanted:
            return False
        if step.state != "up_for_retry" and not (step.state in PARKED and step.wait is not None and step.wait.durable):
            return False
        return step.timer is None or bool(step.timer.when > self._part.now() + HORIZON)

    def _only_waits(self, locks_too: bool = False) -> bool:
        assert self.attempt.future is not None
        return only_waits([self.attempt.future, *self._live_branches()], set(self._waiters.values()), locks_too)

    def _watch_for_stall(self) -> None:
        if self._stall_check is None and self._waiters:
            self._check_later(0 if self._out_of_turn else _FIRST_LOOK, len(self._owed), time.monotonic())

    def _check_later(self, delay: float, owed: int, since: float) -> None:
        self._stall_check = self._loop.call_later(delay, self._check, delay, owed, since, context=self._part.context)

    def _check(self, delay: float, owed: int, since: float) -> None:
        """Whether the replay waits for answers that are not due, and does nothing else."""
        self._stall_check = None
        if self._is_leaving() or not self._owed or not self._waiters:
            return
        if owed != len(self._owed) or self._turns_left or self.large_answers.busy:
            self._watch_for_stall()
            return
        stood = time.monotonic() - since
        # Whatever cancelled a call, such as asyncio's timeout, may take as long again.
        gave_up = stood > PATIENCE and not any(step.state == "skipped" for step in self._held)
        if gave_up or self._only_waits(locks_too=stood > LOCK_PATIENCE):
            self._part.background.guard(self._break_stall)
        else:
            self._check_later(min(delay * 2 or _FIRST_LOOK, 1.0), owed, since)

    def _break_stall(self) -> None:
        if answered := [step for step in self._waiters if step.order and step not in self._held]:
            step = min(answered, key=attrgetter("order"))
            self._answers.remove(step)
            self.delivered, self._out_of_turn = max(self.delivered, step.order), True
            self._resume([step])
        else:
            unknown = [step for step in self._held if step.number not in self.calls.steps]
            assert self.attempt.future is not None
            in_a_set = bool(unknown) and loops_over_a_set([self.attempt.future, *self._live_branches()])
            self._part.diverged(self, self._owed[0], unknown, in_a_set)

    def close(self) -> None:
        """Branches that the code left behind are cancelled as they wait, and can make no further call."""
        self.closed = True
        for timer in (self._timer, self._stall_check):
            if timer is not None:
                timer.cancel()
        for future in self._waiters.values():
            future.cancel()
        self._branches, self.raised, self.ti.journal = {}, [], None
