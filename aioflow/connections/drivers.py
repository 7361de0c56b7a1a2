"""What differs between databases. Each is reached through one blocking DB-API library."""

import inspect
import json
import logging
import re
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode
from uuid import UUID

from aioflow.connections.postgres_cursors import connection_class
from aioflow.connections.services import flag, require
from aioflow.exceptions import InvalidRequest
from aioflow.model.settings.connection import Connection
from aioflow.model.support.importing import load

CONNECT_TIMEOUT = 10
# Extras that aioflow or Airflow's hooks read themselves. The rest go to the library.
OWN_EXTRAS = frozenset(
    {
        *("pool_size", "cursor", "client", "sqlalchemy_scheme", "sqlalchemy_query", "dialect", "placeholder"),
        *("insert_statement_format", "replace_statement_format", "escape_word_format", "escape_column_names"),
        *("iam", "aws_conn_id", "azure_conn_id", "redshift", "redshift-serverless"),
        *("cluster-identifier", "workgroup-name"),
    }
)

_NAME_PART = re.compile(r'(?:"(?:[^"]|"")+"|`(?:[^`]|``)+`|\[(?:[^\]]|\]\])+\])(?=\.|\Z)|(?P<bare>[^.]+)')
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")


class Driver:
    placeholder = "%s"
    quotes = ('"', '"')
    splits_statements = False
    """The library takes one statement at a time, so scripts are split unless the caller says otherwise."""
    script_options: Mapping[str, Any] = {}
    """What `cursor.execute` needs in order to take a script whole."""
    keeps_connections = True
    url_scheme = ""

    def connect(self, connection: Connection) -> Any:
        raise NotImplementedError(f"Define get_conn() in the hook for the connection {connection.conn_id!r}.")

    def interrupt(self, conn: Any, connection: Connection) -> None:
        """Stop the query that another thread is running on `conn`, if there is one."""
        if hasattr(conn, "cancel"):
            conn.cancel()

    def ping(self, conn: Any) -> None:
        """Raise if a connection that has been idle no longer works."""
        with closing(conn.cursor()) as cursor:
            cursor.execute("SELECT 1")
            cursor.fetchall()

    def reset(self, conn: Any) -> bool:
        """Drop a task's temporary tables, settings and locks. False if only closing the connection does that."""
        return False

    def is_outage(self, error: Exception, conn: Any) -> bool:
        """Whether the server is down or the connection lost. `conn` is None if connecting failed."""
        return isinstance(error, ConnectionError | TimeoutError)

    def set_autocommit(self, conn: Any, on: bool) -> None:
        if callable(getattr(conn, "autocommit", None)):
            conn.autocommit(on)
        elif hasattr(conn, "autocommit"):
            conn.autocommit = on

    def tuple_rows(self, conn: Any) -> Mapping[str, Any]:
        """The attributes that make `conn` give rows as tuples, whatever kind of cursor it was opened with."""
        return {}

    def execute(self, cursor: Any, sql: str, parameters: Any, **options: Any) -> None:
        # With no parameters the drivers leave `%` alone.
        if not parameters:
            cursor.execute(sql, **options)
        elif isinstance(parameters, Mapping):
            cursor.execute(sql, {name: self.adapt(value) for name, value in parameters.items()}, **options)
        elif isinstance(parameters, str):
            raise InvalidRequest("`parameters` is text. Give a list or a dict, with the templates in its values.")
        else:
            cursor.execute(sql, tuple(map(self.adapt, parameters)), **options)

    def finish(self, cursor: Any) -> None:
        """Wait for the rest of a script whose first result has been read, so that its errors are seen."""

    def execute_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        cursor.executemany(sql, [tuple(map(self.adapt, row)) for row in rows])

    def adapt(self, value: Any) -> Any:
        """Drivers look values up by exact type, and so miss those of pendulum, pandas and NumPy."""
        if isinstance(value, datetime):
            if value != value:
                return None
            # pendulum's `time()` forgets which of two repeated hours it is, when the clocks go back.
            return datetime.combine(value.date(), value.time(), value.tzinfo).replace(fold=value.fold)
        if isinstance(value, date):
            return date(value.year, value.month, value.day)
        if isinstance(value, dict):
            return json.dumps(value)
        if type(value).__module__ == "numpy":
            # A time in nanoseconds would come out as a bare number.
            kind = value.dtype.name
            return (value.astype(kind.replace("[ns]", "[us]")) if kind.endswith("[ns]") else value).tolist()
        return None if type(value).__name__ == "NAType" else value

    def quote(self, name: str) -> str:
        """A name, or several joined by dots, as SQL that means what the bare name would. Quoted parts are exact."""
        if not name.strip(".") or "\0" in name:
            raise InvalidRequest(f"{name!r} cannot be the name of a table or a column.")
        # The dots stay as they are: `db..table` names the default schema of another database.
        return _NAME_PART.sub(self._quote_part, name)

    def _quote_part(self, match: re.Match[str]) -> str:
        part = match[0]
        if match["bare"] is None:
            closer = part[-1]
            return self.quote_exactly(part[1:-1].replace(closer * 2, closer))
        return self.quote_plain(part) if _PLAIN_NAME.fullmatch(part) else self.quote_exactly(part)

    def quote_exactly(self, name: str) -> str:
        opener, closer = self.quotes
        return opener + name.replace(closer, closer * 2) + closer

    def quote_plain(self, name: str) -> str:
        """Quotes make letter case count in many databases, so by default a plain name gets none."""
        return name

    def options(self, connection: Connection) -> dict[str, Any]:
        extra = connection.extra_dejson
        if flag(extra.get("iam")):
            raise InvalidRequest(
                f"The connection {connection.conn_id!r} has iam=true, which is not supported. Give it a password."
            )
        return {name: flag(value) for name, value in extra.items() if name not in OWN_EXTRAS and value is not None}

    def url(self, connection: Connection) -> str:
        """The database as SQLAlchemy names it."""
        extra = connection.extra_dejson
        scheme = extra.get("sqlalchemy_scheme") or self.url_scheme or connection.conn_type
        host = connection.host or ""
        url = f"{scheme}://"
        if connection.login:
            url += quote(connection.login, safe="")
            url += f":{quote(connection.password, safe='')}@" if connection.password else "@"
        url += f"[{host.strip('[]')}]" if ":" in host else quote(host, safe="")
        url += f":{connection.port}" if connection.port else ""
        url += f"/{quote(connection.schema or '', safe='')}"
        query = self.url_options(connection) | extra.get("sqlalchemy_query", {})
        return f"{url}?{urlencode(query)}" if query else url

    def url_options(self, connection: Connection) -> dict[str, Any]:
        return {name: value for name, value in self.options(connection).items() if not isinstance(value, dict)}


class _SqliteConnection(sqlite3.Connection):
    """Unlike its base, it takes a weak reference."""


class SqliteDriver(Driver):
    placeholder = "?"
    # SQLite takes an unknown name in double quotes for a string.
    quotes = ("`", "`")
    splits_statements = True
    # Opening is cheap, and a connection that is kept would not notice that its file was replaced.
    keeps_connections = False
    quote_plain = Driver.quote_exactly

    def path(self, connection: Connection) -> str:
        host, rest = connection.host or "", connection.schema or ""
        if not host and not rest:
            raise InvalidRequest(f"Connection {connection.conn_id!r} names no file. Write sqlite:///path/to/file.db.")
        return f"{host}/{rest.lstrip('/')}" if rest else host

    def connect(self, connection: Connection) -> Any:
        options = self.options(connection)
        timeout = float(options.pop("timeout", 30))
        uri = f"file:{quote(self.path(connection))}?{urlencode(options)}"
        return sqlite3.connect(uri, uri=True, timeout=timeout, check_same_thread=False, factory=_SqliteConnection)

    def interrupt(self, conn: Any, connection: Connection) -> None:
        conn.interrupt()

    def is_outage(self, error: Exception, conn: Any) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")

    def set_autocommit(self, conn: Any, on: bool) -> None:
        conn.isolation_level = None if on else ""

    def adapt(self, value: Any) -> Any:
        value = super().adapt(value)
        return str(value) if isinstance(value, date | time | timedelta | Decimal | UUID) else value

    def url(self, connection: Connection) -> str:
        return f"sqlite:///{self.path(connection)}"


class PostgresDriver(Driver):
    url_scheme = "postgresql"
    _CURSORS = {"dictcursor": "DictCursor", "realdictcursor": "RealDictCursor", "namedtuplecursor": "NamedTupleCursor"}
    _PASSING = re.compile(r"starting up|shutting down|recovery|too many|connection slots|not yet accepting")

    def connect(self, connection: Connection) -> Any:
        psycopg2 = require("psycopg2", "PostgreSQL", "postgres")
        options = {"connect_timeout": CONNECT_TIMEOUT, "keepalives_idle": 60, **self.options(connection)}
        if cursor := _cursor_class(connection, self._CURSORS):
            options["cursor_factory"] = load(f"psycopg2.extras:{cursor}")
        address = _address(connection, host="host", port="port", login="user", password="password", schema="dbname")
        conn = psycopg2.connect(connection_factory=connection_class(), **{**options, **address})
        conn.autocommit = True
        # A server on Windows refuses the setting.
        with suppress(psycopg2.DataError):
            self.ping(conn)
        conn.autocommit = False
        return conn

    def ping(self, conn: Any) -> None:
        # With this setting the server also stops a query whose client was killed.
        with conn.cursor() as cursor:
            cursor.execute(
                "SET client_connection_check_interval = 1000" if conn.server_version >= 140000 else "SELECT 1"
            )

    def reset(self, conn: Any) -> bool:
        conn.autocommit = True
        with conn.cursor() as cursor:
            cursor.execute("DISCARD ALL")
        return True

    def is_outage(self, error: Exception, conn: Any) -> bool:
        if conn is not None:
            return bool(conn.closed)
        # A failure to connect carries no code. What the server itself refuses is marked FATAL.
        refused = "FATAL" in str(error) or "no password" in str(error)
        return type(error).__name__ == "OperationalError" and (not refused or bool(self._PASSING.search(str(error))))

    def tuple_rows(self, conn: Any) -> Mapping[str, Any]:
        return {"cursor_factory": None} if getattr(conn, "cursor_factory", None) else {}

    def execute_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        load("psycopg2.extras:execute_batch")(cursor, sql, [tuple(map(self.adapt, row)) for row in rows])

    def quote_plain(self, name: str) -> str:
        return self.quote_exactly(name.lower())


class MySqlDriver(Driver):
    url_scheme = "mysql+pymysql"
    quotes = ("`", "`")
    quote_plain = Driver.quote_exactly
    _CURSORS = {"sscursor": "SSCursor", "dictcursor": "DictCursor", "ssdictcursor": "SSDictCursor"}
    # Too many connections, shutting down, killed, refused, gone away and lost.
    _OUTAGES = (1040, 1053, 1927, 2002, 2003, 2006, 2013)

    def connect(self, connection: Connection) -> Any:
        pymysql = require("pymysql", "MySQL", "mysql")
        options = {"charset": "utf8mb4", "connect_timeout": CONNECT_TIMEOUT, **self.options(connection)}
        options.update({name: float(value) for name, value in options.items() if name.endswith("_timeout")})
        if cursor := _cursor_class(connection, self._CURSORS):
            options["cursorclass"] = getattr(pymysql.cursors, cursor)
        address = _address(connection, host="host", port="port", login="user", password="password", schema="database")
        # PyMySQL would send a password as Latin-1, and the server's own client sends UTF-8.
        address["password"] = address.get("password", "").encode()
        return pymysql.connect(**{"client_flag": pymysql.constants.CLIENT.MULTI_STATEMENTS, **options, **address})

    def options(self, connection: Connection) -> dict[str, Any]:
        options = {name: value for name, value in super().options(connection).items() if value != ""}
        if str(options.get("charset")).lower() == "utf-8":
            options["charset"] = "utf8mb4"
        if isinstance(options.get("ssl"), str):
            options["ssl"] = json.loads(options["ssl"])
        if mode := options.pop("ssl_mode", None):
            options |= _mysql_tls(connection.conn_id, str(mode).upper(), options)
        known = inspect.signature(require("pymysql", "MySQL", "mysql").connect).parameters.keys()
        # Airflow's hook passes over the extras that it does not know, so connections come with some.
        for name in options.keys() - known:
            del options[name]
            logging.getLogger("aioflow").warning(
                "The connection %r has the extra %r, which MySQL does not use.", connection.conn_id, name
            )
        return options

    def url_options(self, connection: Connection) -> dict[str, Any]:
        options = self.options(connection)
        tls = options.pop("ssl", None) or {}
        return options | {f"ssl_{name}": value for name, value in tls.items()}

    def tuple_rows(self, conn: Any) -> Mapping[str, Any]:
        cursors = load("pymysql:cursors")
        plain = {cursors.DictCursor: cursors.Cursor, cursors.SSDictCursor: cursors.SSCursor}
        kind = getattr(conn, "cursorclass", None)
        return {"cursorclass": plain[kind]} if kind in plain else {}

    def interrupt(self, conn: Any, connection: Connection) -> None:
        with closing(self.connect(connection)) as other, other.cursor() as cursor:
            cursor.execute("KILL QUERY %s", (conn.thread_id(),))

    def finish(self, cursor: Any) -> None:
        while cursor.nextset():
            pass

    def is_outage(self, error: Exception, conn: Any) -> bool:
        return bool(error.args) and error.args[0] in self._OUTAGES


def _mysql_tls(conn_id: str, mode: str, options: dict[str, Any]) -> dict[str, Any]:
    """PyMySQL's arguments for an `ssl_mode` of MySQL's own client. Takes the files' names out of `options`."""
    files = dict(options.pop("ssl", None) or {})
    files |= {name: options.pop(f"ssl_{name}") for name in ("ca", "cert", "key") if f"ssl_{name}" in options}
    if mode == "DISABLED":
        return {"ssl_disabled": True}
    if mode == "PREFERRED" and not files:
        return {}
    if mode not in ("PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"):
        raise InvalidRequest(
            f"The connection {conn_id!r} has ssl_mode={mode}. "
            "Use DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY."
        )
    if mode.startswith("VERIFY") and not files.keys() & {"ca", "capath"}:
        raise InvalidRequest(f'The connection {conn_id!r} has ssl_mode={mode}. Add the extra "ssl": {{"ca": PATH}}.')
    return {"ssl": files | {"check_hostname": mode == "VERIFY_IDENTITY"}}


class MsSqlDriver(Driver):
    url_scheme = "mssql+pymssql"
    quotes = ("[", "]")
    quote_plain = Driver.quote_exactly
    finish = MySqlDriver.finish
    # FreeTDS's numbers for a failed read, write and connect, a closed socket and a dead connection.
    _OUTAGE = re.compile(r"message (20004|20006|20009|20017|20047)\b")

    def connect(self, connection: Connection) -> Any:
        pymssql = require("pymssql", "SQL Server", "mssql")
        options = {"login_timeout": CONNECT_TIMEOUT, **self.options(connection)}
        options.update({name: int(value) for name, value in options.items() if name.endswith("timeout")})
        address = _address(connection, host="server", port="port", login="user", password="password", schema="database")
        return pymssql.connect(**{**options, **address})

    def interrupt(self, conn: Any, connection: Connection) -> None:
        conn._conn.cancel()

    def tuple_rows(self, conn: Any) -> Mapping[str, Any]:
        return {"as_dict": False} if getattr(conn, "as_dict", False) else {}

    def is_outage(self, error: Exception, conn: Any) -> bool:
        return bool(self._OUTAGE.search(str(error))) and "Login failed" not in str(error)


def _cursor_class(connection: Connection, classes: Mapping[str, str]) -> str | None:
    name = connection.extra_dejson.get("cursor")
    if name and name.lower() not in classes:
        raise InvalidRequest(f"{name!r} is not a kind of cursor. Use one of {', '.join(classes)}.")
    return classes[name.lower()] if name else None


def _address(connection: Connection, **names: str) -> dict[str, Any]:
    """The connection's fields that are set, under the names that a driver gives them."""
    return {argument: value for field, argument in names.items() if (value := getattr(connection, field))}


DRIVERS = {
    "sqlite": f"{__name__}:SqliteDriver",
    "postgres": f"{__name__}:PostgresDriver",
    "mysql": f"{__name__}:MySqlDriver",
    "mariadb": f"{__name__}:MySqlDriver",
    "mssql": f"{__name__}:MsSqlDriver",
    "snowflake": "aioflow.hooks.snowflake:SnowflakeDriver",
}


def database_type(connection: Connection) -> str:
    """The connection's type, without the library that a SQLAlchemy URL may add to it."""
    name = (connection.conn_type or "").partition("+")[0].replace("postgresql", "postgres")
    if name not in DRIVERS:
        raise InvalidRequest(
            f"Connection {connection.conn_id!r} has the type {connection.conn_type!r}, which is not a database "
            f"that aioflow knows. Use one of {', '.join(DRIVERS)}."
        )
    return name


def driver_for(connection: Connection) -> Driver:
    driver: Driver = load(DRIVERS[database_type(connection)])()
    return driver
