"""The store on a PostgreSQL of its own, with default settings: postgres.py NAME [N].

The workloads are those of throughput.py. A `_beside_peers` form also runs DBOS and pgqueuer on that server, with uv.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import asyncpg
import throughput
from harness import main
from servers import Postgres, start_node

from aioflow import Engine


@contextmanager
def store():
    with Postgres() as server:
        os.environ["AIOFLOW_DATABASE"] = server.url
        yield server.url


async def peer(name, url, workload, n):
    connection = await asyncpg.connect(url)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    script = Path(__file__).parent / "peers" / f"{name}_peer.py"
    output = subprocess.check_output(
        [sys.executable, "-m", "uv", "run", "--quiet", "--script", script, workload, str(n)],
        env=os.environ | {"PEER_DATABASE": f"{url.rpartition('/')[0]}/{name}"},
    )
    return json.loads(output.splitlines()[-1])["per_s"]


def on_postgres(workload, size, peers=()):
    async def measure(n=size):
        with store() as url:
            figures = await workload(n)
            for name in peers:
                rate = figures[f"{name}_per_s"] = await peer(name, url, workload.__name__, n)
                figures[f"times_{name}"] = round(figures["per_s"] / rate, 2)
        return figures

    measure.__name__ = workload.__name__ + ("_beside_peers" if peers else "")
    return measure


async def takeover():
    """Seconds until a standby leads, with the default lease. A frozen leader is one whose death cannot be proved."""
    figures = {}
    with store(), tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "none.py")
        file.touch()
        for name, how in ("stopped_s", signal.SIGTERM), ("killed_s", signal.SIGKILL), ("frozen_s", signal.SIGSTOP):
            with start_node(file, Path(folder, name)) as leader:
                try:
                    while "ready" not in Path(folder, name, "output").read_text():
                        await asyncio.sleep(0.01)
                    async with Engine(home=Path(folder, "standby")) as standby:
                        if standby.is_leader:
                            raise RuntimeError("The first engine did not come to lead.")
                        began = time.perf_counter()
                        leader.send_signal(how)
                        while not standby.is_leader:
                            await asyncio.sleep(0.002)
                        figures[name] = round(time.perf_counter() - began, 2)
                finally:
                    leader.kill()
    return figures


if __name__ == "__main__":
    compared = (throughput.chain, 1000), (throughput.fan, 5000), (throughput.runs, 1000)
    main(
        *(on_postgres(*each) for each in (*compared, (throughput.latency, 500))),
        *(on_postgres(*each, peers=("dbos", "pgqueuer")) for each in compared),
        takeover,
    )
