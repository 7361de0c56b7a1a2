"""A sensor, a retry and a branch. Run it with `aioflow run examples/delivery.py`."""

import asyncio
import shutil
import tempfile
from pathlib import Path

from aioflow import DAG, task
from aioflow.operators import BashOperator
from aioflow.sensors import FileSensor


@task
async def make_inbox() -> str:
    return tempfile.mkdtemp(prefix="inbox-")


@task
async def supplier(inbox: str) -> None:
    await asyncio.sleep(0.5)
    Path(inbox, "orders.csv").write_text("301.27\n433.21\n502.22\n")


@task(retries=2, retry_delay=0.5)
def add_up(path: str, ti) -> float:
    if ti.try_number == 1:
        raise ConnectionError("the ledger is busy")
    return round(sum(map(float, Path(path).read_text().split())), 2)


@task.branch
async def judge(total: float, params) -> str:
    return "large" if total > params["threshold"] else "small"


@task
def remove_inbox(inbox: str) -> None:
    shutil.rmtree(inbox)


with DAG("delivery", params={"threshold": 1000}, doc_md=__doc__):
    inbox = make_inbox()
    supplier(inbox)
    arrived = FileSensor(task_id="arrived", filepath="{{ ti.xcom_pull('make_inbox') }}/*.csv", settle=0.2, timeout=30)
    inbox >> arrived
    total = add_up(arrived.output)
    reports = [
        BashOperator(task_id=size, bash_command="echo A " + size + " delivery: {{ ti.xcom_pull('add_up') }}")
        for size in ("large", "small")
    ]
    judge(total) >> reports >> remove_inbox(inbox).as_teardown(setups=inbox)
