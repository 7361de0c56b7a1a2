"""Sensors, and what your own are built from. Each is imported when it is first named."""

from typing import TYPE_CHECKING

from aioflow.model.support.lazy_exports import lazy_exports

# `X as X` exports a name for type checkers.
if TYPE_CHECKING:
    # isort: off
    from aioflow.model.runtime.checks import Check as Check, NotYet as NotYet, Outage as Outage, Watch as Watch
    from aioflow.model.sensor import (
        BaseSensor as BaseSensor,
        BaseSensorOperator as BaseSensorOperator,
        PokeReturnValue as PokeReturnValue,
        SharedSensor as SharedSensor,
        poke_mode_only as poke_mode_only,
    )
    from aioflow.sensors.asset import AssetEventSensor as AssetEventSensor
    from aioflow.sensors.bash import BashSensor as BashSensor
    from aioflow.sensors.external_task import (
        ExternalTaskMarker as ExternalTaskMarker,
        ExternalTaskSensor as ExternalTaskSensor,
    )
    from aioflow.sensors.external_triggers import DagStateTrigger as DagStateTrigger, WorkflowTrigger as WorkflowTrigger
    from aioflow.sensors.filesystem import FileSensor as FileSensor
    from aioflow.sensors.http import HttpSensor as HttpSensor
    from aioflow.sensors.message import MessageSensor as MessageSensor
    from aioflow.sensors.new_files import NewFiles as NewFiles
    from aioflow.sensors.python import PythonSensor as PythonSensor
    from aioflow.sensors.s3 import S3KeySensor as S3KeySensor
    from aioflow.sensors.signal import SignalSensor as SignalSensor
    from aioflow.sensors.sql import SqlSensor as SqlSensor
    from aioflow.sensors.temporal import (
        DateTimeSensor as DateTimeSensor,
        DateTimeSensorAsync as DateTimeSensorAsync,
        DayOfWeekSensor as DayOfWeekSensor,
        TimeDeltaSensor as TimeDeltaSensor,
        TimeDeltaSensorAsync as TimeDeltaSensorAsync,
        TimeSensor as TimeSensor,
        TimeSensorAsync as TimeSensorAsync,
        WaitSensor as WaitSensor,
    )
    from aioflow.sensors.triggers import (
        BaseEventTrigger as BaseEventTrigger,
        BaseTrigger as BaseTrigger,
        DateTimeTrigger as DateTimeTrigger,
        DirectoryFileDeleteTrigger as DirectoryFileDeleteTrigger,
        FileDeleteTrigger as FileDeleteTrigger,
        FileTrigger as FileTrigger,
        StartTriggerArgs as StartTriggerArgs,
        TaskDeferred as TaskDeferred,
        TimeDeltaTrigger as TimeDeltaTrigger,
        TriggerEvent as TriggerEvent,
    )

else:
    __getattr__ = lazy_exports()
