"""`Limit` on DAGs: slots and rates for runs, and what `overlap` makes of a trigger."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest
from support.embedding import single
from support.insides import count, limit_keys_in_memory, runs_in_memory
from support.limited import BY_TENANT, Desk
from support.model.insides import deploy
from support.steps import workflow
from support.waiting import until

from aioflow import DAG, DagDefinitionError, Engine, Limit, RunConflict, sleep, task, teardown
from aioflow.operators import EmptyOperator, TriggerDagRunOperator
from aioflow.sensors import SignalSensor


def tenant(**terms):
    return Limit("tenant", key=BY_TENANT, **terms)


def limited(desk, *limits, dag_id="work", **options):
    return desk.dag(dag_id, {"limits": limits, **options})


def parked(*limits):
    with DAG("work", limits=limits) as dag:
        SignalSensor(task_id="wait", name="{{ run_id }}")
    return dag


async def states(engine, dag_id="work"):
    return {info.run_id: info.state for info in (await engine.runs(dag_id)).items}


async def test_each_key_has_its_own_slots_across_dags_and_goes_in_order(home, clock):
    desk, limit = Desk(clock, holds=True), tenant(slots=1)
    async with Engine([limited(desk, limit), limited(desk, limit, dag_id="other")], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2")
        await desk.trigger(engine, "a3", "other")
        await desk.trigger(engine, "a4 b1")
        assert await states(engine) == {"a1": "running", "a2": "queued", "a4": "queued", "b1": "running"}
        why = await engine.explain("work", "a4")
        assert "queued, because the only slot of the limit 'tenant' for the key 'a' is held" in why
        await desk.drain()
        assert desk.started == ["a1", "b1", "a2", "a3", "a4"]
        assert (limit_keys_in_memory(engine), await count(engine, "runs WHERE lane > ''")) == (0, 0)


@pytest.mark.parametrize("shared", ["slots", "rate", "max_active_runs"])
async def test_keys_take_turns_for_what_they_share(home, clock, shared):
    desk = Desk(clock, holds=shared != "rate")
    crm = {"slots": [Limit("crm", slots=1)], "rate": [Limit("crm", rate="1/m")]}.get(shared, [])
    dag = limited(desk, *crm, tenant(slots=3), max_active_runs=None if crm else 1)
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4 a5 b1 b2 c1 c2")
        await desk.drain()
        await clock.advance(600)
    assert desk.started == ["a1", "a2", "b1", "c1", "a3", "b2", "c2", "a4", "a5"]


async def test_a_backlog_stays_out_of_memory_and_ahead_of_no_other_key_even_after_a_restart(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.runs.run_limits.RESTORED_AT_ONCE", 64)
    dag = parked(tenant(slots=2))
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger_many("work", [{"tenant": "a"}] * 500, run_ids=[f"a{number}" for number in range(500)])
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1)
        assert runs_in_memory(engine) == 0
        await engine.trigger("work", {"tenant": "b"}, run_id="b0")
        await engine.send("a1")
        await clock.advance(1)
        assert {info.run_id for info in (await engine.runs("work", states=["running"])).items} == {"a0", "a2", "b0"}
        assert "for the key 'a'" in await engine.explain("work", "a499")
        assert runs_in_memory(engine) <= 1


async def test_a_rate_of_runs_holds_across_a_restart(home, clock):
    desk = Desk(clock)
    dag = limited(desk, tenant(rate="2/m"))
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4 a5")
        await clock.advance(10)
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "b1")
        assert "has used up its rate of 2/m, until 2030-01-01" in await engine.explain("work", "a3")
        await clock.advance(600)
    assert list(zip(desk.started, desk.times, strict=True)) == [
        ("a1", 0), ("a2", 0), ("b1", 10), ("a3", 60), ("a4", 60), ("a5", 120),
    ]  # fmt: skip


async def test_cancel_clear_and_pause_keep_to_the_limit(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1))], home=home, clock=clock) as engine:
        runs = await desk.trigger(engine, "a1 a2 a3 a4")
        await runs["a3"].cancel()
        await desk.release("a1")
        await runs["a3"].clear()
        await runs["a1"].clear()
        await engine.pause("work")
        await desk.release("a2")
        assert not desk.running
        await engine.unpause("work")
        await clock.settle()
        assert desk.running == ["a4"]
        await runs["a4"].cancel()
        await clock.settle()
        await desk.drain()
    assert desk.started == ["a1", "a2", "a4", "a3", "a1"]


async def test_the_next_run_starts_when_one_ends_with_a_skipped_mapping(home, clock):
    with DAG("work", limits=[tenant(slots=1)]) as dag:
        SignalSensor(task_id="wait", name="never") >> task(lambda item: 0, task_id="each").expand(item=[1, 2])
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = await Desk(clock).trigger(engine, "a1 a2")
        await runs["a1"].cancel()
        await clock.settle()
        assert await states(engine) == {"a1": "failed", "a2": "running"}


async def test_a_client_may_cancel_and_trigger_while_no_engine_runs(home, clock):
    dag = parked(tenant(slots=1))
    async with Engine([dag], home=home, clock=clock) as engine:
        await Desk(clock).trigger(engine, "a1 a2 a3")
    async with Engine(home=home, clock=clock, lead=False) as client:
        await (await client.get_run("work", "a2")).cancel()
        await (await client.get_run("work", "a1")).cancel()
        await Desk(clock).trigger(client, "a4 b1")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1)
        assert await states(engine) == {
            "a1": "failed",
            "a2": "failed",
            "a3": "running",
            "a4": "queued",
            "b1": "running",
        }


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("limits", "running"),
    [([], "a1 a2 a3 a4"), ([tenant(slots=2)], "a1 a2"), ([Limit("other", slots=2)], "a1 a2")],
)
async def test_waiting_runs_follow_a_deploy(home, clock, limits, running, restart):
    async with Engine([parked(tenant(slots=1))], home=home, clock=clock) as engine:
        await Desk(clock).trigger(engine, "a1 a2 a3 a4")
        if not restart:
            await deploy(engine, parked(*limits))
            await clock.advance(1)
            found = await states(engine)
    if restart:
        async with Engine([parked(*limits)], home=home, clock=clock) as engine:
            await clock.advance(1)
            found = await states(engine)
    assert sorted(run_id for run_id, state in found.items() if state == "running") == running.split()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("key", "then"),
    [
        (None, "running queued queued"),
        ("{{ params.name }}", "running running running"),
        ("{{ params.absent }}", "failed failed failed"),
    ],
)
async def test_waiting_runs_get_the_key_of_a_deploy(home, clock, key, then, restart):
    changed = parked(Limit("tenant", key=key, slots=1))

    async def go_on(engine):
        await engine.send_many({"a1": None, "b1": None})
        await clock.advance(1)
        found = await states(engine)
        assert sorted(found[run_id] for run_id in ("a2", "a3", "b2")) == sorted(then.split())

    async with Engine([parked(tenant(slots=1))], home=home, clock=clock) as engine:
        await Desk(clock).trigger(engine, "a1 a2 a3 b1 b2")
        if not restart:
            await deploy(engine, changed)
            await go_on(engine)
    if restart:
        async with Engine([changed], home=home, clock=clock) as engine:
            await go_on(engine)


async def test_a_run_that_waits_for_its_run_after_holds_no_slot_and_then_queues(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1))], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1", run_after=60)
        await desk.trigger(engine, "a2")
        await clock.advance(100)
        assert desk.running == ["a2"]
        await desk.drain()
    assert desk.started == ["a2", "a1"]


async def test_a_schedule_that_catches_up_keeps_one_run_waiting_and_ignores_other_keys(home, clock):
    start = datetime(2029, 12, 1, tzinfo=UTC)
    with DAG("work", schedule="@daily", start_date=start, catchup=True, params={"tenant": "own"}) as dag:
        SignalSensor(task_id="wait", name="go", latch=True)
    dag.limits = [tenant(slots=1)]
    async with Engine([dag], home=home, clock=clock) as engine:
        await Desk(clock).trigger(engine, "a1 a2")
        assert sorted((await states(engine)).values()) == ["queued", "queued", "running", "running"]
        assert "still queued for the DAG's limits" in await engine.explain("work")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1)
        assert len(await states(engine)) == 4
        await engine.send("go")
        await clock.advance(60)
        assert (await engine.runs("work", states=["success"])).total >= 33


@pytest.mark.parametrize("restart", [False, True])
async def test_a_tenant_whose_scheduled_runs_wait_holds_up_no_other_schedule(home, clock, restart):
    with DAG("work", schedule=timedelta(hours=1), params={"tenant": "own"}, limits=[tenant(slots=1)]) as dag:
        SignalSensor(task_id="wait", name="{{ params.tenant }}", latch=True)

    async def successes_in_three_hours(engine):
        before = (await engine.runs("work", states=["success"])).total
        await clock.advance(3 * 3600)
        return (await engine.runs("work", states=["success"])).total - before

    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.send("own")
        await engine.set_schedule("stuck", "work", timedelta(minutes=10), conf={"tenant": "stuck"})
        await clock.advance(1800)
        assert restart or await successes_in_three_hours(engine) == 3
    async with Engine([dag], home=home, clock=clock) as engine:
        assert await successes_in_three_hours(engine) == 3


@pytest.mark.parametrize("overlap", ["queue", "skip", "replace", "latest"])
async def test_a_run_whose_key_fails_fails_with_the_reason(home, clock, overlap):
    desk = Desk(clock)
    async with Engine([limited(desk, tenant(slots=1, overlap=overlap))], home=home, clock=clock) as engine:
        run = await engine.trigger("work", {"name": "n"})
        assert await run.wait() == "failed"
        reason = (await run.info()).reason
        assert "The key of the limit 'tenant' cannot be worked out" in reason
        assert "of task" not in reason
    assert not desk.started


async def test_skip_returns_the_live_run_and_remembers_that(home, clock):
    dag, desk = parked(tenant(slots=1, overlap="skip")), Desk(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = await desk.trigger(engine, "a1 a2 b1")
        assert [run.run_id for run in runs.values()] == ["a1", "a1", "b1"]
    async with Engine([dag], home=home, clock=clock) as engine, Engine(home=home, lead=False) as follower:
        assert (await follower.trigger("work", {"tenant": "a"})).run_id == "a1"
        await engine.send("a1")
        await clock.advance(1)
        runs = await desk.trigger(engine, "a2 a3")
        assert [run.run_id for run in runs.values()] == ["a1", "a3"]
        assert (await follower.get_run("work", "a2")).run_id == "a1"
        assert await follower.explain("work", "a2") == "Run 'a1' has ended as success."
        with pytest.raises(RunConflict, match="another conf"):
            await engine.trigger("work", {"tenant": "z"}, run_id="a2")
        assert await states(engine) == {"a1": "success", "b1": "running", "a3": "running"}
        await engine.send_many({"b1": None, "a3": None})
        await clock.advance(60)
        await engine.prune(timedelta(seconds=5))
        assert "a1" not in await states(engine)
        assert await count(engine, "absorbed_triggers") == 0


async def test_skip_does_not_return_a_run_that_has_been_cancelled(home, clock):
    with DAG("work", limits=[tenant(slots=1, overlap="skip")]) as dag:
        wait = SignalSensor(task_id="wait", name="{{ run_id }}")
        wait >> SignalSensor(task_id="tidy", name="tidied").as_teardown()
    async with Engine([dag], home=home, clock=clock) as engine:
        await (await Desk(clock).trigger(engine, "a1"))["a1"].cancel()
        runs = await Desk(clock).trigger(engine, "a2 a3")
        assert [run.run_id for run in runs.values()] == ["a2", "a2"]
        assert await states(engine) == {"a1": "running", "a2": "queued"}
        await engine.send("tidied")
        await clock.advance(1)
        assert await states(engine) == {"a1": "failed", "a2": "running"}


@pytest.mark.parametrize(("overlap", "made"), [("skip", 3), ("latest", 6), ("replace", 30)])
async def test_triggers_at_the_same_moment_see_each_other(home, clock, overlap, made):
    async with Engine([parked(tenant(slots=1, overlap=overlap))], home=home, clock=clock) as engine:
        await engine.trigger("work", {"tenant": 0})
        await clock.advance(1)
        confs = [{"tenant": number % 3} for number in range(14)]
        ids = [f"r{number}" for number in range(14)]
        await asyncio.gather(
            engine.trigger_many("work", [*confs, {"tenant": 2}]),
            *(engine.trigger("work", conf, run_id) for conf, run_id in zip(confs * 2, ids * 2, strict=True)),
        )
        await clock.advance(1)
        found = list((await states(engine)).values())
    assert (len(found), found.count("running")) == (made, 3)


async def test_replace_cancels_the_live_run_and_starts_after_its_teardown(home, clock):
    order = []
    with DAG("work", limits=[tenant(slots=1, overlap="replace")]) as dag:

        @teardown
        async def clean(run_id, ti):
            await ti.host.sleep(10)
            order.append(f"cleaned {run_id}")

        begin = task(lambda run_id: order.append(f"began {run_id}"), task_id="begin")()
        begin >> SignalSensor(task_id="wait", name="never") >> clean().as_teardown(setups=begin)
    async with Engine([dag], home=home, clock=clock) as engine:
        desk = Desk(clock)
        await desk.trigger(engine, "a1")
        runs = await desk.trigger(engine, "a2 a3 a2")
        await clock.advance(60)
        assert await states(engine) == {"a1": "failed", "a2": "failed", "a3": "running"}
        assert "replaced the run" in (await runs["a2"].info()).reason
    assert order == ["began a1", "cleaned a1", "began a3"]


async def test_latest_keeps_one_run_waiting_with_the_newest_conf_and_labels(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1, overlap="latest"))], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2", labels={"version": "old"})
        runs = await desk.trigger(engine, "a3 a4", labels={"version": "new"})
        again = await desk.trigger(engine, "a2 a3")
        assert {run.run_id for run in (*runs.values(), *again.values())} == {"a2"}
        assert [info.run_id for info in (await engine.runs(labels={"version": "old"})).items] == ["a1"]
        [info] = (await engine.runs(labels={"version": "new"})).items
        assert (info.run_id, info.conf["name"]) == ("a2", "a4")
        await desk.drain()
    assert desk.started == ["a1", "a4"]


async def test_latest_leaves_alone_a_waiting_run_whose_task_was_marked(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1, overlap="latest"))], home=home, clock=clock) as engine:
        await (await desk.trigger(engine, "a1 a2"))["a2"].mark("work", "success")
        await clock.advance(60)
        await desk.trigger(engine, "a3 a4")
        await desk.drain()
    assert desk.started == ["a1", "a4"]


async def test_latest_debounces_up_to_ten_times_the_first_delay_across_restarts(home, clock):
    desk = Desk(clock)
    dag = limited(desk, tenant(slots=1, overlap="latest"))
    for names in ("a0 a1 a2 a3 a4 a5", "a6 a7 a8 a9 a10 a11 a12 a13"):
        async with Engine([dag], home=home, clock=clock) as engine:
            for name in names.split():
                await desk.trigger(engine, name, run_after=10)
                await clock.advance(8)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(100)
        assert await states(engine) == {"a0": "success", "a13": "success"}
    assert list(zip(desk.started, desk.times, strict=True)) == [("a12", 100), ("a13", 114)]


async def test_latest_moves_a_run_between_waiting_for_its_time_and_for_a_slot(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1, overlap="latest"))], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1")
        runs = await desk.trigger(engine, "a2", run_after=10)
        await clock.advance(20)
        await desk.trigger(engine, "a3", run_after=50)
        assert (await runs["a2"].info()).run_after == clock.time + timedelta(seconds=50)
        await desk.release("a1")
        assert not desk.running
        await desk.trigger(engine, "a4")
        assert desk.running == ["a4"]
        await desk.drain()
        await clock.advance(600)
        assert await states(engine) == {"a1": "success", "a2": "success"}


@pytest.mark.parametrize("overlap", ["skip", "replace", "latest"])
async def test_child_runs_always_queue(home, clock, overlap):
    desk = Desk(clock, holds=True)
    with DAG("parent") as parent:
        for name in ("a1", "a2", "a3"):
            TriggerDagRunOperator(task_id=name, trigger_dag_id="work", conf={"tenant": "a", "name": name})
    async with Engine([parent, limited(desk, tenant(slots=1, overlap=overlap))], home=home, clock=clock) as engine:
        await (await engine.trigger("parent")).wait()
        await clock.settle()
        assert len(desk.running) == 1
        await desk.drain()
    assert sorted(desk.started) == ["a1", "a2", "a3"]


def test_a_single_run_needs_no_other_engine():
    assert (
        single(dag_options={"limits": [tenant(slots=1, rate="1/h")]}).test(run_conf={"tenant": "a"}).state == "success"
    )


def test_what_could_not_work_is_refused():
    with pytest.raises(DagDefinitionError, match="a trigger can follow only one"):
        DAG("d", limits=[tenant(slots=1, overlap="skip"), Limit("other", slots=1, overlap="latest")])
    with pytest.raises(DagDefinitionError, match="put the limits on the tasks"):
        single(dag_options={"limits": [tenant(slots=1)]}, depends_on_past=True).validate()


@pytest.mark.parametrize(
    ("childs_tenant", "waits", "state"), [("a", True, "failed"), ("b", True, "success"), ("a", False, "success")]
)
async def test_a_run_may_not_wait_for_a_child_that_needs_the_slot_that_it_holds(
    home, clock, childs_tenant, waits, state
):
    with DAG("parent", limits=[tenant(slots=1)]) as parent:
        TriggerDagRunOperator(
            task_id="start", trigger_dag_id="work", conf={"tenant": childs_tenant}, wait_for_completion=waits
        )
    with DAG("work", limits=[tenant(slots=1)]) as child:
        EmptyOperator(task_id="nothing")
    async with Engine([parent, child], home=home, clock=clock) as engine:
        run = await engine.trigger(parent, {"tenant": "a"})
        await clock.advance(60)
        info = await run.info()
        assert (info.state, "could wait for ever" in info.reason) == (state, state == "failed")
        assert list((await states(engine)).values()) == ["success"] * (state == "success")


async def test_an_absorbed_trigger_is_remembered_after_a_deploy_removes_the_limit(home, clock):
    async with Engine([parked(Limit("one", slots=1, overlap="skip"))], home=home, clock=clock) as engine:
        for run_id in "ab":
            await engine.trigger("work", run_id=run_id)
        await deploy(engine, parked())
        assert (await engine.trigger("work", run_id="b")).run_id == "a"
    async with Engine([parked()], home=home, clock=clock) as engine:
        assert (await engine.trigger("work", run_id="b")).run_id == "a"
        assert await states(engine) == {"a": "running"}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("overlap", "started"), [("replace", ["b1", "a2"]), ("skip", ["a1", "b1"])])
async def test_a_run_that_waits_for_its_run_after_is_replaced_or_returned(home, clock, overlap, started, restart):
    desk = Desk(clock)
    dag = limited(desk, tenant(slots=1, overlap=overlap))
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1", run_after=60)
        await desk.trigger(engine, "b1", run_after=70)
        if not restart:
            await desk.trigger(engine, "a2", run_after=80)
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a2", run_after=80)
        await clock.advance(100)
        assert desk.started == started
        assert (limit_keys_in_memory(engine), await count(engine, "runs WHERE lane > ''")) == (0, 0)


@pytest.mark.parametrize(("middle_is_awaited", "state"), [(True, "failed"), (False, "success")])
async def test_nor_may_a_run_wait_for_a_grandchild_that_needs_its_slot(home, clock, middle_is_awaited, state):
    one = Limit("one", slots=1)
    with DAG("top", limits=[one]) as top:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="middle", wait_for_completion=middle_is_awaited)
    with DAG("middle") as middle:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="work", wait_for_completion=True)
    with DAG("work", limits=[one]) as bottom:
        EmptyOperator(task_id="nothing")
    async with Engine([top, middle, bottom], home=home, clock=clock) as engine:
        await engine.trigger(top)
        await clock.advance(200)
        [info] = (await engine.runs(middle)).items
        assert (info.state, "could wait for ever" in info.reason) == (state, state == "failed")


async def test_health_names_a_run_that_has_long_waited_for_a_limit(home, clock):
    async with Engine([parked(Limit("one", slots=1))], home=home, clock=clock) as engine:
        for run_id in "abc":
            await engine.trigger("work", run_id=run_id)
        await clock.advance(500)
        assert not (await engine.health()).warnings
        await clock.advance(200)
        [warning] = (await engine.health()).warnings
        assert "`aioflow why work b`" in warning
        await engine.pause("work")
        assert not (await engine.health()).warnings


async def test_slots_and_a_rate_hold_behind_a_full_pool_and_across_a_restart(home, clock):
    desk = Desk(clock)
    dag = desk.dag("work", {"limits": [tenant(slots=1)]}, pool="db", limits=[Limit("crm", rate="2/m")])
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_pool("db", 0)
        await desk.trigger(engine, "a1 a2 b1 b2 c1 c2")
        await clock.advance(600)
        assert sorted(name for name, state in (await states(engine)).items() if state == "running") == [
            "a1",
            "b1",
            "c1",
        ]
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_pool("db", 9)
        await clock.advance(600)
    assert sorted(desk.started) == ["a1", "a2", "b1", "b2", "c1", "c2"]
    assert all(later - earlier >= 60 for earlier, later in zip(desk.times, desk.times[2:], strict=False))


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("skip", {"a1": "running"}),
        ("replace", {"a1": "failed", "a2": "failed", "a3": "running"}),
        ("latest", {"a1": "running", "a2": "queued"}),
    ],
)
async def test_overlap_applies_to_triggers_in_a_callers_transaction(tmp_path, postgres_url, overlap, expected):
    dag, database = parked(tenant(slots=1, overlap=overlap)), f"{postgres_url}?schema=t{uuid.uuid4().hex}"
    connection = await asyncpg.connect(postgres_url)
    try:
        async with Engine([dag], home=tmp_path, database=database) as engine:
            async with connection.transaction():
                for run_id in "a1", "a2", "a3", "b1":
                    await engine.within(connection).trigger("work", {"tenant": run_id[0]}, run_id=run_id)

            async def settled():
                return await states(engine) == expected | {"b1": "running"}

            await until(settled)
    finally:
        await connection.close()


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("{{ params.tenant }}", "a"),
        ("to {{params['order'].id}}/{{ dag_run.conf.tenant }}", "to 7/a"),
        ("{{ params.region }}", "eu"),
        ("{{ params.order.rush }}{{ params.empty }}", "True"),
        ("{{ params.tenant | upper }}", "A"),
        ("{{ params.tenant }}{# why #}\n", "a"),
        ("{{ params.keys is callable }}", "True"),
    ],
)
async def test_a_key_means_what_jinja_makes_of_it(home, clock, key, text):
    dag = parked(Limit("k", key=key, slots=1))
    dag.params = {"region": "eu"}
    conf = {"tenant": "a", "order": {"id": 7, "rush": True}, "empty": "", "keys": "mine"}
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger_many("work", [conf, conf], run_ids=["first", "second"])
        assert f"for the key {text!r} is held" in await engine.explain("work", "second")


async def test_only_the_next_runs_of_a_key_wait_in_memory_and_not_for_long(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.runs.next_runs.MOST_OF_A_LANE", 3)
    desk = Desk(clock, holds=True)
    async with Engine([limited(desk, tenant(slots=1))], home=home, clock=clock) as engine:
        runs = await desk.trigger(engine, "a1 a2 a3 a4 a5 a6 b1 b2")
        assert runs_in_memory(engine) == 4 + 2
        await runs["a3"].cancel()
        await clock.advance(1)
        assert runs_in_memory(engine) == 3 + 2
        await clock.advance(8)
        await desk.trigger(engine, "b3")
        await clock.advance(2)
        assert runs_in_memory(engine) == 1 + 2
        await clock.advance(10)
        assert runs_in_memory(engine) == 1 + 1
        await desk.drain()
    assert desk.started == ["a1", "b1", "a2", "b2", "a4", "b3", "a5", "a6"]


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("overlap", "catchup", "expected"),
    [
        ("skip", False, {1: "success", 5: "running"}),
        ("replace", False, {1: "failed", 2: "failed", 3: "failed", 4: "failed", 5: "running"}),
        ("skip", True, {1: "success", 2: "running"}),
    ],
)
async def test_overlap_applies_to_the_ticks_of_a_schedule_that_does_not_catch_up(
    home, clock, overlap, catchup, expected, stored, cap
):
    async def slow():
        await sleep(3.5 * 3600)

    await clock.advance(3600 - clock.now() % 3600 + 1)
    began, own = clock.now(), {} if stored else {"schedule": "0 * * * *", "catchup": catchup}
    options = {"limits": [Limit("one", slots=1, overlap=overlap)], "start_date": datetime.fromtimestamp(began - 1, UTC)}
    async with Engine(
        [workflow(slow, "d", options | own | {"max_active_runs": cap})], home=home, clock=clock
    ) as engine:
        if stored:
            await engine.set_schedule("hourly", "d", "0 * * * *", catchup=catchup)
        await clock.advance(5 * 3600 + 100)
        runs = [run for run in (await engine.runs()).items if not catchup or run.state != "queued"]
        assert {round((run.run_after.timestamp() - began) / 3600): run.state for run in runs} == expected


async def test_under_latest_a_slow_schedule_keeps_one_run_waiting(home, clock):
    async with Engine([parked(Limit("one", slots=1, overlap="latest"))], home=home, clock=clock) as engine:
        await engine.set_schedule("hourly", "work", timedelta(hours=1))
        await clock.advance(5 * 3600)
        assert sorted((await states(engine)).values()) == ["queued", "running"]
