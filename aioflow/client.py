"""The engine's API for code that has no event loop: each call blocks while a client engine in a thread makes it."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from inspect import isawaitable
from typing import Any, Self

from aioflow.engine.engine import Engine
from aioflow.engine.events import Events
from aioflow.engine.run import Run
from aioflow.engine.scheduling import Backfill
from aioflow.exceptions import EngineStopped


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
        with ExitStack() as stack:
            stack.enter_context(self._client._in_use())
            self._client._call(self._target.__aenter__)
            stack.callback(self._client._call, self._target.__aexit__)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[Any]:
        return iter(partial(self._client._call, anext, self._target, None), None)


class Client:
    """Has every method of `Engine`, without `await`. It runs no task, and threads may share it.

    It connects on first use, and again after a fork. `with` or `close()` ends it, as does the end of the program.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None, *, database: str | None = None) -> None:
        self._engine = Engine(home=home, database=database, lead=False)
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._users = self._pid = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(_Blocking(self, vars(self).get("_engine")), name)

    def __dir__(self) -> list[str]:
        return [*dir(Engine), "close"]

    def __enter__(self) -> Self:
        with self._in_use():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        with self._lock:
            if (loop := self._loop) is not None:
                try:
                    _run(loop, self._engine.__aexit__(None, None, None))
                finally:
                    self._disconnect(loop)

    @contextmanager
    def _in_use(self) -> Iterator[asyncio.AbstractEventLoop]:
        if self._loop is not None and self._pid != os.getpid():
            raise EngineStopped("This client was in use when the process forked. Fork before using it, or use spawn.")
        with self._lock:
            loop = self._loop or self._connect()
            self._users += 1
        try:
            yield loop
        finally:
            with self._lock:
                self._users -= 1

    def _connect(self) -> asyncio.AbstractEventLoop:
        loop = self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=loop.run_forever, name="aioflow client", daemon=True)
        self._thread.start()
        _connected.add(self)
        try:
            _run(loop, self._engine.__aenter__())
        except BaseException:
            self._disconnect(loop)
            raise
        return loop

    def _disconnect(self, loop: asyncio.AbstractEventLoop) -> None:
        _connected.discard(self)
        loop.call_soon_threadsafe(loop.stop)
        self._thread.join()
        loop.close()
        self._loop = None

    def _call(self, function: Callable[..., Any], /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        async def call() -> Any:
            async with asyncio.timeout(timeout):
                result = function(*(arg._target if isinstance(arg, _Blocking) else arg for arg in args), **kwargs)
                return await result if isawaitable(result) else result

        with self._in_use() as loop:
            return self._wrap(_run(loop, call()))

    def _wrap(self, result: Any) -> Any:
        if isinstance(result, list) and result and isinstance(result[0], Run | Backfill):
            return [self._wrap(item) for item in result]
        if isinstance(result, Events):
            return _BlockingEvents(self, result)
        return _Blocking(self, result) if isinstance(result, Run | Backfill) else result


def _run(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        # The caller may have been interrupted.
        future.cancel()


def _close_all(only_idle: bool) -> None:
    for client in list(_connected):
        if client._pid == os.getpid():
            with client._lock:
                if not (only_idle and (client._users or client._engine._subscriptions)):
                    client.close()


_connected: set[Client] = set()
atexit.register(_close_all, only_idle=False)
# A connection to SQLite that crosses a fork can corrupt the store.
os.register_at_fork(before=partial(_close_all, only_idle=True))
