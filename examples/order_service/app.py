"""An order service with a webhook, an approval and a live event stream: uvicorn app:app --workers 4"""

import json
import logging
import os
import signal
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from orders import Order, order, reconcile
from pydantic import BaseModel

from aioflow import Engine, Event
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest, RunConflict

logger = logging.getLogger("uvicorn.error")


class Payments:
    """Stands in for the client of a payment provider."""

    async def charge(self, key: str, amount: int) -> str:
        return f"receipt-{key}"

    async def settle(self) -> None:
        logger.info("Payments are settled")


class Decision(BaseModel):
    approved: bool


engine = Engine(
    [order, reconcile],
    resources={"payments": Payments()},
    retain="90d",
    # uvicorn then replaces this worker, and another leads meanwhile.
    on_death=lambda error: os.kill(os.getpid(), signal.SIGTERM),
)


@engine.on("success", "failed", dag_id="order", kind="run")
async def tell_customer(event: Event) -> None:
    logger.info("Order %s has ended: %s", event.run_id, event.state)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(AirflowException)
async def refuse(request: Request, error: AirflowException) -> JSONResponse:
    statuses = {AirflowNotFoundException: 404, RunConflict: 409, InvalidRequest: 422}
    status = next((status for kind, status in statuses.items() if isinstance(error, kind)), 503)
    return JSONResponse({"detail": str(error)}, status)


@app.post("/orders", status_code=202)
async def place_order(placed: Order) -> dict:
    """The webhook. Its sender may repeat it, since one run id is one run."""
    run = await engine.trigger("order", conf=placed.model_dump(), run_id=placed.id)
    return {"id": run.run_id}


@app.get("/orders/{order_id}")
async def show_order(order_id: str) -> dict:
    run = await engine.get_run("order", order_id)
    return {"state": (await run.info()).state, "steps": {step.task_id: step.state for step in await run.tasks()}}


@app.post("/orders/{order_id}/decision", status_code=204)
async def decide(order_id: str, decision: Decision) -> None:
    run = await engine.get_run("order", order_id)
    await engine.send(f"decision-{run.run_id}", decision.model_dump())


@app.get("/events")
async def stream_events(last_event_id: Annotated[int | None, Header(ge=0)] = None) -> StreamingResponse:
    """Server-sent events. A browser that reconnects, to any worker, goes on where it was."""

    async def messages():
        async with engine.events("order", since=last_event_id) as events:
            yield ": connected\n\n"
            async for event in events:
                data = json.dumps({"order": event.run_id, "step": event.task_id, "state": event.state})
                yield f"id: {event.seq}\ndata: {data}\n\n"

    return StreamingResponse(messages(), media_type="text/event-stream")


@app.get("/health")
async def show_health() -> JSONResponse:
    health = await engine.health()
    report = {"role": health.role, "pid": os.getpid(), "problems": health.problems}
    return JSONResponse(report, 200 if health.ok else 503)
