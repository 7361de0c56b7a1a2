"""The interface of a schedule, in two forms: Airflow's for users' classes, and plain numbers for the engine."""

import time
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from aioflow.exceptions import DagDefinitionError

if TYPE_CHECKING:
    from aioflow.model.assets import AssetCondition


class DataInterval(NamedTuple):
    start: datetime
    end: datetime

    @classmethod
    def exact(cls, at: datetime) -> "DataInterval":
        return cls(at, at)


class TimeRestriction(NamedTuple):
    """The bounds of a run's logical date, both inclusive."""

    earliest: datetime | None
    latest: datetime | None
    catchup: bool


class DagRunInfo(NamedTuple):
    run_after: datetime
    data_interval: DataInterval

    @classmethod
    def exact(cls, at: datetime) -> "DagRunInfo":
        return cls(at, DataInterval(at, at))

    @classmethod
    def interval(cls, start: datetime, end: datetime) -> "DagRunInfo":
        return cls(end, DataInterval(start, end))

    @property
    def logical_date(self) -> datetime:
        return self.data_interval.start


class Slot(NamedTuple):
    """One run of a schedule, in seconds since the epoch. `start` is its logical date."""

    start: float
    end: float
    run_after: float

    def info(self) -> DagRunInfo:
        return DagRunInfo(_date(self.run_after), DataInterval(_date(self.start), _date(self.end)))


class Bounds(NamedTuple):
    earliest: float | None
    latest: float | None
    catchup: bool


_now: ContextVar[float | None] = ContextVar("aioflow_timetable_now", default=None)


class Timetable:
    """Subclass this, and write `next_dagrun_info` and `infer_manual_data_interval`, for a schedule of your own."""

    description = ""
    periodic = True
    can_be_scheduled = True
    active_runs_limit: int | None = None
    asset_condition: "AssetCondition | None" = None

    @property
    def summary(self) -> str:
        return type(self).__name__

    def validate(self) -> None:
        """Raise if the timetable's settings are wrong."""

    def serialize(self) -> dict[str, Any]:
        """Airflow stores a timetable this way. aioflow uses the object itself."""
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls()

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        raise NotImplementedError(f"{type(self).__name__} must define next_dagrun_info.")

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        return DataInterval(run_after, run_after)

    def next_slot(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        earliest, latest = (None if moment is None else _date(moment) for moment in bounds[:2])
        # A subclass of a built-in timetable reaches the engine's clock through super().
        token = _now.set(now)
        try:
            info = self.next_dagrun_info(
                last_automated_data_interval=last.info().data_interval if last else None,
                restriction=TimeRestriction(earliest, latest, bounds.catchup),
            )
        finally:
            _now.reset(token)
        if info is None:
            return None
        if not isinstance(info, DagRunInfo):
            raise DagDefinitionError(
                f"{type(self).__name__}.next_dagrun_info returned {info!r}. Return a DagRunInfo, or None."
            )
        return Slot(seconds(info.data_interval.start), seconds(info.data_interval.end), seconds(info.run_after))

    def align(self, moment: float, known: Slot) -> float:
        """Where to begin, at or after `moment`, to stay in step with a known run. Only fixed steps need this."""
        return moment

    def manual_span(self, moment: float) -> tuple[float, float]:
        start, end = self.infer_manual_data_interval(run_after=_date(moment))
        return seconds(start), seconds(end)


class NumericTimetable(Timetable):
    """The base of the built-in timetables. They work on numbers, and make dates only for those who ask."""

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        return None

    def _manual(self, moment: float) -> tuple[float, float]:
        return moment, moment

    def next_slot(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        if type(self).next_dagrun_info is not NumericTimetable.next_dagrun_info:
            return super().next_slot(last, bounds, now)
        return self._next(last, bounds, now)

    def manual_span(self, moment: float) -> tuple[float, float]:
        if type(self).infer_manual_data_interval is not NumericTimetable.infer_manual_data_interval:
            return super().manual_span(moment)
        return self._manual(moment)

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        last = None
        if last_automated_data_interval is not None:
            start, end = map(seconds, last_automated_data_interval)
            last = Slot(start, end, end)
        earliest, latest = (None if moment is None else seconds(moment) for moment in restriction[:2])
        now = _now.get()
        slot = self._next(last, Bounds(earliest, latest, restriction.catchup), time.time() if now is None else now)
        return slot.info() if slot else None

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        return DataInterval(*map(_date, self._manual(seconds(run_after))))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.summary}>"


def seconds(moment: datetime) -> float:
    """A date without a zone is in UTC."""
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


def _date(moment: float) -> datetime:
    import pendulum

    return pendulum.from_timestamp(moment)
