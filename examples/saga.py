"""An order that reserves stock, charges a card and ships. If shipping fails, the other two are undone.

    python examples/saga.py order-1 Oslo        # succeeds
    python examples/saga.py order-2 Atlantis    # is refunded and released

Kill it at any point, and give the same command again. It goes on where it was.
"""

import asyncio
import sqlite3
import sys

from aioflow import DAG, AirflowFailException, Engine, RunFailed, task


class Services:
    """Stands in for a warehouse, a bank and a carrier. Like real ones, they act once for each idempotency key."""

    def __init__(self, path: str) -> None:
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.execute("CREATE TABLE IF NOT EXISTS actions (id INTEGER PRIMARY KEY, key UNIQUE, action)")

    async def call(self, action: str, key: str) -> int:
        self._database.execute("INSERT OR IGNORE INTO actions (key, action) VALUES (?, ?)", (key, action))
        print(action, flush=True)
        # The reply takes a while, and a crash meanwhile loses it.
        await asyncio.sleep(0.3)
        return self._database.execute("SELECT id FROM actions WHERE key = ?", (key,)).fetchone()[0]


@task(retries=5, retry_delay=1)
async def release(reservation: int, services: Services, ti) -> None:
    await services.call(f"release reservation {reservation}", ti.idempotency_key)


@task(undo=release)
async def reserve(services: Services, ti) -> int:
    return await services.call("reserve stock", ti.idempotency_key)


@task(retries=5, retry_delay=1)
async def refund(payment: int, services: Services, ti) -> None:
    await services.call(f"refund payment {payment}", ti.idempotency_key)


@task(undo=refund)
async def charge(services: Services, ti) -> int:
    return await services.call("charge card", ti.idempotency_key)


@task
async def ship(params, services: Services, ti) -> int:
    if params["city"] == "Atlantis":
        raise AirflowFailException("Nobody delivers to Atlantis.")
    return await services.call(f"ship to {params['city']}", ti.idempotency_key)


with DAG("order", params={"city": "Oslo"}) as order:
    reserve() >> charge() >> ship()


async def main(order_id: str, city: str) -> None:
    async with Engine([order], resources={"services": Services("services.db")}) as engine:
        run = await engine.trigger(order, {"city": city}, run_id=order_id)
        try:
            print("Shipped as parcel", await run.result())
        except RunFailed as failure:
            print("Failed at", failure.task_id)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
