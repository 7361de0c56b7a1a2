"""The messages that are posted to a run, and the updates that its tasks publish."""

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

UPDATES_AT_ONCE = 50


class Posted(NamedTuple):
    seq: int
    name: str
    payload: str
    """As it is stored."""
    at: float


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
    def row(run: int, message: Posted, message_id: str | None) -> Row:
        digests = _digest(message.name), "" if message_id is None else _digest(message_id)
        header = json.dumps([message.name, message_id])
        return run, message.seq, *digests, message.at, header, message.payload, "", -1, 0.0

    @staticmethod
    def take(task: LiveTask, seq: int, at: float) -> Query:
        sql = "UPDATE messages SET task_id = ?, map_index = ?, taken_at = ? WHERE run = ? AND seq = ?"
        return sql, (task.task_id, task.index, at, task.run.key, seq)

    @staticmethod
    def put_back(run: int, seq: int) -> Query:
        return "UPDATE messages SET task_id = '', map_index = -1, taken_at = 0 WHERE run = ? AND seq = ?", (run, seq)

    async def has_id(self, run: int, message_id: str) -> bool:
        sql = "SELECT 1 FROM messages WHERE id_digest > '' AND id_digest = ? AND run = ?"
        return bool(await self.value(sql, _digest(message_id), run, urgent=True))

    async def unread(self, run: int, name: str, limit: int) -> list[Posted]:
        sql = "SELECT seq, payload, posted_at FROM messages WHERE task_id = '' AND run = ? AND name_digest = ? "
        sql += "ORDER BY run, name_digest, seq LIMIT ?"
        rows = await self.rows(sql, run, _digest(name), limit, urgent=True)
        return [Posted(seq, name, self.codec.unseal(payload), at) for seq, payload, at in rows]

    async def numbered(self, run: int, seq: int) -> Posted:
        sql = "SELECT header, payload, posted_at FROM messages WHERE run = ? AND seq = ?"
        [(header, payload, at)] = await self.rows(sql, run, seq, urgent=True)
        return Posted(seq, json.loads(self.codec.unseal(header))[0], self.codec.unseal(payload), at)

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


class Update(NamedTuple):
    seq: int
    at: datetime
    task_id: str
    map_index: int
    value: Any


class UpdateQueries(Queries):
    async def after(self, run: int, since: int) -> tuple[str | None, list[Update]]:
        """The run's state and a page of its updates, from one snapshot: a run that has ended gets no more."""
        sql = f"SELECT {', '.join(Update._fields)} FROM updates WHERE run = ? AND seq > ? "
        sql += f"ORDER BY seq LIMIT {UPDATES_AT_ONCE}"
        runs, rows = await self.database.read([("SELECT state FROM runs WHERE key = ?", (run,)), (sql, (run, since))])
        return runs[0][0] if runs else None, [
            Update(seq, moment(at), task_id, index, codec.decode(self.codec.unseal(value)))
            for seq, at, task_id, index, value in rows
        ]

    async def count(self, run: int) -> int:
        return await self.value("SELECT max(seq) FROM updates WHERE run = ?", run) or 0

    async def repeats(self, task: LiveTask, number: int, value: str) -> bool:
        """Whether the task's update of that number is from its present try, or has this value."""
        sql = "SELECT try_number, value FROM updates WHERE run = ? AND task_id = ? AND map_index = ? AND number = ? "
        sql += "ORDER BY seq DESC LIMIT 1"
        rows = await self.rows(sql, task.run.key, task.task_id, task.index, number, urgent=True)
        return any(try_number == task.try_number or self.codec.unseal(old) == value for try_number, old in rows)


def _digest(text: str) -> str:
    """What an index holds in place of text that may have a secret in it."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
