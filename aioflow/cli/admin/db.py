"""`aioflow db`: looking after the store."""

from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path

import click

from aioflow.cli import common, output
from aioflow.engine.api.front_ends import config_of, home_of
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.secrets.vault import Vault
from aioflow.store.home import has_store_file, open_database, open_postgres
from aioflow.store.sqlite import FILE_NAME, SqliteDatabase


@click.group()
def db() -> None:
    """Prune, back up or move the store."""


@db.command()
@click.option("--older-than", required=True, metavar="AGE", help="Such as 30d, 12h or 90min.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@common.on_home_with_json
async def prune(older_than: str, dry_run: bool, home: Path | None, as_json: bool) -> None:
    """Delete finished runs, events and signals of a given age. Engines may be running."""
    async with common.existing(home) as engine:
        pruned = await engine.prune(older_than, dry_run=dry_run)
    if as_json:
        output.print_json(asdict(pruned))
        return
    verb = "Would delete" if dry_run else "Deleted"
    runs, events = output.count(pruned.runs, "run"), output.count(pruned.events, "event")
    click.echo(f"{verb} {runs}, {events} and {output.count(pruned.signals, 'signal')}.")
    if pruned.held_by is not None:
        click.echo(
            f"Old events are kept for the subscription {pruned.held_by!r}, which has not handled them. "
            "If it is no longer used, remove it with `aioflow db unsubscribe`."
        )


@db.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--key/--no-key", default=False, help="Copy the home's secret key too.  [default: no-key]")
@common.on_home
async def backup(folder: Path, key: bool, home: Path | None) -> None:
    """Copy the store into a new FOLDER, which can then serve as a home. Engines may be running."""
    async with common.existing(home) as engine:
        await engine.backup(folder, with_key=key)
    key_file = Vault(config_of(engine).home).key_file
    click.echo(f"Backed up to {folder}. To restore it, stop every engine and put that folder in the home's place.")
    if (folder / key_file.name).exists():
        click.echo(f"It holds {key_file.name}, which unlocks its secrets: keep it as private as they are.")
    else:
        source = key_file if key_file.exists() else "AIOFLOW_SECRET_KEY"
        click.echo(f"It holds no key. Any secrets in it can be read only with the key in {source}: keep that too.")


@db.command()
@click.argument("url")
@common.on_home
async def copy(url: str, home: Path | None) -> None:
    """Copy a home's SQLite store into an empty schema of the PostgreSQL database at URL. Stop its engines first."""
    if not url.startswith("postgres"):
        raise InvalidRequest("Give the URL of a PostgreSQL database, as in postgresql://user@host/name.")
    from aioflow.store.copy import copy_store

    home = home_of(home)
    if not has_store_file(home):
        raise InvalidRequest(f"There is no store in {home}. Name the right home with --home.")
    async with AsyncExitStack() as stack:
        source = await open_database(home, f"sqlite:///{home / FILE_NAME}")
        stack.push_async_callback(source.aclose)
        target = await open_postgres(url)
        stack.push_async_callback(target.aclose)
        assert isinstance(source, SqliteDatabase)
        counts = await copy_store(source, target)
    runs = output.count(counts["runs"], "run")
    click.echo(f"Copied {runs}, and {sum(counts.values()):,} rows in all, to {target.where}.")
    click.echo("Start engines with that URL as database= or AIOFLOW_DATABASE, and with this home's secret key.")


@db.command()
@common.on_home_with_json
async def subscriptions(home: Path | None, as_json: bool) -> None:
    """List the named subscriptions, and how many events each is behind."""
    async with common.existing(home) as engine:
        found = await engine.subscriptions()
    if as_json:
        output.print_json({"subscriptions": [asdict(each) for each in found]})
    else:
        output.print_table(["NAME", "POSITION", "BEHIND"], [(each.name, each.position, each.behind) for each in found])


@db.command()
@click.argument("name")
@common.on_home
async def unsubscribe(name: str, home: Path | None) -> None:
    """Forget a subscription whose handler is gone, so that its events can be pruned."""
    async with common.existing(home) as engine:
        if not await engine.unsubscribe(name):
            raise AirflowNotFoundException(f"There is no subscription {name!r}. `aioflow db subscriptions` lists them.")
    click.echo(f"The subscription {name!r} is forgotten.")
