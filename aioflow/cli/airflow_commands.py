"""Airflow's everyday commands. Those that scripts read print what Airflow prints, and the rest name aioflow's."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aioflow.cli import common, dag_files, output
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest
from aioflow.store.pages import NO_LIMIT
from aioflow.store.records import RunInfo, timestamp

if TYPE_CHECKING:
    from aioflow.engine.api.engine import Engine
    from aioflow.engine.api.run import Run

_SERVE = "Use `aioflow serve DAGS_FOLDER`, which schedules, runs tasks and serves the UI."
_BACKFILL = "Use `aioflow backfill DAG --from T --to T`."
_NO_MIGRATION = "The store is made and upgraded when it is opened."
OURS = {
    **dict.fromkeys(["scheduler", "webserver", "api-server", "standalone", "triggerer", "dag-processor"], _SERVE),
    **dict.fromkeys(["dags backfill", "backfill create"], _BACKFILL),
    **dict.fromkeys(["db init", "db migrate", "db upgrade"], _NO_MIGRATION),
    **dict.fromkeys(["users", "roles"], "There is one access token, in AIOFLOW_TOKEN or the home's file `token`."),
    **dict.fromkeys(["dags report", "dags reserialize", "config"], "Use `aioflow check DAGS_FOLDER`."),
    "version": "Use `aioflow --version`.",
    "db clean": "Use `aioflow db prune --older-than AGE`.",
    "dags details": "Use `aioflow dags DAG`.",
    "dags show": "Use `aioflow graph DAG`.",
    "dags next-execution": "Use `aioflow dags DAG`, or `aioflow preview FILE`.",
    "dags delete": "Remove its file. `aioflow db prune` deletes old runs.",
    "tasks clear": "Use `aioflow clear DAG RUN [TASK]...`.",
    "tasks run": "Use `aioflow clear DAG RUN TASK`, or `aioflow tasks test DAG TASK`.",
    "tasks render": "Use `aioflow render FILE TASK`.",
    "tasks failed-deps": "Use `aioflow why DAG RUN TASK`.",
}

commands = click.Group()
_output = click.option("-o", "--output", "form", type=click.Choice(["table", "plain", "json", "yaml"]), default="table")
_yes = click.option("-y", "--yes", is_flag=True, expose_value=False, help="Nothing is asked in any case.")
_folder = click.option(
    "-S",
    "--subdir",
    "-f",
    "--dagfile-path",
    "folder",
    type=click.Path(exists=True, path_type=Path),
    help="The DAG's file or folder.  [default: Airflow's dags_folder, or ./dags]",
)


def resolve(words: list[str]) -> tuple[str, click.Command, list[str]] | None:
    """The name, the command and its arguments, if these words are one of Airflow's."""
    for count in (2, 1) if words[1:] else (1,):
        name = " ".join(words[:count])
        if (name in commands.commands or name in OURS) and not (count == 2 and _names_a_dag(words)):
            if name in OURS:
                raise InvalidRequest(f"`{name}` is a command of Airflow's. {OURS[name]}")
            return name, commands.commands[name], words[count:]
    return None


def _names_a_dag(words: list[str]) -> bool:
    """In `aioflow tasks test latest`, `test` may be a DAG."""
    given = [
        word.removeprefix("--home=") if word.startswith("--home=") else after
        for word, after in zip(words, [*words[1:], ""], strict=True)
        if word.partition("=")[0] == "--home"
    ]
    engine = common.client(Path(given[-1]) if given else None)

    async def look() -> bool:
        async with engine:
            return bool((await engine.dags(dag_id=words[1])).items)

    return words[0] != "db" and common.has_store(engine) and asyncio.run(look())


def _print(rows: Sequence[dict[str, Any]], form: str) -> None:
    """Airflow gives each cell that is not a list or None as text, in JSON too."""
    rows = [{name: _cell(value) for name, value in row.items()} for row in rows]
    if form == "json":
        output.print_json(rows)
    elif form == "yaml":
        import yaml

        from aioflow.secrets.masking import mask_value

        click.echo(yaml.safe_dump(mask_value(rows)), nl=False)
    elif rows:
        output.print_table(list(rows[0]), [list(row.values()) for row in rows])


def _cell(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return value if value is None or isinstance(value, list | dict) else str(value)


async def _find_run(engine: "Engine", dag_id: str, run_id_or_date: str) -> "Run":
    try:
        return await engine.get_run(dag_id, run_id_or_date)
    except AirflowNotFoundException as no_such_id:
        try:
            date = datetime.fromisoformat(run_id_or_date)
        except ValueError:
            raise no_such_id from None
        for found in (await engine.runs(dag_id, dates={"logical_date": (date, date)}, limit=1)).items:
            return await engine.get_run(dag_id, found.run_id)
        raise


def _run_row(run: RunInfo) -> dict[str, Any]:
    return {
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "state": run.state,
        "run_after": run.run_after,
        "logical_date": run.logical_date,
        "execution_date": run.logical_date,
        "start_date": run.started_at or "",
        "end_date": run.ended_at or "",
    }


@commands.command("dags list")
@_output
@common.home_option
@common.asynchronous
async def list_dags(form: str, home: Path | None) -> None:
    """List the DAGs that the home's engine has loaded."""
    async with common.existing(home) as engine:
        dags = (await engine.dags(loaded=True, recent=0, limit=NO_LIMIT)).items
    _print(
        [{"dag_id": d.dag_id, "fileloc": d.file, "owners": ", ".join(d.owners), "is_paused": d.paused} for d in dags],
        form,
    )


@commands.command("dags list-import-errors")
@_output
@common.home_option
@common.asynchronous
async def list_import_errors(form: str, home: Path | None) -> None:
    """List the files that the home's engine could not load, and exit with 1 if there are any."""
    async with common.existing(home) as engine:
        errors = await engine.load_errors()
    _print([{"filepath": error.file, "error": error.message} for error in errors], form)
    sys.exit(bool(errors))


@commands.command("dags list-runs")
@click.argument("dag_id", required=False)
@click.option("-d", "--dag-id", "named")
@click.option("--state")
@_output
@common.home_option
@common.asynchronous
async def list_runs(dag_id: str | None, named: str | None, state: str | None, form: str, home: Path | None) -> None:
    """List a DAG's runs, latest first."""
    async with common.existing(home) as engine:
        runs = await engine.runs(dag_id or named, states=[state] if state else [], limit=NO_LIMIT)
    _print(list(map(_run_row, runs.items)), form)


@commands.command("dags state")
@click.argument("dag_id")
@click.argument("run_id_or_date")
@common.home_option
@common.asynchronous
async def run_state(dag_id: str, run_id_or_date: str, home: Path | None) -> None:
    """Print a run's state."""
    async with common.existing(home) as engine:
        click.echo((await (await _find_run(engine, dag_id, run_id_or_date)).info()).state)


@commands.command("dags trigger")
@click.argument("dag_id")
@click.option("-c", "--conf", metavar="JSON")
@click.option("-r", "--run-id")
@click.option("-l", "--logical-date", "-e", "--exec-date", "logical_date", metavar="T")
@_output
@common.home_option
@common.asynchronous
async def trigger(
    dag_id: str, conf: str | None, run_id: str | None, logical_date: str | None, form: str, home: Path | None
) -> None:
    """Start a run."""
    async with common.existing(home) as engine:
        run = await (await engine.trigger(dag_id, common.parse_json(conf, "--conf"), run_id, logical_date)).info()
    _print([_run_row(run) | {"dag_run_id": run.run_id, "conf": run.conf}], form)


@commands.command("dags pause")
@click.argument("dag_id")
@_yes
@_output
@common.home_option
@common.asynchronous
async def pause(dag_id: str, form: str, home: Path | None) -> None:
    """Start no more of a DAG's runs or tasks."""
    async with common.existing(home) as engine:
        await engine.pause(dag_id)
    _print([{"dag_id": dag_id, "is_paused": True}], form)


@commands.command("dags unpause")
@click.argument("dag_id")
@_yes
@_output
@common.home_option
@common.asynchronous
async def unpause(dag_id: str, form: str, home: Path | None) -> None:
    """Let a DAG run. `aioflow unpause --from` leaves out the runs that Airflow has made."""
    async with common.existing(home) as engine:
        await engine.unpause(dag_id)
    _print([{"dag_id": dag_id, "is_paused": False}], form)


@commands.command("tasks list")
@click.argument("dag_id")
@common.home_option
@common.asynchronous
async def list_tasks(dag_id: str, home: Path | None) -> None:
    """Print a DAG's task ids."""
    async with common.existing(home) as engine:
        click.echo("\n".join(sorted((await engine.dag_structure(dag_id)).tasks_by_id)))


@commands.command("tasks state")
@click.argument("dag_id")
@click.argument("task_id")
@click.argument("run_id_or_date")
@click.option("--map-index", type=common.whole(-1, 2**31 - 1), default=-1)
@common.home_option
@common.asynchronous
async def task_state(dag_id: str, task_id: str, run_id_or_date: str, map_index: int, home: Path | None) -> None:
    """Print a task instance's state."""
    async with common.existing(home) as engine:
        run = await _find_run(engine, dag_id, run_id_or_date)
        click.echo(str((await engine.task_instance(run, task_id, map_index)).state))


@commands.command("tasks states-for-dag-run")
@click.argument("dag_id")
@click.argument("run_id_or_date")
@_output
@common.home_option
@common.asynchronous
async def task_states(dag_id: str, run_id_or_date: str, form: str, home: Path | None) -> None:
    """List a run's task instances."""
    async with common.existing(home) as engine:
        run = await _find_run(engine, dag_id, run_id_or_date)
        instances = (await engine.task_instances(dag_id, run.run_id, limit=NO_LIMIT)).items
    rows = [
        {"dag_id": dag_id, "logical_date": date, "task_id": task.task_id, "state": task.state}
        | {"start_date": task.started_at or "", "end_date": task.ended_at or ""}
        | {"map_index": task.map_index if task.map_index >= 0 else ""}
        for _, _, date, _, task in instances
    ]
    _print(rows, form)


def _dags_folder(given: Path | None) -> Path:
    home = os.environ.get("AIRFLOW_HOME", "")
    folder = given or Path(os.environ.get("AIRFLOW__CORE__DAGS_FOLDER") or Path(home, "dags")).expanduser()
    if not folder.exists():
        raise InvalidRequest(f"There is no DAG folder at {folder.absolute()}. Name the DAG's file or folder with -S.")
    return folder


@commands.command("dags test")
@click.argument("dag_id")
@click.argument("logical_date", required=False)
@click.option("-c", "--conf", metavar="JSON")
@_folder
@common.airflow_version_option
@click.pass_context
def test_dag(ctx: click.Context, /, folder: Path | None, **given: Any) -> None:
    """Run a DAG once, as `aioflow run` does."""
    from aioflow.cli.run import run

    ctx.invoke(run, file=_dags_folder(folder), **given)


@commands.command("tasks test")
@click.argument("dag_id")
@click.argument("task_id")
@click.argument("logical_date", required=False)
@click.option("-t", "--task-params", metavar="JSON", help="Values for the task's params.")
@_folder
@common.home_option
@common.airflow_version_option
def test_task(
    dag_id: str,
    task_id: str,
    logical_date: str | None,
    task_params: str | None,
    folder: Path | None,
    home: Path | None,
    airflow_version: str | None,
) -> None:
    """Run one task in this process, whatever is above it, and store nothing."""
    from aioflow.airflow.dagbag import DagBag
    from aioflow.engine.oneshot.home import stored_secrets
    from aioflow.model.runtime.standalone import LOGGER, StandaloneInstance, run_on
    from aioflow.model.runtime.task_log import capture_output
    from aioflow.model.settings.environment import register_environment

    register_environment()
    file = dag_files.load_dag(_dags_folder(folder), dag_id, stored_secrets(home), airflow_version).origin.file
    bag = DagBag(file, airflow_version=int(airflow_version) if airflow_version else None)
    if (dag := bag.get_dag(dag_id)) is None:
        raise AirflowException("\n".join(bag.import_errors.values()) or f"{file} no longer has the DAG {dag_id!r}.")
    task = dag.get_task(task_id)
    task.params.update(common.parse_json(task_params, "--task-params") or {})
    ti = StandaloneInstance(task, run_on(dag, timestamp(logical_date or datetime.now().astimezone())))
    ti.test_mode = True
    with output.stdout_reserved() as stdout, capture_output():
        LOGGER.addHandler(logging.StreamHandler(stdout))
        LOGGER.setLevel(logging.INFO)
        LOGGER.propagate = False
        try:
            ti.attempt()
        except (Exception, SystemExit):
            # The try's log has the traceback, unless the task could not be run at all.
            if ti.state != "failed":
                raise
    click.echo(f"{task_id}: {ti.current_state()}", err=True)
    sys.exit(ti.state == "failed")
