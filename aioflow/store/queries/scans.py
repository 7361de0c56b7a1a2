"""Listing a slice at a time, so that no call's work grows with the store.

No index finds a word inside a million ids, and one for each mix of filters would slow every write. So a scan walks one
index in the listing's order, tests a fixed number of its entries, and says where the next call should go on.
"""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aioflow.exceptions import InvalidRequest
from aioflow.store.database import Query, Row, marks
from aioflow.store.pages import Page, Where, check_page
from aioflow.store.queries.base import Queries

SLICE = 5000
START = "start"
# In place of a slice, a few likely matches from anywhere in the list. A later slice has those too.
NAMED = "named"


class Walk(NamedTuple):
    """Entries of one index."""

    table: str
    where: Where
    columns: Mapping[str, type]
    """What they are in order of. Together these tell one entry from all others."""
    descending: bool = False
    cost: int = 1
    """A slice is so many times shorter, where testing an entry takes longer."""
    table_values: Sequence[object] = ()
    """If `table` is a query."""

    @property
    def size(self) -> int:
        return max(SLICE // self.cost, 1)

    def order(self, names: Sequence[str]) -> str:
        return "ORDER BY " + ", ".join(name + " DESC" * self.descending for name in names)


class Scan:
    """One slice. `link` finds an entry's row in `tables`, and names the walk's columns `walked.COLUMN_`."""

    def __init__(self, store: Queries, walk: Walk, position: str, tables: str, link: str) -> None:
        self._store, self._walk, self._tables, self._link = store, walk, tables, link
        self._names = [f"{name}_" for name in walk.columns]
        where, columns = Where(), list(walk.columns)
        where.add_all(walk.where)
        if position not in (START, NAMED):
            last, beyond = _decoded(position, walk), "<" if walk.descending else ">"
            # The first term is for an index that has only that column.
            where.add(f"{columns[0]} {beyond}= ?", last[0])
            where.add(f"({', '.join(columns)}) {beyond} ({marks(last)})", *last)
        named = ", ".join(f"{name} AS {name}_" for name in columns)
        self._entries = f"SELECT {named} FROM {walk.table} {where.sql} {walk.order(columns)}"
        self._values = [*walk.table_values, *where.values]

    async def page(self, columns: str, test: Where, limit: int, offset: int) -> Page[Row]:
        """Of this slice's matches. The total counts those alone."""
        check_page(limit, offset)
        (matches, values), order = self._matches(test), self._walk.order(self._names)
        shown = f"(SELECT * {matches} {order} LIMIT ? OFFSET ?) AS walked"
        page = f"SELECT {columns} FROM {shown} CROSS JOIN {self._tables} WHERE {self._link} {order}"
        edge = f"{self._entries} LIMIT 2 OFFSET {self._walk.size - 1}"
        rows, last = await self._store.database.read([(page, (*values, limit, offset)), (edge, self._values)])
        total = offset + len(rows)
        if len(rows) == limit or (offset and not rows):
            total = await self._store.value(f"SELECT count(*) {matches}", *values)
        position = _encoded(last[0]) if len(last) == 2 else None
        return Page(rows, total, capped=position is not None, next_scan=position)

    async def counts(self, column: str, test: Where) -> dict[str, int]:
        """Of this slice's matches, by a column's value."""
        sql = f"SELECT {self._look_up(column, test)}, count(*) {self._slice()} GROUP BY 1"
        counts = await self._store.pairs(sql, *test.values, *self._values)
        return {value: count for value, count in counts.items() if value is not None}

    def _slice(self) -> str:
        return f"FROM ({self._entries} LIMIT {self._walk.size}) AS walked"

    def _matches(self, test: Where) -> Query:
        passes = f" WHERE {self._look_up('1', test)} IS NOT NULL" if test.sql else ""
        return self._slice() + passes, (*self._values, *test.values)

    def _look_up(self, column: str, test: Where) -> str:
        """Not a join, for which PostgreSQL might read a whole table."""
        where = Where()
        where.add(self._link)
        where.add_all(test)
        return f"(SELECT {column} FROM {self._tables} {where.sql})"


async def narrowest(store: Queries, filters: Sequence[Query]) -> Query | None:
    """Of these queries for keys, the one that gives the fewest, if those fit in a slice. An index must serve each.

    It is given as a test, to follow the name of a column.
    """
    counts = [(f"SELECT count(*) FROM ({sql} LIMIT {SLICE}) AS counted", values) for sql, values in filters]
    sizes = [size for ((size,),) in await store.database.read(counts)] if counts else []
    if min(sizes, default=SLICE) == SLICE:
        return None
    sql, values = filters[sizes.index(min(sizes))]
    return store.database.in_few.format(sql), values


def _encoded(entry: Row) -> str:
    return urlsafe_b64encode(json.dumps(list(entry)).encode()).decode().rstrip("=")


def _decoded(position: str, walk: Walk) -> Row:
    try:
        entry: Row = json.loads(urlsafe_b64decode(position + "=="))
        if type(entry) is list and list(map(type, entry)) == list(walk.columns.values()):
            return entry
    except (ValueError, TypeError, RecursionError):
        pass
    raise InvalidRequest(f"scan must be {START!r}, or the next_scan of the same listing, not {position!r:.80}.")
