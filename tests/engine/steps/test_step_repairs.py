import asyncio

import pytest
from support.steps import started, states, workflow

from aioflow import DAG, AirflowNotFoundException, Engine, receive, sleep, task

HOUR = 3600


class Shop:
    def __init__(self, *broken):
        self.calls, self.broken = [], set(broken)

        @task
        async def do(name, *inputs):
            self.calls.append(name)
            assert name not in self.broken, name
            return f"{name}{self.calls.count(name)}"

        self.do = do


@pytest.mark.parametrize("retries", [0, 1])
async def test_another_try_keeps_steps_messages_and_caught_failures_and_reruns_the_failed_step(home, clock, retries):
    shop = Shop("primary", "ship")

    async def main():
        order = (await receive("order")).payload
        try:
            paid = await shop.do("primary")
        except AssertionError:
            paid = await shop.do("fallback")
        try:
            return [order, await shop.do("ship", paid)]
        except AssertionError:
            await shop.do("apologise")
            raise

    async with Engine([workflow(main, retries=retries)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await run.post("order", 7)
        await clock.advance(0)
        shop.broken.clear()
        await (clock.advance(HOUR) if retries else run.clear("main"))
        assert await run.result() == [7, "ship2"]
    assert shop.calls == ["primary", "fallback", "ship", "apologise", "ship"]


@pytest.mark.parametrize("failed", [False, True])
async def test_clearing_a_success_or_with_steps_drops_them(home, clock, failed):
    shop = Shop(*["b"] * failed)

    async def main():
        return [await shop.do("a"), await shop.do("b")]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        shop.broken.clear()
        await run.clear("main", steps=failed)
        assert await run.result() == ["a2", "b2"]
        assert list((await states(run)).values()) == ["success", "removed", "removed", "success", "success"]


@pytest.mark.parametrize("downstream", [False, True])
async def test_clearing_a_nested_step_reruns_it_and_what_depends_on_its_result(home, clock, downstream):
    shop = Shop()

    @task
    async def outer():
        await shop.do("a")
        return await shop.do("b")

    async def main():
        return [await shop.do("c", await outer()), await shop.do("d")]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        step = "main:outer.1" if downstream else "main:outer.1:do.2"
        touched = await run.clear(step, dry_run=True)
        assert [each.task_id for each in touched] == [step, "main"]
        await run.clear(step, downstream=downstream)
        assert await run.result() == ["c2", "d2" if downstream else "d1"]
        with pytest.raises(AirflowNotFoundException, match="no step"):
            await run.clear("main:outer.9")
    assert shop.calls[4:] == (list("abcd") if downstream else list("bc"))


async def test_marking_a_failed_step_resumes_its_task_and_marking_a_sleep_ends_it(home, clock):
    shop = Shop("a")

    async def main():
        given = await shop.do("a")
        await sleep(HOUR)
        return [given]

    with DAG("d") as dag:
        task(lambda value: value, task_id="after")(task(main)())
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await run.mark("main:do.1", "success")
        await clock.advance(60)
        await run.mark("main:sleep.2", "success")
        assert (await run.result(), shop.calls) == ([None], ["a"])


@pytest.mark.parametrize("away", [0, 60])
async def test_clearing_a_step_of_a_waiting_task_replays_that(home, clock, away):
    shop = Shop()

    async def main():
        return [await shop.do("a"), (await receive("go")).name]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(away)
        await run.clear("main:do.1")
        await run.post("go")
        assert await run.result() == ["a2", "go"]


async def test_marking_a_waiting_task_ends_its_calls(home, clock):
    async def main():
        await asyncio.gather(receive("a"), sleep(HOUR))

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        await run.mark("main", "success")
        assert (await run.wait(), await engine.waits()) == ("success", [])


@pytest.mark.parametrize("remedy", ["restore", "adopt", "clear"])
@pytest.mark.parametrize("names", [["b"], ["a"], []])
async def test_a_deploy_that_no_longer_makes_a_recorded_step_holds_the_run(home, clock, remedy, names):
    shop = Shop()

    def version(names):
        async def main():
            results = [await shop.do.override(task_id=name)(name) for name in names]
            if names:
                await sleep(HOUR)
            return results

        return [workflow(main)]

    async with Engine(version(["a", "b"]), home=home, clock=clock) as engine:
        await started(engine, clock)
    async with Engine(version(names), home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await clock.advance(2 * HOUR)
        for _ in range(2):
            assert "no longer makes the call 'main:" in await engine.explain("d", "r")
            await clock.advance(HOUR)
        assert (await run.info()).held
        if remedy != "restore":
            await (engine.adopt("d") if remedy == "adopt" else run.clear("main", steps=True))
            await clock.advance(HOUR)
            assert await run.result() == [f"{name}{1 + (remedy == 'clear')}" for name in names]
            return
    async with Engine(version(["a", "b"]), home=home, clock=clock) as engine:
        assert await (await engine.get_run("d", "r")).result() == ["a1", "b1"]


async def test_a_renamed_task_keeps_its_steps_and_their_keys(home, clock):
    keys = []

    @task(retries=1, retry_delay=HOUR)
    async def charge(ti, idempotency_key):
        keys.append(idempotency_key)
        assert ti.try_number > 1

    async def main():
        await charge()

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        await started(engine, clock)
    with DAG("d") as dag:
        task(main, task_id="order", was="main")()
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(HOUR)
        run = await engine.get_run("d", "r")
        assert await states(run) == {"order": "success", "order:charge.1": "success"}
        assert len(await run.tries("order:charge.1")) == 2
    assert keys[0] == keys[1]
