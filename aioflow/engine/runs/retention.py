"""The leader's part in pruning: it deletes the rows of runs themselves, and prunes by the clock under `retain`."""

import logging
from collections.abc import Callable
from typing import Any

from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import DECLARED, command
from aioflow.engine.support.log import log
from aioflow.exceptions import StoreError
from aioflow.store.pruning import Pruning, leftovers_row, prunable
from aioflow.store.schema import META, RUNS


class RunDeleter(Part):
    def __init__(self, context: Context, run_cache: RunCache, still_needed: Callable[[], set[int]]) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._still_needed = still_needed

    @command("delete_runs")
    async def delete_runs(self, keys: list[int], before: float) -> int:
        commits = self.commits
        keys, release = self._run_cache.bar(set(keys) - self._still_needed())
        try:
            gone = await prunable(self.store.runs, keys, before) if keys else []
        finally:
            commits.then(release)
        for key in gone:
            commits.drop(RUNS, key)
        if gone:
            commits.put(META, leftovers_row(gone))
        return len(gone)


class Retention(Part):
    """Prunes when a leader starts, and then ten times in each `retain`, but from once a minute to once an hour."""

    def __init__(self, context: Context, dispatcher: Dispatcher, age: float) -> None:
        super().__init__(context)
        self._dispatcher = dispatcher
        self._age = age

    def start(self) -> None:
        if not self.background.stopping:
            self.background.spawn(self._prune())

    async def _delete_runs(self, **arguments: Any) -> Any:
        return await self._dispatcher.submit(DECLARED[RunDeleter.delete_runs].name, arguments)

    async def _prune(self) -> None:
        try:
            pruned = await Pruning(self.store, self._delete_runs, self.now(), self._age).run()
        except StoreError as error:
            log(logging.ERROR, "old history could not be pruned; trying again later", reason=str(error))
        else:
            if pruned.held_by is not None:
                log(logging.WARNING, "old events are kept for a subscription that lags", subscription=pruned.held_by)
        self.timers.call_at(self.now() + min(max(self._age / 10, 60), 3600), self.start)
