"""The routes behind the pages for the overview, assets, backfills and stored schedules."""

from datetime import datetime

import pytest
from support.insides import set_limits
from support.serving import api_client
from support.waiting import until

from aioflow import DAG, Asset, AssetAlias, Engine, task
from aioflow.operators import EmptyOperator
from aioflow.sensors import SignalSensor

ORDERS = Asset("orders", "s3://shop/orders")


def asset_dags():
    with DAG("extract") as extract:
        EmptyOperator(task_id="write", outlets=[ORDERS, AssetAlias("exports")])
    with DAG("report", schedule=Asset.ref(name="orders") & Asset("s3://rates")) as report:
        EmptyOperator(task_id="write", outlets=[Asset("s3://rates")])
    with DAG("check") as check:
        EmptyOperator(task_id="read", inlets=[Asset.ref(uri="s3://shop/orders")])
    return [extract, report, check]


async def test_assets_are_listed_searched_and_drawn_without_their_code(home):
    async with Engine(asset_dags(), home=home) as engine, Engine(home=home, lead=False) as client:
        await (await engine.trigger("extract", run_id="r")).wait()
        async with api_client(client) as api:
            await api.post("/assets/events", json={"uri": "orders", "extra": {"rows": 7}})
            listed = (await api.get("/assets")).json()["assets"]
            assert [(*list(one.values())[:-1], bool(one["updated_at"])) for one in listed] == [
                ("exports", None, True, ["extract"], [], [], False),
                ("orders", "s3://shop/orders", False, ["extract"], ["report"], ["check"], True),
                ("s3://rates", "s3://rates", False, ["report"], ["report"], [], False),
            ]
            for query, total in (("search=SHOP+check", 1), ("dag_id=report", 2), ("search=none", 0)):
                assert (await api.get(f"/assets?{query}")).json()["total_entries"] == total
                assert (await api.get(f"/assets/graph?{query}")).json()["drawn"] == total
            events = (await api.get("/assets/events?asset=orders")).json()["asset_events"]
            assert [(one["extra"], one["run_id"]) for one in events] == [({"rows": 7}, None), ({}, "r")]
            assert (await api.get("/assets/events?asset=ordres")).status_code == 404
            graph = (await api.get("/assets/graph")).json()
            x = {node["label"]: node["x"] for node in graph["nodes"]}
            assert x["extract"] < x["orders"] < x["check"] and x["orders"] < x["report"]
            assert sorted(link["only_reads"] for link in graph["links"]) == [False] * 5 + [True]
    with DAG("extract") as without_outlets:
        EmptyOperator(task_id="write")
    async with Engine([without_outlets], home=home) as engine:
        assert (await engine.assets()).total == 0


async def test_each_of_many_unrelated_assets_is_drawn_beside_its_dag(home):
    dags = [DAG(f"fills{number}") for number in range(60)]
    for number, dag in enumerate(dags):
        EmptyOperator(task_id="write", outlets=[Asset(f"table{number}")], dag=dag)
    async with Engine(dags, home=home) as engine, api_client(engine) as api:
        boxes = {node["label"]: node for node in (await api.get("/assets/graph")).json()["nodes"]}
    for number in range(60):
        dag, asset = boxes[f"fills{number}"], boxes[f"table{number}"]
        assert dag["y"] == asset["y"] and 0 < asset["x"] - dag["x"] - dag["width"] < 100


async def test_the_runs_that_failed_of_one_cause_are_cleared_together(home):
    outages = {"down", "full"}
    with DAG("sync") as dag:

        @task
        async def call(params):
            if params["error"] in outages:
                raise OSError(params["error"])

        call()
    async with Engine([dag], home=home) as engine, api_client(engine) as api:
        runs = await engine.trigger_many(dag, [{"error": "down"}] * 12 + [{"error": "full"}])
        assert {await run.wait() for run in runs} == {"failed"}
        found = (await api.get("/attention?kind=failed&limit=1")).json()
        [down] = found["concerns"]
        assert (found["total_entries"], found["kinds"], len(down["affected"])) == (2, {"failed": 13}, 10)
        outages.clear()
        for dry_run in (True, False):
            cleared = await api.post(f"/attention/{down['id']}/clear", json={"dry_run": dry_run})
            assert cleared.json() == {"runs": 12, "dry_run": dry_run}
        assert [await run.wait() for run in runs] == ["success"] * 12 + ["failed"]
        assert (await api.post(f"/attention/{down['id']}/clear", json={})).status_code == 404
        steps = (await api.get("/attention/activity?period=1h")).json()["steps"]
        assert (len(steps), sum(step["runs_failed"] for step in steps)) == (60, 13)


async def test_backfills_of_all_dags_are_listed_and_searched(home):
    dags = [
        DAG(name, schedule="@yearly", start_date=datetime(2020, 1, 1), catchup=False) for name in ("Sales", "stock")
    ]
    for dag in dags:
        EmptyOperator(task_id="work", dag=dag)
    async with Engine(dags, home=home) as engine, api_client(engine) as api:
        await (await engine.backfill("Sales", "2020-01-01", "2021-01-01")).wait()
        await engine.pause("stock")
        waiting = await engine.backfill("stock", "2020-01-01", "2021-01-01")
        for query, names in (
            ("order_by=-id", ["stock", "Sales"]),
            ("search=sal", ["Sales"]),
            ("state=running", ["stock"]),
        ):
            assert [one["dag_id"] for one in (await api.get(f"/backfills?{query}")).json()["backfills"]] == names
        assert [one.id for one in await engine.backfills(search="RUNNING")] == [waiting.id]
        assert "paused" in (await api.get(f"/backfills/{waiting.id}/why")).json()["why"]


async def test_schedules_are_searched_by_words(engine, api):
    for name in ("acme-daily", "daily-Émile", "weekly"):
        await engine.set_schedule(name, "orders", "@yearly")
    page = (await api.get("/schedules?search=daily")).json()
    assert [one["name"] for one in page["schedules"]] == ["acme-daily", "daily-Émile"]
    assert (await engine.schedules("orders", search="daily-É")).total == 1


async def test_changing_part_of_a_schedule_keeps_the_rest(home, clock):
    with DAG("report") as dag:
        EmptyOperator(task_id="work")
    async with Engine([dag], home=home, clock=clock) as engine, api_client(engine) as api:
        await engine.set_schedule("acme", dag, 60, conf={"id": 2**60 + 1}, labels={"tenant": "acme"})
        assert (await api.patch("/schedules/acme", json={"paused": True})).json()["next_run"] is None
        await clock.advance(600)
        assert (await api.patch("/schedules/acme", json={"schedule": "not cron"})).status_code == 400
        assert (await api.patch("/schedules/acme", json={"timezone": "Nowhere/Land"})).status_code == 400
        assert (await api.patch("/schedules/nobody", json={"paused": True})).status_code == 404
        await api.patch("/schedules/acme", json={"paused": False, "schedule": 3600.0})
        await clock.advance(3600)
        [run] = (await engine.runs()).items
        assert (run.conf, run.labels["tenant"]) == ({"id": 2**60 + 1}, "acme")


@pytest.mark.parametrize("size", [1, 5000])
async def test_a_failed_task_needs_a_person_before_its_run_has_ended(home, monkeypatch, size):
    set_limits(monkeypatch, scan_slice=size)
    outages = ["the shop is shut"]

    @task
    async def buy():
        if outages:
            raise OSError(outages[0])

    with DAG("order") as dag:
        buy(), SignalSensor(task_id="paid", signal="paid")
    async with Engine([dag], home=home) as engine, api_client(engine) as api:
        run = await engine.trigger("order", run_id="one")
        [concern] = await until(engine.attention)
        assert (concern.cause, concern.affected) == ("OSError: the shop is shut", [("order", "one", "buy")])
        outages.clear()
        assert (await api.post(f"/attention/{concern.id}/clear", json={"dry_run": False})).json()["runs"] == 1
        assert await engine.attention() == []
        await engine.send("paid")
        assert await run.wait() == "success"
