"""Looking at, hurrying or answering a task's wait."""

from typing import Any

from aioflow.core.records import LiveTask
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command, query
from aioflow.engine.waits.parked import Waits
from aioflow.engine.waits.signals import Signals
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.secrets.masking import mask
from aioflow.store.signal_names import SIGNAL

NOT_WAITING = "is not waiting for anything"


class WaitCommands(Part):
    def __init__(self, context: Context, run_cache: RunCache, waits: Waits, signals: Signals) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._waits = waits
        self._signals = signals

    @command("send_awaited")
    async def send_awaited(self, dag_id: str, run_id: str, task_id: str, map_index: int, payload: str) -> None:
        task = await self._latest(dag_id, run_id, task_id, map_index)
        wait = task and self._waits.current(task)
        if not wait or not wait.key or not wait.key.startswith(SIGNAL):
            raise AirflowNotFoundException(f"Task {task_id!r} of run {run_id!r} is not waiting for a signal.")
        await self._signals.send(wait.key.removeprefix(SIGNAL), payload)

    @command("check_now")
    async def check_now(self, dag_id: str, run_id: str, task_id: str, map_index: int = -1) -> None:
        task = await self._latest(dag_id, run_id, task_id, map_index)
        if task is None or self._waits.current(task) is None:
            raise InvalidRequest(f"Task {task_id!r} of run {run_id!r} {NOT_WAITING}, so there is no check.")
        self._waits.check_now(task)

    async def _latest(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> LiveTask | None:
        """In a loop, a task's id stands for its last iteration."""
        run = await self._run_cache.find(dag_id, run_id)
        nodes = run.plan.named(task_id)
        return run.find(nodes[-1].task_id if nodes else task_id, map_index)

    @query("wait_status")
    def wait_status(self, waits: list[list[Any]]) -> list[list[Any] | None]:
        """What checks never write: the last answer, the next check and their number, for waits that are in memory."""
        found: list[list[Any] | None] = []
        for key, task_id, index in waits:
            run = self._run_cache.runs.get(key)
            task = run and run.find(task_id, index)
            if not task or (wait := self._waits.current(task)) is None:
                found.append(None)
                continue
            answer, due, checks = (
                (wait.last_answer, wait.due, wait.checks)
                if wait.watch is None
                else self._waits.shared_checks.status(wait)
            )
            found.append([mask(answer), due, checks])
        return found
