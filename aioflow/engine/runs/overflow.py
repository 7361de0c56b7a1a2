"""Runs that only wait for slots go back to the store once too many tasks, or too many bytes, wait for the same slots.

So the run loader can load every run that is due, however long the backlog. Only the runs that it loads during a
backlog, those that join a key's queue during one, and those with large results, are looked at here.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from zlib import crc32

from aioflow.core.keyed_limits import KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import Changes, LiveTask, MappedTask
from aioflow.engine.runs.catalog import Catalog, LiveDag
from aioflow.engine.runs.lifecycle import BACKLOG
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import PAGE, RunCache
from aioflow.engine.runs.run_loader import RunLoader
from aioflow.engine.support.clock import Timer
from aioflow.store.database import Row
from aioflow.store.retry import read_with_retry
from aioflow.store.schema import LAST_LINE, NEVER

# The results that the runs of one line keep in memory, as stored text.
LINE_BYTES = 64 * 2**20
# Smaller results are bounded well enough by the number of tasks.
LARGE_RESULT = 8 * 2**10
# A run is looked at this long after a change, by when it has taken any slots that are free.
PATIENCE = 1.0


@dataclass(slots=True, eq=False)
class _Line:
    """A DAG's runs that wait for the same limits. The counts are of those in memory."""

    live: LiveDag
    wake_at: float
    """What the rows of those in the store say."""
    siblings: "dict[float, _Line]"
    """All the DAG's lines."""
    keyed: bool = False
    """Whether it is for a key of a limit. There may be many of those, and each is first come, first served."""
    tasks: int = 0
    bytes: int = 0
    has_stored: bool = False
    loading: bool = False
    page: int = 1

    @property
    def most_tasks(self) -> int:
        shared = self.keyed and self.live.limit.backlog >= BACKLOG
        return max(BACKLOG // len(self.siblings), 1) if shared else BACKLOG

    def is_full(self, times: int = 1) -> bool:
        return self.tasks >= self.most_tasks * times or self.bytes >= LINE_BYTES * times

    def has_room(self, overdue: bool) -> bool:
        """For a run that joins it now. A wait that is overdue gets the next free slot, so there is more for those."""
        if overdue:
            return not self.is_full(2)
        return not self.is_full() and not (self.keyed and (self.has_stored or self.loading))


@dataclass(slots=True)
class _Watched:
    bytes: int = 0
    timer: Timer | None = None
    line: _Line | None = None
    """Where it has a place, which it keeps for as long as it has tasks in the queue."""
    share: tuple[int, int] = (0, 0)
    """The tasks and bytes that it adds to that line."""


class Overflow(Part):
    def __init__(self, context: Context, catalog: Catalog, run_cache: RunCache, run_loader: RunLoader) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._run_cache = run_cache
        self._recovering = run_loader.recovering
        run_loader.on_recovered = self._refill_all
        self._watched: dict[LiveRun, _Watched] = {}
        self._lines: defaultdict[str, dict[float, _Line]] = defaultdict(dict)
        self._due: list[LiveRun] = []
        self._started = False
        self.commits.closing.append(self._before_commit)
        self.commits.on_large_xcoms = self._weigh
        self.admission.on_behind = self._behind
        run_cache.on_restore.append(self._loaded)
        run_cache.on_evict.append(self._forget)
        run_cache.leave_queue = self._leave_queue
        catalog.on_change.append(self._refill_all)

    async def restore(self) -> None:
        for dag_id, wake_at in await self.store.runs.overflow_lines():
            self._line(dag_id, wake_at).has_stored = True

    def start(self) -> None:
        self._started = True
        for line in [line for lines in self._lines.values() for line in lines.values()]:
            self._refill(line)

    def _line(self, dag_id: str, wake_at: float) -> _Line:
        lines = self._lines[dag_id]
        if wake_at not in lines:
            lines[wake_at] = _Line(self._catalog[dag_id], wake_at, lines)
        return lines[wake_at]

    def _behind(self, task: LiveTask) -> None:
        """One key's backlog holds back no new run, so this is what bounds it. A later look could let it overtake."""
        run = task.run
        crowded = task.slot_requests.dag.backlog >= BACKLOG or self._lines.get(run.dag_id)
        if crowded and self._due[-1:] != [run] and self._watched.setdefault(run, _Watched()).line is None:
            self._look_soon(run)

    def _weigh(self, rows: list[Row]) -> None:
        for key, _, _, result, others, data in rows:
            if (size := len(result) + len(others) + len(data)) >= LARGE_RESULT and (
                run := self._run_cache.runs.get(key)
            ):
                self._watched.setdefault(run, _Watched()).bytes += size
                self._changed(run)

    def _loaded(self, run: LiveRun, callbacks: object) -> None:
        size = sum(len(text) for task in run.instances() if task.xcom for text in task.xcom.values())
        in_line = NEVER < run.wake_at <= LAST_LINE
        if size >= LARGE_RESULT or in_line or self._catalog[run.dag_id].limit.backlog >= BACKLOG:
            self._watched[run] = _Watched(size)

    def _forget(self, run: LiveRun) -> None:
        if (watched := self._watched.pop(run, None)) is not None:
            if watched.timer is not None:
                watched.timer.cancel()
            self._place(watched, None)

    def _changed(self, run: LiveRun) -> None:
        watched = self._watched[run]
        if run.pins <= run.attempts:
            self._place(watched, None)
        elif watched.timer is None and (watched.line or not run.attempts):
            watched.timer = self.timers.call_at(self.now() + PATIENCE, self._look_soon, run)

    def _look_soon(self, run: LiveRun) -> None:
        self._due.append(run)
        self.transitions().touch(run)

    def _before_commit(self, changes: Changes) -> None:
        if not self._watched:
            self._due.clear()
            return
        for run in changes.runs:
            if run in self._watched:
                self._changed(run)
        while self._due:
            if (watched := self._watched.get(run := self._due.pop())) is not None:
                if watched.timer is not None:
                    watched.timer.cancel()
                watched.timer = None
                self._look(run, watched)

    def _look(self, run: LiveRun, watched: _Watched) -> None:
        queued = _queued(run)
        if not queued:
            self._place(watched, None)
            return
        line = self._line(run.dag_id, _wake_at(queued))
        line.keyed = _is_keyed(queued)
        deadlines = [task.wait.deadline for task in queued if task.wait is not None and task.wait.deadline is not None]
        ahead = [deadline for deadline in deadlines if deadline > self.now()]
        # A run that borrows slots must not wait in the store behind runs that need those very slots.
        if watched.line or run.facts.lenders or run.pins != len(queued) or line.has_room(overdue=ahead != deadlines):
            self._place(watched, line, len(queued))
            return
        self._run_cache.overflowing[run] = line.wake_at
        timers = [task.timer.when for task in run.sleepers or () if task.timer is not None]
        if times := [*ahead, *timers, *run.facts.alarms.values()]:
            self._run_cache.store_alarm(run, min(times))

    def _leave_queue(self, run: LiveRun) -> None:
        """Its row has landed. It has kept its tickets until now, so nothing needs undoing if it must stay after all."""
        queued = _queued(run)
        if run.pins != len(queued):
            self.transitions().touch(run)
            return
        for task in queued:
            self.admission.take_back(task)
        line = self._line(run.dag_id, run.wake_at)
        line.has_stored = True
        self._refill(line)

    def _place(self, watched: _Watched, line: _Line | None, tasks: int = 0) -> None:
        old, (old_tasks, old_bytes) = watched.line, watched.share
        watched.line, watched.share = line, (tasks, watched.bytes)
        if line is not None:
            line.tasks += tasks
            line.bytes += watched.bytes
        if old is not None:
            old.tasks -= old_tasks
            old.bytes -= old_bytes
            self._refill(old)

    def _refill_all(self, live: LiveDag) -> None:
        for line in list(self._lines.get(live.dag_id, {}).values()):
            self._refill(line)

    def _refill(self, line: _Line) -> None:
        # The runs that the last leader had in memory were ahead of those in the line.
        if line.loading or self.background.stopping or not self._started or line.live in self._recovering:
            return
        if not line.has_stored and not line.tasks:
            del line.siblings[line.wake_at]
        elif line.has_stored and not line.is_full() and line.live.dag is not None:
            line.loading = True
            self.background.spawn(self._load_page(line))

    async def _load_page(self, line: _Line) -> None:
        line.has_stored = False
        # The read must not see the rows of the last page.
        await self.commits.committed()
        keys = await read_with_retry(self.store.runs.in_line, line.live.dag_id, line.wake_at, line.page)
        line.has_stored |= len(keys) == line.page
        await read_with_retry(self._run_cache.load, keys)
        most_tasks = most_bytes = 1
        for run in filter(None, map(self._run_cache.runs.get, keys)):
            run.dirty = True
            self.transitions().touch(run)
            if (watched := self._watched.get(run)) is not None:
                tasks, line.keyed = max(run.pins, 1), _is_keyed(_queued(run))
                self._place(watched, line, tasks)
                most_tasks, most_bytes = max(most_tasks, tasks), max(most_bytes, watched.bytes)
        # A row does not say how large its run is, so a page is sized by the last one.
        fitting = min(line.most_tasks // most_tasks, LINE_BYTES // most_bytes) // 4
        line.page = max(min(PAGE, line.page * 2, fitting), 1)
        line.loading = False
        self._refill(line)


def _queued(run: LiveRun) -> list[LiveTask]:
    mapped = [task for each in run.tasks.values() if isinstance(each, MappedTask) for task in each.unpacked]
    return [task for task in (*run.tasks.values(), *mapped) if task.ticket]


def _is_keyed(queued: Iterable[LiveTask]) -> bool:
    return any(task.slot_requests.keyed for task in queued)


def _wake_at(queued: Iterable[LiveTask]) -> float:
    """A time that never comes, and is the same for all runs whose tasks draw on the same limits and keys."""
    requests = {request for task in queued for request in task.slot_requests.slots}
    limits = {(each.kind, each.name, isinstance(each, KeySlots) and each.digest, n) for each, n in requests}
    return NEVER + 1 + crc32(ascii(sorted(limits, key=ascii)).encode())
