"""The subcommands that steer a home's DAGs and runs: pause, unpause, clear, mark, cancel, adopt and why."""

from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output, run_filters
from aioflow.cli.with_code import with_code
from aioflow.store.records import TaskInfo

dag_argument = names.argument("dag_id")
run_argument = names.argument("run_id")


def _task_choice(command: common.F) -> common.F:
    for option in (
        click.option("--upstream", is_flag=True, help="Also every task above those."),
        click.option("--downstream", is_flag=True, help="Also every task below those."),
        common.index_option,
        click.argument("task_ids", metavar="[TASK]...", nargs=-1, shell_complete=names.complete),
    ):
        command = option(command)
    return command


@click.command()
@dag_argument
@common.on_home
async def pause(dag_id: str, home: Path | None) -> None:
    """Start no more runs or tasks of a DAG."""
    async with common.existing(home) as engine:
        await engine.pause(dag_id)
    click.echo(f"{dag_id} is paused. Tasks that are running go on to their end.")


@click.command()
@dag_argument
@click.option("--from", "since", metavar="T", help="Never make the runs that were due before this ISO time, or `now`.")
@common.dry_run_option
@common.on_home_with_json
async def unpause(dag_id: str, since: str | None, dry_run: bool, home: Path | None, as_json: bool) -> None:
    """Let a DAG run, and say how many runs that starts."""
    async with with_code(home, dag_id) as engine:
        found = await engine.unpause(dag_id, since=since, dry_run=dry_run)
    if as_json:
        output.print_json(found)
        return
    if found.runs is None:
        due = "The runs that are due cannot be counted without its code and its files"
    else:
        due = f"{'Over ' if found.more else ''}{found.runs:,} {'run is' if found.runs == 1 else 'runs are'} due"
    dates = f", with logical dates from {found.first} to {found.last}" if found.first else ""
    click.echo(f"{'Nothing was changed' if dry_run else f'{dag_id} is unpaused'}. {due}{dates}.")


@click.command()
@dag_argument
@run_argument
@_task_choice
@click.option("--only-failed", is_flag=True, help="Only those that are failed or upstream_failed.")
@click.option("--steps", is_flag=True, help="Drop their recorded steps too, so that each runs again.")
@common.dry_run_option
@common.on_home_with_json
async def clear(
    dag_id: str, run_id: str, task_ids: tuple[str, ...], home: Path | None, as_json: bool, **choice: Any
) -> None:
    """Run tasks again, by default all of the run. Earlier tries and their logs are kept.

    If no engine is running, the DAG is loaded from its file, and the work starts with the next engine. A DAG that was
    given to `Engine` as an object can be repaired only while that runs.
    """
    async with with_code(home, dag_id) as engine:
        touched = await (await names.find_run(engine, dag_id, run_id)).clear(task_ids or None, **choice)
    _report(touched, "cleared", choice["dry_run"], as_json)


@click.command()
@click.argument("state", metavar="STATE", type=click.Choice(["success", "failed", "skipped"], case_sensitive=False))
@dag_argument
@run_argument
@_task_choice
@click.option("--only-unfinished", is_flag=True, help="Leave those that have ended, as when cancelling a wait.")
@common.dry_run_option
@common.on_home_with_json
async def mark(
    state: str, dag_id: str, run_id: str, task_ids: tuple[str, ...], home: Path | None, as_json: bool, **choice: Any
) -> None:
    """Set tasks, by default all of the run, to success, failed or skipped."""
    async with with_code(home, dag_id) as engine:
        touched = await (await names.find_run(engine, dag_id, run_id)).mark(task_ids or None, state, **choice)
    _report(touched, f"marked {state}", choice["dry_run"], as_json)


def _label(task: TaskInfo) -> str:
    return f"{task.task_id} of {' '.join(task.notes['other_run'])}" if task.notes else task.task_id


def _report(touched: list[TaskInfo], verb: str, dry_run: bool, as_json: bool) -> None:
    if as_json:
        tasks = [{"task_id": t.task_id, "map_index": t.map_index, "state": t.state, **t.notes} for t in touched]
        output.print_json({"tasks": tasks})
        return
    if touched:
        rows = [[_label(task), task.map_index if task.map_index >= 0 else None, task.state] for task in touched]
        output.print_table(["task", "index", "state before"], rows)
    click.echo(f"{output.count(len(touched), 'task')} {'would be ' if dry_run else ''}{verb}.")


@click.command()
@dag_argument
@run_argument
@click.option("--reason", default="The run was cancelled.", help="Recorded with the run.")
@click.option("--stop-teardowns", is_flag=True, help="Stop those too. What they would clean up is then left.")
@common.on_home
async def cancel(dag_id: str, run_id: str, reason: str, stop_teardowns: bool, home: Path | None) -> None:
    """Stop a run's tasks and end it as failed. Its undos and teardowns still run."""
    async with common.existing(home) as engine:
        run = await names.find_run(engine, dag_id, run_id)
        before = await run.info()
        await run.cancel(reason, stop_teardowns=stop_teardowns)
        after = (await run.info()).state
    if before.state in ("success", "failed") or after == "success":
        click.echo(f"The run had already ended as {after}.")
    elif after == "failed":
        click.echo("The run is cancelled.")
    else:
        click.echo("The run is cancelled, and ends once any undos and teardowns have run. --stop-teardowns stops them.")


@click.command("cancel-runs")
@names.argument("dag_id", required=False)
@run_filters.options
@click.option("--reason", default="The run was cancelled.", help="Recorded with each run.")
@click.option("--stop-teardowns", is_flag=True, help="Stop those too. What they would clean up is then left.")
@common.dry_run_option
@common.on_home_with_json
async def cancel_runs(dag_id: str | None, home: Path | None, as_json: bool, **given: Any) -> None:
    """Cancel the unfinished runs among those that `aioflow runs` lists with the same options."""
    async with common.existing(home) as engine:
        count = await engine.cancel_runs(dag_id, **run_filters.chosen(**given))
    _report_runs(count, "cancelled", given["dry_run"], as_json)


@click.command("clear-runs")
@names.argument("dag_id", required=False)
@run_filters.options
@click.option("--only-failed", is_flag=True, help="Only their tasks that are failed or upstream_failed.")
@common.dry_run_option
@common.on_home_with_json
async def clear_runs(dag_id: str | None, home: Path | None, as_json: bool, **given: Any) -> None:
    """Run again the runs that `aioflow runs` lists with the same options. With no DAG, an engine must be running."""
    async with common.existing(home) if dag_id is None else with_code(home, dag_id) as engine:
        count = await engine.clear_runs(dag_id, **run_filters.chosen(**given))
    _report_runs(count, "cleared", given["dry_run"], as_json)


def _report_runs(count: int, verb: str, dry_run: bool, as_json: bool) -> None:
    if as_json:
        output.print_json({"runs": count})
    else:
        click.echo(f"{output.count(count, 'run')} {'would be ' if dry_run else ''}{verb}.")


@click.command()
@dag_argument
@common.on_home_with_json
async def adopt(dag_id: str, home: Path | None, as_json: bool) -> None:
    """Release the runs that a deploy has held onto the new code.

    A task that it adds then runs in them, even if that repeats work under another name. One that is above only
    started tasks is passed over.
    """
    async with with_code(home, dag_id) as engine:
        released = await engine.adopt(dag_id)
    if as_json:
        output.print_json({"runs": released})
    else:
        click.echo(f"Released {output.count(released, 'run')}." if released else f"No run of {dag_id} is held.")


@click.command()
@dag_argument
@click.argument("run_id", metavar="[RUN", required=False, shell_complete=names.complete)
@click.argument("task_id", metavar="[TASK]]", required=False, shell_complete=names.complete)
@common.index_option
@click.option("--partition-key", metavar="KEY", help="Say which updates this partition still waits for.")
@common.on_home
async def why(
    dag_id: str,
    run_id: str | None,
    task_id: str | None,
    map_index: int | None,
    partition_key: str | None,
    home: Path | None,
) -> None:
    """Say why a DAG's next run, a run or a task has not started."""
    async with common.existing(home) as engine:
        if run_id == names.LATEST:
            run_id = (await names.find_run(engine, dag_id, run_id)).run_id
        index = -1 if map_index is None else map_index
        sentence = await engine.explain(dag_id, run_id, task_id, index, partition_key=partition_key)
    click.echo(output.printable(sentence))
