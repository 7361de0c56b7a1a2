"""Which send a signal sensor gets.

Every send is a row with a rising `seq`. At its first look a task instance stores a claim: the `first` seq that counts
for it. Its signal is the earliest send of that name from there on, so a send need write nothing for its waiters, and
neither a later send, a restart nor a clearing changes the answer. The claims also tell which sensors have had a send.
"""

import asyncio
from weakref import WeakValueDictionary

from aioflow.core.records import Changes, LiveTask
from aioflow.core.unrolled import is_gate
from aioflow.engine.runs.lifecycle import Runs
from aioflow.engine.runs.names import check_name
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command, query
from aioflow.engine.waits.parked import Waits
from aioflow.model.runtime.waits import signal_key
from aioflow.model.states import FINISHED
from aioflow.model.support.names import iteration_id, split_iteration
from aioflow.store.queries.signals import Send
from aioflow.store.schema import ITERATION_STARTS, META, SIGNAL_CLAIMS, SIGNAL_SENSORS, SIGNALS

# The store holds only a ceiling for the seqs in use, which is raised this far at a time.
_CEILING, _BLOCK = "signal_seq", 100_000
# The seq of a signal that was kept by schema 1 or 2, which recorded no claims.
_MIGRATED = 1


class Signals(Part):
    def __init__(self, context: Context, run_cache: RunCache, runs: Runs, waits: Waits) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._runs = runs
        self._waits = waits
        self._names = self.store.codec.signal_names
        self._seq = self._ceiling = _MIGRATED
        # By DAG, the tasks that have ever made a claim. No other task's end needs a look.
        self._sensors: dict[str, set[str]] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.commits.before_commit.append(self._before_commit)

    async def restore(self) -> None:
        await self.store.signals.load_name_forms()
        self._seq = self._ceiling = int(await self.store.meta.get(_CEILING) or _MIGRATED)
        self._sensors = await self.store.signals.sensors()

    @command("send")
    async def send(self, name: str, payload: str) -> None:
        """Sends of one name keep their order, however long each takes to find its waiters."""
        check_name("signal's name", name)
        async with self._turns.setdefault(name, asyncio.Lock()):
            await self._waits.gather(signal_key(name))
            self._record(name, payload)

    @query("signal")
    async def look(
        self, name: str, latch: bool, dag_id: str, run_id: str, task_id: str, map_index: int, until: float | None = None
    ) -> str | None:
        """The payload of this instance's signal, if it was sent by `until`."""
        if (task := (await self._run_cache.find(dag_id, run_id)).find(task_id, map_index)) is None:
            return None
        attempt = task.attempt
        if task.run.plan.pipelined:
            # Its attempts start ahead of the commit that holds all that came before them.
            await self.commits.committed()
        claimed, send = await self.store.signals.look(task, name)
        if send is not None and task.run.is_past(until, send.sent_at):
            # As if the sensor had timed out on time, which leaves the send to whoever waits next.
            self.commits.execute(self.store.signals.drop_claims(task))
            return None
        used = not claimed and send is not None and not latch and await self._is_used(task, name, send)
        if not claimed and attempt is not None and task.attempt is attempt:
            stored_name, first = (self._names.stored(name), 1) if send is None else (send.stored_name, send.seq + used)
            self._claim(task, stored_name, first)
        return None if send is None or used else send.payload

    def _before_commit(self, changes: Changes) -> None:
        """Void the claims of sensors that have stopped waiting, and note where loops' iterations begin."""
        if not self._sensors:
            return
        commits, dags = self.commits, self._sensors
        for task in changes.tasks if any(run.dag_id in dags for run in changes.runs) else ():
            run = task.run
            if run.dag_id not in dags or (task.state and task.state not in FINISHED) or task in self._waits.answered:
                continue
            if split_iteration(task.task_id)[0] in dags[run.dag_id]:
                commits.execute(self.store.signals.drop_unanswered_claims(task))
            elif task.state == "success" and (node := run.plan.nodes.get(task.task_id)) and is_gate(node):
                commits.put(ITERATION_STARTS, (run.key, task.task_id, task.index, self._next_seq()))
        self._waits.answered.clear()

    def _record(self, name: str, payload: str) -> None:
        stored, forms = self._names.stored(name), self._names.forms(name)
        # The key is opened first: that can fail, and then no sensor may have had the payload.
        self.store.codec.check_key(payload)
        # Fired first, so that the woken sensors end before the commit is taken, and share it with the signal.
        self._waits.fire(signal_key(name), payload)
        self.commits.put(SIGNALS, (stored, self._next_seq(), self._runs.next_key - 1, self.now(), payload))
        for form in forms:
            for statement in self.store.signals.rename(form, stored) if form != stored else ():
                self.commits.execute(statement)

    def _claim(self, task: LiveTask, stored: str, first: int) -> None:
        run, sensor = task.run, split_iteration(task.task_id)[0]
        if sensor not in self._sensors.setdefault(run.dag_id, set()):
            self._sensors[run.dag_id].add(sensor)
            self.commits.put(SIGNAL_SENSORS, (run.dag_id, sensor))
        place = self._runs.next_key - 1, self._seq
        self.commits.put(SIGNAL_CLAIMS, (run.key, task.task_id, task.index, stored, run.dag_id, sensor, first, *place))

    async def _is_used(self, task: LiveTask, name: str, send: Send) -> bool:
        """Whether this sensor had the send before the task's run was created, or its iteration began.

        A sensor has a send from the moment when both the send and a claim on it exist.
        """
        run, (sensor, iteration) = task.run, split_iteration(task.task_id)
        loop = task.node.operator.loop_group
        gate = iteration_id(loop.gate_task_id, iteration - 1) if loop is not None and iteration > 1 else ""
        if run.key <= send.last_run and not gate and send.seq != _MIGRATED:
            return False
        # It may be a former sensor of its DAG under a new name, whether or not the code says so.
        ids = [sensor, *self._sensors.get(run.dag_id, set()).difference(task.node.operator.dag.task_dict)]
        uses = await self.store.signals.uses(send, run, ids, gate)
        if uses is None:
            return True
        for claim in uses.claims:
            if run.key > max(send.last_run, claim.last_run) or uses.iteration_start > max(send.seq, claim.last_seq):
                return True
        return send.seq == _MIGRATED and await self.store.signals.used_before_upgrade(send, name, task)

    def _next_seq(self) -> int:
        self._seq += 1
        if self._seq > self._ceiling:
            self._ceiling += _BLOCK
            self.commits.put(META, (_CEILING, str(self._ceiling)))
        return self._seq
