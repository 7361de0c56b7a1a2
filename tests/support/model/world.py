"""What the random DAG's tasks do. They only take notes, since the engine would swallow a failed assertion."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from support.model import insides
from support.model.dags import Step, name_of
from support.model.undos import Undos

from aioflow import RetryAfter
from aioflow.exceptions import AirflowSkipException
from aioflow.operators import request_input


class Try(NamedTuple):
    run_id: str
    name: str
    iteration: int
    index: int
    number: int

    @classmethod
    def of(cls, run_id, stored_id, index, number):
        name, _, iteration = name_of(stored_id).partition("@")
        return cls(run_id, name, int(iteration or 0), index, number)

    def __str__(self):
        index = f"[{self.index}]" * (self.index >= 0)
        return f"{self.run_id}/{self.name}{f'@{self.iteration}' * bool(self.iteration)}{index}#{self.number}"


@dataclass(eq=False)
class Call:
    """One call of a task's function."""

    of: Try
    step: Step
    at: float
    item: str | None
    inputs: dict[str, list[str]]
    key: str
    beside: "list[Call]" = field(default_factory=list)
    """The calls that were running as it began."""
    beside_stopped: "list[Call]" = field(default_factory=list)
    """Those of them that had been told to stop."""
    stopped: bool = False
    repeated: bool = False
    """The same try had already returned."""


def flat(value):
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [leaf for part in value for leaf in flat(part)]
    return [] if value is None else [value]


class World:
    def __init__(self, seed, clock, limited, saga):
        self.seed, self.clock, self.limited, self.saga = seed, clock, limited, saga
        self.undos = Undos(self)
        self._rng = random.Random(seed)
        self.healed = False
        """From then on nothing fails, and nothing depends on the try."""
        self.calls: list[Call] = []
        self.results: dict[Try, object] = {}
        self.skipped: set[Try] = set()
        self.complaints: list[str] = []
        self._running: list[Call] = []
        self._dying: list[asyncio.Event] | None = []

    def end_process(self):
        """Code that ignores being stopped does not outlive its process."""
        for released in self._dying or ():
            released.set()
        self._dying = None

    def start_process(self):
        self._running, self._dying = [], []

    @property
    def stopped_code_runs(self):
        return any(call.stopped for call in self._running)

    def running_in(self, run_id):
        return [call for call in self._running if call.of.run_id == run_id]

    async def until(self, ti, loop):
        done = self.results[self._try(ti)] = loop.index >= (2 if self.healed or self.seed % 2 else 3)
        return done

    def code_of(self, step):
        async def code(ti, task_state_store, item=None, inputs=None):
            taken = {name: flat(value) for name, value in inputs.items()}
            call = Call(self._try(ti), step, self.clock.now(), item, taken, ti.idempotency_key)
            running = self._running
            call.beside, call.beside_stopped = list(running), [other for other in running if other.stopped]
            call.repeated = call.of in self.results
            self.calls.append(call)
            self.undos.note_work(call)
            if step.kind == "poke":
                return self.clock.now() >= ti.start_date.timestamp() + 60
            if step.asks:
                request_input(subject="Go on?", options=["OK"], defaults="OK", timeout=100)
            running.append(call)
            try:
                await self._work(call, ti, task_state_store)
            except asyncio.CancelledError:
                call.stopped = True
                await self._die(step)
                raise
            finally:
                running.remove(call)
            result = self.results[call.of] = self._outcome(call, ti)
            return result

        return code

    @staticmethod
    def _try(ti):
        return Try.of(ti.run_id, insides.stored_id(ti), ti.map_index, ti.try_number)

    async def _work(self, call, ti, state):
        step = call.step
        if step.keeps_state and call.item is not None:
            if (kept := await state.get("item", call.item)) != call.item:
                self.complaints.append(f"stored state: {call.of} has the item {call.item!r} and the state of {kept!r}")
            await state.set("item", call.item)
        if step.seconds and not (self.healed and "execution_timeout" in step.options):
            before = self._pull(ti, step)
            await insides.sleep(ti, step.seconds)
            if not before <= (after := self._pull(ti, step)):
                self.complaints.append(f"results: {call.of} saw {before} as it began, and only {after} as it ended")

    @staticmethod
    def _pull(ti, step):
        return {leaf for task_id in step.inputs.values() for leaf in flat(ti.xcom_pull(task_id))}

    async def _die(self, step):
        # Or the engine could seem at rest meanwhile, if the real time of its grace ran out first.
        with self.clock.busy():
            for _ in range(step.dying_turns):
                await asyncio.sleep(0)
        if step.dying_seconds and self._dying is not None:
            # As a thread would, it runs on long after the engine has given up on it.
            released = asyncio.Event()
            self._dying.append(released)
            # The fraction keeps it apart from the engine's own deadlines.
            self.clock.alarm(self.clock.now() + step.dying_seconds + self._rng.random(), released.set)
            await released.wait()

    def _outcome(self, call, ti):
        step = call.step
        if ti.try_number <= step.failures and ti.map_index != 0 and not self.healed:
            raise ValueError("planned")
        if step.backs_off and ti.try_number == step.failures + 1 and not self.healed:
            raise RetryAfter(40, next(iter(step.options["limits"]), None))
        if step.skips:
            self.skipped.add(call.of)
            raise AirflowSkipException
        if step.kind == "branch":
            return sorted(ti.task.downstream_task_ids)[:1]
        if step.kind == "items":
            turn = self.seed + (0 if self.healed else ti.try_number)
            return [["a", "b", "c"], ["a", "d"], [], ["e"], ["b", "a"]][turn % 5]
        return str(call.of)
