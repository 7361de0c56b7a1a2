"""Pools, and the return of their slots."""

import pytest
from support.scheduling import crash_image, scheduled, sleeping, states_of

from aioflow import DAG, Engine
from aioflow.operators import PythonOperator


async def test_a_full_pool_hides_no_task_of_an_idle_one(home, clock):
    with DAG("d") as dag:
        for number in range(1000):
            PythonOperator(task_id=f"t{number}", python_callable=sleeping(60), pool="busy", priority_weight=100)
        PythonOperator(task_id="lone", python_callable=sleeping(0), pool="idle")
    async with Engine([dag], home=home, clock=clock, grace=0) as engine:
        await engine.set_pool("busy", 2)
        await engine.set_pool("idle", 1)
        run = await engine.trigger("d", run_id="r")
        await clock.advance()
        assert (await run.tasks())[-1].state == "success"
        assert await engine.explain("d", "r", "t9") == (
            "Task 't9' is ready, but the 2 slots of the pool 'busy' are held by 't0' of d r, 't1' of d r."
        )


async def test_an_unknown_pool_is_reported_and_priority_orders_it_once_it_exists(home, clock, caplog):
    order = []

    async def work(ti):
        order.append(ti.task_id)

    with DAG("d") as dag:
        for name, weight in {"low": 1, "high": 9, "middle": 5}.items():
            PythonOperator(task_id=name, python_callable=work, pool="gpu", pool_slots=2, priority_weight=weight)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        assert "'gpu' does not exist" in caplog.text
        assert "its pool 'gpu' does not exist" in await engine.explain("d", "r")
        await engine.set_pool("gpu", 1)
        assert "needs 2 of the slots" in await engine.explain("d", "r", "low")
        await engine.set_pool("gpu", 3)
        assert (await run.wait(), order) == ("success", ["high", "middle", "low"])


@pytest.mark.parametrize("ending", ["timeout", "cancel", "clear", "mark", "crash"])
async def test_a_pools_slot_comes_back_however_its_holder_ends(home, clock, ending):
    async def hold(ti):
        await ti.host.sleep(1e6 if ti.try_number == 1 else 0)

    dags = [
        scheduled(None, hold, "holder", task={"pool": "one", "execution_timeout": 100}),
        scheduled(None, sleeping(0), task={"pool": "one"}),
    ]
    async with Engine(dags, home=home, clock=clock, grace=0) as engine:
        await engine.set_pool("one", 1)
        holder = await engine.trigger("holder")
        await engine.trigger("d")
        await clock.advance(1)
        assert await states_of(engine) == ["running"]
        if ending == "crash":
            home = crash_image(home)
        else:
            await {
                "timeout": lambda: clock.advance(100),
                "cancel": holder.cancel,
                "clear": holder.clear,
                "mark": lambda: holder.mark("work", "failed"),
            }[ending]()
            await clock.advance(1)
            assert await states_of(engine) == ["success"]
            assert [pool.used for pool in await engine.pools()] == [0, 0]
    async with Engine(dags, home=home, clock=clock) as engine:
        await clock.advance(1)
        assert await states_of(engine) == ["success"]
