"""Sensors that wait for a moment. Each is a stored time and no more, so its run can leave memory."""

from collections.abc import Iterable
from datetime import UTC, datetime, time, timedelta
from typing import Any

from aioflow.exceptions import AirflowFailException
from aioflow.model.host import overridable
from aioflow.model.runtime.checks import NotYet
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.waits import Wait
from aioflow.model.sensor import DEFAULT_TIMEOUT, BaseSensor, PokeReturnValue
from aioflow.operators.branch import WeekDay

_TOO_EARLY = NotYet("too early")


class _MomentSensor(BaseSensor):
    """The moment always arrives, so it has no timeout unless it is given one."""

    def __init__(
        self,
        *,
        timeout: timedelta | float | None = None,
        start_from_trigger: bool = False,
        end_from_trigger: bool = False,
        trigger_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # The trigger arguments spare Airflow a worker's start. No worker is started here, so they change nothing.
        super().__init__(timeout=timeout, **kwargs)

    def moment(self, context: Any) -> float:
        raise NotImplementedError

    def _awaited(self, context: Any) -> float:
        wait = instance_of(context, self).wait
        # A file that says `now() + delay` gives a later moment at each load, which would never come.
        if wait is not None and wait.kind == "time" and wait.due is not None and self.dag.dialect.tries_start_afresh:
            return float(wait.due)
        return self.moment(context)

    @overridable
    async def poke(self, context: Any) -> Any:
        ti, awaited = instance_of(context, self), self._awaited(context)
        if ti.host.now() < awaited:
            return _TOO_EARLY
        never_waited = self.deferrable and ti.wait is None and ti.started_at >= awaited
        if never_waited and isinstance(self, TimeDeltaSensor) and ti.task.dag.dialect.past_delay_stores_true:
            return PokeReturnValue(True, True)
        return True

    def plan_wait(self, wait: Wait, context: Any) -> None:
        wait.kind, wait.due = "time", self._awaited(context)
        wait.what = datetime.fromtimestamp(wait.due, UTC).isoformat()


class DateTimeSensor(_MomentSensor):
    """Waits until `target_time`: a datetime or ISO text. Without a zone it is in UTC."""

    template_fields = ("target_time",)

    def __init__(self, *, target_time: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(target_time, datetime | str) and not hasattr(target_time, "resolve_for"):
            raise self.refusal(
                f"has target_time={target_time!r}. Give a datetime, or text such as '2030-01-31T06:00Z'."
            )
        self.target_time = target_time.isoformat() if isinstance(target_time, datetime) else target_time

    def moment(self, context: Any) -> float:
        target = self.target_time
        try:
            moment = target if isinstance(target, datetime) else datetime.fromisoformat(target.strip())
        except (ValueError, AttributeError):
            raise AirflowFailException(
                f"target_time is {target!r}, which is not a time. Give ISO text such as '2030-01-31T06:00Z'."
            ) from None
        return (
            moment if moment.tzinfo else moment.replace(tzinfo=instance_of(context, self).task.dag.default_timezone)
        ).timestamp()


class TimeSensor(_MomentSensor):
    """Waits until a time of day in the DAG's zone, on the day when it starts waiting."""

    def __init__(self, *, target_time: time, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(target_time, time):
            raise self.refusal(f"has target_time={target_time!r}. Give a datetime.time, or use DateTimeSensor.")
        self.target_time = target_time

    def moment(self, context: Any) -> float:
        zone = self.target_time.tzinfo or self.dag.timezone
        day = datetime.fromtimestamp(_began(context), zone).date()
        return datetime.combine(day, self.target_time, zone).timestamp()


class TimeDeltaSensor(_MomentSensor):
    """Waits until `delta` after the end of the run's data interval."""

    template_fields = ("delta",)

    def __init__(self, *, delta: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.delta = timedelta(seconds=delta) if isinstance(delta, int | float) else delta

    def moment(self, context: Any) -> float:
        end = datetime.fromtimestamp(instance_of(context, self).run.interval_end, UTC)
        target: datetime = end + _duration("delta", self.delta, unit=1)
        return target.timestamp()


class WaitSensor(_MomentSensor):
    """Waits for `time_to_wait` from its own start. A bare number is minutes, as in Airflow."""

    template_fields = ("time_to_wait",)

    def __init__(self, *, time_to_wait: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time_to_wait = time_to_wait

    def moment(self, context: Any) -> float:
        target: datetime = datetime.fromtimestamp(0, UTC) + _duration("time_to_wait", self.time_to_wait, unit=60)
        return _began(context) + target.timestamp()


class DateTimeSensorAsync(DateTimeSensor):
    """`DateTimeSensor` that parks as `deferred`."""

    deferrable = True


class TimeSensorAsync(TimeSensor):
    """`TimeSensor` that parks as `deferred`."""

    deferrable = True


class TimeDeltaSensorAsync(TimeDeltaSensor):
    """`TimeDeltaSensor` that parks as `deferred`."""

    deferrable = True


class DayOfWeekSensor(_MomentSensor):
    """Waits until it is one of these days in UTC, or only looks at the logical date's day."""

    def __init__(
        self,
        *,
        week_day: str | WeekDay | Iterable[str | WeekDay],
        use_task_logical_date: bool = False,
        use_task_execution_day: bool = False,
        **kwargs: Any,
    ) -> None:
        by_logical_date = use_task_logical_date or use_task_execution_day
        if by_logical_date:
            # The awaited day may never come, so the usual timeout applies.
            kwargs.setdefault("timeout", DEFAULT_TIMEOUT)
        super().__init__(**kwargs)
        self.week_day = week_day
        self.use_task_logical_date = by_logical_date
        self._days = WeekDay.validate_week_day(week_day)
        if not self._days:
            raise self.refusal(f"has week_day={week_day!r}. Give a name such as 'Monday', a WeekDay, or a set of them.")

    def moment(self, context: Any) -> float:
        ti = instance_of(context, self)
        now: float = ti.host.now()
        if self.use_task_logical_date:
            matches = datetime.fromtimestamp(ti.run.logical_date, UTC).isoweekday() in self._days
            # The logical date never changes, so only the timeout can end this wait.
            return 0 if matches else datetime(9999, 1, 1, tzinfo=UTC).timestamp()
        today = datetime.fromtimestamp(now, UTC).isoweekday()
        return now - now % 86400 + 86400 * min((day - today) % 7 for day in self._days)


def _began(context: Any) -> float:
    ti = instance_of(context)
    began: float = ti.first_started_at or ti.started_at
    return began


def _duration(name: str, value: Any, unit: int) -> Any:
    if not isinstance(value, str | int | float):
        return value
    try:
        return timedelta(seconds=float(value) * unit)
    except (ValueError, OverflowError):
        raise AirflowFailException(f"{name} is {value!r}. Give a timedelta or a number.") from None
