"""The web UI and the REST API, as an ASGI app. It needs the `web` extra."""

from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING

from aioflow.exceptions import MissingExtra
from aioflow.model.support.access import Role, role_named

if TYPE_CHECKING:
    from fastapi import FastAPI

    from aioflow.engine.api.engine import Engine
    from aioflow.web.sign_in import Authenticate

__all__ = ["create_app"]


def create_app(
    engine: "Engine",
    *,
    token: str | None = None,
    authenticate: "Authenticate | None" = None,
    default_role: Role | str = Role.ADMIN,
    allowed_hosts: Collection[str] = (),
) -> "FastAPI":
    """The app for an engine that the caller runs. Give it either a `token` or your own `authenticate(request)`.

    `token` has the role admin. Beside it, the app takes the named tokens of `engine.create_token`.
    `authenticate` returns a true value to let the request in, a false one to refuse it, or a `Response` to send
    instead. A true value may be a `Role`, or a dict such as `{"id": "u7", "name": "On call", "role": "operator"}`,
    whose `id` goes into the audit trail. Whoever is let in without one of the three roles has `default_role`.
    The Host header must be localhost, an IP address, the host of the engine's `base_url` or in `allowed_hosts`.
    """
    if not all(map(find_spec, ("fastapi", "markdown_it", "uvicorn"))):
        raise MissingExtra("The web UI", "web")
    from aioflow.web.app import build

    return build(engine, token, authenticate, role_named(default_role), allowed_hosts)
