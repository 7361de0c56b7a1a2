import asyncio

import pytest
from support import insides
from support.waiting import until

from aioflow import DAG, Engine, receive, task


def declare(told, where, hangs, waits):
    async def tell(context):
        ti = context["ti"]
        told.append((ti.task_id, ti.state, ti.idempotency_key, "closed" in str(context["exception"])))
        if hangs:
            await asyncio.Event().wait()

    @task(**{"on_failure_callback": tell} if where == "step" else {})
    async def ship():
        raise ConnectionError("closed")

    @task
    async def parcel():
        await asyncio.gather(ship.override(task_id="send")(), return_exceptions=True)

    @task
    async def main():
        await parcel()
        if waits:
            await receive("go")

    with DAG("d", default_args={"on_failure_callback": tell} if where == "dag" else {}) as dag:
        main()
    return dag


@pytest.mark.parametrize(("where", "waits"), [("step", False), ("step", True), ("dag", False)])
async def test_a_steps_callback_that_is_cut_off_runs_again(home, where, waits):
    told = []
    async with Engine([declare(told, where, True, waits)], home=home, grace=0) as engine:
        run = await engine.trigger("d")
        await until(lambda: told)
        if not waits:
            await run.wait()
    async with Engine([declare(told, where, False, waits)], home=home) as engine:
        await until(lambda: len(told) == 2)
        await insides.callbacks_done(engine)
    assert told[0] == told[1]
    assert told[1][:2] == ("main:parcel.1:send.1", "failed")
