"""Leadership on PostgreSQL: a lease that is checked inside each commit, with NOTIFY to say that there is news."""

import asyncio
import contextvars
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import asyncpg

from aioflow.exceptions import StoreError
from aioflow.store.advisory import AdvisoryLocks
from aioflow.store.database import Row, Step
from aioflow.store.election import LeadershipLost
from aioflow.store.postgres import PostgresDatabase
from aioflow.store.process_identity import is_dead, own_identity

# As shares of the lease: how often it is renewed, when its holder stops trusting it, and when it passes on.
RENEW, TRUST, EXPIRE = 0.1, 0.7, 0.95
# The wait for a renewal is counted in ticks of this share of the lease. However long a stall of this process is, it
# takes one tick, so the server still has the others to say whether anyone has taken over.
TICK, TICKS = 0.02, 15
# The leader notifies followers only for this many seconds after one has said that it listens.
LISTENING = 3.0
# Where sessions are shared there is no LISTEN, and listeners are told to look every this many seconds.
POLL = 0.1

_TAKEN = "Another process has taken the lease."
_BEHIND = "The store has lost commits, as after a failover to a replica that lagged. Work goes on from what it holds."
_BLOCKED = (
    "the lease has run out, but a transaction of another PostgreSQL role holds it; "
    "end that transaction, and give all engines the same role"
)
_TAKE = """
    WITH taken AS (
        UPDATE lease SET epoch = epoch + 1, holder = ?, expires = clock_timestamp() + make_interval(secs => ?)
        WHERE epoch = (SELECT epoch FROM fence WHERE epoch = ? FOR UPDATE SKIP LOCKED)
        AND (? OR expires < clock_timestamp()) RETURNING epoch
    )
    UPDATE fence SET epoch = taken.epoch, commits = ? FROM taken RETURNING fence.epoch
"""
# A leader that vanished in mid-statement keeps a row locked, and no timeout of the server's covers that.
_END_STUCK_COMMIT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity, lease, fence
    WHERE (backend_xid = lease.xmax OR backend_xid = fence.xmax) AND lease.epoch = ? AND pg_has_role(usesysid, 'USAGE')
    AND xact_start < clock_timestamp() - interval '0.25 s'
"""


class LeaseElection:
    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self.locks = AdvisoryLocks(database)
        self.trust_span = database.lease * TRUST
        self._loop = asyncio.get_running_loop()
        self._holder = f"{own_identity()} {os.urandom(4).hex()}"
        self._epoch = self._landed = self._commits = 0
        self._trusted_until = 0.0
        self._blocked = -1, 0.0
        self._lost: str | None = "This process does not lead."
        self._trust_changed = asyncio.Event()
        self._writer: Any = None
        self._commit_timeout = 0.0
        self._last_steps: Sequence[Step] | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._listeners: dict[bool, Callable[[], None] | None] = {True: None, False: None}
        self._subscribers: dict[str, Callable[[], None]] = {}
        self._listened_until = self._announced_at = 0.0
        self._unsent: set[str] = set()
        self._to_send = asyncio.Event()
        self._notifier = self._loop.create_task(self._keep_notifying(), context=contextvars.Context())

    async def take(self, on_lost: Callable[[LeadershipLost], None]) -> bool:
        # A lease that is ours already was taken by a call whose reply was lost, or outlasted our trust in it.
        [(epoch, holder, expired)] = await self._ask("SELECT epoch, holder, expires < clock_timestamp() FROM lease")
        vacant = holder == self._holder or is_dead(holder)
        if not expired and not vacant:
            return False
        await self._ask(_END_STUCK_COMMIT, epoch)
        began = time.monotonic()
        # A replica that lagged can give out an epoch again, so each term also numbers its commits from its own start.
        first = secrets.randbits(62)
        taken = await self._ask(_TAKE, self._holder, self._database.lease * EXPIRE, epoch, vacant, first)
        if taken:
            self._epoch, self._trusted_until = taken[0][0], began + self.trust_span
            self._landed = self._commits = first
            self._lost = None
            self._renewal = self._loop.create_task(self._keep_lease(on_lost), context=contextvars.Context())
            self._notify("elected")
        elif expired:
            self._note_blocked(epoch, began)
        return bool(taken)

    def _note_blocked(self, epoch: int, now: float) -> None:
        """A standby that only loses a race sees another epoch next time."""
        blocked_epoch, since = self._blocked
        if epoch != blocked_epoch:
            self._blocked = epoch, now
        elif now - since > self._database.lease:
            self._blocked = epoch, now
            logging.getLogger("aioflow").error(_BLOCKED)

    async def is_taken(self) -> bool:
        [[(holder, live)]] = await self._database.read([("SELECT holder, expires > clock_timestamp() FROM lease", ())])
        return bool(live) and not is_dead(holder)

    async def leave(self) -> None:
        renewal, self._renewal = self._renewal, None
        self._lose("This process has given up the lease.")
        if self._writer is not None:
            self._writer.terminate()
            self._writer = None
        if renewal is None:
            return
        renewal.cancel()
        await asyncio.wait([renewal])
        # If the server is away, the lease runs out by itself.
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(2):
                await self._set_expiry(-1)

    async def write(self, steps: Sequence[Step]) -> None:
        """Commits are numbered, so that one whose reply was lost is not applied twice when it is tried again."""
        await self.until_trusted()
        if steps is not self._last_steps:
            self._last_steps, self._commits, self._commit_timeout = steps, self._commits + 1, self._database.lease
        database = self._database
        with database.explained():
            try:
                if self._writer is None or self._writer.is_closed():
                    self._writer = await database.connect()
                async with asyncio.timeout(self._commit_timeout):
                    await database.commit(self._writer, steps, (self._epoch, self._landed, self._commits))
            except asyncpg.RaiseError as error:
                # It may be in a transaction that has failed.
                self._writer.terminate()
                if error.message != "landed":
                    raise self._lose(_BEHIND if error.message == "behind" else _TAKEN) from None
            except BaseException as error:
                if isinstance(error, TimeoutError):
                    # The reply may be lost, or the commit may only be large.
                    self._commit_timeout *= 2
                if self._writer is not None:
                    self._writer.terminate()
                raise
        self._last_steps, self._landed = None, self._commits
        # A process that was frozen here must not go on to start what it has just recorded.
        await self.until_trusted()

    def listen(self, on_notify: Callable[[], None] | None, as_leader: bool) -> None:
        self._listeners[as_leader] = on_notify
        if on_notify is not None and not as_leader and time.monotonic() - self._announced_at > LISTENING / 3:
            self._notify("listening")

    def notify_leader(self) -> None:
        self._notify("leader")

    def notify_followers(self) -> None:
        if time.monotonic() < self._listened_until:
            self._notify("followers")

    def subscribe(self, name: str, on_notify: Callable[[], None] | None) -> None:
        self._subscribers.pop(name, None)
        if on_notify is not None:
            self._subscribers[name] = on_notify

    def notify(self, name: str) -> None:
        self._notify(name)

    async def aclose(self) -> None:
        await self.leave()
        self.locks.close()
        self._notifier.cancel()
        await asyncio.wait([self._notifier])

    def is_trusted(self) -> bool:
        return time.monotonic() <= self._trusted_until

    async def until_trusted(self) -> None:
        while not self.is_trusted():
            if self._lost is not None:
                raise LeadershipLost(self._lost)
            self._trust_changed.clear()
            await self._trust_changed.wait()

    def _lose(self, why: str) -> LeadershipLost:
        self._lost, self._trusted_until = why, 0.0
        self._trust_changed.set()
        return LeadershipLost(why)

    async def _set_expiry(self, seconds: float) -> int | None:
        """The number of the last commit that the store holds, or None if the lease is not ours."""
        sql = (
            "UPDATE lease SET expires = clock_timestamp() + make_interval(secs => ?) WHERE epoch = ? AND holder = ? "
            "RETURNING (SELECT commits FROM fence)"
        )
        rows = await self._ask(sql, seconds, self._epoch, self._holder)
        return int(rows[0][0]) if rows else None

    async def _ask(self, sql: str, *parameters: Any) -> list[Row]:
        with self._database.explained():
            async with asyncio.timeout(self._database.lease * RENEW * 3):
                return await self._database.on_lease(sql, *parameters)

    async def _keep_lease(self, on_lost: Callable[[LeadershipLost], None]) -> None:
        """A leader that is cut off gives up when its trust lapses, so that its attempts stop before another's begin."""
        lease = self._database.lease
        while self._lost is None:
            await asyncio.sleep(min(lease * RENEW, self._trusted_until - time.monotonic()))
            renewing, ticks = self._loop.create_task(self._renew()), 0
            try:
                while not renewing.done() and (self.is_trusted() or ticks < TICKS):
                    await asyncio.wait([renewing], timeout=lease * TICK)
                    ticks += 1
                if renewing.done():
                    renewing.result()
                else:
                    self._lose("The lease could not be renewed in time.")
            except Exception as error:
                self._lose(f"The lease could not be renewed: {error!r}")
            finally:
                renewing.cancel()
                if self._lost is not None and self._renewal is not None:
                    on_lost(LeadershipLost(self._lost))
                await asyncio.wait([renewing])

    async def _renew(self) -> None:
        """An unchanged epoch proves that nobody else has led meanwhile, even if the lease had run out."""
        lease = self._database.lease
        while self._lost is None:
            began, landed = time.monotonic(), self._landed
            try:
                stored = await self._set_expiry(lease * EXPIRE)
            except (StoreError, TimeoutError):
                await asyncio.sleep(lease * TICK)
                continue
            if stored is None:
                self._lose(_TAKEN)
            elif stored < landed:
                # An idle leader has no commit to learn it from.
                self._lose(_BEHIND)
            elif self._lost is None:
                self._trusted_until = began + self.trust_span
                self._trust_changed.set()
                return

    def _notify(self, topic: str) -> None:
        self._unsent.add(topic)
        self._to_send.set()

    def _on_notification(self, connection: object, pid: int, channel: str, topics: str) -> None:
        if "listening" in topics or "leader" in topics:
            self._listened_until = time.monotonic() + LISTENING
        if "elected" in topics and self._listeners[False] is not None:
            self._notify("listening")
        if "listening" in topics and self._renewal is not None:
            # It may have missed a commit while this was on its way.
            self._notify("followers")
        for as_leader, topic in ((True, "leader"), (False, "followers")):
            if topic in topics and (listener := self._listeners[as_leader]) is not None:
                listener()
        for name in self._subscribers.keys() & topics.split():
            self._subscribers[name]()

    async def _keep_notifying(self) -> None:
        database = self._database
        while True:
            with suppress(StoreError), database.explained():
                connection = await database.connect()
                try:
                    if not database.shares_sessions:
                        await connection.add_listener(database.schema, self._on_notification)
                    await self._send_notifications(connection)
                finally:
                    connection.terminate()
            await asyncio.sleep(0.5)

    async def _send_notifications(self, connection: Any) -> None:
        database = self._database
        while not connection.is_closed():
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL if database.shares_sessions else LISTENING / 3):
                    await self._to_send.wait()
            if database.shares_sessions:
                for listener in filter(None, (*self._listeners.values(), *self._subscribers.values())):
                    listener()
            self._to_send.clear()
            now = time.monotonic()
            if self._listeners[False] is not None and now - self._announced_at > LISTENING / 3:
                self._unsent.add("listening")
            topics, self._unsent = " ".join(self._unsent), set()
            if topics:
                self._announced_at = now if "listening" in topics or "leader" in topics else self._announced_at
                await connection.execute(
                    f"SET LOCAL synchronous_commit = off; SELECT pg_notify('{database.schema}', '{topics}')"
                )
