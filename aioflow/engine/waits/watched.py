"""Which keys of runs and assets a commit fires. Only what some task has waited for is watched, so the rest is free."""

import json
from collections.abc import Iterator

from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes, LiveTask
from aioflow.core.unrolled import is_gate
from aioflow.engine.runs.part import Context, Part
from aioflow.model.runtime.waits import OR_ANY_FAULT, asset_key, part_of, run_key
from aioflow.model.states import FINISHED
from aioflow.model.support.names import split_iteration
from aioflow.store.schema import ASSET_EVENTS, META

# Begins the name of the `meta` row of a DAG's part.
_PART = "watched "


class Watched(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The keys of assets and of DAGs' loads, and the DAGs for whose runs any change counts.
        self._whole: set[str] = set()
        self._parts: dict[str, set[str]] = {}

    @property
    def anything(self) -> bool:
        return bool(self._whole or self._parts)

    def __contains__(self, key: str) -> bool:
        """For the key of an asset or of a DAG's load."""
        return key in self._whole

    async def restore(self) -> None:
        self._whole.update(json.loads(await self.store.meta.get("watched") or "[]"))
        for name in await self.store.meta.names(_PART):
            dag_id, _, part = name.removeprefix(_PART).rpartition(" ")
            self._parts.setdefault(dag_id, set()).add(part)

    def add(self, key: str) -> None:
        kind, dag_id, *_ = key.split(" ", 2)
        if kind == "run" and (part := part_of(key)) is not None:
            if part not in self._parts.setdefault(dag_id, set()):
                self._parts[dag_id].add(part)
                self.commits.put(META, (f"{_PART}{dag_id} {part}", ""))
        elif kind in ("run", "asset", "dag") and (name := dag_id if kind == "run" else key) not in self._whole:
            self._whole.add(name)
            self.commits.put(META, ("watched", json.dumps(sorted(self._whole))))

    def fired_by(self, changes: Changes) -> Iterator[str]:
        whole, parts = self._whole, self._parts
        if updates := self.commits.batch.rows.get(ASSET_EVENTS):
            yield from whole.intersection(asset_key(key) for key, _ in updates)
        runs = [run for run in changes.runs if run.dag_id in whole or run.dag_id in parts]
        if not runs:
            return
        changed = {event[:2] for event in changes.events}
        own_state = {event[:2] for event in changes.events if event[2] is None}
        fired: dict[LiveRun, set[str | None]] = {}
        for run in runs:
            name = run.dag_id, run.run_id
            fired[run] = {None} if run.dag_id in whole and name in changed else set()
            if name in own_state:
                fired[run].update(parts.get(run.dag_id, ()))
        for task in changes.tasks:
            if watched := parts.get(task.run.dag_id):
                fired[task.run].update(_parts_changed(task, watched))
        for run, some in fired.items():
            for part in some:
                yield run_key(run.dag_id, run.run_id, part)
                yield run_key(run.dag_id, run.logical_date, part)


def _parts_changed(task: LiveTask, watched: set[str]) -> set[str]:
    if (node := task.run.plan.nodes.get(task.task_id)) is not None and is_gate(node):
        # It says whether the tasks of its loop have ended for good.
        return watched
    fault = task.state in FINISHED and task.state != "success"
    if task.mapped_task is not None and task.mapped_task.left and task.state and not fault:
        return set()
    task_id = split_iteration(task.task_id)[0]
    own = watched.intersection((task_id, task_id + OR_ANY_FAULT))
    return own.union(part for part in watched if part.endswith(OR_ANY_FAULT)) if fault else own
