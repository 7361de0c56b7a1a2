"""`publish` and `run.updates()`."""

import asyncio
from datetime import UTC, datetime

import pytest
from support.embedding import single
from support.insides import stored_rows
from support.waiting import until

from aioflow import DAG, AirflowException, Client, Engine, EngineStopped, InvalidRequest, Notice, publish, task
from aioflow.engine.execution import updates
from aioflow.operators import request_input
from aioflow.secrets import masking


async def all_of(run, since=0):
    return [value async for value in run.updates(since)]


@pytest.mark.parametrize("lead", [True, False])
async def test_each_value_is_read_as_it_comes_and_the_stream_ends_with_the_run(home, lead):
    seen, values = asyncio.Queue(), [1, None, {"at": datetime(2030, 1, 1, tzinfo=UTC)}]

    async def work():
        for value in values:
            await publish(value)
            assert await seen.get() == value

    async with Engine([single(work)], home=home) as leader, Engine(home=home, lead=False) as client:
        run = await (leader if lead else client).trigger("one")
        async for value in run.updates():
            seen.put_nowait(value)
        assert (await run.info()).state == "success"
        assert [await all_of(run, since) for since in (0, 2, 9)] == [values, values[2:], []]
        async with leader.events(since=0, state="published") as events:
            event = await anext(events)
        assert (event.task_id, event.state) == ("only", Notice.PUBLISHED)


async def test_a_client_reads_what_threads_and_gathered_calls_publish_in_order(home):
    with DAG("d") as dag:

        @task
        def blocking():
            publish(None)

        @task
        async def many():
            await asyncio.gather(*map(publish, range(120)))

        blocking() >> many()

    def read():
        with Client(home) as client:
            return list(client.trigger("d").updates())

    async with Engine([dag], home=home):
        assert await asyncio.to_thread(read) == [None, *range(120)]


async def test_a_retry_repeats_nothing_and_all_from_its_first_difference_is_new(home, clock):
    tries = ["abc", "abxc", "abxcd", "ab"]

    async def work(ti):
        await asyncio.gather(*map(publish, tries[ti.try_number - 1]))
        if ti.try_number < 3:
            raise ValueError

    with DAG("d") as dag:
        task(work, retries=1, retry_delay=1)()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        assert await all_of(run) == list("abcxc")
        await run.clear()
        assert await all_of(run, 5) == ["d"]
        await run.clear()
        assert await all_of(run, 6) == ["a", "b"]


async def test_running_again_within_a_try_repeats_nothing_even_if_a_value_has_changed(home, clock):
    calls = []

    async def work():
        calls.append(None)
        await publish(len(calls))
        await request_input(subject="Go on?", options=["OK"], defaults="OK", timeout=3600)
        await publish("done")

    async with Engine([single(work)], home=home, clock=clock) as engine:
        run = await engine.trigger("one")
        await clock.advance(7200)
        assert (await all_of(run), len(calls)) == ([1, "done"], 2)


async def test_a_secret_is_encrypted_and_what_cannot_be_published_is_refused(home, monkeypatch):
    monkeypatch.setattr(updates, "MOST_UPDATES", 1)
    masking.register(secret := "pb-71d0c3a9e4")
    errors = []

    async def work():
        for value in (object(), "x" * 5 * 2**20, secret, "one too many"):
            try:
                await publish(value)
            except AirflowException as error:
                errors.append(str(error))

    with pytest.raises(AirflowException, match="only in a running task"):
        await publish(1)
    async with Engine([single(work)], home=home) as engine:
        run = await engine.trigger("one")
        assert await all_of(run) == [secret]
        assert secret not in str(await stored_rows(engine, "SELECT * FROM updates"))
        for words, error in zip(("publish()", "limit of 4 MB", "is the most"), errors, strict=True):
            assert words in error
        for since in (-1, "1", None):
            with pytest.raises(InvalidRequest, match="since="):
                await all_of(run, since)


async def test_a_stream_that_outlives_its_engine_says_so(home):
    async def work():
        await publish(1)
        await asyncio.Event().wait()

    async def read(run):
        async for value in run.updates():
            seen.append(value)

    seen = []
    async with Engine([single(work)], home=home, grace=0) as engine:
        reading = asyncio.create_task(read(await engine.trigger("one")))
        await until(lambda: seen)
    with pytest.raises(EngineStopped):
        await reading
