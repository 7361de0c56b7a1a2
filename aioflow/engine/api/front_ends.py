"""What the command line and the web app need of the engine besides its public methods."""

import hashlib
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.inputs import parse_labels
from aioflow.engine.api.notes import Note, note_of
from aioflow.engine.api.run import Run
from aioflow.engine.api.schedules import Backfill
from aioflow.engine.api.variables import PoolInfo, VariableInfo
from aioflow.engine.execution.pools import Pools
from aioflow.engine.execution.variables import VariableCommands
from aioflow.engine.node.sources import Source
from aioflow.engine.node.tokens import Tokens
from aioflow.engine.runs.audit import AuditTrail
from aioflow.engine.runs.names import check_unchanged, suggest
from aioflow.engine.runs.run_commands import CANCELLED
from aioflow.engine.schedules.backfills import REPROCESS
from aioflow.engine.support.config import Config, home_of, period, setting
from aioflow.engine.support.pacing import paced
from aioflow.model.settings.connection import Connection
from aioflow.model.support.access import Actor, Role
from aioflow.store.pages import Page
from aioflow.store.queries.listings.waits import WaitSlice
from aioflow.store.records import Instance, RunInfo, WaitInfo, moment
from aioflow.store.structure import DagStructure

__all__ = [
    "CANCELLED",
    "REPROCESS",
    "backfill_page",
    "check_unchanged",
    "config_of",
    "has_signed_out",
    "home_of",
    "notes_of",
    "paced",
    "parse_labels",
    "period",
    "setting",
    "sign_out",
    "source_of",
    "stored_xcoms",
    "structures_of",
    "suggest",
    "token_holder",
]


def config_of(engine: Engine) -> Config:
    return engine._config


def source_of(engine: Engine) -> Source:
    return engine._source


async def token_holder(engine: Engine, digest: str) -> Actor | None:
    """None if the named token has been revoked, or has expired."""
    row = await engine._store.access.valid_token(digest, engine._clock.now())
    return None if row is None else Actor(row.name, Role(row.role), "token")


async def sign_out(engine: Engine, session: str, lasts: float) -> None:
    await engine._submit(Tokens.sign_out, session=session, lasts=lasts)


async def record_refusal(engine: Engine, attempt: str) -> None:
    await engine._submit(AuditTrail.announce_refusal, attempt=attempt)


async def has_signed_out(engine: Engine, session: str) -> bool:
    return await engine._store.access.has_ended(session)


async def notes_of(engine: Engine, runs: Collection[tuple[str, str]]) -> list[Note]:
    """Those of these runs and their tasks, given each run's DAG id and run id."""
    return list(map(note_of, await engine._store.notes.of_runs(runs)))


async def backfill_page(
    engine: Engine, dag_id: str | None, search: str, state: str | None, latest_first: bool, limit: int, offset: int
) -> Page[Backfill]:
    return await engine._backfill_page(dag_id, search, state, latest_first, limit, offset)


async def structures_of(engine: Engine, runs: Collection[tuple[str, str]]) -> dict[tuple[str, str], DagStructure]:
    """The structure that each run ran, by DAG id and run id."""
    return await engine._store.dags.structures_of(runs)


async def stored_xcoms(
    engine: Engine, run: Run, task_id: str | None, map_index: int | None
) -> list[tuple[str, int, str, str]]:
    """The task, index, key and stored text of each, in that order. None stands for any."""
    task_id = task_id and await engine._store.history.latest(run._key, run.dag_id, task_id)
    rows = await engine._store.history.xcoms(run._key, task_id, map_index)
    return [(row.task_id, row.map_index, *entry) async for row in paced(rows) for entry in sorted(row.texts.items())]


def now_of(engine: Engine) -> datetime:
    return moment(engine._clock.now())


def keyed_digest(engine: Engine, text: str) -> str:
    """The same in each process of a store. Without the store's key, it confirms no guess at the text."""
    return hashlib.blake2b(engine._store.codec.vault.encrypt_name(text).encode(), digest_size=12).hexdigest()


async def runs_around(engine: Engine, run: Run, limit: int) -> tuple[Page[RunInfo], int | None]:
    """The page of its DAG's runs that has it, and that page's offset unless it is too far back to count."""
    return await engine._store.run_list.around(run.dag_id, run.run_id, limit)


async def instances_named(engine: Engine, names: Sequence[tuple[str, str, str, int]]) -> list[Instance | None]:
    """By DAG id, run id, task id and map index. None stands for one that is not stored."""
    return await engine._store.instance_list.named(names)


async def dags_using_pool(engine: Engine, pool: str) -> list[str]:
    return await engine._store.dags.using_pool(pool)


async def scan_waits(
    engine: Engine, scan: str, limit: int, offset: int, **filters: Any
) -> tuple[list[WaitInfo], WaitSlice]:
    """One slice, with the filters of `waits()`."""
    found = await engine._store.waits.scan(await engine._wait_search(**filters), scan, limit, offset)
    return await engine._described(found.page.items) if found.page.items else [], found


async def edit_variable(engine: Engine, old: VariableInfo, value: str, description: str | None) -> None:
    """This and the next two raise `EditConflict` if the leader no longer has the old value."""
    entries = [[old.key, value, description]]
    await engine._submit(VariableCommands.set_variables, entries=entries, replacing={old.key: old.value})


async def edit_connection(engine: Engine, old: Connection, new: Connection) -> None:
    entries, replacing = ({old.conn_id: one.to_json()} for one in (new, old))
    await engine._submit(VariableCommands.set_connections, entries=entries, replacing=replacing)


async def edit_pool(engine: Engine, old: PoolInfo, slots: int, description: str) -> None:
    await engine._submit(Pools.set_pools, entries=[[old.name, slots, description]], replacing={old.name: old.slots})
