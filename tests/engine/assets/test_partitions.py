import asyncio
import logging
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from support.dag_files import write
from support.insides import around_commits, clock_of, set_limits
from support.scheduling import DAY, HOUR, NEW_YEAR, crash_image, runs_of, scheduled
from support.serving import api_client
from support.waiting import until

from aioflow import DAG, Asset, AssetAlias, Engine
from aioflow import partitions as p
from aioflow.cli.main import main
from aioflow.exceptions import DagDefinitionError, InvalidRequest, RunConflict
from aioflow.operators import BashOperator
from aioflow.timetables import AssetOrTimeSchedule, DagRunInfo, Timetable

A, B = Asset("a", "s3://bucket/a"), Asset("b")
REGIONS = ["us", "eu", "apac"]


def consumer(assets=A, mapper=None, work=None, dag_id="d", **settings):
    return scheduled(p.PartitionedAssetTimetable(assets, default_partition_mapper=mapper), work, dag_id, **settings)


def producer(keys, outlet=A):
    async def emit(outlet_events):
        outlet_events[outlet].add_partitions(keys)

    return scheduled(p.PartitionedAtRuntime(), emit, "maker", task={"outlets": [outlet]})


def regions(names=REGIONS, **options):
    return p.RollupMapper(upstream_mapper=p.FixedKeyMapper("all"), window=p.SegmentWindow(names), **options)


def daily(**options):
    return p.RollupMapper(upstream_mapper=p.StartOfDayMapper(**options), window=p.DayWindow())


async def keys_of(engine, dag_id="d"):
    return [run.partition_key for run in await runs_of(engine, dag_id)]


async def update(engine, asset, *keys):
    for key in keys:
        await engine.update_asset(asset, partition_key=key)
        await clock_of(engine).advance()


async def test_hours_roll_up_into_a_day_that_loses_an_hour_and_flow_on(home, clock):
    seen, zone = [], "America/New_York"

    async def total(partition_key, partition_date, dag_run, triggering_asset_events):
        assert (dag_run.partition_key, dag_run.partition_date) == (partition_key, partition_date)
        seen.append(
            (partition_key, partition_date, [event.partition_key[11:13] for event in triggering_asset_events[A]])
        )

    start = datetime(2030, 3, 10, 5, tzinfo=UTC)
    dags = [
        scheduled(
            p.CronPartitionTimetable("0 * * * *", timezone=zone), None, "hours", {"outlets": [A]}, start_date=start
        ),
        consumer(A, daily(timezone=zone), total, task={"outlets": [B]}),
        consumer(B, dag_id="last"),
    ]
    async with Engine(dags, home=home, clock=clock) as engine:
        await clock.advance(start - NEW_YEAR + 20 * HOUR)
        assert "'2030-03-10' waits for a (no update yet of 2030-03-10T22:00:00, 2030-03-10T23" in await engine.explain(
            "d"
        )
        await clock.advance(3 * HOUR)
        (last,) = await runs_of(engine, "last")
    assert seen == [("2030-03-10", start, [f"{hour:02}" for hour in range(24) if hour != 2])]
    assert (last.partition_key, last.partition_date, last.logical_date) == ("2030-03-10", start, start)


async def test_each_key_waits_for_all_its_assets_across_restarts_and_an_absence(home, clock):
    both = consumer(A & B)
    steps = [([both], A, "x"), ([both], A, "y"), ([], B, "y"), ([both], B, "z"), ([both], B, "x"), ([both], B, "x")]
    for dags, asset, key in steps:
        async with Engine(dags, home=home, clock=clock) as engine:
            await update(engine, asset, key)
    async with Engine([both], home=home, clock=clock) as engine:
        await clock.advance()
        assert await keys_of(engine) == ["y", "x"]
        assert await engine.explain("d") == ("DAG 'd' has 2 incomplete partitions: 'x' waits for a; 'z' waits for a.")
        assert "no update since its last run" in await engine.explain("d", partition_key="y")


async def test_a_crash_at_any_commit_leaves_one_run_for_each_key(home, clock, monkeypatch):
    set_limits(monkeypatch, partition_parts=2, keys_per_piece=3)
    keys, images = list("vwxyz"), []
    dags = [producer(keys), consumer(A & B), consumer(A, dag_id="each")]
    async with Engine(dags, home=home, database=f"sqlite:///{home}/aioflow.db", clock=clock) as engine:
        await update(engine, B, *keys)
        await engine.trigger("maker")

        async def then_copy(commit, steps):
            await commit()
            images.append(crash_image(home).rename(home.with_name(f"image{len(images)}")))

        around_commits(monkeypatch, engine, then_copy)
        await clock.advance()
    assert len(images) > 5
    for image in images:
        async with Engine(dags, home=image, database=f"sqlite:///{image}/aioflow.db", clock=clock) as engine:
            await clock.advance()
            assert await keys_of(engine) == await keys_of(engine, "each") == keys


async def test_keys_that_come_together_are_judged_together(home, clock, monkeypatch):
    set_limits(monkeypatch, partition_parts=1, keys_per_piece=2)
    seen = []

    async def work(triggering_asset_events):
        seen.append([event.partition_key for event in triggering_asset_events[A]])

    dags = [producer(REGIONS), consumer(A, regions(wait_policy=p.MinimumCount(-1)), work)]
    async with Engine(dags, home=home, clock=clock) as engine:
        await engine.trigger("maker")
        await clock.advance()
        await update(engine, A, "us", "us", "mars")
        assert len(seen) == 1
        await update(engine, A, "eu")
    assert seen == [["apac", "eu", "us"], ["us", "mars", "eu"]]


async def test_a_key_fans_out_and_its_runs_take_turns(home, clock):
    week = p.FanOutMapper(upstream_mapper=p.StartOfWeekMapper(), window=p.WeekWindow(direction="backward"))

    async def work(ti):
        await ti.host.sleep(10)

    async with Engine([consumer(A, week, work, max_active_runs=2)], home=home, clock=clock) as engine:
        await update(engine, A, "2030-01-09T12:00:00")
        assert "5 queued behind 2 running" in await engine.explain("d")
        await clock.advance(60)
        runs = await runs_of(engine)
    assert [(run.partition_key, run.partition_date, run.state) for run in runs] == [
        (f"2030-01-0{day + 1}", NEW_YEAR + day * DAY, "success") for day in range(7)
    ]


class Picky(p.PartitionMapper):
    def to_downstream(self, key):
        if key == "exit":
            raise SystemExit
        return {"endless": iter(lambda: "k", None), "none": None, "blank": " "}.get(key, key.upper())


@pytest.mark.parametrize("key", ["exit", "endless", "none", "blank", None])
async def test_a_refused_key_fails_only_itself_and_is_reported(home, clock, caplog, key):
    async with Engine([consumer(A, Picky()), consumer(A, dag_id="other")], home=home, clock=clock) as engine:
        await update(engine, A, "x", key, "y")
        assert await keys_of(engine) == ["X", "Y"]
        assert await keys_of(engine, "other") == [each for each in ("x", key, "y") if each]
    reason = f"Picky refused the key {key!r} of a" if key else "An update of a has no partition key"
    assert any(reason in record.getMessage() for record in caplog.records if record.levelno == logging.ERROR)
    async with Engine([consumer(A, Picky())], home=home, clock=clock) as engine:
        assert f"set aside so far: 1. The latest: {reason}" in await engine.explain("d")


async def test_keyed_updates_pass_by_a_dag_without_partitions_and_wait_for_a_paused_one(home, clock):
    async with Engine([scheduled(A), consumer(dag_id="paused")], home=home, clock=clock) as engine:
        await engine.pause("paused")
        await update(engine, A, "x")
        await engine.unpause("paused")
        await clock.advance()
        assert (await keys_of(engine), await keys_of(engine, "paused")) == ([], ["x"])
        assert "has a partition key, and the DAG has no partitions" in await engine.explain("d")


async def test_each_asset_has_its_own_mapper_and_policies_may_be_the_users(home, clock):
    class Headquarters(p.WaitPolicy):
        def is_satisfied_by_keys(self, *, matched, expected):
            return p.PartitionSatisfaction("eu" in matched)

    class Offices(p.Window):
        def to_upstream(self, key):
            return REGIONS

    offices = p.RollupMapper(upstream_mapper=p.FixedKeyMapper("all"), window=Offices(), wait_policy=Headquarters())
    timetable = p.PartitionedAssetTimetable([A, B], {Asset.ref(name="a"): offices})
    async with Engine([scheduled(timetable)], home=home, clock=clock) as engine:
        await update(engine, B, "all")
        await update(engine, A, "us")
        assert await keys_of(engine) == []
        await update(engine, A, "eu")
        assert await keys_of(engine) == ["all"]


async def test_edited_mappers_keep_the_keys_that_still_fit(home, clock):
    async with Engine([consumer(A, regions(wait_policy=p.MinimumCount(4)))], home=home, clock=clock) as engine:
        await update(engine, A, "us", "eu")
        assert "can never be met by a window of 3 keys" in await engine.explain("d", partition_key="all")
    async with Engine([consumer(A, regions(["us", "eu"]))], home=home, clock=clock) as engine:
        await clock.advance()
        await update(engine, A, "us")
        assert await keys_of(engine) == ["all"]
    async with Engine([consumer(A)], home=home, clock=clock) as engine:
        await clock.advance()
        assert await keys_of(engine) == ["all"]
        assert "'us' no longer feeds 'all'" in await engine.explain("d")


async def test_a_roll_up_gets_every_update_of_a_large_window(home, clock):
    keys, seen = [f"shop-{number}" for number in range(1200)], []

    async def total(triggering_asset_events):
        seen.extend(event.partition_key for event in triggering_asset_events[A])

    async with Engine([producer(keys), consumer(A, regions(keys), total)], home=home, clock=clock) as engine:
        await engine.trigger("maker")
        await clock.advance()
    assert sorted(seen) == sorted(keys)


async def test_a_trigger_gives_a_key_that_must_fit_the_schedule(home, clock):
    by_day = scheduled(p.CronPartitionTimetable("@yearly", timezone="Asia/Tokyo", key_format="%Y-%m-%d"))
    async with Engine([by_day, scheduled(None, dag_id="plain")], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r", partition_key="2029-06-02")
        assert (await run.info()).partition_date == datetime(2029, 6, 1, 15, tzinfo=UTC)
        assert await engine.trigger("d", run_id="r", partition_key="2029-06-02") == run
        with pytest.raises(RunConflict, match="not for the partition"):
            await engine.trigger("d", run_id="r", partition_key="2029-06-03")
        for dag_id, key, why in [
            ("d", "June", "does not fit"),
            ("plain", "x", "no partitions"),
            ("d", "\0", "printable"),
        ]:
            with pytest.raises(InvalidRequest, match=why):
                await engine.trigger(dag_id, partition_key=key)
    async with Engine(home=home, lead=False) as client:
        for key in ("2029-06-04", "June"):
            await client.trigger("d", partition_key=key)
    async with Engine([by_day], home=home, clock=clock) as engine:
        await clock.advance()
        _, good, bad = await runs_of(engine)
    assert (good.state, good.partition_date.day, bad.state) == ("success", 3, "failed")
    assert "does not fit" in bad.reason


async def test_a_backfill_takes_partition_dates_on_the_timetables_clock(home, clock):
    timetable = p.CronPartitionTimetable("@daily", timezone="Asia/Tokyo", run_offset=-1, key_format="%m-%d")
    async with Engine([scheduled(timetable)], home=home, clock=clock) as engine:
        await clock.advance(DAY)
        assert await keys_of(engine) == ["01-01"]
        job = await engine.backfill("d", "2029-12-30", "2030-01-01")
        await clock.advance()
        assert [(run.partition_key, run.action) for run in job.planned] == [
            ("12-30", "create"),
            ("12-31", "create"),
            ("01-01", "skip"),
        ]
        await clock.advance(DAY)
        assert await keys_of(engine) == ["01-01", "12-30", "12-31", "01-02"]


async def test_a_users_timetable_gives_keys_across_a_restart(home, clock):
    class Numbered(Timetable):
        partitioned = True

        def next_dagrun_info_v2(self, *, last_dagrun_info, restriction):
            number = int(last_dagrun_info.partition_key) + 1 if last_dagrun_info else 0
            return DagRunInfo(NEW_YEAR + number * DAY, None, partition_key=str(number))

    for _ in range(2):
        async with Engine([scheduled(Numbered())], home=home, clock=clock) as engine:
            await clock.advance(DAY)
            keys = await keys_of(engine)
    assert keys == ["0", "1", "2"]


@pytest.mark.parametrize(
    "expression",
    [
        "partition_key",
        "dag_run.partition_key",
        "triggering_asset_events['a'][0].partition_key",
        "inlet_events['a'] | map(attribute='partition_key') | join",
        "inlet_events['a'][0].source_dag_run.partition_key",
    ],
)
async def test_a_key_from_outside_stays_text_in_the_dags_below(home, clock, tmp_path, expression):
    with DAG("d", schedule=p.PartitionedAssetTimetable(A)) as dag:
        BashOperator(task_id="bare", bash_command=f"echo {{{{ {expression} }}}}", inlets=[A])
        BashOperator(task_id="quoted", bash_command=f"echo {{{{ {expression} | quote }}}}", inlets=[A])
    first = scheduled(p.PartitionedAtRuntime(), None, "maker", {"outlets": [A]})
    key = f"x; touch {tmp_path}/made"
    async with Engine([first, dag], home=home) as engine, engine.events("d", kind="run") as events:
        await engine.trigger("maker", partition_key=key)
        run = await engine.get_run("d", (await anext(events)).run_id)
        await run.wait()
        assert "comes from outside" in (await run.tasks())[0].error
        assert await run.xcom("quoted") == key
    assert not (tmp_path / "made").exists()


async def test_a_key_that_the_dags_own_code_made_is_the_authors(home):
    with DAG("d", schedule=p.PartitionedAssetTimetable(A, default_partition_mapper=p.StartOfWeekMapper())) as dag:
        BashOperator(task_id="show", bash_command="echo '{{ partition_key }}'")
    async with Engine([dag], home=home) as engine, engine.events("d", kind="run") as events:
        await engine.update_asset(A, partition_key="2030-01-09T00:00:00")
        run = await engine.get_run("d", (await anext(events)).run_id)
        await run.wait()
        assert await run.xcom("show") == "2030-01-07 (W02)"


async def test_inlets_are_filtered_by_key(home, clock):
    async def read(inlet_events):
        events = inlet_events[A]
        latest = events.limit(1).partition_key_regexp_pattern("^us").ascending(False)
        return [len(events.partition_key("eu").after("2030-01-01")), [event.partition_key for event in latest]]

    async with Engine([scheduled(None, read, task={"inlets": [A]})], home=home, clock=clock) as engine:
        await update(engine, A, "us-1", "us-2", None, "eu")
        run = await engine.trigger("d")
        await run.wait()
        assert await run.xcom("work") == [1, ["us-2"]]


@pytest.mark.parametrize(
    ("keys", "outlet", "why"), [(["x", ""], A, "printable"), (7, A, "printable"), ("x", AssetAlias("z"), "alias")]
)
async def test_a_task_that_names_a_bad_key_fails_and_updates_nothing(home, clock, keys, outlet, why):
    async with Engine([producer(keys, outlet), consumer()], home=home, clock=clock) as engine:
        run = await engine.trigger("maker")
        await clock.advance()
        assert why in (await run.tasks())[0].error
        assert await keys_of(engine) == []


@pytest.mark.parametrize(
    ("declare", "why"),
    [
        (lambda: p.RollupMapper(upstream_mapper=p.IdentityMapper(), window=p.DayWindow()), "starts from a datetime"),
        (lambda: p.RollupMapper(upstream_mapper=p.StartOfDayMapper, window=p.DayWindow()), r"Write StartOfDayMapper\("),
        (
            lambda: p.FanOutMapper(upstream_mapper=p.IdentityMapper(), window=p.SegmentWindow(["x"])),
            "downstream_mapper",
        ),
        (lambda: p.PartitionedAssetTimetable(A & B, batch_asset_events=False), "several updates"),
        (lambda: p.CronPartitionTimetable("@daily", run_offset=DAY), "counts ticks"),
        (lambda: p.SegmentWindow("us"), "list"),
        (lambda: p.MinimumCount(0), "WaitForAll"),
        (lambda: p.IdentityMapper(max_downstream_keys=0), "1 or more"),
    ],
)
def test_a_mistake_is_refused_where_it_is_declared(declare, why):
    with pytest.raises(DagDefinitionError, match=why):
        declare()


async def test_an_airflow_file_passes_keys_between_worker_processes(home, tmp_path):
    source = """
        from airflow.partition_mappers.base import PartitionMapper
        from airflow.sdk import PartitionedAssetTimetable, PartitionedAtRuntime, asset

        class Shout(PartitionMapper):
            def to_downstream(self, key):
                return key.upper()

        @asset(schedule=PartitionedAtRuntime(), is_paused_upon_creation=False)
        def raw(self, outlet_events, partition_key):
            outlet_events[self].add_partitions(partition_key + "-1")

        @asset(schedule=PartitionedAssetTimetable(raw, default_partition_mapper=Shout()), is_paused_upon_creation=False)
        def clean(dag_run):
            return dag_run.partition_key
    """
    write(tmp_path / "dags" / "flow.py", source)
    async with Engine(tmp_path / "dags", home=home) as engine, engine.events("clean", kind="run") as events:
        await engine.trigger("raw", partition_key="eu")
        run = await engine.get_run("clean", (await anext(events)).run_id)
        await run.wait()
        assert await run.xcom("clean") == "EU-1"


async def test_keys_go_in_and_show_through_the_api_and_the_command_line(home):
    async def aioflow(*words):
        result = await asyncio.to_thread(CliRunner().invoke, main, [*words, "--home", str(home)])
        assert result.exit_code == 0, result.output
        return result.output

    async with Engine([consumer(A, regions())], home=home) as engine, api_client(engine) as api:
        assert (await api.post("assets/events", json={"uri": A.uri, "partition_key": "us"})).status_code == 204
        assert (await api.post("assets/events", json={"uri": A.uri, "partition_key": " "})).status_code == 400
        await aioflow("update-asset", A.uri, "--partition-key", "eu")

        async def lacks_one():
            return "(no update yet of apac)" in (await api.get("dags/d/why?partition_key=all")).json()["why"]

        await until(lacks_one)
        assert "waits for a (no update yet of apac)" in await aioflow("why", "d", "--partition-key", "all")
        assert (await api.post("dags/d/dagRuns", json={"partition_key": "one"})).json()["partition_key"] == "one"
        await aioflow("trigger", "d", "--partition-key", "two")
        assert [line.split()[-1] for line in (await aioflow("runs", "d")).splitlines()[1:]] == ["two", "one"]
        assert (await api.get("dags/d")).json()["timetable_partitioned"]


async def test_a_timetable_keeps_its_partitions_beside_assets(home, clock):
    hourly = p.CronPartitionTimetable("0 * * * *", timezone="Asia/Tokyo")
    async with Engine([scheduled(AssetOrTimeSchedule(timetable=hourly, assets=A))], home=home, clock=clock) as engine:
        run = await engine.trigger("d", partition_key="2029-06-01T09:00:00")
        assert (await run.info()).partition_date == datetime(2029, 6, 1, tzinfo=UTC)
        backfill = await engine.backfill("d", "2029-06-02T09:00", "2029-06-02T09:00", dry_run=True)
        assert [planned.partition_key for planned in backfill.planned] == ["2029-06-02T09:00:00"]
