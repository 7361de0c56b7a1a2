"""The example under real uvicorn with 4 workers, and its tenants in one process."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from support.servers import free_port
from support.waiting import until

from aioflow import Engine

EXAMPLE = Path(__file__).parents[2] / "examples" / "order_service"
# Eleven workers start. Each is a fork that has the libraries already, and imports the example anew.
UVICORN = """
import multiprocessing, runpy

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["fastapi", "uvicorn", "aioflow.engine.api.engine", "aioflow.engine.node.leader"])
multiprocessing.get_context = lambda method=None: forks
# uvicorn would wait out its timeout for the answer of a worker that has just been killed.
from uvicorn.supervisors.multiprocess import Process
Process.ping = lambda self, timeout: True
runpy.run_module("uvicorn", run_name="__main__")
"""
NEW_STEP = """

with order:

    @task
    async def thank() -> None:
        pass

    order.get_task("ship") >> thank()
"""


class Service:
    def __init__(self, folder, process, http):
        self.folder, self.process, self.http = folder, process, http

    def log(self):
        return (self.folder / "log").read_text()

    def started(self):
        assert self.process.poll() is None, self.log()
        return self.log().count("Application startup complete")

    async def leader(self):
        async def ask():
            for reply in await asyncio.gather(*(self.http.get("/health") for _ in range(8)), return_exceptions=True):
                if isinstance(reply, httpx.Response) and reply.json()["role"] == "leader":
                    return reply.json()["pid"]

        return await until(ask)


@pytest.fixture
async def service(tmp_path, home):
    folder = shutil.copytree(EXAMPLE, tmp_path / "service", ignore=shutil.ignore_patterns(".aioflow", "__pycache__"))
    flows = folder / "orders.py"
    flows.write_text(flows.read_text().replace('"@hourly", catchup=False', '"* * * * * *", catchup=True'))
    port = free_port()
    argv = [sys.executable, "-c", UVICORN, "app:app", "--workers=4", f"--port={port}", "--no-access-log"]
    argv += ["--timeout-graceful-shutdown=1", "--timeout-worker-healthcheck=60"]
    environment = os.environ | {"AIOFLOW_HOME": str(home)}
    # A new connection for each request, so that they spread over the workers.
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(argv, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            base_url = f"http://127.0.0.1:{port}"
            async with httpx.AsyncClient(base_url=base_url, limits=limits, timeout=90, trust_env=False) as http:
                found = Service(folder, process, http)
                await until(lambda: found.started() == 4)
                yield found
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def test_orders_survive_killed_leaders_and_a_rolling_deploy(service, home):
    http, accepted, streamed, numbers = service.http, [], [], itertools.count()
    enough = asyncio.Event()

    async def place_orders():
        while not enough.is_set():
            order_id = f"o{next(numbers)}"
            with contextlib.suppress(httpx.TransportError):
                reply = await http.post("/tenants/acme/orders", json={"id": order_id, "amount": 5})
                # uvicorn itself answers 500 for a request that outlasts its graceful shutdown.
                if reply.text != "Internal Server Error":
                    assert reply.status_code == 202, reply.text
                    accepted.append(order_id)
            # Together they stay under the provider's rate, or a backlog would have to drain at the end.
            await asyncio.sleep(0.12)

    async def follow_stream():
        while True:
            headers = {"Last-Event-ID": str(streamed[-1][0] if streamed else 0)}
            with contextlib.suppress(httpx.TransportError):
                async with http.stream("GET", "/events", headers=headers) as reply:
                    async for line in reply.aiter_lines():
                        if line.startswith("id: "):
                            seq = int(line[4:])
                        elif line.startswith("data: "):
                            streamed.append((seq, json.loads(line[6:])))

    async def more_orders():
        target = len(accepted) + 8
        await until(lambda: len(accepted) > target or any(placer.done() for placer in placers))

    def ended():
        return {data["order"] for _, data in streamed if (data["step"], data["state"]) == (None, "success")}

    for name in ("granted", "granted", "refused"):
        assert (await http.post("/tenants/acme/orders", json={"id": name, "amount": 5000})).status_code == 202
    assert (await http.post("/tenants/acme/orders", json={"id": "granted", "amount": 1})).status_code == 409
    assert (await http.post("/tenants/acme/orders/absent/decision", json={"approved": True})).status_code == 404
    stream = asyncio.create_task(follow_stream())
    placers = [asyncio.create_task(place_orders()) for _ in range(4)]
    try:
        for _ in range(3):
            await more_orders()
            os.kill(await service.leader(), signal.SIGKILL)
        await until(lambda: service.started() == 7)
        with (service.folder / "orders.py").open("a") as flows:
            flows.write(NEW_STEP)
        service.process.send_signal(signal.SIGHUP)
        await until(lambda: service.started() == 11 and service.log().count("Finished server process") == 4)
        await more_orders()
        enough.set()
        await asyncio.gather(*placers)
        for name in ("granted", "refused"):
            assert (
                await http.post(f"/tenants/acme/orders/{name}/decision", json={"approved": name == "granted"})
            ).is_success
        expected = {f"order.acme.{name}" for name in (*accepted, "granted", "refused")}
        await until(lambda: expected <= ended())
        await until(lambda: expected <= set(re.findall(r"Order (\S+) has ended: success", service.log())))
    finally:
        for each in (stream, *placers):
            each.cancel()
    granted, refused = [
        (await http.get(f"/tenants/acme/orders/{name}")).json()["steps"] for name in ("granted", "refused")
    ]
    assert (granted["ship"], granted["thank"], refused["charge"]) == ("success", "success", "skipped")
    assert "database is locked" not in service.log()

    service.process.terminate()
    assert await asyncio.to_thread(service.process.wait, 60) == 0
    async with Engine(home=home, lead=False) as client:
        dates = sorted(run.logical_date.timestamp() for run in (await client.runs("reconcile", limit=1000)).items)
        assert {later - earlier for earlier, later in itertools.pairwise(dates)} == {1}
        async with client.events("order", since=0) as events:
            assert [(await anext(events)).seq for _ in streamed] == [seq for seq, _ in streamed]


@pytest.fixture
async def shop(home, monkeypatch):
    """A client of the app, its engine, and the charges that have begun. Those of the tenant `slow` wait for `go`."""
    monkeypatch.setenv("AIOFLOW_HOME", str(home))
    monkeypatch.syspath_prepend(EXAMPLE)
    module, charges, go = runpy.run_path(str(EXAMPLE / "app.py")), [], asyncio.Event()
    pay = module["Payments"].charge

    async def charge(self, key, amount):
        charges.append(key)
        if ".slow." in key:
            await go.wait()
        return await pay(self, key, amount)

    module["Payments"].charge = charge
    transport = httpx.ASGITransport(module["app"])
    try:
        async with module["engine"], httpx.AsyncClient(transport=transport, base_url="http://shop/tenants") as http:
            yield http, module["engine"], charges, go
            go.set()
    finally:
        del sys.modules["orders"]


async def test_a_tenant_with_a_backlog_holds_up_no_other(shop):
    http, _, charges, go = shop

    async def shipment(tenant, order_id):
        return (await http.get(f"/{tenant}/orders/{order_id}/shipment?wait=60")).json()

    for tenant, order_id in [*(("slow", f"o{number}") for number in range(8)), ("quick", "o0")]:
        assert (await http.post(f"/{tenant}/orders", json={"id": order_id, "amount": 5})).status_code == 202
    assert await shipment("quick", "o0") == {"receipt": "receipt-order.quick.o0"}
    assert sorted(charges) == ["order.quick.o0", "order.slow.o0", "order.slow.o1", "order.slow.o2"]
    assert (await http.get("/quick/orders")).json() == {"o0": "success"}
    assert (await http.get("/slow/orders")).json() == {f"o{number}": "running" for number in range(8)}
    assert (await http.get("/quick/orders/o1")).status_code == 404
    assert (await http.get("/slow/orders/o7/shipment?wait=1")).status_code == 202
    go.set()
    assert await shipment("slow", "o7") == {"receipt": "receipt-order.slow.o7"}

    await http.post("/quick/orders", json={"id": "large", "amount": 5000})
    await http.post("/quick/orders/large/decision", json={"approved": False})
    assert await shipment("quick", "large") is None


async def test_each_tenant_has_its_own_schedule(shop):
    http, engine, _, _ = shop

    async def sent(tenant):
        return (await engine.runs("statement", states=["success"], labels={"tenant": tenant})).items

    assert (await http.put("/often/statements", json={"cron": "* * * * * *"})).status_code == 204
    assert (await http.put("/oslo/statements", json={"cron": "0 6 * * *", "timezone": "Europe/Oslo"})).is_success
    assert (await http.put("/vague/statements", json={"cron": "now and then"})).status_code == 422
    assert (await until(lambda: sent("often")))[0].conf == {"tenant": "often"}
    assert (await http.delete("/often/statements")).status_code == 204
    assert [(each.name, each.timezone) for each in (await engine.schedules()).items] == [
        ("statement-oslo", "Europe/Oslo")
    ]
