"""Locks that keep a SQLite store safe when SQLite's own are lost.

SQLite uses POSIX locks, and a process loses all that it has on a file when any of its code closes that file, as a task
that archives the project's folder does. Each of SQLite's locks therefore has a counterpart here:

| SQLite's lock says | Counterpart |
|---|---|
| The store is open, so keep its WAL and the WAL's index | An open file description (OFD) lock on the same bytes |
| A commit or a checkpoint is under way | `flock` on the WAL, which all aioflow processes take |
| A read needs its snapshot | A POSIX lock that is lost along with SQLite's. If it is gone, the read is made again |
"""

import ctypes
import errno
import fcntl
import logging
import os
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Start and length of what each open connection locks, in the database and in its -shm file. The file format fixes them.
_SHARED_BYTES = 0x40000002, 510
_INDEX_IN_USE = 128, 1

_MACOS = sys.platform == "darwin"
_OFD_GETLK, _OFD_SETLK = (92, 90) if _MACOS else (36, 37)
# `fcntl.flock` gives up the GIL, and each commit would wait twice more to get it back from a busy loop.
_flock = ctypes.PyDLL(None, use_errno=True).flock


class SqliteLocks:
    """One for each store in a process, since closing a second descriptor would itself drop SQLite's locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = os.open(path, os.O_RDONLY)
        self._wal = self._index = -1
        self._users = self._transactions = 0
        self._mutex, self._writing = threading.Lock(), threading.Lock()
        # A byte far past the index's end that no other process uses.
        self._canary = 2**20 + int.from_bytes(os.urandom(5)), 1
        self._canary_lost = True
        self._has_ofd = _MACOS or sys.platform == "linux"

    @staticmethod
    def acquire(path: Path, attach: Callable[[], object]) -> "SqliteLocks":
        """`attach` makes a connection's first read. Raises `BlockingIOError` while another process closes the store."""
        with _registry_mutex:
            status = path.stat()
            key = status.st_dev, status.st_ino
            locks = _registry.get(key) or _registry.setdefault(key, SqliteLocks(path.resolve()))
            locks._path = path.resolve()
            locks._users += 1
        try:
            locks._hold_open(attach)
        except BaseException:
            locks.release()
            raise
        return locks

    def release(self) -> None:
        """Before the last connection closes, since it folds the WAL into the database only if nothing is locked."""
        with _registry_mutex:
            self._users -= 1
            if self._users or not self._has_ofd:
                return
            for descriptor, span in (self._database, _SHARED_BYTES), (self._index, _INDEX_IN_USE):
                if descriptor < 0:
                    continue
                with suppress(OSError):
                    # SQLite's own may be gone, and it needs them until it has closed.
                    fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, span[1], span[0])
                with suppress(OSError):
                    _ofd(descriptor, _OFD_SETLK, fcntl.F_UNLCK, span)

    def begin_write(self) -> bool:
        """Whether the caller is now the one writer, until `end_write`. It never waits.

        SQLite checkpoints inside a commit, so no checkpoint overlaps another connection's commit either. That overlap
        is what the WAL-reset bug of SQLite before 3.51.3 needs to corrupt a database.
        """
        if not self._writing.acquire(blocking=False):
            return False
        if _flock(self._wal, fcntl.LOCK_EX | fcntl.LOCK_NB):
            self._writing.release()
            if (code := ctypes.get_errno()) != errno.EWOULDBLOCK:
                raise OSError(code, os.strerror(code))
            return False
        self._enter()
        return True

    def end_write(self) -> None:
        self._leave()
        _flock(self._wal, fcntl.LOCK_UN)
        self._writing.release()

    def read(self, read: Callable[[], T], discard: Callable[[], object], free_tries: int = 1) -> T:
        """Repeat `read` until its snapshot was safe throughout. After `free_tries`, it keeps writers out if it can."""
        for tries in count():
            if tries >= free_tries and self.begin_write():
                try:
                    return read()
                finally:
                    self.end_write()
            self._enter()
            try:
                result = read()
                if self._kept_locks():
                    return result
            except Exception:
                # Pages of two snapshots look like damage.
                if self._kept_locks():
                    raise
            finally:
                self._leave()
            discard()
        raise AssertionError

    def _hold_open(self, attach: Callable[[], object]) -> None:
        # First, so that nobody can delete the two files that `attach` opens.
        self._pin(self._database, _SHARED_BYTES)
        attach()
        with self._mutex:
            self._wal = _current(self._wal, f"{self._path}-wal")
            self._index = _current(self._index, f"{self._path}-shm")
            self._canary_lost = True
        self._pin(self._index, _INDEX_IN_USE)

    def _pin(self, descriptor: int, span: tuple[int, int]) -> None:
        try:
            if self._has_ofd:
                _ofd(descriptor, _OFD_SETLK, fcntl.F_RDLCK, span)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
            self._has_ofd = False
        if not self._has_ofd and descriptor == self._database:
            logging.getLogger("aioflow").warning(
                "this system has no open file description locks, so a task that opens %s can make it lose data; "
                "keep the home out of the folders that tasks read",
                self._path,
            )

    def _enter(self) -> None:
        with self._mutex:
            # Connections of one process share their locks, so a new transaction may rely on an older one's lost lock.
            if self._canary_lost and not self._transactions:
                with suppress(OSError):
                    fcntl.lockf(self._index, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self._canary[0])
                    self._canary_lost = False
            self._transactions += 1

    def _leave(self) -> None:
        with self._mutex:
            self._transactions -= 1

    def _kept_locks(self) -> bool:
        if self._has_ofd and _ofd(self._index, _OFD_GETLK, fcntl.F_WRLCK, self._canary) == fcntl.F_UNLCK:
            self._canary_lost = True
            return False
        return True

    def _close(self) -> None:
        for descriptor in self._database, self._wal, self._index:
            if descriptor >= 0:
                os.close(descriptor)
        self._database = self._wal = self._index = -1


_registry: dict[tuple[int, int], SqliteLocks] = {}
_registry_mutex = threading.Lock()


def close_unused() -> None:
    """While a store has its -shm file, the host may have a connection of its own, whose locks a close would drop."""
    with _registry_mutex:
        for key, locks in list(_registry.items()):
            if not locks._users and not os.path.exists(f"{locks._path}-shm"):
                _registry.pop(key)._close()


def _current(descriptor: int, path: str) -> int:
    """A descriptor of the file that now has this name."""
    if descriptor >= 0 and os.path.samestat(os.fstat(descriptor), os.stat(path)):
        return descriptor
    opened = os.open(path, os.O_RDONLY)
    if descriptor >= 0:
        os.close(descriptor)
    return opened


def _ofd(descriptor: int, command: int, kind: int, span: tuple[int, int]) -> int:
    """Gives the kind of lock in the system's reply. The two systems order `struct flock` differently."""
    layout, fields, place = ("qqihh", (*span, 0, kind, 0), 3) if _MACOS else ("hhqqi4x", (kind, 0, *span, 0), 0)
    return int(struct.unpack(layout, fcntl.fcntl(descriptor, command, struct.pack(layout, *fields)))[place])


def _drop_inherited() -> None:
    """A forked child that kept its copies would hold the locks after its parent's death."""
    global _registry_mutex
    _registry_mutex = threading.Lock()
    while _registry:
        _registry.popitem()[1]._close()


os.register_at_fork(after_in_child=_drop_inherited)
