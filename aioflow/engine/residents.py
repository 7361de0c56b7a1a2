"""Memory holds only live work: runs leave it when they end or only wait, and are loaded when needed."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from aioflow.core.rebuild import rebuild
from aioflow.core.records import Run
from aioflow.engine.catalog import LiveDag
from aioflow.engine.journal import log
from aioflow.exceptions import AirflowException, AirflowNotFoundException, StoreError
from aioflow.model.states import FINISHED
from aioflow.store.database import Row
from aioflow.store.schema import AT_ONCE, DONE, NEVER, RESIDENT

if TYPE_CHECKING:
    from aioflow.engine.leader import Leader

# A run that is needed again sooner than this stays in memory.
HORIZON = 30.0
# A large run costs much to load again, so it stays for a while in case more happens to it.
LARGE_RUN = 100
LARGE_RUN_STAYS = 60.0


class Residents:
    def __init__(self, leader: "Leader") -> None:
        self.leader = leader
        self.runs: dict[int, Run] = {}
        self.by_id: dict[tuple[str, str], Run] = {}
        self._loading: dict[int, asyncio.Event] = {}

    def add(self, run: Run) -> None:
        self.runs[run.key] = self.by_id[run.dag_id, run.run_id] = run

    def unpin(self, run: Run) -> None:
        run.pins -= 1
        if not run.pins:
            self.leader.rules().touch(run)

    @contextmanager
    def holding(self, run: Run) -> Iterator[Run]:
        """Keep a run in memory across an await."""
        run.pins += 1
        try:
            yield run
        finally:
            self.unpin(run)

    async def find(self, dag_id: str, run_id: str) -> Run:
        """The run, in memory until the caller next awaits."""
        while (run := self.by_id.get((dag_id, run_id))) is None:
            row = await self.leader.store.find_run(dag_id, run_id, urgent=True)
            if row is None:
                raise no_such_run(dag_id, run_id)
            unreadable = await self.load([row[0]])
            if unreadable:
                raise unreadable[0]
        return run

    async def load(self, keys: Iterable[int]) -> list[Exception]:
        """Bring runs into memory, where they are until the caller next awaits. Gives the errors of unreadable ones."""
        wanted = [key for key in dict.fromkeys(keys) if key not in self.runs]
        while pending := next((self._loading[key] for key in wanted if key in self._loading), None):
            await pending.wait()
            wanted = [key for key in wanted if key not in self.runs]
        if not wanted:
            return []
        loaded = asyncio.Event()
        self._loading.update(dict.fromkeys(wanted, loaded))
        try:
            runs, *parts = await self.leader.store.whole_runs(wanted)
            tasks, waits, callbacks = map(_by_run, parts)
            errors = []
            for row in runs:
                try:
                    self._restore(row, tasks[row[0]], waits[row[0]], callbacks[row[0]])
                except StoreError as error:
                    errors.append(self._set_aside(row, error))
            return errors
        finally:
            for key in wanted:
                del self._loading[key]
            loaded.set()

    def bar(self, keys: Iterable[int]) -> tuple[list[int], Callable[[], None]]:
        """Keep those of these runs that are outside memory from being loaded, until the function is called."""
        barred, lifted = [key for key in keys if key not in self.runs and key not in self._loading], asyncio.Event()
        self._loading.update(dict.fromkeys(barred, lifted))

        def lift() -> None:
            for key in barred:
                del self._loading[key]
            lifted.set()

        return barred, lift

    def refit(self, live: LiveDag) -> None:
        for run in [run for run in self.runs.values() if run.dag_id == live.dag_id and not run.finished]:
            rebuild(self.leader.rules(), run, live.plan.on(run.logical_date))
            self.leader.waits.rearm(run)

    def review(self, runs: Iterable[Run]) -> tuple[list[Row], list[Run]]:
        """The rows to write for the runs that a commit touches, and which of them may then leave."""
        rows, leaving = [], []
        of_run = self.leader.rows.of_run
        for run in runs:
            wake_at = RESIDENT if run.pins else self._wake_time(run)
            if wake_at != RESIDENT:
                leaving.append(run)
            if run.dirty or wake_at != run.wake_at:
                run.dirty, run.wake_at = False, wake_at
                rows.append(of_run(run))
        return rows, leaving

    def committed(self, leaving: Sequence[Run]) -> None:
        leader = self.leader
        touched = leader.progress.changes.runs
        for run in leaving:
            if run.pins or run in touched or self.runs.get(run.key) is not run:
                continue
            del self.runs[run.key], self.by_id[run.dag_id, run.run_id]
            if run.timer is not None:
                run.timer.cancel()
            if run.sleepers:
                leader.waits.forget(run)
            # Its tasks point back at it. Without this, only a full collection would free them.
            run.tasks, run.fans, run.strays = {}, None, ()
            if run.wake_at != DONE:
                leader.pager.expect(leader.catalog[run.dag_id], NEVER if run.state == "queued" else run.wake_at)
        leader.pager.relieve()

    def _wake_time(self, run: Run) -> float:
        leader = self.leader
        if run.state == "queued":
            return max(run.run_after, AT_ONCE)
        if run.plan.dag is None:
            return DONE if run.state in FINISHED and run.wake_at == DONE else AT_ONCE
        if run.state in FINISHED:
            return DONE
        now = leader.progress.now
        if leader.alone or now < run.stay_until:
            return RESIDENT
        large = bool(run.fans) or len(run.tasks) > LARGE_RUN
        wake_at = leader.waits.first_due(run) if run.stay_until or not large else now
        if wake_at > now + HORIZON:
            return min(wake_at, NEVER)
        if large:
            run.stay_until = now + LARGE_RUN_STAYS
            leader.timers.call_at(run.stay_until, self._look_again, run.key)
        return RESIDENT

    def _look_again(self, key: int) -> None:
        if run := self.runs.get(key):
            self.leader.rules().touch(run)

    def _restore(self, row: Row, tasks: list[Row], waits: list[Row], callbacks: list[Row]) -> None:
        leader = self.leader
        rows, live = leader.rows, leader.catalog[row[1]]
        run = rows.run(row, live.plan)
        records = {(task[1], task[2]): rows.task(task, run) for task in tasks}
        for wait in waits:
            task = records[wait[1], wait[2]]
            task.wait = rows.wait(wait, deferred=task.state == "deferred")
        run.strays = tuple(records.values())
        run.counted = run.state == "running"
        self.add(run)
        progress = leader.rules()
        progress.touch(run)
        rebuild(progress, run, live.plan.on(run.logical_date))
        if live.dag is not None:
            leader.waits.rearm(run)
            leader.runs.set_alarm(run)
            leader.callbacks.resume(run, callbacks)

    def _set_aside(self, row: Row, error: StoreError) -> Exception:
        """A run that cannot be decrypted waits for a leader with the right key, and holds up no other."""
        log(logging.ERROR, "a run cannot be read", dag_id=row[1], run_id=row[2], reason=str(error))
        self.leader.commits.execute(f"UPDATE runs SET wake_at = {RESIDENT} WHERE key = ? AND wake_at > 0", row[0])
        return error


def no_such_run(dag_id: str, run_id: str) -> AirflowException:
    return AirflowNotFoundException(
        f"DAG {dag_id!r} has no run {run_id!r}. Check the ids: `aioflow runs {dag_id}` lists its runs."
    )


def _by_run(rows: list[Row]) -> defaultdict[int, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row[0]].append(row)
    return grouped
