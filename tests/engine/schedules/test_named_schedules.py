"""Schedules as data: `set_schedule`, and each schedule as a history of its own."""

import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest
from support.waiting import until

from aioflow import DAG, AirflowNotFoundException, Engine, InvalidRequest, Param, task
from aioflow.model.runtime import stored_runs
from aioflow.model.schedules.named import timetable_of
from aioflow.operators import EmptyOperator, LatestOnlyOperator, SubDagOperator, TriggerDagRunOperator
from aioflow.sensors import ExternalTaskSensor, SignalSensor
from aioflow.store.histories import history_of
from aioflow.store.sqlite import SqliteDatabase
from aioflow.testing import VirtualClock

pytestmark = pytest.mark.anyio
HOUR = timedelta(hours=1)


def reporting(clock, **options):
    """Each run notes its customer, and the hours from now to its logical date."""
    ran, began = [], clock.now()
    with DAG("report", **options) as dag:

        @task
        async def note(params, logical_date):
            ran.append((params.get("customer"), round((logical_date.timestamp() - began) / 3600, 3)))

        note()
    return dag, ran


async def test_it_runs_at_each_tick_after_the_call_until_it_is_deleted(home, clock):
    dag, ran = reporting(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("a", dag, HOUR, conf={"customer": "c7"}, labels={"plan": "pro"})
        await clock.advance(1.5 * HOUR)
        await engine.set_schedule("a", dag, 3600, conf={"customer": "c7"}, labels={"plan": "pro"})
        await clock.advance(HOUR)
        await engine.set_schedule("a", dag, HOUR, conf={"customer": "c8"})
        await clock.advance(HOUR)
        await engine.set_schedule("a", dag, 2 * HOUR, conf={"customer": "c8"})
        assert "aioflow schedules list report" in await engine.explain("report")
        await clock.advance(2 * HOUR)
        assert [await engine.delete_schedule("a") for _ in range(2)] == [True, False]
        await clock.advance(9 * HOUR)
        assert ran == [("c7", 1), ("c7", 2), ("c8", 3), ("c8", 5.5)]
        runs = (await engine.runs(labels={"plan": "pro"})).items
        assert [run.run_id for run in runs] == [f"scheduled__{run.logical_date.isoformat()}__a" for run in runs]
        assert len(runs) == 2


async def test_a_client_sets_a_cron_schedule_in_a_time_zone(home, clock):
    dag, _ = reporting(clock)
    async with Engine([dag], home=home, clock=clock):
        pass
    async with Engine(home=home, clock=clock, lead=False) as client:
        await client.set_schedule("a", "report", "0 6 * * *", timezone="Asia/Tokyo")
        [listed] = (await client.schedules("report")).items
    assert (listed.schedule, listed.next_run.astimezone(UTC).hour) == ("0 6 * * *", 21)
    async with Engine([dag], home=home, clock=clock) as engine:
        await clock.advance(24 * HOUR)
        assert [run.logical_date for run in (await engine.runs()).items] == [listed.next_run]


@pytest.mark.parametrize("gap", ["down", "dag paused", "paused"])
async def test_missed_ticks_follow_catchup(home, clock, gap):
    dag, ran = reporting(clock)

    async def set_both(engine, paused):
        for name, catchup in ("all", True), ("latest", False):
            await engine.set_schedule(name, dag, HOUR, conf={"customer": name}, catchup=catchup, paused=paused)

    async with Engine([dag], home=home, clock=clock) as engine:
        await set_both(engine, gap == "paused")
        if gap == "dag paused":
            await engine.pause("report")
        if gap != "down":
            await clock.advance(50.5 * HOUR)
    if gap == "down":
        await clock.advance(50.5 * HOUR)
    assert ran == []
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.unpause("report")
        await set_both(engine, False)
        await clock.advance(1)
    assert sorted(ran) == [("all", hour) for hour in range(1, 51)] + [("latest", 50)] * (gap != "paused")


@pytest.mark.parametrize("timing", [HOUR, "0 * * * *"])
@pytest.mark.parametrize(("since", "owed"), [(None, [1, 2, 3, 4, 5]), (4, [4, 5]), (5.5, [])])
async def test_unpausing_the_dag_counts_their_runs_and_can_leave_them_out(home, timing, since, owed):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    clock = VirtualClock(start)
    dag, ran = reporting(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        for name, catchup in ("all", True), ("latest", False):
            await engine.set_schedule(name, dag, timing, conf={"customer": name}, catchup=catchup)
        await engine.pause("report")
        await clock.advance(5.5 * HOUR)
        due = await engine.unpause("report", since=since and start + since * HOUR)
        assert (due.runs, due.first) == (len(owed + owed[-1:]), start + owed[0] * HOUR if owed else None)
        await clock.advance(60)
        assert {each.next_run for each in (await engine.schedules()).items} == {start + 6 * HOUR}
        await clock.advance(HOUR)
    assert sorted(ran) == [("all", hour) for hour in (*owed, 6)] + [("latest", hour) for hour in (*owed[-1:], 6)]


async def test_a_full_schedule_holds_up_neither_others_nor_the_dags_own(home, clock):
    with DAG("waits", schedule=100 * HOUR) as dag:
        SignalSensor(task_id="wait", name="go-{{ run_id }}", timeout=timedelta(days=99))

    async def count(name):
        return (await engine.runs(search=f"__{name}", limit=0)).total

    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("fast", dag, 60)
        await engine.set_schedule("slow", dag, HOUR)
        await clock.advance(2 * HOUR + timedelta(seconds=5))
        assert (await count("fast"), await count("slow")) == (16, 2)
        [first] = (await engine.runs(search="__fast", order="key", limit=1)).items
        await engine.send(f"go-{first.run_id}")
        await clock.advance(1)
        assert await count("fast") == 17
        await engine.delete_schedule("fast")
        await engine.delete_schedule("slow")
    async with Engine([dag], home=home, clock=clock) as engine:
        before = (await engine.runs()).total
        await clock.advance(100 * HOUR)
        assert (await engine.runs()).total == before + 1


async def test_each_schedule_reads_only_its_own_past_also_after_pruning(home, clock):
    seen = []

    @task(depends_on_past=True)
    async def load(params, ti, dag_run, prev_data_interval_end_success):
        name, previous = params["name"], await dag_run.get_previous_dagrun()
        mark = await ti.xcom_pull(task_ids="load", key="mark", include_prior_dates=True)
        hours = prev_data_interval_end_success and (dag_run.logical_date - prev_data_interval_end_success).in_hours()
        seen.append((name, mark, previous and previous.run_id.rpartition("__")[2], hours))
        assert name != "broken"
        ti.xcom_push("mark", name)

    with DAG("sync") as dag:
        load()
    async with Engine([dag], home=home, clock=clock) as engine:
        for name, hours in ("broken", 7), ("fast", 1), ("slow", 10):
            await engine.set_schedule(name, dag, hours * HOUR, conf={"name": name})
        await clock.advance(13.5 * HOUR)
        assert (await engine.prune(timedelta(minutes=1))).runs == 12
        await clock.advance(7 * HOUR)
        await (await engine.trigger(dag, {"name": "manual"})).wait()
    by_name = {name: [rest for each, *rest in seen if each == name] for name, *_ in seen}
    first = [None, None, None]
    assert by_name["fast"] == [first] + [["fast", "fast", 1]] * 19
    assert by_name["slow"] == [first, ["slow", "slow", 10]]
    assert by_name["broken"] == by_name["manual"] == [first]


async def test_many_that_are_due_at_once_each_run_once_while_they_are_being_changed(home, clock, monkeypatch):
    monkeypatch.setattr("aioflow.engine.schedules.named_schedules.PAGE", 7)
    dag, ran = reporting(clock)

    def set_all(**options):
        return asyncio.gather(
            *(engine.set_schedule(f"s{n}", dag, HOUR, conf={"customer": n}, **options) for n in range(50))
        )

    async with Engine([dag], home=home, clock=clock) as engine:
        await set_all()
        for hour in range(3):
            await asyncio.gather(clock.advance(HOUR), set_all(labels={"round": str(hour)}), set_all())
        await clock.advance(1)
        page = await engine.schedules(limit=2, offset=1)
    assert sorted(ran) == [(n, hour) for n in range(50) for hour in (1, 2, 3)]
    assert ([each.name for each in page.items], page.total) == (["s1", "s10"], 50)


async def test_the_dags_dates_bound_it_and_an_outdated_conf_fails_its_run(home, clock):
    now = datetime.fromtimestamp(clock.now(), UTC)
    old, _ = reporting(clock)
    new, ran = reporting(
        clock, start_date=now + 2 * HOUR, end_date=now + 3.5 * HOUR, params={"customer": Param("", type="string")}
    )
    async with Engine([old], home=home, clock=clock) as engine:
        await engine.set_schedule("good", old, HOUR, conf={"customer": "c7"}, catchup=True)
        await engine.set_schedule("bad", old, HOUR, conf={"customer": 7})
    async with Engine([new], home=home, clock=clock) as engine:
        await clock.advance(9 * HOUR)
        assert ran == [("c7", 2), ("c7", 3)]
        assert [run.state for run in (await engine.runs(search="__bad")).items] == ["failed"] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"schedule": "every day"}, "every day"),
        ({"schedule": "0 0 30 2 *"}, "30 2"),
        ({"schedule": 0.5}, "from a second"),
        ({"schedule": None}, "is not a schedule"),
        ({"timezone": "Mars/Base"}, "not a time zone"),
        ({"name": "n" * 201}, "200 characters"),
        ({"conf": {"customer": 7}}, "customer"),
        ({"dag": "reprot"}, "Did you mean 'report'"),
    ],
)
async def test_a_bad_one_is_refused_at_the_call(home, clock, changes, words):
    dag, _ = reporting(clock, params={"customer": Param("", type="string")})
    async with Engine([dag], home=home, clock=clock) as engine:
        with pytest.raises((InvalidRequest, AirflowNotFoundException), match=words):
            await engine.set_schedule(**{"name": "a", "dag": dag, "schedule": HOUR, **changes})
        assert (await engine.schedules()).total == 0


async def test_a_callers_transaction_sets_and_deletes_them_in_order(tmp_path, clock, postgres_url):
    dag, _ = reporting(clock)
    connection = await asyncpg.connect(postgres_url)
    try:
        async with Engine([dag], home=tmp_path, database=f"{postgres_url}?schema=t{uuid.uuid4().hex}") as engine:
            within, undone = engine.within(connection), connection.transaction()
            await undone.start()
            await within.set_schedule("undone", dag, HOUR)
            await undone.rollback()
            async with connection.transaction():
                await within.set_schedule("a", dag, HOUR)
                await within.delete_schedule("a")
                await within.set_schedule("a", dag, "@daily")

            async def only_the_last_is_there():
                return [(each.name, each.schedule) for each in (await engine.schedules()).items] == [("a", "@daily")]

            await until(only_the_last_is_there)
    finally:
        await connection.close()


async def test_a_date_or_a_search_never_finds_another_schedules_run(home, clock):
    seen = {}

    @task
    async def name(params):
        return params["name"]

    @task(trigger_rule="all_done")
    async def look(params, ti):
        own_dag = {run.conf["name"] for run in await stored_runs.find("report")}
        other_dag = await ti.xcom_pull("name", dag_id="extract"), await stored_runs.get_dr_count("extract")
        [by_id] = await stored_runs.find("extract", ti.run_id + "-extract")
        seen[params["name"]] = own_dag, other_dag, by_id.conf["name"]

    with DAG("extract") as extract:
        name()
    with DAG("report") as report:
        options = {"external_task_id": "name", "timeout": 60}
        its_own = "scheduled__{{ ts }}__{{ params.name }}-extract"
        (
            name()
            >> [
                ExternalTaskSensor(task_id="by_date", external_dag_id="extract", **options),
                ExternalTaskSensor(task_id="by_id", external_dag_id="extract", external_run_id=its_own, **options),
                ExternalTaskSensor(task_id="own", external_dag_id="report", **options),
            ]
            >> look()
        )
    async with Engine([extract, report], home=home, clock=clock) as engine:
        for each in "ab":
            await engine.set_schedule(f"{each}-extract", extract, HOUR, conf={"name": each})
            await engine.set_schedule(each, report, HOUR, conf={"name": each})
        await clock.advance(1.5 * HOUR)
        states = {(each.task.task_id, each.task.state) for each in (await engine.task_instances("report")).items}
    assert seen == {each: ({each}, (None, 0), each) for each in "ab"}
    assert states == {("by_date", "failed")} | {(each, "success") for each in ("name", "by_id", "own", "look")}


async def test_each_schedule_gets_its_own_child_for_a_date_with_its_labels(home, clock):
    child, ran = reporting(clock)
    with DAG("parent.inner") as inner:
        EmptyOperator(task_id="nothing")
    with DAG("parent") as parent:
        SubDagOperator(task_id="inner", subdag=inner)
        TriggerDagRunOperator(
            task_id="start",
            trigger_dag_id="report",
            logical_date="{{ logical_date }}",
            conf={"customer": "{{ params.customer }}"},
            reset_dag_run=True,
        )
    async with Engine([parent, child], home=home, clock=clock) as engine:
        for name in "12":
            await engine.set_schedule(name, parent, HOUR, conf={"customer": f"c{name}"}, labels={"customer": name})
        await clock.advance(1.5 * HOUR)
        labelled = (await engine.runs(labels={"customer": "2"})).items
    assert sorted(ran) == [("c1", 1), ("c2", 1)]
    assert sorted(run.dag_id for run in labelled) == ["parent", "parent.inner", "report"]


async def test_pruning_takes_the_last_run_of_a_schedule_that_is_deleted(home, clock):
    dag, _ = reporting(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        for name in "gone", "paused":
            await engine.set_schedule(name, dag, HOUR)
        await clock.advance(3.5 * HOUR)
        await engine.delete_schedule("gone")
        await engine.set_schedule("paused", dag, HOUR, paused=True)
        await engine.prune(timedelta(minutes=1))
        assert [run.run_id.rpartition("__")[2] for run in (await engine.runs(dag)).items] == ["paused"]
        assert (await engine.schedules(dag)).total == await engine.clear_runs(dag, dry_run=True) == 1


async def test_latest_only_goes_by_the_runs_own_schedule(home, clock):
    dag, ran = reporting(clock)
    LatestOnlyOperator(task_id="latest", dag=dag) >> dag.get_task("note")
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.pause("report")
        for name, hours in ("fast", 1), ("slow", 3):
            await engine.set_schedule(name, dag, hours * HOUR, conf={"customer": name}, catchup=True)
        await clock.advance(7.5 * HOUR)
        await engine.unpause("report")
        await clock.advance(1)
        assert (await engine.runs(states=["success"])).total == 9
    assert sorted(ran) == [("fast", 7), ("slow", 6)]


async def test_cancelling_a_queued_run_makes_room_in_its_schedule_at_once(home, clock):
    with DAG("waits", max_active_runs=1) as dag:
        SignalSensor(task_id="wait", name="go", timeout=timedelta(days=99))
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger(dag)
        await engine.set_schedule("a", dag, HOUR)
        await clock.advance(2 * HOUR + timedelta(seconds=5))
        assert await engine.cancel_runs(dag, states=["queued"]) == 1
        await clock.advance(1)
        assert [run.state for run in (await engine.runs(search="__a")).items] == ["queued", "failed"]


@pytest.mark.parametrize("kind", ["subdag", "dated", "undated"])
async def test_child_runs_read_only_their_own_schedules_past_also_after_pruning(home, clock, kind):
    seen = []
    with DAG("parent.child") as child:

        @task(depends_on_past=True)
        async def load(run_id, ti, dag_run):
            name, previous = run_id.rpartition("__")[2], await dag_run.get_previous_dagrun()
            mark = await ti.xcom_pull(task_ids="load", key="mark", include_prior_dates=True)
            seen.append((name, mark, previous and previous.run_id.rpartition("__")[2]))
            assert name != "broken"
            ti.xcom_push("mark", name)

        load()
    with DAG("parent") as parent:
        if kind == "subdag":
            SubDagOperator(task_id="child", subdag=child)
        else:
            date = "{{ logical_date }}" if kind == "dated" else None
            TriggerDagRunOperator(task_id="child", trigger_dag_id=child.dag_id, logical_date=date)
    async with Engine([parent] if kind == "subdag" else [parent, child], home=home, clock=clock) as engine:
        for name, hours in ("broken", 2.7), ("a", 1), ("b", 2):
            await engine.set_schedule(name, parent, hours * HOUR)
        await clock.advance(3.5 * HOUR)
        await engine.prune(timedelta(minutes=1))
        await clock.advance(HOUR)
    assert [rest for name, *rest in seen if name == "a"] == [[None, None]] + [["a", "a"]] * 3
    assert [rest for name, *rest in seen if name == "b"] == [[None, None], ["b", "b"]]


@pytest.mark.parametrize("order", ["", "AND logical_date <= 1 ORDER BY logical_date DESC, key DESC"])
async def test_a_look_back_passes_no_run_of_another_schedule(tmp_path, order):
    database = await SqliteDatabase.open(tmp_path / "aioflow.db")
    try:
        condition, values = history_of("report", "c7")
        [plan] = await database.read([(f"EXPLAIN QUERY PLAN SELECT state FROM runs WHERE {condition} {order}", values)])
    finally:
        await database.aclose()
    assert "runs_by_schedule (dag_id=? AND schedule=?" in str(plan)
    assert "TEMP B-TREE" not in str(plan)


async def test_a_child_whose_id_was_chosen_belongs_to_its_parents_schedule(home, clock):
    seen = []
    with DAG("child") as child:

        @task
        async def load(run_id, dag_run):
            previous = await dag_run.get_previous_dagrun()
            seen.append((run_id, previous and previous.run_id))

        load()
    with DAG("parent") as parent:
        run_id = "{{ params.name }}{{ logical_date.hour }}"
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", trigger_run_id=run_id)
    async with Engine([parent, child], home=home, clock=clock) as engine:
        await engine.trigger(child, run_id="first")
        for name in "ab":
            await engine.set_schedule(name, parent, HOUR, conf={"name": name})
        await clock.advance(2.5 * HOUR)
        await (await engine.trigger(child, run_id="last")).wait()
    assert dict(seen) == {"first": None, "a1": None, "b1": None, "a2": "a1", "b2": "b1", "last": "first"}


async def test_a_date_finds_the_child_of_the_runs_own_schedule(home, clock):
    seen = []
    with DAG("child") as child:
        task(lambda params: params["name"], task_id="name")()
    with DAG("parent") as parent:

        @task
        async def read(params, ti):
            seen.append((params["name"], await ti.xcom_pull(dag_id="child", task_ids="name")))

        conf, date = {"name": "{{ params.name }}"}, "{{ logical_date }}"
        start = TriggerDagRunOperator(task_id="start", trigger_dag_id="child", conf=conf, logical_date=date)
        start >> ExternalTaskSensor(task_id="wait", external_dag_id="child") >> read()
    async with Engine([parent, child], home=home, clock=clock) as engine:
        for name in "ab":
            await engine.set_schedule(name, parent, HOUR, conf={"name": name})
        await clock.advance(1.5 * HOUR)
    assert sorted(seen) == [("a", "a"), ("b", "b")]


async def test_one_schedules_failures_do_not_pause_the_dag(home, clock):
    with DAG("report", max_consecutive_failed_dag_runs=2) as dag:
        task(lambda: 1 / 0, task_id="fail")()
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("a", dag, HOUR)
        await clock.advance(4.5 * HOUR)
        assert [run.state for run in (await engine.runs()).items] == ["failed"] * 4


async def test_a_schedule_whose_time_zone_is_gone_holds_up_no_other(home, clock, monkeypatch):
    def without_oslo(timing):
        if timing.timezone == "Europe/Oslo":
            raise InvalidRequest("There is no such time zone.")
        return timetable_of(timing)

    dag, ran = reporting(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("a", dag, HOUR, timezone="Europe/Oslo", conf={"customer": "a"})
        await engine.set_schedule("b", dag, HOUR, conf={"customer": "b"})
        with monkeypatch.context() as patch:
            patch.setattr("aioflow.engine.schedules.named_schedules.timetable_of", without_oslo)
            await clock.advance(1.1 * HOUR)
            assert ran == [("b", 1)]
            [warning] = (await engine.health()).warnings
            assert "'a'" in warning
            assert "no such time zone" in warning
        await clock.advance(0.1 * HOUR)
        assert ran == [("b", 1), ("a", 1)]
        assert not (await engine.health()).warnings


async def test_health_names_a_dag_that_is_gone_until_its_schedules_are_deleted(home, clock):
    dag, _ = reporting(clock)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.set_schedule("a", dag, HOUR)
    async with Engine([DAG("renamed")], home=home, clock=clock) as engine:
        assert (await engine.health()).warnings == ()
        await clock.advance(2 * HOUR)
        [warning] = (await engine.health()).warnings
        assert "DAG 'report' is not loaded, so its stored schedules have made no runs" in warning
        await engine.delete_schedule("a")
        assert (await engine.health()).warnings == ()
