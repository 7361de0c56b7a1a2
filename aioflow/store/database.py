"""What the store's body needs from a dialect. SQL is written once, with `?` for each parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from aioflow.store.seat import Seat

Row = Sequence[Any]
Query = tuple[str, Sequence[Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    name: str
    key: tuple[str, ...]
    changing: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    """Columns that an upsert leaves alone, so that their indexes cost nothing after the insert."""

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


class Database(Protocol):
    async def write(self, steps: Sequence[Step]) -> None:
        """Commit the steps as one durable transaction, or raise `StoreError`. Cancellation cannot split it."""

    async def read(self, queries: Sequence[Query], urgent: bool = False) -> list[list[Row]]:
        """Answer from one snapshot. `urgent` reads are the engine's own, and never queue behind users' reads."""

    def seat(self) -> "Seat":
        """This process's means of leading, or of reaching the leader."""

    async def aclose(self) -> None: ...


def delete(table: Table, keys: Sequence[Row]) -> Execute:
    return Execute(f"DELETE FROM {table.name} WHERE " + " AND ".join(f"{column} = ?" for column in table.key), keys)


def marks(values: Sequence[Any]) -> str:
    return ",".join("?" * len(values))


def storable(text: str) -> str:
    """Escape what a database would refuse, and so fail a whole commit for: NUL and lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")
