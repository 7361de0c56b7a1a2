"""The leader's way into sharing its work. Until another process appears it loads nothing, and reads nothing more."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aioflow.core.admission import Limit
from aioflow.engine.execution.attempts import Attempts
from aioflow.engine.execution.peers.profile import Profile
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.suspects import Suspects
from aioflow.engine.node.sources import Source
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.limits import Limits
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command
from aioflow.exceptions import AirflowException
from aioflow.model.host import running
from aioflow.store.queries.processes import LEADER_PROFILE, REPORTS
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import META

if TYPE_CHECKING:
    from aioflow.engine.execution.peers.members import Members


class Sharing(Part):
    def __init__(
        self,
        context: Context,
        source: Source,
        dispatcher: Dispatcher,
        catalog: Catalog,
        run_cache: RunCache,
        runs: Runs,
        attempts: Attempts,
        runners: Runners,
        suspects: Suspects,
        limits: Limits,
    ) -> None:
        super().__init__(context)
        self._source = source
        self._dispatcher = dispatcher
        self._catalog = catalog
        self._runs = runs
        self.is_enabled = False
        """A leader that only stands in for a moment leaves other processes' attempts as they are."""
        self._members: Members | None = None
        self._news = asyncio.Event()

        def make_members(profile: Profile) -> "Members":
            from aioflow.engine.execution.peers.members import Members

            return Members(context, profile, catalog, run_cache, runs, attempts, runners, suspects, limits)

        self._make_members: Callable[[Profile], Members] = make_members

    async def restore(self) -> None:
        owned = await self.store.processes.assignments()
        if not self.is_enabled:
            self._runs.with_attempts_elsewhere = {row.run for row in owned}
            return
        source = self._source
        self._profile = Profile.of(self.config, source.name, source.made_at)._replace(dags=len(source.dags))
        self.commits.put(META, (LEADER_PROFILE, self._profile.dump()))
        self.election.subscribe(REPORTS, self._notified)
        if owned or self.config.work is not None or await self._has_company():
            self._members = self._make_members(self._profile)
            self._members.expect(owned)
            self._members.placement.guard(self._catalog)

    def start(self) -> None:
        if self.is_enabled:
            self.background.serve(self._serve())

    async def drain(self) -> None:
        if self.is_enabled:
            self.commits.drop(META, LEADER_PROFILE)

    async def aclose(self) -> None:
        if self.is_enabled:
            self.election.subscribe(REPORTS, None)

    def obstacle(self, gate: Limit) -> str:
        assert self._members is not None
        return self._members.placement.obstacle(gate)

    def warnings(self) -> list[str]:
        return [] if self._members is None else self._members.placement.warnings()

    @command("for_attempt")
    async def for_attempt(self, attempt: int, command: str, arguments: dict[str, Any]) -> list[Any]:
        """Carry out a command of a task in another process, and give a list of its reply. Empty means: ask later."""
        if not self.is_enabled:
            return []
        if self._members is not None:
            await self._members.adopted.wait()
        assignment = self._members and self._members.assignment(attempt)
        if not assignment or assignment.attempt.released:
            raise AirflowException("This attempt is over, so it can no longer use the engine.")
        running.set(assignment.attempt.ti)
        return [await self._dispatcher.handle(command, arguments)]

    def _notified(self) -> None:
        (self._news if self._members is None else self._members.news).set()

    async def _has_company(self) -> bool:
        return any(await self.store.processes.leases_and_batches(REPORTS))

    async def _serve(self) -> None:
        while self._members is None:
            await self._news.wait()
            self._news.clear()
            if await read_with_retry(self._has_company):
                self._members = self._make_members(self._profile)
                self._members.expect([])
        await self._members.serve()
