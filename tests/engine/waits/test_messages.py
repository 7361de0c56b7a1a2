"""Posting to a run, and which task takes each message."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from support.insides import around_commits, count, left_memory, stored_rows
from support.model.insides import deploy
from support.steps import workflow

from aioflow import (
    DAG,
    Client,
    DagDefinitionError,
    Engine,
    InvalidRequest,
    Notice,
    RunEnded,
    UnstorableValue,
    receive,
    run_dag,
    sleep,
    task,
    task_group,
)
from aioflow.engine.waits import mailboxes
from aioflow.secrets import masking
from aioflow.sensors import MessageSensor

DAY = 86400


def sensors(*names, **arguments):
    """A chain of sensors, s0 and so on."""
    with DAG("d") as dag:
        above = None
        for number, wanted in enumerate(names):
            sensor = MessageSensor(task_id=f"s{number}", names=wanted, **{"timeout": None, **arguments})
            above = above >> sensor if above else sensor
    return dag


async def taken(clock, run):
    await clock.advance(0)
    found = [await run.xcom(each.task_id) for each in await run.tasks()]
    return [message and message["payload"] for message in found]


@pytest.mark.parametrize("lead", [True, False])
@pytest.mark.parametrize("early", [True, False])
async def test_each_sensor_takes_the_oldest_message_with_one_of_its_names(home, clock, lead, early):
    async with (
        Engine([sensors("b", ["a", "c"], ["c", "a"], "a")], home=home, clock=clock) as leader,
        Engine(home=home, clock=clock, lead=False) as client,
    ):
        await leader.trigger("d", run_id="r", run_after=DAY * early)
        run = await (leader if lead else client).get_run("d", "r")
        for number, name in enumerate("xcaaab"):
            await clock.advance(60)
            assert await run.post(name, number) is True
        await clock.advance(DAY)
        assert await run.wait() == "success"
        assert await run.xcom("s0") == {"name": "b", "payload": 5}
        assert await taken(clock, run) == [5, 1, 2, 3]
        listed = await run.messages()
        assert [(m.seq, m.name, m.payload, m.taken_by) for m in listed.items] == [
            (1, "x", 0, None),
            (2, "c", 1, "s1"),
            (3, "a", 2, "s2"),
            (4, "a", 3, "s3"),
            (5, "a", 4, None),
            (6, "b", 5, "s0"),
        ]
        page = await run.messages(limit=2, offset=3)
        assert ([m.seq for m in page.items], page.total) == ([4, 5], 6)


@pytest.mark.parametrize("early", [0, 30, 100])
async def test_many_sensors_and_posts_at_once_pair_off_in_order(home, clock, early):
    with DAG("d") as dag:
        MessageSensor.partial(task_id="s", timeout=None).expand(names=["m"] * 70)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_after=1)
        await asyncio.gather(*(run.post("m", number, id=str(number)) for number in range(early)))
        await asyncio.gather(clock.advance(1), *(run.post("m", number) for number in range(early, 70)))
        assert await run.wait() == "success"
        assert sorted(message["payload"] for message in await run.xcom("s")) == list(range(70))
        listed = (await run.messages()).items
        assert [m.payload for m in listed] == list(range(max(early, 70)))
        assert sorted(m.map_index for m in listed[:70]) == list(range(70))


async def test_a_repeated_id_adds_nothing_even_after_a_restart_or_the_end(home, clock):
    async with Engine([sensors("m", "m")], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        assert await asyncio.gather(*(run.post("m", n, id="one") for n in range(3))) == [True, False, False]
    async with Engine([sensors("m", "m")], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert [await run.post("m", 7, id="one"), await run.post("m", 8, id="two")] == [False, True]
        assert await taken(clock, run) == [0, 8]
        assert await run.post("m", 8, id="two") is False
        with pytest.raises(RunEnded, match="has ended as success"):
            await run.post("m", 9, id="three")


async def test_a_post_to_a_run_outside_memory_is_one_commit_with_the_sensor_s_end(home, clock):
    async with Engine([sensors("m", "m")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(0)
        await left_memory(engine)
        assert await engine.explain("d", run.run_id) == "Task 's0' waits for a message named 'm'."
        assert [(wait.kind, wait.task_id) for wait in await engine.waits()] == [("message", "s0")]
        await left_memory(engine)
        async with engine.events() as events:
            await run.post("m", 1)
            posted, ended = await anext(events), await anext(events)
        assert (posted.task_id, posted.state, posted.reason) == (None, Notice.POSTED, "m")
        assert (ended.task_id, ended.state) == ("s0", "success")
        commits = await stored_rows(engine, "SELECT last_seq FROM events WHERE last_seq >= ?", posted.seq)
        assert min(commits)[0] >= ended.seq


async def test_a_late_message_writes_no_more_than_the_first(home, clock, monkeypatch):
    with DAG("d") as dag:
        MessageSensor(task_id="s", names="never")
    async with Engine([dag], home=home, clock=clock) as engine:
        run, rows = await engine.trigger("d"), []
        await clock.advance(0)

        async def note(commit, steps):
            rows.append(sum(len(step.rows) for step in steps))
            return await commit()

        around_commits(monkeypatch, engine, note)
        for number in range(60):
            await run.post("m", number)
        assert max(rows[-10:]) <= max(rows[:3])


async def test_a_message_waits_out_a_pause_and_missing_code(home, clock):
    async with Engine([sensors("m", "m")], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(0)
        await engine.pause("d")

    def post():
        with Client(home) as client:
            run = client.get_run("d", "r")
            return [run.post("m", 1), run.post("m", 2), [m.taken_by for m in run.messages().items]]

    assert await asyncio.to_thread(post) == [True, True, ["s0", None]]
    async with Engine([sensors("m", "m")], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert await taken(clock, run) == [None, None]
        await engine.unpause("d")
        assert await taken(clock, run) == [1, 2]


async def test_a_failed_sensor_keeps_its_message_and_a_cleared_success_needs_a_new_one(home, clock):
    faults = ["retried", "failed"]

    def check(context, result):
        if faults:
            raise ValueError(faults.pop())

    async with Engine([sensors("m", retries=1, post_execute=check)], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.post("m", 1)
        await run.post("m", 2)
        await clock.advance(DAY)
        assert await run.wait() == "failed"
        await run.clear()
        assert await taken(clock, run) == [1]
        await run.clear()
        assert await taken(clock, run) == [2]
        await run.clear()
        assert await taken(clock, run) == [None]


async def test_a_clearing_that_drops_steps_drops_a_failed_sensor_s_message(home, clock):
    def check(context, result):
        assert result["payload"] > 1

    async with Engine([sensors("m", post_execute=check)], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_after=1)
        for number in (1, 2):
            await run.post("m", number)
        await clock.advance(1)
        assert await run.wait() == "failed"
        await run.clear(steps=True)
        assert await taken(clock, run) == [2]


async def test_a_sensor_that_has_timed_out_or_been_marked_takes_nothing(home, clock):
    with DAG("d") as dag:
        MessageSensor(task_id="late", names="m", timeout=60, soft_fail=True)
        MessageSensor(task_id="marked", names="m")
        MessageSensor(task_id="patient", names="m")
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.post("other")
        await clock.advance(61)
        await run.mark("marked", "success")
        await run.post("m", 1)
        assert await taken(clock, run) == [None, None, 1]


async def test_each_iteration_of_a_loop_takes_the_next_message(home, clock):
    async def stop(loop):
        return loop.result["name"] == "stop"

    with DAG("d") as dag:
        task_group("g")(lambda: MessageSensor(task_id="s", names=["go", "stop"]).output).loop(
            max_iterations=9, until=stop
        )
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        for number, name in enumerate(["go", "go", "stop"]):
            await run.post(name, number)
        assert await run.wait() == "success"
        assert [message["payload"] for message in await run.xcom("g.s")] == [0, 1, 2]


async def test_secrets_are_encrypted_and_messages_go_with_their_run(home, clock):
    masking.register(secret := "mk-5be1c07d93")
    async with Engine([sensors("go", f"for {secret}")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.post(f"for {secret}", secret, id=secret)
        await clock.advance(0)
        await left_memory(engine)
        await run.post("go")
        assert await taken(clock, run) == [None, secret]
        for table in ("messages", "events", "waits"):
            assert secret not in str(await stored_rows(engine, f"SELECT * FROM {table}"))
        await run.wait()
        await clock.advance(9 * DAY)
        later = await engine.trigger("d")
        for name in ("go", "other", f"for {secret}"):
            await later.post(name)
        await clock.advance(60)
        await engine.prune("1d")
        assert await count(engine, "messages") == 3


async def test_bad_posts_are_refused(home, clock, monkeypatch):
    monkeypatch.setattr(mailboxes, "MOST_MESSAGES", 1)
    async with Engine([sensors("never")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        for name, message_id in (("", None), (7, None), ("a\0", None), ("m", 7), ("m", "")):
            with pytest.raises(InvalidRequest, match="printable text"):
                await run.post(name, id=message_id)
        for payload in (object(), "x" * 5 * 2**20):
            with pytest.raises(UnstorableValue, match="The message's payload"):
                await run.post("m", payload)
        await run.post("m")
        with pytest.raises(InvalidRequest, match="which is the most"):
            await run.post("m")
        assert (await run.messages()).total == 1


async def test_a_sensor_needs_names_and_a_task_of_its_own(home, clock):
    with DAG("d") as dag:
        for arguments in ({"names": []}, {"names": 7}, {"names": "m", "mode": "poke"}):
            with DAG("bad"), pytest.raises(DagDefinitionError, match="Sensor 's' has"):
                MessageSensor(task_id="s", **arguments)
        MessageSensor(task_id="empty", names="{{ '' }}")

        @task
        async def by_hand(**context):
            await MessageSensor(task_id="inner", names="m").execute(context)

        by_hand()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.wait()
        errors = {each.task_id: each.error for each in await run.tasks()}
        assert "Nothing could post" in errors["empty"]
        assert "await receive()" in errors["by_hand"]


@pytest.mark.parametrize("halt", ["pause", "outage"])
@pytest.mark.parametrize(("posted_after", "expected"), [(30, "in time"), (DAY, None)])
async def test_a_halt_does_not_change_whether_a_message_came_in_time(home, clock, halt, posted_after, expected):
    with DAG("d") as dag:
        MessageSensor(task_id="sensor", names="a", timeout=60, soft_fail=True)

        @task
        async def call():
            return (message := await receive("b", timeout=60)) and {"payload": message.payload}

        call()

    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger(dag, run_id="r")
        await clock.advance(20)
        await engine.pause("d") if halt == "pause" else None
    async with Engine([dag] if halt == "pause" else [], home=home, clock=clock) as engine:
        await clock.advance(posted_after - 20)
        for name in "ab":
            await (await engine.get_run("d", "r")).post(name, "in time")
        await clock.advance(DAY)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.unpause("d")
        run = await engine.get_run("d", "r")
        await clock.advance(0)
        assert (await run.info()).state == "success"
        assert [(got := await run.xcom(name)) and got["payload"] for name in ("sensor", "call")] == [expected] * 2
        assert [bool(each.taken_by) for each in (await run.messages()).items] == [bool(expected)] * 2


async def test_a_held_run_does_not_count_its_time_against_a_message(home, clock):
    def version(name):
        with DAG("d") as dag:
            task(dict, task_id=name)() >> MessageSensor(task_id="sensor", names="a", timeout=60)
        return dag

    async with Engine([version("old")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(10)
        await deploy(engine, version("new"))
        await clock.advance(DAY)
        await run.post("a", 7)
        await engine.adopt("d")
        await clock.advance(0)
        assert (await run.xcom("sensor"))["payload"] == 7


@pytest.mark.parametrize("halt", ["pause", "outage"])
@pytest.mark.parametrize("timer", [lambda: sleep(60), lambda: receive("b", timeout=60)], ids=["sleep", "timeout"])
@pytest.mark.parametrize("turn", [1, -1])
@pytest.mark.parametrize(("posted_after", "winner"), [(30, "message"), (DAY, "timer")])
async def test_a_halt_does_not_change_who_wins_a_race(home, clock, halt, timer, turn, posted_after, winner):
    async def main():
        calls = [("timer", timer()), ("message", receive("a"))][::turn]
        racers = [asyncio.create_task(call, name=name) for name, call in calls]
        [first], _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(racers)
        await sleep(DAY)
        return first.get_name()

    async with Engine([dag := workflow(main)], home=home, clock=clock) as engine:
        await engine.trigger(dag, run_id="r")
        await clock.advance(20)
        await engine.pause("d") if halt == "pause" else None
    async with Engine([dag] if halt == "pause" else [], home=home, clock=clock) as engine:
        await clock.advance(posted_after - 20)
        await (await engine.get_run("d", "r")).post("a")
        await clock.advance(DAY)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.unpause("d")
        await clock.advance(2 * DAY)
        assert await (await engine.get_run("d", "r")).xcom("main") == winner


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("posted_after", "order"), [(100, ["a", "a", "child"]), (2 * DAY, ["child", "a", "a"])])
async def test_a_child_that_ends_during_a_pause_keeps_its_place_among_messages(
    home, clock, restart, posted_after, order
):
    @task
    async def nap():
        await sleep(DAY)

    with DAG("child") as child:
        nap()

    async def main():
        seen = []

        async def listen():
            for _ in range(2):
                seen.append((await receive("a")).name)

        async def follow():
            await run_dag(child)
            seen.append("child")

        await asyncio.gather(listen(), follow())
        await sleep(DAY)
        return seen

    dags = [workflow(main), child]
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Engine(dags, home=home, clock=clock))
        run = await engine.trigger("d", run_id="r")
        await clock.advance(20)
        await engine.pause("d")
        await clock.advance(posted_after)
        await run.post("a")
        await run.post("a")
        await clock.advance(2 * DAY)
        if restart:
            await stack.aclose()
            engine = await stack.enter_async_context(Engine(dags, home=home, clock=clock))
        await engine.unpause("d")
        await clock.advance(2 * DAY)
        assert await (await engine.get_run("d", "r")).xcom("main") == order
