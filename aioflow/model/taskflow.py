"""`@task`, `@task_group`, `@setup` and `@teardown`: functions that add to the open DAG when they are called."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from aioflow.exceptions import AirflowSkipException, DagDefinitionError
from aioflow.model import options, providers
from aioflow.model.durable.bindings import Binding, binding_of
from aioflow.model.durable.calls import call_step
from aioflow.model.graph import scope
from aioflow.model.graph.task_group import TaskGroup
from aioflow.model.host import running
from aioflow.model.loop import LoopTaskGroup, Until
from aioflow.model.mapping import (
    Expansion,
    MappedArgument,
    MappedKeywords,
    RowExpansion,
    check_no_clash,
    check_not_nested,
)
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.invoke import awaitable, invoke, then
from aioflow.model.support.importing import load
from aioflow.model.support.names import hint
from aioflow.model.support.signature import signature_of
from aioflow.model.undo import names as undo_names
from aioflow.model.xcom_arg import PlainXComArg, XComArg

P = ParamSpec("P")
Options = ParamSpec("Options")
T = TypeVar("T")
R = TypeVar("R")
Group = TypeVar("Group", bound=TaskGroup)
AnyTask = TypeVar("AnyTask", bound="Task[..., Any, Any, ...]")

if TYPE_CHECKING:
    from aioflow.model.dag import DAG


class _Decorated(Generic[P, T, Options]):
    """What `@task` and `@task_group` share."""

    def __init__(self, function: Callable[P, T], settings: dict[str, Any]) -> None:
        if not callable(function) or isinstance(function, _Decorated):
            raise DagDefinitionError(
                f"Expected a plain function to decorate, but got {function!r}. "
                "Use one decorator, and give it its settings by name, as in @task(task_id='load')."
            )
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self.function = function
        self.kwargs = settings
        self._signature = signature_of(function)
        self._shared: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<decorated function {self._signature.name}>"

    def override(self, *_: Options.args, **settings: Options.kwargs) -> Self:
        """The same function with other settings, such as another id."""
        if _:
            raise TypeError("override takes settings by name, as in override(task_id='load').")
        changed = copy(self)
        changed.kwargs = {**self.kwargs, **settings}
        undo_names.declare(changed)
        return changed

    def partial(self, **arguments: Any) -> Self:
        """Fix the arguments that all instances of a mapping share."""
        self._signature.check_call(0, arguments)
        changed = copy(self)
        changed._shared = {**self._shared, **arguments}
        return changed

    def _expansion(self, inputs: dict[str, Any]) -> Expansion:
        self._signature.check_call(0, inputs)
        check_no_clash(self._shared, inputs)
        return Expansion(inputs)

    def _row_expansion(self, rows: Any, strict: bool) -> Expansion:
        expansion = RowExpansion(rows)
        self._signature.check_call(0, expansion.written_names)
        check_no_clash(self._shared, expansion.written_names, strict)
        return expansion

    def __rshift__(self, other: object) -> Any:
        raise DagDefinitionError(f"{self._signature.name} is not in the DAG until it is called. Write a() >> b().")

    __lshift__ = __rshift__


class Task(_Decorated[P, T, Options], Generic[P, T, R, Options]):
    """A function that returns `T`, and whose task gives `R`: they differ for an `async def`.

    Each call adds a task, and a repeated one is numbered: `load`, `load__1`. `function` is the plain function.
    """

    is_setup = False
    is_teardown = False
    on_failure_fail_dagrun = False
    returns_dag_result = False

    def __init__(self, function: Callable[P, T], kind: "TaskDecorator[Options]", settings: dict[str, Any]) -> None:
        super().__init__(function, settings)
        self._kind = kind
        self.is_local = running.get() is not None
        undo_names.declare(self)

    def __call__(self, *args: Any, **kwargs: Any) -> XComArg[R]:
        """Add the task to the open DAG. Arguments may be other tasks' results, and injected ones may be left out.

        In a running `async def` task, await the call instead. It is then a step: it runs once, with its own retries,
        limits, log and idempotency key, and gives its result or raises its last error, also when the caller is
        replayed. Its arguments must be values that an XCom can hold. It runs on the engine's loop or in a thread.
        A task makes up to 1,000,000 durable calls, nested until an id has 1,000 characters. A state callback
        that a crash cuts off runs again, provided that the step was given it outside any running task.
        """
        if self._shared:
            kwargs = {**self._shared, **kwargs}
        self._signature.check_call(len(args), kwargs)
        if (ti := running.get()) is not None and scope.current.get() is None and self._is_step_in(ti.task):
            return call_step(ti, self, args, kwargs)  # type: ignore[no-any-return]
        return PlainXComArg(self._add(args, kwargs))

    def _is_step_in(self, caller: BaseOperator) -> bool:
        """A task's code may also be declaring a DAG of its own, with no `with` block."""
        dag = caller._dag
        group = self._group() if "dag" in self.kwargs or "task_group" in self.kwargs else None
        return dag is not None and dag.dialect.has_steps and (group is None or group.dag is dag)

    def as_step(self, dag: "DAG") -> BaseOperator:
        """An operator that has the DAG's `default_args`, but is no part of its graph."""
        settings = {name: value for name, value in self.kwargs.items() if name not in ("dag", "task_group")}
        defaults = {**dag.default_args, **(settings.get("default_args") or {})}
        loose = copy(self)
        loose.kwargs = {"multiple_outputs": False, **settings, "default_args": defaults}
        operator = loose._add((), {})
        if operator.undo_with is not None:
            operator.undo_name = undo_names.checked_name(self, dag)
        operator._dag, operator.callbacks_name = dag, undo_names.name_of_callbacks(self, dag)
        return operator

    def binding(self, operator: BaseOperator) -> Binding:
        """`operator` is what `as_step` has made of it."""
        inputs = {name: self.kwargs[name] for name in ("params", *operator.template_fields) if name in self.kwargs}
        return binding_of(self.function, self.is_local, {**inputs, "": self._kind})

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None:
            return self
        bound = copy(self)
        bound.function = self.function.__get__(instance, owner)
        bound._signature = signature_of(bound.function)
        return bound

    def expand(self, **inputs: Any) -> XComArg[Sequence[R]]:
        """One instance for each combination of the inputs' items."""
        return self._map(self._expansion(inputs), strict=True)

    def expand_kwargs(self, kwargs: Sequence[Any] | XComArg[Any], *, strict: bool = True) -> XComArg[Sequence[R]]:
        """One instance for each dict of arguments. Without `strict`, those may override the shared ones."""
        return self._map(self._row_expansion(kwargs, strict), strict)

    def _group(self) -> TaskGroup | None:
        return self.kwargs.get("task_group") or scope.open_group(self.kwargs.get("dag"))

    def _map(self, expansion: Expansion, strict: bool) -> XComArg[Sequence[R]]:
        check_not_nested(f"Task {self._signature.name!r}", self._group())
        operator = self._add((), MappedKeywords(self._shared, expansion, strict))
        expansion.apply_to(operator)
        expansion.wire(operator)
        return PlainXComArg(operator)

    def _add(self, args: tuple[Any, ...], kwargs: Any) -> BaseOperator:
        group = self._group()
        settings = dict(self.kwargs)
        name = settings.pop("task_id", None) or self._signature.name
        if settings.get("multiple_outputs") is None:
            settings.pop("multiple_outputs", None)
            if self._kind.returns_result and self._signature.returns_dict:
                settings["multiple_outputs"] = True
        if self.is_teardown and "trigger_rule" in settings:
            raise DagDefinitionError(f"Task {name!r} is a teardown, which has its own rule. Remove trigger_rule.")
        construct: Callable[..., BaseOperator] = self._kind.operator_class
        operator = construct(
            task_id=group.free_name(name) if group and isinstance(name, str) else name,
            python_callable=self.function,
            op_args=args,
            op_kwargs=kwargs,
            **settings,
        )
        operator.custom_operator_name = self._kind.name
        if group is not None:
            group.dag.known_undos = undo_names.declared
        if inspect.isroutine(self.function) and self.function.__doc__ and not (operator.doc_md or operator.doc):
            operator.doc_md = inspect.cleandoc(self.function.__doc__)
        if self.returns_dag_result:
            operator.returns_dag_result = True
        if self.is_setup:
            operator.as_setup()
        if self.is_teardown:
            operator.as_teardown(on_failure_fail_dagrun=self.on_failure_fail_dagrun)
        return operator


class _Decorate(Protocol[Options]):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R, Options]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R, Options]: ...


class TaskDecorator(Generic[Options]):
    """Turns functions into tasks of one operator, which is imported when the first is added to a DAG."""

    def __init__(self, name: str, operator: "str | type[BaseOperator]", returns_result: bool = False) -> None:
        self.name, self._operator, self.returns_result = name, operator, returns_result

    @functools.cached_property
    def operator_class(self) -> type[BaseOperator]:
        found: type[BaseOperator] = load(self._operator) if isinstance(self._operator, str) else self._operator
        return found

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /, *_: Options.args, **settings: Options.kwargs
    ) -> Task[P, Coroutine[Any, Any, R], R, Options]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, R], /, *_: Options.args, **settings: Options.kwargs
    ) -> Task[P, R, R, Options]: ...
    @overload
    def __call__(self, /, *_: Options.args, **settings: Options.kwargs) -> _Decorate[Options]: ...
    def __call__(self, python_callable: Any = None, **settings: Any) -> Any:  # type: ignore[misc]
        if python_callable is None:
            return lambda function: Task(function, self, settings)
        return Task(python_callable, self, settings)


def _kind(
    name: str, operator: str, takes: Callable[Options, None], returns_result: bool = False
) -> TaskDecorator[Options]:
    return TaskDecorator(f"@task{name}", f"aioflow.{operator}", returns_result)


class _TaskDecorators(TaskDecorator[Options]):
    """`@task` makes a function, `async def` or `def`, into a task. It takes the arguments of `BaseOperator`.

    A parameter is filled by an explicit argument, else a key of `Context`, else one of the engine's `resources`, else
    its default. `**kwargs` gets the context, but no resources. A parameter that is annotated with a Pydantic model, a
    list of them or `Model | None` gets its value as that type. An annotation written as text must name a module-level
    class. A `dict` as the return annotation turns on `multiple_outputs`.

    Each variant takes its operator's arguments: `.branch`, `.short_circuit`, `.bash`, `.sensor`, `.virtualenv`,
    `.external_python`, `.branch_virtualenv` and `.branch_external_python`. Providers add others.
    """

    python = _kind("", "operators.python:PythonOperator", options.python, returns_result=True)
    branch = _kind(".branch", "operators.python:BranchPythonOperator", options.python)
    short_circuit = _kind(".short_circuit", "operators.python:ShortCircuitOperator", options.short_circuit)
    bash = _kind(".bash", "operators.bash:DecoratedBashOperator", options.bash)
    sensor = _kind(".sensor", "sensors.python:PythonSensor", options.sensor)
    virtualenv = _kind(
        ".virtualenv", "operators.virtualenv:PythonVirtualenvOperator", options.virtualenv, returns_result=True
    )
    external_python = _kind(
        ".external_python", "operators.virtualenv:ExternalPythonOperator", options.external_python, returns_result=True
    )
    branch_virtualenv = _kind(
        ".branch_virtualenv", "operators.virtualenv:BranchPythonVirtualenvOperator", options.virtualenv
    )
    branch_external_python = _kind(
        ".branch_external_python", "operators.virtualenv:BranchExternalPythonOperator", options.external_python
    )

    def __init__(self, plain: TaskDecorator[Options]) -> None:
        super().__init__(plain.name, plain._operator, plain.returns_result)

    def run_if(self, condition: Callable[[Any], Any], skip_message: str | None = None) -> Callable[[AnyTask], AnyTask]:
        """Skip the task below this decorator unless `condition(context)` is true."""
        return _conditional("run_if", condition, False, skip_message)

    def skip_if(self, condition: Callable[[Any], Any], skip_message: str | None = None) -> Callable[[AnyTask], AnyTask]:
        """Skip the task below this decorator if `condition(context)` is true."""
        return _conditional("skip_if", condition, True, skip_message)

    # Hidden from type checkers, so that they still report a misspelt variant.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            provided = {} if name.startswith("_") else providers.task_decorators()
            if name in provided:
                return providers.import_object(provided[name])
            kinds = [kind for kind in (*vars(_TaskDecorators), *provided) if not kind.startswith("_")]
            raise AttributeError(
                f"aioflow has no @task.{name}.{hint(name, kinds)} It has {', '.join(kinds)}. "
                "Providers add others: see docs/guides/providers.md."
            )


task = _TaskDecorators(_TaskDecorators.python)


def _conditional(
    name: str, condition: Callable[[Any], Any], skip_when: bool, message: str | None
) -> Callable[[AnyTask], AnyTask]:
    def decide(answer: Any) -> None:
        if bool(answer) is skip_when:
            raise AirflowSkipException(message or f"The condition of {name} is {skip_when}.")

    def decorate(decorated: AnyTask) -> AnyTask:
        if not isinstance(decorated, Task):
            raise DagDefinitionError(f"@task.{name} applies to a task. Put it above @task.")
        earlier = decorated.kwargs.get("pre_execute")

        @awaitable
        def check(context: Any) -> Any:
            return then(invoke(earlier, context), lambda _: then(invoke(condition, context), decide))

        return decorated.override(pre_execute=check)

    return decorate


def _marked(function: Any, **marks: bool) -> Any:
    if isinstance(function, TaskGroupFunction):
        raise DagDefinitionError("A task group cannot be a setup or a teardown. Mark the tasks in it instead.")
    marked = copy(function) if isinstance(function, Task) else task(function)
    vars(marked).update(marks)
    return marked


def result(function: AnyTask) -> AnyTask:
    """Make a `@task` one whose return value `run.results()` gives."""
    if not isinstance(function, Task):
        raise DagDefinitionError(f"@result goes above @task, but it is given {function!r}.")
    marked: AnyTask = _marked(function, returns_dag_result=True)
    return marked


def setup(function: Callable[..., Any]) -> Task[..., Any, Any, ...]:
    """Make a function, or a `@task`, a setup."""
    marked: Task[..., Any, Any, ...] = _marked(function, is_setup=True)
    return marked


@overload
def teardown(function: Callable[..., Any], *, on_failure_fail_dagrun: bool = False) -> Task[..., Any, Any, ...]: ...
@overload
def teardown(*, on_failure_fail_dagrun: bool = False) -> Callable[[Callable[..., Any]], Task[..., Any, Any, ...]]: ...
def teardown(function: Any = None, *, on_failure_fail_dagrun: bool = False) -> Any:
    """Make a function, or a `@task`, a teardown.

    It runs after the work, failed or not, if one of its setups succeeded. It fails the run only with
    `on_failure_fail_dagrun`.
    """
    mark = functools.partial(_marked, is_teardown=True, on_failure_fail_dagrun=on_failure_fail_dagrun)
    return mark if function is None else mark(function)


class TaskGroupFunction(_Decorated[P, T, ...]):
    """Each call adds a group. It gives what the function returns, or else the group."""

    @overload
    def __call__(self: "TaskGroupFunction[P, None]", *args: Any, **kwargs: Any) -> TaskGroup: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> T: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._fill(self._open(TaskGroup), args, kwargs)

    if TYPE_CHECKING:

        def override(self, **settings: Unpack[options.GroupOptions]) -> Self: ...

    def expand(self, **inputs: Any) -> Any:
        """One copy of the group's tasks for each combination of the inputs' items."""
        expansion = self._expansion(inputs)
        return self._map(expansion, {name: MappedArgument(expansion, name) for name in inputs})

    def expand_kwargs(self, kwargs: Sequence[Any] | XComArg[Any]) -> Any:
        """One copy of the group's tasks for each dict of arguments."""
        expansion = self._row_expansion(kwargs, strict=True)
        defaults = self._signature.defaults
        placeholders = {
            name: MappedArgument(expansion, name, *([defaults[name]] if name in defaults else []))
            for name in self._signature.keywords - self._shared.keys()
        }
        return self._map(expansion, placeholders)

    def loop(self, *, max_iterations: int, until: Until | None = None) -> TaskGroup:
        """Repeat the group's tasks until `until` says to stop, or without one, exactly `max_iterations` times.

        `until` takes context keys as a task does. It fails its gate if it has not said so by `max_iterations`.

        The gate is a task after the body, named for `until`, with its settings from `default_args`. `until` returns
        True, False or a `LoopDecision`. If the gate is skipped or fails, the loop ends in that state.

        Inside the loop a task's result is that of the same iteration. Outside, it is a sequence over all of them, and
        an edge starts at the last gate. In a run, a task's id is `TASK@ITERATION`. Its declared id means every
        iteration to lists, `clear` and `mark`, and the latest to logs and tries. Clearing a gate removes the later
        iterations, and it decides anew.

        A loop cannot be inside another or a mapped group, or hold a SubDAG. Its iterations may have 250,000 tasks in
        all, and are in memory whenever the run is.
        """
        group = self._open(LoopTaskGroup, max_iterations=max_iterations, until=until)
        self._fill(group, (), {})
        group.close()
        return group

    def _open(self, kind: type[Group], **own: Any) -> Group:
        settings = {"add_suffix_on_collision": True, "tooltip": inspect.getdoc(self.function) or "", **self.kwargs}
        return kind(settings.pop("group_id", None) or self._signature.name, **settings, **own)

    def _map(self, expansion: Expansion, placeholders: dict[str, MappedArgument]) -> Any:
        group = self._open(TaskGroup)
        check_not_nested(f"Group {group.group_id!r}", group)
        group.expansion = expansion
        result = self._fill(group, (), placeholders)
        expansion.wire(group)
        return result

    def _fill(self, group: TaskGroup, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature.is_async:
            raise DagDefinitionError(f"{self._signature.name} only declares tasks, so write it as def, not async def.")
        with group:
            result = self._signature.function(*args, **{**self._shared, **kwargs})
        return group if result is None else result


@overload
def task_group(function: Callable[P, T], /, **settings: Unpack[options.GroupOptions]) -> TaskGroupFunction[P, T]: ...
@overload
def task_group(
    name: str | None = None, /, **settings: Unpack[options.GroupOptions]
) -> Callable[[Callable[P, T]], TaskGroupFunction[P, T]]: ...
def task_group(first: Any = None, /, **settings: Any) -> Any:
    """Make a function that declares tasks into one that declares a group of them. It takes `TaskGroup`'s arguments."""
    if callable(first):
        return TaskGroupFunction(first, settings)
    return lambda function: TaskGroupFunction(function, {"group_id": first, **settings})
