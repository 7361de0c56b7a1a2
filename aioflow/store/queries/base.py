"""What the query modules share."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from aioflow.store.database import Database, Row, Table, marks
from aioflow.store.pages import COUNT_LIMIT, NO_LIMIT, Page, Where, check_page
from aioflow.store.rows import RowCodec

R = TypeVar("R", bound=NamedTuple)


class Queries:
    """`urgent` reads are the engine's own, and never queue behind users' reads."""

    def __init__(self, database: Database, codec: RowCodec) -> None:
        self.database = database
        self.codec = codec

    async def rows(self, sql: str, *parameters: Any, urgent: bool = False) -> list[Row]:
        return (await self.database.read([(sql, parameters)], urgent))[0]

    async def value(self, sql: str, *parameters: Any, urgent: bool = False) -> Any:
        rows = await self.rows(sql, *parameters, urgent=urgent)
        return rows[0][0] if rows else None

    async def pairs(self, sql: str, *parameters: Any, urgent: bool = False) -> dict[Any, Any]:
        return {row[0]: row[1] for row in await self.rows(sql, *parameters, urgent=urgent)}

    async def names_of_runs(self, keys: Sequence[int]) -> dict[int, tuple[str, str]]:
        """The DAG id and run id of each."""
        sql = f"SELECT key, dag_id, run_id FROM runs WHERE key IN ({marks(keys)})"
        return {key: (dag_id, run_id) for key, dag_id, run_id in (await self.rows(sql, *keys) if keys else ())}

    async def select(
        self, kind: type[R], table: Table, clauses: str = "", *parameters: Any, urgent: bool = False
    ) -> list[R]:
        """The columns that `kind` names, decrypted."""
        [rows] = await self.database.read([(f"{_selection(kind, table)} {clauses}", parameters)], urgent)
        return self._records(kind, table, rows) if rows else []

    def _records(self, kind: type[R], table: Table, rows: list[Row]) -> list[R]:
        if sealed := table.sealed.keys() & kind._fields:
            unseal = self.codec.unseal
            rows = [
                [unseal(v) if name in sealed else v for name, v in zip(kind._fields, row, strict=True)] for row in rows
            ]
        return list(map(kind._make, rows))

    async def select_page(
        self, kind: type[R], table: Table, where: Where, order: str, limit: int, offset: int
    ) -> Page[R]:
        """Counting stops at `COUNT_LIMIT` or just past the page, unless `limit` is 0."""
        check_page(limit, offset)
        clauses = f"{where.sql} ORDER BY {order} LIMIT ? OFFSET ?"
        found = await self.select(kind, table, clauses, *where.values, limit, offset)
        if len(found) < limit and (found or not offset):
            return Page(found, offset + len(found))
        most = min(max(COUNT_LIMIT, offset + limit + 1), NO_LIMIT) if limit else NO_LIMIT
        # Without the order, PostgreSQL makes a bitmap of every match before it counts the first.
        sql = f"SELECT count(*) FROM (SELECT 1 FROM {table.name} {where.sql} ORDER BY {order} LIMIT {most}) AS counted"
        total = await self.value(sql, *where.values)
        return Page(found, total, total == most)


@cache
def _selection(kind: type[NamedTuple], table: Table) -> str:
    return f"SELECT {', '.join(f'{table.name}.{name}' for name in kind._fields)} FROM {table.name}"


def distinct(table: str, column: str) -> str:
    """A subquery for the values of a column that an index begins with. Each takes one look at the index."""
    following = f"SELECT min({column}) FROM {table} WHERE {table}.{column} > seen.{column}"
    walk = f"SELECT min({column}) FROM {table} UNION ALL SELECT ({following}) FROM seen WHERE {column} IS NOT NULL"
    return f"(WITH RECURSIVE seen ({column}) AS ({walk}) SELECT {column} FROM seen WHERE {column} IS NOT NULL)"
