"""Work that people really run, through the public API, with default settings: realistic.py NAME [N].

A name that ends in `_bare` or `_floor` is the same work with no engine. Results are checked. targets.py compares them.
"""

import asyncio
import itertools
import logging
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager, closing, contextmanager

import orjson
import throughput
from harness import main
from peers import orders
from peers.orders import SECONDS, Order, do_stage, expect, order_form, sustain

from aioflow import DAG, Engine, task
from aioflow.cli.common import collect_seldom
from aioflow.operators import BashOperator
from aioflow.secrets.masking import mask_secret
from aioflow.sensors import HttpSensor, SignalSensor

COMMANDS_AT_ONCE = 16


@asynccontextmanager
async def running(*dags, **settings):
    with tempfile.TemporaryDirectory() as home:
        async with Engine(dags, home=home, **settings) as engine:
            yield engine


async def finish(engine, dag_id, **options):
    run = await engine.trigger(dag_id, **options)
    expect(await run.wait(), "success")
    return run


async def parked(engine, n):
    while sum((await engine.wait_counts()).values()) < n:
        await asyncio.sleep(0.5)


@asynccontextmanager
async def watching(period=0.005):
    """Gives the block's time, and the longest that a coroutine of the host was kept waiting in it."""
    figures, delays = {}, []

    async def tick():
        while True:
            due = time.perf_counter() + period
            await asyncio.sleep(period)
            delays.append(time.perf_counter() - due)

    ticking = asyncio.create_task(tick())
    await asyncio.sleep(0)
    began = time.perf_counter()
    yield figures
    figures["ms"] = round((time.perf_counter() - began) * 1000)
    await asyncio.sleep(period * 2)
    ticking.cancel()
    delays.sort()
    figures["stall_ms"] = round(delays[-1] * 1000, 2)
    figures["p99_stall_ms"] = round(delays[len(delays) * 99 // 100] * 1000, 2)


def order_dag(send, on_success, multiple_outputs=False):
    stage_task = task(multiple_outputs=multiple_outputs)

    @stage_task
    async def validate(params: Order, ti):
        return do_stage("validate", params.id, ti.log)

    @stage_task
    async def stage(before, ti):
        return do_stage(ti.task_id, before["id"], ti.log)

    @task(multiple_outputs=multiple_outputs, retries=2, retry_delay=orders.RETRY_DELAY)
    async def charge(before, ti):
        orders.ask_bank(before["id"], ti.try_number == 1)
        orders.pay_later(send, f"paid-{before['id']}", {"ok": True})
        return do_stage("charge", before["id"], ti.log)

    with DAG("order", on_success_callback=on_success) as dag:
        charged = charge(stage.override(task_id="reserve")(validate()))
        shipped = stage.override(task_id="ship")(charged)
        charged >> SignalSensor(task_id="paid", signal="paid-{{ params.id }}") >> shipped
        stage.override(task_id="notify")(shipped)
    return dag


async def order(n=500, multiple_outputs=False, **settings):
    """The workload of peers/orders.py, with n runs in flight."""
    succeeded = []

    async def note_success(context):
        succeeded.append(context["run_id"])

    dag = order_dag(lambda *signal: engine.send(*signal), note_success, multiple_outputs)
    async with running(dag, **settings) as engine:
        figures = await sustain(lambda at: finish(engine, "order", conf=order_form(at), run_id=f"order-{at}"), n)
        expect((await (await engine.get_run("order", "order-0")).xcom("notify"))["stage"], "notify")
    expect(len(succeeded), figures["calls"])
    return figures


async def order_annotated(n=500):
    """As when the tasks are annotated `-> dict`, so that each key of a result is an XCom too."""
    return await order(n, multiple_outputs=True)


async def order_tuned(n=500):
    """With the garbage collector set as `aioflow serve` sets it."""
    collect_seldom()
    return await order(n)


async def order_postgres(n=500):
    from servers import Postgres

    with Postgres() as server:
        return await order(n, database=server.url)


async def order_floor(n=500):
    """The least that durability adds: the form and each result pass through JSON and a synced group commit."""
    unsaved = asyncio.Queue()

    async def commit_for_ever():
        while True:
            batch = [await unsaved.get()]
            batch += [unsaved.get_nowait() for _ in range(min(unsaved.qsize(), 255))]
            sql = "INSERT INTO results VALUES " + ",".join(["(?)"] * len(batch))
            await asyncio.to_thread(database.execute, sql, [text for text, _ in batch])
            for text, saved in batch:
                saved.set_result(orjson.loads(text))

    def save(value):
        unsaved.put_nowait((orjson.dumps(value), saved := asyncio.Future()))
        return saved

    async def one(number):
        value = {"id": Order.model_validate(order_form(number)).id}
        await save(order_form(number))
        for name in ("validate", "reserve", "charge", "ship", "notify"):
            if name == "ship":
                await asyncio.sleep(orders.PAYMENT_DELAY + orders.RETRY_DELAY * (number % 20 == 0))
            value = await save(do_stage(name, value["id"], log))

    with tempfile.TemporaryDirectory() as folder:
        log = orders.file_log(folder)
        with closing(sqlite3.connect(f"{folder}/floor.db", check_same_thread=False, isolation_level=None)) as database:
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE results (value)")
            writer = asyncio.create_task(commit_for_ever())
            figures = await sustain(one, n)
            writer.cancel()
    return figures


async def chain_hold(n=1000):
    """How long `chain` keeps the loop from a coroutine that wants every turn."""
    async with running(throughput.line("chain", n), throughput.line("warm", 3)) as engine:
        await finish(engine, "warm")
        async with watching(period=0) as figures:
            await finish(engine, "chain")
    return figures


def answer_not_found(listener):
    """The body is the number of requests so far."""
    count = itertools.count()

    class NotFound(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            for _ in range(data.count(b"\r\n\r\n")):
                self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 12\r\n\r\n%12d" % next(count))

    async def serve():
        await (await asyncio.get_running_loop().create_server(NotFound, sock=listener)).serve_forever()

    asyncio.run(serve())


@contextmanager
def empty_site():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=answer_not_found, args=[listener])
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


async def http_waits(n=5000):
    """Checks a second, of sensors on n distinct URLs that are all overdue."""
    import httpx

    with empty_site() as site, DAG("urls") as dag:
        HttpSensor.partial(task_id="wait", poke_interval=0.1).expand(url=[f"{site}/{at}" for at in range(n)])
        async with running(dag, grace=0) as engine, httpx.AsyncClient(trust_env=False, timeout=60) as client:
            await engine.trigger("urls")
            await parked(engine, n)
            before, began = int((await client.get(site)).text), time.perf_counter()
            await asyncio.sleep(SECONDS)
            checks = int((await client.get(site)).text) - before
            return {"per_s": round(checks / (time.perf_counter() - began))}


async def http_bare(n=32):
    """aiohttp, with as many requests at once as the engine makes to one host."""
    import aiohttp

    async def get(number):
        async with client.get(f"/{number}") as response:
            await response.read()

    with empty_site() as site:
        async with aiohttp.ClientSession(site) as client:
            await get(0)
            return await sustain(get, n, SECONDS / 2)


async def bash(n=600):
    with DAG("bash", max_active_tasks=COMMANDS_AT_ONCE) as dag:
        BashOperator.partial(task_id="say").expand(bash_command=[f"echo {at}" for at in range(n)])
    async with running(dag) as engine:
        began = time.perf_counter()
        run = await finish(engine, "bash")
        seconds = time.perf_counter() - began
        expect(await run.xcom("say"), [str(at) for at in range(n)])
    return {"per_s": round(n / seconds)}


async def bash_bare(n=600):
    slots = asyncio.Semaphore(COMMANDS_AT_ONCE)

    async def say(number):
        async with slots:
            child = await asyncio.create_subprocess_exec("bash", "-c", f"echo {number}", stdout=subprocess.PIPE)
            return int((await child.communicate())[0])

    began = time.perf_counter()
    expect(await asyncio.gather(*map(say, range(n))), list(range(n)))
    return {"per_s": round(n / (time.perf_counter() - began))}


async def polling_stall(n=300_000, runs=1):
    """The host's stalls while runs of six tasks go on, 500 at a time, beside n parked sensors that poll."""

    @task.sensor(poke_interval=600, mode="reschedule")
    async def wait(number):
        return False

    with DAG("waits") as dag:
        wait.expand(number=list(range(n))) if runs == 1 else wait(throughput.increment(0))
    async with running(dag, throughput.line("line", 6)) as engine:
        for first in range(0, runs, 1000):
            await engine.trigger_many("waits", [{}] * min(1000, runs - first))
        await parked(engine, n)
        async with watching() as stalls:
            figures = await sustain(lambda _: finish(engine, "line"), 500, SECONDS * 2)
    return figures | stalls


async def polling_runs_stall(n=300_000):
    """As `polling_stall`, with each sensor in a run of its own."""
    return await polling_stall(n, runs=n)


def large_values(megabytes):
    import numpy
    import pandas

    def records():
        return [
            {"id": at, "name": f"customer number {at}", "city": "Lisbon", "paid": True, "total": at / 4}
            for at in range(megabytes * 11_000)
        ]

    def secret():
        mask_secret(token := os.urandom(16).hex())
        return [token, os.urandom(megabytes << 20)]

    return {
        "records": records,
        "wrapped": lambda: {"rows": records()},
        "text": lambda: 'A line of a "report", as text.\n' * (megabytes << 15),
        "bytes": lambda: os.urandom(megabytes << 20),
        "frame": lambda: pandas.DataFrame(numpy.random.rand(megabytes << 14, 8), columns=list("abcdefgh")),
        # Last, since every value is searched once a secret is known.
        "secret": secret,
    }


async def large_result(n=50):
    """One task returns n MB, and the next takes it. For each kind of value: the run's time, and the worst stall."""

    @task
    async def give():
        return value

    @task
    async def take(given):
        return len(given)

    with DAG("large") as dag:
        take(give())
    figures = {}
    for kind, make in large_values(n).items():
        # A store for each, since SQLite's checkpoint comes after the run's end, and would fall in the next run.
        async with running(dag) as engine:
            value = large_values(1)["frame"]()
            await finish(engine, "large")
            value = make()
            async with watching() as seen:
                run = await finish(engine, "large")
            expect(await run.xcom("take"), len(value))
            figures |= {f"{kind}_ms": seen["ms"], f"{kind}_stall_ms": seen["stall_ms"]}
    return figures | {"stall_ms": max(ms for name, ms in figures.items() if name.endswith("_stall_ms"))}


if __name__ == "__main__":
    # The failed charges would be printed.
    logging.getLogger("aioflow").addHandler(logging.NullHandler())
    with_orders = (order, order_annotated, order_tuned, order_postgres, order_floor)
    with_stalls = (chain_hold, polling_stall, polling_runs_stall, large_result)
    main(*with_orders, *with_stalls, http_waits, http_bare, bash, bash_bare)
