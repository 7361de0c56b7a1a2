"""Threads, large arguments and awaited runs leave room for other work, and what is stuck is named."""

import asyncio
import threading

import pytest
from prometheus_client import CollectorRegistry
from support.embedding import single
from support.insides import set_limits
from support.waiting import until

from aioflow import DAG, Engine, task
from aioflow.engine.support.computing import FEW, PERIOD, are_computing
from aioflow.metrics import export_metrics


async def test_threads_that_block_may_be_many(home):
    together = threading.Barrier(50)

    @task
    def meet(number):
        together.wait(120)

    with DAG("d") as dag:
        meet.expand(number=list(range(50)))
    async with Engine([dag], home=home) as engine:
        assert await (await engine.trigger("d")).wait() == "success"


async def test_threads_that_compute_are_few_and_hold_up_no_other_code(home, clock, monkeypatch):
    set_limits(monkeypatch, busy_limit=0, computing_period=0.001)
    looks, began, over = [], [], threading.Event()

    def all_compute(used, elapsed):
        used[:] = [elapsed] * len(used)
        looks.append(used)
        return True

    # Real computing would make the verdict depend on the machine's load.
    monkeypatch.setattr("aioflow.engine.support.computing.are_computing", all_compute)

    @task
    def crunch(number):
        began.append(number)
        over.wait()

    @task
    def other():
        pass

    with DAG("d") as dag:
        crunch.expand(number=list(range(10)))
    with DAG("other") as others:
        other()
    try:
        async with Engine([dag, others], home=home, clock=clock) as engine:
            run = await engine.trigger("d")
            await until(lambda: len(began) == FEW and len(looks) > 10)
            assert await (await engine.trigger("other")).wait() == "success"
            cancelled = await engine.trigger("d")
            await clock.advance()
            await cancelled.cancel()
            assert (await cancelled.wait(), len(began)) == ("failed", FEW)
            over.set()
            assert await run.wait() == "success"
    finally:
        over.set()


async def test_threads_that_block_first_and_compute_later_become_few(home, clock, monkeypatch):
    set_limits(monkeypatch, busy_limit=0, computing_period=0.001)
    looks, began, computing, ends = [], [], threading.Event(), [threading.Event(), threading.Event()]

    def verdict(used, elapsed):
        looks.append(used)
        if computing.is_set():
            used[:] = [1e6] * len(used)
        return computing.is_set()

    async def after_some_looks():
        looks.clear()
        await until(lambda: len(looks) > 5)

    monkeypatch.setattr("aioflow.engine.support.computing.are_computing", verdict)
    monkeypatch.setattr("aioflow.engine.support.computing._MEMORY", 1e9)

    @task
    def fetch_and_crunch(number, params):
        began.append(number)
        ends[params["wave"]].wait()

    with DAG("d") as dag:
        fetch_and_crunch.expand(number=list(range(12)))
    try:
        async with Engine([dag], home=home, clock=clock) as engine:
            first = await engine.trigger("d", {"wave": 0})
            await until(lambda: len(began) == 12)
            computing.set()
            await after_some_looks()
            computing.clear()
            ends[0].set()
            assert await first.wait() == "success"
            second = await engine.trigger("d", {"wave": 1})
            await until(lambda: len(began) >= 12 + FEW)
            await after_some_looks()
            assert len(began) == 12 + FEW
            ends[1].set()
            assert await second.wait() == "success"
    finally:
        for end in ends:
            end.set()


@pytest.mark.parametrize(
    ("used", "late", "computing"),
    [
        ([0.01, 0.01, 0.005, 0.00002], 0.01, True),
        ([0.02] * 4, 0, False),  # They release the GIL.
        ([0.00002] * 4, 0.01, False),  # They poll.
        ([0.02, 0, 0, 0], 0.01, False),
        ([], 0.01, False),
    ],
)
def test_what_counts_as_computing(used, late, computing):
    assert are_computing(used, PERIOD + late) == computing


@pytest.mark.parametrize("mapped", [False, True])
async def test_tasks_with_a_large_argument_take_turns_and_keep_their_time(home, clock, monkeypatch, mapped):
    set_limits(monkeypatch, argument_bytes=500_000, busy_limit=120)
    began = []

    @task
    async def lookup(size):
        return "x" * size

    @task(execution_timeout=15)
    async def price(table, part, ti):
        began.append(ti.host.now())
        await ti.host.sleep(10)
        return len("".join(table))

    with DAG("d") as dag:
        price.partial(table=lookup.expand(size=[100_000] * 2) if mapped else lookup(200_000)).expand(
            part=list(range(7))
        )
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        for count in (2, 4):
            await until(lambda count=count: len(began) == count)
            await clock.advance(10)
        await until(lambda: len(began) == 6)
        await clock.advance(10)
        await until(lambda: len(began) == 7)
        await clock.advance(10)
        assert (await run.wait(), await run.xcom("price")) == ("success", [200_000] * 7)
    assert [at - began[0] for at in began] == [0, 0, 10, 10, 20, 20, 30]


async def test_a_task_that_awaits_runs_lends_its_slot(home):
    async def parent():
        runs = await engine.trigger_many("child", [{}] * 3)
        return await asyncio.gather(*(run.wait() for run in runs)) == ["success"] * 3

    async with Engine([single(parent), single(dag_id="child")], home=home, parallelism=1) as engine:
        for run in await engine.trigger_many("one", [{}] * 3):
            assert (await run.wait(), await run.xcom("only")) == ("success", True)


async def test_health_and_metrics_name_the_task_that_has_waited_longest(home, clock):
    registry = CollectorRegistry()
    engine = Engine([single(pool="api")], home=home, clock=clock)
    export_metrics(engine, registry)

    def age():
        return registry.get_sample_value("aioflow_oldest_waiting_task_seconds", {"dag_id": "one"})

    assert age() is None
    async with engine:
        await engine.trigger("one", run_id="first")
        await clock.advance(500)
        await engine.trigger("one")
        assert (age(), (await engine.health()).warnings) == (500, ())
        await clock.advance(100)
        assert (await engine.health()).warnings == (
            "Task 'only' of DAG 'one' has waited 0:10:00 for the pool 'api', which has no slots, as the first of 2 "
            "in that DAG. `aioflow why one first` says more.",
        )
        await engine.pause("one")
        assert (age(), (await engine.health()).warnings) == (0, ())
        await engine.unpause("one")
        await engine.set_pool("api", 1)
        await clock.advance()
        assert (age(), (await engine.health()).warnings) == (0, ())


async def test_health_names_the_dag_that_fills_the_engine(home, clock):
    async def hang(ti):
        await ti.host.sleep(10_000)

    async with Engine([single(hang)], home=home, clock=clock, parallelism=2, grace=0) as engine:
        await engine.trigger_many("one", [{}] * 3)
        await clock.advance(3600)
        [warning] = (await engine.health()).warnings
        assert "waited 1:00:00 for one of the engine's slots, of which DAG 'one' holds 2" in warning
