"""The part that makes a leader a one-shot engine. It loads the DAGs that its tasks turn out to trigger or mark.

Of their runs it starts only those that a task waits for. The rest stay queued for the home's next engine.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable

from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.child_runs import ChildRuns
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.names import check_name
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.dag import DAG


class OnDemandDags(Part):
    def __init__(self, context: Context, catalog: Catalog, runs: Runs, child_runs: ChildRuns) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._runs = runs
        self.find: Callable[[str], Awaitable[DAG | None]] | None = None
        """Finds a DAG's code by its id."""
        self._awaited: dict[str, deque[LiveRun]] = {}
        catalog.find_code = self._load
        catalog.on_load.append(self._ignore_pause)
        runs.on_retire.append(lambda run: self._start_soon(run.dag_id))
        child_runs.before_trigger.append(self._require)
        child_runs.on_trigger.append(self._triggered)

    async def _require(self, dag_id: str, awaited: bool) -> None:
        """With no other engine, a run that cannot start here would be waited for in vain."""
        check_name("DAG's id", dag_id)
        live = await self._catalog.with_code(dag_id)
        if live.dag is None and (awaited or await self.store.dags.structure(dag_id) is None):
            raise AirflowNotFoundException(
                f"DAG {dag_id!r} is not among those that were loaded for this run. Give `aioflow run` a folder that "
                "holds both DAGs, with --dag, or run them under `aioflow serve` or an Engine."
            )

    def _triggered(self, run: LiveRun, awaited: bool) -> None:
        """A run that a task waits for starts as soon as its DAG has room for it."""
        if run.state == "queued" and awaited:
            run.pin()
            self._awaited.setdefault(run.dag_id, deque()).append(run)
            self._start_soon(run.dag_id)
        elif run.state == "queued":
            names = {"dag_id": run.dag_id, "run_id": run.run_id}
            log(logging.WARNING, "no task waits for a triggered run, so it is not run here", **names)

    async def _load(self, dag_id: str) -> None:
        live = self._catalog[dag_id]
        if self.find is not None and (dag := await self.find(dag_id)) and live.dag is None:
            live.runs.on_request = True
            await self._catalog.load([dag, *dag.subdags])

    @staticmethod
    def _ignore_pause(live: LiveDag) -> None:
        live.paused = False

    def _start_soon(self, dag_id: str) -> None:
        # Later, since the caller may be in the middle of a change.
        if dag_id in self._awaited:
            self.commits.then(lambda: self._start(self._catalog[dag_id]))

    def _start(self, live: LiveDag) -> None:
        awaited = self._awaited[live.dag_id]
        while awaited and live.runs.room > 0:
            run = awaited.popleft()
            if run.state == "queued":
                self._runs.start_queued(run)
            self.unpin(run)
