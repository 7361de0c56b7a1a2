"""`aioflow schedules`: those that are set by name."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output, run_filters
from aioflow.exceptions import AirflowNotFoundException

_COLUMNS = ("name", "dag_id", "schedule", "timezone", "paused", "next_run")


@click.group()
def schedules() -> None:
    """List, set and delete the schedules that are data, not code."""


@schedules.command("list")
@names.argument("dag_id", required=False)
@click.option("--search", default="", metavar="WORDS", help="Only those with all these words in the name.")
@common.paging(100)
@common.on_home_with_json
async def list_(dag_id: str | None, search: str, limit: int, offset: int, home: Path | None, as_json: bool) -> None:
    """Show them, with their next runs."""
    async with common.existing(home) as engine:
        page = await engine.schedules(dag_id, search=search, limit=limit, offset=offset)
    if as_json:
        records = [asdict(each) for each in page.items]
        for record in records:
            if isinstance(step := record["schedule"], timedelta):
                record["schedule"] = step.total_seconds()
        return output.print_json({"schedules": records, "total": page.total})
    if page.items:
        output.print_table(_COLUMNS, [[getattr(each, name) for name in _COLUMNS] for each in page.items])
    click.echo(f"{len(page.items):,} of {output.count(page.total, 'schedule')}{' or more' * page.capped}.", err=True)


@schedules.command("set")
@click.argument("name")
@names.argument("dag_id")
@click.argument("schedule")
@click.option("--timezone", default="UTC", show_default=True, metavar="NAME", help="That of a cron expression.")
@common.conf_option
@run_filters.label_option("A label for each run.")
@click.option("--catchup", is_flag=True, help="Make a run for every tick that is missed, not only the latest.")
@click.option("--paused", is_flag=True, help="Keep it, but make no runs.")
@common.on_home
async def set_(name: str, dag_id: str, schedule: str, conf: str | None, home: Path | None, **options: Any) -> None:
    """Run a DAG by a cron expression, or every period such as 5min. This replaces a schedule of that name."""
    step = common.period_or_text(schedule)
    async with common.existing(home) as engine:
        await engine.set_schedule(name, dag_id, step, conf=common.parse_json(conf, "--conf"), **options)
    click.echo(f"The schedule {name} is set.")


@schedules.command()
@click.argument("name")
@common.on_home
async def delete(name: str, home: Path | None) -> None:
    """Make no more runs by a schedule. Those that it has made go on."""
    async with common.existing(home) as engine:
        if not await engine.delete_schedule(name):
            raise AirflowNotFoundException(f"There is no schedule {name!r}. `aioflow schedules list` shows them.")
    click.echo(f"The schedule {name} is deleted.")
