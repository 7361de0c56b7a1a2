"""Routes for DAGs: the list, one DAG, its tasks, graph and source, and the files that do not load."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import config_of, suggest
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.states import RunState
from aioflow.model.support.names import split_iteration
from aioflow.secrets.masking import mask
from aioflow.store.records import DagInfo, moment_if
from aioflow.web import filters, shapes
from aioflow.web.layout import lay_out
from aioflow.web.outline import outline
from aioflow.web.wire import Body, Id, MapIndex, Name, Paging, Search, TheEngine, listing, markdown_html, reply

router = APIRouter(tags=["DAGs"])

_NEXT_RUN = ("logical_date", "data_interval_start", "data_interval_end", "run_after")


class DagFilter(Paging):
    search: Search = Field("", description="Words that are all in the id, the description or a tag.")
    dag_id_pattern: filters.Pattern = None
    dag_id_prefix_pattern: Search | None = None
    owners: list[Name] = Field([], max_length=50)
    tags: list[Name] = Field([], max_length=50)
    tags_match_mode: Literal["any", "all"] = "any"
    paused: bool | None = None
    exclude_stale: bool = True
    last_dag_run_state: RunState | None = None
    has_running_runs: bool | None = None
    order_by: Literal["dag_id", "-dag_id"] = "dag_id"
    recent_runs: int = Field(1, ge=0, le=25)


class DagChange(Body):
    is_paused: bool


class Unpause(Body):
    since: datetime | Literal["now"] | None = Field(
        None, description="Runs that were due before this are never made. `now` goes by the server's clock."
    )
    dry_run: bool = False


class Subject(Body):
    dag_run_id: Name | None = None
    task_id: Name | None = None
    map_index: MapIndex = -1
    partition_key: Name | None = None


class GraphVersion(Body):
    version: Name | None = Field(None, description="A run's `version`. By default, the graph that was last loaded.")


class TaskFilter(GraphVersion):
    order_by: Literal["task_id", "-task_id", "graph"] = "task_id"


class TagFilter(Paging):
    tag_name_pattern: filters.Pattern = None
    tag_name_prefix_pattern: Search | None = None
    order_by: Literal["name", "-name"] = "name"


class ErrorFilter(Paging):
    search: Search = Field("", description="Words that are all in the file's name or the error.")


class Folding(GraphVersion):
    fold_all: bool = False
    toggled: list[str] = Field([], description="The groups that differ from `fold_all`.")


@router.get("/version", response_model=shapes.Version, tags=["Service"])
async def get_version() -> Response:
    return reply({"version": version("aioflow")})


@router.get("/dags", response_model=shapes.Dags)
async def get_dags(engine: TheEngine, asked: Annotated[DagFilter, Query()]) -> Response:
    page = await engine.dags(
        asked.search,
        owners=asked.owners,
        conditions=filters.conditions(asked, {"dag_id": "dag_id"}),
        tags=asked.tags,
        all_tags=asked.tags_match_mode == "all",
        paused=asked.paused,
        loaded=True if asked.exclude_stale else None,
        last_state=asked.last_dag_run_state,
        running=asked.has_running_runs,
        recent=asked.recent_runs,
        descending=asked.order_by == "-dag_id",
        limit=asked.limit,
        offset=asked.offset,
    )
    return listing("dags", await _shown(engine, page.items), page.total)


@router.get("/dagTags", response_model=shapes.Tags)
async def get_dag_tags(engine: TheEngine, asked: Annotated[TagFilter, Query()]) -> Response:
    wanted = filters.conditions(asked, {"tag_name": "name"})
    tags = filters.chosen(await engine.dag_tags(), wanted, [asked.order_by], lambda tag, _: tag)
    return listing("tags", asked.of(tags), len(tags))


@router.get("/dags/{dag_id}", response_model=shapes.Dag)
async def get_dag(engine: TheEngine, dag_id: Id) -> Response:
    return reply((await _shown(engine, [await engine.get_dag(dag_id)]))[0])


@router.patch("/dags/{dag_id}", response_model=shapes.Dag)
async def patch_dag(engine: TheEngine, dag_id: Id, change: DagChange) -> Response:
    await (engine.pause(dag_id) if change.is_paused else engine.unpause(dag_id))
    return await get_dag(engine, dag_id)


@router.post("/dags/{dag_id}/unpause", response_model=shapes.Unpaused)
async def unpause_dag(engine: TheEngine, dag_id: Id, asked: Unpause) -> Response:
    """Unpause, and say how many runs that starts."""
    return reply(asdict(await engine.unpause(dag_id, since=asked.since, dry_run=asked.dry_run)))


@router.post("/dags/{dag_id}/adopt", response_model=shapes.Adopted)
async def adopt_dag(engine: TheEngine, dag_id: Id) -> Response:
    """Release the runs that a deploy has held onto the code that is loaded now, even if that repeats work."""
    return reply({"runs": await engine.adopt(dag_id)})


@router.get("/dags/{dag_id}/details", response_model=shapes.DagDetails)
async def get_dag_details(engine: TheEngine, dag_id: Id) -> Response:
    (dag,) = await _shown(engine, [await engine.get_dag(dag_id)])
    structure, digest = await engine.dag_structure(dag_id), await engine.dag_version(dag_id)
    return reply(
        dag
        | {name: structure[name] for name in ("timezone", "params", "doc_md", "default_view")}
        | {name: moment_if(structure[name]) for name in ("start_date", "end_date")}
        | {name: bool(structure[name]) for name in ("catchup", "render_template_as_native_obj")}
        | {"concurrency": dag["max_active_tasks"], "doc_html": markdown_html(structure["doc_md"]), "digest": digest}
        | {"import_errors": [error for error in await _load_errors(engine) if error["filename"] == dag["fileloc"]]}
    )


@router.get("/dags/{dag_id}/why", response_model=shapes.Why)
async def explain(engine: TheEngine, dag_id: Id, subject: Annotated[Subject, Query()]) -> Response:
    """One sentence on why the DAG's next run, a run or a task has not started."""
    which = subject.dag_run_id, subject.task_id, subject.map_index
    return reply({"why": await engine.explain(dag_id, *which, partition_key=subject.partition_key)})


@router.get("/dags/{dag_id}/outline", response_model=shapes.Outline)
async def get_outline(engine: TheEngine, dag_id: Id, asked: Annotated[GraphVersion, Query()]) -> Response:
    """Groups and tasks in reading order: each group is followed by what it holds."""
    structure = await engine.dag_structure(dag_id, asked.version)
    return reply({"members": [member._asdict() for member in outline(structure)]})


@router.get("/dags/{dag_id}/graph", response_model=shapes.Graph)
async def get_graph(engine: TheEngine, dag_id: Id, folding: Annotated[Folding, Query()]) -> Response:
    """A drawing. A box is id, kind, x, y, width and height. An edge is its ends, an SVG path, a label and its place."""
    structure = await engine.dag_structure(dag_id, folding.version)
    groups = {group["group_id"] for group in structure["groups"]} if folding.fold_all else set()
    # A large graph takes long enough to hold up the engine.
    drawing = await asyncio.to_thread(lay_out, structure, groups.symmetric_difference(folding.toggled))
    # Edges are otherwise ids and numbers, which `reply` leaves whole.
    edges = [edge._replace(label=mask(edge.label)) if edge.label else edge for edge in drawing.edges]
    return reply(drawing._asdict() | {"edges": edges})


@router.get("/dags/{dag_id}/tasks", response_model=shapes.Tasks)
async def get_tasks(engine: TheEngine, dag_id: Id, asked: Annotated[TaskFilter, Query()]) -> Response:
    tasks = (await engine.dag_structure(dag_id, asked.version))["tasks"]
    if asked.order_by != "graph":
        tasks = sorted(tasks, key=lambda task: task["task_id"], reverse=asked.order_by == "-task_id")
    return listing("tasks", [_task(task) for task in tasks], len(tasks))


@router.get("/dags/{dag_id}/tasks/{task_id}", response_model=shapes.Task)
async def get_task(engine: TheEngine, dag_id: Id, task_id: Id, asked: Annotated[GraphVersion, Query()]) -> Response:
    tasks = (await engine.dag_structure(dag_id, asked.version)).tasks_by_id
    task_id, _ = split_iteration(task_id)
    if task_id not in tasks:
        raise AirflowNotFoundException(f"DAG {dag_id!r} has no task {task_id!r}. {suggest(task_id, list(tasks))}")
    return reply(_task(tasks[task_id]))


@router.get("/dagSources/{dag_id}", response_model=shapes.Source)
async def get_dag_source(engine: TheEngine, dag_id: Id) -> Response:
    dag = await engine.get_dag(dag_id)
    return reply({"dag_id": dag_id, "dag_display_name": dag.display_name, "content": await engine.dag_source(dag_id)})


@router.get("/importErrors", response_model=shapes.LoadErrors)
async def get_import_errors(engine: TheEngine, asked: Annotated[ErrorFilter, Query()]) -> Response:
    errors = await _load_errors(engine)
    errors = [error for error in errors if filters.has_words(asked.search, error["filename"], error["stack_trace"])]
    return listing("import_errors", asked.of(errors), len(errors))


async def _load_errors(engine: Engine) -> list[dict[str, Any]]:
    return [
        {"import_error_id": number, "filename": file, "line": line, "stack_trace": message, "timestamp": at}
        for number, (file, line, message, at) in enumerate(await engine.load_errors(), 1)
    ]


async def _shown(engine: Engine, dags: Sequence[DagInfo]) -> list[dict[str, Any]]:
    broken = {error.file for error in await engine.load_errors()}
    upcoming = await engine.next_runs([dag.dag_id for dag in dags if dag.loaded and dag.periodic])
    return [
        {
            "dag_id": dag.dag_id,
            "dag_display_name": dag.display_name,
            "description": dag.description,
            "fileloc": dag.file,
            "file_token": dag.dag_id,
            "owners": dag.owners,
            "tags": [{"dag_id": dag.dag_id, "dag_display_name": dag.display_name, "name": tag} for tag in dag.tags],
            "is_paused": dag.paused,
            "is_stale": not dag.loaded,
            "is_backfillable": dag.periodic,
            "has_import_errors": dag.file in broken,
            "has_task_concurrency_limits": dag.limits_tasks,
            "max_active_runs": dag.max_active_runs,
            "max_active_tasks": dag.max_active_tasks or config_of(engine).parallelism,
            "max_consecutive_failed_dag_runs": dag.max_consecutive_failed_dag_runs,
            "timetable_summary": dag.schedule,
            "timetable_description": dag.schedule_description,
            "timetable_periodic": dag.periodic,
            "timetable_partitioned": dag.partitioned,
            **{f"next_dagrun_{name}": getattr(upcoming.get(dag.dag_id), name, None) for name in _NEXT_RUN},
            "task_count": dag.tasks,
            "held_runs": dag.held_runs,
            "last_run_start_date": dag.last_started_at,
            "recent_runs": [
                {"dag_run_id": run_id, "state": state, "logical_date": date} for run_id, state, date in dag.recent_runs
            ],
        }
        for dag in dags
    ]


def _task(task: dict[str, Any]) -> dict[str, Any]:
    same = ("task_id", "owner", "pool", "queue", "retries", "trigger_rule", "doc_md")
    return {name: task[name] for name in same} | {
        "task_display_name": task["label"],
        "operator_name": task["operator"],
        "is_mapped": task["mapped"],
        "depends_on_past": task["depends_on_past"],
        "wait_for_downstream": task["wait_for_downstream"],
        "retry_exponential_backoff": task["retry_exponential_backoff"],
        "doc_html": markdown_html(task["doc_md"]),
        "extra_links": [],
        "downstream_task_ids": task["downstream"],
    }
