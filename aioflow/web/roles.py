"""Which role each address needs. The leader checks each command again, whichever route sent it."""

from aioflow.model.support.access import Role

API = "/api/v2/"
OPEN_PATHS = ("/health", "/api/v2/monitor/health", "/auth/token")

# The roles for reading and for changing, by the first step of a path in the API. Any other path needs an admin.
_AREAS = {
    **dict.fromkeys(
        (
            *("version", "dags", "dagTags", "dagSources", "importErrors", "backfills", "schedules", "assets"),
            *("waits", "signals", "events", "changes", "pools", "limits", "processes", "notes", "attention"),
        ),
        (Role.VIEWER, Role.OPERATOR),
    ),
    "me": (Role.VIEWER, Role.VIEWER),
    **dict.fromkeys(("variables", "connections", "eventLogs"), (Role.OPERATOR, Role.ADMIN)),
}


def role_for(method: str, path: str) -> Role:
    reads = method in ("GET", "HEAD")
    if path.startswith(API):
        to_read, to_change = _AREAS.get(path.removeprefix(API).partition("/")[0], (Role.ADMIN, Role.ADMIN))
        return to_read if reads else to_change
    is_page = path in ("/", "/openapi.json") or path.startswith("/static/")
    return Role.VIEWER if reads and is_page else Role.ADMIN
