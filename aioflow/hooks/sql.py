"""What all database hooks share. Their methods are awaited in `async def` code and block elsewhere."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar, cast

from aioflow.connections.drivers import Driver, database_type
from aioflow.connections.held import hold
from aioflow.connections.services import require
from aioflow.connections.sql import Session, in_session, in_unpooled_session
from aioflow.connections.statements import split_statements
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import stop_with_attempt
from aioflow.model.host import DualResult, block_on, call_blocking, dual, on_host_loop, to_await
from aioflow.model.settings.connection import Connection, fetch_connections
from aioflow.model.support.importing import load
from aioflow.secrets.masking import mask, masking_echoes

T = TypeVar("T")
Sql = str | Iterable[str]

HOOKS = {
    "sqlite": "aioflow.hooks.databases:SqliteHook",
    "postgres": "aioflow.hooks.databases:PostgresHook",
    "mysql": "aioflow.hooks.databases:MySqlHook",
    "mariadb": "aioflow.hooks.databases:MySqlHook",
    "mssql": "aioflow.hooks.databases:MsSqlHook",
    "snowflake": "aioflow.hooks.snowflake:SnowflakeHook",
}


def fetch_all_handler(cursor: Any) -> list[Any] | None:
    """A `handler` that gives all of a statement's rows."""
    return None if cursor.description is None else list(cursor.fetchall())


def fetch_one_handler(cursor: Any) -> Any:
    """A `handler` that gives a statement's first row."""
    return None if cursor.description is None else cursor.fetchone()


def hook_class_for(connection: Connection) -> type["DbApiHook"]:
    hook_class: type[DbApiHook] = load(HOOKS[database_type(connection)])
    return hook_class


class DbApiHook(BaseHook):
    """The base of the database hooks. A subclass sets `driver`, or defines `get_conn`.

    A connection's extras go to the library as arguments, apart from `cursor`, such as "dictcursor", and `pool_size`.
    Errors are the library's own. `get_df` needs the `pandas` or `polars` extra.

    A process opens up to 16 connections to a database for tasks and 4 for sensors, or `pool_size` for each. No task
    sees another's temporary tables, settings or locks. When a task is cancelled or times out, its query is stopped on
    the server and its transaction is rolled back. `get_conn`, `get_cursor` and `get_sqlalchemy_engine` always block,
    and are not pooled.
    """

    conn_name_attr = "conn_id"
    default_conn_name = "default_conn_id"
    driver = Driver()
    log_sql = True
    lists_a_single_result = False
    """Whether `return_last=False` gives a list of results even for a script of one statement."""
    database: str | None = None
    descriptions: Sequence[Any] = ()
    """The cursor's `description` for each result that the last `run` returned."""
    _connection: Connection | None = None
    _extras: Mapping[str, Any] = {}

    def __init__(
        self,
        *args: str,
        schema: str | None = None,
        database: str | None = None,
        log_sql: bool = True,
        connection: Connection | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        named = [kwargs.pop(name) for name in (self.conn_name_attr, "conn_id") if name in kwargs]
        if kwargs or len(args) > 1:
            raise TypeError(f"{type(self).__name__} does not take the argument {min(kwargs, default=args[-1:])!r}.")
        setattr(self, self.conn_name_attr, next(iter((*args, *named)), self.default_conn_name))
        self.database = database or schema
        self.log_sql = log_sql
        self._connection = connection

    def get_conn_id(self) -> str:
        return str(getattr(self, self.conn_name_attr))

    @property
    def connection(self) -> Connection:
        """The connection as it is now, with this hook's arguments applied."""
        connection = copy.copy(self._connection or self.get_connection(self.get_conn_id()))
        connection.schema = self.database or connection.schema
        if given := {name: value for name, value in self._extras.items() if value is not None}:
            connection.extra = json.dumps({**connection.extra_dejson, **given})
        connection.register_secrets()
        return connection

    @connection.setter
    def connection(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def schema(self) -> str | None:
        """Airflow's older name for `database`."""
        return self.database

    @schema.setter
    def schema(self, name: str | None) -> None:
        self.database = name

    @property
    def placeholder(self) -> str:
        return self.driver.placeholder

    @property
    def last_description(self) -> Any:
        return self.descriptions[-1] if self.descriptions else None

    def get_conn(self) -> Any:
        """A new blocking DB-API connection, which the caller closes. Stopping the task stops its query."""
        connection = self.connection
        conn = self.driver.connect(connection)
        hold(conn, self.driver, connection)
        return conn

    def get_cursor(self) -> Any:
        return self.get_conn().cursor()

    def set_autocommit(self, conn: Any, autocommit: bool) -> None:
        self.driver.set_autocommit(conn, autocommit)

    def get_autocommit(self, conn: Any) -> bool:
        state = getattr(conn, "get_autocommit", None) or getattr(conn, "autocommit_state", None)
        return (state() if callable(state) else state or getattr(conn, "autocommit", False)) is True

    def get_uri(self) -> str:
        return self.driver.url(self.connection)

    @property
    def sqlalchemy_url(self) -> Any:
        return require("sqlalchemy", "sqlalchemy_url", "sqlalchemy").make_url(self.get_uri())

    def get_sqlalchemy_engine(self, engine_kwargs: Mapping[str, Any] | None = None) -> Any:
        options = dict(engine_kwargs or {})
        url = self.sqlalchemy_url
        if "sqlalchemy_scheme" not in self.connection.extra_dejson:
            # SQLAlchemy's default library for this scheme depends on its version.
            url = url.set(drivername="postgresql+psycopg2") if url.drivername == "postgresql" else url
            if "connect_args" not in options:
                options.setdefault("creator", self.get_conn)
        engine, connection = load("sqlalchemy:create_engine")(url, **options), self.connection
        # An engine that is kept between tasks lends one connection to several of them.
        load("sqlalchemy.event:listen")(engine, "checkout", lambda conn, *_: hold(conn, self.driver, connection))
        return engine

    async def in_session(self, work: Callable[[Session], T]) -> T:
        """Run blocking `work` on a pooled connection. Cancelling this stops its query on the server."""
        await fetch_connections(self)
        inherited = getattr(self.get_conn, "__func__", None) is DbApiHook.get_conn
        return await in_session(self.driver, self.connection, work, None if inherited else self.get_conn)

    async def in_transaction(self, work: Callable[[Session, Any], T], autocommit: bool = False) -> T:
        """Like `in_session`, but `work` also gets a cursor, and what it did is committed if it returns."""
        return await self.in_session(partial(self._transaction, work, autocommit))

    def _transaction(self, work: Callable[[Session, Any], T], autocommit: bool, session: Session) -> T:
        self.set_autocommit(session.conn, autocommit)
        with closing(session.conn.cursor()) as cursor:
            result = work(session, cursor)
        session.check()
        session.conn.commit()
        return result

    @dual
    async def run(
        self,
        sql: Sql,
        autocommit: bool = False,
        parameters: Any = None,
        handler: Callable[[Any], Any] | None = None,
        split_statements: bool | None = None,
        return_last: bool = True,
    ) -> Any:
        """Run statements in one transaction. `handler` reads each one's cursor, and its results are returned."""
        split = self.driver.splits_statements if split_statements is None else split_statements
        single = self.returns_one_result(sql, split_statements, return_last)
        options = self.driver.script_options if isinstance(sql, str) and not split else {}

        def work(session: Session, cursor: Any) -> list[tuple[Any, Any]]:
            script = (self.split_sql_string(sql) if split else [sql]) if isinstance(sql, str) else sql
            statements = [statement for statement in script if statement.strip()]
            if not statements:
                raise InvalidRequest("There is no SQL to run: `sql` is empty.")
            results = []
            # Splitting may have cut a secret in two, so only the whole script shows where they are.
            whole = sql if isinstance(sql, str) else "\n".join(statements)
            if self.log_sql:
                self.log.info("Running %s", whole)
            with masking_echoes(whole):
                for statement in statements:
                    session.check()
                    self.driver.execute(cursor, statement, parameters, **options)
                    if self.log_sql and getattr(cursor, "rowcount", -1) not in (-1, None):
                        self.log.info("Rows: %s", cursor.rowcount)
                    if handler is not None:
                        description = cursor.description
                        results.append((handler(cursor), description))
                    self.driver.finish(cursor)
            return results[-1:] if single else results

        results = await self.in_transaction(work, autocommit)
        self.descriptions = [description for _, description in results]
        if handler is None:
            return None
        return results[0][0] if single else [result for result, _ in results]

    # These name the class, since a subclass may replace `run` with a `def` that would block the loop.
    @dual
    async def get_records(self, sql: Sql, parameters: Any = None) -> Any:
        return await DbApiHook.run(self, sql, parameters=parameters, handler=fetch_all_handler)

    @dual
    async def get_first(self, sql: Sql, parameters: Any = None) -> Any:
        return await DbApiHook.run(self, sql, parameters=parameters, handler=fetch_one_handler)

    def returns_one_result(self, sql: Sql, split_statements: bool | None, return_last: bool) -> bool:
        """Whether `run` returns a result by itself, and not a list with one for each statement."""
        if split_statements is None and not return_last and isinstance(sql, str):
            split_statements = self.driver.splits_statements and (
                self.lists_a_single_result or len(self.split_sql_string(sql)) > 1
            )
        return isinstance(sql, str) and (return_last or not split_statements)

    @staticmethod
    def strip_sql_string(sql: str) -> str:
        return sql.strip().rstrip(";")

    split_sql_string = staticmethod(split_statements)

    @dual
    async def get_df(self, sql: str, parameters: Any = None, *, df_type: str = "pandas", **kwargs: Any) -> Any:
        if "chunksize" in kwargs:
            raise InvalidRequest("get_df returns one frame. For several, use get_df_by_chunks.")
        read = partial(self._frames, sql, parameters, df_type, None, kwargs)
        return await self.in_transaction(lambda session, _: [*read(session.conn)].pop())

    def get_pandas_df(self, sql: str, parameters: Any = None, **kwargs: Any) -> Any:
        return self.get_df(sql, parameters, df_type="pandas", **kwargs)

    def get_df_by_chunks(
        self, sql: str, parameters: Any = None, *, chunksize: int, df_type: str = "pandas", **kwargs: Any
    ) -> Iterator[Any]:
        """A blocking iterator of frames, on a connection of its own."""
        with closing(self.get_conn()) as conn:
            yield from self._frames(sql, parameters, df_type, chunksize, kwargs, conn)

    get_pandas_df_by_chunks = get_df_by_chunks

    def _frames(
        self, sql: str, parameters: Any, df_type: str, size: int | None, options: Mapping[str, Any], conn: Any
    ) -> Iterator[Any]:
        """Frames of `size` rows, or one of all."""
        if df_type not in ("pandas", "polars"):
            raise InvalidRequest(f"df_type is {df_type!r}. Use 'pandas' or 'polars'.")
        library = require(df_type, f"A {df_type} frame", df_type)
        # Given rows as dicts, pandas 2 takes their keys for the data.
        with _attributes(conn, self.driver.tuple_rows(conn)):
            if df_type == "pandas":
                found = library.read_sql_query(sql, conn, params=parameters, chunksize=size, **options)
                yield from found if size else [found]
                return
            # polars' own reader passes parameters under a name that only some drivers take.
            with closing(conn.cursor()) as cursor:
                self.driver.execute(cursor, sql, parameters)
                names = [column[0] for column in cursor.description]
                options = {"schema": names, "infer_schema_length": None, **options}
                for rows in iter(lambda: list(cursor.fetchmany(size)), []) if size else [list(cursor.fetchall())]:
                    yield library.DataFrame(rows, orient="row", **options)

    def insert_rows(
        self,
        table: str,
        rows: Iterable[Iterable[Any]],
        target_fields: Iterable[str] | None = None,
        commit_every: int = 1000,
        replace: bool = False,
        *,
        replace_index: str | Sequence[str] | None = None,
        autocommit: bool = False,
        executemany: bool = True,
        fast_executemany: bool = True,
    ) -> DualResult[None]:
        """Insert in batches, whatever the last two arguments say. `commit_every=0` makes it one transaction."""
        columns = [self.driver.quote(name) for name in target_fields or ()]
        keys = self._quoted_keys(replace_index)
        stop = stop_with_attempt()

        def work(session: Session, cursor: Any) -> None:
            remaining = (tuple(self._serialize_cell(cell, session.conn) for cell in _cells(row)) for row in rows)
            done, statement = 0, ""
            while batch := list(islice(remaining, commit_every or 1000)):
                stop()
                session.check()
                statement = statement or self._row_statement(cursor, table, columns, len(batch[0]), replace, keys)
                self.driver.execute_many(cursor, statement, batch)
                done += len(batch)
                if commit_every:
                    session.check()
                    session.conn.commit()
            stop()
            self.log.info("Inserted %s rows into %s", done, table)

        transaction = partial(self._transaction, work, autocommit)
        result: Any
        if isinstance(rows, Collection):
            result = self.in_session(transaction)
        elif on_host_loop():
            result = in_unpooled_session(self.driver, self.connection, transaction, self.get_conn)
        else:
            # Lazy rows run the caller's code, which may use this hook or a cursor that is tied to the caller's thread.
            return cast("DualResult[None]", call_blocking(self._in_this_thread, transaction))
        result = to_await(DbApiHook.insert_rows, result) if on_host_loop() else call_blocking(block_on, result)
        return cast("DualResult[None]", result)

    insert_rows.awaitable = True  # type: ignore[attr-defined]

    def _in_this_thread(self, work: Callable[[Session], T]) -> T:
        session = Session(self.driver, self.connection, self.get_conn)
        with closing(session.connect()) as session.conn:
            return work(session)

    def _serialize_cell(self, cell: Any, conn: Any = None) -> Any:
        """What `insert_rows` sends for a value. Airflow's hooks override it under this name."""
        return cell

    def _generate_insert_sql(
        self,
        table: str,
        values: Sequence[Any],
        target_fields: Iterable[str] | None = None,
        replace: bool = False,
        **options: Any,
    ) -> str:
        """The statement that `insert_rows` would send for one row. Airflow's hooks have it under this name."""
        columns = [self.driver.quote(name) for name in target_fields or ()]
        keys = self._quoted_keys(options.get("replace_index"))
        # Only replacing needs to read the table's keys.
        with closing(self.get_conn()) if replace else nullcontext() as conn:
            return self._row_statement(conn and conn.cursor(), table, columns, len(values), replace, keys)

    def _quoted_keys(self, replace_index: str | Sequence[str] | None) -> list[str]:
        names = [replace_index] if isinstance(replace_index, str) else replace_index or ()
        return [self.driver.quote(name) for name in names]

    def _row_statement(
        self, cursor: Any, table: str, columns: list[str], width: int, replace: bool, keys: list[str]
    ) -> str:
        # NUL is in no name, so it can stand for the placeholders while the names' `%` are doubled.
        statement = self._insert_statement(
            cursor, self.driver.quote(table), columns, ", ".join("\0" * width), replace, keys
        )
        escaped = statement.replace("%", "%%") if "%" in self.placeholder else statement
        return escaped.replace("\0", self.placeholder)

    def _insert_statement(
        self, cursor: Any, table: str, columns: list[str], values: str, replace: bool, keys: list[str]
    ) -> str:
        """All names arrive quoted."""
        if keys:
            raise InvalidRequest(f"{type(self).__name__} replaces by the table's own keys. Leave out replace_index.")
        listed = f" ({', '.join(columns)})" if columns else ""
        return f"{'REPLACE' if replace else 'INSERT'} INTO {table}{listed} VALUES ({values})"

    @dual
    async def test_connection(self) -> tuple[bool, str]:
        try:
            await DbApiHook.run(self, "SELECT 1", handler=fetch_one_handler)
        except Exception as error:
            return False, mask(str(error).strip())
        return True, "The database answered."


def _cells(row: Iterable[Any]) -> Iterable[Any]:
    if isinstance(row, str | bytes | Mapping):
        raise InvalidRequest(f"A row is a {type(row).__name__}. Give each row as a tuple or a list of its values.")
    return row


@contextmanager
def _attributes(target: Any, values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
