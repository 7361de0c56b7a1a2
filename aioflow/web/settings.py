"""Routes for variables, connections and pools. A secret can be written and never read.

A revision is a keyed digest of the stored value: it needs no column, and confirms no guess at a secret.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, Generic, Literal, TypeVar
from weakref import WeakKeyDictionary

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from aioflow.engine.api.engine import Engine
from aioflow.engine.api.front_ends import (
    check_unchanged,
    dags_using_pool,
    edit_connection,
    edit_pool,
    edit_variable,
    keyed_digest,
    suggest,
)
from aioflow.engine.api.variables import PoolInfo, VariableInfo
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.settings.connection import Connection
from aioflow.secrets.masking import is_sensitive, mask
from aioflow.web import filters, shapes
from aioflow.web.secret_fields import Shown, refuse_masked, restored, shown
from aioflow.web.wire import Body, Id, Name, Paging, Search, TheEngine, listing, reply

T = TypeVar("T")

router = APIRouter(tags=["Settings"])

Mask = Annotated[list[str] | None, Query(description="Change only these fields.")]
Slots = Annotated[int, Field(ge=-1, lt=2**31, description="-1 for no limit.")]

_CONNECTION_TEXTS = ("description", "host", "login", "password", "schema", "extra")
# Held from reading an entry to storing its edit. Between processes, the leader checks that its value has not changed.
_EDITING: WeakKeyDictionary[Engine, asyncio.Lock] = WeakKeyDictionary()


class SettingFilter(Paging):
    search: Search = Field("", description="Words that are all in what is shown of it. Secrets are not searched.")


class Edit(Body):
    """A field that is left out stays as it is."""

    revision: str | None = Field(None, description="As it was read. The status is 409 if it has changed since.")


class SecretEdit(Edit):
    unchanged: list[str] | None = Field(
        None,
        description="Those of its `secrets` to keep, in the fields that are sent. "
        "By default, as for Airflow's clients, those that are sent back exactly as they were shown.",
    )
    secrets: list[str] | None = Field(None, description="Not used. It lets a reply be sent back whole.")


class VariableFilter(SettingFilter):
    variable_key_pattern: filters.Pattern = None
    variable_key_prefix_pattern: Search | None = None
    order_by: Literal["key", "-key"] = "key"


class ConnectionFilter(SettingFilter):
    connection_id_pattern: filters.Pattern = None
    connection_id_prefix_pattern: Search | None = None
    order_by: Literal["connection_id", "-connection_id"] = "connection_id"


class PoolFilter(SettingFilter):
    pool_name_pattern: filters.Pattern = None
    pool_name_prefix_pattern: Search | None = None
    order_by: Literal["name", "-name"] = "name"


class VariableBody(Body):
    key: Name
    value: Any = Field(description="Text, or anything else to be stored as JSON.")
    description: str | None = None


class VariableChange(SecretEdit):
    key: Name | None = None
    value: Any = Field(None, description="Text, or anything else to be stored as JSON.")
    description: str | None = None


class ConnectionFields(Body):
    description: str | None = None
    host: str | None = None
    login: str | None = None
    password: str | None = None
    schema_: str | None = Field(None, alias="schema")
    port: int | None = Field(None, ge=0, le=65535)
    extra: str | None = None


class ConnectionBody(ConnectionFields):
    connection_id: Name
    conn_type: Name


class ConnectionChange(ConnectionFields, SecretEdit):
    connection_id: Name | None = None
    conn_type: Name = ""


class PoolBody(Body):
    name: Name
    slots: Slots
    description: str | None = None
    include_deferred: Literal[False] = False


class PoolChange(Edit):
    pool: Name | None = None
    slots: Slots | None = None
    description: str | None = None
    include_deferred: Literal[False] | None = None


@dataclass(frozen=True)
class Kind(Generic[T]):
    """How the routes find and show one kind of setting."""

    noun: str
    stored: Callable[[Engine], Awaitable[list[T]]]
    name_of: Callable[[T], str]
    shown: Callable[[T], dict[str, Any]]
    revision: Callable[[Engine, T], str]

    async def by_name(self, engine: Engine) -> dict[str, T]:
        return {self.name_of(entry): entry for entry in await self.stored(engine)}

    def record(self, engine: Engine, entry: T) -> dict[str, Any]:
        return self.shown(entry) | {"revision": self.revision(engine, entry)}

    async def page(self, engine: Engine, asked: SettingFilter, field: str, order: str) -> Response:
        wanted = filters.conditions(asked, {field: field})
        found = filters.chosen(await self.stored(engine), wanted, [order], lambda entry, _: self.name_of(entry))
        if asked.search:
            found = [entry for entry in found if filters.has_words(asked.search, *self._texts(entry))]
        return listing(f"{self.noun}s", [self.record(engine, entry) for entry in asked.of(found)], len(found))

    def _texts(self, entry: T) -> list[str]:
        return [mask(value) for value in self.shown(entry).values() if isinstance(value, str)] + [self.name_of(entry)]

    @asynccontextmanager
    async def editing(self, engine: Engine, name: str, edit: Edit) -> AsyncIterator[T]:
        async with _EDITING.setdefault(engine, asyncio.Lock()):
            old = await self.find(engine, name)
            if edit.revision is not None:
                check_unchanged(self.noun, {name: edit.revision}, lambda _: self.revision(engine, old))
            yield old

    async def find(self, engine: Engine, name: str) -> T:
        if name not in (entries := await self.by_name(engine)):
            raise AirflowNotFoundException(f"There is no {self.noun} {name!r}. {suggest(name, list(entries))}")
        return entries[name]

    async def show(self, engine: Engine, name: str, status: int = 200) -> Response:
        return reply(self.record(engine, await self.find(engine, name)), status)

    async def refuse_taken(self, engine: Engine, name: str) -> None:
        if name in await self.by_name(engine):
            advice = "Change that one, or choose another name."
            raise HTTPException(409, f"There is already a {self.noun} {name!r}. {advice}")


def _variable_texts(variable: VariableInfo) -> dict[str, Shown]:
    value = shown("value", variable.value, is_sensitive(variable.key))
    return {"value": value, "description": shown("description", variable.description or "")}


def _connection_texts(connection: Connection) -> dict[str, Shown]:
    texts = {name: getattr(connection, name) or "" for name in _CONNECTION_TEXTS}
    return {name: shown(name, text, name == "password" and bool(text)) for name, text in texts.items()}


def _with_secrets(texts: dict[str, Shown]) -> dict[str, Any]:
    places = [place for text in texts.values() for place in text.secrets]
    return {name: text.text or None for name, text in texts.items()} | {"secrets": places}


def _variable(variable: VariableInfo) -> dict[str, Any]:
    texts = _variable_texts(variable)
    return {"key": variable.key, **_with_secrets(texts), "value": texts["value"].text, "is_encrypted": True}


def _connection(connection: Connection) -> dict[str, Any]:
    plain = {"connection_id": connection.conn_id, "conn_type": connection.conn_type or "", "port": connection.port}
    return plain | _with_secrets(_connection_texts(connection))


def _pool(pool: PoolInfo) -> dict[str, Any]:
    return {
        "name": pool.name,
        "slots": pool.slots,
        "description": pool.description,
        "include_deferred": False,
        "occupied_slots": pool.used,
        "running_slots": pool.used,
        "queued_slots": 0,
        "scheduled_slots": pool.waiting,
        "deferred_slots": 0,
        "open_slots": -1 if pool.slots < 0 else max(pool.slots - pool.used, 0),
    }


def _variable_revision(engine: Engine, variable: VariableInfo) -> str:
    return keyed_digest(engine, json.dumps([variable.key, variable.value, variable.description or ""]))


def _connection_revision(engine: Engine, connection: Connection) -> str:
    return keyed_digest(engine, connection.conn_id + connection.to_json())


def _pool_revision(_: Engine, pool: PoolInfo) -> str:
    return hashlib.blake2b(json.dumps([pool.slots, pool.description]).encode(), digest_size=12).hexdigest()


VARIABLES: Kind[VariableInfo] = Kind("variable", Engine.variables, attrgetter("key"), _variable, _variable_revision)
CONNECTIONS: Kind[Connection] = Kind(
    "connection", Engine.connections, attrgetter("conn_id"), _connection, _connection_revision
)
POOLS: Kind[PoolInfo] = Kind("pool", Engine.pools, attrgetter("name"), _pool, _pool_revision)


@router.get("/variables", response_model=shapes.Variables)
async def get_variables(engine: TheEngine, asked: Annotated[VariableFilter, Query()]) -> Response:
    return await VARIABLES.page(engine, asked, "variable_key", asked.order_by)


@router.get("/variables/{variable_key}", response_model=shapes.Variable)
async def get_variable(engine: TheEngine, variable_key: Id) -> Response:
    return await VARIABLES.show(engine, variable_key)


@router.post("/variables", status_code=201, response_model=shapes.Variable)
async def post_variable(engine: TheEngine, body: VariableBody) -> Response:
    await VARIABLES.refuse_taken(engine, body.key)
    variable = VariableInfo(body.key, _as_text(body.value), body.description)
    refuse_masked("value", variable.value)
    await engine.set_variables([variable])
    return reply(VARIABLES.record(engine, variable), 201)


@router.patch("/variables/{variable_key}", response_model=shapes.Variable)
async def patch_variable(
    engine: TheEngine, variable_key: Id, body: VariableChange, update_mask: Mask = None
) -> Response:
    """Text is stored as it is given, with the secrets that are `unchanged` put back."""
    async with VARIABLES.editing(engine, variable_key, body) as old:
        changes = _changes(body, update_mask, "key", variable_key)
        if "value" in changes:
            changes["value"] = _as_text(changes["value"])
        changes = {name: text or "" for name, text in _restored(changes, _variable_texts(old), body).items()}
        await edit_variable(engine, old, changes.get("value", old.value), changes.get("description"))
    return await get_variable(engine, variable_key)


@router.delete("/variables/{variable_key}", status_code=204)
async def delete_variable(engine: TheEngine, variable_key: Id) -> None:
    await VARIABLES.find(engine, variable_key)
    await engine.delete_variable(variable_key)


@router.get("/connections", response_model=shapes.Connections)
async def get_connections(engine: TheEngine, asked: Annotated[ConnectionFilter, Query()]) -> Response:
    return await CONNECTIONS.page(engine, asked, "connection_id", asked.order_by)


@router.get("/connections/{connection_id}", response_model=shapes.Connection)
async def get_connection(engine: TheEngine, connection_id: Id) -> Response:
    return await CONNECTIONS.show(engine, connection_id)


@router.post("/connections", status_code=201, response_model=shapes.Connection)
async def post_connection(engine: TheEngine, body: ConnectionBody) -> Response:
    await CONNECTIONS.refuse_taken(engine, body.connection_id)
    refuse_masked("password", body.password)
    refuse_masked("extra", body.extra)
    connection = Connection.from_dict(_changes(body, None, "connection_id", body.connection_id), body.connection_id)
    await engine.set_connection(body.connection_id, connection)
    return reply(CONNECTIONS.record(engine, connection), 201)


@router.patch("/connections/{connection_id}", response_model=shapes.Connection)
async def patch_connection(
    engine: TheEngine, connection_id: Id, body: ConnectionChange, update_mask: Mask = None
) -> Response:
    """Text is stored as it is given, with the secrets that are `unchanged` put back."""
    async with CONNECTIONS.editing(engine, connection_id, body) as old:
        changes = _restored(_changes(body, update_mask, "connection_id", connection_id), _connection_texts(old), body)
        await edit_connection(engine, old, Connection.from_dict(old.to_dict() | changes, connection_id))
    return await get_connection(engine, connection_id)


@router.delete("/connections/{connection_id}", status_code=204)
async def delete_connection(engine: TheEngine, connection_id: Id) -> None:
    await CONNECTIONS.find(engine, connection_id)
    await engine.delete_connection(connection_id)


@router.get("/pools", response_model=shapes.Pools)
async def get_pools(engine: TheEngine, asked: Annotated[PoolFilter, Query()]) -> Response:
    return await POOLS.page(engine, asked, "pool_name", asked.order_by)


@router.get("/pools/{pool_name}", response_model=shapes.Pool)
async def get_pool(engine: TheEngine, pool_name: Id) -> Response:
    return await POOLS.show(engine, pool_name)


@router.get("/pools/{pool_name}/use", response_model=shapes.PoolUse)
async def get_pool_use(engine: TheEngine, pool_name: Id) -> Response:
    """The pool, with the DAGs whose tasks name it."""
    pool = POOLS.record(engine, await POOLS.find(engine, pool_name))
    return reply(pool | {"dag_ids": await dags_using_pool(engine, pool_name)})


@router.post("/pools", status_code=201, response_model=shapes.Pool)
async def post_pool(engine: TheEngine, body: PoolBody) -> Response:
    await POOLS.refuse_taken(engine, body.name)
    await engine.set_pool(body.name, body.slots, body.description or "")
    return await POOLS.show(engine, body.name, 201)


@router.patch("/pools/{pool_name}", response_model=shapes.Pool)
async def patch_pool(engine: TheEngine, pool_name: Id, body: PoolChange, update_mask: Mask = None) -> Response:
    async with POOLS.editing(engine, pool_name, body) as old:
        changes = _changes(body, update_mask, "pool", pool_name)
        slots = old.slots if changes.get("slots") is None else changes["slots"]
        await edit_pool(engine, old, slots, changes.get("description", old.description) or "")
    return await get_pool(engine, pool_name)


@router.delete("/pools/{pool_name}", status_code=204)
async def delete_pool(engine: TheEngine, pool_name: Id) -> None:
    """Tasks that name it wait until it exists again. The default pool only loses its limit."""
    await POOLS.find(engine, pool_name)
    await engine.delete_pool(pool_name)


def _changes(body: Body, update_mask: list[str] | None, name_field: str, name: str) -> dict[str, Any]:
    given = {
        field.alias or attribute: getattr(body, attribute)
        for attribute, field in type(body).model_fields.items()
        if attribute in body.model_fields_set and attribute not in SecretEdit.model_fields
    }
    if given.pop(name_field, None) not in (None, name):
        raise InvalidRequest(
            f"The {name_field} in the body is not {name!r}. To rename it, add one and delete the other."
        )
    chosen = given if update_mask is None else {field for listed in update_mask for field in listed.split(",")}
    fields = [field.alias or attribute for attribute, field in type(body).model_fields.items()]
    if unknown := set(chosen) - set(fields):
        raise InvalidRequest(f"update_mask names {min(unknown)!r}, which is not one of: {', '.join(fields)}.")
    return {field: value for field, value in given.items() if field in chosen}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _restored(changes: dict[str, Any], texts: dict[str, Shown], edit: SecretEdit) -> dict[str, Any]:
    if unknown := set(edit.unchanged or ()).difference(*(text.secrets for text in texts.values())):
        raise InvalidRequest(f"body.unchanged: It has no secret at {min(unknown)!r}. Read it again to see its secrets.")
    return changes | {
        name: restored(name, changes[name], text, edit.unchanged) for name, text in texts.items() if name in changes
    }
