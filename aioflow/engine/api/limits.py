"""The engine's methods for looking at declared limits. They ask the leader, which alone knows what is in use."""

from dataclasses import dataclass
from datetime import datetime

from aioflow.engine.api.base import EngineBase
from aioflow.engine.runs.limit_use import LimitUse
from aioflow.store.pages import Page, check_page
from aioflow.store.records import moment_if


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A `Limit` as it is in force, with the strictest terms of all its declarations."""

    name: str
    applies_to: str
    """task or run. The two are counted apart."""
    slots: int | None
    rates: list[str]
    dag_ids: list[str]
    keys: int
    """How many keys have something running or waiting, or a start that a rate still counts."""


@dataclass(frozen=True, slots=True)
class LimitKeyInfo:
    """The use of one key of a limit. The ids are those of the first that waits, or of a run that holds a slot."""

    id: str
    key: str | None
    """With secrets masked. None if only a rate or a rest remembers it from before a restart."""
    applies_to: str
    used: int
    waiting: int
    """Runs, or the ready tasks of the runs that are in memory."""
    closed_until: datetime | None
    """When its rate or its rest next allows a start, if they allow none now."""
    resting: bool
    """Whether a task has raised `RetryAfter` for it."""
    dag_id: str | None
    run_id: str | None
    task_id: str | None


class LimitMethods(EngineBase):
    async def limits(self, search: str = "") -> list[LimitInfo]:
        """The limits of the loaded DAGs, by name. Each word of `search` is in the name or in a DAG's id."""
        found = (LimitInfo(*row) for row in sorted(await self._submit(LimitUse.declared), key=lambda row: row[:2]))
        words = search.lower().split()
        return [one for one in found if all(word in " ".join((one.name, *one.dag_ids)).lower() for word in words)]

    async def limit_keys(self, name: str, search: str = "", *, limit: int = 100, offset: int = 0) -> Page[LimitKeyInfo]:
        """A limit's keys that are in use, those with the most waiting first. Each word of `search` is in the key.

        It compares the 5,000 oldest keys, and searches the 50,000 oldest. `capped` then says that there are more. A
        key that `search` spells out in full is always found.
        """
        check_page(limit, offset)
        rows, total, capped = await self._submit(LimitUse.keys, name=name, search=search, limit=limit, offset=offset)
        for row in rows:
            row[5] = moment_if(row[5])
        return Page([LimitKeyInfo(*row) for row in rows], total, capped)

    async def end_rest(self, name: str, key_id: str) -> bool:
        """End the rest that `RetryAfter` gave a key, by its `id` in `limit_keys`. False if it was not resting.

        The task that raised it still waits for its own retry.
        """
        return await self._submit(LimitUse.end_rest, name=name, key_id=key_id)
