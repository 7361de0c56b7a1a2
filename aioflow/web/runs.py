"""Routes for runs: list, trigger, end and clear them, and see them side by side."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from aioflow.engine.api.front_ends import CANCELLED, parse_labels, runs_around
from aioflow.exceptions import RunFailed
from aioflow.model.states import FINISHED, RunState, RunType
from aioflow.model.values.codec import plain
from aioflow.store.pages import Page
from aioflow.store.records import Cell, RunInfo
from aioflow.store.structure import DagStructure
from aioflow.web import filters, shapes
from aioflow.web.notes import NoteText, UpdateMask, fields_to_change, with_notes
from aioflow.web.tasks import shown_in
from aioflow.web.wire import (
    Body,
    Id,
    Name,
    Number,
    Search,
    TheEngine,
    TheRun,
    listing,
    reply,
    seconds_between,
    unless_every,
)

router = APIRouter(prefix="/dags/{dag_id}", tags=["Runs"])

# A grid has fewer runs than were asked for if it would have more cells than this.
MAX_CELLS = 8000
_FIELDS = {"id": "key", "dag_id": "dag_id", "run_id": "run_id", "state": "state", **filters.TIMES}


class RunFilter(filters.Ranges):
    state: list[RunState] = Field([], max_length=20)
    run_type: list[RunType] = Field([], max_length=20)
    run_id_pattern: filters.Pattern = None
    run_id_prefix_pattern: Search | None = None
    dag_id_pattern: filters.Pattern = None
    dag_id_prefix_pattern: Search | None = None
    search: Search = Field("", description="Words that are all in the run's id or, across DAGs, its DAG's.")
    label: filters.Labels = []
    scan: filters.Scan = None
    held: bool = Field(False, description="Only those that a deploy has held.")
    order_by: list[str] = filters.order_by(_FIELDS, "id")


class GridFilter(Body):
    limit: int = Field(25, ge=1, le=100)
    offset: Number = 0
    dag_run_id: Name | None = Field(None, description="Only this run.")
    including: Name | None = Field(None, description="In place of `offset`: the page that has this run.")


class Trigger(Body):
    dag_run_id: str | None = Field(None, description="The same id and conf again give the same run.")
    logical_date: datetime | None = None
    conf: dict[str, Any] | None = None
    partition_key: str | None = None
    labels: dict[str, str] | None = None
    run_after: datetime | None = None
    note: NoteText = None


class RunChange(Body):
    state: Literal["success", "failed"] | None = None
    note: NoteText = None


class Cancel(Body):
    reason: str = Field(CANCELLED, max_length=1000)
    stop_teardowns: bool = False


class RunClear(Body):
    dry_run: bool = True
    only_failed: bool = False
    steps: bool = Field(False, description="Drop recorded steps too, so that each runs again.")
    only_new: Literal[False] = False
    run_on_latest_version: bool | None = Field(None, description="Runs always follow the code that is loaded.")


class CancelMany(Cancel):
    dry_run: bool = True


class ClearMany(Body):
    dry_run: bool = True
    only_failed: bool = False


@router.get("/dagRuns", response_model=shapes.Runs)
async def get_dag_runs(engine: TheEngine, dag_id: Id, asked: Annotated[RunFilter, Query()]) -> Response:
    """`~` stands for every DAG."""
    page = await engine.runs(
        unless_every(dag_id),
        **_chosen(asked),
        order=filters.ordering(asked.order_by, _FIELDS),
        scan=asked.scan,
        limit=asked.limit,
        offset=asked.offset,
    )
    runs = await with_notes(engine, list(map(_shown, page.items)))
    return listing("dag_runs", runs, page.total, page.capped, page.next_scan)


@router.post("/dagRuns", response_model=shapes.Run)
async def trigger_dag_run(engine: TheEngine, dag_id: Id, asked: Trigger) -> Response:
    run = await engine.trigger(
        dag_id,
        asked.conf,
        asked.dag_run_id,
        asked.logical_date,
        asked.partition_key,
        labels=asked.labels,
        run_after=asked.run_after,
    )
    if asked.note:
        await engine.set_note(run, asked.note)
    return await get_dag_run(engine, run)


@router.post("/cancelDagRuns", response_model=shapes.RunCount)
async def cancel_dag_runs(
    engine: TheEngine, dag_id: Id, which: Annotated[RunFilter, Query()], asked: CancelMany, request: Request
) -> Response:
    """Cancel all the unfinished runs that `dagRuns` lists with the same filters. `~` stands for every DAG."""
    count = await engine.cancel_runs(unless_every(dag_id), **_all_chosen(which, request), **asked.model_dump())
    return reply({"runs": count, "dry_run": asked.dry_run})


@router.post("/clearDagRuns", response_model=shapes.RunCount)
async def clear_dag_runs(
    engine: TheEngine, dag_id: Id, which: Annotated[RunFilter, Query()], asked: ClearMany, request: Request
) -> Response:
    """Clear all the runs that `dagRuns` lists with the same filters. `~` stands for every DAG."""
    count = await engine.clear_runs(unless_every(dag_id), **_all_chosen(which, request), **asked.model_dump())
    return reply({"runs": count, "dry_run": asked.dry_run})


def _chosen(asked: RunFilter) -> dict[str, Any]:
    return {
        "states": asked.state,
        "run_types": asked.run_type,
        "labels": parse_labels(asked.label),
        "held": asked.held,
        "search": asked.search.strip(),
        "conditions": filters.conditions(asked, _FIELDS),
    }


def _all_chosen(asked: RunFilter, request: Request) -> dict[str, Any]:
    filters.refuse_paging(request, "run")
    return {name: given for name, given in _chosen(asked).items() if given}


@router.get("/dagRuns/{dag_run_id}/result", response_model=shapes.RunResult)
async def get_dag_run_result(run: TheRun) -> Response:
    """It does not wait: until the run has ended, all but `state` is null."""
    found: dict[str, Any] = dict.fromkeys(shapes.RunResult.__annotations__)
    found["state"] = (await run.info()).state
    try:
        if found["state"] in FINISHED:
            found |= {"state": RunState.SUCCESS, "result": plain(await run.result())}
    except RunFailed as failure:
        # The run may have succeeded without its result task.
        found |= {"state": (await run.info()).state, "error": str(failure), "task_id": failure.task_id}
        found["traceback"] = failure.traceback or None
    return reply(found)


@router.get("/dagRuns/{dag_run_id}", response_model=shapes.Run)
async def get_dag_run(engine: TheEngine, run: TheRun) -> Response:
    return reply((await with_notes(engine, [_shown(await run.info())]))[0])


@router.patch("/dagRuns/{dag_run_id}", response_model=shapes.Run)
async def patch_dag_run(engine: TheEngine, run: TheRun, change: RunChange, update_mask: UpdateMask = None) -> Response:
    """`failed` stops what has not ended, and finished tasks keep their states. `success` marks every task."""
    chosen = fields_to_change(change, update_mask, "state")
    if "state" in chosen and change.state == "failed":
        await run.fail()
    elif "state" in chosen and (await run.info()).state != "success":
        await run.mark(None, "success")
    if "note" in chosen:
        await engine.set_note(run, change.note)
    return await get_dag_run(engine, run)


@router.post("/dagRuns/{dag_run_id}/cancel", response_model=shapes.Run)
async def cancel_dag_run(engine: TheEngine, run: TheRun, asked: Cancel | None = None) -> Response:
    """Stop its tasks and end it as failed. A run that has already ended is left as it is."""
    await run.cancel(**asked.model_dump() if asked else {})
    return await get_dag_run(engine, run)


@router.post("/dagRuns/{dag_run_id}/clear", response_model=shapes.Touched | shapes.Run)
async def clear_dag_run(engine: TheEngine, run: TheRun, asked: RunClear) -> Response:
    """A dry run gives the task instances that it would touch."""
    touched = await run.clear(only_failed=asked.only_failed, steps=asked.steps, dry_run=asked.dry_run)
    if not asked.dry_run:
        return await get_dag_run(engine, run)
    # In brief: a whole instance fits two of the models that Airflow's client has for this reply, and so it is refused.
    briefs = [
        {name: one[name] for name in shapes.InstanceBrief.__annotations__}
        for one in await shown_in(engine, run, touched)
    ]
    return listing("task_instances", briefs, len(touched))


@router.get("/grid", response_model=shapes.Grid)
async def get_grid(engine: TheEngine, dag_id: Id, asked: Annotated[GridFilter, Query()]) -> Response:
    """The latest runs with their tasks.

    A cell is state, try number, start, end, a mapped task's counts by state, the state, start and end of each earlier
    try, and the seconds that those took.
    `absent` names the DAG's tasks that the run's own graph lacks.
    `offset` is null around a run that is too far back to count.
    """
    latest = await engine.dag_structure(dag_id)
    offset: int | None = asked.offset
    if asked.dag_run_id is not None:
        page = Page([await (await engine.get_run(dag_id, asked.dag_run_id)).info()], 1)
    else:
        limit = max(1, min(asked.limit, MAX_CELLS // (len(latest["tasks"]) or 1)))
        if asked.including is None:
            page = await engine.runs(dag_id, limit=limit, offset=asked.offset)
        else:
            page, offset = await runs_around(engine, await engine.get_run(dag_id, asked.including), limit)
    grid = await engine.grid(page.items)
    own = {version: await engine.dag_structure(dag_id, version) for version in {run.version for run in page.items}}
    runs = [_column(run, cells, own[run.version], latest) for run, cells in zip(page.items, grid, strict=True)]
    return listing("dag_runs", await with_notes(engine, runs), page.total, page.capped, offset=offset)


def _column(run: RunInfo, cells: dict[str, Cell], own: DagStructure, latest: DagStructure) -> dict[str, Any]:
    absent = []
    if own is not latest:
        absent = [task_id for task_id in latest.tasks_by_id if task_id not in own.tasks_by_id and task_id not in cells]
        if run.state in (RunState.QUEUED, RunState.RUNNING):
            dropped = (task_id for task_id in own.tasks_by_id if task_id not in latest.tasks_by_id)
            cells = dict.fromkeys(dropped, Cell("", 0, 0, 0)) | cells
    return _shown(run) | {"cells": cells, "absent": absent}


def _shown(run: RunInfo) -> dict[str, Any]:
    return {
        "dag_id": run.dag_id,
        "dag_display_name": run.dag_id,
        "dag_run_id": run.run_id,
        "dag_versions": [],
        "run_type": run.run_type,
        "state": run.state,
        "logical_date": run.logical_date,
        "data_interval_start": run.data_interval_start,
        "data_interval_end": run.data_interval_end,
        "run_after": run.run_after,
        "start_date": run.started_at,
        "end_date": run.ended_at,
        "duration": seconds_between(run.started_at, run.ended_at),
        "conf": plain(run.conf),
        "labels": run.labels,
        "note": run.reason or None,
        "reason": run.reason or None,
        "held": run.held or None,
        "version": run.version or None,
        "partition_key": run.partition_key,
        "partition_date": run.partition_date,
    }
