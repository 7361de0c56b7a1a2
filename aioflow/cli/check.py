"""`aioflow check`: load DAG files, run no task, and report every problem at once."""

import asyncio
import atexit
import gc
import json
import os
import sys
from contextlib import aclosing
from functools import partial
from pathlib import Path

import anyio.to_thread
import click

from aioflow.airflow import install
from aioflow.airflow.options import without_effect
from aioflow.cli import common, output
from aioflow.cli.template_faults import template_faults
from aioflow.engine.oneshot import Reader
from aioflow.engine.oneshot.forecast import Hold, Target
from aioflow.engine.oneshot.home import stored_secrets
from aioflow.loading.dag_file import is_isolated
from aioflow.loading.loader import LOAD_TIMEOUT, Loaded, Problem, load_path
from aioflow.model.dialect import NATIVE
from aioflow.model.host import ambient
from aioflow.model.settings.environment import register_environment


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@common.json_option
@common.home_option
@common.airflow_version_option
@click.option(
    "--timeout",
    type=common.Number(click.FloatRange(0, 86400, min_open=True)),
    default=LOAD_TIMEOUT,
    show_default=True,
    help="Seconds that one file may take to load.",
)
@click.option(
    "--against",
    metavar="HOME_OR_URL",
    help="Count the live runs that this code would hold in a home, or in the store at a postgresql:// or sqlite:/// "
    "URL. That store is only read.",
)
def check(
    path: Path, as_json: bool, home: Path | None, airflow_version: str | None, timeout: float, against: str | None
) -> None:
    """Load a DAG file or folder and report every problem. No task is run.

    It exits with 1 if there is an error or no DAG, or if --against finds runs that would be held. That judges the runs
    as they are now, and is safe beside a running engine. To read the store's variables and connections, it needs the
    key in AIOFLOW_SECRET_KEY or in the home. Where the store is out of reach, check against a copy from `db backup`.
    """
    # Otherwise Python takes every DAG apart as it exits, which takes a third as long as loading it.
    atexit.register(gc.freeze)
    install()
    register_environment()
    target = None if against is None else Target(against, home)
    ambient.set(stored_secrets(home) if target is None else asyncio.run(target.secrets()))
    with output.stdout_reserved():
        loaded = asyncio.run(_load(path, airflow_version, timeout))
    loaded.warnings += [fault for dag in loaded.dags if not is_isolated(dag) for fault in template_faults(dag)]
    if sources := {
        file: text for dag in loaded.dags if dag.dialect is not NATIVE for file, text in dag.origin.sources.items()
    }:
        loaded.warnings += [Problem(os.path.abspath(path), None, message) for message in without_effect(sources)]
    if not loaded.dags and not loaded.errors:
        message = "No DAG was found. Declare one at the top level of a file, and call each @dag function."
        loaded.errors.append(Problem(os.path.abspath(path), None, message))
    holds = None if target is None else asyncio.run(target.holds(loaded.dags))
    # Only a warning, since the engine may load more than this path.
    for dag_id, runs in () if target is None else asyncio.run(target.stranded(loaded.dags)):
        message = (
            f"DAG {dag_id!r} has {output.count(runs, 'live run')} and is not in this code. Without its DAG a run "
            "waits for ever: keep the DAG until its runs have ended, or cancel them."
        )
        loaded.warnings.append(Problem(os.path.abspath(path), None, message))
    click.echo(_as_json(loaded, holds) if as_json else _as_text(loaded, holds))
    sys.exit(1 if loaded.errors or holds else 0)


async def _load(path: Path, airflow_version: str | None, timeout: float) -> Loaded:
    """As an engine does, which runs native files off the main thread."""
    async with aclosing(Reader(asyncio.get_running_loop(), template_faults)) as reader:
        load = partial(load_path, path, airflow_version=airflow_version, reader=reader, timeout=timeout)
        return await anyio.to_thread.run_sync(load, abandon_on_cancel=True)


def _as_json(loaded: Loaded, holds: list[Hold] | None) -> str:
    return json.dumps(
        {
            "dags": [
                {"dag_id": dag.dag_id, "file": dag.origin.file, "tasks": len(dag.task_dict)} for dag in loaded.dags
            ],
            "errors": [problem._asdict() for problem in loaded.errors],
            "warnings": [problem._asdict() for problem in loaded.warnings],
            **({} if holds is None else {"held": [hold._asdict() for hold in holds]}),
        },
        indent=2,
    )


def _as_text(loaded: Loaded, holds: list[Hold] | None) -> str:
    width = max((len(dag.dag_id) for dag in loaded.dags), default=0)
    lines = [
        f"{dag.dag_id:{width}}  {output.count(len(dag.task_dict), 'task'):>11}  {dag.dialect.name:8}  "
        f"{_short(dag.origin.file)}"
        for dag in loaded.dags
    ]
    for kind, colour, problems in (("warning", "yellow", loaded.warnings), ("error", "red", loaded.errors)):
        for problem in problems:
            message = f"{click.style(kind, fg=colour)}: {output.printable_lines(problem.message)}"
            lines.append(str(Problem(_short(problem.file), problem.line, message)))
    totals = ((loaded.dags, "DAG"), (loaded.errors, "error"), (loaded.warnings, "warning"))
    summary = [output.count(len(items), noun) for items, noun in totals]
    if holds is not None:
        for dag_id, reason, runs, example in holds:
            which = f"{output.count(runs, 'run')}, such as {output.printable(example)}"
            lines.append(f"{dag_id}: {click.style('would hold', fg='red')} {which}: {output.printable(reason)}")
        summary.append(f"{output.count(sum(hold.runs for hold in holds), 'run')} would be held")
    return "\n".join([*lines, ", ".join(summary)])


def _short(file: str) -> str:
    return click.format_filename(file.removeprefix(os.getcwd() + os.sep))
