"""OpenTelemetry spans: a trace for each run that ends, with a span for each try."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from typing import Any

from aioflow.engine.api.engine import Engine
from aioflow.engine.events.stream import Event
from aioflow.exceptions import AirflowNotFoundException, MissingExtra
from aioflow.model.support.names import caller_id, split_step
from aioflow.store.records import TaskInfo

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
except ImportError:
    raise MissingExtra("aioflow.tracing", "opentelemetry") from None

# The SDK's batch processor drops what its queue cannot hold, which is 2,048 spans by default.
_SPANS_PER_FLUSH = 256


def export_spans(engine: Engine, provider: trace.TracerProvider | None = None, *, name: str = "opentelemetry") -> None:
    """The spans are made from the store when a run ends, so a trace is whole across restarts and takeovers.

    The run is the root span and each try is a child, with attributes such as `aioflow.dag_id` and `aioflow.state`.
    A step's tries lie under the last try of its caller.
    Spans that task code opens are not part of it. The provider, by default the global one, is flushed every 256 spans,
    so keep `OTEL_BSP_MAX_QUEUE_SIZE` above that. It needs the `opentelemetry` extra.
    """
    tracer = trace.get_tracer("aioflow", tracer_provider=provider)
    spans = itertools.count(1)

    async def pace() -> None:
        if next(spans) % _SPANS_PER_FLUSH == 0:
            # The API's own providers have nothing to flush.
            await asyncio.to_thread(getattr(provider or trace.get_tracer_provider(), "force_flush", lambda: None))

    engine.subscribe(
        name, partial(_trace_run, engine, tracer, pace), kind="run", state=("success", "failed"), retries=3
    )


async def _trace_run(engine: Engine, tracer: trace.Tracer, pace: Callable[[], Awaitable[None]], event: Event) -> None:
    try:
        run = await engine.get_run(event.dag_id, event.run_id)
        info = await run.info()
    except AirflowNotFoundException:
        return
    if info.ended_at is None:
        # It has been cleared since, and is traced when it ends again.
        return
    began = info.started_at or info.ended_at
    tries: list[TaskInfo] = []
    for task in await run.tasks():
        tries += await run.tries(task.task_id, task.map_index) if task.try_number > 1 else [task]
    names = {"aioflow.dag_id": run.dag_id, "aioflow.run_id": run.run_id}
    about = {"aioflow.run_type": str(info.run_type), "aioflow.state": str(info.state)}
    root = tracer.start_span(run.dag_id, Context(), attributes=names | about, start_time=_nanoseconds(began))
    parent = trace.set_span_in_context(root)
    callers: dict[str, Context] = {}
    for each in tries:
        if each.started_at is not None and each.started_at >= began:
            details: dict[str, Any] = {
                "aioflow.task_id": each.task_id,
                "aioflow.map_index": each.map_index,
                "aioflow.try_number": each.try_number,
                "aioflow.state": str(each.state),
            }
            above = callers.get(split_step(each.task_id)[0], parent)
            span = tracer.start_span(
                each.task_id, above, attributes=names | details, start_time=_nanoseconds(each.started_at)
            )
            callers[caller_id(each.task_id, each.map_index)] = trace.set_span_in_context(span)
            _end(span, each.ended_at or info.ended_at, each.state in ("failed", "up_for_retry"), each.error)
            await pace()
    _end(root, info.ended_at, info.state == "failed", info.reason)
    await pace()


def _end(span: trace.Span, at: datetime, failed: bool, why: str) -> None:
    if failed:
        span.set_status(trace.StatusCode.ERROR, why or None)
    span.end(_nanoseconds(at))


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000
