"""`NewFiles`: a schedule with one run for each file that has finished arriving."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from itertools import chain, takewhile
from math import inf
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from aioflow.exceptions import DagDefinitionError
from aioflow.model.host import Host
from aioflow.model.schedules.files import Arrival, FileScan, FileTimetable
from aioflow.secrets.masking import register_fields
from aioflow.sensors._file_sources import S3, WITH_LOGIN, LocalFiles, RemoteFiles, Versions, split_pattern
from aioflow.sensors._folders import locate
from aioflow.sensors._listing import Patterns
from aioflow.sensors._notifications import Notifications
from aioflow.sensors.filesystem import FolderCheck, Hints

# The least time between two looks, so that a burst of files shares them.
_GAP = 0.02
# How often a file that is open for writing is looked at, at most. Its close brings a look anyway.
_WRITER_GAP = 1.0
# The most files that one look judges, since it does so on the loop.
_SLICE = 2000


class NewFiles(FileTimetable):
    """One run for each file that matches a path, a glob or a URL, with the file's path in `params["path"]`.

    A file counts once it has been seen unchanged for `settle` seconds and has no known writer.

    `**` matches any depth, and wildcards pass over hidden names. A URL such as `s3://bucket/in/*.csv` needs the `paths`
    extra and fsspec's library for it. The time between listings is `poke_interval`, and grows to 1 ms for each local
    file and 10 ms for each remote one. On Linux, a file in a single local folder is noticed at once.

    A file is known by its path, size and time of modification. That record shares the run's commit, outlasts pruning,
    and ends when the file has been gone, or outside the pattern, for 30 days. Runs have the type `asset_triggered`, and
    are made only between the DAG's `start_date` and `end_date`.
    """

    description = "For each new file"

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        settle: timedelta | float = 2,
        poke_interval: timedelta | float = 10,
        conn_id: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`conn_id` gives the credentials of an S3, SFTP or FTP URL, and `options` go to fsspec."""
        text = os.fspath(pattern) if isinstance(pattern, os.PathLike) else pattern
        if not isinstance(text, str) or "\0" in text or "{{" in text or not split_pattern(text)[1]:
            raise DagDefinitionError(
                f"NewFiles takes a pattern of files, such as 'inbox/*.csv', with no template, not {pattern!r}."
            )
        self.pattern, self.conn_id, self.options = text, conn_id, dict(options or {})
        self.settle, self.poke_interval = _seconds("settle", settle, 0), _seconds("poke_interval", poke_interval, _GAP)
        self.is_url = "://" in text
        url = urlsplit(split_pattern(text)[0] if self.is_url else "")
        if self.is_url and (url.password or not (url.netloc or url.path) or "://" not in split_pattern(text)[0]):
            raise DagDefinitionError(
                "The URL of NewFiles needs a host or bucket with no wildcard, and cannot have a password, which every "
                "run would show. Give that by conn_id=."
            )
        if (conn_id and url.scheme not in (*S3, *WITH_LOGIN)) or (options and not self.is_url):
            raise DagDefinitionError(
                f"NewFiles({text!r}) has no use for that: conn_id= is for S3, SFTP and FTP, and options= for any URL."
            )
        register_fields(self.options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NewFiles) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.pattern)

    @property
    def summary(self) -> str:  # type: ignore[override]
        return f"NewFiles({self.pattern})"

    def scan(self, host: Host, wake: Callable[[], None]) -> FileScan:
        return _Scan(self, host, wake)

    async def listing(self, host: Host) -> list[tuple[Arrival, float]]:
        def read() -> list[tuple[Arrival, float]]:
            source = _source_of(self)
            return [
                (Arrival(_names(source, name), version, source.path(name)), source.written_at(version))
                for name, version in source.every().items()
            ]

        found: list[tuple[Arrival, float]] = await host.to_thread(read)
        return found


def _source_of(schedule: NewFiles) -> LocalFiles | RemoteFiles:
    parts = split_pattern(schedule.pattern)
    return RemoteFiles(*parts, schedule.conn_id, schedule.options) if schedule.is_url else LocalFiles(*parts)


def _names(source: LocalFiles | RemoteFiles, name: str) -> tuple[str, ...]:
    """The pattern's spelling outlasts a move of the program, and the full path a pattern that is respelt."""
    spelt, full = source.spelling + name, source.path(name)
    return (full,) if spelt == full else (spelt, full)


def _seconds(name: str, given: Any, least: float) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if type(seconds) not in (int, float) or not least <= seconds < inf:
        raise DagDefinitionError(f"NewFiles: {name} must be a timedelta or seconds, at least {least}, not {given!r}.")
    return float(seconds)


class _Settling(NamedTuple):
    version: str
    due: float


class _Scan:
    """Lists everything now and then. In between it looks only at the files that the kernel names, or that are due."""

    def __init__(self, schedule: NewFiles, host: Host, wake: Callable[[], None]) -> None:
        self._schedule = schedule
        self._host = host
        self._wake = wake
        pattern = split_pattern(schedule.pattern)[1]
        self._hints: Hints | None = None
        self._source = _source_of(schedule)
        if not schedule.is_url and "/" not in pattern and pattern != "**":
            self._patterns = Patterns([pattern])
            check = FolderCheck(self._source.folder, 0, None, False)
            self._hints = Hints(check, host.service(Notifications), self._hinted)
        self._given: Versions = {}
        self._settling: dict[str, _Settling] = {}
        """In the order in which they are due."""
        self._changed: set[str] = set()
        self._unjudged: list[tuple[str, str]] = []
        """What the last reading found that has not been given, the first name last."""
        self._read_from = self._read_until = self._next_listing = 0.0
        self.listings = 0

    @property
    def next_look(self) -> float:
        if self._unjudged:
            return 0
        due = 0 if self._changed else next((each.due for each in self._settling.values()), inf)
        # A URL has no cheaper look than a listing.
        gap = self._listing_gap() if self._schedule.is_url else 0
        return max(min(due, self._next_listing), self._read_until + max(gap, _GAP))

    async def look(self) -> list[Arrival]:
        if not self._unjudged:
            try:
                await self._read()
            except Exception:
                # Whatever it knew may be out of date by the time the files can be read again.
                self._settling.clear()
                self._changed.clear()
                self._next_listing = self._host.now() + self._schedule.poke_interval
                raise
            finally:
                self._read_until = self._host.now()
        if self._hints is not None:
            self._hints.notifications.drain()
        some = [self._unjudged.pop() for _ in range(min(len(self._unjudged), _SLICE))]
        return [
            Arrival(_names(self._source, name), version, self._source.path(name))
            for name, version in some
            if self._has_arrived(name, version)
        ]

    def present(self) -> Iterable[str]:
        names = list(chain(self._given, self._settling, (name for name, _ in self._unjudged)))
        return chain.from_iterable(_names(self._source, name) for name in names)

    def close(self) -> None:
        if self._hints is not None:
            self._hints.detach()

    def _hinted(self, names: Iterable[Any] | None) -> None:
        if names is None:
            self._next_listing = 0
        elif matching := [name for name in names if any(self._patterns.matching(name))]:
            self._changed.update(matching)
        else:
            return
        self._wake()

    def _listing_gap(self) -> float:
        return (len(self._given) + len(self._settling) + len(self._unjudged)) * self._source.seconds_per_file

    async def _read(self) -> None:
        host, source = self._host, self._source
        now = self._read_from = host.now()
        if now < self._next_listing and isinstance(source, LocalFiles):
            names, self._changed = self._changed, set()
            names.update(takewhile(lambda name: self._settling[name].due <= now, self._settling))
            self._unjudged = await host.to_thread(lambda: self._new_among(source.some(names), names))
            return
        if self._hints is not None:
            # The watch begins before the listing, so that nothing can arrive between them.
            self._hints.follow((await host.to_thread(locate, source.folder))[0])
        self._changed, self._next_listing = set(), inf
        self._unjudged = await host.to_thread(lambda: self._new_among(source.every(), [*self._given, *self._settling]))
        self.listings += 1
        if self._next_listing:
            self._next_listing = host.now() + max(self._schedule.poke_interval, self._listing_gap())

    def _new_among(self, found: Versions, sought: Iterable[str]) -> list[tuple[str, str]]:
        """Runs in the thread, since there may be very many. It also forgets those that have gone."""
        given = self._given
        for name in sought:
            if name not in found:
                given.pop(name, None)
                self._settling.pop(name, None)
            elif found[name] == given.get(name):
                self._settling.pop(name, None)
        return sorted(((name, version) for name, version in found.items() if given.get(name) != version), reverse=True)

    def _has_arrived(self, name: str, version: str) -> bool:
        settle, known = self._schedule.settle, self._settling.get(name)
        if self._hints is not None and self._hints.is_being_written(self._source.path(name)):
            # With no version, so that it settles from the close.
            version, settle = "", max(settle, _WRITER_GAP)
        elif name in self._changed:
            # It has changed since it was read, and so is read again.
            return False
        elif not settle or (known is not None and known.version == version and known.due <= self._read_from):
            self._settling.pop(name, None)
            self._given[name] = version
            return True
        if known is None or known.version != version or not version:
            self._settling.pop(name, None)
            self._settling[name] = _Settling(version, self._read_until + settle)
        return False
