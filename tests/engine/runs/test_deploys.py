"""Live runs under changed code: they move on when that is safe, and are held when it is not."""

import logging
from collections import Counter
from datetime import timedelta

import pytest
from support.insides import stored_value
from support.model.insides import deploy, leftovers

from aioflow import DAG, Engine, setup, task, task_group, teardown
from aioflow.exceptions import DagDefinitionError
from aioflow.operators import request_input
from aioflow.sensors import SignalSensor


class Shop:
    """Builds versions of one DAG, and counts what their tasks do."""

    def __init__(self, home, clock):
        self.home, self.clock = home, clock
        self.calls, self.keys = Counter(), {}

    def step(self, name, **options):
        @task(task_id=name, **options)
        async def work(item=None, ti=None):
            self.calls[name if item is None else (name, item)] += 1
            self.keys[name] = ti.idempotency_key
            ti.log.info("did %s", name)
            return name

        return work

    def engine(self, build, **options):
        with DAG("order", **options) as dag:
            build(self.step)
        return Engine([dag], home=self.home, clock=self.clock)

    async def park(self, build, **options):
        async with self.engine(build, **options) as engine:
            await engine.trigger("order", run_id="r")
            await self.clock.advance(60)

    async def settled(self, engine, seconds=60):
        await self.clock.advance(seconds)
        return await engine.get_run("order", "r")


@pytest.fixture
def shop(home, clock):
    return Shop(home, clock)


def packed(**options):
    return SignalSensor(task_id="packed", signal="packed", **options)


def original(step):
    step("charge")() >> packed() >> step("ship")()


async def states(run):
    return {each.task_id: each.state for each in await run.tasks()}


async def test_a_task_added_above_unstarted_work_runs_first(shop):
    def checked(step):
        step("charge")() >> packed() >> step("check", pool="later")() >> step("ship")()

    await shop.park(original)
    async with shop.engine(checked) as engine:
        await engine.send("packed")
        run = await shop.settled(engine)
        assert "ship" not in shop.calls
        await engine.set_pool("later", 1)
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1, "check": 1, "ship": 1}


async def test_a_task_that_waits_for_a_slot_waits_for_a_task_added_above_it(shop):
    await shop.park(lambda step: step("ship", pool="later")())
    async with shop.engine(lambda step: packed() >> step("ship", pool="later")()) as engine:
        await engine.set_pool("later", 1)
        run = await shop.settled(engine)
        assert not shop.calls
        await engine.send("packed")
        assert await run.wait() == "success"


async def test_tasks_added_above_started_work_are_passed_over_until_that_is_cleared(shop):
    def screened(step):
        step("load")() >> step("screen")() >> step("charge")() >> packed() >> step("ship")()

    await shop.park(original)
    async with shop.engine(screened) as engine:
        await engine.send("packed")
        run = await shop.settled(engine)
        assert await run.wait() == "success"
        assert [each.task_id for each in await run.tasks() if each.notes.get("passed_over")] == ["load", "screen"]
        assert "passed over" in await engine.explain("order", "r", "screen")
        assert shop.calls == {"charge": 1, "ship": 1}
        await run.clear("charge")
        assert await run.wait() == "success"
    assert shop.calls == {"load": 1, "screen": 1, "charge": 2, "ship": 1}


async def test_a_rename_holds_the_run_which_loses_no_signal_and_does_not_time_out(shop, caplog):
    def version(name):
        return lambda step: step(name)() >> packed(timeout=3600) >> step("ship")(SignalSensor(**label).output)

    label = {"task_id": "label", "signal": "label", "timeout": 3600}
    await shop.park(version("charge"), dagrun_timeout=7200)
    async with shop.engine(version("charge_card"), dagrun_timeout=7200) as engine:
        await engine.send("label", "first")
        await engine.send("label", "second")
        run = await shop.settled(engine, 86400)
        assert "was='charge'" in (await run.info()).held
        assert "is held" in await engine.explain("order", "r", "ship")
        [warning] = (await engine.health()).warnings
        assert warning.startswith("1 run of DAG 'order' is held") and "aioflow adopt order" in warning
        assert [record.levelno for record in caplog.records if "held" in record.getMessage()] == [logging.WARNING]
        assert shop.calls == {"charge": 1}
    async with shop.engine(version("charge"), dagrun_timeout=7200) as engine:
        run = await shop.settled(engine, 1800)
        assert not (await run.info()).held
        assert not (await engine.health()).warnings
        await engine.send("packed")
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1, ("ship", "first"): 1}


async def test_adopting_releases_held_runs_also_from_a_follower(shop):
    def replaced(step):
        step("charge")() >> packed() >> step("post")()

    await shop.park(lambda step: step("charge")() >> [step("mail")(), packed()])
    async with shop.engine(replaced) as engine, Engine(home=shop.home, lead=False) as client:
        await engine.send("packed")
        run = await shop.settled(engine)
        assert "post" not in shop.calls
        assert (await client.health()).warnings
        assert [await client.adopt("order"), await client.adopt("order")] == [1, 0]
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1, "mail": 1, "post": 1}


async def test_marking_the_added_task_as_done_releases_a_held_run(shop):
    await shop.park(lambda step: [step("charge")(), packed()])
    async with shop.engine(lambda step: [step("charge_card")(), packed()]) as engine:
        run = await shop.settled(engine)
        await run.mark("charge_card", "success")
        await engine.send("packed")
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1}


async def test_was_carries_over_state_result_log_and_key_and_a_rollback_undoes_it(shop):
    def version(name, **was):
        return lambda step: packed() >> step("ship")(step(name, **was)())

    await shop.park(version("charge"))
    async with shop.engine(version("charge_card", was="charge")) as engine:
        run = await shop.settled(engine)
        assert await states(run) == {"packed": "up_for_reschedule", "charge_card": "success", "ship": None}
        assert "did charge" in await run.log("charge_card")
    async with shop.engine(version("charge")) as engine:
        assert (await states(await shop.settled(engine)))["charge"] == "success"
    async with shop.engine(version("charge_card", was="charge")) as engine:
        await engine.send("packed")
        run = await shop.settled(engine)
        assert shop.calls == {"charge": 1, ("ship", "charge"): 1}
        await run.clear("charge_card")
        assert await run.wait() == "success"
    assert shop.keys["charge_card"] == shop.keys["charge"]


async def test_a_renamed_sensor_goes_on_waiting_and_does_not_take_a_used_signal_again(shop):
    await shop.park(lambda step: packed())
    async with shop.engine(lambda step: SignalSensor(task_id="boxed", was="packed", signal="packed")) as engine:
        run = await shop.settled(engine)
        assert [wait.task_id for wait in await engine.waits()] == ["boxed"]
        await engine.send("packed")
        assert await run.wait() == "success"
        later = await engine.trigger("order")
        await shop.clock.advance(60)
        assert await states(later) == {"boxed": "up_for_reschedule"}


def test_was_must_name_a_task_that_is_gone():
    with pytest.raises(DagDefinitionError, match="still has a task 'a'"):
        with DAG("d") as dag:
            SignalSensor(task_id="a", signal="x") >> SignalSensor(task_id="b", signal="x", was="a")
        dag.validate()


def loads(*tables):
    return lambda step: [step("load")(table) for table in tables] >> packed()


def needing(key):
    return lambda step: packed() >> step("ship")(step("charge")()[key])


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (loads("a", "b"), loads("new", "a", "b"), "shifts numbered ids"),
        (loads("a", "b"), loads("b", "a"), "shifts numbered ids"),
        (loads("a"), loads("new", "a"), "shifts numbered ids"),
        (loads("a", "b"), loads("a", "b", "new"), ""),
        (loads("a", "b"), loads("a", "changed"), ""),
        (original, needing("receipt"), "needs the result 'receipt' of 'charge'"),
        (original, needing("return_value"), ""),
        (lambda step: packed(), lambda step: SignalSensor(task_id="packed", signal=step("name")()), "needs the result"),
        (loads("a"), lambda step: step("load").expand(item=["a"]) >> packed(), "is mapped"),
        (original, lambda step: packed() >> step("ship")(), ""),
        (original, lambda step: step("charge")() >> packed() >> step("post")(), ""),
    ],
)
async def test_only_a_change_that_could_repeat_or_bypass_work_holds(shop, before, after, reason):
    await shop.park(before)
    done = shop.calls.copy()
    async with shop.engine(after) as engine:
        await engine.send("packed")
        info = await (await shop.settled(engine)).info()
    assert (info.state, bool(info.held)) == (("running", True) if reason else ("success", False))
    assert reason in info.held
    assert shop.calls == done if reason else set(shop.calls.values()) == {1}


async def test_other_items_hold_a_mapping_that_is_part_of_the_way_through(shop):
    def version(*names):
        return lambda step: SignalSensor.partial(task_id="each").expand(signal=list(names))

    await shop.park(version("a", "b"))
    async with shop.engine(version("new", "a", "b")) as engine:
        assert "other items" in (await (await shop.settled(engine)).info()).held


async def test_a_repaired_run_is_held_too_and_was_releases_it(shop):
    await shop.park(lambda step: step("charge")() >> packed(timeout=1))
    async with shop.engine(lambda step: step("charge_card")() >> packed()) as engine:
        run = await shop.settled(engine)
        await run.clear(only_failed=True)
        await engine.send("packed")
        assert (await (await shop.settled(engine)).info()).held
    async with shop.engine(lambda step: step("charge_card", was="charge")() >> packed()) as engine:
        assert await (await shop.settled(engine)).wait() == "success"
    assert shop.calls == {"charge": 1}


async def test_cancelling_a_held_run_runs_its_teardown_and_resuming_it_holds_it_again(shop):
    def version(name):
        def build(step):
            with setup(step("up"))() >> teardown(step("down"))():
                step(name)() >> packed()

        return build

    await shop.park(version("charge"))
    async with shop.engine(version("charge_card")) as engine:
        run = await shop.settled(engine)
        await run.cancel()
        assert await run.wait() == "failed"
        assert not (await engine.health()).warnings
        await run.clear(only_failed=True)
        assert (await (await shop.settled(engine)).info()).held
    assert shop.calls == {"up": 1, "charge": 1, "down": 1}


async def test_a_task_added_to_a_mapped_group_runs_once_in_a_repaired_run(shop):
    def version(mails):
        def build(step):
            @task_group
            def each(item):
                charged = step("charge")(item=item)
                return charged >> step("mail")(item=item) if mails else charged

            each.expand(item=["a", "b"]) >> packed(timeout=3600)

        return build

    await shop.park(version(False))
    async with shop.engine(version(False)) as engine:
        await shop.settled(engine, 4000)
    for first in (True, False):
        async with shop.engine(version(True)) as engine:
            run = await shop.settled(engine)
            await (run.clear("packed") if first else engine.send("packed"))
            await shop.settled(engine, 600)
    assert shop.calls == {(name, item): 1 for name in ("charge", "mail") for item in "ab"}


async def test_an_airflow_file_keeps_airflows_rule(home, clock, tmp_path):
    file = tmp_path / "flow.py"
    for name in ("charge", "charge_card"):
        file.write_text(
            "from airflow import DAG\nfrom airflow.operators.empty import EmptyOperator\n"
            "from aioflow.sensors import SignalSensor\n"
            f"with DAG('order', schedule=None):\n    EmptyOperator(task_id={name!r}) >> "
            "SignalSensor(task_id='packed', signal='packed')\n"
        )
        async with Engine(file, home=home, clock=clock) as engine:
            run = await engine.trigger("order", run_id="r")
            await clock.advance(60)
            assert (await states(run))[name] == "success"


async def test_was_does_not_replace_a_mark_with_a_task_that_never_ran(shop):
    for build in (lambda step: packed() >> step("charge")(), lambda step: packed()):
        await shop.park(build)
    async with shop.engine(lambda step: packed() >> step("bill")()) as engine:
        await (await shop.settled(engine)).mark("bill", "skipped")
    async with shop.engine(lambda step: packed() >> step("bill", was="charge")()) as engine:
        await engine.send("packed")
        assert await (await shop.settled(engine)).wait() == "success"
    assert not shop.calls


async def test_a_rollback_keeps_a_mark_that_a_queued_run_got_under_the_new_id(shop):
    async with shop.engine(lambda step: step("charge")()) as engine:
        await engine.pause("order")
        await engine.trigger("order", run_id="r")
    async with shop.engine(lambda step: step("bill", was="charge")()) as engine:
        await (await shop.settled(engine)).mark("bill", "success")
    async with shop.engine(lambda step: step("charge")()) as engine:
        await engine.unpause("order")
        assert await (await shop.settled(engine)).wait() == "success"
    assert not shop.calls


async def test_a_renamed_run_leaves_memory_after_a_repair_that_changes_nothing(shop):
    def version(name, **naming):
        return lambda step: [step("pack").expand(item=list(range(1500))), step(name, **naming)() >> step("ship")()]

    await shop.park(version("charge"))
    async with shop.engine(version("bill", was="charge")) as engine:
        run = await shop.settled(engine)
        await run.mark("bill", "failed")
        # The run ends again at once, while the engine is still going through its mapping.
        await run.clear("ship")
        await run.mark("bill", "failed")
        await shop.clock.advance(600)
        assert not leftovers(engine, "order")


async def test_pruning_drops_the_versions_that_no_run_has(shop):
    await shop.park(lambda step: step("a")())
    async with shop.engine(lambda step: step("a")() >> step("b")()) as engine:
        versions = "SELECT count(*) FROM dag_versions"
        await engine.prune("30d")
        assert await stored_value(engine, versions) == 2
        await (await engine.trigger("order")).wait()
        await shop.clock.advance(86400)
        await engine.prune(0)
        assert await stored_value(engine, versions) == 1


async def test_a_rollback_undoes_a_rename_that_only_a_repair_had_made(shop):
    await shop.park(lambda step: step("charge")() >> packed(timeout=1))
    async with shop.engine(lambda step: step("bill", was="charge")() >> packed()) as engine:
        await (await shop.settled(engine)).mark("packed", "failed")
    async with shop.engine(lambda step: step("charge")() >> packed()) as engine:
        run = await shop.settled(engine)
        await run.mark("packed", "success")
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1}


async def test_a_rollback_undoes_a_repairs_rename_to_the_id_that_the_task_first_had(shop):
    def billed(step):
        step("bill", was="charge")() >> packed()

    def charged(step):
        step("charge")() >> packed(timeout=100)

    for build in (billed, charged, charged):
        await shop.park(build)
    async with shop.engine(billed) as engine:
        await (await shop.settled(engine)).mark("packed", "failed")
    async with shop.engine(charged) as engine:
        run = await shop.settled(engine)
        await run.mark("packed", "success")
        assert await run.wait() == "success"
    assert shop.calls == {"bill": 1}


async def test_a_repaired_run_that_waits_to_start_lists_a_renamed_task_once(shop):
    await shop.park(lambda step: step("charge")() >> packed(timeout=1))
    async with shop.engine(lambda step: step("bill", was="charge")() >> packed()) as engine:
        await engine.pause("order")
        run = await shop.settled(engine)
        await run.clear("packed")
        assert await states(run) == {"bill": "success", "packed": None}


async def test_was_finds_a_task_that_an_earlier_deploy_had_dropped(shop):
    for build in (original, lambda step: packed(), lambda step: [step("bill", was="charge")(), packed()]):
        await shop.park(build)
    assert shop.calls == {"charge": 1}


async def test_adopting_just_after_a_start_releases_runs_that_are_leaving_memory(shop):
    def version(name):
        return lambda step: step(name)() >> packed()

    async with shop.engine(version("charge")) as engine:
        await engine.trigger_many("order", [{}] * 1500)
        await shop.clock.advance(60)
    async with shop.engine(version("bill")) as engine:
        await engine.adopt("order")
        await shop.clock.advance(60)
        assert (await engine.runs(held=True)).total == 0


async def test_a_sensor_that_is_renamed_without_a_word_does_not_take_a_used_signal(shop):
    async with shop.engine(lambda step: SignalSensor(task_id="old", signal="go") >> step("pay")()) as engine:
        run = await engine.trigger("order")
        await engine.send("go")
        await run.wait()
    await shop.park(lambda step: SignalSensor(task_id="new", signal="go") >> step("pay")())
    assert shop.calls == {"pay": 1}


@pytest.mark.parametrize("change", ["rename", "drop"])
async def test_a_running_task_still_reads_a_task_that_a_reload_takes_away(shop, change):
    @task
    async def ship(ti):
        await ti.host.sleep(20)
        return ti.xcom_pull("charge")

    with DAG("order") as changed:
        shipped = ship()
        if change == "rename":
            shop.step("bill", was="charge")() >> shipped
    async with shop.engine(lambda step: step("charge")() >> ship()) as engine:
        run = await engine.trigger("order")
        await shop.clock.advance(10)
        await deploy(engine, changed)
        await shop.clock.advance(20)
        assert await run.xcom("ship") == "charge"


@pytest.mark.parametrize("cap", ["max_active_tis_per_dag", "max_active_tis_per_dagrun"])
async def test_an_attempt_counts_towards_its_cap_after_a_reload_renames_its_task(shop, cap):
    async def charge(item, ti):
        await ti.host.sleep(20)

    def build(_=None, **naming):
        task(charge, **{cap: 1}, **naming).expand(item=[1, 2])

    with DAG("order") as renamed:
        build(task_id="bill", was="charge")
    async with shop.engine(build) as engine:
        run = await engine.trigger("order")
        await shop.clock.advance(10)
        await deploy(engine, renamed)
        await shop.clock.advance(1)
        assert [each.state for each in await run.tasks()] == ["running", "scheduled"]
        await shop.clock.advance(60)
        assert await run.wait() == "success"


async def test_a_try_can_request_input_after_a_reload_renames_its_task(shop):
    async def review(ti):
        await ti.host.sleep(20)
        request_input(subject="Go on?", options=["OK"], defaults="OK", timeout=100)

    with DAG("order") as renamed:
        task(review, task_id="approve", was="review")()
    async with shop.engine(lambda step: task(review)()) as engine:
        run = await engine.trigger("order")
        await shop.clock.advance(10)
        await deploy(engine, renamed)
        await shop.clock.advance(200)
        assert await states(run) == {"approve": "success"}


async def test_a_pipelined_task_asks_anew_when_one_commit_renames_and_clears_it(shop):
    def version(**naming):
        async def review():
            request_input(subject="Go on?", options=["OK"], defaults="OK", timeout=10)

        return lambda step: task(review, **naming)()

    await shop.park(version(), pipelined=True)
    async with shop.engine(version(task_id="approve", was="review"), pipelined=True) as engine:
        await (await shop.settled(engine)).clear()
        assert await states(await shop.settled(engine)) == {"approve": "success"}


async def test_a_sensor_that_was_held_and_dropped_has_its_whole_timeout_when_it_comes_back(shop):
    def version(name):
        return lambda step: [packed(), SignalSensor(task_id=name, signal="paid", timeout=1000)]

    await shop.park(version("paid"))
    await shop.park(version("settled"))
    async with shop.engine(version("settled")) as engine:
        await engine.adopt("order")
    async with shop.engine(version("paid")) as engine:
        await engine.adopt("order")
        assert (await states(await shop.settled(engine)))["paid"] == "up_for_reschedule"


async def test_a_task_that_is_renamed_and_then_dropped_is_listed_once(shop):
    await shop.park(lambda step: step("charge")() >> packed(timeout=1))
    async with shop.engine(lambda step: step("bill", was="charge")() >> packed()) as engine:
        await engine.pause("order")
        await (await shop.settled(engine)).clear("packed")
    async with shop.engine(lambda step: packed()) as engine:
        await engine.unpause("order")
        assert await states(await shop.settled(engine)) == {"bill": "success", "packed": "up_for_reschedule"}


async def test_a_running_try_keeps_its_key_when_a_reload_undoes_a_rename(shop):
    keys = []

    async def charge(ti):
        keys.append(ti.idempotency_key)
        await ti.host.sleep(100)
        keys.append(ti.idempotency_key)

    with DAG("order") as rolled_back:
        task(charge)()
    async with Engine([rolled_back], home=shop.home, clock=shop.clock) as engine:
        await engine.trigger("order", run_id="r")
        await shop.settled(engine, 200)
    async with shop.engine(lambda step: task(charge, task_id="bill", was="charge")()) as engine:
        await (await shop.settled(engine)).clear()
        await shop.clock.advance(10)
        await deploy(engine, rolled_back)
        await shop.clock.advance(200)
    assert keys == [keys[0]] * 4


@pytest.mark.parametrize("release", ["adopt", "mark"])
async def test_a_released_run_fails_the_task_whose_result_it_never_got(shop, release):
    def taking(step):
        @task(task_id="charge" if release == "adopt" else "bill", multiple_outputs=True)
        async def charge():
            return {"id": 7}

        receipt = charge()
        receipt >> packed() >> step("ship", retries=3)(receipt["id"])

    source = "charge" if release == "adopt" else "bill"
    await shop.park(original)
    async with shop.engine(taking) as engine:
        run = await shop.settled(engine)
        await (engine.adopt("order") if release == "adopt" else run.mark("bill", "success"))
        await engine.send("packed")
        assert await run.wait() == "failed"
        assert f"never got the result 'id' of {source!r}" in (await run.info()).reason
        await run.clear([source, "ship"])
        assert await run.wait() == "success"
    assert shop.calls == {"charge": 1, ("ship", 7): 1}


async def test_a_marked_task_gives_none_where_no_deploy_is_involved(shop):
    async with shop.engine(lambda step: step("ship")(step("charge", pool="never")())) as engine:
        run = await engine.trigger("order")
        await run.mark("charge", "success")
        assert await run.wait() == "success"
    assert shop.calls == {"ship": 1}


async def test_a_rename_over_two_deploys_holds_the_run_until_it_is_adopted_once(shop):
    def with_steps(*names):
        return lambda step: [*(step(name)() for name in names), packed()]

    await shop.park(with_steps("charge"))
    async with shop.engine(with_steps()) as engine:
        assert not (await (await shop.settled(engine)).info()).held
    async with shop.engine(with_steps("bill")) as engine:
        assert "was='charge'" in (await (await shop.settled(engine)).info()).held
        assert shop.calls == {"charge": 1}
        await engine.adopt("order")
        await shop.settled(engine)
    async with shop.engine(with_steps("bill", "thank")) as engine:
        await shop.settled(engine)
    assert shop.calls == {"charge": 1, "bill": 1, "thank": 1}


@pytest.mark.parametrize("scope", [{"only_failed": True}, {"task_ids": ["packed"]}, {"task_ids": ["boxed"]}])
async def test_a_dry_run_follows_was_and_changes_nothing_and_either_id_names_the_task(shop, scope):
    await shop.park(lambda step: packed(timeout=1))
    async with shop.engine(lambda step: step("boxed", was="packed")()) as engine:
        run = await shop.settled(engine)
        preview = await run.clear(**scope, dry_run=True)
        assert [(each.task_id, each.state) for each in preview] == [("boxed", "failed")]
        assert await states(run) == {"packed": "failed"}
        assert await run.clear(**scope) == preview
        assert await run.wait() == "success"


@pytest.mark.parametrize("how", ["clear", "paused", "backfill"])
async def test_clearing_a_whole_run_adopts_the_new_code(shop, how):
    day = shop.clock.time.replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=3)
    options = {"schedule": "@daily", "start_date": day, "end_date": day, "catchup": True}
    async with shop.engine(lambda step: step("charge")(), **options) as engine:
        await shop.clock.advance(60)
    async with shop.engine(lambda step: step("bill")(), **options) as engine:
        [info] = (await engine.runs("order")).items
        run = await engine.get_run("order", info.run_id)
        if how == "paused":
            await engine.pause("order")
        await (engine.backfill("order", day, day, reprocess="completed") if how == "backfill" else run.clear())
        await engine.unpause("order")
        await shop.clock.advance(60)
        assert (await run.info()).state == "success"
    assert shop.calls == {"charge": 1, "bill": 1}


async def test_explaining_a_dag_says_that_held_runs_take_its_places(shop):
    await shop.park(original, max_active_runs=1)
    async with shop.engine(lambda step: step("bill")() >> packed(), max_active_runs=1) as engine:
        await engine.trigger("order")
        await shop.settled(engine)
        sentence = await engine.explain("order")
    assert "max_active_runs is 1" in sentence and "holds 1 of its runs" in sentence and "adopt order" in sentence


async def test_an_added_teardown_is_not_passed_over_when_its_added_setup_runs(shop):
    def bracketed(step):
        up, down = step("up")(), step("down")()
        up >> step("work")() >> down.as_teardown(setups=up) >> step("charge")()
        step("ship")(packed().output) << up

    await shop.park(lambda step: [step("charge")(), step("ship")(packed().output)])
    async with shop.engine(bracketed) as engine:
        await engine.send("packed")
        assert await (await shop.settled(engine)).wait() == "success"
    assert (shop.calls["up"], shop.calls["down"], shop.calls["charge"]) == (1, 1, 1)


async def test_an_added_teardown_is_not_passed_over_when_its_setup_has_succeeded(shop):
    def version(tears_down):
        def build(step):
            up, charge = step("up")(), step("charge")()
            up >> charge >> packed()
            if tears_down:
                step("down")().as_teardown(setups=up) >> charge

        return build

    await shop.park(version(False))
    async with shop.engine(version(True)) as engine:
        await engine.send("packed")
        assert await (await shop.settled(engine)).wait() == "success"
    assert shop.calls == {"up": 1, "charge": 1, "down": 1}


async def test_a_task_added_to_a_mapped_group_does_not_skip_a_parked_task_below_it(shop):
    def version(mails):
        def build(step):
            parked = packed()
            step("ship")(parked.output)

            @task_group
            def each(item):
                step("charge")(item=item) >> parked
                if mails:
                    step("mail")(item=item) >> parked

            each.expand(item=["a", "b"])

        return build

    await shop.park(version(False))
    async with shop.engine(version(True)) as engine:
        await shop.settled(engine)
        await engine.send("packed")
        assert await (await shop.settled(engine)).wait() == "success"
    assert shop.calls == {("charge", "a"): 1, ("charge", "b"): 1, "ship": 1}


async def test_a_rollback_holds_no_run_that_has_the_result_of_the_restored_task(shop):
    def with_quote(step):
        step("charge", retries=1, retry_delay=600, post_execute=fail_once)(step("quote")())

    def without_quote(step):
        step("charge", retries=1, retry_delay=600, post_execute=fail_once)()

    def fail_once(context, result):
        assert context["ti"].try_number > 1

    await shop.park(with_quote)
    async with shop.engine(without_quote) as engine:
        await shop.settled(engine)
    async with shop.engine(with_quote) as engine:
        assert not (await (await shop.settled(engine, 600)).info()).held
    assert (shop.calls["quote"], shop.calls["charge", "quote"]) == (1, 2)
