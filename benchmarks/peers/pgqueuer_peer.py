# /// script
# requires-python = ">=3.11"
# dependencies = ["pgqueuer[asyncpg]==1.6.0"]
# ///
"""pgqueuer on the empty PostgreSQL database in PEER_DATABASE: pgqueuer_peer.py chain|fan|runs N.

It is a bare queue, with no join and no stored result, so each job of a chain enqueues the next. The time runs until
the last job's end is in the database. Start-up and a warm-up chain are not timed.
"""

import asyncio
import json
import os
import sys
import time

import asyncpg
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

BATCH = 500
# How many chains begin at once, and how long each is.
SHAPES = {"chain": lambda n: (1, n), "fan": lambda n: (n, 1), "runs": lambda n: (n, 3)}


async def measure(chains: int, length: int) -> float:
    producer, consumer = [await asyncpg.connect(os.environ["PEER_DATABASE"]) for _ in range(2)]
    queries = Queries(AsyncpgDriver(producer))
    await queries.install()
    manager = QueueManager(Queries(AsyncpgDriver(consumer)))
    ends: asyncio.Queue[None] = asyncio.Queue()

    @manager.entrypoint("step")
    async def step(job: Job) -> None:
        if left := int(job.payload) - 1:
            await queries.enqueue("step", b"%d" % left)
        else:
            ends.put_nowait(None)

    async def run(chains: int, length: int) -> None:
        await queries.enqueue(["step"] * chains, [b"%d" % length] * chains, [0] * chains)
        for _ in range(chains):
            await ends.get()
        while await queries.queue_size():
            await asyncio.sleep(0.002)

    serving = asyncio.create_task(manager.run(batch_size=BATCH))
    await run(1, 3)
    began = time.perf_counter()
    await run(chains, length)
    seconds = time.perf_counter() - began
    manager.shutdown.set()
    await serving
    return seconds


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES or not sys.argv[2].isdigit():
        sys.exit("usage: pgqueuer_peer.py chain|fan|runs N")
    workload, n = sys.argv[1], int(sys.argv[2])
    seconds = asyncio.run(measure(*SHAPES[workload](n)))
    print(json.dumps({"workload": workload, "n": n, "per_s": round(n / seconds)}))
