"""Finding a step's undo by name. It may be needed after a restart, when no code is going to call that step again."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.exceptions import AirflowFailException
from aioflow.model.host import running
from aioflow.model.support.importing import AS_DAG_FILE, portable_name

if TYPE_CHECKING:
    from aioflow.model.dag import DAG


class Declared(NamedTuple):
    undo: Any
    """None if the name stands for several."""
    module: Any
    """The globals of the step's function, which tell one load of a file from the next."""


# It is replaced and never changed, so that each DAG can keep the one that it was built beside.
declared: Mapping[str, Declared] = {}
_LOCAL = "<locals>"


def declare(step: Any) -> None:
    """What a running task declares would not be there after a restart."""
    global declared
    if (undo := step.kwargs.get("undo")) is None or running.get() is not None:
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
