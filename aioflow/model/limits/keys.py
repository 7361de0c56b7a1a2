"""Working out a limit's key for one task instance or run, before any attempt of it exists."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from aioflow.exceptions import AirflowException
from aioflow.model.calling import CallsPython, fill_parameters, validate_arguments
from aioflow.model.dag import DAG
from aioflow.model.host import Host, RunData, running
from aioflow.model.limits.limit import Limit
from aioflow.model.limits.lookups import Lookups, lookups_in
from aioflow.model.mapped_operator import MappedOperator
from aioflow.model.mapping import MappedKeywords
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.pending import WouldBlock
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.signature import Signature, signature_of
from aioflow.model.support.tracebacks import summarise
from aioflow.model.templates.rendering import literal, render_value


class NoKey(AirflowException):
    """A limit's template or function has failed."""


def key_of(limit: Limit, ti: TaskInstance) -> str:
    if limit.key is None:
        return ""
    token = running.set(ti)
    try:
        if isinstance(limit.key, str):
            names = _arguments(ti, _names_in(limit.key))
            lookups = None if names else lookups_in(limit.key, ti.task)
            return (lookups and lookups.read(ti.run)) or _text(render_value(limit.key, ti, field="limits", names=names))
        return _text(_call(signature_of(limit.key), ti))
    except WouldBlock:
        raise NoKey(
            f"The key of the limit {limit.name!r} would have to wait for I/O. Take it from params or an argument."
        ) from None
    except (Exception, SystemExit) as error:
        # A note of the task's field would name a task that a DAG's limit does not have.
        vars(error).pop("__notes__", None)
        raise NoKey(f"The key of the limit {limit.name!r} cannot be worked out: {summarise(error)}") from error
    finally:
        running.reset(token)


class RunKey:
    """One limit's key for the runs of one DAG."""

    def __init__(self, limit: Limit, dag: DAG) -> None:
        self.limit = limit
        # A context belongs to a task, so this is one that has no arguments and is in no graph.
        self._task = task = object.__new__(BaseOperator)
        task.task_id, task._dag = "limits", dag
        self._lookups: Lookups | None = lookups_in(limit.key, task) if isinstance(limit.key, str) else None

    def of(self, run: RunData, host: Host) -> str:
        found = self._lookups and self._lookups.read(run)
        return found or key_of(self.limit, TaskInstance(self._task, run, host, -1, 0, 0.0))


def _text(key: object) -> str:
    kind: Any = type(key)
    if key is not None and kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        # Its text would be its address, and so differ each time.
        raise TypeError(f"it is a {kind.__name__}. Give text or a number, such as an id.")
    return str(key)


@lru_cache(maxsize=1024)
def _names_in(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"(?<![.\w])[^\W\d]\w*", template))


def _call(signature: Signature, ti: TaskInstance) -> object:
    names, context = signature.open_after[0], ti.context
    found = _arguments(ti, names)
    fill_parameters(signature, names, found, context)
    if signature.takes_any_keyword:
        found = {**context.as_keywords(), **found}
    validate_arguments(signature, (), found)
    return signature.function(**found)


def _arguments(ti: TaskInstance, names: Collection[str]) -> dict[str, Any]:
    """Only those of these names, since another argument may be a large result."""
    task = ti.task
    written: dict[str, Any] = {}
    is_mapped_itself = False
    if isinstance(task, CallsPython):
        signature, keywords = task.signature, task.op_kwargs
        if isinstance(keywords, MappedKeywords):
            keywords, is_mapped_itself = keywords.shared, True
        for name in signature.defaults:
            if name in names and name not in ti.context:
                written[name] = literal(signature.defaults[name])
        if task.op_args and isinstance(task.op_args, list | tuple):
            written.update(zip(signature.positional, task.op_args, strict=False))
        if keywords and isinstance(keywords, Mapping):
            written.update(keywords)
    elif isinstance(task, MappedOperator):
        written, is_mapped_itself = task.written_arguments(), True
    items = task.expansion.arguments(ti) if task.expansion is not None and ti.map_index >= 0 else {}
    found = {}
    for name in names:
        # A task's own argument hides the item of its mapped group.
        if name in items and (is_mapped_itself or name not in written):
            found[name] = items[name]
        elif name in written:
            found[name] = render_value(written[name], ti, field="limits")
    if found and isinstance(task, CallsPython):
        validate_arguments(task.signature, (), found)
    return found
