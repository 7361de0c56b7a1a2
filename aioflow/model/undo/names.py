"""Finding a step's undo or callbacks by name, for after a restart, when no code may be going to call it again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.exceptions import AirflowFailException
from aioflow.model.host import running
from aioflow.model.support.importing import AS_DAG_FILE, portable_name

if TYPE_CHECKING:
    from aioflow.model.dag import DAG


class Declared(NamedTuple):
    undo: Any
    """None if the name stands for several. Under the name of its callbacks, it is the step itself."""
    module: Any
    """The globals of the step's function, which tell one load of a file from the next."""


# It is replaced and never changed, so that each DAG can keep the one that it was built beside.
declared: Mapping[str, Declared] = {}
_LOCAL = "<locals>"
_CALLBACK_SETTINGS = frozenset(
    {"on_success_callback", "on_failure_callback", "on_retry_callback", "on_skipped_callback", "default_args"}
    | {"email", "email_on_failure", "email_on_retry"}
)


def declare(step: Any) -> None:
    """What a running task declares would not be there after a restart."""
    global declared
    if running.get() is not None:
        return
    if not _CALLBACK_SETTINGS.isdisjoint(step.kwargs):
        declared = {**declared, _callbacks_name(step): Declared(step, None)}
    if (undo := step.kwargs.get("undo")) is None:
        return
    name, module = _name(step), getattr(step.function, "__globals__", None)
    earlier = declared.get(name)
    is_twin = earlier is not None and earlier.module is module and earlier.undo is not undo
    declared = {**declared, name: Declared(None if is_twin and " " in name and _LOCAL not in name else undo, module)}


def find(dag: "DAG", name: str) -> Any:
    """A function that builds DAGs declares the same names at each call, so there the DAG's own come first."""
    if not name:
        return dag.default_args.get("undo")
    found = (dag.known_undos.get(name) if _LOCAL in name else None) or declared.get(name)
    return found and found.undo


def checked_name(step: Any, dag: "DAG") -> str:
    name = _name(step) if "undo" in step.kwargs else ""
    found = find(dag, name)
    if found is None or (_LOCAL in name and found is not step.kwargs["undo"]):
        raise AirflowFailException(
            f"The undo of the step {step.__name__!r} could not be found after a restart, so the step does not run. "
            "Declare the step and its undo outside any running task, before the DAG's last task is added. If there "
            "are several alike, give each a task_id."
        )
    return name


def name_of_callbacks(step: Any, dag: "DAG") -> str:
    """Empty if it has only those of the DAG's `default_args`. One that could find another's callbacks finds none."""
    if _CALLBACK_SETTINGS.isdisjoint(step.kwargs):
        return ""
    found = find(dag, name := _callbacks_name(step))
    is_same = found is not None and all(found.kwargs.get(key) == step.kwargs.get(key) for key in _CALLBACK_SETTINGS)
    return name if is_same else f"{name} undeclared"


def _callbacks_name(step: Any) -> str:
    settings = sorted(_CALLBACK_SETTINGS.intersection(step.kwargs))
    return " ".join([_qualified(step.function), *(f"{key}={_qualified(step.kwargs[key])}" for key in settings)])


def _name(step: Any) -> str:
    """That of the undo's function, and if that does not say enough, of the step too."""
    undo = step.kwargs["undo"]
    function = getattr(undo, "function", undo)
    own = _qualified(function)
    if "<" in own or getattr(undo, "_shared", None) or hasattr(function, "__self__"):
        return f"{own} {_qualified(step.function)} {step.kwargs.get('task_id', '')}"
    return own


def _qualified(function: Any) -> str:
    name = getattr(function, "__qualname__", None)
    if not name:
        return f"<{type(function).__name__}>"
    return f"{portable_name(str(getattr(function, '__module__', ''))).removesuffix(AS_DAG_FILE)}:{name}"
