"""Requests and pages do what was asked, or say why not."""

import re

import pytest
from playwright.async_api import expect
from support.serving import TOKEN, api_client, listening

from aioflow import DAG, Engine, Param
from aioflow.exceptions import InvalidRequest
from aioflow.operators import ApprovalOperator, EmptyOperator
from aioflow.web import create_app


async def test_a_misspelt_parameter_changes_nothing(api, finished):
    run = await finished("one")
    address = "dags/orders/dagRuns/one/taskInstances/transform.double"
    refusal = await api.patch(address, params={"mapIndex": 1}, json={"new_state": "failed"})
    assert (refusal.status_code, "mapIndex" in refusal.text) == (422, True)
    assert {task.state for task in await run.tasks()} == {"success"}
    refusal = await api.patch("pools/default_pool", params={"update_mask": "slotz"}, json={"slots": 5})
    assert (refusal.status_code, "slotz" in refusal.text) == (400, True)


async def test_no_route_ignores_a_parameter_that_it_does_not_take(api, finished):
    await finished("one")
    paths = (await api.get("http://localhost/openapi.json")).json()["paths"]
    for path, methods in paths.items():
        for method in methods if path.startswith("/api/v2") and "health" not in path else ():
            address = "http://localhost" + re.sub(r"\{\w+\}", "1", path)
            refusal = await api.request(method, address, params={"mapIndex": 1})
            assert (refusal.status_code, "query.mapIndex" in refusal.text) == (422, True), (method, path)
    whole = await api.post("dags/orders/dagRuns/one/clear", params={"map_index": 1}, json={"dry_run": False})
    assert whole.status_code == 422
    one = await api.get("dags/orders/dagRuns/one/taskInstances/transform.double", params={"map_index": 1})
    assert one.json()["map_index"] == 1
    paused = await api.patch("dags/orders", params={"update_mask": "is_paused"}, json={"is_paused": True})
    assert paused.json()["is_paused"]


async def test_an_xcom_is_read_with_the_parameters_that_airflows_clients_send(api, finished):
    await finished("one")
    address = "dags/orders/dagRuns/one/taskInstances/extract/xcomEntries/return_value"
    asked = await api.get(address, params={"map_index": -1, "deserialize": True, "stringify": False})
    assert (asked.status_code, asked.json()) == (200, (await api.get(address)).json())


async def test_a_number_beyond_64_bits_is_the_callers_fault(api, engine, finished):
    run, huge = await finished("one"), 2**70
    for read in (
        lambda: engine.task_instances("orders", map_index=huge),
        lambda: engine.waits(map_index=-huge),
        lambda: engine.input_requests(number=huge),
        lambda: engine.get_backfill(huge),
        lambda: run.xcom("extract", map_index=huge),
        lambda: run.log("extract", try_number=huge),
    ):
        with pytest.raises(InvalidRequest, match="beyond 64 bits"):
            await read()
    refusal = await api.get("dags/orders/dagRuns/~/taskInstances", params={"map_index": huge})
    assert (refusal.status_code, "map_index" in refusal.text) == (422, True)


async def test_a_misspelt_run_does_not_read_as_having_no_requests(api):
    assert (await api.get("dags/orders/dagRuns/nosuch/hitlDetails")).status_code == 404


async def test_a_request_keeps_its_ids_when_a_secret_is_part_of_them(home, cli):
    with DAG("warehouse_7731_sync") as dag:
        ApprovalOperator(task_id="approve", subject="Open warehouse_7731?")
    async with Engine([dag], home=home) as engine, api_client(engine) as api:
        await engine.set_variable("db_password", "warehouse_7731")
        async with engine.events(state="awaiting_input") as asked:
            await engine.trigger(dag.dag_id)
            await anext(asked)
        [detail] = (await api.get("dags/~/dagRuns/~/hitlDetails")).json()["hitl_details"]
        [listed] = (await cli("requests", "--json"))["requests"]
    assert detail["task_instance"]["dag_id"] == listed["dag_id"] == dag.dag_id
    assert detail["subject"] == listed["subject"] == "Open ***?"


async def test_a_box_that_is_left_alone_keeps_its_default_of_none(home, browser_page):
    with DAG("flags", params={"rush": Param(None, type=["null", "boolean"]), "gift": Param(type="boolean")}) as dag:
        EmptyOperator(task_id="nothing")
    async with Engine([dag], home=home) as engine, listening(create_app(engine, token=TOKEN)) as url:
        async with browser_page() as page:
            await page.goto(f"{url}/?token={TOKEN}#/dags")
            await page.get_by_role("button", name="Trigger flags").click()
            await page.get_by_role("dialog").get_by_role("button", name="Trigger").click()
            await expect(page.locator(".run-bar")).to_be_visible()
        assert [run.conf for run in (await engine.runs("flags")).items] == [{"rush": None, "gift": False}]
