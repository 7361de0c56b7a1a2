"""The engine's methods for listing, counting, checking and cancelling what parked tasks wait for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from itertools import islice
from typing import TypedDict, Unpack

from aioflow.engine.api.inputs import Labels, checked_labels
from aioflow.engine.api.listings import ListingMethods
from aioflow.engine.api.many_runs import BATCH, count_changed, refuse_empty, refuse_unknown
from aioflow.engine.api.run import Run
from aioflow.engine.support.config import period
from aioflow.engine.support.pacing import paced
from aioflow.engine.waits.commands import NOT_WAITING, WaitCommands
from aioflow.exceptions import InvalidRequest
from aioflow.secrets.masking import mask
from aioflow.store.conditions import Condition
from aioflow.store.pages import NO_LIMIT
from aioflow.store.queries.listings.waits import ListedWait, WaitSearch
from aioflow.store.records import WaitInfo, moment, moment_if
from aioflow.store.signal_names import SIGNAL

_WAITS_AT_ONCE = 1000


class WaitFilters(TypedDict, total=False):
    """Those of `waits()`."""

    task_id: str | None
    map_index: int | None
    kind: str | None
    longer_than: timedelta | float | str | None
    search: str
    labels: Labels | None
    conditions: Sequence[Condition]


class WaitMethods(ListingMethods):
    async def waits(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        task_id: str | None = None,
        map_index: int | None = None,
        kind: str | None = None,
        longer_than: timedelta | float | str | None = None,
        search: str = "",
        labels: Labels | None = None,
        conditions: Sequence[Condition] = (),
        limit: int | None = None,
        offset: int = 0,
    ) -> list[WaitInfo]:
        """What parked tasks are waiting for, oldest run first. `longer_than` is an age, such as "2h".

        Each word of `search` is in what it waits for, or in the id of its task, run or DAG. `labels` are its run's.
        A task that awaits durable calls is listed only if `task_id` names it. Its parked calls stand for it.
        """
        filters = task_id, map_index, kind, longer_than, search, labels, conditions
        chosen = await self._wait_search(dag_id, run_id, *filters)
        rows = await self._store.waits.page(chosen, NO_LIMIT if limit is None else limit, offset)
        found: list[WaitInfo] = []
        while some := list(islice(rows, _WAITS_AT_ONCE)):
            found += await self._described(some)
            await asyncio.sleep(0)
        return found

    async def wait_counts(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        map_index: int | None = None,
        *,
        longer_than: timedelta | float | str | None = None,
        search: str = "",
        labels: Labels | None = None,
        conditions: Sequence[Condition] = (),
    ) -> dict[str, int]:
        """How many tasks are parked, by the kind of their wait."""
        filters = task_id, map_index, None, longer_than, search, labels, conditions
        return await self._store.waits.counts(await self._wait_search(dag_id, run_id, *filters))

    async def check_waits(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        dry_run: bool = False,
        **filters: Unpack[WaitFilters],
    ) -> int:
        """Have those that `waits()` finds with these filters check at once, and give their number."""

        async def check(run: Run, wait: ListedWait) -> bool:
            try:
                await run.check_now(wait.task_id, wait.map_index)
            except InvalidRequest as error:
                if NOT_WAITING not in str(error):
                    raise
                return False
            return True

        return await self._for_each_wait("check_waits", dag_id, run_id, filters, dry_run, check)

    async def cancel_waits(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        state: str = "failed",
        dry_run: bool = False,
        **filters: Unpack[WaitFilters],
    ) -> int:
        """Mark the tasks of those that `waits()` finds with these filters as `state`, and give their number.

        It needs at least one filter. They are chosen as the call begins and changed a hundred runs at a time. A wait
        that has ended by its turn is left alone.
        """

        async def cancel(run: Run, wait: ListedWait) -> bool:
            index = None if wait.map_index < 0 else wait.map_index
            return bool(await run.mark(wait.task_id, state, map_index=index, only_unfinished=True))

        return await self._for_each_wait("cancel_waits", dag_id, run_id, filters, dry_run, cancel)

    async def _for_each_wait(
        self,
        method: str,
        dag_id: str | None,
        run_id: str | None,
        filters: WaitFilters,
        dry_run: bool,
        change: Callable[[Run, ListedWait], Awaitable[bool]],
    ) -> int:
        refuse_unknown(method, filters, WaitFilters)
        search = await self._wait_search(dag_id, run_id, **filters)
        if search.is_unfiltered:
            raise InvalidRequest(f"{method} with no filter would take every wait. Give a DAG, a kind or a search.")
        refuse_empty(method, filters, "wait")
        if dry_run:
            return sum((await self._store.waits.counts(search)).values())
        chosen: dict[int, set[tuple[str, int]]] = {}
        async for wait in paced(await self._store.waits.page(search, NO_LIMIT, 0)):
            chosen.setdefault(wait.run, set()).add((wait.task_id, wait.map_index))
        count, keys = 0, list(chosen)
        for first in range(0, len(keys), BATCH):
            batch = search._replace(
                conditions=[*search.conditions, Condition("run", "in", keys[first : first + BATCH])]
            )
            waits = await self._store.waits.page(batch, NO_LIMIT, 0)
            count += await count_changed(
                change(Run(self, wait.dag_id, wait.run_id, wait.run), wait)
                for wait in waits
                if (wait.task_id, wait.map_index) in chosen[wait.run]
            )
        return count

    async def _wait_search(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        task_id: str | None = None,
        map_index: int | None = None,
        kind: str | None = None,
        longer_than: timedelta | float | str | None = None,
        search: str = "",
        labels: Labels | None = None,
        conditions: Sequence[Condition] = (),
    ) -> WaitSearch:
        chosen = await self._select(dag_id, run_id, task_id, map_index)
        if longer_than is not None:
            conditions = [*conditions, Condition("since", "<=", self._ago(longer_than))]
        return WaitSearch(chosen, kind, search.split(), checked_labels(labels or {}), conditions)

    def _ago(self, age: timedelta | float | str | None) -> float | None:
        try:
            return None if age is None else self._clock.now() - period(age)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"An age cannot be {age!r}: {error}.") from None

    async def _described(self, rows: Sequence[ListedWait]) -> list[WaitInfo]:
        instances = [[row.run, row.task_id, row.map_index] for row in rows]
        found = []
        for row, status in zip(rows, await self._submit(WaitCommands.wait_status, waits=instances), strict=True):
            answer, due, checks = status or (row.answer, row.due, 0)
            what = mask(row.what)
            signal = what.removeprefix(SIGNAL) if row.key.startswith(SIGNAL) else None
            instance = row.dag_id, row.run_id, row.task_id, row.map_index
            times = moment(row.since), moment_if(due), moment_if(row.deadline)
            found.append(WaitInfo(*instance, row.kind, what, *times, answer, checks, signal))
        return found
