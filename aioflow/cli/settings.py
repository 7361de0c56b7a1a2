"""`aioflow connections`, `variables` and `pools`. What the three have in common is written once, for a `Kind`."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import click

from aioflow.cli import common, output
from aioflow.cli.setting_kinds import Connections, Kind, Pools, Variables
from aioflow.connections import exports, get_connection
from aioflow.engine.api.variables import PoolInfo, VariableInfo
from aioflow.engine.oneshot.home import stored_secrets
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.hooks.by_type import check_connection
from aioflow.model.host import ambient
from aioflow.model.settings.connection import FIELDS, Connection
from aioflow.model.support.names import hint
from aioflow.secrets.masking import mask

# A value may begin with a dash, as -1 does. With -h as an option, any such value with an h in it would ask for help.
_DASHED_ARGUMENTS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}

format_option = click.option(
    "--format",
    "--file-format",
    "file_format",
    type=click.Choice(exports.FORMATS, case_sensitive=False),
    help="By default the file's name says.",
)


def _group(kind: Kind[Any]) -> click.Group:
    masked, included = ("", "") if kind.noun == "pool" else (" Secrets are masked.", ", secrets included,")
    group = click.Group(f"{kind.noun}s", help=f"List, change, import and export {kind.noun}s.")

    @group.command("list", help=f"Show the {kind.noun}s.{masked}")
    @common.on_home_with_json
    async def list_(home: Path | None, as_json: bool) -> None:
        records = [kind.shown(entry) | {"source": source} for entry, source in (await _visible(kind, home)).values()]
        if as_json:
            output.print_json(records)
        elif records:
            output.print_table(kind.columns, [[_brief(record[name]) for name in kind.columns] for record in records])
        else:
            click.echo(f"There are no {kind.noun}s. Add one with `aioflow {group.name} set`.")

    @group.command(help=kind.get_help)
    @click.argument("name")
    @common.on_home_with_json
    async def get(name: str, home: Path | None, as_json: bool) -> None:
        entries = await _visible(kind, home)
        overriding = kind.from_environment().get(name.lower())
        if overriding is None and name not in entries:
            raise AirflowNotFoundException(f"There is no {kind.noun} {name!r}.{hint(name, entries)}")
        kind.print_one(overriding or entries[name][0], as_json)

    @group.command(help=f"Remove a {kind.noun} from the store.")
    @click.argument("name")
    @common.on_home_with_json
    async def delete(name: str, home: Path | None, as_json: bool) -> None:
        async with common.existing(home) as engine:
            if not await kind.delete(engine, name):
                advice = hint(name, await kind.stored(engine))
                raise AirflowNotFoundException(f"The store has no {kind.noun} {name!r}.{advice}")
        _report(as_json, {"deleted": name}, f"Deleted the {kind.noun} {name!r}.")

    @group.command(help=f"Write the stored {kind.noun}s{included} to a private file or to stdout.")
    @click.argument("file", default="-", type=click.Path(dir_okay=False, allow_dash=True))
    @format_option
    @common.on_home_with_json
    async def export(file: str, file_format: str | None, home: Path | None, as_json: bool) -> None:
        if file == "-" and as_json and file_format not in (None, "json"):
            raise InvalidRequest(f"--json and --format {file_format} both claim stdout. Name a file, or drop one.")
        file_format = file_format or exports.format_named_by(file) or "json"
        async with common.existing(home) as engine:
            entries = await kind.stored(engine)
        as_text = file_format == "env"
        text = exports.write({name: kind.exported(entry, as_text) for name, entry in entries.items()}, file_format)
        if file == "-":
            click.echo(text.encode(), nl=False)
        else:
            _write_privately(Path(file), text)
            _report(
                as_json, {"exported": list(entries)}, f"Exported {output.count(len(entries), kind.noun)} to {file}."
            )

    @group.command("import", help=f"Add the {kind.noun}s in a JSON, YAML or .env file: all of them, or none.")
    @click.argument("file", type=click.File("rb"))
    @format_option
    @click.option("--overwrite", is_flag=True, help="Change those that exist with other values.")
    @common.on_home_with_json
    async def import_(
        file: BinaryIO, file_format: str | None, overwrite: bool, home: Path | None, as_json: bool
    ) -> None:
        name = getattr(file, "name", "<stdin>")
        try:
            entries = kind.read(file.read(), file_format or exports.format_named_by(name))
            async with common.client(home) as engine:
                stored = await kind.stored(engine)
                if not overwrite and (taken := [key for key in entries if kind.clash(stored.get(key), entries[key])]):
                    listed = ", ".join(map(repr, taken[:10])) + (" and more" if len(taken) > 10 else "")
                    raise InvalidRequest(f"The store has other values for {listed}. Give --overwrite to replace them.")
                await kind.store(engine, entries)
        except InvalidRequest as error:
            raise InvalidRequest(f"{name}: {error} Nothing was changed.") from None
        _report(as_json, {"imported": list(entries)}, f"Imported {output.count(len(entries), kind.noun)}.")

    return group


async def _visible(kind: Kind[Any], home: Path | None) -> dict[str, tuple[Any, str]]:
    """What tasks would read, and where each comes from."""
    stored = {}
    if common.has_store(engine := common.client(home)):
        async with engine:
            stored = await kind.stored(engine)
    overriding = kind.from_environment()
    entries = {name: (entry, "store") for name, entry in stored.items() if name.lower() not in overriding}
    return dict(sorted((entries | {name: (entry, "environment") for name, entry in overriding.items()}).items()))


async def _set(kind: Kind[Any], name: str, entry: Any, home: Path | None, as_json: bool) -> None:
    async with common.client(home) as engine:
        await kind.store(engine, {name: entry})
    if name.lower() in kind.from_environment():
        click.echo(f"Note: the environment also defines {name!r}, and wins over the store.", err=True)
    _report(as_json, kind.shown(entry), f"Stored the {kind.noun} {name!r}.")


def _report(as_json: bool, record: Any, text: str) -> None:
    if as_json:
        output.print_json(record)
    else:
        click.echo(output.printable(mask(text)))


def _brief(value: Any) -> Any:
    return f"{value[:57]}..." if isinstance(value, str) and len(value) > 60 else value


def _from_stdin(value: str) -> str:
    return sys.stdin.read().removeprefix("\ufeff").removesuffix("\n").removesuffix("\r") if value == "-" else value


def _write_privately(path: Path, text: str) -> None:
    """By way of a new file, so that it has no other readers and is never half written."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.touch(0o600)
            draft.write_bytes(text.encode())
            if path.exists() and not path.is_file():
                raise InvalidRequest(f"{path} is not an ordinary file. Leave it out to write to stdout.")
            os.replace(draft, path)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be written: {error.strerror}.") from None


connections, variables, pools = _group(Connections()), _group(Variables()), _group(Pools())


def _field_options(command: Any) -> Any:
    for field in reversed(FIELDS):
        name = field.removeprefix("conn_")
        command = click.option(f"--{name}", f"--conn-{name}", field, metavar="TEXT")(command)
    return command


@connections.command("set")
@click.argument("conn_id")
@click.argument("value", metavar="[URI_OR_JSON]", required=False)
@click.option("--conn-uri", "--conn-json", "named_value", hidden=True)
@_field_options
@common.on_home_with_json
async def set_connection(
    conn_id: str, value: str | None, named_value: str | None, home: Path | None, as_json: bool, **fields: str | None
) -> None:
    """Store a connection. `set` also replaces one, or changes some of its fields. A URI or password of - is stdin.

    The URI or JSON may also come as --conn-uri or --conn-json, as in Airflow. `add` refuses an id that is stored.
    """
    if click.get_current_context().info_name == "add":
        async with common.client(home) as engine:
            if conn_id in await Connections().stored(engine):
                raise InvalidRequest(f"There is already a connection {conn_id!r}. Change it with `connections set`.")
    changes = {name: given or None for name, given in fields.items() if given is not None}
    if password := changes.get("password"):
        changes["password"] = _from_stdin(password)
    if text := value or named_value:
        base = Connection.parse(conn_id, _from_stdin(text))
    elif changes:
        async with common.client(home) as engine:
            base = (await Connections().stored(engine)).get(conn_id, Connection())
    else:
        raise InvalidRequest(f"Say what {conn_id!r} is: give a URI, JSON, or options such as --type and --host.")
    connection = Connection.from_dict(base.to_dict() | changes, conn_id)
    if not connection.conn_type:
        raise InvalidRequest(f"Connection {conn_id!r} needs a type. Give --type, such as postgres, http or generic.")
    await _set(Connections(), conn_id, connection, home, as_json)


connections.add_command(set_connection, "add")


@connections.command("test")
@click.argument("conn_id")
@common.on_home_with_json
async def test_connection(conn_id: str, home: Path | None, as_json: bool) -> None:
    """Reach the system that a connection points to."""
    ambient.set(stored_secrets(home))
    works, message = await check_connection(get_connection(conn_id))
    verdict = f"{conn_id} {'works' if works else 'does not work'}: {' '.join(message.split())}"
    _report(as_json, {"conn_id": conn_id, "ok": works, "message": message}, verdict)
    if not works:
        raise click.exceptions.Exit(1)


@variables.command("set", context_settings=_DASHED_ARGUMENTS)
@click.argument("key")
@click.argument("value")
@click.option("--description")
@common.on_home_with_json
async def set_variable(key: str, value: str, description: str | None, home: Path | None, as_json: bool) -> None:
    """Store a variable. A value of - is read from stdin."""
    await _set(Variables(), key, VariableInfo(key, _from_stdin(value), description), home, as_json)


@pools.command("set", context_settings=_DASHED_ARGUMENTS)
@click.argument("name")
@click.argument("slots", type=common.whole(-1))
@click.argument("description", required=False)
@common.on_home_with_json
async def set_pool(name: str, slots: int, description: str | None, home: Path | None, as_json: bool) -> None:
    """Store a pool. -1 slots means no limit."""
    if description is None:
        async with common.client(home) as engine:
            description = (await Pools().stored(engine)).get(name, PoolInfo(name, slots)).description
    await _set(Pools(), name, PoolInfo(name, slots, description), home, as_json)
