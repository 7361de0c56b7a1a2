"""Making and revoking named tokens, and ending browsers' sessions. A token's own text never reaches the leader."""

import asyncio

from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import command
from aioflow.exceptions import InvalidRequest
from aioflow.store.queries.access import TokenRow
from aioflow.store.schema import ENDED_SESSIONS, TOKENS


class Tokens(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._turn = asyncio.Lock()

    @command("create_token")
    async def create(self, name: str, role: str, digest: str, lifetime: float | None, made_by: str) -> None:
        async with self._turn:
            if await self._exists(name):
                raise InvalidRequest(f"There is already a token {name!r}. Revoke that one, or choose another name.")
            expires = 0.0 if lifetime is None else self.now() + lifetime
            self.commits.put(TOKENS, TokenRow(name, digest, role, made_by, self.now(), expires))

    @command("revoke_token")
    async def revoke(self, name: str) -> bool:
        async with self._turn:
            if existed := await self._exists(name):
                self.commits.drop(TOKENS, name)
            return existed

    @command("sign_out")
    def sign_out(self, session: str, lasts: float) -> None:
        """It is remembered for as long as its cookie would have lasted."""
        self.commits.execute(self.store.access.forget_sessions(self.now()))
        self.commits.put(ENDED_SESSIONS, (session, self.now() + lasts))

    async def _exists(self, name: str) -> bool:
        await self.commits.committed()
        return await self.store.access.has_token(name)
