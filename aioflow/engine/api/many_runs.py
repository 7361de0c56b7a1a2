"""Cancelling and clearing all the runs that a search finds."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Sized
from typing import Unpack

from aioflow.engine.api.listings import ListingMethods, RunFilters
from aioflow.engine.api.run import Run
from aioflow.engine.runs.repairs import Repairs
from aioflow.engine.runs.run_commands import CANCELLED
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.states import RunState
from aioflow.store.conditions import Condition
from aioflow.store.queries.listings.run_search import RunSearch
from aioflow.store.queries.listings.runs import RunName

BATCH = 100


class ManyRunsMethods(ListingMethods):
    async def cancel_runs(
        self,
        dag_id: DAG | str | None = None,
        *,
        reason: str = CANCELLED,
        stop_teardowns: bool = False,
        dry_run: bool = False,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Cancel the unfinished runs among those that `runs()` finds with these filters, and give their number.

        It needs at least one filter. The runs are chosen as the call begins and changed a hundred at a time, the queued
        ones first. If the caller dies midway, those that it had reached stay cancelled.
        """

        async def cancel(run: RunName) -> bool:
            await Run(self, run.dag_id, run.run_id, run.key).cancel(reason, stop_teardowns=stop_teardowns)
            return True

        search, count = await self._chosen("cancel_runs", dag_id, filters), 0
        # The queued ones go first, or each would start as a running one made room for it.
        for state in RunState.QUEUED, RunState.RUNNING:
            if state in (search.states or [state]):
                some = search._replace(states=[state])
                keys = await self._store.run_list.keys(some)
                count += len(keys) if dry_run else await self._for_each(some, keys, cancel)
        return count

    async def clear_runs(
        self,
        dag_id: DAG | str | None = None,
        *,
        only_failed: bool = False,
        dry_run: bool = False,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Clear the runs that `runs()` finds with these filters, and give the number that had a task to clear.

        It works as `cancel_runs` does, and changes nothing if one of their DAGs is not loaded.
        """

        async def clear(run: RunName, dry_run: bool = dry_run) -> bool:
            touched = await self._submit(
                Repairs.clear, dag_id=run.dag_id, run_id=run.run_id, only_failed=bool(only_failed), dry_run=dry_run
            )
            return any(task_ids for _, task_ids, *_ in touched)

        search = await self._chosen("clear_runs", dag_id, filters)
        # A DAG that is not loaded is refused before anything has changed.
        for run in () if dry_run else await self._store.run_list.one_of_each_dag(search):
            await clear(run, dry_run=True)
        return await self._for_each(search, await self._store.run_list.keys(search), clear)

    async def _chosen(self, method: str, dag_id: DAG | str | None, filters: RunFilters) -> RunSearch:
        refuse_unknown(method, filters, RunFilters)
        search = await self._run_search(dag_id, **filters)
        if search.is_unfiltered:
            raise InvalidRequest(f"{method} with no filter would take every run. Give a DAG, labels or states.")
        refuse_empty(method, filters, "run")
        return search

    async def _for_each(
        self, search: RunSearch, keys: Sequence[int], change: Callable[[RunName], Awaitable[bool]]
    ) -> int:
        count = 0
        for first in range(0, len(keys), BATCH):
            # A run may have stopped matching while earlier batches were at work.
            batch = [*search.conditions, Condition("key", "in", keys[first : first + BATCH])]
            runs = await self._store.run_list.names(search._replace(conditions=batch))
            count += await count_changed(map(change, runs))
        return count


def refuse_unknown(method: str, filters: Mapping[str, object], known: type) -> None:
    if unknown := filters.keys() - known.__annotations__.keys():
        names = ", ".join(known.__annotations__)
        raise InvalidRequest(f"{method} has no filter {min(unknown)!r}. It has: dag_id, {names}.")


def refuse_empty(method: str, filters: Mapping[str, object], noun: str) -> None:
    """A list or dict that was worked out, and came to nothing, must not widen the choice."""
    if empty := [name for name, given in filters.items() if isinstance(given, Sized) and not len(given)]:
        raise InvalidRequest(
            f"{method} got an empty {empty[0]}, which lets every {noun} pass. Fill it, or leave it out."
        )


async def count_changed(changes: Iterable[Awaitable[bool]]) -> int:
    outcomes = await asyncio.gather(*changes, return_exceptions=True)
    for outcome in outcomes:
        # A run that is not found has just been pruned.
        if isinstance(outcome, BaseException) and not isinstance(outcome, AirflowNotFoundException):
            raise outcome
    return outcomes.count(True)
