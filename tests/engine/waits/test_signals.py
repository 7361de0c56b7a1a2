"""Which send each sensor gets."""

import asyncio
import sqlite3
import sys
from contextlib import AsyncExitStack, closing

import pytest
from support.insides import count
from support.model.insides import deploy
from support.sensing import ended, state

from aioflow import DAG, Engine, task, task_group
from aioflow.operators import ApprovalOperator
from aioflow.sensors import SignalSensor, WaitSensor
from aioflow.store.schema import MIGRATIONS, pending_statements

DAY = 86400
WAYS = pytest.mark.parametrize("way", [{"mode": "poke"}, {}, {"deferrable": True}], ids=["poke", "reschedule", "defer"])


def approval(dag_id="d", pipelined=False, **arguments):
    with DAG(dag_id, pipelined=pipelined) as dag:
        SignalSensor(task_id="s", **{"signal": "ok", "timeout": None, **arguments})
    return dag


async def outcomes(clock, *runs):
    """Each run's payload, or "waits"."""
    await clock.advance(0)
    return [await run.xcom("s") if (await run.info()).state == "success" else "waits" for run in runs]


@WAYS
@pytest.mark.parametrize("lead", [True, False])
@pytest.mark.parametrize("paused", [False, True])
async def test_parked_waits_keep_the_first_of_two_sends(home, clock, way, lead, paused):
    async with (
        Engine([approval(**way)], home=home, clock=clock, grace=0) as leader,
        Engine(home=home, clock=clock, lead=False) as client,
    ):
        # More than a send brings into memory by itself.
        runs = await leader.trigger_many("d", [{}] * 100)
        await clock.advance(0)
        if paused:
            await leader.pause("d")
        for payload in ("first", "second"):
            await (leader if lead else client).send("ok", payload)
        await leader.unpause("d")
        assert await outcomes(clock, *runs) == ["first"] * 100


async def test_sends_that_overlap_keep_their_order(home, clock):
    async with Engine([approval(signal="ok {{ run_id }}")], home=home, clock=clock) as engine:
        runs = await engine.trigger_many("d", [{}] * 40)
        await clock.advance(0)
        for run in runs:
            await asyncio.gather(*(engine.send(f"ok {run.run_id}", number) for number in range(3)))
        assert await outcomes(clock, *runs) == [0] * 40


@WAYS
async def test_the_first_send_is_kept_while_no_engine_has_the_code(home, clock, way):
    async with Engine([approval(**way)], home=home, clock=clock, grace=0) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(0)
    for payload in ("first", "second"):
        async with Engine([], home=home, clock=clock) as engine:
            await engine.send("ok", payload)
            await clock.advance(30 * DAY)
            await engine.prune("1d")
    async with Engine([approval(**way)], home=home, clock=clock) as engine:
        await engine.send("ok", "third")
        assert await outcomes(clock, await engine.get_run("d", "r")) == ["first"]


KILLED_AFTER_SENDING = """
import asyncio, os, signal, sys
from aioflow import DAG, Engine
from aioflow.sensors import SignalSensor
from aioflow.testing import VirtualClock

with DAG("d") as dag:
    SignalSensor(task_id="s", signal="ok", timeout=None, mode=sys.argv[2])

async def main():
    clock = VirtualClock("2030-01-01")
    async with Engine([dag], home=sys.argv[1], clock=clock) as engine:
        await engine.trigger_many("d", [{}] * 100, run_ids=map(str, range(100)))
        await clock.advance(0)
        await asyncio.gather(engine.send("ok", "first"), engine.send("ok", "second"))
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


@pytest.mark.sqlite
@pytest.mark.parametrize("mode", ["poke", "reschedule"])
async def test_the_first_send_survives_a_kill(home, clock, mode):
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_AFTER_SENDING, str(home), mode)
    assert await process.wait() == -9
    async with Engine([approval(mode=mode)], home=home, clock=clock) as engine:
        runs = [await engine.get_run("d", str(number)) for number in range(100)]
        assert await outcomes(clock, *runs) == ["first"] * 100


async def test_mapped_sensors_share_a_send_even_when_slots_are_full(home, clock):
    busy, release = asyncio.Event(), asyncio.Event()

    async def hog():
        busy.set()
        await release.wait()

    with DAG("d") as dag:
        SignalSensor.partial(task_id="s").expand(signal=["ok"] * 1200)
    with DAG("other") as other:
        task(hog)()
    async with Engine([dag, other], home=home, clock=clock, parallelism=1) as engine:
        run = await engine.trigger("d")
        await clock.advance(0)
        await engine.trigger("other")
        await busy.wait()
        await engine.send("ok", 1)
        await engine.send("ok", 2)
        release.set()
        assert await outcomes(clock, run) == [[1] * 1200]
        assert await outcomes(clock, await engine.trigger("d")) == [[2] * 1200]
        assert await outcomes(clock, await engine.trigger("d")) == ["waits"]


@WAYS
@pytest.mark.parametrize("pipelined", [False, True])
async def test_the_latest_early_send_counts_once_for_each_sensor(home, clock, way, pipelined):
    dags = [approval(dag_id, pipelined, **way) for dag_id in "de"]
    async with Engine(dags, home=home, clock=clock, grace=0) as engine:
        await engine.send("ok", 1)
        await engine.send("ok", 2)
        assert await outcomes(clock, await engine.trigger("d")) == [2]
    async with Engine(dags, home=home, clock=clock, grace=0) as engine:
        again = await engine.trigger("d")
        assert await outcomes(clock, again, await engine.trigger("e")) == ["waits", 2]
        await engine.send("ok", 3)
        assert await outcomes(clock, again, await engine.trigger("d")) == [3, "waits"]


async def test_a_send_counts_for_runs_that_were_there_before_the_sensor_had_it(home, clock):
    with DAG("d") as dag:
        WaitSensor(task_id="work", time_to_wait="{{ params.minutes }}") >> SignalSensor(task_id="s", signal="ok")
    async with Engine([dag], home=home, clock=clock) as engine:
        quick, slow = [await engine.trigger("d", conf={"minutes": minutes}) for minutes in (0, 5)]
        await clock.advance(0)
        await engine.pause("d")
        await engine.send("ok", 1)
        later = await engine.trigger("d", conf={"minutes": 0})
        await engine.unpause("d")
        await clock.advance(600)
        assert await outcomes(clock, quick, slow, later) == [1, 1, "waits"]


async def test_a_latch_lets_every_later_wait_pass(home, clock):
    async with Engine([approval(latch=True)], home=home, clock=clock) as engine:
        await engine.send("ok", "open")
        for _ in range(3):
            assert await outcomes(clock, await engine.trigger("d")) == ["open"]
            await clock.advance(30 * DAY)
            await engine.prune("1d")


@WAYS
async def test_a_cleared_sensor_gets_its_own_send_again(home, clock, way):
    async with Engine([approval(**way)], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(0)
        await engine.send("ok", "own")
        await ended(run)
        await engine.send("ok", "next")
        await clock.advance(30 * DAY)
        await run.clear()
        assert await outcomes(clock, run, await engine.trigger("d")) == ["own", "next"]


@WAYS
@pytest.mark.parametrize("end", ["timeout", "cancel", "mark"])
async def test_a_wait_that_has_ended_uses_up_no_later_send(home, clock, way, end):
    async with Engine([approval(timeout=60, **way)], home=home, clock=clock) as engine:
        gone = await engine.trigger("d")
        await clock.advance(60 if end == "timeout" else 0)
        if end != "timeout":
            await (gone.cancel() if end == "cancel" else gone.mark("s", "success"))
        await ended(gone)
        await engine.send("ok", 1)
        assert await outcomes(clock, await engine.trigger("d")) == [1]
        await engine.send("ok", 2)
        await gone.clear()
        assert await outcomes(clock, gone) == [2]


@pytest.mark.parametrize("pipelined", [False, True])
async def test_an_iteration_takes_only_a_send_that_was_new_when_it_began(home, clock, pipelined):
    heard = {"quick": [], "slow": []}

    @task
    async def hear(payload, run_id):
        heard[run_id].append(payload)

    with DAG("d", pipelined=pipelined) as dag:

        @task_group
        def rounds():
            work = WaitSensor(task_id="work", time_to_wait="{{ params.minutes }}")
            hear((work >> SignalSensor(task_id="s", signal="ok")).output)

        rounds.loop(max_iterations=5)
    async with Engine([dag], home=home, clock=clock) as engine:
        for run_id, minutes in (("quick", 0), ("slow", 5)):
            await engine.trigger("d", run_id=run_id, conf={"minutes": minutes})
        await clock.advance(600)
        await engine.send("ok", 1)
        await clock.advance(0)
        # In the same instant, the slow run's second iteration has begun, and has yet to come to its sensor.
        await engine.send("ok", 2)
        await clock.advance(0)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(DAY)
    assert heard == {"quick": [1, 2], "slow": [1, 2]}


async def test_a_send_stays_used_when_the_run_that_had_it_is_pruned(home, clock):
    with DAG("old") as old:
        SignalSensor(task_id="s", signal="never", timeout=None)
    async with Engine([approval(signal="{{ params.name }}"), old], home=home, clock=clock) as engine:
        # A live run keeps all younger signals.
        keeper = await engine.trigger("old")
        for name in ("a", "b"):
            await engine.send(name, name)
            await ended(await engine.trigger("d", conf={"name": name}))
            await clock.advance(DAY)
        assert (await engine.prune("1h")).runs == 1
        again = await engine.trigger("d", conf={"name": "a"})
        assert await outcomes(clock, again) == ["waits"]
        await again.cancel()
        await keeper.cancel()
        await clock.advance(DAY)
        planned = await engine.prune("1h", dry_run=True)
        assert await engine.prune("1h") == planned and planned.signals == 1
        assert [await count(engine, table) for table in ("signals", "signal_claims")] == [1, 1]


async def test_pruning_does_not_bring_back_an_earlier_send(home, clock):
    async with Engine([approval(), approval("e")], home=home, clock=clock) as engine:
        await engine.send("ok", "earlier")
        await ended(await engine.trigger("d"))
        await engine.send("ok", "latest")
        await clock.advance(DAY)
        await engine.prune("1h")
        assert await outcomes(clock, await engine.trigger("e")) == ["latest"]


@pytest.mark.sqlite
async def test_what_schema_2_kept_counts_unless_the_sensor_has_had_it(home, clock, monkeypatch):
    def past(connection, key, dag_id, extra):
        at = clock.now() - 60
        run = key, dag_id, f"r{key}", "manual", at, at, "{}", at, at, "success", at, at, -1, ""
        connection.execute(f"INSERT INTO runs VALUES ({','.join('?' * len(run))})", run)
        connection.execute(
            "INSERT INTO tasks VALUES (?, 's', -1, 'success', 1, ?, ?, ?, '1', '')", (key, at, at, extra)
        )

    home.mkdir(exist_ok=True)
    with monkeypatch.context() as patch, closing(sqlite3.connect(home / "aioflow.db")) as connection, connection:
        patch.setattr("aioflow.store.schema.MIGRATIONS", MIGRATIONS[:2])
        for statement in pending_statements(
            0, "", id="INTEGER PRIMARY KEY", serial="INTEGER PRIMARY KEY", clustered=""
        ):
            connection.execute(statement)
        connection.execute("PRAGMA user_version = 2")
        for name in ("ok", "order 1", "order 2"):
            connection.execute("INSERT INTO signals VALUES (?, '1', ?)", (name, clock.now() - 90))
        past(connection, 1, "d", "")
        past(connection, 2, "order", '{"rendered":{"signal":"order 1"}}')
    dags = [approval(), approval("e"), approval("order", signal="order {{ params.id }}")]
    async with Engine(dags, home=home, clock=clock) as engine:
        runs = [await engine.trigger(dag_id) for dag_id in "de"]
        runs += [await engine.trigger("order", conf={"id": id}) for id in (1, 2)]
        assert await outcomes(clock, *runs) == ["waits", 1, "waits", 1]
        first = await engine.get_run("d", "r1")
        await first.clear()
        await engine.send("ok", 2)
        assert await outcomes(clock, runs[0]) == [2] and await state(first) == "success"


@WAYS
@pytest.mark.parametrize("halt", ["pause", "outage"])
@pytest.mark.parametrize("in_time", [True, False])
async def test_a_halt_does_not_change_whether_a_signal_came_in_time(home, clock, way, halt, in_time):
    dag = approval(timeout=60, **way)
    async with AsyncExitStack() as stack:

        async def start(dags):
            await stack.aclose()
            return await stack.enter_async_context(Engine(dags, home=home, clock=clock, grace=0))

        engine = await start([dag])
        await engine.trigger("d", run_id="r")
        await clock.advance(20)
        if halt == "pause":
            await engine.pause("d")
        else:
            engine = await start([])
        await clock.advance(10 if in_time else DAY)
        await engine.send("ok", 7)
        await clock.advance(DAY)
        if halt == "outage":
            engine = await start([dag])
        await engine.unpause("d")
        await clock.advance(0)
        assert (await (await engine.get_run("d", "r")).info()).state == ("success" if in_time else "failed")
        # A send that the first run has not had is kept for the next.
        assert await outcomes(clock, await engine.trigger("d")) == ["waits" if in_time else 7]


async def test_a_held_run_does_not_count_its_time_against_a_signal_or_an_answer(home, clock):
    def version(name):
        with DAG("d") as dag:
            task(dict, task_id=name)() >> [
                SignalSensor(task_id="s", signal="ok", timeout=60),
                ApprovalOperator(task_id="ask", subject="Well?", response_timeout=60),
            ]
        return dag

    async with Engine([version("old")], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(10)
        await deploy(engine, version("new"))
        await clock.advance(DAY)
        await engine.send("ok", 7)
        await engine.answer("d", "r", "ask", "Approve")
        await engine.adopt("d")
        assert await outcomes(clock, run) == [7]
