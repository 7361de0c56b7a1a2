import asyncio
import json
import os
import signal
import subprocess
import sys

import dask
import pytest
import trustme
from distributed import LocalCluster
from support.dag_files import alive, pids_in, write, write_dag
from support.dask_cluster import DaskCluster
from support.insides import callbacks_done, set_limits, timeouts_count
from support.single_run import logged
from support.waiting import until

from aioflow import DAG, Engine, task
from aioflow.exceptions import InvalidRequest
from aioflow.loading.loader import load_path

HEAD = """
import os, subprocess, time
from pathlib import Path
from aioflow import DAG, task
from aioflow.connections import Variable
from aioflow.hooks.base import BaseHook
from aioflow.sensors import SignalSensor

HERE = Path(__file__).parent

def hang():
    child = subprocess.Popen(["sleep", "600"])
    (HERE / "pids").write_text(f"{os.getpid()} {child.pid}\\n")
    time.sleep(600)

def hang_once():
    with open(HERE / "starts", "a") as starts:
        starts.write("x")
    if not (HERE / "pids").exists():
        hang()
    return "recovered"
"""


@pytest.fixture(scope="module")
def cluster():
    with DaskCluster() as cluster:
        cluster.start_scheduler()
        plain = cluster.add_worker(env={"WHO": "plain", "AIOFLOW_VAR_LOCAL_TOKEN": "only-there-91b2"}, wait=False)
        cluster.add_worker("--resources", "GPU=1", env={"WHO": "gpu", "AIOFLOW_VAR_LOCAL_TOKEN": "only-there-91b2"})
        cluster.wait_for(plain, "Registered to")
        yield cluster


@pytest.fixture
def own_cluster():
    with DaskCluster() as cluster:
        yield cluster


@pytest.fixture
def dags(tmp_path):
    def load(body):
        file = write(tmp_path / "flow.py", body)
        file.write_text(HEAD + file.read_text())
        loaded = load_path(file)
        assert not loaded.errors
        return loaded.dags

    return load


async def test_queues_choose_workers_and_the_rest_stays_local(home, cluster, dags):
    flow = dags("""
        def who(): return os.environ.get("WHO", "engine")
        @task(queue="gpu")
        async def alone(number):
            (HERE / "busy").mkdir()
            time.sleep(0.02)
            (HERE / "busy").rmdir()
            return who()
        with DAG("flow") as dag:
            alone.expand(number=list(range(6)))
            task(who, task_id="unmapped", queue="other")()
            task(who, task_id="kept", queue="gpu", runner="thread")()
    """)
    async with Engine(flow, home=home, queues={"gpu": f"{cluster.address}?GPU=1"}) as engine:
        run = await engine.trigger("flow")
        assert await run.wait() == "success"
        assert list(await run.xcom("alone")) == ["gpu"] * 6
        assert [await run.xcom("unmapped"), await run.xcom("kept")] == ["engine", "engine"]


async def test_task_code_has_its_usual_interface_and_secrets_are_masked(home, cluster, dags, monkeypatch):
    monkeypatch.setenv("AIOFLOW_QUEUES", f"far={cluster.address}")
    monkeypatch.setenv("AIRFLOW_VAR_COLOUR", "teal")
    flow = dags("""
        @task
        async def near(): return {"pair": (1, 2), "big": "x" * 300_000}
        @task(queue="far")
        def far(given, ti, params):
            print("password", BaseHook.get_connection("db").password, "and", Variable.get("local_token"))
            subprocess.run(["echo", "from a child"])
            Variable.set("written", "far away")
            ti.xcom_push("extra", params["n"])
            return given["pair"], len(given["big"]), Variable.get("colour"), "WHO" in os.environ
        @task(queue="far", retries=1, retry_delay=0)
        def broken(): raise ValueError("no luck")
        with DAG("flow") as dag:
            far(near()) >> broken()
    """)
    async with Engine(flow, home=home) as engine:
        await engine.set_connection("db", "postgres://me:hunter-7c1d@db/x")
        run = await engine.trigger("flow", conf={"n": 7})
        assert await run.wait() == "failed"
        assert await run.xcom("far") == ((1, 2), 300_000, "teal", True), await run.log("far")
        assert await run.xcom("far", "extra") == 7
        assert {each.key: each.value for each in await engine.variables()}["written"] == "far away"
        assert "password *** and ***\nfrom a child" in await run.log("far")
        assert "ValueError: no luck" in await run.log("broken")
        assert {each.task_id: each.try_number for each in await run.tasks()}["broken"] == 2
    assert not any("hunter-7c1d" in process.log.read_text() for process in [cluster.scheduler, *cluster.workers])


async def test_a_timeout_really_stops_the_work(home, clock, cluster, dags, tmp_path, monkeypatch):
    set_limits(monkeypatch, worker_busy_limit=0)
    flow = dags("""
        with DAG("flow") as dag:
            task(hang, queue="far", execution_timeout=60)()
    """)
    async with Engine(flow, home=home, clock=clock, queues={"far": cluster.address}) as engine:
        run = await engine.trigger("flow")
        pids = await pids_in(tmp_path / "pids")
        await timeouts_count(engine)
        await clock.advance(60)
        assert await run.wait() == "failed"
        assert "execution_timeout" in await run.log("hang")
        assert not any(map(alive, pids))


async def test_cancel_stops_running_work_and_never_starts_waiting_work(home, cluster, dags, tmp_path):
    flow = dags("""
        with DAG("flow") as dag:
            for name in "abc":
                task(hang_once, task_id=name, queue="gpu")()
    """)
    async with Engine(flow, home=home, queues={"gpu": f"{cluster.address}?GPU=1"}) as engine:
        run = await engine.trigger("flow")
        pids = await pids_in(tmp_path / "pids")
        await run.cancel()
        await until(lambda: not any(map(alive, pids)))
        assert (tmp_path / "starts").read_text() == "x"
        assert await (await engine.trigger("flow")).wait() == "success"
        assert (tmp_path / "starts").read_text() == "xxxx"


async def test_a_task_that_kills_its_process_runs_once(home, cluster, dags, tmp_path):
    flow = dags("""
        @task(queue="far")
        def crash():
            with open(HERE / "starts", "a") as starts:
                starts.write("x")
            os._exit(3)
        with DAG("flow") as dag:
            crash()
    """)
    async with Engine(flow, home=home, queues={"far": cluster.address}) as engine:
        run = await engine.trigger("flow")
        assert await run.wait() == "failed"
        assert "exited with status 3" in await run.log("crash")
    assert (tmp_path / "starts").read_text() == "x"


async def test_different_or_missing_code_fails_the_task_and_says_so(home, cluster, dags, tmp_path):
    flow = dags("""
        with DAG("flow") as dag:
            task(hang, queue="far")()
    """)
    file = tmp_path / "flow.py"
    async with Engine(flow, home=home, queues={"far": cluster.address}) as engine:
        for spoil, words in [
            (lambda: file.write_text("x = 1"), "has different code in"),
            (file.unlink, "does not have"),
        ]:
            spoil()
            run = await engine.trigger("flow")
            assert await run.wait() == "failed"
            assert f"{words} {file}" in await run.log("hang")


async def test_a_module_s_dag_runs_and_one_that_no_worker_can_find_says_why(home, cluster, tmp_path, monkeypatch):
    write(tmp_path / "shop" / "__init__.py", "")
    write(
        tmp_path / "shop" / "flows.py",
        """
        import os
        from aioflow import DAG, task
        with DAG("held") as held:
            task(lambda: "WHO" in os.environ, task_id="far", queue="far")()
        """,
    )
    monkeypatch.syspath_prepend(tmp_path)
    from shop.flows import held

    with DAG("local") as local:
        task(lambda: 1, task_id="far", queue="far")()
    async with Engine([held, local], home=home, queues={"far": cluster.address}) as engine:
        found, lost = await engine.trigger("held"), await engine.trigger("local")
        assert [await found.wait(), await lost.wait()] == ["success", "failed"]
        assert await found.xcom("far") is True
        assert "a worker cannot find the DAG" in await lost.log("far")


async def test_sensors_stay_parked_in_the_engine(home, own_cluster, dags):
    flow = dags("""
        with DAG("flow") as dag:
            SignalSensor(task_id="one", name="go", queue="far")
            SignalSensor.partial(task_id="many", queue="far").expand(name=["go"])
    """)
    async with Engine(flow, home=home, queues={"far": own_cluster.address}) as engine:
        run = await engine.trigger("flow")
        await engine.send("go")
        assert await run.wait() == "success"


def test_the_command_line_runs_an_airflow_file_that_reads_a_variable_as_it_loads(cluster, tmp_path):
    file = write(
        tmp_path / "classic.py",
        """
        from airflow import DAG
        from airflow.models import Variable
        from airflow.operators.bash import BashOperator
        WORD = Variable.get("word")
        with DAG("classic", schedule=None):
            BashOperator(task_id="say", bash_command=f"echo {WORD} $WHO", queue="gpu")
        """,
    )

    def aioflow(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "aioflow", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    aioflow("variables", "set", "word", "hello")
    done = aioflow("run", file, "--json", "--queues", f"gpu={cluster.address}?GPU=1")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tasks"][0]["xcom"] == {"return_value": "hello gpu"}


async def test_each_try_of_an_airflow_file_gets_a_new_process_and_its_callback_the_real_error(home, cluster, tmp_path):
    top = """
    import pathlib
    seen = []
    class Mine(Exception):
        pass
    def count(number):
        seen.append(number)
        return len(seen)
    def fail():
        raise Mine
    def report(context):
        pathlib.Path(__file__).with_name("told").write_text(str(isinstance(context["exception"], Mine)))
    """
    body = "task(count, queue='far').expand(number=range(6)) >> task(fail, queue='far', on_failure_callback=report)()"
    file = write_dag(tmp_path / "flow.py", top=top, body=body)
    async with Engine(file, home=home, queues={"far": cluster.address}) as engine:
        run = await engine.trigger("flow")
        assert (await run.wait(), await run.xcom("count")) == ("failed", [1] * 6)
        await callbacks_done(engine)
    assert (tmp_path / "told").read_text() == "True"


async def test_a_lost_worker_or_scheduler_costs_only_the_tries_on_it(home, own_cluster, dags, tmp_path):
    flow = dags("""
        with DAG("strict") as strict:
            task(hang_once, queue="far", on_interrupt="fail")()
        with DAG("lenient") as lenient:
            task(hang_once, queue="far")()
    """)
    cluster = own_cluster
    async with Engine(flow, home=home, queues={"far": cluster.address}) as engine:
        strict = await engine.trigger("strict")
        await logged(strict, "hang_once", "is waiting for Dask")
        cluster.start_scheduler()
        worker = cluster.add_worker(threads=1)
        pids = await pids_in(tmp_path / "pids")
        (tmp_path / "pids").unlink()
        waiting = await engine.trigger("lenient")
        cluster.kill(worker)
        assert await strict.wait() == "failed"
        assert "was lost during this try" in await strict.log("hang_once")
        await until(lambda: not any(map(alive, pids)))

        cluster.add_worker(threads=1)
        pids = await pids_in(tmp_path / "pids")
        assert [each.try_number for each in await waiting.tasks()] == [1]
        cluster.kill(cluster.scheduler)
        await until(lambda: not any(map(alive, pids)))
        cluster.start_scheduler()
        cluster.add_worker(threads=1)
        assert await waiting.wait() == "success"
    assert (tmp_path / "starts").read_text() == "xxx"


async def test_a_stop_hands_back_running_and_waiting_attempts(home, cluster, dags, tmp_path):
    flow = dags("""
        with DAG("flow") as dag:
            for name in "ab":
                task(hang_once, task_id=name, queue="gpu", on_interrupt="fail")()
    """)
    settings = {"home": home, "queues": {"gpu": f"{cluster.address}?GPU=1"}, "grace": 0}
    async with Engine(flow, **settings) as engine:
        await engine.trigger("flow", run_id="r")
        pids = await pids_in(tmp_path / "pids")
    await until(lambda: not any(map(alive, pids)))
    async with Engine(flow, **settings) as engine:
        assert await (await engine.get_run("flow", "r")).wait() == "success"


async def test_a_frozen_leader_s_attempt_is_stopped_on_the_worker(cluster, dags, tmp_path, database):
    dags("""
        with DAG("flow") as dag:
            task(hang, queue="far")()
    """)
    env = os.environ | {"AIOFLOW_DATABASE": database, "AIOFLOW_LEASE": "4", "AIOFLOW_QUEUES": f"far={cluster.address}"}
    command = [sys.executable, "-m", "aioflow", "run", "flow.py", "--home", "home"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as leader:
        try:
            pids = await pids_in(tmp_path / "pids")
            leader.send_signal(signal.SIGSTOP)
            await until(lambda: not any(map(alive, pids)))
        finally:
            leader.kill()


async def test_a_worker_that_falls_silent_is_taken_as_lost(cluster, dags, tmp_path, database):
    flow = dags("""
        with DAG("flow") as dag:
            task(hang, queue="gpu", on_interrupt="fail")()
    """)
    queues, worker = {"gpu": f"{cluster.address}?GPU=1"}, cluster.workers[1]
    async with Engine(flow, home=tmp_path / "home", database=database, lease=3, queues=queues) as engine:
        run = await engine.trigger("flow")
        pids = await pids_in(tmp_path / "pids")
        worker.send_signal(signal.SIGSTOP)
        try:
            assert await run.wait() == "failed"
        finally:
            worker.send_signal(signal.SIGCONT)
        assert "it was silent for" in await run.log("hang")
        await until(lambda: not any(map(alive, pids)))


async def test_an_engine_stops_just_after_its_scheduler_has_gone(home, own_cluster, dags):
    flow = dags("""
        with DAG("far") as far:
            task(lambda: 1, task_id="one", queue="far")()
    """)
    own_cluster.start_scheduler()
    own_cluster.add_worker()
    async with Engine(flow, home=home, queues={"far": own_cluster.address}) as engine:
        assert await (await engine.trigger("far")).wait() == "success"
        own_cluster.kill(own_cluster.scheduler)
        # The stop then comes while Dask's client is closing.
        await asyncio.sleep(0.3)
    assert not [each for each in asyncio.all_tasks() if "DaskQueue" in repr(each)]


async def test_a_cluster_that_is_down_holds_up_no_other_task(home, own_cluster, dags):
    flow = dags("""
        with DAG("far") as far:
            for number in range(30):
                task(hang, task_id=f"t{number}", queue="far")()
        with DAG("near") as near:
            task(lambda: 1, task_id="one")()
    """)
    async with Engine(flow, home=home, parallelism=10, queues={"far": own_cluster.address}) as engine:
        stuck = await engine.trigger("far")
        assert await (await engine.trigger("near")).wait() == "success"
        idle = [each.task_id for each in await stuck.tasks() if each.state != "running"]
        assert len(idle) == 22
        assert "has no slot for it yet" in await engine.explain("far", stuck.run_id, idle[0])


async def test_a_worker_without_aioflow_fails_the_task_and_lives_on(home, own_cluster, dags, tmp_path):
    write(tmp_path / "hidden" / "aioflow.py", "raise ModuleNotFoundError('aioflow is absent')")
    flow = dags("""
        with DAG("flow") as dag:
            task(hang, queue="far")()
    """)
    own_cluster.start_scheduler()
    worker = own_cluster.add_worker(env={"PYTHONPATH": str(tmp_path / "hidden")})
    async with Engine(flow, home=home, queues={"far": own_cluster.address}) as engine:
        run = await engine.trigger("flow")
        assert await run.wait() == "failed"
        assert "aioflow is absent" in await run.log("hang")
    assert worker.poll() is None


async def test_a_cluster_behind_tls(home, dags, tmp_path):
    authority, ca, cert = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    config = {"ca_file": ca} | {f"{role}.cert": cert for role in ("scheduler", "worker", "client")}
    env = {f"DASK_DISTRIBUTED__COMM__TLS__{key.replace('.', '__').upper()}": path for key, path in config.items()}
    flow = dags("""
        with DAG("flow") as dag:
            task(lambda: 1, task_id="far", queue="far")()
    """)
    settings = {f"distributed.comm.tls.{key}": path for key, path in config.items()}
    with DaskCluster("tls", env) as cluster, dask.config.set(settings):
        cluster.start_scheduler()
        cluster.add_worker()
        async with Engine(flow, home=home, queues={"far": cluster.address}) as engine:
            assert await (await engine.trigger("flow")).wait() == "success"


@pytest.mark.parametrize(
    "queues", ["gpu", "gpu=dask:8786", "gpu=tcp://dask:8786?GPU=many", "gpu=tcp://dask:8786?GPU", 7]
)
def test_a_bad_setting_is_refused(queues):
    with pytest.raises(InvalidRequest, match="The setting queues cannot be"):
        Engine(queues=queues)


async def test_a_cluster_inside_this_process(home, dags, tmp_path, monkeypatch):
    # Dask would otherwise look up the route to a public address, to learn its own.
    monkeypatch.setattr("distributed.comm.inproc.get_ip", lambda: "127.0.0.1")
    flow = dags("""
        with DAG("flow") as dag:
            task(lambda: 1, task_id="far", queue="far")()
    """)
    dashboards = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    async with (
        LocalCluster(
            processes=False, n_workers=1, asynchronous=True, local_directory=tmp_path, **dashboards
        ) as cluster,
        Engine(flow, home=home, queues={"far": cluster.scheduler_address}) as engine,
    ):
        assert await (await engine.trigger("flow")).wait() == "success"
