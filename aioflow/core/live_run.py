"""One run in memory."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from aioflow.core.detached_tasks import DetachedTasks
from aioflow.core.plan import Mapping, Node, Plan
from aioflow.core.records import Calls, LiveTask, MappedTask, MapProgress, Step
from aioflow.core.run_results import RunResults
from aioflow.model.assets.partition import Partition
from aioflow.model.runtime.run_facts import NO_RUN_FACTS, RunFacts
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_step

if TYPE_CHECKING:
    from aioflow.core.admission import Limit
    from aioflow.core.undo import Undos


class LiveRun(RunResults):
    """It is also the `RunData` that its tasks read."""

    __slots__ = (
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
        "hidden",
        "in_lane",
        "interval_end",
        "interval_start",
        "key",
        "lane",
        "leaf_failed",
        "logical_date",
        "map_progress",
        "pins",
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
        "timer",
        "undos",
        "unfinished",
        "version",
        "wake_at",
    )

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
        self.tasks = {}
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
        # Its parts that are being kept from the garbage collector.
        self.hidden: tuple[object, ...] = ()
        self._inputs = self.latest = None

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

    def is_past(self, deadline: float | None, at: float) -> bool:
        """A pause or an outage only keeps a wait from timing out on time. A hold stops its clock."""
        return deadline is not None and (min(at, self.facts.held_since) if self.facts.held else at) > deadline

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

    def dissolve(self) -> None:
        """Free its results at once. Its tasks point back at it, and a timer that one of them made may outlast it."""
        for task in (*self.tasks.values(), *self.steps()) if self.calls else self.tasks.values():
            task.xcom = None
            if type(task) is MappedTask:
                for instance in task.records.values():
                    instance.xcom = None
                task.records, task.packed = {}, {}
        self.tasks, self.map_progress, self.detached, self.undos = {}, None, (), None
        self.forget_inputs()
        while self.calls:
            self.calls.popitem()[1].forget()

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
