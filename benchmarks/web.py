"""The pages, the REST API and the list commands, on a store of 1,000 DAGs and N task instances (a million).

    python benchmarks/web.py calls|commands|pages|graph|latency|overhead [N]
    python benchmarks/web.py searches|searches_on_postgres [N]

The engine makes one run of each DAG, and SQL copies those runs and their task instances up to N.
The searches make every call of every page. They also have a tenth as many waits, schedules and audit entries, and a
hundredth as many requests, notes and keys of a limit. N = 10000000 is the size that the pages are meant to bear.
Workloads that open pages need Playwright, and chromium on PATH.
"""

import asyncio
import os
import shutil
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from heapq import nlargest
from pathlib import Path
from statistics import median
from urllib.parse import quote

import httpx
from click.testing import CliRunner
from harness import main
from large_store import add_history, add_records, add_requests, add_waits, connected, indexed_afterwards
from servers import Postgres

from aioflow import Engine
from aioflow.cli.main import main as aioflow

MILLION = 1_000_000
TOKEN = "a-token-for-the-benchmark"
DAG_FILE = """
from datetime import datetime
from aioflow import DAG, Asset, Limit, chain, task
from aioflow.operators import ApprovalOperator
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

with DAG("desk"):
    ApprovalOperator(task_id="sign_off", subject="Refund {{ run_id }}?")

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
DAG_PARTS = ["details", "grid", "graph", "outline", "tasks", "why", "dagRuns?limit=25&order_by=-logical_date"]
WORST = 15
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
        async with engine.events("desk", state="awaiting_input") as asked:
            await engine.trigger("desk", run_id="case-0")
            await anext(asked)
    with connected(root / "home") as execute, indexed_afterwards(execute):
        (gate,) = execute("SELECT key FROM runs WHERE dag_id = 'gate'")
        add_history(execute, gate - 1, stored // 10_000 - 1)
        if waits:
            add_waits(execute, gate, waits)
            add_requests(execute, gate + 1, waits // 10)
            add_records(execute, waits)


@asynccontextmanager
async def service(stored, *dag_ids, waits=0):
    """`aioflow serve` as a process of its own, with a run of each DAG named. Gives its URL, a client and its home."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        await fill(root, stored, waits)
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
    """What the pages ask for, with words and filters that match many, one or none, early or late in the store."""
    halfway = datetime.now(UTC) - timedelta(seconds=waits / 2)
    first, last = (f"{halfway + timedelta(minutes=later):%FT%TZ}" for later in (0, 10))
    words = ["", *(f"search={word}" for word in ("order", f"order-{waits // 2}", waits // 3, "nowhere"))]
    labels = ["label=customer=7", "label=region=eu", "label=region=eu&search=nowhere"]
    of_runs = [*words, *labels, *(f"state={state}" for state in ("queued", "running", "failed", "success"))]
    of_runs += ["held=true", "state=running&search=77", "state=failed&search=77", "label=region=eu&state=success"]
    of_runs += [f"logical_date_gte={first}&logical_date_lt={last}", f"logical_date_lt={first}"]
    of_waits = [*words, *labels, "kind=file", "kind=signal", "kind=input", "kind=file&search=batch", "offset=5000"]
    of_waits += ["dag_id=gate", "dag_id=dag_5", "dag_id=gate&kind=file"]
    of_waits += [f"since_gte={first}", f"since_gte={first}&since_lt={last}"]
    of_requests = ["", "search=refund", "search=nowhere", labels[0], labels[1], f"created_at_lt={first}"]
    lists = {
        "dags/~/dagRuns?order_by=-id&": of_runs,
        "dags/gate/dagRuns?order_by=-logical_date&": of_runs,
        "dags/dag_500/dagRuns?order_by=-logical_date&": ["", "search=nowhere", "state=failed", labels[1]],
        "waits?": of_waits,
        "dags/~/dagRuns/~/hitlDetails?request_state=waiting&": of_requests,
        "dags/~/dagRuns/~/hitlDetails?order_by=-created_at&": of_requests[:3],
        **{f"dags/{name}/dagRuns/~/hitlDetails?request_state=waiting&": [""] for name in ("desk", "gate", "dag_5")},
        "schedules?": ["", "dag_id=gate", "dag_id=dag_5", "search=tenant-77", "search=nowhere"],
        "notes?": ["", "search=nowhere", "dag_id=dag_5", "dag_id=gate"],
        "eventLogs?": ["", "search=nowhere", "dag_id=dag_500", "owner=ops&event=mark", f"before={first}"],
    }
    named = [*typed_searches(waits), "dags/~/dagRuns?order_by=-id&search=run_7", "schedules?search=t"]
    old, task = f"order-{waits // 2}", "dag_run_id=run_0&task_id=step_1"
    return [
        *(f"{path}scan=start&{query}" for path, queries in lists.items() for query in queries),
        *(f"{path}&scan=named" for path in named),
        *(f"dags?recent_runs=10&{query}" for query in ("", "search=99", "has_running_runs=true", "tags=team_3")),
        *("dags?last_dag_run_state=failed", "dagTags?limit=1000", "importErrors", "dagSources/gate", "changes", "me"),
        *(f"dags/{name}/{part}" for name in ("gate", "dag_500") for part in DAG_PARTS),
        *("dags/dag_500/grid?including=run_1", f"dags/gate/grid?including={old}", f"dags/gate/grid?dag_run_id={old}"),
        *(f"dags/gate/why?dag_run_id={old}&task_id=opened", f"dags/dag_500/why?{task}"),
        *(f"waits?dag_id=gate&run_id={old}&task_id=opened", "notes?dag_id=dag_500&run_id=run_0"),
        *(f"{RUN}/taskInstances{rest}" for rest in ("?task_id=step_0&order_by=graph", "/step_0/tries", "/~/steps")),
        *(f"{RUN}/taskInstances/step_0/{rest}" for rest in ("logs/1", "xcomEntries")),
        f"{RUN}/hitlDetails?task_id=step_0&order_by=-created_at&limit=1",
        *("attention", "attention?period=7d&search=asked", "attention/activity", "attention/activity?period=7d"),
        *("assets", "assets?search=tables/99", "assets/graph", "assets/events?asset=s3://tables/1", "backfills"),
        *("limits", "limits/tenant/keys", "limits/tenant/keys?search=77"),
        *("processes", "pools", "variables", "connections", "tokens"),
    ]


def typed_searches(waits):
    """What an operator would type, each with a match that lies far from its list's beginning."""
    number, case = waits * 734_512 // MILLION, waits // 10 * 73_451 // 100_000
    runs, of_gate = "dags/~/dagRuns?order_by=-id&", "dags/gate/dagRuns?order_by=-logical_date&"
    requests, label = "dags/~/dagRuns/~/hitlDetails?request_state=waiting&", "label=customer=7"
    ids = [f"search=order-{number}", f"search={number}"]
    lists = {
        runs: [*ids, "search=dag_734", label, "state=success"],
        of_gate: [*ids, label],
        "waits?": [*ids, f"search=paid/order-{number}", "search=sign_off", "search=desk", label],
        requests: [f"search=case-{case}", f"search={case}"],
    }
    lists["waits?"] += ["dag_id=desk", "kind=input"]
    return [path + query for path, queries in lists.items() for query in queries]


async def searches(stored=MILLION):
    """`ms` has each call's first answer. A page whose list is not yet full goes on looking, a slice at a time.

    `slowest_slice_ms` is the median slice of the worst such search, and `to_the_end_ms` is how long each took in all.
    `to_match_ms` is how long it takes until a page has a match to show, in at most `most_rounds` round trips.
    """
    waits = stored // 10
    async with service(stored, waits=waits) as (_, api, home):
        async with Engine(home=home, lead=False) as client:
            await client.trigger_many("tenants", ({"tenant": f"tenant-{n}"} for n in range(waits // 10)))
        while (await api.get("limits")).json()["limits"][0]["keys"] < waits // 10:
            await asyncio.sleep(0.5)

        async def call(path):
            return (await api.get(path)).raise_for_status().json()

        async def later_slices(path):
            page, times = await call(path), []
            found = page.get("total_entries")
            while "next_scan" in page and found < 50:
                began = time.perf_counter()
                page = await call(path.replace("scan=start", f"scan={page['next_scan']}"))
                times.append(1000 * (time.perf_counter() - began))
                found += page["total_entries"]
            return times

        async def first_match(path):
            """As a page looks: the first slice beside the likely matches, and then the later slices."""
            page, likely = await asyncio.gather(call(f"{path}&scan=start"), call(f"{path}&scan=named"))
            rounds[path] = 1
            while not (page["total_entries"] or likely["total_entries"]):
                page = await call(f"{path}&scan={page['next_scan']}")
                rounds[path] += 1

        rounds = {}
        to_match = {path: await milliseconds(first_match, path) for path in typed_searches(waits)}
        times = {path: await milliseconds(call, path) for path in page_calls(waits)}
        later = {path: slices for path in times if "scan=start" in path and (slices := await later_slices(path))}
        figures, in_all = slowest_first(stored, times), {path: round(sum(later[path])) for path in later}
        return {
            **figures,
            "ms": dict(list(figures["ms"].items())[:WORST]),
            "calls": len(times),
            "waits": waits,
            "slowest_match_ms": max(to_match.values()),
            "most_rounds": max(rounds.values()),
            "to_match_ms": to_match,
            "slowest_slice_ms": round(max(map(median, later.values()), default=0), 1),
            "to_the_end_ms": {path: in_all[path] for path in nlargest(WORST, in_all, in_all.get)},
        }


async def searches_on_postgres(stored=MILLION):
    with Postgres() as server:
        os.environ["AIOFLOW_DATABASE"] = server.url
        return await searches(stored)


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
    main(calls, searches, searches_on_postgres, commands, pages, graph, latency, overhead)
