"""`aioflow steps`: the durable calls of a run's tasks."""

from dataclasses import asdict
from pathlib import Path

import click

from aioflow.cli import common, names, output
from aioflow.model.support.tracebacks import on_one_line

_COLUMNS = ("step", "state", "tries", "started_at", "ended_at", "about")


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@click.argument("task_id", metavar="[TASK]", required=False)
@common.paging(100)
@common.on_home_with_json
async def steps(
    dag_id: str, run_id: str, task_id: str | None, limit: int, offset: int, home: Path | None, as_json: bool
) -> None:
    """List the steps, sleeps, receives and child runs of a run, or of one task, in the order of the calls.

    Their ids serve as those of tasks do in `logs`, `clear` and `mark`. A mapped instance is named as `agent:7`.
    """
    async with common.existing(home) as engine:
        page = await (await names.find_run(engine, dag_id, run_id)).steps(task_id, limit=limit, offset=offset)
    if as_json:
        return output.print_json({"steps": list(map(asdict, page.items)), "total": page.total})
    rows = [
        [
            *(step.task_id, step.state, step.try_number, step.started_at, step.ended_at),
            on_one_line(step.error) or step.what or " ".join(step.child or ()),
        ]
        for step in page.items
    ]
    if rows:
        output.print_table(_COLUMNS, rows)
    click.echo(f"{len(rows):,} of {output.count(page.total, 'step')}.", err=True)
