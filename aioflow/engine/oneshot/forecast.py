"""Which of a store's live runs a deploy would hold, worked out before it and without an engine."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple, cast

from aioflow.core.facts import TaskFacts
from aioflow.core.graphs import Graph
from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.support.config import home_of
from aioflow.exceptions import InvalidRequest, StoreError
from aioflow.model.dag import DAG
from aioflow.secrets.vault import Vault
from aioflow.store.database import DEFAULT_LEASE, Database
from aioflow.store.queries.live_runs import LiveRunQueries
from aioflow.store.read_only import ReadOnlyStore, reading_postgres, reading_sqlite
from aioflow.store.rows import RowCodec
from aioflow.store.sqlite import FILE_NAME
from aioflow.store.store import Store
from aioflow.store.stored_secrets import StoredSecrets

_RUNS_AT_ONCE = 500


class Hold(NamedTuple):
    dag_id: str
    reason: str
    runs: int
    example_run_id: str


class Target:
    """The store that a deploy is meant for. With a URL, the key to its secrets is looked for in `home`."""

    def __init__(self, home_or_url: str, home: Path | None) -> None:
        scheme, is_url, _ = home_or_url.partition("://")
        if not home_or_url:
            raise InvalidRequest("--against is empty. Give the engine's home, or the URL of its database.")
        home = home_of(home if is_url else home_or_url)
        if is_url and not (scheme.startswith("postgres") or home_or_url.startswith("sqlite:///")):
            what = "a served engine's address" if scheme.lower() in ("http", "https") else f"this {scheme}:// URL"
            raise InvalidRequest(
                f"--against reads the store itself, so it cannot use {what}. Give the engine's home folder, "
                "a copy of it from `aioflow db backup`, or its postgresql:// or sqlite:/// URL."
            )
        self._url = home_or_url if is_url else f"sqlite:///{home / FILE_NAME}"
        self._codec = RowCodec(Vault(home))

    def _open(self) -> AbstractAsyncContextManager[ReadOnlyStore]:
        if self._url.startswith("postgres"):
            return reading_postgres(self._url, DEFAULT_LEASE)
        return reading_sqlite(Path(self._url.removeprefix("sqlite:///")).absolute())

    async def secrets(self) -> StoredSecrets:
        """Its variables and connections, which may shape a DAG. Without their key, only a file that reads one fails."""
        secrets = StoredSecrets(self._codec.vault)
        async with self._open() as store:
            try:
                await secrets.load(Store(cast(Database, store), secrets.vault))
            except StoreError:
                return StoredSecrets(secrets.vault, await LiveRunQueries(store, self._codec).secrets_on_demand())
        return secrets

    async def holds(self, dags: Iterable[DAG]) -> list[Hold]:
        found: dict[tuple[str, str], Hold] = {}
        async with self._open() as store:
            for dag in dags:
                if dag.dialect.holds_changed_runs:
                    async for run_id, reason in _held(LiveRunQueries(store, self._codec), dag):
                        hold = found.get((dag.dag_id, reason)) or Hold(dag.dag_id, reason, 0, run_id)
                        found[dag.dag_id, reason] = hold._replace(runs=hold.runs + 1)
        return sorted(found.values())

    async def stranded(self, dags: Iterable[DAG]) -> list[tuple[str, int]]:
        """The other DAGs that have live runs, and how many."""
        async with self._open() as store:
            counts = await LiveRunQueries(store, self._codec).counts()
        return sorted((dag_id, counts[dag_id]) for dag_id in counts.keys() - {dag.dag_id for dag in dags})


async def _held(store: LiveRunQueries, dag: DAG) -> AsyncIterator[tuple[str, str]]:
    """The id and the reason of each run."""
    new = Graph.of(dag)
    # A repaired run may be queued, and is judged when it starts.
    for state in "running", "queued":
        for version in await store.versions(dag.dag_id, state):
            if version == new.version:
                continue
            stored = await store.structure(dag.dag_id, version)
            old = None if stored is None else Graph.stored(*stored)
            harmless = old is not None and not _may_hold(old, new)
            if old is not None and harmless and not new.change_from(old).added:
                continue
            keys = await store.keys(dag.dag_id, state, version)
            for first in range(0, len(keys), _RUNS_AT_ONCE):
                for found in await _judge(store, keys[first : first + _RUNS_AT_ONCE], old, new, harmless):
                    yield found


async def _judge(
    store: LiveRunQueries, keys: Sequence[int], old: Graph | None, new: Graph, harmless: bool
) -> list[tuple[str, str]]:
    """A `harmless` change can hold only runs that an earlier deploy took a started task from."""
    # An aborted run only runs its teardowns, and is not held.
    runs = {
        key: (run_id, facts)
        for key, (run_id, facts) in (await store.ids_and_facts(keys)).items()
        if not facts.reason and (facts.dropped or not harmless)
    }
    held = []
    if runs:
        async for key, outlines in store.outlines(list(runs)):
            run_id, facts = runs[key]
            records = list(chain.from_iterable(repeat(_record(*outline), count) for outline, count in outlines.items()))
            if reason := new.change_from(old or Graph.shown_by(records)).hazard(records, facts):
                held.append((run_id, reason))
    return held


def _may_hold(old: Graph, new: Graph) -> bool:
    """Asks about the worst runs: each task has an instance that ended with no result, and one under way."""
    return any(
        new.change_from(old).hazard([_record(task_id, state, 1) for task_id in ids for state in ("success", "running")])
        for ids in (old.tasks, {*old.tasks, *new.tasks})
    )


def _record(
    task_id: str, state: str, try_number: int, length: int | None = None, pushed: Sequence[str] = ()
) -> LiveTask:
    task = LiveTask(cast(LiveRun, None), task_id)
    task.state, task.try_number = state, int(try_number)
    task.facts, task.xcom = TaskFacts(length=length), dict.fromkeys(pushed, "")
    return task
