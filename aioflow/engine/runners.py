"""Where an attempt runs: as a coroutine, in a thread or in a worker process."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from aioflow.core.plan import Node
from aioflow.model.attempt import Outcome, drive, run_attempt
from aioflow.model.dag import DAG
from aioflow.model.host import running
from aioflow.model.task_instance import TaskInstance

if TYPE_CHECKING:
    from aioflow.engine.leader import Leader
    from aioflow.engine.workers import Workers

Runner = Callable[[TaskInstance], Awaitable[Outcome]]


class Runners:
    def __init__(self, leader: "Leader") -> None:
        self.leader = leader
        self._workers: Workers | None = None

    @property
    def workers(self) -> "Workers":
        if self._workers is None:
            from aioflow.engine.workers import Workers

            self._workers = Workers(self.leader.host)
        return self._workers

    def warm(self, dags: Iterable[DAG]) -> None:
        needy = [
            dag
            for dag in dags
            if any(_place(node) == "process" for node in self.leader.catalog[dag.dag_id].plan.nodes.values())
        ]
        if needy:
            self.workers.warm([dag for dag in needy if self.workers.can_run(dag)])

    def choose(self, node: Node) -> Runner:
        place = _place(node)
        runner: Runner = run_attempt if place == "loop" else self._in_thread
        # A task that asks for a process outright fails there, with the reason, if no worker can find its DAG.
        if place == "process" and (node.operator.runner or self.workers.can_run(node.operator.dag)):
            runner = self._in_process
        node.runner = runner
        return runner

    async def aclose(self) -> None:
        if self._workers is not None:
            await self._workers.aclose()

    async def _in_thread(self, ti: TaskInstance) -> Outcome:
        running.set(ti)
        self.leader.attempts.start_timeout(ti.handle)
        return await self.leader.host.to_thread(_drive_attempt, ti)

    async def _in_process(self, ti: TaskInstance) -> Outcome:
        ti.handle.remote = True
        return await self.workers.run(ti, partial(self.leader.attempts.start_timeout, ti.handle))


def _place(node: Node) -> str:
    operator = node.operator
    place: str = operator.runner or ("loop" if node.is_async else operator.dag.dialect.def_runner)
    return place


def _drive_attempt(ti: TaskInstance) -> Outcome:
    return drive(run_attempt(ti))
