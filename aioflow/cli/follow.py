"""`aioflow logs` and `events`: watch what happens."""

import asyncio
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import aclosing
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import click

from aioflow import Event
from aioflow.cli import common, names, output
from aioflow.engine.api.event_text import event_json
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.states import FINISHED, TaskState
from aioflow.secrets.masking import mask

LOG_POLL = 0.2
# With no --since, `events` shows the last few that match among this many.
EVENTS_SEARCHED = 10_000
EVENTS_SHOWN = 50


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@names.argument("task_id")
@click.option("--map-index", type=common.whole(-1, 2**31), default=-1, help="Which instance of a mapped task.")
@click.option("--try", "chosen", type=common.whole(1, 2**31), help="Which try.  [default: the latest]")
@click.option("-f", "--follow", is_flag=True, help="Go on printing, through retries, until the task ends.")
@common.on_home
async def logs(
    dag_id: str, run_id: str, task_id: str, map_index: int, chosen: int | None, follow: bool, home: Path | None
) -> None:
    """Print a task's log. RUN may be `latest`."""
    async with common.existing(home) as engine:
        run = await names.find_run(engine, dag_id, run_id)
        task = await engine.task_instance(run, task_id, map_index)
        if chosen is not None and chosen > task.try_number and not follow:
            raise AirflowNotFoundException(f"Task {task_id!r} has no try {chosen}. Its latest is {task.try_number}.")
        task_id, number, position = task.task_id, chosen or max(task.try_number, 1), 0
        while True:
            # The state was read first, so the log of a try that it shows as ended is whole.
            text, position, more = await engine.read_log(run, task_id, map_index, number, position)
            click.echo(output.task_text(text, sys.stdout), nl=False)
            if more:
                continue
            if follow and task.try_number > number and chosen is None:
                number, position = number + 1, 0
                click.echo(f"Try {number}:", err=True)
            elif follow and task.try_number <= number and task.state not in FINISHED:
                await asyncio.sleep(LOG_POLL)
                task = await engine.task_instance(run, task_id, map_index)
            else:
                break
    if not position:
        click.echo(f"Try {number} wrote no log." if task.try_number else "The task has not run.", err=True)


@click.command()
@names.argument("dag_id", required=False)
@names.argument("run_id", required=False)
@names.argument("task_id", required=False)
@click.option("--since", type=common.whole(0, 2**62), metavar="SEQ", help="Those after this one. 0 is all.")
@click.option("--state", type=click.Choice([state.value for state in TaskState]), multiple=True, help="Only these.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing them as they come.")
@common.home_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@common.asynchronous
async def events(
    dag_id: str | None,
    run_id: str | None,
    since: int | None,
    follow: bool,
    home: Path | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Print changes of state: the last 50, or all since SEQ.

    Without --since, it looks for those that match only among the last 10,000.
    """

    def show(batch: Sequence[Event]) -> None:
        if batch:
            click.echo("\n".join(map(event_json if as_json else event_line, batch)))

    async with common.existing(home) as engine:
        if dag_id is not None:
            chosen["run_id"] = await names.narrow(engine, dag_id, run_id, chosen["task_id"])
        if since is None:
            first, since = await engine.event_range()
            start = max(first, since - EVENTS_SEARCHED) if since > EVENTS_SEARCHED else 0
            recent: deque[Event] = deque(maxlen=EVENTS_SHOWN)
            async for batch in engine.event_batches(dag_id, start, **chosen, follow=False):
                recent.extend(event for event in batch if event.seq <= since)
            show(recent)
            if not follow:
                return
        async with aclosing(engine.event_batches(dag_id, since, **chosen, follow=follow)) as batches:
            async for batch in batches:
                show(batch)


def event_line(event: Event) -> str:
    subject = "(run)" if event.task_id is None else output.task_name(event.task_id, event.map_index)
    line = f"{event.seq}  {_second(event.at)}  {event.dag_id}  {event.run_id}  {subject}  {event.state or 'cleared'}"
    return output.printable(mask(f"{line}  {event.reason}".rstrip()))


@lru_cache(maxsize=16)
def _second(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}"
