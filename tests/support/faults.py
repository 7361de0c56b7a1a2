"""Faults injected at the store's commits."""

from aioflow.store.sqlite import SqliteDatabase


class PowerCut(Exception):
    """Not a store error, so the engine dies of it and writes nothing more."""


def on_commit(monkeypatch, fault):
    """Route every commit through `await fault(number, commit)`."""
    write, count = SqliteDatabase.write, 0

    async def faulty(database, steps):
        nonlocal count
        count += 1
        await fault(count, lambda: write(database, steps))

    monkeypatch.setattr(SqliteDatabase, "write", faulty)
