"""`aioflow preview`: the runs that the scheduler would create."""

import asyncio
import time
from datetime import datetime
from itertools import islice
from pathlib import Path

import click

from aioflow.cli import common
from aioflow.core.cursor import Cursor
from aioflow.engine.home import open_database, stored_secrets
from aioflow.engine.options import home_of, setting
from aioflow.engine.records import timestamp
from aioflow.model.dag import DAG
from aioflow.model.schedule import bounds_of
from aioflow.model.timetable import Slot, iso
from aioflow.store.sqlite import FILE_NAME
from aioflow.store.store import Store

_FIELDS = ("logical_date", "data_interval_start", "data_interval_end", "run_after")


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@common.dag_option
@click.option("--now", metavar="T", help="Preview as at this ISO time, in UTC unless it says.  [default: now]")
@click.option("-n", "count", type=click.IntRange(0, 1_000_000), default=10, show_default=True, help="How many runs.")
@click.option("--from", "since", metavar="T", help="Leave out runs due before this, as `unpause --from` does.")
@common.home_option
@common.airflow_version_option
@common.json_option
def preview(
    file: Path,
    dag_id: str | None,
    now: str | None,
    count: int,
    since: str | None,
    home: Path | None,
    airflow_version: str | None,
    as_json: bool,
) -> None:
    """List the next runs of a DAG's schedule, after those that the home has already made."""
    moment = time.time() if now is None else timestamp(now, "--now")
    home = home_of(home)
    with common.stdout_reserved():
        dag = common.load_dag(file, dag_id, stored_secrets(home), airflow_version)
        cursor, paused = asyncio.run(_stored(home, dag.dag_id))
        if since is not None:
            cursor.cut_over = moment if since == "now" else timestamp(since, "--from")
        if paused:
            cursor.adopt(dag.timetable, bounds_of(dag), moment, paused=True)
        bounds = cursor.adopt(dag.timetable, bounds_of(dag), moment, paused=False)
        slots = list(islice(cursor.upcoming(dag.timetable, bounds, moment), count))
    if as_json:
        runs = [dict(zip(_FIELDS, map(iso, (slot.start, *slot)), strict=True)) for slot in slots]
        common.print_json({"runs": runs})
    else:
        _show(dag, slots, moment, paused)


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


def _show(dag: DAG, slots: list[Slot], now: float, paused: bool) -> None:
    def local(moment: float) -> str:
        return datetime.fromtimestamp(moment, dag.timezone).strftime("%a %Y-%m-%d %H:%M:%S %Z")

    about = dag.timetable.description or dag.timetable.summary
    click.echo(f"{dag.dag_id}: {about}; catchup is {'on' if dag.catchup else 'off'}{'; paused' if paused else ''}.")
    if not slots:
        click.echo("The scheduler would create no runs.")
        return
    rows = [[*map(local, slot), "due" if slot.run_after <= now else ""] for slot in slots]
    common.print_table(["logical date", "interval ends", "starts", ""], rows)
