"""`@task(undo=...)` on the tasks of a graph."""

import asyncio
import threading

import pytest
from pydantic import BaseModel
from support.insides import left_memory, stored_rows
from support.waiting import until

from aioflow import (
    DAG,
    AirflowNotFoundException,
    DagDefinitionError,
    Engine,
    InvalidRequest,
    Limit,
    RunFailed,
    chain,
    publish,
    task,
    task_group,
)
from aioflow.operators import EmptyOperator
from aioflow.secrets import masking
from aioflow.sensors import MessageSensor

DAY = 86400


class Shop:
    """Work that notes its calls, and fails while its name is among the `broken`."""

    def __init__(self, *broken):
        self.broken, self.calls, self.keys = set(broken), [], {}

    def note(self, name, ti):
        self.calls.append(name)
        self.keys.setdefault(name, []).append(ti.idempotency_key)
        if name in self.broken:
            raise ValueError(f"{name} is broken")
        return name

    def work(self, name, undo=True, undo_settings=None, **settings):
        async def do(ti, item=""):
            return self.note(f"{name}{item}", ti)

        async def reverse(result, ti):
            self.note(f"undo {result}", ti)

        return task(do, task_id=name, undo=task(reverse, **undo_settings or {}) if undo else None, **settings)

    def saga(self, *names, last=None, **settings):
        with DAG("d") as dag:
            chain(*(self.work(name, **settings)() for name in names), *[last()] if last else [])
        return dag

    def taken(self):
        calls, self.calls = self.calls, []
        return calls


def gate():
    return MessageSensor(task_id="gate", names="go", timeout=None)


async def states(run):
    return {each.task_id: each.state for each in await run.tasks()}


async def ended(clock, run):
    await clock.advance(DAY)
    return (await run.info()).state


async def test_a_failure_undoes_what_had_succeeded_latest_first_and_a_success_nothing(home, clock):
    shop = Shop()
    async with Engine([shop.saga("a", "b", "c", "d")], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        assert (await ended(clock, run), shop.taken()) == ("success", ["a", "b", "c", "d"])
        assert len(await run.tasks()) == 4
        shop.broken.add("c")
        run = await engine.trigger("d")
        with pytest.raises(RunFailed, match="Task 'c' failed: ValueError: c is broken") as failure:
            await run.result()
        assert (failure.value.task_id, shop.taken()) == ("c", ["a", "b", "c", "undo b", "undo a"])
        assert [(each.task_id, each.state, each.notes.get("undone")) for each in await run.tasks()] == [
            ("a", "success", True),
            ("b", "success", True),
            ("c", "failed", None),
            ("d", "upstream_failed", None),
            ("a:undo", "success", None),
            ("b:undo", "success", None),
        ]
        assert (await engine.task_instance(run, "b:undo")).try_number == 1
        assert "has been undone" in await engine.explain("d", run.run_id, "a")


async def test_a_failure_that_the_graph_handles_undoes_nothing(home, clock):
    shop = Shop("b")
    dag = shop.saga("a", "b", last=lambda: EmptyOperator(task_id="fine", trigger_rule="all_done"))
    async with Engine([dag], home=home, clock=clock) as engine:
        assert (await ended(clock, await engine.trigger("d")), shop.calls) == ("success", ["a", "b"])


class Receipt(BaseModel):
    number: int


async def test_an_undo_is_a_task_with_its_own_settings_resources_and_log(home, clock):
    masking.register(secret := "un-30c9e1f7ab")
    got = []

    @task(retries=1, retry_delay=3600, limits=[Limit("bank", slots=1)], on_success_callback=lambda _: got.append("ok"))
    def refund(receipt: Receipt, bank, ti):
        ti.log.info("refunding")
        publish(ti.try_number)
        if ti.try_number == 1:
            raise ConnectionError
        got.append((receipt, bank))

    with DAG("d") as dag:
        charged = task(lambda: Receipt(number=7), task_id="charge", undo=refund)()
        noted = task(lambda: f"{{{{ 1 }}}} {secret}", task_id="note", undo=got.append)()
        charged >> noted >> EmptyOperator(task_id="plain", undo=lambda: got.append("no result")) >> gate()
    with pytest.raises(DagDefinitionError, match="'bank'"):
        await Engine([dag], home=home).__aenter__()
    async with Engine([dag], home=home, clock=clock, resources={"bank": "b"}) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        assert secret not in str(await stored_rows(engine, "SELECT * FROM tasks"))
        await engine.pause("d")
        await run.cancel()
        await clock.advance(60)
        await left_memory(engine)
        assert "is undoing its work. Task 'charge:undo' failed try 1" in await engine.explain("d", run.run_id)
        assert await ended(clock, run) == "failed"
        assert got == ["no result", f"{{{{ 1 }}}} {secret}", (Receipt(number=7), "b"), "ok"]
        assert "refunding" in await run.log("charge:undo")
        assert [value async for value in run.updates()] == [1, 2]


async def test_mapped_instances_and_iterations_are_each_undone(home, clock):
    shop = Shop("m2")
    with DAG("d", max_active_tasks=1) as dag:
        body = task_group("g")(lambda: shop.work("i")(item="{{ loop.index }}"))
        body.loop(max_iterations=2) >> shop.work("m").expand(item=[0, 1, 2, 3])
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        assert await ended(clock, run) == "failed"
        assert shop.taken()[6:] == ["undo m3", "undo m1", "undo m0", "undo i2", "undo i1"]
        assert {"g.i@2:undo", "m:3:undo"} < (await states(run)).keys()
        shop.broken.clear()
        await run.clear(only_failed=True)
        assert (await ended(clock, run), shop.taken()) == ("success", ["i1", "i2", "m0", "m1", "m2", "m3"])


@pytest.mark.parametrize("how", ["fails", "cancelled", "succeeds"])
async def test_a_teardown_waits_for_the_outcome_and_the_undos(home, clock, how):
    shop = Shop(*["last"] * (how == "fails"))
    with DAG("d") as dag:
        up, work = shop.work("up", undo=False)(), shop.work("a")()
        up >> work >> shop.work("down", undo=False)().as_teardown(setups=up)
        work >> gate() >> shop.work("last", undo=False)()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(DAY)
        assert "is a teardown, and waits" in await engine.explain("d", "r", "down")
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await (run.cancel() if how == "cancelled" else run.post("go"))
        await ended(clock, run)
    after = {"fails": ["last", "undo a"], "cancelled": ["undo a"], "succeeds": ["last"]}[how]
    assert shop.calls == ["up", "a", *after, "down"]


async def test_a_teardown_that_other_work_waits_for_is_not_held(home, clock):
    shop = Shop("last")
    with DAG("d") as dag:
        up = shop.work("up", undo=False)()
        up >> shop.work("a")() >> shop.work("down", undo=False)().as_teardown(setups=up) >> shop.work("last")()
    async with Engine([dag], home=home, clock=clock) as engine:
        assert await ended(clock, await engine.trigger("d")) == "failed"
    assert shop.calls == ["up", "a", "down", "last", "undo a"]


async def test_undos_wait_for_code_that_was_told_to_stop(home):
    shop, began, release = Shop(), threading.Event(), threading.Event()

    def slow():
        began.set()
        release.wait()
        shop.calls.append("slow has stopped")

    async with Engine([shop.saga("a", last=task(slow))], home=home) as engine:
        try:
            run = await engine.trigger("d")
            await until(began.is_set)
            await run.cancel()
            assert "once the code of 'slow' has stopped" in await engine.explain("d", run.run_id)
        finally:
            release.set()
        assert (await run.wait(), shop.calls) == ("failed", ["a", "slow has stopped", "undo a"])


async def test_a_run_that_has_timed_out_undoes_its_work_in_spite_of_code_that_never_stops(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.execution.attempts.STOP_GRACE", 0.01)
    shop, release = Shop(), asyncio.Event()

    async def stubborn(ti):
        try:
            await ti.host.sleep(DAY)
        finally:
            await release.wait()

    with DAG("d", dagrun_timeout=60) as dag:
        shop.work("a")() >> task(stubborn)()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(61)
        assert (await run.wait(), shop.calls) == ("failed", ["a", "undo a"])
        release.set()


async def test_a_repair_retries_a_failed_undo_first_and_runs_undone_work_under_new_keys(home, clock):
    shop = Shop("c", "undo b")
    async with (
        Engine([shop.saga("a", "b", "c")], home=home, clock=clock) as engine,
        Engine(home=home, clock=clock, lead=False) as client,
    ):
        run = await engine.trigger("d")
        assert (await ended(clock, run), shop.taken()[3:]) == ("failed", ["undo b", "undo a"])
        [warning] = (await client.health()).warnings
        assert f"The undo 'b:undo' of run {run.run_id!r}" in warning
        shop.broken.remove("c")
        assert {each.task_id for each in await run.clear("c", dry_run=True)} == {"a", "b", "c"}
        await run.clear("c")
        assert (await ended(clock, run), shop.taken()) == ("failed", ["undo b"])
        assert "'b:undo' has failed again" in (await run.info()).reason
        shop.broken.clear()
        await run.clear(only_failed=True)
        assert (await ended(clock, run), shop.taken()) == ("success", ["undo b", "a", "b", "c"])
        assert (await client.health()).warnings == ()
        await run.fail()
        assert (await ended(clock, run), shop.taken()) == ("failed", ["undo c", "undo b", "undo a"])
    distinct = {name: len(set(keys)) for name, keys in shop.keys.items()}
    assert distinct == {"a": 2, "b": 2, "c": 1, "undo a": 2, "undo b": 2, "undo c": 1}
    assert len({key for keys in shop.keys.values() for key in keys}) == sum(distinct.values())


@pytest.mark.parametrize(("how", "again"), [("clear", ["a"]), ("success", ["a"]), ("skipped", [])])
async def test_a_failed_undo_is_repaired_by_its_own_id_and_keeps_its_run_until_then(home, clock, how, again):
    shop = Shop("b", "undo a")
    async with Engine([shop.saga("a", "b")], home=home, clock=clock) as engine:
        runs = []
        for _ in range(2):
            runs.append(await engine.trigger("d"))
            await clock.advance(9 * DAY)
        assert (await engine.prune("1d")).runs == 0
        run, shop.broken, shop.calls = runs[0], set(), []
        with pytest.raises(AirflowNotFoundException, match="has no undo 'b:undo'"):
            await run.clear("b:undo")
        await (run.clear("a:undo") if how == "clear" else run.mark("a:undo", how))
        assert (await ended(clock, run), shop.taken()) == ("failed", ["undo a"] * (how == "clear"))
        assert len((await engine.health()).warnings) == 1
        with pytest.raises(InvalidRequest, match="nothing is left"):
            await run.clear("a:undo")
        await run.clear("b")
        assert (await ended(clock, run), shop.taken()) == ("success", [*again, "b"])


async def test_marks_never_leave_a_success_that_rests_on_undone_work_unless_they_name_it(home, clock):
    shop = Shop("c", "undo a")
    async with Engine([shop.saga("a", "b", "c")], home=home, clock=clock) as engine:
        skipped, whole = await engine.trigger_many("d", [{}, {}])
        await clock.advance(DAY)
        shop.broken, shop.calls = set(), []
        await skipped.mark("c", "skipped")
        await whole.mark(None, "success")
        assert [await ended(clock, skipped), await ended(clock, whole), shop.calls] == ["failed", "success", []]
        await skipped.mark("c", "success")
        assert (await ended(clock, skipped), shop.calls) == ("success", ["undo a", "a", "b"])


async def test_a_repair_in_the_middle_lets_the_running_undo_end_and_keeps_the_rest(home, clock):
    shop = Shop("c", "undo b")
    dag = shop.saga("a", "b", "c", undo_settings={"retries": 1, "retry_delay": 3600})
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        shop.broken, shop.calls = set(), []
        await run.clear("c")
        assert "waits for the run's undos" in await engine.explain("d", run.run_id, "b")
        assert (await ended(clock, run), shop.calls) == ("success", ["undo b", "b", "c"])


async def test_work_that_was_cleared_is_still_undone_once_for_each_item(home, clock):
    shop, items = Shop(), ["x"]
    with DAG("d") as dag:
        shop.work("a")() >> shop.work("m").expand(item=task(lambda: list(items), task_id="items")()) >> gate()
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        await run.clear("a")
        await clock.advance(60)
        items[0] = "y"
        await run.clear("items", downstream=True)
        await clock.advance(60)
        await engine.pause("d")
        await run.clear("a")
        await run.cancel()
        assert await ended(clock, run) == "failed"
    assert shop.calls == ["a", "mx", "a", "my", "undo my", "undo a", "undo mx"]


async def test_stopping_teardowns_stops_undos_and_clearing_one_goes_on_with_all(home, clock):
    shop = Shop("c", "undo b")
    dag = shop.saga("a", "b", "c", undo_settings={"retries": 9, "retry_delay": 3600})
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(60)
        await run.cancel(stop_teardowns=True)
        assert (await ended(clock, run), shop.taken()[3:]) == ("failed", ["undo b"])
        shop.broken.clear()
        await run.clear("b:undo")
        assert (await ended(clock, run), shop.taken()) == ("failed", ["undo b", "undo a"])


async def test_a_cancel_without_the_code_waits_for_it_and_a_deploy_adds_no_work(home, clock):
    shop = Shop()
    async with Engine([shop.saga("a", "b", last=gate)], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
    async with Engine([], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await run.cancel()
        assert await ended(clock, run) == "running"
    with DAG("d") as renamed:
        shop.work("first", was="a")() >> shop.work("added")()
    async with Engine([renamed], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert (await ended(clock, run), shop.calls) == ("failed", ["a", "b", "undo a"])
        assert "no longer has an undo for 'b'" in (await engine.task_instance(run, "b:undo")).error


@pytest.mark.parametrize("added", [True, False])
async def test_a_deploy_can_add_or_withdraw_the_undo_of_finished_work(home, clock, added):
    shop = Shop()
    async with Engine([shop.saga("a", "b", last=gate, undo=not added)], home=home, clock=clock) as engine:
        await engine.trigger("d", run_id="r")
        await clock.advance(60)
    async with Engine([shop.saga("a", "b", last=gate, undo=added)], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        await run.cancel()
        assert (await ended(clock, run), shop.calls[2:]) == ("failed", ["undo b", "undo a"] * added)


async def test_work_that_is_cleared_dropped_and_then_passed_over_is_still_undone(home, clock):
    shop = Shop()
    async with Engine([shop.saga("a", "b", last=gate)], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(60)
        await engine.pause("d")
        await run.clear(["a"], downstream=False)
    for names in ("b", "ab"):
        async with Engine([shop.saga(*names, last=gate)], home=home, clock=clock) as engine:
            await clock.advance(60)
    async with Engine([shop.saga("a", "b", last=gate)], home=home, clock=clock) as engine:
        run = await engine.get_run("d", "r")
        assert (await states(run))["a"] == "skipped"
        await run.cancel()
        assert (await ended(clock, run), shop.calls) == ("failed", ["a", "b", "undo b", "undo a"])


async def test_undone_work_runs_again_if_it_was_missing_from_the_code_at_the_repair(home, clock):
    shop = Shop("b")
    async with Engine([shop.saga("a", "b")], home=home, clock=clock) as engine:
        assert await ended(clock, await engine.trigger("d", run_id="r")) == "failed"
    shop.broken.clear()
    async with Engine([shop.saga("renamed", "b")], home=home, clock=clock) as engine:
        await (await engine.get_run("d", "r")).clear(["b"])
        await clock.advance(60)
    async with Engine([shop.saga("a", "b")], home=home, clock=clock) as engine:
        assert await ended(clock, await engine.get_run("d", "r")) == "success"
    assert shop.calls == ["a", "b", "undo a", "a", "b"]


async def test_an_undo_that_a_restart_cuts_off_runs_again_under_the_same_key(home):
    keys = []

    async def refund(result, ti):
        keys.append(ti.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    with DAG("d") as dag:
        task(lambda: 1, task_id="a", undo=refund)() >> task(lambda: 1 / 0, task_id="b")()
    async with Engine([dag], home=home, grace=0) as engine:
        await engine.trigger("d", run_id="r")
        await until(lambda: keys)
    async with Engine([dag], home=home) as engine:
        run = await engine.get_run("d", "r")
        assert (await run.wait(), (await states(run))["a:undo"], keys) == ("failed", "success", keys[:1] * 2)


@pytest.mark.parametrize(
    ("undo", "words"),
    [(7, "must be a function"), (task(print, runner="process"), "own process"), (task(print, retrys=1), "retries")],
)
def test_a_bad_undo_is_refused_where_it_is_declared(undo, words):
    with DAG("d"), pytest.raises(DagDefinitionError, match=f"Task 'a': undo.*{words}"):
        EmptyOperator(task_id="a", undo=undo)


async def test_work_that_a_worker_process_finishes_after_a_cancel_is_undone(home, tmp_path):
    began, refunded = tmp_path / "began", tmp_path / "refunded"
    file = tmp_path / "shop.py"
    file.write_text(f"""
import pathlib, time
from aioflow import DAG, task

def refund(payment):
    pathlib.Path({str(refunded)!r}).write_text(payment)

with DAG("d"):
    @task(undo=refund, runner="process")
    def charge():
        try:
            pathlib.Path({str(began)!r}).touch()
            time.sleep(60)
        except BaseException:
            pass
        return "p1"
    charge()
""")
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("d")
        await until(began.exists)
        await run.cancel()
        assert (await run.wait(), refunded.read_text()) == ("failed", "p1")
