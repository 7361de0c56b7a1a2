"""Routes for requests for a person's input, at Airflow's addresses."""

from collections.abc import Sequence
from datetime import datetime
from itertools import compress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import instances_named, parse_labels
from aioflow.engine.api.input_requests import STATES, InputRequest
from aioflow.engine.api.run import Run
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest, NotAssigned, RequestClosed
from aioflow.model.runtime.input_forms import HITLUser, as_user
from aioflow.web import filters, shapes
from aioflow.web.guard import caller_of
from aioflow.web.tasks import shown_instances
from aioflow.web.wire import (
    EVERY,
    Body,
    Id,
    MapIndex,
    Name,
    Number,
    Paging,
    Search,
    TheEngine,
    TheRun,
    listing,
    markdown_html,
    reply,
    unless_every,
)

router = APIRouter(prefix="/dags/{dag_id}/dagRuns/{dag_run_id}", tags=["Requests for input"])

_OF_TASK = "/taskInstances/{task_id}/{map_index}/hitlDetails"
# Rendering holds up the loop, and a body may quote anyone's text.
_LONGEST_MARKDOWN = 20_000
State = Literal["waiting", "answered", "timed_out", "withdrawn"]


class User(BaseModel):
    id: str
    name: str


class Detail(BaseModel):
    task_instance: shapes.Instance
    request_number: int
    request_state: State
    try_number: int
    subject: str
    body: str | None
    options: list[str]
    defaults: list[str] | None
    multiple: bool
    params: dict[str, Any]
    assigned_users: list[User]
    created_at: datetime
    deadline: datetime | None
    response_received: bool
    responded_at: datetime | None
    responded_by_user: User | None
    chosen_options: list[str] | None
    params_input: dict[str, Any]


class FullDetail(Detail):
    body_html: str | None = Field(description="The body's Markdown as safe HTML, unless it is very long.")


class Details(BaseModel):
    hitl_details: list[Detail]
    total_entries: int
    total_entries_limit: int = Field(0, description="Counting stopped here, and there may be more.")
    next_scan: shapes.Word = Field("", description="A `scan` has more entries to test.")
    signed_in_as: User | None = Field(description="Whom a named token or `authenticate` has named, if anyone.")


class Accepted(BaseModel):
    responded_by: User
    responded_at: datetime
    chosen_options: list[str]
    params_input: dict[str, Any]


class DetailFilter(Paging):
    search: Search = Field("", description="Words that are all in the question, or in its task's, run's or DAG's id.")
    label: filters.Labels = []
    scan: filters.Scan = None
    created_at_gte: datetime | None = None
    created_at_lte: datetime | None = None
    created_at_lt: datetime | None = None
    task_id: Name | None = None
    map_index: MapIndex | None = None
    request_state: list[State] = Field([], max_length=len(STATES))
    response_received: bool | None = Field(None, description="True means answered or timed out.")
    order_by: Literal["created_at", "-created_at"] = "created_at"


class Answer(Body):
    chosen_options: list[str] = Field(min_length=1)
    params_input: dict[str, Any] = Field({}, description="A param that is left out has its default.")
    user: Name | None = Field(None, description="The id of whoever answers. It is taken on the sender's word.")
    request_number: Number | None = Field(None, description="Refuse the answer if this is not the latest request.")
    request_created_at: AwareDatetime | None = Field(None, description="The same, by the request's `created_at`.")


@router.get("/hitlDetails", response_model=Details)
async def get_hitl_details(
    request: Request, engine: TheEngine, dag_id: Id, dag_run_id: Id, asked: Annotated[DetailFilter, Query()]
) -> Response:
    """`~` stands for every DAG or every run."""
    if EVERY not in (dag_id, dag_run_id):
        await engine.get_run(dag_id, dag_run_id)
    states: Sequence[str] = asked.request_state
    if asked.response_received is not None:
        if states:
            raise InvalidRequest("Filter by request_state or by response_received, not by both.")
        states = ("answered", "timed_out") if asked.response_received else ("waiting", "withdrawn")
    page = await engine.input_requests(
        unless_every(dag_id),
        unless_every(dag_run_id),
        task_id=asked.task_id,
        map_index=asked.map_index,
        state=states,
        search=asked.search,
        labels=parse_labels(asked.label),
        conditions=filters.conditions(asked, {"created_at": "created_at"}),
        newest_first=asked.order_by.startswith("-"),
        scan=asked.scan,
        limit=asked.limit,
        offset=asked.offset,
    )
    shown = await _shown(engine, page.items)
    return listing("hitl_details", shown, page.total, page.capped, page.next_scan, signed_in_as=_signed_in(request))


@router.get(_OF_TASK, response_model=FullDetail)
async def get_hitl_detail(engine: TheEngine, run: TheRun, task_id: Id, map_index: MapIndex) -> Response:
    """The task's latest request."""
    latest = await _latest(engine, run, task_id, map_index)
    if not (shown := await _shown(engine, [latest])):
        raise AirflowNotFoundException(f"Run {run.run_id!r} has been deleted.")
    short = len(latest.body or "") <= _LONGEST_MARKDOWN
    return reply(shown[0] | {"body_html": markdown_html(latest.body) if short else None})


@router.patch(_OF_TASK, response_model=Accepted)
async def update_hitl_detail(
    request: Request, engine: TheEngine, run: TheRun, task_id: Id, map_index: MapIndex, answer: Answer
) -> Response:
    """The status is 400 if the answer does not fit, 403 for another user's request, and 409 if it is closed."""
    signed_in, number = _signed_in(request), answer.request_number
    if signed_in and answer.user not in (None, signed_in["id"]):
        raise NotAssigned(f"You are signed in as {signed_in['id']!r}, so you cannot answer as {answer.user!r}.")
    if answer.request_created_at is not None:
        latest = await _latest(engine, run, task_id, map_index)
        if latest.created_at != answer.request_created_at:
            raise RequestClosed(f"Task {task_id!r} has made another request since then. Read that one, and answer it.")
        number = latest.number if number is None else number
    done = await engine.answer(
        *(run.dag_id, run.run_id, task_id, answer.chosen_options),
        params=answer.params_input,
        user=signed_in or answer.user,
        map_index=map_index,
        number=number,
    )
    shown = {name: getattr(done, name) for name in ("responded_at", "chosen_options", "params_input")}
    return reply({"responded_by": done.responded_by_user, **shown})


def _signed_in(request: Request) -> HITLUser | None:
    user = caller_of(request).user
    return None if user is None else as_user(user, InvalidRequest)


async def _latest(engine: Engine, run: Run, task_id: str, map_index: int) -> InputRequest:
    await engine.task_instance(run, task_id, map_index)
    page = await engine.input_requests(
        run.dag_id, run.run_id, task_id=task_id, map_index=map_index, state=None, newest_first=True, limit=1
    )
    if not page.items:
        raise AirflowNotFoundException(f"Task {task_id!r} of run {run.run_id!r} has not requested input.")
    return page.items[0]


async def _shown(engine: Engine, requests: Sequence[InputRequest]) -> list[dict[str, Any]]:
    """Without any whose run has just been deleted."""
    found = await instances_named(engine, [(one.dag_id, one.run_id, one.task_id, one.map_index) for one in requests])
    requests = list(compress(requests, found))
    instances = await shown_instances(engine, [instance for instance in found if instance])
    return [
        {name: getattr(one, name, None) for name in Detail.model_fields}
        | {
            "task_instance": instance,
            "request_number": one.number,
            "request_state": one.state,
            "response_received": one.responded_at is not None,
            "params_input": one.params_input or {},
        }
        for one, instance in zip(requests, instances, strict=True)
    ]
