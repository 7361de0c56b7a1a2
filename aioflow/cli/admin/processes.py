"""`aioflow worker` and `aioflow processes`: running tasks beside a leader, and seeing who does."""

import asyncio
import gc
import logging
import signal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from aioflow.cli import common, output

if TYPE_CHECKING:
    from aioflow.engine.api.engine import Engine

_COLUMNS = ("role", "host", "pid", "state", "running", "parallelism", "queues", "started_at", "problem")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@common.home_option
@click.option("--queue", "names", multiple=True, metavar="NAME", help="Take only this queue's tasks. May be repeated.")
@common.worker_options
def worker(path: Path, names: tuple[str, ...], **settings: Any) -> None:
    """Run the tasks of a folder or file of DAGs for the leader, and never lead.

    It needs the leader's code, store and secret key. At SIGTERM, running tasks get their grace and the rest go to other
    processes.
    """
    from aioflow import airflow
    from aioflow.engine.api.engine import Engine
    from aioflow.model.runtime.task_log import capture_output

    engine = Engine(path, lead=False, work=names or True, **settings)
    output.log_to_stderr(logging.INFO)
    airflow.install()
    with output.masked_output(), capture_output():
        asyncio.run(_work(engine))


async def _work(engine: "Engine") -> None:
    from aioflow.engine.api.front_ends import config_of, source_of

    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        stopping.set()
        # A second signal ends the process at once. Its tasks are then run again.
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    config_of(engine).on_death = stop
    async with engine:
        # Modules and DAGs stay. Left in the collector's sight, they stall the loop at each of its full passes.
        gc.freeze()
        source = source_of(engine)
        click.echo(f"Working on {output.count(len(source.dags), 'DAG')} from {source.path}", err=True)
        await stopping.wait()
        click.echo("Stopping.", err=True)


@click.command()
@common.on_home_with_json
async def processes(home: Path | None, as_json: bool) -> None:
    """List the leader and the processes that work beside it."""
    async with common.existing(home) as engine:
        records = [asdict(each) for each in await engine.processes()]
    if as_json:
        return output.print_json({"processes": records})
    for record in records:
        record["queues"] = ", ".join(record["queues"]) or ("all" if record["works"] else "none")
    if records:
        output.print_table(_COLUMNS, [[record[name] for name in _COLUMNS] for record in records])
    else:
        click.echo("No process is running on this home.", err=True)
