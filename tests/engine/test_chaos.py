"""Runs on PostgreSQL under every fault at once: with Dask, and with processes that work for the leader.

CHAOS_RUNS sets the size and CHAOS_SEED the order.
"""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from math import inf
from operator import itemgetter

import asyncpg
import pytest
from support.dag_files import write
from support.dask_cluster import DaskCluster
from support.node import start_node
from support.proxy import Proxy
from support.servers import PASSWORD, Postgres
from support.waiting import until

from aioflow import Engine

RUNS = int(os.environ.get("CHAOS_RUNS", "250"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
LEASE = 3

FLOWS = """
import time
from datetime import UTC, datetime
from pathlib import Path
from aioflow import DAG, task

def note(ti):
    with open(Path(__file__).with_name("ledger"), "a") as ledger:
        ledger.write(f"{ti.dag_id} {ti.run_id} {ti.task_id} {ti.try_number} {time.time()}\\n")

@task
async def first(ti, params):
    note(ti)
    return params["n"]

@task(queue="far")
def square(n, ti):
    note(ti)
    time.sleep(0.01)
    return n * n

@task
async def last(n, ti):
    note(ti)
    return n + 1

RETRIES = {"retries": 20, "retry_delay": 0}
with DAG("work", default_args=RETRIES) as work:
    last(square(first()))
with DAG("tick", schedule=1, start_date=datetime.fromtimestamp(%d, UTC), default_args=RETRIES) as tick:
    last(0)
"""

# The server's own record of who led, who wrote, and any change to a task that had finished, but for its undo's notes.
AUDIT = """
    CREATE TABLE public.terms (epoch BIGINT, who TEXT);
    CREATE TABLE public.writes (epoch BIGINT, who TEXT);
    CREATE TABLE public.undone (run BIGINT, task_id TEXT);
    CREATE FUNCTION public.term() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.terms VALUES (NEW.epoch, session_user); RETURN NULL; END';
    CREATE FUNCTION public.wrote() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.writes SELECT epoch, session_user FROM fence; RETURN NULL; END';
    CREATE FUNCTION public.undid() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO public.undone VALUES (OLD.run, OLD.task_id); RETURN NULL; END';
    CREATE TRIGGER audit AFTER UPDATE OF epoch ON lease FOR EACH ROW EXECUTE FUNCTION public.term();
    CREATE TRIGGER audit_undone AFTER UPDATE ON tasks FOR EACH ROW
        WHEN (OLD.state = 'success' AND to_jsonb(OLD) - 'extra' != to_jsonb(NEW) - 'extra')
        EXECUTE FUNCTION public.undid();
""" + "".join(
    f"CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON {table} EXECUTE FUNCTION public.wrote();"
    for table in ("runs", "tasks", "tries", "events", "logs", "schedules")
)


class World:
    def __init__(self, stack, folder, flows):
        self.stack, self.folder = stack, folder
        self.random = random.Random(SEED)
        self.file = write(folder / "flows.py", flows)
        self.postgres = stack.enter_context(Postgres())
        self.proxy = stack.enter_context(Proxy(self.postgres.url))
        self.nodes = {}

    async def sql(self, text, many=False):
        connection = await asyncpg.connect(self.postgres.url, server_settings={"search_path": "aioflow"})
        try:
            return await connection.execute(text) if many else list(map(tuple, await connection.fetch(text)))
        finally:
            await connection.close()

    async def add_node(self, **settings):
        name = f"node{len(self.nodes)}"
        await self.sql(f"CREATE ROLE {name} SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
        database = self.proxy.url.replace("//postgres:", f"//{name}:")
        node = start_node(self.file, self.folder / name, database=database, **{"lease": LEASE, **settings})
        self.stack.callback(kill, node)
        self.nodes[name] = node
        await until(lambda: "ready" in (self.folder / name / "output").read_text())
        return node

    async def leader(self, besides=None):
        sql = "SELECT who FROM public.terms JOIN lease USING (epoch) WHERE expires > now()"
        while not (found := await self.sql(sql)) or self.nodes.get(found[0][0], besides) is besides:
            await asyncio.sleep(0.05)
        return self.nodes[found[0][0]]


def kill(node):
    node.kill()
    node.wait()


class DaskWorld(World):
    def __init__(self, stack, folder):
        super().__init__(stack, folder, FLOWS % time.time())
        self.dask = stack.enter_context(DaskCluster())
        self.dask.start_scheduler()

    async def add_node(self):
        return await super().add_node(queues=f"far={self.dask.address}")

    async def work_on_dask(self):
        """Faults strike while tries are under way there."""
        ledger = self.folder / "ledger"
        seen = ledger.stat().st_size
        with ledger.open() as lines:
            lines.seek(seen)
            await until(lambda: " square " in lines.read())

    async def kill_leader(self):
        leader = await self.leader()
        kill(leader)
        await self.add_node()
        await self.leader(besides=leader)

    async def freeze_leader(self):
        leader = await self.leader()
        leader.send_signal(signal.SIGSTOP)
        await self.leader(besides=leader)
        await asyncio.sleep(self.random.uniform(0, 0.5))
        leader.send_signal(signal.SIGCONT)

    async def restart_postgres(self):
        # SIGQUIT is a crash: the server recovers from its log.
        self.postgres.stop_signal = self.random.choice([signal.SIGINT, signal.SIGQUIT])
        await asyncio.to_thread(self.postgres.stop)
        await asyncio.sleep(self.random.uniform(0, LEASE))
        await asyncio.to_thread(self.postgres.start)

    async def lose_reply(self):
        self.proxy.lose_reply = self.random.choice(["close", "hang"])
        await until(lambda: self.proxy.lose_reply is None)

    async def kill_worker(self):
        self.dask.kill(self.random.choice(self.dask.workers))
        self.dask.add_worker(wait=False)


@pytest.mark.timeout(180 + RUNS // 10)
async def test_every_run_ends_right_whatever_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", "one key for all hosts")
    (tmp_path / "ledger").touch()
    with ExitStack() as stack:
        world = DaskWorld(stack, tmp_path)
        faults = [world.kill_leader, world.freeze_leader, world.restart_postgres, world.lose_reply, world.kill_worker]
        faults *= max(1, RUNS // 2000)
        world.random.shuffle(faults)
        async with Engine(home=tmp_path / "client", database=world.postgres.url, lead=False, lease=LEASE) as client:
            await world.sql(AUDIT, many=True)
            for _ in range(2):
                world.dask.add_worker(wait=False)
                await world.add_node()
            triggers = []
            for turn, fault in enumerate(faults):
                numbers = range(turn, RUNS, len(faults))
                triggers += [asyncio.create_task(client.trigger("work", conf={"n": n})) for n in numbers]
                await world.work_on_dask()
                await asyncio.sleep(world.random.uniform(0, len(numbers) / 1000))
                await fault()
            runs = await asyncio.gather(*triggers)
            assert Counter([await run.wait() for run in runs]) == {"success": RUNS}
            await client.pause("tick")
        assert world.proxy.lost == len(faults) // 5
        ends = Counter(node.poll() for node in world.nodes.values())
        assert ends == {None: 2, -signal.SIGKILL: len(faults) // 5}
        ledger = [line.split() for line in (tmp_path / "ledger").read_text().splitlines()]
        await check(world.sql, ledger, freezes=len(faults) // 5)


async def check(sql, ledger, freezes):
    results = await sql(
        "SELECT conf, result FROM runs JOIN tasks ON run = key WHERE (dag_id, task_id) = ('work', 'last')"
    )
    assert sorted((json.loads(conf)["n"], int(result)) for conf, result in results) == [
        (n, n * n + 1) for n in range(RUNS)
    ]

    tries = Counter(tuple(line[:4]) for line in ledger)
    assert [attempt for attempt, starts in tries.items() if starts > 1] == []
    finished = await sql(
        "SELECT dag_id, run_id, task_id, try_number, tasks.ended_at FROM runs JOIN tasks ON run = key "
        "WHERE tasks.state = 'success'"
    )
    ends = {row[:3]: row[3:] for row in finished}
    late = []
    for *name, number, began in ledger:
        if tuple(name) in ends:
            last_try, ended = ends[tuple(name)]
            assert int(number) <= last_try, f"{name} ran after it had finished"
            late += [name] * (float(began) > ended)
    # A freeze can catch one coroutine between its start and its first line.
    assert len(late) <= freezes and "square" not in [task_id for *_, task_id in late], late
    assert await sql("SELECT * FROM public.undone") == []

    dates = await sql("SELECT logical_date FROM runs WHERE dag_id = 'tick' ORDER BY 1")
    assert {later - earlier for (earlier,), (later,) in pairwise(dates)} == {1}

    assert await sql("SELECT * FROM public.writes EXCEPT SELECT * FROM public.terms") == []
    [(writers,)] = await sql("SELECT count(DISTINCT epoch) FROM public.writes")
    assert writers >= 3
    [(count, last_seq)] = await sql("SELECT sum(json_array_length(events::json)), max(last_seq) FROM events")
    assert count == last_seq
    print(f"{len(ledger)} starts, {len(ends)} finished tasks, {len(dates)} intervals, {writers} leaders")


# Each try notes its start and its end. It lasts for as long as the file `hold` exists, so a fault always meets some.
SHARED_FLOWS = """
import asyncio, os, time
from pathlib import Path
from aioflow import DAG, Limit, task

def note(what, ti):
    with open(Path(__file__).with_name("ledger"), "a") as ledger:
        ledger.write(f"{what} {ti.run_id} {ti.task_id} {ti.try_number} {os.getpid()} {time.time()}\\n")

async def take_back(result, ti):
    note("undone", ti)

@task
async def verdict(result, params):
    assert not params["fails"]
    return result

@task(limits=[Limit("shared", slots=%d)], retries=20, retry_delay=0, undo=take_back)
async def work(before, ti):
    note("start", ti)
    try:
        while Path(__file__).with_name("hold").exists():
            await asyncio.sleep(0.02)
    finally:
        note("end", ti)
    return [*before, [ti.try_number, os.getpid()]]

with DAG("work") as dag:
    verdict(work.override(task_id="second")(work.override(task_id="first")([])))
"""
SLOTS = 6


class SharedWorld(World):
    """The processes that may lead run no task. It takes both workers to fill the limit's slots."""

    def __init__(self, stack, folder):
        super().__init__(stack, folder, SHARED_FLOWS % SLOTS)
        self.workers = []
        self.silenced = {}
        """When each worker was killed or frozen, by its process id."""
        self.spared = {}
        """The tries that were under way when only a leader was lost."""

    async def add_leader(self):
        await self.add_node(work="no")

    async def add_worker(self, lease=600):
        """Only one that is to lose its lease has a short one, so that a slow machine interrupts no other."""
        self.workers.append(await self.add_node(lead="no", work="yes", parallelism=SLOTS - 2, grace=0, lease=lease))

    def ledger(self):
        lines = map(str.split, (self.folder / "ledger").read_text().split("\n")[:-1])
        return [(what, (run, task, int(number)), int(pid), float(at)) for what, run, task, number, pid, at in lines]

    async def under_way(self):
        """The tries that have started and not ended, and that the store has as running, with their processes."""
        sql = "SELECT run_id, task_id, try_number FROM runs JOIN tasks ON run = key WHERE tasks.state = 'running'"
        running = set(await self.sql(sql))
        found = {name: what == "start" and name in running and pid for what, name, pid, _ in self.ledger()}
        return {name: pid for name, pid in found.items() if pid}

    async def all_slots_taken(self):
        async def are_taken():
            return len(tries := await self.under_way()) >= SLOTS and tries

        return await until(are_taken)

    async def lose_leader(self, how):
        await self.add_leader()
        self.spared |= await self.all_slots_taken()
        leader = await self.leader()
        leader.send_signal(how)
        await self.leader(besides=leader)
        leader.send_signal(signal.SIGCONT)

    async def lose_worker(self, how):
        tries, worker = await self.all_slots_taken(), self.workers.pop()
        if how != signal.SIGTERM:
            self.silenced[worker.pid] = time.time()
        worker.send_signal(how)

        async def are_given_to_others():
            return not any(tries.get(name) == worker.pid for name in await self.under_way())

        assert worker.pid in tries.values()
        await until(are_given_to_others)
        return worker

    async def freeze_worker(self):
        """It wakes when others have its tasks, and may then end its own tries at once."""
        lasting = self.workers.pop()
        await self.add_worker(lease=LEASE)
        lasting.terminate()
        await until(lambda: lasting.poll() is not None)
        frozen = await self.lose_worker(signal.SIGSTOP)
        (self.folder / "hold").unlink()
        frozen.send_signal(signal.SIGCONT)
        frozen.terminate()
        await until(lambda: frozen.poll() is not None)


@pytest.mark.timeout(300)
async def test_attempts_in_other_processes_end_right_whatever_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOFLOW_SECRET_KEY", "one key for all hosts")
    (tmp_path / "ledger").touch()
    with ExitStack() as stack:
        world = SharedWorld(stack, tmp_path)
        faults = [partial(world.lose_leader, how) for how in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)]
        faults += [partial(world.lose_worker, how) for how in (signal.SIGKILL, signal.SIGTERM)] + [world.freeze_worker]
        faults *= max(1, RUNS // 2000)
        world.random.shuffle(faults)
        async with Engine(home=tmp_path / "client", database=world.postgres.url, lead=False, lease=LEASE) as client:
            await world.sql(AUDIT, many=True)
            await world.add_leader()
            results, failed = {}, []
            for fault in faults:
                while len(world.workers) < 2:
                    await world.add_worker()
                (tmp_path / "hold").touch()
                runs = await asyncio.gather(*(client.trigger("work", {"fails": n % 3 == 0}) for n in range(3 * SLOTS)))
                await fault()
                (tmp_path / "hold").unlink(missing_ok=True)
                failed += [run.run_id for run in runs if await run.wait() == "failed"]
                results |= {run.run_id: await run.xcom("second") for run in runs}
        await check_shared(world, results)
        assert len(failed) == SLOTS * len(faults)
        undone = sorted(
            dict.fromkeys(name[:2] for what, name, *_ in world.ledger() if what == "undone"), key=itemgetter(0)
        )
        assert undone == [(run, f"{task}:undo") for run in sorted(failed) for task in ("second", "first")]


async def check_shared(world, results):
    ledger = world.ledger()
    starts = {name: (pid, at) for what, name, pid, at in ledger if what == "start"}
    ends = {name: at for what, name, _, at in ledger if what == "end"}
    assert len(starts) == sum(what == "start" for what, *_ in ledger), "a try ran twice"

    # The result that counts is that of the last try, from the process that ran it.
    rows = await world.sql("SELECT run_id, task_id, try_number FROM runs JOIN tasks ON run = key")
    last = {(run, task): number for run, task, number in rows}
    assert all(number <= last[run, task] for run, task, number in starts)
    for run, result in results.items():
        assert result == [[last[run, task], starts[run, task, last[run, task]][0]] for task in ("first", "second")]
    assert await world.sql("SELECT * FROM public.undone") == []
    assert await world.sql("SELECT * FROM public.writes EXCEPT SELECT * FROM public.terms") == []
    assert await world.sql("SELECT * FROM assignments") == []

    assert world.spared and all(last[run, task] == number for run, task, number in world.spared)
    assert any(number > 1 for number in last.values())

    # A try in a process that is dead or frozen does not run.
    changes = []
    for name, (pid, began) in starts.items():
        ended = min(ends.get(name, inf), world.silenced.get(pid, inf))
        changes += [(began, 1), (ended, -1)] if began < ended else []
    assert max(accumulate(change for _, change in sorted(changes))) == SLOTS
