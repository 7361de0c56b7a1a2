"""Cron expressions: checking them, and finding their ticks in a time zone.

croniter reads the fields and picks the days. Wall times become instants here, because croniter's own handling of
clock changes differs from Airflow's. A wall time is written as seconds since the epoch, as if its zone were UTC.
"""

import math
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple

from aioflow.exceptions import DagDefinitionError
from aioflow.model.support.names import nearest

PRESETS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@quarterly": "0 0 1 */3 *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

_DAY = 86400
_EPOCH = datetime(1970, 1, 1)
_LARGEST_CLOCK_CHANGE = 2 * 3600


class _Field(NamedTuple):
    name: str
    allowed: str
    size: int


_FIELDS = (
    _Field("minute", "0-59", 60),
    _Field("hour", "0-23", 24),
    _Field("day of month", "1-31, or L for the last", 31),
    _Field("month", "1-12 or jan-dec", 12),
    _Field("day of week", "0-7 or sun-sat, where 0 and 7 are Sunday, or L5 or 5#3 for the last or third Friday", 7),
    _Field("second", "0-59", 60),
)


class Cron:
    """The ticks of one expression in one zone, in seconds since the epoch."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        self.expression = " ".join(expression.split())
        self.zone = zone
        self._days, self._times, self._every_hour = _parse(self.expression)
        self._fixed_offset = zone.utcoffset(None)

    def after(self, moment: float) -> float:
        return self._nearest(math.floor(moment), 1)

    def before(self, moment: float) -> float:
        return self._nearest(math.ceil(moment), -1)

    def at_or_after(self, moment: float) -> float:
        return self._nearest(math.ceil(moment) - 1, 1)

    def at_or_before(self, moment: float) -> float:
        return self._nearest(math.floor(moment) + 1, -1)

    # Thousands of named schedules may share one, and all ask about the same second.
    @lru_cache(maxsize=256)  # noqa: B019
    def _nearest(self, moment: int, sign: int) -> float:
        # Near a clock change, wall times and instants are in different orders. So start on the safe side of the
        # change, and go on until a tick that the change does not touch.
        offsets = self._offset(moment - _LARGEST_CLOCK_CHANGE), self._offset(moment + _LARGEST_CLOCK_CHANGE)
        wall = moment + (min(offsets) if sign > 0 else max(offsets))
        found: list[int] = []
        while True:
            wall = self._step(wall, sign)
            instants, plain = self._instants(wall)
            beyond = [instant for instant in instants if (instant - moment) * sign > 0]
            found += beyond
            if plain and beyond and (sign > 0 or self._offset(beyond[0] - _LARGEST_CLOCK_CHANGE) == wall - beyond[0]):
                return float(min(found) if sign > 0 else max(found))

    def _step(self, wall: int, sign: int) -> int:
        day, second = divmod(wall, _DAY)
        at = bisect_right(self._times, second) if sign > 0 else bisect_left(self._times, second) - 1
        if 0 <= at < len(self._times) and _nearest_day(self._days, day - sign, sign) == day:
            return day * _DAY + self._times[at]
        return _nearest_day(self._days, day, sign) * _DAY + self._times[0 if sign > 0 else -1]

    def _offset(self, moment: int) -> int:
        offset = self._fixed_offset
        return _seconds(datetime.fromtimestamp(moment, self.zone).utcoffset() if offset is None else offset)

    def _instants(self, wall: int) -> tuple[Sequence[int], bool]:
        """When a wall time fires, and whether that wall time happens exactly once."""
        naive = _EPOCH + timedelta(seconds=wall)
        first = wall - _seconds(self.zone.utcoffset(naive))
        second = wall - _seconds(self.zone.utcoffset(naive.replace(fold=1)))
        if first == second:
            return (first,), True
        if self._every_hour:
            return ((first, second) if first < second else ()), False
        return (max(first, second),), False


def _seconds(offset: timedelta | None) -> int:
    return int(offset.total_seconds()) if offset else 0


@lru_cache(maxsize=4096)
def _nearest_day(days: str, day: int, sign: int) -> int:
    from croniter import croniter

    steps = croniter(f"0 0 {days}", datetime.fromtimestamp(day * _DAY, UTC))
    return int((steps.get_next(float) if sign > 0 else steps.get_prev(float)) // _DAY)


def _parse(expression: str) -> tuple[str, Sequence[int], bool]:
    """Give the three fields that pick days, the seconds of the day, and whether every hour is covered."""
    written = PRESETS.get(expression.lower(), expression).lower().split()
    if len(written) not in (5, 6):
        raise DagDefinitionError(f"The schedule {expression!r} is not a cron expression: {_advice(expression)}")
    # croniter reads 5-5 as a range that goes all the way round.
    fields = [re.sub(r"\b(\w+)-\1(/\d+)?(?=,|$)", r"\1", field) for field in written]
    for index, (field, kind) in enumerate(zip(fields, _FIELDS, strict=False)):
        if _values(index, field) is None:
            raise DagDefinitionError(
                f"The schedule {expression!r} has {written[index]!r} as its {kind.name}, which takes {kind.allowed}. "
                f"{_advice(expression) if '**' in field else 'Correct that field.'}"
            )
        if any(int(step) > kind.size for step in re.findall(r"/(\d+)", field)):
            warnings.warn(
                f"In the schedule {expression!r}, the step of {field!r} is longer than the {kind.name} field, "
                "so only the field's first value matches. For an even step, use a timedelta.",
                stacklevel=2,
            )
    days = " ".join(fields[2:5])
    if not _ever_matches(days):
        raise DagDefinitionError(
            f"The schedule {expression!r} names a date that never comes: day of month {written[2]} in month "
            f"{written[3]}, with day of week {written[4]}. Choose a day that exists, or L for a month's last day."
        )
    hours = _values(1, fields[1]) or ()
    seconds = _values(5, fields[5]) if len(fields) == 6 else (0,)
    return days, _times_of_day(hours, _values(0, fields[0]), seconds), len(hours) == 24


@lru_cache(maxsize=4096)
def _values(index: int, field: str) -> tuple[int, ...] | None:
    """The numbers that a field stands for, or None if it is not valid."""
    from croniter import croniter

    if re.match(r"[rh]($|[(/])", field):
        # A random or hashed value would move the schedule at each restart.
        return None
    alone = ["*"] * len(_FIELDS)
    alone[index] = field
    try:
        values = croniter.expand(" ".join(alone))[0][index]
    except ValueError:
        return None
    if "*" in values:
        return tuple(range(_FIELDS[index].size))
    return tuple(sorted(value for value in values if isinstance(value, int)))


@lru_cache(maxsize=4096)
def _ever_matches(days: str) -> bool:
    try:
        _nearest_day(days, 20_000, 1)
    except ValueError:
        return False
    return True


@lru_cache(maxsize=1024)
def _times_of_day(hours: Sequence[int], minutes: Sequence[int], seconds: Sequence[int]) -> Sequence[int]:
    return [hour * 3600 + minute * 60 + second for hour in hours for minute in minutes for second in seconds]


def _advice(expression: str) -> str:
    if expression.lower() == "none":
        return "did you mean `None`, without quotes?"
    names = [*PRESETS, "@once", "@continuous"]
    close = nearest("@" + expression.lstrip("@"), names)
    if close and close != expression.lower():
        return f"did you mean `{close}`?"
    spaced = re.sub(r"(?<=[\w*])(?=\*)|(?<=\*)(?=\w)", " ", expression).split()
    if len(spaced) == 5:
        return f"did you mean `{' '.join(spaced)}`?"
    return (
        "write five fields (minute, hour, day of month, month, day of week) and optionally a sixth for seconds, "
        f"or one of {', '.join(PRESETS)}."
    )
