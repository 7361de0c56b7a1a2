"""A DAG compiled for the rules: what each task needs, worked out once and shared by all runs."""

from collections.abc import Callable, Collection, Iterable
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar

from aioflow.core.trigger_rules import RULES, always
from aioflow.model.graph.walks import topological_order
from aioflow.model.states import TriggerRule

if TYPE_CHECKING:
    from aioflow.core.admission import SlotRequests
    from aioflow.model.dag import DAG
    from aioflow.model.loop import LoopTaskGroup
    from aioflow.model.operator import BaseOperator

T = TypeVar("T")

# The kind of callback that each state fires.
CALLBACK_KINDS = {"success": "success", "failed": "failure", "up_for_retry": "retry", "skipped": "skipped"}


class Node:
    """One task of a plan."""

    __slots__ = (
        "awaited",
        "callback_states",
        "decides_run",
        "downstream",
        "feeds",
        "gated",
        "guards",
        "has_own_limits",
        "inner_edges",
        "is_async",
        "is_noop",
        "mapping",
        "operator",
        "rank",
        "rule",
        "run_cap",
        "runner",
        "setups",
        "skips_in_turn",
        "slot_requests",
        "task_id",
        "timed",
        "timeout",
        "undo",
        "upstream",
    )

    def __init__(self, operator: "BaseOperator", slot_requests: "SlotRequests") -> None:
        self.operator = operator
        self.task_id: str = operator.task_id
        self.slot_requests = slot_requests
        self.rule = RULES[operator.trigger_rule]
        # None where a strategy is asked each time that the task is queued.
        self.rank = -int(operator.priority_weight_total) if isinstance(operator.weight_rule, str) else None
        self.run_cap: int | None = operator.max_active_tis_per_dagrun
        self.has_own_limits = self.run_cap is not None or bool(operator.limits)
        self.is_async: bool = operator.runs_async
        # The engine's choice of where it runs, made by its first use.
        self.runner: Any = None
        self.undo = operator.undo_with is not None and not operator.is_teardown
        self.is_noop: bool = operator.is_noop and not self.undo
        # It waits for the previous run. This has nothing to do with a loop's gate.
        self.gated = bool(operator.depends_on_past or operator.wait_for_downstream)
        self.skips_in_turn: bool = operator.wait_for_past_depends_before_skipping
        timeout = operator.execution_timeout
        self.timeout: float | None = timeout.total_seconds() if timeout else None
        # Whether the engine must hear of the moment at which its code begins.
        self.timed = bool(timeout or operator.limits)
        self.callback_states = tuple(
            state
            for state, kind in CALLBACK_KINDS.items()
            if operator.callbacks_for(kind) or sends_email(operator, kind)
        )
        self.upstream: list[Node] = []
        self.downstream: list[Node] = []
        self.decides_run = False
        self.mapping: Mapping | None = None
        # How many of its upstream tasks are in its own mapped group.
        self.inner_edges = 0
        # The mappings over its result, the setups that it runs under, and the tasks that run under it as a setup.
        self.feeds: list[Mapping] | tuple[()] = ()
        self.setups: tuple[Node, ...] = ()
        self.guards: list[Node] | tuple[()] = ()
        # Tasks that must have ended, in whatever state, before it starts. It is among their `guards`.
        self.awaited: tuple[Node, ...] = ()


class Mapping:
    """A mapped task, or the tasks of a mapped group: they share one length."""

    __slots__ = ("expansion", "nodes", "sources")

    def __init__(self, expansion: Any) -> None:
        self.expansion = expansion
        self.nodes: list[Node] = []
        self.sources: list[Node] = []


class Plan:
    def __init__(
        self,
        dag: "DAG | None",
        slot_requests_of: Callable[["BaseOperator"], "SlotRequests"],
        without: frozenset[str] = frozenset(),
    ) -> None:
        """With no DAG, this is the empty plan of runs whose code is not loaded."""
        self.dag = dag
        self._slot_requests_of = slot_requests_of
        operators = [] if dag is None else [task for task in dag.task_dict.values() if task.task_id not in without]
        self.nodes = {operator.task_id: Node(operator, slot_requests_of(operator)) for operator in operators}
        self.can_be_late = bool(dag and dag.deadline) or any(operator.sla is not None for operator in operators)
        self.mappings: list[Mapping] = []
        self.loops: dict[LoopTaskGroup, list[Node]] = {}
        for node in self.nodes.values():
            if (loop := node.operator.loop_group) is not None:
                self.loops.setdefault(loop, []).append(node)
        self._link()
        self._find_mappings()
        self._find_setups()
        self.roots = [node for node in self.nodes.values() if node.rule is always and node.mapping is None]
        self.callback_states = tuple(
            state for state in ("success", "failed") if dag is not None and dag.callbacks_for(CALLBACK_KINDS[state])
        )
        self.fail_fast = dag is not None and dag.fail_fast
        self.has_params = dag is not None and bool(dag.params or any(operator.params for operator in operators))
        self.has_undos = any(node.undo for node in self.nodes.values())
        self.pipelined = dag is not None and dag.pipelined
        self._windows = [] if dag is None or without else date_windows(dag)
        self._variants: dict[frozenset[str], Plan] = {frozenset(): self}
        self._varies = bool(self._windows or self.loops)

    def on(self, logical_date: float) -> "Plan":
        """The plan for a run: without the tasks whose own dates exclude this one, and its own if it has loops."""
        if not self._varies:
            return self
        without = frozenset(name for name, start, end in self._windows if not start <= logical_date <= end)
        if without not in self._variants:
            self._variants[without] = Plan(self.dag, self._slot_requests_of, without)
        plan = self._variants[without]
        if not plan.loops:
            return plan
        from aioflow.core.unrolled import Unrolled

        return Unrolled(plan)

    def named(self, task_id: str, seen_from: Node | None = None) -> list[Node]:
        """What an id stands for. That of a task in a loop means every iteration, or from inside the loop, one."""
        node = self.nodes.get(task_id)
        return [] if node is None else [node]

    def below(self, node: Node) -> list[Node]:
        """The next tasks that a repair reaches. From any iteration, those include what follows its loop."""
        return node.downstream

    def above(self, node: Node) -> list[Node]:
        return node.upstream

    def _link(self) -> None:
        for node in self.nodes.values():
            for task_id in node.operator.upstream_task_ids:
                if parent := self.nodes.get(task_id):
                    node.upstream.append(parent)
                    parent.downstream.append(node)
            if not node.upstream:
                node.rule = always
        for node in self.nodes.values():
            node.decides_run = _counts(node) and not any(map(_counts, node.downstream))
        if not any(node.decides_run for node in self.nodes.values()):
            for node in self.nodes.values():
                node.decides_run = not node.downstream

    def _find_mappings(self) -> None:
        found: dict[int, Mapping] = {}
        for node in self.nodes.values():
            expansion = node.operator.expansion
            if expansion is None:
                continue
            mapping = found.get(id(expansion))
            if mapping is None:
                mapping = found[id(expansion)] = Mapping(expansion)
                mapping.sources = [self.nodes[name] for name in expansion.sources if name in self.nodes]
                for source in mapping.sources:
                    source.feeds = appended(source.feeds, mapping)
                self.mappings.append(mapping)
            mapping.nodes.append(node)
            node.mapping = mapping
            node.inner_edges = sum(parent.operator.expansion is expansion for parent in node.upstream)

    def _find_setups(self) -> None:
        """A setup guards what lies between it and its teardowns, or all below it if it has none."""
        setups = [node for node in self.nodes.values() if node.operator.is_setup]
        if self.dag is None or not setups:
            return
        spans = _Spans(self.nodes[task.task_id] for task in topological_order(self.dag) if task.task_id in self.nodes)
        found: dict[Node, list[Node]] = {}
        for setup in setups:
            teardowns = [node for node in setup.downstream if node.operator.is_teardown]
            guarded = spans.between(setup, teardowns) if teardowns else reachable([setup], self.below)
            setup.guards = [
                node
                for node in guarded
                if not node.operator.is_teardown and node.operator.trigger_rule != TriggerRule.ALWAYS
            ]
            for node in (*setup.guards, *teardowns):
                found.setdefault(node, []).append(setup)
        for node, own in found.items():
            node.setups = tuple(own)


class _Spans:
    """Finds what lies between tasks, without a look at all the other setups and teardowns of the same work."""

    def __init__(self, in_order: Iterable[Node]) -> None:
        self._depths: dict[Node, int] = {}
        for node in in_order:
            self._depths[node] = 1 + max(map(self._depths.__getitem__, node.upstream), default=0)
        self._parents = cache(lambda node: frozenset(node.upstream))
        self._children = cache(lambda node: sorted(node.downstream, key=self._depths.__getitem__))

    def between(self, start: Node, ends: list[Node]) -> list[Node]:
        depths = self._depths
        bottom = max(map(depths.__getitem__, ends))

        def nearer(node: Node) -> Iterable[Node]:
            return takewhile(lambda child: depths[child] < bottom, self._children(node))

        below = reachable([start], nearer)
        leading = set().union(*(_common(self._parents(end), below) for end in ends))
        for node in sorted(below, key=depths.__getitem__, reverse=True):
            if not leading.isdisjoint(nearer(node)):
                leading.add(node)
        return [node for node in below if node in leading]


def _common(one: Collection[Node], other: Collection[Node]) -> list[Node]:
    fewer, more = sorted((one, other), key=len)
    return [node for node in fewer if node in more]


def appended(items: list[T] | tuple[()], item: T) -> list[T]:
    """Most nodes have none of a kind, and share the empty tuple."""
    grown = items or []
    grown.append(item)
    return grown


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    stack = list(starts)
    while stack:
        for node in neighbours(stack.pop()):
            if node not in found:
                found[node] = None
                stack.append(node)
    return found


def sends_email(operator: "BaseOperator", kind: str) -> bool:
    return bool(operator.email and getattr(operator, f"email_on_{kind}", False))


def _counts(node: Node) -> bool:
    return not node.operator.is_teardown or node.operator.on_failure_fail_dagrun


def date_windows(dag: "DAG") -> list[tuple[str, float, float]]:
    """Only dates narrower than the DAG's own: a manual run outside those must not pass by running nothing."""

    def seconds(date: datetime | None, otherwise: float) -> float:
        return otherwise if date is None else date.timestamp()

    never = 1e15
    spans = [
        (task.task_id, seconds(task.start_date, -never), seconds(task.end_date, never))
        for task in dag.task_dict.values()
    ]
    first = seconds(dag.start_date, min((start for _, start, _ in spans), default=-never))
    # Dates from separate calls of `now()` are one date that moves, and must not leave tasks out after each load.
    first += 60
    last = seconds(dag.end_date, max((end for _, _, end in spans), default=never))
    return [
        (name, start if start > first else -never, end if end < last else never)
        for name, start, end in spans
        if start > first or end < last
    ]
