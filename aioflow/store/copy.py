"""Moving a whole store from SQLite to PostgreSQL."""

from typing import Any

from aioflow.exceptions import HomeInUse, InvalidRequest
from aioflow.store.database import marks
from aioflow.store.postgres import PostgresDatabase
from aioflow.store.sqlite import SqliteDatabase
from aioflow.store.store import Store

PAGE = 5000


async def copy_store(source: SqliteDatabase, target: PostgresDatabase) -> dict[str, int]:
    """Copy every table in one transaction, and give the number of rows of each. The source is left as it is."""
    seat = source.seat()
    try:
        if not await seat.take(lambda lost: None):
            raise HomeInUse(f"An engine is running on {source.path}. Stop it first, or the copy would miss its work.")
        with target.explained():
            connection = await target.connect()
            try:
                await connection.execute("SET idle_in_transaction_session_timeout = 0")
                async with connection.transaction():
                    return await _copy_tables(Store(source), connection, target)
            finally:
                connection.terminate()
    finally:
        await seat.aclose()


async def _copy_tables(source: Store, connection: Any, target: PostgresDatabase) -> dict[str, int]:
    found = await source.rows("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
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
        described = await source.rows("SELECT name, pk FROM pragma_table_info(?)", table)
        columns = [name for name, _ in described]
        key = [name for name, place in sorted(described, key=lambda column: column[1]) if place]
        ordered, after, last = ", ".join(key), "", list[object]()
        while rows := await source.rows(
            f"SELECT {', '.join(columns)} FROM {table} {after} ORDER BY {ordered} LIMIT {PAGE}", *last
        ):
            await connection.copy_records_to_table(table, records=rows, columns=columns)
            counts[table] += len(rows)
            after, last = f"WHERE ({ordered}) > ({marks(key)})", [rows[-1][columns.index(name)] for name in key]
        if len(key) == 1 and (
            sequence := await connection.fetchval("SELECT pg_get_serial_sequence($1, $2)", table, *key)
        ):
            await connection.execute(f"SELECT setval($1::text::regclass, max({ordered})) FROM {table}", sequence)
    return counts
