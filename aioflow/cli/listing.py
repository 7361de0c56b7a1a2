"""`aioflow dags`, `runs`, `tasks` and `waits`: each lists, and shows one when given its id."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output, run_filters
from aioflow.engine.api.engine import Engine
from aioflow.engine.api.run import Run
from aioflow.exceptions import RunFailed
from aioflow.model.states import FINISHED, TaskState
from aioflow.model.values.codec import plain
from aioflow.secrets.masking import mask
from aioflow.store.pages import Page
from aioflow.store.records import DagInfo, RunInfo, TaskInfo, moment

_LONGEST_CELL = 100
_REMARKS = {"marked_at": "marked", "passed_over": "passed over", "stopped": "stopped", "still_running": "still running"}


@click.command()
@names.argument("dag_id", required=False)
@click.option("--search", default="", metavar="WORDS", help="Words that are in the id, description or tags.")
@click.option("--tag", "tags", multiple=True, help="Only those with one of these tags.")
@click.option("--paused/--active", default=None, help="Only those that are so.")
@common.paging(1000)
@common.on_home_with_json
async def dags(dag_id: str | None, home: Path | None, as_json: bool, **chosen: Any) -> None:
    """List the DAGs and load errors, or show one DAG."""
    async with common.existing(home) as engine:
        if dag_id is not None:
            (record,) = await _dag_records(engine, [await engine.get_dag(dag_id)])
            structure = await engine.dag_structure(dag_id)
            params = {name: param["value"] for name, param in structure["params"].items()}
            return _show(record | {"params": params, "doc_md": structure["doc_md"]}, as_json)
        page, errors = await engine.dags(**chosen), await engine.load_errors()
        records = await _dag_records(engine, page.items)
    if as_json:
        return output.print_json({"dags": records, "total": page.total, "errors": [e._asdict() for e in errors]})
    columns = (
        "dag_id",
        "status",
        "schedule",
        "tasks",
        "last_state",
        "last_run",
        "next_run",
        *["held_runs"] * any(dag.held_runs for dag in page.items),
    )
    _list("DAGs", columns, [[record[name] for name in columns] for record in records], page.total, chosen["offset"])
    for file, line, message, _ in errors:
        click.echo(output.printable(f"Not loaded: {file}{f':{line}' if line else ''}: {message}"), err=True)


@click.command()
@names.argument("dag_id", required=False)
@names.argument("run_id", required=False)
@run_filters.options
@common.paging(25)
@common.on_home_with_json
async def runs(dag_id: str | None, run_id: str | None, home: Path | None, as_json: bool, **chosen: Any) -> None:
    """List runs, latest first, or show one. RUN may be `latest`."""
    async with common.existing(home) as engine:
        if dag_id is not None and run_id is not None:
            return _show(asdict(await (await names.find_run(engine, dag_id, run_id)).info()), as_json)
        page = await engine.runs(dag_id, **run_filters.chosen(**chosen))
    if as_json:
        return output.print_json({"runs": page.items, **_total(page)})
    rows = [[run.dag_id, run.run_id, run.state, run.logical_date, run.started_at, _took(run)] for run in page.items]
    columns = ["dag_id", "run_id", "state", "logical_date", "started", "took"]
    for column, field in ("partition", "partition_key"), ("held", "held"):
        if any(getattr(run, field) for run in page.items):
            columns.append(column)
            rows = [[*row, getattr(run, field)] for row, run in zip(rows, page.items, strict=True)]
    _list("runs", columns, rows, page.total, chosen["offset"], page.capped)
    for name in sorted({run.dag_id for run in page.items if run.held}):
        click.echo(f"To release the held runs, restore the old code or run `aioflow adopt {name}`.", err=True)


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@common.on_home
async def result(dag_id: str, run_id: str, home: Path | None) -> None:
    """Wait for a run's end, and print its result as JSON. If it fails, print the traceback and exit with 1."""
    async with common.existing(home) as engine:
        run = await names.find_run(engine, dag_id, run_id)
        if (await run.info()).ended_at is None and not (await engine.health(ask_leader=False)).ok:
            click.echo("No engine is running on this home, so the run waits for `aioflow serve`.", err=True)
        try:
            output.print_json(await run.result())
        except RunFailed as failure:
            if failure.traceback:
                click.echo(output.printable_lines(mask(failure.traceback)), err=True)
            raise


@click.command()
@names.argument("dag_id")
@names.argument("run_id", required=False)
@names.argument("task_id", required=False)
@common.index_option
@run_filters.states_option(TaskState)
@common.paging(200)
@common.on_home_with_json
async def tasks(dag_id: str, run_id: str | None, home: Path | None, as_json: bool, **chosen: Any) -> None:
    """List a DAG's tasks or a run's, or show one. RUN may be `latest`.

    With --state and no RUN, it looks through all the DAG's runs.
    """
    offset, task_id, map_index = chosen["offset"], chosen["task_id"], chosen["map_index"]
    async with common.existing(home) as engine:
        if run_id is None and not chosen["states"] and map_index is None:
            return _list_declared((await engine.dag_structure(dag_id))["tasks"], chosen["limit"], offset, as_json)
        run = None if run_id is None else await names.find_run(engine, dag_id, run_id)
        page = await engine.task_instances(dag_id, run.run_id if run else None, **chosen)
        first = page.items[0].task if page.items else None
        several = first and (first.task_id != task_id or (map_index is None and first.map_index >= 0))
        if run and task_id is not None and not several and not chosen["states"] and not offset:
            return _show(await _task_record(engine, run, task_id, -1 if map_index is None else map_index), as_json)
    if as_json:
        records = [{"run_id": found.run_id, **_fields(found.task)} for found in page.items]
        return output.print_json({"tasks": records, **_total(page)})
    columns = ("run_id", "task", "state", "try", "started", "took", "error")
    rows = [
        (
            its_run,
            output.task_name(t.task_id, t.map_index),
            _state_in_words(t),
            t.try_number or None,
            t.started_at,
            _took(t),
            t.error,
        )
        for _, its_run, _, _, t in page.items
    ]
    skip = run is not None
    _list("task instances", columns[skip:], [row[skip:] for row in rows], page.total, offset, page.capped)


@click.command()
@names.argument("dag_id", required=False)
@names.argument("run_id", required=False)
@click.option("--kind", help="Only these, such as file or signal.")
@click.option("--longer-than", metavar="AGE", help="Only those that began at least this long ago, as in 2h.")
@common.paging(200)
@common.on_home_with_json
async def waits(dag_id: str | None, run_id: str | None, home: Path | None, as_json: bool, **chosen: Any) -> None:
    """List what parked tasks are waiting for."""
    async with common.existing(home) as engine:
        if dag_id is not None:
            run_id = await names.narrow(engine, dag_id, run_id)
        found = await engine.waits(dag_id, run_id, **chosen)
        kinds = await engine.wait_counts(dag_id, run_id, longer_than=chosen["longer_than"])
    total = sum(kinds.values()) if chosen["kind"] is None else kinds.get(chosen["kind"], 0)
    if as_json:
        return output.print_json({"waits": found, "total": total})
    rows = [
        (w.dag_id, w.run_id, output.task_name(w.task_id, w.map_index), w.what, w.since, w.last_answer) for w in found
    ]
    _list("waits", ("dag_id", "run_id", "task", "waits for", "since", "last answer"), rows, total, chosen["offset"])


async def _dag_records(engine: Engine, found: Sequence[DagInfo]) -> list[dict[str, Any]]:
    upcoming = await engine.next_runs([dag.dag_id for dag in found if dag.loaded and dag.periodic])
    return [
        {
            **{name: getattr(dag, name) for name in ("dag_id", "description", "tags", "owners", "file", "tasks")},
            "held_runs": dag.held_runs,
            "status": "not loaded" if not dag.loaded else "paused" if dag.paused else "active",
            "schedule": None if dag.schedule == "None" else dag.schedule,
            "last_state": dag.recent_runs[0].state if dag.recent_runs else None,
            "last_run": dag.recent_runs[0].logical_date if dag.recent_runs else None,
            "next_run": upcoming[dag.dag_id].run_after if dag.dag_id in upcoming else None,
        }
        for dag in found
    ]


async def _task_record(engine: Engine, run: Run, task_id: str, map_index: int) -> dict[str, Any]:
    task = await engine.task_instance(run, task_id, map_index)
    why = None if task.state in FINISHED else await engine.explain(run.dag_id, run.run_id, task_id, map_index)
    # A mark replaces the state of the latest try, so that try is listed as it really went.
    last = task.try_number if task.notes.get("marked_at") else task.try_number - 1
    earlier = [tried for tried in await run.tries(task_id, map_index) if tried.try_number <= last]
    return _fields(task) | {
        "why": why,
        "earlier_tries": [{"try_number": t.try_number, "state": t.state, "error": t.error} for t in earlier],
        "rendered": task.notes.get("rendered", {}),
        "xcom": await engine.xcoms(run, task_id, map_index),
    }


def _fields(task: TaskInfo) -> dict[str, Any]:
    shown = ("task_id", "map_index", "state", "try_number", "started_at", "ended_at", "error")
    notes = {name: task.notes[name] for name in (*_REMARKS, "note") if task.notes.get(name)}
    if "marked_at" in notes:
        notes["marked_at"] = moment(notes["marked_at"])
    return {name: getattr(task, name) for name in shown} | notes


def _state_in_words(task: TaskInfo) -> str:
    remarks = ", ".join(words for name, words in _REMARKS.items() if task.notes.get(name))
    return f"{task.state or ''} ({remarks})".lstrip() if remarks else task.state or ""


def _list_declared(declared: list[dict[str, Any]], limit: int, offset: int, as_json: bool) -> None:
    shown = declared[offset : offset + limit]
    if as_json:
        return output.print_json({"tasks": shown, "total": len(declared)})
    rows = [
        (task["task_id"] + "[]" * task["mapped"], task["operator"], task["trigger_rule"], ", ".join(task["downstream"]))
        for task in shown
    ]
    _list("tasks", ("task", "operator", "trigger rule", "downstream"), rows, len(declared), offset)


def _total(page: Page[Any]) -> dict[str, Any]:
    return {"total": page.total, "capped": True} if page.capped else {"total": page.total}


def _list(
    noun: str, columns: Sequence[str], rows: Sequence[Sequence[Any]], total: int, offset: int, capped: bool = False
) -> None:
    if rows:
        output.print_table(columns, [list(map(_brief, columns, row)) for row in rows])
    if not total:
        click.echo(f"There are no {noun} to show.")
    elif len(rows) < total:
        in_all = f"{total:,}{' or more' * capped}"
        click.echo(f"{len(rows):,} of {in_all} {noun}, from {offset + 1:,}. See --limit and --offset.", err=True)


def _brief(column: str, cell: Any) -> Any:
    if column in output.ID_COLUMNS or not isinstance(cell, str) or len(cell) <= _LONGEST_CELL:
        return cell
    # Masked first, since half of a secret would not be recognised.
    return mask(cell)[:_LONGEST_CELL] + "…"


def _show(record: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        return output.print_json(record)
    rows = [
        (name, json.dumps(plain(value), ensure_ascii=False) if isinstance(value, dict | list) else value)
        for name, value in record.items()
        if value not in (None, "", [], {})
    ]
    output.print_table(("field", "value"), rows)


def _took(work: RunInfo | TaskInfo) -> str | None:
    start = work.started_at
    if start is None or work.ended_at is None:
        return None
    seconds = (work.ended_at - start).total_seconds()
    if seconds < 60:
        return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
