import asyncio

import pytest
from support import insides
from support.steps import started, states, workflow

from aioflow import DAG, Engine, Limit, RunFailed, receive, run_dag, sleep, task
from aioflow.operators import TriggerDagRunOperator
from aioflow.operators.subdag import SubDagOperator

HOUR = 3600


async def child_state(engine, dag_id="child"):
    [child] = (await engine.runs(dag_id)).items
    return child.state


async def slow_child(params):
    await sleep(HOUR)
    return params.get("n")


async def test_a_child_is_started_once_and_gives_its_result_across_a_restart(home, clock):
    child = workflow(slow_child, "child")

    async def main():
        return await run_dag(child, {"n": 4})

    async with Engine([workflow(main), child], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r", labels={"customer": "c7"})
        await clock.advance(60)
        assert not insides.runs_in_memory(engine)
        assert "of DAG 'child'" in await engine.explain("d", "r")
    async with Engine([workflow(main), child], home=home, clock=clock) as engine:
        await clock.advance(HOUR)
        assert await (await engine.get_run("d", "r")).result() == 4
        assert [each.labels for each in (await engine.runs("child")).items] == [{"customer": "c7"}]


async def test_a_failed_child_raises_and_a_retry_resumes_it(home, clock):
    calls = []

    @task
    async def work(name, after=None):
        calls.append(name)
        assert calls != ["a", "b"], "not yet"
        return name

    with DAG("child") as child:
        work.override(task_id="b").partial(after=work("a")).expand(name=["b"])

    async def main():
        try:
            return await run_dag("child")
        except RunFailed as failure:
            calls.append((failure.task_id, "not yet" in failure.traceback))
            raise

    async with Engine([workflow(main, retries=1), child], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert (await run.result(), calls) == (["b"], ["a", "b", ("b", True), "b"])
        assert await child_state(engine) == "success"


async def test_an_unknown_dag_fails_the_call(home, clock):
    async def main():
        await run_dag("nowhere")

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        with pytest.raises(RunFailed, match="no DAG 'nowhere'"):
            await (await started(engine, clock)).result()


@pytest.mark.parametrize("how", ["run_dag", "detached", "subdag", "trigger"])
async def test_cancelling_a_parent_cancels_its_child_and_clearing_resumes_both(home, clock, how):
    child = workflow(slow_child, "d.main")

    async def main():
        await run_dag(child, detach=how == "detached")

    with DAG("d") as parent:
        if how == "subdag":
            SubDagOperator(task_id="main", subdag=child)
        elif how == "trigger":
            TriggerDagRunOperator(task_id="main", trigger_dag_id="d.main", wait_for_completion=True)
        else:
            task(main)()
    async with Engine([parent] if how == "subdag" else [parent, child], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        await run.cancel()
        await clock.advance(0)
        assert await child_state(engine, "d.main") == ("running" if how == "detached" else "failed")
        await run.clear()
        await clock.advance(HOUR)
        assert await run.wait() == "success"


@pytest.mark.parametrize("kind", ["limit", "pool", "default_pool"])
async def test_a_waiting_task_keeps_its_slots_and_its_steps_and_children_borrow_them_in_turn(home, clock, kind):
    needs = {"limits": [Limit("one", key="{{ params.key }}", slots=1)]} if kind == "limit" else {"pool": kind}
    log = []

    @task(**needs)
    async def inner(params, ti):
        log.append(("in", params["name"]))
        await ti.host.sleep(1)
        log.append(("out", params["name"]))

    @task(**needs)
    async def outer():
        await inner()

    child = workflow(inner.function, "child", **needs)

    async def main(params):
        await asyncio.gather(inner(), outer(), run_dag(child, dict(params)))
        await sleep(HOUR)
        await inner()

    dags = [workflow(main, **needs), child]
    async with Engine(dags, home=home, clock=clock, parallelism=1) as engine:
        await engine.set_pool("default_pool" if kind == "default_pool" else "pool", 1)
        for name in "ab":
            await started(engine, clock, name, key="k", name=name)
        await clock.advance(60)
    async with Engine(dags, home=home, clock=clock, parallelism=1) as engine:
        await clock.advance(3 * HOUR)
        assert {each.state for each in (await engine.runs()).items} == {"success"}
    if kind != "default_pool":
        assert log == [(way, name) for name in "ab" for _ in range(4) for way in ("in", "out")]


async def test_a_step_keeps_to_its_own_limit_and_a_replay_is_no_start_for_a_rate(home, clock):
    times = []

    @task(limits=[Limit("api", key=lambda account: account, rate="1/m")])
    async def call(account):
        times.append((account, clock.now() - began))

    async def main():
        await asyncio.gather(call("a"), call("a"), call("b"))
        await receive("go")

    began = clock.now()
    async with Engine([workflow(main, limits=[Limit("daily", rate="1/d")])], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        assert "has used up its rate" in await engine.explain("d", "r")
        await clock.advance(HOUR)
        assert (await states(run))["main"] == "deferred"
        await run.post("go")
        assert await run.wait() == "success"
    assert times == [("a", 0), ("b", 0), ("a", 60)]
