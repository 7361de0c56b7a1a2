"""What all listings share: a page of results, its bounds, and the conditions that choose its rows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from aioflow.exceptions import InvalidRequest
from aioflow.store.database import marks, storable

T = TypeVar("T")
U = TypeVar("U")

# The stores take 64 bits, and an offset is added to a limit.
NO_LIMIT = 2**62 - 1
# What piles up for ever, such as runs, is counted up to here. An exact count would read every row.
COUNT_LIMIT = 10_000


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    """Part of a list, and the length of the whole. With `capped`, counting stopped early and there may be more."""

    items: list[T]
    total: int
    capped: bool = False
    """Whether counting stopped at `total`, so that there may be more. Some lie past this page in any case."""
    next_scan: str | None = None
    """With `scan`: where the next slice begins, or None if this was the last."""

    def holding(self, items: list[U]) -> "Page[U]":
        """The same page with its items in another form."""
        return Page(items, self.total, self.capped, self.next_scan)


class Where:
    def __init__(self) -> None:
        self.sql = ""
        self.values: list[Any] = []

    def add(self, condition: str, *values: Any) -> None:
        """Skipped if a value is None."""
        if None not in values:
            self.sql += f" {'AND' if self.sql else 'WHERE'} {condition}"
            self.values += [storable(value) if isinstance(value, str) else value for value in values]

    def add_all(self, other: "Where") -> None:
        if other.sql:
            self.add(other.sql.removeprefix(" WHERE "), *other.values)

    def among(self, column: str, values: Collection[str]) -> None:
        if values:
            self.add(f"{column} IN ({marks(list(values))})", *map(str, values))

    def among_keys(self, column: str, keys: Collection[int]) -> None:
        """They are spelt out, since there may be more than a statement has parameters."""
        self.add(f"{column} IN ({','.join(map(str, sorted(set(keys))))})" if keys else "1 = 0")

    def contains(self, column: str, *texts: str) -> None:
        """Any of them, in a column of lower case."""
        if texts:
            escaped = (text.replace("!", "!!").replace("%", "!%").replace("_", "!_") for text in texts)
            either = " OR ".join([f"{column} LIKE ? ESCAPE '!'"] * len(texts))
            self.add(f"({either})", *(f"%{text}%" for text in escaped))


def check_page(limit: int, offset: int = 0) -> None:
    if not all(isinstance(number, int) and 0 <= number <= NO_LIMIT for number in (limit, offset)):
        raise InvalidRequest(
            f"limit and offset must be 0 or more, as whole numbers under 2**62, not {limit!r} and {offset!r}."
        )
