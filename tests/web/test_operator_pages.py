"""The home page and the pages beside it, in Chromium, served by a follower under a prefix."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
from fastapi import FastAPI
from playwright.async_api import expect
from support.serving import TOKEN, listening

from aioflow import DAG, Asset, Engine, Limit, RetryAfter, task
from aioflow.operators import EmptyOperator
from aioflow.sensors import SignalSensor
from aioflow.web import create_app

MARKUP = "<img src=x onerror=window.ran=1>"


def shop(outages):
    orders = Asset("orders", "s3://shop/orders")
    with DAG("sync", schedule="@yearly", start_date=datetime(2020, 1, 1, tzinfo=UTC), catchup=False) as sync:

        @task(outlets=[orders])
        async def call(params):
            if params.get("host") in outages:
                raise OSError(f"{MARKUP} is down")

        call()
    with DAG("report", schedule=[orders]) as report:
        EmptyOperator(task_id="write")
    with DAG("throttled") as throttled:

        @task(limits=[Limit("api", slots=1, key="{{ params.tenant }}")], retries=1)
        async def fetch(params):
            if params.get("refused"):
                raise RetryAfter(86400, limit="api")

        fetch()
    with DAG("gate") as gate:
        SignalSensor(task_id="opened", signal="never")
    return [sync, report, throttled, gate]


@pytest.fixture
def outages():
    return {"db"}


@pytest.fixture
async def engine(home, outages):
    async with Engine(shop(outages), home=home) as engine:
        yield engine


@pytest.fixture
def opened(engine, home, browser_page):
    @asynccontextmanager
    async def opened(address, token=TOKEN):
        async with Engine(home=home, lead=False) as client:
            host = FastAPI()
            host.mount("/ops/flows", create_app(client, token=TOKEN))
            async with listening(host) as url, browser_page() as page:
                await page.goto(f"{url}/ops/flows/?token={token}#/{address}")
                yield page
                assert await page.evaluate("window.ran") is None

    return opened


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


async def fill(page, **values):
    for name, value in values.items():
        await page.locator(f"dialog [name={name}]").fill(value)


async def submit(page, verb):
    await button(page.get_by_role("dialog"), verb).click()
    await expect(page.get_by_role("dialog")).to_have_count(0)


async def test_the_front_page_groups_failures_and_runs_them_again(engine, opened, outages):
    runs = await engine.trigger_many("sync", [{"host": "db"}] * 5)
    assert {await run.wait() for run in runs} == {"failed"}
    async with opened("") as page:
        await expect(page.locator(".concern")).to_contain_text(["5 runs in 1 DAG"])
        await expect(page.locator(".concern h2")).to_have_text(f"OSError: {MARKUP} is down")
        await expect(page.get_by_role("img", name="and 5 failed")).to_be_visible()
        await link(page, "0 Late").click()
        await expect(page.get_by_text("Nothing matches")).to_be_visible()
        await link(page, "5 Failed").click()
        outages.clear()
        await button(page, "Run again").click()
        await expect(page.get_by_role("dialog")).to_contain_text("This applies to 5 runs.")
        await submit(page, "Clear")
        await link(page, "Home").click()
        await expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert {await run.wait() for run in runs} == {"success"}


async def test_a_backfill_is_previewed_started_cancelled_and_offered_again(engine, opened):
    await engine.pause("sync")
    async with opened("backfills") as page:
        await button(page, "Start a backfill").click()
        await fill(page, dag_id="sync", from_date="2020-01-01T00:00", to_date="2022-01-01T00:00")
        await page.locator("dialog [name=to_date]").blur()
        await expect(page.get_by_role("dialog")).to_contain_text("This starts 3 runs, from 2020-01-01 on.")
        await submit(page, "Start")
        await expect(page.locator("tbody tr")).to_contain_text("paused")
        await button(page, "Cancel the backfill of sync").click()
        await submit(page, "Cancel the backfill")
        await engine.unpause("sync", since="now")
        await button(page, "Repeat the backfill of sync").click()
        await submit(page, "Start")
        await expect(page.locator("tbody tr").first).to_contain_text("3 of 3")


async def test_assets_are_drawn_across_dags_and_an_update_is_recorded(engine, opened):
    await engine.pause("sync")
    async with opened("assets") as page:
        await expect(page.locator(".node b")).to_have_text(["sync", "orders", "report"])
        await page.locator(".node.of-asset").click()
        await button(page, "Record an update of orders").click()
        await fill(page, extra='{"rows": 9007199254740993}')
        await submit(page, "Record")
        await expect(page.locator("tbody tr").first).to_contain_text('{"rows":9007199254740993}')
        await page.go_back()
        await link(page, "List").click()
        await page.get_by_role("searchbox").fill("nothing")
        await expect(page.get_by_text("Nothing matches")).to_be_visible()


async def test_a_schedule_is_added_paused_edited_and_deleted(engine, opened):
    async with opened("schedules") as page:
        await button(page, "Add a schedule").click()
        await fill(page, name="acme/daily", dag_id="report", schedule="often", conf='{"id": 9007199254740993}')
        await button(page, "Save").click()
        await expect(page.locator("[name=schedule]")).to_have_attribute("aria-invalid", "true")
        await fill(page, schedule="2d")
        await submit(page, "Save")
        await page.get_by_role("switch").click()
        await expect(page.get_by_role("switch")).not_to_be_checked()
        await button(page, "Edit acme/daily").click()
        await fill(page, schedule="0 6 * * *")
        await submit(page, "Save")
        [stored] = (await engine.schedules()).items
        assert (stored.schedule, stored.paused, stored.conf) == ("0 6 * * *", True, {"id": 9007199254740993})
        await button(page, "Delete acme/daily").click()
        await submit(page, "Delete")
        await expect(page.get_by_text("No stored schedules")).to_be_visible()


async def test_a_limit_shows_who_waits_and_a_rest_is_ended(engine, opened):
    async with engine.events("throttled", state="up_for_retry") as events:
        await engine.trigger("throttled", {"tenant": MARKUP, "refused": True})
        await anext(events)
    held = await engine.trigger("throttled", {"tenant": MARKUP})
    async with opened("limits") as page:
        await link(page, "api").click()
        for text in (MARKUP, "1 task", "resting"):
            await expect(page.locator("tbody tr")).to_contain_text(text)
        await button(page, "End the rest").click()
        await submit(page, "End the rest")
    assert await held.wait() == "success"


async def test_the_working_processes_are_listed(opened):
    async with opened("processes") as page:
        await expect(page.locator("tbody tr")).to_contain_text(["leader"])
        await page.get_by_role("searchbox").fill("worker")
        await expect(page.get_by_text("Nothing matches")).to_be_visible()


async def test_notes_are_left_on_a_run_and_a_task_and_found_again(engine, opened):
    run = await engine.trigger("gate", run_id="r")
    async with opened("dags/gate/runs/r/tasks/opened") as page:
        for place, text in ((".run-bar", MARKUP), (".panel", "Asked the vendor.")):
            await button(page.locator(place), "Note").click()
            await fill(page, note=text)
            await submit(page, "Save")
        await expect(page.locator(".note")).to_contain_text([MARKUP, "Asked the vendor. — access token"])
        # A note is no reason for an abort, after which this button would stop the teardowns.
        await expect(button(page, "Cancel run")).to_be_visible()
        await link(page, "Notes").click()
        await page.get_by_role("searchbox", name="Search notes").fill("vendor")
        await expect(page.locator("tbody tr")).to_contain_text(["gate · opened"])
        await expect(page.locator("tbody tr")).to_have_count(1)
        await button(page, "Edit").click()
        await engine.set_note(run, "The vendor has answered.", "opened")
        await fill(page, note="Still waiting.")
        await button(page, "Save").click()
        await expect(page.get_by_role("alert")).to_contain_text('meanwhile written "The vendor has answered."')
        await submit(page, "Save")
        assert (await engine.notes()).items[0].text == "Still waiting."


async def test_an_admin_makes_a_token_whose_holder_is_audited_and_signs_out(engine, opened):
    async with opened("tokens") as page:
        await button(page, "Create a token").click()
        await fill(page, name="on-call")
        await page.locator("[name=role]").select_option("operator")
        await button(page, "Create").click()
        token = await page.locator("dialog [name=token]").input_value()
        await submit(page, "I have copied it")
        await button(page, "Sign out").click()
        await page.get_by_label("Access token").fill(token)
        await button(page, "Sign in").click()
        await expect(page.locator(".who")).to_have_text("on-calloperator")
        await expect(link(page, "Tokens")).to_have_count(0)
        await link(page, "DAGs").click()
        await page.get_by_role("switch", name="gate is active").click()
        await link(page, "Audit").click()
        await link(page, "on-call").click()
        await expect(page.locator("tbody tr")).to_contain_text(["pause"])
        await engine.revoke_token("on-call")
        await expect(page.get_by_role("alert")).to_contain_text("signed out")


async def test_a_viewer_is_offered_nothing_that_changes_anything(engine, opened):
    await (await engine.trigger("sync", {"host": "db"})).wait()
    await engine.set_note(await engine.trigger("gate", run_id="r"), "Seen.")
    await engine.set_schedule("acme", "report", "@yearly")
    await engine.pause("sync")
    await engine.backfill("sync", "2020-01-01", "2021-01-01")
    async with opened("", await engine.create_token("guest")) as page:
        await expect(link(page, "Waits")).to_be_visible()
        addresses = await page.locator(".menu nav a").evaluate_all("links => links.map(link => link.hash)")
        assert "#/pools" in addresses and not {"#/tokens", "#/audit", "#/variables", "#/connections"} & set(addresses)
        more = ["#/runs?dag=gate", "#/assets?view=list", "#/dags/gate/runs/r/tasks/opened?view=gantt"]
        for address in addresses + more:
            await page.evaluate("address => location.hash = address", address)
            await expect(page.locator("main")).to_have_attribute("data-address", address)
            assert await page.locator("main button:enabled:visible").all_inner_texts() == [], address
