"""Routes for the schedules that are set by name."""

from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field, StrictFloat

from aioflow.engine.api.named_schedules import ScheduleInfo
from aioflow.model.values.codec import plain
from aioflow.web import filters, shapes
from aioflow.web.wire import Body, Id, Name, Paging, Search, TheEngine, listing, reply

router = APIRouter(prefix="/schedules", tags=["Schedules"])


class ScheduleFilter(Paging):
    dag_id: Name | None = None
    search: Search = Field("", description="Words that are all in the name.")
    scan: filters.Scan = None


class ScheduleChange(Body):
    schedule: str | StrictFloat | None = None
    timezone: str | None = None
    catchup: bool | None = None
    paused: bool | None = None


class NewSchedule(Body):
    dag_id: Name
    schedule: str | StrictFloat = Field(description="A cron expression, or a number of seconds.")
    timezone: str = "UTC"
    conf: dict[str, Any] | None = None
    labels: dict[str, str] | None = None
    catchup: bool = False
    paused: bool = False


@router.get("", response_model=shapes.Schedules)
async def get_schedules(engine: TheEngine, asked: Annotated[ScheduleFilter, Query()]) -> Response:
    page = await engine.schedules(**dict(asked))
    return listing("schedules", list(map(_shown, page.items)), page.total, page.capped, page.next_scan)


@router.get("/{name}", response_model=shapes.Schedule)
async def get_schedule(engine: TheEngine, name: Id) -> Response:
    for found in (await engine.schedules(name=name)).items:
        return reply(_shown(found))
    raise _missing(name)


@router.put("/{name}", response_model=shapes.Schedule)
async def put_schedule(engine: TheEngine, name: Id, asked: NewSchedule) -> Response:
    """The same again changes nothing."""
    await engine.set_schedule(name, asked.dag_id, **asked.model_dump(exclude={"dag_id"}))
    return await get_schedule(engine, name)


@router.patch("/{name}", response_model=shapes.Schedule)
async def patch_schedule(engine: TheEngine, name: Id, change: ScheduleChange) -> Response:
    """What is left out stays as it is, and so do the conf and the labels."""
    await engine.update_schedule(name, **change.model_dump())
    return await get_schedule(engine, name)


@router.delete("/{name}", status_code=204)
async def delete_schedule(engine: TheEngine, name: Id) -> None:
    if not await engine.delete_schedule(name):
        raise _missing(name)


def _missing(name: str) -> HTTPException:
    return HTTPException(404, f"There is no schedule {name!r}.")


def _shown(found: ScheduleInfo) -> dict[str, Any]:
    step = found.schedule
    return {name: getattr(found, name) for name in shapes.Schedule.__annotations__} | {
        "schedule": step.total_seconds() if isinstance(step, timedelta) else step,
        "conf": plain(found.conf),
    }
