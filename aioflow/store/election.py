"""How the processes that share a store choose one leader, and tell each other that there is news."""

import asyncio
import contextvars
import os
import re
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from aioflow.exceptions import StoreError
from aioflow.store.database import Database, Step
from aioflow.store.locks import FileLocks, Locks

_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "glusterfs", "lustre"}
_NETWORK_FUSE = {"sshfs", "glusterfs", "s3fs", "gcsfuse", "rclone", "juicefs", "blobfuse", "blobfuse2", "mountpoint-s3"}


class LeadershipLost(Exception):
    """Another process may now lead. Not a `StoreError`, since trying again cannot help."""


class Election(Protocol):
    """A notification may be lost, so the leader and its followers also poll."""

    trust_span: float
    """For how many seconds a leader that falls silent is sure to remain the leader."""

    def is_trusted(self) -> bool:
        """Whether the leader can be sure, at this instant, that no other has taken over."""

    async def until_trusted(self) -> None:
        """Wait until it is sure again, as after a stall, or raise `LeadershipLost`."""

    @property
    def locks(self) -> Locks: ...

    async def take(self, on_lost: Callable[[LeadershipLost], None]) -> bool:
        """Become the leader if nobody is."""

    async def is_taken(self) -> bool: ...

    async def leave(self) -> None: ...

    async def write(self, steps: Sequence[Step]) -> None:
        """Commit as the leader, or raise `LeadershipLost`."""

    def listen(self, on_notify: Callable[[], None] | None, as_leader: bool) -> None:
        """Receive the notifications meant for the leader, or those for followers. None stops that."""

    def notify_leader(self) -> None: ...

    def notify_followers(self) -> None: ...

    def subscribe(self, name: str, on_notify: Callable[[], None] | None) -> None:
        """Receive the notifications for a name that one process has. None ends that, also for a process that died."""

    def notify(self, name: str) -> None: ...

    async def aclose(self) -> None: ...


class FileElection:
    """A file lock, which the system drops when its holder dies, and a named pipe for each process."""

    trust_span = float("inf")

    def __init__(self, database: Database, file: Path, writes_ended: Callable[[], Awaitable[None]]) -> None:
        self.write = database.write
        self._writes_ended = writes_ended
        self._folder = election_folder(file)
        self.locks = FileLocks(self._folder)
        self._name = uuid.uuid4().hex
        self._loop = asyncio.get_running_loop()
        self._pipes: dict[str, int] = {}
        self._followers: list[int] = []
        self._scanned_at = 0.0
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def is_trusted(self) -> bool:
        """A lock is never taken from a living holder."""
        return True

    async def until_trusted(self) -> None:
        pass

    async def take(self, on_lost: Callable[[LeadershipLost], None]) -> bool:
        self._scanned_at = 0.0
        return await self.locks.take("leader")

    async def is_taken(self) -> bool:
        if self.locks.holds("leader") or not await self.locks.take("leader", shared=True):
            return True
        await self.locks.release("leader")
        return False

    async def leave(self) -> None:
        self.listen(None, as_leader=True)
        if self.locks.holds("leader"):
            # A commit that is still in its thread must not land after the next leader has read the store.
            await self._writes_ended()
            await self.locks.release("leader")

    def listen(self, on_notify: Callable[[], None] | None, as_leader: bool) -> None:
        name = "leader" if as_leader else self._name
        if on_notify is None:
            if name in self._pipes:
                self._loop.remove_reader(self._pipes[name])
            return
        new = name not in self._pipes
        descriptor = self._pipe(name)
        contextvars.Context().run(self._loop.add_reader, descriptor, self._on_readable, descriptor, on_notify)
        if new and not as_leader:
            _notify(self._pipe("leader"), b"+")

    def notify_leader(self) -> None:
        _notify(self._pipe("leader"))

    def notify_followers(self) -> None:
        if self._loop.time() - self._scanned_at > 1:
            self._scan()
        for descriptor in self._followers:
            _notify(descriptor)

    def subscribe(self, name: str, on_notify: Callable[[], None] | None) -> None:
        name = f"to-{name}"
        if on_notify is not None:
            descriptor = self._pipe(name)
            contextvars.Context().run(self._loop.add_reader, descriptor, self._on_readable, descriptor, on_notify)
            return
        if name in self._pipes:
            self._loop.remove_reader(self._pipes[name])
            os.close(self._pipes.pop(name))
        with suppress(OSError):
            (self._folder / name).unlink()

    def notify(self, name: str) -> None:
        with suppress(OSError):
            descriptor = os.open(f"{self._folder}/to-{name}", os.O_RDWR | os.O_NONBLOCK)
            _notify(descriptor)
            os.close(descriptor)

    async def aclose(self) -> None:
        await self.leave()
        self.locks.close()
        self.listen(None, as_leader=False)
        for descriptor in (*self._pipes.values(), *self._followers):
            os.close(descriptor)
        self._pipes, self._followers = {}, []
        (self._folder / self._name).unlink(missing_ok=True)

    def _pipe(self, name: str) -> int:
        """Opened for both reading and writing, so that it never gives end-of-file or SIGPIPE."""
        if name not in self._pipes:
            # Made under another name, or a scan could take it for a dead follower's.
            draft = self._folder / f".{self._name}"
            os.mkfifo(draft, 0o600)
            held_open = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
            with suppress(FileExistsError):
                os.link(draft, self._folder / name)
            self._pipes[name] = os.open(self._folder / name, os.O_RDWR | os.O_NONBLOCK)
            os.close(held_open)
            draft.unlink()
        return self._pipes[name]

    def _on_readable(self, descriptor: int, on_notify: Callable[[], None]) -> None:
        with suppress(BlockingIOError):
            if b"+" in os.read(descriptor, 65536):
                self._scanned_at = 0.0
        on_notify()

    def _scan(self) -> None:
        self._scanned_at = self._loop.time()
        for descriptor in self._followers:
            os.close(descriptor)
        self._followers = []
        for path in self._folder.glob("?" * 32):
            with suppress(OSError):
                try:
                    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
                except OSError:
                    # Nobody has it open: its process has died.
                    path.unlink()
                    continue
                self._followers.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))


def election_folder(file: Path) -> Path:
    """It holds the locks and the pipes. Every release, and every name for the file, must find the same one."""
    return Path(f"{file.resolve()}.bells")


def refuse_network_file_system(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> None:
    """SQLite's WAL and the leader's lock both need every process to be on one host."""
    if not mounts.exists():
        return
    kinds = {}
    for line in mounts.read_text(errors="surrogateescape").splitlines():
        _, point, kind, *_ = line.split()
        kinds[re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), point)] = kind
    real = folder.resolve()
    kind = next((kinds[point] for point in map(str, (real, *real.parents)) if point in kinds), "")
    if kind in _NETWORK_FILE_SYSTEMS or kind.removeprefix("fuse.") in _NETWORK_FUSE:
        raise StoreError(
            f"{folder} is on a network file system ({kind}), where SQLite can lose data. "
            'Put the home on a local disk, or use database="postgresql://...".'
        )


def _notify(descriptor: int, byte: bytes = b".") -> None:
    # A full pipe already holds a notification.
    with suppress(BlockingIOError):
        os.write(descriptor, byte)
