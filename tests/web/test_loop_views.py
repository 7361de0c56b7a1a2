"""A loop's iterations through the REST API, the command line and the pages."""

import pytest
from playwright.async_api import expect
from support.serving import TOKEN, api_client, listening

from aioflow import DAG, Engine, task, task_group
from aioflow.web import create_app


@pytest.fixture
async def engine(home):
    @task
    async def split(loop, ti):
        ti.log.info("round %d", loop.index)
        return list(range(loop.index))

    @task
    async def square(value):
        return value**2

    with DAG("rounds") as dag:
        task_group("g")(lambda: square.expand(value=split())).loop(max_iterations=3)
    async with Engine([dag], home=home) as engine:
        await (await engine.trigger("rounds", run_id="it")).wait()
        yield engine


async def test_the_api_lists_iterations_and_reads_each(engine):
    async with api_client(engine) as api:

        async def get(path, **query):
            return (await api.get(f"dags/rounds/{path}", params=query)).raise_for_status().json()

        tasks = "dagRuns/it/taskInstances"
        for query in ({}, {"state": "success"}):
            listed = (await get(tasks, task_id="g.split", **query))["task_instances"]
            assert [(each["task_id"], each["operator_name"]) for each in listed] == [
                (f"g.split@{index}", "@task") for index in (1, 2, 3)
            ]
        assert (await get(tasks))["total_entries"] == 12
        assert (await get(f"{tasks}/g.square@3/xcomEntries/return_value", map_index=2))["value"] == 4
        assert (await get(f"{tasks}/g.split@2/logs/1"))["content"][0]["event"] == "round 2"
        assert (await get(f"{tasks}/g.split/logs/1"))["content"][0]["event"] == "round 3"
        assert (await api.get(f"dags/rounds/{tasks}/g.split@4")).status_code == 404
        cells = (await get("grid"))["dag_runs"][0]["cells"]
        assert {task_id: cell[4]["success"] for task_id, cell in cells.items()} == {
            "g.split": 3,
            "g.square": 6,
            "g.__loop_gate": 3,
        }
    async with engine.events(task_id="g.split", state="success", since=0) as events:
        assert [(await anext(events)).task_id for _ in range(2)] == ["g.split@1", "g.split@2"]


async def test_the_command_line_lists_iterations_and_reads_each(engine, cli):
    assert (await cli("tasks", "rounds", "it", "g.split")).count("success") == 3
    assert "[0, 1]" in await cli("tasks", "rounds", "it", "g.split@2")
    assert "round 1" in await cli("logs", "rounds", "it", "g.split@1")
    assert "round 3" in await cli("logs", "rounds", "it", "g.split")


async def test_the_pages_lead_from_a_task_to_each_iteration(engine, browser_page):
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        await page.goto(f"{url}/#/dags/rounds")
        await expect(page.get_by_role("button", name="g (loop)")).to_be_visible()
        await page.get_by_role("link", name="g.split: 3 success").click()
        await page.get_by_role("link", name="Iteration 2").click()
        await expect(page.get_by_role("log")).to_contain_text("round 2")
        await expect(page.locator("tr.chosen th")).to_have_text("split")
        await page.get_by_role("link", name="all iterations").click()
        await expect(page.get_by_role("link", name="Iteration")).to_have_count(3)
        await page.get_by_role("link", name="g.square: 6 success").click()
        await page.get_by_role("link", name="Iteration 3 [2]").click()
        await page.get_by_role("link", name="XCom").click()
        await expect(page.locator(".panel pre.value")).to_have_text("4")
