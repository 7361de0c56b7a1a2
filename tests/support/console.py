"""An engine with a task in every state, and a tour of the pages that show it."""

import asyncio
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from support.servers import missing
from support.waiting import until

from aioflow import DAG, Asset, Engine, Limit, Param, TaskGroup, receive, run_dag, task
from aioflow.exceptions import AirflowSkipException
from aioflow.operators import EmptyOperator, HITLOperator
from aioflow.sensors import SignalSensor, TimeDeltaSensor

LONG = "a-very-long-name-" * 8
STATES = {
    "fine": "success",
    "broken": "failed",
    "blocked": "upstream_failed",
    "unwanted": "skipped",
    "endless": "running",
    "flaky": "up_for_retry",
    "signalled": "up_for_reschedule",
    "later": "deferred",
    "asking": "awaiting_input",
    "crowded": "scheduled",
    "last": None,
    "dropped": "removed",
    "agent": "deferred",
}


def _dags(with_dropped):
    @task(outlets=[Asset("s3://shop/orders")])
    async def fine(ti):
        """Reads the **shop**."""
        ti.log.warning("The shop is slow.")
        return [1, 2, 3]

    async def broken():
        raise ValueError("the shop is shut")

    @task
    async def unwanted():
        raise AirflowSkipException("nothing to do")

    @task
    async def endless():
        await asyncio.Event().wait()

    @task(task_display_name="Twice as much")
    async def double(number):
        return 2 * number

    @task
    async def agent():
        await run_dag("small", {"n": await double(4)})
        return await receive("answer")

    with DAG("states", tags=["shop"], params={"size": Param(3, type="integer"), "rush": False}) as states:
        with TaskGroup("sums"):
            double.expand(number=fine.override(task_id="items")())
        fine(), unwanted(), endless(), agent()
        task(broken)() >> EmptyOperator(task_id="blocked")
        task(broken, task_id="flaky", retries=1, retry_delay=timedelta(days=1))()
        task(broken, task_id="crowded", pool="full")()
        TimeDeltaSensor(task_id="later", delta=timedelta(days=1), deferrable=True)
        HITLOperator(task_id="asking", subject="Which colour?", options=["red", "blue"], params={"litres": 2})
        signalled = SignalSensor(task_id="signalled", signal="paid/{{ run_id }}")
        signalled >> EmptyOperator(task_id="last")
        if with_dropped:
            signalled >> EmptyOperator(task_id="dropped")
    with DAG("small", description=LONG, limits=[Limit("tenant", slots=5, key="{{ run_id }}")]) as small:
        EmptyOperator(task_id="only")
    dates = {"start_date": datetime(2020, 1, 1, tzinfo=UTC), "end_date": datetime(2020, 1, 9, tzinfo=UTC)}
    with DAG("daily", schedule="@daily", catchup=False, is_paused_upon_creation=True, **dates) as daily:
        EmptyOperator(task_id="only")
    with DAG("report", schedule=[Asset("s3://shop/orders")]) as report:
        EmptyOperator(task_id="only")
    return [states, small, daily, report]


async def _reach(run, wanted):
    async def has_them():
        return wanted.items() <= {found.task_id: found.state for found in await run.tasks()}.items()

    await until(has_them)


@asynccontextmanager
async def engine_in_every_state(home, **options):
    """Its run `one` of the DAG `states` has the tasks of `STATES`."""
    async with Engine(_dags(with_dropped=True), home=home, grace=0, **options) as engine:
        await engine.set_pool("full", 0)
        run = await engine.trigger("states", run_id="one", labels={"customer": "acme"})
        await _reach(run, {"signalled": "up_for_reschedule"})
    async with Engine(_dags(with_dropped=False), home=home, grace=0, **options) as engine:
        run = await engine.get_run("states", "one")
        await run.post("hello", {"from": "ada"})
        await engine.set_connection("warehouse", f"postgres://me:pw-5512-lynx@{LONG}.test/db?token=t-9917-newt")
        await engine.set_variable("shop", '{"url": "https://shop.test", "api_key": "k-3391-wren"}', LONG)
        await engine.set_schedule("acme", "small", "0 6 1 1 *")
        await (await engine.trigger("small", run_id=LONG)).wait()
        await (await engine.backfill("daily", "2020-01-01", "2020-01-02")).info()
        await _reach(run, STATES)
        yield engine


async def settle(page, action="() => {}", argument=None):
    """Calls a function in the page, waits until the page shows what its address names, and gives its text.

    It is one call to the browser, since each costs more than most drawings do.
    """
    script = f"""async (argument) => {{
        ({action})(argument);
        const isShown = () => document.querySelector("main")?.dataset.address === location.hash, began = Date.now();
        while (!isShown() && Date.now() < began + 90_000) await new Promise((wake) => setTimeout(wake, 5));
        return [isShown(), document.getElementById("app").innerText];
    }}"""
    is_shown, text = await page.evaluate(script, argument)
    assert is_shown, f"{page.url} is not shown: {text}"
    return text


async def hurry(page):
    """The page's long timers, such as its pause before it tries again, run ten times as fast."""
    await page.add_init_script(
        "{ const real = setTimeout; setTimeout = (call, ms) => real(call, ms >= 1000 ? ms / 10 : ms); }"
    )


async def visit(page, address):
    return await settle(page, "(to) => { document.querySelector('dialog')?.close(); location.hash = to; }", address)


async def tour(page):
    """Visits every page of the navigation and every tab, and gives each address while it is shown."""

    def links(selector):
        return page.locator(selector).evaluate_all("all => all.map(link => link.getAttribute('href'))")

    for start, tabs in (
        ("#/", "nav[aria-label=Sections] a"),
        ("#/dags/states/runs/one", "nav[aria-label=Views] a"),
        ("#/dags/states/runs/one/tasks/agent", "nav[aria-label='Task views'] a"),
    ):
        await visit(page, start)
        addresses = await links(tabs)
        assert len(addresses) >= 5
        for address in addresses:
            await visit(page, address)
            yield address


def axe_source():
    file = Path(sys.prefix) / "page-tools" / "node_modules" / "axe-core" / "axe.min.js"
    if not file.exists():
        missing("axe-core is not installed: run .ci/pages/install")
    return file.read_text()
