"""Reading a store of any schema as it is: nothing is made, migrated or written, and no writer is held up."""

import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from aioflow.exceptions import InvalidRequest
from aioflow.secrets.masking import register
from aioflow.store.database import Query, Row
from aioflow.store.schema import MIGRATIONS, pending_statements
from aioflow.store.sqlite_errors import explain

Stream = Callable[[str, Sequence[Any]], AsyncIterator[Row]]

_ROWS_AT_ONCE = 500


class ReadOnlyStore:
    def __init__(self, stream: Stream, name: str, schema: int) -> None:
        if not schema:
            raise InvalidRequest(f"{name} holds no aioflow store. Give the home or the database that the engine uses.")
        if schema > len(MIGRATIONS):
            # It raises the refusal that an engine would.
            pending_statements(schema, name)
        self.stream = stream
        """The rows of one query, few at a time. Read it to its end."""
        self.schema = schema

    async def rows(self, sql: str, *parameters: Any) -> list[Row]:
        return [row async for row in self.stream(sql, parameters)]

    async def read(self, queries: Sequence[Query], urgent: bool = False) -> list[list[Row]]:
        return [await self.rows(sql, *parameters) for sql, parameters in queries]


@asynccontextmanager
async def reading_sqlite(file: Path) -> AsyncIterator[ReadOnlyStore]:
    """Its reads block the loop, so it suits a command and not a service."""

    async def stream(sql: str, parameters: Sequence[Any]) -> AsyncIterator[Row]:
        for row in connection.execute(sql, parameters):
            yield row

    try:
        if not file.is_file():
            raise InvalidRequest(f"There is no store at {file}. Give the engine's home, or the URL of its database.")
        # A reader needs the WAL's index. Where it cannot make one and there is no WAL, no engine has the file open.
        at_rest = not os.access(file.parent, os.W_OK) and not os.path.exists(f"{file}-wal")
        address = f"{file.as_uri()}?mode=ro&immutable={int(at_rest)}"
        with closing(sqlite3.connect(address, uri=True, isolation_level=None)) as connection:
            [(schema,)] = connection.execute("PRAGMA user_version").fetchall()
            yield ReadOnlyStore(stream, str(file), schema)
    except (sqlite3.Error, OSError) as error:
        raise explain(error, file) from error


@asynccontextmanager
async def reading_postgres(url: str, lease: float) -> AsyncIterator[ReadOnlyStore]:
    from aioflow.store.postgres import PostgresDatabase, numbered

    async def stream(sql: str, parameters: Sequence[Any]) -> AsyncIterator[Row]:
        async with connection.transaction(readonly=True):
            await connection.execute(f'SET LOCAL search_path = "{database.schema}"')
            async for row in connection.cursor(numbered(sql), *parameters, prefetch=_ROWS_AT_ONCE):
                yield row

    database = PostgresDatabase(url, lease)
    for password in database.passwords:
        register(password)
    with database.explained():
        connection = await database.connect()
        try:
            await database.begin(connection)
            exists = await connection.fetchval("SELECT to_regclass('schema_version') IS NOT NULL")
            schema = await connection.fetchval("SELECT version FROM schema_version") if exists else 0
            await connection.execute("COMMIT")
            yield ReadOnlyStore(stream, database.name, schema)
        finally:
            connection.terminate()
