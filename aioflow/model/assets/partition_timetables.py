"""The timetables whose runs have partition keys."""

import warnings
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.asset import AssetCondition
from aioflow.model.assets.asset_timetables import AssetTriggeredTimetable, batching
from aioflow.model.assets.partition import Partition, checked_key
from aioflow.model.assets.partition_mappers import IdentityMapper, PartitionMapper, expect
from aioflow.model.assets.partition_periods import KEY_FORMAT, in_zone
from aioflow.model.schedules.timetable import Bounds, Slot, seconds
from aioflow.model.schedules.timetables import CronTriggerTimetable, NullTimetable

_LARGEST_OFFSET = 1000


class CronPartitionTimetable(CronTriggerTimetable):
    """Runs at each tick, for the partition that lies `run_offset` ticks from it. That is also the logical date.

    A key is the tick's wall time, by default as `2030-01-01T08:00:00`. When the clocks go back, two hourly runs have
    the same key, so stay in UTC if output is stored by key. A backfill takes a range of partition dates.
    """

    partitioned = True

    def __init__(
        self,
        cron: str,
        *,
        timezone: str | tzinfo = UTC,
        run_offset: int | None = None,
        run_immediately: bool | timedelta = False,
        key_format: str = KEY_FORMAT,
    ) -> None:
        super().__init__(cron, timezone=timezone, run_immediately=run_immediately)
        if run_offset is not None and (type(run_offset) is not int or abs(run_offset) > _LARGEST_OFFSET):
            raise DagDefinitionError(
                f"run_offset counts ticks, up to {_LARGEST_OFFSET:,} either way, and cannot be {run_offset!r}. "
                "For the partition of the tick before, write -1."
            )
        self.run_offset, self.key_format = run_offset or 0, key_format
        self._cron = self._crons[0]
        self._key(0)
        offset = f" at an offset of {self.run_offset:+}" if self.run_offset else ""
        self.description += f", for the partition {key_format}{offset}"

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        if last is not None:
            # Continue from the last partition, so that editing the offset repeats or skips none.
            tick = self._shifted(self._cron.at_or_before(last.start), -self.run_offset)
            last = Slot(tick, tick, tick)
        if (slot := super()._next(last, bounds, now)) is None:
            return None
        date = self._shifted(slot.run_after, self.run_offset)
        return Slot(date, date, slot.run_after, Partition(self._key(date), date))

    def earliest_for(self, logical_date: float) -> float:
        return self._shifted(self._cron.at_or_after(logical_date), -self.run_offset)

    def localize_partition_datetime(self, dt: datetime) -> datetime:
        return in_zone(dt.replace(tzinfo=None), self._cron.zone)

    def _decode_partition_date(self, partition_key: str) -> datetime:
        return in_zone(datetime.strptime(partition_key, self.key_format), self._cron.zone)

    def _key(self, date: float) -> str:
        return checked_key(datetime.fromtimestamp(date, self._cron.zone).strftime(self.key_format))

    def _shifted(self, tick: float, ticks: int) -> float:
        for _ in range(abs(ticks)):
            tick = self._cron.after(tick) if ticks > 0 else self._cron.before(tick)
        return tick


class PartitionedAtRuntime(NullTimetable):
    """Runs when triggered. The trigger gives the key, or tasks name keys with `add_partitions`."""

    description = "Only when triggered, with partition keys chosen then"
    summary = "PartitionedAtRuntime"
    partitioned_at_runtime = True


class PartitionedAssetTimetable(AssetTriggeredTimetable):
    """Runs once for each partition whose assets have been updated.

    `partition_mapper_config` gives single assets their own mappers. Under `&` or a roll-up, updates wait on disk until
    their partition is complete, and a later update of a key replaces the earlier. An update whose key is missing or
    refused starts nothing, and `explain()` says so. When the mappers are edited, waiting keys that still fit are kept.

    An update that has a key does not count for a DAG that is scheduled on the whole asset.
    """

    partitioned = True

    def __init__(
        self,
        assets: Any,
        partition_mapper_config: Mapping[AssetCondition, PartitionMapper] | None = None,
        default_partition_mapper: PartitionMapper | None = None,
        *,
        batch_asset_events: bool | None = None,
    ) -> None:
        super().__init__(assets)
        assert self.asset_condition is not None
        default = IdentityMapper() if default_partition_mapper is None else default_partition_mapper
        self.default_partition_mapper = expect(PartitionMapper, default, "default_partition_mapper")
        self.partition_mapper_config = dict(partition_mapper_config or {})
        self._configured = self._index(self.asset_condition)
        self.mappers = {ref: self._mapper_of(ref.keys) for ref in self.asset_condition.leaves()}
        rolls_up = any(mapper.is_rollup for mapper in self.mappers.values())
        self.batch_asset_events = batching(batch_asset_events, rolls_up or self.asset_condition.requires_batching)
        self.description = f"For each partition in which {self.asset_condition} has been updated"

    @property
    def summary(self) -> str:
        return f"Partitions of assets: {self.asset_condition}"

    def get_partition_mapper(self, *, name: str = "", uri: str = "") -> PartitionMapper:
        return self._mapper_of([f"name {name}", f"uri {uri}"])

    def _decode_partition_date(self, partition_key: str) -> datetime | None:
        dates = instants(mapper.to_partition_date(partition_key) for mapper in self.mappers.values())
        return dates.pop() if len(dates) == 1 else None

    def _mapper_of(self, keys: Iterable[str]) -> PartitionMapper:
        return next((self._configured[key] for key in keys if key in self._configured), self.default_partition_mapper)

    def _index(self, condition: AssetCondition) -> dict[str, PartitionMapper]:
        awaited = {key for ref in condition.leaves() for key in ref.keys}
        index: dict[str, PartitionMapper] = {}
        for assets, mapper in self.partition_mapper_config.items():
            if not isinstance(assets, AssetCondition):
                raise DagDefinitionError(f"partition_mapper_config has the key {assets!r}. Its keys are assets.")
            for ref in assets.leaves():
                index |= dict.fromkeys(ref.keys, expect(PartitionMapper, mapper, f"The mapper of {ref}"))
                if awaited.isdisjoint(ref.keys):
                    warnings.warn(
                        f"partition_mapper_config has {ref!r}, which is not among `assets`, so its mapper has no "
                        "effect. Name the asset in the same way in both.",
                        stacklevel=3,
                    )
        return index


def instants(dates: Iterable[datetime | None]) -> set[datetime]:
    """The distinct moments. Those in a repeated hour compare as equal only in UTC."""
    return {datetime.fromtimestamp(seconds(date), UTC) for date in dates if date is not None}
