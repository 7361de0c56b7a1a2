"""Opening a home's store."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from aioflow.exceptions import InvalidRequest, UnusableHome
from aioflow.secrets.masking import register
from aioflow.store.database import DEFAULT_LEASE, Database
from aioflow.store.home_record import HomeRecord
from aioflow.store.sqlite import FILE_NAME, SqliteDatabase
from aioflow.store.sqlite_errors import explain

if TYPE_CHECKING:
    from aioflow.store.postgres import PostgresDatabase


async def open_database(home: Path, url: str | None, lease: float = DEFAULT_LEASE) -> Database:
    """Refuses a store that lacks the history of a home that has been used."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(home, f"made: {error.strerror}") from None
    record = _record_of(home)
    database: Database
    if url is None:
        if not has_file(home) and not os.access(home, os.W_OK):
            raise _unusable(home, "written to")
        record.check_default()
        database = await _open_sqlite(home / FILE_NAME, record)
    elif url.startswith("sqlite:///"):
        database = await _open_sqlite(Path(url.removeprefix("sqlite:///")).absolute(), record)
    elif url.startswith("postgres"):
        database = await open_postgres(url, lease)
    else:
        raise InvalidRequest(f"database= takes a sqlite:/// or postgresql:// URL, not {url.partition(':')[0]!r}.")
    try:
        await record.check_contents(database)
    except BaseException:
        await database.aclose()
        raise
    return database


async def open_postgres(url: str, lease: float = DEFAULT_LEASE) -> "PostgresDatabase":
    from aioflow.store.postgres import PostgresDatabase

    database = PostgresDatabase(url, lease)
    for password in database.passwords:
        register(password)
    return await database.open()


async def _open_sqlite(file: Path, record: HomeRecord) -> SqliteDatabase:
    try:
        record.check_file(file)
    except OSError as error:
        raise explain(error, file) from error
    return await SqliteDatabase.open(file)


def has_store_file(home: Path) -> bool:
    """True also if it ought to have one, so that opening it tells what is wrong."""
    return has_file(home) or _record_of(home).used


def _record_of(home: Path) -> HomeRecord:
    try:
        return HomeRecord(home)
    except OSError as error:
        raise _unusable(home, f"read: {error.strerror}") from None


def has_file(home: Path) -> bool:
    file = home / FILE_NAME
    try:
        found = file.exists()
    except OSError as error:
        raise _unusable(home, f"read: {error.strerror}") from None
    if found and not (file.is_file() and os.access(file, os.R_OK)):
        raise _unusable(home, f"read: its {FILE_NAME} is not a file that this user may open")
    return found


def _unusable(home: Path, how: str) -> UnusableHome:
    return UnusableHome(f"The home {home} cannot be {how}. Choose another with home= or --home.")
