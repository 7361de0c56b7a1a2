"""Every list's search and filters, and the actions on all that match."""

import sqlite3
from contextlib import closing

import pytest
from playwright.async_api import expect
from support.insides import set_limits
from support.serving import TOKEN, browser_page, listening
from support.waiting import until

from aioflow import DAG, Engine
from aioflow.exceptions import InvalidRequest
from aioflow.operators import ApprovalOperator
from aioflow.sensors import SignalSensor
from aioflow.store.queries.searches import by_number
from aioflow.web import create_app

IDS = [f"order-{number}" for number in range(100, 112)] + ["Été_50%"]
REQUESTS = "dags/~/dagRuns/~/hitlDetails"


@pytest.fixture
async def engine(home):
    with DAG("shop") as shop:
        SignalSensor(task_id="paid", signal="pay {{ run_id }}")
    with DAG("desk") as desk:
        ApprovalOperator(task_id="sign", subject="Refund the café {{ run_id }}?")
    async with Engine([shop, desk], home=home) as engine:
        for number, run_id in enumerate(IDS):
            await engine.trigger("shop", None, run_id, f"2020-01-{number + 1:02}", labels={"odd": str(number % 2)})
        await engine.trigger("desk", run_id="case-7", labels={"odd": "1"})

        async def all_wait():
            return await engine.wait_counts() == {"signal": len(IDS), "input": 1}

        await until(all_wait)
        yield engine


async def listed(api, path, **query):
    page = (await api.get(path, params=query)).raise_for_status().json()
    rows = next(iter(page.values()))
    found = [row.get("run_id") or row.get("task_instance", row)["dag_run_id"] for row in rows]
    assert page["total_entries"] == len(found)
    return sorted(found)


async def test_each_list_is_searched_and_filtered(api):
    lists = [("dags/~/dagRuns/~/taskInstances", {}), ("waits", {}), ("dags/~/dagRuns", {})]
    for path, how in [*lists, *((path, {"quick": True}) for path, _ in lists[1:])]:
        assert await listed(api, path, search="ORDER 11", **how) == ["order-110", "order-111"], path
        assert await listed(api, path, search="été_50%", **how) == ["Été_50%"]
        assert await listed(api, path, search="order_1", **how) == []
        assert await listed(api, path, label="odd=1", search="-11", **how) == ["order-111"]
        assert await listed(api, path, label="odd=2", **how) == []
    assert await listed(api, "dags/shop/dagRuns/order-100/taskInstances", search="PAI") == ["order-100"]
    assert await listed(api, "dags/shop/dagRuns/order-100/taskInstances", search="sign") == []
    for how in {}, {"quick": True}:
        assert await listed(api, "waits", search="pay 105", kind="signal", dag_id="shop", **how) == ["order-105"]
        assert await listed(api, "waits", kind="input", since_gte="2020-01-01T00:00Z", **how) == ["case-7"]
        assert await listed(api, "waits", since_lt="2020-01-01T00:00Z", **how) == []
        kinds = (await api.get("waits", params={"label": "odd=1", "kind": "input", **how})).json()["kinds"]
        assert kinds == {"signal": 6, "input": 1}
    assert await listed(api, REQUESTS, search="refund café", label="odd=1", created_at_gte="2020-01-01") == ["case-7"]
    for nothing in {"search": "subject"}, {"label": "odd=0"}, {"created_at_lt": "2020-01-01T00:00Z"}:
        assert await listed(api, REQUESTS, **nothing) == []


async def test_a_quick_search_goes_by_indexes_past_its_window_and_says_so(api, monkeypatch):
    set_limits(monkeypatch, search_window=3)
    for path in "waits", "dags/~/dagRuns", "dags/shop/dagRuns":

        async def search(words, path=path, **how):
            page = (await api.get(path, params={"search": words, "limit": 2, **how})).json()
            return page["total_entries"], page.get("searched_in_part", False)

        for words in "105", "order-105", "Order-106":
            assert await search(words, quick=True) == (1, True), (path, words)
        assert await search("05", quick=True) == (0, True)
        assert await search("05") == (1, False)
    assert await listed(api, "waits", search="7", dag_id="desk", quick=True) == ["case-7"]
    assert await listed(api, "dags/~/dagRuns", state="running", quick=True) == sorted([*IDS, "case-7"])
    paged = [
        (await api.get("waits", params={"quick": True, "limit": 2, "offset": at})).json() for at in range(0, 14, 2)
    ]
    assert [wait["run_id"] for page in paged for wait in page["waits"]] == [*IDS, "case-7"]
    assert (paged[0]["kinds"], paged[0]["capped_kinds"]) == ({"input": 1, "signal": 3}, ["signal"])


async def test_a_quick_search_of_requests_has_a_window_too(api, engine, monkeypatch):
    set_limits(monkeypatch, search_window=1)
    for run_id in "case-81", "case-92":
        async with engine.events(state="awaiting_input") as asked:
            await engine.trigger("desk", run_id=run_id)
            await anext(asked)
    assert (await api.get(f"{REQUESTS}?search=92&quick=true")).json()["searched_in_part"]
    assert await listed(api, REQUESTS, search="92", request_state="waiting", quick=True) == ["case-92"]
    assert await listed(api, REQUESTS, search="café", quick=True) == ["case-7", "case-81"]
    assert await listed(api, REQUESTS, search="café", order_by="-created_at", quick=True) == ["case-81", "case-92"]
    assert len(await listed(api, REQUESTS, search="café")) == 3


@pytest.mark.sqlite
async def test_the_lookups_by_number_are_those_that_the_indexes_serve(engine, home):
    with closing(sqlite3.connect(home / "aioflow.db")) as store:
        for table, column in ("runs", "run_id"), ("waits", "what"):
            [(sql, values)] = by_number(f"SELECT * FROM {table}", column, ["105"])
            [(*_, plan)] = store.execute(f"EXPLAIN QUERY PLAN {sql}", values)
            assert plan.startswith(f"SEARCH {table} USING INDEX {table}_by_number")


async def test_all_the_waits_that_match_are_checked_or_cancelled(api, engine):
    async def change(verb, query, **body):
        return (await api.post(f"waits/{verb}?{query}", json=body)).raise_for_status().json()["waits"]

    assert await change("cancel", "label=odd=1&kind=signal") == 6
    assert await change("check", "search=order", dry_run=False) == 12
    assert await change("cancel", "search=order-11", dry_run=False, new_state="success") == 2
    assert await (await engine.get_run("shop", "order-111")).wait() == "success"
    assert await listed(api, "waits", search="order") == IDS[:10]
    for query, status in ("", 400), ("search=+", 400), ("kind=signal&limit=1", 422), ("kind=signal&quick=true", 422):
        assert (await api.post(f"waits/cancel?{query}", json={"dry_run": False})).status_code == status
    for filters in {"labels": {}}, {"serch": "x"}:
        with pytest.raises(InvalidRequest):
            await engine.cancel_waits("shop", **filters)
    assert (await api.post("dags/~/cancelDagRuns?search=105", json={"dry_run": False})).json()["runs"] == 1


async def test_filters_are_kept_in_the_address_and_an_action_takes_all_that_match(engine):
    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        rows = page.locator("tbody tr")
        await page.goto(f"{url}/?token={TOKEN}#/runs?offset=50")
        await expect(page.get_by_text("This page is past the end")).to_be_visible()
        await page.get_by_label("Logical date, until").fill("2020-01-04")
        await expect(rows).to_have_count(4)
        await page.get_by_role("link", name="Waits").click()
        await page.get_by_label("Search waits").fill("order-10")
        await expect(rows).to_have_count(10)
        await page.get_by_label("With the labels").fill("odd=1")
        await page.keyboard.press("Enter")
        await expect(rows).to_have_count(5)
        await page.reload()
        await expect(page.get_by_label("Search waits")).to_have_value("order-10")
        await page.get_by_role("button", name="Cancel all").click()
        await expect(page.get_by_role("dialog")).to_contain_text("5 waits")
        await page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
        await expect(page.get_by_text("Nothing matches")).to_be_visible()
        assert await engine.wait_counts() == {"signal": 8, "input": 1}
        await page.goto(f"{url}/#/dags?q=sho")
        await page.get_by_role("button", name="Pause all that match", exact=True).click()
        await page.get_by_role("dialog").get_by_role("button", name="Pause").click()
        await expect(page.get_by_role("switch")).not_to_be_checked()
        assert [dag.dag_id for dag in (await engine.dags(paused=True)).items] == ["shop"]
