"""Races, overload and large runs: where a wake could be lost, or one wait could cost all the others."""

import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
import weakref
from dataclasses import dataclass

import pytest
from support.insides import after_next_read_of_waiters, hold_wakes, left_memory, parked_in_store, set_limits
from support.sensing import ended, states
from support.waiting import until

from aioflow import DAG, Engine, task
from aioflow.operators import EmptyOperator
from aioflow.sensors import Check, FileSensor, PythonSensor, SharedSensor, SignalSensor, WaitSensor, Watch


class CountedSignal(SignalSensor):
    mode = "reschedule"
    looks = 0

    async def poke(self, context):
        CountedSignal.looks += 1
        return await super().poke(context)

    plan_wait = SignalSensor.plan_wait


@pytest.fixture
def counted():
    CountedSignal.looks = 0
    return CountedSignal


@pytest.mark.parametrize("limits", [{"recent_generation": 1}, {}], ids=["forgetful", "as it is"])
async def test_no_signal_is_lost_while_its_waiter_parks_leaves_or_loads(home, monkeypatch, limits):
    set_limits(monkeypatch, **limits)
    finished = []

    @task
    async def join(first, second, run_id):
        finished.append((run_id, first, second))

    with DAG("d") as dag:
        join(*(SignalSensor(task_id=name, signal=name + "{{ run_id }}").output for name in "ab"))

    async def send_soon(name):
        await asyncio.sleep(random.choice([0, 0.001, 0.004, 0.02]) * random.random())
        await engine.send(name, name)

    async def race(numbers):
        for number in map(str, numbers):
            run, *_ = await asyncio.gather(
                engine.trigger("d", run_id=number), send_soon(f"a{number}"), send_soon(f"b{number}")
            )
            assert await ended(run) == "success"

    async with Engine([dag], home=home) as engine:
        await asyncio.gather(*(race(range(start, 300, 10)) for start in range(10)))
    assert sorted(finished) == sorted((str(number), f"a{number}", f"b{number}") for number in range(300))


async def test_rows_that_go_stale_under_a_signals_read_are_not_restored(home, clock, monkeypatch):
    with DAG("d") as dag:
        SignalSensor(task_id="s", signal="go")
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        await clock.advance(0)
        after_next_read_of_waiters(monkeypatch, engine, run.cancel)
        await engine.send("go")
        await clock.advance(0)
        assert await states(run) == {"s": "failed"}


async def test_a_run_that_parks_and_leaves_under_a_signals_read_is_woken(home, clock, monkeypatch):
    with DAG("d") as dag:
        SignalSensor(task_id="s", signal="go")
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = []

        async def park_a_run():
            runs.append(await engine.trigger("d"))
            await parked_in_store(engine)
            await left_memory(engine)

        after_next_read_of_waiters(monkeypatch, engine, park_a_run)
        await engine.send("go")
        assert await ended(runs[0]) == "success"


@pytest.mark.parametrize(("waiters", "rows"), [(1, 2000), (63, 2000), (64, 2000), (65, 2000), (10, 12)])
async def test_a_signal_wakes_all_its_stored_waiters(home, clock, monkeypatch, waiters, rows):
    set_limits(monkeypatch, rows_per_slice=rows)
    with DAG("d") as dag:
        SignalSensor(task_id="s", signal="go")
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = await engine.trigger_many("d", [None] * waiters)
        await clock.advance(0)
        await engine.send("go")
        assert {await ended(run) for run in runs} == {"success"}


async def test_a_signal_to_a_large_run_checks_only_its_own_sensor(home, clock, counted):
    with DAG("d") as dag:
        counted.partial(task_id="s", timeout=None).expand(signal=[f"go-{number}" for number in range(2500)])
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d", run_id="r")
        await clock.advance(86400)
        assert counted.looks == 2500
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.send("go-2499")
        await clock.advance(0)
        assert counted.looks == 2501
        await asyncio.gather(*(engine.send(f"go-{number}") for number in range(2499)))
        run = await engine.get_run("d", "r")
        assert await ended(run) == "success"


async def test_a_run_cannot_leave_memory_before_its_turn_to_wake(home, monkeypatch):
    release, next_slice = asyncio.Event(), hold_wakes(monkeypatch)
    with DAG("d") as dag:
        SignalSensor(task_id="s", signal="go")
        task(release.wait, task_id="busy")()

    async def idle():
        return all([(await states(run))["busy"] == "success" for run in runs])

    async with Engine([dag], home=home) as engine:
        runs = await engine.trigger_many("d", [None] * 10)
        await until(lambda: engine.waits(offset=9))
        await engine.send("go")
        release.set()
        await until(idle)
        next_slice.set()
        assert {await ended(run) for run in runs} == {"success"}


async def test_more_checks_than_the_loop_can_make_leave_room_for_other_work(home):
    checks, checks_at_start = 0, {}

    async def never(number):
        nonlocal checks
        checks += 1
        checks_at_start.setdefault(number, checks)

    with DAG("d") as dag:
        sensor = PythonSensor.partial(task_id="s", python_callable=never, poke_interval=0)
        sensor.expand(op_args=[[number] for number in range(5000)])
    async with Engine([dag], home=home) as engine:
        await engine.trigger("d")
        await until(lambda: len(checks_at_start) == 5000)
    assert max(checks_at_start.values()) < 5000 * 4


async def test_a_hint_goes_ahead_of_routine_rounds(home, clock):
    asked, nudges, hint_at = [], {}, None

    @dataclass(frozen=True)
    class Shelf(Check):
        concurrency = 1
        min_gap = 0
        number: int

        def subscribe(self, host, nudge):
            nudges[self.number] = nudge

        async def ask(self, host, keys):
            asked.append(self.number)
            if len(asked) == hint_at:
                nudges[max(set(nudges) - set(asked))](None)
            return {}

    class ShelfSensor(SharedSensor):
        def watch(self, context):
            return Watch(Shelf(context["ti"].map_index))

    with DAG("d") as dag:
        ShelfSensor.partial(task_id="s").expand(poke_interval=[30] * 50)
    async with Engine([dag], home=home, clock=clock) as engine:
        await engine.trigger("d")
        await clock.advance(0)
        asked.clear()
        hint_at = 5
        await clock.advance(30)
    assert asked[5] == 49 and sorted(asked) == list(range(50))


@pytest.mark.skipif(sys.platform != "linux", reason="inotify is Linux's")
async def test_a_new_folder_is_news_only_to_those_who_wait_under_it(home, clock, tmp_path, monkeypatch):
    from aioflow.sensors.filesystem import Hints

    told, changed = [], Hints.changed
    monkeypatch.setattr(Hints, "changed", lambda hints, name: (told.append(name), changed(hints, name)))
    with DAG("d") as dag:
        FileSensor(task_id="s", filepath=f"{tmp_path}/{{{{ params.id }}}}/data.csv", settle=0)
    async with Engine([dag], home=home, clock=clock) as engine:
        runs = await engine.trigger_many("d", [{"id": number} for number in range(100)])
        await clock.advance(0)
        for number in range(100):
            (tmp_path / str(number)).mkdir()
            (tmp_path / str(number) / "data.csv").touch()
        assert {await ended(run) for run in runs} == {"success"}
    assert len(told) <= 300


async def test_a_name_that_no_signal_can_have_fails_at_once(home, clock):
    with DAG("d") as dag:
        SignalSensor(task_id="s", signal="x" * 251)
    async with Engine([dag], home=home, clock=clock) as engine:
        run = await engine.trigger("d")
        assert await ended(run) == "failed"
        assert "at most 250" in await run.log("s")


SERVICE = """
import asyncio, sys
from aioflow import Engine
from test_at_scale import mixed

async def main():
    async with Engine([mixed(sys.argv[2])], home=sys.argv[1]) as engine:
        await engine.trigger_many("d", [None] * 100, run_ids=map(str, range(100)))
        for number in range(100):
            await engine.send(f"go-{number}", number)
            print(number, flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def mixed(folder):
    with DAG("d") as dag:
        SignalSensor(task_id="own", signal="go-{{ run_id }}") >> WaitSensor(task_id="pause", time_to_wait=0.001)
        SignalSensor(task_id="shared", signal="go-20")
        FileSensor(task_id="file", filepath=folder + "/{{ run_id }}.csv", settle=0, timeout=3600)
    return dag


async def test_after_a_kill_every_acknowledged_signal_and_every_arrival_is_found(home, tmp_path, request):
    command = [sys.executable, "-c", SERVICE, str(home), str(tmp_path)]
    path = f"{request.path.parent}:{request.config.rootpath / 'tests'}"
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path}) as service:
        try:
            acknowledged = [int(service.stdout.readline()) for _ in range(random.randint(15, 40))]
        finally:
            service.send_signal(signal.SIGKILL)
    for number in range(100):
        (tmp_path / f"{number}.csv").touch()
    async with Engine([mixed(str(tmp_path))], home=home) as engine:
        for number in range(len(acknowledged), 100):
            await engine.send(f"go-{number}", number)
        for number in range(100):
            run = await engine.get_run("d", str(number))
            assert await ended(run) == "success"
            assert await run.xcom("own") == number


@pytest.mark.parametrize(("runs", "width"), [(1, 2000), (2000, 0)], ids=["in one mapping", "each in a run"])
async def test_polling_waits_are_out_of_the_collectors_sight_and_are_freed_with_their_engine(
    home, clock, tmp_path, runs, width
):
    def tracked():
        gc.collect()
        return len(gc.get_objects())

    async def use():
        checks = []

        @task.sensor(poke_interval=600, mode="reschedule")
        async def wait(number):
            checks.append(number)
            return False

        with DAG("many") as dag:
            FileSensor(task_id="file", filepath=f"{tmp_path}/never", poke_interval=600)
            EmptyOperator(task_id="first") >> (wait.expand(number=list(range(width))) if width else wait(0))
        async with Engine([dag], home=home, clock=clock) as engine:
            before = tracked()
            first = (await engine.trigger_many("many", [{}] * runs))[0]
            await clock.advance()
            await clock.advance(601)
            assert len(checks) == 4000 and tracked() - before < 2000
            # Others end with their engine.
            await engine.trigger("many")
            await first.cancel()
            await clock.advance()
            assert await first.wait() == "failed"
        return weakref.ref(dag)

    dag = await use()
    # The loop may refer to the engine for a moment longer.
    await until(lambda: tracked() and dag() is None)
