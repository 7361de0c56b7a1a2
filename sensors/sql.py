"""Waiting for a query's answer, alone or as one key among many."""

import asyncio
import contextvars
import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from aioflow.connections import sql as database
from aioflow.connections.drivers import PostgresDriver, driver_for
from aioflow.connections.postgres_cursors import cut_after_query
from aioflow.exceptions import AirflowException, AirflowFailException
from aioflow.hooks.by_type import hook_for, provided_hook
from aioflow.hooks.sql import HOOKS, hook_class_for
from aioflow.model.host import Host, ambient, current_dialect, overridable
from aioflow.model.options import SensorOptions
from aioflow.model.runtime.checks import Check, NotYet, Nudge, Outage, Watch, frozen
from aioflow.model.runtime.context import instance_of
from aioflow.model.runtime.invoke import call, invoke
from aioflow.model.sensor import SharedSensor
from aioflow.model.settings.connection import Connection, get_connection
from aioflow.model.templates.untrusted import ReturnsContent

KEYS = "{keys}"

Row = tuple[Any, ...]

_NO_KEY: Any = type("NoKey", (), {"__repr__": lambda _: "no key"})()
_NO_ROW = NotYet("no row")
_log = logging.getLogger("aioflow.watches")


class SqlSensor(ReturnsContent, SharedSensor):
    """Waits until the first cell of the query's first row is true, or `success` accepts it.

    With `key`, the query has `IN ({keys})` and selects the key and then the cell. Waits then share queries.

    One query then serves 2,000 keys, and if only the key is selected a row is enough. A query that outlasts
    `query_timeout` is stopped, and counts as an outage.

    `listen` names a PostgreSQL channel whose notifications bring the check forward. Send the key as the payload, or
    nothing to have all keys checked. `key` and `listen` need one of the built-in databases.
    """

    template_fields = ("sql", "parameters", "key", "hook_params", "conn_id")
    template_ext = (".sql", ".hql")
    template_guards = {"sql": "sql"}
    ui_color = "#7c7287"

    def __init__(
        self,
        *,
        conn_id: str,
        sql: Any,
        parameters: Any = None,
        key: Any = _NO_KEY,
        success: Callable[[Any], Any] | None = None,
        failure: Callable[[Any], Any] | None = None,
        selector: Callable[[Row], Any] | None = None,
        fail_on_empty: bool = False,
        hook_params: Mapping[str, Any] | None = None,
        listen: str | None = None,
        query_timeout: Any = 300,
        **kwargs: Unpack[SensorOptions],
    ) -> None:
        super().__init__(**kwargs)
        for name, given in (("success", success), ("failure", failure), ("selector", selector)):
            if given is not None and not callable(given):
                raise self.refusal(f"has {name}={given!r}. Give a function.")
        self.conn_id = conn_id
        self.sql = sql
        self.parameters = parameters
        self._keyed = key is not _NO_KEY
        self.key = key if self._keyed else None
        self.success = success
        self.failure = failure
        self.selector = selector
        self.fail_on_empty = fail_on_empty
        self.hook_params = hook_params
        self.listen = listen
        self.query_timeout = self.seconds("query_timeout", query_timeout)

    def watch(self, context: Any) -> Watch:
        if not isinstance(self.sql, str):
            raise AirflowFailException(f"sql is a {type(self.sql).__name__}. Give one query, as text.")
        if self._keyed and self.sql.count(KEYS) != 1:
            raise AirflowFailException(
                f"A query with key= needs {KEYS} once, as in: SELECT id, paid FROM orders WHERE id IN ({KEYS})"
            )
        if self._keyed and (self.key is None or not isinstance(self.key, Hashable) or isinstance(self.key, tuple)):
            raise AirflowFailException(f"key is {self.key!r}. Give one value, such as a number or text.")
        if current_dialect().postgres_reads_first_query and cut_after_query(self.sql)[1] and self._is_postgres():
            raise AirflowFailException(
                "sql goes on after its first query, and Airflow's versions differ on which they read. Give one query."
            )
        if self.listen and not self._is_postgres():
            raise AirflowFailException(f"Only PostgreSQL has LISTEN, and {self.conn_id!r} is not one. Drop listen=.")
        kind = KeyedQuery if self._keyed else Query
        identity = frozen((self.parameters, self.hook_params))
        check = kind(
            self.conn_id, self.sql, identity, self.listen, self.query_timeout, self.parameters, self.hook_params
        )
        by_cell = self.success is None and self.failure is None and self.selector is None
        return Watch(check, self.key, _screen(self.fail_on_empty, by_cell, self._keyed))

    def _is_postgres(self) -> bool:
        return isinstance(driver_for(get_connection(self.conn_id)), PostgresDriver)

    @overridable
    async def judge(self, answer: Row, context: Any) -> Any:
        ti = instance_of(context, self)
        cell = _cell(answer, self._keyed) if self.selector is None else await call(ti, self.selector, answer)
        if self.failure is not None and await call(ti, self.failure, cell):
            raise AirflowException(f"The query gave {cell!r}, which `failure` takes as a failure.")
        verdict = bool(cell) if self.success is None else await call(ti, self.success, cell)
        return verdict or _gave(cell)


def _cell(row: Row, keyed: bool) -> Any:
    return row[0] if not keyed else row[1] if len(row) > 1 else True


def _gave(cell: Any) -> NotYet:
    return NotYet(f"the query gave {cell!r:.100}")


@functools.cache
def _screen(fail_on_empty: bool, by_cell: bool, keyed: bool) -> Callable[[Row], NotYet | None]:
    def screen(row: Row) -> NotYet | None:
        if not row and fail_on_empty:
            raise AirflowException("The query gave no row, and fail_on_empty is set.")
        if not row:
            return _NO_ROW
        return _gave(_cell(row, keyed)) if by_cell and not _cell(row, keyed) else None

    return screen


@dataclass(slots=True, unsafe_hash=True)
class Query(Check):
    """Its answer is the first row, or an empty one."""

    kind = "sql"
    concurrency = database.POLL_POOL_SIZE

    conn_id: str
    sql: str
    identity: Hashable = field(repr=False)
    channel: str | None
    seconds: float
    parameters: Any = field(compare=False, repr=False)
    hook_params: Mapping[str, Any] | None = field(compare=False, repr=False)

    @property
    def lane(self) -> Hashable:
        return "sql", self.conn_id

    @property
    def time_limit(self) -> float:
        return self.seconds

    def describe(self, key: Any) -> str:
        return f"{self.conn_id}: {' '.join(self.sql.split()):.200}"

    def subscribe(self, host: Host, nudge: Nudge) -> Callable[[], None] | None:
        if self.channel is None:
            return None
        return host.service(_Channels).join(host, self, lambda payload: nudge(self.keys_named(payload)))

    def keys_named(self, payload: str) -> list[Hashable] | None:
        return None

    async def ask(self, host: Host, keys: Sequence[Any]) -> Mapping[Any, Any]:
        connection = get_connection(self.conn_id)
        if connection.conn_type not in HOOKS and (row := await invoke(self._ask_provider, connection)) is not None:
            return {None: row}
        rows = await _fetch(self.connection(), self.sql, self.parameters, limit=1)
        return {None: rows[0] if rows else ()}

    def _ask_provider(self, connection: Connection) -> Row | None:
        """None if no installed provider knows this type of database."""
        if provided_hook(connection.conn_type) is None:
            return None
        return tuple(hook_for(connection, **(self.hook_params or {})).get_first(self.sql, self.parameters) or ())

    def connection(self) -> Connection:
        connection = get_connection(self.conn_id)
        if not self.hook_params:
            return connection
        return hook_class_for(connection)(self.conn_id, **self.hook_params).connection


class KeyedQuery(Query):
    """One query for many waits. Each key's answer is the first row that starts with it."""

    __slots__ = ()
    batch_size = 2000

    def describe(self, key: Any) -> str:
        return f"{self.conn_id}: key {key}"

    def keys_named(self, payload: str) -> list[Hashable] | None:
        if not payload:
            return None
        return [payload, int(payload)] if payload.isdecimal() and len(payload) < 100 else [payload]

    async def ask(self, host: Host, keys: Sequence[Any]) -> Mapping[Any, Any]:
        return await self._answers(self.connection(), keys, query_is_sound=False)

    async def _answers(self, connection: Connection, keys: Sequence[Any], query_is_sound: bool) -> dict[Any, Any]:
        try:
            rows = await _fetch(connection, *self._bind(connection, keys))
        except Outage:
            raise
        except Exception as error:
            if len(keys) == 1:
                return {keys[0]: error}
            if not query_is_sound:
                # If this fails too, the query is at fault and no key is.
                await _fetch(connection, *self._bind(connection, [None]))
        else:
            matched = {keys[0]: rows[0] if rows else ()} if len(keys) == 1 else _match(keys, rows)
            if matched is not None:
                return matched
        # Bisect to find the key that the database rejects, or returns in another spelling.
        middle = len(keys) // 2
        return await self._answers(connection, keys[:middle], True) | await self._answers(
            connection, keys[middle:], True
        )

    def _bind(self, connection: Connection, keys: Sequence[Any]) -> tuple[str, Any]:
        mark = driver_for(connection).placeholder
        # Once there are parameters, these drivers read every percent sign.
        sql = self.sql.replace("%", "%%") if mark == "%s" and not self.parameters else self.sql
        before, _, after = sql.partition(KEYS)
        if self.parameters and isinstance(self.parameters, Mapping):
            named = {f"aioflow_key_{number}": key for number, key in enumerate(keys)}
            marks = (f"%({name})s" if mark == "%s" else f":{name}" for name in named)
            return before + ", ".join(marks) + after, {**self.parameters, **named}
        given, at = list(self.parameters or ()), before.replace("%%", "").count(mark)
        return before + ", ".join([mark] * len(keys)) + after, [*given[:at], *keys, *given[at:]]


def _match(keys: Sequence[Any], rows: list[Row]) -> dict[Any, Row] | None:
    """Pair them by their text, since a template gives "7" for 7. `None` if some row fits no key."""
    first = {str(row[0]): row for row in reversed(rows)}
    if first and (unmatched := first.keys() - set(map(str, keys))):
        folded = {text.casefold(): first[text] for text in unmatched}
        if folded.keys() - {str(key).casefold() for key in keys}:
            return None
        return {key: first.get(str(key)) or folded.get(str(key).casefold(), ()) for key in keys}
    return {key: first.get(str(key), ()) for key in keys}


async def _fetch(connection: Connection, sql: str, parameters: Any, limit: int | None = None) -> list[Row]:
    try:
        return await database.fetch(connection, sql, parameters, limit=limit)
    except database.DatabaseUnreachable as error:
        raise Outage(str(error)) from None


class _Channels:
    """One listening connection for each channel, however many queries take hints from it."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[asyncio.Task[None], set[Callable[[str], None]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def join(self, host: Host, query: Query, hint: Callable[[str], None]) -> Callable[[], None]:
        name = query.conn_id, query.channel, frozen(query.hook_params)
        if name not in self._open:
            hints: set[Callable[[str], None]] = set()
            context = contextvars.Context()
            context.run(ambient.set, host)
            task = asyncio.get_running_loop().create_task(self._listen(query, hints), context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            self._open[name] = task, hints
        task, hints = self._open[name]
        hints.add(hint)

        def leave() -> None:
            hints.discard(hint)
            if not hints:
                del self._open[name]
                task.cancel()

        return leave

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _listen(self, query: Query, hints: set[Callable[[str], None]]) -> None:
        def relay(payload: str) -> None:
            for hint in tuple(hints):
                hint(payload)

        try:
            await database.listen(query.connection(), str(query.channel), relay)
        except Exception as error:
            _log.warning("Cannot listen on %r of %r, so it is only polled: %s", query.channel, query.conn_id, error)
