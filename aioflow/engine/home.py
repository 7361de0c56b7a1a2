"""The home folder: its store, and the lock that makes one process its leader."""

import asyncio
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aioflow.connections.secrets import Vault
from aioflow.engine.options import setting
from aioflow.engine.stored_secrets import StoredSecrets
from aioflow.exceptions import InvalidRequest, StoreError
from aioflow.store.database import Database
from aioflow.store.sqlite import FILE_NAME, SqliteDatabase
from aioflow.store.store import Store


async def open_database(home: Path, url: str | None) -> Database:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"The home {home} cannot be made: {error.strerror}. Choose another with home=.") from None
    if url is None:
        return await SqliteDatabase.open(home / FILE_NAME)
    if url.startswith("sqlite:///"):
        return await SqliteDatabase.open(Path(url.removeprefix("sqlite:///")).absolute())
    raise InvalidRequest(f"database= takes a sqlite:/// or postgresql:// URL, not {url.partition(':')[0]!r}.")


def stored_secrets(home: Path, database: str | None = None) -> StoredSecrets:
    """A home's variables and connections as they are now, for blocking code. A home that is absent is not made."""
    secrets = StoredSecrets(Vault(home))
    url = setting("database", database, None, str)

    async def read() -> None:
        opened = await open_database(home, url)
        try:
            await secrets.load(Store(opened))
        finally:
            await opened.aclose()

    if url is not None or (home / FILE_NAME).exists():
        # A thread of its own, since the caller's may have a loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, read()).result()
    return secrets


class FileLock:
    """The system drops it when its holder dies, so a takeover needs no timeout."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        _held.add(self)
        return True

    def release(self) -> None:
        _held.discard(self)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


_held: set[FileLock] = set()


def _drop_inherited() -> None:
    """A forked child that kept its copy would hold the lock after the leader's death."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited)
