"""A process that does not lead: its commands go through the store, and it reads events from there."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from aioflow.core.records import EventRow
from aioflow.engine.events.stream import EventHub
from aioflow.engine.node.inbox import unpack_reply
from aioflow.engine.support.clock import resolve
from aioflow.engine.support.commands import Envelope
from aioflow.engine.support.log import log
from aioflow.exceptions import EngineStopped, StoreError
from aioflow.model.support.access import Actor
from aioflow.store.election import Election
from aioflow.store.queries.inbox import Message
from aioflow.store.store import Store
from aioflow.store.stored_secrets import StoredSecrets

POLL = 0.5
# The most commands in one commit, and how many collected replies are worth a commit to delete.
PAGE = 500
_ALWAYS_SECRET = ("set_variable", "set_connection")


class Follower:
    def __init__(
        self, store: Store, hub: EventHub, election: Election, secrets: StoredSecrets, on_sent: Callable[[], None]
    ) -> None:
        self.store = store
        self.hub = hub
        self.election = election
        self.secrets = secrets
        self.pending: dict[str, asyncio.Future[Message]] = {}
        self.reads_events = True
        """False while this process leads, and so publishes them itself."""
        self._on_sent = on_sent
        self._prefix, self._numbers = uuid.uuid4().hex, count()
        self._heard_at = 0.0
        self._outbox: list[Message] = []
        self._collected: list[str] = []
        self._to_write, self._news = asyncio.Event(), asyncio.Event()
        self._reading = asyncio.Lock()
        self._listening = False
        self._secrets_stamp: str | None = None
        hub.on_interest = self._news.set

    @property
    def unanswered_for(self) -> float:
        return time.monotonic() - self._heard_at if self.pending else 0.0

    async def submit(self, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> Any:
        request = f"{self._prefix}-{next(self._numbers)}"
        is_secret = (arguments["command"] if name == "for_attempt" else name).startswith(_ALWAYS_SECRET)
        message = self.store.inbox.message(request, Envelope.of(name, arguments, actor).encode(), is_secret)
        if not self.pending:
            self._heard_at = time.monotonic()
        reply = self.pending[request] = asyncio.get_running_loop().create_future()
        self._outbox.append(message)
        self._to_write.set()
        return unpack_reply(self.store.inbox.open(await reply))

    async def write(self) -> None:
        """All the commands that gather while one commit is under way share the next."""
        while True:
            await self._to_write.wait()
            self._listen()
            sending, self._outbox = self._outbox[:PAGE], self._outbox[PAGE:]
            steps = self.store.inbox.send(sending, self._collected)
            self._collected = []
            if not self._outbox:
                self._to_write.clear()
            await self.store.write_with_retry(steps)
            self.election.notify_leader()
            self._on_sent()

    async def read(self) -> None:
        fault = ""
        while True:
            self._news.clear()
            self._listen()
            try:
                await self.catch_up()
                fault = ""
            except StoreError as error:
                if str(error) != fault:
                    log(logging.ERROR, "the store cannot be read; trying again", reason=str(error))
                fault = str(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL if self.reads_events or self.pending else None):
                    await self._news.wait()

    def poke(self) -> None:
        self._news.set()

    async def catch_up(self) -> None:
        async with self._reading:
            while await self._read_once():
                pass

    async def refresh_secrets(self, stamp: str | None) -> None:
        """Have the variables and connections be at least as new as they were at this stamp."""
        async with self._reading:
            # A leader's own are ahead of the store.
            if self.reads_events:
                await self._load_secrets(stamp)

    async def _load_secrets(self, stamp: str | None) -> None:
        if stamp != self._secrets_stamp:
            await self.secrets.load(self.store)
            self._secrets_stamp = stamp

    def close(self, reason: EngineStopped) -> None:
        for reply in self.pending.values():
            if not reply.done():
                reply.set_exception(reason)

    def _listen(self) -> None:
        """A process that awaits nothing is not woken by every commit."""
        wanted = bool(self.pending) or (self.reads_events and self.hub.has_listeners)
        if wanted != self._listening:
            self._listening = wanted
            self.election.listen(self._news.set if wanted else None, as_leader=False)

    async def _read_once(self) -> bool:
        """True if there may be more."""
        hub = self.hub
        if not self.reads_events and not self.pending:
            return False
        detailed = self.reads_events and hub.has_listeners
        known = hub.last_seq
        after = known if detailed else None
        last_seq, stamp, replies, events = await self.store.inbox.news(self._prefix, after)
        if self.reads_events:
            if last_seq < known:
                hub.rewind(last_seq)
            await self._load_secrets(stamp)
            if not hub.has_listeners:
                hub.last_seq = max(hub.last_seq, last_seq)
            for commit in events:
                self._publish(*commit)
        for reply in replies:
            if (waiter := self.pending.pop(reply.id, None)) is not None:
                resolve(waiter, reply)
                self._collected.append(reply.id)
                self._heard_at = time.monotonic()
        if len(self._collected) >= PAGE:
            self._to_write.set()
        return self.reads_events and hub.last_seq < last_seq

    def _publish(self, last_seq: int, at: float, rows: Sequence[EventRow]) -> None:
        if last_seq > self.hub.last_seq:
            if last_seq - len(rows) > self.hub.last_seq:
                self.hub.wake_run_waiters()
            self.hub.publish(last_seq, at, rows)
