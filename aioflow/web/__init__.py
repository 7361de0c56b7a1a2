"""The web UI and the REST API, as an ASGI app. It needs the `web` extra.

It is the everyday part of Airflow's `/api/v2`, so `apache-airflow-client` works with it. In a list's address, `~`
stands for every DAG or run. Write a slash in an id as `%2F`. A request's body may have 1 MB.

A page has 50 items, or up to 1,000. Runs and task instances are counted up to 10,000, and `total_entries_limit` then
says so. `limit=0` counts them all. A `_pattern` is found anywhere and in any case, with `%` and `_` as in SQL and `|`
for "or". A `_prefix_pattern` is literal. In `order_by`, `-` descends.

Replies are masked, except for ids. Passwords and sensitive variables read as `***`, and sending that back keeps them. A
change is refused if the browser says that it comes from another origin.

Unlike in Airflow:

- A parameter or a field that aioflow lacks is refused with 422. Among them are `include_past`, `include_future`, a
  trigger's own data interval, and cursors.
- The same run id and `conf` again give the same run. Another `conf` or `logical_date` is 409.
- One call clears the tasks of one run. Runs and DAGs cannot be deleted, and XComs cannot be written.
- Across runs, only the task instances that have a state are listed. `dag_versions` is empty.
- A backfill cannot run backwards, and is paused only with its DAG.
"""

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
