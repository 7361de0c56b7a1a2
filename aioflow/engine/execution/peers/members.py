"""The leader's view of the other processes: who is there, what each reports, and whose lease has run out."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

import anyio.to_thread

from aioflow.core.records import Changes
from aioflow.engine.execution.attempts import Attempts
from aioflow.engine.execution.peers import protocol
from aioflow.engine.execution.peers.adoption import Adoption
from aioflow.engine.execution.peers.assignments import Assignment, Assignments, Peer
from aioflow.engine.execution.peers.code import digests_of
from aioflow.engine.execution.peers.placement import Placement
from aioflow.engine.execution.peers.profile import Profile
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.suspects import Suspects
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Limits
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.log import log
from aioflow.exceptions import StoreError
from aioflow.store.database import Execute
from aioflow.store.process_identity import is_dead
from aioflow.store.queries.processes import LEADER_PROFILE, REPORTS, Batch, Lease, StoredAssignment
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import META

# Seconds between looks while other processes are known, since a notification may be lost and a death sends none.
POLL = 0.5
REVOKE_TIMEOUT = 5.0


class _Member(Peer):
    lease: Lease | None = None
    renewed_at = 0.0
    """When this leader first saw its latest renewal."""
    last_batch = 0
    may_run_until = 0.0
    """Set if its lease is revoked before it has run out."""


class Members(Part):
    def __init__(
        self,
        context: Context,
        profile: Profile,
        catalog: Catalog,
        run_cache: RunCache,
        runs: Runs,
        attempts: Attempts,
        runners: Runners,
        suspects: Suspects,
        limits: Limits,
    ) -> None:
        super().__init__(context)
        self._profile = profile
        self._catalog = catalog
        self._vault = self.store.codec.vault
        self._members: dict[str, _Member] = {}
        self._assignments = Assignments(context, runs, attempts, suspects)
        self._adoption = Adoption(context, run_cache, runs, attempts, limits, self._assignments, self._member)
        self.placement = Placement(context, attempts, runners, self._assignments, profile)
        self.news = asyncio.Event()
        self.adopted = asyncio.Event()
        self._knows_own_code = False
        self._checked_at = 0.0
        catalog.on_declare.append(self._code_changed)
        self.commits.closing.append(self._send)

    def expect(self, rows: list[StoredAssignment]) -> None:
        self._adoption.expect(rows)
        self.placement.is_open = not rows

    def assignment(self, number: int) -> Assignment | None:
        return next((member.owned[number] for member in self._members.values() if number in member.owned), None)

    async def serve(self) -> None:
        with self.clock.busy():
            await self._adoption.adopt()
            # Before anything starts, so that it goes where the processes that are there would have it go.
            await self._look()
        self.placement.is_open = True
        self._review()
        self.adopted.set()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL if self._members else None):
                    await self.news.wait()
            await self._look()

    def _member(self, process: str) -> _Member:
        if process not in self._members:
            self._members[process] = _Member(process)
        return self._members[process]

    def _review(self) -> None:
        self.placement.review(self._profile, self._members.values())

    def _code_changed(self, live: LiveDag) -> None:
        self._knows_own_code = False
        if live.dag_id in self._profile.codes:
            self._profile = self._profile._replace(
                codes={dag_id: code for dag_id, code in self._profile.codes.items() if dag_id != live.dag_id}
            )
            self._review()
        self.news.set()

    async def _look(self) -> None:
        self.news.clear()
        began = time.monotonic()
        leases, batches = await read_with_retry(self.store.processes.leases_and_batches, REPORTS)
        changed = await self._note_leases(leases)
        if leases and not self._knows_own_code:
            await self._learn_own_code()
            changed = True
        for batch in batches:
            changed |= await self._take(batch)
        present = {lease.id for lease in leases}
        for member in [member for member in self._members.values() if member.id not in present]:
            if began >= member.may_run_until:
                self._forget(member)
                changed = True
        if changed:
            self._review()
        if batches:
            # The next look must not see them again.
            await self.commits.committed()
        if began - self._checked_at >= POLL / 2:
            self._checked_at = began
            for lease in leases:
                await self._revoke_if_lapsed(self._members[lease.id], lease, began)

    async def _note_leases(self, leases: list[Lease]) -> bool:
        now, outdated = time.monotonic(), []
        for lease in leases:
            member = self._member(lease.id)
            if member.lease is None or member.lease.edition != lease.edition:
                outdated.append(lease.id)
            if member.lease is None:
                self._assignments.tell(member, (protocol.HELLO, self.config.trust_conf, self.config.base_url))
            if member.lease is None or member.lease.beat != lease.beat:
                member.renewed_at = now
            member.lease = lease
        if not outdated:
            return False
        profiles = await read_with_retry(self.store.processes.profiles, outdated)
        for process in outdated:
            member = self._members[process]
            if process in profiles:
                member.profile = Profile.load(profiles[process])
            elif member.profile is not None:
                # It has left since its lease was read, and must not be given what it has just handed back.
                member.profile = member.profile._replace(stopping=True)
        # At once, since jobs name their code from the profile.
        self._review()
        return True

    async def _learn_own_code(self) -> None:
        self._knows_own_code = True
        dags = [live.dag for live in self._catalog.dags.values() if live.dag is not None]
        digests = await anyio.to_thread.run_sync(digests_of, dags, self._profile.started_at, abandon_on_cancel=True)
        key = await anyio.to_thread.run_sync(self._vault.key_id)
        codes = {dag.dag_id: code for dag, code in digests.items() if self._catalog[dag.dag_id].dag is dag}
        self._profile = self._profile._replace(codes=codes, key=key, dags=len(dags))
        if not self.background.stopping:
            self.commits.put(META, (LEADER_PROFILE, self._profile.dump()))

    async def _take(self, batch: Batch) -> bool:
        """Its removal shares a commit with what it causes, so it counts once. True at a process's first word."""
        read = await protocol.read_batch(self.store.processes, REPORTS, batch)
        self._execute(self.store.processes.drop(batch.seqs))
        if (member := self._members.get(batch.sender)) is None:
            return False
        if isinstance(read, protocol.Unreadable):
            if member.owned and not member.may_run_until:
                log(logging.ERROR, "a process's report cannot be read", process=member.label, reason=read.reason)
                member.may_run_until = float("inf")
            return False
        number, entries = read
        # Its sender may never have heard that its first write had landed.
        if number > member.last_batch:
            member.last_batch = number
            self._assignments.apply(member, entries)
        is_first, member.has_answered = not member.has_answered, True
        return is_first

    async def _revoke_if_lapsed(self, member: _Member, lease: Lease, seen_at: float) -> None:
        """The next look shows whether that has worked, or the process has renewed it after all."""
        profile = member.profile
        if profile is None:
            return
        if member.may_run_until or seen_at - member.renewed_at > profile.lease or is_dead(profile.identity):
            if member.may_run_until:
                member.may_run_until = time.monotonic() + REVOKE_TIMEOUT + profile.lease
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(REVOKE_TIMEOUT):
                    await self.store.database.write(self.store.processes.revoke(lease.id, lease.beat))
                self.news.set()

    def _forget(self, member: _Member) -> None:
        del self._members[member.id]
        self._assignments.take_back(member, f"The process {member.label}, which ran this try, was lost.", died=True)
        self._assignments.addressed.pop(member, None)
        self.commits.execute(self.store.processes.drop_unread(member.id))
        self.election.subscribe(member.id, None)

    def _execute(self, step: Execute) -> None:
        for row in step.rows:
            self.commits.execute((step.sql, row))

    def _send(self, changes: Changes) -> None:
        addressed = self._assignments.addressed
        while addressed:
            peer, _ = addressed.popitem()
            entries, peer.outbox = peer.outbox, []
            self._execute(self.store.processes.send(peer.id, "", protocol.pack(entries)))
            self.commits.then(partial(self.election.notify, peer.id))
