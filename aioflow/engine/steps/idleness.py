"""Whether a task's code does nothing but wait for durable calls. asyncio has no way to ask, so this reads its frames.

Anything unknown counts as work. A task that is wrongly thought to work only stays in memory.
"""

import asyncio
import gc
import re
from collections.abc import Container, Iterable, Iterator
from math import inf
from types import CellType, MethodType
from typing import Any

_COLLECTIONS: tuple[type, ...] = (list, tuple, set, dict, type({}.values()))
_LOCKS = ("asyncio.locks", "asyncio.queues")
# How asyncio, anyio and async-timeout name theirs.
_TIMEOUT = re.compile("[Tt]imeout|CancelScope|fail_a")


def only_waits(tasks: "Iterable[asyncio.Task[Any]]", durable: Container[Any], locks_too: bool = False) -> bool:
    """Whether these can go on only through the `durable` futures. With `locks_too`, also through locks and queues."""
    pending: list[Any] = list(tasks)
    seen = set()
    while pending:
        future = pending.pop()
        if future in seen or future.done() or future in durable:
            continue
        seen.add(future)
        awaited = _behind(future, durable, locks_too)
        if awaited is None:
            return False
        pending += awaited
    return True


def _behind(future: Any, durable: Container[Any], locks_too: bool) -> Iterable[Any] | None:
    """The futures that this one waits for, if that is known."""
    if not isinstance(future, asyncio.Task):
        children = getattr(future, "_children", None)
        return children if children and not all(child.done() for child in children) else None
    waiter = getattr(future, "_fut_waiter", None)
    coroutines = list(_stack(future.get_coro()))
    if waiter is None or waiter.done() or not coroutines or any(map(_has_timeout, coroutines)):
        return None
    spawned = [task for coroutine in coroutines for task in _spawned(coroutine)]
    if waiter in durable or isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):
        return [waiter, *spawned]
    frame = coroutines[-1].cr_frame
    module, names = frame.f_globals.get("__name__"), frame.f_locals
    awaited = None
    if frame.f_code.co_qualname.startswith("TaskGroup."):
        awaited = getattr(names.get("self"), "_tasks", None)
    elif module == "asyncio.tasks" and frame.f_code.co_name == "_wait" and names.get("timeout") is None:
        awaited = names.get("fs")
    elif module in _LOCKS and locks_too:
        return spawned
    return [*awaited, *spawned] if awaited else None


def _spawned(coroutine: Any) -> Iterator[Any]:
    """The tasks that it has in hand, singly, in a collection or in a task group. They run beside what it awaits."""
    for value in gc.get_referents(coroutine, coroutine.cr_frame):
        if type(value) is CellType:
            value = next(iter(gc.get_referents(value)), None)
        elif type(value) is MethodType and value.__name__ == "__aexit__":
            value = getattr(value.__self__, "_tasks", None)
        for group in (value, value.values()) if type(value) is dict else (value,):
            for member in group if type(group) in _COLLECTIONS else (group,):
                if not isinstance(member, asyncio.Future):
                    break
                if isinstance(member, asyncio.Task) or hasattr(member, "_children"):
                    yield member


def _stack(coroutine: Any) -> Iterator[Any]:
    while getattr(coroutine, "cr_frame", None) is not None:
        yield coroutine
        coroutine = coroutine.cr_await


def _has_timeout(coroutine: Any) -> bool:
    """An open timeout is a timer that only memory has. The exit of each open `with` is among the frame's values."""
    for value in gc.get_referents(coroutine, coroutine.cr_frame):
        if type(value) is MethodType and value.__name__ in ("__exit__", "__aexit__"):
            manager = value.__self__
            made_by = vars(manager).get("gen") if type(manager).__module__ == "contextlib" else None
            named = _TIMEOUT.search(getattr(made_by, "__name__", type(manager).__name__))
            if named and getattr(manager, "deadline", None) != inf:
                return True
    return False
