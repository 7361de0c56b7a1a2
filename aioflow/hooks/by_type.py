"""The hook for a connection of any type, and whether the connection works."""

from typing import Any

from aioflow.connections.secrets import mask
from aioflow.connections.services import load
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.sql import HOOKS
from aioflow.model.connection import Connection
from aioflow.model.invoke import invoke

# Each type's hook, and the argument that names its connection.
_HOOKS = {
    **{conn_type: (hook, "conn_id") for conn_type, hook in HOOKS.items()},
    "http": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "https": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "smtp": ("aioflow.hooks.smtp:SmtpHook", "smtp_conn_id"),
    "slack": ("aioflow.hooks.slack:SlackHook", "slack_conn_id"),
    "aws": ("aioflow.hooks.s3:S3Hook", "aws_conn_id"),
    "kubernetes": ("aioflow.hooks.kubernetes:KubernetesHook", "conn_id"),
}


def hook_for(connection: Connection, **arguments: Any) -> Any:
    conn_type = (connection.conn_type or "").partition("+")[0]
    if conn_type not in _HOOKS:
        raise InvalidRequest(f"aioflow has no hook for the type {conn_type!r}, only for {', '.join(_HOOKS)}.")
    hook, id_argument = _HOOKS[conn_type]
    return load(hook)(**{id_argument: connection.conn_id}, **arguments)


async def check_connection(connection: Connection) -> tuple[bool, str]:
    """Whether the system answers, and what it said."""
    works, message = await invoke(hook_for(connection).test_connection)
    return works, mask(message)
