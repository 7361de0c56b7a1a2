"""The engine's methods for named tokens and the audit trail."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from aioflow.engine.api.base import EngineBase
from aioflow.engine.node.tokens import Tokens
from aioflow.engine.support.commands import this_process
from aioflow.engine.support.config import retention
from aioflow.exceptions import InvalidRequest
from aioflow.model.support.access import ACTOR, Actor, Role, acting, role_named
from aioflow.secrets.masking import mask, mask_value
from aioflow.store.database import storable
from aioflow.store.pages import Page
from aioflow.store.queries.access import AuditRow
from aioflow.store.records import moment, moment_if, timestamp

# Scanners for leaked secrets find a token by this, and no other text is looked up in the store.
TOKEN_PREFIX = "aioflow_"
_NAME = re.compile(r"\w[\w.@+-]{0,99}")


@dataclass(frozen=True, slots=True)
class TokenInfo:
    """A named token, without its text."""

    name: str
    role: Role
    created_by: str
    created_at: datetime
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One change, and who made it."""

    id: int
    at: datetime
    actor: str
    role: Role
    via: str
    """How the actor's name is known: token, login (a host's `authenticate`), cli or library."""
    action: str
    """Such as trigger, clear, pause or set_variables."""
    dag_id: str | None
    run_id: str | None
    details: dict[str, Any]
    """Names and choices, such as `task_ids`. Never a conf, a payload, or the value of a variable or a connection."""


class AccessMethods(EngineBase):
    async def create_token(
        self, name: str, role: Role | str = Role.VIEWER, *, expires_in: timedelta | str | None = None
    ) -> str:
        """Make a token for the web UI and the REST API, and give its text. Only a hash is stored, so keep the text.

        `name` is up to 100 letters, digits and `_.@+-`, and must be free. `expires_in` is a period, such as "90d".
        """
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidRequest(
                f"A token's name is up to 100 letters, digits and _.@+-, and begins with no sign, unlike {name!r:.80}."
            )
        try:
            lifetime = None if expires_in is None else retention(expires_in)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"A token cannot expire in {expires_in!r:.80}: {error}.") from None
        text, actor = TOKEN_PREFIX + secrets.token_urlsafe(32), _someone()
        with acting(actor):
            await self._submit(
                Tokens.create,
                name=name,
                role=str(role_named(role)),
                digest=digest_of(text),
                lifetime=lifetime,
                made_by=storable(actor.name),
            )
        return text

    async def revoke_token(self, name: str) -> bool:
        """End a token in every process, with the browsers' sessions and the event streams that it has opened.

        False if there was none.
        """
        with acting(_someone()):
            return await self._submit(Tokens.revoke, name=storable(str(name)))

    async def tokens(self, search: str = "") -> list[TokenInfo]:
        """The named tokens, by name. Each word of `search` is in the name or the role."""
        return [
            TokenInfo(row.name, Role(row.role), row.made_by, moment(row.made_at), moment_if(row.expires))
            for row in await self._store.access.tokens()
            if all(word in f"{row.name} {row.role}".lower() for word in search.lower().split())
        ]

    async def audit(
        self,
        search: str = "",
        *,
        actor: str | None = None,
        action: str | None = None,
        dag_id: str | None = None,
        run_id: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        scan: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> Page[AuditEntry]:
        """Who changed what, latest first. Each word of `search` is in the actor, the action, an id or a detail.

        It has the changes made through the web UI, the REST API, the command line and `acting_as`, and all changes to
        tokens. Pruning deletes entries as old as the runs that it deletes. The count stops at 10,000.
        `scan` lists a slice at a time, as it does for `runs()`.
        """
        first, last = (None if when is None else timestamp(when, "A time") for when in (since, until))
        equal = {"actor": actor, "action": action, "dag_id": dag_id, "run_id": run_id}
        page = await self._store.access.audit(search.split(), equal, first, last, scan, limit, offset)
        return page.holding(list(map(_entry, page.items)))


def digest_of(token: str) -> str:
    """A token is 256 random bits, so no guess can be checked against its hash, and a slow one would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _someone() -> Actor:
    return ACTOR.get() or Actor(this_process(), Role.ADMIN, "library")


def _entry(row: AuditRow) -> AuditEntry:
    who = mask(row.actor), Role(row.role), row.via
    details = {name: mask_value(value) for name, value in json.loads(row.details).items()}
    return AuditEntry(row.id, moment(row.at), *who, row.action, row.dag_id or None, row.run_id or None, details)
