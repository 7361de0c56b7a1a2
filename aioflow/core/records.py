"""Live runs and task instances, and the changes to them that await a commit."""

import marshal
from array import array
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from aioflow.core.detached_tasks import DetachedTasks
from aioflow.core.facts import NO_FACTS, TaskFacts
from aioflow.core.plan import Mapping, Node, Plan
from aioflow.model.assets.partition import Partition
from aioflow.model.host import StateRow, shrunk_input
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts
from aioflow.model.runtime.waits import Wait
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import FINISHED, TaskState
from aioflow.model.support.names import split_caller, split_step
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.core.admission import Limit, SlotRequests
    from aioflow.core.undo import Undos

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


class LiveRun:
    """One run. It is also the `RunData` that its tasks read."""

    __slots__ = (
        "_inputs",
        "attempts",
        "below_reruns",
        "calls",
        "caps",
        "conf",
        "counted",
        "dag_id",
        "detached",
        "dirty",
        "ended_at",
        "facts",
        "in_lane",
        "interval_end",
        "interval_start",
        "key",
        "lane",
        "latest",
        "leaf_failed",
        "logical_date",
        "map_progress",
        "pins",
        "plan",
        "reruns",
        "run_after",
        "run_id",
        "run_type",
        "schedule",
        "sleepers",
        "stale",
        "started_at",
        "state",
        "stay_until",
        "tasks",
        "timer",
        "undos",
        "unfinished",
        "version",
        "wake_at",
    )  # fmt: skip

    def __init__(self, key: int, plan: Plan, dag_id: str, run_id: str, logical_date: float, run_after: float) -> None:
        self.key = key
        self.plan = plan
        # The version of its DAG's graph that it runs.
        self.version = ""
        self.schedule = ""
        self.dag_id = dag_id
        self.run_id = run_id
        self.logical_date = self.interval_start = self.interval_end = logical_date
        self.run_after = run_after
        self.tasks: dict[str, LiveTask] = {}
        self.unfinished = 0
        self.dirty = True
        # Reasons to stay in memory, such as queued tasks and attempts; and how many of them are attempts.
        self.pins = self.attempts = 0
        self.wake_at = self.started_at = self.ended_at = self.stay_until = 0.0
        # `counted`: it is among its DAG's active runs.
        self.counted = self.leaf_failed = False
        # Its keys of its DAG's limits, while it holds those or waits for them; and whether it waits.
        self.lane, self.in_lane = "", False
        self.state, self.run_type, self.conf = "queued", "manual", "{}"
        self.facts: RunFacts = NO_RUN_FACTS
        # Cleared tasks that have finished ones below them, and all that lies below those and must wait for them.
        self.reruns: set[LiveTask] | None = None
        self.below_reruns: Collection[Node] | None = None
        # Its counters must be derived again, once the change under way has spread.
        self.stale = False
        self.map_progress: dict[Mapping, MapProgress] | None = None
        self.detached: DetachedTasks | tuple[()] = ()
        self.undos: Undos | None = None
        self.caps: dict[str, Limit] | None = None
        # By the id of each instance that has made durable calls.
        self.calls: dict[str, Calls] | None = None
        # The tasks that wait for a retry, or whose waits are set up in memory.
        self.sleepers: set[LiveTask] | None = None
        self.timer: Any = None
        self._inputs: dict[tuple[str, str], Any] | None = None
        # The last value of each XCom key, kept only once a task has pulled without naming another.
        self.latest: dict[str, str | None] | None = None

    @property
    def pinned(self) -> bool:
        return self.pins > 0

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> bool:
        """True if that was its last pin. The caller then touches the run, so that it can leave memory."""
        self.pins -= 1
        return not self.pins

    @property
    def partition(self) -> Partition | None:
        return self.facts.partition

    @property
    def keys_held(self) -> str:
        """The keys of limits that stay taken until it ends."""
        return f"{self.facts.held_above} {self.lane}".strip()

    @property
    def asset_events(self) -> Any:
        return self.facts.asset_events

    @property
    def finished(self) -> bool:
        return self.state in FINISHED

    @property
    def verdict(self) -> str:
        """The state that it ends in, once all its tasks have."""
        return "failed" if self.leaf_failed or self.facts.reason else "success"

    @property
    def size(self) -> int:
        """Its records so far, with every instance of the mappings that have expanded."""
        return len(self.tasks) + sum(progress.length for progress in (self.map_progress or {}).values())

    def mapped_tasks(self, mapping: Mapping) -> list[MappedTask]:
        return [mapped_task for mapped_task in map(self.task, mapping.nodes) if isinstance(mapped_task, MappedTask)]

    def task(self, node: Node) -> LiveTask:
        """The instance with index -1, made on first use."""
        task = self.tasks.get(node.task_id)
        if task is None:
            kind = LiveTask if node.mapping is None else MappedTask
            task = self.tasks[node.task_id] = kind(self, node.task_id)
            task.node = node
            task.pending = len(node.upstream)
        return task

    def instance(self, node: Node, index: int) -> LiveTask:
        """One instance of an expanded mapping, made on first use."""
        mapped_task = self.task(node)
        assert isinstance(mapped_task, MappedTask)
        return mapped_task.instance(index)

    def find(self, task_id: str, index: int = -1) -> LiveTask | None:
        task = self.tasks.get(task_id)
        if index < 0:
            if task is None and self.undos is not None:
                task = self.undos.records.get(task_id)
            return task if task is not None or self.calls is None else self.step(task_id)
        return task.instance(index) if isinstance(task, MappedTask) and task.record(index) else None

    def step(self, step_id: str) -> Step | None:
        caller, _, number = split_step(step_id)
        calls = self.calls.get(caller) if self.calls else None
        step = None if calls is None else calls.steps.get(number)
        return step if step is not None and step.task_id == step_id else None

    def steps(self) -> list[Step]:
        return [step for calls in (self.calls or {}).values() for step in calls.steps.values()]

    def unfinished_steps(self) -> list[Step]:
        return [step for calls in self.calls.values() for step in calls.unfinished] if self.calls else []

    def instances(self) -> list[LiveTask]:
        """Every record that exists so far, with those that stand for whole mappings."""
        found = list(self.tasks.values())
        for task in self.tasks.values():
            if isinstance(task, MappedTask):
                found += task.instances
        return found

    def records(self) -> list[LiveTask]:
        """With those that have no place in its plan."""
        return [*self.instances(), *self.detached]

    @property
    def awaits_children(self) -> bool:
        """Whether child runs that it has cancelled are still ending. A run that must end does not wait for them."""
        facts = self.facts
        return bool(facts.abandoned or facts.unwinding) and not (facts.timed_out or facts.stops_teardowns)

    def undo_under_way(self) -> list[LiveTask]:
        return [self.undos.current] if self.undos and self.undos.current else []

    def drop_records(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            self.tasks.pop(task_id, None)
            self.take_detached(task_id)

    def detach(self, tasks: Iterable[LiveTask]) -> None:
        detached = self.detached or DetachedTasks()
        detached.extend(tasks)
        self.detached = detached or ()

    def take_detached(self, task_id: str) -> list[LiveTask]:
        return self.detached.by_id.pop(task_id, []) if self.detached else []

    def forget_inputs(self) -> None:
        self._inputs = self.latest = None

    def replace_xcom(self, task: LiveTask, xcom: dict[str, str] | None) -> None:
        """For a change other than the end of a try."""
        keys, task.xcom = {*(task.xcom or ()), *(xcom or ())}, xcom
        if self.latest is not None and keys:
            # A new dict, so that a thread's search that began before now leaves no stale answer.
            self.latest = {key: text for key, text in self.latest.copy().items() if key not in keys}

    # Threads call what follows while the loop changes the run, so each takes a copy before it iterates.

    def xcom(self, task_id: str, key: str, map_index: int) -> str | None:
        task = self.tasks.get(task_id)
        if map_index >= 0:
            return _pushed(task.record(map_index), key) if isinstance(task, MappedTask) else None
        return task.xcom.get(key) if task is not None and task.xcom else None

    def mapped_xcoms(self, task_id: str, key: str) -> list[str]:
        mapped_task = self.tasks.get(task_id)
        if not isinstance(mapped_task, MappedTask):
            return self._looped_xcoms(task_id, key)
        done = mapped_task.state == MAPPED and not mapped_task.left
        found: list[str] | None = (self._inputs or {}).get((task_id, key)) if done else None
        if found is None:
            records = mapped_task.snapshot()
            found = [text for index in sorted(records) if (text := _pushed(records[index], key))]
            if done:
                self._remember(task_id, key, found)
        return found

    def lacks_result(self, task_id: str, key: str, map_index: int) -> bool:
        def lacks(task: LiveTask | None) -> bool:
            if task is None or not (task.facts.passed_over or key in task.facts.lacks):
                return False
            return any(map(lacks, task.unpacked)) if isinstance(task, MappedTask) and task.state == MAPPED else True

        return any(lacks(self._peek(node.task_id, map_index)) for node in self.plan.named(task_id))

    def latest_xcom(self, key: str, without: Collection[str] = ()) -> str | None:
        if (latest := {} if without else self.latest) is None:
            latest = self.latest = {}
        if key in latest:
            return latest[key]
        tasks = (task for task in self._snapshot() if task.node.task_id not in without)
        # Of two that ended in the same instant, as on a virtual clock, the later made is the later.
        pushed = [(task.ended_at, xcom[key]) for task in tasks if (xcom := task.xcom) and key in xcom]
        return latest.setdefault(key, max(reversed(pushed), key=lambda pair: pair[0])[1] if pushed else None)

    def input_length(self, task_id: str, key: str) -> int | None:
        task = self.tasks.get(task_id)
        if isinstance(task, MappedTask):
            if task.state == MAPPED:
                return len(self.mapped_xcoms(task_id, key))
            return 0 if task.facts.length == 0 else None
        items = self._items(task_id, key)
        return None if items is None else items.length

    def input_item(self, task_id: str, key: str, index: int) -> Any:
        try:
            if isinstance(self.tasks.get(task_id), MappedTask):
                return codec.decode(self.mapped_xcoms(task_id, key)[index])
            if (items := self._items(task_id, key)) is not None:
                return items[index]
        except IndexError:
            raise shrunk_input() from None
        raise LookupError(f"Task {task_id!r} no longer has the XCom {key!r}. Clear it with its downstream.")

    def task_states(self, task_id: str | None = None, map_index: int = -1) -> list[StateRow]:
        if task_id is None:
            names, tasks = list(self.plan.nodes), self._snapshot()
        else:
            names = [node.task_id for node in self.plan.named(task_id)]
            tasks = [task for name in names if (task := self._peek(name, map_index))]
        made: list[StateRow] = [
            (task.task_id, task.index, task.state or None, task.try_number, task.started_at, task.ended_at)
            for task in tasks
            if task.state != MAPPED
        ]
        return made + [(name, -1, None, 0, 0.0, 0.0) for name in names if name not in self.tasks]

    def _peek(self, task_id: str, index: int) -> LiveTask | None:
        task = self.tasks.get(task_id)
        if index < 0 or not isinstance(task, MappedTask):
            return task
        record = task.record(index)
        return task.as_task(index, record) if isinstance(record, bytes) else record

    def _looped_xcoms(self, task_id: str, key: str) -> list[str]:
        """Outside its loop, a task's results are those of all its iterations, in order."""
        found: list[str] = []
        for node in () if task_id in self.plan.nodes else self.plan.named(task_id):
            if node.mapping is not None:
                found += self.mapped_xcoms(node.task_id, key)
            elif text := self.xcom(node.task_id, key, -1):
                found.append(text)
        return found

    def _snapshot(self) -> list[LiveTask]:
        tasks = list(self.tasks.values())
        return tasks + [
            record if isinstance(record, LiveTask) else mapped_task.as_task(index, record)
            for mapped_task in tasks
            if isinstance(mapped_task, MappedTask)
            for index, record in sorted(mapped_task.snapshot().items())
        ]

    def _items(self, task_id: str, key: str) -> codec.Items | None:
        items: codec.Items | None = (self._inputs or {}).get((task_id, key))
        if items is None and (text := self.xcom(task_id, key, -1)) is not None and codec.may_have_items(text):
            items = codec.Items(text)
            self._remember(task_id, key, items)
        return items

    def _remember(self, task_id: str, key: str, value: Any) -> None:
        inputs = self._inputs = self._inputs or {}
        inputs[task_id, key] = value


def _pushed(record: LiveTask | bytes | None, key: str) -> str | None:
    if isinstance(record, bytes):
        return marshal.loads(record)[3] or None if key == RETURN_VALUE else None
    return record.xcom.get(key) if record is not None and record.xcom else None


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
