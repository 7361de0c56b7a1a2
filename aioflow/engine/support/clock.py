"""Time, which is injected, and the engine's one heap of timers on top of it."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from heapq import heapify, heappop, heappush
from typing import Any, Protocol

from aioflow.engine.support import collector

_SLICE = 500
_SPENT = (None,)
_UNMARKED = nullcontext()


class Cancellable(Protocol):
    def cancel(self) -> Any: ...


class Clock:
    """The wall clock. `aioflow.testing.VirtualClock` stands in for it in tests."""

    now: Callable[[], float] = staticmethod(time.time)

    def alarm(self, when: float, callback: Callable[[], None]) -> Cancellable:
        """Call back at `when`, or sooner."""
        # The loop's clock ignores a step of the wall clock or a suspend, so the wall is read again each second.
        return asyncio.get_running_loop().call_later(min(when - self.now(), 1.0), callback)

    def busy(self) -> AbstractContextManager[None]:
        """Mark work that takes real time, so that virtual time waits for it."""
        return _UNMARKED

    def follow(self, is_idle: Callable[[], bool]) -> Callable[[], None]:
        """Let virtual time wait until this says so. Gives the function that undoes it."""
        return lambda: None

    def nudge(self) -> None:
        """Say that something followed may have gone idle."""


class Timer(list[Any]):
    """[when, order, callback, owner, *arguments]: one list, so that the heap compares it at C speed."""

    __slots__ = ()

    @property
    def when(self) -> float:
        return float(self[0])

    @property
    def pending(self) -> bool:
        return self[2] is not None

    def cancel(self) -> None:
        if self[2] is not None:
            owner, self[2:] = self[3], _SPENT
            owner.cancelled()


class Timers:
    def __init__(self, clock: Clock, on_error: Callable[[BaseException], None]) -> None:
        self.now = clock.now
        self.busy = clock.busy
        self._clock = clock
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._heap: list[Timer] = []
        collector.hide(self._heap)
        self._order = self._dead = 0
        self._alarm: Cancellable | None = None
        self._alarm_at = float("inf")

    def call_at(self, when: float, callback: Callable[..., object], *arguments: Any) -> Timer:
        self._order += 1
        timer = Timer((when, self._order, callback, self, *arguments))
        heappush(self._heap, timer)
        if when < self._alarm_at:
            self._arm(when)
        return timer

    async def sleep(self, seconds: float) -> None:
        woken = self._loop.create_future()
        timer = self.call_at(self.now() + seconds, resolve, woken)
        try:
            await woken
        finally:
            timer.cancel()

    def cancelled(self) -> None:
        self._dead += 1
        if self._dead > 64 and self._dead * 2 > len(self._heap):
            self._heap[:] = [timer for timer in self._heap if timer[2] is not None]
            heapify(self._heap)
            self._dead = 0

    @property
    def overdue(self) -> bool:
        return bool(self._heap) and self._heap[0][0] <= self.now()

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = float("-inf")
        self._heap.clear()
        collector.reveal(self._heap)

    def _arm(self, when: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = when
        # A fresh context, or the timers would carry the context variables of whoever set the first.
        if when <= self.now():
            self._alarm = self._loop.call_soon(self._fire, context=self._context)
        else:
            self._alarm = self._context.copy().run(self._clock.alarm, when, self._fire)

    def _fire(self) -> None:
        heap, now = self._heap, self.now()
        self._alarm, self._alarm_at = None, float("-inf")
        try:
            for _ in range(_SLICE):
                if not heap or (heap[0][0] > now and heap[0][2] is not None):
                    break
                timer = heappop(heap)
                callback, arguments = timer[2], timer[4:]
                if callback is None:
                    self._dead -= 1
                else:
                    timer[2:] = _SPENT
                    callback(*arguments)
        except Exception as error:
            self._on_error(error)
        self._alarm_at = float("inf")
        if heap:
            self._arm(heap[0][0])
        self._clock.nudge()


def resolve(future: "asyncio.Future[Any]", result: Any = None) -> None:
    """Its waiter may have been cancelled."""
    if not future.done():
        future.set_result(result)
