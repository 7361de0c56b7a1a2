"""Durable steps and messages, through the public API with default settings: steps.py NAME [N].

Every step is synced, and each workload checks its result. `chain`, `fan` and `runs` give our rate alone. Those that end
in `_beside_peers` take turns with the same work as a declared graph, in DBOS, and in Restate if its server is found.
"""

import asyncio
import gc
import os
import shutil
import statistics
import tempfile
import time
from contextlib import asynccontextmanager

from harness import main
from run import medians

from aioflow import DAG, Engine, receive, sleep, task
from aioflow.testing import VirtualClock
from sensors import resident

DAY = 86400
BATCH = 5000


@task
async def increment(value):
    return value + 1


@task
async def total(values):
    return sum(values)


async def in_a_row(params):
    value = 0
    for _ in range(params["n"]):
        value = await increment(value)
    return value


async def gathered(params):
    root = await increment(-1)
    return await total(await asyncio.gather(*(increment(root) for _ in range(params["n"]))))


def check(got, expected):
    if got != expected:
        raise RuntimeError(f"The workload gave {got}, not {expected}.")


@asynccontextmanager
async def engine_for(*functions, **options):
    dags = []
    for function in dict.fromkeys((in_a_row, *functions)):
        with DAG(function.__name__) as dag:
            task(function)()
        dags.append(dag)
    with tempfile.TemporaryDirectory() as home:
        async with Engine(dags, home=home, **options) as engine:
            # A sync costs more while the WAL still grows. Storing a large DAG gets a declared graph past that too.
            await (await engine.trigger("in_a_row", {"n": 30})).wait()
            yield engine


async def rate(function, count, size, runs=1):
    async def one():
        run = await engine.trigger(function.__name__, {"n": size})
        await run.wait()
        return run

    async with engine_for(function) as engine:
        began, cpu = time.perf_counter(), time.process_time()
        ended = await asyncio.gather(*(one() for _ in range(runs)))
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        check({await run.result() for run in ended[:: max(1, runs // 100)]}, {size})
    return {"per_s": round(count / seconds), "cpu_us_each": round(cpu / count * 1e6, 1)}


async def chain(n=1000):
    return await rate(in_a_row, n, n)


async def fan(n=5000):
    return await rate(gathered, n, n)


async def runs(n=1000):
    """Workflows of three steps."""
    return await rate(in_a_row, n, 3, runs=n)


def beside_peers(name, n):
    scripts = {"DBOS": "peers/dbos_peer.py"}
    if shutil.which(os.environ.get("RESTATE_SERVER", "restate-server")):
        scripts["Restate"] = "peers/restate_peer.py"
    ours, *others = medians([(script, name, n) for script in ("steps.py", *scripts.values())], rounds=3)
    figures = {"per_s": ours}
    for peer, theirs in zip(scripts, others, strict=True):
        figures |= {f"{peer}_per_s": theirs, f"times_{peer}": round(ours / theirs, 2)}
    # These two are so close that only a long series tells them apart.
    ours, graph = medians([("steps.py", name, n), ("throughput.py", name, n)], rounds=21)
    return figures | {"graph_per_s": graph, "times_graph": round(ours / graph, 2)}


async def chain_beside_peers(n=1000):
    return beside_peers("chain", n)


async def fan_beside_peers(n=5000):
    return beside_peers("fan", n)


async def runs_beside_peers(n=1000):
    return beside_peers("runs", n)


async def waiting(n=1_000_000):
    """Memory for each task that sleeps or is in `receive`. The first tenth fills the caches, and is not counted."""

    async def waits(params):
        await (sleep(DAY) if params["odd"] else receive("go"))

    async def add(count):
        for first in range(0, count, BATCH):
            await engine.trigger_many("waits", [{"odd": at % 2} for at in range(min(BATCH, count - first))])
            await clock.advance(5)
        gc.collect()
        return resident()

    clock = VirtualClock()
    async with engine_for(waits, clock=clock) as engine:
        before, after = await add(n // 10), await add(n)
        check(sum((await engine.wait_counts()).values()), n + n // 10)
    return {"kb_each": round((after - before) / n / 1024, 3), "resident_mb": round(after / 2**20)}


async def delays_of_messages(n):
    """From each `post` to the line after `receive`, and to the post's return. Each waits for the one before."""
    heard = asyncio.Queue()

    async def listens():
        for _ in range(n):
            heard.put_nowait(((await receive("say")).payload, time.perf_counter()))

    delays = []
    async with engine_for(listens) as engine:
        run = await engine.trigger("listens")
        for number in range(n):
            began = time.perf_counter()
            await run.post("say", number)
            payload, at = await heard.get()
            check(payload, number)
            delays.append((at - began, time.perf_counter() - began))
        await run.result()
    return delays


def median_ms(seconds):
    return round(statistics.median(seconds) * 1000, 3)


async def post_latency(n=1000):
    heard, synced = zip(*await delays_of_messages(n), strict=True)
    return {"p50_ms": median_ms(heard), "p50_ms_until_synced": median_ms(synced)}


async def post_latency_from_store(n=200):
    """The same for tasks that have left memory, so with the read and the replay."""
    heard, clock = asyncio.Queue(), VirtualClock()

    async def listens():
        await receive("say")
        heard.put_nowait(time.perf_counter())

    delays = []
    async with engine_for(listens, clock=clock) as engine:
        waiting_runs = await engine.trigger_many("listens", [None] * n)
        await clock.advance(60)
        for run in waiting_runs:
            began = time.perf_counter()
            await run.post("say")
            delays.append(await heard.get() - began)
            await run.wait()
    return {"p50_ms": median_ms(delays)}


async def many_messages(n=10_000):
    """The cost of the first and of the last hundredth."""
    costs, some = [whole for _, whole in await delays_of_messages(n)], max(n // 100, 1)
    first, last = median_ms(costs[:some]), median_ms(costs[-some:])
    return {"first_ms": first, "last_ms": last, "ratio": round(last / first, 2)}


async def wake(n=10_000):
    """From a `post` to the line after `receive`, in a task that has left memory with N finished steps."""
    starts, heard, clock = [], asyncio.Queue(), VirtualClock()

    async def long_lived():
        starts.append(True)
        value = await in_a_row({"n": n})
        for _ in range(rounds):
            if (await receive("wake")).payload == len(starts):
                heard.put_nowait(time.perf_counter())
        return value

    delays, rounds = [], 5
    async with engine_for(long_lived, clock=clock) as engine:
        run = await engine.trigger("long_lived")
        for number in range(rounds):
            await clock.advance(DAY)
            began = time.perf_counter()
            await run.post("wake", number + 2)
            delays.append(await heard.get() - began)
        check((await run.result(), len(starts)), (n, rounds + 1))
    return {"p50_ms": median_ms(delays)}


if __name__ == "__main__":
    main(
        *(chain, fan, runs, chain_beside_peers, fan_beside_peers, runs_beside_peers),
        *(waiting, post_latency, post_latency_from_store, many_messages, wake),
    )
