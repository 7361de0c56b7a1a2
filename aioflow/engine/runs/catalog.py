"""The DAGs that a leader has loaded, and what it knows of the rest."""

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

from aioflow.core.admission import UNLIMITED, Limit
from aioflow.core.graphs import Graph
from aioflow.core.plan import Plan, date_windows
from aioflow.core.run_queue import RunQueue
from aioflow.engine.runs.names import check_name, suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.pacing import paced
from aioflow.exceptions import AirflowNotFoundException
from aioflow.model.dag import DAG
from aioflow.model.values.fingerprint import fingerprint
from aioflow.secrets.masking import any_known, holds_secret, mask_record
from aioflow.store.schema import AT_ONCE, DAG_STATES, DAG_VERSIONS, DAGS, NEVER, PAUSED_AS_NEW

# Begins the version of a DAG that a follower has, and that no leader has loaded yet.
OFFERED = "offered"
# Begins a `load_id`.
LOAD = "load "


class LiveDag:
    """One DAG id under a leader. `dag` is None while its code is not loaded."""

    def __init__(self, dag_id: str, plan: Plan, limit: Limit) -> None:
        self.dag_id = dag_id
        self.dag: DAG | None = None
        self.plan = plan
        self.graph = Graph("", {})
        self.load_id = ""
        """New at each load, since the code of tasks may change while the graph does not."""
        self.limit = limit
        self.paused = False
        self.runs = RunQueue()
        # When the first of its runs outside memory is needed.
        self.next_wake = NEVER
        self.noted_start = 0.0


class Catalog(Part):
    def __init__(self, context: Context, unpause: bool) -> None:
        """With `unpause`, a DAG that is paused only because it was new in a folder no longer is."""
        super().__init__(context)
        self._unpause = unpause
        self.dags: dict[str, LiveDag] = {}
        self.complete = False
        """Whether this leader has all of the home's DAGs, so that one which it lacks is gone."""
        self.slot_requests_of = self.admission.slot_requests_of
        self.find_code: Callable[[str], Awaitable[None]] | None = None
        """Loads a DAG by its id, where DAGs are loaded on demand."""
        self.before_load: list[Callable[[DAG], Awaitable[None]]] = []
        self.on_declare: list[Callable[[LiveDag], None]] = []
        """Called when a DAG is loaded, replaced or removed, before any of its runs meets that."""
        self.on_load: list[Callable[[LiveDag], None]] = []
        self.on_change: list[Callable[[LiveDag], None]] = []
        """Called when a DAG is loaded, replaced, removed, paused or unpaused."""
        self.on_due: list[Callable[[LiveDag], None]] = []
        """Called when a run outside memory may be needed sooner than was known."""
        self._no_plan = Plan(None, self.admission.slot_requests_of)
        self._versions: dict[str, str] = {}
        self._pauses: dict[str, bool] = {}
        self._arriving: set[LiveDag] | None = None

    def __getitem__(self, dag_id: str) -> LiveDag:
        live = self.dags.get(dag_id)
        if live is None:
            live = self.dags[dag_id] = LiveDag(dag_id, self._no_plan, self.admission.limit("dag", dag_id))
            live.paused = self._pauses.get(dag_id, False)
        return live

    async def restore(self) -> None:
        self._versions = await self.store.dags.versions()
        pauses = (await self.store.dags.pauses()).items()
        self._pauses = {dag_id: bool(how) for dag_id, how in pauses if not (self._unpause and how == PAUSED_AS_NEW)}

    async def known(self, dag_id: str) -> LiveDag:
        """A DAG that is loaded here, or that some process has registered."""
        live = self.dags.get(dag_id)
        if live is not None and live.dag is not None:
            return live
        check_name("DAG's id", dag_id)
        if await self.store.dags.structure(dag_id) is not None:
            return self[dag_id]
        loaded = sorted(name for name, other in self.dags.items() if other.dag is not None)
        raise AirflowNotFoundException(
            f"There is no DAG {dag_id!r}. {suggest(dag_id, loaded)} "
            "To add one, give it to Engine(...) or `aioflow serve`."
        )

    async def with_code(self, dag_id: str) -> LiveDag:
        """The DAG, loaded first if it is not and its code can be found."""
        if self[dag_id].dag is None and self.find_code is not None:
            await self.find_code(dag_id)
        return self[dag_id]

    async def load(self, dags: Iterable[DAG]) -> None:
        """Add DAGs, or replace them."""
        async for dag in paced(dags):
            graph = Graph.of(dag)
            row = _, version, structure = dag_row(dag, graph)
            self._carry_caps(dag.dag_id, graph)
            plan = Plan(dag, self.slot_requests_of)
            for prepare in self.before_load:
                await prepare(dag)
            stored = self._versions.get(dag.dag_id)
            if stored != version:
                if stored is not None and stored.split()[0] != graph.version:
                    self._wake_runs(dag.dag_id)
                self._versions[dag.dag_id] = version
                self.commits.put(DAGS, row)
                self.commits.put(DAG_VERSIONS, (dag.dag_id, graph.version, structure))
            live = self[dag.dag_id]
            live.dag, live.plan, live.graph = dag, plan, graph
            live.load_id = LOAD + os.urandom(8).hex()
            if self._arriving is not None:
                self._arriving.add(live)
            self.commits.starts_early |= bool(dag.pipelined)
            for observe in (*self.on_declare, *self.on_load):
                observe(live)
            self._changed(live)

    def expect(self, live: LiveDag, wake_at: float) -> None:
        """A run in the store is needed at that time."""
        if wake_at < live.next_wake or live.runs.queued:
            live.next_wake = min(wake_at, live.next_wake)
            for observe in self.on_due:
                observe(live)

    @contextmanager
    def together(self) -> Iterator[None]:
        """The DAGs that are loaded in this block start no task before its end, so that none misses another."""
        arriving = self._arriving = set()
        try:
            yield
        finally:
            self._arriving = None
            for live in arriving:
                self._resize(live)

    def remove(self, dag_id: str) -> None:
        """Its runs wait until it returns. Attempts that are running go on to their end."""
        live = self[dag_id]
        live.dag, live.plan = None, self._no_plan
        for observe in self.on_declare:
            observe(live)
        self._changed(live)

    def is_paused(self, dag_id: str) -> bool:
        """As stored. A one-shot engine goes on regardless."""
        return self._pauses.get(dag_id, False)

    def pause(self, dag_id: str, paused: bool) -> None:
        live = self[dag_id]
        self._remember_pause(live, paused)
        self._changed(live)

    def pause_if_new(self, live: LiveDag, by_default: bool) -> None:
        if live.dag is not None and live.dag_id not in self._pauses:
            chosen = live.dag.is_paused_upon_creation
            self._remember_pause(live, PAUSED_AS_NEW if chosen is None and by_default else bool(chosen))

    def _carry_caps(self, dag_id: str, graph: Graph) -> None:
        live = self.dags.get(dag_id)
        if live is not None and live.graph.version not in ("", graph.version):
            for old, new in graph.change_from(live.graph).renames.items():
                self.admission.rename_task(dag_id, old, new)

    def _remember_pause(self, live: LiveDag, paused: int) -> None:
        live.paused = self._pauses[live.dag_id] = bool(paused)
        self.commits.put(DAG_STATES, (live.dag_id, int(paused)))

    def _changed(self, live: LiveDag) -> None:
        self._resize(live)
        for observe in self.on_change:
            observe(live)

    def _resize(self, live: LiveDag) -> None:
        size = 0 if live.dag is None or live in (self._arriving or ()) else live.dag.max_active_tasks or UNLIMITED
        live.limit.unpaused_size = size
        live.runs.limit = 0 if live.dag is None or live.paused else live.dag.max_active_runs or UNLIMITED
        self.admission.resize(live.limit, 0 if live.paused else size)
        self.commits.wake()

    def _wake_runs(self, dag_id: str) -> None:
        """The graph has changed, so the runs outside memory come back to be judged."""
        self.commits.execute(self.store.runs.wake_running(dag_id))
        self.commits.then(lambda: self.expect(self[dag_id], AT_ONCE))


def dag_row(dag: DAG, graph: Graph) -> tuple[str, str, str]:
    """The version's first word is the graph's, and its second changes with anything else."""
    text = json.dumps(dag.describe() | {"windows": date_windows(dag)}, default=str)
    # Without escapes, every string stands in the text as it is, so one search of it is enough.
    if any_known() and ("\\" in text or holds_secret(text)):
        text = json.dumps(mask_record(json.loads(text)))
    text = f'{text[:-1]}, "graph": {json.dumps(graph.tasks)}}}'
    return dag.dag_id, f"{graph.version} {fingerprint(text)}", text
