"""Commands from other processes. Each is taken, carried out and answered in one commit, so it happens once."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from aioflow import exceptions
from aioflow.engine.runs.commits import Receipt
from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import Envelope
from aioflow.engine.support.log import log
from aioflow.model.support.tracebacks import format_error, summarise
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.queries.inbox import Message
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import REPLIES

POLL = 1.0
PAGE = 256
# A reply that nobody has collected after this many seconds belongs to a process that has died.
REPLY_LIFE = 3600.0
# How the ids of requests from a caller's transaction begin.
POSTED_RUN, POSTED_SIGNAL, POSTED_SCHEDULE = "run", "signal", "schedule"


class Inbox(Part):
    def __init__(self, context: Context, dispatcher: Dispatcher, on_reply: Callable[[], None]) -> None:
        """`on_reply` tells this process, which may have sent commands before it came to lead."""
        super().__init__(context)
        self._dispatcher = dispatcher
        self._on_reply = on_reply
        self._notified = asyncio.Event()
        self._taken: set[str] = set()
        self._answered: list[str] = []
        self._swept_at = 0.0
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.has_overlap: Callable[[str], bool] = lambda dag_id: False

    async def serve(self) -> None:
        self.election.listen(self._notified.set, as_leader=True)
        while True:
            self._notified.clear()
            if await self.take() < PAGE:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL):
                        await self._notified.wait()

    async def aclose(self) -> None:
        self.election.listen(None, as_leader=True)

    async def take(self) -> int:
        # Forgotten only now, since a read that began before their commit could still have shown them.
        self._taken.difference_update(self._answered)
        self._answered = []
        rows = await read_with_retry(self.store.inbox.waiting, PAGE + len(self._taken))
        fresh = 0
        for message, answered in rows:
            name = message.id
            if name in self._taken:
                continue
            self._taken.add(name)
            fresh += 1
            if answered:
                # Its sender never heard that its first write had landed.
                self._close(name)
            else:
                self.background.spawn(self._carry_out(message))
        if fresh and time.time() - self._swept_at > REPLY_LIFE:
            self._swept_at = time.time()
            self.commits.execute(self.store.inbox.drop_replies_before(self._swept_at - REPLY_LIFE))
        return fresh

    async def _carry_out(self, message: Message) -> None:
        name, envelope = message.id, Envelope("", {})
        # Nobody awaits the reply to what came in a caller's transaction, so nobody would send it again.
        posted = name.startswith((POSTED_RUN, POSTED_SIGNAL, POSTED_SCHEDULE))
        try:
            envelope = Envelope.decode(self.store.inbox.open(message))
            handle = partial(self._dispatcher.handle, envelope.name, envelope.arguments, envelope.on_behalf_of)
            with Receipt(self.commits, partial(self._refused, name, envelope, posted)):
                reply = codec.encode({"value": await (self._in_turn(name, envelope, handle) if posted else handle())})
        except Exception as error:
            reply = _failure(envelope, posted, error)
        self.commits.put(REPLIES, (name, time.time(), reply))
        self._close(name)

    def _refused(self, name: str, envelope: Envelope, posted: bool, error: Exception) -> None:
        """This joins the commit that holds the first reply, so nobody reads that one."""
        self.commits.execute(self.store.inbox.replace_reply(name, _failure(envelope, posted, error)))

    async def _in_turn(self, name: str, envelope: Envelope, handle: Callable[[], Awaitable[Any]]) -> Any:
        """Requests for one run, signal or schedule keep their order, and outlast a store that cannot be read."""
        subject, dag_id = name.rpartition(" ")[0], envelope.arguments.get("dag_id", "")
        if name.startswith(POSTED_RUN) and self.has_overlap(dag_id):
            # Their order decides which of the DAG's triggers wins.
            subject = f"dag {dag_id}"
        async with self._turns.setdefault(subject, asyncio.Lock()):
            return await read_with_retry(handle)

    def _close(self, name: str) -> None:
        self.commits.execute(self.store.inbox.remove(name))
        self.commits.then(partial(self._closed, name))

    def _closed(self, name: str) -> None:
        self._answered.append(name)
        self._on_reply()


def _failure(envelope: Envelope, posted: bool, error: Exception) -> str:
    names = {"command": envelope.name, "actor": envelope.actor, "dag_id": envelope.routing_key}
    if posted:
        log(logging.ERROR, "a request from a caller's transaction was dropped", **names, reason=summarise(error))
    elif not isinstance(error, exceptions.AirflowException):
        log(logging.ERROR, "a command failed", **names, reason=format_error(error))
    kind = next(kind for kind in type(error).__mro__ if kind is Exception or kind in vars(exceptions).values())
    return codec.encode({"error": kind.__name__, "message": mask(str(error))})


def unpack_reply(text: str) -> Any:
    reply = codec.decode(text)
    if "error" not in reply:
        return reply["value"]
    kind = getattr(exceptions, reply["error"], exceptions.AirflowException)
    raise (exceptions.AirflowException if kind is exceptions.MissingExtra else kind)(reply["message"])
