"""Finds runs that hold their DAGs' limits while each waits for a child run that needs the next one's."""

from collections import defaultdict

from aioflow.core.admission import Limit
from aioflow.core.keyed_limits import KeySlots
from aioflow.core.loans import ring
from aioflow.engine.execution.limit_names import name_limit
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.run_limits import RunLimits
from aioflow.store.rows import RunRow
from aioflow.store.store import Store

# One search looks at no more runs than this.
MOST_RUNS = 500


class DeadlockSearch:
    """It starts from each awaited DAG's oldest queued run, which a deadlock comes to hold sooner or later."""

    def __init__(self, store: Store, catalog: Catalog, run_limits: RunLimits) -> None:
        self._store = store
        self._run_limits = run_limits
        self._caps = {
            dag_id: Limit("runs", dag_id, live.runs.limit)
            for dag_id, live in catalog.dags.items()
            if live.runs.limit and live.runs.room <= 0 and live.runs.unfinished > live.runs.active
        }
        self._wants: dict[int, list[tuple[Limit, int]]] = {}
        self._names: dict[int, str] = {}

    async def warnings(self) -> list[str]:
        full: list[Limit] = []
        for dag_id, *_ in await self._store.runs.one_waiter_of_each_dag():
            full += filter(None, [self._caps.get(dag_id)])
            for run_id, _ in await self._store.limits.first_waiting(dag_id):
                full += self._obstacles(await self._store.runs.find(dag_id, run_id))
        kept: defaultdict[int, list[tuple[Limit, int]]] = defaultdict(list)
        seen: set[Limit] = set()
        while full:
            if (limit := full.pop()) in seen:
                continue
            seen.add(limit)
            for key in await self._holders(limit):
                if not (wants := await self._wants_of(key)):
                    break
                kept[key].append((limit, 1))
                full += (wanted for wanted, _ in wants)
        links = ", which is held by ".join(
            f"{self._names[key]}, whose child run waits for {name_limit(limit)}"
            for key, limit in ring({key: self._wants[key] for key in kept}, kept)
        )
        advice = "Cancel one of these runs. To prevent it, have DAGs call each other in one direction only."
        return [f"There is a deadlock: {links}, which is held by the first. {advice}"] if links else []

    async def _holders(self, limit: Limit) -> list[int]:
        if limit.size > MOST_RUNS:
            return []
        if isinstance(limit, KeySlots):
            return self._run_limits.holders(limit)
        return await self._store.runs.running_keys(limit.name)

    async def _wants_of(self, key: int) -> list[tuple[Limit, int]]:
        """The full limits that keep queued some run which this one waits for, directly or through others."""
        if key not in self._wants and len(self._wants) < MOST_RUNS:
            wants = self._wants[key] = []
            self._names[key], children = await self._store.runs.awaited_by(key)
            for child in children:
                wants += ((limit, 1) for limit in self._obstacles(child))
                wants += await self._wants_of(child.key) if child.state == "running" else ()
        return self._wants.get(key, [])

    def _obstacles(self, run: RunRow | None) -> list[Limit]:
        if run is None or run.state != "queued":
            return []
        keys = [key for key in self._run_limits.keys_of(run.dag_id, run.lane) if key.used >= key.size]
        return [*keys, *filter(None, [self._caps.get(run.dag_id)])]
