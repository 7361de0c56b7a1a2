"""A copy of a SQLite store as of one instant, taken while it is in use."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from aioflow.exceptions import InvalidRequest, StoreError
from aioflow.store.sqlite import FILE_NAME
from aioflow.store.sqlite_errors import explain, is_damaged
from aioflow.store.sqlite_locks import SqliteLocks


def back_up(file: Path, key_file: Path | None, folder: Path) -> None:
    """Make `folder` a home with the same contents. It appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidRequest(f"{folder} already exists, and a backup replaces nothing. Name a new folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
            draft = Path(scratch, "home")
            draft.mkdir(mode=0o700)
            _copy(file, draft / FILE_NAME)
            # After the rows, since the key is made when the first of them needs it.
            if key_file is not None and key_file.exists():
                shutil.copy(key_file, draft)
            for path in (*draft.iterdir(), draft):
                _sync(path)
            draft.rename(folder)
        _sync(folder.parent)
    except (sqlite3.Error, OSError) as error:
        if is_damaged(error):
            raise explain(error, file) from error
        raise StoreError(f"The backup to {folder} failed: {error}. Check its free space and permissions.") from error


def _copy(file: Path, target: Path) -> None:
    def copy(connection: sqlite3.Connection) -> None:
        target.touch(mode=0o600)
        connection.executescript("PRAGMA fullfsync = ON; PRAGMA shrink_memory")
        connection.execute("VACUUM INTO ?", [str(target)])

    with closing(sqlite3.connect(file, timeout=60)) as connection:
        locks = SqliteLocks.acquire(file, lambda: connection.execute("PRAGMA user_version").fetchall())
        try:
            # It is long, so it holds up commits only as a last resort.
            locks.read(partial(copy, connection), target.unlink, free_tries=3)
        finally:
            locks.release()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # macOS needs this too, to empty the drive's cache. Not all of its file systems have it.
        if command := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, command)
    finally:
        os.close(descriptor)
