"""How a task gives up its coroutine and its slot, and is run again later within the same try."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

# The `data` of a task that called `defer` starts with this.
DEFERRAL = "defer "
# The `kind` of a wait for a person's answer.
INPUT = "input"
# The `kind` of a `MessageSensor`'s wait.
MESSAGE = "message"
# The kinds of the durable calls that run no code, and that of a task which has left memory to wait for its calls.
SLEEP, RECEIVE, RUN_DAG, CALLS = "sleep", "receive", "run_dag", "calls"
_STORED_WHOLE = frozenset({"time", MESSAGE, INPUT, SLEEP, RECEIVE, CALLS})
# The `part` of a run's key that stands for the run's own state.
RUN_STATE = ""
# After a task's id in a `part`: the key also fires when any other task ends as anything but a success.
OR_ANY_FAULT = "!"
_PART = re.compile(r"[\w.-]{0,250}!?")


@dataclass(slots=True)
class Wait:
    """What a parked task waits for. The task is run again at `due`, at `deadline`, or when `key` or `watch` says so.

    Running it again writes nothing unless it ends, or parks with another `key`, `deadline` or `data`. A `durable`
    wait also stores its `due` and `last_answer`.
    """

    what: str
    """For people: "file /inbox/7.csv"."""
    kind: str = "poll"
    """For people and filters: poll, time, signal, external, file, http, sql, trigger and so on."""
    due: float | None = None
    deadline: float | None = None
    key: str | None = None
    """One of the engine's own events: see `signal_key` and `run_key`. It is not missed while the task parks."""
    watch: Any = None
    """A shared check or a trigger that the engine runs. It is not stored: after a restart the task is run again."""
    data: str = ""
    """Stored text that the task gets back."""
    deferred: bool = False
    """Shown as `deferred`, not `up_for_reschedule`."""
    last_answer: str = ""
    checks: int = 0
    """The checks made since the task was last run. The engine adds the earlier ones."""
    # The engine keeps the rest.
    since: float = 0
    answer: Any = None
    """What woke the task: a signal's stored payload, or whatever its `watch` delivered."""
    up_to_date: bool = False
    """Its key has not fired since the task last checked, so the next signal is the one to deliver."""

    overdue: bool = False
    """Its deadline had passed when its task was last queued, which puts that task first."""

    @property
    def wake_at(self) -> float | None:
        if self.due is None or self.deadline is None:
            return self.deadline if self.due is None else self.due
        return min(self.due, self.deadline)

    @property
    def durable(self) -> bool:
        """Whether the stored row says all there is to know, so that the run may leave memory."""
        return self.watch is None and (self.key is not None or self.kind in _STORED_WHOLE)


class Park(BaseException):
    """Raised by `execute` to park the task. On the next run, `ti.wait` is this wait."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


class AnnouncedPark(Park):
    """A park whose `announce` the attempt awaits first, since the code that raises it may be sync."""

    @classmethod
    def within(cls, raised: BaseException) -> "AnnouncedPark | None":
        """A task group wraps what its tasks raise. If it holds nothing but such parks, the first one counts."""
        if isinstance(raised, BaseExceptionGroup) and raised.split(cls)[1] is None:
            return cls.within(raised.exceptions[0])
        return raised if isinstance(raised, cls) else None

    async def announce(self, ti: "TaskInstance") -> None:
        raise NotImplementedError


def signal_key(name: str) -> str:
    return f"signal {name}"


def asset_key(key: str) -> str:
    """Fires when the asset, alias or reference with that `key` is updated."""
    return f"asset {key}"


def dag_key(dag_id: str) -> str:
    """Fires when that DAG is loaded."""
    return f"dag {dag_id}"


def run_key(dag_id: str, run: str | float, part: str | None = None) -> str:
    """Fires when a run of that DAG, named by id or by logical date, or one of its tasks changes state.

    A `part` narrows the tasks to the one with that id. A mapped task then counts as changed only when an instance is
    cleared, ends as anything but a success, or is the last to end.
    """
    key = f"run {dag_id} {run if isinstance(run, str) else float(run)!r}"
    return f"{key} /{part}" if part is not None and _PART.fullmatch(part) else key


def part_of(key: str) -> str | None:
    """Of a `run_key`. A run's id is in quotes, which no part has."""
    _, narrowed, part = key.rpartition(" /")
    return part if narrowed and _PART.fullmatch(part) else None
