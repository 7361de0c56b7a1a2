"""The engine's methods for schedules that are data: set by name, with no change of code."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from aioflow.engine.api.inputs import Conf, Labels, checked_labels, encode_conf, id_of
from aioflow.engine.api.listings import ListingMethods
from aioflow.engine.runs.names import check_name
from aioflow.engine.schedules.named_schedules import NamedSchedules, next_tick
from aioflow.exceptions import InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.schedules.named import LONGEST_NAME, timetable_of
from aioflow.model.values import codec
from aioflow.store.pages import Page
from aioflow.store.queries.named_schedules import NamedSchedule, Spec
from aioflow.store.records import moment

_LONGEST_STEP = 100 * 365 * 86400


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    """A schedule that `set_schedule` has stored."""

    name: str
    dag_id: str
    schedule: str | timedelta
    timezone: str
    conf: dict[str, Any]
    labels: dict[str, str]
    catchup: bool
    paused: bool
    next_run: datetime | None
    """None while it is paused. A time in the past is a run that is owed."""


class NamedScheduleMethods(ListingMethods):
    async def set_schedule(
        self,
        name: str,
        dag: DAG | str,
        schedule: str | timedelta | float,
        *,
        timezone: str = "UTC",
        conf: Conf | None = None,
        labels: Labels | None = None,
        catchup: bool = False,
        paused: bool = False,
    ) -> None:
        """Run a DAG at each tick after now of a cron expression or a duration. The same call again changes nothing.

        The tick is the run's logical date. A duration is at least a second. A new `conf` or `labels` keeps the ticks,
        and any other change starts them anew. Of the ticks that are missed, only the latest gets a run, or each one
        with `catchup`. A schedule waits while 16 of its runs, or the DAG's `max_active_runs`, have not ended.

        Each schedule is a history of its own, with run ids such as `scheduled__2030-01-31T05:00:00+00:00__NAME`.
        `depends_on_past`, the previous run and searches by date see only that schedule's runs and those that they have
        started. To wait for a run of another schedule, give `ExternalTaskSensor` its `external_run_id`.
        """
        arguments = schedule_arguments(name, dag, schedule, timezone, conf, labels, catchup, paused)
        await self._submit(NamedSchedules.set_schedule, **arguments)

    async def update_schedule(
        self,
        name: str,
        *,
        schedule: str | timedelta | float | None = None,
        timezone: str | None = None,
        catchup: bool | None = None,
        paused: bool | None = None,
    ) -> None:
        """Change only what is given of a stored schedule, as when pausing it."""
        check_name("schedule's name", name)
        changes = {
            "schedule": None if schedule is None else _checked_step(schedule),
            "timezone": None if timezone is None else _checked_zone(timezone),
            "catchup": None if catchup is None else bool(catchup),
            "paused": None if paused is None else bool(paused),
        }
        given = {field: value for field, value in changes.items() if value is not None}
        await self._submit(NamedSchedules.update_schedule, name=name, changes=given)

    async def delete_schedule(self, name: str) -> bool:
        """False if there was none. The runs that it has made go on."""
        check_name("schedule's name", name)
        return await self._submit(NamedSchedules.delete_schedule, name=name)

    async def schedules(
        self,
        dag_id: DAG | str | None = None,
        *,
        name: str | None = None,
        search: str = "",
        scan: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> Page[ScheduleInfo]:
        """Those that `set_schedule` has made, by name. The count stops at 10,000, unless `limit` is 0.

        Each word of `search` is in the name, in any case. `scan` lists a slice at a time, as it does for `runs()`.
        """
        if dag_id is not None:
            await self.dag_structure(dag_id := id_of(dag_id))
        page, now = (
            await self._store.named_schedules.page(dag_id, name, search.strip(), scan, limit, offset),
            self._clock.now(),
        )
        return page.holding([_info(row, now) for row in page.items])


def schedule_arguments(
    name: str,
    dag: DAG | str,
    schedule: Any,
    timezone: str,
    conf: Conf | None,
    labels: Labels | None,
    catchup: bool,
    paused: bool,
) -> dict[str, Any]:
    """Checked, and as the command takes them."""
    check_name("schedule's name", name)
    if len(name) > LONGEST_NAME:
        raise InvalidRequest(f"A schedule's name is part of its runs' ids, so keep it to {LONGEST_NAME} characters.")
    spec = Spec(
        _checked_step(schedule),
        _checked_zone(timezone),
        "{}" if conf is None else encode_conf(conf),
        {} if labels is None else checked_labels(labels),
        bool(catchup),
        bool(paused),
    )
    timetable_of(spec.timing)
    return {"name": name, "dag_id": id_of(dag), "spec": list(spec)}


def _checked_step(schedule: Any) -> str | float:
    step = schedule.total_seconds() if isinstance(schedule, timedelta) else schedule
    if not isinstance(step, str) and not (type(step) in (int, float) and 1 <= step <= _LONGEST_STEP):
        raise InvalidRequest(
            f"{schedule!r:.80} is not a schedule. Give a cron expression, or a duration from a second to 100 years."
        )
    return " ".join(step.split()) if isinstance(step, str) else float(step)


def _checked_zone(timezone: object) -> str:
    if not isinstance(timezone, str):
        raise InvalidRequest(f"Give the time zone by its name, such as 'Europe/Oslo', not {timezone!r:.80}.")
    return timezone


def _info(row: NamedSchedule, now: float) -> ScheduleInfo:
    spec = row.spec
    return ScheduleInfo(
        row.name,
        row.dag_id,
        spec.schedule if isinstance(spec.schedule, str) else timedelta(seconds=spec.schedule),
        spec.timezone,
        codec.decode(spec.conf),
        spec.labels,
        spec.catchup,
        spec.paused,
        None if spec.paused else moment(next_tick(spec, row.last_tick, now)),
    )
