"""The calls that a running task can make durably. Each is recorded, so that a replay of the task gets its answer."""

from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from aioflow.exceptions import AirflowFailException, DagDefinitionError, UnstorableValue
from aioflow.model import arguments as check
from aioflow.model.durable.digests import digest_of, exact
from aioflow.model.host import running, to_await
from aioflow.model.runtime.messages import Message, checked_names
from aioflow.model.runtime.waits import CALLS, DEFERRAL, INPUT, RECEIVE, RUN_DAG, SLEEP
from aioflow.model.runtime.xcoms import argument
from aioflow.model.values import codec
from aioflow.model.values.inputs import Conf, encode_conf, id_of
from aioflow.model.values.large_text import has_tags

if TYPE_CHECKING:
    from aioflow.model.dag import DAG
    from aioflow.model.runtime.task_instance import TaskInstance

R = TypeVar("R")
STEP = "step"
_NUMBERS = frozenset({int, float, bool, type(None)})


class Journal(Protocol):
    """The durable calls of one attempt."""

    @property
    def replaying(self) -> bool:
        """Whether recorded calls lie ahead, so that the code at hand has run before."""

    def call(self, kind: str, name: str, digest: str, details: Any) -> Coroutine[Any, Any, Any]:
        """A replay is matched to the record by the `digest`, which is of the kind, the name and the arguments."""

    def has_recorded(self, digest: str) -> bool:
        """Whether the record has such a call that this attempt has yet to make."""

    def interrupt(self, park: BaseException) -> None:
        """Raise this in every call that waits."""

    def node_for(self, decorated: Any) -> Any:
        """The class of the nodes that run a `@task` as a step. Each call makes one, with its arguments."""

    callee: str
    """The name of the step that `node_for` was last asked about, with a digest of the values that it is bound to."""


class Argument:
    """Of a step or an undo. Each try decodes it afresh, so that no change to it reaches the caller or the next try."""

    __slots__ = ("_text", "_untrusted")

    def __init__(self, text: str, untrusted: bool) -> None:
        self._text = text
        self._untrusted = untrusted

    def resolve_for(self, ti: "TaskInstance") -> Any:
        if self._untrusted:
            ti.note_untrusted(self._text)
        return argument(self._text, codec.decode_with_classes) if self._text else None


def call_step(ti: "TaskInstance", decorated: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    journal = journal_of(ti, decorated.function)
    kind = journal.node_for(decorated)
    name, names = kind.task_id, sorted(kwargs) if kwargs else ()
    values = (*args, *map(kwargs.get, names)) if names else args
    if _NUMBERS.issuperset(map(type, values)):
        # These cannot change, are written alike in every process, and need no rendering.
        digest_as = _digest_of_numbers
        node = kind(args, kwargs)
    else:
        untrusted = ti.untrusted_reads > 0
        kept = [value if type(value) in _NUMBERS else Argument(_encode(name, value), untrusted) for value in values]
        for each in kept:
            if type(each) is Argument and has_tags(each._text):
                values = list(map(exact, values))
                break
        digest_as = _digest_of_values
        by_name = dict(zip(names, kept[len(args) :], strict=True))
        node = kind(kept[: len(args)], by_name, kind.declared.template_fields)
    digest = digest_as(journal.callee, names, values)
    if (was := kind.declared.was) is not None:
        former = digest_as(was + journal.callee.removeprefix(name), names, values)
        digest = former if journal.has_recorded(former) else digest
    return to_await(decorated.function, journal.call(STEP, name, digest, node))


def _digest_of_numbers(callee: str, names: Any, values: Any) -> str:
    return blake2b(f"{callee} {names} {values}".encode(), digest_size=8).hexdigest()


def _digest_of_values(callee: str, names: Any, values: Any) -> str:
    return digest_of(STEP, callee, names, values)


def _encode(name: str, value: Any) -> str:
    try:
        return codec.encode(value, note_classes=True, limit=codec.MAX_BYTES)
    except UnstorableValue as error:
        raise UnstorableValue(
            f"An argument of the step {name!r}: {error} A replay knows a step by its arguments, so await another "
            "step's result first, and give a client or a connection to the engine as a resource."
        ) from None


def sleep(duration: timedelta | float | datetime) -> Coroutine[Any, Any, None]:
    """Wait for a duration, or until a time, in a way that outlasts restarts. A time with no zone is in UTC.

    Await it in an `async def` task. The task holds no share of `parallelism` meanwhile, and soon leaves memory.
    """
    until = check.aware("sleep", duration).timestamp() if isinstance(duration, datetime) else None
    seconds = None if until is not None else _seconds("sleep's duration", duration)
    return _call(sleep, SLEEP, seconds, until)


@overload
def receive(*names: str, timeout: None = None) -> Coroutine[Any, Any, Message]: ...
@overload
def receive(*names: str, timeout: timedelta | float | None) -> Coroutine[Any, Any, Message | None]: ...
def receive(*names: str, timeout: timedelta | float | None = None) -> Coroutine[Any, Any, Message | None]:
    """Take the run's oldest message with one of these names, waiting for `run.post` if there is none.

    Gives None if `timeout` passes first. Await it in an `async def` task. If it is cancelled, it takes no message.
    """
    return _call(receive, RECEIVE, checked_names(names), None if timeout is None else _seconds("timeout", timeout))


@overload
def run_dag(dag: "DAG[R]", conf: Conf | None = None, detach: bool = False) -> Coroutine[Any, Any, R]: ...
@overload
def run_dag(dag: str, conf: Conf | None = None, detach: bool = False) -> Coroutine[Any, Any, Any]: ...
def run_dag(dag: Any, conf: Conf | None = None, detach: bool = False) -> Coroutine[Any, Any, Any]:
    """Start a run of a DAG once, and give its result, or None if no one task gives that. It raises `RunFailed`.

    The child inherits this run's labels. If this run, task or call is cancelled, so is the child, unless `detach`.
    A retry of the task resumes a child that had failed. While the child's DAG is not loaded, the call waits for it.
    Clearing the call reads the same child's result again, so to repeat its work, clear the child first.
    Await it in an `async def` task.
    """
    dag_id, text = id_of(dag), encode_conf({} if conf is None else conf)
    journal = journal_of(running.get(), run_dag)
    digest = digest_of(RUN_DAG, dag_id, exact(conf or {}))
    return to_await(run_dag, journal.call(RUN_DAG, RUN_DAG, digest, (dag_id, text, bool(detach))))


def _call(function: Callable[..., Any], kind: str, *details: Any) -> Coroutine[Any, Any, Any]:
    journal = journal_of(running.get(), function)
    return to_await(function, journal.call(kind, kind, digest_of(kind, details), details))


def _seconds(name: str, value: Any) -> float:
    # What is left until a deadline may be less than nothing.
    if (type(value) in (int, float) and value < 0) or (isinstance(value, timedelta) and value.days < 0):
        return 0.0
    try:
        return check.duration(name, value).total_seconds()
    except DagDefinitionError as error:
        raise AirflowFailException(str(error)) from None


def journal_of(ti: "TaskInstance | None", function: Callable[..., Any]) -> Journal:
    if ti is not None and ti.journal is not None and not ti.open_resources and ti.host.on_own_loop():
        return ti.journal
    name = getattr(function, "__name__", "A task")
    if ti is None or ti.state != "running" or ti.preparing:
        raise AirflowFailException(f"{name} works only while a task runs. Call it in an `async def` task.")
    refuse_open_resources(ti, name)
    deferred = ti.wait is not None and ti.wait.kind not in (INPUT, CALLS) and ti.wait.data.startswith(DEFERRAL)
    if deferred or hasattr(ti.task, "poke"):
        raise AirflowFailException(
            f"{name} is a durable call, which a sensor or a deferred task cannot make. Make it in a task below."
        )
    open_journal = getattr(ti.handle, "open_journal", None)
    if open_journal is None or not ti.host.on_own_loop():
        raise AirflowFailException(
            f"{name} is a durable call, which works only in an `async def` task on an engine's own loop. "
            f"Make task {ti.task_id!r} an `async def` with no runner or Dask queue, and put its blocking work in "
            "steps. To call a task's function as plain code, use its `.function`."
        )
    journal: Journal = open_journal()
    return journal


def leave(ti: "TaskInstance", park: BaseException) -> None:
    """The task is about to park in the middle of its function, so none of its branches may go on."""
    if ti.leaving is None:
        ti.leaving = park
        if ti.journal is not None and ti.host.on_own_loop():
            ti.journal.interrupt(park)


def refuse_open_resources(ti: "TaskInstance", call: str) -> None:
    if ti.open_resources:
        raise AirflowFailException(
            f"Task {ti.task_id!r} holds the per_attempt resource {ti.open_resources[0]!r}, so it cannot wait for "
            f"{call}: the resource would be closed as the task leaves memory. Move the resource into a step."
        )
