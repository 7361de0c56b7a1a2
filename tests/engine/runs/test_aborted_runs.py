"""Runs that a cancel, a timeout or `fail_fast` has ended: their teardowns, and resuming them."""

import asyncio
import threading

import pytest
from support.dag_files import alive, pids_in
from support.insides import set_limits
from support.waiting import until

from aioflow import DAG, Engine, setup, task, task_group, teardown
from aioflow.operators import BashOperator
from aioflow.sensors import SignalSensor


def recorder(calls, name, **options):
    async def work():
        calls.append(name)

    return task(work, task_id=name, **options)


async def states(run):
    return {each.task_id: each.state for each in await run.tasks()}


@pytest.mark.parametrize("repair", ["only_failed", "clear one", "mark"])
@pytest.mark.parametrize("how", ["cancel", "dagrun_timeout", "fail_fast"])
async def test_resuming_runs_what_the_abort_skipped(home, clock, how, repair):
    calls = []

    @task
    async def extract(ti):
        if ti.try_number == 1:
            await ti.host.sleep(100)
            raise OSError("down")

    @task
    async def each(item):
        calls.append(item)

    options = {"dagrun_timeout": {"dagrun_timeout": 50}, "fail_fast": {"fail_fast": True}}.get(how, {})
    with DAG("d", **options) as dag:
        extract() >> each.expand(item=[1, 2]) >> recorder(calls, "load")()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(10)
        if how == "cancel":
            await run.cancel()
        await clock.advance(200)
        assert (await run.wait(), calls) == ("failed", [])
        if repair == "mark":
            await run.mark("extract", "success")
        else:
            await run.clear(None if repair == "only_failed" else "extract", only_failed=True)
        assert (await run.wait(), calls) == ("success", [1, 2, "load"])


async def test_a_stopped_task_keeps_a_resumed_run_failed_even_above_an_all_done_task(home, clock):
    calls = []
    with DAG("d") as dag:
        first = recorder(calls, "first")()
        SignalSensor(task_id="wait", signal="go") >> recorder(calls, "report", trigger_rule="all_done")()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(1)
        await run.cancel()
        await run.clear(first.operator.task_id)
        assert await run.wait() == "failed"
        await run.mark("wait", "skipped")
        assert await run.wait() == "success"


async def test_a_run_that_was_cancelled_while_queued_resumes_with_only_failed(home, clock):
    calls = []
    with DAG("d") as dag:
        recorder(calls, "work")()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.pause("d")
        run = await engine.trigger("d")
        await run.cancel()
        await engine.unpause("d")
        assert [each.task_id for each in await run.clear(only_failed=True)] == ["work"]
        assert (await run.wait(), calls) == ("success", ["work"])


def bracketed(calls, **options):
    with DAG("d", **options) as dag, setup(recorder(calls, "up"))() >> teardown(recorder(calls, "down"))():
        SignalSensor(task_id="wait", signal="go") >> recorder(calls, "work")()
    return dag


async def test_resumed_work_gets_its_setup_and_teardown_again(home, clock):
    calls = []
    async with Engine([bracketed(calls)], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(1)
        await run.cancel()
        await run.wait()
        await run.mark("wait", "success")
        assert (await run.wait(), calls) == ("success", ["up", "down", "up", "work", "down"])


@pytest.mark.parametrize("how", ["cancel", "timeout", "cancel, then timeout"])
async def test_a_teardown_runs_while_the_dag_is_paused(home, clock, how):
    calls = []
    async with Engine([bracketed(calls, dagrun_timeout=3600)], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(600)
        await engine.pause("d")
        if "cancel" in how:
            await run.cancel()
        await clock.advance(7200 if "timeout" in how else 1)
        assert ((await run.info()).state, calls) == ("failed", ["up", "down"])


async def test_a_run_that_is_cancelled_with_no_engine_gets_its_teardown_from_the_next(home, clock):
    calls = []
    async with Engine([bracketed(calls)], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(1)
    async with Engine(home=home, clock=clock, lead=False) as client:
        await (await client.get_run("d", "r")).cancel()
    async with Engine([bracketed(calls)], home=home, clock=clock) as engine:
        assert (await (await engine.get_run("d", "r")).wait(), calls) == ("failed", ["up", "down"])


async def test_a_late_cancel_changes_nothing_and_failing_a_run_keeps_its_tasks(home, clock):
    calls = []
    with DAG("d") as dag:
        recorder(calls, "pay")()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await run.wait()
        before = await run.info(), await run.tasks()
        await run.cancel()
        assert await run.mark("pay", "failed", only_unfinished=True) == []
        assert (await run.info(), await run.tasks()) == before
        await run.fail()
        assert ((await run.info()).state, await run.tasks()) == ("failed", before[1])
        await run.clear(only_failed=True)
        await run.mark(None, "success")
        assert (await run.wait(), calls) == ("success", ["pay"])


class Stuck:
    """A `def` task that ignores its timeout until it is released."""

    def __init__(self):
        self.inside, self.release = threading.Event(), threading.Event()
        self.now = self.peak = 0

    def task(self, **options):
        def query():
            self.now += 1
            self.peak = max(self.peak, self.now)
            self.inside.set()
            self.release.wait()
            self.now -= 1

        return task(query, **options)


@pytest.fixture
def stuck():
    made = Stuck()
    yield made
    made.release.set()


@pytest.mark.parametrize("limit", ["pool", "max_active_tis_per_dag", "max_active_runs"])
async def test_a_stopped_thread_keeps_its_slots_and_shows_as_still_running(home, clock, stuck, limit):
    with DAG("d", max_active_runs=1 if limit == "max_active_runs" else None) as dag:
        stuck.task(**{"pool": {"pool": "db"}, "max_active_tis_per_dag": {limit: 1}}.get(limit, {}))()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_pool("db", 1)
        first, second = await engine.trigger_many("d", [{}, {}])
        await asyncio.to_thread(stuck.inside.wait)
        await first.cancel()
        await clock.advance(60)
        [query] = await first.tasks()
        assert (query.state, query.notes["still_running"]) == ("failed", True)
        assert "still running" in await engine.explain("d", first.run_id, "query")
        assert "1 task was told to stop and is still running" in (await engine.health()).warnings[0]
        assert (await second.tasks())[0].try_number == 0
        stuck.release.set()
        assert (await second.wait(), stuck.peak) == ("success", 1)
        assert "still_running" not in (await first.tasks())[0].notes


async def test_work_waits_for_a_stopped_teardown_even_if_its_setup_is_marked(home, clock, stuck):
    calls = []
    with DAG("d") as dag, setup(recorder(calls, "up"))() >> teardown(stuck.task())():
        recorder(calls, "work")()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await asyncio.to_thread(stuck.inside.wait)
        await run.clear("work")
        await run.mark("up", "success")
        await clock.advance(60)
        assert calls == ["up", "work"]
        assert "waits for 'query', which was told to stop" in await engine.explain("d", run.run_id, "work")
        stuck.release.set()
        assert (await run.wait(), calls) == ("success", ["up", "work", "work"])


@pytest.mark.parametrize("ends_by", ["returning", "the run's timeout"])
async def test_a_teardown_waits_for_a_stopped_thread(home, clock, stuck, ends_by):
    calls = []
    with DAG("d", dagrun_timeout=3600) as dag:
        up, down = setup(recorder(calls, "up"))(), teardown(recorder(calls, "down", pool="db"))()
        with up >> down:
            stuck.task(pool="db")()
    async with Engine([dag], home=home, clock=clock, grace=0) as engine:
        await engine.set_pool("db", 2 if ends_by == "returning" else 1)
        run = await engine.trigger("d")
        await asyncio.to_thread(stuck.inside.wait)
        await run.cancel()
        await clock.advance(600)
        assert calls == ["up"]
        assert "told to stop" in await engine.explain("d", run.run_id, "down")
        if ends_by == "returning":
            stuck.release.set()
        else:
            await clock.advance(3600)
        assert (await run.wait(), calls) == ("failed", ["up", "down"])


async def test_an_iterations_teardown_ends_before_the_next_setup(home, clock):
    calls = []

    @teardown
    async def down(ti):
        await ti.host.sleep(10)
        calls.append("down")

    @task_group
    def body():
        with setup(recorder(calls, "up"))() >> down():
            recorder(calls, "work")()

    with DAG("d") as dag:
        body.loop(max_iterations=2)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        assert (await states(run))["body.down@2"] == "success"
    assert calls == ["up", "work", "down"] * 2


async def test_dagrun_timeout_ends_the_process_tree_before_the_next_run_starts(tmp_path, home, clock, monkeypatch):
    set_limits(monkeypatch, busy_limit=0)
    heard, pids = [], []

    class Slow(BashOperator):
        def on_kill(self):
            heard.append("kill")
            return super().on_kill()

    with DAG("d", dagrun_timeout=2, max_active_runs=1, on_failure_callback=lambda _: heard.append("failure")) as dag:
        Slow(
            task_id="slow",
            bash_command=f"[ {{{{ run_id }}}} = second ] && exit; sleep 600 & echo $$ $! > {tmp_path}/pids; wait",
            on_execute_callback=lambda context: heard.append((context["run_id"], any(map(alive, pids)))),
        )
    async with Engine([dag], home=home, clock=clock) as engine:
        first, second = [await engine.trigger("d", run_id=name) for name in ("first", "second")]
        pids += await pids_in(tmp_path / "pids")
        assert "queued, because its DAG has 1 running and max_active_runs is 1" in await engine.explain("d", "second")
        await clock.advance(2)
        assert await asyncio.gather(first.wait(), second.wait()) == ["failed", "success"]
        assert "dagrun_timeout" in await engine.explain("d", "first")
        await until(lambda: "failure" in heard)
    assert {"kill", ("second", False)} <= set(heard)
