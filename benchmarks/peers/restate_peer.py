# /// script
# requires-python = ">=3.11"
# dependencies = ["restate-sdk[serve]==1.5.5", "aiohttp", "pydantic", "uvloop"]
# ///
"""Restate on one node, tuned for speed: restate_peer.py chain|fan|runs|order N.

It needs `restate-server` 1.8.1 on the PATH or in RESTATE_SERVER. npm has it as @restatedev/restate-server.
As shipped, each step's result is synced to its log before the handler goes on. Start-up and a warm-up are not timed.
The server looks for a newer release even with telemetry off, so everything runs in a network namespace that has only
loopback. That takes Linux, `unshare` and `ip`.
"""

import asyncio
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta

import aiohttp
import orders
import restate
import uvloop

# The SDK's cost for a step grows with the steps that are open, so a fan goes fastest in batches.
FAN_BATCH = 40
RUNS_IN_FLIGHT = 100
CHARGE = restate.RunOptions(max_attempts=3, initial_retry_interval=timedelta(seconds=orders.RETRY_DELAY))
WORKLOADS = ("chain", "fan", "runs", "order")


async def increment(value: int) -> int:
    return value + 1


async def total(values: list[int]) -> int:
    return sum(values)


def handlers(pay, log):
    service, charged = restate.Service("peer"), set()

    @service.handler()
    async def chain(ctx: restate.Context, n: int) -> int:
        value = 0
        for _ in range(n):
            value = await ctx.run_typed("increment", increment, value=value)
        return value

    @service.handler()
    async def fan(ctx: restate.Context, n: int) -> int:
        root, leaves = await ctx.run_typed("root", increment, value=-1), []
        while left := n - len(leaves):
            batch = [ctx.run_typed("leaf", increment, value=root) for _ in range(min(left, FAN_BATCH))]
            await restate.gather(*batch)
            leaves += [await leaf for leaf in batch]
        return await ctx.run_typed("total", total, values=leaves)

    async def validate(form: dict) -> dict:
        return orders.do_stage("validate", orders.Order.model_validate(form).id, log)

    async def stage(stage_name: str, before: dict) -> dict:
        return orders.do_stage(stage_name, before["id"], log)

    async def charge(before: dict, payment: str) -> dict:
        is_first_try = before["id"] not in charged
        charged.add(before["id"])
        orders.ask_bank(before["id"], is_first_try)
        orders.pay_later(pay, payment)
        return orders.do_stage("charge", before["id"], log)

    @service.handler()
    async def order(ctx: restate.Context, form: dict) -> int:
        value = await ctx.run_typed("validate", validate, form=form)
        value = await ctx.run_typed("reserve", stage, stage_name="reserve", before=value)
        payment, paid = ctx.awakeable()
        value = await ctx.run_typed("charge", charge, CHARGE, before=value, payment=payment)
        await paid
        for name in ("ship", "notify"):
            value = await ctx.run_typed(name, stage, stage_name=name, before=value)
        return value["id"]

    return restate.app([service])


async def measure(workload, n, home, admin, ingress, port):
    connector = aiohttp.TCPConnector(limit=0 if workload == "order" else RUNS_IN_FLIGHT)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as http:

        async def post(path, body, to=ingress):
            async with http.post(f"http://127.0.0.1:{to}/{path}", json=body) as response:
                return await response.json(content_type=None)

        async def once_ready(*request):
            async with asyncio.timeout(120):
                while True:
                    try:
                        return await post(*request)
                    except aiohttp.ClientError:
                        await asyncio.sleep(0.1)

        async def order(number):
            orders.expect(await post("peer/order", orders.order_form(number)), number)

        app = handlers(lambda name: post(f"restate/awakeables/{name}/resolve", {"ok": True}), orders.file_log(home))
        serving = asyncio.create_task(restate.serve(app, host="127.0.0.1", port=port))
        try:
            await once_ready("deployments", {"uri": f"http://127.0.0.1:{port}"}, admin)
            await once_ready("peer/chain", 3)
            if workload == "order":
                return await orders.sustain(order, n)
            calls = [("peer/chain", 3)] * n if workload == "runs" else [(f"peer/{workload}", n)]
            began = time.perf_counter()
            results = await asyncio.gather(*(post(*call) for call in calls))
            seconds = time.perf_counter() - began
        finally:
            serving.cancel()
    orders.expect(results, [size for _, size in calls])
    return {"per_s": round(n / seconds)}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def main(program, workload, n):
    node, admin, ingress, port = free_ports(4)
    settings = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_BIND_PORT": str(node),
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        # Its default of 24 is for many cores, and is no faster on two.
        "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
        "RESTATE_LOG_FILTER": "error,octocrab=off",
    }
    # The SDK logs every failed try.
    logging.disable(logging.ERROR)
    with tempfile.TemporaryDirectory() as home:
        command = [program, "--no-logo", "--base-dir", home]
        with subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr) as server:
            try:
                figures = uvloop.run(measure(workload, n, home, admin, ingress, port))
            finally:
                server.kill()
    print(json.dumps({"workload": workload, "n": n, **figures}))


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in WORKLOADS or not sys.argv[2].isdigit():
        sys.exit(f"usage: restate_peer.py {'|'.join(WORKLOADS)} N")
    if not (program := shutil.which(os.environ.get("RESTATE_SERVER", "restate-server"))):
        sys.exit("There is no restate-server. Put it on the PATH, or its path in RESTATE_SERVER.")
    if not os.environ.get("PEER_IS_ISOLATED"):
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvpe("unshare", [*isolated, sys.executable, *sys.argv], os.environ | {"PEER_IS_ISOLATED": "1"})
    # The server would take it for a setting.
    os.environ.pop("RESTATE_SERVER", None)
    main(program, sys.argv[1], int(sys.argv[2]))
