"""Running jobs in a SQLite connection's thread, and sharing the GIL with it.

Waking the loop costs as much as a fast commit, so while commits are fast the loop blocks for one, at most once a turn.
During a large commit the loop works on, and blocks only to let the thread begin its next long statement.
"""

import asyncio
import contextvars
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import aiosqlite

from aioflow.exceptions import EngineStopped
from aioflow.store.sqlite_errors import explain

T = TypeVar("T")

# The longest that the loop blocks on a connection's thread, in seconds.
LONGEST_HOLD = 0.0005
# Fewer slow commits in a row than this are a checkpoint, and not a slow disk.
_SLOW_IN_A_ROW = 3


class JobConnection(sqlite3.Connection):
    job: "_Job"
    """The one that its thread is running."""

    def execute(self, sql: Any, parameters: Any = (), /) -> Any:
        """aiosqlite has no call that runs a function in its thread, so a function is passed in place of SQL."""
        return sql(self) if callable(sql) else super().execute(sql, parameters)


class _Job:
    """One function for a connection's thread."""

    __slots__ = ("_hold", "claim", "error", "function", "is_done", "is_large", "result", "seconds", "woken")

    def __init__(self, function: Callable[[Any], Any], woken: "asyncio.Future[None]") -> None:
        self.function = function
        self.woken = woken
        self.result: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self.is_done = self.is_large = False
        self._hold = threading.Lock()
        # Taken by the caller before it awaits, or by the thread when it is done. A thread that is late wakes the loop.
        self.claim = threading.Lock()

    def run(self, connection: JobConnection) -> None:
        began, connection.job = time.monotonic(), self
        try:
            self.result = self.function(connection)
        except BaseException as error:
            self.error = error
        del connection.job
        self.seconds, self.is_done = time.monotonic() - began, True
        is_awaited = not self.claim.acquire(blocking=False)
        self._release_loop()
        if is_awaited:
            with suppress(RuntimeError):
                self.woken.get_loop().call_soon_threadsafe(_wake, self.woken)

    def wait(self) -> None:
        """Leave the GIL to its thread for a moment: until it ends, or begins a long call that does without."""
        self._hold.acquire(blocking=False)
        if not self.is_done:
            self._hold.acquire(timeout=LONGEST_HOLD)

    def begin_long_call(self) -> None:
        self.is_large = True
        self._release_loop()

    def _release_loop(self) -> None:
        if self._hold.locked():
            self._hold.release()


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _run_jobs(jobs: "SimpleQueue[_Job | None]", connection: JobConnection) -> sqlite3.Cursor:
    """To aiosqlite this is one call, so that a job's result can be taken without a turn of the loop."""
    while job := jobs.get():
        job.run(connection)
        del job
    return connection.cursor()


class ConnectionThread:
    def __init__(self, connection: aiosqlite.Connection, path: Path) -> None:
        self._connection = connection
        self._path = path
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._closed = False
        self._job: _Job | None = None
        self._watch: asyncio.Handle | None = None
        self._has_held = False
        # How many jobs in a row were not worth waiting for.
        self._slow = _SLOW_IN_A_ROW
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._end_jobs = partial(self._jobs.put, None)
        # A client that is never closed closes itself at exit, and needs the thread for that.
        weakref.finalize(self, self._end_jobs).atexit = False
        serving: Any = partial(_run_jobs, self._jobs)
        # Its first step hands the call over. As a task it would be cancelled with the host's, before the last commit.
        self._serving = connection.execute_fetchall(serving).__await__()
        next(self._serving)

    @property
    def idle(self) -> bool:
        return self._job is None

    async def call(self, function: Callable[[Any], T], brief: bool = False) -> T:
        """The loop waits a moment, once a turn, for a `brief` job that is likely to end or to need the GIL no more."""
        if self._closed:
            raise EngineStopped("The engine has stopped, and its store is closed.")
        holds = brief and self._slow < _SLOW_IN_A_ROW and self._job is None and not self._has_held
        job = self._job = _Job(function, self._loop.create_future())
        self._jobs.put(job)
        try:
            if holds:
                self._has_held = True
                self._loop.call_soon(self._next_turn, context=self._context)
                job.wait()
            if job.claim.acquire(blocking=False):
                if job.is_large:
                    self._look_again(job)
                elif self._watch is None:
                    self._watch = self._loop.call_later(0.002, self._make_way, None, 0.0, context=self._context)
                await job.woken
            elif not holds:
                # Otherwise a series of calls might never give the loop a turn.
                await asyncio.sleep(0)
        finally:
            if self._job is job:
                self._job = None
        if brief:
            self._slow = 0 if job.is_large or job.seconds < LONGEST_HOLD else self._slow + 1
        if isinstance(job.error, sqlite3.Error | OSError):
            raise explain(job.error, self._path) from job.error
        if job.error is not None:
            raise job.error
        return job.result  # type: ignore[no-any-return]

    def post(self, function: Callable[[Any], object]) -> None:
        """Nobody waits for it, or hears of its failure."""
        self._jobs.put(_Job(function, self._loop.create_future()))

    def _next_turn(self) -> None:
        self._has_held = False

    def _look_again(self, job: _Job) -> None:
        """After the loop's next turn. If that is long, the thread has probably been waiting for the GIL."""
        if self._watch is not None:
            self._watch.cancel()
        due = time.monotonic() + LONGEST_HOLD
        self._watch = self._loop.call_soon(self._make_way, job, due, context=self._context)

    def _make_way(self, seen: _Job | None, due: float) -> None:
        """A loop that never idles starves other threads of the GIL, so it blocks briefly on a job that drags on."""
        job, self._watch = self._job, None
        if job is None:
            return
        if job is seen and time.monotonic() >= due:
            job.wait()
            self._look_again(job)
        else:
            self._watch = self._loop.call_later(LONGEST_HOLD, self._make_way, job, 0.0, context=self._context)

    async def aclose(self) -> None:
        self._closed = True
        self._end_jobs()
        await self._connection.close()
