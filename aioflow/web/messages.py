"""Routes for talking to one run: its messages, and what its tasks publish."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict

from aioflow.engine.api.updates import count_updates, update_batches
from aioflow.exceptions import AirflowException
from aioflow.model.values.codec import plain
from aioflow.store.queries.messages import Update
from aioflow.web.live import HEARTBEAT, LONGEST_POLL, Seq
from aioflow.web.wire import Body, Paging, TheRun, as_json, listing, reply

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}", tags=["Messages and updates"])


class NewMessage(Body):
    name: str
    payload: Any = None
    id: str | None = Field(None, description="The same id again adds nothing.")


class StreamStart(Body):
    since: Seq = Field(0, description="The last `seq` seen.")


class MessagePosted(TypedDict):
    posted: bool


class RunMessage(TypedDict):
    seq: int
    name: str
    payload: Any
    id: str | None
    posted_at: datetime
    taken_by: str | None
    map_index: int
    taken_at: datetime | None


class RunMessages(TypedDict):
    messages: list[RunMessage]
    total_entries: int


class RunUpdate(TypedDict):
    seq: int
    at: datetime
    task_id: str
    map_index: int
    value: Any


class RunUpdates(TypedDict):
    updates: list[RunUpdate]
    total_entries: int


@router.post("/messages", response_model=MessagePosted)
async def post_message(run: TheRun, message: NewMessage) -> Response:
    """Answers once it is on disk. `posted` is false for a repeated `id`. Otherwise a run that has ended gives 409."""
    return reply({"posted": await run.post(message.name, message.payload, message.id)})


@router.get("/messages", response_model=RunMessages)
async def get_messages(run: TheRun, asked: Annotated[Paging, Query()]) -> Response:
    """Oldest first. `taken_by` is null while a message is unread."""
    page = await run.messages(limit=asked.limit, offset=asked.offset)
    return listing("messages", [asdict(each) | {"payload": plain(each.payload)} for each in page.items], page.total)


@router.get("/updates", response_model=RunUpdates)
async def get_updates(run: TheRun, asked: Annotated[Paging, Query()]) -> Response:
    """What the run's tasks have published so far, oldest first."""
    found: list[Update] = []
    async with aclosing(update_batches(run, asked.offset, follow=False)) as batches:
        while len(found) < asked.limit and (batch := await anext(batches, None)):
            found += batch
    return listing("updates", list(map(_shown, found[: asked.limit])), await count_updates(run))


@router.get(
    "/updates/stream", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}}
)
async def stream_updates(
    request: Request,
    run: TheRun,
    asked: Annotated[StreamStart, Query()],
    last_event_id: Annotated[Seq | None, Header()] = None,
) -> Response:
    """Server-sent events, each with its `seq` as its id. `Last-Event-ID` resumes, and wins over `since`.

    An event named `end` follows the last, once the run has ended. A stream that closes without it was cut off.
    """
    since = asked.since if last_event_id is None else last_event_id

    async def stream() -> AsyncIterator[str]:
        yield f"id: {since}\n\n"
        spoke = time.monotonic()
        try:
            async with aclosing(update_batches(run, since, patience=LONGEST_POLL)) as batches:
                async for batch in batches:
                    if request.app.state.closing:
                        return
                    if batch or time.monotonic() - spoke > HEARTBEAT:
                        spoke = time.monotonic()
                        yield "".join(f"id: {each.seq}\ndata: {as_json(_shown(each))}\n\n" for each in batch) or ":\n\n"
            yield "event: end\ndata: {}\n\n"
        except AirflowException as error:
            yield f"event: problem\ndata: {as_json({'detail': str(error)})}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


def _shown(update: Update) -> dict[str, Any]:
    return update._asdict() | {"value": plain(update.value)}
