"""What the routes share: parameter types with their limits, and replies with secrets masked."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache
from inspect import cleandoc
from typing import Annotated, Any, TypeVar

from fastapi import Depends, HTTPException, Request, Response
from markdown_it import MarkdownIt
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.run import Run
from aioflow.secrets.masking import holds_secret, mask, mask_record, masked_json
from aioflow.web.guard import SLASH
from aioflow.web.masked_replies import masked_as

T = TypeVar("T")

MAX_PAGE = 1000
EVERY = "~"
NOT_TAKEN = "aioflow does not take this, and will not ignore it. /openapi.json lists what it takes"

Id = Annotated[str, AfterValidator(lambda name: name.replace(SLASH, "/"))]
Name = Annotated[str, Field(min_length=1, max_length=250, pattern=r"^[^\x00-\x1f]+$")]
Search = Annotated[str, Field(max_length=250)]
Number = Annotated[int, Field(ge=0, lt=2**31)]
MapIndex = Annotated[int, Field(ge=-1, lt=2**31)]


class Body(BaseModel):
    """A field or filter that is not known is refused, since ignoring it would change what the call means."""

    model_config = ConfigDict(extra="forbid")


class Paging(Body):
    limit: int = Field(50, ge=0, le=MAX_PAGE)
    offset: Number = 0

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.limit]


async def _engine(request: Request) -> Any:
    return request.app.state.engine


TheEngine = Annotated[Engine, Depends(_engine)]


async def _run(engine: TheEngine, dag_id: Id, dag_run_id: Id) -> Run:
    return await engine.get_run(dag_id, dag_run_id)


TheRun = Annotated[Run, Depends(_run)]


async def refuse_unknown_parameters(request: Request) -> None:
    """FastAPI ignores them, so a misspelt `map_index` would turn a call about one instance into one about all."""
    if not request.query_params:
        return
    # Airflow's clients may send `update_mask` with any change, also where the body has just one field.
    taken = {"update_mask"} if request.method == "PATCH" else set()
    lists = set(taken)
    for parameter in request.scope["route"].dependant.query_params:
        kind = parameter.field_info.annotation
        fields = kind.model_fields if type(kind) is type(Body) else {parameter.alias: parameter.field_info}
        taken.update(fields)
        lists.update(name for name, field in fields.items() if "list[" in str(field.annotation))
    for name in taken - lists:
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"query.{name}: This takes one value. Make a call for each.")
    if unknown := request.query_params.keys() - taken:
        raise HTTPException(422, f"query.{min(unknown)}: {NOT_TAKEN}")


def unless_every(name: str) -> str | None:
    return None if name == EVERY else name


def as_json(value: Any) -> str:
    return masked_json(value, _to_json)


class _MaskedReply(Response):
    """It is masked as it is sent, since only then is its route known, and so its shape."""

    def __init__(self, value: Any, status: int, headers: Mapping[str, str] | None) -> None:
        super().__init__(None, status, headers, "application/json")
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shape = getattr(scope.get("route"), "response_model", None) if self.status_code < 400 else None
        self.body = _to_json(masked_as(self._value, shape) if shape else mask_record(self._value)).encode()
        self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # One search of the whole text costs far less than one of each string.
    if holds_secret(text := _to_json(value)):
        return _MaskedReply(value, status, headers)
    return Response(text, status, headers, "application/json")


def listing(
    name: str, items: Sequence[Any], total: int, capped: bool = False, next_scan: str | None = None, **more: Any
) -> Response:
    limits = ({"total_entries_limit": total} if capped else {}) | ({"next_scan": next_scan} if next_scan else {})
    return reply({name: items, "total_entries": total, **limits, **more})


def seconds_between(start: datetime | None, end: datetime | None) -> float | None:
    return (end - start).total_seconds() if start and end else None


def markdown_html(text: str | None) -> str | None:
    """HTML in the text stays text, a link cannot be a script, and an image is a link, so that nothing is fetched."""
    return _rendered(mask(text)) if text else None


@lru_cache(256)
def _rendered(text: str) -> str:
    return str(_markdown().render(cleandoc(text)))


@cache
def _markdown() -> MarkdownIt:
    return MarkdownIt("js-default").disable("image")


_to_json = json.JSONEncoder(separators=(",", ":"), default=datetime.isoformat).encode
