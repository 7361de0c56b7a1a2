"""The waits that share one check, and the rounds in which it is asked.

A round visits only the waits that have an answer or a near deadline. The rest take their count of checks from the group
when it is read, so idle waits stay out of the processor's cache.
"""

import asyncio
import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import islice
from math import floor, inf, log2
from typing import Any, Protocol

from aioflow.engine.support import collector
from aioflow.engine.support.clock import Timer, Timers
from aioflow.engine.support.pacing import paced
from aioflow.model.host import Host
from aioflow.model.runtime.checks import Answer, Check, NotYet, Outage, Pace, Watch, ask

# How many waits get their answers between looks at the time.
SLICE = 200
# Routine rounds fall on multiples of this many seconds.
GRID = 0.5
# How long an overdue wait goes on waiting for its turn, if its check has no time limit.
PATIENCE = 60.0

_log = logging.getLogger("aioflow.watches")


class Owner(Protocol):
    """What a group needs of `SharedChecks`."""

    host: Host
    timers: Timers

    def enqueue(self, group: "Group") -> None:
        """Call `group.round()` when the `concurrency` of its check's `lane` has room."""

    def favour(self, group: "Group") -> None:
        """If the group is queued, move it ahead of routine rounds."""

    def deliver(self, watch: Watch, answer: Answer) -> None: ...


class Group:
    """A full round asks about every key, once per interval. An early round asks only about the urgent keys.

    A full round visits only the waits that have an answer or a near deadline. The rest catch up with it when read.
    """

    __slots__ = (
        "armed_for", "busy", "check", "due", "early_at", "ending", "hinted", "limits", "members", "owner", "paces",
        "rounds_begun", "rounds_done", "serial", "size", "timer", "unsubscribe", "urgent", "urgent_at",
    )  # fmt: skip

    def __init__(self, owner: Owner, first: Watch) -> None:
        self.owner = owner
        self.check: Check = first.check
        # Most keys have one wait, which is not worth a dict.
        self.members: dict[Hashable, Watch | dict[Watch, None]] = {}
        self.urgent: dict[Hashable, None] | None = None
        # A heap of the waits whose deadlines are still far, and the keys of those that have come off it.
        self.limits: list[Watch] = []
        self.ending: dict[Hashable, None] | None = None
        # How many waits have each pace, by when they began if that matters to it.
        self.paces: dict[Pace, dict[float, int]] = {}
        self.due = self.urgent_at = self.armed_for = inf
        self.early_at = -inf
        self.serial = self.size = self.rounds_begun = self.rounds_done = 0
        self.busy = self.hinted = False
        self.timer: Timer | None = None
        self.unsubscribe: Callable[[], None] | None = None
        try:
            self.unsubscribe = self.check.subscribe(owner.host, self.nudge)
        except Exception:
            _log.exception("%s cannot listen for hints, and is only polled", type(self.check).__name__)

    def add(self, watch: Watch) -> None:
        key, wait = watch.key, watch.wait
        watch.check, watch.serial, watch.timer = self.check, self.serial, None
        watch.checks, watch.last_answer, watch.rounds = wait.checks, wait.last_answer, self.rounds_begun
        watch.limit = inf if wait.deadline is None else wait.deadline
        present = self.members.get(key)
        if present is None:
            self.members[key] = watch
            self._inform(self.check.joined, key)
        elif isinstance(present, dict):
            present[watch] = None
        else:
            self.members[key] = {present: None, watch: None}

        self._count(watch, 1)
        if watch.limit < inf:
            heappush(self.limits, watch)
            # It is emptied in the end, which leaves no cycle through it.
            collector.hide(self.limits)

        now = self.owner.timers.now()
        pause = watch.pace.pause(now - (wait.since or now))
        # A wait that has a due time is back from judging an answer, and is not new.
        self.due = min(self.due, now + pause if wait.due is None else wait.due)
        if watch.limit < self.due:
            self._remind(watch, watch.limit)
        if wait.due is None:
            self.hurry((key,), min(self.check.min_gap, pause))
        else:
            self._arm()

    def remove(self, watch: Watch) -> None:
        self.catch_up(watch)
        watch.wait.checks, watch.wait.last_answer = watch.checks, watch.last_answer
        self._count(watch, -1)
        watch.token = None
        if len(self.limits) > 2 * self.size:
            self.limits = [each for each in self.limits if each.token is not None]
            heapify(self.limits)
        if watch.timer is not None:
            watch.timer.cancel()
            watch.timer = None
        present = self.members[watch.key]
        if isinstance(present, dict) and len(present) > 1:
            del present[watch]
        else:
            del self.members[watch.key]
            if self.ending:
                self.ending.pop(watch.key, None)
            self._inform(self.check.left, watch.key)

    def catch_up(self, watch: Watch) -> None:
        """Give the wait the count and the answer of the rounds that have passed over it."""
        if watch.rounds < self.rounds_done:
            watch.checks += self.rounds_done - watch.rounds
            watch.last_answer, watch.rounds = self.check.absent.reason, self.rounds_done

    def close(self) -> None:
        self.busy = True
        self.members.clear()
        self.limits.clear()
        if self.timer is not None:
            self.timer.cancel()
        if self.unsubscribe is not None:
            self._inform(self.unsubscribe)

    def next_check(self, watch: Watch) -> float:
        urgent = self.urgent is not None and watch.key in self.urgent
        return min(self.urgent_at if urgent else inf, self.due, watch.limit)

    def nudge(self, keys: Iterable[Hashable] | None) -> None:
        waited_for = self.members if keys is None else [key for key in keys if key in self.members]
        if waited_for:
            self.hinted = True
            self.hurry(waited_for, self.check.min_gap / 10)
            self.owner.favour(self)

    def hurry(self, keys: Iterable[Hashable], gap: float) -> None:
        """Ask about these keys as soon as `gap` seconds have passed since the last early round."""
        if self.urgent is None:
            self.urgent = {}
        self.urgent.update(dict.fromkeys(keys))
        self.urgent_at = min(self.urgent_at, max(self.owner.timers.now(), self.early_at + gap))
        self._arm()

    async def round(self) -> None:
        try:
            keys, full = self._start_round()
            for at in range(0, len(keys), self.check.batch_size):
                await self._ask(keys[at : at + self.check.batch_size], full)
        finally:
            self.busy, self.rounds_done = False, self.rounds_begun
        self._arm()

    def expire(self) -> None:
        """Time out the waits whose last check is later than one call may take, as behind calls to a slow server."""
        now = self.owner.timers.now()
        latest = now - (self.check.time_limit or PATIENCE)
        self._note_deadlines(latest)
        for watch in list(self._watches_of(list(self.ending or ()))):
            if watch.limit <= latest:
                reason = NotYet("none in time, since checks of its kind are slow to answer")
                self.owner.deliver(watch, Answer(reason, now, self.due))

    def _count(self, watch: Watch, change: int) -> None:
        self.size += change
        began = (watch.wait.since or inf) if watch.pace.backoff else inf
        counts = self.paces.setdefault(watch.pace, {})
        counts[began] = counts.get(began, 0) + change
        if not counts[began]:
            del counts[began]
            if not counts:
                del self.paces[watch.pace]

    def _inform(self, hook: Callable[..., None], *arguments: Any) -> None:
        """These run inside the engine's own steps, which a user's error must not break."""
        try:
            hook(*arguments)
        except Exception:
            _log.exception("A hook of %s raised", type(self.check).__name__)

    def _start_round(self) -> tuple[list[Hashable], bool]:
        now = self.owner.timers.now()
        keys = [key for key in self.urgent or () if key in self.members]
        self.urgent, self.urgent_at, self.hinted = None, inf, False
        if now < self.due:
            self.early_at = now
            if len(keys) < len(self.members):
                return keys, False
        self.due = self._next_round(now) if self.members else inf
        self.rounds_begun += 1
        return list(self.members), True

    def _next_round(self, now: float) -> float:
        """The group pauses as briefly as its most eager wait."""
        pause, eager = inf, next(iter(self.paces))
        for pace, began in self.paces.items():
            if (own := pace.pause(now - max(began))) < pause:
                pause, eager = own, pace
        due, slack = now + eager.vary(pause), pause * eager.jitter
        # Where they may, groups fall due together, since waking an idle process costs more than a round does.
        if 0 < slack < inf:
            grid = min(slack / 2, GRID)
            return min(max(round(due / grid) * grid, now + pause - slack), now + pause + slack)
        if 0 < (leeway := pause * self.check.leeway) < pause:
            # A power of two divides a time exactly.
            return due - due % 2.0 ** min(floor(log2(leeway)), 0)
        return due

    async def _ask(self, keys: list[Hashable], full: bool) -> None:
        self.serial += 1
        asked_at = self.owner.timers.now()
        found: Mapping[Any, Any] = {}
        absent: Any = self.check.absent
        failure, cancellations = None, _cancellations()
        try:
            found = await ask(self.check, self.owner.host, keys)
        except BaseException as error:
            # The count alone proves nothing: before Python 3.13, a TaskGroup that fails leaves it raised.
            if isinstance(error, asyncio.CancelledError) and _cancellations() > cancellations:
                raise
            failure = Answer(None, asked_at, self.due, error, error.__traceback__)
            absent = NotYet(str(error)) if isinstance(error, Outage) else None

        self._note_deadlines(asked_at)
        # Keys that were left out need no visit. Those of an early round do, since it is not counted for them later.
        if full and failure is None and type(absent) is NotYet and absent.again_at is None:
            ending = self.ending or ()
            keys = [key for key in keys if key in found or key in ending] if found or ending else []
        if not keys:
            return
        watches = self._watches_of(keys)
        async for some in paced(iter(lambda: list(islice(watches, SLICE)), [])):
            for watch in some:
                # One that joined after the question was put must not get its answer.
                if watch.token is None or watch.serial == self.serial:
                    continue
                self.catch_up(watch)
                watch.rounds = self.rounds_begun
                value = found.get(watch.key, absent)
                if failure is not None and (value is None or not watch.tolerates_outages):
                    self.owner.deliver(watch, failure)
                else:
                    self._tell(watch, value, asked_at)

    def _note_deadlines(self, asked_at: float) -> None:
        while self.limits and self.limits[0].limit <= max(self.due, asked_at):
            watch = heappop(self.limits)
            if watch.token is not None:
                self.ending = self.ending or {}
                self.ending[watch.key] = None

    def _watches_of(self, keys: list[Hashable]) -> Iterator[Watch]:
        for key in keys:
            present = self.members.get(key, ())
            if isinstance(present, Watch):
                yield present
            else:
                yield from list(present)

    def _tell(self, watch: Watch, value: Any, asked_at: float) -> None:
        if type(value) is not NotYet:
            value = watch.screened(value)
            if isinstance(value, Exception):
                self.owner.deliver(watch, Answer(None, asked_at, self.due, value, value.__traceback__))
                return
            if type(value) is not NotYet:
                self.owner.deliver(watch, Answer(value, asked_at, self.due))
                return
        if asked_at >= watch.limit:
            if value.again_at is None or watch.limit != watch.wait.deadline:
                self.owner.deliver(watch, Answer(value, asked_at, self.due))
                return
            watch.limit = value.again_at
        watch.checks += 1
        watch.last_answer = value.reason
        if value.again_at is not None:
            self._remind(watch, min(value.again_at, watch.limit))
        elif watch.limit < self.due:
            # Only a deadline that falls before the next round needs a timer of its own.
            self._remind(watch, watch.limit)

    def _remind(self, watch: Watch, when: float) -> None:
        if watch.timer is not None:
            watch.timer.cancel()
        gap = min(self.check.min_gap, watch.pace.interval)
        watch.timer = self.owner.timers.call_at(when, functools.partial(self.hurry, (watch.key,), gap))

    def _arm(self) -> None:
        when = min(self.due, self.urgent_at)
        if self.busy or when >= self.armed_for:
            return
        if self.timer is not None:
            self.timer.cancel()
        if when <= self.owner.timers.now():
            self._fire()
        else:
            self.armed_for, self.timer = when, self.owner.timers.call_at(when, self._fire)

    def _fire(self) -> None:
        self.armed_for, self.timer, self.busy = inf, None, True
        self.owner.enqueue(self)
        if self.hinted:
            self.owner.favour(self)


def _cancellations() -> int:
    task = asyncio.current_task()
    return 0 if task is None else task.cancelling()
