"""Each task gets its own copy of a result, so those that are given large ones take turns within a budget of bytes."""

import asyncio
from collections import defaultdict, deque
from functools import partial

from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.host import LocalHost
from aioflow.model.runtime.task_instance import TaskInstance

# For each DAG, as stored text. The copies take several times as much.
BUDGET = 64 * 2**20


class LargeArguments:
    def __init__(self, host: LocalHost) -> None:
        self._host = host
        self._by_dag: defaultdict[str, _Readers] = defaultdict(_Readers)

    async def make_room(self, ti: TaskInstance, size: int) -> None:
        if isinstance(ti.handle, Execution) and ti.handle.waits_for_room:
            with self._host.asleep():
                await self._by_dag[ti.dag_id].make_room(ti.handle, size)


class _Readers:
    def __init__(self) -> None:
        self._bytes = 0
        self._holding: dict[Execution, int] = {}
        self._waiting: deque[tuple[Execution, int, asyncio.Future[None]]] = deque()

    async def make_room(self, attempt: Execution, size: int) -> None:
        # One that has room already goes on, or two could wait for each other.
        if attempt in self._holding or (not self._waiting and self._fits(size)):
            self._hold(attempt, size)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((attempt, size, granted))
        try:
            with attempt.timeout_put_off():
                await granted
        finally:
            self._serve()

    def _fits(self, size: int) -> bool:
        return not self._holding or self._bytes + size <= BUDGET

    def _hold(self, attempt: Execution, size: int) -> None:
        if attempt.future is None:
            return
        if attempt not in self._holding:
            attempt.future.add_done_callback(partial(self._release, attempt))
        self._holding[attempt] = self._holding.get(attempt, 0) + size
        self._bytes += size

    def _release(self, attempt: Execution, _: object) -> None:
        self._bytes -= self._holding.pop(attempt)
        self._serve()

    def _serve(self) -> None:
        while self._waiting and (self._waiting[0][2].done() or self._fits(self._waiting[0][1])):
            attempt, size, granted = self._waiting.popleft()
            if not granted.done():
                self._hold(attempt, size)
                granted.set_result(None)
