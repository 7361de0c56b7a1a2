"""The context of an attempt. Each key is worked out when it is first read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import AirflowException
from aioflow.model.assets import asset_events
from aioflow.model.assets.partition import date_of, key_of
from aioflow.model.dag_run import moment, note_conf_read, previous_run, read_conf
from aioflow.model.host import running
from aioflow.model.params import resolve_params
from aioflow.model.runtime.pending import Pending, settle
from aioflow.model.runtime.state_store import AssetStateStore, StateStore
from aioflow.model.schedules.schedule import manual_interval
from aioflow.model.schedules.timetable import iso
from aioflow.model.settings.configuration import conf
from aioflow.model.settings.connection import get_connection
from aioflow.model.settings.variable import Variable
from aioflow.model.states import RunType
from aioflow.model.templates import macros

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator
    from aioflow.model.runtime.task_instance import TaskInstance

Source = Callable[["TaskInstance"], Any]
_DELETED: Any = object()
_DAY = 86400


class Lookup:
    """`var.value`, `var.json` and `conn`: any attribute or item is a name to look up."""

    def __init__(self, kind: str, find: Callable[[str], Any]) -> None:
        self.__kind = kind
        self.__find = find

    def __getitem__(self, name: str) -> Any:
        return self.__find(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("resolve_for", "template_fields"):
            raise AttributeError(name)
        return self[name]

    def get(self, name: str, default: Any = _DELETED, default_conn: Any = _DELETED) -> Any:
        default = default_conn if default is _DELETED else default
        try:
            return self.__find(name)
        except LookupError:
            if default is not _DELETED:
                return default
        return None if self.__kind == "connection" else self[name]

    def __repr__(self) -> str:
        return f"<{self.__kind}s>"


def _variable(name: str, as_json: bool = False) -> Any:
    return Variable.get(name, deserialize_json=as_json)


_VALUES = Lookup("variable", _variable)
_JSON = Lookup("JSON variable", lambda name: _variable(name, True))
_CONNECTIONS = Lookup("connection", get_connection)


def _macros(ti: "TaskInstance") -> Any:
    extra = ti.task.dag.plugin_macros
    return macros if extra is None else macros.Extended(extra)


_iso = lru_cache(maxsize=256)(iso)


@lru_cache(maxsize=256)
def _iso_nodash(seconds: float) -> str:
    return iso(seconds).replace("-", "").replace(":", "")


def _days(name: str, when: Callable[["TaskInstance"], float]) -> dict[str, Source]:
    return {name: lambda ti: _iso(when(ti))[:10], f"{name}_nodash": lambda ti: _iso_nodash(when(ti))[:8]}


def _on_schedule(ti: "TaskInstance") -> bool:
    return ti.run.run_type in (RunType.SCHEDULED, RunType.BACKFILL)


def _next_date(ti: "TaskInstance") -> float:
    return ti.run.interval_end if _on_schedule(ti) else ti.run.logical_date


def _previous_date(ti: "TaskInstance") -> float:
    return manual_interval(ti.task.dag, ti.run.logical_date)[0] if _on_schedule(ti) else ti.run.logical_date


def _last_success(name: str, attribute: str) -> dict[str, Source]:
    async def read(run: Pending) -> Any:
        return getattr(await run, attribute, None)

    def find(ti: "TaskInstance") -> Any:
        if ti.last_success is None:
            ti.last_success = Pending("The last success", ti.host, partial(previous_run, ti.host, ti.run, "success"))
        value = Pending(name, ti.host, partial(read, ti.last_success))
        # A proxy would fail `is None`, which is how Airflow files recognise their first run.
        return value if ti.task.dag.dialect.last_success_is_lazy else settle(value)

    return {name: find}


def _expanded_count(ti: "TaskInstance") -> int | None:
    expansion = ti.task.expansion
    return None if expansion is None else expansion.length(ti.run)


# Never stored: these are instant, and the first two would tie `ti` into a reference cycle.
_LIVE: dict[str, Source] = {
    "ti": lambda ti: ti,
    "task_instance": lambda ti: ti,
    "task": lambda ti: ti.task,
    "dag": lambda ti: ti.task.dag,
    "dag_run": lambda ti: ti.dag_run,
    "run_id": lambda ti: ti.run.run_id,
    "partition_key": lambda ti: key_of(ti.run.partition),
    "partition_date": lambda ti: date_of(ti.run.partition),
    "try_number": lambda ti: ti.try_number,
    "test_mode": lambda ti: ti.test_mode,
    "map_index_template": lambda ti: ti.task.map_index_template,
    "templates_dict": lambda ti: getattr(ti.task, "templates_dict", None),
    "task_reschedule_count": lambda ti: 0 if ti.wait is None else max(ti.wait.checks, 1),
    "conn": lambda ti: _CONNECTIONS,
}
_FROM_STORE: dict[str, Source] = {
    **_last_success("prev_data_interval_start_success", "data_interval_start"),
    **_last_success("prev_data_interval_end_success", "data_interval_end"),
    **_last_success("prev_start_date_success", "start_date"),
    **_last_success("prev_end_date_success", "end_date"),
}
_CURRENT: dict[str, Source] = {
    **_LIVE,
    **_FROM_STORE,
    **_days("ds", lambda ti: ti.run.logical_date),
    "ts": lambda ti: _iso(ti.run.logical_date),
    "ts_nodash": lambda ti: _iso_nodash(ti.run.logical_date)[:15],
    "ts_nodash_with_tz": lambda ti: _iso_nodash(ti.run.logical_date),
    "logical_date": lambda ti: moment(ti.run.logical_date),
    "data_interval_start": lambda ti: moment(ti.run.interval_start),
    "data_interval_end": lambda ti: moment(ti.run.interval_end),
    "task_instance_key_str": lambda ti: f"{ti.dag_id}__{ti.task_id}__{_iso_nodash(ti.run.logical_date)[:8]}",
    "idempotency_key": lambda ti: ti.idempotency_key,
    "params": lambda ti: resolve_params(ti.task, read_conf(ti.run)),
    "macros": _macros,
    "var": lambda ti: {"value": _VALUES, "json": _JSON},
    "expanded_ti_count": _expanded_count,
    "inlets": lambda ti: list(ti.task.inlets or ()),
    "outlets": lambda ti: list(ti.task.outlets or ()),
    "task_state_store": StateStore,
    "asset_state_store": AssetStateStore.of,
    "inlet_events": asset_events.no_inlet_events,
    "outlet_events": asset_events.outlet_events,
    "triggering_asset_events": asset_events.triggering_events,
}
_WITH_LEGACY: dict[str, Source] = {
    **_CURRENT,
    **_days("yesterday_ds", lambda ti: ti.run.logical_date - _DAY),
    **_days("tomorrow_ds", lambda ti: ti.run.logical_date + _DAY),
    **_days("prev_ds", _previous_date),
    **_days("next_ds", _next_date),
    **_last_success("prev_execution_date_success", "logical_date"),
    "execution_date": _CURRENT["logical_date"],
    "prev_execution_date": lambda ti: moment(_previous_date(ti)),
    "next_execution_date": lambda ti: moment(_next_date(ti)),
    "conf": lambda ti: conf,
    "triggering_dataset_events": lambda ti: asset_events.triggering_events(ti, by_uri=True),
}

CONTEXT_KEYS = frozenset({*_WITH_LEGACY, "exception", "reason"})
STORE_KEYS = frozenset({*_FROM_STORE, "prev_execution_date_success"})
"""The keys that cost a read of the store."""


class Context(MutableMapping[str, Any]):
    """What a try knows of itself. A task gets a key by naming it as a parameter, by `**context`, or in a template.

    - `params`: the run's `conf`, over the task's params, over the DAG's.
    - `ti` or `task_instance`, `task`, `dag`, `dag_run`, `run_id`, `try_number`.
    - `idempotency_key`: the same for every try of this instance, also after a clear or a rename.
    - `logical_date`, `data_interval_start`, `data_interval_end`: pendulum dates in UTC.
    - `ds`, `ds_nodash`, `ts`, `ts_nodash`, `ts_nodash_with_tz`: the logical date as text.
    - `var.value.NAME`, `var.json.NAME`, `conn.ID`: variables and connections. `.get(name, default)` allows for a
      missing one.
    - `task_state_store`, `asset_state_store`: each a `StateStore`.
    - `inlets`, `outlets`, `inlet_events`, `outlet_events`, `triggering_asset_events`, `partition_key`,
      `partition_date`.
    - `loop`: a `LoopContext`, inside a loop. `exception`, `reason`: in callbacks.
    - `prev_start_date_success`, and the same for `end_date`, `data_interval_start` and `data_interval_end`: from the
      latest earlier run that succeeded. In `**context` each is a lazy proxy, which async code awaits. Test it with
      `if value`, not with `is None`.
    - `macros`, and Airflow's other keys. `execution_date`, `prev_ds` and their kin are absent in Airflow 3 files.

    A key is worked out when it is first read. Every view of a try shares its values, and what is written to them.
    """

    def __init__(self, ti: "TaskInstance") -> None:
        self._ti = ti

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.as_keywords(), **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self.as_keywords()}

    def __getitem__(self, key: str) -> Any:
        return settle(self.peek(key))

    def peek(self, key: str) -> Any:
        """A key's value, or a `Pending` in its place if it needs the store."""
        return self.peek_at((key,))[key]

    def peek_at(self, keys: Iterable[str]) -> dict[str, Any]:
        """`peek` at each of these keys that the context has."""
        ti, sources, found = self._ti, self._sources(), {}
        if (values := ti.context_values) is None:
            values = ti.context_values = {}
        for key in keys:
            if key in values:
                if values[key] is not _DELETED:
                    found[key] = values[key]
            elif key in _LIVE:
                found[key] = sources[key](ti)
            elif key in sources:
                found[key] = values[key] = sources[key](ti)
        if "params" in found:
            note_conf_read()
        return found

    def as_keywords(self) -> dict[str, Any]:
        """Every key, for a function that takes `**context`. Nothing is read from the store until it is used."""
        return self.peek_at(self)

    async def fetch(self, keys: Iterable[str]) -> None:
        """Read now those of these keys that need the store, so that async code finds plain values."""
        for key in STORE_KEYS.intersection(keys):
            if key in self and type(value := self.peek(key)) is Pending:
                await value

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        """In Airflow, a function's keyword arguments become keys of the context, for callbacks and helpers to read."""
        ti = self._ti
        if ti.task.dag.dialect.arguments_join_context:
            ti.context_values = {**(ti.context_values or {}), **arguments}
            ti.written_keys = ti.written_keys.union(arguments)

    def __setitem__(self, key: str, value: Any) -> None:
        if self._ti.context_values is None:
            self._ti.context_values = {}
        self._ti.context_values[key] = value
        self._ti.written_keys |= {key}

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = _DELETED

    def __contains__(self, key: Any) -> bool:
        values = self._ti.context_values
        return values[key] is not _DELETED if values and key in values else key in self._sources()

    def __iter__(self) -> Iterator[str]:
        values = dict(self._ti.context_values or ())
        keys = self._sources() | values
        for key, value in values.items():
            if value is _DELETED:
                del keys[key]
        return iter(keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.as_keywords())

    def copy(self) -> dict[str, Any]:
        return self.as_keywords()

    __copy__ = copy

    def _sources(self) -> dict[str, Source]:
        return _WITH_LEGACY


class DictContext(Context, dict[str, Any]):  # type: ignore[misc]
    """Airflow 3's context is a dict, and `json` takes nothing else for one."""

    def __init__(self, ti: "TaskInstance") -> None:
        self._ti = ti
        # `json` asks for the items only of a dict that is not empty.
        dict.__init__(self, run_id=ti.run.run_id)

    def __ior__(self, other: Any) -> "DictContext":  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.as_keywords(),)

    def _sources(self) -> dict[str, Source]:
        return _CURRENT


def get_current_context() -> Context:
    """The running task's `Context`, for code that was not given it."""
    ti = running.get()
    if ti is None:
        raise AirflowException(
            "get_current_context() works only while a task runs. Call it inside the task's function, "
            "and pass what you need to any thread that you start."
        )
    return ti.context


def instance_of(context: Any, task: "BaseOperator | None" = None) -> "TaskInstance":
    """An operator that is run by hand, in a task or in a unit test, often gets `{}`, None or a mock as its context."""
    if (ti := running.get()) is not None:
        return ti
    from aioflow.model.runtime.standalone import instance_for

    return instance_for(context, task)


def context_variables(ti: "TaskInstance") -> dict[str, str]:
    """The `AIRFLOW_CTX_*` environment variables, for commands and worker processes."""
    email = ti.task.email
    values = {
        "DAG_ID": ti.dag_id,
        "TASK_ID": ti.task_id,
        "DAG_RUN_ID": ti.run_id,
        "TRY_NUMBER": str(ti.try_number),
        "LOGICAL_DATE": _iso(ti.run.logical_date),
        "EXECUTION_DATE": _iso(ti.run.logical_date) if ti.task.dag.dialect.legacy_context else "",
        "DAG_OWNER": ti.task.owner,
        "DAG_EMAIL": email if isinstance(email, str) else ",".join(email or ()),
    }
    return {f"AIRFLOW_CTX_{name}": str(value) for name, value in values.items() if value}
