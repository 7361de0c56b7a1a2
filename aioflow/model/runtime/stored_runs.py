"""Any DAG's runs, as task code finds them in the store. Each read is awaited in async code, and blocks elsewhere."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from aioflow.exceptions import AirflowException, AirflowNotFoundException
from aioflow.model import arguments as check
from aioflow.model.dag_run import PastRun, TaskSummary, one_instance, run_fields, run_type_in, task_url
from aioflow.model.host import Host, current_dialect, current_host, dual, running
from aioflow.model.states import RunType
from aioflow.model.support.names import is_named, split_iteration
from aioflow.model.templates.untrusted import note_untrusted
from aioflow.model.values import codec


@dataclass(frozen=True, slots=True)
class StoredRun(PastRun):
    run_type: str
    _conf: str = field(repr=False)

    @property
    def conf(self) -> dict[str, Any]:
        note_untrusted(self._conf)
        return dict(codec.decode(self._conf) or {})

    @property
    def external_trigger(self) -> bool:
        return self.run_type == RunType.MANUAL

    def get_state(self) -> str:
        return self.state

    @dual
    async def refresh_from_db(self, session: None = None) -> None:
        """Read its state and dates again, as code that polls a run does."""
        for now in await runs_matching(dag_id=self.dag_id, run_id=self.run_id):
            for name in ("state", "start_date", "end_date"):
                object.__setattr__(self, name, getattr(now, name))

    @dual
    async def get_task_instances(self, state: str | Iterable[str | None] | None = None) -> list[TaskSummary]:
        wanted = {state} if isinstance(state, str) else set(state or ())
        return [task for task in await _tasks_of(self) if not wanted or task.state in wanted]

    @dual
    async def get_task_instance(self, task_id: str, *, map_index: int = -1) -> TaskSummary | None:
        rows = [(task.task_id, task.map_index, task.state, task) for task in await _tasks_of(self)]
        row = one_instance(rows, task_id, map_index)
        return None if row is None else row[3]


async def runs_matching(first: Any = None, last: Any = None, **among: Any) -> list[StoredRun]:
    """In order of logical date. Each of `among` is None, or the value or values that its column may have."""
    rows = await _host().request(
        "find_runs", among=_choices(among), first=_seconds(first), last=_seconds(last), asker=_asker()
    )
    dialect = current_dialect()
    return [
        StoredRun(row["dag_id"], *run_fields(row), run_type_in(dialect, row["run_type"]), row["conf"]) for row in rows
    ]


@dual
async def find(
    dag_id: str | list[str] | None = None,
    run_id: str | Iterable[str] | None = None,
    execution_date: datetime | Iterable[datetime] | None = None,
    state: str | None = None,
    external_trigger: bool | None = None,
    no_backfills: bool = False,
    run_type: str | None = None,
    session: None = None,
    execution_start_date: datetime | None = None,
    execution_end_date: datetime | None = None,
    *,
    logical_date: datetime | Iterable[datetime] | None = None,
    logical_start_date: datetime | None = None,
    logical_end_date: datetime | None = None,
) -> list[StoredRun]:
    kinds = [
        kind
        for kind in RunType
        if run_type in (None, kind, run_type_in(current_dialect(), kind))
        and external_trigger in (None, kind == RunType.MANUAL)
        and not (no_backfills and kind == RunType.BACKFILL)
    ]
    return await runs_matching(
        logical_start_date or execution_start_date,
        logical_end_date or execution_end_date,
        dag_id=dag_id or None,
        run_id=run_id,
        logical_date=execution_date if logical_date is None else logical_date,
        state=state,
        run_type=kinds,
    )


@dual
async def get_dagrun(dag_id: str, logical_date: datetime | None, run_id: str | None) -> StoredRun | None:
    if logical_date is None and run_id is None:
        raise TypeError("get_dagrun needs to know which run. Give run_id= or a logical date.")
    found = await runs_matching(dag_id=dag_id, run_id=run_id, logical_date=logical_date)
    return found[-1] if found else None


@dual
async def get_dagrun_state(dag_id: str, run_id: str) -> str:
    for run in await runs_matching(dag_id=dag_id, run_id=run_id):
        return run.state
    raise AirflowNotFoundException(f"DAG {dag_id!r} has no run {run_id!r}.")


@dual
async def get_dr_count(dag_id: str, logical_dates: Any = None, run_ids: Any = None, states: Any = None) -> int:
    among = {"dag_id": dag_id, "logical_date": logical_dates, "run_id": run_ids, "state": states}
    chosen = _choices({name: given or None for name, given in among.items()})
    return int(await _host().request("count_runs", among=chosen, asker=_asker()))


@dual
async def get_ti_count(
    dag_id: str,
    map_index: int | None = None,
    task_ids: Any = None,
    task_group_id: str | None = None,
    logical_dates: Any = None,
    run_ids: Any = None,
    states: Any = None,
) -> int:
    tasks = await _tasks_matching(dag_id, map_index, task_ids, task_group_id, logical_dates, run_ids)
    return sum(not states or task.state in states or (task.state is None and "null" in states) for task in tasks)


@dual
async def get_task_states(
    dag_id: str,
    map_index: int | None = None,
    task_ids: Any = None,
    task_group_id: str | None = None,
    logical_dates: Any = None,
    run_ids: Any = None,
) -> dict[str, dict[str, str | None]]:
    """By run id and then task id, to which an instance of a mapping adds `_` and its index."""
    states: dict[str, dict[str, str | None]] = {}
    for task in await _tasks_matching(dag_id, map_index, task_ids, task_group_id, logical_dates, run_ids):
        name = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
        states.setdefault(task.run_id, {})[name] = task.state
    return states


def tasks_in_group(structure: dict[str, Any] | None, group_id: str) -> list[str]:
    if structure is None:
        return []
    children: dict[str, list[str]] = {}
    for group in structure["groups"]:
        children.setdefault(group["parent"], []).append(group["group_id"])
    inside, pending = set(), [group_id]
    while pending:
        inside.add(name := pending.pop())
        pending += children.get(name, ())
    return [task["task_id"] for task in structure["tasks"] if task["group"] in inside]


async def _tasks_matching(
    dag_id: str, map_index: int | None, task_ids: Any, group_id: str | None, logical_dates: Any, run_ids: Any
) -> list[TaskSummary]:
    wanted = [set(_listed(task_ids))] if task_ids else []
    if group_id is not None:
        wanted.append(set(tasks_in_group(await _host().request("dag_structure", dag_id=dag_id), group_id)))
    return [
        task
        for run in await runs_matching(dag_id=dag_id, logical_date=logical_dates or None, run_id=run_ids or None)
        for task in await _tasks_of(run)
        if all(is_named(task.task_id, ids) for ids in wanted) and map_index in (None, task.map_index)
    ]


async def _tasks_of(run: PastRun) -> list[TaskSummary]:
    host, ti = _host(), running.get()
    operators = ti.task.dag.task_dict if ti is not None and ti.dag_id == run.dag_id else {}
    rows = await host.request("tasks_of_run", dag_id=run.dag_id, run_id=run.run_id)
    return [
        TaskSummary(
            *(run.dag_id, run.run_id, task_id, index, state, try_number, start, end),
            log_url=task_url(host, run, task_id, index),
            logical_date=run.logical_date,
            task=operators.get(split_iteration(task_id)[0]),
        )
        for task_id, index, state, try_number, start, end in rows
    ]


def own_schedule() -> str:
    """The named schedule whose runs the running task may find without their ids, if any."""
    return _asker()[1]


def _asker() -> list[str]:
    ti = running.get()
    return ["", ""] if ti is None else [ti.dag_id, ti.run.schedule]


def _choices(among: dict[str, Any]) -> dict[str, list[Any]]:
    return {
        column: [_seconds(value) if column == "logical_date" else str(value) for value in _listed(given)]
        for column, given in among.items()
        if given is not None
    }


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _seconds(date: Any) -> float | None:
    return None if date is None else check.moment("A logical date", date).timestamp()


def _host() -> Host:
    host = current_host()
    if host is None:
        raise AirflowException(
            "Runs can be looked up only by a running task, callback or trigger. Move the call there."
        )
    return host
