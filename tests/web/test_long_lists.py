"""A long history is counted only so far. Each interface says so, and pages on to the end."""

import pytest
from playwright.async_api import expect
from support.insides import set_limits
from support.serving import TOKEN, listening

from aioflow import DAG, Engine
from aioflow.operators import EmptyOperator
from aioflow.web import create_app

RUNS = 60


@pytest.fixture
async def engine(home, monkeypatch):
    set_limits(monkeypatch, count_limit=10, scan_slice=10)
    with DAG("many") as dag:
        EmptyOperator(task_id="only")
    async with Engine([dag], home=home) as engine:
        for run in await engine.trigger_many("many", [None] * RUNS):
            await run.wait()
        yield engine


async def test_paging_by_each_pages_total_reaches_the_end(engine):
    for read in (engine.runs, engine.task_instances):
        for dag_id in ("many", None):
            pages = [await read(dag_id, limit=7)]
            while 7 * len(pages) < pages[-1].total:
                pages.append(await read(dag_id, limit=7, offset=7 * len(pages)))
            assert len({found.run_id for page in pages for found in page.items}) == RUNS
            totals = [(page.total, page.capped) for page in pages]
            assert totals[:2] + totals[-1:] == [(10, True), (15, True), (RUNS, False)]
            for whole in (await read(dag_id, limit=0), await read(dag_id, offset=500)):
                assert (whole.items, whole.total, whole.capped) == ([], RUNS, False)


async def test_a_backlog_is_counted_exactly(engine):
    await engine.pause("many")
    await engine.trigger_many("many", [None] * 12)
    page = await engine.runs("many", states="queued", limit=1)
    assert (page.total, page.capped) == (12, False)


async def test_the_command_line_and_the_api_say_where_counting_stopped(api, cli):
    assert "2 of 10 or more runs" in await cli("runs", "-n", "2")
    assert "2 of 23 or more task instances" in await cli(
        "tasks", "many", "--state", "success", "-n", "2", "--offset", "20"
    )
    assert (await cli("runs", "-n", "2", "--json"))["capped"] is True
    assert await cli("runs", "-n", "0", "--json") == {"runs": [], "total": RUNS}
    for path in ("dags/~/dagRuns", "dags/many/grid", "dags/many/dagRuns/~/taskInstances"):
        first, last = [(await api.get(path, params={"limit": 5, "offset": at})).json() for at in (0, RUNS - 5)]
        assert (first["total_entries"], first["total_entries_limit"]) == (10, 10)
        assert (last["total_entries"], "total_entries_limit" in last) == (RUNS, False)


async def test_the_pages_show_a_count_that_stopped_and_go_on(engine, browser_page):
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        await page.goto(f"{url}/#/dags/many")
        await expect(page.get_by_text("25 of 26 or more runs")).to_be_visible()
        await page.goto(f"{url}/#/runs")
        await expect(page.get_by_role("heading", name="Runs 50 or more")).to_be_visible()
        await expect(page.locator(".pager")).to_contain_text("50 of 50 or more")
        await page.get_by_role("link", name="Next").click()
        await expect(page.get_by_role("heading", name=f"Runs {RUNS}", exact=True)).to_be_visible()
        await expect(page.get_by_role("button", name="Next")).to_be_disabled()
