"""`Operator.partial(...).expand(...)`: a task that constructs its operator anew for each instance."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model.arguments import OLD_TASK_ARGUMENTS, TASK_ARGUMENTS
from aioflow.model.defaults import argument_names, defaults_for, unknown_argument, unmapping
from aioflow.model.graph import scope
from aioflow.model.graph.edges import link
from aioflow.model.mapping import Expansion, RowExpansion, check_no_clash, check_not_nested, resolved
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.templates.rendering import LiteralValue, UntrustedValue, render_fields
from aioflow.model.xcom_arg import XComArg, references

_PLACEMENT = frozenset({"dag", "task_group", "default_args"})
_BASE_ARGUMENTS = argument_names(BaseOperator)
# The engine reads the others before an instance exists.
_EXPANDABLE = frozenset({"params", "do_xcom_push", "multiple_outputs", "pre_execute", "post_execute"})
_FROM_CLASS = (
    *TASK_ARGUMENTS,
    *("ui_color", "ui_fgcolor", "custom_operator_name", "operator_extra_links", "xcom_from_outside"),
    "params_are_asked_for",
)


class OperatorPartial:
    """What `Operator.partial(...)` gives. Scheduling arguments such as `retries` go to `partial`, not to `expand`."""

    def __init__(self, operator_class: type[BaseOperator], arguments: dict[str, Any]) -> None:
        self.operator_class, self.arguments = operator_class, arguments
        if "task_id" not in arguments:
            raise DagDefinitionError(f"{operator_class.__name__}.partial needs task_id. Pass task_id=.")
        known = argument_names(operator_class)
        for name in arguments:
            if name not in known:
                raise unknown_argument(operator_class, arguments["task_id"], name)

    def __repr__(self) -> str:
        return f"{self.operator_class.__name__}.partial(task_id={self.arguments['task_id']!r}) without .expand()"

    def expand(self, **inputs: Any) -> "MappedOperator":
        """One instance for each combination of the inputs' items.

        The last keyword varies fastest, and a dict gives key and value pairs. An empty input leaves one skipped
        instance. A mapping has up to 10,000,000 instances, or 1,000,000 if its items are written in the file, and they
        stay in memory until the run ends. None is allowed inside a mapped group.
        """
        check_no_clash(self.arguments, inputs)
        return self._map(Expansion(inputs), inputs, strict=True)

    def expand_kwargs(self, kwargs: Sequence[Any] | XComArg[Any], *, strict: bool = True) -> "MappedOperator":
        """One instance for each dict of arguments. Without `strict`, those may override the shared ones."""
        expansion = RowExpansion(kwargs)
        check_no_clash(self.arguments, expansion.written_names, strict)
        return self._map(expansion, expansion.written_names, strict)

    def _map(self, expansion: Expansion, names: Iterable[str], strict: bool) -> "MappedOperator":
        task_id = self.arguments["task_id"]
        group = self.arguments.get("task_group") or scope.open_group(self.arguments.get("dag"))
        if "subdag" in (*self.arguments, *names):
            raise DagDefinitionError(f"Task {task_id!r}: a SubDAG cannot be mapped. Map a task group instead.")
        check_not_nested(f"Task {task_id!r}", group)
        _check_expandable(self.operator_class, task_id, names, argument_names(self.operator_class))
        return MappedOperator(self.operator_class, self.arguments, expansion, strict)


def _check_expandable(kind: type, task_id: str, names: Iterable[str], known: frozenset[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown_argument(kind, task_id, name)
        if name in _BASE_ARGUMENTS and name not in _EXPANDABLE:
            raise DagDefinitionError(f"Task {task_id!r}: all instances share {name!r}. Pass it to .partial().")


class MappedOperator(BaseOperator):
    expansion: Expansion

    def __init__(
        self, kind: type[BaseOperator], shared: Mapping[str, Any], expansion: Expansion, strict: bool, /
    ) -> None:
        self.operator_class = kind
        self._strict = strict
        self._known = argument_names(kind)
        self.default_args = dict(defaults_for(shared))
        self.partial_kwargs = {name: value for name, value in shared.items() if name not in _PLACEMENT}
        self._own_attributes = frozenset({*vars(self), "_own_attributes"})
        for name in _FROM_CLASS:
            value = getattr(kind, name, None)
            if value is not getattr(BaseOperator, name, None) and not hasattr(value, "__get__"):
                setattr(self, name, value)
        super().__init__(**{name: value for name, value in shared.items() if name in _BASE_ARGUMENTS})
        self.expansion = expansion

    def __getattr__(self, name: str) -> Any:
        """The shared arguments read as attributes, as they do on the operator."""
        try:
            return vars(self)["partial_kwargs"][name]
        except KeyError:
            raise AttributeError(f"A mapped task has no attribute {name!r} until an instance runs.") from None

    @property
    def runs_async(self) -> bool:
        return self.operator_class.instances_run_async({**self.default_args, **self.partial_kwargs})

    def _depend_on_arguments(self) -> None:
        self.expansion.wire(self)
        link(references(self.partial_kwargs), [self])

    def written_arguments(self) -> Any:
        return {name: value for name, value in self.partial_kwargs.items() if name not in _BASE_ARGUMENTS}

    def shared_attributes(self) -> dict[str, Any]:
        """What an instance takes over: the id, the place in the graph and the scheduling arguments."""
        return {name: value for name, value in vars(self).items() if name not in self._own_attributes}

    def prepare(self, ti: TaskInstance) -> BaseOperator:
        own = self.expansion.items(ti)
        check_no_clash(self.partial_kwargs, own, self._strict)
        _check_expandable(self.operator_class, self.task_id, own, self._known)
        arguments, pulled = {}, {}
        for name, value in {**self.partial_kwargs, **own}.items():
            reads = ti.untrusted_reads
            if name in own and self.expansion.is_pulled(name):
                pulled[name] = self.expansion.noted(name, value, ti)
            elif name in self.operator_class.template_fields and not isinstance(value, LiteralValue):
                arguments[name] = value
            else:
                filled = resolved(value, ti)
                is_data = isinstance(value, LiteralValue) or reads != ti.untrusted_reads or references(value)
                (pulled if is_data else arguments)[name] = filled
            if name in pulled and reads != ti.untrusted_reads:
                ti.untrusted_arguments |= {name}
        # These may have been assigned since `partial`, or narrowed to the DAG's dates.
        for name in arguments.keys() & vars(self).keys() - own.keys() - OLD_TASK_ARGUMENTS.keys() - {"task_id"}:
            arguments[name] = getattr(self, name)
        token = unmapping.set(self)
        try:
            task = ti.task = self.operator_class(**arguments, **pulled)
        finally:
            unmapping.reset(token)
        for field in task.template_fields if pulled else ():
            value = getattr(task, field, None)
            if field in pulled or any(value is data for data in pulled.values()):
                untrusted = any(name == field or pulled[name] is value for name in ti.untrusted_arguments)
                setattr(task, field, (UntrustedValue if untrusted else LiteralValue)(value))
        render_fields(task, ti)
        return task
