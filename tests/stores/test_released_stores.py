"""A store written by each release opens whole, and its unfinished runs go on. Those files are never edited."""

import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from stores import desk, shop, trips

from aioflow import Engine
from aioflow.store.schema import MIGRATIONS
from aioflow.testing import VirtualClock

STORES = sorted(Path(__file__).parent.glob("schema-*"))


def test_the_current_schema_has_a_store():
    assert f"schema-{len(MIGRATIONS)}" in [store.name for store in STORES]


@pytest.mark.sqlite
@pytest.mark.parametrize("store", STORES, ids=lambda store: store.name)
async def test_a_released_store_opens_whole_and_goes_on(store, home, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", shop.KEY)
    shutil.copytree(store, home)
    clock = VirtualClock("2030-01-01T02:00")
    async with Engine(shop.DAGS, home=home, clock=clock) as engine:
        finished = await engine.get_run("order", "finished")
        assert (await finished.info()).conf == {"id": (1, 2)}
        assert await finished.xcom("total") == [12, "yes"]
        assert await finished.xcom("fetch", "rich") == shop.RICH
        assert await finished.xcom("fetch", "password") == shop.PASSWORD
        assert [found.state for found in await finished.tries("fetch")] == ["failed", "success"]
        assert "ConnectionError: busy" in await finished.log("fetch", try_number=1)
        for dag_id, kind in (("order", "signal"), ("daily", "time")):
            assert {wait.kind for wait in await engine.waits(dag_id=dag_id)} == {kind}
        async with engine.events("order", since=0, run_id="finished", task_id="fetch") as events:
            states = [(await anext(events)).state for _ in range(4)]
        assert states == ["running", "up_for_retry", "running", "success"]

        await engine.send("ok waiting", "late")
        await clock.advance(timedelta(days=1, hours=11))
        assert await (await engine.get_run("order", "waiting")).xcom("total") == [12, "late"]
        assert await (await engine.get_run("order", "retrying")).xcom("total") == [12, "early"]
        days = [(run.logical_date.day, run.state) for run in (await engine.runs("daily")).items]
        assert days == [(1, "success"), (31, "success"), (30, "success")]
        assert len((await engine.runs("report")).items) == 3

        queued = await engine.get_run("held", "queued")
        assert (await queued.info()).state == "queued"
        await engine.unpause("held")
        assert await queued.wait() == "success"


@pytest.mark.sqlite
@pytest.mark.parametrize("store", STORES[1:], ids=lambda store: store.name)
async def test_loops_requests_and_partitions_go_on(store, home, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", shop.KEY)
    shutil.copytree(store, home)
    clock = VirtualClock(desk.NOW)
    async with Engine(desk.DAGS, home=home, clock=clock) as engine:
        await desk.check_that_it_goes_on(engine, clock)


@pytest.mark.sqlite
@pytest.mark.parametrize("store", STORES[3:], ids=lambda store: store.name)
async def test_steps_messages_children_and_undos_go_on(store, home, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", shop.KEY)
    shutil.copytree(store, home)
    clock = VirtualClock(trips.NOW)
    async with Engine(trips.DAGS, home=home, clock=clock) as engine:
        await trips.check_that_it_goes_on(engine, clock)
