"""Ordinary asyncio code, which a replay must take as it comes."""

import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum

import pytest
from pydantic import BaseModel
from support import insides
from support.steps import started, states, workflow

from aioflow import Engine, RunFailed, receive, run_dag, sleep, task

HOUR = 3600


@pytest.fixture
def calls():
    return []


@pytest.fixture
def echo(calls):
    @task
    async def echo(value):
        calls.append(value)
        return value

    return echo


async def test_a_loop_over_a_set_may_go_in_another_order(home, clock, calls, echo):
    orders = [[3, 1, 2], [2, 3, 1], [1, 2, 3]]

    async def main():
        got = {n: await echo(await echo(n) * 10) for n in orders.pop()}
        await sleep(HOUR)
        await echo("next")
        await sleep(HOUR)
        return sorted(got.items())

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(3 * HOUR)
        assert (await run.info()).state == "success"
        assert await run.result() == [(1, 10), (2, 20), (3, 30)]
    assert (orders, calls) == ([], [1, 10, 2, 20, 3, 30, "next"])


@pytest.mark.parametrize("kept", ["singly", "in a list", "in a group"])
async def test_a_branch_that_has_made_no_call_yet_keeps_its_task_in_memory(home, clock, calls, echo, kept):
    go = asyncio.Event()

    async def reminder():
        await go.wait()
        await echo("reminded")

    async def main():
        if kept == "in a group":
            async with asyncio.TaskGroup() as group:
                group.create_task(reminder())
                await receive("stop")
            return
        branch = asyncio.create_task(reminder()) if kept == "singly" else [asyncio.create_task(reminder())]
        await receive("stop")
        await (branch if kept == "singly" else branch[0])

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(HOUR)
        assert (await states(run))["main"] == "running"
        go.set()
        await asyncio.sleep(0)
        await clock.advance(2 * HOUR)
        assert (calls, insides.runs_in_memory(engine)) == (["reminded"], 0)


async def test_a_cancelled_branch_gets_to_its_clean_up_step_in_a_replay_too(home, clock, calls, echo):
    async def listen():
        try:
            await receive("never")
        finally:
            await echo("tidied")

    async def main():
        branch = asyncio.create_task(listen())
        await sleep(HOUR)
        branch.cancel()
        await asyncio.wait([branch])
        await sleep(HOUR)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(3 * HOUR)
        assert ((await run.info()).state, calls) == ("success", ["tidied"])


async def test_a_run_may_not_wait_for_its_own_dag_under_a_cap_on_runs(home, clock):
    async def main():
        await run_dag("d")

    async with Engine([workflow(main, dag_options={"max_active_runs": 1})], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        assert "could wait for ever" in (await run.info()).reason
        assert "From the call 'main:run_dag.1'" in await run.log("main")


class Tags(BaseModel):
    tags: dict[str, set[int]]


@dataclass
class Basket:
    items: set[int]


class Colour(Enum):
    RED = 1


@pytest.mark.parametrize(
    "wrap",
    [lambda s: Tags(tags={"a": s}), Basket, lambda s: {(1, 2): s, "colour": Colour.RED}],
    ids=["model", "dataclass", "dict"],
)
async def test_the_order_inside_a_set_is_no_change_of_an_argument(home, clock, calls, echo, wrap):
    # The first two collide, so each is listed in the order in which it was filled.
    sets = [{0, 9}, set([8, 0]), set([0, 8])]  # noqa: C405

    async def main():
        await echo(wrap(sets.pop()))
        await sleep(HOUR)
        await sleep(HOUR)

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(1.5 * HOUR)
        assert (await run.info()).state == "running"
        await clock.advance(HOUR)
        with pytest.raises(RunFailed, match="called echo with other arguments"):
            await run.result()
    assert len(calls) == 1


async def test_a_step_that_exits_or_is_cancelled_from_within_fails_like_any_other(home, clock):
    @task
    async def cancels():
        raise asyncio.CancelledError

    async def main():
        errors = await asyncio.gather(task(sys.exit, task_id="exits")(2), cancels(), return_exceptions=True)
        return [str(error) for error in errors if isinstance(error, Exception)]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        assert await run.result() == ["The step raised SystemExit(2).", "The step raised CancelledError()."]


async def test_a_time_that_has_run_out_is_no_error(home, clock):
    async def main():
        await sleep(timedelta(seconds=-1))
        return [await receive("late", timeout=-0.5)]

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        assert await (await started(engine, clock)).result() == [None]


async def test_a_loop_over_a_set_that_is_cut_off_and_reordered_holds_its_run(home, clock, calls, echo):
    # These collide, so each set is listed in the order in which it was filled.
    members = [0, 8]

    async def main():
        got = []
        for member in set(members):
            got.append(await echo(member))
            await sleep(HOUR + member)
        return got

    async with Engine([workflow(main)], home=home, clock=clock) as engine:
        run = await started(engine, clock)
        await clock.advance(60)
        members.reverse()
        await clock.advance(HOUR)
        assert "loop over a set" in await engine.explain("d", "r")
        assert ((await run.info()).state, calls) == ("running", [0])
        await engine.adopt("d")
        await clock.advance(3 * HOUR)
        assert (await run.result(), calls) == ([8, 0], [0, 8])
