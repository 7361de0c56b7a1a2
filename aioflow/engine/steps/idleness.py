"""Whether a task's code does nothing but wait for durable calls. asyncio has no way to ask, so this reads its frames.

Anything unknown counts as work. A task that is wrongly thought to work only stays in memory.
"""

import asyncio
import gc
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack
from functools import cache
from itertools import zip_longest
from math import inf
from types import AsyncGeneratorType, CellType, CoroutineType, FunctionType, GeneratorType, MethodType
from typing import Any

_COLLECTIONS: tuple[type, ...] = (list, tuple, set, dict, type({}.values()))
_LOCKS = ("asyncio.locks", "asyncio.queues")
# How asyncio, anyio and async-timeout name theirs.
_TIMEOUT = re.compile("[Tt]imeout|CancelScope")
_EXITS = ("__exit__", "__aexit__")
# What the names of their attributes begin with.
_SUSPENDED: dict[type, str] = {CoroutineType: "cr", GeneratorType: "gi", AsyncGeneratorType: "ag"}
_WRAPPERS = ("coroutine_wrapper", "async_generator_asend", "async_generator_athrow", "anext_awaitable")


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


def loops_over_a_set(tasks: "Iterable[asyncio.Task[Any]]") -> bool:
    values = (value for task in tasks for value in _in_hand(_stack(task.get_coro()))[0])
    return type(iter(set())) in map(type, values)


def _behind(future: Any, durable: Container[Any], locks_too: bool) -> Iterable[Any] | None:
    """The futures that this one waits for, if that is known."""
    if not isinstance(future, asyncio.Task):
        children = getattr(future, "_children", None)
        return children if children and not all(child.done() for child in children) else None
    waiter = getattr(future, "_fut_waiter", None)
    if waiter is None or waiter.done() or not (stack := _stack(future.get_coro())) or not _sees_open_blocks():
        return None
    values, managers = _in_hand(stack)
    if any(map(_is_timeout, managers)):
        return None
    spawned = list(_spawned(values))
    if waiter in durable or isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):
        return [waiter, *spawned]
    frame = _frame(stack[-1])
    module, names = frame.f_globals.get("__name__"), frame.f_locals
    awaited = None
    if frame.f_code.co_qualname.startswith("TaskGroup."):
        awaited = getattr(names.get("self"), "_tasks", None)
    elif module == "asyncio.tasks" and frame.f_code.co_name == "_wait" and names.get("timeout") is None:
        awaited = names.get("fs")
    elif module in _LOCKS and locks_too:
        return spawned
    return [*awaited, *spawned] if awaited else None


def _stack(awaited: Any) -> list[Any]:
    """The coroutines and generators from this one inwards. It is empty unless they can be followed to their end."""
    stack = []
    while awaited is not None and type(awaited).__name__ != "FutureIter":
        if (prefix := _SUSPENDED.get(type(awaited))) is not None:
            stack.append(awaited)
            awaited = getattr(awaited, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
            if awaited is None and prefix == "gi" and stack[-1].gi_code.co_qualname != "Future.__await__":
                # It passes on by hand what a coroutine yields, as the engine does to measure a task.
                held = gc.get_referents(stack[-1], stack[-1].gi_frame)
                driven = {each for each in held if type(each).__name__ == "coroutine_wrapper"}
                if len(driven) != 1:
                    return []
                awaited = driven.pop()
        elif type(awaited).__name__ in _WRAPPERS:
            awaited = gc.get_referents(awaited)[0]
        else:
            return []
    return stack


def _frame(suspended: Any) -> Any:
    return getattr(suspended, f"{_SUSPENDED[type(suspended)]}_frame")


def _in_hand(stack: list[Any]) -> tuple[list[Any], list[Any]]:
    """The values that this code holds, and the managers of its open `with` blocks, also through generators."""
    values: list[Any] = []
    managers = []
    holders, seen = list(stack), set(map(id, stack))
    for holder in holders:
        if type(holder) in _SUSPENDED:
            own = gc.get_referents(holder, _frame(holder))
        elif isinstance(holder, ExitStack | AsyncExitStack):
            own = [callback for _, callback in vars(holder).get("_exit_callbacks", ())]
        else:
            own = list(getattr(holder, "__dict__", {}).values())
        for value, following in zip_longest(own, own[1:]):
            inner = None
            if type(value) is CellType:
                value = next(iter(gc.get_referents(value)), None)
            if type(value) in (MethodType, FunctionType) and getattr(value, "__name__", "") in _EXITS:
                # From Python 3.14 an open block keeps the plain function, with its manager after it.
                managers.append(inner := value.__self__ if type(value) is MethodType else following)
            elif type(value) in (GeneratorType, AsyncGeneratorType):
                inner = value
            if inner is not None and id(inner) not in seen:
                seen.add(id(inner))
                holders.append(inner)
            values.append(value)
    return values, managers


def _spawned(values: list[Any]) -> Iterator[Any]:
    """The tasks among them, singly or in a collection. They run beside what their holder awaits."""
    for value in values:
        for group in (value, value.values()) if type(value) is dict else (value,):
            for member in group if type(group) in _COLLECTIONS else (group,):
                if not isinstance(member, asyncio.Future):
                    break
                if isinstance(member, asyncio.Task) or hasattr(member, "_children"):
                    yield member


def _is_timeout(manager: Any) -> bool:
    """An open timeout is a timer that only memory has."""
    return bool(_TIMEOUT.search(type(manager).__name__)) and getattr(manager, "deadline", None) != inf


@cache
def _sees_open_blocks() -> bool:
    """A later Python may keep them in another way, and every timeout would then go unseen."""

    def opened() -> Iterator[None]:
        with ExitStack():
            yield

    next(probe := opened())
    return any(type(manager) is ExitStack for manager in _in_hand([probe])[1])
