"""The engine's record of a piece of users' code that is running: an attempt or a callback."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import Context, ContextVar
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.exceptions import AirflowTaskTimeout
from aioflow.model.host import running
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.attempt import Outcome, outcome_of, run_callbacks
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.waits import INPUT, Park

# Set in `on_kill`, whose own calls must not be cut short by the stop that it answers.
cleaning_up: ContextVar[bool] = ContextVar("aioflow_cleaning_up", default=False)


class Execution:
    """It is `ti.handle`. One is made for every attempt, so what is seldom read has its default on the class."""

    run: LiveRun
    task: LiveTask
    ti: TaskInstance
    remote = interrupted = False
    waits_for_room = True
    """For its large arguments, while others hold theirs."""
    sleeping = 0
    deadline = float("inf")
    awaited_runs = 0
    _lending: ExitStack
    muted: list[str] | None = None
    bridged: "set[asyncio.Task[Any]] | None" = None
    """Coroutines that its threads are blocked on."""

    def __init__(self) -> None:
        # Python reads an attribute several times as fast if the class has none of that name.
        self.quiet = False
        """A repeated check: its log is kept only if it ends the wait."""
        self.released = self.returned = False
        self.future: asyncio.Task[None] | None = None
        self.began = 0.0
        """On the monotonic clock."""
        self.threads = self.logged = 0
        self.timer: Any = None
        self.killing: asyncio.Task[None] | None = None
        self.meter: Any = None
        """Set if its CPU time is being measured."""

    def interrupt(self) -> None:
        if self.future is not None:
            self.future.cancel()
        for coroutine in self.bridged or ():
            self.interrupted = True
            coroutine.cancel()

    def kill(self) -> None:
        """Interrupt an attempt, and have its `on_kill` run. A worker process does that by itself."""
        ti = self.ti
        kills = not self.remote and not isinstance(ti.stopping, Park)
        if kills and (ti.stoppers or type(ti.task).on_kill is not BaseOperator.on_kill):
            self.killing = asyncio.get_running_loop().create_task(_run_on_kill(ti), context=Context())
        self.interrupt()

    def set_deadline(self, now: float) -> None:
        """What follows a trigger gets only what is left of the try. A sensor's last check minds the limit itself."""
        ti = self.ti
        # The time that a person took to answer does not count.
        resumed = ti.wait is not None and not self.quiet and ti.wait.kind != INPUT
        self.deadline = (self.task.started_at + ti.held_for if resumed else now) + (self.task.node.timeout or 0)

    def timeout_error(self) -> AirflowTaskTimeout:
        return AirflowTaskTimeout(f"The try outlasted its execution_timeout of {self.task.node.timeout:g} s.")

    def settle(self, outcome: Outcome, now: float) -> Outcome:
        """The outcome that counts. Whatever a stopped attempt returns, it has not succeeded."""
        ti = self.ti
        if self.timer is not None:
            self.timer.cancel()
            if ti.stopping is None and now > self.deadline:
                # It blocked the loop, so that the timer could not fire.
                ti.stopping = self.timeout_error()
        if ti.stopping is not None and not (outcome.state == "failed" and outcome.error):
            return outcome_of(ti, ti.stopping)
        return outcome

    def start_timeout(self) -> None:
        """Its runner calls this once users' code is about to begin."""

    @contextmanager
    def timeout_put_off(self) -> Iterator[None]:
        """For a wait that the engine imposes before users' code begins."""
        if self.timer is not None and self.ti.stopping is None:
            self.timer.cancel()
            self.timer = None
        yield
        self.start_timeout()

    @contextmanager
    def awaiting_run(self) -> Iterator[None]:
        """It is idle until the last of the runs that it awaits has ended, since those may need its slot."""
        if not self.awaited_runs:
            self._lending = ExitStack()
            self._lending.enter_context(self.idle())
        self.awaited_runs += 1
        try:
            yield
        finally:
            self.awaited_runs -= 1
            if not self.awaited_runs:
                self._lending.close()

    def idle(self) -> AbstractContextManager[None]:
        """For as long as it only waits."""
        return nullcontext()

    def thread_ended(self) -> None:
        self.threads -= 1

    def names(self) -> dict[str, Any]:
        names: dict[str, Any] = {"dag_id": self.run.dag_id, "run_id": self.run.run_id, "task_id": self.task.task_id}
        return names | {"map_index": self.task.index} if self.task.index >= 0 else names


async def _run_on_kill(ti: TaskInstance) -> None:
    running.set(ti)
    cleaning_up.set(True)
    await run_callbacks(ti, [ti.task.on_kill, *ti.stoppers])
