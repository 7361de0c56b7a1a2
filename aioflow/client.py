"""The engine's API for code that has no event loop: each call blocks while a client engine in a thread makes it."""

import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack
from datetime import datetime
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.engine_thread import EngineThread
from aioflow.engine.api.handlers import Handler
from aioflow.engine.api.inputs import Conf, Labels, RunAfter
from aioflow.engine.api.run import Run
from aioflow.engine.api.schedules import Backfill, PlannedRun
from aioflow.engine.events.stream import Event
from aioflow.model.dag import DAG, Result

__all__ = ["BlockingBackfill", "BlockingEvents", "BlockingRun", "Client"]

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Wrapper = TypeVar("Wrapper", bound="_Blocking")


class _Blocking:
    """Wraps an object of the engine's API. It has that object's data, and a blocking form of each method."""

    def __init__(self, thread: EngineThread, target: Any) -> None:
        self._thread = thread
        self._target = target

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or not hasattr(self._target, name) or callable(getattr(self._target, name)):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
            return getattr(self._target, name)

    def __repr__(self) -> str:
        return repr(self._target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Blocking) and bool(self._target == other._target)

    def __hash__(self) -> int:
        return hash(self._target)


class _Method(Protocol[P, R]):
    """Python's types cannot add a keyword to a signature, so with `timeout=` only the result is checked."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @overload
    def __call__(self, *args: Any, timeout: float | None, **kwargs: Any) -> R: ...


def _adapt(method: Callable[..., Any], convert: Callable[[EngineThread, Any], Any] | None = None) -> _Method[Any, Any]:
    has_own_timeout = "timeout" in inspect.signature(method).parameters

    @wraps(method)
    def call(self: _Blocking, /, *args: Any, **kwargs: Any) -> Any:
        timeout = None if has_own_timeout else kwargs.pop("timeout", None)
        result = self._thread.call(partial(method, self._target, *args, **kwargs), timeout)
        return result if convert is None else convert(self._thread, result)

    return cast("_Method[Any, Any]", call)


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> _Method[P, R]:
    return _adapt(method)


def _on_loop(method: Callable[Concatenate[Any, P], R]) -> _Method[P, R]:
    return _adapt(method)


def _of_run(method: Callable[Concatenate[Any, Run, P], Awaitable[R]]) -> "_Method[Concatenate[BlockingRun, P], R]":
    @wraps(method)
    def unwrapping(engine: Engine, run: BlockingRun, *args: Any, **kwargs: Any) -> Any:
        return method(engine, run._target, *args, **kwargs)

    return _adapt(unwrapping)


def _giving(method: Callable[Concatenate[Any, P], Any], wrapper: type[Wrapper]) -> _Method[P, Wrapper]:
    return _adapt(method, wrapper)


def _giving_many(method: Callable[Concatenate[Any, P], Any], wrapper: type[Wrapper]) -> _Method[P, list[Wrapper]]:
    return _adapt(method, lambda thread, found: [wrapper(thread, each) for each in found])


def _streaming(method: Callable[Concatenate[Any, P], AsyncGenerator[R, None]]) -> _Method[P, Iterator[R]]:
    def read(thread: EngineThread, stream: AsyncGenerator[R, None]) -> Iterator[R]:
        with thread.in_use():
            try:
                yield from _items(thread, stream)
            finally:
                # The collector may be what ends this, after the program's end has closed the client.
                if thread.is_running:
                    thread.call(stream.aclose)

    return _adapt(method, read)


def _items(thread: EngineThread, stream: AsyncIterator[R]) -> Iterator[R]:
    end: Any = object()
    while (item := thread.call(partial(anext, stream, end))) is not end:
        yield item


class BlockingRun(_Blocking, Generic[Result]):
    """A `Run` whose methods block."""

    dag_id: str
    run_id: str

    cancel = _blocking(Run.cancel)
    check_now = _blocking(Run.check_now)
    clear = _blocking(Run.clear)
    fail = _blocking(Run.fail)
    info = _blocking(Run.info)
    log = _blocking(Run.log)
    mark = _blocking(Run.mark)
    messages = _blocking(Run.messages)
    post = _blocking(Run.post)
    results = _blocking(Run.results)
    send = _blocking(Run.send)
    steps = _blocking(Run.steps)
    tasks = _blocking(Run.tasks)
    tries = _blocking(Run.tries)
    updates = _streaming(Run.updates)
    wait = _blocking(Run.wait)
    xcom = _blocking(Run.xcom)

    if TYPE_CHECKING:

        def result(self, *, timeout: float | None = None) -> Result: ...

    else:
        result = _blocking(Run.result)


class BlockingBackfill(_Blocking):
    """A `Backfill` whose methods block."""

    id: int
    dag_id: str
    start: datetime
    end: datetime
    total: int
    existing: int
    planned: list[PlannedRun]

    cancel = _blocking(Backfill.cancel)
    explain = _blocking(Backfill.explain)
    info = _blocking(Backfill.info)
    progress = _blocking(Backfill.progress)
    wait = _blocking(Backfill.wait)


class BlockingEvents(_Blocking):
    """A stream of events, entered by `with` and read by `for`."""

    position: int

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._thread.in_use())
            self._thread.call(self._target.__aenter__)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._thread.is_running:
                self._thread.call(self._target.__aexit__)

    def __iter__(self) -> Iterator[Event]:
        return _items(self._thread, self._target)


class Client(_Blocking):
    """Has the methods of `Engine`, without `await`, and each takes `timeout=` in seconds. Threads may share it.

    It runs no task. It connects on first use, and again after a fork. `with` or `close()` ends it, as does the end
    of the program.

    A call that times out raises `TimeoutError`, and may still take effect. It can be a module's global under a server
    that forks, unless a call or a stream is open at the fork. A handler that calls its own client must be a plain
    `def`. `within` is missing, since it needs an async connection.
    """

    is_leader: bool

    def __init__(self, home: str | os.PathLike[str] | None = None, *, database: str | None = None) -> None:
        engine = Engine(home=home, database=database, lead=False)
        super().__init__(EngineThread(engine), engine)

    def __repr__(self) -> str:
        return f"Client({str(self._thread.engine._config.home)!r})"

    def __enter__(self) -> Self:
        # Connects now, so that a bad home fails here.
        self._thread.call(lambda: None)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect from the store."""
        self._thread.close()

    def on(self, *states: str, name: str | None = None, **options: Any) -> Callable[[Handler], Handler]:
        """`subscribe` as a decorator. The name is the function's, unless one is given."""
        subscribe = self._thread.engine.on(*states, name=name, **options)

        def decorate(handler: Handler) -> Handler:
            self._thread.call(partial(subscribe, handler))
            return handler

        return decorate

    activity = _blocking(Engine.activity)
    adopt = _blocking(Engine.adopt)
    answer = _blocking(Engine.answer)
    asset_updates = _blocking(Engine.asset_updates)
    assets = _blocking(Engine.assets)
    attention = _blocking(Engine.attention)
    audit = _blocking(Engine.audit)
    backfill = _giving(Engine.backfill, BlockingBackfill)
    backfills = _giving_many(Engine.backfills, BlockingBackfill)
    backup = _blocking(Engine.backup)
    cancel_runs = _blocking(Engine.cancel_runs)
    cancel_waits = _blocking(Engine.cancel_waits)
    check_waits = _blocking(Engine.check_waits)
    clear_runs = _blocking(Engine.clear_runs)
    connections = _blocking(Engine.connections)
    create_token = _blocking(Engine.create_token)
    dag_source = _blocking(Engine.dag_source)
    dag_structure = _blocking(Engine.dag_structure)
    dag_tags = _blocking(Engine.dag_tags)
    dag_version = _blocking(Engine.dag_version)
    dags = _blocking(Engine.dags)
    delete_connection = _blocking(Engine.delete_connection)
    delete_pool = _blocking(Engine.delete_pool)
    delete_schedule = _blocking(Engine.delete_schedule)
    delete_variable = _blocking(Engine.delete_variable)
    end_rest = _blocking(Engine.end_rest)
    event_batches = _streaming(Engine.event_batches)
    event_range = _blocking(Engine.event_range)
    events = _giving(Engine.events, BlockingEvents)
    explain = _blocking(Engine.explain)
    get_backfill = _giving(Engine.get_backfill, BlockingBackfill)
    get_dag = _blocking(Engine.get_dag)
    get_run = _giving(Engine.get_run, BlockingRun)
    grid = _blocking(Engine.grid)
    health = _blocking(Engine.health)
    processes = _blocking(Engine.processes)
    input_requests = _blocking(Engine.input_requests)
    limit_keys = _blocking(Engine.limit_keys)
    limits = _blocking(Engine.limits)
    load_errors = _blocking(Engine.load_errors)
    next_change = _blocking(Engine.next_change)
    next_runs = _blocking(Engine.next_runs)
    notes = _blocking(Engine.notes)
    pause = _blocking(Engine.pause)
    pools = _blocking(Engine.pools)
    prune = _blocking(Engine.prune)
    read_log = _of_run(Engine.read_log)
    reload = _blocking(Engine.reload)
    revoke_token = _blocking(Engine.revoke_token)
    runs = _blocking(Engine.runs)
    schedules = _blocking(Engine.schedules)
    send = _blocking(Engine.send)
    send_many = _blocking(Engine.send_many)
    set_connection = _blocking(Engine.set_connection)
    set_connections = _blocking(Engine.set_connections)
    set_note = _of_run(Engine.set_note)
    set_pool = _blocking(Engine.set_pool)
    set_pools = _blocking(Engine.set_pools)
    set_schedule = _blocking(Engine.set_schedule)
    set_variable = _blocking(Engine.set_variable)
    set_variables = _blocking(Engine.set_variables)
    stopped = _blocking(Engine.stopped)
    subscribe = _on_loop(Engine.subscribe)
    subscriptions = _blocking(Engine.subscriptions)
    task_instance = _of_run(Engine.task_instance)
    task_instances = _blocking(Engine.task_instances)
    tokens = _blocking(Engine.tokens)
    unpause = _blocking(Engine.unpause)
    unsubscribe = _blocking(Engine.unsubscribe)
    update_asset = _blocking(Engine.update_asset)
    update_schedule = _blocking(Engine.update_schedule)
    variables = _blocking(Engine.variables)
    wait_counts = _blocking(Engine.wait_counts)
    waits = _blocking(Engine.waits)
    xcoms = _of_run(Engine.xcoms)

    # Spelt out, since a wrapper's type would lose that of the DAG's result.
    if TYPE_CHECKING:

        def trigger(
            self,
            dag_id: DAG[Result] | str,
            conf: Conf | None = None,
            run_id: str | None = None,
            logical_date: datetime | str | None = None,
            partition_key: str | None = None,
            *,
            labels: Labels | None = None,
            run_after: RunAfter | None = None,
            timeout: float | None = None,
        ) -> BlockingRun[Result]: ...

        def trigger_many(
            self,
            dag_id: DAG[Result] | str,
            confs: Iterable[Conf | None],
            *,
            run_ids: Iterable[str] | None = None,
            labels: Labels | None = None,
            run_after: RunAfter | None = None,
            timeout: float | None = None,
        ) -> list[BlockingRun[Result]]: ...

    else:
        trigger = _giving(Engine.trigger, BlockingRun)
        trigger_many = _giving_many(Engine.trigger_many, BlockingRun)
