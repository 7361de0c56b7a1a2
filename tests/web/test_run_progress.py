"""The pages show a run's labels, steps, child runs, messages, updates and undos."""

from playwright.async_api import expect
from support.serving import TOKEN, listening

from aioflow import DAG, Engine, publish, receive, run_dag, task
from aioflow.operators import EmptyOperator
from aioflow.web import create_app


async def test_a_run_is_followed_answered_and_repaired_step_by_step(home, browser_page):
    @task
    async def refund(payment):
        pass

    @task(undo=refund)
    async def charge():
        return "payment-7"

    @task
    async def ask(ti):
        ti.log.info("asking, try %d", ti.try_number)

    @task
    async def agent():
        await ask()
        await publish({"order": 2**60 + 1})
        await run_dag("child")
        assert await receive("answer") == "yes"

    with DAG("d") as dag:
        charge() >> agent()
    with DAG("child") as child:
        EmptyOperator(task_id="only")
    async with (
        Engine([dag, child], home=home) as engine,
        listening(create_app(engine, token=TOKEN)) as url,
        browser_page() as page,
    ):
        run = await engine.trigger("d", run_id="r", labels={"customer": "acme"})
        form, panel, view = page.get_by_role("dialog"), page.locator(".panel"), page.locator(".view")
        await page.goto(f"{url}/?token={TOKEN}#/dags/d?view=progress")
        await expect(page.locator(".run-bar")).to_contain_text("customer=acme")
        await expect(view).to_contain_text(f'{{"order":{2**60 + 1}}}')
        await expect(view.locator(".child")).to_contain_text("child")
        await page.get_by_role("button", name="Post a message").click()
        await form.get_by_label("Name").first.fill("answer")
        await form.get_by_label("Payload").fill('"no"')
        await form.get_by_role("button", name="Post").click()
        assert await run.wait() == "failed"
        await expect(view.get_by_role("row", name='answer "no"')).to_contain_text("agent")

        await page.goto(f"{url}/#/dags/d/runs/r/tasks/charge")
        await expect(panel).to_contain_text("Its work has been undone")
        await panel.get_by_role("link", name="Its undo").click()
        await expect(panel).to_contain_text("The undo of charge")

        await page.goto(f"{url}/#/dags/d/runs/r/tasks/agent")
        await panel.get_by_role("link", name="Steps").click()
        await panel.get_by_role("link", name="agent:ask.1").click()
        await expect(page.get_by_role("log")).to_contain_text("asking, try 1")
        await panel.get_by_role("button", name="Mark").click()
        await expect(form).to_contain_text("This marks")
        await page.keyboard.press("Escape")
        await panel.get_by_role("button", name="Clear").click()
        await form.get_by_role("button", name="Clear").click()
        await expect(page.get_by_role("log")).to_contain_text("asking, try 2")
