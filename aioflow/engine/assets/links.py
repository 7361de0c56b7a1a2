"""Stores which assets each DAG waits for, updates and reads, for processes that lack its code."""

import json
from collections.abc import Iterator

from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.part import Context, Part
from aioflow.model.assets.asset import AssetRef, refs_in
from aioflow.model.dag import DAG
from aioflow.store.queries.assets import READS, SCHEDULED_ON, UPDATES, AssetLink
from aioflow.store.schema import DAG_ASSETS


class AssetLinks(Part):
    def __init__(self, context: Context, catalog: Catalog) -> None:
        super().__init__(context)
        self._stored: dict[str, int] = {}
        catalog.on_change.append(self._dag_changed)

    async def restore(self) -> None:
        """A restart with the same code writes nothing."""
        self._stored = {dag_id: hash(text) for dag_id, text in (await self.store.assets.link_texts()).items()}

    def _dag_changed(self, live: LiveDag) -> None:
        if live.dag is None:
            return
        links = [AssetLink(relation, ref.key, ref.label) for relation, ref in _references(live.dag)]
        if links and self._stored.get(live.dag_id) != hash(text := json.dumps(sorted(set(links)))):
            self._stored[live.dag_id] = hash(text)
            self.commits.put(DAG_ASSETS, (live.dag_id, text))
        elif not links and self._stored.pop(live.dag_id, None) is not None:
            self.commits.drop(DAG_ASSETS, live.dag_id)


def _references(dag: DAG) -> Iterator[tuple[str, AssetRef]]:
    if condition := dag.timetable.asset_condition:
        yield from ((SCHEDULED_ON, ref) for ref in condition.leaves())
    for task in dag.task_dict.values():
        if task.inlets or task.outlets:
            yield from ((READS, ref) for ref in refs_in(task.inlets))
            yield from ((UPDATES, ref) for ref in refs_in(task.outlets))
