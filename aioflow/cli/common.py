"""What the subcommands take: shared options, JSON arguments and a home."""

import asyncio
import functools
import gc
import json
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import click

from aioflow.exceptions import InvalidRequest

if TYPE_CHECKING:
    from aioflow.engine.api.engine import Engine

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


class Number(click.ParamType):  # type: ignore[type-arg]  # Older releases of click take no type argument.
    """A number within bounds. Click's own ranges print theirs in the help, where most are only noise."""

    name = "number"

    def __init__(self, bounds: click.IntRange | click.FloatRange) -> None:
        self._bounds = bounds
        # Its errors would otherwise speak of an "integer range".
        bounds.name = "whole number" if isinstance(bounds, click.IntRange) else "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._bounds.convert(value, param, ctx)


def whole(least: int, most: int | None = None) -> Number:
    return Number(click.IntRange(least, most))


home_option = click.option(
    "--home", type=click.Path(path_type=Path), envvar="AIOFLOW_HOME", help="The state folder.  [default: .aioflow]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
dag_option = click.option("--dag", "dag_id", metavar="ID", help="Which DAG, if the file has several.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
index_option = click.option("--map-index", type=whole(0, 2**31), help="One instance of a mapped task.")
logical_date_option = click.option(
    "--logical-date", metavar="T", help="An ISO date or time, in UTC unless it says.  [default: now]"
)
partition_option = click.option("--partition-key", metavar="KEY", help="The run's partition, for a DAG that has them.")
conf_option = click.option("--conf", metavar="JSON", help="The run's conf.")
trust_conf_option = click.option(
    "--trust-conf/--no-trust-conf", default=None, help="Let conf text into commands and SQL unchecked."
)
airflow_version_option = click.option(
    "--airflow-version",
    type=click.Choice(["1", "2", "3"]),
    envvar="AIOFLOW_AIRFLOW_VERSION",
    help="Read Airflow files as this version, whatever they import.",
)
# Each defaults to None, so that the engine reads the variable of the same name.
_ENGINE_OPTIONS = (
    click.option("--database", metavar="URL", help="The store.  [default: SQLite in the home]"),
    click.option("--base-url", metavar="URL", help="The address at which users see the web UI."),
    click.option("--parallelism", type=whole(1), help="How many tasks may run at once.  [default: 1000]"),
    click.option("--workers", type=whole(1), help="How many tasks may run in worker processes at once.  [default: 64]"),
    click.option(
        "--grace", type=Number(click.FloatRange(0)), help="Seconds that running tasks get at a stop.  [default: 10]"
    ),
    click.option(
        "--lease",
        type=Number(click.FloatRange(1)),
        help="Seconds before a silent process's work passes to another.  [default: 15]",
    ),
    trust_conf_option,
    airflow_version_option,
)
_LEADER_OPTIONS = (
    click.option(
        "--callback-timeout",
        type=Number(click.FloatRange(0)),
        help="Seconds that a callback may take, or 0 for no limit.  [default: 600]",
    ),
    click.option(
        "--queues", metavar="NAME=URL,...", help="Send these queues' tasks to Dask, as in gpu=tcp://dask:8786?GPU=1."
    ),
)


def worker_options(command: Callable[P, None]) -> Callable[P, None]:
    """The settings of a command that runs tasks."""
    for option in reversed(_ENGINE_OPTIONS):
        command = option(command)
    return command


def engine_options(command: Callable[P, None]) -> Callable[P, None]:
    """Those of one that may lead too."""
    for option in reversed(_LEADER_OPTIONS):
        command = option(command)
    return worker_options(command)


def paging(default: int) -> Callable[[F], F]:
    amount = whole(0, 2**31)
    limit = click.option("-n", "--limit", type=amount, default=default, show_default=True, help="How many to list.")
    offset = click.option("--offset", type=amount, default=0, help="How many to skip.")
    return lambda command: limit(offset(command))


def asynchronous(command: Callable[P, Coroutine[Any, Any, Any]]) -> Callable[P, Any]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        return asyncio.run(command(*args, **kwargs))

    return run


def on_home(command: Callable[P, Coroutine[Any, Any, Any]]) -> Callable[P, Any]:
    """For an `async def` command that takes --home."""
    return home_option(asynchronous(command))


def on_home_with_json(command: Callable[P, Coroutine[Any, Any, Any]]) -> Callable[P, Any]:
    return home_option(json_option(asynchronous(command)))


def client(home: Path | None) -> "Engine":
    """An engine that only talks to a home."""
    from aioflow.engine.api.engine import Engine

    return Engine(home=home, lead=False)


def has_store(engine: "Engine") -> bool:
    from aioflow.engine.api.front_ends import config_of
    from aioflow.store.home import has_store_file

    return config_of(engine).database is not None or has_store_file(config_of(engine).home)


def existing(home: Path | None) -> "Engine":
    """A client of a home that is there already, so that a mistyped folder is not made and found empty."""
    from aioflow.engine.api.front_ends import home_of

    if not has_store(engine := client(home)):
        raise InvalidRequest(f"There is no home at {home_of(home)}. Start `aioflow serve` here, or give --home.")
    return engine


def parse_json(text: str | bytes | None, what: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"""{what} is not JSON ({error}). Write it as in '{{"id": 7}}'.""") from None


def period_or_text(text: str) -> str | float:
    """The seconds of a period such as 5min. The engine reads, or refuses, any other text."""
    from aioflow.engine.api.front_ends import period

    try:
        return period(text)
    except ValueError:
        return text


def collect_seldom() -> None:
    """Tune the garbage collector, for a command that has its process to itself and has loaded its DAGs."""
    # Modules and DAGs stay. Left in the collector's sight, they stall the loop at each of its full passes.
    gc.freeze()
    # Most of what the engine makes is freed within a commit or two, and then never meets the collector.
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, 20_000), *older)
