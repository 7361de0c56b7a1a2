"""`@dag`: a function that declares a DAG."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from aioflow.exceptions import DagDefinitionError
from aioflow.model.dag import DAG
from aioflow.model.support.signature import read_signature
from aioflow.model.xcom_arg import XComArg, is_return_value

P = ParamSpec("P")
R = TypeVar("R")
WithId = ParamSpec("WithId")
WithoutId = ParamSpec("WithoutId")


class _Decorate(Protocol):
    @overload
    def __call__(self, function: Callable[P, XComArg[R]], /) -> Callable[P, DAG[R]]: ...
    @overload
    def __call__(self, function: Callable[P, object], /) -> Callable[P, DAG]: ...


class _DagDecorator(Protocol[WithId, WithoutId]):
    @overload
    def __call__(self, function: Callable[P, XComArg[R]], /) -> Callable[P, DAG[R]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, object], /) -> Callable[P, DAG]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: WithId.args, **kwargs: WithId.kwargs) -> _Decorate: ...
    @overload
    def __call__(self, *args: WithoutId.args, **kwargs: WithoutId.kwargs) -> _Decorate: ...


def declare_dag(dag_id: Any = "", *args: Any, dag_class: type[DAG] = DAG, **settings: Any) -> Any:
    """Make a function that declares tasks into one that returns their DAG. Its parameters become params.

    It takes the arguments of `DAG`. A task's output that the function returns is what `run.result()` gives.
    """

    def decorate(function: Callable[..., object]) -> Callable[..., DAG]:
        if inspect.iscoroutinefunction(function):
            raise DagDefinitionError(f"{function.__name__} only declares tasks, so write it as def, not async def.")
        signature = read_signature(function)

        @functools.wraps(function)
        def build(*given: Any, **named: Any) -> DAG:
            bound = signature.bind(*given, **named)
            bound.apply_defaults()
            name = function.__name__ if callable(dag_id) or not dag_id else dag_id
            with dag_class(name, *args, **{"doc_md": inspect.getdoc(function), **settings}) as made:
                for parameter in signature.parameters.values():
                    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                        bound.arguments[parameter.name] = made.param(parameter.name, bound.arguments[parameter.name])
                if is_return_value(returned := function(*bound.args, **bound.kwargs)):
                    made.add_result(returned)
            return made

        return build

    return decorate(dag_id) if callable(dag_id) else decorate


def _typed_as(
    with_id: Callable[WithId, DAG], without_id: Callable[Concatenate[str, WithoutId], DAG]
) -> _DagDecorator[WithId, WithoutId]:
    """Type checkers then know that `@dag` takes the constructor's arguments, with or without the first."""
    return cast("_DagDecorator[WithId, WithoutId]", declare_dag)


dag = _typed_as(DAG, DAG)
