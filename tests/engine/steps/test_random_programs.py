"""Random programs of durable calls, with a crash or an eviction at any commit, against the same run plainly."""

import asyncio
import os
import random
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import pytest
from support import insides
from support.faults import PowerCut, on_commit
from support.steps import workflow

from aioflow import Engine, EngineStopped, RunEnded, RunFailed, receive, run_dag, sleep, task

# For a longer search, give the first seed and the end, as in STEP_SEEDS="0 2000".
SEEDS = range(*map(int, os.environ.get("STEP_SEEDS", "0 60").split()))


class Refused(Exception):
    pass


def draw(rng, path="p", depth=0, mailbox="m", may_fail=False):
    """A block of statements. Branches that run together have their own names for messages, and a child has none."""
    kinds = ["step"] * 4 + ["sleep", "flaky"] + ["fail"] * may_fail + ["receive", "race"] * bool(mailbox)
    kinds += ["nest", "gather", "group", "try", "child"] * (depth < 3)
    block = []
    for number in range(rng.randint(1, 3) if depth else rng.randint(3, 6)):
        kind, at = rng.choice(kinds), f"{path}.{number}"
        if kind in ("gather", "group"):
            width = rng.choice([2, 2, 3, 12] if depth == 2 else [2, 3])
            inner = [draw(rng, f"{at}/{n}", depth + 1, mailbox and f"{at}/{n}", kind == "gather") for n in range(width)]
        elif kind == "try":
            inner = [draw(rng, f"{at}/{n}", depth + 1, mailbox, may_fail or not n) for n in range(3)]
        elif kind in ("nest", "child"):
            inner = draw(rng, at, depth + 1, mailbox if kind == "nest" else "", may_fail)
        else:
            inner = rng.choice([0, 5, 3600]) if kind == "sleep" else mailbox
        block.append([kind, at, inner])
    return block


def mixed(*values):
    return zlib.crc32(repr(values).encode())


async def interpret(block, value, calls):
    """Each statement's result goes into the next one's arguments, so a wrong answer anywhere shows in the last."""
    for kind, at, inner in block:
        if kind in ("step", "flaky", "fail"):
            value = await calls.work(at, kind, value)
        elif kind == "sleep":
            await calls.sleep(inner)
        elif kind in ("receive", "race"):
            value = mixed(value, await getattr(calls, kind)(inner))
        elif kind in ("nest", "child"):
            value = await getattr(calls, kind)(inner, value)
        elif kind == "gather":
            ended = await asyncio.gather(*(interpret(each, value, calls) for each in inner), return_exceptions=True)
            value = mixed(*ended)
        elif kind == "group":
            async with asyncio.TaskGroup() as group:
                branches = [group.create_task(interpret(each, value, calls)) for each in inner]
            value = mixed(*(branch.result() for branch in branches))
        else:
            try:
                value = await interpret(inner[0], value, calls)
            except Refused as error:
                value = await interpret(inner[1], mixed(error), calls)
            finally:
                value = await interpret(inner[2], value, calls)
    return value


class Plainly:
    def __init__(self, whole=None):
        self.done, self.own = whole.done if whole else {}, {}
        self.undone = whole.undone if whole else {}
        self.taken = Counter()

    async def run(self, block, value):
        try:
            return await interpret(block, value, self)
        except Refused:
            self.undone |= self.own
            raise Refused("run") from None

    async def work(self, at, kind, value):
        self.done[at] = value
        if kind == "fail":
            raise Refused(at)
        self.own[at] = mixed(at, value)
        return self.own[at]

    async def sleep(self, seconds):
        pass

    async def receive(self, name):
        self.taken[name] += 1
        return self.taken[name]

    race = receive

    async def nest(self, block, value):
        return await interpret(block, value, self)

    async def child(self, block, value):
        return await Plainly(self).run(block, value)


class Durably:
    def __init__(self):
        self.executions, self.undone = defaultdict(list), set()

        async def take_back(result):
            self.undone.add(result)

        @task(retries=1, retry_delay=600, retry_on=(ConnectionError,), undo=take_back)
        async def work(at, kind, value, ti, idempotency_key):
            self.executions[at].append((ti.try_number, (ti.dag_id, ti.run_id, ti.task_id, idempotency_key, value)))
            if kind == "fail":
                raise Refused(at)
            if kind == "flaky" and ti.try_number == 1:
                raise ConnectionError
            return mixed(at, value)

        @task
        async def nest(block, value):
            return await interpret(block, value, self)

        @task
        async def note(winner):
            pass

        async def main(params):
            return await interpret(params["block"], params["value"], self)

        self.work, self.nest, self.note, self.sleep = work, nest, note, sleep
        self.dags = [workflow(main), workflow(main, "child")]

    async def receive(self, name):
        return (await receive(name)).payload

    async def race(self, name):
        """Either may win. A replay with another winner would change the argument of `note`."""
        message, timer = asyncio.create_task(receive(name)), asyncio.create_task(sleep(5))
        try:
            done, _ = await asyncio.wait([message, timer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            message.cancel()
            timer.cancel()
        await self.note(message in done)
        return message.result().payload if message in done else await self.receive(name)

    async def child(self, block, value):
        try:
            return await run_dag("child", {"block": block, "value": value})
        except RunFailed as failure:
            if "Refused" not in str(failure):
                raise
        raise Refused("run")


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_random_program_ends_as_it_does_plainly(home, clock, monkeypatch, seed):
    rng = random.Random(seed)
    block = draw(rng) + [["fail", "last", ""]] * (seed % 3 == 0)
    plain, durable, expected = Plainly(), Durably(), None
    with suppress(Refused):
        expected = await plain.run(block, seed)
    # One more of each name than is taken, in an order that keeps each name's own.
    names = [name for name, count in plain.taken.items() for _ in range(count + 1)]
    rng.shuffle(names)
    posts = [(name, names[: at + 1].count(name)) for at, name in enumerate(names)]
    eviction_odds, engine, commits_left = rng.choice([0, 0.05, 0.3]), None, -1

    async def commit(number, write):
        nonlocal commits_left
        commits_left -= 1
        if commits_left or rng.random() < 0.5:
            await write()
        if not commits_left:
            raise PowerCut
        if engine is not None:
            insides.evict_callers(engine, lambda: rng.random() < eviction_odds)

    async def drive(rounds):
        run = await engine.trigger("d", {"block": block, "value": seed}, "r")
        for _ in range(rounds):
            while posts and rng.random() < 0.6:
                with suppress(RunEnded):
                    await run.post(*posts[0], id=repr(posts[0]))
                posts.pop(0)
            await clock.advance(rng.choice([0, 2, 5, 60, 3600, 7200]))
            if (await run.info()).ended_at:
                break
        return run

    on_commit(monkeypatch, commit)
    options = {"home": home, "clock": clock, "parallelism": rng.choice([1, 2, 50]), "grace": 0}
    # A task that runs alone at a fourth crash in a row is taken to be the cause.
    for _ in range(rng.randint(0, 3)):
        engine, commits_left = None, -1
        with suppress(EngineStopped, PowerCut):
            async with Engine(durable.dags, **options) as engine:
                commits_left = rng.randint(1, 25)
                try:
                    await drive(rng.randint(1, 8))
                finally:
                    engine = None
    commits_left = -1
    async with Engine(durable.dags, **options) as engine:
        try:
            run = await drive(200)
            assert (await run.info()).ended_at, await engine.explain("d", "r")
            assert await run.xcom("main") == expected, (await run.info()).reason
            assert expected is not None or "Refused: last" in (await run.info()).reason
            await check(engine, run, plain, durable)
        finally:
            engine = None


@pytest.mark.parametrize("seed", SEEDS[::2])
async def test_after_random_repairs_a_program_still_ends_and_can_start_afresh(home, clock, seed):
    rng = random.Random(seed)
    block, plain, durable = draw(rng), Plainly(), Durably()

    async def any_message(name):
        plain.taken[name] += 1

    plain.receive = plain.race = any_message
    expected = await plain.run(block, seed)

    async def to_its_end():
        await engine.unpause("d")
        for _ in range(200):
            if (await run.info()).ended_at:
                return
            with suppress(RunEnded):
                for name in plain.taken:
                    await run.post(name)
            await engine.adopt("d")
            await clock.advance(7200)
        raise AssertionError(await engine.explain("d", "r"))

    for last in (False, False, True):
        async with Engine(durable.dags, home=home, clock=clock, parallelism=rng.choice([1, 50]), grace=0) as engine:
            run = await engine.trigger("d", {"block": block, "value": seed}, "r")
            for _ in range(6):
                await clock.advance(rng.choice([0, 0, 5, 60, 3600]))
                steps = [step.task_id for step in (await run.steps(limit=1000)).items if step.state != "removed"]
                target = rng.choice(["main", *steps])
                repairs = [
                    run.cancel,
                    partial(run.clear, target, downstream=rng.random() < 0.3, steps=rng.random() < 0.2),
                    partial(run.clear, only_failed=True),
                    partial(run.mark, target, rng.choice(["success", "failed", "skipped"])),
                    partial(run.post, rng.choice([*plain.taken, "other"])),
                    partial(rng.choice([engine.pause, engine.unpause]), "d"),
                    partial(engine.explain, "d", "r", target),
                ]
                with suppress(RunEnded):
                    await rng.choice(repairs)()
            if last:
                await to_its_end()
                await run.clear(steps=True)
                await to_its_end()
                assert await run.result() == expected
                await clock.advance(60)
                assert (await engine.waits(), insides.runs_in_memory(engine)) == ([], 0)


async def check(engine, run, plain, durable):
    assert durable.executions.keys() == plain.done.keys()
    keys = set()
    for at, executions in durable.executions.items():
        [(dag_id, run_id, step_id, key, value)] = {call for _, call in executions}
        assert (value, key in keys) == (plain.done[at], False)
        keys.add(key)
        *earlier, last = await (await engine.get_run(dag_id, run_id)).tries(step_id)
        numbers = [number for number, _ in executions]
        assert numbers == sorted(set(numbers))
        assert [each.try_number for each in earlier] == list(range(1, last.try_number))
        assert all(each.state == "restarting" or "ConnectionError" in each.error for each in earlier)
    messages = (await run.messages(limit=10_000)).items
    taken = {(each.name, each.payload): each.taken_by for each in messages if each.taken_by}
    assert taken.keys() == {(name, n + 1) for name, count in plain.taken.items() for n in range(count)}
    assert len(set(taken.values())) == len(taken)
    assert durable.undone == set(plain.undone.values())
    assert await engine.waits() == []
