"""All that the model test knows of the engine's insides."""

import asyncio
import sqlite3

import aiosqlite

from aioflow.exceptions import EngineStopped
from aioflow.store import sqlite, sqlite_thread

# These bring what happens only to large runs, such as paging out, within reach of small ones.
SMALL_LIMITS = {
    "core.mappings.QUEUED_AHEAD": 1,
    "engine.runs.commits.BURST": 1,
    "engine.runs.run_loader.PAGE": 1,
    "engine.runs.run_loader.BACKLOG": 2,
    "engine.runs.lifecycle.BACKLOG": 2,
    "engine.runs.run_loader.HORIZON": 6,
}


def shrink_limits(monkeypatch, rng):
    shrunk = [name for name in SMALL_LIMITS if rng.random() < 0.5]
    for name in shrunk:
        monkeypatch.setattr(f"aioflow.{name}", SMALL_LIMITS[name])
    if "engine.runs.run_loader.PAGE" in shrunk:
        for name in ("run_cache", "run_limits"):
            monkeypatch.setattr(f"aioflow.engine.runs.{name}.PAGE", 1)
    if "engine.runs.run_loader.BACKLOG" in shrunk:
        for name in ("BACKLOG", "LINE_BYTES", "LARGE_RESULT"):
            monkeypatch.setattr(f"aioflow.engine.runs.overflow.{name}", 1)
    # The virtual clock stands still for this many real seconds when a stopped task goes on running.
    monkeypatch.setattr("aioflow.engine.execution.attempts.STOP_GRACE", 0.001)
    return shrunk


def take_sqlite_off_its_threads(monkeypatch, rng):
    """Each call then takes a drawn number of the loop's turns. That is quicker, and a seed's races repeat."""

    class Connection:
        def __init__(self, connection):
            self._connection, self._turn, self._pending = connection, asyncio.Lock(), set()

        async def execute_fetchall(self, serving):
            """In place of the loop that takes jobs in a thread."""
            await asyncio.sleep(0)

        def put(self, job):
            self._pending.add(turn := asyncio.create_task(self._run(job)))
            turn.add_done_callback(self._pending.discard)

        async def _run(self, job):
            async with self._turn:
                for _ in range(rng.choice([0, 0, 0, 1, 6])):
                    await asyncio.sleep(0)
                woken, job.woken = job.woken, asyncio.Future()
                job.run(self._connection)
                for _ in range(rng.choice([1, 1, 1, 2, 6])):
                    await asyncio.sleep(0)
                sqlite_thread._wake(woken)

        async def close(self):
            await asyncio.gather(*self._pending)
            self._connection.close()

    async def connect(path, **options):
        return Connection(sqlite3.connect(path, **options))

    class Thread(sqlite._Thread):
        def __init__(self, connection, path):
            super().__init__(connection, path)
            self._jobs = connection

    monkeypatch.setattr(aiosqlite, "connect", connect)
    monkeypatch.setattr(sqlite, "_Thread", Thread)
    # No thread could end a job while the loop blocks for it.
    monkeypatch.setattr(sqlite_thread._Job, "wait", lambda job: None)


async def deploy(engine, dag):
    """What a reload does with a changed file."""
    if engine._running.leader is None:
        raise EngineStopped("The engine has died.")
    await engine._running.leader.catalog.load([dag])


def last_seq(engine):
    return engine._running.hub.last_seq


async def sleep(ti, seconds):
    """Sleep in virtual time, so that the clock knows not to wait for the task."""
    await ti.host.sleep(seconds)


def stored_id(ti):
    """The id that events show, with the iteration of a loop."""
    return ti.task.stored_id


def _keys(engine):
    leader = engine._running.leader
    return [key for each in leader.limits._names.values() for key in each.keys.values()] if leader else []


def a_limit_waits_for_time(engine):
    """A rate or a rest holds tasks back, and has a timer that will let them go."""
    return any(key.gate.lanes and not key.gate.size and key.gate.timer is not None for key in _keys(engine))


def leftovers(engine, dag_id):
    """What the leader still keeps. With no live run, that is nothing."""
    leader = engine._running.leader
    live = leader.catalog[dag_id]
    counts = {
        "runs in memory": len(leader.run_cache.runs),
        "active runs": live.runs.active,
        "queued runs": live.runs.queued,
        "queued tasks": live.limit.backlog,
        "tasks behind others of their key": max(live.limit.behind, 0),
        "slots of the DAG": live.limit.used,
        "slots of the engine": leader.context.core.admission.used,
        "slots of the pool": leader.context.core.admission.pool("small").used,
        "slots of limits": sum(key.used + key.gate.pending for key in _keys(engine)),
        "lanes of runs": len(leader.run_limits._lanes[dag_id]),
        "stopped attempts": len(leader.attempts.lingering),
    }
    return {what: count for what, count in counts.items() if count}
