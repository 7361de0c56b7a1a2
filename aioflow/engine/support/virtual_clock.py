"""A clock that moves only when it is told to."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from aioflow.engine.support.clock import Cancellable, Clock, resolve


class _Alarm:
    def __init__(self, alarms: "set[_Alarm]", when: float, callback: Callable[[], None]) -> None:
        self.alarms, self.when, self.callback = alarms, when, callback
        alarms.add(self)

    def cancel(self) -> None:
        self.alarms.discard(self)


class VirtualClock(Clock):
    """Give it to `Engine(clock=)`. It may outlive an engine, and serve the next.

    Only the engine's time is virtual: `asyncio.sleep` and `datetime.now()` in a task are real. `advance` waits 2 real
    seconds for a running task, or 10 for one in a worker process, and then moves on without it.
    """

    def __init__(self, start: datetime | str = "2030-01-01") -> None:
        moment = datetime.fromisoformat(start) if isinstance(start, str) else start
        self._now = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        self.now = lambda: self._now
        self._alarms: set[_Alarm] = set()
        self._followed: list[Callable[[], bool]] = []
        self._busy = 0
        self._nudged: set[asyncio.Future[None]] = set()

    @property
    def time(self) -> datetime:
        """The virtual time now."""
        return datetime.fromtimestamp(self._now, UTC)

    @property
    def next_deadline(self) -> float:
        return min((alarm.when for alarm in self._alarms), default=float("inf"))

    async def advance(self, by: timedelta | float = 0) -> None:
        """Visit each deadline in order, and let the engine finish what it can at each."""
        target = self._now + _seconds(by)
        await self.settle()
        while self._alarms and (alarm := min(self._alarms, key=lambda alarm: alarm.when)).when <= target:
            self._now = max(self._now, alarm.when)
            self._ring_due()
            await self.settle()
        self._now = max(self._now, target)

    async def jump(self, by: timedelta | float) -> None:
        """Step forwards or back in one go, as a corrected clock or a suspended machine does."""
        await self.settle()
        self._now += _seconds(by)
        self._ring_due()
        await self.advance()

    def _ring_due(self) -> None:
        """All of them, since an engine with an overdue timer never settles, and several may share this clock."""
        for alarm in sorted(self._alarms, key=lambda alarm: alarm.when):
            if alarm.when <= self._now and alarm in self._alarms:
                alarm.cancel()
                alarm.callback()

    async def settle(self) -> None:
        """Wait until nothing more can happen at this instant."""
        loop = asyncio.get_running_loop()
        calm = 0
        # One look is not enough: a finished read or a fired timer wakes its coroutine a few turns later.
        while calm < 4:
            if not self._busy and all(is_idle() for is_idle in self._followed):
                calm += 1
                await asyncio.sleep(0)
                continue
            calm = 0
            nudged = loop.create_future()
            self._nudged.add(nudged)
            timer = loop.call_later(0.005, resolve, nudged)
            try:
                await nudged
            finally:
                timer.cancel()
                self._nudged.discard(nudged)

    def alarm(self, when: float, callback: Callable[[], None]) -> Cancellable:
        return _Alarm(self._alarms, when, callback)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.nudge()

    def follow(self, is_idle: Callable[[], bool]) -> Callable[[], None]:
        self._followed.append(is_idle)
        return lambda: self._followed.remove(is_idle)

    def nudge(self) -> None:
        for nudged in self._nudged:
            resolve(nudged)


def _seconds(duration: timedelta | float) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
