"""Finding out whether a connection works, whatever its type."""

from aioflow.connections.connection import Connection
from aioflow.connections.secrets import mask
from aioflow.connections.services import load
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.sql import HOOKS
from aioflow.model.invoke import invoke

# Each type's hook, and the argument that names its connection.
_TESTABLE = {
    **{conn_type: (hook, "conn_id") for conn_type, hook in HOOKS.items()},
    "http": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "https": ("aioflow.hooks.http:HttpHook", "http_conn_id"),
    "smtp": ("aioflow.hooks.smtp:SmtpHook", "smtp_conn_id"),
    "slack": ("aioflow.hooks.slack:SlackHook", "slack_conn_id"),
    "aws": ("aioflow.hooks.s3:S3Hook", "aws_conn_id"),
    "kubernetes": ("aioflow.hooks.kubernetes:KubernetesHook", "conn_id"),
}


async def check_connection(connection: Connection) -> tuple[bool, str]:
    """Whether the system answers, and what it said."""
    conn_type = (connection.conn_type or "").partition("+")[0]
    if conn_type not in _TESTABLE:
        raise InvalidRequest(f"Connections of type {conn_type!r} cannot be tested. These can: {', '.join(_TESTABLE)}.")
    hook, argument = _TESTABLE[conn_type]
    works, message = await invoke(load(hook)(**{argument: connection.conn_id}).test_connection)
    return works, mask(message)
