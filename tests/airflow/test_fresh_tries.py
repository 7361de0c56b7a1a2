"""Airflow runs a file anew for each try, and files rely on it."""

import asyncio
import json
import os
import pickletools
import subprocess
import sys
import textwrap
from datetime import UTC, datetime

import pytest
from support.dag_files import alive, pids_in, write, write_dag
from support.insides import callbacks_done
from support.waiting import until

from aioflow import Engine
from aioflow.engine.execution.workers import pool
from aioflow.engine.node import reloader
from aioflow.engine.support import freshness

THREAD = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
TELL = """
import json, os, pathlib
def tell(*words):
    with pathlib.Path(__file__).with_name("told").open("a") as file:
        print(json.dumps(words, default=str), file=file)
"""


def told(folder):
    file = folder / "told"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


async def results(engine, *task_ids):
    run = await engine.trigger("flow")
    assert await run.wait() == "success"
    return [await run.xcom(task_id) for task_id in task_ids]


@pytest.fixture
def always_stale(monkeypatch):
    monkeypatch.setattr(freshness, "is_stale", lambda loaded_at: True)


async def test_no_try_sees_what_another_did_to_top_level_values(tmp_path, home):
    top = """
    import functools, os
    import helper
    rows, nested, total = [], {"rows": []}, 0
    class Counter:
        shared = 0
    counter = Counter()
    def remember(seen=[]):
        seen.append(1)
        return len(seen)
    @functools.cache
    def cached():
        pass
    """
    body = """
    def enclosing():
        enclosed = []
        @task
        def change(what):
            global total
            import late
            if what == "total":
                total += 1
                return total
            if what in ("class", "instance"):
                owner = Counter if what == "class" else counter
                owner.shared += 1
                return owner.shared
            if what == "default":
                return remember()
            if what == "cache":
                cached()
                return 1 + cached.cache_info().hits
            found = dict(rows=rows, nested=nested["rows"], enclosed=enclosed, helper=helper.rows, late=late.rows)[what]
            found.append(1)
            return len(found)
        return change
    kinds = "total class instance default cache rows nested enclosed helper late".split()
    counts = enclosing().partial().expand(what=[kind for kind in kinds for _ in range(2)])
    @task
    def gather(counts):
        return list(counts)
    gather(counts)
    """
    write(tmp_path / "helper.py", "rows = []")
    write(tmp_path / "late.py", "rows = []")
    async with Engine(write_dag(tmp_path / "flow.py", top=top, body=body), home=home, workers=1) as engine:
        assert await results(engine, "gather") == [[1] * 20]


async def test_what_a_file_does_to_its_process_reaches_all_its_own_code_and_nothing_else(tmp_path, home):
    top = """
    import asyncio, decimal, signal, threading
    from airflow.operators.bash import BashOperator
    from airflow.sensors.python import PythonSensor
    if "loud" in __file__:
        os.environ["TARGET"] = "set"
        decimal.getcontext().prec = 3
        signal.signal(signal.SIGUSR1, print)
        asyncio.get_event_loop()
    def see(where):
        tell(where, os.environ.get("TARGET"), decimal.getcontext().prec)
        return True
    async def later():
        see("async")
    """
    body = """
    dag.user_defined_macros = {"see": see}
    dag.on_success_callback = lambda context: see("run callback")
    task(see, task_id="task")("task")
    task(later)()
    PythonSensor(task_id="poke", python_callable=see, op_args=["poke"])
    BashOperator(task_id="bash", bash_command="echo {{ see('macro') }} ${TARGET:-none}")
    """
    for name in ("loud", "quiet"):
        write_dag(tmp_path / f"dags/{name}/{name}.py", top=TELL + textwrap.dedent(top), body=body)
    async with Engine(tmp_path / "dags", home=home) as engine:
        for name, target, precision in (("loud", "set", 3), ("quiet", None, 28)):
            await engine.unpause(name)
            run = await engine.trigger(name)
            assert (await run.wait(), await run.xcom("bash")) == ("success", f"True {target or 'none'}")
            await callbacks_done(engine)
            places = ["async", "macro", "poke", "run callback", "task"]
            assert set(map(tuple, told(tmp_path / "dags" / name))) == {(place, target, precision) for place in places}
    assert "TARGET" not in os.environ


async def test_a_library_is_imported_ahead_only_where_no_file_can_tell(tmp_path, home, monkeypatch):
    library = "import os\nMODE, PID = os.environ.get('MODE'), os.getpid()\n"
    write(tmp_path / "site-packages/modal.py", library)
    write(tmp_path / "site-packages/threaded.py", library + "import threading, time\n" + THREAD)
    write(tmp_path / "dags/settings.py", "import os\nos.environ['MODE'] = 'late'")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    tops = {
        "ahead": "import modal as lib",
        "after": "import settings, modal as lib",
        "unshared": "import threaded as lib",
        "without": "import sys; lib = sys.modules.get('modal') or __import__('modal')",
    }
    for name, top in tops.items():
        body = "task(lambda: [lib.MODE, lib.PID == os.getpid()], task_id='t')()"
        write_dag(tmp_path / f"dags/{name}.py", top=f"import os\n{top}", body=body)
    seen = {}
    async with Engine(tmp_path / "dags", home=home) as engine:
        for name in tops:
            await engine.unpause(name)
            await (run := await engine.trigger(name)).wait()
            seen[name] = await run.xcom("t")
    assert seen == {"ahead": [None, False], "after": ["late", True], "unshared": [None, True], "without": [None, True]}
    assert not {"modal", "threaded", "settings"} & sys.modules.keys()


async def test_modules_have_their_real_names_for_pickles_and_spawned_pools(tmp_path, home):
    write(
        tmp_path / "dags/scoring.py", "from airflow.models import Variable\nclass Model: pass\ndef score(n): return -n"
    )
    top = "import multiprocessing, pickle, scoring\ndef double(n): return 2 * n"
    body = """
    @task
    def spawn():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(scoring.score, [1]) + pool.map(double, [2])
    spawn(), task(lambda: pickle.dumps(scoring.Model()), task_id="save")()
    """
    async with Engine(write_dag(tmp_path / "dags/flow.py", top=top, body=body), home=home) as engine:
        spawned, saved = await results(engine, "spawn", "save")
    assert spawned == [-1, 4]
    assert tuple(text for _, text, _ in pickletools.genops(saved) if isinstance(text, str)) == ("scoring", "Model")


async def test_a_files_classes_pass_through_xcom_and_mappings(tmp_path, home):
    top = "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int"
    body = """
    points = task(lambda: [Point(1), Point(2)], task_id="make")()
    moved = task(lambda point: Point(point.x + 1), task_id="move").expand(point=points)
    task(lambda point: point.x, task_id="read").expand(point=moved)
    """
    # Another test may have loaded a flow.py with a Point into this process.
    async with Engine(write_dag(tmp_path / "points.py", "flow", top=top, body=body), home=home) as engine:
        assert await results(engine, "make", "read") == [[{"x": 1}, {"x": 2}], [2, 3]]


CALLS_BACK = """
import atexit, time, traceback
from airflow.models import BaseOperator
class Mine(Exception):
    pass
class Fetch(BaseOperator):
    def execute(self, context):
        self.client, self.pid = object(), os.getpid()
        atexit.register(tell, "exit")
        if context["params"].get("hang"):
            pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()}\\n")
            time.sleep(600)
        raise Mine("no")
def report(context):
    error, task = context["exception"], context["task"]
    where = [frame.name for frame in traceback.extract_tb(error.__traceback__)][-1:]
    tell(context["ti"].state, isinstance(error, Mine), where, hasattr(task, "client"))
    context["ti"].xcom_push("reported", True)
"""


async def test_a_callback_runs_in_its_trys_process_even_with_a_full_pool(tmp_path, home):
    body = "Fetch(task_id='t', retries=1, retry_delay=0, on_failure_callback=report, on_retry_callback=report)"
    async with Engine(
        write_dag(tmp_path / "flow.py", top=TELL + CALLS_BACK, body=body), home=home, workers=1
    ) as engine:
        run = await engine.trigger("flow")
        await run.wait()
        await callbacks_done(engine)
        assert await run.xcom("t", "reported") is True
    seen = [True, ["execute"], True]
    assert told(tmp_path) == [["up_for_retry", *seen], ["exit"], ["failed", *seen], ["exit"]]


async def test_a_process_that_no_callback_needs_frees_its_place(tmp_path, home):
    body = "[Fetch(task_id=name, on_retry_callback=report) for name in 'abc']"
    async with Engine(
        write_dag(tmp_path / "flow.py", top=TELL + CALLS_BACK, body=body), home=home, workers=1
    ) as engine:
        async with asyncio.timeout(pool.KEEP_SECONDS):
            assert await (await engine.trigger("flow")).wait() == "failed"
        await until(lambda: told(tmp_path) == [["exit"]] * 3)


async def test_a_marked_try_is_killed_and_a_cleared_one_gets_the_new_code(tmp_path, home):
    body = "Fetch(task_id='t', on_failure_callback=report)"
    file = write_dag(tmp_path / "flow.py", top=TELL + CALLS_BACK, body=body)
    async with Engine(file, home=home) as engine:
        run = await engine.trigger("flow", conf={"hang": True})
        [pid] = await pids_in(tmp_path / "pids")
        await run.mark("t", "failed")
        await until(lambda: not alive(pid))
        await engine.pause("flow")
        write_dag(file, body="task(lambda: 'mended', task_id='t')()")
        await engine.reload()
        await run.clear("t")
        await engine.unpause("flow")
        assert (await run.wait(), await run.xcom("t")) == ("success", "mended")


async def test_a_callback_that_a_stop_cut_off_runs_in_a_new_process_after_the_restart(tmp_path, home):
    top = """
    import time
    def report(context):
        tell(context["task"].op_args[0], str(context["exception"]))
        while pathlib.Path(__file__).with_name("hang").exists():
            time.sleep(0.01)
    """
    body = "task(lambda day: 1 / 0, task_id='t', on_failure_callback=report)('{{ ds }}')"
    file = write_dag(tmp_path / "flow.py", top=TELL + textwrap.dedent(top), body=body)
    hang = write(tmp_path / "hang", "")
    async with Engine(file, home=home, grace=0) as engine:
        await engine.trigger("flow", logical_date="2024-03-01")
        await until(lambda: told(tmp_path))
    hang.unlink()
    async with Engine(file, home=home):
        await until(lambda: len(told(tmp_path)) == 2)
    assert [(day, "division by zero" in error) for day, error in told(tmp_path)] == [("2024-03-01", True)] * 2


async def test_variables_that_a_file_sets_as_it_loads_are_stored(tmp_path, home):
    top = """
    from airflow.models import Variable
    SIZE = Variable.setdefault("size", "5")
    Variable.set("twice", 2 * int(Variable.get("size")))
    """
    body = "task(lambda: [SIZE, Variable.get('twice')], task_id='t')()"
    file = write_dag(tmp_path / "flow.py", top=top, body=body)
    async with Engine(file, home=home) as engine:
        assert await results(engine, "t") == [["5", "10"]]
        assert await engine.reload() == []
        await engine.set_variable("size", "7")
        await engine.reload()
        assert await results(engine, "t") == [["7", "14"]]
    done = subprocess.run([sys.executable, "-m", "aioflow", "run", file, "--json"], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout)["tasks"][0]["xcom"] == {"return_value": ["5", "10"]}


async def test_a_file_that_ended_its_process_for_a_while_comes_back(tmp_path, home, monkeypatch):
    monkeypatch.setattr(reloader, "SHORTEST_PAUSE", 0.02)
    outage = write(tmp_path / "outage", "")
    write_dag(tmp_path / "dags/flow.py", top=f"import os\nif os.access({str(outage)!r}, os.F_OK):\n    os._exit(1)")
    async with Engine(tmp_path / "dags", home=home) as engine:
        assert (await engine.dags()).total == 0
        outage.unlink()
        async with asyncio.timeout(60):
            while not (await engine.dags()).total:
                await asyncio.sleep(0.01)


async def test_a_queued_task_keeps_its_place_when_its_file_is_loaded_again(tmp_path, home):
    top = "import asyncio\nasync def work():\n    await asyncio.sleep(0)"
    for name in ("early", "late"):
        write_dag(tmp_path / f"dags/{name}.py", top=top, body="task(work, pool='narrow')()")
    async with Engine(tmp_path / "dags", home=home) as engine:
        await engine.set_pool("narrow", 0)
        runs = []
        for name in ("early", "late"):
            await engine.unpause(name)
            runs.append(await engine.trigger(name))
        assert await engine._running.leader.reloader.reload([str(tmp_path / "dags/early.py")]) == ["early"]
        await engine.set_pool("narrow", 1)
        assert [await run.wait() for run in runs] == ["success"] * 2
        early, late = [(await run.tasks())[0] for run in runs]
        assert early.ended_at < late.ended_at


async def test_a_try_sees_the_clock_as_a_fresh_load_would(tmp_path, home):
    write(tmp_path / "stamps.py", "import time\nSTAMP = time.time_ns()")
    top = "from airflow.operators.bash import BashOperator\nfrom stamps import STAMP"
    body = """
    BashOperator(task_id="shell", bash_command=f"echo {STAMP}") >> task(lambda: STAMP, task_id="python")()
    """
    async with Engine(write_dag(tmp_path / "flow.py", top=top, body=body), home=home) as engine:
        stamps = [*await results(engine, "shell", "python"), *await results(engine, "shell")]
    assert int(stamps[0]) < stamps[1] < int(stamps[2])


async def test_dags_made_from_a_list_in_another_file_follow_it(tmp_path, home, monkeypatch):
    monkeypatch.setattr(freshness, "FRESH_SECONDS", 0.05)
    names = write(tmp_path / "names.txt", "one")
    source = f"from airflow import DAG\nfor name in open({str(names)!r}).read().split():\n    DAG(name, schedule=None)"
    async with Engine(write(tmp_path / "factory.py", source), home=home) as engine:
        names.write_text("one two")
        async with asyncio.timeout(60):
            while (await engine.dags()).total < 2:
                await asyncio.sleep(0.01)


async def test_a_time_sensor_keeps_the_moment_that_it_began_with(tmp_path, home, clock, always_stale):
    target = write(tmp_path / "target", datetime.fromtimestamp(clock.now() + 3600, UTC).isoformat())
    top = "from airflow.sensors.date_time import DateTimeSensor"
    body = f"DateTimeSensor(task_id='wait', target_time=open({str(target)!r}).read())"
    async with Engine(write_dag(tmp_path / "flow.py", top=top, body=body), home=home, clock=clock) as engine:
        run = await engine.trigger("flow")
        await clock.advance(60)
        target.write_text(datetime.fromtimestamp(clock.now() + 36000, UTC).isoformat())
        await engine.trigger("flow")
        await clock.advance(3600)
        assert (await run.info()).state == "success"
