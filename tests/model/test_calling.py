import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial

import pydantic
import pytest

from aioflow import DAG, BaseOperator, Engine, per_attempt, task
from aioflow.exceptions import DagDefinitionError
from aioflow.operators import PythonOperator


class Order(pydantic.BaseModel):
    id: int


def test_a_parameter_takes_an_argument_then_context_then_a_resource_then_its_default():
    @task
    async def read(ds, db, run_id, limit=10, cache=None):
        return [ds, db, run_id.startswith("manual"), limit, cache]

    with DAG("d") as dag:
        read("mine")
        read(ds="named", db="own", cache="given")
    trial = dag.test(resources={"db": "pool", "cache": "shared"})
    assert trial.xcom("read") == ["mine", "pool", True, 10, "shared"]
    assert trial.xcom("read__1") == ["named", "own", True, 10, "given"]


async def test_a_missing_resource_is_an_error_at_start_up(home):
    with DAG("d") as dag:
        task(lambda item, db, ti: None, task_id="load").expand(item=[1])
    with pytest.raises(DagDefinitionError, match="'db' of task 'load'"):
        async with Engine([dag], home=home):
            pass


def test_arguments_that_cannot_fit_are_refused_at_the_call():
    @task
    def load(table):
        return table

    with DAG("d") as dag:
        with pytest.raises(DagDefinitionError, match="Did you mean 'table'"):
            load(tabel="t")
        with pytest.raises(DagDefinitionError, match="2 positional arguments"):
            load(1, 2)
    assert (dag.tasks, load.function("plain")) == ([], "plain")
    with pytest.raises(AttributeError, match="Did you mean 'branch'"):
        task.brnch  # noqa: B018


def test_callables_of_every_kind():
    class Doubler:
        async def __call__(self, value):
            return value * 2

        @task
        def method(self, value):
            return value + 1

    with DAG("d") as dag:
        PythonOperator(task_id="instance", python_callable=Doubler(), op_args=[2])
        PythonOperator(task_id="builtin", python_callable=max, op_args=[2, 3])
        PythonOperator(task_id="bound", python_callable=partial(lambda ds: ds, ds="kept"))
        PythonOperator(task_id="lazy", python_callable=lambda: asyncio.sleep(0, "awaited"))
        Doubler().method(1)
    trial = dag.test()
    assert [trial.xcom(task_id) for task_id in dag.task_ids] == [4, 3, "kept", "awaited", 2]


def test_subclasses_of_either_kind_can_call_up():
    class Blocking(PythonOperator):
        def execute(self, context):
            return ["blocking", super().execute(context)]

    class Awaiting(PythonOperator):
        async def execute(self, context):
            return ["awaiting", await super().execute(context)]

    class Wrapping(PythonOperator):
        def execute_callable(self):
            return ["wrapping", super().execute_callable()]

    async def coroutine(ti):
        return ti.try_number

    with DAG("d") as dag:
        for kind in (Blocking, Awaiting, Wrapping):
            kind(task_id=f"{kind.__name__}_async", python_callable=coroutine)
            kind(task_id=f"{kind.__name__}_def", python_callable=lambda ti: ti.try_number)
    trial = dag.test()
    assert all(trial.xcom(name) == [name.split("_")[0].lower(), 1] for name in dag.task_ids)


def test_an_operator_can_be_called_in_a_unit_test():
    operator = PythonOperator(task_id="t", python_callable=lambda a, ds: f"{a} {ds}", op_args=["on"])
    assert operator.execute({"ds": "Monday"}) == "on Monday"


def test_one_attempt_does_not_see_what_another_kept():
    class Collect(BaseOperator):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.rows = []

        async def execute(self, context):
            self.rows.append(1)
            return self.rows

    with DAG("d") as dag:
        Collect(task_id="collect")
    assert [dag.test().xcom("collect") for _ in range(2)] == [[1], [1]]


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_per_attempt_resource_wraps_each_try_and_sees_its_error(blocking):
    seen = []

    @asynccontextmanager
    async def transaction():
        opener = asyncio.current_task()
        try:
            yield "tx"
            seen.append("commit")
        except ValueError:
            seen.append("rollback")
            raise
        finally:
            assert asyncio.current_task() is opener

    def work(tx, ti):
        seen.append((tx, threading.current_thread() is not loop_thread))
        if ti.try_number == 1:
            raise ValueError("first try")
        return "done"

    async def async_work(tx, ti):
        return work(tx, ti)

    loop_thread = threading.current_thread()
    with DAG("d") as dag:
        task(work if blocking else async_work, task_id="work", retries=1, retry_delay=0)()
    trial = await dag.test(resources={"tx": per_attempt(transaction)})
    assert seen == [("tx", blocking), "rollback", ("tx", blocking), "commit"]
    assert trial.xcom("work") == "done"


async def test_a_cancelled_thread_keeps_its_resource_until_it_ends(home):
    started, release, closed = threading.Event(), threading.Event(), asyncio.Event()

    @asynccontextmanager
    async def connection():
        try:
            yield
        finally:
            closed.set()

    with DAG("d") as dag:
        task(lambda db: (started.set(), release.wait()), task_id="stuck")()
    async with Engine([dag], home=home, resources={"db": per_attempt(connection)}) as engine:
        run = await engine.trigger("d")
        await asyncio.to_thread(started.wait)
        await run.cancel()
        was_closed = closed.is_set()
        release.set()
        await closed.wait()
    assert not was_closed


def test_a_resource_that_cannot_open_fails_the_try():
    @asynccontextmanager
    async def broken():
        raise OSError("no route")
        yield

    with DAG("d") as dag:
        task(lambda db: 1, task_id="work")()
    assert "no route" in dag.test(resources={"db": per_attempt(broken)}).tasks[0].error


def test_annotated_models_are_validated_from_xcom_and_conf():
    @task
    async def total(first: Order, rest: "list[Order]", params: Order, absent: Order | None = None):
        return [first.id + sum(order.id for order in rest) + params.id, absent]

    with DAG("d") as dag:
        total(task(lambda: Order(id=1), task_id="source")(), [{"id": "2"}], absent=None)
    assert dag.test(run_conf={"id": 4}).xcom("total") == [7, None]
    assert "validation error for Order" in dag.test(run_conf={"id": "x"}).log("total")


def test_results_and_params_can_stand_in_text():
    with DAG("d") as dag:
        source = task(lambda: {"rows": 3}, task_id="source", multiple_outputs=True)()
        source >> task(lambda text: text, task_id="show")(f"{source['rows']} of {dag.param('table', 'a')}")
    assert dag.test(run_conf={"table": "orders"}).xcom("show") == "3 of orders"
    with pytest.raises(TypeError, match="cannot be looped over"):
        list(source)


def test_conditions_stack_and_may_be_async():
    async def wanted(context):
        return context["params"]["wanted"]

    @task.skip_if(lambda context: context["params"]["late"], "Too late.")
    @task.run_if(wanted)
    @task
    async def work():
        return 1

    with DAG("d") as dag:
        work()
    confs = [{"wanted": wanted, "late": late} for wanted, late in ((True, False), (False, False), (True, True))]
    assert [dag.test(run_conf=conf).tasks[0].state for conf in confs] == ["success", "skipped", "skipped"]


def test_retry_on_limits_which_errors_are_retried():
    def fail():
        raise KeyError("gone")

    with DAG("d", default_args={"retries": 1, "retry_delay": 0}) as dag:
        task(fail, task_id="a", retry_on=OSError)()
        task(fail, task_id="b", retry_on=[OSError, LookupError])()
        task(fail, task_id="c", retry_on=lambda error: "gone" in str(error))()
    assert {each.task_id: each.try_number for each in dag.test().tasks} == {"a": 1, "b": 2, "c": 2}
