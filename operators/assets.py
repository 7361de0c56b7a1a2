"""`@asset`: an asset, and a DAG of one task that updates it, from one function."""

from collections.abc import Callable, Sequence
from typing import Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model.assets.asset import Asset, AssetAll, AssetCondition, AssetRef
from aioflow.model.dag import DAG
from aioflow.model.runtime.context import CONTEXT_KEYS
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.signature import read_signature
from aioflow.operators.python import PythonOperator


class _Argument:
    def __init__(self, resolve: Callable[[TaskInstance], Any]) -> None:
        self._resolve = resolve

    def resolve_for(self, ti: TaskInstance) -> Any:
        return self._resolve(ti)


class AssetDecorator:
    """Declares an asset, and a DAG of one task that updates it: `@asset(schedule=...)`. The result's `dag` is the DAG.

    A parameter of the function is `self` (the asset), `context`, a context key, or the name of another asset.
    """

    def __init__(self, dag_class: type[DAG] = DAG) -> None:
        self._dag_class = dag_class

    def __call__(
        self,
        *,
        schedule: Any,
        name: str | None = None,
        uri: str | None = None,
        group: str = "asset",
        extra: dict[str, Any] | None = None,
        watchers: Sequence[Any] = (),
        **settings: Any,
    ) -> Callable[[Callable[..., Any]], Asset]:
        """`settings` are the DAG's arguments."""

        def decorate(function: Callable[..., Any]) -> Asset:
            made = Asset(name or function.__name__, uri and str(uri), group=group, extra=extra, watchers=watchers)
            self._declare(function, made, {"dag_id": made.name, "schedule": schedule, **settings})
            return made

        return decorate

    def multi(
        self, *, schedule: Any, outlets: Sequence[AssetRef], **settings: Any
    ) -> Callable[[Callable[..., Any]], AssetCondition]:
        """One function that updates several assets."""

        def decorate(function: Callable[..., Any]) -> AssetCondition:
            made = AssetAll(*outlets)
            self._declare(function, made, {"dag_id": function.__name__, "schedule": schedule, **settings})
            return made

        return decorate

    def _declare(self, function: Any, made: AssetCondition, settings: dict[str, Any]) -> None:
        with self._dag_class(**{"catchup": False, **settings}) as dag:
            if hasattr(function, "override"):
                function.override(outlets=list(made.leaves()))()
            else:
                _add_task(function, made)
        made.dag = dag


def _add_task(function: Callable[..., Any], made: AssetCondition) -> None:
    arguments = {"self": _Argument(lambda ti: made), "context": _Argument(lambda ti: ti.context)}
    parameters, inlets = read_signature(function).parameters, []
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise DagDefinitionError(f"@asset {function.__name__} cannot take {parameter}. Take `context` instead.")
        if parameter.default is parameter.empty and name not in arguments and name not in CONTEXT_KEYS:
            inlets.append(Asset.ref(name=name))
            arguments[name] = _inlet(name, getattr(function, "__globals__", {}).get(name))
    PythonOperator(
        task_id=function.__name__,
        python_callable=function,
        op_kwargs={name: argument for name, argument in arguments.items() if name in parameters},
        inlets=inlets,
        outlets=list(made.leaves()),
    )


def _inlet(name: str, declared: object) -> _Argument:
    def resolve(ti: TaskInstance) -> Any:
        if isinstance(declared, Asset) and declared.name == name:
            return declared
        events = ti.context["inlet_events"].for_asset(name=name)
        return events[-1].asset if events else Asset(name)

    return _Argument(resolve)


asset = AssetDecorator()
