"""`aioflow run`: one manual run to its end, and nothing else."""

import asyncio
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aioflow.cli import common, dag_files, output
from aioflow.cli.progress import Progress
from aioflow.engine.oneshot import head_start
from aioflow.model.runtime.task_log import capture_output
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow import Event
    from aioflow.engine.api.run import Run
    from aioflow.engine.oneshot.single_run import OneShotEngine
    from aioflow.loading.loader import Loaded
    from aioflow.model.dag import DAG

# The failing tasks whose logs are repeated at the end, and how much of each.
FAILURES_SHOWN = 3
LINES_SHOWN = 40


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@common.dag_option
@common.logical_date_option
@common.partition_option
@common.conf_option
@click.option("--home", type=click.Path(path_type=Path), help="Keep the run's state here. Otherwise it is thrown away.")
@common.engine_options
@common.json_option
def run(
    file: Path,
    dag_id: str | None,
    logical_date: str | None,
    partition_key: str | None,
    conf: str | None,
    home: Path | None,
    database: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run one DAG once, to its end.

    Progress and the tasks' output go to stderr. The default home's variables, connections and pools serve even when the
    state is thrown away. A home with a running engine is refused. `depends_on_past` is ignored, and a pool that the
    home lacks has no limit.
    """
    given = {"conf": common.parse_json(conf, "--conf"), "logical_date": logical_date, "partition_key": partition_key}
    with ExitStack() as stack:
        if file.is_file() and b"airflow" in file.read_bytes():
            # It needs worker processes, whose root starts on another core while the engine is imported on this one.
            stack.enter_context(head_start())
        from aioflow.engine.oneshot import Reader
        from aioflow.engine.oneshot.home import stored_pools, stored_secrets
        from aioflow.engine.oneshot.single_run import OneShotEngine, scratch_engine

        stdout = stack.enter_context(output.stdout_reserved())
        progress = Progress(sys.stderr)
        output.log_to_stderr()
        secrets = stored_secrets(home, database)
        # One loop loads and runs, so that both use the same parent processes.
        runner = stack.enter_context(asyncio.Runner())
        reader = stack.enter_context(closing(Reader(runner.get_loop())))
        dag, loaded = dag_files.load_dags(file, dag_id, secrets, settings["airflow_version"], reader)
        stack.enter_context(capture_output())
        if home is None and database is None:
            engine = stack.enter_context(scratch_engine(dag, secrets, echo=progress.output, **settings))
            pools = runner.run(stored_pools(None))
        else:
            engine = OneShotEngine([dag], home=home, database=database, echo=progress.output, **settings)
            pools = {}
        report = runner.run(_run(engine, dag, loaded, pools, given, progress, as_json))
        if as_json:
            output.print_json(report, stdout)
    sys.exit(0 if report["state"] == "success" else 1)


async def _run(
    engine: "OneShotEngine",
    dag: "DAG",
    loaded: "Loaded",
    pools: dict[str, int],
    given: dict[str, Any],
    progress: Progress,
    full: bool,
) -> dict[str, Any]:
    def unlimited(pool: str) -> None:
        progress.say(f"The pool {pool!r} does not exist, so this run does not limit it.")

    loop, dag_id = asyncio.get_running_loop(), dag.dag_id
    async with engine, engine.events() as events:
        common.collect_seldom()
        # Changes of state are shown as progress.
        engine.stop_logging_changes()
        engine.prepare_run(dag, {each.dag_id: each for each in loaded.dags}, pools, unlimited)
        for key, write in loaded.writes.items():
            await write.store(key, engine.leader.host.request)
        run = await engine.trigger(dag_id, **given)
        cancelling: list[asyncio.Task[None]] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, lambda: cancelling.append(loop.create_task(run.cancel("Interrupted."))))
        drawing = loop.create_task(_keep_drawing(engine, run, progress))
        try:
            async for event in events:
                own = (event.dag_id, event.run_id) == (dag_id, run.run_id)
                progress.event(event, "" if own else f"{event.dag_id}: ")
                if event.state == "awaiting_input":
                    await _show_request(engine, event, progress)
                if own and event.task_id is None and event.state in ("success", "failed"):
                    break
            await engine.callbacks_done()
        finally:
            drawing.cancel()
            progress.close()
        info = await run.info()
        if info.state == "failed":
            await _show_failures(run, progress)
        verdict = click.style(info.state, fg="green" if info.state == "success" else "red", bold=True)
        progress.say(f"{dag_id}: {verdict} in {progress.summary()}. {output.printable(info.reason)}".rstrip())
        tasks = await _tasks(engine, run) if full else []
        return {"dag_id": dag_id, "run_id": run.run_id, "state": info.state, "tasks": tasks}


async def _keep_drawing(engine: "OneShotEngine", run: "Run", progress: Progress) -> None:
    while True:
        if progress.has_gone_quiet():
            progress.explain(await engine.explain(run.dag_id, run.run_id))
        progress.draw()
        await asyncio.sleep(0.1)


async def _show_request(engine: "OneShotEngine", event: "Event", progress: Progress) -> None:
    """The command names the home, since without --home that is a temporary folder."""
    from aioflow.cli.input_requests import describe

    page = await engine.input_requests(event.dag_id, event.run_id, task_id=event.task_id, map_index=event.map_index)
    for request in page.items:
        progress.say(describe(request, engine.home))


async def _show_failures(run: "Run", progress: Progress) -> None:
    failed = [task for task in await run.tasks() if task.state == "failed"]
    for task in failed[:FAILURES_SHOWN]:
        lines = progress.shown(await run.log(task.task_id, task.map_index) or task.error).splitlines()
        starts = [at for at, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
        title = f"\n{output.task_name(task.task_id, task.map_index)} failed on try {task.try_number}:"
        progress.say("\n".join([click.style(title, fg="red"), *lines[min(starts, default=-LINES_SHOWN) :], ""]))
    if failed[FAILURES_SHOWN:]:
        progress.say(f"{len(failed) - FAILURES_SHOWN:,} more tasks failed.")


async def _tasks(engine: "OneShotEngine", run: "Run") -> list[dict[str, Any]]:
    xcoms = await engine.pushed(run)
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
