"""Triggers for `self.defer(...)`: a moment, a span of time and a file. And for asset watchers: a flag file."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from aioflow.exceptions import EngineStopped
from aioflow.model import arguments as check
from aioflow.model.host import Host, current_host
from aioflow.model.runtime.checks import SHORTEST_PAUSE, Watch, Watcher, shared_pace
from aioflow.model.runtime.triggers import (
    BaseTrigger,
    StartTriggerArgs,
    TaskDeferralError,
    TaskDeferralTimeout,
    TaskDeferred,
    TaskFailedEvent,
    TaskSkippedEvent,
    TaskSuccessEvent,
    TriggerEvent,
)
from aioflow.model.runtime.waits import Wait
from aioflow.model.watchers import BaseEventTrigger
from aioflow.sensors._folders import absolute
from aioflow.sensors.filesystem import FileSensor, FolderCheck, watch_path

__all__ = [
    "BaseEventTrigger",
    "BaseTrigger",
    "DateTimeTrigger",
    "DirectoryFileDeleteTrigger",
    "FileDeleteTrigger",
    "FileTrigger",
    "StartTriggerArgs",
    "TaskDeferralError",
    "TaskDeferralTimeout",
    "TaskDeferred",
    "TaskFailedEvent",
    "TaskSkippedEvent",
    "TaskSuccessEvent",
    "TimeDeltaTrigger",
    "TriggerEvent",
]


class DateTimeTrigger(BaseTrigger):
    """Fires at `moment`, which is also its payload."""

    def __init__(
        self, moment: datetime | None = None, *, target_time: Any = None, end_from_trigger: bool = False
    ) -> None:
        """`target_time` is another way to give the moment, which also takes text."""
        if moment is None and target_time is not None:
            moment = check.moment("target_time", target_time)
        if not isinstance(moment, datetime) or moment.tzinfo is None:
            raise ValueError(f"DateTimeTrigger got {moment!r}. Give a datetime with a time zone.")
        self.moment = moment.astimezone(UTC)
        self.end_from_trigger = end_from_trigger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.DateTimeTrigger", {"moment": self.moment, "end_from_trigger": self.end_from_trigger}

    def foreseen(self) -> tuple[float, TriggerEvent] | None:
        return (self.moment.timestamp(), self._event()) if type(self).run is DateTimeTrigger.run else None

    async def run(self) -> AsyncIterator[TriggerEvent]:
        host = trigger_host()
        await host.sleep(max(0, self.moment.timestamp() - host.now()))
        yield self._event()

    def _event(self) -> TriggerEvent:
        return TaskSuccessEvent() if self.end_from_trigger else TriggerEvent(self.moment)


class TimeDeltaTrigger(DateTimeTrigger):
    """Fires `delta` after it was made. A restart does not begin the span again."""

    def __init__(self, delta: timedelta | float, *, end_from_trigger: bool = False) -> None:
        host = current_host()
        now = datetime.now(UTC) if host is None else datetime.fromtimestamp(host.now(), UTC)
        span = timedelta(seconds=delta) if isinstance(delta, int | float) else delta
        super().__init__(now + span, end_from_trigger=end_from_trigger)


class FileTrigger(BaseTrigger):
    """Fires with `True` when `FileSensor` would succeed."""

    def __init__(
        self, filepath: str, recursive: bool = False, poke_interval: float = 5, settle: float = FileSensor.settle
    ) -> None:
        self.filepath = str(filepath)
        self.recursive = recursive
        self.poke_interval = poke_interval
        self.settle = settle

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("filepath", "recursive", "poke_interval", "settle")
        return f"{__name__}.FileTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await _until_found(watch_path(self.filepath, self.settle, recursive=self.recursive), self.poke_interval)
        yield TriggerEvent(True)


class FileDeleteTrigger(BaseEventTrigger):
    """Fires with `True` when a file of exactly this name appears, and deletes the file.

    The file is first renamed to `.aioflow-taken-*`, and deleted once its event is stored. So a crash can repeat an
    event, but loses none.
    """

    def __init__(self, filepath: str | os.PathLike[str], poke_interval: float = 5, *, queue: str | None = None) -> None:
        super().__init__(queue=queue)
        self.filepath = os.fspath(filepath)
        self.poke_interval = check.duration("poke_interval", poke_interval).total_seconds()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.FileDeleteTrigger", {"filepath": self.filepath, "poke_interval": self.poke_interval}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        host, path = trigger_host(), absolute(self.filepath)
        folder, name = os.path.split(path)
        # The file is first only moved aside, so that a crash before its event is stored loses nothing.
        taken = os.path.join(folder, f".aioflow-taken-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}")
        while not await host.to_thread(os.path.lexists, taken):
            await _until_found(Watch(FolderCheck(folder, 0, None, False), name), self.poke_interval)
            if not await host.to_thread(_move_aside, path, taken):
                # What was found is a folder, or has gone again.
                await host.sleep(max(self.poke_interval, SHORTEST_PAUSE))
        if self.task_instance is not None:
            # A deferred task's trigger never goes on from its event.
            await host.to_thread(_delete, taken)
        yield TriggerEvent(self._payload())
        await asyncio.shield(host.to_thread(_delete, taken))

    def _payload(self) -> Any:
        return True


class DirectoryFileDeleteTrigger(FileDeleteTrigger):
    """As `FileDeleteTrigger`, with the payload `{"filepath": ...}`."""

    def __init__(self, *, directory: str | os.PathLike[str], filename: str, poke_interval: float = 5) -> None:
        super().__init__(os.path.join(directory, filename), poke_interval)
        self.directory, self.filename = os.fspath(directory), filename

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("directory", "filename", "poke_interval")
        return f"{__name__}.DirectoryFileDeleteTrigger", {name: getattr(self, name) for name in names}

    def _payload(self) -> Any:
        return {"filepath": self.filepath}


async def _until_found(watch: Watch, poke_interval: float) -> None:
    holder = trigger_host().service(Watcher).holder
    if holder is None:
        raise EngineStopped("A file trigger runs only in the engine. Hand it to self.defer().")
    watch.pace = shared_pace(poke_interval)
    if answer := await holder.hold(Wait(watch.check.describe(watch.key), watch=watch)):
        answer.result()


def _move_aside(path: str, taken: str) -> bool:
    if os.path.isfile(path):
        with suppress(FileNotFoundError):
            os.rename(path, taken)
            return True
    return False


def _delete(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def trigger_host() -> Host:
    host = current_host()
    if host is None:
        raise EngineStopped("This trigger runs only in the engine. Hand it to self.defer().")
    return host
