"""Offers each message to the `receive` that has waited longest. Its caller takes it, once it is in memory.

A `sleep` that is due meanwhile waits for the caller too. So a race goes by when things happened, however late.
"""

import json
from itertools import islice
from math import inf

from aioflow.core.live_run import LiveRun
from aioflow.core.records import Step
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.waits.mailboxes import Mailboxes
from aioflow.model.runtime.human_input import REQUEST_STEP
from aioflow.model.runtime.messages import Message
from aioflow.model.runtime.waits import INPUT, RECEIVE, Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.values import codec

# The key of the XCom that holds the message's name. Its payload is the call's result.
_NAME = "name"
# A call is compared with no more than this many that it may be racing.
RIVALS = 8


class Receives(Part):
    def __init__(self, context: Context, run_cache: RunCache, mailboxes: Mailboxes) -> None:
        super().__init__(context)
        self._mailboxes = mailboxes
        # By name, the receives that wait. A run's are gathered at the first need since it was loaded.
        self._lines: dict[LiveRun, dict[str, dict[Step, None]]] = {}
        self._names: dict[Step, list[str]] = {}
        mailboxes.on_post.append(self._offer)
        mailboxes.on_return.append(self._offer_all)
        run_cache.on_evict.append(self._forget)

    def join(self, step: Step) -> None:
        """It has begun, or its caller has come to it again."""
        assert step.wait is not None
        if is_receive := step.kind == RECEIVE:
            _join(self._lines_of(step.run), self._names, step)
        if step.wanted or (is_receive and step.run.facts.unread) or self._is_overdue(step.wait):
            self.transitions().steps.want(step)

    def look(self, step: Step, wait: Wait) -> None:
        if not self._is_overdue(wait):
            return
        if (
            step.kind != RECEIVE
            and not (step.run.facts.unread and self._lines_of(step.run))
            and not self.follows_answer(step)
        ):
            self.transitions().finish(step, "success")
            return
        if step.timer is not None:
            step.timer.cancel()
            step.timer = None
        self.transitions().steps.want(step)

    async def prepare(self, steps: list[Step]) -> None:
        await self._mailboxes.prepare(steps[0].run, [name for step in steps for name in self._names.get(step, ())])

    def has_older(self, rivals: list[Step], step: Step) -> bool:
        """Of calls that race, the one whose message or time came first goes first."""
        own, *others = map(self._came_at, (step, *rivals))
        return own is not None and any(other < own for other in others if other is not None)

    def precedes(self, step: Step, ended: Step) -> bool:
        """Whether its message or its time came before another call's end."""
        return (own := self._came_at(step)) is not None and own[0] < ended.ended_at

    def follows_answer(self, step: Step) -> bool:
        """Whether a person answered one of its caller's requests first, and the step of that has yet to end."""
        waits = [other.wait for other in islice(step.calls.unfinished, RIVALS) if other.name == REQUEST_STEP]
        answers = [wait.due for wait in waits if wait is not None and wait.kind == INPUT and wait.due]
        return bool(answers) and (own := self._came_at(step)) is not None and min(answers) < own[0]

    def _came_at(self, step: Step) -> tuple[float, float] | None:
        if step.order:
            return step.ended_at, inf
        if (message := self._mailboxes.peek(step, self._names.get(step, ()))) is not None:
            return message.at, message.seq
        return (step.wait.wake_at or 0, inf) if step.wait is not None and self._is_overdue(step.wait) else None

    def settle(self, step: Step) -> bool:
        """End it if there is a message for it, or its time is up."""
        assert step.wait is not None
        step.wanted = False
        message = self._mailboxes.take(step, self._names.get(step, ()))
        if message is not None:
            step.xcom = {_NAME: codec.encode(message.name), RETURN_VALUE: message.payload}
        elif not self._is_overdue(step.wait):
            return False
        self.transitions().finish(step, "success")
        return True

    def ended(self, step: Step) -> None:
        """A message that was offered to it may still be there for the next in line."""
        lines = self._lines_of(step.run)
        names = self._names.pop(step, None)
        for name in names or ():
            del lines[name][step]
            if not lines[name]:
                del lines[name]
        for name in list(lines) if names is None else names:
            self._offer(step.run, name)

    def _is_overdue(self, wait: Wait) -> bool:
        return wait.wake_at is not None and wait.wake_at <= self.now()

    def _offer(self, run: LiveRun, name: str) -> None:
        if run.calls and run.facts.unread:
            line = self._lines_of(run).get(name, ())
            if (step := next((step for step in line if not step.wanted), None)) is not None:
                self.transitions().steps.want(step)

    def _offer_all(self, run: LiveRun) -> None:
        for name in list(self._lines_of(run)) if run.calls else ():
            self._offer(run, name)

    def _lines_of(self, run: LiveRun) -> dict[str, dict[Step, None]]:
        if (lines := self._lines.get(run)) is None:
            lines = self._lines[run] = {}
            waiting = [step for step in run.unfinished_steps() if step.kind == RECEIVE and step.wait is not None]
            for step in sorted(waiting, key=lambda step: (step.started_at, step.number)):
                _join(lines, self._names, step)
        return lines

    def _forget(self, run: LiveRun) -> None:
        for line in self._lines.pop(run, {}).values():
            for step in line:
                self._names.pop(step, None)


def _join(lines: dict[str, dict[Step, None]], names: dict[Step, list[str]], step: Step) -> None:
    if step not in names and step.wait is not None:
        names[step] = json.loads(step.wait.data)
        for name in names[step]:
            lines.setdefault(name, {})[step] = None


def message_in(xcom: dict[str, str] | None) -> Message | None:
    return Message(codec.decode(xcom[_NAME]), codec.decode(xcom[RETURN_VALUE])) if xcom else None
