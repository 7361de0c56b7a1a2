"""The engine's API for code that has no event loop: each call blocks while a client engine in a thread makes it."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from inspect import isawaitable
from typing import Any, Self

from anyio.from_thread import BlockingPortal, start_blocking_portal

from aioflow.engine.engine import Engine
from aioflow.engine.events import Events
from aioflow.engine.run import Run
from aioflow.engine.scheduling import Backfill


class _Blocking:
    """Stands for an object of the engine's API, whose methods then block. Each also takes `timeout=` in seconds."""

    def __init__(self, client: "Client", target: Any) -> None:
        self._client = client
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._target, name)
        return wraps(found)(partial(self._client._call, found)) if callable(found) else found

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Blocking) and bool(self._target == other._target)

    def __hash__(self) -> int:
        return hash(self._target)


class _BlockingEvents(_Blocking):
    def __enter__(self) -> Self:
        self._client._call(self._target.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        self._client._call(self._target.__aexit__)

    def __iter__(self) -> Iterator[Any]:
        return iter(partial(self._client._call, anext, self._target, None), None)


class Client:
    """Has every method of `Engine`, without `await`. It runs no task, and threads may share it.

    It connects on first use, and again after a fork. `with` or `close()` ends it, as does the end of the program.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None, *, database: str | None = None) -> None:
        self._make_engine = partial(Engine, home=home, database=database, lead=False)
        self._reset()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._connect()
        return getattr(_Blocking(self, self._engine), name)

    def __dir__(self) -> list[str]:
        return [*dir(Engine), "close"]

    def __enter__(self) -> Self:
        self._connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            with self._lock:
                self._portal = None
                self._stack.close()

    def _reset(self) -> None:
        self._engine = self._make_engine()
        self._pid, self._lock, self._stack = os.getpid(), threading.Lock(), ExitStack()
        self._portal: BlockingPortal | None = None

    def _connect(self) -> BlockingPortal:
        if self._pid != os.getpid():
            # The parent's thread does not exist here, and unwinding its stack would wait for it.
            _inherited.append(self._stack)
            self._reset()
        with self._lock:
            if self._portal is None:
                with ExitStack() as stack:
                    portal = stack.enter_context(start_blocking_portal())
                    stack.enter_context(portal.wrap_async_context_manager(self._engine))
                    self._portal, self._stack = portal, stack.pop_all()
                atexit.register(self.close)
            return self._portal

    def _call(self, function: Callable[..., Any], /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        async def call() -> Any:
            async with asyncio.timeout(timeout):
                result = function(*(arg._target if isinstance(arg, _Blocking) else arg for arg in args), **kwargs)
                return await result if isawaitable(result) else result

        future = self._connect().start_task_soon(call)
        try:
            return self._wrap(future.result())
        finally:
            future.cancel()

    def _wrap(self, result: Any) -> Any:
        if isinstance(result, list) and result and isinstance(result[0], Run | Backfill):
            return [self._wrap(item) for item in result]
        if isinstance(result, Events):
            return _BlockingEvents(self, result)
        return _Blocking(self, result) if isinstance(result, Run | Backfill) else result


_inherited: list[ExitStack] = []
