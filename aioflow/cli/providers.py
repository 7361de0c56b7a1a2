"""`aioflow providers`: Airflow's own provider packages."""

import click

from aioflow.airflow.providers import manager, record
from aioflow.cli import common, output


@click.group()
def providers() -> None:
    """Use Airflow's provider packages, with no Airflow installed."""


@providers.command()
def enable() -> None:
    """Prepare this Python environment, so that pip and uv install a provider without Airflow.

    It records a package `apache-airflow`, version 3.4.1, whose only module makes `import airflow` give aioflow's
    objects. It refuses if Airflow itself is installed. To undo it, uninstall the providers and then that package.
    """
    site = record.enable()
    click.echo(f"Providers are enabled in {site}. Install one as in `pip install apache-airflow-providers-ssh`.")


@providers.command("list")
@common.json_option
def list_providers(as_json: bool) -> None:
    """Show the installed providers, and the types of connection that each has a hook for."""
    found = manager.installed()
    types: dict[str, list[str]] = {package: [] for package in found.providers}
    for package, entry in manager.declared("connection-types"):
        types[package].append(entry["connection-type"])
    versions = {package: provider.version for package, provider in found.providers.items()}
    rows = [
        (name, versions.get(name), types.get(name, []), found.errors.get(name)) for name in sorted(types | found.errors)
    ]
    if as_json:
        output.print_json(
            [dict(zip(("package", "version", "connection_types", "error"), row, strict=True)) for row in rows]
        )
    elif rows:
        lines = [
            (name, version, f"left out: {error}" if error else ", ".join(kinds)) for name, version, kinds, error in rows
        ]
        output.print_table(("package", "version", "connection types"), lines)
    elif (place := record.real_airflow()) is not None:
        click.echo(
            f"Apache Airflow is installed in {place}, and aioflow does not use its providers. "
            "Make an environment without it, as docs/guides/providers.md describes."
        )
    else:
        first = "" if record.is_enabled() else "Run `aioflow providers enable`. Then "
        click.echo(f"No provider is installed. {first}`pip install apache-airflow-providers-NAME` adds one.")
