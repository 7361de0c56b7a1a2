"""Declared limits under a leader: their terms, their keys, and the starts and rests that outlive a restart.

A start is stored as pending, and again when its code begins. Otherwise a slow commit would move starts into the next
window. A new leader counts a pending start from its own start.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from math import inf
from typing import NamedTuple

from aioflow.core.admission import Limit, SlotRequests
from aioflow.core.keyed_limits import KeySlots, LimitKeys, in_order
from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.part import Context, Part
from aioflow.model.host import Host
from aioflow.model.limits import limit as declared
from aioflow.model.limits.keys import NoKey, RunKey, key_of
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.store.queries.limits import PENDING, REST, START, Mark
from aioflow.store.schema import LIMIT_MARKS

# Tasks and runs are counted apart, or a run could hold the slot that its own task needs.
TASKS, RUNS = "task", "run"
# The part of `parallelism` that stays free for other DAGs, where there are any.
RESERVED_PART = 10


class Trigger(NamedTuple):
    """A run that has been asked for, but not made."""

    conf: str
    run_id: str | None
    logical_date: float | None
    labels: Mapping[str, str]
    run_after: float | None


class Starts:
    """Starts that have been admitted under a rate. They hold their places in it until `begin` starts their windows."""

    def __init__(self, limits: "Limits", marks: list[tuple[KeySlots, int]]) -> None:
        self._limits = limits
        self._marks = marks

    def begin(self) -> None:
        while self._marks:
            self._limits.begin(*self._marks.pop())


class Limits(Part):
    host: Host

    def __init__(self, context: Context, catalog: Catalog) -> None:
        super().__init__(context)
        self._catalog = catalog
        self.on_room: dict[str, Callable[[Limit], None]] = {TASKS: self.admission.look_at}
        self._names: dict[tuple[str, str], LimitKeys] = {}
        self._declared: dict[str, set[tuple[str, str]]] = {}
        self._of_runs: dict[str, list[tuple[LimitKeys, RunKey]]] = {}
        # For each DAG, by a limit's name and a step: whether the code that is loaded now has declared that.
        self._of_steps: defaultdict[str, dict[tuple[str, str], bool]] = defaultdict(dict)
        self._last_seq, self._swept_at = 0, 0.0
        self.admission.declared_limits = self._of_task
        catalog.on_declare.append(self._declare)

    async def restore(self) -> None:
        now = self.now()
        remembered: dict[KeySlots, float] = {}
        for mark in sorted(await self.store.limits.marks(), key=lambda mark: mark.kind == PENDING):
            self._last_seq = max(self._last_seq, mark.seq)
            if mark.kind == PENDING:
                # It may have begun at any moment before the last leader died.
                mark = mark._replace(kind=START, at=now, until=now + mark.until - mark.at)
                self.commits.put(LIMIT_MARKS, mark)
            if mark.until > now:
                kind, _, name = mark.name.partition(" ")
                key = self.named(kind, name).stored(mark.digest)
                remembered[key] = max(mark.until, remembered.get(key, 0))
                if mark.kind == REST:
                    key.gate.rests_until = max(key.gate.rests_until, mark.until)
                else:
                    key.gate.add_start(mark.at)
        for key, until in remembered.items():
            # This keeps the key in memory until a DAG that declares its limit is loaded.
            self.timers.call_at(until, self._expire, key)
            self._refresh(key)

    def named(self, kind: str, name: str) -> LimitKeys:
        if (found := self._names.get((kind, name))) is None:
            found = self._names[kind, name] = LimitKeys(name, f"{kind} {name}")
        return found

    def in_force(self) -> dict[tuple[str, str], LimitKeys]:
        """Those that a loaded DAG declares, by kind and name."""
        return {name: keys for name, keys in self._names.items() if keys.dag_ids}

    def task_admitted(self, requests: SlotRequests) -> Starts | None:
        """Put its starts in the commit that starts it. None if no rate counts it."""
        rated = [key for key, _ in requests.slots if type(key) is KeySlots and key.of.rates]
        return self._pending([key for key in rated if (key.gate, 1) in requests.slots]) if rated else None

    def run_admitted(self, keys: list[KeySlots]) -> Starts | None:
        rated = False
        for key in keys:
            if key.of.rates:
                key.gate.admitted()
                rated = True
        return self._pending(keys) if rated else None

    def _pending(self, keys: list[KeySlots]) -> Starts | None:
        now = self.now()
        marks = [(key, self._mark(key, PENDING, now, now + key.of.window)) for key in keys if key.of.rates]
        return Starts(self, marks) if marks else None

    def begin(self, key: KeySlots, seq: int) -> None:
        now, gate = self.now(), key.gate
        gate.pending -= 1
        gate.add_start(now)
        self._mark(key, START, now, now + key.of.window, seq)
        if gate.timer is None or len(key.of.rates) > 1 or gate.rests_until > now:
            self._refresh(key)

    def rest(self, limits: Iterable[Limit], name: str, seconds: float) -> None:
        now = self.now()
        for key in limits:
            if isinstance(key, KeySlots) and key.name == name and now + seconds > key.gate.rests_until:
                key.gate.rests_until = now + seconds
                self._mark(key, REST, now, now + seconds)
                self._refresh(key)

    def end_rest(self, key: KeySlots) -> bool:
        if rests := key.gate.rests_until > self.now():
            key.gate.rests_until = -inf
            self.commits.execute(self.store.limits.drop_rests(key.of.stored_name, key.digest, self._last_seq))
            self._refresh(key)
        return rests

    def _mark(self, key: KeySlots, kind: str, at: float, until: float, seq: int = 0) -> int:
        if not seq:
            seq = self._last_seq = self._last_seq + 1
        self.commits.put(LIMIT_MARKS, Mark(seq, key.of.stored_name, key.digest, kind, at, until))
        return seq

    def _refresh(self, key: KeySlots) -> None:
        gate = key.gate
        again = gate.refresh(self.now())
        if gate.timer is not None:
            gate.timer.cancel()
        gate.timer = None if again == inf else self.timers.call_at(again, self._expire, key)
        if gate.size:
            self._tell(key, gate)

    def _tell(self, key: KeySlots, limit: Limit) -> None:
        self.on_room[key.of.stored_name.partition(" ")[0]](limit)
        self.commits.wake()

    def _expire(self, key: KeySlots) -> None:
        self._refresh(key)
        if abs((now := self.now()) - self._swept_at) >= 1:
            self._swept_at = now
            self.commits.execute(self.store.limits.drop_marks(now))

    def _declare(self, live: LiveDag) -> None:
        found: defaultdict[tuple[str, str], list[declared.Limit]] = defaultdict(list)
        for operator in live.dag.task_dict.values() if live.dag else ():
            for limit in operator.limits:
                found[TASKS, limit.name].append(limit)
        for limit in live.dag.limits if live.dag else ():
            found[RUNS, limit.name].append(limit)
        for name in self._declared.pop(live.dag_id, set()).union(found):
            self._set_terms(self.named(*name), live.dag_id, {id(each): each for each in found.get(name, ())}.values())
        if steps := self._of_steps.get(live.dag_id):
            steps.update(dict.fromkeys(steps, False))
            replaced = [name for kind, name in found if kind == TASKS] if live.dag else [name for name, _ in steps]
            self._drop_old_steps(live.dag_id, replaced)
        if live.dag is not None:
            self._declared[live.dag_id] = set(found)
            own = in_order(live.dag.limits)
            self._of_runs[live.dag_id] = [(self.named(RUNS, limit.name), RunKey(limit, live.dag)) for limit in own]
        admission = self.admission
        admission.reserve = admission.parallelism // RESERVED_PART if len(self._declared) > 1 else 0

    def declare_step(self, operator: BaseOperator) -> None:
        """A step is in no graph, so its limits are known only from its first call.

        Its old code may outlive a deploy, so those terms hold until the new code declares the step or the limit.
        """
        dag_id, names = operator.dag_id, {limit.name for limit in operator.limits}
        step, steps = f"{dag_id} {operator.task_id}", self._of_steps[dag_id]
        if not (is_current := operator.dag is self._catalog[dag_id].dag):
            names -= {name for (name, _), current in steps.items() if current}
            names -= {name for kind, name in self._declared.get(dag_id, ()) if kind == TASKS}
        for limit in operator.limits:
            if limit.name in names:
                steps[limit.name, step] = is_current
                self._set_terms(self.named(TASKS, limit.name), step, [limit])
        if is_current:
            self._drop_old_steps(dag_id, names, step)

    def _drop_old_steps(self, dag_id: str, names: Collection[str], step: str = "") -> None:
        steps = self._of_steps[dag_id]
        for (name, declarer), current in list(steps.items()):
            if not current and (name in names or declarer == step):
                del steps[name, declarer]
                self._set_terms(self.named(TASKS, name), declarer, ())

    def _set_terms(self, keys: LimitKeys, declarer: str, limits: Iterable[declared.Limit]) -> None:
        if keys.declare(declarer, limits):
            for key in list(keys.keys.values()):
                key.size = keys.slots
                self._tell(key, key)
                self._refresh(key)

    def fault_of(self, task: LiveTask) -> NoKey | None:
        """A task that has no key is admitted without its limits, only to fail with this."""
        for limit, _ in task.slot_requests.slots:
            if type(limit) is KeySlots:
                return None
        try:
            self._keys_of(task)
        except NoKey as fault:
            return fault
        return NoKey("The key of a limit failed only the first time. Make it depend on nothing that changes.")

    def keys_of_run(self, run: LiveRun, among: Collection[declared.Limit] | None = None) -> list[KeySlots]:
        """Of all its DAG's limits, or only of these."""
        found = []
        for keys, key in self._of_runs[run.dag_id]:
            if among is None or key.limit in among:
                found.append(keys.key(key.of(run, self.host)))
        return found

    def keys_of_trigger(self, live: LiveDag, limits: list[declared.Limit], trigger: Trigger) -> list[KeySlots]:
        """There are none if one cannot be worked out. The run is then made, and fails with the reason."""
        now = self.now()
        run = LiveRun(0, live.plan, live.dag_id, trigger.run_id or "", trigger.logical_date or now, now)
        run.conf, run.facts = trigger.conf, run.facts._replace(labels=trigger.labels)
        try:
            return [] if live.dag is None else self.keys_of_run(run, limits)
        except NoKey:
            return []

    def _keys_of(self, task: LiveTask) -> list[KeySlots]:
        operator = task.node.operator
        ti = TaskInstance(operator, task.run, self.host, task.index, task.try_number, task.started_at)
        return [self.named(TASKS, limit.name).key(key_of(limit, ti)) for limit in in_order(operator.limits)]

    def _of_task(self, task: LiveTask) -> list[Limit]:
        try:
            keys = self._keys_of(task)
        except NoKey:
            return []
        # A parked task goes on with the same try, which is no start.
        return [*keys, *[key.gate for key in keys if task.wait is None]]
