"""What the engine's public methods give back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from aioflow.core.records import MAPPED
from aioflow.exceptions import InvalidRequest
from aioflow.model.runtime.task_info import TaskInfo as TaskInfo
from aioflow.model.states import RunState, RunType

_LAST_SECOND = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run as it was read. Times are in UTC, or None until they come.

    `reason` says why it failed, and `held` why a deploy holds it. `version` names the graph that it ran.
    """

    dag_id: str
    run_id: str
    run_type: RunType
    state: RunState
    logical_date: datetime
    data_interval_start: datetime
    data_interval_end: datetime
    run_after: datetime
    started_at: datetime | None
    ended_at: datetime | None
    conf: dict[str, Any]
    reason: str
    """Why it failed: a cancel, its timeout, or the task that failed with its error."""
    partition_key: str | None = None
    partition_date: datetime | None = None
    held: str = ""
    """Why it cannot go on under the code that is loaded now, if it cannot."""
    version: str = ""
    """Of the graph that it ran."""
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WaitInfo:
    """What a parked task waits for. `checks` begins again after a restart, or when the run leaves memory."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    kind: str
    what: str
    since: datetime
    next_check: datetime | None
    deadline: datetime | None
    last_answer: str
    checks: int
    signal: str | None
    """The name of the signal that it waits for, if it does. A secret in it is masked: `Run.send` needs no name."""


class RunBrief(NamedTuple):
    """One of a DAG's recent runs."""

    run_id: str
    state: str
    logical_date: datetime


@dataclass(frozen=True, slots=True)
class DagInfo:
    """A DAG as it was last loaded. `loaded` is false if its code is gone or broken."""

    dag_id: str
    loaded: bool
    """False once its file is gone or broken. Its history is still there."""
    paused: bool
    recent_runs: list[RunBrief]
    """Latest first."""
    display_name: str
    description: str | None
    tags: list[str]
    owners: list[str]
    file: str
    schedule: str
    schedule_description: str
    periodic: bool
    tasks: int
    max_active_runs: int | None
    max_active_tasks: int | None
    max_consecutive_failed_dag_runs: int
    limits_tasks: bool
    """Whether some task has a limit on its instances."""
    partitioned: bool = False
    """Whether its schedule gives each run a partition key."""
    held_runs: int = 0
    """How many of its runs a deploy has held. The count stops at 10,000."""
    last_started_at: datetime | None = None
    """When a run of it last started or started again, to within a second."""


class LoadError(NamedTuple):
    """Why a DAG file does not load."""

    file: str
    line: int | None
    message: str
    at: datetime


class Instance(NamedTuple):
    """A task instance, with the run that it belongs to."""

    dag_id: str
    run_id: str
    logical_date: datetime
    run_after: datetime
    task: TaskInfo


class Cell(NamedTuple):
    """One task in one run. The instances of a mapped or looped task are summed up, with `state` "mapped"."""

    state: str
    try_number: int
    started_at: float
    ended_at: float
    counts: dict[str, int] | None = None
    """Of a mapped task: its instances by state, with "" for those that have none."""
    earlier: Sequence[tuple[str, float, float]] = ()
    """The state, start and end of each earlier try, oldest first. Instances' tries are summed up by their number."""
    seconds_before: float = 0
    """What the earlier tries took, with the delays before retries. The wait for a clear is left out."""

    @classmethod
    def summing(cls, parts: Sequence["Cell"]) -> "Cell":
        counts: Counter[str] = Counter()
        for part in parts:
            counts.update(part.counts or [part.state])
        tries = max((part.try_number for part in parts), default=0)
        began = min((part.started_at for part in parts if part.started_at), default=0)
        earlier = sorted((one for part in parts for one in part.earlier), key=lambda one: one[1])
        return cls(MAPPED, tries, began, max((part.ended_at for part in parts), default=0), dict(counts), earlier)


def moment(seconds: float) -> datetime:
    """A time beyond the calendar, such as the deadline of a wait that is meant to be endless, is its last second."""
    return datetime.fromtimestamp(min(seconds, _LAST_SECOND), UTC)


def moment_if(seconds: float | None) -> datetime | None:
    return moment(seconds) if seconds else None


def in_words(seconds: float) -> str:
    return f"{moment(seconds):%Y-%m-%d %H:%M:%S} UTC"


def timestamp(date: datetime | str, what: str = "logical_date") -> float:
    """A date with no zone is in UTC."""
    try:
        parsed = date if isinstance(date, datetime) else datetime.fromisoformat(str(date).strip().upper())
    except ValueError:
        raise InvalidRequest(
            f"{what} cannot be {date!r}. Write it year first, as in 2030-01-31 or 2030-01-31T08:00:00+01:00."
        ) from None
    seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    try:
        datetime.fromtimestamp(seconds, UTC)
    except ValueError:
        raise InvalidRequest(f"{what} cannot be {date!r}. In UTC, it must lie within the years 1 to 9999.") from None
    return seconds
