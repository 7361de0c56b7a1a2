"""What a `@task` runs as when it is a step. That is worked out once, and each call adds its arguments."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from aioflow.core.plan import Node
from aioflow.core.records import Step
from aioflow.core.trigger_rules import always
from aioflow.engine.execution.runners import Runners
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.limits import Limits
from aioflow.exceptions import AirflowFailException
from aioflow.model.dag import DAG
from aioflow.model.durable.calls import Argument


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
        if operator.limits:
            self._limits.declare_step(operator)
        return node


def _class_of(template: Node) -> type[Node]:
    """Each call needs a node of its own, for its operator. As attributes of a class, the rest need no copying."""
    shared = {name: getattr(template, name) for name in Node.__slots__ if name != "operator"}
    shared |= {name: staticmethod(value) for name, value in shared.items() if callable(value)}
    return type("StepNode", (Node,), {**shared, "__slots__": (), "declared": template.operator})


def give_code(step: Step, details: Any, caller: Sequence[Any], untrusted: bool) -> None:
    """`caller` is the identity of the instance that calls it."""
    kind, texts, names = details
    node = step.node = object.__new__(kind)
    operator = node.operator = object.__new__(type(kind.declared))
    attributes = operator.__dict__ = kind.declared.__dict__.copy()
    arguments = [Argument(text, untrusted) if isinstance(text, str) else text for text in texts]
    if names:
        attributes["op_kwargs"] = dict(zip(names, arguments[-len(names) :], strict=True))
        del arguments[-len(names) :]
    attributes["task_id"], attributes["op_args"] = step.task_id, arguments
    attributes["step_identity"] = (*caller, step.name, step.number, step.digest)
