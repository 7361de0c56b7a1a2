"""The `aioflow` command. Each subcommand is imported only when it is used."""

import getpass
import importlib
import os
import sys

import click

from aioflow.exceptions import AirflowException, AirflowNotFoundException, HomeInUse, InvalidRequest, UnusableHome
from aioflow.model.support.access import Actor, Role, acting

SECTIONS = {
    "Try a file": {
        "run": "aioflow.cli.run:run",
        "check": "aioflow.cli.check:check",
        "preview": "aioflow.cli.preview:preview",
        "render": "aioflow.cli.render:render",
        "graph": "aioflow.cli.graph:graph",
    },
    "Run a service": {
        "serve": "aioflow.cli.serve:serve",
        "worker": "aioflow.cli.admin.processes:worker",
    },
    "Look": {
        "dags": "aioflow.cli.listing:dags",
        "runs": "aioflow.cli.listing:runs",
        "tasks": "aioflow.cli.listing:tasks",
        "steps": "aioflow.cli.steps:steps",
        "result": "aioflow.cli.listing:result",
        "logs": "aioflow.cli.follow:logs",
        "why": "aioflow.cli.steer:why",
        "waits": "aioflow.cli.listing:waits",
        "requests": "aioflow.cli.input_requests:requests",
        "messages": "aioflow.cli.messages:messages",
        "updates": "aioflow.cli.messages:updates",
        "events": "aioflow.cli.follow:events",
        "processes": "aioflow.cli.admin.processes:processes",
        "audit": "aioflow.cli.admin.people:audit",
    },
    "Start and answer": {
        "trigger": "aioflow.cli.sending:trigger",
        "backfill": "aioflow.cli.backfill:backfill",
        "schedules": "aioflow.cli.schedules:schedules",
        "update-asset": "aioflow.cli.sending:update_asset",
        "send": "aioflow.cli.sending:send",
        "post": "aioflow.cli.messages:post",
        "answer": "aioflow.cli.input_requests:answer",
    },
    "Pause and repair": {
        "pause": "aioflow.cli.steer:pause",
        "unpause": "aioflow.cli.steer:unpause",
        "clear": "aioflow.cli.steer:clear",
        "mark": "aioflow.cli.steer:mark",
        "cancel": "aioflow.cli.steer:cancel",
        "clear-runs": "aioflow.cli.steer:clear_runs",
        "cancel-runs": "aioflow.cli.steer:cancel_runs",
        "adopt": "aioflow.cli.steer:adopt",
    },
    "Administer": {
        "connections": "aioflow.cli.settings:connections",
        "variables": "aioflow.cli.settings:variables",
        "pools": "aioflow.cli.settings:pools",
        "tokens": "aioflow.cli.admin.people:tokens",
        "providers": "aioflow.cli.providers:providers",
        "db": "aioflow.cli.admin.db:db",
        "completion": "aioflow.cli.names:completion",
    },
}
COMMANDS = {name: path for section in SECTIONS.values() for name, path in section.items()}


_SHARED_WITH_AIRFLOW = ("dags", "tasks", "backfill", "db")


def _with_json_flag(words: list[str]) -> list[str]:
    """Airflow's `-o json` is `--json`."""
    for at, word in enumerate(words):
        name, _, form = word.partition("=")
        if name in ("-o", "--output"):
            form, *rest = [form, *words[at + 1 :]] if form else words[at + 1 :] or [""]
            if form not in ("json", "table"):
                raise InvalidRequest(f"This command has no output {form!r}. Give json or table.")
            return [*words[:at], *["--json"] * (form == "json"), *rest]
    return words


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        return f"uid {os.getuid()}"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, name = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(module), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """By job, and with each first sentence whole."""
        widest = max(map(len, COMMANDS))
        for title, names in SECTIONS.items():
            found = {name: command for name in names if (command := self.get_command(ctx, name))}
            with formatter.section(title):
                formatter.write_dl([(name.ljust(widest), one.get_short_help_str(200)) for name, one in found.items()])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and (args[0] not in COMMANDS or (args[0] in _SHARED_WITH_AIRFLOW and args[1:])):
            from aioflow.cli.airflow_commands import resolve

            if found := resolve(args):
                return found
        # A value of these may be anything.
        return super().resolve_command(ctx, args if args[1:2] == ["set"] else _with_json_flag(args))

    def invoke(self, ctx: click.Context) -> object:
        try:
            # Whoever can open the store can change all of it, so the name is only for the audit trail.
            with acting(Actor(_user_name(), Role.ADMIN, "cli")):
                return super().invoke(ctx)
        except AirflowException as error:
            from aioflow.cli.output import printable_lines
            from aioflow.secrets.masking import mask

            click.echo(f"Error: {printable_lines(mask(str(error)))}", err=True)
            wrong_use = isinstance(error, InvalidRequest | AirflowNotFoundException | HomeInUse | UnusableHome)
            sys.exit(2 if wrong_use else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aioflow")
def main() -> None:
    """Run and steer durable workflows.

    Commands on a home need no token, and work with or without a running engine. AIOFLOW_DATABASE names a store outside
    the home. Any RUN may be `latest`. Times are in UTC, and secrets are masked unless a command says otherwise.

    The exit status is 0 for success, 1 for a failed run, check or store, and 2 for wrong use.
    """
