"""What needs a person, and how much work was done when."""

import asyncio
from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import pytest
from support.insides import around_commits, count
from support.waiting import until

from aioflow import DAG, Engine, InvalidRequest, task
from aioflow.operators import ApprovalOperator
from aioflow.sensors import SignalSensor


def failing(dag_id, task_id="load"):
    with DAG(dag_id) as dag:

        @task(task_id=task_id)
        async def load(params):
            if "error" in params:
                raise ConnectionError(params["error"])

        load()
    return dag


def pooled():
    with DAG("pooled") as dag:

        @task(pool="db")
        async def query():
            pass

        query()
    return dag


async def fail(engine, dag_id, *errors):
    runs = await engine.trigger_many(dag_id, [{"error": error} for error in errors])
    assert {await run.wait() for run in runs} == {"failed"}
    return runs


async def summary(engine, *arguments, **options):
    return [(one.kind, one.cause, one.count) for one in await engine.attention(*arguments, **options)]


async def test_failures_are_grouped_by_cause_across_dags_until_they_are_dealt_with(home, clock):
    async with Engine([failing("a"), failing("b", "send"), pooled()], home=home, clock=clock) as engine:
        await fail(engine, "a", "long ago")
        await clock.advance(timedelta(hours=25))
        await fail(engine, "a", "order 17 got 503", "order 9f3c got 503")
        [other] = await fail(engine, "b", "order 2 got 404")
        await clock.advance(60)
        [last] = await fail(engine, "b", "order 4 got 503")
        await (await engine.trigger("pooled")).cancel()
        assert await summary(engine) == [
            ("failed", "ConnectionError: order 4 got 503", 3),
            ("failed", "ConnectionError: order 2 got 404", 1),
        ]
        [first] = await engine.attention(search="LOAD 503")
        assert first.affected[0] == ("b", last.run_id, "send") and first.latest - first.since == timedelta(minutes=1)
        assert len(await engine.attention("2d")) == 3
        await other.mark("send", "success")
        await other.wait()
        assert [one.id for one in await engine.attention()] == [first.id]
        for period in ("32d", "soon", 5):
            with pytest.raises(InvalidRequest, match="period"):
                await engine.attention(period)


async def test_a_flood_of_failures_hides_no_other_dag(home, monkeypatch):
    monkeypatch.setattr("aioflow.store.queries.attention.MOST", 6)
    async with Engine([failing("a"), failing("b")], home=home) as engine:
        await fail(engine, "b", "rare")
        await fail(engine, "a", *["common"] * 10)
        assert [(one.count, one.capped) for one in await engine.attention()] == [(3, True), (1, False)]


async def test_late_stuck_and_asking_work_is_seen_from_a_follower_and_after_a_restart(home, clock):
    with DAG("slow") as slow:
        SignalSensor(task_id="wait", signal="go", sla=timedelta(minutes=5))
    with DAG("asks") as asks:
        ApprovalOperator(task_id="review", subject="Ship it?")
    dags = [slow, asks, pooled()]
    async with Engine(dags, home=home, clock=clock) as engine:
        late = await engine.trigger("slow")
        await engine.trigger("asks")
        await engine.trigger_many("pooled", [{}] * 2)
        await clock.advance(timedelta(minutes=6))
        assert [kind for kind, *_ in await summary(engine)] == ["late", "asking"]
    async with Engine(dags, home=home, clock=clock) as engine, Engine(home=home, lead=False, clock=clock) as client:
        await clock.advance(timedelta(minutes=11))
        assert await summary(client) == [
            ("late", "Task 'wait' has missed its sla of 0:05:00.", 1),
            ("stuck", "Tasks wait for the pool 'db', which has no slots.", 2),
            ("asking", "Task 'review' waits for an answer.", 1),
        ]
        await engine.set_pool("db", 1)
        await engine.send("go")
        await (await engine.get_run("slow", late.run_id)).wait()
        await clock.advance(1)
        assert [kind for kind, *_ in await summary(client)] == ["asking"]
        assert await count(engine, "late_runs") == 0
    async with Engine(home=home, lead=False) as client:
        assert (await summary(client))[0] == ("broken", "No engine leads this home, so no task runs.", 1)


async def test_the_overview_answers_while_the_leader_does_not(home, monkeypatch):
    async with Engine([failing("a")], home=home) as engine, Engine(home=home, lead=False) as client:
        await fail(engine, "a", "down")
        thaw = asyncio.Event()

        async def frozen(commit, steps):
            await thaw.wait()
            await commit()

        around_commits(monkeypatch, engine, frozen)
        monkeypatch.setattr("aioflow.engine.api.attention.LEADER_TIMEOUT", 0.01)
        try:
            broken, failed = await client.attention()
            assert (broken.kind, failed.kind) == ("broken", "failed") and "leader" in broken.cause
            assert len(await client.activity()) == 60
        finally:
            thaw.set()


async def test_a_schedule_that_is_behind_is_late_unless_it_is_paused(home, clock):
    start = datetime.fromtimestamp(clock.now(), UTC)
    with DAG("hourly", schedule=timedelta(hours=1), start_date=start, max_active_runs=1) as dag:
        SignalSensor(task_id="wait", signal="never")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(timedelta(hours=3, minutes=30))
        assert await summary(engine) == [("late", "A scheduled run is overdue, and has not been made.", 1)]
        await engine.pause("hourly")
        assert await summary(engine) == []


async def test_held_runs_and_broken_files_are_listed(home, tmp_path):
    code = "from aioflow import DAG\nfrom aioflow.sensors import SignalSensor\nwith DAG('shop'):\n"
    code += "    SignalSensor(task_id='{}', signal='a') >> SignalSensor(task_id='last', signal='b')\n"
    (folder := tmp_path / "dags").mkdir()
    (folder / "shop.py").write_text(code.format("paid"))
    async with Engine(folder, home=home) as engine:
        await engine.unpause("shop")
        async with engine.events("shop", state="up_for_reschedule") as events:
            await engine.trigger("shop")
            await anext(events)
    (folder / "shop.py").write_text(code.format("renamed"))
    (folder / "bad.py").write_text("from aioflow import DAG\n1 / 0\n")
    async with Engine(folder, home=home) as engine:
        await until(lambda: engine.attention(search="held"))
        await until(lambda: engine.attention(search="does not load"))
        broken, held = await engine.attention()
        assert broken.kind == "broken" and "bad.py does not load" in broken.cause and "ZeroDivision" in broken.cause
        assert (held.kind, held.count, held.affected[0].dag_id) == ("held", 1, "shop") and "renamed" in held.cause


async def test_activity_counts_each_end_once_and_shows_how_long_the_queue_had_waited(home, clock, monkeypatch):
    await clock.advance(60 - clock.now() % 60)
    dags = [failing("a"), pooled()]
    async with Engine(dags, home=home, clock=clock) as engine:
        await fail(engine, "a", "x", "y")
    async with Engine(dags, home=home, clock=clock) as engine:
        await (await engine.trigger("a")).wait()
        waiting = await engine.trigger("pooled")
        await clock.advance(1)
        commits = []
        around_commits(monkeypatch, engine, lambda commit, steps: commits.append(steps) or commit())
        await clock.advance(299)
        assert [step.queue_age for step in await engine.activity("6min")] == [60, 120, 180, 240, 300, 300]
        assert commits == []
        await engine.set_pool("db", 1)
        await waiting.wait()
        await clock.advance(60)
        expected = [(1, 2, 1, 2, 60), *((0, 0, 0, 0, age) for age in (120, 180, 240, 300)), (1, 0, 1, 0, 300), (0,) * 5]
        assert [astuple(step)[1:] for step in await engine.activity("7min")] == expected
    async with Engine(dags, home=home, clock=clock) as engine:
        assert [astuple(step)[1:] for step in await engine.activity("7min")] == expected
        assert sum(step.tasks_succeeded for step in await engine.activity("31d")) == 2
        await clock.advance(timedelta(days=2))
        await engine.prune("1d")
        assert await count(engine, "activity") == 0
