"""Schedules beyond a cron string or a duration.

As text, `schedule` is a cron expression, `@hourly`, `@daily`, `@weekly`, `@monthly`, `@quarterly`, `@yearly`, `@once`
or `@continuous`. An edited schedule goes on after its last run, and no logical date runs twice.

Cron's fields are minute, hour, day of month, month and day of week, with an optional sixth for seconds. Names, `L`,
`15W`, `5#3` and `L5` work, and Sunday is 0 or 7. If both day fields are restricted, either one matches. Random and
hashed fields are refused. The zone is that of `start_date`, or UTC.

When the clocks change, a fixed hour that does not exist runs later by the size of the gap, and one that happens twice
runs in the second copy. An expression for every hour has no run in the gap, and runs in both copies.
"""

from aioflow.model.assets.asset_timetables import AssetAndTimeSchedule, AssetOrTimeSchedule, AssetTriggeredTimetable
from aioflow.model.schedules.timetable import DagRunInfo, DataInterval, TimeRestriction, Timetable
from aioflow.model.schedules.timetables import (
    ContinuousTimetable,
    CronDataIntervalTimetable,
    CronTriggerTimetable,
    DeltaDataIntervalTimetable,
    DeltaTriggerTimetable,
    EventsTimetable,
    MultipleCronTriggerTimetable,
    NullTimetable,
    OnceTimetable,
)

__all__ = [
    "AssetAndTimeSchedule",
    "AssetOrTimeSchedule",
    "AssetTriggeredTimetable",
    "ContinuousTimetable",
    "CronDataIntervalTimetable",
    "CronTriggerTimetable",
    "DagRunInfo",
    "DataInterval",
    "DeltaDataIntervalTimetable",
    "DeltaTriggerTimetable",
    "EventsTimetable",
    "MultipleCronTriggerTimetable",
    "NullTimetable",
    "OnceTimetable",
    "TimeRestriction",
    "Timetable",
]
