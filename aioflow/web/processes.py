"""The route that lists the processes of a store."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from aioflow.engine.api.processes import ProcessInfo
from aioflow.web.shapes import Word
from aioflow.web.wire import Paging, Search, TheEngine, listing

router = APIRouter(tags=["Overview"])


class Process(BaseModel):
    id: str
    host: str
    pid: int
    role: Literal["leader", "follower", "worker"]
    works: bool
    state: Literal["up", "stopping", "silent"]
    started_at: datetime
    seen_at: datetime | None = Field(description="When it last renewed its lease. Null for the leader.")
    parallelism: int
    running: int
    queues: list[str] = Field(description="Empty means all.")
    resources: list[str]
    dags: int
    version: Word
    problem: str = Field(description="Why the leader gives it no work, or less. Empty if there is no such reason.")


class Processes(BaseModel):
    processes: list[Process]
    total_entries: int


class ProcessFilter(Paging):
    search: Search = Field("", description="Words that are all in the host, pid, role, state, a queue or a resource.")


@router.get("/processes", response_model=Processes)
async def get_processes(engine: TheEngine, asked: Annotated[ProcessFilter, Query()]) -> Response:
    """The leader first. Pure clients are not listed."""
    found = [
        one for one in await engine.processes() if all(word in _text(one) for word in asked.search.lower().split())
    ]
    return listing("processes", list(map(asdict, asked.of(found))), len(found))


def _text(one: ProcessInfo) -> str:
    return " ".join((one.host, str(one.pid), one.role, one.state, *one.queues, *one.resources)).lower()
