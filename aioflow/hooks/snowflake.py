"""Snowflake, on its own Python connector."""

import base64
import io
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from aioflow.connections.drivers import OWN_EXTRAS, Driver
from aioflow.connections.services import flag, require
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.sql import DbApiHook, Sql
from aioflow.hooks.support import extras
from aioflow.model.settings.connection import Connection

_NUMBERS = ("port", "login_timeout", "network_timeout", "socket_timeout")
_OUTAGES = ("OperationalError", "ServiceUnavailableError", "BadGatewayError", "GatewayTimeoutError")
_NEEDS_TOKEN_SERVICE = ("refresh_token", "grant_type", "token_endpoint", "azure_conn_id")


def _connector(module: str = "") -> Any:
    return require(f"snowflake.connector{module}", "Snowflake", "snowflake")


def sql_literal(text: str) -> str:
    """Snowflake reads backslash escapes inside quotes."""
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


class SnowflakeDriver(Driver):
    splits_statements = True
    # Snowflake refuses several statements at once unless it is told their number. 0 is any number.
    script_options = {"num_statements": 0}

    def connect(self, connection: Connection) -> Any:
        # Otherwise logging in probes the metadata services of three clouds, only for telemetry.
        # From version 5, the connector has no argument that turns this off.
        os.environ.setdefault("SNOWFLAKE_DISABLE_PLATFORM_DETECTION", "true")
        return _connector().connect(**self.options(connection))

    def options(self, connection: Connection) -> dict[str, Any]:
        extra = extras(connection, "snowflake")
        options = {name: flag(value) for name, value in extra.items() if name not in OWN_EXTRAS}
        if unsupported := [name for name in _NEEDS_TOKEN_SERVICE if name in options]:
            raise InvalidRequest(
                f"The connection {connection.conn_id!r} has the extra {unsupported[0]}, which is not supported. "
                "Use a password, a key pair, or authenticator=oauth with a token."
            )
        if "account" not in options:
            raise InvalidRequest(
                f'The connection {connection.conn_id!r} needs an extra like {{"account": "org-name"}}.'
            )
        fields = {
            "user": connection.login,
            "password": connection.password,
            "schema": connection.schema,
            "host": connection.host if "." in (connection.host or "") or connection.port else None,
            "port": connection.port,
        }
        options = {
            "application": "aioflow",
            **{name: value for name, value in fields.items() if value},
            **options,
        }
        # From version 5, the connector takes a region only as part of the account. The oldest region has no name there.
        region = options.pop("region", "us-west-2")
        if region != "us-west-2" and "." not in options["account"]:
            options["account"] += f".{region}"
        options |= {name: int(options[name]) for name in _NUMBERS if name in options}
        if options.keys() & {"private_key_file", "private_key_content"}:
            options["private_key"] = _private_key(connection.conn_id, options)
        return options

    def interrupt(self, conn: Any, connection: Connection) -> None:
        # A query's id is not known until it ends, and no other work shares the session.
        with closing(conn.cursor()) as cursor:
            cursor.execute(f"SELECT SYSTEM$CANCEL_ALL_QUERIES({int(conn.session_id)})", timeout=5)

    def is_outage(self, error: Exception, conn: Any) -> bool:
        if not type(error).__module__.startswith("snowflake."):
            return super().is_outage(error, conn)
        # Connector 5 has one class and one code for every failed login, so only the words tell.
        return type(error).__name__ in _OUTAGES or "HTTP request failed" in str(error)

    def url(self, connection: Connection) -> str:
        options = self.options(connection)
        user, password, database, schema = (
            quote(str(options.get(name, "")), safe="") for name in ("user", "password", "database", "schema")
        )
        account = options["account"]
        query: dict[str, Any] = {
            name: options[name] for name in ("warehouse", "role", "authenticator") if name in options
        }
        return f"snowflake://{user}:{password}@{account}/{database}/{schema}?{urlencode(query)}".removesuffix("?")


def _private_key(conn_id: str, options: dict[str, Any]) -> Any:
    """Takes the key's settings out of `options`. With a key, the password is its passphrase."""
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    file, content = options.pop("private_key_file", None), options.pop("private_key_content", None)
    if file and content:
        raise InvalidRequest(f"The connection {conn_id!r} has private_key_file and private_key_content. Keep one.")
    password = options.pop("password", None)
    passphrase = options.pop("private_key_file_pwd", password)
    try:
        pem = Path(file).read_bytes() if file else content.encode()
        pem = pem if b"-----" in pem else base64.b64decode(pem)
        return load_pem_private_key(pem, passphrase.encode() if passphrase and b"ENCRYPTED" in pem else None)
    except (ValueError, TypeError):
        raise InvalidRequest(
            f"The private key of the connection {conn_id!r} cannot be read. "
            "Give it as PEM or as PEM in base64, with its passphrase as the password."
        ) from None


def as_dictionaries(rows: Any, description: Any) -> Any:
    names = [column[0] for column in description or ()]
    if isinstance(rows, tuple):
        return dict(zip(names, rows, strict=True))
    return [as_dictionaries(row, description) for row in rows] if isinstance(rows, list) else rows


class SnowflakeHook(DbApiHook):
    """For Snowflake, on its own connector from the `snowflake` extra. It is tested only against a stand-in.

    Extras such as `account`, `database`, `warehouse` and `role` go to the connector. With `private_key_file` or
    `private_key_content`, the password is the key's passphrase. OAuth needs a ready `token`. The connector's probe of
    cloud metadata services is turned off, unless `SNOWFLAKE_DISABLE_PLATFORM_DETECTION` is set.

    Stopping the task cancels its queries. After a `kill -9` they run on, unless the session sets
    `ABORT_DETACHED_QUERY`.
    """

    conn_name_attr = "snowflake_conn_id"
    default_conn_name = "snowflake_default"
    conn_type = "snowflake"
    lists_a_single_result = True
    driver = SnowflakeDriver()

    def __init__(
        self,
        *args: str,
        account: str | None = None,
        warehouse: str | None = None,
        database: str | None = None,
        role: str | None = None,
        schema: str | None = None,
        region: str | None = None,
        authenticator: str | None = None,
        session_parameters: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # In other databases the connection's schema field names the database, so neither goes to the base.
        super().__init__(*args, **kwargs)
        self._extras = {
            "account": account,
            "warehouse": warehouse,
            "database": database,
            "role": role,
            "schema": schema,
            "region": region,
            "authenticator": authenticator,
            "session_parameters": session_parameters,
        }

    def run(
        self,
        sql: Sql,
        autocommit: bool = False,
        parameters: Any = None,
        handler: Callable[[Any], Any] | None = None,
        split_statements: bool | None = None,
        return_last: bool = True,
        return_dictionaries: bool = False,
    ) -> Any:
        def as_named(cursor: Any) -> Any:
            return handler and as_dictionaries(handler(cursor), cursor.description)

        read = as_named if handler and return_dictionaries else handler
        return super().run(sql, autocommit, parameters, read, split_statements, return_last)

    run.awaitable = True  # type: ignore[attr-defined]

    @staticmethod
    def split_sql_string(sql: str) -> list[str]:
        """The connector's splitter knows `$$` bodies, and that `//` in a URL starts no comment."""
        pieces = _connector(".util_text").split_statements(io.StringIO(sql.removeprefix("\ufeff")))
        # Its second value is None for a piece that is only a comment.
        return [statement for statement, is_transfer in pieces if is_transfer is not None]
