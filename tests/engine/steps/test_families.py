"""What acts on many runs at once keeps a parent and its child runs consistent."""

from datetime import timedelta

import pytest
from support.steps import workflow

from aioflow import DAG, Engine, Limit, RunFailed, run_dag, sleep, task

HOUR = 3600


async def test_cancel_runs_lets_no_parent_handle_the_end_of_its_child(home, clock):
    calls = []

    @task
    async def note(what):
        calls.append(what)

    async def child():
        await note("child")
        await sleep(HOUR)

    async def main():
        try:
            await run_dag("child")
        except RunFailed:
            await note("fallback")

    dags = [
        workflow(main, dag_options={"max_active_runs": 130}),
        workflow(child, "child", {"limits": [Limit("one", slots=1)]}),
    ]
    async with Engine(dags, home=home, clock=clock) as engine:
        for _ in range(140):
            await engine.trigger("d", labels={"customer": "c7"})
        await clock.advance(5)
        assert await engine.cancel_runs(labels={"customer": "c7"}, dry_run=True) == 270
        await engine.cancel_runs(labels={"customer": "c7"})
        await clock.advance(5)
        assert "fallback" not in calls
        assert (await engine.runs()).total == (await engine.runs(states=["failed"])).total == 270


async def test_clear_runs_repeats_a_childs_work_only_once(home, clock):
    calls = []

    async def child():
        calls.append("child")

    async def main():
        await run_dag("child")

    async with Engine([workflow(main), workflow(child, "child")], home=home, clock=clock) as engine:
        await (await engine.trigger("d", labels={"customer": "c7"})).wait()
        assert await engine.clear_runs(labels={"customer": "c7"}) == 1
        await clock.advance(5)
        assert len(calls) == 2
        assert await engine.clear_runs("child") == 2


@pytest.mark.parametrize("retries", [0, 1])
async def test_pruning_keeps_a_child_that_its_parent_may_resume(home, clock, retries):
    paid, closed = [], [True]

    @task
    async def pay(params):
        paid.append(params["for"])

    @task
    async def ship():
        assert not closed

    with DAG("child") as child:
        pay() >> ship()

    async def main():
        await run_dag(child, {"for": "parent"})

    async with Engine([workflow(main, retries=retries, retry_delay=9 * HOUR), child], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(5)
        await engine.trigger(child, {"for": "another"})
        await clock.advance(5 * HOUR)
        await engine.prune(timedelta(hours=1))
        closed.clear()
        await run.clear(only_failed=True)
        await clock.advance(9 * HOUR)
        assert (await run.wait(), paid) == ("success", ["parent", "another"])
        await engine.trigger(child, {"for": "another"})
        await clock.advance(5)
        await engine.prune(timedelta(hours=1))
        assert [each.conf["for"] for each in (await engine.runs("child")).items] == ["another"] * 2
