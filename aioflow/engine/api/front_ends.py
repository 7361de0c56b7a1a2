"""What the command line and the web app need of the engine besides its public methods."""

from collections.abc import Collection

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.inputs import parse_labels
from aioflow.engine.api.notes import Note, note_of
from aioflow.engine.api.run import Run
from aioflow.engine.api.schedules import Backfill
from aioflow.engine.node.sources import Source
from aioflow.engine.node.tokens import Tokens
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.run_commands import CANCELLED
from aioflow.engine.schedules.backfills import REPROCESS
from aioflow.engine.support.config import Config, home_of, period, setting
from aioflow.engine.support.pacing import paced
from aioflow.model.access import Actor, Role
from aioflow.store.pages import Page
from aioflow.store.structure import DagStructure

__all__ = [
    "CANCELLED",
    "REPROCESS",
    "backfill_page",
    "config_of",
    "has_signed_out",
    "has_very_many_schedules",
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


async def has_signed_out(engine: Engine, session: str) -> bool:
    return await engine._store.access.has_ended(session)


async def notes_of(engine: Engine, runs: Collection[tuple[str, str]]) -> list[Note]:
    """Those of these runs and their tasks, given each run's DAG id and run id."""
    return list(map(note_of, await engine._store.notes.of_runs(runs)))


async def backfill_page(
    engine: Engine, dag_id: str | None, search: str, state: str | None, latest_first: bool, limit: int, offset: int
) -> Page[Backfill]:
    return await engine._backfill_page(dag_id, search, state, latest_first, limit, offset)


async def has_very_many_schedules(engine: Engine, dag_id: str | None) -> bool:
    return await engine._store.named_schedules.are_very_many(dag_id)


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
