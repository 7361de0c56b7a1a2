"""Routes for backfills, at Airflow's addresses."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import backfill_page
from aioflow.engine.api.schedules import Backfill
from aioflow.exceptions import InvalidRequest
from aioflow.model.values.codec import plain
from aioflow.web import shapes
from aioflow.web.wire import Body, Name, Number, Paging, Search, TheEngine, listing, reply

router = APIRouter(prefix="/backfills", tags=["Backfills"])


class BackfillFilter(Paging):
    dag_id: Name | None = None
    search: Search = Field("", description="Words that are all in the DAG's id or the state.")
    state: Literal["running", "success", "failed", "cancelled"] | None = None
    order_by: Literal["id", "-id"] = "id"


class Range(Body):
    dag_id: Name
    from_date: datetime
    to_date: datetime = Field(description="The last logical date, which is included.")
    reprocess_behavior: Literal["none", "failed", "completed"] = "none"
    max_active_runs: int | None = Field(None, ge=1, lt=2**31, description="By default the DAG's, or 16.")
    dag_run_conf: dict[str, Any] | None = None
    run_backwards: Literal[False] = False
    run_on_latest_version: bool | None = Field(None, description="Runs always follow the code that is loaded.")


@router.get("", response_model=shapes.Backfills)
async def list_backfills(engine: TheEngine, asked: Annotated[BackfillFilter, Query()]) -> Response:
    if asked.dag_id is not None:
        await engine.dag_structure(asked.dag_id)
    which = asked.dag_id, asked.search, asked.state
    page = await backfill_page(engine, *which, asked.order_by == "-id", asked.limit, asked.offset)
    return listing("backfills", [await _shown(backfill) for backfill in page.items], page.total, page.capped)


@router.post("", response_model=shapes.Backfill)
async def create_backfill(engine: TheEngine, asked: Range) -> Response:
    """Asking again for the one that is under way gives that one. Any other of the same DAG is 409 until it ends."""
    backfill = await _start(engine, asked, dry_run=False)
    if not backfill.total:
        raise InvalidRequest(f"No run of DAG {asked.dag_id!r} has fallen due in that range. Give a wider, past one.")
    return reply(await _shown(backfill))


@router.post("/dry_run", response_model=shapes.PlannedRuns)
async def create_backfill_dry_run(engine: TheEngine, asked: Range) -> Response:
    """The runs that it would make or run again. All are counted, and those among the first 1,000 dates are listed."""
    backfill = await _start(engine, asked, dry_run=True)
    runs = [
        {"logical_date": run.logical_date, "partition_key": run.partition_key, "action": run.action}
        for run in backfill.planned
        if run.action != "skip"
    ]
    return listing("backfills", runs, backfill.total - backfill.existing)


@router.get("/{backfill_id}", response_model=shapes.Backfill)
async def get_backfill(engine: TheEngine, backfill_id: Number) -> Response:
    return reply(await _shown(await engine.get_backfill(backfill_id)))


@router.get("/{backfill_id}/why", response_model=shapes.Why)
async def explain_backfill(engine: TheEngine, backfill_id: Number) -> Response:
    """One sentence on what its earliest unfinished run waits for, or why it makes none."""
    return reply({"why": await (await engine.get_backfill(backfill_id)).explain()})


@router.put("/{backfill_id}/cancel", response_model=shapes.Backfill)
async def cancel_backfill(engine: TheEngine, backfill_id: Number) -> Response:
    """Makes no more runs, and cancels those that are running."""
    backfill = await engine.get_backfill(backfill_id)
    if (state := (await backfill.progress()).state) != "running":
        raise HTTPException(409, f"Backfill {backfill_id} has already ended as {state}, so there is nothing to cancel.")
    await backfill.cancel()
    return reply(await _shown(backfill))


async def _start(engine: Engine, asked: Range, dry_run: bool) -> Backfill:
    return await engine.backfill(
        asked.dag_id,
        asked.from_date,
        asked.to_date,
        reprocess=asked.reprocess_behavior,
        max_active_runs=asked.max_active_runs,
        conf=asked.dag_run_conf,
        dry_run=dry_run,
    )


async def _shown(backfill: Backfill) -> dict[str, Any]:
    info = await backfill.info()
    return {
        "id": backfill.id,
        "dag_id": backfill.dag_id,
        "dag_display_name": backfill.dag_id,
        "from_date": info.start,
        "to_date": info.end,
        "dag_run_conf": plain(info.conf),
        "reprocess_behavior": info.reprocess,
        "max_active_runs": info.max_active_runs,
        "is_paused": False,
        "created_at": info.created_at,
        "updated_at": info.updated_at,
        "completed_at": None if info.progress.state == "running" else info.updated_at,
        "progress": asdict(info.progress),
    }
