"""Metrics and traces, which are made from events."""

import asyncio
import time

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from support.embedding import single

from aioflow import DAG, Engine, sleep, task
from aioflow.metrics import export_metrics
from aioflow.tracing import export_spans


async def slow_then_failing(ti):
    await ti.host.sleep(5)
    raise ValueError(f"try {ti.try_number}")


async def test_metrics_count_each_event_once_among_several_engines(home, clock):
    registries = [CollectorRegistry(), CollectorRegistry()]
    dags = [single(slow_then_failing, retries=1, retry_delay=10)]
    engines = [Engine(dags, home=home, clock=clock) for _ in registries]
    for engine, registry in zip(engines, registries, strict=True):
        export_metrics(engine, registry)

    def total(name, **labels):
        return sum(each.get_sample_value(f"aioflow_{name}", {"dag_id": "one", **labels}) or 0 for each in registries)

    async with engines[0] as leader:
        await clock.settle()
        async with engines[1]:
            await leader.trigger_many("one", [None] * 3)
            await clock.advance(1)
            assert total("tasks_running") == 3
            await clock.advance(60)
    assert total("tasks_running") == 0
    assert total("runs_total", state="failed") == total("tasks_total", task_id="only", state="up_for_retry") == 3
    assert total("task_duration_seconds_sum", task_id="only") == 3 * 2 * 5
    assert total("run_duration_seconds_sum", state="failed") == 3 * 20


async def test_a_run_that_spans_a_restart_is_one_trace(home, clock):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    engine = Engine([single(slow_then_failing, retries=1, retry_delay=10)], home=home, clock=clock)
    export_spans(engine, provider)
    for _ in range(2):
        async with engine:
            await engine.trigger("one", run_id="a")
            await clock.advance(12)
    *tries, root = exporter.get_finished_spans()
    assert (root.name, root.parent, root.end_time - root.start_time) == ("one", None, 20 * 10**9)
    assert not root.status.is_ok and root.attributes["aioflow.run_id"] == "a"
    assert [(span.parent.span_id, span.end_time - span.start_time) for span in tries] == [
        (root.context.span_id, 5 * 10**9)
    ] * 2
    assert [span.status.description for span in tries] == ["ValueError: try 1", "ValueError: try 2"]


async def test_a_step_is_a_span_under_its_caller(home, clock):
    @task
    async def inner():
        await sleep(5)

    async def outer():
        await inner()

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    engine = Engine([single(outer)], home=home, clock=clock)
    export_spans(engine, provider)
    async with engine:
        await engine.trigger("one")
        await clock.advance(5)
    caller, step, timer, root = exporter.get_finished_spans()
    assert timer.name == f"{caller.name}:inner.1:sleep.1"
    assert [span.parent.span_id for span in (caller, step, timer)] == [
        span.context.span_id for span in (root, caller, step)
    ]


async def test_a_run_with_more_tries_than_the_exporter_s_queue_holds_loses_no_span(home):
    class Slow(InMemorySpanExporter):
        def export(self, spans):
            time.sleep(0.2)
            return super().export(spans)

    @task
    async def one(number):
        pass

    exporter, provider = Slow(), TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=300, max_export_batch_size=300))
    with DAG("wide") as dag:
        one.expand(number=list(range(1000)))
    engine = Engine([dag], home=home)
    export_spans(engine, provider)
    async with engine:
        await (await engine.trigger("wide")).wait()
        while not any(span.parent is None for span in exporter.get_finished_spans()):
            await asyncio.sleep(0.3)
            await asyncio.to_thread(provider.force_flush)
    provider.shutdown()
    assert len(exporter.get_finished_spans()) == 1001
