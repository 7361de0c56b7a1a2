"""A failed undo, as the REST API and the command line show and repair it."""

import pytest
from support.serving import api_client

from aioflow import DAG, Engine, task

RUN = "/dags/d/dagRuns/r"


@pytest.fixture
async def engine(home):
    def refund(item, ti):
        ti.log.info("refunding %s", item)
        if ti.try_number == 1:
            raise ConnectionError("the bank is closed")

    with DAG("d") as dag:
        charges = task(lambda item: item, task_id="charge", undo=refund).expand(item=["a", "b"])
        charges >> task(lambda: 1 / 0, task_id="ship")()
    async with Engine([dag], home=home) as engine:
        await (await engine.trigger("d", run_id="r")).wait()
        yield engine


async def test_the_routes_list_clear_and_mark_undos(engine):
    async def undos():
        listed = (await api.get(f"{RUN}/taskInstances")).json()["task_instances"]
        return {each["task_id"]: each["state"] for each in listed if ":" in each["task_id"]}

    [concern] = await engine.attention(search="undo")
    assert {each.task_id for each in concern.affected} == {"charge:0:undo", "charge:1:undo"}
    async with api_client(engine) as api:
        assert await undos() == {"charge:0:undo": "failed", "charge:1:undo": "failed"}
        assert "refunding b" in (await api.get(f"{RUN}/taskInstances/charge:1:undo/logs/1")).text
        marked = await api.patch(f"{RUN}/taskInstances/charge:0:undo", json={"new_state": "success"})
        asked = {"dag_run_id": "r", "task_ids": ["charge:1:undo"], "dry_run": False}
        cleared = await api.post("/dags/d/clearTaskInstances", json=asked)
        assert (marked.status_code, cleared.status_code) == (200, 200), (marked.text, cleared.text)
        assert await (await engine.get_run("d", "r")).wait() == "failed"
        assert await undos() == {"charge:0:undo": "success", "charge:1:undo": "success"}
    assert await engine.attention(search="undo") == []


async def test_the_commands_show_clear_and_mark_undos(engine, cli):
    assert "charge:1:undo" in await cli("tasks", "d", "r")
    assert "still stands, since 'charge:" in await cli("why", "d", "r")
    assert "the bank is closed" in await cli("why", "d", "r", "charge:0:undo")
    assert "refunding a" in await cli("logs", "d", "r", "charge:0:undo")
    await cli("mark", "skipped", "d", "r", "charge:0:undo")
    await cli("clear", "d", "r", "charge:1:undo")
    await (await engine.get_run("d", "r")).wait()
    assert (await engine.health()).warnings == ()
