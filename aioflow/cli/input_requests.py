"""`aioflow requests` and `aioflow answer`: what tasks ask of people, and the reply."""

import json
import shlex
from collections.abc import Iterator, Sequence
from inspect import cleandoc
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, names, output
from aioflow.engine.api.input_requests import InputRequest
from aioflow.exceptions import InvalidRequest
from aioflow.model.params import Param
from aioflow.secrets.masking import mask


@click.command()
@names.argument("dag_id", required=False)
@names.argument("run_id", required=False)
@names.argument("task_id", required=False)
@common.index_option
@click.option("--all", "every", is_flag=True, help="Also those that were answered, timed out or withdrawn.")
@common.paging(50)
@common.on_home_with_json
async def requests(
    dag_id: str | None, run_id: str | None, every: bool, home: Path | None, as_json: bool, **chosen: Any
) -> None:
    """List the requests that wait for a person, oldest first. Naming a run shows them in full."""
    async with common.existing(home) as engine:
        if dag_id is not None:
            run_id = await names.narrow(engine, dag_id, run_id, chosen["task_id"])
        page = await engine.input_requests(dag_id, run_id, state=None if every else "waiting", **chosen)
    if as_json:
        return output.print_json({"requests": page.items, "total": page.total})
    if not page.total:
        click.echo("There are no requests to show.")
    elif run_id is not None:
        click.echo("\n\n".join(describe(one, home) for one in page.items))
    else:
        rows = [
            (
                one.dag_id,
                one.run_id,
                output.task_name(one.task_id, one.map_index),
                one.state,
                one.deadline,
                _brief(one.subject),
            )
            for one in page.items
        ]
        output.print_table(("dag_id", "run_id", "task", "state", "times out", "subject"), rows)
    if len(page.items) < page.total:
        click.echo(f"{len(page.items):,} of {page.total:,} requests. See --limit and --offset.", err=True)


@click.command()
@names.argument("dag_id")
@names.argument("run_id")
@names.argument("task_id")
@click.argument("options", metavar="[OPTION]...", nargs=-1)
@click.option("--param", "params", metavar="NAME=VALUE", multiple=True, help="A field of the form: text, or JSON.")
@click.option("--user", metavar="ID", help="Who answers. A request with assigned users needs it.")
@common.index_option
@click.option("--number", type=common.whole(1, 2**31), help="Answer only if this is still the task's latest request.")
@common.on_home_with_json
async def answer(
    dag_id: str,
    run_id: str,
    task_id: str,
    options: tuple[str, ...],
    params: tuple[str, ...],
    user: str | None,
    map_index: int | None,
    number: int | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Answer a task's request. The option can be left out if there is only one."""
    index = -1 if map_index is None else map_index
    async with common.existing(home) as engine:
        run_id = (await names.find_run(engine, dag_id, run_id)).run_id
        waiting = (await engine.input_requests(dag_id, run_id, task_id=task_id, map_index=index)).items
        values = _values(params, waiting[0].params if waiting else {})
        done = await engine.answer(
            dag_id, run_id, task_id, list(options) or None, params=values, user=user, map_index=index, number=number
        )
    if as_json:
        return output.print_json(done)
    click.echo(output.printable(mask(f"Answered {_brief(done.subject)!r} with {_listed(done.chosen_options or [])}.")))


def describe(request: InputRequest, home: Path | None) -> str:
    """A request in full, with the command that answers it."""
    shown = [output.printable(mask(line)) for line in _lines(request)]
    if request.state == "waiting":
        shown.append(f"Answer with: {_command(request, home)}")
    return "\n".join(shown)


def _lines(request: InputRequest) -> Iterator[str]:
    task = output.task_name(request.task_id, request.map_index)
    yield f"{task} ({request.state.replace('_', ' ')}): {request.subject}"
    if request.body:
        yield from (f"    {line}" for line in cleandoc(mask(request.body)).splitlines())
    yield f"Options ({'one or more' if request.multiple else 'one'}): {_listed(request.options)}"
    for name, param in request.params.items():
        default = "required" if param["required"] else f"default {_json(param['value'])}"
        notes = [default, param["description"], param["schema"] and _json(param["schema"])]
        yield f"Param {name}: {'; '.join(filter(None, notes))}"
    if request.assigned_users:
        yield f"Assigned to: {_listed([user['id'] for user in request.assigned_users])}"
    if request.responded_at is not None:
        who = request.responded_by_user["name"] if request.responded_by_user else "the timeout"
        values = f" and {_json(request.params_input)}" if request.params_input else ""
        when = f"{request.responded_at:%Y-%m-%d %H:%M:%S} UTC"
        yield f"Answered by {who} at {when}: {_listed(request.chosen_options or [])}{values}"
    elif request.deadline is not None and request.state == "waiting":
        outcome = f"with {_listed(request.defaults)}" if request.defaults else "and fails"
        yield f"Times out at {request.deadline:%Y-%m-%d %H:%M:%S} UTC, {outcome}"


def _command(request: InputRequest, home: Path | None) -> str:
    words = ["aioflow", "answer", request.dag_id, request.run_id, request.task_id]
    words += ["OPTION"] if request.options[1:] else []
    words += ["--param", "NAME=VALUE"] if request.params else []
    words += ["--user", "ID"] if request.assigned_users else []
    words += ["--map-index", str(request.map_index)] if request.map_index >= 0 else []
    words += ["--number", str(request.number)]
    return shlex.join(words + ([] if home is None else ["--home", str(home)]))


def _values(pairs: Sequence[str], form: dict[str, dict[str, Any]]) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or name in values:
            raise InvalidRequest(f"--param {name!r:.80} must be given once, as NAME=VALUE.")
        values[name] = _value(text, form[name]) if name in form else text
    return values


def _value(text: str, param: dict[str, Any]) -> Any:
    """Text where the field takes it, so that 007 or true needs no quotes there. Otherwise JSON."""
    schema, default = param["schema"], param["value"]
    if Param(schema=schema).problem(text) is None if schema else isinstance(default, str | None):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _brief(subject: str) -> str:
    text = mask(subject).strip()
    return text if len(text) <= 80 else f"{text[:80]}…"


def _listed(options: Sequence[str]) -> str:
    return ", ".join(map(_json, options))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
