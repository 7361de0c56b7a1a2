"""State changes, in order and with no gaps. A subscriber that falls behind reads the store, and holds up no other."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from datetime import datetime
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple, Self

from aioflow.core.records import Errors, EventRow
from aioflow.engine.support.clock import resolve
from aioflow.engine.support.log import log_events
from aioflow.exceptions import EngineStopped, InvalidRequest, StoreError
from aioflow.model.states import FINISHED, TASK_STATES, RunState, TaskState
from aioflow.store.queries.events import (
    DAG_ID,
    MAP_INDEX,
    REASON,
    RUN_ID,
    SLICE,
    STATE,
    TASK_ID,
    TRY_NUMBER,
    Commit,
    of_runs,
    state_of,
)
from aioflow.store.records import moment
from aioflow.store.store import Store


class Notice(StrEnum):
    """What an event has in place of a state when the state of its task or run has not changed."""

    SLA_MISSED = "sla_missed"
    POSTED = "posted"
    """A message was posted to the run. The event's `reason` is its name."""
    PUBLISHED = "published"
    """The task has added a value to its run's `updates()`."""


# The most events that stay in memory for subscribers that are a little behind.
RECENT = 10_000
_TASK_STATES: dict[str, TaskState | Notice | None] = {**TASK_STATES, **{notice.value: notice for notice in Notice}}
_PUBLISHED = Notice.PUBLISHED.value
_RUN_STATES: dict[str, RunState | Notice] = {state.value: state for state in (*RunState, *Notice)}


class Event(NamedTuple):
    """A change of a run's or a task's state, published once it is on disk.

    `seq` numbers events without gaps. An event of the run itself has no `task_id`. `state` is None for a task that was
    cleared. `reason` is the error or other cause, if there is one.
    """

    seq: int
    at: datetime
    dag_id: str
    run_id: str
    task_id: str | None
    """None for an event of the run itself."""
    map_index: int
    try_number: int
    state: TaskState | RunState | Notice | None
    """None when a task has been cleared."""
    reason: str = ""


class _AnyIteration:
    def __init__(self, task_id: str) -> None:
        self._task_id, self._prefix = task_id, f"{task_id}@"

    def __contains__(self, stored_id: Any) -> bool:
        return stored_id is not None and bool(stored_id == self._task_id or stored_id.startswith(self._prefix))


class EventFilter(NamedTuple):
    dag_id: str | None = None
    run_id: str | None = None
    task_id: str | None = None
    state: str | Collection[str] | None = None
    kind: str | None = None

    def conditions(self) -> list[tuple[int, Container[Any]]]:
        """Places in a stored event, and the values that each may have."""
        states = {self.state} if isinstance(self.state, str) else set(self.state or ())
        if unknown := states - _TASK_STATES.keys():
            raise InvalidRequest(f"{unknown.pop()!r} is not a state. The states are: {', '.join(TaskState)}.")
        if self.kind not in (None, "run", "task"):
            raise InvalidRequest(f"kind= takes 'run' or 'task', not {self.kind!r}.")
        if not all(isinstance(name, str | None) for name in (self.dag_id, self.run_id, self.task_id)):
            raise InvalidRequest("dag_id=, run_id= and task_id= each take one id, as text.")
        ids = (DAG_ID, self.dag_id), (RUN_ID, self.run_id)
        wanted: list[tuple[int, Container[Any]]] = [(place, {name}) for place, name in ids if name is not None]
        if self.task_id is not None:
            wanted.append((TASK_ID, _AnyIteration(self.task_id)))
        return [*wanted, (STATE, states)] if states else wanted


def check_since(since: object) -> None:
    if since is not None and (not isinstance(since, int) or since < 0):
        raise InvalidRequest(f"since= takes the seq of the last event that you have seen, or 0, not {since!r}.")


def concerns(commit: Commit, dag_id: str) -> bool:
    return any(row[DAG_ID] == dag_id for row in commit.rows)


class EventHub:
    def __init__(self, store: Store, last_seq: int) -> None:
        self.store = store
        self.last_seq = last_seq
        self.rewinds = self.highest_lost_seq = 0
        self.leads = False
        """Whether this process is the leader, which publishes its own commits and logs them."""
        self.log_changes = log_events
        self.closed: EngineStopped | None = None
        self.died = False
        self.subscribers: set[Events] = set()
        self.is_handled: Callable[[int], bool] = lambda seq: True
        """Whether this process's named handlers have passed that `seq`."""
        self.on_interest: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._recent: deque[Commit] = deque()
        self._sleepers: list[asyncio.Future[None]] = []
        self._run_waiters: dict[tuple[str, str, bool], list[asyncio.Future[str]]] = {}

    @property
    def has_listeners(self) -> bool:
        return bool(self.subscribers or self._run_waiters or self._sleepers)

    def publish(self, last_seq: int, at: float, rows: Sequence[EventRow], errors: Errors | None = None) -> None:
        recent = self._recent
        if recent and recent[-1].last_seq != last_seq - len(rows):
            recent.clear()
        self.last_seq = last_seq
        if self.subscribers:
            # What all have read would only give the garbage collector more to walk.
            spent = max(last_seq - RECENT, min([subscriber.read_to for subscriber in self.subscribers]))
            while recent and recent[0].last_seq <= spent:
                recent.popleft()
            recent.append(Commit(last_seq, at, rows))
        elif recent:
            recent.clear()
        if self._sleepers:
            self._wake_subscribers()
        if waiters := self._run_waiters:
            for row in rows if _PUBLISHED in map(state_of, rows) else of_runs(rows):
                if (ended := row[TASK_ID] is None and row[STATE] in FINISHED) or row[STATE] == _PUBLISHED:
                    for or_update in (True, False) if ended else (True,):
                        for waiter in waiters.pop((row[DAG_ID], row[RUN_ID], or_update), ()):
                            resolve(waiter, row[STATE])
        if self.leads:
            self.log_changes(rows, errors or {})

    def expect_end(self, dag_id: str, run_id: str, or_update: bool = False) -> "asyncio.Future[str]":
        if self.closed is not None:
            raise self.closed
        waiter: asyncio.Future[str] = self._loop.create_future()
        self._run_waiters.setdefault((dag_id, run_id, or_update), []).append(waiter)
        if not self.leads:
            self.on_interest()
        return waiter

    def forget(self, dag_id: str, run_id: str, waiter: "asyncio.Future[str]", or_update: bool = False) -> None:
        waiters = self._run_waiters.get((dag_id, run_id, or_update))
        if waiters and waiter in waiters:
            waiters.remove(waiter)
            if not waiters:
                del self._run_waiters[dag_id, run_id, or_update]

    def wake_run_waiters(self) -> None:
        """Events were pruned before they were read, so whoever waits for a run must look at its row."""
        waiters, self._run_waiters = self._run_waiters, {}
        for waiter in (waiter for group in waiters.values() for waiter in group):
            resolve(waiter, "")

    def rewind(self, last_seq: int) -> None:
        """The store has lost its last events, and will give their numbers to others."""
        self.highest_lost_seq = max(self.highest_lost_seq, self.last_seq)
        self.last_seq, self.rewinds = last_seq, self.rewinds + 1
        self._recent.clear()
        self._wake_subscribers()
        self.wake_run_waiters()

    def check_not_rewound(self, rewinds: int) -> None:
        if rewinds != self.rewinds:
            raise StoreError("The store has lost its last events, as after a failover. Begin to read them again.")

    def close(self, reason: EngineStopped, died: bool) -> None:
        self.closed, self.died = reason, died
        self._wake_subscribers()
        for waiters in self._run_waiters.values():
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(reason)
        self._run_waiters.clear()

    async def moved_past(self, seq: int) -> bool:
        """Wait for an event past `seq`. False if the engine stops first."""
        rewinds = self.rewinds
        while seq >= self.last_seq:
            self.check_not_rewound(rewinds)
            if self.closed is not None:
                return False
            sleeper = self._loop.create_future()
            self._sleepers.append(sleeper)
            if not self.leads and not self.subscribers:
                self.on_interest()
            try:
                await sleeper
            except asyncio.CancelledError:
                if sleeper in self._sleepers:
                    self._sleepers.remove(sleeper)
                raise
        return True

    async def after(self, seq: int) -> Sequence[Commit]:
        """The next commits with an event past `seq`, waiting for one if need be. Nothing after the engine's end."""
        if seq < self.last_seq:
            # A subscriber that is behind and never awaits would otherwise keep the loop to itself.
            await asyncio.sleep(0)
        elif not await self.moved_past(seq):
            if self.died and self.closed is not None:
                raise self.closed
            return ()
        recent = self._recent
        if recent and recent[0].follows <= seq < recent[-1].last_seq:
            newer = []
            for commit in reversed(recent):
                if commit.last_seq <= seq:
                    break
                newer.append(commit)
            return [commit for commit in reversed(newer) if commit.last_seq <= newer[-1].last_seq + SLICE]
        if self.closed is not None:
            raise self.closed
        return await self.store.events.after(seq)

    def _wake_subscribers(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            resolve(sleeper)


class Events:
    """An async iterator of events, which ends when the engine stops. `position` is the last `seq` it has passed."""

    def __init__(self, hub: EventHub, since: int | None, wanted: EventFilter) -> None:
        check_since(since)
        self._hub = hub
        self._from_now, self._rewinds = since is None, hub.rewinds
        self.read_to = self.position = hub.last_seq if since is None else since
        self._wanted = wanted.conditions()
        self._of_runs = None if wanted.kind is None else wanted.kind == "run"
        self._ready: Iterator[Event] = iter(())

    async def __aenter__(self) -> Self:
        hub = self._hub
        last_seq = hub.last_seq
        if not hub.leads or self.position > last_seq:
            # A follower reads events only while something listens, so its position may be out of date.
            last_seq = await hub.store.meta.last_event_seq()
            if not hub.has_listeners and not hub.leads:
                hub.last_seq = max(hub.last_seq, last_seq)
            if self._from_now:
                self.read_to = self.position = last_seq
            hub.on_interest()
        if self.position > last_seq:
            raise InvalidRequest(
                f"since={self.position} is past the last event, {last_seq}. If it comes from another store, or from "
                "before a backup was restored, use since=0."
            )
        self._rewinds = hub.rewinds
        hub.subscribers.add(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._hub.subscribers.discard(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while (event := next(self._ready, None)) is None:
            self.position = self.read_to
            self._hub.check_not_rewound(self._rewinds)
            commits = await self._hub.after(self.read_to)
            if not commits:
                raise StopAsyncIteration
            first = commits[0].follows + 1
            if self.read_to and first > self.read_to + 1:
                raise InvalidRequest(
                    f"The events after {self.read_to} have been pruned, up to {first - 1}. "
                    "Use since=0 to start from the oldest that is kept."
                )
            self._ready, self.read_to = self._unpack(commits, self.read_to), commits[-1].last_seq
        self.position = event.seq
        return event

    def at_hand(self) -> list[Event]:
        """Up to a slice of the next events, of those that need no wait."""
        events = list(islice(self._ready, SLICE))
        if events:
            self.position = events[-1].seq
        return events

    def _unpack(self, commits: Sequence[Commit], after: int) -> Iterator[Event]:
        new, of_runs = tuple.__new__, self._of_runs
        for last, seconds, rows in commits:
            first = last - len(rows) + 1
            chosen: Iterable[tuple[int, EventRow]] = islice(enumerate(rows, first), max(after + 1 - first, 0), None)
            for place, values in self._wanted:
                chosen = [pair for pair in chosen if pair[1][place] in values]
            if of_runs is not None:
                chosen = [pair for pair in chosen if (pair[1][TASK_ID] is None) is of_runs]
            at = moment(seconds)
            for seq, row in chosen:
                task_id = row[TASK_ID]
                state = (_RUN_STATES if task_id is None else _TASK_STATES)[row[STATE]]
                reason = row[REASON] if len(row) > REASON else ""
                yield new(
                    Event,
                    (seq, at, row[DAG_ID], row[RUN_ID], task_id, row[MAP_INDEX], row[TRY_NUMBER], state, reason),
                )
