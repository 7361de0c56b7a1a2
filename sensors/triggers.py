"""Triggers for `self.defer(...)`: a moment, a span of time and a file."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any

from aioflow.exceptions import EngineStopped
from aioflow.model.checks import Watcher, shared_pace
from aioflow.model.host import Host, current_host
from aioflow.model.triggers import (
    BaseTrigger,
    TaskDeferralError,
    TaskDeferralTimeout,
    TaskDeferred,
    TaskFailedEvent,
    TaskSkippedEvent,
    TaskSuccessEvent,
    TriggerEvent,
)
from aioflow.model.waits import Wait
from aioflow.sensors.filesystem import FileSensor, watch_path

__all__ = [
    "BaseTrigger",
    "DateTimeTrigger",
    "FileTrigger",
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

    def __init__(self, moment: datetime, *, end_from_trigger: bool = False) -> None:
        if not isinstance(moment, datetime) or moment.tzinfo is None:
            raise ValueError(f"DateTimeTrigger got {moment!r}. Give a datetime with a time zone.")
        self.moment = moment.astimezone(UTC)
        self.end_from_trigger = end_from_trigger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.DateTimeTrigger", {"moment": self.moment, "end_from_trigger": self.end_from_trigger}

    def foreseen(self) -> tuple[float, TriggerEvent] | None:
        return (self.moment.timestamp(), self._event()) if type(self).run is DateTimeTrigger.run else None

    async def run(self) -> AsyncIterator[TriggerEvent]:
        host = _host()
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
        holder = _host().service(Watcher).holder
        if holder is None:
            raise EngineStopped("FileTrigger runs only in the engine. Hand it to self.defer().")
        watch = watch_path(self.filepath, self.settle, recursive=self.recursive)
        watch.pace = shared_pace(self.poke_interval)
        if answer := await holder.hold(Wait(self.filepath, watch=watch)):
            answer.result()
        yield TriggerEvent(True)


def _host() -> Host:
    host = current_host()
    if host is None:
        raise EngineStopped("This trigger runs only in the engine. Hand it to self.defer().")
    return host
