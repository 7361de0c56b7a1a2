"""The runs that the scheduler would make, worked out with no engine."""

from itertools import islice
from pathlib import Path

from aioflow.core.cursor import Cursor
from aioflow.engine.home import open_database
from aioflow.engine.options import setting
from aioflow.model.dag import DAG
from aioflow.model.schedule import bounds_of
from aioflow.model.timetable import Slot
from aioflow.store.sqlite import FILE_NAME
from aioflow.store.store import Store


async def coming_runs(dag: DAG, home: Path, now: float, count: int, since: float | None) -> tuple[list[Slot], bool]:
    """The runs after those that the home has made, were the DAG active from `now`; and whether it is paused."""
    cursor, paused = await _stored(home, dag.dag_id)
    if since is not None:
        cursor.cut_at(since)
    if paused:
        cursor.adopt(dag.timetable, bounds_of(dag), now, paused=True)
    bounds = cursor.adopt(dag.timetable, bounds_of(dag), now, paused=False)
    return list(islice(cursor.upcoming(dag.timetable, bounds, now), count)), paused


async def _stored(home: Path, dag_id: str) -> tuple[Cursor, bool]:
    url = setting("database", None, None, str)
    if url is None and not (home / FILE_NAME).exists():
        return Cursor(), False
    database = await open_database(home, url)
    try:
        store = Store(database)
        text = await store.value("SELECT cursor FROM schedules WHERE dag_id = ?", dag_id)
        return Cursor.load(text), bool(await store.value("SELECT paused FROM dag_states WHERE dag_id = ?", dag_id))
    finally:
        await database.aclose()
