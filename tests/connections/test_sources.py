import asyncio
import sys

import pytest

from aioflow import DAG, Engine, task
from aioflow.connections import Variable, get_connection
from aioflow.exceptions import EngineStopped, InvalidRequest
from aioflow.hooks.base import BaseHook


async def result_of(engine, task_id):
    run = await engine.trigger("read")
    assert await run.wait() == "success", await run.log(task_id)
    return await run.xcom(task_id)


async def test_the_environment_wins_over_the_hosts_function_and_that_over_the_store(home, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_A", "environment")
    known = {("variable", "a"): "host", ("variable", "b"): "host", ("connection", "db"): "sqlite://:host-pw-1@/x.db"}

    @task
    def read():
        return [*map(Variable.get, "abc"), get_connection("db").password, type(BaseHook.get_hook("db")).__name__]

    with DAG("read") as dag:
        read()
    async with Engine([dag], home=home, secrets=lambda kind, name: known.get((kind, name))) as engine:
        for key in "abc":
            await engine.set_variable(key, "store")
        assert await result_of(engine, "read") == ["environment", "host", "store", "host-pw-1", "SqliteHook"]
        known["connection", "db"] = "sqlite://:host-pw-2@/x.db"
        assert "host-pw-2" in await result_of(engine, "read")
    assert not any(b"host-pw" in file.read_bytes() for file in home.rglob("*") if file.is_file())


async def test_a_secrets_function_that_must_be_awaited_is_refused(home):
    async def fetch(kind, name):
        return None

    with pytest.raises(InvalidRequest, match="plain def"):
        async with Engine([], home=home, secrets=fetch):
            pass


async def test_tasks_write_variables_and_other_code_is_told_how_to(home):
    @task
    async def count():
        await Variable.update("runs", await Variable.setdefault("runs", 0, deserialize_json=True) + 1)
        await Variable.delete("absent")
        return Variable.get("runs")

    with DAG("read") as dag:
        count()
    for expected in ("1", "2"):
        async with Engine([dag], home=home) as engine:
            assert await result_of(engine, "count") == expected
    with pytest.raises(EngineStopped, match="aioflow variables set"):
        await Variable.set("runs", 0)


async def test_the_command_line_changes_a_connection_under_a_running_engine(home):
    with DAG("read") as dag:
        task(lambda: get_connection("db").host, task_id="host")()
    command = [sys.executable, "-c", "from aioflow.cli.main import main; main()", "connections", "set", "db"]
    async with Engine([dag], home=home) as engine:
        await engine.set_connection("db", "postgres://ann:beside-pw-1@old.test")
        process = await asyncio.create_subprocess_exec(*command, "--host", "new.test", "--home", str(home))
        assert await process.wait() == 0
        assert await result_of(engine, "host") == "new.test"
        assert not any(b"beside-pw" in file.read_bytes() for file in home.rglob("*") if file.is_file())
