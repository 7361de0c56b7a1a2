"""The replies, for OpenAPI. Where Airflow has the same operation, these have its names."""

from datetime import datetime
from typing import Annotated, Any, NotRequired, get_type_hints
from uuid import UUID

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict

from aioflow.engine.api import schedules
from aioflow.model.states import RunState, RunType, TaskState
from aioflow.store.records import WaitInfo
from aioflow.web import outline

Word = Annotated[str, "never masked"]
"""Text that is structure, such as a name by which something is found. Ids and states need no such mark."""


def _fields_of(record: type, name: str) -> Any:
    """The shape of a record that is sent whole, so that even its fields with defaults are always there."""
    return TypedDict(name, get_type_hints(record))  # type: ignore[operator]


Unpaused: Any = _fields_of(schedules.Unpaused, "Unpaused")
BackfillProgress: Any = _fields_of(schedules.BackfillProgress, "BackfillProgress")
Member: Any = _fields_of(outline.Member, "Member")
Wait: Any = _fields_of(WaitInfo, "Wait")


class Problem(TypedDict):
    detail: str


class Status(TypedDict):
    status: Word


class Health(TypedDict):
    metadatabase: Status
    scheduler: Status
    triggerer: Status


class AccessToken(TypedDict):
    access_token: str


class Version(TypedDict):
    version: str


class Listing(TypedDict):
    total_entries: int


class History(Listing):
    """With `total_entries_limit`, counting stopped there, and there may be more."""

    total_entries_limit: NotRequired[int]


class Searched(History):
    """With `next_scan`, a `scan` has more entries to test."""

    next_scan: NotRequired[Word]


class Tag(TypedDict):
    dag_id: str
    dag_display_name: str
    name: str


class RunBrief(TypedDict):
    dag_run_id: str
    state: str
    logical_date: datetime


class Dag(TypedDict):
    dag_id: str
    dag_display_name: str
    description: str | None
    fileloc: str
    file_token: Word
    owners: list[str]
    tags: list[Tag]
    is_paused: bool
    is_stale: bool
    is_backfillable: bool
    has_import_errors: bool
    has_task_concurrency_limits: bool
    max_active_runs: int | None
    max_active_tasks: int
    max_consecutive_failed_dag_runs: int
    timetable_summary: str
    timetable_description: str
    timetable_periodic: bool
    timetable_partitioned: bool
    next_dagrun_logical_date: datetime | None
    next_dagrun_data_interval_start: datetime | None
    next_dagrun_data_interval_end: datetime | None
    next_dagrun_run_after: datetime | None
    task_count: int
    held_runs: int
    last_run_start_date: datetime | None
    recent_runs: list[RunBrief]


class Dags(Listing):
    dags: list[Dag]


class LoadError(TypedDict):
    import_error_id: int
    filename: str
    line: int | None
    stack_trace: str
    timestamp: datetime


class DagDetails(Dag):
    import_errors: list[LoadError]
    catchup: bool
    concurrency: int
    render_template_as_native_obj: bool
    start_date: datetime | None
    end_date: datetime | None
    timezone: str
    params: dict[str, Any]
    doc_md: str | None
    doc_html: str | None
    default_view: str | None
    digest: str


class Tags(Listing):
    tags: list[str]


class Adopted(TypedDict):
    runs: int


class Source(TypedDict):
    dag_id: str
    dag_display_name: str
    content: str | None


class LoadErrors(Listing):
    import_errors: list[LoadError]


class Task(TypedDict):
    task_id: str
    task_display_name: str
    operator_name: str
    owner: str
    pool: str
    queue: str | None
    retries: int | None
    trigger_rule: str
    is_mapped: bool
    depends_on_past: bool
    wait_for_downstream: bool
    retry_exponential_backoff: float
    extra_links: list[str]
    downstream_task_ids: list[str]
    doc_md: str | None
    doc_html: str | None


class Tasks(Listing):
    tasks: list[Task]


class Outline(TypedDict):
    members: list[Member]


class Graph(TypedDict):
    width: int
    height: int
    boxes: list[Any]
    edges: list[Any]


class Why(TypedDict):
    why: str


class Run(TypedDict):
    dag_id: str
    dag_display_name: str
    dag_run_id: str
    dag_versions: list[Any]
    run_type: RunType
    state: RunState
    logical_date: datetime
    data_interval_start: datetime
    data_interval_end: datetime
    run_after: datetime
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    conf: dict[str, Any]
    labels: dict[str, str]
    note: str | None
    note_author: str | None
    note_written_at: datetime | None
    reason: str | None
    held: str | None
    version: str | None
    partition_key: str | None
    partition_date: datetime | None


class Schedule(TypedDict):
    name: Word
    dag_id: str
    schedule: str | float
    timezone: str
    conf: dict[str, Any]
    labels: dict[str, str]
    catchup: bool
    paused: bool
    next_run: datetime | None


class Schedules(Searched):
    schedules: list[Schedule]


class RunResult(TypedDict):
    state: RunState
    result: Any
    error: str | None
    task_id: str | None
    traceback: str | None


class RunCount(TypedDict):
    runs: int
    dry_run: bool


class Runs(Searched):
    dag_runs: list[Run]


class GridRun(Run):
    cells: dict[str, Any]
    absent: list[Word]


class Grid(History):
    dag_runs: list[GridRun]
    offset: int | None


class Backfill(TypedDict):
    id: int
    dag_id: str
    dag_display_name: str
    from_date: datetime
    to_date: datetime
    dag_run_conf: dict[str, Any]
    reprocess_behavior: str
    max_active_runs: int
    is_paused: bool
    created_at: datetime
    updated_at: datetime
    completed_at: datetime | None
    progress: BackfillProgress


class Backfills(History):
    backfills: list[Backfill]


class PlannedRun(TypedDict):
    logical_date: datetime
    partition_key: str | None
    action: str


class PlannedRuns(Listing):
    backfills: list[PlannedRun]


class InstanceBrief(TypedDict):
    dag_id: str
    dag_run_id: str
    task_id: str
    task_display_name: str
    map_index: int
    state: TaskState | None
    try_number: int


class Touched(Listing):
    task_instances: list[InstanceBrief]


class Instance(InstanceBrief):
    id: UUID
    dag_display_name: str
    rendered_map_index: str | None
    max_tries: int
    logical_date: datetime
    run_after: datetime
    start_date: datetime | None
    end_date: datetime | None
    duration: float | None
    operator_name: str | None
    pool: str
    pool_slots: int
    queue: str | None
    executor_config: str
    rendered_fields: dict[str, Any]
    error: str | None
    note: str | None
    note_author: str | None
    note_written_at: datetime | None
    task_note: str | None
    triggered_run: list[str] | None
    marked_at: datetime | None
    passed_over: bool
    stopped: bool
    still_running: bool
    undone: bool


class Instances(History):
    task_instances: list[Instance]


class LogLine(TypedDict):
    event: str
    timestamp: NotRequired[datetime]
    level: NotRequired[Word]


class Log(TypedDict):
    content: list[LogLine]
    continuation_token: Word | None
    position: Word
    truncated: bool


class XCom(TypedDict):
    key: str
    dag_id: str
    dag_display_name: str
    run_id: str
    task_id: str
    task_display_name: str
    map_index: int
    logical_date: datetime
    run_after: datetime
    timestamp: datetime
    preview: NotRequired[str]
    value: NotRequired[Any]


class XComs(Listing):
    xcom_entries: list[XCom]


class Waits(Searched):
    waits: list[Wait]
    kinds: dict[Word, int]
    capped_kinds: list[Word]


class WaitCount(TypedDict):
    waits: int
    dry_run: bool


class Change(TypedDict):
    seq: int
    now: datetime


class Variable(TypedDict):
    key: Word
    revision: Word
    secrets: list[Word]
    value: str
    description: str | None
    is_encrypted: bool


class Variables(Listing):
    variables: list[Variable]


class Connection(TypedDict):
    connection_id: Word
    revision: Word
    secrets: list[Word]
    conn_type: str
    description: str | None
    host: str | None
    login: str | None
    password: str | None
    schema: str | None
    port: int | None
    extra: str | None


class Connections(Listing):
    connections: list[Connection]


class Pool(TypedDict):
    name: Word
    revision: Word
    slots: int
    description: str
    include_deferred: bool
    occupied_slots: int
    running_slots: int
    queued_slots: int
    scheduled_slots: int
    deferred_slots: int
    open_slots: int


class PoolUse(Pool):
    dag_ids: list[Word]


class Pools(Listing):
    pools: list[Pool]
