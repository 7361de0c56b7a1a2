"""Hands each message to one `MessageSensor`: the one that has waited longest. The task's facts say which it has."""

import json

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask, MappedTask
from aioflow.engine.runs.deploys import Deploys
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import query
from aioflow.engine.waits.mailboxes import Mailboxes, is_too_late
from aioflow.engine.waits.parked import Waits
from aioflow.model.runtime.waits import MESSAGE, Wait
from aioflow.store.queries.messages import Posted
from aioflow.store.schema import WAITS


class MessageSensors(Part):
    def __init__(
        self, context: Context, run_cache: RunCache, deploys: Deploys, waits: Waits, mailboxes: Mailboxes
    ) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._waits = waits
        self._mailboxes = mailboxes
        # For the runs that have had a post since they were loaded: by name, the tasks that have parked for it.
        self._lines: dict[LiveRun, dict[str, dict[LiveTask, None]]] = {}
        waits.conditions[MESSAGE] = self._may_go_on
        mailboxes.on_post.append(self._offer)
        mailboxes.on_return.append(self._wake_all)
        deploys.on_dropped.append(self._put_back)
        run_cache.on_evict.append(self._forget)

    @query("take_message")
    async def take_message(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, try_number: int, names: list[str]
    ) -> list[str] | None:
        """The name and payload of this instance's message. The take is on disk no later than the sensor's end."""
        run = await self._run_cache.find(dag_id, run_id)
        await self._mailboxes.prepare(run, names)
        task = run.find(task_id, map_index)
        if task is None or task.attempt is None or task.try_number != try_number:
            return None
        seq = task.facts.message
        message = await self._mailboxes.read(run, seq) if seq else self._take(task, names)
        return None if message is None else [message.name, message.payload]

    def _take(self, task: LiveTask, names: list[str]) -> Posted | None:
        if (message := self._mailboxes.take(task, names)) is not None:
            task.facts = task.facts._replace(message=message.seq)
            self.transitions().save(task)
            if task.wait is not None:
                task.wait.answer = [message.name, message.payload]
                self._make_due(task, task.wait)
        return message

    def _may_go_on(self, task: LiveTask, wait: Wait) -> bool:
        """Also asked as a sensor parks, since a message may have come after its look."""
        names = json.loads(wait.data)
        ends = wait.due or task.facts.message or (wait.deadline is not None and wait.deadline <= self.now())
        if ends or not self._mailboxes.is_prepared(task.run, names) or self._take(task, names):
            self._make_due(task, wait)
            return True
        if (lines := self._lines.get(task.run)) is not None:
            _join(lines, task, wait)
        return False

    def _make_due(self, task: LiveTask, wait: Wait) -> None:
        """The task may have to queue for a slot, and a restart meanwhile must not forget that it can go on."""
        if wait.due is None:
            wait.due = self.now()
            self.commits.put(WAITS, self.store.codec.of_wait(task, wait))

    def _offer(self, run: LiveRun, name: str) -> None:
        line = self._lines_of(run).get(name)
        while line:
            del line[task := next(iter(line))]
            wait = task.wait
            # One that is due or running looks for itself.
            if wait is None or wait.kind != MESSAGE or wait.due or task.attempt or name not in json.loads(wait.data):
                continue
            if is_too_late(task, self.now()):
                continue
            if self._take(task, [name]) is None:
                line[task] = None
            elif task in (run.sleepers or ()):
                # Otherwise its run is held, or its DAG is not loaded. The stored wait then wakes it.
                self._waits.resume(task)
            return

    def _put_back(self, run: LiveRun) -> None:
        """A sensor takes its message even while it cannot run, and a deploy may then remove it."""
        for task in run.detached if run.facts.messages else ():
            if task.state == "removed" and (seq := task.facts.message):
                task.facts = task.facts._replace(message=0)
                self.transitions().save(task)
                self._mailboxes.put_back(run, seq)

    def _wake_all(self, run: LiveRun) -> None:
        """Each looks for itself."""
        for task in dict.fromkeys(task for line in self._lines_of(run).values() for task in line):
            if task.wait is not None and task.wait.kind == MESSAGE:
                self._make_due(task, task.wait)
                if task in (run.sleepers or ()):
                    self._waits.resume(task)

    def _lines_of(self, run: LiveRun) -> dict[str, dict[LiveTask, None]]:
        if (lines := self._lines.get(run)) is None:
            lines = self._lines[run] = {}
            instances = [task for each in run.tasks.values() if isinstance(each, MappedTask) for task in each.unpacked]
            tasks = *run.tasks.values(), *instances, *run.detached
            parked = [(task, task.wait) for task in tasks if task.wait is not None and task.wait.kind == MESSAGE]
            for task, wait in sorted(parked, key=lambda pair: (pair[1].since, pair[0].index)):
                _join(lines, task, wait)
        return lines

    def _forget(self, run: LiveRun) -> None:
        self._lines.pop(run, None)


def _join(lines: dict[str, dict[LiveTask, None]], task: LiveTask, wait: Wait) -> None:
    for name in json.loads(wait.data):
        lines.setdefault(name, {})[task] = None
