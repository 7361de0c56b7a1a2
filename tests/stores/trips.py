"""What stores hold from schema 4 on, beside the desk. Run as a script, this writes such a store: trips.py HOME."""

import asyncio
import sys
from dataclasses import dataclass
from datetime import date

from stores import desk

from aioflow import DAG, Engine, publish, receive, run_dag, sleep, task
from aioflow.operators import request_input
from aioflow.testing import VirtualClock

HOUR = 3600
NOW = "2030-01-01T02:02"
done = []
"""What has run in this process."""


@dataclass
class Leg:
    to: str
    day: date
    extras: set[str]


@task(retries=1, retry_delay=HOUR)
async def release(booked, ti):
    done.append(f"release {booked}")
    if booked == "Oslo" and ti.try_number == 1:
        raise ConnectionError("busy")


@task(undo=release)
async def book(leg, *, seats):
    done.append(f"book {leg.to}")
    return leg.to


@task
async def upgrade(seats):
    done.append("upgrade")
    raise LookupError("none left")


@task
async def send(params):
    await sleep(HOUR)
    return f"ticket to {params['to']}"


@task
async def trip():
    legs = [Leg(to, date(2030, 2, 1), {"meal", "bag"}) for to in ("Rome", "Oslo")]
    booked = [await book(leg, seats=2) for leg in legs]
    [refusal] = await asyncio.gather(upgrade(2), return_exceptions=True)
    await publish(booked)
    payment = await receive("pay", timeout=24 * HOUR)
    ticket, answer = await asyncio.gather(run_dag(tickets, {"to": booked[0]}), ask())
    return [repr(refusal), payment.payload, ticket, answer, (await receive("note")).payload]


async def ask():
    return (await request_input(subject="Insure it?", options=["yes", "no"]))["chosen_options"]


with DAG("tickets") as tickets:
    send()
with DAG("trips") as trips:
    trip()

DAGS = [*desk.DAGS, tickets, trips]


async def write(home):
    await desk.write(home)
    clock = VirtualClock(desk.NOW)
    async with Engine(DAGS, home=home, clock=clock) as engine:
        runs = [await engine.trigger(trips, run_id=name) for name in ("unpaid", "paid", "undoing")]
        await clock.advance(60)
        await runs[1].post("note", "window")
        await runs[1].post("pay", 90, id="card-1")
        await runs[2].cancel()
        await clock.advance(60)


async def check_that_it_goes_on(engine, clock):
    done.clear()
    unpaid, paid, undoing = [await engine.get_run("trips", name) for name in ("unpaid", "paid", "undoing")]
    assert not await paid.post("pay", 90, id="card-1")
    await engine.answer("trips", "paid", "trip", "yes")
    await clock.advance(2 * HOUR)
    assert await paid.result() == ["LookupError('none left')", 90, "ticket to Rome", ["yes"], "window"]
    assert [value async for value in paid.updates()] == [["Rome", "Oslo"]]
    assert len((await engine.runs("tickets")).items) == 1
    assert (await undoing.wait(), done) == ("failed", ["release Oslo", "release Rome"])

    done.clear()
    await unpaid.cancel()
    await clock.advance(2 * HOUR)
    assert (await unpaid.wait(), done) == ("failed", ["release Oslo", "release Oslo", "release Rome"])


if __name__ == "__main__":
    # Undos are found by their module's name, which must not be `__main__`.
    from stores.trips import write as write_by_name

    asyncio.run(write_by_name(sys.argv[1]))
