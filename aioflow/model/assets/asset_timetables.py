"""The timetables whose runs wait for updates of assets."""

from datetime import datetime
from typing import Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.asset import as_condition
from aioflow.model.schedules.timetable import Bounds, NumericTimetable, Slot, Timetable
from aioflow.model.settings.configuration import conf


def batching(asked: bool | None, needed: bool) -> bool | None:
    """A timetable's `batch_asset_events`."""
    if not isinstance(asked, bool | None):
        raise DagDefinitionError(f"batch_asset_events is {asked!r}. Give True or False.")
    if needed and asked is False:
        raise DagDefinitionError(
            "A run of this timetable needs several updates, because of &, a list of assets or a RollupMapper, so "
            "batch_asset_events cannot be False. Leave it out."
        )
    if asked is None and (needed or conf.getboolean("scheduler", "batch_asset_events", False)):
        return True
    return asked


class AssetTriggeredTimetable(NumericTimetable):
    """Runs when the assets have been updated.

    With `batch_asset_events`, one run takes all the updates that wait, and otherwise each gets its own. Batching is the
    default except in Airflow 3 files, and a condition with `&` needs it. A batch of over 10,000 updates of an asset, or
    about 16 MB, is split over several runs.
    """

    periodic = False
    can_be_scheduled = False

    def __init__(self, assets: Any, *, batch_asset_events: bool | None = None) -> None:
        self.asset_condition = as_condition(assets)
        self.batch_asset_events = batching(batch_asset_events, self.asset_condition.requires_batching)
        self.description = f"When {self.asset_condition} has been updated"

    @property
    def summary(self) -> str:
        return f"Assets: {self.asset_condition}"


class AssetOrTimeSchedule(NumericTimetable):
    """Runs by a timetable, and also when the assets have been updated."""

    def __init__(
        self, *, timetable: Timetable, assets: Any = None, datasets: Any = None, batch_asset_events: bool | None = None
    ) -> None:
        if not isinstance(timetable, Timetable) or timetable.asset_condition is not None:
            raise DagDefinitionError(
                f"{type(self).__name__} got {timetable!r} as its timetable. "
                "Give one that goes by time, such as CronTriggerTimetable('0 1 * * *')."
            )
        self.timetable = timetable
        self.asset_condition = as_condition(datasets if assets is None else assets)
        self.batch_asset_events = batching(batch_asset_events, self.asset_condition.requires_batching)
        self.periodic = timetable.periodic
        self.can_be_scheduled = timetable.can_be_scheduled
        self.active_runs_limit = timetable.active_runs_limit
        self.partitioned, self.partitioned_at_runtime = timetable.partitioned, timetable.partitioned_at_runtime
        self.description = f"{timetable.description}, and when {self.asset_condition} has been updated"

    @property
    def summary(self) -> str:
        return f"{self.timetable.summary} or assets: {self.asset_condition}"

    def validate(self) -> None:
        self.timetable.validate()

    def align(self, moment: float, known: Slot) -> float:
        return self.timetable.align(moment, known)

    def earliest_for(self, logical_date: float) -> float:
        return self.timetable.earliest_for(logical_date)

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        return self.timetable.resolve_partition_date(partition_key)

    def localize_partition_datetime(self, dt: datetime) -> datetime:
        return self.timetable.localize_partition_datetime(dt)

    def _next(self, last: Slot | None, bounds: Bounds, now: float) -> Slot | None:
        return self.timetable.next_slot(last, bounds, now)

    def _manual(self, moment: float) -> tuple[float, float]:
        return self.timetable.manual_span(moment)


class AssetAndTimeSchedule(AssetOrTimeSchedule):
    """Runs by a timetable, but each run waits until the assets have been updated, and takes those updates."""

    asset_gated = True

    def __init__(self, *, timetable: Timetable, assets: Any) -> None:
        super().__init__(timetable=timetable, assets=assets, batch_asset_events=True)
        self.description = f"{timetable.description}, once {self.asset_condition} has been updated"

    @property
    def summary(self) -> str:
        return f"{self.timetable.summary} and assets: {self.asset_condition}"
