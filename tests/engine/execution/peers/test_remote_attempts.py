"""A task behaves the same in another process. The leader here has work=False, so every attempt is remote."""

import asyncio
import pickle
import threading
from datetime import timedelta

import pytest
from support.dag_files import write_dag, write_native_dag
from support.embedding import single
from support.insides import change_store, count, stored_rows, taken_on
from support.waiting import until

from aioflow import DAG, AirflowSkipException, Asset, TaskGroup, Variable, publish, task, task_group
from aioflow.operators import BashOperator
from aioflow.secrets.masking import register
from aioflow.sensors import SignalSensor


@pytest.fixture
def remote(engines):
    async def start(dags, **settings):
        leader = await engines.start("leader", dags, work=False, **settings)
        await engines.worker("worker", dags, **settings)
        return leader

    return start


async def states(run):
    return {each.task_id: each.state for each in await run.tasks()}


async def test_results_of_every_kind_arrive(engines_on_each_store):
    with DAG("d") as dag:

        @task(multiple_outputs=True)
        async def first(ti):
            ti.xcom_push("aside", 5)
            return {"small": [1, 2, 3], "large": "x" * 200_000}

        @task
        def double(n):
            return 2 * n

        @task
        async def listed(numbers):
            return numbers

        @task
        async def last(doubled, large, ti, dag_run):
            states = {each.task_id for each in dag_run.get_task_instances("success")}
            return [doubled, len(large), ti.xcom_pull("first", key="aside"), ti.xcom_pull("double"), sorted(states)]

        @task
        async def measure(large):
            return "y" * len(large) * 50

        made = first()
        last(double.expand(n=listed(made["small"])), measure(made["large"]))
    leader = await engines_on_each_store.start("leader", [dag], work=False)
    await engines_on_each_store.worker("worker", [dag])
    run = await leader.trigger(dag)
    assert await run.result() == [[2, 4, 6], 10_000_000, 5, [2, 4, 6], ["double", "first", "listed", "measure"]]
    await until(lambda: no_rows(leader, "process_batches"))


async def no_rows(engine, table):
    return not await count(engine, table)


async def test_mapped_groups_and_branches(remote):
    with DAG("d") as dag:

        @task
        async def numbers():
            return [1, 2]

        @task
        async def add(a, b):
            return a + b

        @task.branch
        async def choose():
            return "skips"

        @task
        async def skips():
            raise AirflowSkipException("not today")

        with TaskGroup("g"):
            add.expand(a=numbers().map(lambda n: n * 10), b=[1, 2])
        choose() >> [skips(), task(lambda: 0, task_id="other")()]
    run = await (await remote([dag])).trigger(dag)
    assert await run.wait() == "success"
    assert await run.xcom("g.add") == [11, 12, 21, 22]
    assert {"skips": "skipped", "other": "skipped"}.items() <= (await states(run)).items()


class Declined(Exception):
    pass


async def test_logs_errors_retries_and_callbacks(remote):
    heard, keys = [], set()

    def note(context):
        heard.append((context["ti"].state, context["exception"], context.get("mine")))

    async def charge(ti, **context):
        keys.add(ti.idempotency_key)
        ti.log.info("try %d", ti.try_number)
        if ti.try_number == 1:
            raise Declined("no funds")
        return "paid"

    dag = single(charge, retries=1, retry_delay=0, on_retry_callback=note, on_success_callback=note)
    run = await (await remote([dag])).trigger(dag)
    assert await run.result() == "paid"
    await until(lambda: len(heard) == 2)
    assert [(state, type(error)) for state, error, _ in heard] == [("up_for_retry", Declined), ("success", type(None))]
    log = await run.log("only", try_number=1)
    assert "try 1" in log and log.count("Declined: no funds") == 1
    assert len(keys) == 1


async def test_a_loop_with_a_callback(remote):
    heard = []

    @task(on_success_callback=lambda context: heard.append(context["loop"].index))
    async def add(loop):
        return (loop.previous or 0) + loop.index

    with DAG("d") as dag:
        task_group("g")(add.__call__).loop(max_iterations=5, until=lambda loop: loop.result >= 6)
    run = await (await remote([dag])).trigger(dag)
    assert (await run.wait(), await run.xcom("g.add")) == ("success", [1, 3, 6])
    await until(lambda: heard == [1, 2, 3])


async def test_timers_of_the_leader_and_of_a_worker_may_fall_due_together(remote, clock):
    async def wait(ti):
        await ti.host.sleep(600)

    dag = single(wait, execution_timeout=300, dag_options={"dagrun_timeout": timedelta(seconds=300)})
    leader = await remote([dag], clock=clock)
    await taken_on(leader, 1)
    run = await leader.trigger(dag)
    await clock.advance(299)
    assert await states(run) == {"only": "running"}
    await clock.advance(1)
    assert await states(run) == {"only": "failed"}


async def test_a_running_attempt_shows_its_log_and_its_process(remote):
    async def talk(ti):
        ti.log.info("still here")
        await publish("half")
        await asyncio.Event().wait()

    leader = await remote([single(talk)])
    run = await leader.trigger("one")
    async for value in run.updates():
        assert value == "half"
        break

    async def logged():
        return "still here" in await run.log("only")

    await until(logged)
    assert ", in the process " in await leader.explain("one", run.run_id)


async def test_the_leader_s_settings_for_tasks_count(engines):
    with DAG("d") as dag:
        BashOperator(task_id="say", bash_command="echo {{ dag_run.conf.words }} {{ ti.log_url | quote }}")
    leader = await engines.start("leader", [dag], work=False, trust_conf=True, base_url="https://flows.example")
    await engines.worker("worker", [dag])
    run = await leader.trigger(dag, {"words": "$((1 + 1))"})
    assert (await run.result()).startswith("2 https://flows.example/")


async def test_a_process_without_the_leader_s_source_of_secrets_gets_no_work(engines):
    async def read():
        return Variable.get("region", "none")

    def look_up(kind, name):
        return "eu"

    leader = await engines.start("leader", dags := [single(read)], work=False, secrets=look_up)
    await engines.worker("without", dags)
    run = await leader.trigger("one")

    async def is_explained():
        return "was not given secrets=" in await leader.explain("one", run.run_id)

    await until(is_explained)
    await engines.worker("with", dags, secrets=look_up)
    assert await run.result() == "eu"


async def test_variables_assets_and_signals(remote):
    seen = Asset("seen")
    with DAG("d") as dag:

        @task(outlets=[seen])
        async def swap(payload):
            before = Variable.get("v", None)
            await Variable.set("v", payload)
            return [before, Variable.get("v")]

        swap(SignalSensor(task_id="wait", signal="go {{ run_id }}").output)
    with DAG("after", schedule=[seen]) as after:
        task(lambda: 0, task_id="t")()
    leader = await remote([dag, after])
    for name, change, before in (("a", leader.set_variable("v", "1"), "1"), ("b", leader.delete_variable("v"), None)):
        run = await leader.trigger(dag, run_id=name)
        await until(lambda: count(leader, "waits"))
        await change
        await leader.send(f"go {name}", name)
        assert await run.result() == [before, name]
    assert (await leader.runs("after")).total


@pytest.mark.sqlite
async def test_a_secret_that_a_task_learns_is_never_stored_plain(remote):
    async def fetch(ti):
        register("tok-5f1d9c77")
        ti.log.info("got tok-5f1d9c77")
        return "tok-5f1d9c77"

    leader = await remote([single(fetch)])
    await change_store(leader, "CREATE TABLE kept (body BLOB)")
    await change_store(
        leader, "CREATE TRIGGER keep AFTER INSERT ON process_batches BEGIN INSERT INTO kept VALUES (NEW.body); END"
    )
    run = await leader.trigger("one")
    assert await run.result() == "tok-5f1d9c77"
    assert "got ***" in await run.log("only")
    kept = await stored_rows(leader, "SELECT body FROM kept")
    assert kept and not any(b"5f1d9c77" in body for (body,) in kept)
    assert [result[0] for (result,) in await stored_rows(leader, "SELECT result FROM tasks")] == ["!"]


@pytest.mark.sqlite
async def test_a_batch_that_was_not_made_with_the_key_is_never_unpickled(remote, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    leader = await remote([single()])
    [(process,)] = await stored_rows(leader, "SELECT id FROM processes")
    body = (bytes(8) + pickle.dumps(Payload())).hex()
    await change_store(
        leader,
        "INSERT INTO process_batches (recipient, sender, more, body) "
        f"VALUES ('{process}', '', 0, x'{body}'), ('reports', '{process}', 0, x'{body}')",
    )
    await until(lambda: no_rows(leader, "process_batches"))
    assert await (await leader.trigger("one")).wait() == "success"
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("how", ["cancel", "mark", "clear", "timeout"])
async def test_a_stop_reaches_it(remote, how):
    events = []

    async def hang(ti):
        if ti.try_number > 1:
            return events.copy()
        ti.on_stop(lambda: events.append("killed"))
        events.append("started")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            return "stale"

    leader = await remote([single(hang, execution_timeout=timedelta(seconds=0.05) if how == "timeout" else None)])
    run = await leader.trigger("one")
    await until(lambda: events)
    if how != "timeout":
        await {"cancel": run.cancel, "mark": lambda: run.mark("only", "failed"), "clear": run.clear}[how]()
    if how == "clear":
        assert await run.result() == ["started", "killed"]
    else:
        assert await run.wait() == "failed"
        await until(lambda: no_rows(leader, "assignments"))
        assert events == ["started", "killed"]
        [only] = await run.tasks()
        assert "execution_timeout" in only.error if how == "timeout" else await run.xcom("only") is None


async def test_a_thread_that_cannot_be_stopped_holds_back_its_next_try_even_under_a_new_leader(engines):
    started, go = [], threading.Event()

    def block(ti):
        started.append(ti.try_number)
        go.wait()
        return ti.try_number

    dags = [single(block)]
    leader = await engines.start("leader", dags, work=False)
    await engines.worker("worker", dags)
    run = await leader.trigger("one", run_id="r")
    try:
        await until(lambda: started)
        await run.clear()

        async def is_held_back():
            return "told to stop and is still running" in await leader.explain("one", "r", "only")

        await until(is_held_back)
        await engines.stop(leader)
        leader = await engines.start("next", dags, work=True)
        await until(is_held_back)
        assert started == [1]
    finally:
        go.set()
    assert await (await leader.get_run("one", "r")).result() == 2


async def test_a_result_that_is_cleared_before_it_is_read_is_never_taken_for_none(remote):
    reading, may_read, may_end = asyncio.Event(), asyncio.Event(), asyncio.Event()
    with DAG("d") as dag:

        @task
        async def source(ti):
            if ti.try_number > 1:
                await may_end.wait()
            return ti.try_number

        @task
        async def reader(ti):
            reading.set()
            await may_read.wait()
            return ["read", ti.xcom_pull("source")]

        source() >> task(lambda: 0, task_id="between")() >> reader()
    run = await (await remote([dag])).trigger(dag)
    await reading.wait()
    await run.clear("source", downstream=False)
    may_read.set()

    async def was_given_back():
        return (await states(run))["reader"] != "running"

    await until(was_given_back)
    may_end.set()
    assert await run.result() == ["read", 2]


async def test_a_task_in_a_worker_process(remote, tmp_path):
    body = """
        @task
        def square(n):
            print("squaring")
            return n * n
        square.expand(n=task(lambda: [2, 3], task_id="numbers")())
    """
    run = await (await remote(write_native_dag(tmp_path / "native.py", body))).trigger("native")
    assert (await run.wait(), await run.xcom("square")) == ("success", [4, 9])
    assert "squaring" in await run.log("square", map_index=1)


async def test_an_airflow_file_with_a_callback(remote, tmp_path):
    body = f"""
        def tell(context):
            open({str(tmp_path / "told")!r}, "w").write(repr(context["exception"]))
        @task(on_failure_callback=tell)
        def fail(n):
            raise KeyError(n)
        fail(task(lambda: 7, task_id="seven")())
    """
    run = await (await remote(write_dag(tmp_path / "old.py", body=body))).trigger("old")
    assert await run.wait() == "failed"
    await until(lambda: (tmp_path / "told").exists() and (tmp_path / "told").read_text() == "KeyError(7)")


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
async def test_work_that_finishes_after_it_was_stopped_is_undone(remote, ending):
    refunds, began, release = [], threading.Event(), threading.Event()

    def refund(payment):
        refunds.append(payment)

    def charge():
        began.set()
        release.wait()
        return "p1"

    leader = await remote([single(charge, undo=refund, execution_timeout=0.05 if ending == "timeout" else None)])
    try:
        run = await leader.trigger("one")
        await until(began.is_set)
        if ending == "cancel":
            await run.cancel()

        async def has_failed():
            return "failed" in (await states(run)).values()

        await until(has_failed)
    finally:
        release.set()
    assert (await run.wait(), refunds) == ("failed", ["p1"])


async def test_a_new_leader_undoes_work_that_the_last_one_had_cancelled(engines):
    refunds, began, release = [], threading.Event(), threading.Event()

    def refund(payment):
        refunds.append(payment)

    def charge():
        began.set()
        release.wait()
        return "p1"

    leader = await engines.start("leader", dags := [single(charge, undo=refund)], work=False, grace=0)
    worker = await engines.worker("worker", dags)
    try:
        run = await worker.trigger("one")
        await until(began.is_set)
        await run.cancel()
        await engines.stop(leader)
        await taken_on(await engines.start("next", dags, work=False), 1)
    finally:
        release.set()
    assert (await run.wait(), refunds) == ("failed", ["p1"])
