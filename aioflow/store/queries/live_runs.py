"""What judging a deploy needs of live runs and secrets, from a store of any schema that is opened read-only."""

import json
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from aioflow.core.records import MAPPED
from aioflow.model.runtime.run_facts import RunFacts
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.store.database import marks
from aioflow.store.read_only import ReadOnlyStore
from aioflow.store.rows import RowCodec
from aioflow.store.schema import LARGE_MARK
from aioflow.store.structure import IN_GRAPH

# Before this schema, runs have no version and are all on the graph in `dags`.
_VERSIONED = 3
_LIVE = "FROM runs WHERE dag_id = ? AND state = ? AND wake_at >= 0"
_RECORDS = (
    f"SELECT run, task_id, state, try_number > 0, CASE WHEN state = '{MAPPED}' THEN extra ELSE '' END, result != '', "
    f"CASE WHEN xcom = '{LARGE_MARK}' THEN (SELECT large.xcom FROM large_xcoms AS large WHERE large.run = tasks.run "
    "AND large.task_id = tasks.task_id AND large.map_index = tasks.map_index) ELSE xcom END FROM tasks"
)


class Outline(NamedTuple):
    """A task instance without its index or its values."""

    task_id: str
    state: str
    tried: bool
    length: int | None
    xcom_keys: tuple[str, ...]


class LiveRunQueries:
    def __init__(self, store: ReadOnlyStore, codec: RowCodec) -> None:
        self._store = store
        self._codec = codec
        self._version = "version" if store.schema >= _VERSIONED else "''"

    async def secrets_on_demand(self) -> Callable[[str, str], str | None]:
        """A lookup by kind and name, which decrypts only what is asked for."""
        sql = "SELECT 'variable', key, value FROM variables UNION ALL "
        sql += "SELECT 'connection', conn_id, value FROM connections"
        sealed = {(kind, name): text for kind, name, text in await self._store.rows(sql)}
        return lambda kind, name: self._codec.unseal(sealed[kind, name]) if (kind, name) in sealed else None

    async def counts(self) -> dict[str, int]:
        """By DAG."""
        sql = "SELECT dag_id, count(*) FROM runs WHERE wake_at >= 0 AND state IN ('queued', 'running') GROUP BY dag_id"
        return {row[0]: row[1] for row in await self._store.rows(sql)}

    async def versions(self, dag_id: str, state: str) -> list[str]:
        rows = await self._store.rows(f"SELECT DISTINCT {self._version} {_LIVE}", dag_id, state)
        return [version for (version,) in rows]

    async def keys(self, dag_id: str, state: str, version: str) -> Sequence[int]:
        keys = array("q")
        async for (key,) in self._store.stream(f"SELECT key {_LIVE} AND {self._version} = ?", (dag_id, state, version)):
            keys.append(key)
        return keys

    async def structure(self, dag_id: str, version: str) -> tuple[str, dict[str, Any]] | None:
        """With the version that it is stored under."""
        if self._store.schema >= _VERSIONED:
            sql = "SELECT version, structure FROM dag_versions WHERE dag_id = ? AND version = ?"
            rows = await self._store.rows(sql, dag_id, version)
        else:
            rows = await self._store.rows("SELECT version, structure FROM dags WHERE dag_id = ?", dag_id)
        return next(((stored, json.loads(text)) for stored, text in rows), None)

    async def ids_and_facts(self, keys: Sequence[int]) -> dict[int, tuple[str, RunFacts]]:
        sql = f"SELECT key, run_id, extra FROM runs WHERE key IN ({marks(keys)}) ORDER BY key"
        rows = await self._store.rows(sql, *keys)
        return {key: (run_id, self._codec.run_facts(extra)) for key, run_id, extra in rows}

    async def outlines(self, keys: Sequence[int]) -> AsyncIterator[tuple[int, Counter[Outline]]]:
        """One run at a time. Instances that are alike are only counted, so a mapping stays small."""
        current, alike = -1, Counter[Outline]()
        sql = f"{_RECORDS} WHERE run IN ({marks(keys)}) AND {IN_GRAPH} ORDER BY run"
        async for key, task_id, state, tried, extra, has_result, others in self._store.stream(sql, keys):
            if key != current and alike:
                yield current, alike
                alike = Counter()
            current = key
            pushed = (*[RETURN_VALUE] * has_result, *(json.loads(others) if others else ()))
            alike[Outline(task_id, state, tried, self._codec.mapped_length(extra) if extra else None, pushed)] += 1
        if alike:
            yield current, alike
