"""Waiting, in the middle of a run, for updates of an asset."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Unpack

from aioflow.exceptions import AirflowFailException, DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.assets.asset import AssetRef
from aioflow.model.assets.asset_events import AssetEvent
from aioflow.model.assets.inlet_events import InletEvents
from aioflow.model.host import overridable
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import NotYet
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.waits import Wait, asset_key
from aioflow.model.sensor import BaseSensor, PokeReturnValue

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

PAGE = 1000
MAX_MATCHES = 100_000
_SOURCE_FIELDS = ("source_dag_id", "source_run_id", "source_task_id", "source_map_index")


class AssetEventTimeBound(Protocol):
    def resolve(self, context: Any) -> datetime | str:
        """A moment, which must be the same each time that one run asks."""


class _RunTime:
    """One of the run's own times, moved by `offset`."""

    attribute: ClassVar[str]

    def __init__(self, *, offset: timedelta = timedelta(0)) -> None:
        self.offset = offset if isinstance(offset, timedelta) else timedelta(seconds=offset)

    def resolve(self, context: Any) -> datetime:
        moment: datetime = getattr(context["dag_run"], self.attribute)
        return moment + self.offset

    def __repr__(self) -> str:
        return f"{type(self).__name__}(offset={self.offset!r})"


class RunStart(_RunTime):
    attribute = "start_date"


class RunAfter(_RunTime):
    attribute = "run_after"


class LogicalDate(_RunTime):
    attribute = "logical_date"


class DataIntervalStart(_RunTime):
    attribute = "data_interval_start"


class DataIntervalEnd(_RunTime):
    attribute = "data_interval_end"


class AssetEventSensor(BaseSensor):
    """Waits until enough of an asset's updates pass its filters, and returns them as dicts.

    It needs at least one filter, and searches all the updates that pruning has kept. Over about 100,000 matches fail
    it, unless it has a `limit`. `process_result` turns the matches into the list that is counted, and `count_policy` is
    "minimum" or "exact". `aioflow.sensors.asset` has the bounds `RunStart`, `RunAfter`, `LogicalDate`,
    `DataIntervalStart` and `DataIntervalEnd`, which take `offset=`.
    """

    template_fields = ("partition_key", "partition_key_regexp_pattern", "extra", "after", "before")
    # The `extra` of an update may come from a watcher's message or from the REST API.
    xcom_from_outside = True
    _place = ""
    """Where the next look starts: a digest of the filters, and the id up to which no update matters to them."""

    def __init__(
        self,
        *,
        asset: AssetRef,
        after: Any = None,
        before: Any = None,
        ascending: bool = True,
        limit: int | None = None,
        partition_key: str | None = None,
        partition_key_regexp_pattern: str | None = None,
        extra: Mapping[str, Any] | None = None,
        expected_count: int = 1,
        count_policy: str = "minimum",
        process_result: Callable[[list[AssetEvent]], Any] | None = None,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        """`after` and `before` are inclusive. Each is a moment, a bound such as `RunStart()`, or a function."""
        super().__init__(**kwargs)
        if not isinstance(asset, AssetRef):
            raise self.refusal(f"has asset={asset!r}. Give one Asset, AssetAlias or Asset.ref(...).")
        if not extra and all(each is None for each in (after, before, partition_key, partition_key_regexp_pattern)):
            raise self.refusal("has no filter, so any old update would do. Give after=RunStart(), for example.")
        if count_policy not in ("minimum", "exact"):
            raise self.refusal(f"has count_policy={count_policy!r}. Use 'minimum' or 'exact'.")
        self.asset, self.after, self.before, self.ascending = asset, after, before, ascending
        self.partition_key, self.partition_key_regexp_pattern = partition_key, partition_key_regexp_pattern
        self.extra, self.count_policy = extra, count_policy
        self.limit = check.optional(check.whole(1))("limit", limit)
        self.expected_count = check.whole(0)("expected_count", expected_count)
        self.process_result = check.optional(check.function)("process_result", process_result)
        needed = self.expected_count + (count_policy == "exact")
        if process_result is None and needed > min(self.limit or MAX_MATCHES, MAX_MATCHES):
            raise self.refusal(
                f"must see {needed:,} updates to judge its count, but it has limit={limit}, and takes no more than "
                f"{MAX_MATCHES:,}. Raise the limit, or expect fewer."
            )

    @overridable
    async def poke(self, context: Any) -> Any:
        ti = context["ti"]
        found = await self._search(ti, *await call(ti, self._bounds, context))
        if self.process_result is not None:
            found = await call(ti, self.process_result, found)
        if len(found) == self.expected_count or (len(found) > self.expected_count and self.count_policy == "minimum"):
            return PokeReturnValue(True, [_as_dict(each) if isinstance(each, AssetEvent) else each for each in found])
        return NotYet(f"{len(found)} of {self.expected_count} updates")

    def plan_wait(self, wait: Wait, context: Any) -> None:
        wait.kind, wait.what, wait.key = "asset", f"updates of {self.asset}", asset_key(self.asset.key)
        wait.data = self._place
        # A function may return another bound even with no new update.
        if self.process_result is None:
            wait.due = None

    async def _search(self, ti: "TaskInstance", after: datetime | None, before: datetime | None) -> list[AssetEvent]:
        """Read back from the latest update to where the look before found nothing more."""
        filters = [getattr(self, name) for name in ("partition_key", "partition_key_regexp_pattern", "extra", "limit")]
        digest = hashlib.sha256(repr((self.asset.key, after, before, self.ascending, filters)).encode()).hexdigest()
        judged_by, _, place = (self._place or (ti.wait.data if ti.wait else "")).partition(" ")
        passed = int(place) if judged_by == digest else 0
        which: dict[str, Any] = {"key": self.asset.key, "limit": PAGE, "above": passed}
        # A second wider, since stored times are finer than a datetime's.
        which |= {"since": after.timestamp() - 1} if after else {}
        which |= {"until": before.timestamp() + 1} if before else {}
        found: deque[AssetEvent] = deque(maxlen=self.limit if self.ascending else None)
        while page := await ti.host.request("asset_events", **which):
            passed, which["below"] = max(passed, page[0]["id"]), page[-1]["id"]
            found += await call(ti, self._matching, page, after, before)
            if len(page) < PAGE or (not self.ascending and len(found) >= (self.limit or inf)):
                break
            if len(found) > MAX_MATCHES:
                raise AirflowFailException(f"Over {MAX_MATCHES:,} updates match. Narrow the filters, or give a limit.")
        latest_first = list(found)[: self.limit]
        self._place = f"{digest} {latest_first[-1].id - 1 if found else passed}"
        return latest_first[::-1] if self.ascending else latest_first

    def _bounds(self, context: Any) -> tuple[datetime | None, datetime | None]:
        try:
            re.compile(self.partition_key_regexp_pattern or "")
            return self._bound("after", context), self._bound("before", context)
        except (DagDefinitionError, re.error) as error:
            raise AirflowFailException(f"A filter of the sensor is not valid: {error}") from None

    def _matching(
        self, page: list[dict[str, Any]], after: datetime | None, before: datetime | None
    ) -> list[AssetEvent]:
        events = InletEvents(map(AssetEvent.from_record, page))
        if after is not None:
            events = events.after(after)
        if before is not None:
            events = events.before(before)
        if self.partition_key_regexp_pattern is not None:
            events = events.partition_key_regexp_pattern(self.partition_key_regexp_pattern)
        if self.partition_key is not None:
            events = events.partition_key(str(self.partition_key))
        wanted = (self.extra or {}).items()
        return [event for event in events if all(_has(event.extra, key, value) for key, value in wanted)]

    def _bound(self, name: str, context: Any) -> datetime | None:
        bound = getattr(self, name)
        if hasattr(bound, "resolve"):
            bound = bound.resolve(context)
        elif callable(bound):
            bound = bound(context=context, jinja_env=self.get_template_env())
        return None if bound is None else check.moment(name, bound)


def _as_dict(event: AssetEvent) -> dict[str, Any]:
    asset = event.asset
    return {
        "id": event.id,
        "timestamp": event.timestamp.isoformat(),
        "extra": event.extra,
        "asset": {"name": asset.name, "uri": asset.uri, "group": asset.group, "extra": asset.extra},
        "partition_key": event.partition_key,
        **{name: getattr(event, name) for name in _SOURCE_FIELDS},
    }


def _has(extra: dict[str, Any], key: str, wanted: Any) -> bool:
    """A template gives text, so a number or a boolean also matches the text that a template makes of it."""
    return key in extra and (
        extra[key] == wanted or (isinstance(extra[key], int | float) and str(extra[key]) == wanted)
    )
