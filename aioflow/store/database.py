"""What the shared queries need from a dialect. SQL is written once, with `?` for each parameter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from aioflow.exceptions import InvalidRequest, UnstorableValue

if TYPE_CHECKING:
    from aioflow.store.election import Election

Row = Sequence[Any]
Query = tuple[str, Sequence[Any]]

# Seconds for which a leader on PostgreSQL may be silent.
DEFAULT_LEASE = 15.0


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    key: tuple[str, ...]
    changing: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    """Columns that an upsert leaves alone, so that their indexes cost nothing after the insert."""
    sensitive: tuple[str, ...] = ()
    """Columns that are encrypted when they hold a known secret."""
    secret: tuple[str, ...] = ()
    """Columns that are always encrypted."""

    @cached_property
    def sealed(self) -> dict[str, int]:
        """The positions of both kinds."""
        return {column: self.columns.index(column) for column in self.sensitive + self.secret}

    @property
    def columns(self) -> tuple[str, ...]:
        return self.key + self.fixed + self.changing

    @property
    def on_conflict(self) -> str:
        updates = ", ".join(f"{column} = excluded.{column}" for column in self.changing)
        return f"ON CONFLICT ({', '.join(self.key)}) DO " + (f"UPDATE SET {updates}" if updates else "NOTHING")


class Upsert(NamedTuple):
    """Write whole rows, in the order of `table.columns`. Of two with one key, the later wins."""

    table: Table
    rows: Sequence[Row]


class Execute(NamedTuple):
    """Run a statement once for each row of parameters."""

    sql: str
    rows: Sequence[Row] = ((),)


Step = Upsert | Execute
# Upserts that follow each other may become one statement, which cannot write a table twice. This keeps them apart.
BARRIER = Execute("DELETE FROM meta WHERE 1 = 0")


class ValueRefused(UnstorableValue):
    """The database will never take some row of a commit, as when it breaks a constraint. Trying again is no use."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"The store refuses a value: {cause}")


class NumberTooLarge(InvalidRequest):
    def __init__(self) -> None:
        super().__init__("A number in this call, such as an index or an id, is beyond 64 bits. Give a smaller one.")


class Refusal(NamedTuple):
    step: Step
    """With only the refused row."""
    error: ValueRefused


class Read(NamedTuple):
    """Queries that are answered from one snapshot."""

    queries: Sequence[Query]
    ends_if_empty: bool = False
    """If the first query finds nothing, neither would the others."""


Answer = list[list[Row]] | Exception


class Database(Protocol):
    name: str
    """Which store this is, in words for a person, with no password."""
    in_few: str
    """`IN ({})`, for a query that gives few values, spelt so that each of those is looked up in an index."""
    may_block: bool
    """Whether the loop may stand still for a quick write. Not while tasks run ahead of their commits."""

    async def write(self, steps: Sequence[Step]) -> None:
        """Commit the steps as one durable transaction, or raise `StoreError` or `ValueRefused`.

        Cancellation cannot split it.
        """

    async def sift(self, steps: Sequence[Step]) -> list[Refusal]:
        """Try each row on its own, in order, and give those that are refused. Nothing is committed."""

    async def read(self, queries: Sequence[Query], urgent: bool = False) -> list[list[Row]]:
        """Answer from one snapshot. `urgent` reads are the engine's own, and never queue behind users' reads."""

    async def read_to_change(self, queries: Sequence[Query]) -> list[list[Row]]:
        """An urgent read of a few rows that the next commit will change. It ends if the first query finds none."""

    def election(self) -> "Election":
        """This process's means of leading, or of reaching the leader."""

    async def aclose(self) -> None: ...


def delete(table: Table, keys: Sequence[Row]) -> Execute:
    return Execute(f"DELETE FROM {table.name} WHERE " + " AND ".join(f"{column} = ?" for column in table.key), keys)


def row_by_row(steps: Sequence[Step]) -> Iterator[Step]:
    return (step._replace(rows=[row]) for step in steps for row in step.rows)


def marks(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))


def storable(text: str) -> str:
    """Escape what a database would refuse, and so fail a whole commit for: NUL and lone surrogates."""
    return (text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()).replace("\0", "\\0")
