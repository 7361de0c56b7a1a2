"""Several processes on one store: processes.py [ROW[=SIZE] ...] [--rounds N].

Each figure is a median of runs that take turns. The other processes are real ones, with default settings.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import asynccontextmanager

from run import heading, row
from servers import Postgres

from aioflow import DAG, Engine, task

CPU_SECONDS = 0.003
first_lines = []


@task
async def compute(n):
    until = time.thread_time() + CPU_SECONDS
    while time.thread_time() < until:
        sum(range(200))
    return os.getpid()


@task
async def echo(n):
    return n


@task
async def numbers(params):
    return list(range(params["n"]))


@task
async def stamp():
    first_lines.append(time.perf_counter())


with DAG("compute") as computing:
    compute.expand(n=numbers())
with DAG("echo") as echoing:
    echo.expand(n=numbers())
with DAG("chain") as chain:
    echo(echo(echo(echo(1))))
with DAG("stamp") as stamping:
    stamp()
DAGS = [computing, echoing, chain, stamping]


@asynccontextmanager
async def leading(server, followers, **settings):
    """Gives the leader once it has heard from all its followers."""
    database = server and f"{server.url}?schema=b{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as home:
        async with Engine(DAGS, home=home, database=database, **settings) as engine:
            command = [sys.executable, __file__, "--follow", home, database or ""]
            others = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(followers)]
            try:
                while len(await engine.processes()) <= followers:
                    await asyncio.sleep(0.05)
                await asyncio.sleep(0.3 if followers else 0)
                yield engine
            finally:
                for other in others:
                    await asyncio.to_thread(other.communicate)


async def follow(home, database):
    async with Engine(DAGS, home=home, database=database or None):
        await asyncio.to_thread(sys.stdin.read)


async def finish(engine, dag, n=0):
    run = await engine.trigger(dag, {"n": n})
    if await run.wait() != "success":
        sys.exit(f"{run} has failed.")
    return run


async def task_rate(server, followers, n):
    async with leading(server, followers) as engine:
        await finish(engine, computing, 50)
        began = time.perf_counter()
        run = await finish(engine, computing, n)
        seconds, pids = time.perf_counter() - began, await run.xcom("compute")
    return n / seconds, 1 - pids.count(os.getpid()) / n


async def first_line(engine):
    await asyncio.sleep(0.005)
    began = time.perf_counter()
    await finish(engine, stamping)
    return 1000 * (first_lines.pop() - began)


async def leader_cost(server, is_remote, n):
    """Microseconds of the leader's process for each task, with all its threads: in a mapping, and in runs of four."""
    async with leading(server, is_remote, work=False if is_remote else None) as engine:
        await finish(engine, echoing, 50)
        began = time.process_time()
        await finish(engine, echoing, n)
        between = time.process_time()
        await asyncio.gather(*(finish(engine, chain) for _ in range(n // 4)))
        return 1e6 * (between - began) / n, 1e6 * (time.process_time() - between) / n


async def in_turns(rounds, measure, server, choices, n):
    samples = [[await measure(server, choice, n) for choice in choices] for _ in range(rounds)]
    return [list(map(statistics.median, zip(*column, strict=True))) for column in zip(*samples, strict=True)]


async def spread(rounds, store, server, n=1000):
    (one, _), (two, share) = await in_turns(rounds, task_rate, server, (0, 1), n)
    figure = f"{two:,.0f} a second, {share:.0%} of them in the follower"
    row(f"Async tasks of 3 ms of CPU on two processes, {store}", figure, f"{two / one:.2f} times one's {one:,.0f}", 1.6)


async def latency(rounds, store, server, n=150):
    """Single triggers take turns, since a disk's pace drifts by more than the difference."""
    async with leading(server, 3) as first, leading(server, 0) as second:
        delays = [(await first_line(first), await first_line(second)) for _ in range(rounds * n)]
    followed, alone = (
        f"{statistics.median(each):.2f} ms (p99 {sorted(each)[len(each) * 99 // 100]:.2f})"
        for each in zip(*delays, strict=True)
    )
    row(f"Trigger to first line with three idle followers, {store}", followed, f"{alone} with none", "No slower")


async def cost(rounds, store, server, n=4000):
    remote, local = await in_turns(rounds, leader_cost, server, (True, False), n)
    for shape, far, near in zip(("mapped", "in runs of four"), remote, local, strict=True):
        fed = f"{1e6 / far:,.0f} a second, or {1e6 * CPU_SECONDS / far:.0f} processes with tasks of 3 ms"
        row(f"The leader's CPU for a remote task, {shape}, {store}", f"{far:.0f} µs", f"{near:.0f} µs for its own", fed)


ROWS = {each.__name__: each for each in (spread, latency, cost)}


async def main(chosen, rounds):
    heading("Workload", "aioflow", "Beside", "Target or meaning")
    with Postgres() as postgres:
        for name, size in chosen:
            for store, server in (("SQLite", None), ("PostgreSQL", postgres)):
                await ROWS[name](rounds, store, server, *([int(size)] if size else []))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW[=SIZE]", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--follow", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    chosen = [word.partition("=")[::2] for word in given.rows or ROWS]
    if not all(name in ROWS and (size or "1").isdigit() for name, size in chosen):
        parser.error(f"Choose rows from {', '.join(ROWS)}, each with a whole number after = if you like.")
    asyncio.run(follow(*given.follow) if given.follow else main(chosen, given.rounds))
