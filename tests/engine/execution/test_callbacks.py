"""Callbacks fire whatever ends a task, and outlast a shutdown."""

import asyncio
import os
import signal
import threading
from contextlib import suppress

import pytest
from support.embedding import hang, running, single
from support.insides import count, left_memory, set_limits
from support.waiting import until

from aioflow import DAG, Engine, task

heard = []


@task(runner="process")
def die(params):
    if params["how"] == "exit":
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


with DAG("dying", on_failure_callback=lambda context: heard.append(context["reason"])) as dying:
    die.override(on_failure_callback=lambda context: heard.append(str(context["exception"])))()


@pytest.mark.parametrize(("how", "cause"), [("kill", "SIGKILL"), ("exit", "status 0")])
async def test_a_killed_worker_fires_the_failure_callbacks(home, how, cause):
    heard.clear()
    async with Engine([dying], home=home) as engine:
        assert await (await engine.trigger("dying", conf={"how": how})).wait() == "failed"
    assert "task_failure" in heard and any(cause in text for text in heard)


@pytest.mark.parametrize(
    ("ending", "cause"), [("mark", "by hand"), ("cancel", "enough"), ("timeout", "dagrun_timeout")]
)
async def test_a_failure_from_outside_fires_the_failure_callbacks(home, clock, ending, cause):
    calls = []

    async def of_task(context):
        calls.append(("task", context["ti"].state, str(context["exception"])))

    def of_dag(context):
        calls.append(("dag", context["dag_run"].state, str(context["exception"])))

    async def sleep(ti):
        await ti.host.sleep(3600)

    dag = single(sleep, "one", {"on_failure_callback": of_dag, "dagrun_timeout": 60}, on_failure_callback=of_task)
    async with Engine([dag], home=home, clock=clock), Engine(home=home, lead=False) as client:
        run = await client.trigger("one")
        await running(run)
        if ending == "mark":
            await run.mark("only", "failed")
        elif ending == "cancel":
            await run.cancel("That is enough.")
        await clock.advance(60)
        assert await run.wait() == "failed"
    assert sorted(call[:2] for call in calls) == [("dag", "failed"), ("task", "failed")]
    assert all(cause in call[2] for call in calls), calls


async def test_a_callback_that_a_shutdown_cuts_off_runs_after_the_restart(home):
    calls = []

    async def fail():
        raise KeyError("lost")

    async def alert(context):
        calls.append(repr(context["exception"]))
        if len(calls) == 1:
            await hang()

    dag = single(fail, on_failure_callback=alert)
    async with Engine([dag], home=home, grace=0) as engine:
        await (await engine.trigger("one")).wait()
        await until(lambda: calls)
    async with Engine([dag], home=home) as engine:
        await until(lambda: len(calls) == 2)
    assert calls[0] == "KeyError('lost')" and "RemoteError" in calls[1] and "lost" in calls[1]
    async with Engine([dag], home=home) as engine:
        assert await count(engine, "callbacks") == 0


async def test_a_broken_callback_changes_nothing_and_the_next_still_runs(home):
    calls = []
    dag = single(on_success_callback=[lambda context: 1 / 0, calls.append])
    async with Engine([dag], home=home) as engine:
        run = await engine.trigger("one", run_id="a")
        assert await run.wait() == "success"
    async with Engine(home=home, lead=False) as client:
        assert "ZeroDivisionError" in await (await client.get_run("one", "a")).log("only")
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["coroutine", "stubborn", "thread"])
async def test_callbacks_that_hang_make_room_for_later_ones(home, clock, monkeypatch, caplog, kind):
    set_limits(monkeypatch, callbacks_at_once=2, busy_limit=0)
    began, over = [], threading.Event()

    async def coroutine(context):
        began.append(context["run_id"])
        with suppress(*[asyncio.CancelledError] * (kind == "stubborn")):
            await hang()
        await until(over.is_set)

    def thread(context):
        began.append(context["run_id"])
        over.wait()

    dag = single(on_success_callback=thread if kind == "thread" else coroutine)
    try:
        async with Engine([dag], home=home, clock=clock, callback_timeout=60) as engine:
            await engine.trigger_many("one", [{}] * 4)
            await until(lambda: len(began) == 2)
            await clock.advance(59)
            assert len(began) == 2
            await clock.advance(1)
            await until(lambda: len(began) == 4)
            await clock.advance(60)
            assert await count(engine, "callbacks") == 0
            assert "outlasted callback_timeout" in (await engine.health()).warnings[0]
            await left_memory(engine)
    finally:
        over.set()
    assert caplog.text.count("outlasted callback_timeout") == 4


class Rows:
    """Notes the thread in which it is rebuilt."""

    rebuilt_in = []

    def serialize(self):
        return "row " * 100_000

    @classmethod
    def deserialize(cls, data, version):
        cls.rebuilt_in.append(threading.current_thread())
        return cls()


async def test_a_runs_callback_sees_a_large_argument_that_was_not_decoded_on_the_loop(home):
    seen = []

    @task
    async def give():
        return Rows()

    @task
    async def take(rows):
        pass

    async def note(context):
        seen.extend(context["task"].op_args)

    with DAG("large", on_success_callback=note) as dag:
        take(give())
    async with Engine([dag], home=home) as engine:
        await engine.trigger("large")
        await until(lambda: seen)
    assert [type(each) for each in seen] == [Rows]
    assert len(Rows.rebuilt_in) == 2 and threading.current_thread() not in Rows.rebuilt_in
