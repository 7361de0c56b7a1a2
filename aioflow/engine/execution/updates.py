"""The command behind `publish`. An attempt numbers its values from 1, which is how a repeat is known.

A stream reads the table, and the event `published` only wakes it: events are not encrypted, and are pruned apart from
runs.
"""

import asyncio
from weakref import WeakValueDictionary

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LOOSE, LiveTask
from aioflow.core.steps import calls_of
from aioflow.engine.events.stream import Notice
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command
from aioflow.exceptions import AirflowException, AirflowFailException
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import UPDATES

MOST_UPDATES = 1_000_000


class Updates(Part):
    def __init__(self, context: Context, run_cache: RunCache) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        # A value that needs no look at the store must not overtake one that does.
        self._turns: WeakValueDictionary[LiveTask, asyncio.Lock] = WeakValueDictionary()

    @command("publish")
    async def publish(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        map_index: int,
        try_number: int,
        number: int,
        value: str,
        replaying: bool = False,
    ) -> None:
        run = await self._run_cache.find(dag_id, run_id)
        task = _running_as(run, task_id, map_index, try_number)
        attempt = task and task.attempt
        if task is not None:
            async with self._turns.setdefault(task, asyncio.Lock()):
                may_repeat = number <= task.facts.published
                if may_repeat and (replaying or _has_record_ahead(task) or await self._repeats(task, number, value)):
                    return
                if task.attempt is attempt:
                    return self._add(task, number, value)
        raise AirflowException("This try is over, so it can no longer publish.")

    async def _repeats(self, task: LiveTask, number: int, value: str) -> bool:
        await self.commits.committed()
        return await read_with_retry(self.store.updates.repeats, task, number, value)

    def _add(self, task: LiveTask, number: int, value: str) -> None:
        run, transitions = task.run, self.transitions()
        seq = run.facts.updates + 1
        if seq > MOST_UPDATES:
            raise AirflowFailException(f"The run has had {MOST_UPDATES:,} updates, which is the most. Publish fewer.")
        instance = task.task_id, task.index, task.try_number
        self.commits.put(UPDATES, (run.key, seq, *instance, number, transitions.now, value))
        transitions.set_facts(run, run.facts._replace(updates=seq))
        task.facts = task.facts._replace(published=number)
        transitions.save(task)
        transitions.changes.events.append((run.dag_id, run.run_id, *instance, Notice.PUBLISHED.value))


def _has_record_ahead(task: LiveTask) -> bool:
    """Before its first durable call, an attempt has no journal to tell it that it is a replay."""
    calls = calls_of(task)
    return calls is not None and calls.listener is None and any(step.seen != LOOSE for step in calls.steps.values())


def _running_as(run: LiveRun, task_id: str, map_index: int, try_number: int) -> LiveTask | None:
    """A try knows its task by the id that it began with, which a deploy may have changed since."""
    task = run.find(task_id, map_index)
    if task is None or task.attempt is None:
        tasks = *run.instances(), *run.unfinished_steps(), *run.undo_under_way()
        running = (each for each in tasks if each.attempt is not None and each.index == map_index)
        task = next((each for each in running if each.attempt.ti.task.stored_id == task_id), None)
    return task if task is not None and task.try_number == try_number else None
