"""Updates of assets: their history, those that wait for each DAG, and the assets' names."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aioflow.store.database import Query, Row, storable
from aioflow.store.queries.base import Queries
from aioflow.store.queries.settings import KeptValue
from aioflow.store.schema import KEPT_VALUES

Update = dict[str, Any]

# The beginnings of names in `meta`.
NAME, OWED = "asset ", "assets_owed:"
_QUEUED = "FROM asset_queue WHERE dag_id = ? AND key = ? AND id > ? AND id <= ?"


SCHEDULED_ON, UPDATES, READS = "scheduled on", "updates", "reads"


class AssetLink(NamedTuple):
    """What a DAG has to do with an asset. It is stored as a list, in this order."""

    relation: str
    key: str
    name: str


class QueueSize(NamedTuple):
    dag_id: str
    key: str
    updates: int


class AssetQueries(Queries):
    async def history(
        self, key: str, above: int, below: int, since: float, until: float, limit: int, urgent: bool = True
    ) -> Iterator[Update]:
        """The latest rows first. A row's id is that of its last update. One from schema 1 has 0 for its time."""
        sql = (
            "SELECT event FROM asset_events WHERE key = ? AND id > ? AND id < ? AND (at = 0 OR at BETWEEN ? AND ?) "
            "ORDER BY id DESC LIMIT ?"
        )
        return await self._decoded(sql, storable(key), above, below, since, until, limit, urgent=urgent)

    async def latest_times(self, keys: Sequence[str]) -> dict[str, float | None]:
        """When each was last updated."""
        latest = "SELECT at FROM asset_events WHERE key = name ORDER BY id DESC LIMIT 1"
        found: dict[str, float | None] = {}
        for first in range(0, len(keys), 1000):
            some = [storable(key) for key in keys[first : first + 1000]]
            names = ", ".join(["(CAST(? AS TEXT))"] * len(some))
            found |= await self.pairs(
                f"WITH asked (name) AS (VALUES {names}) SELECT name, ({latest}) FROM asked", *some
            )
        return found

    async def link_texts(self) -> dict[str, str]:
        found = await self.pairs("SELECT dag_id, links FROM dag_assets", urgent=True)
        return {dag_id: self.codec.unseal(text) for dag_id, text in found.items()}

    async def links(self) -> dict[str, list[AssetLink]]:
        """By loaded DAG."""
        found = await self.pairs("SELECT dag_id, links FROM dag_assets JOIN dag_cards USING (dag_id) WHERE loaded = 1")
        return {dag: list(map(AssetLink._make, json.loads(self.codec.unseal(text)))) for dag, text in found.items()}

    async def queue_sizes(self) -> list[QueueSize]:
        sql = "SELECT dag_id, key, count(*) FROM asset_queue GROUP BY dag_id, key"
        return list(map(QueueSize._make, await self.rows(sql, urgent=True)))

    async def queued(
        self, dag_id: str, key: str, above: int, last_id: int, most: int, most_bytes: int
    ) -> tuple[list[Update], bool]:
        """The next page of a queue, and whether more follows."""
        sql = f"SELECT id, length(event) {_QUEUED} ORDER BY id LIMIT {most + 1}"
        sizes = await self.rows(sql, dag_id, key, above, last_id, urgent=True)
        end, room = above, most_bytes
        for number, size in sizes[:most]:
            end, room = number, room - size
            if room <= 0:
                break
        updates = list(await self._decoded(f"SELECT event {_QUEUED} ORDER BY id", dag_id, key, above, end))
        return updates, bool(updates) and len(updates) < len(sizes)

    @staticmethod
    def discard_queued(dag_id: str, key: str, last_id: int) -> Query:
        return f"DELETE {_QUEUED}", (dag_id, key, 0, last_id)

    async def owed(self) -> dict[str, int]:
        found = await self.pairs("SELECT name, value FROM meta WHERE name LIKE ?", f"{OWED}%", urgent=True)
        return {name.removeprefix(OWED): int(value) for name, value in found.items()}

    async def uris(self) -> dict[str, str]:
        """By name."""
        return dict(await self._decoded("SELECT value FROM meta WHERE name LIKE ?", f"{NAME}%"))

    def name_row(self, name: str, uri: str) -> Row:
        return storable(NAME + name), self.codec.seal(json.dumps([name, uri]))

    async def state(self, key: str) -> list[KeptValue]:
        """All that is in an asset's state store, expired or not."""
        return await self.select(KeptValue, KEPT_VALUES, "WHERE run = 0 AND owner = ?", key, urgent=True)

    async def _decoded(self, sql: str, *parameters: Any, urgent: bool = True) -> Iterator[Any]:
        return (json.loads(self.codec.unseal(text)) for (text,) in await self.rows(sql, *parameters, urgent=urgent))
