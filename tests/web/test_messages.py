"""Messages and updates through the REST API and the command line."""

import asyncio
import json

import pytest
from support.serving import api_client

from aioflow import DAG, Engine, publish, task
from aioflow.secrets import masking
from aioflow.sensors import MessageSensor

RUN = "/dags/chat/dagRuns/r"
SECRET = "ms-90c1b7e2aa"


@pytest.fixture
async def engine(home):
    masking.register(SECRET)
    with DAG("chat") as dag:

        @task
        async def echo(message):
            await publish(message["payload"])
            await publish(SECRET)

        echo(MessageSensor(task_id="hear", names="say").output)
    async with Engine([dag], home=home) as engine:
        await engine.trigger("chat", run_id="r")
        yield engine


async def test_the_routes_post_list_and_stream(engine):
    async with api_client(engine) as api:
        streaming = asyncio.create_task(api.get(f"{RUN}/updates/stream"))
        for bad in ({}, {"name": ""}, {"name": "say", "other": 1}):
            assert (await api.post(f"{RUN}/messages", json=bad)).status_code in (400, 422)
        await api.post(f"{RUN}/messages", json={"name": "unread", "payload": SECRET})
        message = {"name": "say", "payload": {"text": "hi"}, "id": "m1"}
        for posted in (True, False):
            assert (await api.post(f"{RUN}/messages", json=message)).json() == {"posted": posted}
        start, first, second, end = [part for part in (await streaming).text.strip().split("\n\n") if part != ":"]
        assert (start, end) == ("id: 0", "event: end\ndata: {}")
        update = json.loads(first.removeprefix("id: 1\ndata: "))
        assert (update["task_id"], update["value"]) == ("echo", {"text": "hi"})
        assert SECRET not in second
        resumed = await api.get(f"{RUN}/updates/stream", headers={"last-event-id": "1"})
        assert resumed.text == f"id: 1\n\n{second}\n\n{end}\n\n"
        assert (await api.get(f"{RUN}/updates?limit=1")).json() == {"updates": [update], "total_entries": 2}
        listed = await api.get(f"{RUN}/messages")
        assert [(m["name"], m["id"], m["taken_by"]) for m in listed.json()["messages"]] == [
            ("unread", None, None),
            ("say", "m1", "hear"),
        ]
        assert SECRET not in listed.text
        assert (await api.post(f"{RUN}/messages", json={"name": "say"})).status_code == 409
        assert (await api.get("/dags/chat/dagRuns/other/updates/stream")).status_code == 404


async def test_the_commands_post_list_and_follow(engine, cli):
    assert await cli("updates", "chat", "r") == ""
    assert "not JSON" in await cli("post", "chat", "r", "say", "hi", status=2)
    assert await cli("post", "chat", "latest", "say", '"hi"', "--id", "m1") == "Posted 'say'.\n"
    assert await cli("post", "chat", "r", "say", "--id", "m1", "--json") == {"posted": False}
    assert await cli("updates", "chat", "r", "--follow") == '"hi"\n"***"\n'
    assert (await cli("updates", "chat", "r", "--since", "1", "--json"))["seq"] == 2
    assert (await cli("messages", "chat", "r", "--json"))["messages"][0]["taken_by"] == "hear"
    assert 'hear  "hi"' in await cli("messages", "chat", "r")
    assert "has ended" in await cli("post", "chat", "r", "say", status=2)
