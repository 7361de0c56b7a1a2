"""Messages, undos, child runs and stored schedules, where they meet deploys, restarts and repairs."""

import uuid
from datetime import UTC, datetime

import asyncpg
import pytest
from support.model.insides import deploy
from support.steps import workflow
from support.waiting import until

from aioflow import DAG, Engine, publish, receive, run_dag, sleep, task
from aioflow.sensors import MessageSensor

HOUR = 3600


def listening(*task_ids):
    async def listen():
        return {"name": "go", "payload": (await receive("go")).payload}

    with DAG("d") as dag:
        for name in task_ids:
            task(listen, task_id=name)() if name == "code" else MessageSensor(task_id=name, names="go")
    return dag


@pytest.mark.parametrize("meanwhile", [[listening("new")], [listening("old")], []], ids=["held", "paused", "absent"])
async def test_a_message_outlasts_a_sensor_that_is_replaced_before_it_can_run(home, clock, meanwhile):
    async with Engine([listening("old")], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
        await engine.pause("d")
    async with Engine(meanwhile, home=home, clock=clock) as engine:
        for payload in "first", "second":
            await (await engine.get_run("d", "r")).post("go", payload)
    async with Engine([listening("new")], home=home, clock=clock) as engine:
        await engine.unpause("d")
        await clock.advance(60)
        await engine.adopt("d")
        run = await engine.get_run("d", "r")
        await clock.advance(60)
        assert (await run.xcom("new"))["payload"] == "first"
        assert [message.taken_by for message in (await run.messages()).items] == ["new", None]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("other", ["sensor", "code"])
async def test_a_removed_sensors_message_goes_to_a_task_that_was_waiting(home, clock, other, restart):
    async def check(engine):
        await engine.unpause("d")
        await clock.advance(60)
        assert await (await engine.get_run("d", "r")).xcom(other) == {"name": "go", "payload": 7}

    async with Engine([listening("old", other)], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(60)
        await engine.pause("d")
        await run.post("go", 7)
        assert (await run.messages()).items[0].taken_by == "old"
        if not restart:
            await deploy(engine, listening(other))
            await check(engine)
    async with Engine([listening(other)], home=home, clock=clock) as engine:
        await check(engine)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_stored_schedule_catches_up_to_an_end_date_that_has_passed(home, clock, restart):
    async def main():
        await sleep(HOUR)

    end = datetime.fromtimestamp(clock.now() + 3 * HOUR, UTC)
    dag = workflow(main, dag_options={"end_date": end, "max_active_runs": 1})
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("all", dag, HOUR, catchup=True)
        await engine.set_schedule("latest", dag, HOUR)
    await clock.advance(9 * HOUR)
    async with Engine([dag], home=home, clock=clock):
        await clock.advance(60 if restart else 9 * HOUR)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(9 * HOUR)
        assert [(run.run_id[-3:], run.state) for run in (await engine.runs()).items] == [("all", "success")] * 3


async def test_a_schedule_that_a_caller_commits_outlasts_a_leader_without_its_dag(tmp_path, postgres_url):
    options = {"home": tmp_path, "database": f"{postgres_url}?schema=t{uuid.uuid4().hex}"}
    connection = await asyncpg.connect(postgres_url)
    try:
        async with connection.transaction(), Engine([workflow(lambda: None)], **options) as engine:
            await engine.within(connection).set_schedule("a", "d", HOUR)
    finally:
        await connection.close()
    async with Engine([workflow(lambda: None, "other")], **options) as engine:

        async def is_there():
            return (await engine.schedules()).total

        await until(is_there)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("failures", [0, 1])
async def test_run_dag_waits_for_a_dag_that_is_not_loaded(home, clock, failures, restart):
    tries = []

    async def work():
        tries.append(None)
        assert len(tries) > failures
        await sleep(HOUR)
        return "done"

    async def main():
        await sleep(0 if failures else HOUR)
        return await run_dag("child")

    parent, child = workflow(main, retries=failures, retry_delay=HOUR), workflow(work, "child")
    async with Engine([parent, child], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
    async with Engine([parent], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR)
        assert (await (await engine.get_run("d", "r")).info()).state == "running"
        assert "DAG 'child'" in (why := await engine.explain("d", "r"))
        assert "loaded" in why
        if not restart:
            await deploy(engine, child)
            await clock.advance(2 * HOUR)
    async with Engine([parent, child], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR * restart)
        assert [run.state for run in (await engine.runs()).items] == ["success"] * 2
        assert await (await engine.get_run("d", "r")).result() == "done"


def nested_sagas(undone, depth):
    """The runs between the outermost and the innermost have nothing to undo."""

    @task
    async def slowly(name):
        await sleep(HOUR)
        undone.append(name)

    @task
    async def descend(params):
        if params["depth"]:
            await run_dag("inner" if params["depth"] == 1 else "between", {"depth": params["depth"] - 1})
        else:
            await sleep(9 * HOUR)

    with DAG("d", params={"depth": depth}) as outer:
        task(lambda: "account", task_id="open", undo=lambda name: undone.append(name))() >> descend()
    with DAG("between") as between:
        descend()
    with DAG("inner") as inner:
        task(lambda: "deposit", task_id="pay", undo=slowly)() >> descend()
    return [outer, between, inner]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_cancelled_run_undoes_its_work_after_its_childs(home, clock, depth, restart):
    dags = nested_sagas(undone := [], depth)
    async with Engine(dags, home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(60)
        await run.cancel()
        await clock.advance(60)
        assert undone == []
        assert "waits for the end of its cancelled child" in await engine.explain("d", "r")
        await clock.advance(0 if restart else HOUR)
    async with Engine(dags, home=home, clock=clock) as engine:
        await clock.advance(HOUR * restart)
        assert undone == ["deposit", "account"]
        assert [each.state for each in (await engine.runs()).items] == ["failed"] * (depth + 1)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("then", ["resume", "stop", "cancel_runs"])
async def test_a_run_that_waits_for_its_childs_undos_can_be_resumed_or_stopped(home, clock, depth, then):
    async with Engine(nested_sagas(undone := [], depth), home=home, clock=clock) as engine:
        run = await engine.trigger("d", labels={"customer": "c7"})
        await clock.advance(60)
        await (engine.cancel_runs(labels={"customer": "c7"}) if then == "cancel_runs" else run.cancel())
        await clock.advance(60)
        if then == "resume":
            await run.clear(only_failed=True)
        elif then == "stop":
            await run.cancel(stop_teardowns=True)
            assert (await run.info()).state == "failed"
        await clock.advance(24 * HOUR)
        assert undone == (["deposit", "account"] if then == "cancel_runs" else ["deposit"])
        assert {each.state for each in (await engine.runs()).items} == {"success" if then == "resume" else "failed"}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("waits", [False, True])
async def test_an_undo_keeps_its_tries_and_its_wait_through_a_rename(home, clock, waits, mapped):
    began = []

    @task(retries=1, retry_delay=HOUR)
    async def refund(payment, ti):
        began.append((ti.try_number, clock.now() - start))
        await publish("refunding")
        if waits:
            await sleep(HOUR)
        else:
            raise ConnectionError

    def order(task_id, **options):
        with DAG("d") as dag:
            charge = task(lambda amount: amount, task_id=task_id, undo=refund, **options)
            (charge.expand(amount=[7]) if mapped else charge(7)) >> task(lambda: 1 / 0, task_id="ship")()
        return dag

    start = clock.now()
    async with Engine([order("charge")], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
    async with Engine([order("bill", was="charge")], home=home, clock=clock) as engine:
        await clock.advance(9 * HOUR)
        assert began == [(1, 0), (1 if waits else 2, HOUR)]
        assert [value async for value in (await engine.get_run("d", "r")).updates()] == ["refunding"]
