"""One `async with` of an engine. A supervisor task owns all its background work, apart from the caller's."""

import asyncio
import contextvars
import logging
from contextlib import AsyncExitStack
from typing import Any

import anyio

from aioflow.connections.secrets import Vault
from aioflow.engine.clock import Clock, resolve
from aioflow.engine.events import EventHub
from aioflow.engine.history import History
from aioflow.engine.home import FileLock, open_database
from aioflow.engine.journal import log
from aioflow.engine.leader import Leader
from aioflow.engine.options import Options
from aioflow.engine.rows import Rows
from aioflow.engine.sources import Source
from aioflow.engine.stored_secrets import StoredSecrets
from aioflow.exceptions import EngineStopped, HomeInUse
from aioflow.model.attempt import format_error
from aioflow.store.store import Store


class Session:
    history: History
    hub: EventHub

    def __init__(self, settings: Options, source: Source, clock: Clock, secrets: StoredSecrets | None) -> None:
        self.settings = settings
        self.source = source
        self.clock = clock
        self.leader: Leader | None = None
        self.failure: EngineStopped | None = None
        self.secrets = StoredSecrets(Vault(settings.home))
        self.secrets.fallback = secrets
        loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[None] = loop.create_future()
        self._leave: asyncio.Future[None] = loop.create_future()
        self._supervisor = loop.create_task(self._supervise(), context=contextvars.Context())

    async def started(self) -> None:
        try:
            await asyncio.wait([self._ready, self._supervisor], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._supervisor.cancel()
            raise
        if not self._ready.done():
            self._supervisor.result()

    async def close(self) -> None:
        """The shutdown runs to its end even if the caller is cancelled meanwhile."""
        resolve(self._leave)
        cancelled: asyncio.CancelledError | None = None
        while not self._supervisor.done():
            try:
                # A caller's anyio scope repeats its cancellation, which would make this loop spin.
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([self._supervisor])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled
        if not self._supervisor.cancelled():
            self._supervisor.result()

    async def submit(self, name: str, arguments: dict[str, Any]) -> Any:
        assert self.leader is not None
        return await self.leader.submit(name, arguments)

    async def _supervise(self) -> None:
        settings = self.settings
        async with AsyncExitStack() as stack:
            if self.source.path is None:
                await self.source.load(self.secrets)
            database = await open_database(settings.home, settings.database)
            stack.push_async_callback(database.aclose)
            store = Store(database)
            lock = FileLock(settings.home / "leader.lock")
            if not lock.acquire():
                raise HomeInUse(f"Another engine is running on {settings.home}. Stop it, or give this one another home.")
            stack.callback(lock.release)
            if self.source.path is not None:
                await self.secrets.load(store)
                await self.source.load(self.secrets)
            self.history = History(store, Rows(self.secrets.vault))
            self.hub = EventHub(store, await store.last_seq())
            stack.callback(self.hub.close, EngineStopped("The engine stopped before the run ended. It will go on."))
            leader = Leader(settings, self.clock, self.history, self.hub, self.secrets)
            stack.push_async_callback(leader.stop)
            await leader.start(self.source.dags, self.source.start_paused)
            self.leader = leader
            resolve(self._ready)
            await asyncio.wait([self._leave, leader.failure], return_when=asyncio.FIRST_COMPLETED)
            if leader.failure.done():
                self._fail(leader.failure.result())

    def _fail(self, error: BaseException) -> None:
        log(logging.CRITICAL, "the engine has died", reason=format_error(error))
        self.failure = EngineStopped(f"The engine has died of {error!r}. What was committed is safe: start it again.")
        self.failure.__cause__ = error
        self.hub.close(self.failure)
