"""What task code can ask of the engine. It is the same on the loop, in a thread, in a worker and on Dask."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from inspect import CORO_CREATED, getcoroutinestate, iscoroutinefunction
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from aioflow.exceptions import AirflowFailException
from aioflow.model.dialect import NATIVE, Dialect

if TYPE_CHECKING:
    from aioflow.model.assets.partition import Partition
    from aioflow.model.runtime.run_facts import RunFacts
    from aioflow.model.runtime.task_instance import TaskInstance

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")


# Task id, map index, state, try number, start and end (0 if none).
StateRow = tuple[str, int, str | None, int, float, float]


def shrunk_input() -> LookupError:
    return LookupError(
        "The mapping's input has shrunk since it expanded, and has no item for this instance. "
        "Clear the whole mapped task or group, so that it is sized again."
    )


class RunData(Protocol):
    """A run as its tasks read it. Times are seconds since the epoch, and XComs are stored text."""

    dag_id: str
    run_id: str
    run_type: str
    logical_date: float
    interval_start: float
    interval_end: float
    run_after: float
    started_at: float
    conf: str
    schedule: str
    """The name that `set_schedule` gave to the schedule that made it, or that made the run which started it."""

    @property
    def state(self) -> str: ...

    @property
    def partition(self) -> "Partition | None": ...

    @property
    def facts(self) -> "RunFacts": ...

    @property
    def asset_events(self) -> Sequence[Mapping[str, Any]]: ...

    def xcom(self, task_id: str, key: str, map_index: int) -> str | None: ...

    def mapped_xcoms(self, task_id: str, key: str) -> list[str]:
        """What the instances of a mapped task pushed, in order of index and with no gaps."""

    def lacks_result(self, task_id: str, key: str, map_index: int) -> bool:
        """Whether a deploy has left the run without this result. With -1, that of any instance counts."""

    def latest_xcom(self, key: str, without: Collection[str] = ()) -> str | None:
        """The value that any task, other than those named, pushed last under this key."""

    def input_length(self, task_id: str, key: str) -> int | None:
        """How many items a task offers to a mapping: its list's or dict's, or its instances' results."""

    def input_item(self, task_id: str, key: str, index: int) -> Any:
        """One of those items, decoded."""

    def task_states(self, task_id: str | None = None, map_index: int = -1) -> list[StateRow]:
        """Of every instance. With an id, of a few that include the one named."""


class Secrets(Protocol):
    """Variables and connections from the store. DAG files read them while they load, with no loop."""

    def variable(self, key: str) -> str | None: ...

    def connection(self, conn_id: str) -> str | None:
        """The connection as a URI or as JSON."""


class Host(Secrets, Protocol):
    @property
    def resources(self) -> Mapping[str, Any]: ...

    @property
    def trust_conf(self) -> bool: ...

    @property
    def base_url(self) -> str: ...

    def now(self) -> float: ...

    async def sleep(self, seconds: float) -> None:
        """Sleep on the engine's clock."""

    def idle(self, ti: "TaskInstance") -> AbstractContextManager[None]:
        """Lend the attempt's share of `parallelism` and `max_active_tasks` to others while it only waits."""

    def service(self, factory: Callable[[], T]) -> T:
        """The one object that `factory` makes for this engine, such as a pool. Its `aclose()` is awaited at the end."""

    async def request(self, name: str, /, **arguments: Any) -> Any:
        """Run one of the engine's commands. Arguments and reply are values that `codec` can store."""

    def write_log(self, ti: "TaskInstance", text: str) -> None:
        """Add whole lines to the try's log, from any thread."""

    async def to_thread(self, function: Callable[..., T], /, *args: Any) -> T: ...

    def on_own_loop(self) -> bool:
        """Whether the running loop is the host's, and not one that task code started."""

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine from blocking task code. It is cancelled if the attempt is."""


running: ContextVar["TaskInstance | None"] = ContextVar("aioflow_running", default=None)
# Set where there is no attempt: a `Host` in shared checks and triggers, or only `Secrets` while a file loads.
ambient: ContextVar[Secrets | None] = ContextVar("aioflow_ambient", default=None)


def current_secrets() -> Secrets | None:
    ti = running.get()
    return ambient.get() if ti is None else ti.host


def current_host() -> Host | None:
    found: Any = current_secrets()
    return found if hasattr(found, "request") else None


def current_dialect(outside_tasks: Dialect = NATIVE) -> Dialect:
    ti = running.get()
    return outside_tasks if ti is None else ti.task.dag.dialect


on_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""The loop that runs in this thread, if any. asyncio exports this, in spite of its name."""


def on_host_loop() -> bool:
    """On the loop that the pools belong to. Without an engine, any loop is."""
    if not on_loop():
        return False
    host = current_host()
    return host is None or host.on_own_loop()


def to_await(function: Callable[..., Any], coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """Note a call that would have blocked in Airflow, so that `check_awaited` can tell if it never happened."""
    ti = running.get()
    if ti is not None:
        calls = ti.calls = ti.calls or []
        while calls and getcoroutinestate(calls[-1][1]) != CORO_CREATED:
            calls.pop()
        calls.append((function, coroutine))
    return coroutine


def check_awaited(calls: list[tuple[Callable[..., Any], Coroutine[Any, Any, Any]]]) -> None:
    for function, coroutine in calls:
        if getcoroutinestate(coroutine) == CORO_CREATED:
            coroutine.close()
            raise AirflowFailException(
                f"{function.__qualname__} was called in `async def` code and not awaited, so it did nothing. "
                "Put `await` before the call, or make the task a `def`."
            )


def call_blocking(function: Callable[..., Any], /, *args: Any) -> Any:
    """Make a blocking call. On a loop that the task itself started, the dialect says whether it is awaited."""
    ti = running.get()
    if on_loop() and (ti is None or ti.task.dag.dialect.hooks_are_awaited_on_any_loop):
        return asyncio.to_thread(function, *args)
    return function(*args)


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    host = current_host()
    return asyncio.run(coroutine) if host is None else host.block_on(coroutine)


if TYPE_CHECKING:

    class DualResult(Awaitable[T_co], Any):  # type: ignore[misc]
        """`await` gives the result's type, and so does `blocking()`. Any other use goes unchecked."""

else:
    DualResult = Awaitable


def dual(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, DualResult[T]]:
    """Let one `async def` serve both kinds of caller: it is awaited on a loop, and blocks anywhere else."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        coroutine = function(*args, **kwargs)
        return to_await(function, coroutine) if on_host_loop() else call_blocking(block_on, coroutine)

    call.awaitable = True  # type: ignore[attr-defined]
    return call


def overridable(method: Callable[P, Coroutine[Any, Any, Any]]) -> Callable[P, Any]:
    """`dual` for a method such as `execute`, whose result is untyped since subclasses choose `def` or `async def`."""
    return dual(method)


def is_async(function: Any) -> bool:
    """Whether calling this on the loop gives something to await, and so cannot block."""
    while isinstance(function, functools.partial):
        function = function.func
    return (
        getattr(function, "awaitable", False) is True
        or iscoroutinefunction(function)
        or iscoroutinefunction(type(function).__call__)
    )
