"""A process's work for a leader in another: it holds a lease, takes jobs from the store, and reports their ends."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import anyio
import anyio.to_thread

from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.peers import protocol
from aioflow.engine.execution.peers.code import digests_of
from aioflow.engine.execution.peers.hosting import Hosting
from aioflow.engine.execution.peers.lease import PATIENCE, Lease, SideStore
from aioflow.engine.execution.peers.profile import Profile
from aioflow.engine.node.follower import Follower
from aioflow.engine.node.reloader import pause_between_looks
from aioflow.engine.node.sources import Source
from aioflow.engine.runs.part import Context
from aioflow.engine.support.clock import Clock
from aioflow.engine.support.config import Config
from aioflow.engine.support.log import log
from aioflow.engine.support.stopping import until
from aioflow.model.values.large_text import off_loop_if_large
from aioflow.store.database import Step
from aioflow.store.queries.processes import REPORTS
from aioflow.store.retry import read_with_retry, retry_store

# Seconds between looks for jobs, in case a notification is lost.
POLL = 1.0
# Seconds to wait for the last report to land.
LAST_REPORT = 5.0


class Worker:
    def __init__(
        self, config: Config, clock: Clock, source: Source, follower: Follower, only_waits: Callable[[Execution], bool]
    ) -> None:
        # Only the leader sends tasks to Dask, and only it passes on their logs.
        self.config = replace(config, queues={}, echo=None)
        self.clock = clock
        self.source = source
        self.follower = follower
        self.only_waits = only_waits
        self.follows = True
        self.changed = asyncio.Event()
        self.loading = asyncio.Lock()

    def follow(self) -> None:
        if not self.follows:
            self.follows = True
            self.changed.set()

    async def make_way(self) -> None:
        """This process is about to lead. Its attempts go on, and the leader looks after the DAG files from now on."""
        async with self.loading:
            self.follows = False
        self.changed.set()

    async def serve(self, leave: "asyncio.Future[Any]") -> None:
        leave.add_done_callback(lambda _: self.changed.set())
        while not leave.done():
            self.changed.clear()
            if not self.follows:
                await self.changed.wait()
                continue
            term = _Term(self, leave)
            try:
                await term.serve()
            finally:
                with anyio.CancelScope(shield=True):
                    await term.aclose()


class _Term:
    """All that lasts as long as one lease."""

    def __init__(self, worker: Worker, leave: "asyncio.Future[Any]") -> None:
        follower = self._follower = worker.follower
        self._worker, self._leave = worker, leave
        self._config, self._source, self._store = worker.config, worker.source, follower.store
        self._election, self._vault = follower.election, follower.secrets.vault
        self._context = Context(self._config, worker.clock, self._store, follower.hub, self._election)
        self._side = SideStore()
        self._lease = Lease(self._side, self._config.lease)
        self._hosting = Hosting(self._context, follower.secrets, follower.submit, self._side, self._lease)
        self._profile = Profile.of(self._config, self._source.name, self._source.made_at)
        self._published: Profile | None = None
        self._numbers = count(1)
        self._wake = asyncio.Event()
        self._hosting.on_news = self._wake.set
        self._has_jobs = self._is_sending = self._has_left = False
        self._unfollow = worker.clock.follow(self._is_idle)

    async def serve(self) -> None:
        worker, background, hosting = self._worker, self._context.background, self._hosting
        background.failure.add_done_callback(lambda _: worker.changed.set())
        background.serve(self._work())
        while not (self._leave.done() or self._lease.revoked or background.failure.done()):
            worker.changed.clear()
            if not worker.follows and not hosting.attempts and not self._has_jobs:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(None if worker.follows else 0.05):
                    await worker.changed.wait()
        if background.failure.done():
            raise background.failure.result()
        if self._lease.revoked:
            log(logging.ERROR, "this process lost its lease, and stops its tasks", tasks=len(hosting.attempts))
            hosting.cut_off()
        else:
            self._describe(stopping=True)
            await hosting.finish(self._config.grace)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._side.aclose)
            stack.push_async_callback(self._hosting.aclose)
            stack.callback(self._unfollow)
            stack.callback(self._context.timers.close)
            stack.callback(self._election.subscribe, self._lease.id, None)
            await self._hosting.finish(0)
            # After the last report. If that cannot be made, the lease runs out by itself.
            self._hosting.report(protocol.LEFT)
            if self._published is not None:
                await until(
                    lambda: self._has_left or self._context.background.failure.done(), time.monotonic() + LAST_REPORT
                )
            await self._context.background.aclose()

    def _describe(self, **changes: Any) -> None:
        self._profile = self._profile._replace(**changes)
        self._wake.set()

    def _is_idle(self) -> bool:
        hosting = self._hosting
        if self._is_sending or hosting.has_news or self._context.timers.overdue:
            return self._published is None
        return all(each.future is not None and self._worker.only_waits(each) for each in hosting.attempts.values())

    def _notified(self) -> None:
        self._has_jobs = True
        self._wake.set()

    async def _work(self) -> None:
        background, store = self._context.background, self._store
        await self._offer_dags()
        self._describe(key=await anyio.to_thread.run_sync(self._vault.key_id))
        await retry_store("the store cannot be opened; trying again", self._side.open, self._config, self._vault)
        self._election.subscribe(self._lease.id, self._notified)
        self._published = self._profile
        await self._write(store.processes.join(self._lease.id, self._profile.dump(), time.time()))
        background.serve(self._keep_lease())
        background.serve(self._mind_lease())
        if self._source.path is not None and self._profile.works:
            background.serve(self._follow_files())
        while not self._has_left:
            self._wake.clear()
            await self._exchange()
            try:
                async with asyncio.timeout(POLL):
                    await self._wake.wait()
            except TimeoutError:
                self._has_jobs = True

    async def _exchange(self) -> None:
        """One read and one commit serve all that has gathered since the last."""
        queries, hosting, process = self._store.processes, self._hosting, self._lease.id
        steps: list[Step] = []
        if self._has_jobs and (read := await self._receive()):
            steps.append(queries.drop(read))
            # Attempts that end at once then share this commit.
            for _ in range(2):
                await asyncio.sleep(0)
        if self._profile != self._published:
            self._published = self._profile
            steps.append(queries.describe(process, self._profile.dump()))
        entries = hosting.news()
        if entries:
            self._is_sending = True
            data = protocol.pack((next(self._numbers), entries))
            steps.append(await off_loop_if_large(len(data), queries.send, REPORTS, process, data))
            steps.append(queries.count_sent(process))
        leaves = (protocol.LEFT,) in entries
        if leaves:
            steps += queries.leave(process)
        if steps:
            self._is_sending = True
            await self._write(steps)
            self._lease.sent += bool(entries)
            self._election.notify(REPORTS)
            if entries and not leaves and type(self._worker.clock) is not Clock:
                await self._until_read()
            self._is_sending, self._has_left = False, leaves

    async def _receive(self) -> list[int]:
        self._has_jobs = False
        batches, stamp = await read_with_retry(self._store.processes.batches, self._lease.id)
        if batches:
            # A task must see the variables that those above it have set.
            await read_with_retry(self._follower.refresh_secrets, stamp)
        for batch in batches:
            entries = await protocol.read_batch(self._store.processes, self._lease.id, batch)
            # The leader sends no job to a process that cannot read it, and `processes()` says why.
            if not isinstance(entries, protocol.Unreadable):
                self._hosting.take(entries)
        return [seq for batch in batches for seq in batch.seqs]

    async def _until_read(self) -> None:
        """A virtual clock must not move on while a report is on its way."""
        deadline = time.monotonic() + LAST_REPORT
        while time.monotonic() < deadline and await read_with_retry(self._store.processes.has_unread, REPORTS):
            if not await self._election.is_taken():
                return
            await asyncio.sleep(0.002)

    async def _write(self, steps: list[Step]) -> None:
        """The reply may be lost, or the commit may only be large. Making it twice does no harm."""
        patience = self._config.lease * PATIENCE
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    return await self._store.write_with_retry(steps)
            patience *= 2

    async def _keep_lease(self) -> None:
        # Each renewal also tells a leader that has missed this process.
        await self._lease.keep(lambda: self._election.notify(REPORTS))
        self._worker.changed.set()

    async def _mind_lease(self) -> None:
        while True:
            await asyncio.sleep(max(self._lease.trusted_until - time.monotonic(), 0.05))
            if not self._lease.is_trusted():
                self._hosting.cut_off()

    async def _offer_dags(self) -> None:
        dags = list(self._source.dags)
        offered = dags if self._profile.works else []
        digests = await anyio.to_thread.run_sync(digests_of, offered, self._source.made_at, abandon_on_cancel=True)
        self._hosting.offer(digests)
        self._describe(dags=len(dags), codes={dag.dag_id: code for dag, code in digests.items()})

    async def _follow_files(self) -> None:
        """Or it would get no work after the leader's next reload. The leader reports the files that do not load."""
        worker = self._worker
        while True:
            await asyncio.sleep(pause_between_looks(self._source))
            async with worker.loading:
                if not worker.follows:
                    continue
                try:
                    changes = await self._source.refresh(self._follower.secrets)
                except Exception as error:
                    log(logging.DEBUG, "the DAG files cannot be read again", reason=str(error))
                    continue
            self._hosting.runners.forget(changes.files)
            if changes.updated or changes.removed:
                await self._offer_dags()
