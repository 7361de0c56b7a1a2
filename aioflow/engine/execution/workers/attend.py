"""The engine's side of one attempt in a worker, whether that is on this host or on another."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from aioflow.engine.execution.workers.remote import Job, PackedError, answer, unpack_outcome
from aioflow.exceptions import AirflowException
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.shielding import shielded
from aioflow.model.support.tracebacks import summarise

ON_KILL_SECONDS = 10.0
UNWIND_SECONDS = 0.5
# Async operators clean up as they are cancelled: a command gets SIGTERM, and a pod is deleted.
ASYNC_UNWIND_SECONDS = 4.0


class Far(Protocol):
    """A worker process, or what stands for it."""

    on_output: Callable[[str], None] | None
    on_idle: Callable[[bool], None] | None
    on_call: Callable[[str, tuple[Any, ...]], Any]

    def ask(self, *message: Any) -> "asyncio.Future[Any]": ...

    def send(self, *message: Any) -> None: ...

    def forget_calls(self) -> None: ...


async def attend(
    worker: Far,
    ti: TaskInstance,
    job: Job,
    while_idle: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
) -> tuple[Outcome, bool]:
    """Gives the outcome, and whether the worker has left nothing running. Cancelling this stops the worker."""
    waits: list[contextlib.ExitStack] = []

    def on_idle(waiting: bool) -> None:
        if waiting:
            waits.append(contextlib.ExitStack())
            # With a process for each try, `max_active_tasks` is what bounds their number, as it is in Airflow.
            if not job.afresh:
                waits[-1].enter_context(ti.host.idle(ti))
            waits[-1].enter_context(while_idle())
        elif waits:
            waits.pop().close()

    def on_call(name: str, args: tuple[Any, ...]) -> Any:
        if name == "input_item":
            # It is decoded and encoded again, and may be large.
            return asyncio.to_thread(answer, ti.run, ti.host, name, args)
        return ti.handle.push(*args) if name == "push" else answer(ti.run, ti.host, name, args)

    worker.on_output = functools.partial(ti.host.write_log, ti)
    worker.on_call = on_call
    worker.on_idle = on_idle
    reply = worker.ask("run", job)
    try:
        packed, is_tidy = await shielded(reply)
        return unpack_outcome(packed, ti), is_tidy
    except asyncio.CancelledError as cancelled:
        cause = ti.stopping or cancelled
        unwind = ASYNC_UNWIND_SECONDS if ti.task.runs_async else UNWIND_SECONDS
        worker.send("stop", PackedError.of(cause), unwind)
        has_on_kill = getattr(ti.task, "has_on_kill", type(ti.task).on_kill is not BaseOperator.on_kill)
        await wait_out(reply, unwind + (ON_KILL_SECONDS if has_on_kill else UNWIND_SECONDS))
        if not reply.done():
            reply.cancel()
        elif reply.exception() is None and ti.stopping is not None:
            outcome = unpack_outcome(reply.result()[0], ti)
            if outcome.state == "failed" and outcome.error == summarise(cause):
                # The worker has logged the cause, with the line that the task had reached.
                outcome.exception = cause
                return outcome, False
        raise
    finally:
        dismiss(worker)
        while waits:
            waits.pop().close()


def dismiss(worker: Far) -> None:
    worker.forget_calls()
    worker.on_output = worker.on_idle = None
    worker.on_call = no_attempt


def no_attempt(name: str, args: object) -> None:
    raise AirflowException("The try is over, so it can no longer reach the engine.")


async def wait_out(future: "asyncio.Future[Any]", seconds: float) -> None:
    """Wait for a process that is being stopped. A further cancellation asks for nothing new."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not future.done() and (left := deadline - loop.time()) > 0:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future], timeout=left)


class Calls:
    """Answers a worker's calls, of which some take a while."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._answering: set[asyncio.Future[Any]] = set()

    def take(self, handler: Callable[[str, Any], Any], number: int, name: str, args: tuple[Any, ...]) -> None:
        try:
            value = handler(name, args)
        except Exception as error:
            self._send("reply", number, None, PackedError.of(error))
            return
        if not asyncio.iscoroutine(value) and not asyncio.isfuture(value):
            self._send("reply", number, value, None)
            return

        def reply(task: asyncio.Future[Any]) -> None:
            self._answering.remove(task)
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            self._send("reply", number, None if error else task.result(), error and PackedError.of(error))

        task = asyncio.ensure_future(value)
        self._answering.add(task)
        task.add_done_callback(reply)

    def forget(self) -> None:
        for task in self._answering:
            task.cancel()
