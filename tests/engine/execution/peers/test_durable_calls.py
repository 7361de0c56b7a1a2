"""A task that makes durable calls goes on in the leader, wherever it began."""

import asyncio
from collections import Counter

from support.embedding import single
from support.insides import taken_on
from support.waiting import until

import aioflow
from aioflow import DAG, task


async def test_it_moves_to_the_leader_at_its_first_call_and_repeats_no_step(engines):
    begun, steps, go = [], [], asyncio.Event()

    @task
    async def double(n, place):
        steps.append((n, place))
        return 2 * n

    async def calls(n):
        first = await double(n)
        await aioflow.sleep(0.01)
        return first + (await aioflow.receive("more")).payload

    async def agent(n, place):
        begun.append(place)
        await go.wait()
        return await calls(n)

    with DAG("d") as dag:
        task(list, task_id="all")(task(agent, on_interrupt="fail").expand(n=range(4)))
    leader = await engines.start("leader", [dag], parallelism=1)
    await engines.start("follower", [dag])
    await taken_on(leader, 1)
    run = await leader.trigger(dag)
    await until(lambda: len(begun) == 4)
    assert Counter(begun) == {"leader": 1, "follower": 3}
    go.set()
    for _ in range(4):
        await run.post("more", 100)
    assert await run.result() == [100, 102, 104, 106]
    assert sorted(steps) == [(n, "leader") for n in range(4)]
    assert begun.count("follower") == 3


async def test_steps_wait_for_a_full_leader_while_another_process_has_room(engines):
    @task
    async def step(n, place):
        return place

    async def agent():
        return await asyncio.gather(*map(step, range(10)))

    leader = await engines.start("leader", dags := [single(agent)], parallelism=2)
    await engines.start("follower", dags)
    await taken_on(leader, 1)
    assert await (await leader.trigger("one")).result() == ["leader"] * 10


async def test_a_new_leader_that_is_full_keeps_a_replay_for_itself(engines):
    places, go = [], asyncio.Event()

    async def agent(place):
        places.append(place)
        return (await aioflow.receive("go")).payload

    async def hold():
        places.append("holding")
        await go.wait()

    dags = [single(agent), single(hold, "full")]
    leader = await engines.start("leader", dags)
    worker = await engines.worker("worker", dags)
    run = await worker.trigger("one")

    async def says(words):
        return words in await worker.explain("one", run.run_id)

    await until(lambda: says("'go'"))
    await engines.stop(leader)
    leader = await engines.start("next", dags, parallelism=1)
    await taken_on(leader, 1)
    await leader.trigger("full")
    await until(lambda: "holding" in places)
    await run.post("go", 7)
    go.set()
    assert await run.result() == 7
    assert "worker" not in places


async def test_it_waits_with_a_reason_for_a_leader_that_runs_tasks(engines):
    async def nap(place):
        await aioflow.sleep(0)
        return place

    leader = await engines.start("leader", dags := [single(nap)], work=False)
    worker = await engines.worker("worker", dags)
    run = await worker.trigger("one")

    async def is_explained():
        return "as a process must for durable calls" in await leader.explain("one", run.run_id)

    await until(is_explained)
    await engines.stop(leader)
    await engines.start("next", dags)
    assert await run.result() == "next"


async def test_work_that_outlasted_its_leader_is_undone_by_the_next(engines):
    keys, undone, go = [], [], asyncio.Event()

    async def refund(result):
        undone.append(result)

    @task(undo=refund)
    async def charge(n, ti):
        keys.append(ti.idempotency_key)
        await go.wait()
        return n

    with DAG("d") as dag:
        charge.expand(n=[7]) >> task(lambda: 1 / 0, task_id="ship")()
    leader = await engines.start("leader", [dag], work=False)
    worker = await engines.worker("worker", [dag])
    run = await worker.trigger(dag)
    await until(lambda: keys)
    await engines.stop(leader)
    await engines.start("next", [dag], work=False)
    go.set()
    assert (await run.wait(), undone) == ("failed", [7])
    await run.clear(only_failed=True)
    assert (await run.wait(), undone) == ("failed", [7, 7])
    assert len(keys) == len(set(keys)) == 2
