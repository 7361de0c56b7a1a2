"""The engine schedules an Airflow file's DAGs, and never runs that file's code."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from datetime import UTC, datetime

import pytest
from support.dag_files import alive, write, write_dag
from support.waiting import until

from aioflow import Engine
from aioflow.engine.execution.workers import delegate
from aioflow.engine.execution.workers.reader import standalone_reader
from aioflow.engine.support import freshness
from aioflow.exceptions import AirflowException
from aioflow.loading.loader import load_path

# Leaves the id of each process that runs the file.
HEAD = """
import asyncio, os, pathlib, time
from datetime import datetime, timedelta, timezone
from airflow.sdk import DAG, Asset, AssetWatcher, BaseOperator, task
HERE = pathlib.Path(__file__).parent
def tell(name, *words):
    with (HERE / name).open("a") as file:
        print(*words, file=file)
tell("loads", os.getpid())
"""


@pytest.fixture
def flow(tmp_path):
    yield lambda text, name="flow": write(tmp_path / f"dags/{name}.py", HEAD + textwrap.dedent(text))
    assert str(os.getpid()) not in lines(tmp_path, "loads")


def lines(tmp_path, name):
    file = tmp_path / "dags" / name
    return file.read_text().splitlines() if file.exists() else []


def aioflow(*words, cwd):
    done = subprocess.run([sys.executable, "-m", "aioflow", *words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_outline_is_described_as_the_real_dag_is(tmp_path):
    source = """
        import enum, pendulum
        from airflow import DAG
        from airflow.datasets import Dataset
        from airflow.decorators import task, task_group
        from airflow.models import BaseOperator, Param
        from airflow.operators.empty import EmptyOperator
        from airflow.utils.task_group import TaskGroup

        class Team(enum.StrEnum):
            DATA = "data"
        class Ours(DAG):
            pass
        class Stage(TaskGroup):
            pass
        class Table(Dataset):
            pass
        class Load(BaseOperator):
            pool, custom_operator_name = "warehouse", "@load"
            retries = 7

        params = {"team": Param(Team.DATA, enum=list(Team)), "when": pendulum.datetime(2024, 1, 1)}
        start = pendulum.datetime(2024, 1, 1, tz="Europe/Oslo")
        with Ours("d", schedule=Table("a") & Table("b"), start_date=start, params=params, tags=[Team.DATA]):
            with Stage("stage"):
                load = Load(task_id="load", owner=Team.DATA, outlets=[Table("c")])
            @task_group
            def each(item):
                task(lambda item: 1, task_id="t")(item) >> EmptyOperator(task_id="end")
            each.expand(item=load.output.map(lambda row: row).zip(load.output))
            task(lambda item: 1, task_id="t").expand(item=[object(), Team.DATA])
    """
    file = write(tmp_path / "d.py", source)
    loaded = load_path(file)
    assert loaded.errors == []
    [real] = loaded.dags
    with standalone_reader() as reader:
        [outline] = load_path(file, reader=reader).dags
    assert outline.describe() == real.describe()
    assert all(task.is_remote for task in outline.tasks)


@pytest.mark.parametrize(
    ("top", "arguments", "in_engine"),
    [
        ("", "filepath='/in/{{ ds }}/{{ dag.dag_id }}', on_failure_callback=lambda context: 1", True),
        ("macros = {'mine': lambda: 1, 'text': 'a'}", "filepath='/in/{{ text }}'", True),
        ("macros = {'mine': lambda: 1}", "filepath='/in/{{ mine() }}'", False),
        ("", "filepath='/in/{{ dag.anything }}'", False),
        ("", "filepath='/in', pre_execute=lambda context: 1", False),
        ("os.environ['REGION'] = 'north'", "filepath='/in'", True),
        ("os.environ['AIRFLOW_CONN_FS_DEFAULT'] = 'fs://'", "filepath='in'", False),
        ("os.chdir('/')", "filepath='in'", False),
        ("FileSensor.watch = lambda self, context: 1", "filepath='/in'", False),
        ("class FileSensor(FileSensor): pass", "filepath='/in'", False),
    ],
)
def test_a_built_in_sensor_stays_in_the_engine_unless_it_needs_its_file(tmp_path, top, arguments, in_engine):
    top = f"import os\nfrom airflow.sensors.filesystem import FileSensor\nmacros = None\n{top}"
    body = f"""
        dag.user_defined_macros = macros
        FileSensor(task_id='one', {arguments})
        FileSensor.partial(task_id='many', {arguments}).expand(marker=['a'])
    """
    with standalone_reader() as reader:
        [dag] = load_path(write_dag(tmp_path / "d.py", top=top, body=body), reader=reader).dags
    assert [task.is_remote for task in dag.tasks] == [not in_engine] * 2


async def test_parked_sensors_start_no_process_and_their_callbacks_do(flow, tmp_path, home, monkeypatch):
    monkeypatch.setattr(freshness, "FRESH_SECONDS", 1e12)
    file = flow("""
        from airflow.providers.standard.sensors.filesystem import FileSensor
        with DAG("flow"):
            many = FileSensor.partial(task_id="many", settle=0).expand(filepath=[HERE / f"{n}.csv" for n in range(50)])
            many >> FileSensor(task_id="last", filepath=__file__, settle=0, on_success_callback=lambda _: tell("done"))
    """)
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("flow")
        await until(lambda: engine.waits(limit=1, offset=49))
        assert len(lines(tmp_path, "loads")) == 1
        for number in range(50):
            write(file.with_name(f"{number}.csv"), "")
        assert await run.wait() == "success"
        await until(lambda: lines(tmp_path, "done"))
    assert len(lines(tmp_path, "loads")) == 2


async def test_a_sensor_in_the_engine_begins_with_the_files_current_values(flow, tmp_path, home, monkeypatch):
    monkeypatch.setattr(freshness, "is_stale", lambda loaded_at: True)
    name = write(tmp_path / "dags/name", "absent")
    file = flow("""
        from airflow.providers.standard.sensors.filesystem import FileSensor
        with DAG("flow"):
            FileSensor(task_id="t", filepath=HERE / (HERE / "name").read_text(), settle=0)
    """)
    async with Engine(file, home=home) as engine:
        name.write_text("name")
        run = await engine.trigger("flow")
        assert (await run.wait(), await run.xcom("t")) == ("success", str(name))


TIMETABLE = """
    from airflow.models import Variable
    from airflow.timetables.base import DagRunInfo, DataInterval, Timetable
    os.environ["STEP"] = "6"
    class Steps(Timetable):
        description = "By steps"
        summary = property(lambda self: "every " + os.environ["STEP"])
        def next_dagrun_info(self, *, last_automated_data_interval, restriction):
            start = last_automated_data_interval.end if last_automated_data_interval else restriction.earliest
            return DagRunInfo.interval(start, start + timedelta(hours=int(os.environ["STEP"])))
        def infer_manual_data_interval(self, *, run_after):
            tell("asked", os.getpid())
            time.sleep(int(Variable.get("nap", 0)))
            return DataInterval(run_after - timedelta(hours=1), run_after)
    DAG("flow", schedule=Steps(), start_date=datetime(2030, 1, 1), catchup=True)
"""


async def test_a_timetable_answers_from_its_files_process_also_after_a_takeover(flow, tmp_path, home, clock):
    file = flow(TIMETABLE)
    follower = Engine(file, home=home, clock=clock)
    async with Engine(file, home=home, clock=clock) as leader:
        await follower.__aenter__()
        await clock.advance(13 * 3600)
        assert (await leader.runs("flow")).total == 2
        assert (await leader.dags()).items[0].schedule == "every 6"
    try:
        await until(lambda: follower._running.leader)
        await clock.advance(6 * 3600)
        assert (await follower.runs("flow")).total == 3
    finally:
        await follower.__aexit__(None, None, None)
    assert "2030-01-01" in aioflow("preview", file, cwd=tmp_path)


async def test_a_timetable_that_hangs_is_an_error_and_comes_back(flow, tmp_path, home, monkeypatch):
    monkeypatch.setattr(freshness, "FRESH_SECONDS", 0.1)
    async with Engine(flow(TIMETABLE), home=home) as engine:
        await engine.set_variable("nap", "600")
        with monkeypatch.context() as patch, pytest.raises(AirflowException, match="gave no answer"):
            patch.setattr(delegate, "ANSWER_SECONDS", 1)
            await engine.trigger("flow")
        await until(lambda: not alive(lines(tmp_path, "asked")[0]))
        await engine.set_variable("nap", "0")
        loads = len(lines(tmp_path, "loads"))
        await until(lambda: len(lines(tmp_path, "loads")) > loads + 2)
        assert await (await engine.trigger("flow")).wait() == "success"


async def test_a_timetable_that_has_overrun_gets_little_time_until_it_answers(flow, tmp_path, home, monkeypatch):
    async def ask():
        try:
            await engine.trigger("flow")
        except AirflowException as error:
            return str(error)
        return "answered"

    async def answers():
        return await ask() == "answered"

    file = flow(TIMETABLE)
    monkeypatch.setattr(delegate, "SUSPECT_SECONDS", 0.2)
    async with Engine(file, home=home) as engine:
        await engine.set_variable("nap", "2")
        with monkeypatch.context() as patch:
            patch.setattr(delegate, "ANSWER_SECONDS", 0.5)
            assert "no answer in 0.5 s" in await ask()
        file.write_text(file.read_text() + "\n# Loaded again.\n")
        await engine.reload()
        assert "no answer in 0.2 s" in await ask()
        assert "yet to answer" in await ask()
        await until(answers)
    assert len(lines(tmp_path, "asked")) == 3


async def test_priority_strategies_deadlines_and_slas(flow, tmp_path, home, clock):
    file = flow("""
        from airflow.providers.standard.sensors.time_delta import WaitSensor
        from airflow.sdk.definitions.deadline import BaseDeadlineReference, DeadlineAlert, DeadlineReference
        from airflow.sdk.definitions.deadline import SyncCallback
        from airflow.task.priority_strategy import PriorityWeightStrategy
        class ByIndex(PriorityWeightStrategy):
            def get_weight(self, ti):
                return ti.map_index * ti.dag_run.conf["sign"] * len(ti.task.python_callable.__name__)
        class FromConf(BaseDeadlineReference):
            def _evaluate_with(self, *, session, dagrun):
                return dagrun.logical_date + timedelta(minutes=dagrun.conf["sign"])
        references = {"own": FromConf(), "queued": DeadlineReference.DAGRUN_QUEUED_AT}
        late = lambda name: tell("late", name)
        alerts = [
            DeadlineAlert(reference, timedelta(minutes=1), SyncCallback(late, {"name": name}))
            for name, reference in references.items()
        ]
        missed = lambda dag, tasks, blocking, slas, holding: tell("late", slas[0].task_id)
        with DAG("flow", deadline=alerts, sla_miss_callback=missed, max_active_tasks=1):
            order = task(lambda n: tell("order", n), task_id="t", weight_rule=ByIndex()).expand(n=[0, 1, 2])
            order >> WaitSensor(task_id="wait", time_to_wait=timedelta(hours=1), sla=timedelta(minutes=3))
    """)
    async with Engine(file, home=home, clock=clock) as engine:
        await engine.trigger("flow", conf={"sign": 1})
        await clock.advance(600)
    assert (lines(tmp_path, "order"), lines(tmp_path, "late")) == (["2", "1", "0"], ["queued", "own", "wait"])


async def test_a_partition_mapper(flow, tmp_path, home):
    file = flow("""
        from airflow.sdk import PartitionedAssetTimetable, PartitionMapper
        class Both(PartitionMapper):
            def to_downstream(self, key):
                yield from (key.upper(), key * 2)
        with DAG("flow", schedule=PartitionedAssetTimetable(assets=Asset("a"), default_partition_mapper=Both())):
            task(lambda partition_key: tell("keys", partition_key), task_id="t")()
    """)
    async with Engine(file, home=home) as engine:
        await engine.update_asset("a", partition_key="k")
        await until(lambda: sorted(lines(tmp_path, "keys")) == ["K", "kk"])


DEFERS = """
    from airflow.triggers.base import BaseTrigger, TriggerEvent
    class Flag(BaseTrigger):
        def __init__(self, name):
            self.name = name
        def serialize(self):
            return "flow.Flag", {"name": self.name}
        async def run(self):
            tell("running", os.getpid())
            while not (HERE / self.name).exists():
                await asyncio.sleep(0.01)
            yield TriggerEvent((1 / len((HERE / self.name).read_text()), self.task_instance.map_index))
        async def cleanup(self):
            tell("cleaned", self.name)
    class Waits(BaseOperator):
        def __init__(self, name, **kwargs):
            super().__init__(**kwargs)
            self.name = name
        def execute(self, context):
            self.defer(trigger=Flag(self.name), method_name="resume")
        def resume(self, context, event):
            return event
    with DAG("flow"):
        Waits.partial(task_id="t").expand(name=["good", "empty", "never"])
"""


async def test_a_files_triggers_share_a_process_across_a_restart_and_a_cancel(flow, tmp_path, home):
    file = flow(DEFERS)
    async with Engine(file, home=home) as engine:
        await engine.trigger("flow", run_id="r")
        await until(lambda: len(lines(tmp_path, "running")) == 3)
    [pid] = set(lines(tmp_path, "running"))
    assert (len(lines(tmp_path, "cleaned")), alive(pid)) == (3, False)
    write(file.with_name("good"), "xx"), write(file.with_name("empty"), "")
    async with Engine(file, home=home) as engine:
        run = await engine.get_run("flow", "r")

        async def is_settled():
            return [task.state for task in await run.tasks()] == ["success", "failed", "deferred"]

        await until(is_settled)
        assert await run.xcom("t", map_index=0) == (0.5, 0)
        assert "ZeroDivisionError" in (log := await run.log("t", 1)) and "in run" in log
        await until(lambda: len(lines(tmp_path, "running")) == 6)
        await run.cancel()
        await until(lambda: lines(tmp_path, "cleaned").count("never") == 2)


async def test_the_death_of_the_triggers_process_fails_their_tasks(flow, tmp_path, home):
    async with Engine(flow(DEFERS), home=home) as engine:
        run = await engine.trigger("flow")
        await until(lambda: len(lines(tmp_path, "running")) == 3)
        os.kill(int(lines(tmp_path, "running")[0]), 9)
        assert await run.wait() == "failed"
        assert "SIGKILL" in await run.log("t", 0)


async def test_watchers_in_two_files_share_a_stream_and_keep_state(flow, tmp_path, home):
    feed = """
        from airflow.triggers.base import BaseEventTrigger, TriggerEvent
        from aioflow.model.watchers import SharedStreamProducer, reject_shared_stream_event
        class Producer(SharedStreamProducer):
            async def open_stream(self):
                for message in ("a", "b", "bad"):
                    yield message, lambda outcome: tell("advanced", message, outcome.acked, outcome.rejected)
                await asyncio.Event().wait()
            async def advance(self, batch):
                batch[0].broker_payload(batch[0].outcome)
        class Feed(BaseEventTrigger):
            def __init__(self, wanted):
                self.wanted = wanted
            def serialize(self):
                return "feed.Feed", {"wanted": self.wanted}
            def shared_stream_key(self):
                return "topic"
            @classmethod
            def create_shared_stream_producer(cls, kwargs):
                return Producer()
            async def filter_shared_stream(self, messages):
                async for message in messages:
                    self.asset_state_store.set("seen", self.asset_state_store.get("seen", 0) + 1)
                    if message == "bad":
                        reject_shared_stream_event()
                    elif message == self.wanted:
                        yield TriggerEvent([message, self.asset_state_store.get("seen")])
    """
    flow(feed, "feed")
    for name in "ab":
        text = f"""
            from feed import Feed
            asset = Asset("{name}", watchers=[AssetWatcher("w", Feed("{name}"))])
            with DAG("{name}", schedule=[asset], is_paused_upon_creation=False):
                @task
                def t(triggering_asset_events):
                    tell("events", *triggering_asset_events[asset][0].extra["payload"])
                t()
        """
        flow(text, name)
    async with Engine(tmp_path / "dags", home=home):
        await until(lambda: len(lines(tmp_path, "advanced")) == 3 and len(lines(tmp_path, "events")) == 2)
    assert lines(tmp_path, "advanced") == ["a 2 0", "b 2 0", "bad 0 2"]
    assert sorted(lines(tmp_path, "events")) == ["a 1", "b 2"]


async def test_a_marker_is_rendered_with_its_files_macros(flow, tmp_path, home):
    file = flow("""
        from airflow.providers.standard.sensors.external_task import ExternalTaskMarker
        with DAG("first", user_defined_macros={"other": lambda: "second"}):
            ExternalTaskMarker(task_id="mark", external_dag_id="{{ other() }}", external_task_id="t")
        with DAG("second"):
            task(lambda ti: ti.try_number, task_id="t")()
    """)
    async with Engine(file, home=home) as engine:
        date = datetime(2024, 1, 1, tzinfo=UTC)
        first, second = [await engine.trigger(name, logical_date=date) for name in ("first", "second")]
        assert [await first.wait(), await second.wait()] == ["success"] * 2
        await first.clear("mark", downstream=True)
        assert (await second.wait(), await second.xcom("t")) == ("success", 2)
    shown = json.loads(aioflow("render", file, "mark", "--dag", "first", "--json", cwd=tmp_path))
    assert shown["fields"]["external_dag_id"] == "second"


async def test_a_run_that_left_memory_goes_on(flow, tmp_path, home, clock):
    file = flow("""
        from airflow.providers.standard.sensors.time_delta import WaitSensor
        with DAG("flow"):
            first = task(lambda: 1, task_id="first")()
            wait = WaitSensor(task_id="wait", time_to_wait=timedelta(hours=5))
            first >> wait >> task(lambda n: n + 1, task_id="t")(first)
    """)
    async with Engine(file, home=home, clock=clock) as engine:
        run = await engine.trigger("flow")
        await clock.advance(3600)
        assert not engine._running.leader.run_cache.runs
        await clock.advance(5 * 3600)
        assert (await run.wait(), await run.xcom("t")) == ("success", 2)


def test_a_file_tests_itself(tmp_path):
    body = "task(lambda: (rows.append(1), len(rows))[1], task_id='t').expand_kwargs([{}, {}])"
    file = write_dag(tmp_path / "flow.py", top="import aioflow.airflow; rows = []", body=body)
    text = f"import aioflow.airflow; aioflow.airflow.install()\n{file.read_text()}"
    file.write_text(f"{text}if __name__ == '__main__':\n    assert dag.test(workers=1).xcom('t') == [1, 1]\n")
    assert subprocess.run([sys.executable, file], cwd=tmp_path).returncode == 0


async def test_a_pushed_xcom_is_seen_at_once_and_outlives_its_process(flow, home, tmp_path):
    file = flow("""
        def clean_up(context):
            tell("jobs", context["ti"].xcom_pull("submit", key="job"))
        with DAG("d"):
            @task(retries=1, retry_delay=timedelta(0), on_retry_callback=clean_up)
            def submit(ti):
                if ti.try_number > 1:
                    return [ti.xcom_pull("submit", key="job")]
                ti.xcom_push("job", 7)
                while not (HERE / "seen").exists():
                    time.sleep(0.01)
                os._exit(9)
            @task
            def watch(ti):
                while (job := ti.xcom_pull("submit", key="job")) is None:
                    time.sleep(0.01)
                tell("seen")
                return job
            submit(), watch()
    """)
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("d")
        assert (await run.wait(), await run.xcom("watch"), await run.xcom("submit")) == ("success", 7, [None])
        assert await until(lambda: lines(tmp_path, "jobs")) == ["7"]


async def test_callbacks_see_the_context_keys_that_a_task_replaced(flow, home, tmp_path):
    file = flow("""
        import json
        from airflow.operators.python import PythonOperator
        from airflow.sdk import get_current_context
        def work(ds):
            context = get_current_context()
            context["ts"] = "written"
            dumped = json.loads(json.dumps(context, default=str))
            assert (dumped["ts"], dumped.keys()) == ("written", {**context}.keys())
            return [isinstance(context, dict), (context | {"more": 1})["ds"]]
        def after(context):
            tell("keys", context["ds"], context["ts"], context["ti"].state.value)
        with DAG("d"):
            PythonOperator(task_id="t", python_callable=work, op_kwargs={"ds": "given"}, on_success_callback=after)
    """)
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("d")
        assert (await run.wait(), await run.xcom("t")) == ("success", [True, "given"])
        assert await until(lambda: lines(tmp_path, "keys")) == ["given written success"]


async def test_the_process_of_a_timetable_is_replaced_when_it_is_killed(flow, home, tmp_path, monkeypatch):
    monkeypatch.setattr(freshness, "FRESH_SECONDS", 3600)
    file = flow("""
        from airflow.timetables.base import DataInterval, Timetable
        class Never(Timetable):
            def infer_manual_data_interval(self, run_after):
                return DataInterval(run_after, run_after)
            def next_dagrun_info(self, **arguments):
                tell("asked", os.getpid())
        DAG("d", schedule=Never())
    """)
    async with Engine(file.parent, home=home) as engine:
        await engine.unpause("d")
        first = (await until(lambda: lines(tmp_path, "asked")))[0]
        os.kill(int(first), signal.SIGKILL)
        await until(lambda: set(lines(tmp_path, "asked")) - {first})
        assert await (await engine.trigger("d")).wait() == "success"
