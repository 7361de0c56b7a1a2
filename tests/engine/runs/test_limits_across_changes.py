"""Limits count what was under way before a deploy or a repair."""

import asyncio

import pytest
from support.insides import ask_vouched, lose_dag
from support.model.insides import deploy
from support.steps import workflow

from aioflow import Engine, Limit, sleep, task

HOUR = 3600


def gathering(calls, *limits):
    @task(limits=limits)
    async def call(number):
        calls.append(number)

    async def main():
        await asyncio.gather(*map(call, range(4)))

    return workflow(main)


def sleeping(*limits):
    async def main():
        await sleep(HOUR)

    return workflow(main, dag_options={"limits": limits})


def tenant(**terms):
    return Limit("tenant", key="{{ params.tenant }}", slots=1, **terms)


async def states(engine):
    return {each.run_id: each.state for each in (await engine.runs("d")).items}


async def test_a_steps_rate_outlasts_a_deploy_until_the_new_code_declares_the_step(home, clock):
    calls, hourly = [], Limit("crm", rate="1/h")
    other = workflow(lambda: None, "other", limits=[Limit("crm", slots=10)])
    async with Engine([gathering(calls, hourly), other], home=home, clock=clock) as engine:
        await engine.trigger("d")
        await clock.advance(60)
        await deploy(engine, gathering(calls, hourly))
        await clock.advance(60)
        assert calls == [0]
        assert [(each.rates, each.dag_ids) for each in await engine.limits()] == [(["1/h"], ["d", "other"])]
        await deploy(engine, gathering(calls))
        await engine.trigger("d")
        await clock.advance(60)
        assert len(calls) == 8


async def test_old_code_that_calls_a_step_late_does_not_bring_back_its_terms(home, clock):
    def version(rate):
        @task(limits=[Limit("crm", rate=rate)])
        async def call():
            pass

        async def main(params):
            await sleep(params["seconds"])
            await call()

        return workflow(main)

    async with Engine([version("1/h")], home=home, clock=clock) as engine:
        old = await engine.trigger("d", {"seconds": 10})
        await clock.advance(1)
        await deploy(engine, version("5/s"))
        await engine.trigger("d", {"seconds": 1})
        await clock.advance(60)
        assert [each.rates for each in await engine.limits()] == [["5/s"]]
        assert await old.wait() == "success"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("before", [[], [Limit("all", slots=9)]])
@pytest.mark.parametrize(
    ("overlap", "then"),
    [
        ("queue", {"a1": "running", "a2": "queued"}),
        ("skip", {"a1": "running"}),
        ("replace", {"a1": "failed", "a2": "running"}),
    ],
)
async def test_running_runs_count_under_a_limit_that_a_deploy_adds(home, clock, before, overlap, then, restart):
    changed = sleeping(*before, tenant(overlap=overlap))

    async def go_on(engine):
        for run_id in ("a2", "b1"):
            await engine.trigger("d", {"tenant": run_id[0]}, run_id)
        await clock.advance(60)
        assert await states(engine) == {**then, "b1": "running"}
        await clock.advance(3 * HOUR)
        assert not {"queued", "running"}.intersection((await states(engine)).values())

    async with Engine([sleeping(*before)], home=home, clock=clock) as engine:
        await engine.trigger("d", {"tenant": "a"}, "a1")
        await clock.advance(60)
        if not restart:
            await deploy(engine, changed)
            await go_on(engine)
    if restart:
        async with Engine([changed], home=home, clock=clock) as engine:
            await go_on(engine)


@pytest.mark.parametrize("overlap", ["skip", "replace", "latest"])
async def test_overlap_finds_a_resumed_run_that_waits_for_its_run_after(home, clock, overlap):
    async with Engine([sleeping(tenant(overlap=overlap))], home=home, clock=clock) as engine:
        first = await engine.trigger("d", {"tenant": "a"}, run_after=100)
        await first.cancel()
        await first.clear()
        await engine.trigger("d", {"tenant": "a"}, run_after=100)
        await clock.advance(3 * HOUR)
        assert (await engine.runs("d", states=["success"])).total == 1


def noting(began, overlap, **options):
    async def main(params):
        began.append(params["name"])
        await sleep(HOUR)
        return params["name"]

    return workflow(main, dag_options={"limits": [tenant(overlap=overlap)], **options})


async def ask(engine, names, **options):
    return [await engine.trigger("d", {"tenant": name[0], "name": name}, name, **options) for name in names.split()]


@pytest.mark.parametrize("leader", [False, True])
@pytest.mark.parametrize(
    ("overlap", "results"),
    [
        ("skip", {"a1": "a1", "a2": "a1", "a3": "a1", "b1": "b1", "b2": "b1"}),
        ("replace", {"a3": "a3", "b2": "b2"}),
        ("latest", {"a1": "a1", "a2": "a3", "a3": "a3", "b1": "b2", "b2": "b2"}),
    ],
)
async def test_overlap_applies_to_triggers_made_while_no_engine_has_the_dag(home, clock, overlap, results, leader):
    began = []
    dag = noting(began, overlap)
    async with Engine([dag], home=home, clock=clock) as engine:
        await ask(engine, "a1")
        await clock.advance(60)
        if leader:
            lose_dag(engine, "d")
            await ask_vouched(
                engine, "d", {name: {"tenant": name[0], "name": name} for name in ["a2", "b1", "a3", "b2"]}
            )
            await deploy(engine, dag)
            await clock.advance(3 * HOUR)
    if not leader:
        async with Engine(home=home, clock=clock, lead=False) as client:
            await ask(client, "a2 b1 a3 b2")
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(3 * HOUR)
        assert set(began) == {"a1", *results.values()}
        assert {name: await (await engine.get_run("d", name)).result() for name in results} == results
        await ask(engine, "a2 b1 a3 b2")
        assert not {"queued", "running"}.intersection((await states(engine)).values())


async def test_triggers_without_an_engine_are_debounced_and_go_before_newer_ones(home, clock):
    began = []
    dag = noting(began, "latest")
    async with Engine([dag], home=home, clock=clock):
        pass
    async with Engine(home=home, clock=clock, lead=False) as client:
        await ask(client, " ".join(f"a{number}" for number in range(140)), run_after=30)
        await ask(client, "b1 b2", run_after=30)
    async with Engine([dag], home=home, clock=clock) as engine:
        await ask(engine, "b3", run_after=60)
        await clock.advance(45)
        assert began == ["a139"]
        await clock.advance(3 * HOUR)
        assert set(began) == {"a139", "b3"}


async def test_replaced_runs_are_not_failures_that_pause_their_dag(home, clock):
    dag = noting([], "replace", max_consecutive_failed_dag_runs=2)
    async with Engine([dag], home=home, clock=clock) as engine:
        for name in ("a1", "a2", "a3"):
            await ask(engine, name)
            await clock.advance(60)
        await clock.advance(2 * HOUR)
        assert (await states(engine))["a3"] == "success"
