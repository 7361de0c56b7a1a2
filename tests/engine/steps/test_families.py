"""What acts on many runs at once keeps a parent and its child runs consistent."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, suppress
from datetime import timedelta

import pytest
from support.faults import PowerCut, on_commit
from support.insides import set_limits
from support.model.insides import deploy
from support.steps import workflow

from aioflow import DAG, Engine, Limit, RunFailed, run_dag, sleep, task
from aioflow.exceptions import EngineStopped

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


@pytest.mark.parametrize("options", [{"limits": [Limit("one", slots=1)]}, {"pool": "one"}])
@pytest.mark.parametrize(("other_dag", "crash"), [("d", False), ("another", False), ("another", True)])
async def test_a_parent_gets_its_slot_back_first_after_a_restart(home, clock, monkeypatch, options, other_dag, crash):
    cut = False

    async def commit(number, write):
        if cut:
            raise PowerCut
        await write()

    @task(**options)
    async def work():
        pass

    async def child():
        await sleep(HOUR)
        await work()

    @task
    async def prepare(params):
        await sleep(params["seconds"])

    @task(**options)
    async def main():
        await run_dag("child")

    dags = [workflow(child, "child", {"max_active_runs": 1})]
    for dag_id in ("another", "d"):
        with DAG(dag_id) as dag:
            prepare() >> main()
        dags.append(dag)
    on_commit(monkeypatch, commit)
    with suppress(EngineStopped, PowerCut):
        async with Engine(dags, home=home, clock=clock) as engine:
            await engine.set_pool("one", 1)
            await engine.trigger(other_dag, {"seconds": 10})
            await engine.trigger("d", {"seconds": 1})
            await clock.advance(100)
            cut = crash
    cut = False
    async with Engine(dags, home=home, clock=clock) as engine:
        await clock.advance(3 * HOUR)
        assert [each.state for each in (await engine.runs()).items] == ["success"] * 4


async def test_a_run_may_not_wait_for_its_own_capped_dag_through_another(home, clock):
    async def main(params):
        if not params:
            await run_dag("child")

    async def child():
        await run_dag("d", {"again": True})

    dags = [workflow(main, dag_options={"max_active_runs": 1}), workflow(child, "child")]
    async with Engine(dags, home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(5)
        assert (await run.info()).state == "failed"
        [failed] = (await engine.runs("child")).items
        assert "DAG 'd' has max_active_runs" in failed.reason


async def test_explain_says_that_a_childs_dag_is_paused(home, clock):
    async def main():
        await run_dag("child")

    async with Engine([workflow(main), workflow(lambda: None, "child")], home=home, clock=clock) as engine:
        await engine.pause("child")
        await engine.trigger("d", run_id="r")
        await clock.advance(5)
        assert "`aioflow unpause child`" in await engine.explain("d", "r")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("change", ["rename", "limit"])
async def test_steps_and_children_borrow_from_a_task_that_a_deploy_has_changed(home, clock, change, depth, restart):
    limits = [Limit("one", slots=1)]

    @task(limits=limits)
    async def work():
        pass

    async def descend(params):
        if params["depth"]:
            await run_dag("child", {"depth": params["depth"] - 1})
        else:
            await sleep(HOUR)
            await work()

    async def main(params):
        await asyncio.gather(sleep(HOUR / 2), descend(params))

    def version(task_id, **options):
        with DAG("d") as dag:
            task(main, task_id=task_id, **options)()
        return dag

    old = version("old", limits=limits) if change == "rename" else version("new")
    new, child = version("new", was="old", limits=limits), workflow(descend, "child")
    async with Engine([old, child], home=home, clock=clock) as engine:
        await engine.trigger("d", {"depth": depth})
        await clock.advance(100)
        if not restart:
            await deploy(engine, new)
            await clock.advance(2 * HOUR)
            states = [each.state for each in (await engine.runs()).items]
    if restart:
        async with Engine([new, child], home=home, clock=clock) as engine:
            await clock.advance(2 * HOUR)
            states = [each.state for each in (await engine.runs()).items]
    assert states == ["success"] * (depth + 1)


def giving(task_id, mapped=False, **options):
    with DAG("child") as dag:
        give = task(lambda value: value, task_id=task_id, **options)
        give.expand(value=[7]) if mapped else give(7)
    return dag


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("task_id", ["old", "new"])
async def test_a_childs_result_is_that_of_the_code_that_it_ran(home, clock, task_id, mapped):
    async def main():
        return await run_dag("child")

    async with Engine([workflow(main), giving("old", mapped)], home=home, clock=clock) as engine:
        await engine.pause("child")
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
    async with Engine([giving("old", mapped)], home=home, clock=clock) as engine:
        await engine.unpause("child")
        await clock.advance(60)
    async with Engine([workflow(main), giving(task_id, not mapped)], home=home, clock=clock) as engine:
        assert await (await engine.get_run("d", "r")).result() == ([7] if mapped else 7)


async def test_a_result_outlasts_a_repair_that_only_renames_its_task(home, clock):
    async with Engine([giving("old")], home=home, clock=clock) as engine:
        run = await engine.trigger("child")
        await run.wait()
        await deploy(engine, giving("new", was="old"))
        assert await run.clear(only_failed=True) == []
        assert await run.result() == 7


@pytest.mark.parametrize("case", ["paused", "gone", "gone from its lane", "gone after it failed"])
async def test_health_names_a_parent_whose_child_cannot_go_on(home, clock, case):
    async def child(params):
        assert case != "gone after it failed"
        await sleep(100 * HOUR)

    async def main():
        await run_dag("child")

    dags = [workflow(main, retries=1, retry_delay=HOUR), workflow(child, "child", {"limits": [Limit("one", slots=1)]})]
    async with Engine(dags, home=home, clock=clock) as engine:
        other = await engine.trigger("child") if case == "gone from its lane" else None
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
        assert (await engine.health()).warnings == ()
        await engine.pause("child")
        if other is not None:
            await other.cancel()
    async with Engine(dags if case == "paused" else dags[:1], home=home, clock=clock) as engine:
        await clock.advance(2 * HOUR)
        warnings = " ".join((await engine.health()).warnings)
        halt = "paused" if case == "paused" else "not loaded"
        assert f"Run 'r' of DAG 'd' waits for DAG 'child', which is {halt}." in warnings
        assert ("1 of its runs waits" in warnings) == (case in ("gone", "gone from its lane"))
        await engine.cancel_runs("d" if case == "gone after it failed" else "child")
        await clock.advance(60)
        assert (await engine.health()).warnings == ()


@pytest.mark.parametrize("through", ["step", "child"])
@pytest.mark.parametrize("slots", [1, 2])
async def test_health_names_the_ring_of_a_deadlock_between_limits(home, clock, through, slots):
    def taking(first, then):
        @task(limits=[Limit(then, slots=slots)])
        async def inner():
            await sleep(HOUR)

        async def main():
            await sleep(10)
            await (inner() if through == "step" else run_dag(child))

        with DAG(f"then_{then}") as child:
            inner()
        return [workflow(main, first, limits=[Limit(first, slots=slots)]), child]

    async with Engine([*taking("a", "b"), *taking("b", "a")], home=home, clock=clock) as engine:
        runs = [await engine.trigger(dag_id, run_id=f"r{number}") for dag_id in "ab" for number in range(slots)]
        await clock.advance(60)
        [warning] = (await engine.health()).warnings
        assert warning.startswith("There is a deadlock")
        for holder, wanted in ("ab", "ba"):
            assert f"of DAG {holder!r}, whose step or child run waits for the limit {wanted!r}" in warning
        await runs[0].cancel()
        await clock.advance(60)
        assert (await engine.health()).warnings == ()
        await clock.advance(5 * HOUR)
        assert {await run.wait() for run in runs[1:]} == {"success"}


@pytest.mark.parametrize("state", ["success", "failed"])
@pytest.mark.parametrize("detach", [False, True])
async def test_marking_a_call_stops_its_child_unless_that_is_detached(home, clock, state, detach):
    async def child():
        await sleep(HOUR)

    async def main():
        await run_dag("child", detach=detach)

    async with Engine([workflow(main), workflow(child, "child")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        await run.mark("main:run_dag.1", state)
        await clock.advance(2 * HOUR)
        assert await run.wait() == state
        assert [each.state for each in (await engine.runs("child")).items] == ["success" if detach else "failed"]


async def test_health_names_runs_of_capped_dags_that_wait_for_each_other(home, clock):
    async def main(params):
        await sleep(5)
        await run_dag(params["child"])

    dags = [workflow(main, dag_id, {"max_active_runs": 1}) for dag_id in "ab"]
    async with Engine(dags, home=home, clock=clock) as engine:
        for dag_id, child in ("ab", "ba"):
            await engine.trigger(dag_id, {"child": child}, "r")
        await clock.advance(60)
        [warning] = (await engine.health()).warnings
        for holder, wanted in ("ab", "ba"):
            assert (
                f"'r' of DAG {holder!r}, whose child run waits for a place under max_active_runs of DAG {wanted!r}"
                in warning
            )


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("slots", [1, 2])
async def test_health_names_the_ring_of_a_deadlock_between_limits_of_dags(home, clock, slots, restart):
    async def main(params):
        await sleep(params.get("after", 0))
        if below := params.get("below"):
            await run_dag(below[0], {"below": below[1:]})

    dags = [workflow(main, name, {"limits": [Limit(name, slots=slots)]}) for name in "ab"] + [workflow(main, "via")]
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Engine(dags, home=home, clock=clock))
        for number in range(slots):
            await engine.trigger("a", {"below": ["via", "b"], "after": 5}, f"r{number}")
            await engine.trigger("b", {"below": ["a"], "after": 5 if number else 100}, f"r{number}")
        await clock.advance(60)
        assert (await engine.health()).warnings == ()
        await clock.advance(60)
        if restart:
            await stack.aclose()
            engine = await stack.enter_async_context(Engine(dags, home=home, clock=clock))
        [warning] = (await engine.health()).warnings
        assert warning.startswith("There is a deadlock")
        for holder, wanted in ("ab", "ba"):
            assert f"of DAG {holder!r}, whose child run waits for the limit {wanted!r}" in warning
        await (await engine.get_run("a", "r0")).cancel()
        await clock.advance(60)
        assert (await engine.health()).warnings == ()
        assert {each.state for each in (await engine.runs("b")).items} <= {"success", "failed"}


@pytest.mark.parametrize("limited", [False, True])
async def test_a_child_that_passes_a_backlog_takes_no_other_run_along(home, clock, monkeypatch, limited):
    set_limits(monkeypatch, task_backlog=2)

    async def main():
        await sleep(60)
        await run_dag("child", {"key": "own"})
        await sleep(HOUR)

    async def work():
        pass

    options = {"limits": [Limit("runs", key="{{ params.key }}", slots=100)] * limited, "max_active_runs": 4}
    dags = [workflow(main, pool="one"), workflow(work, "child", options, pool="one")]
    async with Engine(dags, home=home, clock=clock) as engine:
        await engine.set_pool("one", 1)
        await engine.trigger("d")
        await clock.advance(5)
        for number in range(8):
            await engine.trigger("child", {"key": number})
            await clock.advance(0)
        await engine.pause("child")
        await clock.advance(120)
        await engine.unpause("child")
        await clock.advance(60)
        states = Counter(each.state for each in (await engine.runs("child")).items)
        assert states == {"running": 2, "queued": 6, "success": 1}
        await clock.advance(HOUR)
        assert {each.state for each in (await engine.runs()).items} == {"success"}


async def test_a_child_does_not_queue_behind_a_backlog_that_waits_for_its_parents_slot(home, clock, monkeypatch):
    set_limits(monkeypatch, task_backlog=2)

    async def main():
        await sleep(60)
        await run_dag("child")

    async def work():
        pass

    dags = [workflow(main, pool="one"), workflow(work, "child", pool="one")]
    async with Engine(dags, home=home, clock=clock) as engine:
        await engine.set_pool("one", 1)
        await engine.trigger("d")
        await clock.advance(5)
        for _ in range(4):
            await engine.trigger("child")
        await clock.advance(HOUR)
        assert [each.state for each in (await engine.runs()).items] == ["success"] * 6


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("obstacle", ["limit", "paused", "absent"])
async def test_nor_does_a_child_that_could_not_start_when_it_was_called(home, clock, monkeypatch, obstacle, restart):
    set_limits(monkeypatch, task_backlog=2, queued_page=1)

    async def main():
        await sleep(60)
        await run_dag("child")

    async def work():
        pass

    options = {"limits": [Limit("runs", slots=100)]} if obstacle == "limit" else {}
    dags = [workflow(main, pool="one"), workflow(work, "child", options, pool="one")]
    async with AsyncExitStack() as stack:

        async def start(dags):
            await stack.aclose()
            return await stack.enter_async_context(Engine(dags, home=home, clock=clock))

        engine = await start(dags)
        await engine.set_pool("one", 1)
        await engine.trigger("d")
        await clock.advance(5)
        for _ in range(6):
            await engine.trigger("child")
            await clock.advance(0)
        if obstacle == "paused":
            await engine.pause("child")
        elif obstacle == "absent":
            engine = await start(dags[:1])
        await clock.advance(120)
        if restart:
            engine = await start(dags)
        elif obstacle == "absent":
            await deploy(engine, dags[1])
        await engine.unpause("child")
        await clock.advance(HOUR)
        assert [each.state for each in (await engine.runs()).items] == ["success"] * 8
