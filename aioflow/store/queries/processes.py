"""The processes that work beside the leader: their leases, the attempts that they own, and what the two send."""

import os
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from aioflow.store.database import Execute, Query, Row, Step, Upsert, marks
from aioflow.store.queries.base import Queries
from aioflow.store.schema import ASSIGNMENTS, IN_MEMORY, PROCESSES

# The name in `meta` of the leader's own profile.
LEADER_PROFILE = "leader"
# The recipient of the batches that go to the leader, whichever process that is.
REPORTS = "reports"
# A longer batch takes several rows, each of which is encrypted without holding up other threads for long.
_PART = 2**20
_ID_SIZE = 8
_LEASES = "SELECT id, beat, edition FROM processes ORDER BY id"
_BATCHES = "SELECT seq, sender, more, body FROM process_batches WHERE recipient = ? ORDER BY seq"
_ADD_BATCH = "INSERT INTO process_batches (recipient, sender, more, body) VALUES (?, ?, ?, ?)"
_DROP_BATCH = "DELETE FROM process_batches WHERE seq = ?"
_DROP_UNREAD = "DELETE FROM process_batches WHERE recipient = ?"
_RUNNING = (
    "SELECT count(*) FROM tasks WHERE state = 'running' AND run IN (SELECT key FROM runs WHERE dag_id IN "
    f"(SELECT dag_id FROM dags) AND state = 'running' AND wake_at >= 0 AND wake_at <= {IN_MEMORY}) AND NOT EXISTS "
    "(SELECT 1 FROM assignments AS owned WHERE owned.run = tasks.run AND owned.task_id = tasks.task_id "
    "AND owned.map_index = tasks.map_index)"
)


class Lease(NamedTuple):
    id: str
    beat: int
    """Each renewal raises it."""
    edition: int
    """Each change of the process's profile raises it."""


class StoredAssignment(NamedTuple):
    run: int
    id: int
    task_id: str
    map_index: int
    try_number: int
    process: str
    slots: str


class Batch(NamedTuple):
    seqs: list[int]
    sender: str
    parts: list[bytes]


class Listed(NamedTuple):
    profile: str
    seen_at: float
    running: int


class ProcessQueries(Queries):
    async def assignments(self) -> list[StoredAssignment]:
        return await self.select(StoredAssignment, ASSIGNMENTS, urgent=True)

    async def ended_runs(self) -> dict[int, str]:
        """The keys of runs that have ended while another process still runs their code, each with its DAG's id."""
        sql = "SELECT key, dag_id FROM runs WHERE key IN (SELECT run FROM assignments) AND state IN (?, ?)"
        return {row[0]: row[1] for row in await self.rows(sql, "success", "failed", urgent=True)}

    async def leases_and_batches(self, recipient: str) -> tuple[list[Lease], list[Batch]]:
        """From one snapshot, so that all that a process sent before it went is among the batches."""
        leases, parts = await self.database.read([(_LEASES, ()), (_BATCHES, (recipient,))], urgent=True)
        return list(map(Lease._make, leases)), _joined(parts)

    async def batches(self, recipient: str) -> tuple[list[Batch], str | None]:
        """With the stamp of the variables and connections that were current when the last was sent."""
        stamp = "SELECT value FROM meta WHERE name = 'secrets'", ()
        parts, stamps = await self.database.read([(_BATCHES, (recipient,)), stamp], urgent=True)
        return _joined(parts), stamps[0][0] if stamps else None

    async def has_unread(self, recipient: str) -> bool:
        return bool(await self.value("SELECT 1 FROM process_batches WHERE recipient = ? LIMIT 1", recipient))

    async def profiles(self, ids: Sequence[str]) -> dict[str, str]:
        return await self.pairs(f"SELECT id, profile FROM processes WHERE id IN ({marks(ids)})", *ids, urgent=True)

    async def progress(self, process: str) -> Row | None:
        """The renewals and the batches of a process that the store has counted. None once its lease is revoked."""
        return next(iter(await self.rows("SELECT beat, sent FROM processes WHERE id = ?", process, urgent=True)), None)

    async def listing(self) -> tuple[Listed | None, list[Listed]]:
        """The last leader, and the others."""
        owned = "(SELECT count(*) FROM assignments WHERE process = processes.id)"
        leader, others = await self.database.read(
            [
                (f"SELECT value, ({_RUNNING}) FROM meta WHERE name = ?", (LEADER_PROFILE,)),
                (f"SELECT profile, seen_at, {owned} FROM processes", ()),
            ]
        )
        return next((Listed(text, 0, count) for text, count in leader), None), list(map(Listed._make, others))

    @staticmethod
    def join(process: str, profile: str, now: float) -> list[Step]:
        return [Upsert(PROCESSES, [(process, 0, 0, 0, now, profile)])]

    @staticmethod
    def renew(process: str, beat: int, now: float) -> list[Step]:
        return [
            Execute(
                "UPDATE processes SET beat = ?, seen_at = ? WHERE id = ? AND beat < ?", [(beat, now, process, beat)]
            )
        ]

    @staticmethod
    def describe(process: str, profile: str) -> Step:
        return Execute("UPDATE processes SET edition = edition + 1, profile = ? WHERE id = ?", [(profile, process)])

    @staticmethod
    def count_sent(process: str) -> Step:
        return Execute("UPDATE processes SET sent = sent + 1 WHERE id = ?", [(process,)])

    @staticmethod
    def revoke(process: str, beat: int) -> list[Step]:
        """It does nothing if the lease has been renewed since that beat."""
        return [Execute("DELETE FROM processes WHERE id = ? AND beat = ?", [(process, beat)])]

    @staticmethod
    def leave(process: str) -> list[Step]:
        return [Execute("DELETE FROM processes WHERE id = ?", [(process,)]), Execute(_DROP_UNREAD, [(process,)])]

    def open(self, recipient: str, batch: Batch) -> bytes:
        decrypt, parts = self.codec.vault.decrypt_message, batch.parts
        batch_id = parts[0][:_ID_SIZE]
        return b"".join(
            [decrypt(part[_ID_SIZE:], _label(recipient, batch_id, at, len(parts))) for at, part in enumerate(parts)]
        )

    def send(self, recipient: str, sender: str, data: bytes) -> Execute:
        """It may hold secrets, and the right to write to the database must not be enough to get it unpickled."""
        batch_id, parts, rows = os.urandom(_ID_SIZE), -(-len(data) // _PART), []
        for at in range(parts):
            label = _label(recipient, batch_id, at, parts)
            body = batch_id + self.codec.vault.encrypt_message(data[at * _PART : (at + 1) * _PART], label)
            rows.append((recipient, sender, int(at < parts - 1), body))
        return Execute(_ADD_BATCH, rows)

    @staticmethod
    def drop(seqs: Sequence[int]) -> Execute:
        return Execute(_DROP_BATCH, [(seq,) for seq in seqs])

    @staticmethod
    def drop_unread(recipient: str) -> Query:
        return _DROP_UNREAD, (recipient,)


def _label(recipient: str, batch_id: bytes, number: int, parts: int) -> bytes:
    """It ties a part to its place, so that a batch cannot be made from parts of others."""
    return f"{recipient} {batch_id.hex()} {number} {parts}".encode()


def _joined(parts: list[Row]) -> list[Batch]:
    """Each sender's batches stay in order. Another's rows may lie between the parts of one."""
    batches = []
    for sender, rows in groupby(sorted(parts, key=itemgetter(1)), itemgetter(1)):
        seqs, bodies = [], []
        for seq, _, more, body in rows:
            seqs.append(seq)
            bodies.append(body)
            if not more:
                batches.append(Batch(seqs, sender, bodies))
                seqs, bodies = [], []
    return batches
