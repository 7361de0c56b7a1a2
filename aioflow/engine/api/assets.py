"""The engine's methods for listing assets and their updates. They need no DAG code."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from typing import Any

from aioflow.engine.api.base import EngineBase
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.assets.asset_events import spread
from aioflow.store.pages import NO_LIMIT, Page, check_page
from aioflow.store.queries.assets import READS, SCHEDULED_ON, UPDATES
from aioflow.store.records import moment, moment_if


@dataclass(frozen=True, slots=True)
class AssetInfo:
    """An asset or an alias that a loaded DAG names, and the ids of the DAGs around it."""

    name: str
    uri: str | None
    """None for an alias, and for a name that no DAG declares an asset for."""
    is_alias: bool
    producers: list[str] = field(default_factory=list)
    """Those with a task that has it as an outlet."""
    consumers: list[str] = field(default_factory=list)
    """Those that are scheduled on it."""
    readers: list[str] = field(default_factory=list)
    """Those with a task that has it as an inlet."""
    updated_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class AssetUpdate:
    """One update of an asset. It has no `dag_id`, `run_id` or `task_id` if it came from outside."""

    id: int
    at: datetime
    uri: str
    extra: dict[str, Any]
    partition_key: str | None
    dag_id: str | None
    run_id: str | None
    task_id: str | None


class AssetMethods(EngineBase):
    async def assets(
        self, search: str = "", *, dag_id: str | None = None, limit: int = 100, offset: int = 0
    ) -> Page[AssetInfo]:
        """The assets that loaded DAGs name, by name. Each word of `search` is in the name, the URI or a DAG's id."""
        check_page(limit, offset)
        found = []
        for key, asset in (await self._declared_assets()).items():
            dag_ids = (*asset.producers, *asset.consumers, *asset.readers)
            text = " ".join((asset.name, asset.uri or "", *dag_ids)).lower()
            if dag_id in (None, *dag_ids) and all(word in text for word in search.lower().split()):
                found.append((asset.name, key, asset))
        page = sorted(found)[offset : offset + limit]
        times = await self._store.assets.latest_times([key for _, key, _ in page])
        return Page([replace(asset, updated_at=moment_if(times.get(key))) for _, key, asset in page], len(found))

    async def asset_updates(self, asset: str, *, limit: int = 20) -> list[AssetUpdate]:
        """The latest updates of an asset that `assets()` lists, given its URI or its name, latest first."""
        check_page(limit)
        declared = await self._declared_assets()
        named = (key for key, one in declared.items() if one.name == asset)
        if (key := f"uri {asset}" if f"uri {asset}" in declared else next(named, None)) is None:
            raise AirflowNotFoundException(f"No loaded DAG names an asset {asset!r}. `assets()` lists those that are.")
        records = await self._store.assets.history(key, 0, NO_LIMIT, 0, NO_LIMIT, limit, urgent=False)
        updates = (update for record in records for update in reversed([*spread(record)]))
        return list(map(_update, islice(updates, limit)))

    async def _declared_assets(self) -> dict[str, AssetInfo]:
        """By the key that its updates are stored under. A reference by name joins the asset that has the name."""
        links = await self._store.assets.links()
        declared = [link for own in links.values() for link in own if link.key.startswith("uri ")]
        by_name = {f"name {link.name}": link.key for link in declared}
        # A reference by URI has that as its name, which gives way to a declared one.
        names = {link.key: link.name for link in declared if link.key != f"uri {link.name}"}
        found: dict[str, AssetInfo] = {}
        for dag_id, own in sorted(links.items()):
            for link in own:
                key = by_name.get(link.key, link.key)
                if (asset := found.get(key)) is None:
                    kind, _, label = key.partition(" ")
                    uri = label if kind == "uri" else None
                    asset = found[key] = AssetInfo(names.get(key, label), uri, kind == "alias")
                dag_ids = {UPDATES: asset.producers, SCHEDULED_ON: asset.consumers, READS: asset.readers}[link.relation]
                if dag_id not in dag_ids[-1:]:
                    dag_ids.append(dag_id)
        return found


def _update(update: dict[str, Any]) -> AssetUpdate:
    source, partition = update.get("source") or {}, update["partition"]
    about = update["id"], moment(update["at"]), update["uri"], update["extra"], partition[0] if partition else None
    return AssetUpdate(*about, source.get("dag_id"), source.get("run_id"), source.get("task_id"))
