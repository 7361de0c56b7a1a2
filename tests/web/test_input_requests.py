"""Answering by REST, on the command line and in the browser."""

import asyncio
import json
import shlex
import sys

import httpx
import pytest
from click.testing import CliRunner
from playwright.async_api import expect
from support.dag_files import write
from support.insides import config_of
from support.sensing import ended
from support.serving import TOKEN, api_client, listening

from aioflow import DAG, Engine, Param
from aioflow.cli.main import main
from aioflow.operators import HITLOperator
from aioflow.web import create_app

MARKUP = "<img src=x onerror=window.ran=1> **Paint** \x1b[2J"
DETAIL = "/dags/d/dagRuns/r/taskInstances/ask/-1/hitlDetails"


@pytest.fixture
def links():
    return []


@pytest.fixture
async def engine(home, links):
    def notify(context):
        filled = {"options": ["red", "blue"], "params_input": {"code": "007"}}
        links.append(HITLOperator.generate_link_to_ui_from_context(context=context, **filled))

    with DAG("d") as dag:
        HITLOperator(
            task_id="ask",
            subject=MARKUP,
            body=f"""
                First line
                  {MARKUP}
            """,
            options=["red", "green", "blue"],
            multiple=True,
            params={"litres": Param(type="integer", minimum=1, multipleOf=2), "code": "", "gloss": False},
            assigned_users=[{"id": "1", "name": "Ada"}],
            notifiers=notify,
        )
    async with Engine([dag], home=home) as engine:
        yield engine


@pytest.fixture
async def run(engine):
    async with engine.events(state="awaiting_input") as asked:
        run = await engine.trigger("d", run_id="r")
        await anext(asked)
    return run


async def answer_of(run):
    assert await ended(run) == "success"
    answer = await run.xcom("ask")
    return answer["chosen_options"], answer["params_input"], answer["responded_by_user"]["name"]


async def test_rest_lists_checks_and_takes_one_answer(engine, run):
    good = {"chosen_options": ["red"], "params_input": {"litres": 2}, "user": "1"}
    async with api_client(engine) as api:
        listed = (await api.get("/dags/~/dagRuns/~/hitlDetails", params={"response_received": False})).json()
        [detail] = listed["hitl_details"]
        alone = (await api.get(DETAIL)).json()
        assert "&lt;img src=x onerror=window.ran=1&gt; <strong>Paint</strong>" in alone.pop("body_html")
        assert detail == alone
        assert (detail["subject"], detail["task_instance"]["state"]) == (MARKUP, "awaiting_input")
        for change, status in [
            ({"chosen_options": ["pink"]}, 400),
            ({"chosen_options": []}, 422),
            ({"params_input": {"litres": "2"}}, 400),
            ({"user": None}, 403),
            ({"request_number": 2}, 409),
            ({"request_created_at": "2020-01-01T00:00:00Z"}, 409),
            ({"request_created_at": detail["created_at"]}, 200),
            ({}, 409),
        ]:
            assert (await api.patch(DETAIL, json=good | change)).status_code == status, change
        assert (await api.patch(DETAIL.replace("-1", "4"), json=good)).status_code == 404
        assert (await api.get(DETAIL)).json()["response_received"]
    assert await answer_of(run) == (["red"], {"litres": 2, "code": "", "gloss": False}, "Ada")


async def test_a_user_whom_the_app_has_signed_in_cannot_answer_as_another(engine, run):
    app = create_app(engine, authenticate=lambda request: {"id": request.headers["x-user"], "name": "Someone"})
    answer = {"chosen_options": ["red"], "params_input": {"litres": 2}}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost/api/v2") as api:
        for signed_in, claim, status in [("2", {}, 403), ("2", {"user": "1"}, 403), ("1", {}, 200)]:
            assert (await api.patch(DETAIL, json=answer | claim, headers={"x-user": signed_in})).status_code == status
    assert (await answer_of(run))[2] == "Ada"


async def test_the_command_line_shows_and_answers(home, run):
    async def cli(*arguments, status=0):
        result = await asyncio.to_thread(CliRunner().invoke, main, [*arguments, "--home", str(home)], color=True)
        assert result.exit_code == status, (result.output, result.exception)
        assert "\x1b" not in result.output
        return result.output

    assert "**Paint**" in await cli("requests")
    assert "\n    First line\n      <img" in await cli("requests", "d", "latest")
    answer = ("answer", "d", "r", "ask", "red", "blue", "--param", "code=007", "--param", "gloss=true")
    assert "Say which of them answers" in await cli(*answer, "--param", "litres=2", status=2)
    assert "not of type 'integer'" in await cli(*answer, "--param", "litres=two", "--user", "1", status=2)
    assert '"red", "blue"' in await cli(*answer, "--param", "litres=2", "--user", "1")
    assert "already answered by 'Ada'" in await cli(*answer, status=2)
    assert await answer_of(run) == (["red", "blue"], {"litres": 2, "code": "007", "gloss": True}, "Ada")
    assert "no requests" in await cli("requests")
    assert json.loads(await cli("requests", "--all", "--json"))["requests"][0]["state"] == "answered"


async def test_a_single_run_prints_the_command_that_answers_it(tmp_path):
    text = "from aioflow import DAG\nfrom aioflow.operators import HITLEntryOperator\n"
    file = write(tmp_path / "d.py", f"{text}with DAG('d'):\n    HITLEntryOperator(task_id='ask', subject='Ready?')\n")
    command = (sys.executable, "-m", "aioflow", "run", file)
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE, cwd=tmp_path)
    try:
        async with asyncio.timeout(60):
            await process.stderr.readuntil(b"Answer with: aioflow ")
            arguments = shlex.split((await process.stderr.readline()).decode())
            await asyncio.to_thread(CliRunner().invoke, main, arguments)
            await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0


async def test_a_link_opens_the_form_filled_in_and_markup_stays_text(engine, run, links, browser_page):
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        await page.goto(f"{url}/?token={TOKEN}")
        await page.get_by_role("link", name="Requests", exact=True).click()
        await expect(page.get_by_role("table")).to_contain_text(MARKUP)
        await page.goto(url + links[0].removeprefix(config_of(engine).base_url))
        form = page.get_by_role("dialog")
        await expect(form.get_by_role("heading")).to_have_text(MARKUP)
        await expect(form.locator(".request-body strong")).to_have_text("Paint")
        await form.get_by_text("As written").click()
        assert await form.locator(".written").text_content() == f"First line\n  {MARKUP}"
        await form.get_by_label("red").uncheck()
        await form.get_by_label("litres").fill("3")
        await form.get_by_label("Answering as").select_option("Ada")
        await form.get_by_role("button", name="Send the answer").click()
        await expect(form.get_by_role("alert")).to_contain_text("not a multiple of 2")
        await form.get_by_label("litres").fill("4")
        await form.get_by_role("button", name="Send the answer").click()
        await expect(page.locator(".request")).to_contain_text("Ada chose blue")
        await expect(form).to_have_count(0)
        assert await page.evaluate("window.ran") is None
    assert await answer_of(run) == (["blue"], {"litres": 4, "code": "007", "gloss": False}, "Ada")
