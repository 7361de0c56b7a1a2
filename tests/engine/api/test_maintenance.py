import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
from support.embedding import single
from support.faults import on_commit
from support.insides import count, key_of, parked_in_store, set_limits, stored_rows, stored_value
from support.waiting import until

from aioflow import DAG, Engine, task
from aioflow.exceptions import AirflowNotFoundException, EngineStopped, InvalidRequest, StoreDamaged, StoreError
from aioflow.sensors import ExternalTaskSensor, SignalSensor
from aioflow.store.schema import MIGRATIONS

DAY = 86400
START = datetime(2030, 1, 1, tzinfo=UTC)


async def flaky(ti):
    ti.log.info("a line")
    assert ti.try_number > 1


async def db(*arguments):
    argv = [sys.executable, "-c", "from aioflow.cli.main import main; main()", "db", *map(str, arguments)]
    done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("lead", [True, False])
async def test_pruning_takes_old_runs_with_all_their_rows_and_leaves_the_rest(home, clock, lead):
    with DAG("approve") as approve:
        SignalSensor(task_id="wait", signal="go", timeout=90 * DAY)
    dags = [single(flaky, retries=1, retry_delay=0), approve]
    async with Engine(dags, home=home, clock=clock) as leader, Engine(home=home, clock=clock, lead=False) as client:
        engine = leader if lead else client
        live = await leader.trigger("approve")
        old = await leader.trigger_many("one", [None] * 450)
        await clock.advance(10 * DAY)
        new = await leader.trigger("one")
        await clock.advance(DAY)
        planned = await engine.prune("5d", dry_run=True)
        assert await count(engine, "runs") == 452
        assert await engine.prune(timedelta(days=5)) == planned and planned.runs == 450
        by_run = [part.split()[2] for part in ";".join(MIGRATIONS).split(";") if " run BIGINT" in part]
        for table in by_run:
            kept = await stored_rows(engine, f"SELECT DISTINCT run FROM {table}")
            assert {key for (key,) in kept} <= {key_of(live), key_of(new)}, table
        assert "logs" in by_run and "a line" in await new.log("only", try_number=1)
        with pytest.raises(AirflowNotFoundException):
            await old[0].clear()
        async with engine.events(since=0) as events:
            first = await anext(events)
        assert (first.run_id, first.seq) == (new.run_id, planned.events + 1)
        with pytest.raises(InvalidRequest, match="pruned"):
            async with engine.events(since=3) as events:
                await anext(events)
        await engine.send("go")
        assert await live.wait() == "success"


async def test_numbers_go_on_after_the_newest_are_pruned(home, clock):
    async with Engine([single()], home=home, clock=clock) as engine:
        await engine.trigger("one")
        old = await engine.trigger("one", logical_date=START - timedelta(days=1))
        await clock.advance(1)
        await engine.prune(0)
        _, last = await engine.event_range()
        assert (await count(engine, "runs"), await count(engine, "events")) == (1, 1)
    async with Engine([single()], home=home, clock=clock) as engine, engine.events() as events:
        assert key_of(await engine.trigger("one")) > key_of(old)
        assert (await anext(events)).seq == last + 1


async def test_retention_bounds_a_schedule_and_never_repeats_it(home, clock):
    dates = []

    async def note(logical_date):
        dates.append(logical_date)

    dag = single(note, dag_options={"schedule": "@daily", "start_date": START, "catchup": True})
    for _ in range(3):
        async with Engine([dag], home=home, clock=clock, retain="2d") as engine:
            await clock.advance(5 * DAY)
            assert await count(engine, "runs") in (2, 3)
            await engine.prune(0)
            assert await count(engine, "runs") == 1
    assert dates == [START + timedelta(days=n) for n in range(15)]


async def test_pruning_does_not_let_a_run_past_a_failed_predecessor(home, clock):
    async def fail():
        raise ValueError

    dag = single(fail, depends_on_past=True)
    async with Engine([dag], home=home, clock=clock) as engine:
        await (await engine.trigger("one")).wait()
        await engine.trigger("one", run_id="held")
        await clock.advance(DAY)
        assert (await engine.prune(0)).runs == 0


async def test_events_stay_for_a_subscription_and_signals_for_a_live_run(home, clock):
    with DAG("late") as late:
        SignalSensor(task_id="first", signal="go", timeout=90 * DAY) >> SignalSensor(task_id="then", signal="early")
    engine = Engine([single(), late], home=home, clock=clock)
    engine.subscribe("audit", lambda event: None)
    async with engine:
        await (await engine.trigger("one")).wait()
    async with Engine([single(), late], home=home, clock=clock) as engine:
        await engine.send("stale")
        await clock.advance(10 * DAY)
        await engine.send("early")
        await clock.advance(DAY)
        run = await engine.trigger("late")
        await clock.advance(20 * DAY)
        pruned = await engine.prune("5d")
        assert (pruned.events, pruned.signals, pruned.held_by) == (4, 1, "audit")
        await engine.send("go")
        assert await run.wait() == "success"
        await engine.unsubscribe("audit")
        pruned = await engine.prune("5d")
        assert pruned.events and (pruned.signals, pruned.held_by) == (0, None)
        # Once a later run has replaced it, nothing needs the signals that it had.
        await engine.trigger("late")
        for name in ("go", "early"):
            await engine.send(name)
        await clock.advance(10 * DAY)
        assert (await engine.prune("5d")).signals == 2


async def test_a_repair_that_races_a_pruning_gets_the_whole_run_or_none(home, clock):
    async with Engine([single()], home=home, clock=clock) as engine:
        runs = await engine.trigger_many("one", [None] * 60)
        await clock.advance(DAY)

        async def repair(place, run):
            for _ in range(place // 4):
                await run.tasks()
            return await run.clear()

        pruned, *repaired = await asyncio.gather(
            engine.prune("1h"), *(repair(*each) for each in enumerate(runs)), return_exceptions=True
        )
        kept = [run for run, result in zip(runs, repaired, strict=True) if isinstance(result, list)]
        assert pruned.runs == 60 - len(kept)
        for run in kept:
            assert (await run.wait(), len(await run.tries("only"))) == ("success", 2)


@pytest.mark.sqlite
async def test_a_large_run_goes_in_slices_and_an_interrupted_pruning_is_finished(home, clock, monkeypatch):
    set_limits(monkeypatch, pruned_rows=10)
    left, pruning = [], None

    async def watch(number, commit):
        await commit()
        if pruning and not pruning.done():
            left.append(await rows_left())
            if left[-1] == 31:
                pruning.cancel()

    async def rows_left():
        return await stored_value(engine, "SELECT count(*) FROM tasks WHERE run = ?", key_of(old))

    async def same(n):
        return n

    with DAG("wide") as dag:
        task(same).expand(n=list(range(50)))
    on_commit(monkeypatch, watch)
    async with Engine([dag], home=home, clock=clock) as engine:
        old = await engine.trigger("wide")
        await clock.advance(DAY)
        await engine.trigger("wide")
        await clock.advance(1)
        pruning = asyncio.create_task(engine.prune("1h"))
        await asyncio.wait([pruning])
        assert list(dict.fromkeys(left))[:3] == [51, 41, 31] and await rows_left() > 0
        await engine.prune("1h")
        assert await rows_left() == 0


@pytest.mark.parametrize("retain", ["30", 30, "1m", "soon", -1])
def test_an_unclear_retention_is_refused(retain):
    with pytest.raises(InvalidRequest, match="retain"):
        Engine(retain=retain)


@pytest.mark.sqlite
async def test_a_backup_under_load_is_a_home_that_goes_on(home, tmp_path):
    async with Engine([single()], home=home) as engine:
        await engine.set_variable("api_token", "backup-Token-51")
        before = await engine.trigger_many("one", [None] * 500)
        busy = asyncio.create_task(engine.trigger_many("one", [None] * 1500))
        await engine.backup(tmp_path / "copy", with_key=True)
        await busy
        await engine.backup(tmp_path / "plain")
        assert not (tmp_path / "plain/secret.key").exists()
        status, said = await db("backup", tmp_path / "keyless", "--home", home)
        assert status == 0 and "holds no key" in said
        with pytest.raises(InvalidRequest, match="already exists"):
            await engine.backup(tmp_path / "copy")
    assert {path.stat().st_mode & 0o077 for path in [tmp_path / "copy", *(tmp_path / "copy").iterdir()]} == {0}
    async with Engine([single()], home=tmp_path / "copy") as engine:
        assert (await engine.variables())[0].value == "backup-Token-51"
        assert await (await engine.get_run("one", before[-1].run_id)).wait() == "success"
    with pytest.raises(StoreError, match="cannot be decrypted"):
        await Engine(home=tmp_path / "keyless").__aenter__()


async def damage_a_result(home):
    async def large():
        return "x" * 100_000

    async with Engine([single(large)], home=home) as engine:
        await (await engine.trigger("one", run_id="old")).wait()
    damage_the_large_value(home)


def damage_the_large_value(home):
    file = home / "aioflow.db"
    content = file.read_bytes()
    page = (content.index(b"x" * 4000) // 4096 + 2) * 4096
    file.write_bytes(content[:page] + bytes(4096) + content[page + 4096 :])


@pytest.mark.sqlite
async def test_damage_that_a_read_finds_is_reported_and_ends_all_writing(home):
    await damage_a_result(home)
    with pytest.raises(EngineStopped, match="Restore a backup"):
        async with Engine([single()], home=home) as engine:
            with pytest.raises(StoreDamaged):
                await (await engine.get_run("one", "old")).xcom("only")
            health = await engine.health()
            assert not health.store_ok and "is damaged" in health.problems[0]
            await engine.trigger("one", run_id="new")
    async with Engine(home=home, lead=False) as client:
        assert await count(client, "runs") == 1


@pytest.mark.sqlite
async def test_damage_that_a_signal_finds_ends_all_writing(home, clock):
    @task
    async def large():
        return "x" * 100_000

    with DAG("d") as dag:
        large() >> SignalSensor(task_id="s", signal="go")
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d")
        await parked_in_store(engine)
    damage_the_large_value(home)
    with pytest.raises(EngineStopped, match="Restore a backup"):
        async with Engine([dag], home=home, clock=clock) as engine:
            await clock.advance(0)
            with pytest.raises(StoreDamaged):
                await engine.send("go")
            assert not (await engine.health()).store_ok
            await engine.trigger("d")


@pytest.mark.sqlite
async def test_a_follower_that_has_found_damage_dies_instead_of_taking_over(home):
    async def endless():
        await asyncio.Event().wait()

    await damage_a_result(home)
    follower = Engine([single()], home=home)
    with pytest.raises(EngineStopped, match="Restore a backup"):
        async with AsyncExitStack() as stack:
            async with Engine([single(endless)], home=home, grace=0) as leader:
                await leader.trigger("one")
                await stack.enter_async_context(follower)
                with pytest.raises(StoreDamaged):
                    await (await follower.get_run("one", "old")).xcom("only")
            async with asyncio.timeout(60):
                await follower.stopped()


@pytest.mark.sqlite
async def test_a_backup_reports_damage_that_nothing_else_has_read(home, tmp_path):
    await damage_a_result(home)
    async with Engine([], home=home) as engine:
        with pytest.raises(StoreDamaged, match=r"aioflow\.db is damaged"):
            await engine.backup(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.sqlite
async def test_the_commands_prune_with_no_engine_and_refuse_a_mistyped_home(home, tmp_path):
    engine = Engine([single()], home=home)
    engine.subscribe("audit", lambda event: None)
    async with engine:
        for _ in range(2):
            await (await engine.trigger("one")).wait()
    status, said = await db("prune", "--older-than", "0s", "--json", "--home", home)
    assert (status, json.loads(said)["runs"]) == (0, 1)
    assert "audit" in (await db("subscriptions", "--home", home))[1]
    assert [(await db("unsubscribe", "audit", "--home", home))[0] for _ in range(2)] == [0, 2]
    status, said = await db("backup", tmp_path / "copy", "--home", tmp_path / "typo")
    assert status == 2 and "no home" in said and not (tmp_path / "typo").exists()


@pytest.mark.sqlite
async def test_a_store_copied_to_postgres_goes_on_there(home, postgres_url):
    with DAG("approve") as dag:
        SignalSensor(task_id="wait", signal="go")
    url = f"{postgres_url}?schema=moved_by_command"
    async with Engine([dag], home=home) as engine:
        await engine.trigger("approve", run_id="a")
        await until(engine.waits)
        status, said = await db("copy", url, "--home", home)
        assert status == 2 and "Stop it first" in said
    status, said = await db("copy", url, "--home", home)
    assert status == 0 and "Copied 1 run," in said
    async with Engine([dag], home=home, database=url) as engine:
        await engine.send("go")
        assert await (await engine.get_run("approve", "a")).wait() == "success"
        with pytest.raises(InvalidRequest, match="pg_dump"):
            await engine.backup(home / "copy")


@pytest.mark.parametrize("by", [{}, {"external_run_id": "a"}], ids=["date", "id"])
async def test_a_run_stays_while_another_waits_for_its_repair(home, clock, by):
    with DAG("after") as after:
        ExternalTaskSensor(task_id="wait", external_dag_id="one", timeout=90 * DAY, **by)
    async with Engine([single(flaky), after], home=home, clock=clock) as engine:
        failed = await engine.trigger("one", run_id="a", logical_date=START)
        waiting = await engine.trigger("after", logical_date=START)
        await clock.advance(10 * DAY)
        assert (await engine.prune("5d")).runs == 0
        await failed.clear()
        assert await waiting.wait() == "success"
