"""The engine's methods for listing DAGs, runs and task instances, a page at a time. They need no DAG code."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypedDict

from aioflow.engine.api.base import EngineBase
from aioflow.engine.api.inputs import Labels, checked_labels, id_of
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.run_cache import no_such_run
from aioflow.engine.support.pacing import paced
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest
from aioflow.model.dag import DAG
from aioflow.model.states import RunState, RunType, TaskState
from aioflow.secrets.masking import mask
from aioflow.store.conditions import Condition
from aioflow.store.database import storable
from aioflow.store.pages import Page
from aioflow.store.queries.listings.dags import DagSearch
from aioflow.store.queries.listings.filters import Selection
from aioflow.store.queries.listings.run_search import Dates, RunSearch
from aioflow.store.records import DagInfo, Instance, LoadError, RunInfo, moment
from aioflow.store.structure import DagStructure, loop_of


class RunFilters(TypedDict, total=False):
    """Those of `runs()`."""

    states: Collection[str]
    run_types: Collection[str]
    labels: Labels | None
    held: bool
    search: str
    dates: Dates | None
    conditions: Sequence[Condition]


class ListingMethods(EngineBase):
    async def dags(
        self,
        search: str = "",
        *,
        dag_id: str | None = None,
        tags: Sequence[str] = (),
        all_tags: bool = False,
        paused: bool | None = None,
        loaded: bool | None = None,
        last_state: str | None = None,
        running: bool | None = None,
        recent: int = 1,
        descending: bool = False,
        owners: Sequence[str] = (),
        conditions: Sequence[Condition] = (),
        limit: int = 100,
        offset: int = 0,
    ) -> Page[DagInfo]:
        """DAGs by id, each with its `recent` latest runs. Each word of `search` is in the id, description or a tag.

        `running` keeps those that have a run that is running, whether or not it is their latest.
        """
        last_state = last_state and str(*_choices("last_state", last_state, RunState))
        tags = [tags] if isinstance(tags, str) else tags
        chosen = DagSearch(
            search.split(), dag_id, tags, all_tags, paused, loaded, last_state, running, owners, conditions
        )
        return await self._store.dag_list.page(chosen, recent, descending, limit, offset)

    async def get_dag(self, dag_id: str, recent: int = 1) -> DagInfo:
        """One DAG, with its `recent` latest runs."""
        for found in (await self.dags(dag_id=dag_id, recent=recent)).items:
            return found
        raise await self._no_such_dag(dag_id)

    async def dag_structure(self, dag_id: str, version: str | None = None) -> DagStructure:
        """What `DAG.describe()` gave when it was last loaded, or for a run's `version`. Do not change it.

        A version that is not stored gives the last one.
        """
        structure = await self._store.dags.structure(storable(dag_id), version)
        if structure is None:
            raise await self._no_such_dag(dag_id)
        return structure

    async def dag_version(self, dag_id: str) -> str | None:
        """Changes whenever its structure does."""
        return await self._store.dags.version(storable(dag_id), urgent=False) or None

    async def dag_source(self, dag_id: str) -> str | None:
        """The text of its file as it was loaded. None if it has no file, or one over 1 MB."""
        file = storable((await self.get_dag(dag_id)).file)
        return mask(await self._store.dags.file_text(file)) or None

    async def dag_tags(self) -> list[str]:
        """The tags that any DAG has."""
        return sorted(await self._store.dags.tags())

    async def load_errors(self) -> list[LoadError]:
        """The files of the leader's folder that do not load."""
        return await self._store.dags.load_errors()

    async def runs(
        self,
        dag_id: DAG | str | None = None,
        *,
        states: Collection[str] = (),
        run_types: Collection[str] = (),
        labels: Labels | None = None,
        held: bool = False,
        search: str = "",
        dates: Dates | None = None,
        conditions: Sequence[Condition] = (),
        order: str | Sequence[str] | None = None,
        scan: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> Page[RunInfo]:
        """Latest first: by logical date in one DAG, and by creation across all.

        `order` is a field or several, each after a "-" to descend. `dates` gives any date a first and a last value.
        `labels` keeps those that have all of them, and `held` those that a deploy has held.
        The count stops at 10,000, unless `limit` is 0 or only live runs are asked for. A search for several labels
        that may match runs with more than three labels tests each run, so it is slower, and counts to 1,000.

        Each word of `search` is somewhere in the run's id or, across DAGs, in its DAG's.

        A search may read every run. With `scan="start"`, it tests only the first 5,000 that an index gives, and the
        page, its `offset` and its total are of the matches among those. Its `next_scan` is the `scan` that goes on from
        there. The order is then that of creation, or the logical date in one DAG. `scan="named"` tests just a few
        likely runs, wherever they lie: those whose id begins with a word or has it as its number, and DAGs' latest.
        """
        chosen = await self._run_search(dag_id, states, run_types, labels, held, search, dates, conditions)
        order = order or ("-key" if dag_id is None else "-logical_date")
        by = [order] if isinstance(order, str) else order
        if scan is None:
            return await self._store.run_list.page(chosen, by, limit, offset)
        return await self._store.run_list.scan(chosen, by, scan, limit, offset)

    async def _run_search(
        self,
        dag_id: DAG | str | None,
        states: Collection[str] = (),
        run_types: Collection[str] = (),
        labels: Labels | None = None,
        held: bool = False,
        search: str = "",
        dates: Dates | None = None,
        conditions: Sequence[Condition] = (),
    ) -> RunSearch:
        states, run_types = _choices("states", states, RunState), _choices("run_types", run_types, RunType)
        labels = {} if labels is None else checked_labels(labels)
        if dag_id is not None:
            await self.dag_structure(dag_id := id_of(dag_id))
        return RunSearch(dag_id, states, run_types, labels, held, search.split(), dates or {}, conditions)

    async def task_instances(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        task_id: str | None = None,
        map_index: int | None = None,
        states: Collection[str] = (),
        search: str = "",
        labels: Labels | None = None,
        conditions: Sequence[Condition] = (),
        order: Sequence[str] = (),
        limit: int = 100,
        offset: int = 0,
    ) -> Page[Instance]:
        """Those of one run come in the DAG's order, with the ones that have not begun.

        With other filters or an `order` other than `["map_index"]`, or across runs, it lists those that have a state,
        by default the latest run's first, and counts to 10,000. Each word of `search` is in the task's or the run's id.
        """
        words, labels = search.split(), checked_labels(labels or {})
        states = _choices("states", states, TaskState)
        version = None
        if dag_id is not None and run_id is not None:
            run = await self._store.runs.find(storable(dag_id), storable(run_id))
            if run is None:
                raise no_such_run(dag_id, run_id)
            version = run.version_ran
            if not (states or conditions or words or labels) and list(order) in ([], ["map_index"]):
                structure = await self._store.dags.structure_or_empty(run.dag_id, version)
                tasks, total = await self._store.run_instances.page(
                    run, structure, task_id, map_index, limit, offset, by_index=bool(order)
                )
                of_run = run.dag_id, run.run_id, moment(run.logical_date), moment(run.run_after)
                return Page([Instance(*of_run, task) async for task in paced(tasks)], total)
        chosen = await self._select(dag_id, run_id, task_id, map_index, version)
        return await self._store.instance_list.page(chosen, states, words, labels, conditions, order, limit, offset)

    async def _select(
        self,
        dag_id: str | None,
        run_id: str | None,
        task_id: str | None,
        map_index: int | None,
        version: str | None = None,
    ) -> Selection:
        """A misspelt DAG id is refused, since an empty list would look like good news."""
        structure = None if dag_id is None else await self.dag_structure(dag_id, version)
        return Selection(dag_id, run_id, task_id, map_index, looped=loop_of(structure, task_id) is not None)

    async def _no_such_dag(self, dag_id: str) -> AirflowNotFoundException:
        known = await self._store.dags.loaded_ids(1000)
        return AirflowNotFoundException(f"There is no DAG {dag_id!r}. {suggest(dag_id, known)}")


def _choices(name: str, given: Collection[str], kind: Iterable[str]) -> list[str]:
    """One word, or several. One that is misspelt would otherwise find nothing, and look like good news."""
    chosen, known = [given] if isinstance(given, str) else list(given), [str(word) for word in kind]
    for word in chosen:
        if word not in known:
            raise InvalidRequest(f"{name}= cannot have {word!r}. It takes: {', '.join(known)}.")
    return chosen
