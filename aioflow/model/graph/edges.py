"""Dependencies: `>>`, `<<`, labels and the helpers that draw many edges at once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from aioflow.exceptions import DagDefinitionError

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

Nodes: TypeAlias = "Node | Iterable[Node]"
N = TypeVar("N", bound="Node | Iterable[Node]")


class Node:
    """Anything that can stand beside `>>`: a task, its result, a group or a label."""

    @property
    def roots(self) -> "Sequence[BaseOperator]":
        """The tasks at which an edge into this ends."""
        raise NotImplementedError

    @property
    def leaves(self) -> "Sequence[BaseOperator]":
        """The tasks at which an edge out of this starts. Only for a group do they differ from `roots`."""
        return self.roots

    def set_downstream(self, task_or_task_list: Nodes, edge_modifier: "Label | None" = None) -> None:
        link([self], as_nodes(task_or_task_list), edge_modifier)

    def set_upstream(self, task_or_task_list: Nodes, edge_modifier: "Label | None" = None) -> None:
        link(as_nodes(task_or_task_list), [self], edge_modifier)

    def __rshift__(self, other: N) -> N:
        self.set_downstream(other)
        return other

    def __lshift__(self, other: N) -> N:
        self.set_upstream(other)
        return other

    def __rrshift__(self, other: "Iterable[Node]") -> Self:
        self.set_upstream(other)
        return self

    def __rlshift__(self, other: "Iterable[Node]") -> Self:
        self.set_downstream(other)
        return self

    def _follow(self, above: "Sequence[Node]") -> None:
        """Called for new edges into this node. Only a node that may be empty needs it."""

    def _precede(self, below: "Sequence[Node]") -> None:
        """Called for new edges out of this node."""


class Label(Node):
    """Text on an edge: `check >> Label("no errors") >> save`."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label
        self._above: list[Node] = []
        self._below: list[Node] = []

    @property
    def roots(self) -> "Sequence[BaseOperator]":
        return ()

    def _follow(self, above: Sequence[Node]) -> None:
        self._above += above
        link(above, self._below, self)

    def _precede(self, below: Sequence[Node]) -> None:
        self._below += below
        link(self._above, below, self)


EdgeModifier = Label


def as_nodes(value: Any) -> list[Node]:
    if isinstance(value, Node):
        return [value]
    nodes = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for node in nodes:
        if not isinstance(node, Node):
            advice = "Call it first, as in a() >> b()." if callable(node) else "Use tasks, groups or lists of them."
            raise DagDefinitionError(f"A dependency cannot start or end at {node!r}. {advice}")
    return nodes


def link(above: Sequence[Node], below: Sequence[Node], label: Label | None = None) -> None:
    """Make all of `below` depend on all of `above`."""
    starts = [task for node in above for task in node.leaves]
    ends = [task for node in below for task in node.roots]
    for start in starts:
        for end in ends:
            source = add_edge(start, end)
            if label is not None and label.label:
                start.dag.set_edge_info(source.task_id, end.task_id, {"label": label.label})
    for node in above:
        node._precede(below)
    for node in below:
        node._follow(above)


def add_edge(start: "BaseOperator", end: "BaseOperator") -> "BaseOperator":
    """Gives the task at which the edge starts: for one that leaves a loop, the loop's gate."""
    dag = start._dag or end._dag
    if dag is None:
        raise DagDefinitionError(
            f"Neither {start.task_id!r} nor {end.task_id!r} is in a DAG, so one cannot depend on the other. "
            "Create them inside `with DAG(...):`, or pass dag=."
        )
    if start._dag is not end._dag:
        if start._dag and end._dag:
            raise DagDefinitionError(
                f"Task {end.task_id!r} of DAG {end.dag_id!r} cannot depend on {start.task_id!r} of DAG "
                f"{start.dag_id!r}. Put both in one DAG, or wait with an ExternalTaskSensor."
            )
        dag.add_task(end if start._dag else start)
    if start.loop_group is not None:
        start = start.loop_group.exit_for(start, end)
    start.downstream_task_ids.add(end.task_id)
    end.upstream_task_ids.add(start.task_id)
    dag._weights = None
    return start


def chain(*tasks: Nodes) -> None:
    """Run each after the one before. Neighbouring lists are paired item by item."""
    steps = [(isinstance(step, Node), as_nodes(step)) for step in tasks]
    for (one_above, above), (one_below, below) in pairwise(steps):
        if one_above or one_below:
            link(above, below)
        elif len(above) == len(below):
            for start, end in zip(above, below, strict=True):
                link([start], [end])
        else:
            raise DagDefinitionError(
                f"chain cannot pair a list of {len(above)} with a list of {len(below)}. "
                "Give them the same length, or use chain_linear to connect all to all."
            )


def chain_linear(*elements: Nodes) -> None:
    """Run everything in each step after everything in the step before. An empty step is ignored."""
    for above, below in pairwise(filter(None, map(as_nodes, elements))):
        link(above, below)


def cross_downstream(from_tasks: Nodes, to_tasks: Nodes) -> None:
    """Run each of `to_tasks` after all of `from_tasks`."""
    link(as_nodes(from_tasks), as_nodes(to_tasks))
