"""What a step's function has besides its arguments: `self`, a closure's variables, defaults and a partial's arguments.

Those that are the calling task's own and cannot change count as arguments. The rest may well differ after a restart, as
a client, a counter or a setting does, so they are no part of the record. A task may therefore give one name to only one
set of them.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from uuid import UUID

from aioflow.exceptions import UnstorableValue
from aioflow.model.durable.digests import digest_of, exact
from aioflow.model.values import stored_objects

_IMMUTABLE = (str, bytes, int, float, type(None), Decimal, UUID, date, time, timedelta, Enum)


class Binding(NamedTuple):
    digest: str
    """Of those that count as arguments, if there are any."""
    objects: list[Any]
    """The rest, and the code."""
    inputs: dict[str, Any]
    """The task's settings that its function reads."""

    def is_like(self, other: "Binding") -> bool:
        return list(map(id, self.objects)) == list(map(id, other.objects)) and self.inputs == other.inputs


def binding_of(function: Any, is_local: bool, inputs: dict[str, Any]) -> Binding:
    """`is_local` says that a running task has declared it."""
    values, objects = [], []
    for place, part in enumerate(_parts(function, is_local)):
        if _is_immutable(part):
            with suppress(UnstorableValue):
                values.append([place, exact(part)])
                continue
        objects.append(part)
    return Binding(digest_of(values) if values else "", objects, inputs)


def _parts(function: Any, is_local: bool) -> Iterator[Any]:
    if type(function) is MethodType:
        yield function.__self__
        yield from _parts(function.__func__, is_local and "<locals>" in getattr(function, "__qualname__", ""))
    elif is_local and isinstance(function, partial):
        yield from function.args
        for name in sorted(function.keywords):
            yield from (name, function.keywords[name])
        yield from _parts(function.func, "<locals>" in getattr(function.func, "__qualname__", "<locals>"))
    elif is_local and type(function) is FunctionType and "<locals>" in function.__code__.co_qualname:
        yield function.__code__
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        for cell in function.__closure__ or ():
            # A variable may have no value yet.
            with suppress(ValueError):
                yield cell.cell_contents
    else:
        yield function


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return all(map(_is_immutable, (stored_objects.fields_of(value) or {}).values()))
    return isinstance(value, _IMMUTABLE)
