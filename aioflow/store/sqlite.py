"""The SQLite dialect. A whole transaction is one job for its connection's thread.

Rows go in multi-row statements with no NULL, since `sqlite3` gives up the GIL for each statement and binds None slowly.
Savepoints are never used, since SQLite 3.35.0 to 3.37.1 has a bug in them.
"""

import asyncio
import contextvars
import os
import sqlite3
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import aiosqlite

from aioflow.exceptions import EngineStopped, StoreDamaged, StoreError
from aioflow.model.support.batches import Batches
from aioflow.store.database import (
    Answer,
    NumberTooLarge,
    Query,
    Read,
    Refusal,
    Row,
    Step,
    Table,
    Upsert,
    ValueRefused,
    row_by_row,
    storable,
)
from aioflow.store.election import FileElection, refuse_network_file_system
from aioflow.store.schema import LARGE_XCOMS, MIGRATIONS, pending_statements
from aioflow.store.sqlite_errors import explain, is_locked
from aioflow.store.sqlite_locks import SqliteLocks, close_unused
from aioflow.store.sqlite_thread import ConnectionThread, JobConnection

T = TypeVar("T")

FILE_NAME = "aioflow.db"
# Earlier releases allow a statement only 999 parameters.
OLDEST_SQLITE = (3, 32, 0)
LOCK_WAIT = 2.0
# A small WAL is reused rather than grown, which makes each sync cheaper.
_CHECKPOINT_PAGES = 200
# A few large commits would fill that, and mostly with the same pages, which a later checkpoint writes only once.
_BUSY_CHECKPOINT_PAGES = 1000
# A checkpoint writes a value a second time. For a value of so many bytes it comes so many seconds after the commit.
_HUGE_VALUE, _CHECKPOINT_DELAY = 2**22, 0.25
# sqlite3 gives up the GIL for each statement, so rows go in few large ones, of few sizes that stay compiled.
_LARGEST_STATEMENT = 256
# A statement of so many rows takes long enough for the loop to do some work meanwhile.
_MANY_ROWS = 64
# The last two come from sqlite3 itself: a number past 64 bits, and text that is not Unicode.
_BAD_VALUE = (sqlite3.IntegrityError, sqlite3.DataError, OverflowError, UnicodeEncodeError)


class _Connection(JobConnection):
    locks: SqliteLocks
    journals_in_memory = False
    owes_checkpoint = False
    checkpoint_pages = _CHECKPOINT_PAGES

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # On macOS a plain fsync leaves the data in the drive's cache. Any connection may checkpoint as it closes.
        self.execute("PRAGMA fullfsync = ON")


class _Thread(ConnectionThread):
    """It answers together the reads that have gathered."""

    def __init__(self, connection: aiosqlite.Connection, path: Path) -> None:
        super().__init__(connection, path)
        self.damage: str | None = None
        self.reads = Batches[Read, list[list[Row]]](self._answer)

    @classmethod
    async def open(cls, path: Path) -> Self:
        connect = aiosqlite.connect(
            path, factory=_Connection, isolation_level=None, timeout=LOCK_WAIT, cached_statements=512
        )
        return cls(await connect, path)

    async def _answer(self, reads: list[Read]) -> list[Answer]:
        answers: list[Answer]
        try:
            answers = await self.call(partial(_read_all, reads, self._path))
        except StoreDamaged as error:
            answers = [error] * len(reads)
        if StoreDamaged in map(type, answers):
            self.damage = str(next(answer for answer in answers if type(answer) is StoreDamaged))
        return answers

    async def read_alone(self, read: Read) -> list[list[Row]]:
        """It is not batched with other reads, which would cost extra iterations of the loop."""
        [found] = await self._answer([read])
        if isinstance(found, Exception):
            raise found
        return found

    async def aclose(self) -> None:
        await self.reads.finish()
        await super().aclose()


class SqliteDatabase:
    in_few = "IN ({})"
    may_block = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self._threads: list[_Thread] = []
        self._held: list[SqliteLocks] = []
        self._checkpoint: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, path: Path) -> Self:
        _refuse_old_sqlite()
        refuse_network_file_system(path.parent)
        database = cls(path)
        try:
            # Runs and XComs are for the owner only. SQLite gives the WAL the same mode.
            if not path.exists():
                os.close(os.open(path, os.O_CREAT, 0o600))
            database._threads.append(await _Thread.open(path))
            await database._threads[0].call(database._prepare)
            for _ in range(2):
                database._threads.append(await _Thread.open(path))
                await database._threads[-1].call(database._attach)
        except BaseException as error:
            await database.aclose()
            if isinstance(error, sqlite3.Error | OSError):
                raise explain(error, path) from error
            raise
        return database

    @property
    def damage(self) -> str | None:
        """What a read has found wrong with the file. A write could spread that, so none follows."""
        for thread in self._threads:
            if thread.damage is not None:
                return thread.damage
        return None

    async def write(self, steps: Sequence[Step]) -> None:
        if self.damage is not None:
            raise StoreDamaged(self.damage)
        if await self._threads[0].call(partial(_write, steps), brief=self.may_block) and self._checkpoint is None:
            loop = asyncio.get_running_loop()
            self._checkpoint = loop.call_later(_CHECKPOINT_DELAY, self._catch_up, context=contextvars.Context())

    def _catch_up(self) -> None:
        self._checkpoint = None
        if self.damage is None:
            self._threads[0].post(_checkpoint)

    async def sift(self, steps: Sequence[Step]) -> list[Refusal]:
        return await self._threads[0].call(partial(_as_writer, _sift, steps))

    def read(self, queries: Sequence[Query], urgent: bool = False) -> Coroutine[Any, Any, list[list[Row]]]:
        return self._threads[1 if urgent else 2].reads.ask(Read(queries))

    def read_to_change(self, queries: Sequence[Query]) -> Coroutine[Any, Any, list[list[Row]]]:
        """An idle writer reads them itself: its cache outlives commits, and then holds the pages that it will write."""
        writer, read = self._threads[0], Read(queries, ends_if_empty=True)
        return writer.read_alone(read) if writer.idle else self._threads[1].reads.ask(read)

    async def forgo_syncs(self) -> None:
        """For a store that is thrown away, and so need not outlive a power cut."""
        await self._threads[0].call(lambda connection: connection.execute("PRAGMA synchronous = OFF").fetchall())

    def election(self) -> FileElection:
        return FileElection(self, self.path, partial(self._threads[0].call, lambda _: None))

    async def aclose(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.cancel()
        for thread in reversed(self._threads):
            if thread is self._threads[0]:
                # In its thread, and so after any commit that is still there.
                with suppress(EngineStopped):
                    await thread.call(self._release)
            await thread.aclose()
        close_unused()

    def _prepare(self, connection: _Connection) -> None:
        outdated = _when_unlocked(partial(_use_wal, self.path))
        self._attach(connection)
        connection.executescript(
            f"PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};"
            "PRAGMA journal_size_limit = 8388608; PRAGMA cache_size = -8000; PRAGMA busy_timeout = 0"
        )
        if outdated:
            _when_unlocked(partial(_as_writer, _migrate, self.path, connection))

    def _attach(self, connection: _Connection) -> None:
        def first_read() -> None:
            connection.execute("PRAGMA user_version").fetchall()

        connection.locks = _when_unlocked(partial(SqliteLocks.acquire, self.path, first_read))
        self._held.append(connection.locks)

    def _release(self, connection: _Connection) -> None:
        while self._held:
            self._held.pop().release()


def _refuse_old_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        found, needed = (".".join(map(str, each)) for each in (sqlite3.sqlite_version_info, OLDEST_SQLITE))
        raise StoreError(
            f"This Python has SQLite {found}, and aioflow needs {needed} or later. "
            'Upgrade the system\'s SQLite, install a Python that brings its own, or use database="postgresql://...".'
        )


def _when_unlocked(step: Callable[[], T]) -> T:
    """Changing the journal mode does not wait for a lock, and several processes may start together."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return step()
        except (sqlite3.OperationalError, BlockingIOError) as error:
            if not is_locked(error) or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _use_wal(path: Path) -> bool:
    """True if the store needs a migration. It has a connection of its own, since `SqliteLocks` would block that."""
    with closing(sqlite3.connect(path, factory=_Connection, isolation_level=None, timeout=LOCK_WAIT)) as connection:
        # Asked first, so that a store from a later release is not touched at all.
        outdated = bool(_pending(path, connection))
        [(mode,)] = connection.execute("PRAGMA journal_mode = WAL").fetchall()
    if mode != "wal":
        raise StoreError(f"SQLite cannot keep a write-ahead log for {path}. Put the home on a local disk.")
    return outdated


def _pending(path: Path, connection: sqlite3.Connection) -> list[str]:
    # One statement, since another process may be creating the store.
    [(version, tables)] = connection.execute(
        "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    ).fetchall()
    if tables and not version:
        raise StoreError(f"{path} is another program's database. It was left as it is. Give aioflow its own file.")
    return pending_statements(
        version,
        str(path),
        id="INTEGER PRIMARY KEY",
        serial="INTEGER PRIMARY KEY AUTOINCREMENT",
        clustered="WITHOUT ROWID",
        binary="BLOB NOT NULL DEFAULT x''",
    )


def _migrate(path: Path, connection: sqlite3.Connection) -> None:
    with connection:
        for statement in _pending(path, connection):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _write(steps: Sequence[Step], connection: _Connection) -> bool:
    """True if a checkpoint is owed.

    A statement first copies each page that it changes, to a file once those pass 64 KB.
    That doubles the writing of scattered rows. Only an upsert is sure to change few enough pages for memory.
    """
    for step in steps:
        if step[0] is LARGE_XCOMS and any(sum(map(len, row[-3:])) > _HUGE_VALUE for row in step.rows):
            connection.owes_checkpoint = True
    wanted = connection.journals_in_memory
    for step in steps:
        if not isinstance(step, Upsert):
            wanted = False
            break
        wanted = wanted or len(step.rows) >= _MANY_ROWS // 2
    if wanted != connection.journals_in_memory:
        connection.execute(f"PRAGMA temp_store = {'MEMORY' if wanted else 'DEFAULT'}")
        connection.journals_in_memory = wanted
    pages = 0 if connection.owes_checkpoint else _BUSY_CHECKPOINT_PAGES if wanted else _CHECKPOINT_PAGES
    if pages != connection.checkpoint_pages:
        connection.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchall()
        connection.checkpoint_pages = pages
    _as_writer(_commit, steps, connection)
    return connection.owes_checkpoint


def _checkpoint(connection: _Connection) -> None:
    """If it cannot be made now, the next commit makes it."""
    connection.owes_checkpoint = False
    if connection.locks.begin_write():
        try:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            connection.locks.end_write()


def _commit(steps: Sequence[Step], connection: _Connection) -> None:
    try:
        _apply(steps, connection)
        if connection.job.is_large:
            connection.job.begin_long_call()
        connection.cursor().execute("COMMIT")
    except BaseException:
        # This does nothing after a full disk, which has already rolled back.
        connection.rollback()
        raise


def _sift(steps: Sequence[Step], connection: _Connection) -> list[Refusal]:
    refusals = []
    try:
        for step in row_by_row(steps):
            try:
                _apply([step], connection)
            except ValueRefused as error:
                refusals.append(Refusal(step, error))
    finally:
        connection.rollback()
    return refusals


def _apply(steps: Sequence[Step], connection: _Connection) -> None:
    execute = connection.cursor().execute
    try:
        for step in steps:
            if not isinstance(step, Upsert):
                connection.executemany(*step)
                continue
            table, rows = step
            done = 0
            while left := len(rows) - done:
                size = min(_LARGEST_STATEMENT, 1 << left.bit_length() - 1)
                values = [*chain.from_iterable(rows[done : done + size])]
                if size >= _MANY_ROWS:
                    connection.job.begin_long_call()
                execute(_upsert(table, size), values)
                done += size
    except _BAD_VALUE as error:
        raise ValueRefused(error) from None


def _as_writer(finish: Callable[[Any, _Connection], T], argument: Any, connection: _Connection) -> T:
    """Begin a write transaction, which `finish` ends.

    SQLite's own wait soon sleeps 100 ms at a time, and so misses the short gaps between a busy leader's commits.
    """
    began, locks = time.monotonic(), connection.locks
    while True:
        if locks.begin_write():
            try:
                if _begin(connection):
                    return finish(argument, connection)
            finally:
                locks.end_write()
        if (waited := time.monotonic() - began) > LOCK_WAIT:
            raise BlockingIOError
        time.sleep(0.0001 + waited / 100)


def _begin(connection: sqlite3.Connection) -> bool:
    try:
        connection.cursor().execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if is_locked(error):
            return False
        raise
    return True


@cache
def _upsert(table: Table, size: int) -> str:
    values = ",".join([f"({','.join('?' * len(table.columns))})"] * size)
    return f"INSERT OR FAIL INTO {table.name} ({', '.join(table.columns)}) VALUES {values} {table.on_conflict}"


def _read_all(reads: list[Read], path: Path, connection: _Connection) -> list[Answer]:
    # Pages from a snapshot that was not safe must not stay in the cache.
    discard = partial(connection.execute, "PRAGMA shrink_memory")
    return connection.locks.read(partial(_read_once, reads, path, connection), discard)


def _read_once(reads: list[Read], path: Path, connection: sqlite3.Connection) -> list[Answer]:
    execute = connection.cursor().execute
    results: list[Answer] = []
    several = len(reads) > 1 or len(reads[0].queries) > 1
    if several:
        execute("BEGIN")
    for queries, ends_if_empty in reads:
        try:
            found: list[list[Row]] = []
            for query in queries:
                found.append([] if ends_if_empty and found and not found[0] else _fetch(execute, *query))
            results.append(found)
        except OverflowError:
            results.append(NumberTooLarge())
        except (sqlite3.Error, ValueError) as error:
            results.append(explain(error, path))
    if connection.in_transaction:
        execute("COMMIT")
    return results


def _fetch(execute: Callable[..., sqlite3.Cursor], sql: str, parameters: Sequence[Any]) -> list[Row]:
    try:
        return execute(sql, parameters).fetchall()
    except UnicodeEncodeError:
        # Text that is not Unicode is stored escaped, so that is what can match.
        return execute(sql, [storable(value) if isinstance(value, str) else value for value in parameters]).fetchall()
