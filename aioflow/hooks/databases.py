"""Hooks for PostgreSQL, MySQL, SQLite and SQL Server."""

import os
import re
from contextlib import closing
from datetime import datetime
from typing import Any

from aioflow.connections.drivers import MsSqlDriver, MySqlDriver, PostgresDriver, SqliteDriver
from aioflow.connections.sql import Session
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.sql import DbApiHook
from aioflow.model.host import current_dialect, dual
from aioflow.model.support.importing import load

FilePath = str | os.PathLike[str]


class SqliteHook(DbApiHook):
    """For `sqlite:///absolute.db` or `sqlite://relative.db`. Parameters are `?` or `:name`."""

    conn_name_attr = "sqlite_conn_id"
    default_conn_name = "sqlite_default"
    conn_type = "sqlite"
    driver = SqliteDriver()

    def _serialize_cell(self, cell: Any, conn: Any = None) -> Any:
        # SQLite keeps what it is sent, so these rows must be spelt as those that Airflow has written.
        if cell is None or isinstance(cell, bytes) or not current_dialect().inserts_text_into_sqlite:
            return cell
        return cell.isoformat() if isinstance(cell, datetime) else str(cell)


class PostgresHook(DbApiHook):
    """For `postgres://`, on psycopg2 from the `postgres` extra. Parameters are `%s` or `%(name)s`.

    It has no IAM login, `upsert_rows` or `replace_target`: use `insert_rows(replace=True)`.
    """

    conn_name_attr = "postgres_conn_id"
    default_conn_name = "postgres_default"
    conn_type = "postgres"
    driver = PostgresDriver()

    def __init__(self, *args: str, options: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._extras = {"options": options}

    @dual
    async def copy_expert(self, sql: str, filename: FilePath) -> None:
        """Run a `COPY` that reads the file as its STDIN, or writes it as its STDOUT."""
        await self._copy(sql, filename)

    @dual
    async def bulk_load(self, table: str, tmp_file: FilePath) -> None:
        """Load a file of tab-separated values."""
        await self._copy(f"COPY {self.driver.quote(table)} FROM STDIN", tmp_file)

    @dual
    async def bulk_dump(self, table: str, tmp_file: FilePath) -> None:
        await self._copy(f"COPY {self.driver.quote(table)} TO STDOUT", tmp_file)

    @dual
    async def get_table_primary_key(self, table: str, schema: str | None = "public") -> list[str] | None:
        """Its columns in the key's order. None if there is no such key."""

        def work(session: Session, cursor: Any) -> list[str]:
            with session.conn.cursor(cursor_factory=load("psycopg2.extensions:cursor")) as plain:
                plain.execute(
                    "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)"
                    " WHERE indisprimary AND indrelid = to_regclass(%s) ORDER BY array_position(indkey, attnum)",
                    (".".join(map(self.driver.quote_exactly, filter(None, (schema, table)))),),
                )
                return [name for (name,) in plain]

        return await self.in_transaction(work) or None

    async def _copy(self, sql: str, filename: FilePath) -> None:
        def work(session: Session, cursor: Any) -> None:
            with closing(_CopyFile(filename)) as file:
                cursor.copy_expert(sql, file)
                if re.search(r"\bTO\s+STDOUT\b", sql, re.IGNORECASE) and not file.is_open:
                    # A dump of no rows must not leave an earlier one in place.
                    file.write(b"")
            self.log.info("Copied %s rows", cursor.rowcount)

        self.log.info("Running %s with %s", sql, filename)
        await self.in_transaction(work)

    def _insert_statement(
        self, cursor: Any, table: str, columns: list[str], values: str, replace: bool, keys: list[str]
    ) -> str:
        insert = super()._insert_statement(cursor, table, columns, values, False, [])
        if not replace:
            return insert
        with cursor.connection.cursor(cursor_factory=load("psycopg2.extensions:cursor")) as plain:
            plain.execute(
                "SELECT attname, attnum = ANY(indkey) FROM pg_attribute"
                " LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary"
                " WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
                (table,),
            )
            found = {self.driver.quote_exactly(name): is_key for name, is_key in plain}
        keys = keys or [name for name, is_key in found.items() if is_key]
        if not keys:
            raise InvalidRequest(f"{table} has no primary key to replace rows by. Name a unique one in replace_index.")
        filled = columns or list(found)[: values.count("\0")]
        updates = ", ".join(f"{name} = excluded.{name}" for name in filled if name not in keys)
        return f"{insert} ON CONFLICT ({', '.join(keys)}) DO {f'UPDATE SET {updates}' if updates else 'NOTHING'}"


class _CopyFile:
    """Opens the file when `COPY` shows its direction, so a load never makes or empties one."""

    def __init__(self, path: FilePath) -> None:
        self._path = path
        self._file: Any = None

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def read(self, size: int = -1) -> Any:
        if self._file is None:
            self._file = open(self._path, "rb")  # noqa: SIM115
            # The server would take a byte order mark for part of the first value.
            return self._file.read(size).removeprefix(b"\xef\xbb\xbf")
        return self._file.read(size)

    def write(self, data: bytes) -> None:
        self._file = self._file or open(self._path, "wb")  # noqa: SIM115
        self._file.write(data)

    def close(self) -> None:
        if self.is_open:
            self._file.close()


class MySqlHook(DbApiHook):
    """For `mysql://`, on PyMySQL from the `mysql` extra. Parameters are `%s` or `%(name)s`. It is tested on MariaDB.

    `bulk_load` needs `local_infile`. The `ssl_mode`s `VERIFY_CA` and `VERIFY_IDENTITY` need the extra
    `"ssl": {"ca": PATH}`. To read each result of a script, pass `split_statements=True`.
    """

    conn_name_attr = "mysql_conn_id"
    default_conn_name = "mysql_default"
    conn_type = "mysql"
    driver = MySqlDriver()

    def __init__(
        self, *args: str, local_infile: bool | None = None, init_command: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._extras = {"local_infile": local_infile, "init_command": init_command}

    @dual
    async def bulk_load(self, table: str, tmp_file: FilePath) -> None:
        """Load a file of tab-separated values."""
        if not self.driver.options(self.connection).get("local_infile"):
            raise InvalidRequest("bulk_load lets the server ask for local files. Allow that with local_infile=True.")
        name = self.driver.quote(table).replace("%", "%%")
        await DbApiHook.run(self, f"LOAD DATA LOCAL INFILE %s INTO TABLE {name}", parameters=[os.fspath(tmp_file)])

    @dual
    async def bulk_dump(self, table: str, tmp_file: FilePath) -> None:
        """Write tab-separated values to a new file on the server's host."""
        name = self.driver.quote(table).replace("%", "%%")
        await DbApiHook.run(self, f"SELECT * INTO OUTFILE %s FROM {name}", parameters=[os.fspath(tmp_file)])


class MsSqlHook(DbApiHook):
    """For `mssql://`, on pymssql from the `mssql` extra. Parameters are `%s` or `%(name)s`.

    `insert_rows(replace=True)` needs `replace_index`. To read each result of a script, pass `split_statements=True`.
    Stopping a task does not stop a query on `get_conn()`. It is tested only against a stand-in that runs no SQL.
    """

    conn_name_attr = "mssql_conn_id"
    default_conn_name = "mssql_default"
    conn_type = "mssql"
    driver = MsSqlDriver()

    def __init__(self, *args: str, sqlalchemy_scheme: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._extras = {"sqlalchemy_scheme": sqlalchemy_scheme}

    def _insert_statement(
        self, cursor: Any, table: str, columns: list[str], values: str, replace: bool, keys: list[str]
    ) -> str:
        if not replace:
            return super()._insert_statement(cursor, table, columns, values, False, [])
        if not columns or not keys:
            raise InvalidRequest("To replace rows on SQL Server, give target_fields, and the key in replace_index.")
        listed = ", ".join(columns)
        same = " AND ".join(f"old.{name} = new.{name}" for name in keys)
        updates = ", ".join(f"{name} = new.{name}" for name in columns if name not in keys)
        return (
            f"MERGE INTO {table} WITH (HOLDLOCK) AS old USING (VALUES ({values})) AS new ({listed}) ON {same}"
            + (f" WHEN MATCHED THEN UPDATE SET {updates}" if updates else "")
            + f" WHEN NOT MATCHED THEN INSERT ({listed}) VALUES ({', '.join(f'new.{name}' for name in columns)});"
        )
