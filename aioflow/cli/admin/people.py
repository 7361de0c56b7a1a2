"""`aioflow tokens` and `aioflow audit`: who may use the web UI and the REST API, and who did what."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from aioflow.cli import common, output
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.support.access import Role

_TOKEN_COLUMNS = ("name", "role", "created_by", "created_at", "expires_at")
_AUDIT_COLUMNS = ("at", "actor", "via", "action", "dag_id", "run_id")


@click.group()
def tokens() -> None:
    """Create, list and revoke named tokens for the web UI and the REST API."""


@tokens.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice([str(role) for role in Role]),
    default="viewer",
    show_default=True,
    help="A viewer reads. An operator also steers work. An admin also changes variables, connections and tokens.",
)
@click.option("--expires-in", metavar="PERIOD", help="Such as 90d or 12h.  [default: never]")
@common.on_home
async def create(name: str, role: str, expires_in: str | None, home: Path | None) -> None:
    """Make a token and print it. Only its hash is stored, so it cannot be shown again."""
    async with common.existing(home) as engine:
        click.echo(await engine.create_token(name, role, expires_in=expires_in))
    click.echo(f"That is the token of {name}, with the role {role}. It will not be shown again.", err=True)


@tokens.command("list")
@click.option("--search", default="", metavar="WORDS", help="Only those with all these words in the name or role.")
@common.on_home_with_json
async def list_(search: str, home: Path | None, as_json: bool) -> None:
    """Show their names and roles."""
    async with common.existing(home) as engine:
        found = await engine.tokens(search)
    if as_json:
        return output.print_json({"tokens": list(map(asdict, found))})
    if found:
        output.print_table(_TOKEN_COLUMNS, [[getattr(each, name) for name in _TOKEN_COLUMNS] for each in found])
    click.echo(f"{output.count(len(found), 'token')}.", err=True)


@tokens.command()
@click.argument("name")
@common.on_home
async def revoke(name: str, home: Path | None) -> None:
    """End a token at once, with its browser sessions and event streams."""
    async with common.existing(home) as engine:
        if not await engine.revoke_token(name):
            raise AirflowNotFoundException(f"There is no token {name!r}. `aioflow tokens list` shows them.")
    click.echo(f"The token {name} is revoked.")


@click.command()
@click.argument("words", nargs=-1)
@click.option("--actor", metavar="NAME", help="Only this person's changes.")
@click.option("--action", metavar="NAME", help="Only this kind of change, such as clear.")
@click.option("--dag", "dag_id", metavar="ID", help="Only changes to this DAG.")
@click.option("--run", "run_id", metavar="ID", help="Only changes to this run.")
@click.option("--since", metavar="T", help="From this ISO date or time.")
@click.option("--until", metavar="T", help="Up to this ISO date or time.")
@common.paging(50)
@common.on_home_with_json
async def audit(words: tuple[str, ...], home: Path | None, as_json: bool, **filters: Any) -> None:
    """Show who changed what, latest first. Each of WORDS must be in the actor, the action, an id or a detail."""
    async with common.existing(home) as engine:
        page = await engine.audit(" ".join(words), **filters)
    if as_json:
        return output.print_json({"entries": list(map(asdict, page.items)), "total": page.total})
    rows = [
        [*(getattr(each, name) for name in _AUDIT_COLUMNS), " ".join(f"{k}={v}" for k, v in each.details.items())]
        for each in page.items
    ]
    if rows:
        output.print_table((*_AUDIT_COLUMNS, "details"), rows)
    click.echo(f"{len(rows):,} of {output.count(page.total, 'change')}{' or more' * page.capped}.", err=True)
