"""`aioflow trigger`, `send` and `update-asset`: give the engine something to act on."""

import sys
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output, run_filters
from aioflow.cli.follow import event_line
from aioflow.engine.api.engine import Engine
from aioflow.engine.api.run import Run
from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.asset import Asset
from aioflow.secrets.masking import mask


@click.command()
@names.argument("dag_id")
@common.conf_option
@click.option("--run-id", metavar="ID", help="The same id and conf again give the same run.")
@common.logical_date_option
@common.partition_option
@run_filters.label_option("A label to find it by.")
@click.option("--run-after", metavar="T", help="Start no sooner than this ISO time, or after a period such as 5min.")
@click.option("--wait", is_flag=True, help="Wait for its end, and exit with 1 if it fails.")
@common.on_home_with_json
async def trigger(dag_id: str, conf: str | None, wait: bool, home: Path | None, as_json: bool, **given: Any) -> None:
    """Start a run in a home, and print its id."""
    async with common.existing(home) as engine:
        _, before = await engine.event_range()
        run = await engine.trigger(dag_id, common.parse_json(conf, "--conf"), **given)
        if not as_json:
            click.echo(output.printable(run.run_id))
        if (await engine.get_dag(dag_id)).paused:
            click.echo(f"The DAG is paused, so the run waits. Let it go with `aioflow unpause {dag_id}`.", err=True)
        if not (await engine.health(ask_leader=False)).ok:
            click.echo("No engine is running on this home, so the run waits for `aioflow serve`.", err=True)
        if wait:
            await _report_until_end(engine, run, before)
        info = await run.info()
    if as_json:
        output.print_json(asdict(info))
    if wait:
        click.echo(f"{dag_id}: {info.state}. {output.printable(mask(info.reason))}".rstrip(), err=True)
        sys.exit(info.state != "success")


async def _report_until_end(engine: Engine, run: Run, since: int) -> None:
    """A run that had ended before, and that its id has brought back, has no events to wait for."""
    info = await run.info()
    states = ("failed", "up_for_retry", "success")
    batches = engine.event_batches(
        run.dag_id, since, run_id=run.run_id, state=states, follow=info.state in ("queued", "running")
    )
    async with aclosing(batches):
        async for batch in batches:
            for event in batch:
                if event.task_id is None:
                    return
                if event.state != "success":
                    click.echo(event_line(event), err=True)


@click.command()
@click.argument("name")
@click.argument("payload", required=False)
@common.on_home
async def send(name: str, payload: str | None, home: Path | None) -> None:
    """Send a signal, with a JSON payload if given. `-` reads it from stdin."""
    value = common.parse_json(sys.stdin.buffer.read() if payload == "-" else payload, "The payload")
    async with common.existing(home) as engine:
        await engine.send(name, value)
    click.echo(f"Sent {name!r}.")


@click.command("update-asset")
@click.argument("uri")
@click.option("--name", help="The name that goes with a URI.  [default: as the DAGs declare it]")
@click.option("--extra", metavar="JSON", default="{}", help="An object to attach to the update.")
@click.option("--partition-key", metavar="KEY", help="The partition that has changed.")
@common.on_home
async def update_asset(uri: str, name: str | None, extra: str, partition_key: str | None, home: Path | None) -> None:
    """Record an update of an asset, given by its URI or its name."""
    attached = common.parse_json(extra, "--extra")
    if not isinstance(attached, dict):
        raise click.BadParameter('Give an object, such as {"rows": 120}.', param_hint="--extra")
    try:
        asset = Asset(name, uri)
    except DagDefinitionError as error:
        raise click.BadParameter(str(error), param_hint="URI") from None
    async with common.existing(home) as engine:
        reached = await engine.update_asset(uri if name is None else asset, attached, partition_key)
    listed = ", ".join(reached[:10]) + f" and {len(reached) - 10:,} more" * (len(reached) > 10)
    outcome = f"for {listed}" if reached else "but no active DAG is scheduled on that asset"
    click.echo(f"The update is recorded, {outcome}.")
