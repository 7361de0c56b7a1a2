"""`inlet_events[asset]`: all stored updates of an inlet. Older ones are read only if the answer needs them."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import count, takewhile
from math import inf
from typing import TYPE_CHECKING, Any

from aioflow.model.assets.asset import refs_in
from aioflow.model.assets.asset_events import INLET_HISTORY, AssetEvent, ByAsset
from aioflow.model.host import Host, dual
from aioflow.model.runtime.pending import Pending, force
from aioflow.model.schedules.timetable import seconds

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

Test = Callable[[AssetEvent], object]


@dataclass(frozen=True)
class _Older:
    """A cursor over the updates that have not been read yet."""

    host: Host
    key: str
    below: int = 2**62
    since: float = 0
    until: float = 1e12

    async def read(self) -> tuple[list[AssetEvent], "_Older | None"]:
        """One page, latest first, and the cursor for the next."""
        # A second wider, since stored times are finer than a datetime's.
        times = {"since": self.since - 1, "until": self.until + 1}
        records = await self.host.request("asset_events", key=self.key, limit=INLET_HISTORY, below=self.below, **times)
        rest = replace(self, below=records[-1]["id"]) if len(records) == INLET_HISTORY else None
        return list(map(AssetEvent.from_record, records)), rest


class InletEvents(Sequence[AssetEvent]):
    """Oldest first. The filters can be chained, and `limit` always applies last. Awaiting it reads all that match.

    The filters are `after`, `before`, `extra`, `partition_key`, `partition_key_regexp_pattern`, `ascending` and
    `limit`. The latest 1,000 updates are read before the task starts, so async code awaits it only for older ones.
    """

    def __init__(self, events: Iterable[AssetEvent], older: _Older | None = None) -> None:
        self._latest_first = list(events)[::-1]
        self._older = older
        self._tests: tuple[Test, ...] = ()
        self._ascending = True
        self._most: int | None = None

    def partition_key(self, key: str) -> "InletEvents":
        return self._where(lambda event: event.partition_key == key)

    def partition_key_regexp_pattern(self, pattern: str) -> "InletEvents":
        return self._where(lambda event: (key := event.partition_key) is not None and re.search(pattern, key))

    def after(self, after: datetime | str) -> "InletEvents":
        since = _instant(after)
        return self._where(lambda event: event.timestamp.timestamp() >= since, since=since)

    def before(self, before: datetime | str) -> "InletEvents":
        until = _instant(before)
        return self._where(lambda event: event.timestamp.timestamp() <= until, until=until)

    def extra(self, key: str, value: Any) -> "InletEvents":
        return self._where(lambda event: key in event.extra and event.extra[key] == value)

    def ascending(self, ascending: bool = True) -> "InletEvents":
        view = self._copy()
        view._ascending = ascending
        return view

    def limit(self, limit: int) -> "InletEvents":
        view = self._copy()
        view._most = limit
        return view

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            from_the_end = index.step is None and (index.start or 0) < 0 and (index.stop is None or index.stop < 0)
            if from_the_end and self._ends_with_latest:
                return self._latest(-index.start)[::-1][index]
            return list(self)[index]
        if index < 0 and self._ends_with_latest:
            return self._at(-index - 1)
        if index < 0:
            index += len(self)
        if not 0 <= index < self._room:
            raise IndexError("The inlet has no update at that index.")
        return self._at(self._count(inf) - 1 - index if self._ascending else index)

    def __len__(self) -> int:
        return int(min(self._count(self._room), self._room))

    def __bool__(self) -> bool:
        return self._room > 0 and self._count(1) > 0

    def __iter__(self) -> Iterator[AssetEvent]:
        return iter(self._latest(inf)[::-1][: self._most]) if self._ascending else self._going_back()

    def __reversed__(self) -> Iterator[AssetEvent]:
        return self._going_back() if self._ends_with_latest else reversed(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | InletEvents) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __await__(self) -> Generator[Any, None, "InletEvents"]:
        yield from self._read(inf if self._ascending else self._room).__await__()
        return self

    @property
    def _room(self) -> float:
        return inf if self._most is None else self._most

    @property
    def _ends_with_latest(self) -> bool:
        return self._ascending and self._most is None

    def _going_back(self) -> Iterator[AssetEvent]:
        return map(self._at, takewhile(lambda place: place < self._room and place < self._count(place + 1), count()))

    def _at(self, place: int) -> AssetEvent:
        if not 0 <= place < self._count(place + 1):
            raise IndexError("The inlet has no update at that index.")
        return self._latest_first[place]

    def _latest(self, wanted: float) -> list[AssetEvent]:
        return self._latest_first[: self._count(wanted)]

    def _count(self, wanted: float) -> int:
        """How many are known, after reading until that is at least `wanted` or there are no more."""
        if self._older is not None and len(self._latest_first) < wanted:
            name = f"What lies before the latest {INLET_HISTORY:,} updates in inlet_events[...]"
            force(Pending(name, self._older.host, partial(self._read, wanted)))
        return len(self._latest_first)

    async def _read(self, wanted: float) -> None:
        while (older := self._older) is not None and len(self._latest_first) < wanted:
            page, rest = await older.read()
            # Another reader may have taken this page meanwhile.
            if self._older is older:
                self._latest_first += [event for event in page if all(test(event) for test in self._tests)]
                self._older = rest

    def _copy(self) -> "InletEvents":
        view = InletEvents(())
        vars(view).update(vars(self), _latest_first=list(self._latest_first))
        return view

    def _where(self, test: Test, since: float = -inf, until: float = inf) -> "InletEvents":
        view = self._copy()
        view._latest_first, view._tests = list(filter(test, self._latest_first)), (*self._tests, test)
        if (older := self._older) is not None:
            view._older = replace(older, since=max(since, older.since), until=min(until, older.until))
        return view


def _instant(moment: datetime | str) -> float:
    return seconds(datetime.fromisoformat(moment) if isinstance(moment, str) else moment)


@dual
async def load_inlets(ti: "TaskInstance") -> None:
    entries = {}
    for ref in refs_in(ti.task.inlets):
        page, older = await _Older(ti.host, ref.key).read()
        entries[ref] = InletEvents(reversed(page), older)
    ti.context["inlet_events"] = ByAsset(entries, "inlets")
