"""A process's lease on the attempts that it owns.

No clocks are compared. The owner trusts its lease for a while from the moment at which it began a renewal. The leader
revokes it only after seeing that renewal, and no later one, for longer than that.
"""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from aioflow.engine.support.config import Config
from aioflow.exceptions import StoreError
from aioflow.secrets.vault import Vault
from aioflow.store.home import open_database
from aioflow.store.store import Store

T = TypeVar("T")

# As shares of the lease: how often it is renewed, how soon a failure is tried again, how long one try may take, and
# when its holder stops trusting it.
RENEW, RETRY, PATIENCE, TRUST = 0.2, 0.03, 0.25, 0.7


class SideStore:
    """The store from a thread and a loop of its own, for what must go on while a task holds up the host's loop."""

    store: Store

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._opening: concurrent.futures.Future[None] | None = None
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        threading.Thread(target=self._serve, name="aioflow lease", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def open(self, config: Config, vault: Vault) -> None:
        async def opened() -> None:
            self.store = Store(await open_database(config.home, config.database, config.lease), vault)

        # Never cancelled halfway, which would leave connections open.
        self._opening = self.submit(opened())
        await asyncio.shield(asyncio.wrap_future(self._opening))

    async def aclose(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=5)

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._until_closed())
        finally:
            self._ended.set_result(None)

    async def _until_closed(self) -> None:
        await self._closed.wait()
        if self._opening is not None:
            with suppress(StoreError):
                await asyncio.wrap_future(self._opening)
                await self.store.database.aclose()


class Lease:
    def __init__(self, side: SideStore, seconds: float) -> None:
        self.id = os.urandom(8).hex()
        self.sent = 0
        """How many of its batches have landed. A store that has counted fewer has lost some, as in a failover."""
        self.revoked = False
        self.trusted_until = 0.0
        self._side = side
        self._seconds = seconds

    def is_trusted(self) -> bool:
        return time.monotonic() <= self.trusted_until

    async def until_trusted(self) -> None:
        """The caller is stopped if that never comes."""
        while not self.is_trusted():
            await asyncio.sleep(0.01)

    async def keep(self, on_renewal: Callable[[], None]) -> None:
        """Renew it until it is revoked."""
        loop = asyncio.get_running_loop()
        await asyncio.wrap_future(self._side.submit(self._keep(lambda: loop.call_soon_threadsafe(on_renewal))))

    async def _keep(self, on_renewal: Callable[[], object]) -> None:
        store, beat = self._side.store, 0
        while True:
            began, sent, beat = time.monotonic(), self.sent, beat + 1
            try:
                async with asyncio.timeout(self._seconds * PATIENCE):
                    await store.database.write(store.processes.renew(self.id, beat, time.time()))
                    stored = await store.processes.progress(self.id)
            except (StoreError, TimeoutError):
                await asyncio.sleep(self._seconds * RETRY)
                continue
            if stored is None or stored[0] != beat or stored[1] < sent:
                self.revoked, self.trusted_until = True, 0.0
                return
            self.trusted_until = began + self._seconds * TRUST
            on_renewal()
            await asyncio.sleep(began + self._seconds * RENEW - time.monotonic())
