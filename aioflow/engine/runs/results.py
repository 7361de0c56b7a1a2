"""Which task gives a run's result, and what to tell of a run that has failed."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aioflow.core.records import MAPPED
from aioflow.exceptions import InvalidRequest
from aioflow.store.store import Store
from aioflow.store.structure import DagStructure, loop_of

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


async def pushed_by(
    store: Store,
    run: int,
    dag_id: str,
    task_id: str,
    key: str,
    map_index: int | None,
    declared: Callable[[str], Awaitable[Mapping[str, Any]]],
) -> str | list[str] | None:
    """The stored text of an XCom, or a list of them for a mapping or a loop. It goes by the graph that the run ran.

    `declared` describes a task, and is asked where the rows do not tell what kind it is.
    """
    history = store.history
    rows = await history.xcoms(run, task_id, map_index)
    if not rows and (renamed := await history.renamed(run, task_id)):
        rows = await history.xcoms(run, renamed, map_index)
    if rows:
        is_unmapped = rows[0].state == "skipped" and map_index is None and (await declared(task_id)).get("mapped")
        is_list = rows[0].state == MAPPED or is_unmapped
    else:
        await declared(task_id)
        if is_list := loop_of(await store.dags.structure_of(run, dag_id), task_id) is not None:
            rows = [row for row in await history.looped_xcoms(run, task_id) if map_index in (None, row.map_index)]
    texts = [row.texts[key] for row in rows if key in row.texts]
    return texts if is_list else next(iter(texts), None)


def traceback_in(log: str, error: str) -> str:
    """The traceback that ends with this error. A try that was marked, or lost with its process, has none."""
    at = log.rfind(error.partition("\n")[0]) if error else -1
    starts = [found.start() for found in _TRACEBACK.finditer(log, 0, max(at, 0))]
    if not starts:
        return error
    return log[starts[-1] : at + len(error) if log.startswith(error, at) else len(log)]
