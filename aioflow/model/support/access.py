"""Who is acting, and which role each command needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple

from aioflow.exceptions import InvalidRequest, NotAllowed


class Role(StrEnum):
    """What a person may do. Each role includes those before it.

    A `viewer` reads DAGs, runs, logs and XComs. An `operator` also steers work, sizes pools, and reads the audit trail
    and the masked variables and connections. An `admin` also changes variables, connections and tokens, and prunes.
    """

    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"

    def includes(self, other: "Role") -> bool:
        return _RANKS[self] >= _RANKS[other]


_RANKS = {role: rank for rank, role in enumerate(Role)}


class Actor(NamedTuple):
    name: str
    role: Role
    via: str
    """How the name is known: token, login, cli or library."""

    def require(self, role: Role) -> None:
        if not self.role.includes(role):
            raise NotAllowed(
                f"This needs the role {role}, and {self.name!r} has the role {self.role}. Ask an admin for that role."
            )


ACTOR: ContextVar[Actor | None] = ContextVar("aioflow.actor", default=None)
"""None for the program's own calls, which may do everything."""

# By wire name. A command that is not here needs an admin, so a new one is safe until someone has thought about it.
_NEEDED = {
    "sign_out": Role.VIEWER,
    "refused": Role.VIEWER,
    **dict.fromkeys(
        (
            *("trigger", "trigger_many", "cancel", "fail_run", "clear", "mark", "adopt_runs", "set_note"),
            *("set_paused", "unpause", "reload", "backfill", "cancel_backfill"),
            *("set_schedule", "update_schedule", "delete_schedule"),
            *("send", "post", "send_awaited", "check_now", "answer", "update_assets"),
            *("set_pools", "delete_pool", "end_rest"),
        ),
        Role.OPERATOR,
    ),
}


def authorise(actor: Actor, command: str) -> None:
    actor.require(_NEEDED.get(command, Role.ADMIN))


def role_named(name: object) -> Role:
    if not isinstance(name, str) or name not in _RANKS:
        raise InvalidRequest(f"There is no role {name!r:.80}. The roles are {', '.join(Role)}.")
    return Role(name)


@contextmanager
def acting(actor: Actor) -> Iterator[None]:
    before = ACTOR.set(actor)
    try:
        yield
    finally:
        ACTOR.reset(before)


@contextmanager
def acting_as(name: str, role: Role | str = Role.ADMIN) -> Iterator[None]:
    """Inside this block, changes made through an `Engine` or a `Client` go into the audit trail under `name`.

    One that `role` does not allow raises `NotAllowed`. Reading is not restricted.
    """
    if not isinstance(name, str) or not name.strip():
        raise InvalidRequest(f"acting_as needs the name of whoever acts, not {name!r:.80}.")
    with acting(Actor(name, role_named(role), "library")):
        yield
