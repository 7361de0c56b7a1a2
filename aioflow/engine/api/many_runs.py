"""Cancelling and clearing all the runs that a search finds."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence, Sized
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
UNFINISHED = (RunState.QUEUED, RunState.RUNNING)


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
        ones first, and a parent before its child. If the caller dies midway, those that it had reached stay cancelled.
        """

        async def cancel(run: RunName) -> bool:
            await Run(self, run.dag_id, run.run_id, run.key).cancel(reason, stop_teardowns=stop_teardowns)
            return True

        async def cancel_all(keys: Sequence[int], children_too: bool = True) -> int:
            count = 0
            async for runs in self._batches(live, [key for key in keys if key in left]):
                if children_too:
                    # A parent that saw its child fail could handle that, and go on with other work.
                    count += await cancel_all(sorted({run.parent for run in runs if run.parent < run.key}))
                runs = [run for run in runs if run.key in left and (children_too or run.parent not in left)]
                left.difference_update(run.key for run in runs)
                count += await count_changed(map(cancel, runs))
            return count

        search = await self._chosen("cancel_runs", dag_id, filters)
        live = search._replace(states=[state for state in UNFINISHED if state in (search.states or UNFINISHED)])
        queued, running = [
            await self._store.run_list.keys(search._replace(states=[state])) if state in live.states else []
            for state in UNFINISHED
        ]
        left = {*queued, *running}
        if dry_run:
            return len(left)
        # The queued ones go first, or each would start as a running one made room for it.
        return await cancel_all(queued, children_too=False) + await cancel_all(queued) + await cancel_all(running)

    async def clear_runs(
        self,
        dag_id: DAG | str | None = None,
        *,
        only_failed: bool = False,
        dry_run: bool = False,
        **filters: Unpack[RunFilters],
    ) -> int:
        """Clear the runs that `runs()` finds with these filters, and give the number that had a task to clear.

        It works as `cancel_runs` does, and changes nothing if one of their DAGs is not loaded. Without
        `only_failed`, a child run is left to its parent if that is cleared too, since the parent may start a new one.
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
        keys, count = await self._store.run_list.keys(search), 0
        parents = set(() if only_failed else keys)
        async for runs in self._batches(search, keys):
            count += await count_changed(clear(run) for run in runs if run.parent not in parents)
        return count

    async def _chosen(self, method: str, dag_id: DAG | str | None, filters: RunFilters) -> RunSearch:
        refuse_unknown(method, filters, RunFilters)
        search = await self._run_search(dag_id, **filters)
        if search.is_unfiltered:
            raise InvalidRequest(f"{method} with no filter would take every run. Give a DAG, labels or states.")
        refuse_empty(method, filters, "run")
        return search

    async def _batches(self, search: RunSearch, keys: Sequence[int]) -> AsyncIterator[list[RunName]]:
        for first in range(0, len(keys), BATCH):
            # A run may have stopped matching while earlier batches were at work.
            batch = [*search.conditions, Condition("key", "in", keys[first : first + BATCH])]
            yield await self._store.run_list.names(search._replace(conditions=batch))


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
