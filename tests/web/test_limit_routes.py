"""Looking at declared limits and their keys."""

from datetime import timedelta

from support.serving import api_client

from aioflow import DAG, Engine, Limit, RetryAfter, task
from aioflow.sensors import SignalSensor


def per_tenant():
    with DAG("sync", limits=[Limit("tenant", slots=1, key="{{ params.tenant }}")]) as dag:
        SignalSensor(task_id="wait", signal="never")
    return dag


async def keys(api, name, query=""):
    found = (await api.get(f"/limits/{name}/keys?{query}")).json()
    return [(one["key"], one["used"], one["waiting"]) for one in found["keys"]], "total_entries_limit" in found


async def test_keys_are_listed_by_their_backlog_and_keep_their_names_after_a_restart(home, clock, monkeypatch):
    async with Engine([per_tenant()], home=home, clock=clock) as engine:
        await engine.set_connection("db", "postgres://u:a-keyed-password@host/name")
        tenants = ["Small", "big", "big", "big", "a-keyed-password"]
        await engine.trigger_many("sync", [{"tenant": name} for name in tenants], run_ids=list("abcde"))
        await clock.advance(1)
    async with (
        Engine([per_tenant()], home=home, clock=clock),
        Engine(home=home, lead=False) as client,
        api_client(client) as api,
    ):
        [limit] = (await api.get("/limits?search=SYNC")).json()["limits"]
        assert limit == {"name": "tenant", "applies_to": "run", "slots": 1, "rates": [], "dag_ids": ["sync"], "keys": 3}
        listed, capped = await keys(api, "tenant")
        assert (listed[0], set(listed[1:]), capped) == (("big", 1, 2), {("Small", 1, 0), ("***", 1, 0)}, False)
        assert (await client.limit_keys("tenant", limit=1)).items[0].run_id == "c"
        assert await keys(api, "tenant", "search=sma") == ([("Small", 1, 0)], False)
        assert await keys(api, "tenant", "search=a-keyed") == ([], False)
        assert "'tenant'" in (await api.get("/limits/tenat/keys")).json()["detail"]
        for name in ("SEARCHED", "COUNTED"):
            monkeypatch.setattr(f"aioflow.engine.runs.limit_use.{name}", 1)
        assert await keys(api, "tenant") == ([("Small", 1, 0)], True)
        assert await keys(api, "tenant", "search=big") == ([("big", 1, 2)], True)


async def test_a_rest_is_shown_and_can_be_ended_for_good(home, clock):
    with DAG("call") as dag:

        @task(limits=[Limit("api", slots=2, rate="100/s")], retries=1)
        async def call(params):
            if params:
                raise RetryAfter(3600, limit="api")

        call()
    async with Engine([dag], home=home, clock=clock) as engine, api_client(engine) as api:
        await engine.trigger(dag, {"refused": True})
        await clock.advance(1)
        held = await engine.trigger(dag, run_id="held")
        await clock.advance(1)
        [key] = (await engine.limit_keys("api")).items
        assert (key.key, key.resting, key.waiting, key.run_id, key.task_id) == ("", True, 1, "held", "call")
        assert key.closed_until.timestamp() - clock.now() == timedelta(minutes=59, seconds=58).total_seconds()
        assert [(await api.delete(f"/limits/api/keys/{key.id}/rest")).status_code for _ in range(2)] == [204, 409]
        assert await held.wait() == "success"
    async with Engine([dag], home=home, clock=clock) as engine:
        assert await (await engine.trigger(dag)).wait() == "success"
