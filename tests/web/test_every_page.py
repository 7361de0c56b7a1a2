"""Every page and task state, under random clicks and an accessibility check. New pages join through the navigation."""

import os
import random
from contextlib import AsyncExitStack

import pytest
from fastapi import FastAPI
from support.console import STATES, axe_source, engine_in_every_state, settle, tour, visit
from support.serving import TOKEN, listening

from aioflow import Engine, TaskState
from aioflow.web import create_app

pytestmark = pytest.mark.timeout(600)

SEED, CLICKS = map(int, os.environ.get("PAGE_CLICKS", "1 4").split())
TEXTS = ["", "one", "7", "-1", "é/%_?#", '{"a": 1}', "customer=acme", "<b>", "2020-01-02"]
# The choice is made in the page, so that no drawing can come between finding a control and using it.
USE_A_CONTROL = """([chance, text]) => {
    const within = ["dialog[open]", ".panel", "main"].map((part) => document.querySelector(part)).find(Boolean);
    const usable = [...within.querySelectorAll("a[href^='#'], summary, :is(button, input, select, textarea):enabled")];
    const control = usable[Math.floor(chance * usable.length)];
    if (!control?.matches("select, textarea, input:not([type=checkbox], [type=radio])")) return void control?.click();
    control.value = control.options?.[text.length % control.options.length]?.value ?? text;
    for (const name of ["input", "change"]) control.dispatchEvent(new Event(name, { bubbles: true }));
}"""
# Axe reads the page in several steps. A copy holds still for it, while the live page goes on changing unseen.
SERIOUS_FAULTS = """async () => {
    const live = document.getElementById("app"), copy = live.cloneNode(true);
    live.style.display = "none";
    live.after(copy);
    const options = { rules: { "duplicate-id-aria": { enabled: false } }, resultTypes: ["violations"] };
    const { violations } = await axe.run(document.querySelector("dialog") ?? copy, options);
    copy.remove();
    live.style.display = "";
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    return serious.map(({ id, nodes }) => `${id}: ${nodes[0].html.slice(0, 150)} ${nodes[0].failureSummary}`);
}"""
OFF_THE_SCREEN = """() => [...document.querySelectorAll("button, input, select, nav a, h1")]
    .filter((one) => one.checkVisibility() && !one.closest(".scrolls"))
    .filter((one) => one.getBoundingClientRect().left < 0 || one.getBoundingClientRect().right > innerWidth + 1)
    .map((one) => `off the screen: ${one.outerHTML.slice(0, 150)}`)"""


def test_the_tour_has_every_state_that_lasts():
    assert set(TaskState) - set(STATES.values()) == {"queued", "restarting"}


@pytest.mark.parametrize("store, role, prefix", [("sqlite", "leader", ""), ("postgres", "follower", "/ops/flows")])
async def test_random_clicks_break_nothing(tmp_path, request, store, role, prefix, browser_page):
    where = {"database": request.getfixturevalue("database")} if store == "postgres" else {}
    chance, host = random.Random(f"{SEED} {store}"), FastAPI()
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(engine_in_every_state(tmp_path, **where))
        if role == "follower":
            engine = await stack.enter_async_context(Engine(home=tmp_path, lead=False, **where))
        host.mount(prefix, create_app(engine, token=TOKEN))
        url = await stack.enter_async_context(listening(host))
        page = await stack.enter_async_context(browser_page())
        await page.goto(f"{url}{prefix}/?token={TOKEN}")

        def check(text):
            assert not [word for word in ("undefined", "NaN", "[object", "a fault in aioflow") if word in text], text

        tasks = {f"#/dags/states/runs/one/tasks/{task_id}": state for task_id, state in STATES.items()}
        for address, state in tasks.items():
            check(await visit(page, address))
            shown = await page.locator(".panel .badge").first.text_content()
            assert shown == (state or "no state").replace("_", " ")
        addresses = []
        async for address in tour(page):
            check(text := await settle(page))
            assert "There is nothing to show here" not in text, address
            addresses.append(address)
        for address in chance.sample([*addresses, *tasks], len(addresses) + len(tasks)):
            await visit(page, address)
            for _ in range(CLICKS):
                check(await settle(page, USE_A_CONTROL, [chance.random(), chance.choice(TEXTS)]))


@pytest.mark.parametrize("width, scheme", [(1366, "light"), (390, "dark")])
async def test_every_page_is_accessible_and_fits_the_screen(home, width, scheme, browser_page):
    axe, faults = axe_source(), {}
    async with (
        engine_in_every_state(home) as engine,
        listening(create_app(engine, token=TOKEN)) as url,
        browser_page() as page,
    ):
        await page.set_viewport_size({"width": width, "height": 800})
        await page.emulate_media(color_scheme=scheme)
        await page.goto(f"{url}/?token={TOKEN}")
        await settle(page)
        await page.evaluate(axe)

        async def check(name):
            faults[name] = await page.evaluate(OFF_THE_SCREEN) + await page.evaluate(SERIOUS_FAULTS)

        if width < 800:
            await page.get_by_role("button", name="Menu").click()
            await check("the menu")
            await page.get_by_role("link", name="Pools").click()
        async for address in tour(page):
            await check(address)
        await visit(page, "#/dags/states/runs/one/tasks/flaky")
        buttons = page.locator(".panel > .titled:not(.notice) button")
        assert len(set(await buttons.evaluate_all("all => all.map(one => one.offsetTop)"))) == 1
        for address, opener in ("#/dags/states", "Trigger"), ("#/connections", "Edit"), ("#/requests", "Answer"):
            await visit(page, address)
            await page.get_by_role("button", name=opener).click()
            await page.get_by_role("dialog").wait_for()
            await check(opener)
    assert not any(faults.values()), "\n".join(f"{name}: {fault}" for name in faults for fault in faults[name])
