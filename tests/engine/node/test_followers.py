import asyncio
import os
import sqlite3
import threading
from contextlib import AsyncExitStack, closing

import pytest
from support.embedding import program, single
from support.insides import around, around_commits, count, set_limits, stood_for_election
from support.waiting import until

from aioflow import DAG, Engine, Param, task
from aioflow.exceptions import (
    AirflowNotFoundException,
    EngineStopped,
    InvalidRequest,
    ParamValidationError,
    RunConflict,
    StoreError,
    UnstorableValue,
)
from aioflow.sensors import SignalSensor
from aioflow.store.election import refuse_network_file_system


async def echo(params):
    return params["n"]


def typed():
    return single(echo, dag_options={"params": {"n": Param(0, type="integer")}})


@pytest.fixture(params=["leader", "follower", "client"])
async def caller(request, home):
    async with Engine([typed()], home=home) as leader:
        if request.param == "leader":
            yield leader
            return
        dags = [typed()] if request.param == "follower" else []
        async with Engine(dags, home=home, lead=bool(dags)) as engine:
            assert (await engine.health()).role == request.param
            yield engine


async def test_every_role_has_the_leaders_warnings(home, monkeypatch):
    set_limits(monkeypatch, warnings_timeout=60)
    async with Engine([typed()], home=home) as engine:
        await engine.pause("one")
        await engine.trigger("one")
    async with Engine(home=home) as leader, Engine(home=home) as follower, Engine(home=home, lead=False) as client:
        for engine in (leader, follower, client):
            assert (await engine.health()).warnings == ("DAG 'one' is not loaded, and 1 of its runs waits for it.",)
        assert (await follower.health(ask_leader=False)).warnings == ()


async def test_health_says_so_if_the_leader_gives_no_warnings(home, monkeypatch):
    set_limits(monkeypatch, warnings_timeout=0.01)

    async def never(*_):
        await asyncio.Event().wait()

    around(monkeypatch, "serve_inbox", never)
    async with Engine(home=home), Engine(home=home) as follower:
        assert "its warnings are missing" in (await follower.health()).warnings[0]


async def test_every_role_gives_the_same_results_and_errors(caller, home):
    run = await caller.trigger("one", conf={"n": 7}, run_id="a")
    assert (await run.wait(), await run.xcom("only")) == ("success", 7)
    assert await caller.trigger("one", conf={"n": 7}, run_id="a") == run
    with pytest.raises(RunConflict):
        await caller.trigger("one", conf={"n": 8}, run_id="a")
    with pytest.raises(ParamValidationError, match="'n'"):
        await caller.trigger("one", conf={"n": "seven"})
    with pytest.raises(AirflowNotFoundException, match="Did you mean 'one'"):
        await caller.trigger("onee")
    await run.mark("only", "failed")
    assert await run.wait() == "failed"
    await run.clear()
    assert await run.wait() == "success"
    assert "success" in await caller.explain("one", "a")


async def test_trigger_many_keeps_order_and_can_be_repeated(caller, home):
    confs, ids = [{"n": n} for n in range(450)], [f"r{n}" for n in range(450)]
    first = await caller.trigger_many("one", confs[:10], run_ids=ids[:10])
    runs = await caller.trigger_many("one", iter(confs), run_ids=iter(ids))
    assert runs[:10] == first and [run.run_id for run in runs] == ids
    assert set(await asyncio.gather(*(run.wait() for run in runs))) == {"success"}
    assert await runs[-1].xcom("only") == 449
    assert len({*await caller.trigger_many("one", [None] * 3)}) == 3
    assert await caller.trigger_many("one", []) == []
    assert await count(caller, "runs") == 453


async def test_one_bad_item_of_many_makes_no_run(caller, home):
    await caller.trigger("one", conf={"n": -1}, run_id="r300")
    good, ids = [{"n": n} for n in range(301)], [f"r{n}" for n in range(301)]
    for confs, run_ids, error, message in [
        ([*good, {"n": "x"}], None, ParamValidationError, "'x'"),
        ([*good, {"n": object()}], None, UnstorableValue, "Item 301"),
        (good, ids, RunConflict, "r300"),
        (good, ids[:-1], InvalidRequest, "differ in length"),
        (good[:2], ["a", "a"], InvalidRequest, "twice"),
        (good[0], None, InvalidRequest, "list of confs"),
    ]:
        with pytest.raises(error, match=message):
            await caller.trigger_many("one", confs, run_ids=run_ids)
    assert await count(caller, "runs") == 1


async def test_racing_triggers_from_several_engines_make_one_run_each(home):
    ids = [f"r{n}" for n in range(300)]
    async with Engine([single()], home=home) as one, Engine(home=home, lead=False) as two:
        await asyncio.gather(
            one.trigger_many("one", [None] * 300, run_ids=ids),
            two.trigger_many("one", [None] * 300, run_ids=ids[::-1]),
            *(engine.trigger("one", run_id=run_id) for run_id in ids for engine in (one, two, two, two)),
        )
        assert await count(one, "runs") == 300
        assert await count(one, "inbox") == 0


async def test_a_follower_takes_over_and_its_waits_and_streams_go_on(home):
    with DAG("approve") as dag:
        SignalSensor(task_id="wait", signal="go")
    async with AsyncExitStack() as first:
        await first.enter_async_context(Engine([dag], home=home))
        async with Engine([dag], home=home) as follower, follower.events() as events:
            run = await follower.trigger("approve")
            waiting = asyncio.create_task(run.wait())
            await until(follower.waits)
            await first.aclose()
            await follower.send("go", 5)
            assert (await waiting, await run.xcom("wait"), follower.is_leader) == ("success", 5, True)
            seen = []
            async for event in events:
                seen.append(event.seq)
                if event.task_id is None and event.state == "success":
                    break
            assert seen == list(range(1, len(seen) + 1))


async def test_a_command_left_in_the_inbox_goes_ahead_of_the_next_leaders_own(home, monkeypatch):
    async def deaf(serve):
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        around(patch, "serve_inbox", deaf)
        async with Engine(home=home) as old, Engine(home=home, lead=False) as client:
            unanswered = asyncio.gather(client.set_pool("late", 1), return_exceptions=True)
            await until(lambda: count(old, "inbox"))
    assert isinstance((await unanswered)[0], EngineStopped)

    async def slow_take(take):
        await asyncio.sleep(0.05)
        return await take()

    async def emptied():
        return not await count(new, "inbox")

    around(monkeypatch, "take_inbox", slow_take)
    async with Engine(home=home) as new:
        await new.set_pool("late", 2)
        await until(emptied)
        assert {pool.name: pool.slots for pool in await new.pools()}["late"] == 2


async def test_a_trigger_for_newer_code_waits_for_a_leader_that_has_it(home):
    async with AsyncExitStack() as old:
        leader = await old.enter_async_context(Engine([single()], home=home))
        async with Engine([single(), single(dag_id="new")], home=home) as follower:
            runs = [await follower.trigger("new"), *await follower.trigger_many("new", [None])]
            await leader.trigger("new")
            assert (await runs[0].info()).state == "queued"
            assert "3 of its runs wait" in (await leader.health()).warnings[0]
            await old.aclose()
            assert await runs[0].wait() == "success"


async def test_a_follower_that_takes_over_runs_the_files_as_they_are_now(home, tmp_path):
    file = tmp_path / "flow.py"
    text = "from aioflow import DAG, task\nwith DAG('one'):\n  @task\n  async def only(): return {!r}\n  only()\n"
    file.write_text(text.format("old"))
    async with AsyncExitStack() as old:
        await old.enter_async_context(Engine(file, home=home))
        async with Engine(file, home=home) as follower:
            file.write_text(text.format("newer"))
            await old.aclose()
            run = await follower.trigger("one")
            await run.wait()
            assert await run.xcom("only") == "newer"


async def test_a_client_with_no_leader_queues_runs_and_runs_nothing(home):
    async with Engine([typed()], home=home):
        pass
    async with Engine(home=home, lead=False) as client:
        run = await client.trigger("one", conf={"n": 3})
        with pytest.raises(ParamValidationError):
            await client.trigger("one", conf={"n": "x"})
        assert (await run.info()).state == "queued"

        async def unled():
            return "No engine leads" in "".join((await client.health()).problems)

        await until(unled)
        async with Engine([typed()], home=home):
            assert (await run.wait(), await run.xcom("only")) == ("success", 3)
            assert (await client.health()).ok


async def test_a_busy_client_does_not_keep_an_engine_from_leading(home):
    async with Engine([single()], home=home):
        pass
    async with Engine(home=home, lead=False) as client:
        made = []

        async def flood():
            while not made or made[-1] is not None:
                made.insert(0, await client.trigger("one"))

        floods = [asyncio.create_task(flood()) for _ in range(8)]
        await until(lambda: len(made) > 20)
        async with Engine([single()], home=home) as engine:
            await until(lambda: engine.is_leader)
            made.append(None)
            await asyncio.gather(*floods)
            assert set(await asyncio.gather(*(run.wait() for run in made[:-1]))) == {"success"}
            assert await count(engine, "runs") == len(made) - 1


async def test_a_client_leaves_its_repair_to_the_follower_that_has_the_code(home):
    async with AsyncExitStack() as first:
        await first.enter_async_context(Engine([single()], home=home))
        async with Engine([single()], home=home), Engine(home=home, lead=False) as client:
            run = await client.trigger("one")
            await run.wait()
            await first.aclose()
            await run.clear()
            assert await run.wait() == "success"
            assert len(await run.tries("only")) == 2


async def test_a_wait_in_a_follower_does_not_take_an_end_that_was_undone(home):
    gate = asyncio.Event()

    async def second_time_lucky(ti):
        assert ti.try_number > 1
        await gate.wait()

    async with Engine([single(second_time_lucky)], home=home) as leader, Engine(home=home, lead=False) as client:
        run = await leader.trigger("one", run_id="a")
        await run.wait()
        await run.clear()
        waiting = asyncio.create_task((await client.get_run("one", "a")).wait())
        await client.pools()
        await client.pools()
        gate.set()
        assert await waiting == "success"


async def test_leaving_ends_a_followers_calls_with_a_reason(home):
    with DAG("approve") as dag:
        SignalSensor(task_id="wait", signal="go")
    async with Engine([dag], home=home):
        async with Engine(home=home, lead=False) as client:
            waiting = asyncio.create_task((await client.trigger("approve")).wait())
            await until(client.waits)
        with pytest.raises(EngineStopped):
            await waiting


@pytest.mark.sqlite
async def test_an_outside_write_lock_delays_work_and_fails_nothing(home, monkeypatch):
    set_limits(monkeypatch, lock_wait=0.02)

    async def large():
        return "x" * 12_000_000

    dags = [single(), single(large, "large")]
    async with Engine(dags, home=home) as leader, Engine(dags, home=home) as follower:
        with closing(sqlite3.connect(home / "aioflow.db", isolation_level=None)) as outside:
            outside.execute("BEGIN IMMEDIATE")
            triggers = [asyncio.create_task(engine.trigger("one")) for engine in (leader, follower) * 5]

            async def reported():
                return (await leader.health()).problems

            assert "holding the write lock" in (await until(reported))[0]
            assert not (await follower.runs()).items and not any(trigger.done() for trigger in triggers)
            outside.execute("ROLLBACK")
        assert [await (await trigger).wait() for trigger in triggers] == ["success"] * 10
        assert (await leader.health()).ok
        await (await leader.trigger("large")).wait()
        for _ in range(5):
            await (await follower.trigger("one")).wait()
        assert (home / "aioflow.db-wal").stat().st_size < 10_000_000


@pytest.mark.sqlite
async def test_a_commit_that_is_stuck_at_shutdown_keeps_the_seat_until_it_ends(home, monkeypatch):
    set_limits(monkeypatch, last_commit=0.01, lock_wait=60)
    stuck = asyncio.Event()

    async def watched(commit, steps):
        if "'late'" in repr(steps):
            stuck.set()
        await commit()

    async with AsyncExitStack() as first:
        leader = await first.enter_async_context(Engine([single()], home=home, grace=0))
        async with Engine([single()], home=home) as follower:
            with closing(sqlite3.connect(home / "aioflow.db", isolation_level=None)) as outside:
                outside.execute("BEGIN IMMEDIATE")
                around_commits(monkeypatch, leader, watched)
                trigger = asyncio.create_task(leader.trigger("one", run_id="late"))
                await stuck.wait()
                leaving = asyncio.create_task(first.aclose())
                with pytest.raises(EngineStopped):
                    await trigger
                await stood_for_election(monkeypatch, follower, times=3)
                assert not follower.is_leader
            await leaving
            assert await (await follower.get_run("one", "late")).wait() == "success"


@pytest.mark.sqlite
async def test_a_forked_child_does_not_keep_the_seat_of_its_killed_parent(home, tmp_path):
    script = """
        import asyncio, os, sys, time
        from aioflow import Engine

        async def main():
            async with Engine(home=sys.argv[1]):
                if not os.fork():
                    print(os.getpid())
                    time.sleep(200)
                    os._exit(0)
                await asyncio.Event().wait()

        asyncio.run(main())
    """
    with program(tmp_path / "host.py", script, home) as host:
        child = int(await asyncio.to_thread(host.stdout.readline))
        try:
            async with Engine([single()], home=home) as engine:
                assert not engine.is_leader
                host.kill()
                assert await (await engine.trigger("one")).wait() == "success"
        finally:
            os.kill(child, 9)


@pytest.mark.sqlite
async def test_engines_leave_no_descriptor_thread_or_task_behind(home):
    async def visit():
        async with Engine([single()], home=home), Engine([single()], home=home) as follower:
            follower.subscribe("log", lambda event: None)
            await (await follower.trigger("one")).wait()

    def used():
        return len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())

    await visit()
    before = used()
    threads = set(threading.enumerate())
    for _ in range(3):
        await visit()
    assert used() <= before
    await until(lambda: not [each for each in set(threading.enumerate()) - threads if "AnyIO" not in each.name])


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.sshfs"])
def test_a_home_on_a_network_file_system_is_refused(tmp_path, kind):
    share, mounts = tmp_path / "my share", tmp_path / "mounts"
    point = str(share).replace(" ", "\\040")
    mounts.write_text(f"/dev/a / ext4 rw 0 0\nhost:/x {point} {kind} rw 0 0\n/dev/b {point}/local xfs rw 0 0\n")
    with pytest.raises(StoreError, match="network file system"):
        refuse_network_file_system(share / "home", mounts)
    refuse_network_file_system(share / "local" / "home", mounts)


async def test_a_task_may_trigger_through_its_hosts_engine_during_shutdown(home):
    leaving = asyncio.Event()
    with DAG("parent") as parent:

        @task
        async def spawn():
            await leaving.wait()
            await until(lambda: not engine.is_leader)
            await engine.trigger("one", run_id="child")

        spawn()
    async with Engine([parent, single()], home=home, grace=60) as engine:
        await engine.trigger("parent", run_id="a")
        leaving.set()
    async with Engine([parent, single()], home=home) as engine:
        assert await (await engine.get_run("one", "child")).wait() == "success"
        assert len(await (await engine.get_run("parent", "a")).tries("spawn")) == 1


async def test_a_client_that_has_just_stored_its_own_command_is_not_taken_for_an_engine(home):
    async with Engine([single()], home=home):
        pass
    async with Engine(home=home, lead=False) as client:
        await client.trigger("one")
        health = await client.health()
    assert not health.ok and "No engine leads" in health.problems[0]
