"""Which task gives a run's result, and what to tell of a run that has failed."""

import re

from aioflow.exceptions import InvalidRequest
from aioflow.store.structure import DagStructure

# The start of a traceback that is not chained to the one before it.
_TRACEBACK = re.compile(
    r"(?<!exception:\n\n)(?<!occurred:\n\n)^(  \+ Exception Group )?Traceback \(most recent call last\):$", re.MULTILINE
)


def marked_results(structure: DagStructure) -> list[str]:
    return [task["task_id"] for task in structure["tasks"] if task.get("returns_dag_result")]


def result_task(structure: DagStructure) -> str:
    """The one that is marked, or else the only one with nothing but teardowns below it."""
    marked = marked_results(structure)
    work = {task["task_id"]: task for task in structure["tasks"] if not task["is_teardown"]}
    found = marked or [task_id for task_id, task in work.items() if work.keys().isdisjoint(task["downstream"])]
    if len(found) == 1 and found[0] not in (loop["gate"] for loop in structure.get("loops", ())):
        return found[0]
    name, some = f"DAG {structure['dag_id']!r}", ", ".join(map(repr, found[:5]))
    if marked:
        raise InvalidRequest(f"{name} has {len(marked)} result tasks ({some}). `run.results()` gives them all.")
    raise InvalidRequest(
        f"{name} has no one task that gives its result: it ends with {some or 'no task'}. "
        "Return a task's output from its @dag function, or give that to dag.add_result()."
    )


def traceback_in(log: str, error: str) -> str:
    """The traceback that ends with this error. A try that was marked, or lost with its process, has none."""
    at = log.rfind(error.partition("\n")[0]) if error else -1
    starts = [found.start() for found in _TRACEBACK.finditer(log, 0, max(at, 0))]
    if not starts:
        return error
    return log[starts[-1] : at + len(error) if log.startswith(error, at) else len(log)]
