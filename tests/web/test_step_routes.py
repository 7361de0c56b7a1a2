"""Steps through the REST API and the command line."""

import asyncio

import pytest
from support.serving import api_client
from support.steps import states, workflow
from support.waiting import until

from aioflow import DAG, Engine, receive, run_dag, task
from aioflow.operators import TriggerDagRunOperator
from aioflow.sensors import SignalSensor

RUN = "/dags/d/dagRuns/r"
IDS = ["main:outer.1", "main:outer.1:inner.1", "main:run_dag.2", "main:receive.3"]


@task
async def inner(ti):
    ti.log.info("within")
    return 7


@task
async def outer():
    return await inner()


async def main():
    await outer()
    await asyncio.gather(run_dag("child"), receive("go"))


@pytest.fixture
async def engine(home):
    async with Engine([workflow(main), workflow(inner.function, "child")], home=home) as engine:
        run = await engine.trigger("d", run_id="r")

        async def child_has_ended():
            return (await states(run)).get(IDS[2]) == "success"

        await until(child_has_ended)
        yield engine


async def test_the_routes_list_show_and_repair_steps(engine):
    async with api_client(engine) as api:
        listed = (await api.get(f"{RUN}/taskInstances/main/steps")).json()
        assert [(step["task_id"], step["kind"], step["depth"]) for step in listed["steps"]] == list(
            zip(IDS, ["step", "step", "run_dag", "receive"], [0, 1, 0, 0], strict=True)
        )
        assert listed["steps"][2]["child"]["dag_id"] == "child"
        assert listed["steps"][3]["what"] == "a message named 'go'"
        page = (await api.get(f"{RUN}/taskInstances/~/steps?limit=1&offset=1")).json()
        assert page == {"steps": listed["steps"][1:2], "total_entries": 4}
        assert (await api.get(f"{RUN}/taskInstances/other/steps")).status_code == 404
        graph = (await api.get(f"{RUN}/taskInstances")).json()["task_instances"]
        assert [each["task_id"] for each in graph] == ["main"]

        step = f"{RUN}/taskInstances/{IDS[1]}"
        assert (await api.get(step)).json()["state"] == "success"
        assert "within" in (await api.get(f"{step}/logs/1")).text
        assert (await api.get(f"{step}/xcomEntries/return_value")).json()["value"] == 7
        clear = {"dag_run_id": "r", "task_ids": ["main"], "steps": True, "only_failed": False, "dry_run": False}
        assert (await api.post("/dags/d/clearTaskInstances", json=clear)).status_code == 200
        assert (await api.get(step)).json()["state"] == "removed"


async def test_the_commands_list_show_and_repair_steps(engine, cli):
    assert [step["task_id"] for step in (await cli("steps", "d", "r", "--json"))["steps"]] == IDS
    assert "a message named 'go'" in await cli("steps", "d", "latest", "main")
    assert "no task 'mian'" in await cli("steps", "d", "r", "mian", status=2)
    assert "within" in await cli("logs", "d", "r", IDS[1])
    assert IDS[3] in await cli("why", "d", "r")
    assert IDS[1] in await cli("clear", "d", "r", IDS[1], "--dry-run")
    await cli("clear", "d", "r", "--steps")
    assert (await cli("steps", "d", "r", "--json"))["steps"][0]["state"] == "removed"


async def test_a_task_names_the_run_that_it_triggered_while_it_waits_and_afterwards(home):
    with DAG("child") as child:
        SignalSensor(task_id="opened", signal="go")
    with DAG("parent") as parent:
        TriggerDagRunOperator(task_id="start", trigger_dag_id="child", trigger_run_id="kid", wait_for_completion=True)
    async with Engine([child, parent], home=home) as engine, api_client(engine) as api:
        path = "/dags/parent/dagRuns/one/taskInstances/start"
        async with engine.events("parent", state="up_for_reschedule") as parked:
            run = await engine.trigger("parent", run_id="one")
            await anext(parked)
        assert (await api.get(path)).json()["triggered_run"] == ["child", "kid"]
        await engine.send("go")
        assert await run.wait() == "success"
        assert (await api.get(path)).json()["triggered_run"] == ["child", "kid"]
