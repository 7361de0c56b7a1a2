"""DAGs, runs and tasks as arguments: finding them in a home, and completing their ids in a shell."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from aioflow.cli import common
from aioflow.engine.options import home_of
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest

if TYPE_CHECKING:
    from aioflow.engine.engine import Engine
    from aioflow.engine.run import Run

F = TypeVar("F", bound=Callable[..., Any])

LATEST = "latest"
_METAVARS = {"dag_id": "DAG", "run_id": "RUN", "task_id": "TASK"}
_OFFERED = 200


def existing(home: Path | None) -> "Engine":
    """A client of a home that is there already, so that a mistyped folder is not made and found empty."""
    if not home_of(home).is_dir() and not os.environ.get("AIOFLOW_DATABASE"):
        raise InvalidRequest(f"There is no home at {home_of(home)}. Start `aioflow serve` here, or give --home.")
    return common.client(home)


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


def argument(name: str, required: bool = True) -> Callable[[F], F]:
    metavar = _METAVARS[name] if required else f"[{_METAVARS[name]}]"
    return click.argument(name, metavar=metavar, required=required, shell_complete=complete)


def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    async def names() -> list[str]:
        dag_id = context.params.get("dag_id") or ""
        async with existing(context.params.get("home")) as engine:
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
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "aioflow", "_AIOFLOW_COMPLETE", f"{shell}_source")
