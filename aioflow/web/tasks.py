"""Routes for task instances: lists, tries, and clearing and marking."""

import asyncio
import uuid
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import parse_labels, structures_of
from aioflow.engine.api.run import Run
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.runtime.stored_runs import tasks_in_group
from aioflow.model.states import TaskState
from aioflow.model.support.names import split_iteration
from aioflow.model.values.codec import plain
from aioflow.store.conditions import Condition
from aioflow.store.pages import NO_LIMIT, Page
from aioflow.store.records import Instance, TaskInfo, moment_if
from aioflow.web import filters, shapes
from aioflow.web.notes import NoteText, UpdateMask, fields_to_change, with_notes
from aioflow.web.wire import (
    MAX_PAGE,
    Body,
    Id,
    MapIndex,
    Name,
    Number,
    Search,
    TheEngine,
    TheRun,
    listing,
    reply,
    seconds_between,
    unless_every,
)

router = APIRouter(prefix="/dags/{dag_id}", tags=["Task instances"])

_INSTANCES = "/dagRuns/{dag_run_id}/taskInstances"
_TASK = _INSTANCES + "/{task_id}"


_FIELDS = {"id": "key", **{name: name for name in ("dag_id", "run_id", "task_id", "state", "map_index", "try_number")}}
_FIELDS |= filters.TIMES
_IN_GRAPH_ORDER = ["graph"]
_NO_STATE = "none"


class MappedFilter(filters.Ranges):
    state: list[TaskState | Literal["none"]] = Field([], max_length=20)
    map_index: list[MapIndex] = Field([], max_length=1000)
    try_number: list[Number] = Field([], max_length=100)
    pool: list[Name] = Field([], max_length=100)
    queue: list[Name] = Field([], max_length=100)
    order_by: list[str] = filters.order_by([*_FIELDS, *_IN_GRAPH_ORDER], "map_index")


class InstanceFilter(MappedFilter):
    search: Search = Field("", description="Words that are all in the task's id or the run's.")
    label: filters.Labels = []
    task_id: Name | None = None
    task_group_id: Name | None = None
    dag_id_pattern: filters.Pattern = None
    run_id_pattern: filters.Pattern = None


class Reach(Body):
    include_upstream: bool = False
    include_downstream: bool = False
    include_future: Literal[False] = False
    include_past: Literal[False] = False


class Clear(Reach):
    dag_run_id: Name
    task_ids: list[Name | tuple[Name, MapIndex]] | None = Field(None, max_length=10_000)
    dry_run: bool = True
    only_failed: bool = True
    steps: bool = Field(False, description="Drop their recorded steps too, so that each runs again.")
    only_running: Literal[False] = False
    prevent_running_task: Literal[False] = False
    reset_dag_runs: Literal[True] = True
    run_on_latest_version: bool | None = Field(None, description="Runs always follow the code that is loaded.")


class Mark(Reach):
    new_state: Literal["success", "failed", "skipped"] | None = None
    note: NoteText = None
    only_unfinished: bool = Field(False, description="Leave those that have ended by the time the call arrives.")


@router.get(_INSTANCES, response_model=shapes.Instances)
async def get_task_instances(
    engine: TheEngine, dag_id: Id, dag_run_id: Id, asked: Annotated[InstanceFilter, Query()]
) -> Response:
    """`~` stands for every DAG or every run."""
    page = await _page(engine, unless_every(dag_id), unless_every(dag_run_id), asked)
    return listing("task_instances", await shown_instances(engine, page.items), page.total, page.capped)


@router.get(_TASK + "/listMapped", response_model=shapes.Instances)
async def get_mapped_task_instances(
    engine: TheEngine, run: TheRun, task_id: Id, asked: Annotated[MappedFilter, Query()]
) -> Response:
    """A task that has not expanded has none. For a task in a loop, these are its iterations."""
    some = (await engine.task_instances(run.dag_id, run.run_id, task_id=task_id, limit=1)).items
    page: Page[Instance] = Page([], 0)
    if some and (some[0].task.map_index >= 0 or some[0].task.task_id != task_id):
        page = await _page(
            engine, run.dag_id, run.run_id, InstanceFilter.model_construct(task_id=task_id, **dict(asked))
        )
    else:
        structure = await engine.dag_structure(run.dag_id, (await run.info()).version)
        if not structure.tasks_by_id.get(split_iteration(task_id)[0], {}).get("mapped"):
            raise AirflowNotFoundException(f"Run {run.run_id!r} has no mapped task {task_id!r}. Leave out /listMapped.")
    return listing("task_instances", await shown_instances(engine, page.items), page.total, page.capped)


@router.get(
    _TASK + "/{map_index}/tries/{task_try_number}",
    response_model=shapes.Instance,
    name="get_mapped_task_instance_try_details",
)
@router.get(_TASK + "/tries/{task_try_number}", response_model=shapes.Instance)
async def get_task_instance_try_details(
    engine: TheEngine, run: TheRun, task_id: Id, task_try_number: Number, map_index: MapIndex = -1
) -> Response:
    await engine.task_instance(run, task_id, map_index)
    for one in await run.tries(task_id, map_index):
        if one.try_number == task_try_number:
            return reply((await shown_in(engine, run, [one]))[0])
    raise AirflowNotFoundException(f"Task {task_id!r} has no try {task_try_number}.")


@router.get(_TASK + "/{map_index}/tries", response_model=shapes.Instances, name="get_mapped_task_instance_tries")
@router.get(_TASK + "/tries", response_model=shapes.Instances)
async def get_task_instance_tries(engine: TheEngine, run: TheRun, task_id: Id, map_index: MapIndex = -1) -> Response:
    await engine.task_instance(run, task_id, map_index)
    return await _listed(engine, run, await run.tries(task_id, map_index))


@router.get(_TASK + "/{map_index}", response_model=shapes.Instance, name="get_mapped_task_instance")
@router.get(_TASK, response_model=shapes.Instance)
async def get_task_instance(engine: TheEngine, run: TheRun, task_id: Id, map_index: MapIndex = -1) -> Response:
    task = await engine.task_instance(run, task_id, map_index)
    return reply((await shown_instances(engine, await in_run(run, [task])))[0])


@router.patch(
    _TASK + "/{map_index}/dry_run", response_model=shapes.Instances, name="patch_mapped_task_instance_dry_run"
)
@router.patch(_TASK + "/dry_run", response_model=shapes.Instances)
async def patch_task_instance_dry_run(
    engine: TheEngine, run: TheRun, task_id: Id, asked: Mark, map_index: MapIndex | None = None
) -> Response:
    """What marking would touch."""
    return await _listed(engine, run, await _mark(engine, run, task_id, map_index, asked, dry_run=True))


@router.patch(_TASK + "/{map_index}", response_model=shapes.Instances, name="patch_mapped_task_instance")
@router.patch(_TASK, response_model=shapes.Instances)
async def patch_task_instance(
    engine: TheEngine,
    run: TheRun,
    task_id: Id,
    asked: Mark,
    map_index: MapIndex | None = None,
    update_mask: UpdateMask = None,
) -> Response:
    """Mark it, write its note, or both. With no index, that is every instance of a mapped task."""
    chosen = fields_to_change(asked, update_mask, "new_state")
    touched = await _mark(engine, run, task_id, map_index, asked, dry_run=False) if "new_state" in chosen else []
    if "note" in chosen:
        await engine.set_note(run, asked.note, task_id, -1 if map_index is None else map_index)
    if asked.new_state is None or "new_state" not in chosen:
        page = await engine.task_instances(run.dag_id, run.run_id, task_id=task_id, map_index=map_index)
        return listing("task_instances", await shown_instances(engine, page.items), page.total)
    state = TaskState(asked.new_state)
    marked = [TaskInfo(task.task_id, task.map_index, state, task.try_number) for task in touched[:MAX_PAGE]]
    return listing("task_instances", await shown_in(engine, run, marked), len(touched))


@router.post("/clearTaskInstances", response_model=shapes.Instances)
async def post_clear_task_instances(engine: TheEngine, dag_id: Id, asked: Clear) -> Response:
    """Run tasks of one run again. Gives those that it touches, as they were. By default it is a dry run."""
    run = await engine.get_run(dag_id, asked.dag_run_id)
    by_index: dict[int | None, list[str] | None] = {None: None} if asked.task_ids is None else {}
    named: dict[int | None, list[str]] = {}
    for task_id, index in ((entry, None) if isinstance(entry, str) else entry for entry in asked.task_ids or ()):
        # A task that has expanded has no instance -1.
        if index != -1 or not await has_expanded(engine, run, task_id):
            named.setdefault(None if index == -1 else index, []).append(task_id)
    by_index |= named
    scope = {
        "downstream": asked.include_downstream,
        "upstream": asked.include_upstream,
        "only_failed": asked.only_failed,
        "steps": asked.steps,
    }

    async def clear(dry_run: bool) -> list[TaskInfo]:
        parts = [await run.clear(ids, map_index=index, dry_run=dry_run, **scope) for index, ids in by_index.items()]
        return (
            parts[0] if len(parts) == 1 else list({_identity(task): task for part in parts for task in part}.values())
        )

    # Each index takes a command of its own, so all are tried before any changes something.
    touched = await clear(asked.dry_run or len(by_index) > 1)
    if len(by_index) > 1 and not asked.dry_run:
        await clear(False)
    return await _listed(engine, run, touched)


def _identity(task: TaskInfo) -> tuple[Any, ...]:
    return task.task_id, task.map_index, *task.notes.get("other_run", ())


async def has_expanded(engine: Engine, run: Run, task_id: str) -> bool:
    return bool((await engine.task_instances(run.dag_id, run.run_id, task_id=task_id, map_index=0, limit=0)).total)


async def _page(engine: Engine, dag_id: str | None, run_id: str | None, asked: InstanceFilter) -> Page[Instance]:
    order = [] if asked.order_by == _IN_GRAPH_ORDER else filters.ordering(asked.order_by, _FIELDS)
    wanted = filters.conditions(asked, _FIELDS)
    if len(asked.map_index) > 1:
        wanted.append(Condition("map_index", "in", asked.map_index))
    if asked.try_number:
        wanted.append(Condition("try_number", "in", asked.try_number))
    if asked.pool or asked.queue or asked.task_group_id:
        wanted.append(Condition("task_id", "in", await _declared_so(engine, dag_id, asked)))
    index = asked.map_index[0] if len(asked.map_index) == 1 else None
    list_them = partial(engine.task_instances, dag_id, run_id, task_id=asked.task_id, map_index=index)
    stored_only = asked.label or (asked.state and _NO_STATE not in asked.state)
    if (
        dag_id is None
        or run_id is None
        or stored_only
        or not (wanted or asked.state or asked.search or order not in ([], ["map_index"]))
    ):
        if _NO_STATE in asked.state:
            raise InvalidRequest("Instances with no state are listed for one run at a time. Name a DAG and a run.")
        return await list_them(
            states=asked.state,
            search=asked.search,
            labels=parse_labels(asked.label),
            conditions=wanted,
            order=order,
            limit=asked.limit,
            offset=asked.offset,
        )
    # The store has no rows for instances that have not begun.
    if asked.state:
        wanted.append(Condition("state", "in", asked.state))
    every = (await list_them(limit=NO_LIMIT)).items
    named = (one for one in every if filters.has_words(asked.search, one.task.task_id, one.run_id))
    found = await asyncio.to_thread(filters.chosen, named, wanted, order, _field_of)
    return Page(list(asked.of(found)), len(found))


async def _declared_so(engine: Engine, dag_id: str | None, asked: InstanceFilter) -> list[str]:
    if dag_id is None:
        raise InvalidRequest("pool, queue and task_group_id are read from one DAG's graph. Name the DAG.")
    structure = await engine.dag_structure(dag_id)
    in_group = set(tasks_in_group(structure, asked.task_group_id)) if asked.task_group_id else structure.tasks_by_id
    return [
        task_id
        for task_id, task in structure.tasks_by_id.items()
        if task_id in in_group
        and task["pool"] in (asked.pool or [task["pool"]])
        and task["queue"] in (asked.queue or [task["queue"]])
    ]


def _field_of(instance: Instance, field: str) -> Any:
    task = instance.task
    computed = {
        "key": 0,
        "state": task.state or _NO_STATE,
        "duration": seconds_between(task.started_at, task.ended_at),
        "updated_at": task.ended_at or task.started_at or instance.run_after,
    }
    value = computed[field] if field in computed else getattr(instance if field in Instance._fields else task, field)
    return value.timestamp() if isinstance(value, datetime) else value


async def _listed(engine: Engine, run: Run, tasks: Sequence[TaskInfo]) -> Response:
    return listing("task_instances", await shown_in(engine, run, tasks), len(tasks))


async def shown_in(engine: Engine, run: Run, tasks: Sequence[TaskInfo]) -> list[dict[str, Any]]:
    """The first page of these."""
    instances: list[Instance] = []
    # A clear may have followed a marker into other runs.
    for other, some in groupby(tasks[:MAX_PAGE], lambda task: task.notes.get("other_run")):
        instances += await in_run(await engine.get_run(*other) if other else run, list(some))
    return await shown_instances(engine, instances)


async def _mark(
    engine: Engine, run: Run, task_id: str, map_index: int | None, asked: Mark, dry_run: bool
) -> list[TaskInfo]:
    if asked.new_state is None:
        return []
    if map_index == -1 and await has_expanded(engine, run, task_id):
        raise AirflowNotFoundException(f"Task {task_id!r} has expanded. Name an index, or none to mark all of it.")
    reach = {
        "downstream": asked.include_downstream,
        "upstream": asked.include_upstream,
        "only_unfinished": asked.only_unfinished,
    }
    return await run.mark(
        task_id, asked.new_state, map_index=None if map_index == -1 else map_index, dry_run=dry_run, **reach
    )


async def in_run(run: Run, tasks: Sequence[TaskInfo]) -> list[Instance]:
    info = await run.info()
    return [Instance(run.dag_id, run.run_id, info.logical_date, info.run_after, task) for task in tasks]


async def shown_instances(engine: Engine, instances: Sequence[Instance]) -> list[dict[str, Any]]:
    structures = await structures_of(engine, {(instance.dag_id, instance.run_id) for instance in instances})
    shown = []
    for dag_id, run_id, logical_date, run_after, task in instances:
        # A task that the DAG has dropped keeps its history.
        about = structures[dag_id, run_id].tasks_by_id.get(split_iteration(task.task_id)[0], {})
        shown.append(
            {
                "id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{dag_id}/{run_id}/{task.task_id}/{task.map_index}")),
                "dag_id": dag_id,
                "dag_display_name": dag_id,
                "dag_run_id": run_id,
                "task_id": task.task_id,
                "task_display_name": about.get("label", task.task_id),
                "map_index": task.map_index,
                "rendered_map_index": task.notes.get("map_index_name"),
                "state": task.state,
                "try_number": task.try_number,
                "max_tries": about.get("retries") or 0,
                "logical_date": logical_date,
                "run_after": run_after,
                "start_date": task.started_at,
                "end_date": task.ended_at,
                "duration": seconds_between(task.started_at, task.ended_at),
                "operator_name": about.get("operator"),
                "pool": about.get("pool", ""),
                "pool_slots": about.get("pool_slots", 1),
                "queue": about.get("queue"),
                "executor_config": "{}",
                "rendered_fields": plain(task.notes.get("rendered", {})),
                "error": task.error or None,
                **dict.fromkeys(("note", "task_note"), task.notes.get("note")),
                "triggered_run": task.notes.get("triggered"),
                "marked_at": moment_if(task.notes.get("marked_at")),
                **{name: bool(task.notes.get(name)) for name in ("passed_over", "stopped", "still_running", "undone")},
            }
        )
    return await with_notes(engine, shown)
