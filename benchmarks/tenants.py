"""Many tenants, through the public API with default settings: tenants.py NAME [N].

Each workload checks its results. For `schedules` and `labels` the engine makes some rows, and SQL copies them up to N.
`keys` and `rate` then run DBOS's partitioned and rate-limited queues, at a size that takes it under a minute.
"""

import asyncio
import json
import math
import multiprocessing
import random
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from harness import main
from peers.rates import rate_figures
from run import PEERS, measure
from scheduling import nothing, peak_mb, running, successes

from aioflow import DAG, Engine, Limit, task
from aioflow.sensors import NewFiles
from aioflow.sensors._file_sources import LocalFiles
from aioflow.store.schema import NAMED_SCHEDULES, RUN_LABELS, RUNS
from aioflow.testing import VirtualClock
from sensors import idle_cpu, resident

MILLION = 1_000_000
RATE = 1000
ROUNDS = 3
ONE_EACH = Limit("tenant", key="{{ params.tenant }}", slots=1)


def check(holds, fault):
    if not holds:
        raise RuntimeError(fault)


def dag_of(work, task_limits=(), **settings):
    with DAG("work", **settings) as dag:
        task(work, task_id="work", limits=list(task_limits))()
    return dag


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def all_succeeded(engine):
    while (await engine.runs(states=["queued", "running"], limit=1)).items:
        await asyncio.sleep(0.01)
    check(not (await engine.runs(states=["failed"], limit=1)).items, "A run failed.")


async def trigger_all(engine, n, conf_of):
    for first in range(0, n, 1000):
        await engine.trigger_many("work", map(conf_of, range(first, min(first + 1000, n))))


@asynccontextmanager
async def killed_afterwards(dag_maker, root):
    """An engine in a process of its own. Gives a function that raises if that has died."""
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(dag_maker, root))
    process.start()
    try:
        yield lambda: check(process.is_alive(), "The engine died.")
    finally:
        process.kill()
        await asyncio.to_thread(process.join)


def serve(dag_maker, root):
    async def for_ever():
        async with Engine([dag_maker(root)], home=root / "home") as engine:
            await engine.unpause("work")
            await asyncio.Event().wait()

    asyncio.run(for_ever())


@contextmanager
def in_bulk(home):
    """Gives a function that copies a table's rows. Indexes are built afterwards, which is several times quicker."""
    with closing(sqlite3.connect(Path(home, "aioflow.db"), isolation_level=None)) as store:
        store.executescript("PRAGMA journal_mode=off; PRAGMA synchronous=off; PRAGMA threads=2")

        def copy(table, times, **changed):
            """`changed` has the SQL of the columns that differ, in which `copy` counts from 1."""
            found = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND tbl_name = ? AND sql > ''"
            indexes = store.execute(found, (table.name,)).fetchall()
            for name, _ in indexes:
                store.execute(f"DROP INDEX {name}")
            store.execute(f"CREATE TEMP TABLE originals AS SELECT * FROM {table.name}")
            values = ", ".join(changed.get(column, column) for column in table.columns)
            into = f"INSERT INTO {table.name} ({', '.join(table.columns)})"
            copies = ((number,) for number in range(1, times))
            store.executemany(f"{into} SELECT {values} FROM originals, (SELECT ? AS copy)", copies)
            store.execute("DROP TABLE originals")
            for _, sql in indexes:
                store.execute(sql)

        yield copy
        store.execute("PRAGMA journal_mode=wal")


async def run_by_key(n, limits, tenant_of):
    """Runs a second, and microseconds of CPU a run, from the first trigger to the last run's end."""
    busy, last, count = set(), {}, 0

    async def work(params):
        nonlocal count
        count += 1
        tenant, number = params["tenant"], params["number"]
        in_turn = tenant not in busy and last.get(tenant, -1) < number
        busy.add(tenant)
        last[tenant] = number
        await asyncio.sleep(0)
        busy.discard(tenant)
        check(in_turn or not limits, "A key's runs overlapped, or were out of order.")

    async with running([dag_of(work, limits=limits)]) as engine:
        began, cpu = time.perf_counter(), time.process_time()
        await trigger_all(engine, n, lambda number: {"tenant": tenant_of(number), "number": number})
        await until(lambda: count >= n)
        await all_succeeded(engine)
        check(count == n, f"{count} tasks ran, not {n}.")
        return round(n / (time.perf_counter() - began)), round((time.process_time() - cpu) / n * 1e6)


async def keys(n=100_000):
    """N runs over N / 10 keys, with one slot each. Keys alternate (`spread`), come ten in a row, or at random."""
    shuffled = random.Random(0).sample(range(n), n)
    cases = {
        "no_limit": ([], lambda number: number // 10),
        "spread": ([ONE_EACH], lambda number: number % (n // 10)),
        "bunched": ([ONE_EACH], lambda number: number // 10),
        "random": ([ONE_EACH], lambda number: shuffled[number] // 10),
    }
    # The cases take turns, so that a slow spell of the machine falls on all of them.
    rounds = [{name: await run_by_key(n, *case) for name, case in cases.items()} for _ in range(ROUNDS)]
    figures = {"n": n}
    for name in cases:
        figures[f"{name}_per_s"], figures[f"{name}_cpu_us"] = map(
            statistics.median, zip(*(each[name] for each in rounds), strict=True)
        )
        if name != "no_limit":
            share = statistics.median(each[name][0] / each["no_limit"][0] for each in rounds)
            figures[f"{name}_percent"] = round(100 * share)
    figures |= of_dbos("keys", min(n, 5000))
    return figures | {"spread_times_dbos": round(figures["spread_per_s"] / figures["dbos_per_s"], 1)}


def of_dbos(workload, n):
    figures = measure(PEERS["DBOS"], workload, n)
    return {f"dbos_{name}": value for name, value in figures.items() if name != "workload"}


async def newcomer(n=MILLION):
    """One key has N queued runs, and all keys share one slot: from a run giving it up to a newcomer's first line."""
    started, release, delays = asyncio.Queue(), asyncio.Semaphore(0), []

    async def work(params):
        started.put_nowait((params["tenant"], time.perf_counter()))
        await release.acquire()

    async def next_start():
        freed = time.perf_counter()
        release.release()
        return (*await started.get(), freed)

    async with running([dag_of(work, limits=[ONE_EACH, Limit("shared", slots=1)])]) as engine:
        began = time.perf_counter()
        await trigger_all(engine, n + 1, lambda _: {"tenant": "large"})
        per_s = round(n / (time.perf_counter() - began))
        await started.get()
        for number in range(20):
            await engine.trigger("work", {"tenant": f"new {number}"})
            tenant, at, freed = await next_start()
            check(tenant == f"new {number}", "The backlog went before the newcomer.")
            delays.append((at - freed) * 1000)
            check((await next_start())[0] == "large", "The backlog did not go on.")
        figures = {"median_ms": round(statistics.median(delays), 2), "slowest_ms": round(max(delays), 2)}
        # So that the engine's stop waits for no task.
        await engine.pause("work")
        release.release()
    return {"n": n, "queued_per_s": per_s, **figures, "peak_mb": peak_mb()}


def rated_dag(root):
    """Each start adds a line of 32 bytes to a file, which outlasts the process."""
    starts = (root / "starts").open("ab", buffering=0)

    async def work(params):
        starts.write(b"%18.6f %12d\n" % (time.time(), params["number"]))

    return dag_of(work, [Limit("api", rate=f"{RATE}/s")])


async def rate(n=60 * RATE):
    """N queued runs whose task has `rate="1000/s"`, with a `kill -9` halfway. A try that the kill cuts is repeated."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        dag, starts = rated_dag(root), root / "starts"

        def count():
            return starts.stat().st_size // 32

        async with Engine([dag], home=root / "home") as engine:
            await engine.pause("work")
            await trigger_all(engine, n, lambda number: {"number": number})
        async with killed_afterwards(rated_dag, root) as check_alive:
            await until(lambda: check_alive() or count() >= n / 2)
        before, cpu = count(), time.process_time()
        async with Engine([dag], home=root / "home") as engine:
            await until(lambda: count() >= n)
            await all_succeeded(engine)
        cpu = time.process_time() - cpu
        lines = [line.split() for line in starts.read_text().splitlines()]
    times, tries = [float(at) for at, _ in lines], Counter(number for _, number in lines)
    figures = rate_figures(RATE, times[:before], times[before:])
    check(figures["most_in_a_second"] <= RATE, f"{figures['most_in_a_second']} started in one second.")
    check(len(tries) == n, f"{len(tries)} tasks ran, not {n}.")
    check(len({number for _, number in lines[:before]}) == before, "A task ran twice before the kill.")
    check(len({number for _, number in lines[before:]}) == len(lines) - before, "A task ran twice after the kill.")
    figures |= {"cut_by_the_kill": len(lines) - n, "cpu_us_each": round(cpu / (n - before) * 1e6)}
    return {"n": n, **figures, **of_dbos("rate", min(n, 5000))}


async def schedules(n=MILLION):
    """N yearly schedules, a restart, and then N / 100 more that share one cron tick."""
    starts, due = {}, n // 100

    async def work(params):
        starts[params["tenant"]] = time.time()

    dag, month = dag_of(work), (time.gmtime().tm_mon + 5) % 12 + 1
    with tempfile.TemporaryDirectory() as home:
        async with Engine([dag], home=home) as engine:
            for number in range(100):
                await engine.set_schedule(f"idle-{number}", dag, f"{number % 60} 6 1 {month} *", conf={"tenant": -1})
            before = resident()
        with in_bulk(home) as copy:
            copy(NAMED_SCHEDULES, n // 100, name="name || '-' || copy")
        began = time.perf_counter()
        async with Engine([dag], home=home) as engine:
            await (await engine.trigger(dag, {"tenant": "first"})).result()
            figures = {"ready_s": round(time.perf_counter() - began, 3), "idle_cpu_percent": await idle_cpu(10)}
            check((await engine.schedules(limit=0)).total == n, "Schedules are missing.")
            figures["kb_each"] = round((resident() - before) / n / 1000, 4)
            starts.clear()
            tick = math.ceil(time.time() + 3 + due / 700)
            cron = time.strftime("%M %H * * * %S", time.gmtime(tick))
            for first in range(0, due, 500):
                some = range(first, min(first + 500, due))
                await asyncio.gather(*(engine.set_schedule(f"due-{i}", dag, cron, conf={"tenant": i}) for i in some))
            check(time.time() < tick, "The tick came before all were set. Measure on a quiet machine.")
            await asyncio.sleep(tick - time.time() - 0.05)
            cpu = time.process_time()
            await until(lambda: len(starts) >= due)
            cpu = time.process_time() - cpu
            await all_succeeded(engine)
    check(set(starts) == set(range(due)) and min(starts.values()) >= tick, "A schedule ran that was not due.")
    late = round(max(starts.values()) - tick, 3)
    return {"n": n, **figures, "due": due, "all_started_s": late, "cpu_us_each_due": round(cpu / due * 1e6)}


async def labels(n=10 * MILLION):
    """N runs of 1,000 customers, a tenth of whom have a plan too, and some a region. Searches vary the customer."""
    dag, each = dag_of(nothing), n // 1000

    def labels_of(number):
        plan = {} if number % 10 else {"plan": "gold"}
        return {"customer": f"c{number}"} | plan | ({"region": "eu"} if number % 50 in (0, 1) else {})

    with tempfile.TemporaryDirectory() as home:
        async with Engine([dag], home=home) as engine:
            await asyncio.gather(*(engine.trigger(dag, labels=labels_of(number)) for number in range(1000)))
            await all_succeeded(engine)
        with in_bulk(home) as copy:
            copy(RUNS, each, key="key + copy * 1000", run_id="key + copy * 1000", logical_date="logical_date - copy")
            copy(RUN_LABELS, each, run="run + copy * 1000", run_date="run_date - copy")
        searches = {
            "one_label": lambda number: (None, {"customer": f"c{number}"}),
            "in_one_dag": lambda number: ("work", {"customer": f"c{number}"}),
            "two_labels": lambda number: (None, {"plan": "gold", "customer": f"c{number}"}),
            "common_label": lambda _: (None, {"plan": "gold"}),
            "two_common": lambda _: (None, {"plan": "gold", "region": "eu"}),
            "three_labels": lambda number: (None, labels_of(number - number % 50)),
            "never_together": lambda number: (None, {"plan": "gold", "customer": f"c{number + 1}"}),
        }
        figures = {"n": n}
        async with Engine([dag], home=home) as engine:
            for name, search in searches.items():
                times, cpu = [], time.process_time()
                for dag_id, sought in map(search, random.sample(range(0, 1000, 10), 25)):
                    began = time.perf_counter()
                    page = await engine.runs(dag_id, labels=sought)
                    times.append(time.perf_counter() - began)
                    matching = [run for run in page.items if sought.items() <= run.labels.items()]
                    least = 0 if name == "never_together" else min(each, 100)
                    check(len(matching) == len(page.items) >= least, f"The wrong runs came for {sought}.")
                figures[f"{name}_ms"] = round(statistics.median(times) * 1000, 2)
                figures[f"{name}_cpu_ms"] = round((time.process_time() - cpu) / len(times) * 1000, 2)
    return figures


def inbox_dag(root):
    return dag_of(nothing, schedule=NewFiles(root / "inbox" / "*.csv"))


def write_all(paths):
    for path in paths:
        Path(path).write_text("1")


async def files(n=100_000):
    """A third arrive before a `kill -9`, a third while no engine runs, and a third after the restart."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "inbox").mkdir()
        paths = [str(root / "inbox" / f"{number}.csv") for number in range(n)]

        async def arrive(third):
            await asyncio.to_thread(write_all, paths[third::3])

        async with Engine([inbox_dag(root)], home=root / "home") as engine:
            await engine.pause("work")
        began = time.perf_counter()
        async with Engine(home=root / "home", lead=False) as client, killed_afterwards(inbox_dag, root):
            arriving = asyncio.ensure_future(arrive(0))
            await asyncio.wait_for(successes(client, n // 6), 300)
        await asyncio.gather(arriving, arrive(1))
        async with Engine([inbox_dag(root)], home=root / "home") as engine:
            await arrive(2)
            await successes(engine, n)
            seconds = time.perf_counter() - began
        # Listings of the whole folder are far apart, so a virtual clock passes the time between them.
        clock, span = VirtualClock(datetime.now(UTC)), 3 * max(10, n * LocalFiles.seconds_per_file)
        async with Engine([inbox_dag(root)], home=root / "home", clock=clock) as engine:
            await clock.advance(5)
            quiet, cpu = await idle_cpu(2), time.process_time()
            await clock.advance(span)
            idle = round(quiet + (time.process_time() - cpu) / span * 100, 3)
        with closing(sqlite3.connect(root / "home" / "aioflow.db")) as store:
            found = [json.loads(conf)["path"] for (conf,) in store.execute("SELECT conf FROM runs")]
    check(sorted(found) == sorted(paths), f"{n} files made {len(found)} runs, for {len(set(found))} of them.")
    return {"n": n, "runs": len(found), "per_s": round(n / seconds), "idle_cpu_percent": idle}


if __name__ == "__main__":
    main(keys, newcomer, rate, schedules, labels, files)
