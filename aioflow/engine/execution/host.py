"""The leader as task code sees it, on the loop and in threads."""

import asyncio
import concurrent.futures
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from aioflow.engine.execution.execution import Execution, cleaning_up
from aioflow.engine.execution.task_logs import TaskLogs
from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.engine.support.threads import Threads
from aioflow.exceptions import AirflowException
from aioflow.model.host import on_loop, running
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.store.stored_secrets import StoredSecrets

T = TypeVar("T")
_NOT_LENDING = nullcontext()


class LocalHost(Part):
    def __init__(self, context: Context, secrets: StoredSecrets, dispatcher: Dispatcher, logs: TaskLogs) -> None:
        super().__init__(context)
        self._dispatcher = dispatcher
        self.variable = secrets.variable
        self.connection = secrets.connection
        self.write_log = logs.write
        self.resources = self.config.resources
        self.trust_conf = self.config.trust_conf
        self.base_url = self.config.base_url
        self.threads = Threads()
        self._loop = asyncio.get_running_loop()
        self._services: dict[Callable[[], Any], Any] = {}

    async def sleep(self, seconds: float) -> None:
        with self.asleep():
            await self.timers.sleep(seconds)

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """The caller only waits for the engine, so a virtual clock need not wait for it."""
        execution = _current_execution() or Execution()
        execution.sleeping += 1
        self.clock.nudge()
        try:
            yield
        finally:
            execution.sleeping -= 1
            execution.began = time.monotonic()

    def idle(self, ti: TaskInstance) -> AbstractContextManager[None]:
        return nullcontext() if ti.handle is None else ti.handle.idle()

    def service(self, factory: Callable[[], T]) -> T:
        if factory not in self._services:
            self._services[factory] = factory()
        service: T = self._services[factory]
        return service

    async def request(self, name: str, /, **arguments: Any) -> Any:
        execution = _current_execution()
        if execution is not None and execution.released:
            raise AirflowException("This attempt is over, so it can no longer use the engine.")
        return await self._dispatcher.submit(name, arguments)

    async def to_thread(self, function: Callable[..., T], /, *args: Any) -> T:
        execution = _current_execution()
        if execution is None:
            with self.clock.busy():
                return await self.threads.run(function, *args)
        execution.threads += 1
        return await self.threads.run(function, *args, done=execution.thread_ended)

    def on_own_loop(self) -> bool:
        return on_loop() is self._loop

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.on_own_loop():
            coroutine.close()
            raise RuntimeError("This call would block the event loop. Use its awaitable form, or make the task a def.")
        bridged = asyncio.run_coroutine_threadsafe(self._bridge(coroutine), self._loop)
        try:
            result, error = bridged.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        for service in reversed(list(self._services.values())):
            try:
                if hasattr(service, "aclose"):
                    await service.aclose()
            except Exception as error:
                log(logging.WARNING, "a client did not close cleanly", client=type(service).__name__, reason=str(error))
        self.threads.close()

    async def _bridge(self, coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
        """Errors go back as values: a `SystemExit` that left an asyncio task would end the loop."""
        ti, me = running.get(), asyncio.current_task()
        execution = (None if cleaning_up.get() else _current_execution()) or Execution()
        stopping = None if ti is None or cleaning_up.get() else ti.stopping
        if stopping is not None and not execution.interrupted:
            # The thread hears of the stop once. After that it may clean up.
            execution.interrupted = True
            coroutine.close()
            return None, stopping
        assert me is not None
        bridged = execution.bridged = execution.bridged or set()
        bridged.add(me)
        try:
            return await coroutine, None
        except BaseException as error:
            return None, error
        finally:
            bridged.discard(me)


def awaiting_run() -> AbstractContextManager[None]:
    """If the caller is a task, it lends its slot meanwhile."""
    ti = running.get()
    if ti is None or not isinstance(ti.handle, Execution) or not ti.host.on_own_loop():
        return _NOT_LENDING
    return ti.handle.awaiting_run()


def _current_execution() -> Execution | None:
    ti = running.get()
    return None if ti is None else ti.handle
