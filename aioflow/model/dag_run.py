"""`dag_run`: a run as its tasks and callbacks see it."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from aioflow.model.assets.partition import Partition, Partitioned
from aioflow.model.dialect import Dialect
from aioflow.model.host import Host, RunData
from aioflow.model.runtime.member_states import DagRunState, DagRunType, as_member
from aioflow.model.runtime.pending import Pending, settle
from aioflow.model.runtime.xcoms import puller
from aioflow.model.states import RunType
from aioflow.model.support.names import is_named, split_iteration
from aioflow.model.templates.untrusted import OfAnyRun
from aioflow.model.values import codec

if TYPE_CHECKING:
    import pendulum

    from aioflow.model.dag import DAG
    from aioflow.model.runtime.task_instance import TaskInstance

# The guard compares this before and after a call, to learn whether the result may hold text from `conf`.
conf_reads: ContextVar[int] = ContextVar("aioflow_conf_reads", default=0)


def note_conf_read() -> None:
    conf_reads.set(conf_reads.get() + 1)


@lru_cache(maxsize=256)
def moment(seconds: float) -> "pendulum.DateTime":
    import pendulum

    at = datetime.fromtimestamp(seconds, UTC)
    return pendulum.DateTime(at.year, at.month, at.day, at.hour, at.minute, at.second, at.microsecond, pendulum.UTC)


def moment_if_set(seconds: float | None) -> "pendulum.DateTime | None":
    return moment(seconds) if seconds else None


def run_url(host: Host, dag_id: str, run_id: str) -> str:
    return f"{host.base_url.rstrip('/')}/#/dags/{quote(dag_id, safe='')}/runs/{quote(run_id, safe='')}"


def one_instance(rows: Iterable[Sequence[Any]], task_id: str, map_index: int) -> Sequence[Any] | None:
    """Pick the (id, index, state, ...) row with exactly this id, or else the latest iteration's."""
    named = (row for row in rows if row[1] == map_index and is_named(row[0], (task_id,)))
    return max(
        named, key=lambda row: (row[2] != "removed", row[0] == task_id, split_iteration(row[0])[1]), default=None
    )


def task_url(host: Host, run: "RunData | PastRun", task_id: str, map_index: int) -> str:
    return f"{run_url(host, run.dag_id, run.run_id)}/tasks/{quote(task_id, safe='')}?map_index={map_index}"


@dataclass(frozen=True, slots=True)
class PastRun(OfAnyRun):
    """An earlier run of the same DAG."""

    dag_id: str
    run_id: str
    logical_date: datetime
    data_interval_start: datetime
    data_interval_end: datetime
    start_date: datetime | None
    end_date: datetime | None
    state: str

    @property
    def execution_date(self) -> datetime:
        return self.logical_date


async def previous_run(host: Host, run: RunData, state: str | None) -> PastRun | None:
    return await run_before(host, run.dag_id, run.logical_date, state, run.schedule)


async def run_before(host: Host, dag_id: str, date: float, state: str | None, schedule: str = "") -> PastRun | None:
    found = await host.request("previous_run", dag_id=dag_id, before=date, state=state, schedule=schedule)
    return found and PastRun(dag_id, *run_fields(found))


def run_fields(row: Mapping[str, Any]) -> tuple[str, datetime, datetime, datetime, Any, Any, str]:
    """The fields of a `PastRun` that follow `dag_id`."""
    date, start, end = (moment(row[name]) for name in ("logical_date", "interval_start", "interval_end"))
    started, ended = moment_if_set(row["started_at"]), moment_if_set(row["ended_at"])
    return row["run_id"], date, start, end, started, ended, row["state"]


@dataclass(frozen=True, slots=True)
class TaskSummary(OfAnyRun):
    """Another task instance, as it was when it was asked for."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    try_number: int
    start_date: datetime | None
    end_date: datetime | None
    log_url: str
    logical_date: datetime
    task: Any
    """Its operator, or None if the DAG no longer has it."""

    @property
    def execution_date(self) -> datetime:
        return self.logical_date

    @property
    def operator(self) -> str | None:
        return None if self.task is None else str(self.task.task_type)

    def xcom_pull(self, task_ids: Any = None, **options: Any) -> Any:
        """Pull from this instance's run, not the caller's."""
        return puller().xcom_pull(task_ids, **{"dag_id": self.dag_id, "run_id": self.run_id, **options})

    @property
    def duration(self) -> float | None:
        return (self.end_date - self.start_date).total_seconds() if self.start_date and self.end_date else None

    def current_state(self) -> str | None:
        return self.state


async def previous_instance(ti: "TaskInstance", run_state: str | None) -> TaskSummary | None:
    run = await previous_run(ti.host, ti.run, run_state)
    if run is None:
        return None
    which = run.dag_id, run.run_id, ti.task.stored_id, ti.map_index
    if (row := await ti.host.request("task_row", instance=which)) is None:
        return None
    state, try_number, started_at, ended_at = row
    start, end, url = (
        moment_if_set(started_at),
        moment_if_set(ended_at),
        task_url(ti.host, run, ti.task.stored_id, ti.map_index),
    )
    return TaskSummary(*which, state or None, try_number, start, end, url, run.logical_date, ti.task)


def run_type_in(dialect: Dialect, stored: str) -> str:
    """A member of `RunType`, unless the dialect has another word for it."""
    return dialect.asset_run_type if stored == RunType.ASSET_TRIGGERED != dialect.asset_run_type else RunType(stored)


class DagRun(Partitioned):
    """`dag_run` in a task's context, with the run's `run_id`, `conf`, `run_type`, `state` and dates."""

    note = None

    def __init__(self, run: RunData, host: Host, dag: "DAG") -> None:
        self._run = run
        self._host = host
        self._conf: dict[str, Any] | None = None
        self.dag = dag
        self.dag_id = run.dag_id
        self.run_id = run.run_id

    def __repr__(self) -> str:
        return f"<DagRun {self.dag_id} {self.run_id}>"

    @property
    def conf(self) -> dict[str, Any]:
        note_conf_read()
        if self._conf is None:
            self._conf = read_conf(self._run)
        return self._conf

    @property
    def _partition(self) -> Partition | None:
        return self._run.partition

    @property
    def run_type(self) -> str:
        return as_member(DagRunType, run_type_in(self.dag.dialect, self._run.run_type), self.dag.dialect)

    @property
    def external_trigger(self) -> bool:
        return self._run.run_type == RunType.MANUAL

    @property
    def clear_number(self) -> int:
        """How often the run has been cleared after it had ended."""
        return self._run.facts.clears

    @property
    def is_backfill(self) -> bool:
        return self._run.run_type == RunType.BACKFILL

    @property
    def state(self) -> str:
        return as_member(DagRunState, self._run.state, self.dag.dialect)

    @property
    def logical_date(self) -> "pendulum.DateTime":
        return moment(self._run.logical_date)

    execution_date = logical_date

    @property
    def data_interval_start(self) -> "pendulum.DateTime":
        return moment(self._run.interval_start)

    @property
    def data_interval_end(self) -> "pendulum.DateTime":
        return moment(self._run.interval_end)

    @property
    def run_after(self) -> "pendulum.DateTime":
        return moment(self._run.run_after)

    queued_at = run_after

    @property
    def start_date(self) -> "pendulum.DateTime | None":
        return moment_if_set(self._run.started_at)

    @property
    def end_date(self) -> "pendulum.DateTime | None":
        """When the last task ended, once the run is over."""
        if self.state not in ("success", "failed"):
            return None
        return moment(max((row[5] for row in self._run.task_states()), default=0) or self._host.now())

    @property
    def url(self) -> str:
        return run_url(self._host, self.dag_id, self.run_id)

    @staticmethod
    def find(*args: Any, **filters: Any) -> Any:
        """The stored runs that match, in order of logical date. Await it in async code.

        More than 10,000 is an error. Each has `get_task_instances()` and `refresh_from_db()`, and cannot be changed.
        """
        from aioflow.model.runtime.stored_runs import find

        return find(*args, **filters)

    def get_state(self) -> str:
        return self.state

    def refresh_from_db(self, session: None = None) -> None:
        """Does nothing, since this object is always up to date."""

    @staticmethod
    def generate_run_id(run_type: str, execution_date: datetime) -> str:
        return f"{run_type}__{execution_date.isoformat()}"

    def get_dag(self) -> "DAG":
        return self.dag

    def get_task_instances(self, state: str | Iterable[str | None] | None = None) -> list[TaskSummary]:
        """Its task instances, or only those in these states."""
        wanted = {state} if isinstance(state, str) else set(state or ())
        return [self._summary(*row) for row in self._run.task_states() if not wanted or row[2] in wanted]

    def get_task_instance(self, task_id: str, *, map_index: int = -1) -> TaskSummary | None:
        """For a task in a loop: the caller's iteration, or the latest if the caller is not in the loop."""
        row = one_instance(self._run.task_states(task_id, map_index), task_id, map_index)
        return None if row is None else self._summary(*row)

    def get_previous_dagrun(self, state: str | None = None) -> Any:
        """The latest run with an earlier logical date, or None. Await it in async code."""
        return settle(Pending("The previous run", self._host, lambda: previous_run(self._host, self._run, state)))

    def _summary(
        self, task_id: str, map_index: int, state: str | None, try_number: int, started_at: float, ended_at: float
    ) -> TaskSummary:
        start, end = moment_if_set(started_at), moment_if_set(ended_at)
        url = task_url(self._host, self._run, task_id, map_index)
        date, task = self.logical_date, self.dag.task_dict.get(split_iteration(task_id)[0])
        return TaskSummary(self.dag_id, self.run_id, task_id, map_index, state, try_number, start, end, url, date, task)


def has_conf(run: RunData) -> bool:
    return run.conf not in ("", "{}", "null")


def read_conf(run: RunData) -> dict[str, Any]:
    conf: Mapping[str, Any] = codec.decode(run.conf) if has_conf(run) else {}
    return dict(conf)
