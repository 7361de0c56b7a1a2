"""`Limit` on tasks: slots and rates by key, turns between keys, and `RetryAfter`."""

import asyncio
import random
import time
from contextlib import suppress
from email.utils import formatdate

import pytest
from pydantic import BaseModel
from support.embedding import hang, program, single
from support.faults import PowerCut, on_commit
from support.insides import count, limit_keys_in_memory, queued_tasks, runs_in_memory, set_limits, stall
from support.limited import BY_TENANT, Desk
from support.model.insides import deploy
from support.waiting import until

from aioflow import DAG, DagDefinitionError, Engine, EngineStopped, Limit, RetryAfter, task, task_group
from aioflow.operators import BashOperator


def tenant(**terms):
    return Limit("tenant", key=BY_TENANT, **terms)


async def test_each_key_has_its_own_slots_across_dags_and_goes_in_order(home, clock):
    desk, limits = Desk(clock, holds=True), [tenant(slots=2)]
    dags = [desk.dag(limits=limits), desk.dag("other", limits=limits, priority_weight=9)]
    async with Engine(dags, home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4")
        await desk.trigger(engine, "a5 b1", "other")
        runs = await desk.trigger(engine, "a6")
        assert desk.running == ["a1", "a2", "b1"]
        assert [(each.state, each.try_number) for each in await runs["a6"].tasks()] == [("scheduled", 0)]
        async with Engine(home=home, lead=False) as follower:
            why = await follower.explain("work", "a6")
        assert "the 2 slots of the limit 'tenant' for the key 'a' are held by 'work' of work a1" in why
        await desk.drain()
        assert desk.started == ["a1", "a2", "b1", "a3", "a4", "a5", "a6"]


@pytest.mark.parametrize("shared", ["slots", "rate", "pool", "max_active_tasks", "parallelism"])
async def test_keys_take_turns_for_what_they_share(home, clock, shared):
    desk = Desk(clock, holds=shared != "rate")
    crm = {"slots": [Limit("crm", slots=1)], "rate": [Limit("crm", rate="1/m")]}.get(shared, [])
    dag = desk.dag(
        dag_options={"max_active_tasks": 1 if shared == "max_active_tasks" else None},
        limits=[*crm, tenant(slots=3)],
        pool="db" if shared == "pool" else None,
    )
    async with Engine([dag], home=home, clock=clock, parallelism=1 if shared == "parallelism" else 9) as engine:
        await engine.set_pool("db", 1)
        await desk.trigger(engine, "a1 a2 a3 a4 a5 b1 b2 c1 c2")
        await desk.drain()
        await clock.advance(600)
    assert desk.started == ["a1", "a2", "b1", "c1", "a3", "b2", "c2", "a4", "a5"]


async def test_tasks_with_and_without_limits_share_a_pool_in_order(home, clock):
    desk = Desk(clock, holds=True)
    dags = [desk.dag(pool="db", pool_slots=2, limits=[tenant(slots=5)]), desk.dag("plain", pool="db")]
    async with Engine(dags, home=home, clock=clock) as engine:
        await engine.set_pool("db", 1)
        await desk.trigger(engine, "a1")
        await desk.trigger(engine, "p1 p2", "plain")
        assert desk.running == ["p1"]
        await engine.set_pool("db", 2)
        await desk.trigger(engine, "p3 p4", "plain")
        assert {pool.name: pool.waiting for pool in await engine.pools()}["db"] == 4
        await desk.drain()
    assert desk.started == ["p1", "a1", "p2", "p3", "p4"]


async def test_a_task_takes_all_its_limits_or_none(home, clock):
    desk, crm, own = Desk(clock, holds=True), Limit("crm", slots=1), tenant(slots=1, rate="1/h")
    dags = [desk.dag(limits=[own, crm]), desk.dag("local", limits=[own])]
    async with Engine(dags, home=home, clock=clock, grace=0) as engine:
        await desk.trigger(engine, "a1 b1")
        await desk.trigger(engine, "b2", "local")
        assert desk.running == ["a1", "b2"]


async def test_a_cancelled_or_paused_waiter_holds_up_nobody(home, clock):
    desk, limits = Desk(clock, holds=True), [tenant(slots=1)]
    async with Engine([desk.dag(limits=limits), desk.dag("other", limits=limits)], home=home, clock=clock) as engine:
        runs = await desk.trigger(engine, "a1 a2 a3")
        await desk.trigger(engine, "a4", "other")
        await runs["a2"].cancel()
        await engine.pause("work")
        await desk.drain()
        assert desk.started == ["a1", "a4"]
        await engine.unpause("work")
        await clock.settle()
        await desk.drain()
        assert desk.started == ["a1", "a4", "a3"]


async def test_a_deploy_changes_the_terms_and_keeps_the_order(home, clock):
    desk = Desk(clock, holds=True)
    async with Engine([desk.dag(limits=[tenant(slots=1)])], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4")
        await deploy(engine, desk.dag(limits=[tenant(slots=2)]))
        await clock.settle()
        assert desk.running == ["a1", "a2"]
        await deploy(engine, desk.dag())
        await clock.settle()
        assert desk.running == ["a1", "a2", "a3", "a4"]
        await desk.drain()


async def test_declarations_of_one_name_that_differ_all_hold(home, clock):
    desk = Desk(clock)
    dags = [desk.dag(limits=[Limit("crm", rate="2/s")]), desk.dag("other", limits=[Limit("crm", rate="3/m")])]
    async with Engine(dags, home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4 a5 a6")
        await clock.advance(100)
    assert desk.times == [0, 0, 1, 60, 60, 61]


@pytest.mark.parametrize(("rate", "shown", "window"), [("2/10s", "2/10s", 10), ("2/15min", "2/15m", 900)])
async def test_a_window_may_be_several_units_long(home, clock, rate, shown, window):
    desk = Desk(clock)
    async with Engine([desk.dag(limits=[Limit("crm", rate=rate)])], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 a3 a4 a5")
        assert f"its rate of {shown}," in await engine.explain("work", "a5")
        await clock.advance(2 * window)
    assert desk.times == [0, 0, window, window, 2 * window]


async def test_a_pause_just_before_the_code_begins_does_not_shorten_the_window(home, clock):
    began, times = clock.now(), []
    with DAG("work") as dag:

        @task(limits=[Limit("crm", rate="1/m")])
        async def call():
            if not times:
                stall(clock, 5)
            times.append(clock.now() - began)

        call()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger_many(dag, [None, None])
        await clock.advance(600)
    assert times == [5, 65]


async def test_no_window_sees_more_starts_than_the_rate_and_none_is_wasted(home, clock):
    desk, rng = Desk(clock), random.Random(1)
    async with Engine([desk.dag(limits=[Limit("crm", rate="3/m")])], home=home, clock=clock) as engine:
        arrivals = []
        for number in range(30):
            arrivals.append(clock.now() - desk.began)
            runs = await desk.trigger(engine, f"a{number}")
            await clock.advance(rng.choice([0, 1, 7, 50]))
        assert "the limit 'crm' has used up its rate of 3/m, until 2030-01-01" in await engine.explain("work", "a29")
        await clock.advance(1000)
        assert [(each.state, each.try_number) for each in await runs["a29"].tasks()] == [("success", 1)]
    earliest = []
    for arrival in arrivals:
        earliest.append(max(arrival, earliest[-3] + 60 if earliest[2:] else 0))
    assert desk.times == earliest


async def test_a_rate_counts_from_when_the_code_begins(home, clock, monkeypatch):
    desk, slow = Desk(clock), []

    async def commit(number, write):
        await write()
        if slow and slow.pop():
            # A slow disk, between the decision and the start.
            clock._now += 30

    on_commit(monkeypatch, commit)
    async with Engine([desk.dag(limits=[Limit("crm", rate="1/m")])], home=home, clock=clock) as engine:
        await clock.settle()
        slow.append(True)
        await desk.trigger(engine, "a1 a2")
        await clock.advance(200)
    assert desk.times == [30, 90]


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("cut_at", range(1, 7))
async def test_a_rate_holds_across_a_power_cut(home, clock, monkeypatch, cut_at, pipelined):
    desk, left = Desk(clock), [-1]

    async def commit(number, write):
        left[0] -= 1
        if not left[0]:
            raise PowerCut
        await write()

    on_commit(monkeypatch, commit)
    dag = desk.dag(dag_options={"pipelined": pipelined}, limits=[tenant(rate="2/m")])
    with suppress(EngineStopped, PowerCut):
        async with Engine([dag], home=home, clock=clock, grace=0) as engine:
            await engine.pause("work")
            await desk.trigger(engine, "a1 a2 a3 a4 a5")
            left[0] = cut_at
            await engine.unpause("work")
            await clock.advance(70)
    left[0] = -1
    await clock.advance(5)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.unpause("work")
        await clock.advance(600)
        assert {info.state for info in (await engine.runs("work")).items} == {"success"}
    assert all(later - earlier >= 60 for earlier, later in zip(desk.times, desk.times[2:], strict=False)), desk.times


KILLED = """
    import asyncio, sys
    from aioflow import DAG, Engine, Limit, task

    with DAG("calls") as dag:
        task(lambda item: 0, task_id="call", limits=[Limit("crm", rate="3/h")]).expand(item=range(9))

    async def main():
        async with Engine([dag], home=sys.argv[1]) as engine:
            run = await engine.trigger("calls", run_id="once")
            while sum(each.state == "success" for each in await run.tasks()) < 3:
                await asyncio.sleep(0.01)
            print("called", flush=True)
            await asyncio.Event().wait()

    asyncio.run(main())
"""


async def test_a_rate_holds_across_a_kill(home, tmp_path):
    with program(tmp_path / "calls.py", KILLED, home) as child:
        await asyncio.to_thread(lambda: next(line for line in child.stdout if line == "called\n"))
    with DAG("calls") as dag:
        task(lambda item: 0, task_id="call", limits=[Limit("crm", rate="3/h")]).expand(item=range(9))
    async with Engine([dag], home=home) as engine:

        async def waits():
            return "has used up its rate of 3/h" in await engine.explain("calls", "once")

        await until(waits)
        run = await engine.get_run("calls", "once")
        assert sum(each.try_number for each in await run.tasks()) == 3


async def test_idle_keys_are_kept_neither_in_memory_nor_in_the_store(home, clock):
    desk = Desk(clock)
    async with Engine([desk.dag(limits=[tenant(slots=1, rate="5/m")])], home=home, clock=clock) as engine:
        await engine.trigger_many("work", [{"tenant": number // 2, "name": "n"} for number in range(200)])
        await clock.settle()
        assert (limit_keys_in_memory(engine), await count(engine, "limit_marks")) == (100, 200)
        await clock.advance(61)
        assert (limit_keys_in_memory(engine), await count(engine, "limit_marks")) == (0, 0)


async def test_a_parked_sensor_frees_its_slot_and_its_checks_are_one_start(home, clock):
    checks = []
    with DAG("d") as dag:

        @task.sensor(poke_interval=60, mode="reschedule", limits=[Limit("crm", slots=1, rate="2/d")])
        async def ready(run_id):
            checks.append(run_id)
            return checks.count(run_id) == 3

        ready()
    async with Engine([dag], home=home, clock=clock) as engine:
        for run_id in "abc":
            await engine.trigger("d", run_id=run_id)
        await clock.advance(3600)
    assert sorted(checks) == list("aaabbb")


async def test_a_sensor_that_times_out_goes_first_within_its_key(home, clock):
    desk, limits = Desk(clock, holds=True), [tenant(slots=1)]
    with DAG("watch") as watch:
        task.sensor(lambda: False, task_id="s", poke_interval=60, timeout=100, mode="reschedule", limits=limits)()
    async with Engine([watch, desk.dag(limits=limits)], home=home, clock=clock, grace=0) as engine:
        runs = await desk.trigger(engine, "a0", "watch")
        await desk.trigger(engine, "a1 a2 a3")
        await clock.advance(200)
        await desk.release("a1")
        assert ((await runs["a0"].info()).state, desk.running) == ("failed", ["a2"])


class Order(BaseModel):
    region: str


@pytest.mark.parametrize(
    "key", ["{{ order.region }}-{{ suffix }}", lambda order, suffix, run_id, prefix: f"{order.region}{prefix}{suffix}"]
)
@pytest.mark.parametrize("shape", ["positional", "mapped", "group"])
async def test_a_key_sees_the_arguments_of_its_instance(home, clock, key, shape):
    started = []

    @task
    async def orders():
        return [{"region": region} for region in ("eu", "eu", "us")]

    @task(limits=[Limit("region", key=key, rate="1/h")])
    async def ship(order: Order, suffix="x"):
        started.append(order.region)

    with DAG("d") as dag:
        if shape == "mapped":
            ship.partial(suffix="x").expand(order=orders())
        elif shape == "group":
            task_group(lambda each: ship(each), group_id="lanes").expand(each=orders())
        else:
            for region in ("eu", "eu", "us"):
                ship(task(lambda region=region: {"region": region}, task_id="make")())
    async with Engine([dag], home=home, clock=clock, resources={"prefix": "-"}) as engine:
        await engine.trigger("d")
        await clock.settle()
        assert sorted(started) == ["eu", "us"]
        assert "for the key 'eu-x'" in await engine.explain("d", (await engine.runs("d")).items[0].run_id)


async def test_a_mapped_operator_is_keyed_by_its_own_arguments(home):
    limits = [Limit("command", key="{{ bash_command }}", rate="1/h")]
    with DAG("d") as dag:
        BashOperator.partial(task_id="run", limits=limits).expand(bash_command=["true", "true", ":"])
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("d")

        async def settled():
            return [each.state for each in await run.tasks()] == ["success", "scheduled", "success"]

        await until(settled)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (BY_TENANT, "has no attribute 'tenant'"),
        (lambda customer: customer, "Nothing fills the parameter 'customer'"),
        (lambda: object(), "Give text or a number"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_task_whose_key_fails_fails_without_running(home, clock, key, words):
    desk = Desk(clock)
    async with Engine([desk.dag(limits=[Limit("k", key=key, slots=1)])], home=home, clock=clock) as engine:
        run = await engine.trigger("work", {"name": "n"})
        assert await run.wait() == "failed"
        [failed] = await run.tasks()
        assert "The key of the limit 'k' cannot be worked out" in failed.error
        assert words in failed.error
    assert not desk.started


async def test_retry_after_uses_no_retry_and_rests_one_key_across_a_restart(home, clock, caplog):
    desk, limit = Desk(clock), tenant(slots=5)

    async def call(params, ti):
        await desk.work(params, ti)
        if params["name"] == "a1" and ti.try_number < 3:
            raise RetryAfter("100", limit=limit)

    dag = single(call, "work", limits=[limit], retry_on=ValueError)
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, "a1 a2 b1")
        assert desk.started == ["a1", "b1"]
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(99)
        assert "the limit 'tenant' for the key 'a' rests until 2030-01-01" in await engine.explain("work", "a2")
        await clock.advance(200)
        assert {info.state for info in (await engine.runs("work")).items} == {"success"}
    assert sorted(zip(desk.times, desk.started, strict=True))[2:] == [(100, "a1"), (100, "a2"), (200, "a1")]
    assert "up_for_retry" in caplog.text
    assert "Traceback" not in caplog.text


IN_A_PROCESS = """
from aioflow import DAG, Limit, RetryAfter, task

crm = Limit("crm", key=lambda params: params["tenant"], rate="5/s")

with DAG("d") as dag:
    @task(runner="process", limits=[crm])
    def call():
        raise RetryAfter(3600, crm)

    call()
"""


async def test_retry_after_works_from_a_worker_process(home, tmp_path):
    (tmp_path / "flow.py").write_text(IN_A_PROCESS)
    async with Engine(tmp_path / "flow.py", home=home) as engine:
        first = await engine.trigger("d", {"tenant": "a"})

        async def backed_off():
            return [each.notes["retry_at"] for each in await first.tasks() if each.state == "up_for_retry"]

        await until(backed_off)
        assert (await backed_off())[0] > time.time() + 1800
        second = await engine.trigger("d", {"tenant": "a"})
        assert "rests until" in await engine.explain("d", second.run_id)


async def test_retry_after_needs_no_limit_and_refuses_one_that_the_task_lacks(home, clock):
    async def call(ti):
        raise RetryAfter(5) if ti.try_number == 1 else RetryAfter(5, "crm")

    async with Engine([single(call)], home=home, clock=clock) as engine:
        run = await engine.trigger("one")
        await clock.advance(60)
        [found] = await run.tasks()
    assert (found.state, found.try_number) == ("failed", 2)
    assert "names the limit 'crm', which the task does not have" in found.error


@pytest.mark.parametrize("options", [{}, {"pool": "db"}, {"limits": [tenant(slots=99)]}])
async def test_dags_that_hang_leave_room_for_others(home, clock, options):
    desk = Desk(clock, holds=True)
    dags = [desk.dag(**options), desk.dag("second", **options), single()]
    async with Engine(dags, home=home, clock=clock, parallelism=40) as engine:
        await engine.set_pool("db", 99)
        await desk.trigger(engine, " ".join(f"a{number}" for number in range(42)))
        await desk.trigger(engine, "b1 b2 b3 b4 b5", "second")
        assert len(desk.running) == 36 + 2
        assert "what is left stays free for other DAGs" in await engine.explain("work", "a41")
        assert await (await engine.trigger("one")).wait() == "success"
        await desk.drain()
        assert len(desk.started) == 47


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: Limit("crm"), "Give it slots, a rate or both"),
        (lambda: Limit("c rm", slots=1), "cannot be a name"),
        (lambda: Limit("crm", slots=0), "slots must be a whole number from 1"),
        (lambda: Limit("crm", rate="20/week"), "such as '20/s'"),
        (lambda: Limit("crm", rate=20), "such as '20/s'"),
        (lambda: Limit("crm", slots=1, key="tenant"), "the same for everyone"),
        (lambda: Limit("crm", slots=1, key=hang), "plain `def` function"),
        (lambda: Limit("crm", slots=1, overlap="newest"), "one of queue, skip, replace, latest"),
        (lambda: Limit("crm", rate="1/s", overlap="skip"), "Give it slots"),
        (lambda: single(limits=["crm"]), "must be a list of Limit"),
        (lambda: single(limits=[tenant(slots=1), tenant(slots=2)]), "two limits named 'tenant'"),
        (lambda: single(limits=[tenant(slots=1, overlap="skip")]), "tasks always queue"),
        (lambda: RetryAfter(float("nan")), "a number of seconds"),
        (lambda: RetryAfter("soon"), "a number of seconds"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(declare, words):
    with pytest.raises(DagDefinitionError, match=words):
        declare()


def test_retry_after_takes_a_header_that_is_a_date_or_missing():
    assert RetryAfter(None).delay == 60
    assert RetryAfter(-0.2).delay == RetryAfter("-1").delay == 0
    assert RetryAfter("Wed, 21 Oct 2015 07:28:00 GMT").delay == 0
    assert RetryAfter("Fri, 01 Jan 2300 00:00:00 GMT").delay > 86400


@pytest.mark.parametrize("shape", ["task", "group"])
@pytest.mark.parametrize("event", [None, "restart", "cancel", "mark"])
async def test_all_keys_of_a_long_mapping_take_turns_and_few_instances_are_queued(
    home, clock, monkeypatch, shape, event
):
    monkeypatch.setattr("aioflow.core.mappings.QUEUED_AHEAD", 8)
    started, items = [], [f"{key}{number:02}" for key in "abc" for number in range(30)]

    @task(limits=[Limit("tenant", key="{{ item[0] }}", rate="1/m")])
    async def push(item):
        started.append(item)

    with DAG("d") as dag:
        if shape == "task":
            push.expand(item=items)
        else:
            task_group(lambda item: task(lambda _: 0, task_id="after")(push(item)), group_id="g").expand(item=items)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(61)
        assert sorted(started) == ["a00", "a01", "b00", "b01", "c00", "c01"]
        assert queued_tasks(engine, "d") <= 16
        if event == "cancel":
            await run.cancel()
        elif event == "mark":
            await run.mark("push" if shape == "task" else "g.push", "success")
        if event != "restart":
            await clock.advance(1800)
            assert (await run.info()).state != "running"
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1800)
        assert (await engine.runs("d")).items[0].state == ("failed" if event == "cancel" else "success")
    assert len(started) == 6 if event in ("cancel", "mark") else sorted(started, key=lambda item: item[0]) == items


@pytest.mark.parametrize("restart", [False, True])
async def test_one_keys_backlog_waits_in_the_store_in_order_and_holds_back_no_new_run(
    home, clock, monkeypatch, restart
):
    set_limits(monkeypatch, task_backlog=6)
    desk = Desk(clock)
    dag, names = desk.dag(limits=[tenant(rate="1/m")]), [f"{key}{number:02}" for key in "ab" for number in range(40)]
    async with Engine([dag], home=home, clock=clock) as engine:
        await desk.trigger(engine, " ".join(names[:30] + names[40:]))
        await desk.trigger(engine, "c00")
        assert desk.started == ["a00", "b00", "c00"]
        await clock.advance(2)
        assert runs_in_memory(engine) <= 6 * 3
        await clock.advance(1200)
        await desk.trigger(engine, " ".join(names[30:40]))
        if not restart:
            await clock.advance(1200)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(1200 * restart)
    assert sorted(desk.started, key=lambda name: name[0]) == [*names, "c00"]


async def test_a_date_to_retry_after_is_read_by_the_engines_clock(home, clock):
    starts = []

    async def call():
        starts.append(clock.now())
        if len(starts) == 1:
            raise RetryAfter(formatdate(starts[0] + 600, usegmt=True))

    with DAG("d") as dag:
        task(call)()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger(dag)
        await clock.advance(3600)
    assert [at - starts[0] for at in starts] == [0, 600]
