"""Reading a page, and counting the list only as far as is worth it."""

from collections.abc import Sequence

from aioflow.store import pages
from aioflow.store.database import Row
from aioflow.store.pages import NO_LIMIT, Page, Where, check_page
from aioflow.store.queries.base import Queries


class Listing(Queries):
    async def _page(self, columns: str, tables: str, where: Where, order: str, limit: int, offset: int) -> Page[Row]:
        """With an exact total."""
        rows = await self._rows(columns, tables, where, order, limit, offset)
        return await self._with_total(rows, tables, where, limit, offset, NO_LIMIT)

    async def _with_total(
        self, rows: list[Row], tables: str, where: Where, limit: int, offset: int, most: int
    ) -> Page[Row]:
        if not needs_count(rows, limit, offset):
            return Page(rows, offset + len(rows))
        total = await self._count(tables, where, most)
        return Page(rows, total, total == most)

    async def _count(self, tables: str, where: Where, most: int) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 {tables} {where.sql} LIMIT {most}) AS counted"
        return int(await self.value(sql, *where.values))

    async def _rows(self, columns: str, tables: str, where: Where, order: str, limit: int, offset: int) -> list[Row]:
        check_page(limit, offset)
        sql = f"SELECT {columns} {tables} {where.sql} ORDER BY {order} LIMIT ? OFFSET ?"
        return await self.rows(sql, *where.values, limit, offset)


def worth_counting(limit: int, offset: int, costly: bool = False) -> int:
    """Always past the page's end, so that whoever pages on sees that there is more. With no page, the count is all."""
    return max(pages.COUNT_LIMIT // (10 if costly else 1), offset + limit + 1) if limit else NO_LIMIT


def needs_count(rows: Sequence[Row], limit: int, offset: int) -> bool:
    """A page that is neither full nor past the end tells the total by itself."""
    return len(rows) == limit or (not rows and offset > 0)
