"""Each feature at a usual size and at ten times that: features.py NAME [N].

`growth` is the cost of each item at the larger size, over that at the smaller.
"""

import asyncio
import functools
import logging
import os
import sqlite3
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, closing

from harness import main
from throughput import increment, line, numbers, total, wide

from aioflow import DAG, Engine, TaskGroup, task
from aioflow.operators import BashOperator, EmptyOperator
from aioflow.store import sqlite


def at_two_sizes(default):
    def decorate(timed):
        @functools.wraps(timed)
        async def both(n=default):
            small, large = await timed(n), await timed(n * 10)
            return {"n": n, "per_s": round(n / small), "growth": round(large / small / 10, 2)}

        return both

    return decorate


@asynccontextmanager
async def running(*dags):
    with tempfile.TemporaryDirectory() as home:
        async with Engine(dags, home=home) as engine:
            yield engine


async def timed_run(dag, expected="success"):
    async with running(dag) as engine:
        began = time.perf_counter()
        state = await (await engine.trigger(dag.dag_id)).wait()
        seconds = time.perf_counter() - began
    if state != expected:
        raise RuntimeError(f"{dag.dag_id} ended as {state}")
    return seconds


@task
async def echo(value, index=0):
    return value


@at_two_sizes(2000)
async def templates(n):
    """Tasks that each render a template."""
    with DAG("templates", params={"table": "orders"}) as dag:
        for _ in range(n):
            echo("{{ params.table }}_{{ ds_nodash }}_{{ macros.ds_add(ds, -1) }}")
    return await timed_run(dag)


@at_two_sizes(50_000)
async def big_xcom(n):
    """Records in one result, which the next task reads."""

    @task
    async def records():
        return [{"id": number, "name": f"row {number}", "price": number / 7} for number in range(n)]

    with DAG("big_xcom") as dag:
        task(len)(records())
    return await timed_run(dag)


@at_two_sizes(20_000)
async def log_lines(n):
    @task
    def talk(ti):
        for number in range(n):
            ti.log.info("line %d of the import", number)

    with DAG("log_lines") as dag:
        talk()
    return await timed_run(dag)


@at_two_sizes(20_000)
async def bash_lines(n):
    with DAG("bash_lines") as dag:
        BashOperator(task_id="count", bash_command=f"seq {n}")
    return await timed_run(dag)


@at_two_sizes(2000)
async def deep_groups(n):
    """Tasks in groups ten deep, declared, loaded and run."""
    began = time.perf_counter()
    with DAG("deep_groups") as dag:
        for branch in range(n // 100):
            with ExitStack() as stack:
                for depth in range(10):
                    stack.enter_context(TaskGroup(f"g{branch}_{depth}"))
                    total([increment(0) for _ in range(9)])
    await timed_run(dag)
    return time.perf_counter() - began


@at_two_sizes(20_000)
async def wide_joins(n):
    """Edges between two layers, the lower of 100 tasks."""
    with DAG("wide_joins") as dag:
        above = [increment(0) for _ in range(n // 100)]
        for _ in range(100):
            total(above)
    return await timed_run(dag)


@at_two_sizes(1000)
async def retries(n):
    """Mapped tasks that fail twice, with a traceback, and then succeed."""

    @task(retries=2, retry_delay=0)
    async def flaky(value, ti):
        if ti.try_number < 3:
            raise ConnectionError("not yet")

    with DAG("retries") as dag:
        flaky.expand(value=numbers(n))
    return await timed_run(dag)


@at_two_sizes(5000)
async def skipping(n):
    """Tasks in a line below a short circuit."""
    with DAG("skipping") as dag:
        last = task.short_circuit(lambda: False, task_id="gate")()
        for number in range(n):
            last = last >> EmptyOperator(task_id=f"t{number}")
    return await timed_run(dag)


@at_two_sizes(10_000)
async def clearing(n):
    """Tasks of a finished run, cleared."""
    async with running(wide(n, increment)) as engine:
        run = await engine.trigger("fan")
        await run.wait()
        began = time.perf_counter()
        await run.clear()
        seconds = time.perf_counter() - began
        await run.wait()
    return seconds


@at_two_sizes(100_000)
async def huge_mapping(n):
    with DAG("huge_mapping") as dag:
        total(increment.expand(value=numbers(n)))
    return await timed_run(dag)


async def slow_disk(n=5000):
    """Tasks a second when each commit takes 5 ms longer."""
    commit = sqlite._commit

    def slow_commit(*arguments):
        commit(*arguments)
        time.sleep(0.005)

    sqlite._commit = slow_commit
    return {
        "fan": round(n / await timed_run(wide(n, increment))),
        "chain": round(200 / await timed_run(line("c", 200))),
    }


async def full_store(n=10_000_000):
    """Runs of three tasks a second, on an empty store and on one that holds n task instances."""

    async def runs_per_second(engine):
        began = time.perf_counter()
        runs = await asyncio.gather(*(engine.trigger("runs") for _ in range(2000)))
        await asyncio.gather(*(run.wait() for run in runs))
        return round(2000 / (time.perf_counter() - began)), runs[0]

    with tempfile.TemporaryDirectory() as home:
        async with Engine([line("runs", 3)], home=home) as engine:
            empty, first = await runs_per_second(engine)
        await asyncio.to_thread(copy_run, f"{home}/aioflow.db", first.key, n // 3)
        began = time.perf_counter()
        async with Engine([line("runs", 3)], home=home) as engine:
            start = time.perf_counter() - began
            full, _ = await runs_per_second(engine)
            began = time.perf_counter()
            await (await engine.get_run("runs", f"copy-{n // 6}")).tasks()
            read = time.perf_counter() - began
    return {"empty_per_s": empty, "full_per_s": full, "start_s": round(start, 3), "read_ms": round(read * 1000, 1)}


def copy_run(file, key, copies):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
            "INSERT INTO runs SELECT 1000000 + i, dag_id, 'copy-' || i, run_type, logical_date - i, run_after, conf, "
            "interval_start, interval_end, state, started_at, ended_at, wake_at, extra FROM n, runs WHERE key = ?",
            (copies, key),
        )
        database.execute(
            "INSERT INTO tasks SELECT key, task_id, map_index, tasks.state, try_number, tasks.started_at, "
            "tasks.ended_at, tasks.extra, result, xcom FROM runs CROSS JOIN tasks WHERE key > 1000000 AND run = ?",
            (key,),
        )


if __name__ == "__main__":
    logging.basicConfig(filename=os.devnull)
    sized = (templates, big_xcom, log_lines, bash_lines, deep_groups, wide_joins, retries, skipping, clearing)
    main(*sized, huge_mapping, slow_disk, full_store)
