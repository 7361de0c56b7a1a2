"""Waiting for a file to arrive whole."""

import asyncio
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import filterfalse
from typing import Any, Unpack

from aioflow.exceptions import AirflowFailException
from aioflow.model.host import Host
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import Check, NotYet, Nudge, Watch
from aioflow.model.sensor import SharedSensor
from aioflow.model.settings.connection import find_connection, get_connection
from aioflow.sensors._folders import Place, absolute, locate
from aioflow.sensors._listing import NAME, Matches, Patterns, is_pattern, look
from aioflow.sensors._notifications import Folder, Notifications

DEFAULT_CONNECTION = "fs_default"
# How many found files are checked before yielding to the loop.
_SLICE = 1000


class FileSensor(SharedSensor):
    """Waits for a file, a glob's match or a folder with a file in it, and returns the path.

    It counts once it has been seen unchanged for `settle` seconds, has no known writer, and its `marker` exists.

    - `filepath`: `**` needs `recursive`, and wildcards pass over hidden names. Its folders need not exist yet. Of
      several matches, the first by name is returned.
    - `fs_conn_id`: a relative path is under this connection's extra `path`. With no `fs_default`, it is under the
      working folder, or under `/` in an Airflow file.
    - `marker`: a file such as "_SUCCESS" beside the match, or inside it for a folder, or "{name}.done".

    All waits under one folder share a listing, and on Linux a kernel watch, which also tells when a writer has closed
    the file. On network mounts and below a wildcard folder there is only polling, so only `settle` and `marker` guard
    against half an upload. A folder settles as a whole, so for a busy one use `folder/*`.
    """

    template_fields = ("filepath", "marker")
    xcom_from_outside = True
    returns_nothing_in_airflow = True
    ui_color = "#91818a"
    settle: float = 2

    def __init__(
        self,
        *,
        filepath: Any,
        fs_conn_id: str = DEFAULT_CONNECTION,
        recursive: bool = False,
        settle: timedelta | float = 2,
        marker: str | None = None,
        start_from_trigger: bool = False,
        trigger_kwargs: dict[str, Any] | None = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.filepath = os.fspath(filepath) if isinstance(filepath, os.PathLike) else filepath
        self.fs_conn_id = fs_conn_id
        self.recursive = recursive
        self.settle = self.seconds("settle", settle)
        self.marker = marker

    @property
    def path(self) -> str:
        path = os.fspath(self.filepath) if isinstance(self.filepath, os.PathLike) else self.filepath
        if not isinstance(path, str) or not path or "\0" in path:
            raise AirflowFailException(f"filepath is {path!r}, which is not a path. Check its template.")
        if os.path.isabs(path):
            return path
        if self.fs_conn_id == DEFAULT_CONNECTION:
            connection = find_connection(self.fs_conn_id)
        else:
            connection = get_connection(self.fs_conn_id)
        root = self.dag.dialect.file_sensor_root if connection is None else connection.extra_dejson.get("path", "")
        return os.path.join(root, path)

    def watch(self, context: Any) -> Watch:
        if self.marker is not None and (not isinstance(self.marker, str) or not self.marker or "\0" in self.marker):
            raise AirflowFailException(f"marker is {self.marker!r}. Give a name such as '_SUCCESS' or '{NAME}.done'.")
        return watch_path(self.path, self.settle, self.marker, self.recursive)


def watch_path(path: str, settle: float, marker: str | None = None, recursive: bool = False) -> Watch:
    folder, key = os.path.split(absolute(path))
    while is_pattern(folder):
        folder, parent = os.path.split(folder)
        key = os.path.join(parent, key)
    return Watch(FolderCheck(folder, settle, marker, recursive), key)


@dataclass(slots=True, unsafe_hash=True)
class FolderCheck(Check):
    """All the waits under one folder. A key is a path or a pattern relative to it."""

    kind = "file"
    batch_size = 1_000_000
    concurrency = 2
    min_gap = 0
    leeway = 0.04
    absent = NotYet("no such file")

    folder: str
    settle: float
    marker: str | None
    recursive: bool
    _seen: dict[str, dict[str, tuple[Hashable, float]]] = field(default_factory=dict, compare=False, repr=False)
    # The keys that had no entry while the folder bore this stamp. A dict is smaller than a set.
    _missing: tuple[Hashable, dict[str, None]] | None = field(default=None, compare=False, repr=False)
    _hints: "Hints | None" = field(default=None, compare=False, repr=False)

    @property
    def lane(self) -> Hashable:
        # A mount that hangs holds up only the folders near it.
        return "file", *self.folder.split(os.sep, 3)[:3]

    def describe(self, key: str) -> str:
        return f"file {os.path.join(self.folder, key)}"

    def subscribe(self, host: Host, nudge: Nudge) -> Callable[[], None]:
        self._hints = Hints(self, host.service(Notifications), nudge)
        return self._hints.detach

    def joined(self, key: str) -> None:
        if self._hints is not None and is_pattern(key):
            self._hints.patterns.add(key)

    def left(self, key: str) -> None:
        self._seen.pop(key, None)
        if self._missing is not None:
            self._missing[1].pop(key, None)
        if self._hints is not None and is_pattern(key):
            self._hints.patterns.discard(key)

    async def ask(self, host: Host, keys: Sequence[str]) -> dict[str, str | NotYet]:
        hints = self._hints
        while True:
            began = host.now()
            nearest, stamp, found, missing = await host.to_thread(self._look, keys)
            self._remember(stamp, missing)
            # What arrived between the look and a new kernel watch would be missed, so look again.
            if hints is None or not hints.follow(nearest):
                break
        if hints is not None and found:
            hints.notifications.drain()
        if self._seen:
            for key in self._seen.keys() & (set(keys) - found.keys()):
                del self._seen[key]
        answers, now = {}, host.now()
        for count, (key, matches) in enumerate(found.items(), 1):
            answers[key] = self._verdict(key, matches, began, now)
            if count % _SLICE == 0:
                await asyncio.sleep(0)
        return answers

    def _look(self, keys: Sequence[str]) -> tuple[Place, Hashable, dict[str, Matches | str], list[str]]:
        nearest, stamp = locate(self.folder)
        if (known := self._missing) is not None and known[0] == stamp:
            keys = list(filterfalse(known[1].__contains__, keys))
        found, missing = look(self.folder, keys, self.marker, self.recursive) if keys else ({}, [])
        if missing and stamp is not None and locate(self.folder)[1] != stamp:
            # The path may have led to another folder during the look.
            stamp = None
        return nearest, stamp, found, missing

    def _remember(self, stamp: Hashable, missing: list[str]) -> None:
        if stamp is None:
            self._missing = None
        elif self._missing is None or self._missing[0] != stamp:
            self._missing = stamp, dict.fromkeys(missing)
        elif missing:
            self._missing[1].update(dict.fromkeys(missing))

    def _verdict(self, key: str, matches: Matches | str, began: float, now: float) -> str | NotYet:
        before = self._seen.pop(key, {})
        if isinstance(matches, str):
            return NotYet(matches)
        seen = {}
        answer = None
        for path, version in matches.items():
            if self._hints is not None and self._hints.is_being_written(path):
                answer = NotYet(f"{path} is being written", now + self.settle if self.settle else None)
                continue
            known, since = before.get(path, (None, now))
            if not self.settle or (known == version and began >= since + self.settle):
                return path
            seen[path] = version, since if known == version else now
        if not seen:
            return self.absent if answer is None else answer
        self._seen[key] = seen
        first = min(seen, key=lambda path: seen[path][1])
        return NotYet(f"{first} is settling", seen[first][1] + self.settle)


class Hints:
    """Follows the folder, or its nearest ancestor while it does not exist, and nudges the keys that change."""

    def __init__(self, check: FolderCheck, notifications: Notifications, nudge: Nudge) -> None:
        self.check = check
        self.notifications = notifications
        self.nudge = nudge
        self.patterns = Patterns()
        self._following = ("", 0, 0)
        self._folder: Folder | None = None
        # In an ancestor, only the entry that leads to the folder matters.
        self._entry: str | None = None
        self._closed = False

    def follow(self, nearest: Place) -> bool:
        """Whether a new kernel watch has begun."""
        if self._closed or (nearest == self._following and self._folder is not None and self._folder.live):
            return False
        previous, left = self._folder, self._entry
        self._following = nearest
        self._entry = self.check.folder.removeprefix(nearest[0]).lstrip(os.sep).partition(os.sep)[0] or None
        self._folder = self.notifications.attach(nearest[0], self._entry, self)
        if previous is self._folder and left == self._entry:
            return False
        if previous is not None:
            self.notifications.detach(previous, left, self)
            self.nudge(None)
        return self._folder is not None

    def detach(self) -> None:
        self._closed = True
        if self._folder is not None:
            self.notifications.detach(self._folder, self._entry, self)

    def is_being_written(self, path: str) -> bool:
        parent, name = os.path.split(path)
        return self._folder is not None and parent == self._following[0] and name in self._folder.writers

    def changed(self, name: str | None) -> None:
        marker = self.check.marker
        if name is None or name == marker or self._entry is not None:
            self.nudge(None)
        else:
            self.nudge([name, *self.patterns.matching(name)])
            head, found, tail = (marker or "").partition(NAME)
            marked = name[len(head) : len(name) - len(tail)]
            if found and marked and name == head + marked + tail:
                self.nudge([marked, *self.patterns.matching(marked)])
