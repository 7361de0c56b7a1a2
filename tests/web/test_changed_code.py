"""What the API, the commands and the pages show of held runs, and of runs whose code has changed since."""

import shutil
import sqlite3
from contextlib import asynccontextmanager, closing
from os import environ
from pathlib import Path

import pytest
from playwright.async_api import expect
from support.insides import set_limits
from support.serving import TOKEN, api_client, listening

from aioflow import Engine
from aioflow.store.read_only import ReadOnlyStore
from aioflow.web import create_app

SHOP = """
from aioflow import DAG, task
from aioflow.sensors import SignalSensor

with DAG("shop") as dag:

    @task(task_id="charge")
    async def pay(ti, params):
        ti.note = "by card"
        ti.log.info("asking the bank")
        if params.get("declined"):
            raise ValueError("declined")
        return 12

    @task
    async def ship():
        pass

    approved = SignalSensor(task_id="approved", signal="ok {{ run_id }}")
    pay() >> approved >> ship()
"""
RENAMED = SHOP.replace('"charge"', '"bill"')
DECLARED_RENAME = SHOP.replace('"charge"', '"bill", was="charge"')
STORES = Path(__file__).parents[1] / "stores"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "shop.py"


@pytest.fixture
def deploy(home, file):
    @asynccontextmanager
    async def deploy(code):
        file.write_text(code)
        async with Engine(file, home=home) as engine:
            await engine.unpause("shop")
            yield engine

    return deploy


async def park(engine, run_id):
    async with engine.events("shop", state="up_for_reschedule") as events:
        run = await engine.trigger("shop", run_id=run_id)
        await anext(events)
    return run


@pytest.fixture
async def renamed(deploy):
    """An engine with a run that failed under the old name, one that is held, and one of the new code."""
    async with deploy(SHOP) as engine:
        await (await engine.trigger("shop", {"declined": True}, "old")).wait()
        await park(engine, "parked")
    async with deploy(RENAMED) as engine:
        await park(engine, "new")
        await (await engine.get_run("shop", "parked")).clear(dry_run=True)
        await engine.unpause("shop")
        yield engine


async def test_old_and_held_runs_are_read_on_their_own_graph(renamed, cli):
    old, held = [await renamed.get_run("shop", run_id) for run_id in ("old", "parked")]
    for run in old, held:
        listed = [found.task for found in (await renamed.task_instances("shop", run.run_id)).items]
        assert listed == await run.tasks()
        assert [task.task_id for task in listed] == ["approved", "charge", "ship"]
        assert "asking the bank" in await run.log("charge")
    assert await held.xcom("charge") == 12
    assert await old.log("charge", try_number=2) == ""
    version = (await old.info()).version
    assert "charge" in (structure := await renamed.dag_structure("shop", version)).tasks_by_id
    assert "bill" in (latest := await renamed.dag_structure("shop", "unknown")).tasks_by_id
    assert "graph" not in {*structure, *latest}
    assert "charge" in await cli("graph", "shop", "old")
    async with api_client(renamed) as api:
        task = (await api.get("dags/shop/dagRuns/old/taskInstances/charge")).json()
        assert (task["state"], task["note"], task["pool"]) == ("failed", "by card", "default_pool")
        runs = (await api.get("dags/shop/grid")).json()["dag_runs"]
        assert {run["dag_run_id"]: run["absent"] for run in runs} == {"old": ["bill"], "parked": ["bill"], "new": []}


async def test_a_queued_run_is_shown_on_the_code_that_it_will_run(deploy, file, home):
    async with deploy(SHOP) as engine:
        await engine.pause("shop")
        await engine.trigger("shop", run_id="queued")
    file.write_text(RENAMED)
    async with Engine(file, home=home) as engine:
        run = await engine.get_run("shop", "queued")
        assert [task.task_id for task in await run.tasks()] == ["approved", "bill", "ship"]
        assert (await run.info()).state == "queued"


@pytest.mark.parametrize("face", ["api", "cli"])
async def test_held_runs_are_listed_with_the_reason_and_adopted(renamed, cli, face):
    async with api_client(renamed) as api:
        assert (await api.get("dags/shop")).json()["held_runs"] == 1
        [run] = (await api.get("dags/~/dagRuns?held=true")).json()["dag_runs"]
        assert run["dag_run_id"] == "parked" and "was='charge'" in run["held"]
        listed = await cli("runs", "--held")
        assert "drops 'charge'" in listed and "aioflow adopt shop" in listed and "1 of" not in listed
        assert "was='charge'" in await cli("runs", "shop", "parked")
        adopted = (await api.post("dags/shop/adopt")).json() if face == "api" else await cli("adopt", "shop", "--json")
        assert adopted == {"runs": 1}
        assert (await api.get("dags/shop")).json()["held_runs"] == 0
        assert (await api.get("dags/shop/dagRuns/parked/taskInstances/bill")).json()["passed_over"]
    assert "(passed over)" in await cli("tasks", "shop", "parked")
    assert "No run of shop is held" in await cli("adopt", "shop")
    assert await (await renamed.get_run("shop", "parked")).log("charge", try_number=2) == ""


async def test_the_pages_show_former_tasks_and_adopt_held_runs(renamed, browser_page):
    async with listening(create_app(renamed, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}#/dags")
        await page.get_by_role("link", name="1 held").click()
        await expect(page.locator("tbody tr")).to_contain_text(["drops 'charge'"])
        await page.get_by_role("link", name="Grid").click()
        await expect(page.locator(".held")).to_contain_text("1 run is held")
        await page.get_by_role("link", name="charge: failed").click()
        await expect(page.get_by_role("link", name="bill: ")).to_have_count(1)
        await expect(page.locator(".panel")).to_contain_text("Note: by card")
        await expect(page.get_by_role("log")).to_contain_text("asking the bank")
        await expect(page.locator(".panel")).to_contain_text("no longer has this task")
        await expect(page.get_by_role("button", name="Clear", exact=True)).to_be_disabled()
        await page.goto(f"{url}/#/dags/shop/runs/parked?view=graph")
        await expect(page.locator(".node b")).to_have_text(["charge", "approved", "ship"])
        await expect(page.locator(".held")).to_contain_text("This run is held")
        await page.get_by_role("button", name="Adopt").click()
        assert (await renamed.get_dag("shop")).held_runs == 1
        await page.get_by_role("dialog").get_by_role("button", name="Adopt").click()
        await expect(page.locator(".held")).to_have_count(0)
        await page.get_by_role("link", name="bill: skipped").click()
        await expect(page.locator(".panel")).to_contain_text("Passed over")
        await expect(page.get_by_role("button", name="Clear", exact=True)).to_be_enabled()
        await expect(page.locator(".toolbar")).to_contain_text("Former tasks of this run: charge")


async def test_check_counts_what_a_deploy_then_holds(deploy, cli, home, file, tmp_path, monkeypatch):
    set_limits(monkeypatch, forecast_runs=2)
    new, store = tmp_path / "new.py", environ.get("AIOFLOW_DATABASE", str(home))
    queries, rows = [], ReadOnlyStore.__init__

    def watched(self, stream, *rest):
        rows(self, lambda sql, parameters: queries.append(sql) or stream(sql, parameters), *rest)

    monkeypatch.setattr(ReadOnlyStore, "__init__", watched)
    async with deploy(SHOP) as engine:
        for run_id in "abcd":
            run = await park(engine, run_id)
        await run.cancel()
        await engine.set_variable("name", "bill")
        for harmless in SHOP, DECLARED_RENAME, SHOP + "    approved >> ship.override(task_id='thank')()\n":
            new.write_text(harmless)
            assert (await cli("check", str(new), "--against", store, "--json"))["held"] == []
        assert queries and not any("FROM tasks" in sql for sql in queries)
        new.write_text("from aioflow import Variable\n" + SHOP.replace('"charge"', 'Variable.get("name")'))
        [hold] = (await cli("check", str(new), "--against", store, "--json", status=1))["held"]
        assert "3 runs would be held" in await cli("check", str(new), "--against", store, status=1)
    async with deploy(RENAMED) as engine:
        for run_id in "abc":
            await (await engine.get_run("shop", run_id)).clear(dry_run=True)
        await engine.unpause("shop")
        reasons = [run.held for run in (await engine.runs(held=True)).items]
        assert reasons == [hold["reason"]] * hold["runs"] == [hold["reason"]] * 3
        new.write_text(SHOP)
        assert (await cli("check", str(new), "--against", store, "--json"))["held"] == []


async def test_check_sees_the_second_half_of_a_rename_and_a_dag_that_is_gone(deploy, cli, home, file):
    store = environ.get("AIOFLOW_DATABASE", str(home))
    async with deploy(SHOP) as engine:
        await park(engine, "a")
    async with deploy(SHOP.replace("pay() >> ", "")) as engine:
        await (await engine.get_run("shop", "a")).clear(dry_run=True)
    file.write_text(RENAMED)
    [hold] = (await cli("check", str(file), "--against", store, "--json", status=1))["held"]
    assert "was='charge'" in hold["reason"]
    file.write_text(SHOP.replace('"shop"', '"store"'))
    assert "DAG 'shop' has 1 live run and is not in this code" in await cli("check", str(file), "--against", store)


@pytest.mark.sqlite
@pytest.mark.parametrize("schema", [1, 2])
async def test_check_leaves_an_earlier_store_as_it_is_and_needs_no_key(cli, home, file, schema):
    shutil.copytree(STORES / f"schema-{schema}", home)
    database = home / "aioflow.db"
    before = database.read_bytes()
    file.write_text(RENAMED.replace('"shop"', '"order"'))
    for store in str(home), f"sqlite:///{database}":
        held = (await cli("check", str(file), "--against", store, "--json", status=1))["held"]
        assert sum(hold["runs"] for hold in held) == 2
    assert database.read_bytes() == before
    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("PRAGMA user_version").fetchall() == [(schema,)]


@pytest.mark.sqlite
async def test_check_refuses_what_is_not_a_store(cli, file, tmp_path):
    file.write_text(SHOP)
    assert "served engine" in await cli("check", str(file), "--against", "https://flows.invalid", status=2)
    assert "no store at" in await cli("check", str(file), "--against", str(tmp_path / "typo"), status=2)
    assert "is empty" in await cli("check", str(file), "--against", "", status=2)
    assert not (tmp_path / "typo").exists()


async def test_held_runs_are_scanned_in_slices(renamed, monkeypatch):
    set_limits(monkeypatch, scan_slice=1)
    for dag_id in None, (await renamed.runs(held=True)).items[0].dag_id:
        pages = [await renamed.runs(dag_id, held=True, order="-key", scan="start")]
        while pages[-1].next_scan:
            pages.append(await renamed.runs(dag_id, held=True, order="-key", scan=pages[-1].next_scan))
        whole = await renamed.runs(dag_id, held=True, order="-key")
        assert [run for page in pages for run in page.items] == whole.items
