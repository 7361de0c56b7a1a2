"""DAGs for the tests of the web app and the CLI. This is also a DAG file."""

import asyncio
from datetime import UTC, datetime

from aioflow import DAG, Label, Param, TaskGroup, task
from aioflow.sensors import SignalSensor


def sample_dags():
    params = {"count": Param(3, type="integer", minimum=0), "broken": False}
    with DAG("orders", tags=["sales", "etl"], description="Loads 100% of orders", params=params) as orders:

        @task
        async def extract(ti, params):
            """Reads the **shop**."""
            ti.log.info("reading %s", params.get("say", "the shop"))
            ti.xcom_push("said/it", params.get("say"))
            if params["broken"] and ti.try_number == 1:
                raise ValueError("the shop is shut")
            return list(range(params["count"]))

        @task
        async def double(number):
            return 2 * number

        @task
        async def total(numbers):
            return sum(numbers)

        numbers = extract()
        with TaskGroup("transform"):
            doubled = double.expand(number=numbers)
        doubled >> Label("all") >> total(doubled)

    with DAG("approval", tags=["sales"]) as approval:
        SignalSensor(task_id="approved", signal="ok/{{ run_id }}") >> task(_nothing, task_id="pay")()

    with DAG("daily", schedule="@daily", start_date=datetime(2020, 1, 1, tzinfo=UTC), catchup=True) as daily:
        daily.is_paused_upon_creation = True
        task(_nothing, task_id="tick")()
    return [orders, approval, daily]


async def _nothing():
    await asyncio.sleep(0)


DAGS = sample_dags()
