"""The route that lists a task's durable calls. Each is otherwise reached as a task instance is, by its own id."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict

from aioflow.web.wire import Id, MapIndex, Paging, TheRun, listing, unless_every

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}", tags=["Task instances"])


class StepFilter(Paging):
    map_index: MapIndex = -1


class ChildRun(TypedDict):
    dag_id: str
    run_id: str


class DurableCall(TypedDict):
    task_id: str
    caller: str
    name: str
    kind: str
    depth: int
    state: str | None
    try_number: int
    started_at: datetime | None
    ended_at: datetime | None
    error: str
    what: str
    child: ChildRun | None


class DurableCalls(TypedDict):
    steps: list[DurableCall]
    total_entries: int


@router.get("/steps", response_model=DurableCalls)
async def get_steps(run: TheRun, task_id: Id, asked: Annotated[StepFilter, Query()]) -> Response:
    """Its steps, sleeps, receives and child runs, in the order of the calls. `~` is every task."""
    page = await run.steps(unless_every(task_id), asked.map_index, limit=asked.limit, offset=asked.offset)
    shown = [
        asdict(step) | {"child": step.child and dict(zip(("dag_id", "run_id"), step.child, strict=True))}
        for step in page.items
    ]
    return listing("steps", shown, page.total)
