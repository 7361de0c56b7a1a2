"""The app, put together: the guard, the routes, the pages, and the engine's errors as HTTP statuses."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.responses import FileResponse

from aioflow import exceptions
from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import config_of
from aioflow.model.support.access import Role
from aioflow.web import (
    assets,
    attention,
    backfills,
    dags,
    input_requests,
    limits,
    live,
    messages,
    notes,
    people,
    processes,
    runs,
    schedules,
    settings,
    shapes,
    steps,
    task_output,
    tasks,
)
from aioflow.web.guard import Guard
from aioflow.web.roles import OPEN_PATHS, role_for
from aioflow.web.sign_in import STATIC, Authenticate, Login, Token
from aioflow.web.wire import NOT_TAKEN, Body, TheEngine, refuse_unknown_parameters, reply

_STATUSES = (
    (exceptions.AirflowNotFoundException, 404),
    (exceptions.RunConflict, 409),
    (exceptions.EditConflict, 409),
    (exceptions.RequestClosed, 409),
    (exceptions.RunEnded, 409),
    (exceptions.NotAssigned, 403),
    (exceptions.NotAllowed, 403),
    (exceptions.InvalidRequest, 400),
    (exceptions.EngineStopped, 503),
    (exceptions.StoreError, 503),
)
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": shapes.Problem, "description": "The request was refused, and nothing was changed."},
    503: {"model": shapes.Problem, "description": "The engine is not running, or its store cannot be read."},
}

public = APIRouter(tags=["Service"])


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Each operation's `x-role` is the least role that may use it."""
        document = super().openapi()
        for path, operations in document["paths"].items():
            for method, operation in () if path in OPEN_PATHS else operations.items():
                operation["x-role"] = str(role_for(method.upper(), path))
        return document


class Credentials(Body):
    username: str = ""
    password: str


@public.get("/api/v2/monitor/health", response_model=shapes.Health)
@public.get("/health", include_in_schema=False)
async def get_health(engine: TheEngine) -> Response:
    """Needs no token. The status is 503 unless the store answers and some process leads."""
    health = await engine.health(ask_leader=False)
    store, leader = ({"status": "healthy" if well else "unhealthy"} for well in (health.store_ok, health.ok))
    return reply({"metadatabase": store, "scheduler": leader, "triggerer": leader}, 200 if health.ok else 503)


@public.post("/auth/token", status_code=201, response_model=shapes.AccessToken, responses=_PROBLEMS)
async def create_token(request: Request, login: Credentials) -> Any:
    """For clients that sign in as they do to Airflow: the password is an access token, and the name is not used."""
    token = request.app.state.token
    if token is None or await token.holder_of(login.password) is None:
        raise HTTPException(401, "The password must be the access token.")
    return {"access_token": login.password}


def build(
    engine: Engine, token: str | None, authenticate: Authenticate | None, default_role: Role, hosts: Collection[str]
) -> FastAPI:
    if (token is None) == (authenticate is None):
        raise exceptions.InvalidRequest(
            "The web app can run any DAG, so it needs one kind of authentication. "
            "Give create_app either token='a long secret' or authenticate=your_function."
        )
    app = _App(
        title="aioflow",
        version=version("aioflow"),
        description="The everyday part of Airflow's REST API, with signals, waits and events.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.engine = engine
    app.state.token = None if token is None else Token(token, engine)
    app.state.closing = False
    own_host = urlsplit(config_of(engine).base_url).hostname or "localhost"
    allowed = [own_host, *([hosts] if isinstance(hosts, str) else hosts)]
    known = app.state.token if authenticate is None else Login(authenticate, default_role)
    app.add_middleware(Guard, engine=engine, people=known, allowed_hosts=allowed)
    for kind in (exceptions.AirflowException, AnyHTTPException, RequestValidationError):
        app.add_exception_handler(kind, _problem)

    app.include_router(public)
    # The guard does the checking. This only tells OpenAPI of it.
    bearer = [] if token is None else [Depends(HTTPBearer(auto_error=False))]
    dependencies = [*bearer, Depends(refuse_unknown_parameters)]
    # `steps` and `task_output` go before `tasks`, whose `{map_index}` would match their last words.
    for part in (
        dags,
        assets,
        backfills,
        schedules,
        runs,
        steps,
        task_output,
        tasks,
        input_requests,
        live,
        messages,
        settings,
        people,
        attention,
        notes,
        limits,
        processes,
    ):
        app.include_router(part.router, prefix="/api/v2", dependencies=dependencies, responses=_PROBLEMS)
    app.add_route("/", _front_page, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    return app


async def _front_page(request: Request) -> Response:
    return FileResponse(STATIC / "index.html")


async def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, AnyHTTPException):
        return reply({"detail": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        # FastAPI's own reply repeats the input, which may be a password.
        return reply({"detail": "; ".join(map(_fault, error.errors()[:5]))}, 422)
    return reply({"detail": str(error)}, next((status for kind, status in _STATUSES if isinstance(error, kind)), 400))


def _fault(error: dict[str, Any]) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"{where}: {NOT_TAKEN}"
    return f"{where}: {error['msg']}"
