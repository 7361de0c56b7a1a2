"""`aioflow backfill`: run a range of a schedule and follow it, or cancel one."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output
from aioflow.cli.with_code import with_code
from aioflow.engine.api.front_ends import REPROCESS
from aioflow.engine.api.schedules import Backfill, BackfillProgress
from aioflow.exceptions import InvalidRequest
from aioflow.secrets.masking import mask


@click.command()
@names.argument("dag_id")
@click.option("--from", "--start", "start", metavar="T", help="The first logical date, in UTC unless it says.")
@click.option("--to", "--end", "end", metavar="T", help="The last logical date, which is included.")
@click.option(
    "--reprocess",
    type=click.Choice(list(REPROCESS)),
    default="none",
    show_default=True,
    help="Which of the range's existing runs to run again.",
)
@click.option("--max-active-runs", type=common.whole(1), help="How many at once.  [default: the DAG's, or 16]")
@click.option("--conf", metavar="JSON", help="The conf of the runs that it creates or runs again.")
@click.option("--cancel", "cancelling", is_flag=True, help="Cancel the DAG's backfill that is under way.")
@common.dry_run_option
@common.on_home_with_json
async def backfill(
    dag_id: str,
    start: str | None,
    end: str | None,
    conf: str | None,
    cancelling: bool,
    home: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a range of a DAG's schedule, and show progress until it ends.

    If no engine is running, it loads the DAG's file and runs the backfill itself, paused or not.
    """
    if cancelling:
        if start or end:
            raise click.UsageError("--cancel stops the whole backfill that is under way. Leave out --from and --to.")
        await _cancel(home, dag_id, settings["dry_run"], as_json)
        return
    if start is None or end is None:
        raise click.UsageError("Give the range with --from and --to.")
    output.log_to_stderr()
    async with with_code(home, dag_id, runs_tasks=True) as engine:
        job = await engine.backfill(dag_id, start, end, conf=common.parse_json(conf, "--conf"), **settings)
        progress = await _follow(job)
    if as_json:
        output.print_json({"progress": progress, "existing": job.existing, "runs": job.planned})
    elif progress.state == "planned":
        keyed = any(run.partition_key for run in job.planned)
        rows = [[run.partition_key if keyed else run.logical_date, run.action] for run in job.planned]
        output.print_table(["partition" if keyed else "logical date", "action"], rows)
        click.echo(f"{job.total - job.existing:,} of the range's {job.total:,} runs would run. Nothing was changed.")
    else:
        click.echo(
            f"{dag_id}: {progress.state}. {_counts(progress)}. {output.printable(mask(progress.reason))}".rstrip()
        )
    sys.exit(0 if progress.state in ("success", "planned") else 1)


async def _follow(job: Backfill) -> BackfillProgress:
    """Show each change in the counts, and while they stand still, the reason."""
    shown, done = "", -1
    ended = asyncio.ensure_future(job.wait())
    while not (await asyncio.wait([ended], timeout=1))[0]:
        progress = await job.progress()
        line = _counts(progress) + (f". {await job.explain()}" if progress.done == done else "")
        done = progress.done
        if line != shown:
            click.echo(output.printable(shown := line), err=True)
    return ended.result()


def _counts(progress: BackfillProgress) -> str:
    return (
        f"{progress.done:,} of {progress.total:,} runs done: {progress.success:,} succeeded, "
        f"{progress.failed:,} failed, {progress.skipped:,} existed already"
    )


async def _cancel(home: Path | None, dag_id: str, dry_run: bool, as_json: bool) -> None:
    async with common.existing(home) as engine:
        await engine.dag_structure(dag_id)
        latest = await engine.backfills(dag_id, limit=1)
        if not latest or (await latest[0].progress()).state != "running":
            raise InvalidRequest(f"DAG {dag_id!r} has no backfill under way, so there is nothing to cancel.")
        if not dry_run:
            await latest[0].cancel()
        progress = await latest[0].progress()
    if as_json:
        output.print_json({"progress": progress})
    elif dry_run:
        click.echo(f"{dag_id}: would be cancelled. {_counts(progress)}. Nothing was changed.")
    else:
        click.echo(f"{dag_id}: {progress.state}. {_counts(progress)}.")
