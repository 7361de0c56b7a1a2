"""Threads that compute are few, and threads that block may be many.

Each thread that computes makes the loop wait for the GIL at every system call. So jobs of one kind wait in a queue,
which a few threads work off, and more of them only as those are seen to block. The loop does all the counting, and a
thread only takes the next job, so there is no lock.

A running thread cannot be paused, so a kind remembers how long it blocked and computed, and its next jobs are held
back. A thread counts as computing if its own clock moves while the loop's timers are late. Its share of a core says
little, since the GIL divides one core among all threads.
"""

import asyncio
import contextvars
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aioflow.engine.support.threads import Job, Threads

T = TypeVar("T")

FEW = 2
# Seconds over which a kind's threads are watched. A thread that wants the GIL wakes several times in that.
PERIOD = 0.02
# While no job waits, threads are watched only for one period in this many.
_SELDOM = 10
# Threads that use less of a core than this, together, are at most polling.
_LEAST_SHARE = 0.02
# A kind is judged by about this many seconds of its latest computing.
_MEMORY = 10.0
_MOST_REMEMBERED = 4096
# Where a thread's time cannot be read from another thread, none is held back.
_CAN_TELL = hasattr(time, "pthread_getcpuclockid")


class _Worker:
    """A thread, for as long as it works off one kind's jobs."""

    __slots__ = ("clock", "job", "seen")

    def __init__(self) -> None:
        self.clock = 0
        self.job: object = None
        self.seen: tuple[object, float] = None, 0.0
        """Its job and its thread's time at the last look."""


class _Kind:
    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.allowed = FEW if _CAN_TELL else sys.maxsize
        self.workers: set[_Worker] = set()
        self.jobs: OrderedDict[object, tuple[Job, Callable[[], None] | None]] = OrderedDict()
        self.watched = False
        # Seconds that its threads were seen to spend in each way.
        self.blocked = self.computed = 0.0

    @property
    def ceiling(self) -> int:
        """With this many threads, a few compute on average. It holds back jobs that block first and compute later."""
        return FEW + int(FEW * self.blocked / self.computed) if self.computed else sys.maxsize

    def learn(self, blocked: float, computed: float) -> None:
        kept = _MEMORY / max(self.computed + computed, _MEMORY)
        self.blocked, self.computed = (self.blocked + blocked) * kept, (self.computed + computed) * kept


class Computing:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._kinds: dict[Hashable, _Kind] = {}

    async def run(
        self, name: Hashable, function: Callable[[Any], T], argument: Any, begins: Callable[[], None] | None,
        done: Callable[[], None],
    ) -> T:  # fmt: skip
        """As `Threads.run`, for a job of the kind that has this name. `begins` is called once it has its turn."""
        kind = self._kinds.get(name) or self._kinds.setdefault(name, _Kind(name))
        future: asyncio.Future[tuple[T, BaseException | None]] = self._loop.create_future()
        must_wait = len(kind.workers) >= kind.allowed
        if begins is not None and not must_wait:
            begins()
            begins = None
        kind.jobs[future] = (contextvars.copy_context(), function, (argument,), future, done), begins
        if not must_wait:
            self._add_worker(kind)
        elif not kind.watched:
            self._watch(kind, time.monotonic())
        try:
            result, error = await future
        except asyncio.CancelledError:
            if kind.jobs.pop(future, None) is not None:
                done()
            raise
        if error is not None:
            raise error
        return result

    def _add_worker(self, kind: _Kind) -> None:
        kind.workers.add(worker := _Worker())
        ended = partial(self._worker_ended, kind, worker)
        self._threads.submit((contextvars.Context(), self._work, (kind, worker), self._loop.create_future(), ended))

    def _work(self, kind: _Kind, worker: _Worker) -> None:
        """In a thread. If too many of them stop at once, `_worker_ended` makes up for that."""
        worker.clock = time.pthread_getcpuclockid(threading.get_ident()) if _CAN_TELL else 0
        while len(kind.workers) <= kind.allowed:
            try:
                worker.job, (job, begins) = kind.jobs.popitem(last=False)
            except KeyError:
                break
            if begins is not None:
                # The loop may have closed long before a stuck job returned.
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(begins, context=self._context)
            self._threads.do(job)
        worker.job = None

    def _worker_ended(self, kind: _Kind, worker: _Worker) -> None:
        kind.workers.remove(worker)
        if kind.jobs and len(kind.workers) < kind.allowed:
            self._add_worker(kind)
        elif not kind.workers and not kind.watched:
            self._rest(kind)

    def _rest(self, kind: _Kind) -> None:
        kind.allowed = FEW
        if not kind.computed or len(self._kinds) > _MOST_REMEMBERED:
            del self._kinds[kind.name]

    def _watch(self, kind: _Kind, last_look: float) -> None:
        kind.watched = True
        _time_used(kind)
        self._loop.call_later(PERIOD, self._look, kind, last_look, time.monotonic(), context=self._context)

    def _look(self, kind: _Kind, last_look: float, since: float) -> None:
        used, now = _time_used(kind), time.monotonic()
        if are_computing(used, now - since):
            kind.learn(used.count(0) * (now - last_look), sum(used) * (now - last_look) / (now - since))
            kind.allowed = min(FEW + used.count(0), kind.ceiling)
        else:
            kind.learn(len(used) * (now - last_look), 0)
            if kind.jobs:
                running = sum(worker.job is not None for worker in kind.workers)
                kind.allowed = min(max(kind.allowed, 2 * running), kind.ceiling)
        for _ in range(min(len(kind.jobs), kind.allowed - len(kind.workers))):
            self._add_worker(kind)
        if kind.jobs:
            self._watch(kind, now)
        elif len(kind.workers) > FEW:
            self._loop.call_later(PERIOD * (_SELDOM - 1), self._watch, kind, now, context=self._context)
        else:
            kind.watched = False
            if not kind.workers:
                self._rest(kind)


def are_computing(used: list[float], elapsed: float) -> bool:
    """From the time that each thread used since the last look. The look is late if they kept the GIL from the loop."""
    late = elapsed - PERIOD > 0.8 * sys.getswitchinterval()
    return late and used.count(0) * 2 <= len(used) and sum(used) > _LEAST_SHARE * elapsed


def _time_used(kind: _Kind) -> list[float]:
    """By each job that was already running at the last look."""
    used = []
    for worker in kind.workers:
        if (job := worker.job) is not None:
            # Its thread may have just ended, if the pool has closed.
            with suppress(OSError):
                (same, before), worker.seen = worker.seen, (job, time.clock_gettime(worker.clock))
                if same is job:
                    used.append(worker.seen[1] - before)
    return used
