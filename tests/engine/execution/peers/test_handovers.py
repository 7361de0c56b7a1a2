"""What becomes of attempts when the leader or their owner stops, dies or is deployed."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
from support.dag_files import write
from support.embedding import single
from support.insides import around, change_store, count, taken_on
from support.model.insides import deploy as load
from support.waiting import until

from aioflow import DAG, Engine, Limit, Variable, task
from aioflow.sensors import SignalSensor


async def test_attempts_go_on_through_a_change_of_leader_and_keep_their_slots(engines_on_each_store):
    engines, started, go = engines_on_each_store, [], asyncio.Event()

    async def hold(n, ti, place):
        started.append((ti.task_id, n, ti.try_number))
        await go.wait()
        await Variable.set(f"{ti.task_id}{n}", place)

    with DAG("d") as dag:
        task(hold, task_id="pooled", pool="p").expand(n=range(3))
        task(hold, task_id="keyed", limits=[Limit("l", key="{{ run_id }}", slots=2)]).expand(n=range(3))
        task(hold, task_id="capped", max_active_tis_per_dagrun=2).expand(n=range(3))
    leader = await engines.start("leader", [dag], work=False)
    await leader.set_pool("p", 2)
    follower = await engines.start("follower", [dag])
    run = await follower.trigger(dag)
    await until(lambda: len(started) == 6)
    await engines.stop(leader)
    await until(lambda: follower.is_leader)
    await taken_on(follower, 0)
    for name, words in (("pooled", "pool 'p'"), ("keyed", "limit 'l'"), ("capped", "max_active_tis_per_dagrun")):
        assert words in await follower.explain("d", run.run_id, name)
    assert len(started) == 6
    assert [(each.role, each.running) for each in await follower.processes()] == [("leader", 6)]
    go.set()
    assert await run.wait() == "success"
    assert Counter(number for *_, number in started) == {1: 9}

    async def has_given_up_its_lease():
        return not await count(follower, "processes")

    await until(has_given_up_its_lease)


async def test_what_ends_while_nobody_leads_counts_once_somebody_does(engines, home):
    started, go, ended, heard = asyncio.Event(), asyncio.Event(), [], []
    with DAG("d") as dag:
        first = task(lambda: "far above", task_id="first")()

        @task(on_success_callback=lambda context: heard.append(context["ti"].try_number))
        async def slow(ti):
            started.set()
            await go.wait()
            ended.append(ti.xcom_pull("first"))
            return "done"

        first >> task(lambda: 0, task_id="between")() >> slow()
    leader = await engines.start("leader", [dag], work=False)
    await engines.worker("worker", [dag])
    await leader.trigger(dag, run_id="r")
    await started.wait()
    await engines.stop(leader)
    go.set()
    await until(lambda: ended)
    async with Engine(home=home, lead=False) as client:
        # It leads for a moment, and must leave the report alone.
        await client.set_pool("p", 1)
    leader = await engines.start("next", [dag])
    assert await (await leader.get_run("d", "r")).result() == "done"
    await until(lambda: heard)
    assert (ended, heard) == (["far above"], [1])


@pytest.mark.parametrize("deploy", ["renamed", "held", "absent", "cancelled"])
async def test_an_attempt_outlasts_a_deploy_of_the_leader(engines, home, deploy):
    starts, go = [], asyncio.Event()

    async def charge(ti):
        starts.append(ti.try_number)
        await go.wait()
        return "paid"

    def version(task_id, **options):
        with DAG("d") as dag:
            task(str.upper, task_id="ship")(task(charge, task_id=task_id, **options)())
        return dag

    old = version("charge")
    leader = await engines.start("leader", [old], work=False)
    await engines.worker("worker", [old])
    await leader.trigger(old, run_id="r")
    await until(lambda: starts)
    await engines.stop(leader)
    if deploy == "cancelled":
        async with Engine(home=home, lead=False) as client:
            await (await client.get_run("d", "r")).cancel()
    new = {"renamed": [version("pay", was="charge")], "held": [version("pay")], "absent": [], "cancelled": [old]}
    leader = await engines.start("next", new[deploy])
    if deploy != "cancelled":
        go.set()

    async def has_ended():
        return not await count(leader, "assignments")

    await until(has_ended)
    if deploy in ("held", "absent"):
        await engines.stop(leader)
        leader = await engines.start("restored", [old])
    run = await leader.get_run("d", "r")
    assert await run.wait() == "failed" if deploy == "cancelled" else await run.result() == "PAID"
    assert starts == [1]


@pytest.mark.parametrize("grace", [0, 60])
async def test_a_worker_that_stops_finishes_its_attempts_or_hands_them_back(engines, grace):
    started, go = asyncio.Event(), asyncio.Event()

    async def hold(place, ti):
        started.set()
        await go.wait()
        return [place, ti.try_number]

    dags = [single(hold, on_interrupt="fail")]
    leader = await engines.start("leader", dags, work=False)
    worker = await engines.worker("first", dags, grace=grace)
    run = await leader.trigger("one")
    await started.wait()
    await engines.worker("second", dags)
    stopping = asyncio.create_task(engines.stop(worker))

    async def is_stopping():
        return "stopping" in [each.state for each in await leader.processes()]

    await (until(is_stopping) if grace else stopping)
    go.set()
    assert await run.result() == (["first", 1] if grace else ["second", 2])
    await stopping


async def test_a_worker_that_leaves_as_the_leader_reads_its_report_gets_nothing_back(engines, monkeypatch):
    started, reported, stopping = asyncio.Event(), asyncio.Event(), None

    async def hold(place, ti):
        started.set()
        if place == "first":
            await asyncio.Event().wait()
        return [place, ti.try_number]

    async def once_reported(read):
        """The leader sees the lease and the report together, and only then may the worker leave."""
        _, reports = found = await read()
        if stopping and reports:
            reported.set()
            await stopping
        return found

    async def leave_later(close):
        await reported.wait()
        await close()

    around(monkeypatch, "read_reports", once_reported)
    dags = [single(hold)]
    leader = await engines.start("leader", dags, work=False)
    worker = await engines.worker("first", dags)
    run = await leader.trigger("one")
    await started.wait()
    await engines.worker("second", dags)
    await taken_on(leader, 2)
    around(monkeypatch, "leave_work", leave_later)
    stopping = asyncio.create_task(engines.stop(worker))
    assert await run.result() == ["second", 2]
    await stopping


async def test_an_owner_whose_lease_is_revoked_stops_and_joins_again(engines):
    events = []

    async def hold(ti):
        events.append(ti.try_number)
        try:
            if ti.try_number == 1:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            events.append("stopped")
        return ti.try_number

    leader = await engines.start("leader", dags := [single(hold)], work=False)
    await engines.worker("worker", dags, lease=5)
    run = await leader.trigger("one")
    await until(lambda: events)
    await change_store(leader, "DELETE FROM processes")
    assert await run.result() > 1
    assert events[:2] == [1, "stopped"]


FLOWS = """
import asyncio, os
from pathlib import Path
from aioflow import DAG, task

here = Path(__file__).parent

with DAG("flows") as dag:
    @task
    async def hold(ti):
        (here / f"try-{ti.try_number}").touch()
        while not (here / "go").exists():
            await asyncio.sleep(0.01)
        return [os.getpid(), ti.try_number]
    hold()
"""


@pytest.fixture
def command(each_store, tmp_path):
    started = []

    def run(*words, **options):
        env = {f"AIOFLOW_{name.upper()}": str(value) for name, value in each_store.items()}
        arguments = ["env", *map("=".join, env.items()), sys.executable, "-m", "aioflow", *map(str, words)]
        started.append(subprocess.Popen(arguments, **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


async def test_a_killed_worker_s_attempt_runs_again_elsewhere(each_store, command, tmp_path):
    file = write(tmp_path / "code" / "flows.py", FLOWS)
    async with Engine(file, work=False, **each_store) as leader:
        first = command("worker", file)
        run = await leader.trigger("flows")
        await until((file.parent / "try-1").exists)
        listing = command("processes", "--json", stdout=subprocess.PIPE)
        listed = json.loads((await asyncio.to_thread(listing.communicate))[0])["processes"]
        assert [(each["role"], each["running"]) for each in listed] == [("leader", 0), ("worker", 1)]
        assert listed[1]["pid"] == first.pid
        first.kill()
        second = command("worker", file, "--queue", "default")
        (file.parent / "go").touch()
        assert await run.result() == [second.pid, 2]
        second.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(second.wait) == 0
        assert len(await leader.processes()) == 1


BUSY_FLOWS = """
import asyncio, os
from pathlib import Path
from aioflow import DAG, task

here = Path(__file__).parent

with DAG("flows") as dag:
    @task
    async def hold(n, ti):
        (here / f"started-{n}-{ti.try_number}-{os.getpid()}").touch()
        while not (here / "go").exists():
            await asyncio.sleep(0.05)
        return ti.try_number
    hold.expand(n=range(20))
"""


async def test_a_killed_leader_interrupts_only_its_own_attempts(each_store, command, tmp_path):
    file = write(tmp_path / "code" / "flows.py", BUSY_FLOWS)
    leader = command("serve", file, "--port", 0, "--parallelism", 8, stdout=subprocess.DEVNULL)
    async with Engine(lead=False, **each_store) as client:
        await until(client.processes)
    async with Engine(file, **each_store) as follower:
        run = await follower.trigger("flows")
        await until(lambda: len(list(file.parent.glob("started-*"))) == 20)
        lost = {int(each.name.split("-")[1]) for each in file.parent.glob(f"started-*-{leader.pid}")}
        leader.kill()
        await until(lambda: follower.is_leader)
        (file.parent / "go").touch()
        assert await run.wait() == "success"
        assert len(lost) == 8
        assert await run.xcom("hold") == [1 + (n in lost) for n in range(20)]


@pytest.mark.parametrize("ends", ["before the cancel", "under the next leader"])
async def test_a_cancel_between_leaders_undoes_what_another_process_completes(engines, home, ends):
    began, go, undone = threading.Event(), threading.Event(), []

    async def refund(result):
        undone.append(result)

    @task(undo=refund)
    def charge():
        began.set()
        go.wait(60)
        return "paid"

    with DAG("d") as dag:
        charge()
    leader = await engines.start("leader", [dag], work=False)
    worker = await engines.worker("worker", [dag])
    run = await worker.trigger(dag, run_id="r")
    await until(began.is_set)
    await engines.stop(leader)
    if ends == "before the cancel":
        go.set()
    async with Engine(home=home, lead=False) as client:
        await (await client.get_run("d", "r")).cancel()
    await engines.start("next", [dag], work=False)
    go.set()
    assert (await run.wait(), undone) == ("failed", ["paid"])


@pytest.mark.parametrize("callback", [None, print], ids=["plain", "with a callback"])
@pytest.mark.parametrize("order", ["lead end cancel load", "lead cancel end load", "lead cancel load end"])
async def test_a_leader_without_the_code_forgets_no_undo(engines, order, callback):
    began, go, keys, undone = threading.Event(), threading.Event(), [], []

    async def refund(result, ti):
        undone.append((result, ti.task.undoes))

    def charge(ti):
        keys.append(ti.idempotency_key)
        began.set()
        go.wait(60)
        return "paid"

    dag = single(charge, undo=refund, on_success_callback=callback)
    leader = await engines.start("leader", [dag], work=False)
    run = await (await engines.worker("worker", [dag])).trigger(dag)
    await until(began.is_set)
    await engines.stop(leader)

    async def has_ended():
        return not await count(leader, "assignments")

    for act in order.split():
        if act == "lead":
            leader = await engines.start("next", [])
            await taken_on(leader, 1)
        elif act == "end":
            go.set()
            await until(has_ended)
        else:
            await (run.cancel() if act == "cancel" else load(leader, dag))
    assert (await run.wait(), undone) == ("failed", [("paid", keys[0])])


@pytest.mark.parametrize("cancelled", ["between leaders", "under the next"])
async def test_a_leader_without_the_code_ends_a_cancelled_run_that_owes_nothing(engines, home, cancelled):
    began = asyncio.Event()

    async def charge():
        began.set()
        await asyncio.Event().wait()

    dag = single(charge, undo=print)
    leader = await engines.start("leader", [dag], work=False)
    run = await (await engines.worker("worker", [dag])).trigger(dag, run_id="r")
    await began.wait()
    await engines.stop(leader)
    if cancelled == "between leaders":
        async with Engine(home=home, lead=False) as client:
            await (await client.get_run("one", "r")).cancel()
    await engines.start("next", [])
    await run.cancel()
    assert await run.wait() == "failed"


@pytest.mark.parametrize("options", [{"max_active_runs": 1}, {"limits": [Limit("one", slots=1)]}])
async def test_a_cancelled_run_whose_code_still_runs_keeps_its_place_under_the_next_leader(engines, options):
    calls, go = [], threading.Event()

    def work(run_id):
        calls.append(run_id)
        go.wait(60)
        calls.append(run_id)

    async def echo():
        pass

    dags = [single(work, dag_options=options), single(echo, "other")]
    leader = await engines.start("leader", dags, work=False)
    worker = await engines.worker("worker", dags)
    first, second = [await worker.trigger("one", run_id=name) for name in "ab"]
    await until(lambda: calls)
    await first.cancel()
    await engines.stop(leader)
    leader = await engines.start("next", dags, work=False)
    await (await leader.trigger("other")).wait()
    state = (await second.info()).state
    go.set()
    assert (state, await second.wait(), calls) == ("queued", "success", ["a", "a", "b", "b"])


async def test_a_run_goes_on_beside_an_adopted_attempt_once_its_code_is_there(engines):
    starts, told, go = [], [], asyncio.Event()

    with DAG("d") as dag:

        @task(on_success_callback=lambda context: told.append(1))
        async def long(ti):
            starts.append(ti.try_number)
            await go.wait()

        @task
        async def release():
            go.set()

        long()
        SignalSensor(task_id="wait", name="s") >> release()
    leader = await engines.start("leader", [dag], work=False)
    worker = await engines.worker("worker", [dag])
    run = await worker.trigger(dag)
    await until(lambda: starts)
    await until(worker.waits)
    await engines.stop(leader)
    leader = await engines.start("next", [])
    await taken_on(leader, 1)
    await load(leader, dag)
    await leader.send("s")
    await until(lambda: told)
    assert (await run.wait(), starts) == ("success", [1])
