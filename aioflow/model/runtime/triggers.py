"""Airflow's deferral: a task hands a trigger to the engine, and goes on in a named method when it fires."""

import asyncio
import copy
import functools
import logging
import pkgutil
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from aioflow.exceptions import AirflowException, AirflowFailException, AirflowSkipException, AirflowTaskTimeout
from aioflow.model.arguments import LONGEST
from aioflow.model.host import running
from aioflow.model.runtime.checks import Answer
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.waits import CALLS, DEFERRAL, INPUT, Park, Wait
from aioflow.model.support.importing import callers_importer, importer_of, local_names, portable_name
from aioflow.model.support.provider_code import is_from_provider
from aioflow.model.templates.rendering import render_value
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance, TaskInstanceKey

# A DAG file's module cannot be imported by name, so its triggers are found here.
_classes: WeakValueDictionary[str, type["BaseTrigger"]] = WeakValueDictionary()


class TaskDeferralError(AirflowException):
    """A trigger could not be made, raised, or ended without an event."""


class TaskDeferralTimeout(TaskDeferralError):
    """A trigger did not fire within the `timeout` given to `defer`."""


class TriggerEvent:
    """What a trigger yields. The task gets `payload`, which must be a value that XCom can hold, as `event`."""

    ends_as: ClassVar[str | None] = None
    xcoms: Mapping[str, Any] | None = None

    def __init__(self, payload: Any = None) -> None:
        self.payload = payload

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.payload!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TriggerEvent) and other.payload == self.payload

    def encode(self) -> str:
        return codec.encode([self.payload, self.ends_as, self.xcoms])


class BaseTaskEndEvent(TriggerEvent):
    """Ends the task without calling its method."""

    def __init__(self, *, xcoms: Mapping[str, Any] | None = None) -> None:
        super().__init__(self.ends_as)
        self.xcoms = xcoms


class TaskSuccessEvent(BaseTaskEndEvent):
    ends_as = "success"


class TaskFailedEvent(BaseTaskEndEvent):
    ends_as = "failed"


class TaskSkippedEvent(BaseTaskEndEvent):
    ends_as = "skipped"


class BaseTrigger:
    """Waits for a deferred task. It is rebuilt from `serialize()`, at first and after each restart.

    It runs on the engine's loop. With `may_block = True`, as every provider's has, it runs on a second loop that all
    such triggers share. `self.task_instance` has the waiting task's ids.
    """

    log = logging.getLogger("aioflow.trigger")
    task_instance: "TaskInstanceKey | None" = None
    """While it runs: the `dag_id`, `task_id`, `run_id`, `try_number` and `map_index` of the task that waits."""
    may_block: ClassVar[bool] = False
    """Run it in a thread that such triggers share, and not on the engine's loop. True of every provider's trigger."""
    was_killed = False
    """Set by the engine before it stops a trigger whose try has been given up."""

    def __init__(self, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _classes[_path_of(cls)] = cls
        if is_from_provider(cls):
            cls.may_block = True

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The class's dotted path, and the constructor's arguments as values that XCom can hold."""
        raise NotImplementedError(f"{type(self).__name__} must define serialize().")

    def run(self) -> AsyncIterator[TriggerEvent]:
        """An async generator. Its first event resumes the task."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def run(self)`, yielding a TriggerEvent.")

    async def on_kill(self) -> None:
        """Called if the task is cancelled, marked, cleared or timed out, to end its job. Not when the engine stops."""

    async def cleanup(self) -> None:
        """Called when `run` has ended, for whatever reason."""

    def foreseen(self) -> tuple[float, TriggerEvent] | None:
        """The time and the event, if both are known beforehand. Such a trigger costs a timer and is never run."""
        return None


@dataclass(frozen=True, slots=True)
class TriggerSpec:
    """A trigger as plain data, which is the `watch` of a deferred task."""

    paths: list[str]
    arguments: str
    """Encoded, so that the trigger gets the same ones now as after a restart."""
    owner: "TaskInstanceKey | None"
    package: str = ""
    """That of its DAG's folder."""
    may_block: bool = False
    """Known beforehand, so that the engine's loop need not import the class."""

    def build(self) -> BaseTrigger:
        trigger = _find_class(self.paths, package=self.package)(**codec.decode(self.arguments))
        trigger.task_instance = self.owner
        return trigger


@dataclass
class StartTriggerArgs:
    """What an operator with `start_from_trigger = True` defers to, in place of calling `execute`.

    Give it as `start_trigger_args`. Those `trigger_kwargs` that are named in `template_fields` are rendered.
    """

    trigger_cls: str
    next_method: str
    trigger_kwargs: dict[str, Any] | None = None
    next_kwargs: dict[str, Any] | None = None
    timeout: timedelta | None = None

    def __get__(self, task: Any, owner: type | None = None) -> "StartTriggerArgs":
        """Constructors fill in the one that their class declares, so each task gets a copy of its own."""
        if task is None:
            return self
        own = vars(task)["start_trigger_args"] = copy.copy(self)
        own.trigger_kwargs, own.next_kwargs = copy.copy(self.trigger_kwargs), copy.copy(self.next_kwargs)
        return own

    def deferral(self, ti: "TaskInstance") -> "TaskDeferred":
        arguments = {
            name: render_value(value, ti, field=name) if name in ti.task.template_fields else value
            for name, value in (self.trigger_kwargs or {}).items()
        }
        trigger = _find_class([self.trigger_cls], importer_of(type(ti.task)))(**arguments)
        return TaskDeferred(
            trigger=trigger, method_name=self.next_method, kwargs=self.next_kwargs, timeout=self.timeout
        )


class TaskDeferred(Park):
    """Raised by `self.defer(...)`. The task gives up its slot until the trigger fires."""

    def __init__(
        self,
        *,
        trigger: BaseTrigger,
        method_name: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        self.trigger = trigger
        self.method_name = method_name
        self.kwargs = kwargs
        if isinstance(timeout, int | float):
            timeout = timedelta(seconds=min(timeout, LONGEST))
        self.timeout = None if timeout is None or timeout.total_seconds() >= LONGEST else timeout
        ti = running.get()
        # Users' unit tests catch this outside any attempt.
        if ti is not None:
            self.wait = _wait_for(ti, self._plan(ti))

    def _plan(self, ti: "TaskInstance") -> dict[str, Any]:
        if not isinstance(self.trigger, BaseTrigger):
            raise TypeError(f"defer() needs a BaseTrigger, but got {type(self.trigger).__name__}.")
        if self.method_name and not callable(getattr(ti.task, self.method_name, None)):
            raise TaskDeferralError(
                f"{type(ti.task).__name__} has no method {self.method_name!r} to go on in. "
                f"Define {self.method_name}(self, context, event)."
            )
        path, arguments = self.trigger.serialize()
        foreseen = self.trigger.foreseen()
        return {
            "paths": _paths_for(self.trigger, path),
            "arguments": arguments,
            "foreseen": foreseen and [foreseen[0], foreseen[1].encode()],
            "may_block": self.trigger.may_block,
            "method": self.method_name,
            "kwargs": dict(self.kwargs or {}),
            "until": None if self.timeout is None else ti.host.now() + self.timeout.total_seconds(),
        }


async def resume(ti: "TaskInstance", wait: Wait) -> Any:
    """Stands in for `execute` when a deferred task is run again."""
    if wait.kind in (INPUT, CALLS):
        from aioflow.model.runtime import human_input as asking

        return await asking.resume(ti, wait)
    plan = codec.decode(wait.data.removeprefix(DEFERRAL))
    now = ti.host.now()
    try:
        event = wait.answer.result() if isinstance(wait.answer, Answer) else None
        if plan["foreseen"] and now >= plan["foreseen"][0]:
            event = plan["foreseen"][1]
        if event is None:
            if plan["until"] is not None and now >= plan["until"]:
                raise TaskDeferralTimeout(f"The {wait.what} did not fire within the timeout given to defer().")
            check_execution_timeout(ti, now)
            raise Park(_wait_for(ti, plan))
        return await _go_on(ti, plan, event)
    except AirflowException as error:
        if getattr(ti.task, "soft_fail", False) or getattr(ti.task, "never_fail", False):
            raise AirflowSkipException(str(error)) from error
        raise


def events_of(trigger: Any, shared_stream: AsyncIterator[Any] | None = None) -> Any:
    events = trigger.run() if shared_stream is None else trigger.filter_shared_stream(shared_stream)
    if asyncio.iscoroutine(events):
        events.close()
        raise TaskDeferralError("Its run() must yield a TriggerEvent, not return one.")
    return events


async def clean_up(trigger: BaseTrigger, events: Any) -> None:
    for owner, step in ((events, "aclose"), (trigger, "on_kill"), (trigger, "cleanup")):
        try:
            if step != "on_kill" or trigger.was_killed:
                await getattr(owner, step)()
        except (Exception, SystemExit):
            logging.getLogger("aioflow.watches").exception("%s failed to clean up", type(trigger).__name__)


def has_fired(wait: Wait, now: float) -> bool:
    """Whether running the task again may call the method that it named to `defer`."""
    return wait.data.startswith(DEFERRAL) and (
        wait.answer is not None or (wait.kind == "time" and wait.due is not None and now >= wait.due)
    )


def try_deadline(ti: "TaskInstance") -> float | None:
    """When `execution_timeout` ends this try, parked or not."""
    limit = ti.task.execution_timeout
    return None if limit is None else ti.started_at + ti.held_for + limit.total_seconds()


def check_execution_timeout(ti: "TaskInstance", now: float) -> None:
    end = try_deadline(ti)
    if end is not None and now >= end:
        raise AirflowTaskTimeout(f"The try outlasted its execution_timeout of {ti.task.execution_timeout}.")


async def _go_on(ti: "TaskInstance", plan: dict[str, Any], event: str) -> Any:
    payload, ends_as, xcoms = codec.decode(event)
    for key, value in (xcoms or {}).items():
        ti.xcom_push(key, value)
    if ends_as == "failed":
        raise AirflowFailException("The trigger ended the task as failed.")
    if ends_as == "skipped":
        raise AirflowSkipException("The trigger ended the task as skipped.")
    if ends_as or not plan["method"]:
        return None
    method = functools.partial(getattr(ti.task, plan["method"]), **{**plan["kwargs"], "event": payload})
    return await call(ti, method, ti.context)


def _wait_for(ti: "TaskInstance", plan: dict[str, Any]) -> Wait:
    limits = [limit for limit in (plan["until"], try_deadline(ti)) if limit is not None]
    wait = Wait(
        what=f"trigger {plan['paths'][0].rpartition('.')[2]}",
        kind="trigger",
        deadline=min(limits, default=None),
        data=DEFERRAL + codec.encode(plan),
        deferred=True,
    )
    if plan["foreseen"]:
        wait.kind, wait.due = "time", plan["foreseen"][0]
    else:
        package = getattr(ti.task.dag.origin, "package", "")
        arguments = codec.encode(plan["arguments"])
        wait.watch = TriggerSpec(plan["paths"], arguments, ti.key, package, plan.get("may_block", False))
    return wait


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _paths_for(trigger: BaseTrigger, path: str) -> list[str]:
    """`path` is what its `serialize` gave. A DAG file's class is seldom really there, so its own path comes first."""
    kind = type(trigger)
    paths = [_path_of(kind), path] if path.rpartition(".")[2] == kind.__name__ else [path]
    return list(map(portable_name, paths))


def class_named_by(trigger: BaseTrigger, path: str) -> type[BaseTrigger]:
    kind = type(trigger)
    return kind if path.rpartition(".")[2] == kind.__name__ else _find_class([path], callers_importer())


def _loaded_class(path: str, package: str) -> type[BaseTrigger] | None:
    module, _, name = path.replace(".<locals>.", "<").rpartition(".")
    names = (f"{local}.{name}".replace("<", ".<locals>.") for local in local_names(module, package))
    return next(filter(None, map(_classes.get, names)), None)


def _find_class(
    paths: list[str], find: Callable[[str], Any] = pkgutil.resolve_name, package: str = ""
) -> type[BaseTrigger]:
    ti = running.get()
    package = package or getattr(ti and ti.task.dag.origin, "package", "")
    for path in paths:
        with suppress(ImportError, AttributeError, ValueError):
            kind = _loaded_class(path, package) or find(portable_name(path))
            if isinstance(kind, type) and issubclass(kind, BaseTrigger):
                return kind
    raise TaskDeferralError(
        f"No trigger class {paths[-1]!r} is loaded or can be imported. "
        "Define it at the top level of a module, and give that path."
    )
