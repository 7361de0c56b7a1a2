"""Resources that are opened for one attempt and closed after it."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncContextDecorator, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from aioflow.model.host import block_on, is_async, on_loop
from aioflow.model.runtime.invoke import invoke

_holders: set[asyncio.Task[None]] = set()


@dataclass(frozen=True, slots=True)
class PerAttempt:
    factory: Callable[[], AbstractAsyncContextManager[Any]]


def per_attempt(factory: Callable[[], AbstractAsyncContextManager[Any]]) -> PerAttempt:
    """A resource such as `per_attempt(pool.acquire)`: each attempt gets what `async with factory()` gives.

    It is entered on the engine's loop, also for a `def`. It sees the task's error, and is left before the result is
    stored.
    """
    # What an @asynccontextmanager function returns is callable too, as a decorator.
    if not callable(factory) or isinstance(factory, AsyncContextDecorator):
        raise TypeError(
            f"per_attempt takes a function that makes an async context manager, but got {factory!r}. "
            "Pass the function without calling it."
        )
    return PerAttempt(factory)


def call_within(resources: Mapping[str, PerAttempt], function: Callable[..., Any]) -> Any:
    """Call `function` with the resources open, as keywords. It is awaited on a loop, and blocks anywhere else."""
    if on_loop():
        return _call_on_loop(resources, function)
    if is_async(function):
        return block_on(_call_on_loop(resources, function))
    lease = _Lease(resources)
    try:
        result = invoke(partial(function, **block_on(lease.open())))
    except BaseException as error:
        lease.close(error)
        return None
    lease.close(None)
    return result


@asynccontextmanager
async def _opened(resources: Mapping[str, PerAttempt]) -> AsyncIterator[dict[str, Any]]:
    async with AsyncExitStack() as stack:
        yield {name: await stack.enter_async_context(resource.factory()) for name, resource in resources.items()}


async def _call_on_loop(resources: Mapping[str, PerAttempt], function: Callable[..., Any]) -> Any:
    async with _opened(resources) as values:
        return await invoke(partial(function, **values))


class _Lease:
    """Keeps resources open on the loop while a thread works. One task enters and leaves them, as many require."""

    def __init__(self, resources: Mapping[str, PerAttempt]) -> None:
        self._resources = resources
        self._started = False
        self._work_ended: concurrent.futures.Future[BaseException | None] = concurrent.futures.Future()
        self._closed: concurrent.futures.Future[BaseException | None] = concurrent.futures.Future()

    async def open(self) -> dict[str, Any]:
        values: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        holder = asyncio.create_task(self._hold(values))
        _holders.add(holder)
        holder.add_done_callback(_holders.discard)
        try:
            return await values
        except asyncio.CancelledError:
            holder.cancel()
            raise

    async def _hold(self, values: asyncio.Future[dict[str, Any]]) -> None:
        outcome = None
        try:
            async with _opened(self._resources) as opened:
                self._started = True
                values.set_result(opened)
                if error := await asyncio.shield(asyncio.wrap_future(self._work_ended)):
                    raise error
        except BaseException as error:
            outcome = error
            if not values.done():
                values.set_exception(error)
        self._closed.set_result(outcome)

    def close(self, error: BaseException | None) -> None:
        """Leave the resources, and raise what comes out of them. It avoids `block_on`, which a stop would cancel."""
        self._work_ended.set_result(error)
        outcome = self._closed.result() if self._started else error
        if outcome is not None:
            raise outcome
