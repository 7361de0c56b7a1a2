"""Random DAGs under random commands, deploys, restarts and power cuts, checked after every step."""

import asyncio
import gc
import logging
import os
import random
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest
from support.faults import PowerCut, on_commit
from support.model import insides
from support.model.checks import CANCELLED, Checks
from support.model.dags import DAG_ID, MESSAGES, SIGNALS, Graph, Version, name_of
from support.model.ledger import FINISHED
from support.model.mail import Mail
from support.model.undos import is_undo
from support.model.world import World

from aioflow import Engine
from aioflow.exceptions import AirflowNotFoundException, EngineStopped, InvalidRequest, RequestClosed

# For a longer search, give the first seed and the end, as in MODEL_SEEDS="0 2000".
SEEDS = range(*map(int, os.environ.get("MODEL_SEEDS", "0 150").split()))
# Every other seed is played again with declared limits on its tasks and runs.
CASES = [pytest.param(seed, False, False, id=str(seed)) for seed in SEEDS]
CASES += [pytest.param(seed, True, False, id=f"{seed}-limited") for seed in SEEDS if not seed % 2]
# The others are played again with undos and messages.
CASES += [pytest.param(seed, False, True, id=f"{seed}-saga") for seed in SEEDS if seed % 2]
ACTIONS = ["clear"] * 5 + ["mark"] * 3 + ["trigger", "cancel", "deploy"] * 2 + ["pause", "send", "answer", "adopt"]


class Scenario:
    def __init__(self, seed, limited, saga, home, clock, monkeypatch):
        self.seed, self.home, self.clock = seed, home, clock
        self.rng = random.Random(f"{seed} scenario")
        self.world = World(seed, clock, limited, saga)
        self.mail = Mail()
        self.checks = Checks(self.world)
        self.graphs = {}
        self.graph = self.version(Version())
        self.story = [f"small limits: {insides.shrink_limits(monkeypatch, self.rng)}"]
        self.checks.parallelism = self.rng.choice([2, 100])
        self.runs, self.shown, self.seq = {}, {}, 0
        self.unread = set()
        """The runs that may have changed since they were last read."""
        self.paused = self.may_be_paused = self.power_cut = False
        self.commits_left = -1
        on_commit(monkeypatch, self.commit)
        if seed % 10:
            insides.take_sqlite_off_its_threads(monkeypatch, random.Random(seed))

    async def commit(self, number, commit):
        self.commits_left -= 1
        if not self.commits_left:
            self.tell("power cut")
            self.power_cut = True
            self.world.end_process()
            raise PowerCut
        await commit()

    def tell(self, line):
        self.story.append(f"{self.clock.time:%H:%M:%S} {line}")

    def version(self, version):
        if version not in self.graphs:
            self.graphs[version] = Graph(self.seed, self.world, version)
        return self.graphs[version]

    def draw_version(self):
        rng, now = self.rng, self.graph.version
        changes = [
            {"without": "" if now.without else rng.choice(self.graph.blocks)},
            {"renamed": "" if now.renamed else rng.choice(self.graph.renamable or [""])},
            {"longer_groups": not now.longer_groups},
            vars(Version()),
        ]
        return self.version(replace(now, **rng.choice(changes)))

    async def play(self):
        lives = self.rng.choice([1, 1, 2, 2, 3])
        for life in range(1, lives + 1):
            if self.rng.random() < 0.4:
                self.graph = self.draw_version()
            self.tell(f"start with parallelism={self.checks.parallelism} and {self.graph.version}")
            self.checks.will_load(self.graph)
            self.commits_left = self.rng.randint(4, 45) if life < lives else -1
            try:
                await self.live(last=life == lives)
            except (EngineStopped, PowerCut):
                if self.commits_left > 0 or life == lives:
                    raise

    async def live(self, last):
        options = {"home": self.home, "clock": self.clock, "parallelism": self.checks.parallelism, "grace": 0}
        self.world.start_process()
        # Two of either at once would leave it open which came last.
        self.pausing = self.deploying = False
        async with Engine([self.graph.dag], **options) as self.engine:
            try:
                await self.engine.set_pool("small", 1)
                await self.find_runs()
                if not self.runs:
                    for run_id in self.rng.choice(["a", "a", "ab"]):
                        await self.trigger(run_id)
                await self.look()
                for _ in range(self.rng.randint(1, 6)):
                    await self.step()
                if last:
                    await self.finish()
            finally:
                self.world.end_process()

    async def list(self):
        return (await self.engine.runs(DAG_ID)).items

    async def step(self):
        """Up to three commands at once, perhaps in the midst of what the clock sets off."""
        rng = self.rng
        if self.runs and rng.random() < 0.2:
            await (self.prune() if rng.random() < 0.5 else self.cancel_late())
        actions = [self.soon(rng.choice(ACTIONS)) for _ in range(rng.choice([1, 1, 2, 3]))]
        if rng.random() < 0.2:
            actions.append(self.advance(rng.choice([6, 60])))
        for error in filter(None, await asyncio.gather(*actions, return_exceptions=True)):
            raise error
        await self.look()
        if rng.random() < 0.6:
            await self.advance(rng.choice([6, 6, 60, 300]))
            await self.look()

    async def soon(self, action):
        for _ in range(self.rng.choice([0, 0, 1, 5, 20])):
            await asyncio.sleep(0)
        if self.runs or action == "trigger":
            with suppress(AirflowNotFoundException, InvalidRequest):
                await getattr(self, action)()

    async def advance(self, seconds):
        self.tell(f"advance {seconds}")
        await self.clock.advance(seconds)

    async def look(self, again=False):
        """Let the engine come to rest, and check all that has happened."""
        engine, checks = self.engine, self.checks
        await self.clock.settle()
        events, read = [], set()
        while self.unread or self.seq + len(events) < insides.last_seq(engine):
            if self.seq + len(events) < (last := insides.last_seq(engine)):
                async with engine.events(since=self.seq + len(events)) as stream:
                    while stream.position < last:
                        events.append(await anext(stream))
                        self.unread.add(events[-1].run_id)
            runs, self.unread = [run for run_id, run in self.runs.items() if run_id in self.unread], set()
            for run, shown in zip(runs, await asyncio.gather(*map(self.read, runs)), strict=True):
                self.shown[run.run_id] = shown
                checks.note_passed_over(run.run_id, shown[1])
                read.add(run.run_id)
            # A pipelined task that began during those reads has no event yet.
            await self.clock.settle()
        for event in events:
            self.seq = event.seq
            self.story.append(event)
            checks.event(event)
        checks.calls(self.power_cut)
        for run_id in sorted(read):
            checks.shown(*self.shown[run_id], engine_lives=self.commits_left != 0)
        for run_id in sorted(read & self.runs.keys()) if self.world.saga and self.commits_left else ():
            await self.mail.check(self.runs[run_id], self.graph, may_wait=self.may_be_paused)
        checks.at_rest()
        checks.paused, self.power_cut = self.paused, False
        stall = checks.stall(self.shown.values(), insides.a_limit_waits_for_time(engine))
        if self.commits_left and not self.may_be_paused and stall:
            assert not again, stall
            # The engine may take a moment to find a run that it has just put in the store.
            await self.advance(0.1)
            await self.look(again=True)

    @staticmethod
    async def read(run):
        return await asyncio.gather(run.info(), run.tasks())

    def some_run(self):
        return self.runs[self.rng.choice(sorted(self.runs))]

    def some_tasks(self, run):
        """Often one directly above work that is under way, where a repair has the most to get wrong."""
        steps = self.graph.steps
        _, tasks = self.shown.get(run.run_id, (None, ()))
        busy = {name_of(each.task_id).partition("@")[0] for each in tasks if each.state and each.state not in FINISHED}
        above = sorted({name for each in busy & steps.keys() for name in steps[each].upstream})
        step = steps[self.rng.choice(above if above and self.rng.random() < 0.5 else list(steps))]
        task_id = step.task_id + self.rng.choice(["", "@1", "@2"]) * bool(step.loop)
        return {
            "task_ids": None if self.rng.random() < 0.15 else [task_id],
            "map_index": self.rng.choice([None, None, 0, 1]) if step.mapping else None,
            "downstream": self.rng.random() < 0.4,
        }

    async def trigger(self, run_id=None):
        run_id = run_id or self.rng.choice("abc")
        self.tell(f"trigger {run_id}")
        self.runs[run_id] = await self.engine.trigger(DAG_ID, run_id=run_id)

    async def repair(self, run, how, **arguments):
        self.tell(f"{how} {run.run_id} {arguments}")
        self.unread.add(run.run_id)
        with self.checks.repairing(run.run_id, **arguments):
            await getattr(run, how)(**arguments)

    async def clear(self):
        run = self.some_run()
        await self.repair(run, "clear", **self.some_tasks(run), only_failed=self.rng.random() < 0.3)

    async def mark(self):
        run, state = self.some_run(), self.rng.choice(["success", "success", "failed", "skipped"])
        await self.repair(run, "mark", **self.some_tasks(run), state=state)

    async def cancel(self, run=None):
        run = run or self.some_run()
        stop_teardowns = random.Random(f"{self.seed} {self.seq}").random() < 0.2
        self.tell(f"cancel {run.run_id} {stop_teardowns=}")
        self.unread.add(run.run_id)
        self.checks.will_cancel(run.run_id, stop_teardowns)
        await run.cancel(CANCELLED, stop_teardowns=stop_teardowns)

    async def cancel_late(self):
        for run in self.runs.values():
            if (before := await self.read(run))[0].ended_at:
                await self.cancel(run)
                await self.look()
                assert await self.read(run) == before, f"late cancel: it changed run {run.run_id}"

    async def pause(self, paused=None):
        if self.pausing:
            return
        paused = not self.paused if paused is None else paused
        self.tell("pause" if paused else "unpause")
        # Until the reply comes, either may hold.
        self.paused = self.checks.paused = False
        self.pausing = self.may_be_paused = True
        await (self.engine.pause if paused else self.engine.unpause)(DAG_ID)
        self.paused, self.may_be_paused, self.pausing = paused, paused, False

    async def send(self):
        if self.world.saga:
            run = self.some_run()
            self.tell(f"post {run.run_id}")
            return await self.mail.post(run, self.rng.choices(MESSAGES, k=3))
        name = self.rng.choice(SIGNALS)
        self.tell(f"send {name}")
        await self.engine.send(name)

    async def answer(self):
        for request in (await self.engine.input_requests(limit=2)).items:
            self.tell(f"answer {request.run_id} {request.task_id} {request.map_index}")
            with suppress(RequestClosed):
                await self.engine.answer(DAG_ID, request.run_id, request.task_id, map_index=request.map_index)

    async def deploy(self, graph=None):
        if self.deploying:
            return
        self.graph = graph or self.draw_version()
        self.tell(f"deploy {self.graph.version}")
        self.checks.will_load(self.graph)
        self.unread.update(self.runs)
        self.deploying = True
        await insides.deploy(self.engine, self.graph.dag)
        self.deploying = False

    async def adopt(self):
        self.tell("adopt")
        self.unread.update(self.runs)
        self.checks.will_adopt()
        await self.engine.adopt(DAG_ID)

    async def prune(self):
        self.tell("prune")
        await self.engine.prune(timedelta(seconds=5))
        await self.find_runs()

    async def find_runs(self):
        self.runs = {info.run_id: await self.engine.get_run(DAG_ID, info.run_id) for info in await self.list()}
        for run_id in self.shown.keys() - self.runs.keys():
            assert self.shown.pop(run_id)[0].ended_at, f"prune: the live run {run_id} is gone"
            self.checks.forget(run_id)
            self.mail.forget(run_id)
        self.unread.update(self.runs)

    async def drain(self):
        """Give every run what it waits for, and see that it ends and that the engine keeps nothing of it."""
        for _ in range(40):
            await self.look()
            live = [run_id for run_id, (info, _) in self.shown.items() if not info.ended_at]
            if not live and not insides.leftovers(self.engine, DAG_ID):
                break
            if any(self.checks.runs[run_id].held for run_id in live):
                await self.adopt()
            if any(step.kind == "signal" for step in self.graph.steps.values()):
                await asyncio.gather(*map(self.engine.send, SIGNALS))
            for run_id in live if self.world.saga else ():
                await self.mail.post(self.runs[run_id], MESSAGES * 2)
            await self.advance(2000)
        assert not live, f"ends: {[await self.engine.explain(DAG_ID, run_id) for run_id in live]}"
        assert not (left := insides.leftovers(self.engine, DAG_ID)), f"leftovers: {left}"
        assert not await self.engine.waits(), "leftovers: waits"
        assert not (await self.engine.input_requests()).total, "leftovers: requests for input"

    async def finish(self):
        """Whatever a run has been through, it ends, and once cleared it does what a new run does."""
        if self.paused:
            await self.advance(2000)
            ending = [run_id for run_id, (info, _) in self.shown.items() if info.reason and info.state != "queued"]
            await self.look()
            for run_id in ending:
                assert self.shown[run_id][0].ended_at or self.checks.runs[run_id].held, f"ends: a pause holds {run_id}"
        await self.pause(False)
        await self.drain()
        if self.rng.random() < 0.3:
            await self.advance(6)
            await self.prune()
        await self.deploy(self.version(Version(timeout=self.graph.timeout is None)))
        self.world.healed = True
        for run in self.runs.values():
            failed = [each.task_id for each in await run.tasks() if is_undo(each.task_id) and each.state == "failed"]
            # These could never succeed, since their code is gone.
            if lost := [name for name in failed if re.split("[:@]", name_of(name))[0] not in self.graph.steps]:
                self.tell(f"mark {run.run_id} {lost}")
                await run.mark(lost, "success")
            await self.repair(run, "clear", task_ids=None, map_index=None, downstream=False, only_failed=False)
        await self.trigger("new")
        await self.drain()
        outcomes = {
            run_id: {
                (name_of(each.task_id), each.map_index): each.state
                for each in tasks
                if each.state != "removed" and not is_undo(each.task_id)
                if name_of(each.task_id).partition("@")[0] in self.graph.steps
            }
            for run_id, (_, tasks) in self.shown.items()
        }
        for run_id, outcome in outcomes.items():
            assert outcome == outcomes["new"], f"as new: run {run_id} differs after a full clear"

    def report(self):
        print(f'Repeat this with MODEL_SEEDS="{self.seed} {self.seed + 1}".\n{self.graph}')
        for line in self.story:
            if isinstance(line, str):
                print(line)
            elif os.environ.get("MODEL_EVENTS"):
                print(f"    {line.at:%H:%M:%S}", *line[3:])


@pytest.fixture(autouse=True, scope="module")
def cheap_seeds():
    """Collections and the tracebacks of planned failures would otherwise take over a tenth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(("seed", "limited", "saga"), CASES)
async def test_every_promise_holds_whatever_is_done_to_a_run(seed, limited, saga, home, tmp_path, clock, monkeypatch):
    scenario = Scenario(seed, limited, saga, home, clock, monkeypatch)
    try:
        async with asyncio.timeout(30):
            await scenario.play()
    except BaseException:
        scenario.report()
        raise
    # Thousands of homes would fill a disk in memory.
    shutil.rmtree(tmp_path)
