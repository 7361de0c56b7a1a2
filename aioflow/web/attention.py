"""Routes for the home page: what needs a person, and how much work has been done over time."""

import asyncio
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from aioflow.engine.api import attention
from aioflow.exceptions import AirflowNotFoundException
from aioflow.web import shapes
from aioflow.web.shapes import Word
from aioflow.web.wire import Body, Name, Paging, Search, TheEngine, listing, reply

router = APIRouter(prefix="/attention", tags=["Overview"])

_EXAMPLES = 10
_CLEARED_AT_ONCE = 100
Period = Annotated[Name, Field(description="Such as `1h` or `7d`, and at most 31 days.")]


class Affected(BaseModel):
    dag_id: str
    run_id: str | None
    task_id: str | None


class Concern(BaseModel):
    id: str
    kind: Word = Field(description="broken, failed, late, held, stuck or asking.")
    cause: str
    count: int
    capped: bool = Field(description="Counting stopped early, and there may be more.")
    since: datetime | None
    latest: datetime | None
    dag_count: int
    affected: list[Affected] = Field(description=f"The latest {_EXAMPLES}.")


class Concerns(BaseModel):
    concerns: list[Concern]
    total_entries: int
    kinds: dict[Word, int] = Field(description="How many runs or tasks each kind is about, whatever `kind` asks for.")
    capped_kinds: list[Word] = Field(description="The kinds that may have more.")


class Step(BaseModel):
    start: datetime
    tasks_succeeded: int
    tasks_failed: int
    runs_succeeded: int
    runs_failed: int
    queue_age: float = Field(description="The longest that a ready task had waited for a slot, in seconds.")


class Steps(BaseModel):
    steps: list[Step]


class Window(Body):
    period: Period = "24h"


class ConcernFilter(Paging):
    period: Period = "24h"
    search: Search = Field("", description="Words that are all in the cause, the kind or an id.")
    kind: Name | None = None


class Retry(Window):
    dry_run: bool = True


@router.get("", response_model=Concerns)
async def get_attention(engine: TheEngine, asked: Annotated[ConcernFilter, Query()]) -> Response:
    """Failed, late, held and stuck work, grouped by cause. `period` is how far back failures count."""
    found = await engine.attention(asked.period, search=asked.search)
    kinds: dict[str, int] = {}
    for concern in found:
        kinds[concern.kind] = kinds.get(concern.kind, 0) + concern.count
    capped = sorted({concern.kind for concern in found if concern.capped})
    chosen = [concern for concern in found if asked.kind in (None, concern.kind)]
    return listing("concerns", list(map(_shown, asked.of(chosen))), len(chosen), kinds=kinds, capped_kinds=capped)


@router.get("/activity", response_model=Steps)
async def get_activity(engine: TheEngine, asked: Annotated[Window, Query()]) -> Response:
    """Throughput and queue age, in up to 60 steps."""
    return reply({"steps": list(map(asdict, await engine.activity(asked.period)))})


@router.post("/{concern_id}/clear", response_model=shapes.RunCount)
async def clear_concern(engine: TheEngine, concern_id: str, asked: Retry) -> Response:
    """Clear the failed tasks of the runs that were counted for one cause of failure."""
    found = [one for one in await engine.attention(asked.period) if (one.id, one.kind) == (concern_id, "failed")]
    if not found:
        raise HTTPException(404, "No run has failed of that cause in that period. They may have been cleared already.")

    async def clear(one: attention.Affected, dry_run: bool) -> bool:
        try:
            run = await engine.get_run(one.dag_id, one.run_id or "")
            return bool(await run.clear(only_failed=True, dry_run=dry_run))
        except AirflowNotFoundException:
            # It has just been pruned, or its DAG is gone.
            return False

    runs, count = found[0].affected[::-1], 0
    # A DAG that cannot be cleared is refused before anything has changed.
    for one in {one.dag_id: one for one in runs}.values():
        await clear(one, True)
    for first in range(0, len(runs), _CLEARED_AT_ONCE):
        some = runs[first : first + _CLEARED_AT_ONCE]
        count += sum(await asyncio.gather(*(clear(one, asked.dry_run) for one in some)))
    return reply({"runs": count, "dry_run": asked.dry_run})


def _shown(concern: attention.Concern) -> dict[str, Any]:
    return {name: getattr(concern, name, None) for name in Concern.model_fields} | {
        "dag_count": len({one.dag_id for one in concern.affected}),
        "affected": [one._asdict() for one in concern.affected[:_EXAMPLES]],
    }
