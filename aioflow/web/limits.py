"""Routes for declared limits and their keys."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from aioflow.web import shapes
from aioflow.web.shapes import Word
from aioflow.web.wire import Id, Paging, Search, TheEngine, listing

router = APIRouter(prefix="/limits", tags=["Limits"])


class Limit(BaseModel):
    name: Word
    applies_to: Literal["task", "run"]
    slots: int | None
    rates: list[Word]
    dag_ids: list[Word]
    keys: int = Field(description="How many are in use.")


class Limits(BaseModel):
    limits: list[Limit]
    total_entries: int


class LimitKey(BaseModel):
    id: str
    key: str | None = Field(description="Null if only a rate or a rest remembers it from before a restart.")
    applies_to: Literal["task", "run"]
    used: int
    waiting: int
    closed_until: datetime | None
    resting: bool
    dag_id: str | None
    run_id: str | None
    task_id: str | None


class LimitKeys(shapes.History):
    keys: list[LimitKey]


class LimitFilter(Paging):
    search: Search = Field("", description="Words that are all in the name or in a DAG's id.")


class KeyFilter(Paging):
    search: Search = Field("", description="Words that are all in the key. A whole key is found among any number.")


@router.get("", response_model=Limits)
async def get_limits(engine: TheEngine, asked: Annotated[LimitFilter, Query()]) -> Response:
    found = await engine.limits(asked.search)
    return listing("limits", list(map(asdict, asked.of(found))), len(found))


@router.get("/{name}/keys", response_model=LimitKeys)
async def get_limit_keys(engine: TheEngine, name: Id, asked: Annotated[KeyFilter, Query()]) -> Response:
    """Those that are in use, with the most waiting first."""
    page = await engine.limit_keys(name, **dict(asked))
    return listing("keys", list(map(asdict, page.items)), page.total, page.capped)


@router.delete("/{name}/keys/{key_id}/rest", status_code=204)
async def end_rest(engine: TheEngine, name: Id, key_id: Id) -> None:
    """Let a key's work start again before the time that `RetryAfter` asked for."""
    if not await engine.end_rest(name, key_id):
        raise HTTPException(409, "That key is not resting. Its rest may have just ended.")
