import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import aioflow
import aioflow.operators
import aioflow.sensors
from aioflow import BaseOperator, TaskGroup, task
from aioflow.exceptions import AirflowFailException
from aioflow.hooks import blocking, threaded
from aioflow.model import options
from aioflow.model.arguments import OLD_TASK_ARGUMENTS
from aioflow.model.defaults import argument_names
from aioflow.model.sensor import BaseSensor

# Each `type: ignore` marks a line that must be refused: both checkers report one that hides no error.
USERS_FILE = """
import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, assert_type

from aioflow import DAG, LoopContext, LoopDecision, TaskGroup, XComArg, chain, dag, task, task_group
from aioflow import Client, Context, DagTestResult, Engine, Event, RunState, TaskInfo, TriggerRule
from aioflow import Message, receive, run_dag, sleep
from aioflow.client import BlockingRun
from aioflow.hooks import PostgresHook, S3Hook, blocking
from aioflow.operators import BashOperator, EmptyOperator, PythonOperator
from aioflow.sensors import FileSensor

@task(retries=3, retry_delay=10)
async def load(path: str, db: object) -> int:
    return 1

@task
def name() -> str:
    return "a"

@task.branch
def choose(count: int) -> str:
    return "end"

@task_group
def stage(path: str) -> XComArg[int]:
    return load(path)

@task_group(group_id="quiet")
def quiet() -> None:
    name()

def enough(*, loop: LoopContext) -> LoopDecision:
    return LoopDecision(stop=assert_type(loop.index, int) > 2, reason="enough")

async def settled(loop: LoopContext) -> bool:
    return bool(loop.result == loop.previous)

@dag(schedule=None)
def orders(limit: int = 5) -> None:
    count = assert_type(load(name()), XComArg[int])
    assert_type(load.override(task_id="other")("a"), XComArg[int])
    assert_type(load.partial(db=1).expand(path=["a"]), XComArg[Sequence[int]])
    assert_type(stage(name()), XComArg[int])
    assert_type(quiet(), TaskGroup)
    assert_type(stage.partial(path="a").override(group_id="more").loop(max_iterations=3, until=enough), TaskGroup)
    quiet.loop(max_iterations=3, until=settled) >> name()
    quiet.loop(max_iterations=3, until=name.function)  # type: ignore[arg-type]
    choose(count) >> [EmptyOperator(task_id="end"), name()] >> quiet()
    chain(name(), [name(), name()], quiet())

assert_type(orders(limit=3), DAG)
assert_type(name.function(), str)
orders(limit="3")  # type: ignore[arg-type]
task.brnch  # type: ignore[attr-defined]

def view(client: Client) -> None:
    run = assert_type(client.trigger("orders", conf={"id": 7}), BlockingRun)
    assert_type(client.trigger_many("orders", [None], timeout=5), list[BlockingRun])
    assert_type(run.wait(timeout=30), RunState)
    assert_type(client.task_instance(run, "load"), TaskInfo)
    assert_type(PostgresHook("shop").get_uri(), str)
    with client.events("orders") as events:
        assert_type(next(iter(events)), Event)
    client.trigger("orders", config={})  # type: ignore[call-arg]
    client.trigger(7)  # type: ignore[arg-type]
    client.triger  # type: ignore[attr-defined]

@dag
def counting() -> XComArg[int]:
    return load("a")

@dag(tags=["a"])
def naming() -> XComArg[str]:
    return name()

async def results(engine: Engine, client: Client) -> None:
    run = await engine.trigger(counting(), labels={"a": "b"}, run_after=timedelta(minutes=5))
    assert_type(await run.result(), int)
    assert_type(await (await engine.trigger_many(naming(), [None]))[0].result(), str)
    assert_type(await (await engine.trigger("counting")).result(), Any)
    assert_type(await (await engine.trigger(orders())).result(), Any)
    with DAG[bool]("plain") as plain:
        assert_type(client.trigger(plain).result(timeout=5), bool)
    assert_type(await engine.cancel_runs(labels={"a": "b"}, dry_run=True), int)
    assert_type(client.clear_runs("counting", states=["failed"]), int)
    await engine.cancel_runs(label="a")  # type: ignore[call-arg]
    bare = DAG("bare")
    with DAG("entered") as entered:
        Engine([counting(), naming(), plain, bare, entered])

@task
async def agent() -> None:
    assert_type(await load("a"), int)
    assert_type(await name(), str)
    assert_type((await asyncio.gather(load("a"), name()))[1], str)
    async with asyncio.TaskGroup() as group:
        assert_type(group.create_task(load("a")), asyncio.Task[int])
    assert_type(await run_dag(counting(), {"n": 1}), int)
    assert_type(await receive("a", "b"), Message)
    assert_type(await receive("a", timeout=5), Message | None)
    await sleep(timedelta(days=1))
    await sleep("long")  # type: ignore[arg-type]

@task(retrys=3)  # type: ignore[call-overload, untyped-decorator]
def misspelt() -> None: ...

task(retries="three")  # type: ignore[call-overload]
task(name.function, retrys=3)  # type: ignore[call-overload]
task(poke_interval=5)  # type: ignore[call-overload]
task(runner="proces")  # type: ignore[call-overload]
task.branch(retrys=3)  # type: ignore[call-overload]
task.sensor(poke_interval="often")  # type: ignore[call-overload]
load.override(retrys=3)  # type: ignore[call-arg]
load.partial(db=1).override(retries="three")  # type: ignore[arg-type]
task_group(group_idd="a")  # type: ignore[call-overload]
stage.override(group_idd="a")  # type: ignore[call-arg]
dag(shedule=None)  # type: ignore[call-overload]
dag("orders", max_active_runs="one")  # type: ignore[call-overload]
DAG("orders", shedule=None)  # type: ignore[call-arg]
EmptyOperator(task_id="a", retrys=3)  # type: ignore[call-arg]
BashOperator(task_id="a", bash_command="ls", retries="three")  # type: ignore[arg-type]
PythonOperator(task_id="a", python_callable=print, retrys=3)  # type: ignore[call-arg]
FileSensor(task_id="a", filepath="a", poke_intervall=5)  # type: ignore[call-arg]

@task.sensor(poke_interval=timedelta(seconds=5), timeout=60, mode="reschedule", retries=2)
async def arrived() -> bool:
    return True

assert_type(arrived.override(soft_fail=True)(), XComArg[bool])
assert_type(task(name.function, trigger_rule=TriggerRule.ALL_DONE, retry_on=(OSError, KeyError))(), XComArg[str])
assert_type(task.run_if(bool)(name)(), XComArg[str])
assert_type(dag(dag_id="a", tags=["a"], schedule_interval="@daily")(name.function)(), DAG)
task(trigger_rule="all_done", start_date=datetime(2030, 1, 1), on_failure_callback=[print], runner="process")
task.bash(env={"A": "b"}, execution_timeout=timedelta(minutes=1))
task.virtualenv(requirements=["six"], retry_on=lambda error: "busy" in str(error))
task_group("a", tooltip="b")
PythonOperator(task_id="a", python_callable=print, op_args=[1], retries=3)
FileSensor(task_id="a", filepath="a", poke_interval=5, pool="files")

class Shouting(BashOperator):
    def execute(self, context: Context) -> str:
        return str(super().execute(context)).upper()

def blocking_code(hook: S3Hook) -> None:
    assert_type(blocking(hook.read_key("a")), str)
    hook.read_key("a").upper()
    found: bool = hook.check_for_key("a")
    print(found, len(hook.list_keys("a")))
    hook.load_string("text", "a")
    hook.read_key(7)  # type: ignore[arg-type]
    result = assert_type(orders().test(), DagTestResult)
    assert_type(result.tasks, list[TaskInfo])
    result.stat  # type: ignore[attr-defined]

async def async_code(hook: S3Hook) -> None:
    assert_type(await hook.read_key("a"), str)
    assert_type(await PostgresHook("shop").test_connection(), tuple[bool, str])
    await asyncio.wait_for(hook.read_key("a"), 5)
    assert_type(await orders().test(), DagTestResult)

async def unit_test() -> None:
    assert_type(await load.function("a", None), int)
    await load.function(1, None)  # type: ignore[arg-type]
"""


CHECKERS = {
    "mypy": ["--strict", "--follow-imports=silent", "--no-site-packages", "--cache-dir=/dev/null"],
    "pyright": ["--pythonpath", sys.executable],
}
PYRIGHT_SETTINGS = {
    "typeCheckingMode": "strict",
    "reportUnnecessaryTypeIgnoreComment": True,
    # `a >> b` is a statement.
    "reportUnusedExpression": False,
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_users_file_passes_a_strict_check(checker, tmp_path):
    for package in (aioflow, aioflow.operators, aioflow.sensors):
        shutil.copytree(Path(package.__file__).parent, tmp_path.joinpath(*package.__name__.split(".")))
    (tmp_path / "flow.py").write_text(USERS_FILE)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(PYRIGHT_SETTINGS))
    command = [sys.executable, "-m", checker, *CHECKERS[checker], "flow.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("operator", "typed"),
    [
        (BaseOperator, options.OperatorOptions),
        (BaseSensor, options.SensorOptions),
        (task.operator_class, options.PythonOptions),
        (task.branch.operator_class, options.PythonOptions),
        (task.short_circuit.operator_class, options.ShortCircuitOptions),
        (task.sensor.operator_class, options.PythonSensorOptions),
        (task.bash.operator_class, options.BashOptions),
        (task.virtualenv.operator_class, options.VirtualenvOptions),
        (task.branch_virtualenv.operator_class, options.VirtualenvOptions),
        (task.external_python.operator_class, options.ExternalPythonOptions),
        (task.branch_external_python.operator_class, options.ExternalPythonOptions),
    ],
)
def test_the_typed_options_are_those_that_the_operator_takes(operator, typed):
    given_by_the_decorator = {"python_callable", "op_args", "op_kwargs", "bash_command"}
    assert set(typed.__annotations__) == argument_names(operator) - given_by_the_decorator - set(OLD_TASK_ARGUMENTS)


def test_the_typed_options_of_a_group_are_those_that_it_takes():
    assert set(options.GroupOptions.__annotations__) == set(inspect.signature(TaskGroup).parameters)


def test_blocking_gives_the_result():
    assert blocking(threaded(len)("abc")) == 3


async def test_blocking_is_refused_on_a_loop():
    with pytest.raises(AirflowFailException, match="Write `await`"):
        blocking(threaded(len)("abc"))
