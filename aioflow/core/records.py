"""Live task instances, and the changes to them that await a commit."""

import marshal
from array import array
from typing import TYPE_CHECKING, Any, Protocol

from aioflow.core.facts import NO_FACTS, TaskFacts
from aioflow.core.plan import Mapping, Node
from aioflow.model.runtime.waits import Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import TaskState
from aioflow.model.support.names import split_caller

if TYPE_CHECKING:
    from aioflow.core.admission import SlotRequests
    from aioflow.core.live_run import LiveRun

# The state of the row that stands for an expanded mapping and holds its length. Users never see it.
MAPPED = "mapped"
# The `seen` of a call that no replay is held to, since it was cancelled or may have been made on an outdated answer.
LOOSE = -1
BETWEEN_TRIES = ("up_for_retry", "scheduled")
PARKED = frozenset({TaskState.UP_FOR_RESCHEDULE, TaskState.DEFERRED, TaskState.AWAITING_INPUT})

# dag_id, run_id, task_id, map_index, try_number, state and, for some, a reason.
EventRow = tuple[Any, ...]
# For the log: the exception and traceback behind a failure's event, by that event's first five fields.
Errors = dict[EventRow, tuple[BaseException | None, str]]


class LiveTask:
    """One task instance. Its counters say how its upstream stands; they derive from rows and are not stored."""

    __slots__ = (
        "attempt",
        "blocked",
        "decided",
        "dirty",
        "ended_at",
        "facts",
        "failed",
        "index",
        "mapped_task",
        "node",
        "notes",
        "pending",
        "run",
        "skipped",
        "slot_requests",
        "started_at",
        "state",
        "success",
        "task_id",
        "ticket",
        "timer",
        "try_number",
        "wait",
        "waiting",
        "xcom",
    )
    node: Node
    slot_requests: "SlotRequests"

    def __init__(self, run: "LiveRun", task_id: str, index: int = -1) -> None:
        self.run = run
        self.task_id = task_id
        self.index = index
        self.mapped_task: MappedTask | None = None
        self.state = ""
        # `blocked` counts the upstream_failed. `ticket` is its place in the queue for slots, or 0 if it is not queued.
        self.try_number = self.pending = self.success = self.failed = self.blocked = self.skipped = self.ticket = 0
        self.started_at = self.ended_at = 0.0
        # Whether its trigger rule has given a verdict, and whether its row has yet to be written.
        self.decided = self.dirty = False
        self.xcom: dict[str, str] | None = None
        self.facts: TaskFacts = NO_FACTS
        # Only for showing, such as its rendered fields. No rule reads them.
        self.notes: dict[str, Any] | None = None
        self.wait: Wait | None = None
        # The last ticket with which it really had to wait, and since when.
        self.waiting = (0, 0.0)
        # The engine's handles on its running attempt and its timer.
        self.attempt: Any = None
        self.timer: Any = None


class MappedTask(LiveTask):
    """Index -1 of a mapped task. It counts the upstream that all its instances share."""

    __slots__ = ("left", "outcome", "packed", "progress", "records")
    progress: "MapProgress"

    def __init__(self, run: "LiveRun", task_id: str) -> None:
        super().__init__(run, task_id)
        self.records: dict[int, LiveTask] = {}
        # Plain successes, as bytes: the collector never walks such a dict, and so does not slow as it grows.
        self.packed: dict[int, bytes] = {}
        self.left = 0
        self.outcome: frozenset[str] | None = None

    @property
    def instances(self) -> list[LiveTask]:
        """Every instance made so far. This undoes their packing."""
        for index in list(self.packed):
            self.instance(index)
        return list(map(self.records.__getitem__, sorted(self.records)))

    @property
    def unpacked(self) -> list[LiveTask]:
        """The instances that may still change."""
        return list(self.records.values())

    def final_states(self) -> frozenset[str]:
        """The states that its instances ended in, once none is left. Kept, since each instance below may ask."""
        if self.outcome is None:
            self.outcome = frozenset([task.state for task in self.records.values()] + ["success"] * bool(self.packed))
        return self.outcome

    def instance(self, index: int) -> LiveTask:
        """One instance, made on first use."""
        task = self.records.get(index)
        if task is None:
            task = self.records[index] = self.as_task(index, self.packed.get(index))
            self.packed.pop(index, None)
        return task

    def record(self, index: int) -> LiveTask | bytes | None:
        """For threads: the loop may move an instance either way meanwhile, but always adds it before it removes it."""
        return self.records.get(index) or self.packed.get(index) or self.records.get(index)

    def snapshot(self) -> dict[int, LiveTask | bytes]:
        return {**self.records.copy(), **self.packed.copy(), **self.records.copy()}

    def as_task(self, index: int, packed: bytes | None) -> LiveTask:
        task = LiveTask(self.run, self.task_id, index)
        adopt(self, task)
        if packed is not None:
            task.state, task.decided = "success", True
            task.try_number, task.started_at, task.ended_at, result = marshal.loads(packed)
            task.xcom = {RETURN_VALUE: result} if result else None
        return task

    def pack(self, task: LiveTask) -> None:
        """Shrink a committed success to a fraction of its memory."""
        xcom = task.xcom
        result = xcom.get(RETURN_VALUE, "") if xcom else ""
        plain = task.facts is NO_FACTS and task.notes is None and len(xcom or ()) == bool(result)
        # marshal takes no `LargeText`.
        plain = plain and type(result) is str
        if plain and not task.node.callback_states and not task.dirty and self.records.get(task.index) is task:
            self.packed[task.index] = marshal.dumps((task.try_number, task.started_at, task.ended_at, result))
            del self.records[task.index]


class KeyShare:
    """The instances of a mapping that have the same keys of limits."""

    __slots__ = ("later", "opened", "opening", "queued")

    def __init__(self) -> None:
        self.queued = self.opened = 0
        self.opening = False
        self.later = array("i")
        """The indexes that were passed over, since enough of these were queued. `opened` of them have been made."""


class Step(LiveTask):
    """One durable call of a task or of another step. It has a task's row, but no place in its run's plan."""

    __slots__ = ("calls", "digest", "joined", "kind", "name", "number", "order", "seen", "wanted")

    def __init__(
        self, calls: "Calls", step_id: str, node: Node, kind: str, name: str, number: int, digest: str
    ) -> None:
        LiveTask.__init__(self, calls.run, step_id)
        self.calls = calls
        self.node = node
        self.decided = True
        self.kind = kind
        self.name = name
        self.number = number
        self.digest = digest
        self.order = 0
        """The place of its answer among those of its caller, or 0 if it has none."""
        self.seen = LOOSE
        """The order of the last answer that its caller had when it made this call."""
        self.joined = False
        """Its answer is given together with the one before."""
        self.wanted = False
        """It waits for its caller's code."""


class Listener(Protocol):
    """A caller's code, while it is in memory."""

    def answered(self, step: Step) -> None: ...

    def wanted(self, step: Step) -> None: ...

    def restart(self) -> None: ...


class Calls:
    """The durable calls of one task instance or step."""

    __slots__ = ("caller_id", "keep", "last_number", "last_order", "listener", "run", "steps", "unfinished")

    def __init__(self, run: "LiveRun", caller_id: str) -> None:
        self.run = run
        self.caller_id = caller_id
        self.steps: dict[int, Step] = {}
        self.unfinished: dict[Step, None] = {}
        self.last_number = self.last_order = 0
        self.listener: Listener | None = None
        self.keep = False
        """Its caller is about to be cleared only so that one of these runs again."""

    def forget(self) -> None:
        self.steps, self.unfinished = {}, {}

    @property
    def caller(self) -> LiveTask | None:
        run, (task_id, index) = self.run, split_caller(self.caller_id)
        detached = run.detached.by_id.get(task_id, ()) if run.detached else ()
        return run.find(task_id, index) or next((task for task in detached if task.index == index), None)


class MapProgress:
    """A mapping in one run, once its input is settled. Instances are made as there is room for them."""

    __slots__ = ("keyed", "length", "mapping", "opened", "opening", "queued", "run", "shares")

    def __init__(self, run: "LiveRun", mapping: Mapping, length: int) -> None:
        self.run = run
        self.mapping = mapping
        self.length = length
        # Its queued instances count as `keyed`, and in their key's share, if they have keys of limits.
        self.opened = self.queued = self.keyed = 0
        self.opening = False
        self.shares: dict[SlotRequests, KeyShare] = {}


def adopt(mapped_task: MappedTask, task: LiveTask) -> None:
    """An instance of a mapping counts only the upstream inside its own group."""
    node = task.node = mapped_task.node
    task.mapped_task = mapped_task
    task.pending = node.inner_edges


class Changes:
    """What has changed since the last commit."""

    __slots__ = ("callbacks", "errors", "events", "runs", "tasks", "tries")

    def __init__(self) -> None:
        self.runs: dict[LiveRun, None] = {}
        self.tasks: list[LiveTask] = []
        self.events: list[EventRow] = []
        self.errors: Errors = {}
        # run key, task id, index, try number, state, start, end, error.
        self.tries: list[tuple[int, str, int, int, str, float, float, str]] = []
        # The run, the task (None for the run's own), the state that fires it, the try and the error.
        self.callbacks: list[tuple[LiveRun, LiveTask | None, str, int, str]] = []
