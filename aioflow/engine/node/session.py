"""One `async with` of an engine. A supervisor task of its own runs all the background work."""

import asyncio
import contextvars
import logging
import os
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from aioflow.core.graphs import Graph
from aioflow.engine.events.stream import EventHub
from aioflow.engine.events.subscriptions import Subscribers, Subscription
from aioflow.engine.node.follower import Follower
from aioflow.engine.node.leader import Leader, only_waits
from aioflow.engine.node.sources import Source
from aioflow.engine.runs.catalog import OFFERED, dag_row
from aioflow.engine.runs.part import Context
from aioflow.engine.support.clock import Clock, resolve
from aioflow.engine.support.config import Config
from aioflow.engine.support.log import log
from aioflow.engine.support.pacing import paced
from aioflow.engine.support.stopping import until
from aioflow.exceptions import EngineStopped, HomeInUse, StoreDamaged, StoreError
from aioflow.model.support.access import Actor
from aioflow.model.support.tracebacks import format_error
from aioflow.secrets.vault import Vault
from aioflow.store.election import Election, LeadershipLost
from aioflow.store.home import open_database
from aioflow.store.home_record import record_store
from aioflow.store.store import Store
from aioflow.store.stored_secrets import StoredSecrets

if TYPE_CHECKING:
    from aioflow.engine.node.worker import Worker

# Seconds between a follower's tries to become the leader.
ELECTION_POLL = 0.1
# A shared lock of the processes that lead or could. While it is held, a pure client leaves leading to them, and so
# does not replace a leader that has only stalled.
STANDBY = "standby"
_TRIGGERS = ("trigger", "trigger_many")


class Session:
    store: Store
    hub: EventHub
    election: Election
    follower: Follower
    subscribers: Subscribers

    def __init__(
        self,
        config: Config,
        role: type[Leader],
        source: Source,
        clock: Clock,
        secrets: StoredSecrets | None,
        subscriptions: Iterable[Subscription],
    ) -> None:
        self.config = config
        self._role = role
        self.source = source
        self.clock = clock
        self.leader: Leader | None = None
        self.failure: EngineStopped | None = None
        self.secrets = StoredSecrets(Vault(config.home), config.secrets)
        self.secrets.fallback = secrets
        loop = self.loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[None] = loop.create_future()
        self._leave: asyncio.Future[Any] = loop.create_future()
        self._wakeup = asyncio.Event()
        self._candidate: Leader | None = None
        self._own_dags: set[str] = set()
        self._subscriptions = list(subscriptions)
        self._led_at_end = False
        self.only_works = not config.lead and bool(config.work) and bool(source.path or source.dags)
        """It runs tasks, and never leads, not even for a moment."""
        self._worker: Worker | None = None
        self._worked = asyncio.Event()
        source.name, source.needs_resources = os.urandom(8).hex(), config.work is None
        self._supervisor = loop.create_task(self._supervise(), context=contextvars.Context())

    async def started(self) -> None:
        try:
            await asyncio.wait([self._ready, self._supervisor], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._supervisor.cancel()
            await self.close()
            raise
        if not self._ready.done():
            self._supervisor.result()

    async def close(self) -> None:
        """The shutdown runs to its end even if the caller is cancelled meanwhile."""
        resolve(self._leave)
        self._wakeup.set()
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

    @property
    def leads_briefly(self) -> bool:
        """Whether this is a pure client that leads for a moment, to carry out its own commands."""
        return self._candidate is not None and not self.config.lead

    async def ended(self) -> None:
        await asyncio.wait([self._supervisor])
        if self.failure is not None:
            raise self.failure

    async def submit(self, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> Any:
        if (leader := self.leader) is not None:
            try:
                return await leader.dispatcher.submit(name, arguments, actor)
            except EngineStopped:
                if not leader.failure.done():
                    raise
                _raise_if_dead(leader)
                if name != "trigger" or arguments["run_id"] is None:
                    raise StoreError(
                        "This process stopped leading, so the call may or may not have taken effect. "
                        f"{leader.failure.result()}"
                    ) from None
        elif self._candidate is not None:
            # The caller would be told of the death, and the next leader would still find the command in the inbox.
            _raise_if_dead(self._candidate)
        if name in _TRIGGERS and arguments["dag_id"] in self._own_dags:
            arguments["vouched"] = True
        return await self.follower.submit(name, arguments, actor)

    async def _supervise(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                await self._open(stack)
                try:
                    async with anyio.create_task_group() as services:
                        services.start_soon(self.follower.read)
                        services.start_soon(self.follower.write)
                        await self._lead_or_follow(services)
                        if self._worker is not None:
                            await self._worked.wait()
                        await self._let_handlers_finish()
                        services.cancel_scope.cancel()
                except ExceptionGroup as group:
                    raise group.exceptions[0] from group.exceptions[0].__cause__
        except Exception as error:
            if not self._ready.done():
                raise
            self._fail(error)
        finally:
            if self._ready.done():
                reason = self.failure or EngineStopped("The engine has stopped. Its runs go on when one starts again.")
                self.hub.close(reason, died=self.failure is not None)
                self.follower.close(reason)

    async def _open(self, stack: AsyncExitStack) -> None:
        config, source = self.config, self.source
        if source.path is None:
            await source.load(self.secrets)
        database = await open_database(config.home, config.database, config.lease)
        stack.push_async_callback(database.aclose)
        self.election = database.election()
        stack.push_async_callback(self.election.aclose)
        store = self.store = Store(database, self.secrets.vault)
        await self.secrets.load(store)
        if config.lead:
            await record_store(config.home, store)
        if source.path is not None:
            stack.push_async_callback(source.aclose)
            await source.load(self.secrets)
        self._own_dags = {dag.dag_id for dag in source.dags}
        self.hub = EventHub(store, await store.meta.last_event_seq())
        self.follower = Follower(store, self.hub, self.election, self.secrets, self._sent)
        self.subscribers = Subscribers(self.hub, self.election.locks, self.clock, self._fail)
        stack.push_async_callback(self.subscribers.aclose)
        # Before this process can lead, so that a new name misses none of the events of its recovery.
        for subscription in self._subscriptions:
            await self.subscribers.add(subscription).register()

    async def _lead_or_follow(self, services: TaskGroup) -> None:
        """Lead when nobody else does, and follow otherwise."""
        config = self.config
        while not self._leave.done():
            self._wakeup.clear()
            if config.lead:
                with suppress(StoreError):
                    await self.election.locks.take(STANDBY, shared=True)
            if (config.lead or (self.follower.pending and not self.only_works)) and await self._win_election():
                await self._lead()
                continue
            if not self._ready.done():
                if self._role.must_lead:
                    raise HomeInUse(
                        f"Another engine is running on {config.home}. "
                        "Ask it with `aioflow trigger`, stop it, or give this one another home."
                    )
                await self._offer_dags()
            self._become_ready()
            if config.lead or self.only_works:
                self._work(services)
            with suppress(TimeoutError):
                async with asyncio.timeout(ELECTION_POLL):
                    await self._wakeup.wait()

    def _work(self, services: TaskGroup) -> None:
        """Run attempts for the process that leads."""
        if self._worker is not None:
            self._worker.follow()
            return
        from aioflow.engine.node.worker import Worker

        async def serve() -> None:
            await worker.serve(self._leave)
            self._worked.set()

        worker = self._worker = Worker(self.config, self.clock, self.source, self.follower, only_waits)
        services.start_soon(serve)

    def _sent(self) -> None:
        if not self.config.lead:
            self._wakeup.set()

    async def _win_election(self) -> bool:
        try:
            if not self.config.lead and await self._has_standby():
                return False
            return await self.election.take(
                lambda lost: resolve(self._candidate.failure, lost) if self._candidate else None
            )
        except StoreError:
            if not self._ready.done():
                raise
            return False

    async def _lead(self) -> None:
        """A pure client that finds nobody leading carries out the waiting commands itself, and runs no task."""
        briefly = not self.config.lead
        role, source = (Leader, Source.none()) if briefly else (self._role, self.source)
        context = Context(self.config, self.clock, self.store, self.hub, self.election)
        leader = self._candidate = role(context, source, self.secrets, self.follower.poke)
        try:
            if self._worker is not None:
                await self._worker.make_way()
            if self._ready.done() and not briefly and self.source.path is not None:
                # The files may have changed since this process loaded them. The reloader reports any trouble.
                with suppress(Exception):
                    await self.source.refresh(self.secrets)
            await self.follower.catch_up()
            self.follower.reads_events = False
            starting = asyncio.ensure_future(leader.start())
            try:
                await asyncio.wait([starting, leader.failure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                starting.cancel()
            if not leader.failure.done():
                starting.result()
                self._become_ready()
                if briefly:
                    await self._until_answered(leader)
                else:
                    self.leader = leader
                    await asyncio.wait([self._leave, leader.failure], return_when=asyncio.FIRST_COMPLETED)
        except (StoreError, LeadershipLost) as error:
            if not self._ready.done() or isinstance(error, StoreDamaged):
                raise
            log(logging.ERROR, "this process could not take over; trying again", reason=str(error))
            await asyncio.sleep(ELECTION_POLL)
        finally:
            self.leader = None
            self._led_at_end = self._leave.done()
            with anyio.CancelScope(shield=True):
                await leader.stop()
                await self.election.leave()
            self._candidate = None
            self.follower.reads_events = True
            self.follower.poke()
        if leader.failure.done():
            if not isinstance(cause := leader.failure.result(), LeadershipLost):
                raise cause
            log(logging.ERROR, "this process no longer leads", reason=str(cause))

    async def _until_answered(self, leader: Leader) -> None:
        with suppress(StoreError):
            while self.follower.pending and not leader.failure.done() and not self._leave.done():
                await asyncio.sleep(0.002)
                if await self._has_standby():
                    return

    async def _has_standby(self) -> bool:
        free = await self.election.locks.take(STANDBY)
        await self.election.locks.release(STANDBY)
        return not free

    def _become_ready(self) -> None:
        if not self._ready.done():
            self._ready.set_result(None)
            for subscriber in self.subscribers.by_name.values():
                subscriber.start()

    async def _let_handlers_finish(self) -> None:
        """A leader has already waited for them, along with its tasks."""
        if self.subscribers.by_name and not self._led_at_end:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(self.config.grace):
                    last_seq = await self.store.meta.last_event_seq()
                    await until(lambda: self.subscribers.have_passed(last_seq), time.monotonic() + self.config.grace)

    async def _offer_dags(self) -> None:
        """Then a trigger for a DAG that only newer code has can wait for a leader that knows it."""
        store = self.store
        known = await store.dags.versions() if self._own_dags else {}
        rows = [dag_row(dag, Graph.of(dag)) async for dag in paced(self.source.dags) if dag.dag_id not in known]
        if rows:
            offers = [(dag_id, f"{OFFERED} {version}", structure) for dag_id, version, structure in rows]
            await store.write_with_retry([store.dags.add_if_new(offers)])

    def _fail(self, error: BaseException) -> None:
        log(logging.CRITICAL, "the engine has died", reason=format_error(error))
        self.failure = _death(error)
        if self.config.on_death is not None:
            # As a callback of the loop, so that what it raises goes to the host's exception handler.
            asyncio.get_running_loop().call_soon(self.config.on_death, self.failure)


def _raise_if_dead(leader: Leader) -> None:
    if leader.failure.done() and not isinstance(cause := leader.failure.result(), LeadershipLost):
        raise _death(cause) from cause


def _death(cause: BaseException) -> EngineStopped:
    death = EngineStopped(f"The engine has died of {cause!r}. What was committed is safe: start it again.")
    death.__cause__ = cause
    return death
