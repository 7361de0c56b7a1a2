"""Named tokens, the sessions that have been ended, and the audit trail."""

from collections.abc import Sequence
from typing import NamedTuple

from aioflow.store.database import Query
from aioflow.store.pages import Page, Where
from aioflow.store.queries.base import Queries
from aioflow.store.queries.scans import Scan, Walk
from aioflow.store.schema import AUDIT, TOKENS


class TokenRow(NamedTuple):
    name: str
    digest: str
    role: str
    made_by: str
    made_at: float
    expires: float


class AuditRow(NamedTuple):
    id: int
    at: float
    actor: str
    role: str
    via: str
    action: str
    dag_id: str
    run_id: str
    details: str
    words: str


class AccessQueries(Queries):
    async def tokens(self) -> list[TokenRow]:
        return await self.select(TokenRow, TOKENS, "ORDER BY name")

    async def has_token(self, name: str) -> bool:
        return bool(await self.value("SELECT 1 FROM tokens WHERE name = ?", name, urgent=True))

    async def valid_token(self, digest: str, now: float) -> TokenRow | None:
        found = await self.select(TokenRow, TOKENS, "WHERE digest = ? AND (expires = 0 OR expires > ?)", digest, now)
        return next(iter(found), None)

    async def has_ended(self, session: str) -> bool:
        return bool(await self.value("SELECT 1 FROM ended_sessions WHERE session = ?", session))

    @staticmethod
    def forget_sessions(now: float) -> Query:
        return "DELETE FROM ended_sessions WHERE expires < ?", (now,)

    async def last_audit_id(self) -> int:
        return await self.value("SELECT max(id) FROM audit", urgent=True) or 0

    async def audit(
        self,
        words: Sequence[str],
        equal: dict[str, str | None],
        since: float | None,
        until: float | None,
        scan: str | None,
        limit: int,
        offset: int,
    ) -> Page[AuditRow]:
        """Latest first. `equal` gives columns a value, or None for any."""
        indexed, test = Where(), Where()
        given = [column for column in ("dag_id", "actor", "action") if equal[column] is not None]
        # The columns of the index that a scan walks.
        leading = ["dag_id", "run_id"] if "dag_id" in given else given[:1]
        for column, value in equal.items():
            (indexed if column in leading else test).add(f"{column} = ?", value)
        indexed.add("at >= ?", since)
        indexed.add("at <= ?", until)
        for word in words:
            test.contains("words", word.lower())
        if scan is None:
            indexed.add_all(test)
            return await self.select_page(AuditRow, AUDIT, indexed, "at DESC, id DESC", limit, offset)
        walk = Walk("audit", indexed, {"at": float, "id": int}, descending=True)
        scanning = Scan(self, walk, scan, "audit", "id = walked.id_")
        page = await scanning.page(", ".join(AuditRow._fields), test, limit, offset)
        return page.holding(list(map(AuditRow._make, page.items)))
