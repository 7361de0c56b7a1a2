"""What a `@task` runs as when it is a step. That is worked out once, and each call adds its arguments."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from aioflow.core.plan import Node
from aioflow.core.trigger_rules import always
from aioflow.engine.execution.runners import Runners
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.limits import Limits
from aioflow.exceptions import AirflowFailException
from aioflow.model.dag import DAG
from aioflow.model.durable.bindings import Binding
from aioflow.model.operator import BaseOperator


class StepNodes:
    def __init__(self, catalog: Catalog, runners: Runners, limits: Limits) -> None:
        self._catalog = catalog
        self._runners = runners
        self._limits = limits
        self._known: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()

    def of(self, decorated: Any, dag: DAG) -> Any:
        by_dag = self._known.get(decorated)
        node = by_dag.get(dag.dag_id) if by_dag else None
        if node is None or node.declared._dag is not dag:
            node = self._known.setdefault(decorated, {})[dag.dag_id] = _class_of(self._make(decorated, dag))
            node.binding = None if decorated.is_local else decorated.binding(node.declared)
        return node

    def _make(self, decorated: Any, dag: DAG) -> Node:
        operator = decorated.as_step(dag)
        node = Node(operator, self._catalog.slot_requests_of(operator))
        node.rule = always
        if not self._runners.runs_here(node):
            raise AirflowFailException(
                f"The step {operator.task_id!r} is for a worker process or Dask, which can find only the tasks of a "
                "DAG's graph. Drop its runner or queue, or put it in a DAG of its own and await run_dag."
            )
        self._runners.choose(node)
        self._limits.declare_step(operator)
        return node


class StepNode(Node):
    """One call's arguments. All else is shared, as the attributes of a subclass for each `@task`."""

    __slots__ = ("_args", "_fields", "_kwargs", "caller", "digest", "name", "number", "step_id")
    declared: ClassVar[BaseOperator]
    settings: ClassVar[dict[str, Any]]
    """Its operator's attributes. Of the template fields, it has only those that hold anything."""
    binding: ClassVar[Binding | None]
    """None for a step that a running task has declared, whose variables may change between calls."""
    step_id: str
    caller: tuple[Any, ...]
    """The identity of the task that made the call."""
    name: str
    """As it was recorded, which a rename does not change."""
    number: int
    digest: str

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], fields: Collection[str] | None = None) -> None:
        """`fields` are its template fields, if the arguments need rendering."""
        self._args = args
        self._kwargs = kwargs
        self._fields = fields

    @property
    def operator(self) -> BaseOperator:  # type: ignore[override]
        """Made at each use, since thousands of steps may be queued, and an attempt works on a copy anyway."""
        operator = object.__new__(type(self.declared))
        operator.__dict__ = attributes = self.settings.copy()
        attributes["task_id"], attributes["op_args"], attributes["op_kwargs"] = self.step_id, self._args, self._kwargs
        attributes["step_identity"] = (*self.caller, self.name, self.number, self.digest)
        if self._fields is not None:
            attributes["template_fields"] = self._fields
        return operator


def _class_of(template: Node) -> type[StepNode]:
    operator = template.operator
    shared = {name: getattr(template, name) for name in Node.__slots__ if name != "operator"}
    shared |= {name: staticmethod(value) for name, value in shared.items() if callable(value)}
    fields = [name for name in operator.template_fields if getattr(operator, name, True)]
    settings = {**vars(operator), "template_fields": fields, "task_id": "", "step_identity": None}
    return type("StepNode", (StepNode,), {**shared, "__slots__": (), "declared": operator, "settings": settings})
