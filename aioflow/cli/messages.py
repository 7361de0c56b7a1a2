"""`aioflow post`, `messages` and `updates`: talk to one run."""

import json
import sys
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path

import click

from aioflow.cli import common, names, output
from aioflow.engine.api.updates import update_batches
from aioflow.model.values.codec import plain
from aioflow.secrets.masking import mask, masked_json

_COLUMNS = ("seq", "name", "posted_at", "task", "payload")


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@click.argument("name")
@click.argument("payload", required=False)
@click.option("--id", "message_id", metavar="ID", help="The same id again adds nothing, so the call is safe to repeat.")
@common.on_home_with_json
async def post(
    dag_id: str, run_id: str, name: str, payload: str | None, message_id: str | None, home: Path | None, as_json: bool
) -> None:
    """Post a message to a run, with a JSON payload if given. `-` reads it from stdin. RUN may be `latest`."""
    value = common.parse_json(sys.stdin.buffer.read() if payload == "-" else payload, "The payload")
    async with common.existing(home) as engine:
        posted = await (await names.find_run(engine, dag_id, run_id)).post(name, value, message_id)
    if as_json:
        return output.print_json({"posted": posted})
    click.echo(mask(f"Posted {name!r}.") if posted else "The run already has a message with that id.")


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@common.paging(100)
@common.on_home_with_json
async def messages(dag_id: str, run_id: str, limit: int, offset: int, home: Path | None, as_json: bool) -> None:
    """List a run's messages, oldest first, with the task that took each."""
    async with common.existing(home) as engine:
        page = await (await names.find_run(engine, dag_id, run_id)).messages(limit=limit, offset=offset)
    if as_json:
        return output.print_json({"messages": list(map(asdict, page.items)), "total": page.total})
    rows = [
        [m.seq, m.name, m.posted_at, m.taken_by and output.task_name(m.taken_by, m.map_index), _brief(m.payload)]
        for m in page.items
    ]
    if rows:
        output.print_table(_COLUMNS, rows)
    click.echo(f"{len(rows):,} of {output.count(page.total, 'message')}.", err=True)


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@click.option("--since", type=common.whole(0, 2**61), default=0, metavar="N", help="Leave out the first N.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing them until the run ends.")
@common.home_option
@click.option("--json", "as_json", is_flag=True, help="Print each with its number, time and task.")
@common.asynchronous
async def updates(dag_id: str, run_id: str, since: int, follow: bool, home: Path | None, as_json: bool) -> None:
    """Print what a run's tasks have published, as one JSON value a line."""
    async with common.existing(home) as engine:
        run = await names.find_run(engine, dag_id, run_id)
        async with aclosing(update_batches(run, since, follow=follow)) as batches:
            async for batch in batches:
                for update in batch:
                    output.print_json(update._asdict() if as_json else update.value)


def _brief(payload: object) -> str:
    """Masked before it is cut short, since a part of a secret would not be recognised."""
    text = masked_json(plain(payload), json.dumps)
    return text if len(text) <= 80 else f"{text[:77]}..."
