"""Commit, then act. Whenever the writer is free it commits all that has gathered, in one transaction."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import orjson

from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes, Errors, EventRow, LiveTask
from aioflow.core.transitions import Transitions
from aioflow.engine.events.stream import EventHub
from aioflow.engine.support.background import Background
from aioflow.engine.support.clock import Clock, resolve
from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import LONG_STEP, give_way
from aioflow.exceptions import EngineStopped, StoreError, UnstorableValue
from aioflow.store.database import (
    BARRIER,
    Execute,
    Query,
    Refusal,
    Row,
    Step,
    Table,
    Upsert,
    ValueRefused,
    delete,
)
from aioflow.store.election import Election
from aioflow.store.retry import retry_store
from aioflow.store.schema import EVENTS, LARGE_XCOMS, RUNS, TASKS, TRIES
from aioflow.store.store import Store

# How many tasks one commit starts.
BURST = 256
_TROUBLE = "the store cannot commit; nothing starts until it can"

Undo = Callable[[], object] | None
"""Takes back what was changed in memory along with a row, if the store refuses the row."""


class Starter(Protocol):
    def admit(self, most: int, starting: list[Any]) -> bool:
        """Add attempts to `starting`, which awaits the commit. True if others needed no commit, and have begun."""

    def launch(self, attempts: list[Any]) -> None: ...


class Cache(Protocol):
    def review(self, runs: Iterable[LiveRun]) -> tuple[list[Row], list[LiveRun]]:
        """The rows to write for the runs that a commit touches, and which of them may then leave memory."""

    def evict(self, leaving: Sequence[LiveRun]) -> None: ...


class Receipt:
    """The rows and runs that one command makes inside its `with` block, so that a refusal of one can reach it."""

    __slots__ = ("_commits", "_task", "made", "on_refusal", "refusal")

    def __init__(self, commits: "Commits", on_refusal: Callable[[UnstorableValue], object] | None = None) -> None:
        self._commits = commits
        self.on_refusal: tuple[Callable[[UnstorableValue], object], ...] = (on_refusal,) if on_refusal else ()
        self.made: list[tuple[Hashable, Undo]] = []
        """A run, a table and a row's key, or the `id` of a statement's parameters."""
        self.refusal: UnstorableValue | None = None

    def __enter__(self) -> Self:
        self._task = asyncio.current_task(self._commits.loop)
        self._commits.open_receipts[self._task] = self
        return self

    def __exit__(self, *error: object) -> None:
        self._commits.open_receipts.pop(self._task, None)
        self._commits.batch.receipts.append(self)

    def refuse(self, error: UnstorableValue) -> None:
        for callback in self.on_refusal if self.refusal is None else ():
            callback(error)
        self.refusal = error


class Batch:
    """What the next commit holds besides runs and tasks, and what follows it."""

    __slots__ = ("after", "large_xcoms", "receipts", "rows", "starting", "statements", "waiters")

    def __init__(self) -> None:
        self.rows: dict[Table, dict[Row, Row | None]] = {}
        self.statements: dict[str, list[Row]] = {}
        self.large_xcoms: list[list[Row]] = []
        """The rows of steps, which still hold values that have yet to be searched for secrets."""
        self.starting: list[Any] = []
        self.after: list[Callable[[], object]] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.receipts: list[Receipt] = []


@dataclass(slots=True)
class Draft:
    """A commit that has been taken from memory, and has yet to land."""

    steps: list[Step]
    events: list[EventRow]
    batch: Batch
    tasks: list[LiveTask]
    leaving: list[LiveRun]
    errors: Errors

    def absorb(self, later: "Draft", touched: Collection[LiveRun]) -> None:
        self.steps += (BARRIER, *later.steps)
        self.events += later.events
        self.tasks += later.tasks
        self.errors |= later.errors
        self.leaving = [run for run in self.leaving if run not in touched] + later.leaving
        for name in ("starting", "after", "waiters", "receipts", "large_xcoms"):
            getattr(self.batch, name).extend(getattr(later.batch, name))


class Commits:
    def __init__(
        self, core: Transitions, clock: Clock, background: Background, store: Store, hub: EventHub, election: Election
    ) -> None:
        self._core = core
        self._clock = clock
        self._background = background
        self._store = store
        self._hub = hub
        self._election = election
        self.batch = Batch()
        self.fault: StoreError | None = None
        self.starts_early = False
        """Whether some DAG is pipelined, so that attempts are worth admitting during a commit."""
        self.code_goes_on: list[Callable[[], None]] = []
        """For each task that has been given the answer to a durable call, what to call once it has had its turn."""
        self.starter: Starter | None = None
        self.cache: Cache | None = None
        self.before_start: list[Callable[[], None]] = []
        """Each may make runs, before a commit's attempts are chosen."""
        self.before_commit: list[Callable[[Changes], None]] = []
        """Each sees a commit's changes once. What it changes or puts joins the same commit."""
        self.closing: list[Callable[[Changes], None]] = []
        """Like `before_commit`, but called after all of those, so they see the final changes and make none to tasks."""
        self.on_refusal: Callable[[Draft, list[Refusal]], Awaitable[None]] | None = None
        self.on_large_xcoms: Callable[[list[Row]], None] = lambda rows: None
        self._last_seq = 0
        self.open_receipts: dict[object, Receipt] = {}
        self.never_stored: dict[LiveRun, str] = {}
        """The runs whose first row was refused, with the reason. They are in memory for a moment longer."""
        self.loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._due = self._advancing = self._ran_ahead = False
        self._sleeping: asyncio.Future[None] | None = None
        self._writing: Batch | None = None
        self._closed: BaseException | None = None

    async def restore(self) -> None:
        self._last_seq = await self._store.meta.last_event_seq()

    def transitions(self) -> Transitions:
        """The rules, set to this instant. Whatever is changed through them is committed next."""
        self._core.now = self._clock.now()
        self.wake()
        return self._core

    def wake(self) -> None:
        self._due = True
        if self._sleeping is not None:
            resolve(self._sleeping)
            self._sleeping = None
        elif self.starts_early and self._writing is not None and not self._advancing:
            self._advancing = True
            self.loop.call_soon(self._advance_meanwhile, context=self._context)

    def put(self, table: Table, row: Row, undo: Undo = None) -> None:
        key = tuple(row[: len(table.key)])
        self.batch.rows.setdefault(table, {})[key] = self._store.codec.sealed(table, row) if table.sealed else row
        # By its key, since a row that is refused takes with it the one that it replaced in this batch.
        self.attribute((table.name, key), undo)
        self.wake()

    def drop(self, table: Table, *key: Any) -> None:
        self.batch.rows.setdefault(table, {})[key] = None
        self.attribute((table.name, key))
        self.wake()

    def keep(self, table: Table, *key: Any) -> None:
        """Take back a `drop` that has not been committed."""
        self.batch.rows.get(table, {}).pop(key, None)

    def execute(self, statement: Query, undo: Undo = None) -> None:
        """Run a statement in the next commit, after its rows are written."""
        sql, parameters = statement
        self.batch.statements.setdefault(sql, []).append(parameters)
        self.attribute(id(parameters), undo)
        self.wake()

    def attribute(self, made: Hashable, undo: Undo = None) -> None:
        """Note it on the receipt of the command that is running, if one is."""
        if self.open_receipts and (receipt := self.open_receipts.get(asyncio.current_task(self.loop))) is not None:
            receipt.made.append((made, undo))

    def if_refused(self, callback: Callable[[], object]) -> None:
        """Call back, in time to join the same commit, if the store refuses a row of the command that is running."""
        if (receipt := self.open_receipts.get(asyncio.current_task(self.loop))) is not None:
            receipt.on_refusal += (lambda error: callback(),)

    def confirm_with_commit(self, run: LiveRun) -> None:
        """The command is about to answer that this run exists, though its first row may not have landed."""
        if self.never_stored and run in self.never_stored:
            raise UnstorableValue(self.never_stored[run])
        self.attribute(run)

    def then(self, callback: Callable[[], object]) -> None:
        """Call back once all that has changed so far is on disk."""
        self.batch.after.append(callback)
        self.wake()

    def committed(self) -> "asyncio.Future[None]":
        """Resolves once all that has changed so far is on disk."""
        if self._closed is not None:
            raise self._closed
        future = self.loop.create_future()
        self.batch.waiters.append(future)
        self.wake()
        return future

    @property
    def idle(self) -> bool:
        return self._sleeping is not None or self.fault is not None

    async def run(self) -> None:
        transitions, admission = self._core, self._core.admission
        while True:
            if not self._due:
                self._sleeping = self.loop.create_future()
                self._clock.nudge()
                await self._sleeping
            if len(transitions.changes.tasks) > LONG_STEP:
                await give_way()
            if self.code_goes_on:
                # So that a step's end shares this commit with the start of the next.
                await asyncio.sleep(0)
                while self.code_goes_on:
                    self.code_goes_on.pop()()
            if self._advance():
                # Checks that have just begun often end at once, and then share this commit with their successors.
                await asyncio.sleep(0)
                self._advance()
            transitions.record_queued(8 if admission.has_work else BURST)
            launched = await self._commit()
            if (
                transitions.mappings.jobs
                or transitions.unrecorded
                or (admission.has_work and not self._background.stopping)
            ):
                self._due = True
            if launched and not self._due:
                # A task that ends in its first step is then seen in that turn of the loop, not the next.
                await asyncio.sleep(0)

    def close(self, reason: EngineStopped) -> None:
        self._closed = reason
        for batch in (self._writing, self.batch):
            for waiter in batch.waiters if batch else ():
                if not waiter.done():
                    waiter.set_exception(reason)

    def _advance(self) -> bool:
        transitions = self._core
        transitions.now = self._clock.now()
        stopping = self._background.stopping
        for prepare in () if stopping else self.before_start:
            prepare()
        if transitions.mappings.jobs:
            transitions.mappings.do_jobs(BURST * 2)
        starter, starting = self.starter, self.batch.starting
        began = not stopping and starter is not None and starter.admit(BURST - len(starting), starting)
        self._ran_ahead |= began
        return began

    def _advance_meanwhile(self) -> None:
        self._advancing = False
        if self.fault is None and self._closed is None:
            self._background.guard(self._advance)
            # The commit that this call was woken for may have been taken already.
            self._due |= bool(self._core.changes.runs)

    def _take(self) -> Draft:
        transitions = self._core
        changes = transitions.changes
        for observe in self.before_commit:
            observe(changes)
        for observe in self.closing:
            observe(changes)
        run_rows, leaving = ([], []) if self.cache is None else self.cache.review(changes.runs)
        batch, self.batch, transitions.changes = self.batch, Batch(), Changes()
        self._due = False
        return Draft(
            self._steps(changes, batch, run_rows), changes.events, batch, changes.tasks, leaving, changes.errors
        )

    async def _commit(self) -> bool:
        """True if it started tasks."""
        draft = self._take()
        at = self._core.now
        batch = self._writing = draft.batch
        if self.starts_early:
            self._store.database.may_block, self._ran_ahead = not self._ran_ahead, False
        if draft.steps or draft.events:
            await self._land(draft, at)
            self._last_seq += len(draft.events)
            self._election.notify_followers()
        else:
            await asyncio.sleep(0)
        self._writing = None
        if batch.starting and self.starter is not None:
            self.starter.launch(batch.starting)
        for callback in batch.after:
            callback()
        if draft.events:
            self._hub.publish(self._last_seq, at, draft.events, draft.errors)
        for waiter in batch.waiters:
            if not waiter.done():
                waiter.set_result(None)
        if draft.leaving and self.cache is not None:
            self.cache.evict(draft.leaving)
        for task in draft.tasks:
            if task.mapped_task is not None and task.state == "success":
                task.mapped_task.pack(task)
        return bool(batch.starting)

    async def _land(self, draft: Draft, at: float) -> None:
        unexplained = False
        while True:
            while draft.batch.large_xcoms:
                rows = draft.batch.large_xcoms.pop()
                rows[:] = await self._store.codec.of_large_xcoms(rows)
                self.on_large_xcoms(rows)
            steps, events = draft.steps, draft.events
            if events:
                steps = [Upsert(EVENTS, [(self._last_seq + len(events), at, orjson.dumps(events).decode())]), *steps]
            try:
                return await self.write(steps)
            except ValueRefused:
                refusals = await retry_store(_TROUBLE, self._store.database.sift, draft.steps, on_fault=self._note)
                # Once, the cause may have gone meanwhile. Twice, it is the events' own row, and they cannot have a gap.
                if self.on_refusal is None or (unexplained and not refusals):
                    raise
                unexplained = not refusals
            await self.on_refusal(draft, refusals)
            touched = self._core.changes.runs
            draft.absorb(self._take(), touched)

    def _steps(self, changes: Changes, batch: Batch, run_rows: list[Row]) -> list[Step]:
        steps: list[Step] = []
        if run_rows:
            steps.append(Upsert(RUNS, run_rows))
        if changes.tasks:
            task_rows, large = self._store.codec.of_tasks(changes.tasks)
            steps.append(Upsert(TASKS, task_rows))
            if large:
                steps.append(Upsert(LARGE_XCOMS, large))
                batch.large_xcoms.append(large)
        if changes.tries:
            steps.append(Upsert(TRIES, self._store.codec.of_tries(changes.tries)))
        for table, rows in batch.rows.items():
            if dropped := [key for key, row in rows.items() if row is None]:
                steps.append(delete(table, dropped))
            if kept := [row for row in rows.values() if row is not None]:
                steps.append(Upsert(table, kept))
        if batch.statements:
            steps += [Execute(sql, rows) for sql, rows in batch.statements.items()]
        return steps

    async def write(self, steps: list[Step]) -> None:
        """Memory is already ahead of the store, so a commit is tried until it lands."""
        await retry_store(_TROUBLE, self._election.write, steps, on_fault=self._note)
        if self.fault is not None:
            self.fault = None
            log(logging.WARNING, "the store commits again")

    def _note(self, fault: StoreError) -> None:
        self.fault = fault
