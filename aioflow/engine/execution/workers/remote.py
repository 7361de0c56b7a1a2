"""An attempt that runs in another process: what is sent there, its `Host` and `RunData`, and the engine's answers.

Nothing here knows how messages travel. A runner supplies a `Link`, and passes each call that arrives to `answer`.
"""

import asyncio
import contextlib
import contextvars
import json
import pickle
import threading
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from aioflow.engine.execution.workers.traces import Traces
from aioflow.exceptions import AirflowException, RemoteError
from aioflow.loading.dag_file import is_isolated
from aioflow.loading.plain_data import Packer, unpack
from aioflow.model.host import Host, RunData
from aioflow.model.runtime.attempt import Outcome
from aioflow.model.runtime.run_facts import RunFacts, non_defaults
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.support.tracebacks import summarise
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

T = TypeVar("T")

THREAD_PREFIX = "aioflow"
_UNWIND_SECONDS = 5
# So many upstream results, of up to so many characters, go along with a job and save it a round trip each.
_RESULTS_SENT = 64
_RESULT_SIZE = 4096
_RUN_FIELDS = (
    *("dag_id", "run_id", "run_type", "logical_date", "interval_start", "interval_end"),
    *("run_after", "started_at", "conf", "schedule", "partition"),
)
TRY_FIELDS = (
    *("wait", "free_tries", "first_started_at", "held_for", "keyed_by_item", "generation"),
    *("pushed", "_state", "ended_at", "shown"),
)
_RUN_READS = frozenset(
    {"xcom", "mapped_xcoms", "lacks_result", "latest_xcom", "input_length", "input_item", "task_states"}
)


class Link(Protocol):
    """The far end's way back to the engine. It is used from any thread."""

    def call(self, name: str, *args: Any) -> "Future[Any]":
        """Have the engine run `answer`."""

    def log(self, text: str) -> None: ...

    def idle(self, waiting: bool) -> None:
        """Have the engine enter or leave `Host.idle`."""


class RunCopy(NamedTuple):
    fields: tuple[Any, ...]
    has_asset_events: bool
    results: dict[tuple[str, str, int], str]

    @staticmethod
    def of(run: RunData, results: dict[tuple[str, str, int], str] | None = None) -> "RunCopy":
        return RunCopy(tuple([getattr(run, name) for name in _RUN_FIELDS]), bool(run.asset_events), results or {})

    @property
    def dag_id(self) -> str:
        return str(self.fields[0])


class HostFacts(NamedTuple):
    resources: tuple[str, ...]
    trust_conf: bool
    base_url: str
    now: float

    @staticmethod
    def of(host: Host | None) -> "HostFacts":
        if host is None:
            return HostFacts((), False, "", time.time())
        return HostFacts(tuple(host.resources), host.trust_conf, host.base_url, host.now())


class Remains(NamedTuple):
    """What a try leaves for its callbacks."""

    error: "PackedError | None"
    traces: Traces | None
    worker: Any = None
    """The try's process, if that is waiting to run them."""


class Errand(NamedTuple):
    """Code that needs a task's file and its `ti`, but is no try: a callback, above all."""

    function: Callable[..., Coroutine[Any, Any, Any]]
    args: tuple[Any, ...]
    remains: Remains | None
    """Of the try that it follows, if it is a callback."""


class Job(NamedTuple):
    task_id: str
    iteration: int
    map_index: int
    try_number: int
    started_at: float
    run: RunCopy
    host: HostFacts
    extras: bytes
    """Pickled apart, since a wait can hold objects of the DAG file, which must be loaded first."""
    afresh: bool
    """Its process serves no other try."""
    errand: Errand | None
    kept_after: tuple[str, ...] = ()
    """The outcomes after which its process waits for callbacks."""

    @staticmethod
    def of(ti: TaskInstance, errand: Errand | None = None) -> "Job":
        task, extras = ti.task, [getattr(ti, name) for name in TRY_FIELDS]
        if ti.wait is not None and ti.wait.watch is not None:
            extras[0] = replace(ti.wait, watch=None)
        return Job(
            task.task_id,
            task.loop_iteration,
            ti.map_index,
            ti.try_number,
            ti.started_at,
            RunCopy.of(ti.run, ti.handle and _upstream_results(ti)),
            HostFacts.of(ti.host),
            pickle.dumps(extras),
            task.dag.dialect.tries_start_afresh or is_isolated(task.dag),
            errand,
        )

    def instance(self, task: "BaseOperator", link: Link, services: "Services") -> TaskInstance:
        host = RemoteHost(self.host, link, services)
        if task.loop_group is not None:
            task = task.in_iteration(self.iteration)
        ti = TaskInstance(task, RemoteRun(self.run, link), host, self.map_index, self.try_number, self.started_at)
        for name, value in zip(TRY_FIELDS, pickle.loads(self.extras), strict=True):
            setattr(ti, name, value)
        return ti


def _upstream_results(ti: TaskInstance) -> dict[tuple[str, str, int], str]:
    wanted = [(node.task_id, RETURN_VALUE, -1) for node in ti.handle.task.node.upstream[:_RESULTS_SENT]]
    return {key: text for key in wanted if (text := ti.run.xcom(*key)) and len(text) <= _RESULT_SIZE}


def read_run(run: Any, name: str, args: tuple[Any, ...]) -> Any:
    """The reply to one of a `RemoteRun`'s reads of results or states."""
    if name != "input_item":
        return getattr(run, name)(*args)
    with codec.passing_on():
        return codec.encode(run.input_item(*args), again=True)


def answer(run: Any, host: Host, name: str, args: tuple[Any, ...]) -> Any:
    """On the engine's loop: the reply to a call, or a coroutine that gives it."""
    if name in _RUN_READS:
        return read_run(run, name, args)
    if name in ("variable", "connection", "now", "sleep"):
        return getattr(host, name)(*args)
    if name == "state":
        return run.state
    if name == "facts":
        return json.dumps(non_defaults(run.facts), default=str)
    if name == "request":
        return _request(host, *args)
    raise ValueError(f"A worker asked for {name!r}, which the engine does not offer.")


async def _request(host: Host, name: str, arguments: str) -> str:
    return codec.encode(await host.request(name, **codec.decode(arguments)))


class PackedError(NamedTuple):
    """An exception on its way to another process, where it is a `RemoteError` if it cannot be rebuilt."""

    summary: str
    pickled: bytes

    @staticmethod
    def of(error: BaseException) -> "PackedError":
        try:
            kind = type(error)
            args = error.__reduce__()[1] if kind.__module__ == "builtins" else error.args
            return PackedError(summarise(error), pickle.dumps((kind, args, vars(error))))
        except Exception:
            return PackedError(summarise(error), b"")

    def unpack(self, plain: bool = False) -> BaseException:
        """With `plain`, only a built-in class is rebuilt."""
        try:
            kind, args, attributes = unpack(self.pickled) if plain else pickle.loads(self.pickled)
            # A user's __init__ seldom takes the arguments that it passed on. Built-in ones set fields from them.
            error: BaseException = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind, *args)
            error.args = error.args or args
            vars(error).update(attributes)
            return error
        except Exception:
            return RemoteError(self.summary)


def pack_outcome(outcome: Outcome, ti: TaskInstance | None = None) -> bytes:
    error = None if outcome.exception is None else PackedError.of(outcome.exception)
    dumps = Packer().pack if ti is not None and is_isolated(ti.task.dag) else pickle.dumps
    try:
        traces = None if ti is None else Traces.of(ti, outcome.state)
        return dumps((replace(outcome, exception=None) if error else outcome, Remains(error, traces)))
    except Exception as cause:
        message = f"What the task waits for cannot be sent to the engine: {cause}. Run it with runner='thread'."
        return pack_outcome(Outcome("failed", outcome.xcom, error=message, exception=AirflowException(message)))


def unpack_outcome(packed: bytes, ti: TaskInstance) -> Outcome:
    """It also gives `ti`, the engine's own instance, what the try left on the worker's."""
    plain = is_isolated(ti.task.dag)
    sent: tuple[Outcome, Remains] = unpack(packed) if plain else pickle.loads(packed)
    outcome, ti.remains = sent
    ti.pushed, ti.shown = outcome.xcom, outcome.shown
    ti.completed |= outcome.state == "success"
    outcome.exception = None if ti.remains.error is None else ti.remains.error.unpack(plain)
    return outcome


class RemoteRun:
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
    partition: Any

    def __init__(self, copy: RunCopy, link: Link) -> None:
        vars(self).update(zip(_RUN_FIELDS, copy.fields, strict=True))
        self._has_asset_events = copy.has_asset_events
        self._results = copy.results
        self._link = link

    def _ask(self, name: str, *args: Any) -> Any:
        return self._link.call(name, *args).result()

    @property
    def state(self) -> str:
        return str(self._ask("state"))

    @property
    def facts(self) -> RunFacts:
        return RunFacts.load(json.loads(self._ask("facts")))

    @cached_property
    def asset_events(self) -> Any:
        """Every function with `**context` reads these. They never change, and most runs have none."""
        return self.facts.asset_events if self._has_asset_events else ()

    def xcom(self, task_id: str, key: str, map_index: int) -> Any:
        # Used once, so that a task that looks again sees a change.
        return self._results.pop((task_id, key, map_index), None) or self._ask("xcom", task_id, key, map_index)

    def mapped_xcoms(self, task_id: str, key: str) -> Any:
        return self._ask("mapped_xcoms", task_id, key)

    def lacks_result(self, task_id: str, key: str, map_index: int) -> Any:
        return self._ask("lacks_result", task_id, key, map_index)

    def latest_xcom(self, key: str, without: Collection[str] = ()) -> Any:
        return self._ask("latest_xcom", key, without)

    def input_length(self, task_id: str, key: str) -> Any:
        return self._ask("input_length", task_id, key)

    def input_item(self, task_id: str, key: str, index: int) -> Any:
        return codec.decode(self._ask("input_item", task_id, key, index))

    def task_states(self, task_id: str | None = None, map_index: int = -1) -> Any:
        return self._ask("task_states", task_id, map_index)


class Services:
    """What outlives an attempt in the far process: a loop for coroutines, started on first need, and its pools."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._made: dict[Callable[[], Any], Any] = {}
        self._lock = threading.RLock()

    def get(self, factory: Callable[[], T]) -> T:
        with self._lock:
            if factory not in self._made:
                self._made[factory] = factory()
            made: T = self._made[factory]
            return made

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix=THREAD_PREFIX))
                threading.Thread(target=self._loop.run_forever, name=f"{THREAD_PREFIX} loop", daemon=True).start()
            return self._loop


class _Resources(Mapping[str, Any]):
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        raise AirflowException(
            f"The resource {name!r} lives in the engine's process, and this task runs in another. "
            "Open what it needs from a connection, or make it a task of a native DAG, with runner='thread'."
        )

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class RemoteHost:
    def __init__(self, facts: HostFacts, link: Link, services: Services) -> None:
        self.resources: Mapping[str, Any] = _Resources(facts.resources)
        self.trust_conf = facts.trust_conf
        self.base_url = facts.base_url
        self._link = link
        self._services = services
        self._clock_offset = facts.now - time.time()

    def variable(self, key: str) -> Any:
        return self._link.call("variable", key).result()

    def connection(self, conn_id: str) -> Any:
        return self._link.call("connection", conn_id).result()

    def now(self) -> float:
        """Each line of a log needs this, so the engine is asked only after a sleep, in which its clock may leap."""
        return time.time() + self._clock_offset

    async def sleep(self, seconds: float) -> None:
        await asyncio.wrap_future(self._link.call("sleep", seconds))
        self._clock_offset = await asyncio.wrap_future(self._link.call("now")) - time.time()

    async def request(self, name: str, /, **arguments: Any) -> Any:
        return codec.decode(await asyncio.wrap_future(self._link.call("request", name, codec.encode(arguments))))

    @contextlib.contextmanager
    def idle(self, ti: TaskInstance) -> Iterator[None]:
        self._link.idle(True)
        try:
            yield
        finally:
            self._link.idle(False)

    def service(self, factory: Callable[[], T]) -> T:
        return self._services.get(factory)

    def write_log(self, ti: TaskInstance, text: str) -> None:
        self._link.log(text)

    async def to_thread(self, function: Callable[..., T], /, *args: Any) -> T:
        return await asyncio.to_thread(function, *args)

    def on_own_loop(self) -> bool:
        return asyncio.get_running_loop() is self._services.loop

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        loop = self._services.loop
        result: Future[T] = Future()
        tasks: list[asyncio.Task[None]] = []

        async def run() -> None:
            # SystemExit would end the loop if it left the task.
            try:
                result.set_result(await coroutine)
            except BaseException as error:
                result.set_exception(error)

        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())), context=contextvars.copy_context())
        try:
            return result.result()
        finally:
            if not result.done():
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                with contextlib.suppress(TimeoutError):
                    result.exception(_UNWIND_SECONDS)
