"""The DAGs of the stores in this folder. Run as a script, this writes such a store: shop.py HOME."""

import asyncio
import os
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from aioflow import DAG, Asset, Engine, Variable, task
from aioflow.hooks.base import BaseHook
from aioflow.sensors import DateTimeSensor, SignalSensor
from aioflow.testing import VirtualClock

KEY = "the key of the stored fixtures"
PASSWORD = "fixture-pass-1"
RICH = {"day": date(2030, 1, 1), "price": Decimal("1.10"), "pair": (1, b"\0"), 7: {"a" * 1000}}
TOTALS = Asset("totals")


@task(retries=1, retry_delay=3600)
async def fetch(ti):
    ti.log.info("fetching, try %d", ti.try_number)
    if ti.try_number == 1:
        raise ConnectionError("busy")
    ti.xcom_push("rich", RICH)
    ti.xcom_push("password", BaseHook.get_connection("ledger").password)
    return [1, 2, 3]


@task(pool="ledger")
async def double(number):
    return number * int(Variable.get("factor"))


@task(outlets=[TOTALS])
async def total(numbers, approval):
    return [sum(numbers), approval]


with DAG("order") as order:
    total(double.expand(number=fetch()), SignalSensor(task_id="ok", signal="ok {{ run_id }}", timeout=None).output)
with DAG("daily", schedule="@daily", start_date=datetime(2029, 12, 30, tzinfo=UTC)) as daily:
    DateTimeSensor(task_id="noon", target_time="{{ data_interval_end.add(hours=12) }}")
with DAG("report", schedule=[TOTALS]) as report:
    task(lambda: "sent", task_id="send")()
with DAG("held") as held:
    task(lambda: "ran", task_id="only")()

DAGS = [order, daily, report, held]


async def write(home):
    os.environ["AIOFLOW_SECRET_KEY"] = KEY
    clock = VirtualClock("2030-01-01")
    async with Engine(DAGS, home=home, clock=clock) as engine:
        await engine.set_variable("factor", "2")
        await engine.set_connection("ledger", f"postgres://clerk:{PASSWORD}@db.test/ledger")
        await engine.set_pool("ledger", 2)
        await engine.pause("held")
        await engine.trigger("held", run_id="queued")
        await engine.trigger("order", conf={"id": (1, 2)}, run_id="finished")
        await engine.trigger("order", run_id="waiting")
        await engine.send("ok finished", "yes")
        await engine.send("ok retrying", "early")
        await clock.advance(timedelta(hours=2))
        await engine.trigger("order", run_id="retrying")
        await clock.advance()


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
