"""Partitions of assets: the timetables, mappers, windows and wait policies.

A partition is a slice of an asset, such as an hour or a region, named by a key of up to 250 characters. A run's key
goes on the updates of its outlets. A task can name up to 100,000 others with
`outlet_events[asset].add_partitions(keys)`. Mappers, windows and policies run on the engine's loop, so keep them quick.

Unlike in Airflow, a partitioned run has a logical date: its partition's, or else the time at which it was made. To run
a partition again, clear its run or trigger its key.
"""

from aioflow.model.assets.partition_mappers import (
    AllowedKeyMapper,
    ChainMapper,
    FixedKeyMapper,
    IdentityMapper,
    PartitionMapper,
    ProductMapper,
    RollupMapper,
)
from aioflow.model.assets.partition_periods import (
    FanOutMapper,
    StartOfDayMapper,
    StartOfHourMapper,
    StartOfMonthMapper,
    StartOfQuarterMapper,
    StartOfWeekMapper,
    StartOfYearMapper,
)
from aioflow.model.assets.partition_timetables import (
    CronPartitionTimetable,
    PartitionedAssetTimetable,
    PartitionedAtRuntime,
)
from aioflow.model.assets.partition_windows import (
    DayWindow,
    HourWindow,
    MinimumCount,
    MonthWindow,
    PartitionSatisfaction,
    QuarterWindow,
    SegmentWindow,
    WaitForAll,
    WaitPolicy,
    WeekWindow,
    Window,
    YearWindow,
)

__all__ = [
    "AllowedKeyMapper",
    "ChainMapper",
    "CronPartitionTimetable",
    "DayWindow",
    "FanOutMapper",
    "FixedKeyMapper",
    "HourWindow",
    "IdentityMapper",
    "MinimumCount",
    "MonthWindow",
    "PartitionMapper",
    "PartitionSatisfaction",
    "PartitionedAssetTimetable",
    "PartitionedAtRuntime",
    "ProductMapper",
    "QuarterWindow",
    "RollupMapper",
    "SegmentWindow",
    "StartOfDayMapper",
    "StartOfHourMapper",
    "StartOfMonthMapper",
    "StartOfQuarterMapper",
    "StartOfWeekMapper",
    "StartOfYearMapper",
    "WaitForAll",
    "WaitPolicy",
    "WeekWindow",
    "Window",
    "YearWindow",
]
