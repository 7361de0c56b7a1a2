"""What waiting costs, through the public API with default settings: sensors.py NAME [N].

Memory is the growth of the resident set, read from /proc. `idle_cpu_percent` is of one core.
"""

import asyncio
import gc
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

from harness import main

from aioflow import DAG, Engine, task
from aioflow.connections import sql
from aioflow.sensors import DateTimeSensor, FileSensor, HttpSensor, PythonSensor, SignalSensor, SqlSensor

INTERVAL = 30
# Answers 404 to everything, and prints its port, and then its count of requests for each line that it reads.
SERVER = """
import asyncio, sys
count = 0
class Missing(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
    def data_received(self, data):
        global count
        count += 1
        self.transport.write(b"HTTP/1.1 404 Not Found\\r\\nContent-Length: 0\\r\\n\\r\\n")
async def main():
    server = await asyncio.get_running_loop().create_server(Missing, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(count, flush=True)
asyncio.run(main())
"""


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def kb_each(before, n):
    return round((resident() - before) / n / 1000, 3)


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100)
    return {"p50_ms": round(cuts[49] * 1000, 3), "p99_ms": round(cuts[98] * 1000, 3)}


async def idle_cpu(seconds):
    began = time.process_time()
    await asyncio.sleep(seconds)
    return round((time.process_time() - began) / seconds * 100, 3)


async def trigger_many(engine, dag_id, numbers):
    for at in range(0, len(numbers), 200):
        some = numbers[at : at + 200]
        await engine.trigger_many(dag_id, [{"id": number} for number in some], run_ids=map(str, some))


async def all_parked(engine, n):
    while not await engine.waits(limit=1, offset=n - 1):
        await asyncio.sleep(0.1 + n / 500_000)
    await asyncio.sleep(1.5)


@asynccontextmanager
async def running(*dags):
    with tempfile.TemporaryDirectory() as home:
        async with Engine(dags, home=home) as engine:
            yield engine, Path(home)


@asynccontextmanager
async def web_server():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SERVER, stdin=pipe, stdout=pipe)

    async def count():
        process.stdin.write(b"\n")
        return int(await process.stdout.readline())

    try:
        yield f"http://127.0.0.1:{int(await process.stdout.readline())}", count
    finally:
        process.stdin.close()
        await process.wait()


class Stopwatch:
    """From a cause to the first line of the task after the sensor."""

    def __init__(self):
        self.samples = []
        self.reached = asyncio.Event()

    def task(self):
        @task
        async def after():
            self.samples.append(time.perf_counter() - self.began)
            self.reached.set()

        return after()

    @asynccontextmanager
    async def lap(self, pause=0.005):
        self.reached.clear()
        self.began = time.perf_counter()
        yield
        await self.reached.wait()
        await asyncio.sleep(pause)


async def parked_runs(n=1_000_000):
    """Half wait for a signal, and half for a distant time. Some are then woken, and one more after a restart."""
    stopwatch = Stopwatch()
    with DAG("signal") as signal:
        SignalSensor(task_id="wait", signal="go-{{ params.id }}") >> stopwatch.task()
    with DAG("distant") as distant:
        DateTimeSensor(task_id="wait", target_time="2999-01-01", timeout=None)
    with tempfile.TemporaryDirectory() as home:
        async with Engine([signal, distant], home=home) as engine:
            before, began = resident(), time.perf_counter()
            await asyncio.gather(
                trigger_many(engine, "signal", range(n // 2)), trigger_many(engine, "distant", range(n - n // 2))
            )
            per_s = round(n / (time.perf_counter() - began))
            await all_parked(engine, n)
            figures = {"parked_per_s": per_s, "kb_each": kb_each(before, n), "idle_cpu_percent": await idle_cpu(5)}
            numbers = random.sample(range(1, n // 2), min(n // 2 - 1, 1000))
            # A process that has slept has cold caches, and so has the disk's path.
            for label, pause, some in (("signal", 0, numbers[::2]), ("signal_after_idle", 0.005, numbers[1::2])):
                stopwatch.samples.clear()
                for number in some:
                    async with engine.events("signal", state="success", kind="run") as ends:
                        async with stopwatch.lap(pause):
                            await engine.send(f"go-{number}", None)
                        await anext(ends)
                figures |= {f"{label}_{name}": ms for name, ms in percentiles(stopwatch.samples).items()}
        async with stopwatch.lap(), Engine([signal, distant], home=home) as engine:
            await engine.send("go-0", None)
            await stopwatch.reached.wait()
    return {"n": n, **figures, "restart_to_first_wake_s": round(stopwatch.samples[-1], 3)}


async def mapped_polling(n=1_000_000):
    """The interval is about what parking them all takes. The store is then watched for writes while they check."""
    checks = 0

    async def not_yet(number):
        nonlocal checks
        checks += 1

    interval = max(2, n / 15_000)
    with DAG("polling") as dag:
        sensor = PythonSensor.partial(task_id="wait", python_callable=not_yet, poke_interval=interval)
        sensor.expand(op_args=task(lambda: [[number] for number in range(n)], task_id="numbers")())
    async with running(dag) as (engine, home):
        before = resident()
        await engine.trigger("polling")
        await all_parked(engine, n)
        memory, checks = kb_each(before, n), 0
        files = {path: path.stat().st_mtime_ns for path in home.glob("*wal")}
        cpu = time.process_time()
        while checks < n / 5:
            await asyncio.sleep(0.1)
        cpu = time.process_time() - cpu
        wrote = any(path.stat().st_mtime_ns != modified for path, modified in files.items())
    return {"n": n, "kb_each": memory, "checks": checks, "cpu_us_a_check": round(cpu / checks * 1e6, 1), "wrote": wrote}


async def files(n=100_000):
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as root:
        for number in range(1000):
            Path(root, f"{number:03}").mkdir()
        with DAG("files") as dag:
            path = root + "/{{ '%03d' % (params.id % 1000) }}/{{ params.id }}.csv"
            FileSensor(task_id="wait", filepath=path, settle=0) >> stopwatch.task()
        async with running(dag) as (engine, _):
            await trigger_many(engine, "files", [n])
            await all_parked(engine, 1)
            before = resident()
            await trigger_many(engine, "files", range(n))
            await all_parked(engine, n + 1)
            figures = {"kb_each": kb_each(before, n), "idle_cpu_percent": await idle_cpu(INTERVAL)}
            for number in random.sample(range(n), min(n, 500)):
                async with stopwatch.lap():
                    Path(root, f"{number % 1000:03}", f"{number}.csv").write_text("1")
    return {"n": n, **figures, **percentiles(stopwatch.samples)}


async def due_at_once(n=100_000):
    due = time.time() + 3 + n / 5000
    with DAG("due") as dag:
        DateTimeSensor.partial(task_id="wait").expand(target_time=[datetime.fromtimestamp(due, UTC).isoformat()] * n)
    async with running(dag) as (engine, _):
        run = await engine.trigger("due")
        while not await engine.waits(limit=1, offset=n - 1):
            if time.time() > due:
                raise RuntimeError("The sensors were due before all had parked. Use a quieter machine.")
            await asyncio.sleep(0.25 + n / 100_000)
        await asyncio.sleep(due - time.time())
        cpu = time.process_time()
        state = await run.wait()
        seconds, cpu = time.time() - due, time.process_time() - cpu
    if state != "success":
        raise RuntimeError(f"The run is {state}.")
    return {"n": n, "per_s": round(n / seconds), "cpu_us_each": round(cpu / n * 1e6, 1)}


async def one_url(n=10_000):
    """The waits arrive over five seconds. Requests are then counted for ten intervals of two seconds."""
    async with web_server() as (url, count):
        with DAG("url") as dag:
            HttpSensor(task_id="wait", url=url, poke_interval=2)
        async with running(dag) as (engine, _):
            for part in range(100):
                await asyncio.gather(trigger_many(engine, "url", range(part, n, 100)), asyncio.sleep(0.05))
            await all_parked(engine, n)
            arriving = await count()
            cpu = await idle_cpu(20)
            per_interval = (await count() - arriving) / 10
    return {"n": n, "requests_while_arriving": arriving, "requests_per_interval": per_interval, "idle_cpu_percent": cpu}


async def distinct_urls(n=20_000):
    """More checks are due than can be made. The server is another process."""
    async with web_server() as (url, count):
        with DAG("urls") as dag:
            HttpSensor.partial(task_id="wait", poke_interval=0.1).expand(url=[f"{url}/{number}" for number in range(n)])
        async with running(dag) as (engine, _):
            await engine.trigger("urls")
            await all_parked(engine, n)
            before = await count()
            cpu = await idle_cpu(10) / 10
            checks = await count() - before
    return {"n": n, "per_s": round(checks / 10), "per_cpu_s": round(checks / cpu)}


async def keyed_sql(n=50_000):
    """On SQLite. Queries are counted for one interval of five seconds, and then the rows arrive."""
    queries, fetch = 0, sql.fetch

    def counted(*args, **kwargs):
        nonlocal queries
        queries += 1
        return fetch(*args, **kwargs)

    sql.fetch = counted
    with DAG("orders") as dag:
        query = "SELECT id FROM orders WHERE id IN ({keys})"
        SqlSensor.partial(task_id="wait", conn_id="shop", sql=query, poke_interval=5).expand(key=list(range(n)))
    async with running(dag) as (engine, home):
        os.environ["AIOFLOW_CONN_SHOP"] = f'{{"conn_type": "sqlite", "host": "{home}/shop"}}'
        with closing(sqlite3.connect(home / "shop", isolation_level=None)) as shop:
            shop.execute("CREATE TABLE orders (id integer PRIMARY KEY)")
            before = resident()
            run = await engine.trigger("orders")
            await all_parked(engine, n)
            memory, queries = kb_each(before, n), 0
            cpu = await idle_cpu(5) / 100 * 5
            figures = {"queries_per_interval": queries, "cpu_ms_an_interval": round(cpu * 1000)}
            shop.execute(
                f"WITH a(id) AS (SELECT 0 UNION SELECT id + 1 FROM a LIMIT {n}) INSERT INTO orders SELECT * FROM a"
            )
        if await run.wait() != "success":
            raise RuntimeError("The run failed.")
    return {"n": n, "kb_each": memory, **figures}


if __name__ == "__main__":
    main(parked_runs, mapped_polling, files, due_at_once, one_url, distinct_urls, keyed_sql)
