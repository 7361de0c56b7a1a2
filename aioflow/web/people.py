"""Routes for people: who is signed in, signing out, named tokens and the audit trail."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from aioflow.engine.api.access import AuditEntry
from aioflow.engine.api.front_ends import sign_out
from aioflow.exceptions import InvalidRequest
from aioflow.model.support.access import Role
from aioflow.web import filters, shapes
from aioflow.web.guard import caller_of
from aioflow.web.shapes import Word
from aioflow.web.sign_in import COOKIE_SECONDS
from aioflow.web.wire import Body, Id, Name, Paging, Search, TheEngine, listing, reply

router = APIRouter(tags=["People"])


class Me(BaseModel):
    name: Word
    role: Role
    can_sign_out: bool = Field(description="False with a bearer token, or under a host's own login.")


class NamedToken(BaseModel):
    name: Word
    role: Role
    created_by: str
    created_at: datetime
    expires_at: datetime | None


class NamedTokens(BaseModel):
    tokens: list[NamedToken]
    total_entries: int


class TokenFilter(Paging):
    search: Search = Field("", description="Words that are all in the name or the role.")


class NewToken(Body):
    name: Name
    role: Role = Role.VIEWER
    expires_in: Name | None = Field(None, description="A period, such as `90d`. By default it never expires.")


class MadeToken(BaseModel):
    name: str
    token: str = Field(description="This is the only time that it is shown.")


class EventLog(BaseModel):
    event_log_id: int
    when: datetime
    event: Word
    owner: str
    role: Role
    via: Word
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    details: dict[str, Any]
    extra: str = Field(description="The details as JSON text, which is where Airflow has them.")


class EventLogs(shapes.Searched):
    event_logs: list[EventLog]


class EventLogFilter(Paging):
    search: Search = Field("", description="Words that are all in the owner, the event, an id or a detail.")
    owner: Name | None = None
    event: Name | None = None
    dag_id: Name | None = None
    run_id: Name | None = None
    after: datetime | None = None
    before: datetime | None = None
    scan: filters.Scan = None
    order_by: Literal["-when"] = "-when"


@router.get("/me", response_model=Me)
async def get_me(request: Request) -> Response:
    caller = caller_of(request)
    return reply({"name": caller.actor.name, "role": caller.actor.role, "can_sign_out": bool(caller.session)})


@router.delete("/me/session", status_code=204)
async def delete_session(request: Request, engine: TheEngine) -> None:
    """Sign this browser out. A copy of its cookie stops working too. The token stays valid."""
    if not (session := caller_of(request).session):
        raise InvalidRequest("There is no session to end. Revoke the token, or sign out of the app that let you in.")
    await sign_out(engine, session, COOKIE_SECONDS)


@router.get("/tokens", response_model=NamedTokens)
async def get_tokens(engine: TheEngine, asked: Annotated[TokenFilter, Query()]) -> Response:
    found = await engine.tokens(asked.search)
    return listing("tokens", list(map(asdict, asked.of(found))), len(found))


@router.post("/tokens", status_code=201, response_model=MadeToken)
async def post_token(engine: TheEngine, asked: NewToken) -> Any:
    return {"name": asked.name, "token": await engine.create_token(asked.name, asked.role, expires_in=asked.expires_in)}


@router.delete("/tokens/{name}", status_code=204)
async def delete_token(engine: TheEngine, name: Id) -> None:
    """Revoke it, along with its sessions and event streams."""
    if not await engine.revoke_token(name):
        raise HTTPException(404, f"There is no token {name!r}.")


@router.get("/eventLogs", response_model=EventLogs)
async def get_event_logs(engine: TheEngine, asked: Annotated[EventLogFilter, Query()]) -> Response:
    """The audit trail, latest first, under Airflow's names."""
    page = await engine.audit(
        asked.search,
        actor=asked.owner,
        action=asked.event,
        dag_id=asked.dag_id,
        run_id=asked.run_id,
        since=asked.after,
        until=asked.before,
        scan=asked.scan,
        limit=asked.limit,
        offset=asked.offset,
    )
    return listing("event_logs", list(map(_event_log, page.items)), page.total, page.capped, page.next_scan)


def _event_log(entry: AuditEntry) -> dict[str, Any]:
    return {
        "event_log_id": entry.id,
        "when": entry.at,
        "event": entry.action,
        "owner": entry.actor,
        **{name: getattr(entry, name) for name in ("role", "via", "dag_id", "run_id", "details")},
        "task_id": entry.details.get("task_id"),
        "extra": json.dumps(entry.details),
    }
