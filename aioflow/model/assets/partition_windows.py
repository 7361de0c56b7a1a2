"""Windows say which keys make up a partition, and wait policies how many of them are enough."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, ClassVar, Self

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.partition import checked_key


class Window:
    """Subclass this, and write `to_upstream`, for a window of your own.

    With `direction="backward"` a period ends at the key. To pair a subclass with a `StartOf` mapper, set
    `expected_decoded_type = datetime`.
    """

    class Direction(StrEnum):
        FORWARD = "forward"
        """The period that begins at the key."""
        BACKWARD = "backward"
        """The period that ends at the key, which is included."""

    expected_decoded_type: ClassVar[type] = str
    direction = Direction.FORWARD

    def __init__(self, *, direction: Direction | str = Direction.FORWARD) -> None:
        if direction not in tuple(self.Direction):
            raise DagDefinitionError(f"A window's direction is 'forward' or 'backward', not {direction!r}.")
        self.direction = self.Direction(direction)

    def to_upstream(self, decoded_downstream: Any, /) -> Iterable[Any]:
        """The members of one partition, given what its mapper's `decode_downstream` made of its key."""
        raise NotImplementedError(f"{type(self).__name__} must define to_upstream.")

    def serialize(self) -> dict[str, Any]:
        """Airflow stores a window this way. aioflow uses the object itself."""
        return {"direction": self.direction.value}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class _CalendarWindow(Window):
    """Counts on the wall clock. The mapper then places each member in its time zone."""

    expected_decoded_type: ClassVar[type] = datetime
    _step: ClassVar[timedelta]
    _count: ClassVar[int]

    def to_upstream(self, period_start: datetime) -> Iterable[datetime]:
        count = self._size(period_start)
        first = 0 if self.direction is self.Direction.FORWARD else 1 - count
        return [self._moved(period_start, steps) for steps in range(first, first + count)]

    def _size(self, start: datetime) -> int:
        return self._count

    def _moved(self, start: datetime, steps: int) -> datetime:
        return start + steps * self._step

    def _months_from(self, start: datetime, steps: int) -> datetime:
        if start.day != 1:
            raise ValueError(
                f"{type(self).__name__} begins on the first of a month, not on {start:%Y-%m-%d}. "
                "Pair it with the mapper of a month, a quarter or a year."
            )
        year, month = divmod(start.year * 12 + start.month - 1 + steps, 12)
        return start.replace(year=year, month=month + 1)


class HourWindow(_CalendarWindow):
    """The minutes of an hour."""

    _step, _count = timedelta(minutes=1), 60


class DayWindow(_CalendarWindow):
    """The hours of a day."""

    _step, _count = timedelta(hours=1), 24


class WeekWindow(_CalendarWindow):
    """The days of a week."""

    _step, _count = timedelta(days=1), 7


class MonthWindow(_CalendarWindow):
    """The days of a month."""

    _step = timedelta(days=1)

    def _size(self, start: datetime) -> int:
        return abs(self._months_from(start, 1 if self.direction is self.Direction.FORWARD else -1) - start).days


class QuarterWindow(_CalendarWindow):
    """The months of a quarter."""

    _count = 3
    _moved = _CalendarWindow._months_from


class YearWindow(_CalendarWindow):
    """The months of a year."""

    _count = 12
    _moved = _CalendarWindow._months_from


class SegmentWindow(Window):
    """A fixed set of keys, such as regions."""

    def __init__(self, segments: Iterable[str]) -> None:
        self.segments = frozenset(() if isinstance(segments, str) else map(checked_key, segments))
        if not self.segments:
            raise DagDefinitionError(f"SegmentWindow takes a list of one or more keys, not {segments!r}.")

    def to_upstream(self, decoded_downstream: Any) -> frozenset[str]:
        return self.segments


@dataclass(frozen=True)
class PartitionSatisfaction:
    """What a wait policy's `is_satisfied_by_keys` returns."""

    satisfied: bool
    unreachable: bool = False
    unreachable_reason: str | None = None


class WaitPolicy:
    """Subclass this, and write `is_satisfied` or `is_satisfied_by_keys`, for a policy of your own."""

    def is_satisfied(self, matched: int, expected: int) -> bool:
        """Whether to run, given how many of the window's keys have arrived."""
        raise NotImplementedError(f"{type(self).__name__} must define is_satisfied or is_satisfied_by_keys.")

    def is_unreachable(self, expected: int) -> bool:
        return False

    def is_satisfied_by_keys(self, *, matched: Set[str], expected: Set[str]) -> PartitionSatisfaction:
        """Whether to run, given which of the window's keys have arrived."""
        size = len(expected)
        if self.is_unreachable(size):
            return PartitionSatisfaction(False, True, f"{self!r} can never be met by a window of {size} keys")
        return PartitionSatisfaction(self.is_satisfied(len(matched & expected), size))

    def fewest(self, expected: int) -> int:
        """With fewer keys than this it is not asked, so that a large window is not read for each key that comes."""
        return 1


@dataclass(frozen=True)
class WaitForAll(WaitPolicy):
    """Waits for every key of the window. This is the default."""

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched == expected

    def fewest(self, expected: int) -> int:
        return expected if type(self) is WaitForAll else 1


@dataclass(frozen=True)
class MinimumCount(WaitPolicy):
    """At least `n` keys. A negative `n` is how many may be missing."""

    n: int

    def __post_init__(self) -> None:
        if type(self.n) is not int or self.n == 0:
            raise DagDefinitionError(
                f"MinimumCount takes a whole number other than 0, not {self.n!r}. For every key, use WaitForAll()."
            )

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= self._needed(expected)

    def is_unreachable(self, expected: int) -> bool:
        return self.n > expected

    def fewest(self, expected: int) -> int:
        return self._needed(expected) if type(self) is MinimumCount and self.n <= expected else 1

    def _needed(self, expected: int) -> int:
        return self.n if self.n > 0 else expected + self.n
