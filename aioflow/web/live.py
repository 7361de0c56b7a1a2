"""Routes that Airflow lacks: waits, signals and the stream of events."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from aioflow.engine.api.event_text import event_json
from aioflow.engine.api.front_ends import now_of, parse_labels, scan_waits
from aioflow.exceptions import AirflowException
from aioflow.model.states import TaskState
from aioflow.web import filters, shapes
from aioflow.web.wire import Body, Id, MapIndex, Name, Paging, Search, TheEngine, TheRun, as_json, listing, reply

router = APIRouter(tags=["Waits and events"])

# A server that is shutting down waits for open requests, so a page's request must not stay open for long.
LONGEST_POLL = 2.0
# Proxies close a connection that says nothing.
HEARTBEAT = 15.0

Seq = Annotated[int, Field(ge=0, lt=2**62)]


class WaitFilter(Paging):
    dag_id: Name | None = None
    run_id: Name | None = None
    task_id: Name | None = None
    map_index: MapIndex | None = None
    kind: Name | None = None
    longer_than: Name | None = Field(None, description="Only those that began at least this long ago, as in `2h`.")
    since_gte: datetime | None = None
    since_lte: datetime | None = None
    since_lt: datetime | None = None
    search: Search = Field("", description="Words that are all in what it waits for, or its task's, run's or DAG's id.")
    label: filters.Labels = []
    scan: filters.Scan = None

    def chosen(self) -> dict[str, Any]:
        """Those that were given, as the engine takes them."""
        same = self.model_dump(include={"dag_id", "run_id", "task_id", "map_index", "kind", "longer_than"})
        given = same | {"search": self.search.strip(), "labels": parse_labels(self.label)}
        given["conditions"] = filters.conditions(self, {"since": "since"})
        return {name: value for name, value in given.items() if value or value == 0}


class CheckWaits(Body):
    dry_run: bool = True


class CancelWaits(CheckWaits):
    new_state: Literal["failed", "skipped", "success"] = "failed"


class Signal(Body):
    payload: Any = None


class EventFilter(Body):
    since: Seq | None = Field(None, description="The last `seq` seen, or 0 for all. By default, from now.")
    dag_id: Name | None = None
    run_id: Name | None = None
    task_id: Name | None = None
    state: list[TaskState] = []
    follow: bool = Field(True, description="False ends the stream at the latest event.")


class ChangeFilter(Body):
    after: Seq | None = None
    dag_id: Name | None = None


@router.get("/waits", response_model=shapes.Waits)
async def get_waits(engine: TheEngine, asked: Annotated[WaitFilter, Query()]) -> Response:
    """What parked tasks are waiting for, oldest run first. To cancel a wait, mark its task with `only_unfinished`."""
    chosen = asked.chosen()
    if asked.scan is None:
        waits = await engine.waits(**chosen, limit=asked.limit, offset=asked.offset)
        kinds = await engine.wait_counts(**{name: value for name, value in chosen.items() if name != "kind"})
        total = sum(count for kind, count in kinds.items() if asked.kind in (None, kind))
        return listing("waits", list(map(asdict, waits)), total, kinds=kinds, capped_kinds=[])
    waits, (page, kinds, capped) = await scan_waits(engine, asked.scan, asked.limit, asked.offset, **chosen)
    shown = list(map(asdict, waits))
    return listing("waits", shown, page.total, page.capped, page.next_scan, kinds=kinds, capped_kinds=capped)


@router.post("/waits/check", response_model=shapes.WaitCount)
async def check_waits(
    engine: TheEngine, which: Annotated[WaitFilter, Query()], asked: CheckWaits, request: Request
) -> Response:
    """Have all that `waits` lists with the same filters check at once."""
    filters.refuse_paging(request, "wait")
    return reply({"waits": await engine.check_waits(**which.chosen(), dry_run=asked.dry_run), "dry_run": asked.dry_run})


@router.post("/waits/cancel", response_model=shapes.WaitCount)
async def cancel_waits(
    engine: TheEngine, which: Annotated[WaitFilter, Query()], asked: CancelWaits, request: Request
) -> Response:
    """Mark the tasks of all that `waits` lists with the same filters."""
    filters.refuse_paging(request, "wait")
    count = await engine.cancel_waits(**which.chosen(), state=asked.new_state, dry_run=asked.dry_run)
    return reply({"waits": count, "dry_run": asked.dry_run})


@router.post("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/check", status_code=204)
async def check_now(run: TheRun, task_id: Id, map_index: MapIndex = -1) -> None:
    await run.check_now(task_id, map_index)


@router.post("/dags/{dag_id}/dagRuns/{dag_run_id}/taskInstances/{task_id}/signal", status_code=204)
async def send_awaited_signal(run: TheRun, task_id: Id, map_index: MapIndex = -1, signal: Signal | None = None) -> None:
    """Sends the signal that this task waits for. Its name in a reply may be masked, and then cannot be sent back."""
    await run.send(task_id, signal and signal.payload, map_index)


@router.post("/signals/{name}", status_code=204)
async def send_signal(engine: TheEngine, name: Id, signal: Signal | None = None) -> None:
    """Answers once the signal is on disk. It is kept for sensors that come to wait later."""
    await engine.send(name, signal and signal.payload)


@router.get("/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
async def get_events(
    request: Request,
    engine: TheEngine,
    asked: Annotated[EventFilter, Query()],
    last_event_id: Annotated[Seq | None, Header()] = None,
) -> Response:
    """Server-sent events, each with its `seq` as its id. `Last-Event-ID` resumes, and wins over `since`."""
    since = asked.since if last_event_id is None else last_event_id
    if since is None:
        _, since = await engine.event_range()
    batches = engine.event_batches(
        asked.dag_id, since, run_id=asked.run_id, task_id=asked.task_id, state=asked.state, follow=asked.follow
    )

    async def stream() -> AsyncIterator[str]:
        # With an id from the start, a client that reconnects before any event has come still misses none.
        yield f"id: {since}\n\n"
        spoke = time.monotonic()
        try:
            async with aclosing(batches):
                async for batch in batches:
                    if request.app.state.closing:
                        return
                    if batch or time.monotonic() - spoke > HEARTBEAT:
                        spoke = time.monotonic()
                        yield "".join(f"id: {e.seq}\ndata: {event_json(e)}\n\n" for e in batch) or ":\n\n"
        except AirflowException as error:
            yield f"event: problem\ndata: {as_json({'detail': str(error)})}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


@router.get("/changes", response_model=shapes.Change)
async def get_changes(engine: TheEngine, asked: Annotated[ChangeFilter, Query()]) -> Response:
    """Gives the last `seq` once there is an event past `after`, or after two seconds. This keeps the pages live."""
    if asked.after is None:
        _, seq = await engine.event_range()
    else:
        seq = await engine.next_change(asked.after, asked.dag_id, timeout=LONGEST_POLL)
    return reply({"seq": seq, "now": now_of(engine)})
