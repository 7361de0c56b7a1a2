"""The built-in timetables that go by time."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from aioflow.exceptions import DagDefinitionError
from aioflow.model.schedules.cron import Cron
from aioflow.model.schedules.delta import Delta, Duration, period
from aioflow.model.schedules.timetable import Bounds, NumericTimetable, Slot, seconds


def time_zone(zone: str | tzinfo) -> tzinfo:
    # pendulum's and pytz's zones are replaced by name, since pytz's own answer wrongly about wall times.
    name = zone if isinstance(zone, str) else getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name is None and isinstance(zone, tzinfo):
        return zone
    if str(name).upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise DagDefinitionError(f"{zone!r} is not a time zone. Use a name such as 'Europe/Paris' or 'UTC'.") from None


def _within(bounds: Bounds, moment: float) -> bool:
    return bounds.latest is None or moment <= bounds.latest


class NullTimetable(NumericTimetable):
    """Runs only when triggered, as `schedule=None` does."""

    description = "Only when triggered"
    summary = "None"
    periodic = False
    can_be_scheduled = False


class OnceTimetable(NumericTimetable):
    """`@once`: one run, at `start_date`."""

    description = "Once"
    summary = "@once"
    periodic = False

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        at = now if bounds.earliest is None else bounds.earliest
        return Slot(at, at, at) if last is None and _within(bounds, at) else None


class ContinuousTimetable(NumericTimetable):
    """`@continuous`: one run at a time, back to back, and at most one a second."""

    description = "Whenever the run before has ended, at most once a second"
    summary = "@continuous"
    periodic = False
    active_runs_limit = 1

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        if last is None:
            start = now if bounds.earliest is None else bounds.earliest
            end = max(start, now)
        else:
            start = last.end if last.end > last.start else last.end + 1
            end = max(last.end + 1, now)
        return Slot(start, end, end) if _within(bounds, end) else None


class CronDataIntervalTimetable(NumericTimetable):
    """A run covers the time from one tick to the next, and starts when that has passed."""

    def __init__(self, cron: str, timezone: str | tzinfo = UTC) -> None:
        self._cron = Cron(cron, time_zone(timezone))
        self.description = f"At the end of each interval of {self.summary} in {self._cron.zone}"

    @property
    def summary(self) -> str:
        return self._cron.expression

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        cron = self._cron
        start = -math.inf
        if last is not None:
            start = cron.at_or_before(last.end)
            if start <= last.start:
                # The schedule was edited, and no logical date may come twice.
                start = cron.after(last.start)
        if not bounds.catchup or (last is None and bounds.earliest is None):
            start = max(start, self._manual(now)[0])
        if bounds.earliest is not None and start < bounds.earliest:
            start = cron.at_or_after(bounds.earliest)
        end = cron.after(start)
        return Slot(start, end, end) if _within(bounds, start) else None

    def _manual(self, moment: float) -> tuple[float, float]:
        end = self._cron.at_or_before(moment)
        return self._cron.before(end), end


class DeltaDataIntervalTimetable(NumericTimetable):
    """A run covers one step, and starts when that has passed.

    Steps count in UTC from `start_date`. Without catchup, fixed steps line up with the Unix epoch.
    """

    def __init__(self, delta: Duration) -> None:
        self._step = period(delta)
        self.description = f"At the end of each interval of {self.summary}"

    @property
    def summary(self) -> str:
        return str(self._step.given)

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        step = self._step
        start = bounds.earliest
        if last is not None:
            resume = last.end if last.end > last.start else step.after(last.end)
            start = resume if start is None else max(start, resume)
        if start is None or not bounds.catchup:
            if last is None and step.length is not None:
                latest_whole = step.before(step.last_step(0, now))
                start = latest_whole if start is None else max(start, latest_whole)
            else:
                start = step.before(now) if start is None else step.last_step(start, step.before(now))
        end = step.after(start)
        return Slot(start, end, end) if _within(bounds, start) else None

    def align(self, moment: float, known: Slot) -> float:
        return self._step.align(moment, known.end)

    def _manual(self, moment: float) -> tuple[float, float]:
        return self._step.before(moment), moment


class _TriggerTimetable(NumericTimetable):
    """A run starts at each tick, and covers the `interval` before it."""

    _interval: Delta

    def _tick(self, last: Slot | None, bounds: Bounds, now: float) -> float:
        raise NotImplementedError

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        if last is not None and self._interval.before(last.end) < last.start:
            # `interval` has grown, and no logical date may come twice.
            last = last._replace(end=self._interval.after(last.start))
        tick = self._tick(last, bounds, now)
        return Slot(self._interval.before(tick), tick, tick) if _within(bounds, tick) else None

    def _manual(self, moment: float) -> tuple[float, float]:
        return self._interval.before(moment), moment


class MultipleCronTriggerTimetable(_TriggerTimetable):
    """Runs at the ticks of several expressions, and once where they coincide."""

    def __init__(
        self,
        *crons: str,
        timezone: str | tzinfo = UTC,
        interval: Duration = 0,
        run_immediately: bool | timedelta = False,
    ) -> None:
        if not crons:
            raise DagDefinitionError("MultipleCronTriggerTimetable has no cron expression. Give it one or more.")
        self._crons = [Cron(cron, time_zone(timezone)) for cron in crons]
        self._interval = Delta(interval)
        self._run_immediately = run_immediately
        self.description = f"At each tick of {self.summary} in {self._crons[0].zone}"

    @property
    def summary(self) -> str:
        return ", ".join(cron.expression for cron in self._crons)

    def _tick(self, last: Slot | None, bounds: Bounds, now: float) -> float:
        tick = -math.inf if last is None else min(cron.after(last.end) for cron in self._crons)
        if last is None and bounds.earliest is None:
            return self._first_without_start_date(now)
        if not bounds.catchup:
            tick = max(tick, *(cron.at_or_before(now) for cron in self._crons))
        if bounds.earliest is not None and tick < bounds.earliest:
            tick = min(cron.at_or_after(bounds.earliest) for cron in self._crons)
        return tick

    def _first_without_start_date(self, now: float) -> float:
        passed = max(cron.at_or_before(now) for cron in self._crons)
        coming = min(cron.after(now) for cron in self._crons)
        if isinstance(self._run_immediately, timedelta):
            allowance = self._run_immediately.total_seconds()
        else:
            allowance = math.inf if self._run_immediately else max((coming - passed) / 10, 300)
        return passed if now - passed <= allowance else coming


class CronTriggerTimetable(MultipleCronTriggerTimetable):
    """Runs at each tick, as cron itself does."""

    def __init__(
        self,
        cron: str,
        *,
        timezone: str | tzinfo = UTC,
        interval: Duration = 0,
        run_immediately: bool | timedelta = False,
    ) -> None:
        super().__init__(cron, timezone=timezone, interval=interval, run_immediately=run_immediately)


class DeltaTriggerTimetable(_TriggerTimetable):
    """Runs once per step."""

    def __init__(self, delta: Duration, *, interval: Duration = 0) -> None:
        self._step = period(delta)
        self._interval = Delta(interval)
        self.description = f"Every {self.summary}"

    @property
    def summary(self) -> str:
        return str(self._step.given)

    def align(self, moment: float, known: Slot) -> float:
        return self._step.align(moment, known.end)

    def _tick(self, last: Slot | None, bounds: Bounds, now: float) -> float:
        if last is None:
            first = now if bounds.earliest is None else bounds.earliest
            return first if bounds.catchup else max(first, now)
        tick = self._step.after(last.end)
        if bounds.earliest is not None:
            tick = max(tick, bounds.earliest)
        return tick if bounds.catchup else self._step.last_step(tick, now)


class EventsTimetable(NumericTimetable):
    """Runs at the listed moments. With `restrict_to_events`, a manual run covers the latest one before it."""

    def __init__(
        self,
        event_dates: Iterable[datetime],
        restrict_to_events: bool = False,
        presorted: bool = False,
        description: str | None = None,
    ) -> None:
        self.event_dates = list(event_dates)
        for date in self.event_dates:
            if not isinstance(date, datetime):
                raise DagDefinitionError(f"EventsTimetable takes datetimes, but one of its dates is {date!r}.")
        self._moments = sorted(set(map(seconds, self.event_dates)))
        self.restrict_to_events = restrict_to_events
        self.description = description or f"{len(self._moments)} events"

    @property
    def summary(self) -> str:
        return self.description

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        at = max(
            0 if last is None else bisect_right(self._moments, last.end),
            0 if bounds.earliest is None else bisect_left(self._moments, bounds.earliest),
            0 if bounds.catchup else bisect_left(self._moments, now),
        )
        if at == len(self._moments) or not _within(bounds, moment := self._moments[at]):
            return None
        return Slot(moment, moment, moment)

    def _manual(self, moment: float) -> tuple[float, float]:
        if self.restrict_to_events and self._moments:
            moment = self._moments[max(0, bisect_right(self._moments, moment) - 1)]
        return moment, moment
