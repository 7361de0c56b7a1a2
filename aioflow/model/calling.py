"""The part of an operator that calls a user's function, and fills in its parameters."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from aioflow.exceptions import ArgumentError, DagDefinitionError
from aioflow.model.arguments import function
from aioflow.model.host import on_loop, running
from aioflow.model.mapping import MappedKeywords
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.context import CONTEXT_KEYS, STORE_KEYS, Context
from aioflow.model.runtime.invoke import awaitable, invoke, then
from aioflow.model.runtime.resources import PerAttempt, call_within
from aioflow.model.support.signature import Signature, signature_of


class CallsPython(BaseOperator):
    """A parameter is filled by an explicit argument, else a context key, else a resource, else its default."""

    template_fields: Collection[str] = ("templates_dict", "op_args", "op_kwargs")
    template_fields_renderers = {"templates_dict": "json", "op_args": "py", "op_kwargs": "py"}
    templates_dict: Any = None

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Any = None,
        op_kwargs: Any = None,
        templates_dict: Any = None,
        templates_exts: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        task = f"Task {kwargs.get('task_id')!r}"
        if hasattr(python_callable, "expand_kwargs"):
            raise DagDefinitionError(f"{task}: python_callable is already a @task. Call it, or pass its .function.")
        function(f"{task}: python_callable", python_callable)
        if isinstance(op_args, str | Mapping) and "{{" not in op_args:
            raise DagDefinitionError(f"{task}: op_args must be a list, but it is {op_args!r}. Put it in brackets.")
        if isinstance(op_kwargs, list | tuple | set) and op_kwargs:
            raise DagDefinitionError(f"{task}: op_kwargs must be a dict, but it is {op_kwargs!r}.")
        super().__init__(**kwargs)
        self.python_callable = python_callable
        self._signature = signature_of(python_callable)
        self.op_args: Any = op_args or ()
        self.op_kwargs: Any = op_kwargs or {}
        if templates_dict is not None:
            self.templates_dict = templates_dict
        if templates_exts:
            self.template_ext = templates_exts

    @property
    def signature(self) -> Signature:
        if self._signature.function is not self.python_callable:
            self._signature = signature_of(self.python_callable)
        return self._signature

    def unfilled_parameters(self) -> list[str]:
        given = self.op_kwargs
        if isinstance(given, MappedKeywords) and given.expansion.names is not None:
            given = dict.fromkeys([*given.shared, *given.expansion.names])
        if not isinstance(given, Mapping) or not isinstance(self.op_args, list | tuple):
            # The arguments arrive with the run.
            return []
        signature = self.signature
        left = signature.open_after[min(len(self.op_args), len(signature.positional))]
        if self.loop_group is not None:
            given = {**given, "loop": None}
        return [
            name
            for name in left
            if not (name in given or name in signature.defaults or name in CONTEXT_KEYS or name == "templates_dict")
        ]

    def definition_warnings(self) -> Iterator[str]:
        yield from super().definition_warnings()
        for name in self.op_kwargs if isinstance(self.op_kwargs, Mapping) else ():
            if not self.signature.accepts(name):
                yield f"{name!r} in op_kwargs has no effect, since {self.signature.name} has no such parameter."

    def determine_kwargs(self, context: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for the function."""
        signature = self.signature
        count = len(self.op_args)
        taken = signature.positional[:count]
        if not CONTEXT_KEYS.isdisjoint(taken):
            self._check_shadowing(taken, context)
        given = self.op_kwargs
        kwargs = {**given} if given else {}
        if kwargs and isinstance(context, Context):
            context.take_arguments(kwargs)
        if kwargs and not kwargs.keys() <= signature.keywords:
            kwargs = {name: given[name] for name in given if signature.accepts(name)}
        if names := signature.open_after[len(taken)]:
            if "templates_dict" in names:
                kwargs.setdefault("templates_dict", self.templates_dict)
            fill_parameters(signature, names, kwargs, context)
        if signature.takes_any_keyword:
            kwargs |= self._rest_of(context, {*kwargs, *signature.bound, *taken})
        return kwargs

    def _rest_of(self, context: Mapping[str, Any], placed: set[str]) -> dict[str, Any]:
        """What only `**kwargs` takes. It may never be read, so it must not cost a read of the store."""
        names = [name for name in context if name not in placed]
        rest = context.peek_at(names) if isinstance(context, Context) else {name: context[name] for name in names}
        if "templates_dict" not in placed:
            rest["templates_dict"] = self.templates_dict
        return rest

    def _check_shadowing(self, names: Sequence[str], context: Mapping[str, Any]) -> None:
        if self._dag is None or self._dag.dialect.positionals_may_shadow_context:
            return
        for name in names:
            if name in context:
                raise ValueError(
                    f"A positional argument lands on {name!r}, which is a context key. "
                    "Rename the parameter, or pass the argument by name."
                )

    @awaitable
    def call_python(self, context: Mapping[str, Any]) -> Any:
        """Call the function. This is awaited on a loop, where a `def` goes to a thread, and blocks anywhere else."""
        if not STORE_KEYS.isdisjoint(self._signature.keywords) and isinstance(context, Context):
            return then(invoke(context.fetch, self._signature.keywords), lambda _: self._call_now(context))
        return self._call_now(context)

    def _call_now(self, context: Mapping[str, Any]) -> Any:
        args, kwargs = self.op_args, self.determine_kwargs({} if context is None else context)
        signature = self._signature
        if signature.validators:
            args = validate_arguments(signature, args, kwargs)
        if kwargs and PerAttempt in map(type, kwargs.values()):
            opened = {name: kwargs.pop(name) for name, value in list(kwargs.items()) if type(value) is PerAttempt}
            if (ti := running.get()) is not None:
                ti.open_resources = list(opened)
            return call_within(opened, partial(signature.function, *args, **kwargs))
        if signature.is_async and on_loop():
            return signature.function(*args, **kwargs)
        return invoke(partial(signature.function, *args, **kwargs))


def fill_parameters(
    signature: Signature, names: Sequence[str], kwargs: dict[str, Any], context: Mapping[str, Any]
) -> None:
    """Add to `kwargs` those of these parameters that it lacks, and that the context or a resource has."""
    for name in names:
        if name in kwargs:
            continue
        if name in context:
            kwargs[name] = context[name]
        elif (ti := running.get()) and name in ti.host.resources:
            kwargs[name] = ti.host.resources[name]
        elif name not in signature.defaults:
            raise ArgumentError(
                f"Nothing fills the parameter {name!r} of {signature.name}. "
                "Pass it as an argument, give it a default, or give the engine a resource of that name."
            )


def validate_arguments(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Turn plain data into the models that the parameters name. `kwargs` is changed in place."""
    validated = list(args)
    for name, validate in signature.validators.items():
        if name in signature.positional[: len(args)]:
            position = signature.positional.index(name)
            validated[position] = validate(args[position])
        elif name in kwargs and type(kwargs[name]) is not PerAttempt:
            kwargs[name] = validate(kwargs[name])
    return validated
