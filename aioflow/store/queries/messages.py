"""The messages that are posted to a run. `engine/waits/mailboxes.py` has the rules."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from aioflow.core.records import LiveTask
from aioflow.model.values import codec
from aioflow.store.database import Query, Row
from aioflow.store.pages import Page
from aioflow.store.queries.base import Queries
from aioflow.store.records import moment, moment_if


class Posted(NamedTuple):
    seq: int
    name: str
    payload: str
    """As it is stored."""


@dataclass(frozen=True, slots=True)
class MessageInfo:
    """A message of a run, read or not."""

    seq: int
    """Its place among the run's messages, from 1."""
    name: str
    payload: Any
    id: str | None
    posted_at: datetime
    taken_by: str | None
    """The id of the task that took it, or None while it is unread."""
    map_index: int
    taken_at: datetime | None


class MessageQueries(Queries):
    @staticmethod
    def row(run: int, message: Posted, message_id: str | None, at: float) -> Row:
        digests = _digest(message.name), "" if message_id is None else _digest(message_id)
        return run, message.seq, *digests, at, json.dumps([message.name, message_id]), message.payload, "", -1, 0.0

    @staticmethod
    def take(task: LiveTask, seq: int, at: float) -> Query:
        sql = "UPDATE messages SET task_id = ?, map_index = ?, taken_at = ? WHERE run = ? AND seq = ?"
        return sql, (task.task_id, task.index, at, task.run.key, seq)

    async def has_id(self, run: int, message_id: str) -> bool:
        sql = "SELECT 1 FROM messages WHERE id_digest > '' AND id_digest = ? AND run = ?"
        return bool(await self.value(sql, _digest(message_id), run, urgent=True))

    async def unread(self, run: int, name: str, limit: int) -> list[Posted]:
        sql = "SELECT seq, payload FROM messages WHERE task_id = '' AND run = ? AND name_digest = ? "
        sql += "ORDER BY run, name_digest, seq LIMIT ?"
        rows = await self.rows(sql, run, _digest(name), limit, urgent=True)
        return [Posted(seq, name, self.codec.unseal(payload)) for seq, payload in rows]

    async def numbered(self, run: int, seq: int) -> Posted:
        sql = "SELECT header, payload FROM messages WHERE run = ? AND seq = ?"
        [(header, payload)] = await self.rows(sql, run, seq, urgent=True)
        return Posted(seq, json.loads(self.codec.unseal(header))[0], self.codec.unseal(payload))

    async def page(self, run: int, limit: int, offset: int) -> Page[MessageInfo]:
        """Their numbers have no gaps, so neither the offset nor the total costs a scan."""
        sql = "SELECT seq, header, payload, posted_at, task_id, map_index, taken_at FROM messages "
        sql += "WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
        rows, [(total,)] = await self.database.read(
            [(sql, (run, offset, limit)), ("SELECT coalesce(max(seq), 0) FROM messages WHERE run = ?", (run,))]
        )
        return Page(list(map(self._info, rows)), total)

    def _info(self, row: Row) -> MessageInfo:
        seq, header, payload, posted_at, task_id, index, taken_at = row
        name, message_id = json.loads(self.codec.unseal(header))
        value = codec.decode(self.codec.unseal(payload))
        return MessageInfo(seq, name, value, message_id, moment(posted_at), task_id or None, index, moment_if(taken_at))


def _digest(text: str) -> str:
    """What an index holds in place of text that may have a secret in it."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
