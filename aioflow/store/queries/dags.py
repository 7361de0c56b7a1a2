"""What a leader stores of its DAGs: their structures, pauses, summary cards and source files."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from aioflow.secrets.masking import mask
from aioflow.store.database import Database, Execute, Query, Row
from aioflow.store.queries.base import Queries
from aioflow.store.records import LoadError, moment
from aioflow.store.rows import RowCodec
from aioflow.store.schema import DAG_FILES
from aioflow.store.structure import DagStructure, version_ran

# Names of rows in `meta`.
LOAD_ERRORS, LOAD_ERRORS_AT = "load_errors", "load_errors_at"
# The columns of a run that `version_ran` takes.
RUN_VERSION = "state, started_at, version"
# How many structures of earlier versions are kept.
_KEPT_VERSIONS = 64


class DagFile(NamedTuple):
    file: str
    digest: str
    text: str


class DagQueries(Queries):
    def __init__(self, database: Database, codec: RowCodec) -> None:
        super().__init__(database, codec)
        self._structures: dict[str, tuple[str, DagStructure]] = {}
        self._earlier: dict[tuple[str, str], DagStructure] = {}

    async def structure(self, dag_id: str, version: str | None = None) -> DagStructure | None:
        """What `DAG.describe()` gave for a version of the graph or, if that is not stored, when it was last loaded.

        Callers share it, and must not change it.
        """
        latest = await self._latest_structure(dag_id)
        if latest is None or not version or self._structures[dag_id][0].startswith(f"{version} "):
            return latest
        found = self._earlier.pop((dag_id, version), None)
        if found is None:
            if (text := await self.structure_text(dag_id, version)) is None:
                return latest
            found = DagStructure.stored(text)
        self._earlier[dag_id, version] = found
        if len(self._earlier) > _KEPT_VERSIONS:
            del self._earlier[next(iter(self._earlier))]
        return found

    async def structure_or_empty(self, dag_id: str, version: str | None = None) -> DagStructure:
        return await self.structure(dag_id, version) or DagStructure(tasks=[])

    async def structure_of(self, key: int, dag_id: str) -> DagStructure:
        """That of the graph which a run ran."""
        rows = await self.rows(f"SELECT {RUN_VERSION} FROM runs WHERE key = ?", key)
        return await self.structure_or_empty(dag_id, version_ran(*rows[0]) if rows else None)

    async def structures_of(self, runs: Collection[tuple[str, str]]) -> dict[tuple[str, str], DagStructure]:
        """The same for many runs, by DAG id and run id."""
        sql = f"SELECT {RUN_VERSION} FROM runs WHERE dag_id = ? AND run_id = ?"
        found = await self.database.read([(sql, run) for run in runs]) if runs else []
        versions = {run: (run[0], version_ran(*rows[0]) if rows else "") for run, rows in zip(runs, found, strict=True)}
        structures = {name: await self.structure_or_empty(*name) for name in set(versions.values())}
        return {run: structures[name] for run, name in versions.items()}

    async def _latest_structure(self, dag_id: str) -> DagStructure | None:
        known = self._structures.get(dag_id, ("", DagStructure()))
        sql = "SELECT version, CASE WHEN version = ? THEN '' ELSE structure END FROM dags WHERE dag_id = ?"
        for version, text in await self.rows(sql, known[0], dag_id):
            if text:
                known = self._structures[dag_id] = version, DagStructure.stored(text)
            return known[1]
        return None

    async def versions(self) -> dict[str, str]:
        return await self.pairs("SELECT dag_id, version FROM dags")

    async def version(self, dag_id: str, urgent: bool = True) -> str:
        return await self.value("SELECT version FROM dags WHERE dag_id = ?", dag_id, urgent=urgent) or ""

    async def structure_text(self, dag_id: str, version: str, urgent: bool = False) -> str | None:
        sql = "SELECT structure FROM dag_versions WHERE dag_id = ? AND version = ?"
        text: str | None = await self.value(sql, dag_id, version, urgent=urgent)
        return text

    async def pauses(self) -> dict[str, int]:
        return await self.pairs("SELECT dag_id, paused FROM dag_states")

    async def loaded_cards(self) -> dict[str, str]:
        return await self.pairs("SELECT dag_id, card FROM dag_cards WHERE loaded = 1", urgent=True)

    async def file_digests(self) -> dict[str, str]:
        return await self.pairs("SELECT file, digest FROM dag_files", urgent=True)

    async def files(self) -> list[DagFile]:
        return await self.select(DagFile, DAG_FILES)

    async def file_text(self, file: str) -> str:
        return await self.value("SELECT text FROM dag_files WHERE file = ?", file) or ""

    async def loaded_ids(self, limit: int) -> list[str]:
        rows = await self.rows("SELECT dag_id FROM dag_cards WHERE loaded = 1 ORDER BY dag_id LIMIT ?", limit)
        return [dag_id for (dag_id,) in rows]

    async def using_pool(self, pool: str) -> list[str]:
        """The loaded DAGs that have a task in it."""
        sql = "SELECT dag_id FROM dags JOIN dag_cards USING (dag_id) WHERE loaded = 1 AND replace(structure, ?, '')"
        named = await self.rows(f"{sql} != structure ORDER BY dag_id", json.dumps(pool))
        structures = {dag_id: await self.structure_or_empty(dag_id) for (dag_id,) in named}
        return [name for name, found in structures.items() if any(task["pool"] == pool for task in found["tasks"])]

    async def tags(self) -> set[str]:
        rows = await self.rows("SELECT DISTINCT tags FROM dag_cards WHERE loaded = 1")
        return {tag for (tags,) in rows for tag in tags.split("\n") if tag}

    async def load_errors(self) -> list[LoadError]:
        stored = await self.pairs("SELECT name, value FROM meta WHERE name IN (?, ?)", LOAD_ERRORS, LOAD_ERRORS_AT)
        errors, at = json.loads(stored.get(LOAD_ERRORS, "[]")), moment(float(stored.get(LOAD_ERRORS_AT, 0)))
        return [LoadError(file, line, mask(message), at) for file, line, message in errors]

    @staticmethod
    def add_if_new(rows: Sequence[Row]) -> Execute:
        return Execute("INSERT INTO dags (dag_id, version, structure) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows)

    @staticmethod
    def unload_card(dag_id: str) -> Query:
        return "UPDATE dag_cards SET loaded = 0 WHERE dag_id = ?", (dag_id,)

    @staticmethod
    def rewrite_file(file: DagFile) -> Query:
        return "UPDATE dag_files SET text = ? WHERE file = ? AND digest = ?", (file.text, file.file, file.digest)
