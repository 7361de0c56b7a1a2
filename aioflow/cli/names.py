"""DAGs, runs and tasks as arguments: finding them in a home, and completing their ids in a shell."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from aioflow.cli import common
from aioflow.exceptions import AirflowException, AirflowNotFoundException
from aioflow.model.support.names import hint, split_iteration

if TYPE_CHECKING:
    from aioflow.engine.api.engine import Engine
    from aioflow.engine.api.run import Run

LATEST = "latest"
_METAVARS = {"dag_id": "DAG", "run_id": "RUN", "task_id": "TASK"}
_OFFERED = 200


async def find_run(engine: "Engine", dag_id: str, run_id: str) -> "Run":
    try:
        return await engine.get_run(dag_id, run_id)
    except AirflowNotFoundException:
        latest = (await engine.runs(dag_id, limit=1)).items
        if run_id != LATEST:
            raise
    if not latest:
        raise AirflowNotFoundException(f"DAG {dag_id!r} has no runs yet. Start one with `aioflow trigger {dag_id}`.")
    return await engine.get_run(dag_id, latest[0].run_id)


async def narrow(engine: "Engine", dag_id: str, run_id: str | None, task_id: str | None = None) -> str | None:
    """Check the ids that filter a list, so that a misspelling does not read as an empty one. Gives the run's id."""
    tasks = (await engine.dag_structure(dag_id)).tasks_by_id
    # Only a note, since a task that the DAG has dropped keeps its history.
    if task_id is not None and split_iteration(task_id)[0] not in tasks:
        click.echo(f"Note: DAG {dag_id!r} has no task {task_id!r}.{hint(task_id, tasks)}", err=True)
    return run_id and (await find_run(engine, dag_id, run_id)).run_id


def argument(name: str, required: bool = True) -> Callable[[common.F], common.F]:
    metavar = _METAVARS[name] if required else f"[{_METAVARS[name]}]"
    return click.argument(name, metavar=metavar, required=required, shell_complete=complete, callback=_checked)


def _checked(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    if name and not name.isprintable():
        raise click.BadParameter(f"{name!r} has characters that are not printable, which no id does.")
    return name


def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    async def names() -> list[str]:
        dag_id = context.params.get("dag_id") or ""
        async with common.existing(context.params.get("home")) as engine:
            if parameter.name == "dag_id":
                return [dag.dag_id for dag in (await engine.dags(typed, recent=0, limit=10_000)).items]
            if parameter.name == "run_id":
                return [LATEST, *(run.run_id for run in (await engine.runs(dag_id, search=typed)).items)]
            return [task["task_id"] for task in (await engine.dag_structure(dag_id))["tasks"]]

    try:
        return [name for name in asyncio.run(names()) if name.startswith(typed)][:_OFFERED]
    except AirflowException:
        return []


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and ids.

    For bash, add this to ~/.bashrc: eval "$(aioflow completion bash)"

    For zsh, do the same in ~/.zshrc. For fish, add: aioflow completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "aioflow", "_AIOFLOW_COMPLETE", f"{shell}_source")
