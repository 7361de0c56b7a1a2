"""A cancel that comes after the end changes nothing, and a mark shows as one."""

import asyncio

import pytest
from playwright.async_api import expect
from support.serving import TOKEN, listening

from aioflow import DAG, Engine, task, teardown
from aioflow.web import create_app


async def test_the_api_and_the_commands_cancel_only_what_has_not_ended(api, cli, parked):
    done, live = await parked("done"), await parked("live")
    await done.send("approved")
    await done.wait()
    before = await done.tasks()
    assert (await api.post("dags/approval/dagRuns/done/cancel")).json()["state"] == "success"
    mark = {"new_state": "failed", "only_unfinished": True}
    assert (await api.patch("dags/approval/dagRuns/done/taskInstances/approved", json=mark)).json()[
        "total_entries"
    ] == 0
    assert "0 tasks marked" in await cli("mark", "failed", "approval", "done", "approved", "--only-unfinished")
    assert "already ended as success" in await cli("cancel", "approval", "done")
    assert (await done.wait(), await done.tasks()) == ("success", before)
    await api.post("dags/approval/dagRuns/live/cancel", json={"reason": "Not wanted."})
    assert (await live.wait(), (await live.info()).reason) == ("failed", "Not wanted.")


async def test_a_mark_shows_beside_the_real_try(api, cli, finished):
    run = await finished("one", broken=True)
    await run.mark("extract", "skipped")
    task = "dags/orders/dagRuns/one/taskInstances/extract"
    assert (await api.get(task)).json()["marked_at"]
    assert [one["state"] for one in (await api.get(f"{task}/tries")).json()["task_instances"]] == ["failed"]
    assert "skipped (marked)" in await cli("tasks", "orders", "one")
    [tried] = (await cli("tasks", "orders", "one", "extract", "--json"))["earlier_tries"]
    assert tried["state"] == "failed" and "the shop is shut" in tried["error"]


async def test_a_dialog_that_is_confirmed_too_late_changes_nothing(engine, parked, browser_page):
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        for run_id, address, opener in ("a", "dags/approval/runs/a", "Cancel run"), ("b", "waits", "Cancel"):
            run = await parked(run_id)
            await page.goto(f"{url}/#/{address}")
            await page.get_by_role("button", name=opener, exact=True).click()
            await run.send("approved")
            await run.wait()
            before = await run.tasks()
            await page.get_by_role("dialog").get_by_role("button", name="Cancel the").click()
            await expect(page.get_by_role("dialog")).to_have_count(0)
            await expect(page.locator(".toast").last).to_contain_text("Nothing was changed")
            assert (await run.wait(), await run.tasks()) == ("success", before)
        run = await parked("c")
        await page.locator("tr", has_text="approval · c").get_by_role("button", name="Cancel").click()
        await page.get_by_role("button", name="Cancel the wait").click()
        assert await run.wait() == "failed"


@pytest.fixture
async def cluster(home):
    """An engine, and a run of it whose work and teardown never end by themselves."""
    working = asyncio.Event()

    @task
    async def work():
        working.set()
        await asyncio.Event().wait()

    @teardown
    async def delete():
        await asyncio.Event().wait()

    with DAG("cluster") as dag:
        work() >> delete()
    async with Engine([dag], home=home, grace=0) as engine:
        run = await engine.trigger("cluster", run_id="one")
        await working.wait()
        yield engine, run


async def test_the_command_says_which_cancel_stops_the_teardowns(cluster, cli):
    _, run = cluster
    for reason in "First.", "Second.":
        assert "--stop-teardowns stops them" in await cli("cancel", "cluster", "one", "--reason", reason)
        assert (await run.info()).state == "running"
    assert "The run is cancelled." in await cli("cancel", "cluster", "one", "--stop-teardowns")
    assert (await run.info()).reason == "First."
    assert await run.wait() == "failed"


async def test_the_page_says_which_cancel_stops_the_teardowns(cluster, browser_page):
    engine, run = cluster
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        await page.goto(f"{url}/#/dags/cluster/runs/one")
        await page.get_by_role("button", name="Cancel run").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Teardowns still run")
        await page.get_by_role("button", name="Cancel the run").click()
        await page.get_by_role("button", name="Stop teardowns").click()
        await expect(page.get_by_role("dialog")).to_contain_text("what they would clean up is left")
        assert (await run.info()).state == "running"
        await page.get_by_role("button", name="Stop the teardowns").click()
        assert await run.wait() == "failed"
