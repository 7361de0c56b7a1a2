"""The pages, the REST API and the list commands, on a store of 1,000 DAGs and N task instances (a million).

    python benchmarks/web.py calls|overview|commands|pages|graph|latency|overhead [N]
    python benchmarks/web.py searches|searches_on_postgres [N]

The engine makes one run of each DAG, and SQL copies those runs and their task instances up to N.
The searches also have a tenth as many waits. Give them N = 10000000 for the size that the pages are meant to bear.
Workloads that open pages need Playwright, and chromium on PATH.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from urllib.parse import quote

import httpx
from click.testing import CliRunner
from harness import main
from large_store import add_history, add_waits, connected
from servers import Postgres

from aioflow import Engine
from aioflow.cli.main import main as aioflow
from aioflow.store.schema import NEVER

MILLION = 1_000_000
TOKEN = "a-token-for-the-benchmark"
DAG_FILE = """
from datetime import datetime
from aioflow import DAG, Asset, Limit, chain, task
from aioflow.sensors import SignalSensor

async def step(params):
    if params:
        raise ValueError("asked to fail")
    return 1

def steps(count):
    return [task(step, task_id=f"step_{number}")() for number in range(count)]

for number in range(1000):
    with DAG(f"dag_{number}", schedule="0 6 1 1 *", start_date=datetime(2100, 1, 1), tags=[f"team_{number % 20}"]):
        chain(*steps(9), task(step, task_id="step_9", outlets=[Asset(f"s3://tables/{number}")])())

with DAG("tenants", limits=[Limit("tenant", slots=1, key="{{ params.tenant }}")], max_active_runs=1):
    SignalSensor(task_id="opened", signal="never")

with DAG("wide"):
    tasks = steps(2000)
    for number, later in enumerate(tasks[20:], 20):
        row = number // 20 * 20 - 20
        [tasks[number - 20], tasks[row + (number * 7 + 3) % 20]] >> later

with DAG("gate"):
    SignalSensor(task_id="opened", signal="{{ run_id }}")

with DAG("load"):
    @task
    async def items():
        return list(range(30_000))

    @task
    async def item(number):
        return number

    item.expand(number=items())
"""

RUN = "dags/dag_500/dagRuns/run_0"
CALLS = [
    *("dags", "dags?limit=1000", "dags?recent_runs=10&offset=900", "dags?dag_id_pattern=99", "dags?tags=team_3"),
    *("dags?last_dag_run_state=failed", "dagTags", "importErrors", "dagSources/dag_500", "dags/dag_500/details"),
    *("dags/dag_500/grid", "dags/dag_500/graph", "dags/dag_500/why", "dags/dag_500/dagRuns", RUN),
    *(
        "dags/~/dagRuns",
        "dags/~/dagRuns?state=failed",
        "dags/~/dagRuns?state=running",
        "dags/~/dagRuns?order_by=-end_date",
    ),
    *(
        f"{RUN}/taskInstances{rest}"
        for rest in ("", "/step_0", "/step_0/tries", "/step_0/logs/1", "/step_0/xcomEntries")
    ),
    *(f"dags/~/dagRuns/~/taskInstances{rest}" for rest in ("", "?state=running", "?state=failed")),
    "dags/dag_500/dagRuns/~/taskInstances?state=failed",
    *(
        "dags/wide/grid",
        "dags/wide/graph",
        "dags/wide/outline",
        "dags/wide/tasks",
        "dags/wide/dagRuns/run_0/taskInstances",
    ),
    *("dags/load/grid", "dags/load/dagRuns/run_0/taskInstances?offset=29000"),
    *("waits", "variables", "connections", "pools", "monitor/health"),
]
OVERVIEW_CALLS = [
    "attention",
    "attention?period=7d&search=asked",
    "attention/activity",
    "attention/activity?period=7d",
    "backfills",
    "assets",
    "assets?search=tables/99",
    "assets/graph",
    "assets/events?asset=s3://tables/1",
    "schedules",
    "schedules?dag_id=gate",
    "schedules?search=tenant-77",
    "schedules?search=nowhere",
    "limits",
    "limits/tenant/keys",
    "limits/tenant/keys?search=77",
    "processes",
    "notes",
    "notes?search=nowhere",
    "eventLogs",
    "eventLogs?dag_id=dag_500",
    "eventLogs?search=nowhere",
    "tokens",
    "me",
]
COMMANDS = [
    *("dags", "dags dag_500", "runs", "runs --state failed", "runs dag_500", "tasks dag_500 latest"),
    *("tasks dag_500 --state failed", "tasks wide latest", "waits", "logs dag_500 run_0 step_0", "events"),
]
PAGES = {
    "": ".concern",
    "dags": "tbody .switch",
    "assets": ".node",
    "limits": "tbody tr",
    "runs": "tbody .badge",
    "waits": ".awaited",
    "pools": "tbody tr",
    "dags/dag_500?view=grid": ".cell",
    "dags/dag_500?view=graph": ".node",
    "dags/dag_500?view=gantt": ".track .bar",
    "dags/dag_500?view=duration": ".point",
    "dags/dag_500?view=landing_times": ".point",
    "dags/dag_500/runs/run_0/tasks/step_0": ".log div",
}
# Resolves with the time of the first frame that follows the element's appearance.
PAINTED = """selector => new Promise(done => {
    const look = () => document.querySelector(selector)
        ? requestAnimationFrame(() => setTimeout(() => done(Date.now()))) : setTimeout(look, 1);
    look();
})"""


async def fill(root, stored, waits=0):
    (root / "dags.py").write_text(DAG_FILE)
    async with Engine(root / "dags.py", home=root / "home") as engine:
        # One run in a thousand fails: the one whose log is read.
        runs = await asyncio.gather(
            *(engine.trigger(f"dag_{n}", {"fail": True} if n == 500 else {}, "run_0") for n in range(1000))
        )
        await asyncio.gather(*(run.wait() for run in runs))
        async with engine.events("gate", state="up_for_reschedule") as parked:
            await engine.trigger("gate", run_id="order-0")
            await anext(parked)
    with connected(root / "home") as execute:
        (gate,) = execute("SELECT key FROM runs WHERE dag_id = 'gate'")
        add_history(execute, gate - 1, stored // 10_000 - 1)
        add_waits(execute, gate, waits)


@asynccontextmanager
async def service(stored, *dag_ids, waits=0, prepare=lambda home: None):
    """`aioflow serve` as a process of its own, with a run of each DAG named. Gives its URL, a client and its home."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        await fill(root, stored, waits)
        prepare(root / "home")
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "aioflow", "serve", root / "dags.py", "--home", root / "home", "--port", "0"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=os.environ | {"AIOFLOW_TOKEN": TOKEN},
        )
        try:
            url = (await server.stdout.readline()).decode().split()[-1]
            async with Engine(home=root / "home", lead=False) as client:
                await client.trigger_many("gate", [{}] * 1000)
                for number, dag_id in enumerate(dag_ids):
                    await finish(await client.trigger(dag_id, run_id=f"run_{dag_ids[:number].count(dag_id)}"))
            headers = {"authorization": f"Bearer {TOKEN}"}
            async with httpx.AsyncClient(base_url=f"{url}api/v2", headers=headers, timeout=60) as api:
                yield url, api, root / "home"
        finally:
            server.terminate()
            await server.wait()


async def finish(run):
    # Polled, since a follower that awaits the end would read every event, on the cores being measured.
    while (await run.info()).state != "success":
        await asyncio.sleep(0.02)


@asynccontextmanager
async def browser(url):
    from playwright.async_api import async_playwright

    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await chromium.new_page(viewport={"width": 1440, "height": 900})
        await page.goto(f"{url}?token={TOKEN}")
        yield page
        await chromium.close()


async def milliseconds(work, *arguments):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        await work(*arguments)
        times.append(time.perf_counter() - began)
    return round(1000 * median(times), 1)


def slowest_first(stored, times):
    ordered = dict(sorted(times.items(), key=lambda pair: -pair[1]))
    return {
        "stored": stored,
        "slowest_ms": max(times.values()),
        "median_ms": round(median(times.values()), 1),
        "ms": ordered,
    }


async def calls(stored=MILLION):
    async with service(stored, *["wide"] * 4, "load") as (_, api, _):

        async def call(path):
            (await api.get(path)).raise_for_status()

        return slowest_first(stored, {path: await milliseconds(call, path) for path in CALLS})


def page_calls(waits):
    """What the lists ask for, with words and filters that match many, one or none, early or late in the store."""
    halfway = datetime.now(UTC) - timedelta(seconds=waits / 2)
    first, last = (f"{halfway + timedelta(minutes=later):%FT%TZ}" for later in (0, 10))
    words = [f"search={word}" for word in ("order", f"order-{waits // 2}", waits // 3, "nowhere", "run_7")]
    labels = ["label=customer=7", "label=region=eu", "label=region=eu&search=nowhere"]
    of_runs = ["", *words, *labels, *(f"state={state}" for state in ("queued", "running", "failed", "success"))]
    of_runs += ["held=true", "state=running&search=77", "state=failed&search=77"]
    dated = ["", f"logical_date_gte={first}&logical_date_lt={last}", f"logical_date_lt={first}"]
    of_waits = [
        "",
        *words,
        *labels,
        "kind=file",
        "kind=signal",
        "dag_id=gate",
        "dag_id=dag_5",
        "kind=file&search=batch",
    ]
    of_waits += [f"since_gte={first}", f"since_gte={first}&since_lt={last}", "dag_id=gate&kind=file", "offset=5000"]
    return [
        *(f"dags/~/dagRuns?quick=true&order_by=-id&{query}" for query in of_runs),
        *(f"dags/~/dagRuns?quick=true&order_by=-logical_date&{query}" for query in dated),
        *(f"dags/gate/dagRuns?quick=true&order_by=-logical_date&{query}" for query in of_runs + dated[1:]),
        *(f"waits?quick=true&{query}" for query in of_waits),
        *(f"dags?recent_runs=10&{query}" for query in ("", "search=99", "has_running_runs=true")),
        *("dags?last_dag_run_state=failed", "dags/gate/details", "dags/gate/grid", "dags/dag_500/grid"),
        *("dags/dag_500/grid?including=run_1", f"dags/gate/grid?including=order-{waits // 2}"),
        *("dags/~/dagRuns/~/hitlDetails?quick=true&search=nowhere", f"{RUN}/taskInstances?search=step_7", "pools"),
    ]


async def searches(stored=MILLION):
    """The lists' calls, with their searches and filters."""
    async with service(stored, waits=stored // 10) as (_, api, _):

        async def call(path):
            (await api.get(path)).raise_for_status()

        times = {path: await milliseconds(call, path) for path in page_calls(stored // 10)}
        return {"waits": stored // 10, **slowest_first(stored, times)}


async def searches_on_postgres(stored=MILLION):
    with Postgres() as server:
        os.environ["AIOFLOW_DATABASE"] = server.url
        return await searches(stored)


def add_overview_rows(home, many):
    """`many` schedules, a tenth as many audit entries, a hundredth as many notes, and a week of busy minutes."""
    now = time.time()
    spec = json.dumps(["0 6 1 1 *", "UTC", "{}", {}, False, True])
    rows = {
        "named_schedules": ((f"tenant-{n}", "gate", spec, now, NEVER, "[]") for n in range(many)),
        "audit": (
            (MILLION + n, now - n, "ops", "admin", "cli", "clear", f"dag_{n % 1000}", "run_0", "{}", f"ops clear {n}")
            for n in range(many // 10)
        ),
        "notes": ((n + 1, "", -1, "Seen.", "ops", now - n, "seen. ops") for n in range(many // 100)),
        "activity": ((int(now // 60 - n) * 60, 100, 1, 10, 1, 5.0, now - 60 * n - 5) for n in range(10, 7 * 1440)),
    }
    with closing(sqlite3.connect(home / "aioflow.db", timeout=60)) as store, store:
        for table, values in rows.items():
            width = len(store.execute(f"SELECT * FROM {table} LIMIT 0").description)
            store.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * width)})", values)


async def overview(stored=MILLION):
    """The calls of the home page and the pages beside it, with a tenth as many schedules and keys as `stored`."""
    many = stored // 10
    async with service(stored, prepare=lambda home: add_overview_rows(home, many)) as (_, api, home):
        async with Engine(home=home, lead=False) as client:
            await client.trigger_many("tenants", ({"tenant": f"tenant-{n}"} for n in range(many)))
        while (await api.get("limits")).json()["limits"][0]["keys"] < many:
            await asyncio.sleep(0.5)

        async def call(path):
            (await api.get(path)).raise_for_status()

        return slowest_first(stored, {path: await milliseconds(call, path) for path in OVERVIEW_CALLS})


async def commands(stored=MILLION):
    """In this process, so without Python's start-up and imports. Each opens the store afresh, beside the service."""
    async with service(stored, "wide") as (_, _, home):

        async def command(line):
            result = await asyncio.to_thread(CliRunner().invoke, aioflow, [*line.split(), "--home", str(home)])
            assert result.exit_code == 0, result.output

        return slowest_first(stored, {line: await milliseconds(command, line) for line in COMMANDS})


async def pages(stored=MILLION):
    """From following a link in the open app to the page's first frame, with nothing remembered of it."""
    async with service(stored) as (url, _, _), browser(url) as page:
        samples = {address: [] for address in PAGES}
        # In turns, or the first page alone would bear the browser's own warming up.
        for _ in range(7):
            for address, selector in PAGES.items():
                await page.goto(f"{url}#/variables")
                await page.reload()
                await page.wait_for_selector(".empty")
                await asyncio.sleep(0.1)
                follow = f"async ([to, selector]) => -Date.now() + await (location.hash = to, ({PAINTED})(selector))"
                samples[address].append(await page.evaluate(follow, [f"#/{address}", selector]))
        return slowest_first(stored, {f"#/{address}": median(times) for address, times in samples.items()})


async def graph(stored=MILLION):
    """From a fresh load of the app to the first frame of 2,000 tasks with their states; and then to a task's panel."""
    async with service(stored, "wide") as (url, _, _), browser(url) as page:
        drawn, opened = [], []
        for _ in range(3):
            await page.goto("about:blank")
            began = time.time()
            await page.goto(f"{url}#/dags/wide?view=graph", wait_until="commit")
            drawn.append(await page.evaluate(PAINTED, ".node.s-success") - 1000 * began)
            assert await page.locator(".node").count() == 2000
            click = f"async () => -Date.now() + await (document.querySelector('.node').click(), ({PAINTED})('.panel'))"
            opened.append(await page.evaluate(click))
        return {"stored": stored, "tasks": 2000, "drawn_ms": round(median(drawn)), "panel_ms": median(opened)}


async def latency(stored=MILLION):
    """From sending the signal that ends a task, before its commit, to the frame that shows it.

    Then again while another run of the same DAG changes twenty times a second, so that the page never rests.
    """
    async with service(stored) as (url, api, _), browser(url) as page:

        async def measure(name):
            times = []
            for number in range(10):
                run_id = (await api.post("dags/gate/dagRuns", json={})).json()["dag_run_id"]
                await page.goto(f"{url}#/dags/gate/runs/{quote(run_id)}?view=graph")
                await page.wait_for_selector(".node.s-up_for_reschedule")
                shown = asyncio.ensure_future(page.evaluate(PAINTED, ".node.s-success"))
                await asyncio.sleep(0.15 + number / 100)
                began = time.time()
                (await api.post(f"signals/{run_id}")).raise_for_status()
                times.append(await shown - 1000 * began)
            return {f"{name}_median_ms": round(median(times)), f"{name}_slowest_ms": round(max(times))}

        async def stir():
            await api.post("dags/gate/dagRuns", json={"dag_run_id": "stirred"})
            while not done.is_set():
                (await api.post("dags/gate/dagRuns/stirred/clear", json={"dry_run": False})).raise_for_status()
                await asyncio.sleep(0.05)

        quiet, done = await measure("quiet"), asyncio.Event()
        stirring = asyncio.ensure_future(stir())
        busy = await measure("busy")
        done.set()
        await stirring
        return {"stored": stored, **quiet, **busy}


async def overhead(stored=MILLION):
    """Tasks a second with no page open, and with the busy DAG's own graph open. The browser shares the machine."""
    async with service(stored, "load") as (url, _, home), browser(url) as page, Engine(home=home, lead=False) as client:

        async def rate(address):
            await page.goto(address)
            await asyncio.sleep(0.4)
            began = time.perf_counter()
            await finish(await client.trigger("load"))
            return 30_001 / (time.perf_counter() - began)

        rounds = [(await rate("about:blank"), await rate(f"{url}#/dags/load?view=graph")) for _ in range(5)]
        closed, opened = map(median, zip(*rounds, strict=True))
        cost = round(100 * (1 - opened / closed), 1)
        return {"stored": stored, "closed_per_s": round(closed), "open_per_s": round(opened), "cost_percent": cost}


if __name__ == "__main__":
    main(calls, searches, searches_on_postgres, overview, commands, pages, graph, latency, overhead)
