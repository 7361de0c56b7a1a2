"""`@task(undo=...)` on steps."""

import asyncio
import threading
from functools import partial

import pytest
from support.insides import left_memory
from support.waiting import until

from aioflow import DAG, Engine, publish, receive, sleep, task

DAY = 86400


def booking(calls, broken, dag_id="d", keys=None, task_id="trip", was=None):
    """Each call declares the same names anew, as a restarted program does."""

    def note(what, ti):
        calls.append(what)
        if keys is not None:
            keys.setdefault(what, set()).add(ti.idempotency_key)
        if what in broken:
            raise ValueError(what)

    @task
    async def notify(text, ti):
        note(text, ti)

    @task
    async def release(booked, ti):
        await sleep(3600)
        await notify(f"release {booked}")

    @task(undo=release)
    async def book(what, ti):
        note(what, ti)
        return what

    @task
    async def trip(ti):
        await notify("hello")
        await asyncio.gather(book("flight"), book("hotel"))
        await receive("go")
        return await book("car")

    with DAG(dag_id) as dag:
        trip.override(task_id=task_id, was=was)() >> notify.override(task_id="last")("bye")
    return dag


async def ended(clock, run):
    await clock.advance(DAY)
    return (await run.info()).state


@pytest.mark.parametrize("restarts", [False, True])
async def test_steps_are_undone_latest_first_with_no_replay_of_their_caller(home, clock, restarts):
    calls, others = [], []
    dags = lambda: [booking(calls, ()), booking(others, (), "other")]  # noqa: E731
    async with Engine(dags(), home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(DAY)
        await left_memory(engine)
        await run.cancel()
        await clock.advance(60 if restarts else DAY)
    async with Engine(dags(), home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert await ended(clock, run) == "failed"
        undos = {each.task_id: each.state for each in await run.tasks() if each.task_id.endswith(":undo")}
    assert (calls, others) == (["hello", "flight", "hotel", "release hotel", "release flight"], [])
    assert undos == {"trip:book.2:undo": "success", "trip:book.3:undo": "success"}


@pytest.mark.parametrize(("fault", "named"), [("car", "trip"), ("car", "trip:book.5"), ("bye", "last")])
async def test_a_repair_runs_only_the_undone_steps_again_and_under_new_keys(home, clock, fault, named):
    calls, keys, broken = [], {}, {fault, "release flight"}
    async with Engine([booking(calls, broken, keys=keys)], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.post("go")
        assert await ended(clock, run) == "failed"
        assert calls[calls.index(fault) + 1 :] == ["release car"] * (fault == "bye") + [
            "release hotel",
            "release flight",
        ]
        assert "'trip:book.2:undo'" in (await engine.health()).warnings[0]
        broken.clear()
        calls.clear()
        await run.clear(named, downstream=named != "last")
        assert await ended(clock, run) == "success"
        assert calls == ["release flight", "flight", "hotel", "car", "bye"]
        assert [len(keys[name]) for name in ("hello", "flight", "car")] == [1, 2, 1 + (fault == "bye")]
        calls.clear()
        await run.fail()
        assert (await ended(clock, run), calls) == ("failed", ["release car", "release hotel", "release flight"])


async def test_steps_that_a_clearing_dropped_are_still_undone(home, clock):
    calls = []
    async with Engine([booking(calls, ())], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(DAY)
        await run.clear("trip", steps=True)
        await clock.advance(DAY)
        await run.cancel()
        assert await ended(clock, run) == "failed"
    assert calls == ["hello", "flight", "hotel"] * 2 + ["release hotel", "release flight"] * 2


async def test_a_rename_in_the_middle_of_an_undo_repeats_nothing(home, clock):
    calls = []
    async with Engine([booking(calls, ())], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(DAY)
        await run.cancel()
        await clock.advance(5000)
    async with Engine([booking(calls, (), task_id="tour", was="trip")], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert (await ended(clock, run), calls[3:]) == ("failed", ["release hotel", "release flight"])
        assert not [each for each in await run.tasks() if each.task_id.startswith("trip") and each.state]


async def test_marking_a_whole_run_as_a_success_runs_nothing(home, clock):
    calls = []
    async with Engine([booking(calls, {"bye", "release car"})], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.post("go")
        await ended(clock, run)
        calls.clear()
        await run.mark(None, "success")
        assert (await ended(clock, run), calls, (await engine.health()).warnings) == ("success", [], ())


async def echo(value):
    return value


TWINS = [task(echo, undo=partial(print, bank)) for bank in "ab"]


async def test_a_step_whose_undo_could_not_be_found_again_does_not_run(home):
    @task
    async def inner():
        await task(echo, undo=lambda _: None)(1)

    @task
    async def twin():
        await TWINS[0](1)

    with DAG("d") as dag:
        inner(), twin()
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("d")
        await run.wait()
        assert ["could not be found after a restart" in each.error for each in await run.tasks()] == [True, True]


async def test_a_replay_publishes_nothing_again_and_nor_does_leaving_memory(home, clock):
    passes = []

    @task
    async def step():
        await publish("from a step")

    @task
    async def work():
        passes.append(None)
        await publish(f"pass {len(passes)}")
        await step()
        try:
            for _ in range(2):
                await publish((await receive("m")).payload)
        finally:
            await publish("finally")

    with DAG("d") as dag:
        work()
    for number in range(2):
        async with Engine([dag], home=home, clock=clock) as engine:
            run = await engine.trigger("d", run_id="r")
            await clock.advance(DAY)
            await run.post("m", number)
            await clock.advance(DAY)
            if number:
                await run.clear("work:receive.3")
                await run.post("m", 2)
                seen = [value async for value in run.updates()]
    assert len(passes) > 2
    assert seen == ["pass 1", "from a step", 0, 1, "finally", 2, "finally"]


@pytest.mark.parametrize("ending", ["sibling fails", "cancel", "cancel in a graph", "thread fails"])
async def test_a_thread_that_finishes_after_it_was_told_to_stop_is_undone_before_the_teardown(home, ending):
    calls, began, release = [], threading.Event(), threading.Event()

    def refund(payment):
        calls.append(f"refund {payment}")

    @task(undo=refund)
    def charge():
        began.set()
        release.wait()
        assert ending != "thread fails"
        return "p1"

    @task
    async def ship():
        await until(began.is_set)
        raise ConnectionError

    @task
    async def order():
        await (charge() if ending == "cancel" else asyncio.gather(charge(), ship()))

    with DAG("d") as dag:
        work = charge() if ending == "cancel in a graph" else order()
        work >> task(lambda: calls.append("teardown"), task_id="tidy")().as_teardown()

    async with Engine([dag], home=home) as engine:
        try:
            run = await engine.trigger("d")
            await until(began.is_set)
            if "cancel" in ending:
                await run.cancel()

            async def waits_for_the_thread():
                return "undoes its work once the code of" in await engine.explain("d", run.run_id)

            await until(waits_for_the_thread)
        finally:
            release.set()
        assert await run.wait() == "failed"
    assert calls == ["refund p1"] * (ending != "thread fails") + ["teardown"]
