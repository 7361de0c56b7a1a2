"""Threads for `def` tasks.

A general pool starts a thread for every job of a burst, and wakes the loop for every result. This one
grows only while jobs are stuck behind others, and hands results back in batches. Its threads are daemons,
so one that never returns cannot keep the process from exiting.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 10
Job = tuple[contextvars.Context, Callable[..., Any], tuple[Any, ...], "asyncio.Future[Any]", Callable[[], None] | None]


class Threads:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._results: deque[tuple[Job, Any, BaseException | None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle: set[threading.Thread] = set()
        self._delivering = self._closed = False
        self._watch: asyncio.TimerHandle | None = None

    async def run(self, function: Callable[..., T], *args: Any, done: Callable[[], None] | None = None) -> T:
        """Cancelling this returns at once and leaves the thread be. `done` is called when it has really ended."""
        future: asyncio.Future[tuple[T, BaseException | None]] = self._loop.create_future()
        self.submit((contextvars.copy_context(), function, args, future, done))
        result, error = await future
        if error is not None:
            raise error
        return result

    def submit(self, job: Job) -> None:
        self._jobs.put(job)
        if not self._threads:
            self._start(1)
        if self._watch is None:
            self._watch = self._loop.call_later(0.001, self._grow, context=self._context)

    def close(self) -> None:
        self._closed = True
        for _ in list(self._threads):
            self._jobs.put(None)

    def _grow(self) -> None:
        self._watch = None
        waiting = self._jobs.qsize()
        if not waiting or self._closed:
            return
        if not self._idle:
            self._start(min(waiting, len(self._threads) + 1, 32))
        self._watch = self._loop.call_later(0.001, self._grow, context=self._context)

    def _start(self, count: int) -> None:
        for _ in range(count):
            thread = threading.Thread(target=self._work, name="aioflow task", daemon=True)
            self._threads.add(thread)
            self._idle.add(thread)
            try:
                thread.start()
            except RuntimeError:
                # The system has no more threads to give, so the jobs wait for those that there are.
                self._threads.discard(thread)
                self._idle.discard(thread)
                return

    def _work(self) -> None:
        me = threading.current_thread()
        with suppress(Empty):
            while job := self._jobs.get(timeout=_IDLE_SECONDS):
                self._idle.discard(me)
                self.do(job)
                del job
                self._idle.add(me)
        self._idle.discard(me)
        self._threads.discard(me)

    def do(self, job: Job) -> None:
        """In one of these threads."""
        context, function, args, future, _ = job
        try:
            self._results.append((job, None if future.cancelled() else context.run(function, *args), None))
        except BaseException as error:
            self._results.append((job, None, error))
        if not self._delivering:
            self._delivering = True
            # The loop may have closed long before a stuck job returns.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._deliver, context=self._context)

    def _deliver(self) -> None:
        self._delivering = False
        while self._results:
            (_, _, _, future, done), result, error = self._results.popleft()
            if done is not None:
                done()
            if not future.done():
                future.set_result((result, error))
