"""Which process gets a task."""

import asyncio
import socket
import subprocess
import sys
import time
from collections import Counter
from datetime import timedelta

import pytest
from support.dag_files import write
from support.embedding import single
from support.insides import count, taken_on
from support.waiting import until

from aioflow import DAG, DagDefinitionError, Engine, InvalidRequest, Limit, task


async def where(place):
    return place


async def explained(engine, run, words):
    async def sentence():
        return words in (text := await engine.explain(run.dag_id, run.run_id)) and text

    return await until(sentence)


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


async def test_a_leader_keeps_light_work_and_spreads_a_load(engines_on_each_store):
    async def compute(n, place):
        burn(0.003)
        return place

    with DAG("heavy") as heavy:
        task(list, task_id="places")(task(compute).expand(n=range(200)))
    dags = [heavy, single(where)]
    leader = await engines_on_each_store.start("leader", dags)
    await engines_on_each_store.start("follower", dags)
    await taken_on(leader, 1)
    for _ in range(5):
        assert await (await leader.trigger("one")).result() == "leader"
    places = Counter(await (await leader.trigger(heavy)).result())
    assert places.keys() == {"leader", "follower"} and places.total() == 200
    assert await count(leader, "assignments") == 0


def test_a_process_that_is_alone_loads_none_of_this(tmp_path):
    program = """if True:
        import asyncio, sys
        from aioflow import DAG, Engine, task
        with DAG("d") as dag:
            task(lambda: 0, task_id="t")()
        async def main():
            async with Engine([dag], home="home") as engine:
                print(await (await engine.trigger(dag)).wait(), len(await engine.processes()))
        asyncio.run(main())
        print(*sorted(name.rpartition(".")[2] for name in sys.modules if ".peers." in name))
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["success", "1", "profile"], done.stderr


async def test_parallelism_is_per_process_while_pools_and_limits_are_shared(engines):
    active, go = Counter(), asyncio.Event()

    async def hold(n, place, ti):
        active[ti.task_id, place] += 1
        await go.wait()

    def dag(name, **options):
        with DAG(name) as made:
            task(hold, task_id=name, **options).expand(n=range(9))
        return made

    dags = [dag("free"), dag("pooled", pool="p"), dag("limited", limits=[Limit("l", slots=4)])]
    leader = await engines.start("leader", dags, parallelism=2)
    await engines.start("follower", dags, parallelism=3)
    await taken_on(leader, 1)
    await leader.set_pool("p", 4)
    for name, most, words in (("free", 5, "parallelism of 5"), ("pooled", 4, "pool 'p'"), ("limited", 4, "limit 'l'")):
        active.clear()
        go.clear()
        run = await leader.trigger(name)
        await until(lambda most=most: active.total() == most)
        await explained(leader, run, words)
        assert active == {(name, "leader"): 2, (name, "follower"): most - 2}
        assert [each.running for each in await leader.processes()] == [2, most - 2]
        go.set()
        assert await run.wait() == "success"


async def test_a_task_waits_for_a_process_with_its_resource_and_its_queue(engines):
    async def train(place, gpu):
        return place

    dags = [single(train, queue="gpu")]
    leader = await engines.start("leader", dags, work=["default"])
    run = await leader.trigger("one")
    assert "the leader does not take the queue 'gpu', and no other process is up" in await explained(
        leader, run, "no process can take it"
    )
    await engines.worker("plain", dags, work=["gpu"])
    await explained(leader, run, "lacks the resource 'gpu'")
    [warning] = (await leader.health()).warnings
    assert "DAG 'one' is ready, but no process can take it" in warning
    assert [(each.state, each.try_number) for each in await run.tasks()] == [("scheduled", 0)]
    await engines.worker("fit", dags, work=["gpu"], resources={"gpu": 1})
    assert await run.result() == "fit"
    assert (await leader.health()).warnings == ()


async def test_a_named_queue_is_kept_from_other_processes_and_a_full_one_holds_up_no_other(engines):
    started, go = [], asyncio.Event()

    async def hold(n, place):
        started.append(place)
        await go.wait()

    with DAG("gpu") as gpu:
        task(hold, queue="gpu").expand(n=range(20))
    dags = [gpu, single(where)]
    leader = await engines.start("leader", dags)
    await engines.worker("worker", dags, work=["gpu"], parallelism=2)
    await taken_on(leader, 1)
    run = await leader.trigger(gpu)
    await explained(leader, run, "every process that can take it has used up its parallelism")
    assert await (await leader.trigger("one")).result() == "leader"
    await until(lambda: len(started) == 2)
    go.set()
    assert await run.wait() == "success"
    assert started == ["worker"] * 20
    assert {each.try_number for each in await run.tasks()} == {1}


async def test_a_parameter_with_a_default_still_needs_the_resource_that_the_leader_has(engines):
    async def ask(place, cache=None):
        return place

    leader = await engines.start("leader", dags := [single(ask)], work=False, resources={"cache": 1})
    await engines.worker("worker", dags)
    await explained(leader, await leader.trigger("one"), "lacks the resource 'cache'")


async def test_a_missing_resource_stays_an_error_unless_work_is_given(home):
    with pytest.raises(DagDefinitionError, match="Nothing fills the parameter 'place'"):
        async with Engine([single(where)], home=home):
            pass


@pytest.mark.parametrize("work", [[], [""], 7, [1], "gpu,"])
def test_a_bad_work_setting_is_refused(work):
    with pytest.raises(InvalidRequest, match="give true, false, or the names of the queues"):
        Engine(work=work)


async def test_other_code_gets_no_work(engines):
    async def newer(place):
        return place

    leader = await engines.start("leader", [single(where)], work=False)
    await engines.worker("newer", [single(newer)])
    run = await leader.trigger("one")
    await explained(leader, run, "has other code for the DAG than the leader")
    await until(lambda: problem_of(leader))
    assert await problem_of(leader) == "It has other code than the leader for DAG 'one'."
    await engines.worker("same", [single(where)])
    assert await run.result() == "same"


async def problem_of(engine):
    return (await engine.processes())[1].problem


FLOWS = """
from aioflow import DAG, task
import helper

with DAG("flows") as dag:
    task(lambda place: [place, helper.VERSION], task_id="only")()
"""


async def test_code_includes_what_a_file_imports_and_a_worker_follows_its_folder(engines, tmp_path):
    for name, version in (("ours", 1), ("theirs", 2)):
        write(tmp_path / name / "flows.py", FLOWS)
        write(tmp_path / name / "helper.py", f"VERSION = {version}\n")
    leader = await engines.start("leader", tmp_path / "ours" / "flows.py", work=False)
    await engines.worker("worker", tmp_path / "theirs" / "flows.py")
    run = await leader.trigger("flows")
    await explained(leader, run, "has other code")
    write(tmp_path / "theirs" / "helper.py", "VERSION = 1\n")
    assert await run.result() == ["worker", 1]


async def test_another_host_joins_only_when_told_to(engines, monkeypatch):
    leader = await engines.start("leader", dags := [single(where)], work=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    await engines.start("standby", dags)
    run = await leader.trigger("one")
    await explained(leader, run, "is on another host than the leader, and was not given work=True")
    await engines.start("joined", dags, work=True)
    assert await run.result() == "joined"


async def test_another_secret_key_gets_no_work(engines, monkeypatch):
    leader = await engines.start("leader", dags := [single(where)], work=False)
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", "not the leader's")
    await engines.worker("worker", dags)
    await explained(leader, await leader.trigger("one"), "has another secret key")


async def test_processes_lists_all_but_pure_clients(engines, home):
    dags = [single(where)]
    leader = await engines.start("leader", dags, parallelism=7)
    await engines.start("web", dags, work=False)
    worker = await engines.worker("worker", dags, work=["b", "a"])
    async with Engine(dags, home=home, lead=False, resources={"place": "client"}) as client:
        found = await client.processes()
        assert [(each.role, each.works, each.queues, each.parallelism, each.state) for each in found] == [
            ("leader", True, (), 7, "up"),
            ("follower", False, (), 1000, "up"),
            ("worker", True, ("a", "b"), 1000, "up"),
        ]
        assert {(each.dags, each.resources, each.problem, each.host) for each in found} == {
            (1, ("place",), "", socket.gethostname())
        }
        assert (await worker.health()).role == "worker"
        await engines.stop(worker)
        assert len(await leader.processes()) == 2
        await engines.aclose()
        assert await client.processes() == []


async def test_a_worker_never_leads(engines):
    worker = await engines.worker("worker", dags := [single(where)])
    sending = asyncio.create_task(worker.trigger("one"))
    await until(lambda: count(worker, "inbox"))
    assert (await worker.health()).problems == ("No engine leads this home, so no task runs.",)
    await engines.start("leader", dags, work=False)
    assert await (await sending).result() == "worker"


async def test_a_rate_holds_across_processes_under_the_virtual_clock(engines, clock):
    starts = []

    async def call(n, ti):
        starts.append(clock.now())
        await ti.host.sleep(600)

    with DAG("d") as dag:
        task(call, limits=[Limit("api", rate="2/m")]).expand(n=range(5))
    leader = await engines.start("leader", [dag], work=False, clock=clock)
    await engines.worker("worker", [dag], clock=clock)
    await taken_on(leader, 1)
    run, began = await leader.trigger(dag), clock.now()
    await clock.advance(timedelta(seconds=719))
    assert [at - began for at in starts] == [0, 0, 60, 60, 120]
    assert (await run.info()).state == "running"
    await clock.advance(1)
    assert (await run.info()).state == "success"
