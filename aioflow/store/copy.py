"""Moving a whole store from SQLite to PostgreSQL."""

import sqlite3
from contextlib import closing
from typing import Any

from aioflow.exceptions import HomeInUse, InvalidRequest
from aioflow.store.postgres import PostgresDatabase
from aioflow.store.sqlite import SqliteDatabase
from aioflow.store.sqlite_errors import explain

# Seconds for one table, in place of the limit on an ordinary call.
_TABLE_TIMEOUT = 24 * 3600


async def copy_store(source: SqliteDatabase, target: PostgresDatabase) -> dict[str, int]:
    """Copy every table in one transaction, and give the number of rows of each. The source is left as it is."""
    election = source.election()
    try:
        if not await election.take(lambda lost: None):
            raise HomeInUse(f"An engine is running on {source.path}. Stop it first, or the copy would miss its work.")
        with target.explained():
            connection = await target.connect()
            try:
                await target.begin(connection)
                await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
                with closing(sqlite3.connect(source.path, isolation_level=None)) as reader:
                    counts = await _copy_tables(reader, connection, target)
                await connection.execute("COMMIT")
                return counts
            except sqlite3.Error as error:
                raise explain(error, source.path) from error
            finally:
                connection.terminate()
    finally:
        await election.aclose()


async def _copy_tables(source: sqlite3.Connection, connection: Any, target: PostgresDatabase) -> dict[str, int]:
    """Rows stream from a cursor, since any of them may be large. Its reads block the loop."""
    source.execute("BEGIN")
    found = source.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
    counts = {table: 0 for (table,) in found}
    if await connection.fetchval("SELECT expires > clock_timestamp() FROM lease, fence FOR UPDATE OF fence"):
        raise HomeInUse(f"An engine is running on {target.where}. Stop it first.")
    for table in counts:
        if await connection.fetchval(f"SELECT 1 FROM {table} LIMIT 1"):
            raise InvalidRequest(
                f"The schema {target.schema!r} of {target.where} already holds data. "
                "Give an empty one, with ?schema=NAME in the URL. Nothing was changed."
            )
    for table in counts:
        rows = source.execute(f"SELECT * FROM {table}")
        columns = [column[0] for column in rows.description]
        status = await connection.copy_records_to_table(table, records=rows, columns=columns, timeout=_TABLE_TIMEOUT)
        counts[table] = int(status.removeprefix("COPY "))
        if sequence := await connection.fetchval("SELECT pg_get_serial_sequence($1, $2)", table, columns[0]):
            await connection.execute(f"SELECT setval($1::text::regclass, max({columns[0]})) FROM {table}", sequence)
    return counts
