"""The interface of a schedule, in two forms: Airflow's for users' classes, and plain numbers for the engine."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.partition import Partition, checked_key
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts

if TYPE_CHECKING:
    from aioflow.model.assets.asset import AssetCondition


class DataInterval(NamedTuple):
    """The period that a run covers."""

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
    """One run of a timetable: when it is due, and what it covers."""

    run_after: datetime
    data_interval: DataInterval | None
    partition_date: datetime | None = None
    partition_key: str | None = None

    @classmethod
    def exact(cls, at: datetime) -> "DagRunInfo":
        return cls(at, DataInterval(at, at))

    @classmethod
    def interval(cls, start: datetime, end: datetime) -> "DagRunInfo":
        return cls(end, DataInterval(start, end))

    @property
    def logical_date(self) -> datetime:
        return self.data_interval.start if self.data_interval else self.partition_date or self.run_after


class Slot(NamedTuple):
    """One run of a schedule, in seconds since the epoch. `start` is its logical date."""

    start: float
    end: float
    run_after: float
    partition: Partition | None = None

    @classmethod
    def load(cls, stored: Sequence[Any]) -> "Slot":
        start, end, run_after, partition, *_ = *stored, None
        return cls(start, end, run_after, partition and Partition(*partition))

    @classmethod
    def of(cls, info: DagRunInfo) -> "Slot":
        start, end = info.data_interval or DataInterval.exact(info.logical_date)
        partition = None
        if info.partition_key is not None:
            date = None if info.partition_date is None else seconds(info.partition_date)
            partition = Partition(checked_key(info.partition_key), date)
        return cls(seconds(start), seconds(end), seconds(info.run_after), partition)

    @property
    def facts(self) -> RunFacts:
        """What its run carries besides the dates."""
        return NO_RUN_FACTS if self.partition is None else RunFacts(partition=self.partition)

    def info(self) -> DagRunInfo:
        key, date = self.partition[:2] if self.partition else (None, None)
        interval = DataInterval(_date(self.start), _date(self.end))
        return DagRunInfo(_date(self.run_after), interval, None if date is None else _date(date), key)


class Bounds(NamedTuple):
    earliest: float | None
    latest: float | None
    catchup: bool


_now: ContextVar[float | None] = ContextVar("aioflow_timetable_now", default=None)


class Timetable:
    """Subclass this, and write `next_dagrun_info` and `infer_manual_data_interval`, for a schedule of your own.

    It needs no plugin. The engine's loop waits for it, so it must be quick. Each run must have a later logical date
    than the one before. If it raises, only its DAG stops: `explain()` shows the error, and it is asked again a minute
    later. For runs with keys, set `partitioned = True` and write `next_dagrun_info_v2`.
    """

    description = ""
    periodic = True
    can_be_scheduled = True
    active_runs_limit: int | None = None
    asset_condition: "AssetCondition | None" = None
    asset_gated = False
    """Whether a run that is due also waits for `asset_condition`."""
    batch_asset_events: bool | None = None
    """Whether a run takes all the updates that wait, or only one. None leaves it to the DAG's dialect."""
    partitioned = False
    """Whether it gives each run a partition key."""
    partitioned_at_runtime = False
    """Whether triggers and tasks choose the keys."""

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
        """The run after the one with this interval, or None if there are no more."""
        raise NotImplementedError(f"{type(self).__name__} must define next_dagrun_info.")

    def next_dagrun_info_v2(
        self, *, last_dagrun_info: DagRunInfo | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        """Write this instead to see the whole of the run before, with its partition."""
        interval = last_dagrun_info.data_interval if last_dagrun_info else None
        return self.next_dagrun_info(last_automated_data_interval=interval, restriction=restriction)

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        """The date of a key that a trigger gives. Raises if the key does not fit."""
        if partition_key is None or self.partitioned_at_runtime:
            return None
        return self._decode_partition_date(partition_key)

    def _decode_partition_date(self, partition_key: str) -> datetime | None:
        return None

    def localize_partition_datetime(self, dt: datetime) -> datetime:
        """Place an end of a backfill's range that was given with no zone."""
        return dt

    def infer_manual_data_interval(self, *, run_after: datetime) -> DataInterval:
        """The interval of a run that is triggered at this time."""
        return DataInterval(run_after, run_after)

    def next_slot(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        earliest, latest = (None if moment is None else _date(moment) for moment in bounds[:2])
        # A subclass of a built-in timetable reaches the engine's clock through super().
        token = _now.set(now)
        try:
            info = self.next_dagrun_info_v2(
                last_dagrun_info=last.info() if last else None,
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
        return Slot.of(info)

    def align(self, moment: float, known: Slot) -> float:
        """Where to begin, at or after `moment`, to stay in step with a known run. Only fixed steps need this."""
        return moment

    def earliest_for(self, logical_date: float) -> float:
        """The `start_date` that lets in the runs from this logical date on."""
        return logical_date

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
        kind, base = type(self), NumericTimetable
        if (kind.next_dagrun_info, kind.next_dagrun_info_v2) != (base.next_dagrun_info, base.next_dagrun_info_v2):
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
