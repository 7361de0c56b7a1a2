"""Starting attempts so many at a time that each turn of the loop stays short.

A read or a commit takes several turns. If those were long, jobs and reports would be late, and processes would idle.
"""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from aioflow.engine.execution.attempts import TURN

T = TypeVar("T")

# Shorter turns would mean more commits, each with fewer tasks.
TURN_SECONDS = 0.015
_FIRST_TURN = 8


class Pacer(Generic[T]):
    def __init__(self, start: Callable[[list[T]], None]) -> None:
        self._start = start
        self._waiting: deque[T] = deque()
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()

    def add(self, attempts: Iterable[T]) -> None:
        was_idle = not self._waiting
        self._waiting.extend(attempts)
        if was_idle and self._waiting:
            self._turn(_FIRST_TURN)

    def _turn(self, size: int) -> None:
        self._start([self._waiting.popleft() for _ in range(min(size, len(self._waiting)))])
        if self._waiting:
            # After their first steps.
            self._loop.call_soon(self._next_turn, size, time.monotonic(), context=self._context)

    def _next_turn(self, size: int, began: float) -> None:
        fitting = size * TURN_SECONDS / max(time.monotonic() - began, 1e-6)
        self._turn(max(1, min(round(fitting), 2 * size, TURN)))
