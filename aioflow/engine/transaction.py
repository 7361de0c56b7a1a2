"""Triggers and signals inside the caller's own PostgreSQL transaction: their rows and ours commit together."""

import asyncio
import hashlib
import uuid
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from aioflow.engine.base import EngineBase
from aioflow.engine.inputs import encode_conf, encode_input
from aioflow.engine.records import timestamp
from aioflow.engine.runs import check_name
from aioflow.exceptions import InvalidRequest
from aioflow.model import codec
from aioflow.store.store import Store

# What each driver's async connection has, and its pools and blocking connections lack.
_MARKS = {"asyncpg": "is_in_transaction", "psycopg": "__aenter__"}


class Transaction:
    """The leader acts on these once the caller commits, and never if the caller rolls back."""

    def __init__(self, engine: EngineBase, connection: Any) -> None:
        self._engine = engine
        self._connection = connection
        self._schema = getattr(engine.history.store.database, "schema", None)
        if self._schema is None:
            raise InvalidRequest('Only a store on PostgreSQL can share a transaction. Use database="postgresql://...".')
        modules = (kind.__module__.partition(".")[0] for kind in type(connection).__mro__)
        self._driver = next((module for module in modules if module in _MARKS), "")
        # A pool would run the statement on another connection, outside the transaction.
        mark = _MARKS.get(self._driver)
        if mark is None or not hasattr(connection, mark):
            raise InvalidRequest(f"Give an asyncpg or an async psycopg connection, not {type(connection).__name__}.")

    async def trigger(
        self,
        dag_id: str,
        conf: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        logical_date: datetime | str | None = None,
    ) -> str:
        """Gives the run's id, for `engine.get_run` after the commit. A bad request is refused here, before it."""
        arguments = {
            "dag_id": dag_id,
            "conf": encode_conf({} if conf is None else conf),
            "run_id": f"manual__{uuid.uuid4()}" if run_id is None else run_id,
            "logical_date": None if logical_date is None else timestamp(logical_date),
        }
        await self._engine.command("trigger", **arguments, dry_run=True)
        await self._post(_topic(dag_id, str(arguments["run_id"])), "trigger", arguments | {"vouched": True})
        return str(arguments["run_id"])

    async def send(self, name: str, payload: Any = None) -> None:
        check_name("signal's name", name)
        arguments = {"name": name, "payload": encode_input("The signal's payload", payload)}
        await self._post("signal", "send", arguments)

    async def _post(self, topic: str, name: str, arguments: dict[str, Any]) -> None:
        values = f"{topic} {uuid.uuid4()}", self._engine.history.rows.seal(codec.encode([name, arguments]))
        marks = "$1, $2" if self._driver == "asyncpg" else "%s, %s"
        sql = (
            f'WITH posted AS (INSERT INTO "{self._schema}".inbox (id, command) VALUES ({marks})) '
            f"SELECT pg_notify('{self._schema}', 'leader')"
        )
        await self._connection.execute(sql, *(values if self._driver == "asyncpg" else [values]))


async def posted_run(store: Store, dag_id: str, run_id: str) -> None:
    """Wait until the leader has taken up a trigger that a caller's transaction has committed, if there is one."""
    topic = _topic(dag_id, run_id)
    while await store.value("SELECT 1 FROM inbox WHERE id > ? AND id < ?", f"{topic} ", f"{topic}!"):
        await asyncio.sleep(0.005)


def _topic(dag_id: str, run_id: str) -> str:
    """How the id of a run's request begins, so that `get_run` can look for it."""
    return f"run {hashlib.sha256(repr((dag_id, run_id)).encode()).hexdigest()}"
