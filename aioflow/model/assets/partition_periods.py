"""Mappers for keys that are times: to the enclosing period, or from a period to its parts."""

from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, ClassVar

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets import partition_windows as windows
from aioflow.model.assets.partition_mappers import PartitionMapper, WindowedMapper, expect, only_key, repeats_text
from aioflow.model.assets.partition_windows import Window
from aioflow.model.schedules.timetables import time_zone

KEY_FORMAT = "%Y-%m-%dT%H:%M:%S"


def in_zone(moment: datetime, zone: tzinfo) -> datetime:
    """An ambiguous wall time means its second occurrence, and a nonexistent one moves forward."""
    if moment.tzinfo is not None:
        return moment.astimezone(zone)
    later = max(moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    return later.astimezone(zone).replace(fold=1)


class _TemporalMapper(PartitionMapper):
    """Reads a key as a time, and names the period that it lies in."""

    expected_decoded_type: ClassVar[type] = datetime
    default_output_format: ClassVar[str]

    def __init__(
        self,
        *,
        timezone: str | tzinfo = UTC,
        input_format: str = KEY_FORMAT,
        output_format: str | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self._timezone = time_zone(timezone)
        self.input_format = input_format
        self.output_format = output_format or self.default_output_format

    def normalize(self, moment: datetime, /) -> datetime:
        raise NotImplementedError(f"{type(self).__name__} must define normalize.")

    def format(self, moment: datetime, /) -> str:
        return moment.strftime(self.output_format)

    def to_downstream(self, key: str) -> str:
        return self.format(self.normalize(in_zone(datetime.strptime(key, self.input_format), self._timezone)))

    def decode_downstream(self, downstream_key: str) -> datetime:
        return datetime.strptime(downstream_key, self.output_format)

    def encode_upstream(self, decoded: datetime, /) -> str:
        wall = decoded.astimezone(self._timezone).replace(tzinfo=None) if decoded.tzinfo else decoded
        return in_zone(wall, self._timezone).strftime(self.input_format)

    def to_partition_date(self, downstream_key: str) -> datetime:
        return in_zone(self.normalize(self.decode_downstream(downstream_key)), self._timezone)

    def _repeats_text(self) -> bool:
        return False


def _midnight(moment: datetime) -> datetime:
    return moment.replace(hour=0, minute=0, second=0, microsecond=0)


class StartOfHourMapper(_TemporalMapper):
    """Gives keys such as `2030-01-09T08`."""

    default_output_format = "%Y-%m-%dT%H"

    def normalize(self, moment: datetime, /) -> datetime:
        return moment.replace(minute=0, second=0, microsecond=0)


class StartOfDayMapper(_TemporalMapper):
    """Gives keys such as `2030-01-09`."""

    default_output_format = "%Y-%m-%d"

    def normalize(self, moment: datetime, /) -> datetime:
        return _midnight(moment)


class StartOfWeekMapper(_TemporalMapper):
    """Gives keys such as `2030-01-07 (W02)`. Weeks begin on Monday."""

    default_output_format = "%Y-%m-%d (W%V)"

    def normalize(self, moment: datetime, /) -> datetime:
        return _midnight(moment - timedelta(days=moment.weekday()))

    def decode_downstream(self, downstream_key: str) -> datetime:
        # strptime takes %V only with %G and a weekday. It ignores %U beside a whole date.
        readable = self.output_format.replace("%V", "%U")
        if "%G" in readable:
            return datetime.strptime(f"{downstream_key} 1", f"{self.output_format} %u")
        if "%d" not in readable:
            raise ValueError(f"The output_format {self.output_format!r} names no day. Give it %Y, %m and %d.")
        return datetime.strptime(downstream_key, readable)


class StartOfMonthMapper(_TemporalMapper):
    """Gives keys such as `2030-01`."""

    default_output_format = "%Y-%m"

    def normalize(self, moment: datetime, /) -> datetime:
        return _midnight(moment.replace(day=1))


class StartOfQuarterMapper(_TemporalMapper):
    """Gives keys such as `2030-Q1`. `{quarter}` in `output_format` is a number from 1 to 4."""

    default_output_format = "%Y-Q{quarter}"

    def normalize(self, moment: datetime, /) -> datetime:
        return _midnight(moment.replace(month=moment.month - (moment.month - 1) % 3, day=1))

    def format(self, moment: datetime, /) -> str:
        return moment.strftime(self._form((moment.month + 2) // 3))

    def decode_downstream(self, downstream_key: str) -> datetime:
        if "{quarter}" not in self.output_format:
            return super().decode_downstream(downstream_key)
        for quarter in range(1, 5):
            try:
                return datetime.strptime(downstream_key, self._form(quarter)).replace(month=quarter * 3 - 2)
            except ValueError:
                continue
        raise ValueError(f"{downstream_key!r} does not have the form {self.output_format!r}.")

    def _form(self, quarter: int) -> str:
        return self.output_format.replace("{quarter}", str(quarter))


class StartOfYearMapper(_TemporalMapper):
    """Gives keys such as `2030`."""

    default_output_format = "%Y"

    def normalize(self, moment: datetime, /) -> datetime:
        return _midnight(moment.replace(month=1, day=1))


_NAMES_MEMBERS: dict[type[Window], type[_TemporalMapper]] = {
    windows.DayWindow: StartOfHourMapper,
    windows.WeekWindow: StartOfDayMapper,
    windows.MonthWindow: StartOfDayMapper,
    windows.QuarterWindow: StartOfMonthMapper,
    windows.YearWindow: StartOfMonthMapper,
}


class FanOutMapper(WindowedMapper):
    """One key feeds a run for each member of its window. `downstream_mapper` names those."""

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: Window,
        downstream_mapper: PartitionMapper | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(upstream_mapper, window, max_downstream_keys)
        if downstream_mapper is None:
            if type(window) not in _NAMES_MEMBERS:
                raise DagDefinitionError(
                    f"FanOutMapper cannot tell how to name the members of a {type(window).__name__}. "
                    "Give it a downstream_mapper, such as IdentityMapper()."
                )
            downstream_mapper = _NAMES_MEMBERS[type(window)]()
        self.downstream_mapper = expect(PartitionMapper, downstream_mapper, "downstream_mapper")

    def to_downstream(self, key: str) -> list[str]:
        name = getattr(self.downstream_mapper, "format", _plain_name)
        return list(map(name, self._members(only_key(self.upstream_mapper, key))))

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.downstream_mapper.to_partition_date(downstream_key)

    def _repeats_text(self) -> bool:
        return type(self.window).__module__ != windows.__name__ and repeats_text(self.upstream_mapper)


def _plain_name(member: Any) -> str:
    return member.isoformat() if isinstance(member, datetime) else str(member)
