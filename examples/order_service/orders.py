"""The order service's workflows."""

from pydantic import BaseModel, Field

from aioflow import DAG, task
from aioflow.operators import EmptyOperator
from aioflow.sensors import SignalSensor

APPROVAL_ABOVE = 1000


class Order(BaseModel):
    id: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    amount: int = Field(gt=0)


@task.branch
async def route(params: dict) -> str:
    return "approval" if params["amount"] > APPROVAL_ABOVE else "small_order"


@task.short_circuit
async def approved(decision: dict) -> bool:
    return decision["approved"]


@task(retries=5, retry_delay=2, retry_exponential_backoff=True, trigger_rule="none_failed_min_one_success")
async def charge(params: dict, payments) -> str:
    # A crash can make a task run twice, so the provider gets a key by which to tell.
    return await payments.charge(key=params["id"], amount=params["amount"])


@task
async def ship(receipt: str) -> str:
    return f"shipped against {receipt}"


with DAG("order") as order:
    approval = SignalSensor(task_id="approval", signal="decision-{{ run_id }}", timeout=3 * 24 * 3600)
    small_order = EmptyOperator(task_id="small_order")
    route() >> [approval, small_order]
    receipt = charge()
    [approved(approval.output), small_order] >> receipt
    ship(receipt)


with DAG("reconcile", schedule="@hourly", catchup=False) as reconcile:

    @task
    async def settle(payments) -> None:
        await payments.settle()

    settle()
