"""Every list's search and filters, and the actions on all that match."""

import asyncio
import re

import pytest
from playwright.async_api import expect
from support.insides import database_of, set_limits
from support.serving import TOKEN, api_client, listening
from support.waiting import until

from aioflow import DAG, Engine, receive, task
from aioflow.exceptions import InvalidRequest
from aioflow.operators import ApprovalOperator
from aioflow.sensors import SignalSensor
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
    for path, how in [*lists, *((path, {"scan": "start"}) for path, _ in lists[1:])]:
        assert await listed(api, path, search="ORDER 11", **how) == ["order-110", "order-111"], path
        assert await listed(api, path, search="été_50%", **how) == ["Été_50%"]
        assert await listed(api, path, search="order_1", **how) == []
        assert await listed(api, path, label="odd=1", search="-11", **how) == ["order-111"]
        assert await listed(api, path, label="odd=2", **how) == []
    assert await listed(api, "dags/shop/dagRuns/order-100/taskInstances", search="PAI") == ["order-100"]
    assert await listed(api, "dags/shop/dagRuns/order-100/taskInstances", search="sign") == []
    for how in {}, {"scan": "start"}:
        assert await listed(api, "waits", search="pay 105", kind="signal", dag_id="shop", **how) == ["order-105"]
        assert await listed(api, "waits", kind="input", since_gte="2020-01-01T00:00Z", **how) == ["case-7"]
        assert await listed(api, "waits", since_lt="2020-01-01T00:00Z", **how) == []
        kinds = (await api.get("waits", params={"label": "odd=1", "kind": "input", **how})).json()["kinds"]
        assert kinds == {"signal": 6, "input": 1}
    assert await listed(api, REQUESTS, search="refund café", label="odd=1", created_at_gte="2020-01-01") == ["case-7"]
    for nothing in {"search": "subject"}, {"label": "odd=0"}, {"created_at_lt": "2020-01-01T00:00Z"}:
        assert await listed(api, REQUESTS, **nothing) == []


async def scanned(api, path, **query):
    """Every entry that a scan gives, read two at a time."""
    found, scan = [], "start"
    while scan:
        offset = 0
        while True:
            page = (await api.get(path, params={**query, "scan": scan, "limit": 2, "offset": offset})).json()
            found += next(iter(page.values()))
            if (offset := offset + 2) >= page["total_entries"]:
                break
        scan = page.get("next_scan")
    return found


@pytest.mark.parametrize("size", [3, 10])
async def test_the_slices_of_a_scan_add_up_to_the_whole_list(api, engine, monkeypatch, size):
    set_limits(monkeypatch, scan_slice=size)
    for number in range(4):
        async with engine.events(state="awaiting_input") as asked:
            await engine.trigger("desk", None, f"case-8{number}", "2020-01-03", labels={"odd": str(number % 2)})
            await anext(asked)
        await engine.set_schedule(f"daily-{number}", "shop" if number else "desk", "@yearly", paused=True)
    for run_id in IDS[:5]:
        await api.patch(f"dags/shop/dagRuns/{run_id}", json={"note": f"Seen {run_id[-1]}", "state": "failed"})
    words = [{}, {"search": "05"}, {"search": "3"}, {"search": "nowhere"}]
    labelled = [*words, {"label": "odd=1"}, {"label": "odd=0", "search": "1"}, {"label": ["odd=0", "size=1"]}]
    of_runs = [*labelled, {"state": "running"}, {"state": "failed", "label": "odd=1"}, {"held": True}]
    of_runs += [{"logical_date_gte": "2020-01-03", "logical_date_lt": "2020-01-04"}, {"logical_date_gt": "2020-01-02"}]
    of_waits = [{"kind": "input"}, {"dag_id": "desk"}, {"dag_id": "shop", "kind": "signal"}, {"since_lt": "2020-01-01"}]
    lists = {
        "dags/~/dagRuns": [{**query, "order_by": order} for query in of_runs for order in ("id", "-id")],
        "dags/shop/dagRuns": [{**query, "order_by": order} for query in of_runs for order in ("id", "-logical_date")],
        "dags/desk/dagRuns": [{"order_by": "logical_date"}, {"order_by": "-logical_date"}],
        "waits": [*labelled, *of_waits],
        REQUESTS: [*labelled, {"search": "café", "order_by": "-created_at"}, {"request_state": "waiting"}],
        "dags/desk/dagRuns/~/hitlDetails": words,
        "notes": [*words, {"dag_id": "shop"}],
        "eventLogs": [*words, {"event": "set_note", "dag_id": "shop"}, {"dag_id": "shop", "run_id": IDS[1]}],
        "schedules": [*words, {"dag_id": "shop"}],
    }
    for path, queries in lists.items():
        for query in queries:
            whole = (await api.get(path, params=query)).raise_for_status().json()
            assert await scanned(api, path, **query) == next(iter(whole.values())), (path, query)


async def test_a_scan_finds_ids_by_their_beginning_and_counts_kinds_up_to_a_slice(api, monkeypatch):
    for path in "waits", "dags/~/dagRuns", "dags/shop/dagRuns":
        assert await listed(api, path, search="Order-106", scan="named") == ["order-106"]
    assert await listed(api, "waits", search="pay 106", scan="named") == ["order-106"]
    set_limits(monkeypatch, scan_slice=3)
    page = (await api.get("waits?scan=start")).json()
    assert (page["kinds"], page["capped_kinds"]) == ({"input": 1, "signal": 3}, ["signal"])
    for wrong in "", "é", "e30", "WyJhIl0", page["next_scan"], "start&order_by=end_date":
        assert (await api.get(f"dags/~/dagRuns?scan={wrong}")).status_code == 400, wrong


async def test_what_an_operator_types_is_found_ahead_of_its_slice(api, engine):
    others = ["eu1-case-555", "invoice-000001", "invoice-000734", "order", "808", "manual__2020-01-01T00:00:00.5"]
    for run_id in others:
        async with engine.events(state="awaiting_input") as asked:
            await engine.trigger("desk", run_id=run_id)
            await anext(asked)
    numbers = {"555": others[0], "734": others[2], "808": "808", "2020-01": others[5]}
    for path in "waits", "dags/~/dagRuns", "dags/desk/dagRuns", REQUESTS:
        for typed, run_id in numbers.items():
            assert await listed(api, path, search=typed, scan="named") == [run_id], (path, typed)
        assert await listed(api, path, search="9'%", scan="named") == []
    for path in "waits", "dags/~/dagRuns":
        assert await listed(api, path, search="106", scan="named") == ["order-106"]
        assert await listed(api, path, search="Shop", scan="named") == sorted(IDS)
        assert await listed(api, path, label="odd=0", scan="named") == sorted(IDS[::2])
    for query in {"search": "paid"}, {"search": "pay"}, {"kind": "signal"}, {"dag_id": "shop"}:
        assert await listed(api, "waits", scan="named", **query) == sorted(IDS), query
    await (await engine.get_run("shop", IDS[-1])).mark(None, "success")
    assert await listed(api, "dags/~/dagRuns", state="success", scan="named") == IDS[-1:]
    assert await listed(api, "dags/shop/dagRuns", search="shop") == []


async def test_a_page_says_that_it_is_still_looking_until_it_has_searched_everything(engine, monkeypatch, browser_page):
    set_limits(monkeypatch, scan_slice=3)
    may_go_on = asyncio.Event()

    async def hold(route):
        await may_go_on.wait()
        await route.continue_()

    async with listening(create_app(engine, token=TOKEN)) as url, browser_page() as page:
        rows, looking = page.locator("tbody tr"), page.get_by_text("Still looking")
        await page.route(re.compile("scan=(?!start|named)"), hold)
        await page.goto(f"{url}/?token={TOKEN}#/waits?q=der-109")
        await expect(looking).to_be_visible()
        await expect(page.get_by_text("Nothing found so far")).to_be_visible()
        await page.get_by_label("Search waits").fill("109")
        await expect(rows).to_contain_text(["order-109"])
        await page.get_by_label("Search waits").fill("order-11")
        await expect(rows).to_have_count(2)
        await expect(looking).to_be_visible()
        await page.get_by_role("button", name="Cancel all").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Still counting: 2 waits so far")
        may_go_on.set()
        await expect(page.get_by_role("dialog")).to_contain_text("The filters match 2 waits")
        await page.get_by_role("dialog").get_by_role("button", name="Close").click()
        await expect(looking).to_be_hidden()
        await expect(rows).to_have_count(2)
        await page.get_by_label("Search waits").fill("der-109")
        await expect(rows).to_contain_text(["order-109"])
        await page.goto(f"{url}/#/runs?q=order")
        await expect(page.get_by_label("Search runs")).to_be_visible()
        for verb in "Cancel", "Clear":
            await page.get_by_role("button", name=f"{verb} all").click()
            await expect(page.get_by_role("dialog")).to_contain_text("The filters match 12 runs")
            await page.get_by_role("dialog").get_by_role("button", name="Close").click()
        await page.goto(f"{url}/#/runs?offset=4")
        await expect(page.get_by_text("5\N{EN DASH}14 of 14")).to_be_visible()
        await page.goto(f"{url}/#/dags/shop/runs/order-101")
        await page.get_by_role("link", name="Newer").click()
        await expect(page.locator(".run-bar")).to_contain_text("Été_50%")


async def test_a_longer_page_of_requests_takes_no_more_trips_to_the_store(api, engine, monkeypatch):
    async with engine.events(state="awaiting_input") as asked:
        for _ in await engine.trigger_many("desk", [{}] * 4):
            await anext(asked)
    database, trips = database_of(engine), []
    read = database.read

    async def counted(queries, urgent=False):
        trips[-1] += not urgent
        return await read(queries, urgent)

    monkeypatch.setattr(database, "read", counted)
    for limit in 1, 5:
        trips.append(0)
        assert len((await api.get(REQUESTS, params={"limit": limit})).json()["hitl_details"]) == limit
    assert trips[1] <= trips[0]


async def test_a_task_that_awaits_a_message_is_one_wait(home):
    with DAG("chat") as dag:

        @task
        async def listen():
            await receive("go")

        listen()
    async with Engine([dag], home=home) as engine, api_client(engine) as api:
        await engine.trigger("chat")
        await until(lambda: engine.waits(task_id="listen"))
        for query in "", "?scan=start":
            page = (await api.get(f"waits{query}")).json()
            assert ([wait["kind"] for wait in page["waits"]], page["kinds"]) == (["receive"], {"receive": 1})
        assert await engine.cancel_waits("chat", dry_run=True) == 1


async def test_all_the_waits_that_match_are_checked_or_cancelled(api, engine):
    async def change(verb, query, **body):
        return (await api.post(f"waits/{verb}?{query}", json=body)).raise_for_status().json()["waits"]

    assert await change("cancel", "label=odd=1&kind=signal") == 6
    assert await change("check", "search=order", dry_run=False) == 12
    assert await change("cancel", "search=order-11", dry_run=False, new_state="success") == 2
    assert await (await engine.get_run("shop", "order-111")).wait() == "success"
    assert await listed(api, "waits", search="order") == IDS[:10]
    for query, status in ("", 400), ("search=+", 400), ("kind=signal&limit=1", 422), ("kind=signal&scan=start", 422):
        assert (await api.post(f"waits/cancel?{query}", json={"dry_run": False})).status_code == status
    for filters in {"labels": {}}, {"serch": "x"}:
        with pytest.raises(InvalidRequest):
            await engine.cancel_waits("shop", **filters)
    assert (await api.post("dags/~/cancelDagRuns?search=105", json={"dry_run": False})).json()["runs"] == 1


async def test_filters_are_kept_in_the_address_and_an_action_takes_all_that_match(engine, browser_page):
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
