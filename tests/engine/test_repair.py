import asyncio

import pytest

from aioflow import DAG, Engine, task, task_group
from aioflow.exceptions import InvalidRequest
from aioflow.operators import EmptyOperator
from aioflow.sensors import SignalSensor


async def states(run):
    found = {}
    for instance in await run.tasks():
        found.setdefault(instance.task_id, []).append(instance.state)
    return found


@task
async def fails_once(ti):
    if ti.try_number == 1:
        raise ValueError("planned")


@task
async def echo(item):
    return item


async def test_clearing_only_the_failed_lets_a_blocked_mapping_run(home):
    with DAG("d") as dag:
        fails_once() >> echo.expand(item=[1, 2])
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("d")
        assert await run.wait() == "failed"
        await run.clear(only_failed=True)
        assert await run.wait() == "success"
        assert await run.xcom("echo") == [1, 2]


async def test_one_instance_of_a_cancelled_mapping_can_be_cleared(home, clock):
    with DAG("d") as dag:
        echo.override(pool="later").expand(item=[1, 2])
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance()
        await run.cancel()
        await engine.set_pool("later", 1)
        await run.clear("echo", map_index=1)
        await run.wait()
        assert await states(run) == {"echo": ["skipped", "success"]}


async def test_marking_a_wide_mapping_reaches_the_instances_not_yet_made(home, clock):
    with DAG("d") as dag:
        echo.override(pool="never").expand(item=list(range(1200)))
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance()
        assert len(await run.mark("echo", "success")) == 1200
        assert (await run.info()).state == "success"


async def test_a_run_that_is_cancelled_as_it_is_queued_ends(home, clock):
    with DAG("d", is_paused_upon_creation=True) as dag:
        echo(1)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="first")
        triggering = asyncio.ensure_future(engine.trigger("d", run_id="second"))
        while ("d", "second") not in engine.leader.residents.by_id:
            await asyncio.sleep(0)
        await engine.command("cancel", dag_id="d", run_id="second", reason="No.")
        assert (await (await triggering).info()).state == "failed"
        assert (await run.info()).state == "queued"


async def test_a_try_that_waits_for_its_predecessor_is_queued_once(home):
    dying, may_die = asyncio.Event(), asyncio.Event()

    @task(pool="p")
    async def slow(ti):
        if ti.try_number == 1:
            dying.set()
            try:
                await asyncio.Event().wait()
            finally:
                await may_die.wait()

    with DAG("d") as dag:
        slow()
        echo(1)
    async with Engine([dag], home=home) as engine:
        await engine.set_pool("p", 1)
        run = await engine.trigger("d")
        await dying.wait()
        await run.clear("slow")
        await engine.set_pool("p", 2)
        await engine.pause("d")
        await run.clear("echo")
        may_die.set()
        while engine.leader.attempts.lingering:
            await asyncio.sleep(0)
        await engine.unpause("d")
        assert await run.wait() == "success"
        assert not engine.leader.residents.runs
        assert engine.leader.catalog["d"].limit.backlog == 0


async def test_a_mapping_that_is_dropped_and_restored_repeats_no_finished_instance(home, clock):
    calls = []

    @task
    async def work(item):
        calls.append(item)
        return item

    for mapped in (True, False, True):
        with DAG("d") as dag:
            SignalSensor(task_id="wait", name="go")
            if mapped:
                work.expand(item=[1, 2])
        async with Engine([dag], home=home, clock=clock) as engine:
            run = await engine.trigger("d", run_id="r")
            await clock.advance(100)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await engine.send("go")
        assert await run.wait() == "success"
        assert await run.xcom("work") == calls == [1, 2]


async def test_marking_a_task_of_a_group_that_is_not_yet_expanded_spares_the_others(home, clock):
    @task_group
    def lanes(item):
        EmptyOperator(task_id="approve") >> echo(item)

    with DAG("d") as dag:
        lanes.expand(item=SignalSensor(task_id="items", name="items").output)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.mark("lanes.approve", "success")
        await engine.send("items", [1, 2])
        assert await run.wait() == "success"
        assert await run.xcom("lanes.echo") == [1, 2]


async def test_an_echo_that_raises_stops_nothing(home):
    @task
    async def talks(ti):
        ti.log.info("hello")

    def broken(task_id, index, text):
        raise BrokenPipeError

    with DAG("d") as dag:
        talks()
    async with Engine([dag], home=home, echo=broken) as engine:
        run = await engine.trigger("d")
        assert await run.wait() == "success"
        assert "hello" in await run.log("talks")


@pytest.mark.parametrize("index", [2, 0.5, "1"])
async def test_a_repair_of_an_instance_that_does_not_exist_is_refused(home, index):
    with DAG("d") as dag:
        echo.expand(item=[1, 2])
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("d")
        await run.wait()
        with pytest.raises(InvalidRequest, match="map_index"):
            await run.clear("echo", map_index=index)
