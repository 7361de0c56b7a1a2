"""`aioflow run`: one manual run to its end, and nothing else."""

import asyncio
import logging
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aioflow.cli import common
from aioflow.cli.progress import Progress, task_name
from aioflow.engine.launch import head_start
from aioflow.model import codec
from aioflow.model.task_log import capture_output

if TYPE_CHECKING:
    from aioflow.engine.engine import Engine
    from aioflow.engine.run import Run
    from aioflow.model.dag import DAG

# The failing tasks whose logs are repeated at the end, and how much of each.
FAILURES_SHOWN = 3
LINES_SHOWN = 40


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@common.dag_option
@click.option("--logical-date", metavar="T", help="An ISO date or time, in UTC unless it says.  [default: now]")
@click.option("--conf", metavar="JSON", help="The run's conf.")
@click.option("--home", type=click.Path(path_type=Path), help="Keep the run's state here. Otherwise it is thrown away.")
@click.option("--parallelism", type=click.IntRange(1), help="How many tasks may run at once.  [default: 1000]")
@common.workers_option
@common.queues_option
@click.option("--trust-conf", is_flag=True, default=None, help="Let conf text into commands and SQL unchecked.")
@common.airflow_version_option
@common.json_option
def run(
    file: Path,
    dag_id: str | None,
    logical_date: str | None,
    conf: str | None,
    home: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run one DAG once, to its end."""
    given = {"conf": common.parse_conf(conf), "logical_date": logical_date}
    with ExitStack() as stack:
        if file.is_file() and b"airflow" in file.read_bytes():
            # Its `def` tasks need workers, which start on another core while the engine is imported on this one.
            stack.enter_context(head_start())
        from aioflow.engine.engine import Engine
        from aioflow.engine.home import stored_secrets
        from aioflow.engine.options import home_of

        stdout = stack.enter_context(common.stdout_reserved())
        progress = Progress(sys.stderr)
        common.log_to_stderr()
        # Changes of state are shown as progress.
        logging.getLogger("aioflow").addFilter(lambda record: not record.getMessage().startswith(("task ", "run ")))
        secrets = stored_secrets(home_of(home))
        dag, others = common.load_dags(file, dag_id, secrets, settings["airflow_version"])
        if home is None:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aioflow-")))
            settings |= {"database": f"sqlite:///{home / 'aioflow.db'}", "inherit": secrets}
        stack.enter_context(capture_output())
        engine = Engine([dag], home=home, alone=True, echo=progress.output, **settings)
        report = asyncio.run(_run(engine, dag, others, given, progress, as_json))
        if as_json:
            common.print_json(report, stdout)
    sys.exit(0 if report["state"] == "success" else 1)


async def _run(
    engine: "Engine", dag: "DAG", others: dict[str, "DAG"], given: dict[str, Any], progress: Progress, full: bool
) -> dict[str, Any]:
    from aioflow.engine.trial import lift_unknown_pools

    loop, dag_id = asyncio.get_running_loop(), dag.dag_id
    async with engine, engine.events() as events:
        leader = engine.leader
        assert leader is not None

        async def take_in(name: str) -> "DAG | None":
            for pool in lift_unknown_pools(leader, others[name]) if name in others else ():
                progress.say(f"The pool {pool!r} does not exist, so this run does not limit it.")
            return others.get(name)

        await take_in(dag_id)
        leader.guests.find = take_in
        run = await engine.trigger(dag_id, **given)
        cancelling: list[asyncio.Task[None]] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, lambda: cancelling.append(loop.create_task(run.cancel("Interrupted."))))
        drawing = loop.create_task(_keep_drawing(progress))
        try:
            async for event in events:
                own = (event.dag_id, event.run_id) == (dag_id, run.run_id)
                progress.event(event, "" if own else f"{event.dag_id}: ")
                if own and event.task_id is None and event.state in ("success", "failed"):
                    break
            await engine.command("callbacks_done")
        finally:
            drawing.cancel()
            progress.close()
        info = await run.info()
        if info.state == "failed":
            await _show_failures(run, progress)
        verdict = click.style(info.state, fg="green" if info.state == "success" else "red", bold=True)
        progress.say(f"{dag_id}: {verdict} in {progress.summary()}. {info.reason}".rstrip())
        tasks = await _tasks(engine, run) if full else []
        return {"dag_id": dag_id, "run_id": run.run_id, "state": info.state, "tasks": tasks}


async def _keep_drawing(progress: Progress) -> None:
    while True:
        progress.draw()
        await asyncio.sleep(0.1)


async def _show_failures(run: "Run", progress: Progress) -> None:
    failed = [task for task in await run.tasks() if task.state == "failed"]
    for task in failed[:FAILURES_SHOWN]:
        lines = (await run.log(task.task_id, task.map_index) or task.error).splitlines()
        starts = [at for at, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
        title = f"\n{task_name(task.task_id, task.map_index)} failed on try {task.try_number}:"
        progress.say("\n".join([click.style(title, fg="red"), *lines[min(starts, default=-LINES_SHOWN) :], ""]))
    if failed[FAILURES_SHOWN:]:
        progress.say(f"{len(failed) - FAILURES_SHOWN:,} more tasks failed.")


async def _tasks(engine: "Engine", run: "Run") -> list[dict[str, Any]]:
    xcoms = {(task_id, index): xcom for task_id, index, _, xcom in await engine.history.xcoms(run.key)}
    return [
        {
            "task_id": task.task_id,
            "map_index": task.map_index,
            "state": task.state,
            "try_number": task.try_number,
            "xcom": {key: codec.decode(text) for key, text in xcoms.get((task.task_id, task.map_index), {}).items()},
        }
        for task in await run.tasks()
    ]
