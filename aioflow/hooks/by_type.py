"""The hook for a connection of any type, and whether the connection works."""

from typing import Any

from aioflow.exceptions import InvalidRequest
from aioflow.hooks.sql import HOOKS
from aioflow.model import providers
from aioflow.model.runtime.invoke import invoke
from aioflow.model.settings.connection import Connection, find_connection
from aioflow.model.support.importing import load
from aioflow.secrets.masking import mask

# Each type's hook, and the argument that names its connection.
_HOOKS = {
    **{conn_type: (hook, "conn_id") for conn_type, hook in HOOKS.items()},
    "http": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "https": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "smtp": ("aioflow.hooks.smtp:SmtpHook", "smtp_conn_id"),
    "slack": ("aioflow.hooks.slack:SlackHook", "slack_conn_id"),
    "slackwebhook": ("aioflow.hooks.slack:SlackWebhookHook", "slack_webhook_conn_id"),
    "fs": ("aioflow.hooks.filesystem:FSHook", "fs_conn_id"),
    "aws": ("aioflow.hooks.s3:S3Hook", "aws_conn_id"),
    "kubernetes": ("aioflow.hooks.kubernetes:KubernetesHook", "conn_id"),
}
_ALWAYS_OWN = {*HOOKS, "http", "https", "fs"} - {"snowflake"}


def provided_hook(conn_type: str | None) -> tuple[Any, str] | None:
    """An installed provider's hook and the argument that names its connection, where that wins over ours."""
    conn_type = (conn_type or "").partition("+")[0].replace("postgresql", "postgres")
    return None if conn_type in _ALWAYS_OWN else providers.provided_hook(conn_type)


def _hook_of(conn_type: str) -> tuple[Any, str]:
    if (provided := provided_hook(conn_type)) is not None:
        return provided
    if conn_type not in _HOOKS:
        raise InvalidRequest(
            f"aioflow has no hook for the type {conn_type!r}, only for {', '.join(_HOOKS)}. "
            "Install the provider that has one, as docs/guides/providers.md describes."
        )
    hook, id_argument = _HOOKS[conn_type]
    return load(hook), id_argument


def hook_for(connection: Connection, **arguments: Any) -> Any:
    conn_type = (connection.conn_type or "").partition("+")[0]
    if conn_type in _ALWAYS_OWN:
        # Providers' operators pass a connection's extras on as arguments. Our hooks read them from the connection.
        arguments = dict(item for item in arguments.items() if item not in connection.extra_dejson.items())
    hook, id_argument = _hook_of(conn_type)
    made = hook(**{id_argument: connection.conn_id}, **arguments)
    if find_connection(connection.conn_id) is None:
        # It was built in a DAG file, so the hook could not look it up.
        made.get_connection = lambda conn_id: connection
    return made


async def check_connection(connection: Connection) -> tuple[bool, str]:
    """Whether the system answers, and what it said."""
    test = getattr(hook_for(connection), "test_connection", None)
    if test is None:
        raise InvalidRequest(f"A connection of the type {connection.conn_type!r} can be tested only by using it.")
    works, message = await invoke(test)
    return works, mask(message)
