"""What the pages show is what happened, and what a form shows is what it sends."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.responses import HTMLResponse, RedirectResponse
from playwright.async_api import expect
from support.console import hurry, visit
from support.insides import set_limits
from support.serving import TOKEN, api_client, listening

from aioflow import DAG, Engine, Param, TaskGroup, task
from aioflow.operators import EmptyOperator, HITLOperator
from aioflow.secrets.masking import register
from aioflow.web import create_app

BROKEN_LATER = "from aioflow import DAG\nDAG('shop')\n"


async def test_earlier_tries_count_and_the_wait_for_a_clear_does_not(home, clock, browser_page):
    @task(retries=2, retry_delay=timedelta(minutes=10))
    async def flaky(ti):
        assert ti.try_number >= 3

    with DAG("d") as dag:
        flaky()
    async with Engine([dag], home=home, clock=clock) as engine, api_client(engine) as api:

        async def cell():
            return (await api.get("dags/d/grid")).json()["dag_runs"][0]["cells"]["flaky"]

        run = await engine.trigger("d", run_id="r")
        await clock.advance(timedelta(days=1))
        state, tries, _, _, _, earlier, seconds = await cell()
        assert (state, tries, len(earlier), round(seconds)) == ("success", 3, 2, 1200)
        async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
            await page.goto(f"{url}/?token={TOKEN}#/dags/d?view=gantt")
            await expect(page.locator(".bar.earlier")).to_have_count(2)
            await expect(page.locator(".outcome")).to_contain_text("20m")
            await visit(page, "#/dags/d?view=duration")
            await expect(page.get_by_role("table")).to_contain_text("20m")
        await run.clear()
        await clock.advance(1)
        *_, earlier, seconds = await cell()
        assert (len(earlier), round(seconds)) == (3, 0)


@pytest.mark.parametrize("scan_slice", [5, 5000])
async def test_the_last_start_may_be_of_an_old_date(home, monkeypatch, scan_slice):
    set_limits(monkeypatch, scan_slice=scan_slice)
    with DAG("yearly", schedule="@yearly", start_date=datetime(2000, 1, 1), end_date=datetime(2005, 1, 1)) as yearly:
        EmptyOperator(task_id="only")
    with DAG("other") as other:
        EmptyOperator(task_id="only")
    async with Engine([yearly, other], home=home) as engine:
        await (await engine.trigger("yearly")).wait()
        await (await engine.backfill("yearly", "2000-01-01", "2002-01-01")).wait()
        await (await engine.trigger("other")).wait()
        await (await engine.trigger("other", logical_date="2001-01-01")).wait()
        for dag in (await engine.dags()).items:
            assert dag.last_started_at == max(run.started_at for run in (await engine.runs(dag.dag_id)).items)


async def test_the_list_of_dags_goes_by_starts_and_by_every_running_run(api, engine, parked):
    await parked("waiting")
    done = await engine.trigger("approval", run_id="done", logical_date="2999-01-01")
    await done.cancel()
    old = await engine.trigger("orders", logical_date="2001-01-01")
    await old.wait()
    assert [dag["dag_id"] for dag in (await api.get("dags?has_running_runs=true")).json()["dags"]] == ["approval"]
    assert (await api.get("dags?has_running_runs=false")).json()["total_entries"] == 2
    assert (await api.get("dags/orders")).json()["last_run_start_date"] == (await old.info()).started_at.isoformat()
    behind = await parked("behind")
    shown = datetime.fromisoformat((await api.get("dags/approval")).json()["last_run_start_date"])
    assert abs(shown - (await behind.info()).started_at).total_seconds() <= 1


async def test_a_broken_dag_has_its_error(home, tmp_path):
    (folder := tmp_path / "dags").mkdir()
    for text in BROKEN_LATER, f"{BROKEN_LATER}raise ValueError('a typo')\n":
        (folder / "shop.py").write_text(text)
        async with Engine(folder, home=home) as engine, api_client(engine) as api:
            errors = (await api.get("dags/shop/details")).json()["import_errors"]
            assert [("a typo" in error["stack_trace"], error["line"]) for error in errors] == [(True, 3)] * (
                "raise" in text
            )


def wide(more):
    @task
    async def gate(params):
        assert not params.get("shut")

    with DAG("wide") as dag:
        first = gate()
        with TaskGroup("many"):
            for number in range(41 + more):
                first >> EmptyOperator(task_id=f"t{number}", task_display_name=f"Load table {number}")
        task(lambda number: number, task_id="each").expand(number=list(range(3)))
    return dag


async def test_old_runs_groups_and_tasks_are_found_and_shown_as_they_were(home, browser_page):
    async with Engine([wide(0)], home=home) as engine:
        await (await engine.trigger("wide", {"shut": True}, "old", "2020-01-01")).wait()
        for run in await engine.trigger_many("wide", [None] * 26):
            await run.wait()
    async with (
        Engine([wide(1)], home=home) as engine,
        listening(create_app(engine, token=TOKEN)) as url,
        browser_page() as page,
    ):
        await page.goto(f"{url}/?token={TOKEN}#/dags/wide")
        await expect(page.get_by_role("link", name="many: 41 success")).to_have_count(25)
        await expect(page.locator(".cell.s-running")).to_have_count(0)
        await visit(page, "#/dags/wide/runs/old")
        await expect(page.locator("thead .chosen").get_by_role("link", name="old: failed")).to_be_visible()
        await page.get_by_label("Find a task").fill("table 40")
        await expect(page.locator("tbody th")).to_have_text(["many", "Load table 40"])
        await page.get_by_role("link", name="many.t40: upstream failed").click()
        await expect(page.locator(".panel")).to_contain_text("on its upstream 'gate' (failed)")
        await visit(page, "#/dags/wide/runs/old?view=graph")
        await expect(page.locator(".node.folded")).to_contain_text("41 of 41 upstream failed")
        await page.get_by_label("Find a task").fill("table 39")
        await expect(page.locator(".node[data-found]")).to_be_in_viewport()
        await visit(page, f"#/dags/wide/runs/{run.run_id}/tasks/each?from=50")
        await page.locator(".panel").get_by_role("link", name="Success").click()
        await expect(page.locator(".panel tbody tr")).to_have_count(3)


async def test_forms_send_what_they_show_and_mark_what_is_wrong(home, browser_page):
    register("pw-9034-tern")
    params = {
        "batch": Param(2**63 + 1, type="integer", minimum=1, title="Batch number"),
        "dry_run": True,
        "rush": Param(None, type=["null", "boolean"]),
        "ratio": 1.0,
        "limits": {"most": 2**60 + 1},
        "url": "db://me:pw-9034-tern@h",
        **{f"filler_{number}": "" for number in range(12)},
    }
    with DAG("d", params=params) as dag:
        HITLOperator(task_id="ask", subject="How many?", options=["OK"], params={"litres": 2})
    dates = {"start_date": datetime(2020, 1, 1, tzinfo=UTC), "catchup": True, "is_paused_upon_creation": True}
    async with (
        Engine([dag, DAG("daily", schedule="@daily", **dates)], home=home) as engine,
        listening(create_app(engine, token=TOKEN)) as url,
        browser_page() as page,
    ):
        form = page.get_by_role("dialog")
        await page.clock.set_system_time(datetime(2021, 1, 1, tzinfo=UTC))
        await page.goto(f"{url}/?token={TOKEN}#/dags/d")
        await page.get_by_role("button", name="Trigger").dblclick()
        await form.get_by_label("rush").select_option("false")
        await form.get_by_label("Batch number").fill("0")
        await form.get_by_role("button", name="Trigger").click()
        await expect(form.get_by_role("alert")).to_contain_text("Batch number: ")
        await expect(form.get_by_role("alert")).to_be_in_viewport()
        await expect(form.locator("[aria-invalid=true]")).to_be_focused()
        await form.get_by_label("Batch number").fill(str(2**63 + 3))
        await form.get_by_role("button", name="Trigger").click()
        await expect(page.locator(".run-bar")).to_be_visible()
        [run] = (await engine.runs("d")).items
        sent = {name: value for name, value in params.items() if name != "url"} | {
            "batch": 2**63 + 3,
            "rush": False,
        }
        assert repr(sorted(run.conf.items())) == repr(sorted(sent.items()))

        await visit(page, "#/requests?show=all")
        await page.get_by_role("button", name="Answer").click()
        await form.get_by_label("litres").fill("41")
        await form.get_by_role("button", name="Send the answer").click()
        await expect(page.locator(".given")).to_contain_text("litres41")

        await visit(page, "#/dags/daily")
        await page.get_by_role("switch").click()
        await form.get_by_label("Skip them").check()
        await form.get_by_role("button", name="Unpause").click()
        await expect(page.get_by_role("switch")).to_be_checked()
        assert (await engine.unpause("daily", dry_run=True)).runs == (await engine.runs("daily")).total == 0


async def test_an_ended_session_and_a_hung_server_do_not_say_live(engine, monkeypatch, browser_page):
    set_limits(monkeypatch, longest_poll=0.1)
    verdict, answers = True, asyncio.Event()
    answers.set()

    async def authenticate(request):
        await answers.wait()
        return verdict

    async with listening(create_app(engine, authenticate=authenticate)) as url, browser_page() as page:
        status, form = page.locator(".live"), page.get_by_role("dialog")
        await hurry(page)
        await page.goto(f"{url}/#/variables")
        await page.get_by_role("button", name="Add a variable").click()
        await form.get_by_label("Key").fill("colour")
        for refusal in RedirectResponse("/login", 303), HTMLResponse("Sign in"):
            verdict = refusal
            await expect(status).to_have_text("Offline")
            async with page.expect_response(lambda reply: reply.request.method == "POST"):
                await form.get_by_role("button", name="Save").click()
            await expect(form.get_by_role("alert")).to_contain_text("nothing was changed")
            verdict = True
            await expect(status).to_have_text("Live")
        answers.clear()
        await expect(status).to_have_text("No answer")
        answers.set()
        await expect(status).to_have_text("Live")
        await form.get_by_role("button", name="Save").click()
        await expect(page.get_by_role("button", name="Edit colour")).to_be_visible()


async def test_a_live_log_holds_still_while_it_is_read(home, browser_page):
    lines = asyncio.Queue()

    @task
    async def talk(ti):
        while text := await lines.get():
            ti.log.info("\n".join([text] * 3000))

    with DAG("d") as dag:
        talk()
    async with Engine([dag], home=home, grace=0) as engine, listening(create_app(engine, token=TOKEN)) as url:
        run = await engine.trigger("d", run_id="r")
        async with browser_page() as page:
            log, follow = page.get_by_role("log"), page.get_by_role("button", name="Follow the log")
            lines.put_nowait("first")
            await page.goto(f"{url}/?token={TOKEN}#/dags/d/runs/r/tasks/talk")
            await expect(log).to_contain_text("first")
            await log.evaluate("box => box.scrollTo(0, 100)")
            await expect(follow).to_be_visible()
            for text in "second", "third", "":
                lines.put_nowait(text)
            await run.wait()
            await expect(page.locator(".panel .badge")).to_have_text("success")
            assert await log.evaluate("box => [box.scrollTop, box.textContent.includes('second')]") == [100, False]
            await follow.click()
            await expect(log.locator("div").last).to_have_text("third")
