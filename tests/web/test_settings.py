"""Editing variables, connections and pools loses nothing, and masking leaves a reply's structure whole."""

import asyncio
import json

import pytest
from playwright.async_api import expect
from support.serving import TOKEN, api_client, listening

from aioflow import DAG, Engine
from aioflow.connections import Connection
from aioflow.engine.api.front_ends import edit_variable
from aioflow.exceptions import EditConflict
from aioflow.operators import EmptyOperator
from aioflow.web import create_app

SHOP = '{\n  "café": 1.10, "id": 12345678901234567891, "e": 1e3,\n  "db": {"password": "pw-é-7741-mole"}\n}'
KEPT = ["/value/db/password"]


async def value_of(engine):
    [variable] = await engine.variables()
    return variable.value


async def test_json_is_shown_and_stored_as_it_was_typed(api, engine):
    await engine.set_variable("shop", SHOP)
    shown = (await api.get("variables/shop")).json()
    assert (shown["value"], shown["secrets"]) == (SHOP.replace("pw-é-7741-mole", "***"), KEPT)
    for explicit, old, new in ({"unchanged": KEPT}, "1.10", "2.50"), ({}, "1.10", "3.00"):
        (
            await api.patch("variables/shop", json={"value": shown["value"].replace(old, new), **explicit})
        ).raise_for_status()
        assert await value_of(engine) == SHOP.replace(old, new)
    await api.patch("variables/shop", json={"value": '{"db": {"password": "pw-new-8810"}}', "unchanged": []})
    assert await value_of(engine) == '{"db": {"password": "pw-new-8810"}}'


@pytest.mark.parametrize(
    "old, new, unchanged",
    [
        ('"password"', '"passwd"', KEPT),
        ('"password"', '"passwd"', []),
        ('"password"', '"passwd"', None),
        ("***", "**", KEPT),
        ("***", "**", None),
        ("***", "***x", None),
        ("1.10", "2", []),
        ("}\n}", "", KEPT),
        ("}\n}", "", None),
    ],
)
async def test_asterisks_never_take_a_secrets_place(api, engine, old, new, unchanged):
    await engine.set_variable("shop", SHOP)
    typed = (await api.get("variables/shop")).json()["value"].replace(old, new)
    refusal = await api.patch("variables/shop", json={"value": typed, "unchanged": unchanged})
    assert (refusal.status_code, refusal.json()["detail"][:11]) == (400, "body.value:")
    assert await value_of(engine) == SHOP


async def test_secrets_do_not_change_places_when_a_list_does(api, engine):
    await engine.set_variable("users", stored := '[{"n": "a", "token": "t-1180"}, {"n": "b", "token": "t-2291"}]')
    users = json.loads((await api.get("variables/users")).json()["value"])
    assert (await api.patch("variables/users", json={"value": users[::-1]})).status_code == 400
    assert (await api.patch("variables/users", json={"value": users[1:]})).status_code == 400
    assert await value_of(engine) == stored


async def test_a_password_is_kept_replaced_or_removed_only_when_asked(api, engine):
    await engine.set_connection("db", Connection(conn_type="postgres", password="pw-6120-vole"))
    for change, status, password in [
        ({"host": "h"}, 200, "pw-6120-vole"),
        ({"password": "**"}, 400, "pw-6120-vole"),
        ({"password": "***", "unchanged": []}, 400, "pw-6120-vole"),
        ({"password": "other", "unchanged": ["/password"]}, 400, "pw-6120-vole"),
        ({"host": "i", "unchanged": ["/nothing"]}, 400, "pw-6120-vole"),
        ({"password": "a***z-4471", "unchanged": []}, 200, "a***z-4471"),
        ({"password": None, "unchanged": []}, 200, None),
    ]:
        assert (await api.patch("connections/db", json=change)).status_code == status, change
        assert [found.password for found in await engine.connections()] == [password]


@pytest.mark.parametrize("kind", ["variables", "connections", "pools"])
async def test_of_two_edits_of_one_revision_only_one_is_saved(api, engine, kind):
    await asyncio.gather(engine.set_variable("x", "1"), engine.set_connection("x", "http://h"), engine.set_pool("x", 1))
    revision = (await api.get(f"{kind}/x")).json()["revision"]
    edits = [api.patch(f"{kind}/x", json={"description": text, "revision": revision}) for text in "ab"]
    saved, refused = sorted(await asyncio.gather(*edits), key=lambda reply: reply.status_code)
    assert (saved.status_code, refused.status_code) == (200, 409)
    assert (await api.get(f"{kind}/x")).json() == saved.json()


async def test_the_leader_refuses_an_edit_that_another_process_has_overtaken(engine, home):
    await engine.set_variable("x", "1")
    async with Engine(home=home, lead=False) as follower:
        [old] = await follower.variables()
        await engine.set_variable("x", "2")
        with pytest.raises(EditConflict, match="Someone else"):
            await edit_variable(follower, old, "3", None)
    assert await value_of(engine) == "2"


async def test_a_secret_that_is_also_a_state_a_field_or_a_name_masks_only_values(api, engine, finished, cli):
    await finished("one", say="success")
    await engine.set_connection("warehouse", "postgres://me:warehouse@h")
    paths = ["dags/orders/details", "dags/orders/tasks", "dags/orders/outline", "pools", "connections/warehouse"]
    paths += ["dags/orders/dagRuns/one/taskInstances", "monitor/health"]
    before = [(await api.get(path)).json() for path in paths]
    words = ["success", "manual", "revision", "default_pool", "schema", "integer", "healthy", "task_id", "conf"]
    for word in words:
        await engine.set_variable(f"secret_{word}", word)
    assert [(await api.get(path)).json() for path in paths] == before
    assert before[4]["connection_id"] == "warehouse"
    assert [one["key"] for one in (await api.get("variables")).json()["variables"]] == sorted(
        f"secret_{w}" for w in words
    )
    [run] = (await api.get("dags/orders/grid")).json()["dag_runs"]
    assert (run["state"], run["run_type"], run["conf"]) == ("success", "manual", {"say": "***"})
    assert [one["state"] for one in (await cli("runs", "--json"))["runs"]] == ["success"]


async def test_a_search_finds_settings_by_what_is_shown_and_never_by_a_secret(api, engine):
    await engine.set_connection("db", "postgres://me:pw-2231-stoat@Warehouse.test")
    await engine.set_variable("api_token", "t-5521-hare", "For the shop")
    for path, total in [
        ("connections?search=warehouse+DB", 1),
        ("connections?search=stoat", 0),
        ("variables?search=shop", 1),
        ("variables?search=5521", 0),
        ("pools?search=default", 1),
    ]:
        assert (await api.get(path)).json()["total_entries"] == total, path


async def test_the_forms_keep_secrets_save_only_changes_and_say_what_is_in_use(home, browser_page):
    with DAG("loads") as dag:
        EmptyOperator(task_id="load", pool="db")
    async with Engine([dag], home=home) as engine, listening(create_app(engine, token=TOKEN)) as url:
        await engine.set_variable("shop", SHOP)
        await engine.set_pool("db", 2)
        async with browser_page() as page, api_client(engine) as api:
            form = page.get_by_role("dialog")
            value, save = form.locator("textarea"), form.get_by_role("button", name="Save")
            await page.goto(f"{url}/?token={TOKEN}#/variables")
            await page.get_by_role("button", name="Edit shop").dblclick()
            await expect(form).to_have_count(1)
            shown = await value.input_value()
            await value.fill(shown.replace("password", "passwd"))
            await save.click()
            await expect(form.get_by_role("alert")).to_contain_text("Value: The secret at db/password")
            await expect(value).to_be_focused()
            await value.fill(shown.replace("1.10", "1.20"))
            async with page.expect_request(lambda sent: sent.method == "PATCH") as sent:
                await save.click()
            assert (await sent.value).post_data_json.keys() == {"value", "unchanged", "revision"}
            await expect(page.get_by_role("table")).to_contain_text("1.20")
            assert await value_of(engine) == SHOP.replace("1.10", "1.20")

            await page.get_by_role("button", name="Edit shop").click()
            await api.patch("variables/shop", json={"description": "theirs"})
            await form.get_by_label("Description").fill("mine")
            await save.click()
            await expect(form.get_by_role("alert")).to_contain_text("Someone else has changed")
            await page.keyboard.press("Escape")

            await page.get_by_role("link", name="Pools").click()
            await page.get_by_role("button", name="Delete db").click()
            await expect(form).to_contain_text("This pool is in use")
            await expect(form).to_contain_text("Tasks of loads name it")


async def test_a_copy_of_what_was_shown_cannot_store_asterisks_for_its_secrets(api, engine):
    await engine.set_variable("plain", "text")
    connection = {"connection_id": "copy", "conn_type": "http"}
    for method, path, body in (
        ("POST", "/connections", connection | {"password": "***"}),
        ("POST", "/connections", connection | {"extra": '{"tls": {"api_key": "***"}}'}),
        ("POST", "/variables", {"key": "copy", "value": "***"}),
        ("PATCH", "/variables/plain", {"value": {"token": "***"}}),
    ):
        assert "asterisks" in (await api.request(method, path, json=body)).json()["detail"]
    (await api.post("/variables", json={"key": "rating", "value": {"stars": "***"}})).raise_for_status()
