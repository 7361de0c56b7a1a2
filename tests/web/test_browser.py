"""The pages, in Chromium."""

import re

from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from playwright.async_api import expect
from support.insides import config_of, set_limits
from support.serving import TOKEN, listening, serve_process

from aioflow import DAG, Engine, task
from aioflow.web import create_app

FIRST_DAG = """
from datetime import datetime
from airflow import DAG
from airflow.operators.bash import BashOperator

with DAG("scores", start_date=datetime(2020, 1, 1), schedule_interval=None, default_view="graph") as dag:
    fetch = BashOperator(task_id="fetch", bash_command="echo begun; until [ -e GATE ]; do sleep 0.05; done; echo 161/4")
    fetch >> BashOperator(task_id="report", bash_command="echo reported")
"""
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


async def test_a_newcomer_opens_the_link_unpauses_triggers_watches_and_reads_the_log(home, tmp_path, browser_page):
    folder, gate = tmp_path / "dags", tmp_path / "gate"
    folder.mkdir()
    (folder / "scores.py").write_text(FIRST_DAG.replace("GATE", str(gate)))
    (folder / "typo.py").write_text("from airflow import DAG\n\nDAG('typo', schedule='0 12 ***')\n")
    with serve_process(folder, home) as (_, address):
        async with browser_page() as page:
            await page.goto(address)
            await expect(page.locator(".concern")).to_contain_text("typo.py does not load")
            await link(page, "DAGs").click()
            await expect(page.locator(".load-error")).to_contain_text("typo.py:3")
            assert "token" not in page.url
            await expect(page.get_by_role("switch")).not_to_be_checked()
            await page.get_by_role("switch").click()
            await expect(page.get_by_role("switch")).to_be_checked()

            await link(page, "scores").click()
            await button(page, "Trigger").click()
            await button(page.get_by_role("dialog"), "Trigger").click()
            await page.get_by_role("link", name="fetch: running").click()
            await expect(page.get_by_role("log")).to_contain_text("begun")
            await expect(page.get_by_role("link", name="report: no state")).to_be_visible()
            gate.touch()
            await expect(page.locator(".node.s-success")).to_have_count(2)
            await expect(page.get_by_role("log")).to_contain_text(re.compile(r"\d\d 161/4"))
            await link(page, "Code").click()
            await expect(page.locator(".source")).to_contain_text('task_id="report"')


async def test_a_failure_is_found_and_repaired_with_the_keyboard_alone(engine, finished, browser_page):
    run = await finished("one", broken=True)
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:

        async def tab_to(target):
            await expect(target).to_be_enabled()
            for _ in range(60):
                await page.keyboard.press("Tab")
                if await target.evaluate("element => element === document.activeElement"):
                    return
            raise AssertionError(f"The keyboard does not reach {target}")

        async def choose(target):
            await tab_to(target)
            await page.keyboard.press("Enter")

        await page.goto(f"{url}/#/dags/orders")
        await page.get_by_label("Access token").press_sequentially(TOKEN + "\n")
        await tab_to(link(page, "extract"))
        await page.keyboard.press("ArrowRight")
        await page.keyboard.press("Enter")
        panel, dialog = page.get_by_role("complementary"), page.get_by_role("dialog")
        await expect(panel.get_by_role("log")).to_contain_text("ValueError: the shop is shut")

        await choose(button(panel, "Clear"))
        await expect(dialog.get_by_role("listitem")).to_contain_text(["extract", "transform.double", "total"])
        assert await run.wait() == "failed"
        await choose(button(dialog, "Clear"))
        await expect(page.locator(".run-bar .badge")).to_have_text("success")
        await expect(link(panel, "Try 2")).to_have_attribute("aria-current", "true")
        await expect(panel.get_by_role("log")).not_to_contain_text("shut")
        await choose(link(panel, "Try 1"))
        await expect(panel.get_by_role("log")).to_contain_text("the shop is shut")

        await choose(button(panel, "Mark"))
        await expect(dialog).to_contain_text("This marks 1 task instance")
        await choose(button(dialog, "Mark"))
        await expect(panel.locator(".badge")).to_have_text("failed")
        await page.keyboard.press("Escape")
        await expect(panel).to_have_count(0)


async def test_every_view_works_under_a_prefix_and_the_hosts_login(engine, parked, browser_page):
    host = FastAPI()
    host.mount("/ops/flows", create_app(engine, authenticate=lambda request: request.cookies.get("user") == "ada"))
    host.get("/login")(lambda: RedirectResponse("/ops/flows", headers={"set-cookie": "user=ada"}))
    waiting = await parked("one")
    async with listening(host) as url, browser_page() as page:
        dialog = page.get_by_role("dialog")
        assert (await page.goto(f"{url}/ops/flows/")).status == 401
        await page.goto(f"{url}/login")
        await link(page, "DAGs").click()
        await page.get_by_role("searchbox", name="Search DAGs").fill("ETL")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await button(page, "Trigger orders").click()
        await dialog.get_by_label("count").fill("4")
        await dialog.get_by_text("Run options").click()
        await dialog.get_by_label("Run id").fill("a/b")
        await dialog.get_by_label("More conf").fill("{id: 1}")
        await button(dialog, "Trigger").click()
        await expect(dialog.get_by_role("alert")).to_contain_text("not JSON")
        await dialog.get_by_label("More conf").fill('{"id": 12345678901234567891}')
        await button(dialog, "Trigger").click()
        await expect(page.locator(".run-bar .badge")).to_have_text("success")
        assert (await (await engine.get_run("orders", "a/b")).info()).conf == {
            "count": 4,
            "broken": False,
            "id": 12345678901234567891,
        }

        views = {
            "Gantt": ".track .bar",
            "Duration": ".chart .point",
            "Landing times": ".chart .point",
            "Details": ".task-doc strong",
            "Graph": ".group",
        }
        for name, drawn in views.items():
            await link(page, name).click()
            await expect(link(page, name)).to_have_attribute("aria-current", "page")
            await expect(page.locator(drawn).first).to_be_visible()
        await page.get_by_role("link", name="transform.double: 4 success").click()
        await link(page, "[3]").click()
        await link(page, "XCom").click()
        await expect(page.locator(".value")).to_have_text("6")
        await button(page, "transform").click()
        await expect(page.locator(".node.folded")).to_contain_text("4 of 4 done")

        await link(page, "Waits").click()
        await button(page, "Approve").click()
        await dialog.get_by_label("Payload").fill('{"by": "ada"}')
        await button(dialog, "Send the signal").click()
        await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        assert await waiting.xcom("approved") == {"by": "ada"}

        await link(page, "Connections").click()
        await button(page, "Add a connection").click()
        for label, text in {"Id": "db", "Type": "postgres", "Password": "pw-7002-ibex"}.items():
            await dialog.get_by_label(label).first.fill(text)
        await button(dialog, "Save").click()
        await button(page, "Edit db").click()
        await expect(dialog.get_by_label("Password")).to_have_value("")
        await dialog.get_by_label("Password").press("Backspace")
        await dialog.get_by_label("Port").fill("5432")
        await button(dialog, "Save").click()
        await expect(dialog).to_have_count(0)
        assert [(found.port, found.password) for found in await engine.connections()] == [(5432, "pw-7002-ibex")]

        await link(page, "DAGs").click()
        await page.get_by_role("switch", name="daily").click()
        await expect(dialog).to_contain_text("runs that are due")
        await dialog.get_by_label("Skip them").check()
        await button(dialog, "Unpause").click()
        await expect(page.get_by_role("switch", name="daily")).to_be_checked()
        assert (await engine.runs("daily")).total == 0


async def test_log_url_opens_the_panel_and_users_text_stays_text(home, browser_page):
    doc = f"**bold** {MARKUP} [bad](javascript:window.ran=1) [good](https://example.test) ![x](https://example.test/x)"
    with DAG("text", doc_md=doc, description=MARKUP, tags=[MARKUP]) as dag:

        @task
        async def speak(ti):
            ti.log.info(MARKUP)
            ti.xcom_push(MARKUP, MARKUP)
            ti.xcom_push("url", ti.log_url)
            raise ValueError(MARKUP)

        speak()
    engine = Engine([dag], home=home)
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        config_of(engine).base_url = url
        async with engine:
            run = await engine.trigger("text", {"x": MARKUP}, run_id=MARKUP)
            await run.wait()
            await page.goto(f"{url}/?token={TOKEN}#/dags")
            await expect(link(page, MARKUP)).to_be_visible()
            await page.goto(await run.xcom("speak", "url"))
            await expect(page.get_by_role("log")).to_contain_text(MARKUP)
            await link(page, "XCom").click()
            await expect(page.locator(".panel h3").first).to_have_text(MARKUP)
            await link(page, "Details").click()
            await expect(page.locator(".prose strong")).to_have_text("bold")
            await expect(page.locator(".prose")).to_contain_text(MARKUP)
            assert await page.locator(".prose a").evaluate_all("all => all.map(a => a.protocol)") == ["https:"] * 2
            assert await page.locator("main img, main script").count() == 0
            assert await page.evaluate("window.ran") is None
        await expect(page.get_by_role("alert")).to_contain_text("Trying again")
        async with engine:
            await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_page_rests_by_what_it_read_and_hardly_by_how_long_it_waited(engine, browser_page):
    # Each figure is the rest that one more reading adds, once what is waived has been used up.
    rests = """async () => {
        const pace = await import("./static/pace.js?alone");
        performance.now = () => 1000;
        return [[10, 0], [60, 0], [10, 30000], [10, 5e6]].map(([taken, instances]) => {
            pace.forgive();
            const before = pace.restAfter(100);
            pace.noteReply("{}");
            pace.noteGrid({ dag_runs: [{ cells: { task: ["mapped", 1, 0, 0, { success: instances }] } }] });
            return Math.round(pace.restAfter(taken) - before);
        });
    }"""
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        small, behind_a_busy_engine, mapped, huge = await page.evaluate(rests)
    assert small <= behind_a_busy_engine < 200 < mapped < 400 < huge <= 5000


async def test_a_task_that_has_not_started_opens_and_no_fault_in_drawing_stops_the_page(
    engine, parked, monkeypatch, browser_page
):
    set_limits(monkeypatch, longest_poll=0.2)
    run = await parked("one")
    unstarted = (await run.tasks())[-1]
    assert unstarted.state is None
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page(planted="planted") as page:
        await page.goto(f"{url}/?token={TOKEN}")
        await page.goto(f"{url}/#/dags/approval/runs/one/tasks/{unstarted.task_id}")
        await expect(page.locator(".panel")).to_contain_text("The task has not started")

        # Faults while the page is described, while the document is patched, and after that.
        for method in "Date.prototype.toISOString", "Element.prototype.setAttribute", "Element.prototype.querySelector":
            fault = f"""() => {{
                const real = {method};
                window.mend = () => ({method} = real);
                {method} = function (...given) {{
                    if (this instanceof Date || this.matches(".scrolls, aside")) throw new Error("planted");
                    return real.apply(this, given);
                }};
            }}"""
            await link(page, "Pools").click()
            await expect(page.locator(".panel")).to_have_count(0)
            await page.evaluate(fault)
            await page.go_back()
            await expect(page.get_by_role("alert")).to_contain_text("planted")
            await page.evaluate("() => void mend()")
            await expect(page.locator(".panel")).to_be_visible()
            await expect(page.get_by_role("alert")).to_have_count(0)
        await run.send("approved")
        await expect(page.locator(".panel .badge")).to_have_text("success")
