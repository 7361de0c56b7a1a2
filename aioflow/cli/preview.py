"""`aioflow preview`: the runs that the scheduler would create."""

import asyncio
import time
from datetime import datetime
from pathlib import Path

import click

from aioflow.cli import common, dag_files, output
from aioflow.engine.oneshot.home import stored_secrets
from aioflow.engine.oneshot.preview import coming_runs
from aioflow.model.dag import DAG
from aioflow.model.schedules.timetable import Slot, iso
from aioflow.store.records import timestamp

_FIELDS = ("logical_date", "data_interval_start", "data_interval_end", "run_after")


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@common.dag_option
@click.option("--now", metavar="T", help="Preview as at this ISO time, in UTC unless it says.  [default: now]")
@click.option("-n", "count", type=common.whole(0, 1_000_000), default=10, show_default=True, help="How many runs.")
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
    cut_over = None if since is None else moment if since == "now" else timestamp(since, "--from")
    with output.stdout_reserved():
        dag = dag_files.load_dag(file, dag_id, stored_secrets(home), airflow_version)
        slots, paused = asyncio.run(coming_runs(dag, home, moment, count, cut_over))
    if as_json:
        output.print_json({"runs": list(map(_record, slots))})
    else:
        _show(dag, slots, moment, paused)


def _record(slot: Slot) -> dict[str, str]:
    dates = dict(zip(_FIELDS, map(iso, (slot.start, slot.start, slot.end, slot.run_after)), strict=True))
    return dates | {"partition_key": slot.partition.key} if slot.partition else dates


def _show(dag: DAG, slots: list[Slot], now: float, paused: bool) -> None:
    def local(moment: float) -> str:
        return datetime.fromtimestamp(moment, dag.timezone).strftime("%a %Y-%m-%d %H:%M:%S %Z")

    about = dag.timetable.description or dag.timetable.summary
    click.echo(f"{dag.dag_id}: {about}; catchup is {'on' if dag.catchup else 'off'}{'; paused' if paused else ''}.")
    if not slots:
        click.echo("The scheduler would create no runs.")
        return
    keyed = any(slot.partition for slot in slots)
    rows = [
        [
            local(slot.start),
            (slot.partition and slot.partition.key) if keyed else local(slot.end),
            local(slot.run_after),
            "due" if slot.run_after <= now else "",
        ]
        for slot in slots
    ]
    output.print_table(["logical date", "partition" if keyed else "interval ends", "starts", ""], rows)
