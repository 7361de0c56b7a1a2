"""`Engine`: what a program creates and enters, to run DAGs and to talk to them."""

import os
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from aioflow.engine.api.access import AccessMethods
from aioflow.engine.api.assets import AssetMethods
from aioflow.engine.api.attention import AttentionMethods
from aioflow.engine.api.bulk import BulkMethods
from aioflow.engine.api.handlers import HandlerMethods
from aioflow.engine.api.input_requests import InputMethods
from aioflow.engine.api.inputs import Conf, Labels, RunAfter, encode_conf, encode_input, id_of, trigger_options
from aioflow.engine.api.limits import LimitMethods
from aioflow.engine.api.maintenance import MaintenanceMethods
from aioflow.engine.api.many_runs import ManyRunsMethods
from aioflow.engine.api.named_schedules import NamedScheduleMethods
from aioflow.engine.api.notes import NoteMethods
from aioflow.engine.api.overview import OverviewMethods
from aioflow.engine.api.processes import ProcessMethods
from aioflow.engine.api.run import Run
from aioflow.engine.api.schedules import ScheduleMethods
from aioflow.engine.api.transaction import Transaction, posted_run
from aioflow.engine.api.variables import VariableMethods
from aioflow.engine.api.wait_listings import WaitMethods
from aioflow.engine.events.stream import EventFilter, Events
from aioflow.engine.node.leader import FullLeader, Leader
from aioflow.engine.node.session import Session
from aioflow.engine.node.sources import DagsArgument, Source
from aioflow.engine.runs.run_cache import no_such_run
from aioflow.engine.runs.run_commands import RunCommands
from aioflow.engine.support.clock import Clock
from aioflow.engine.support.config import (
    DEFAULT_CALLBACK_TIMEOUT,
    Config,
    address,
    clusters,
    count,
    flag,
    flag_or_queues,
    home_of,
    retention,
    seconds,
    setting,
)
from aioflow.engine.waits.signals import Signals
from aioflow.exceptions import EngineStopped, InvalidRequest
from aioflow.model.assets.partition import checked_key
from aioflow.model.dag import DAG, Result
from aioflow.model.host import is_async
from aioflow.store.database import DEFAULT_LEASE
from aioflow.store.records import timestamp
from aioflow.store.stored_secrets import StoredSecrets


class Engine(
    ManyRunsMethods,
    NamedScheduleMethods,
    ScheduleMethods,
    NoteMethods,
    OverviewMethods,
    WaitMethods,
    InputMethods,
    VariableMethods,
    BulkMethods,
    HandlerMethods,
    AttentionMethods,
    MaintenanceMethods,
    ProcessMethods,
    AssetMethods,
    LimitMethods,
    AccessMethods,
):
    """Runs DAGs durably on the current event loop, for as long as its `async with` block lasts.

    Calls are made inside the block, on the loop that entered it. Those that change something return once that is on
    disk. The engine sets no signal handler, configures no logging, and never exits or changes folder.

    An argument wins over its variable, such as `AIOFLOW_HOME` for `home`. An empty variable counts as unset. A duration
    is a `timedelta` or seconds.

    - `dags`: a list of DAGs, or the path of a file or folder. A folder's DAGs start paused.
    - `home`: the state folder, by default `./.aioflow`.
    - `database`: a `sqlite:///` or `postgresql://` URL, in place of the SQLite file in the home.
    - `resources`: objects that tasks ask for by the name of a parameter.
    - `parallelism`: how many tasks run at once in this process (1,000). With several DAGs, the last tenth goes only to
      those that hold fewer slots than are left, so that one DAG cannot take them all.
    - `grace`: how long running tasks, callbacks and handlers get when the block is left (10 s).
    - `callback_timeout`: how long the callbacks of one state may take together (600 s). 0 is no limit.
    - `lease`: how long a leader on PostgreSQL, or a process that works for a leader, may be silent before its work
      passes to another (15 s).
    - `base_url`: where users see the web UI, for `ti.log_url` and the check of Host headers.
    - `trust_conf`: let text from outside into commands and SQL unchecked. See `UnsafeConf`.
    - `airflow_version`: read Airflow files as this version, whatever they import.
    - `clock`: a `VirtualClock`, for tests.
    """

    _role: type[Leader] = FullLeader
    _inherit: StoredSecrets | None = None

    def __init__(
        self,
        dags: DagsArgument = (),
        *,
        home: str | os.PathLike[str] | None = None,
        database: str | None = None,
        parallelism: int | None = None,
        workers: int | None = None,
        resources: Mapping[str, Any] | None = None,
        clock: Clock | None = None,
        grace: timedelta | float | None = None,
        callback_timeout: timedelta | float | None = None,
        trust_conf: bool | None = None,
        airflow_version: int | str | None = None,
        base_url: str | None = None,
        secrets: Callable[[str, str], str | None] | None = None,
        queues: Mapping[str, str] | str | None = None,
        lease: timedelta | float | None = None,
        retain: timedelta | str | None = None,
        on_death: Callable[[EngineStopped], object] | None = None,
        lead: bool | None = None,
        work: bool | Collection[str] | None = None,
    ) -> None:
        """With `lead=False` it is a pure client, which needs no DAGs and runs no task.

        By default a process runs tasks if it leads, or is on the leader's host and may lead. With `work=True` it does
        so on any host, and with `lead=False` too. A list, such as `["gpu"]`, does the same for only those queues, and
        keeps them from processes that name none. A task with no `queue` is in "default". With `work=False` it runs no
        task, but as the leader it still runs callbacks, undos and triggers, and attends tasks on Dask. Once `work` is
        given, a missing resource is no error: the tasks that name it go to a process that has it. Tasks that make
        durable calls, and their steps, run only in the leader, and wait while that cannot run them.

        `workers` is how many tasks may run in worker processes at once.
        `queues` sends tasks to Dask by their `queue`, as in `{"gpu": "tcp://dask:8786?GPU=1"}`.
        `retain` is how long finished runs are kept, by default for ever. `on_death` is called if the engine dies.
        `secrets` is asked for a "connection" or a "variable" by name, before the store is.
        """
        self._config = Config(
            home=home_of(home),
            database=setting("database", database, None, str),
            parallelism=setting("parallelism", parallelism, 1000, count),
            workers=setting("workers", workers, None, count),
            grace=setting("grace", grace, 10.0, seconds),
            callback_timeout=setting("callback_timeout", callback_timeout, DEFAULT_CALLBACK_TIMEOUT, seconds),
            trust_conf=setting("trust_conf", trust_conf, False, flag),
            airflow_version=setting("airflow_version", airflow_version, None, str),
            base_url=setting("base_url", base_url, "http://127.0.0.1:8080", address),
            resources={} if resources is None else resources,
            secrets=secrets,
            queues=setting("queues", queues, {}, clusters),
            lease=max(setting("lease", lease, DEFAULT_LEASE, seconds), 1.0),
            retain=setting("retain", retain, None, retention),
            on_death=on_death,
            lead=setting("lead", lead, True, flag),
            work=setting("work", work, None, flag_or_queues),
        )
        self._clock = clock or Clock()
        self._source = Source(dags, self._config.airflow_version, self._config.resources)
        self._subscriptions = {}
        if is_async(on_death):
            raise InvalidRequest("on_death= must be a plain def. To wait for the death, use `await engine.stopped()`.")

    async def __aenter__(self) -> Self:
        if self._session is not None:
            raise InvalidRequest("This engine is already running. Enter it once, and share it.")
        session = Session(
            self._config, self._role, self._source, self._clock, self._inherit, self._subscriptions.values()
        )
        await session.started()
        self._session = session
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._session
        assert session is not None
        try:
            await session.close()
        finally:
            self._session = None
        if session.failure is not None and error is None:
            raise session.failure

    @property
    def is_leader(self) -> bool:
        """Whether this process is the one that schedules."""
        return self._running.leader is not None

    async def trigger(
        self,
        dag_id: DAG[Result] | str,
        conf: Conf | None = None,
        run_id: str | None = None,
        logical_date: datetime | str | None = None,
        partition_key: str | None = None,
        *,
        labels: Labels | None = None,
        run_after: RunAfter | None = None,
    ) -> Run[Result]:
        """Start a run, and return once it is on disk. The same `run_id` and `conf` again give the same run.

        `runs(labels=)` finds it by its `labels`. Until `run_after`, a time or a duration such as "3d", it waits and
        holds no slot.

        `dag_id` may be the DAG itself, which gives `run.result()` its type. `conf` is a dict or a Pydantic model of up
        to 16 MB. A `run_id` has up to 250 printable characters, and is not `.`, `..` or `~`. If it is taken by a run
        with another `conf` or `logical_date`, this raises `RunConflict`. A repeat ignores `labels` and `run_after`.

        A run has up to 32 labels. Names and values have 1 to 250 characters, and a name has no `=`. Runs that its tasks
        start inherit them.

        A run that waits for `run_after` is `queued`. That time is its logical date unless one is given, and SLAs count
        from it.
        """
        dag_id = id_of(dag_id)
        key, name = await self._submit(
            RunCommands.trigger,
            dag_id=dag_id,
            run_id=run_id,
            conf="{}" if conf is None else encode_conf(conf),
            logical_date=None if logical_date is None else timestamp(logical_date),
            partition_key=None if partition_key is None else checked_key(partition_key),
            **trigger_options(labels, run_after, self._clock),
        )
        return Run(self, dag_id, name, key)

    async def get_run(self, dag_id: str, run_id: str) -> Run:
        """The handle on a run, live or finished. Raises `AirflowNotFoundException` if there is none."""
        store = self._store
        row = await store.runs.find(dag_id, run_id)
        if row is None:
            await posted_run(self, dag_id, run_id)
            row = await store.runs.find(dag_id, run_id)
        if row is not None:
            return Run(self, dag_id, run_id, row.key)
        if absorbed := (await store.limits.absorbed(dag_id, [run_id])).get(run_id):
            return Run(self, dag_id, absorbed.run_id, absorbed.key)
        raise no_such_run(dag_id, run_id)

    async def send(self, name: str, payload: Any = None) -> None:
        """Send a durable signal. Every `SignalSensor` that waits for the name gets it, and so may one that is late.

        A name has up to 250 printable characters, and a payload up to 16 MB.
        """
        await self._submit(Signals.send, name=name, payload=encode_input("The signal's payload", payload))

    def within(self, connection: Any) -> Transaction:
        """Trigger, send and set schedules inside the open transaction of an asyncpg or psycopg connection."""
        return Transaction(self, connection)

    async def pause(self, dag_id: str) -> None:
        """Start no more runs or tasks of this DAG. Those that are running go on to their end."""
        await self._submit(RunCommands.set_paused, dag_id=dag_id, paused=True)

    def events(
        self,
        dag_id: str | None = None,
        since: int | None = None,
        *,
        run_id: str | None = None,
        task_id: str | None = None,
        state: str | Collection[str] | None = None,
        kind: Literal["run", "task"] | None = None,
    ) -> Events:
        """State changes from now on, or those whose `seq` is above `since`.

        Enter the result with `async with`, and read it with `async for`. `state` is one state or several, and `kind` is
        "run" or "task". `since=0` starts at the oldest event that is kept. One that has been pruned, or is past the
        last event, raises `InvalidRequest`. A slow reader loses nothing and holds nobody up.
        """
        return Events(self._running.hub, since, EventFilter(dag_id, run_id, task_id, state, kind))
