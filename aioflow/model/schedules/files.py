"""What the engine needs of a schedule that makes a run for each new file. `NewFiles` in the sensors is one."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from aioflow.model.schedules.timetables import NullTimetable

if TYPE_CHECKING:
    from aioflow.model.host import Host


class Arrival(NamedTuple):
    names: tuple[str, ...]
    """It has had its run if that is recorded under any of them."""
    version: str
    """Changes when the file is replaced."""
    path: str


class FileScan(Protocol):
    listings: int
    """How many times it has seen all the files."""

    @property
    def next_look(self) -> float: ...

    async def look(self) -> list[Arrival]:
        """The files that have finished arriving, and that it has not given before. One call at a time."""

    def present(self) -> Iterable[str]:
        """All the names of the files that it knows to be there."""

    def close(self) -> None: ...


class FileTimetable(NullTimetable):
    """Equal ones share a scan across a reload."""

    async def listing(self, host: "Host") -> list[tuple[Arrival, float]]:
        """Every file that is there now, with when it was last written. That is infinite if its source does not say."""
        raise NotImplementedError

    def scan(self, host: "Host", wake: Callable[[], None]) -> FileScan:
        """`wake` says that `next_look` has come forward."""
        raise NotImplementedError
