import asyncio
import sys
import uuid

import pytest

from aioflow import DAG, Engine, task
from aioflow.connections import Variable, get_connection
from aioflow.exceptions import EngineStopped, InvalidRequest
from aioflow.hooks.base import BaseHook

# The home holds the source of this file, as it does of any DAG's, so the password is not written out here.
PASSWORD = uuid.uuid4().hex


async def result_of(engine, task_id):
    run = await engine.trigger("read")
    assert await run.wait() == "success", await run.log(task_id)
    return await run.xcom(task_id)


async def test_the_environment_wins_over_the_hosts_function_and_that_over_the_store(home, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_A", "environment")
    known = {("variable", "a"): "host", ("variable", "b"): "host", ("connection", "db"): f"sqlite://:{PASSWORD}@/x.db"}

    @task
    def read():
        return [*map(Variable.get, "abc"), get_connection("db").password, type(BaseHook.get_hook("db")).__name__]

    with DAG("read") as dag:
        read()
    async with Engine([dag], home=home, secrets=lambda kind, name: known.get((kind, name))) as engine:
        for key in "abc":
            await engine.set_variable(key, "store")
        assert await result_of(engine, "read") == ["environment", "host", "store", PASSWORD, "SqliteHook"]
        known["connection", "db"] = f"sqlite://:new{PASSWORD}@/x.db"
        assert f"new{PASSWORD}" in await result_of(engine, "read")
    assert not any(PASSWORD.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())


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


async def test_the_command_line_changes_secrets_under_a_running_engine(home):
    async def command_line(*arguments):
        command = [sys.executable, "-c", "from aioflow.cli.main import main; main()", *arguments, "--home", str(home)]
        assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0

    with DAG("read") as dag:
        task(lambda: [get_connection("db").password, Variable.get("token")], task_id="both")()
    async with Engine([dag], home=home) as engine:
        await command_line("connections", "set", "db", f"postgres://ann:a{PASSWORD}@db.test")
        await command_line("variables", "set", "token", f"b{PASSWORD}")
        assert await result_of(engine, "both") == [f"a{PASSWORD}", f"b{PASSWORD}"]
        # Another process looks, since closing the store's file here would drop this process's locks on it.
        search = await asyncio.create_subprocess_exec("grep", "-rqaF", PASSWORD, home)
        assert await search.wait() == 1
