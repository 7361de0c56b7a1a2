"""What a `@task` runs as when it is a step. That is worked out once, and each call gets a copy with its arguments."""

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
        self._known: WeakKeyDictionary[Any, dict[str, Node]] = WeakKeyDictionary()

    def of(self, decorated: Any, dag: DAG) -> Node:
        by_dag = self._known.get(decorated)
        node = by_dag.get(dag.dag_id) if by_dag else None
        if node is None or node.operator._dag is not dag:
            node = self._known.setdefault(decorated, {})[dag.dag_id] = self._make(decorated, dag)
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


def give_code(step: Step, details: Any, caller: Sequence[Any], untrusted: bool) -> None:
    """`caller` is the identity of the instance that calls it."""
    template, texts, names = details
    node = step.node = object.__new__(Node)
    for name in Node.__slots__:
        setattr(node, name, getattr(template, name))
    arguments = [Argument(text, untrusted) for text in texts]
    positional = len(arguments) - len(names)
    operator = node.operator = object.__new__(type(template.operator))
    operator.__dict__ = {
        **template.operator.__dict__,
        "task_id": step.task_id,
        "op_args": arguments[:positional],
        "op_kwargs": dict(zip(names, arguments[positional:], strict=True)),
        "step_identity": (*caller, step.name, step.number, step.digest),
    }
