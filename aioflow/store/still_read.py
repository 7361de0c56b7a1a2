"""For pruning: which old runs no live or coming run can read any more.

A run looks back for the latest run that has something: any run, one in a state, a scheduled one, or one with a given
XCom. So an old run may go once later runs have all that it has, unless a reader's logical date lies in between.
"""

import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Hashable
from math import inf

from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.support.names import split_iteration
from aioflow.store.database import Row, marks
from aioflow.store.histories import all_runs_of, history_of
from aioflow.store.queries.base import Queries
from aioflow.store.schema import LARGE_MARK

PAGE = 200
ROWS = 2000
_OLD_RUNS = (
    "SELECT key, logical_date, schedule FROM runs WHERE dag_id = ? AND logical_date BETWEEN ? AND ? "
    f"AND (logical_date > ? OR key > ?) ORDER BY logical_date, key LIMIT {ROWS}"
)
# Past this many, a schedule may be gone through twice, which costs only time.
_MOST_REMEMBERED = 200_000


class _Scan:
    """Takes a DAG's runs in the order in which runs look back, from the earliest."""

    def __init__(self, coming: list[float], goes_on: bool = True) -> None:
        """Without `goes_on`, the schedule has been deleted, so no run will come after the last."""
        self.goes_on = goes_on
        self.unread: list[int] = []
        self._coming = sorted(coming, reverse=True)
        # For each thing that can be looked for, the old run that is the latest so far to have it.
        self._latest: dict[Hashable, int] = {}
        # For each of those runs, how many things it is the latest to have.
        self._latest_count: Counter[int] = Counter()
        self._date = -inf
        self._read_at_date = False
        # Old runs of earlier dates that only this date's runs replace, which a reader of this date does not see.
        self._earlier: set[int] = set()
        self._replaced: list[int] = []

    def finished(self, key: int, date: float, has: set[Hashable], old: bool) -> None:
        self._move_to(date)
        for thing in has:
            if (holder := self._latest.pop(thing, None)) is not None:
                self._latest_count[holder] -= 1
                if not self._latest_count[holder]:
                    del self._latest_count[holder]
                    (self._replaced if holder in self._earlier else self.unread).append(holder)
        if old:
            self._latest.update(dict.fromkeys(has, key))
            self._latest_count[key] = len(has)

    def reader(self, date: float) -> None:
        self._move_to(date)
        self._keep_latest()
        self._read_at_date = True

    def end(self) -> None:
        self._move_to(inf)
        if not self.goes_on:
            self.unread += self._latest_count

    def _keep_latest(self) -> None:
        self._latest.clear()
        self._latest_count.clear()

    def _move_to(self, date: float) -> None:
        if date == self._date:
            return
        if self._read_at_date:
            self._keep_latest()
        else:
            self.unread += self._replaced
        self._date, self._read_at_date, self._replaced = date, False, []
        while self._coming and self._coming[-1] <= date:
            self._read_at_date = self._coming.pop() == date
            self._keep_latest()
        self._earlier = set(self._latest_count)


async def unread_runs(
    store: Queries, dag_id: str, last_date: float, before: float, now: float
) -> AsyncIterator[list[int]]:
    """Pages of the keys of such runs that had ended by `before`. None of them has a logical date after `last_date`."""
    next_date = await store.value("SELECT next_logical_date FROM schedules WHERE dag_id = ?", dag_id)
    own = _Scan([now, next_date] if next_date else [now])
    async for keys in _unread_in(store, dag_id, "", own, last_date, before):
        yield keys
    # Each named schedule is a history of its own, and most have few runs to give.
    gathered: list[int] = []
    async for name in _schedules_with_old_runs(store, dag_id, last_date):
        # It may be another DAG's schedule, whose runs start these.
        goes_on = await store.value("SELECT 1 FROM named_schedules WHERE name = ?", name)
        async for keys in _unread_in(store, dag_id, name, _Scan([], bool(goes_on)), last_date, before):
            if len(gathered) + len(keys) > PAGE:
                yield gathered
                gathered = []
            gathered += keys
    if gathered:
        yield gathered


async def _schedules_with_old_runs(store: Queries, dag_id: str, last_date: float) -> AsyncIterator[str]:
    date, key = -1e300, 0
    given: set[str] = set()
    while runs := await store.rows(_OLD_RUNS, dag_id, date, last_date, date, key):
        key, date, _ = runs[-1]
        if len(given) > _MOST_REMEMBERED:
            given.clear()
        for name in {schedule for *_, schedule in runs} - given - {""}:
            given.add(name)
            yield name


async def _unread_in(
    store: Queries, dag_id: str, schedule: str, scan: _Scan, last_date: float, before: float
) -> AsyncIterator[list[int]]:
    # Others' runs are left out here, not in SQL, where one query might have to pass millions.
    history = history_of(dag_id, schedule) if schedule else all_runs_of(dag_id)
    sql = (
        f"SELECT key, logical_date, schedule, run_type, state, wake_at, ended_at FROM runs "
        f"WHERE {history.condition} AND logical_date >= ? AND (logical_date > ? OR key > ?) "
        f"ORDER BY logical_date, key LIMIT {PAGE}"
    )
    date, key, done = -1e300, 0, False
    while not done:
        runs = await store.rows(sql, *history.values, date, date, key)
        # What one page of younger runs does not replace stays for now, which spares reading them all.
        # A deleted schedule is read to its end, since a live run there may still look back.
        done = len(runs) < PAGE or (date > last_date and scan.goes_on)
        own = [run for run in runs if run[2] == schedule]
        after = runs[-1][:2] if runs else (key, date)
        xcoms = await _xcoms(store, [key for key, *_, wake_at, _ in own if wake_at < 0])
        for key, date, _, run_type, state, wake_at, ended_at in own:
            if wake_at >= 0:
                scan.reader(date)
                continue
            has = xcoms[key] | {"any", state}
            if run_type != "manual":
                has |= {"not manual", "scheduled"} if run_type == "scheduled" else {"not manual"}
            scan.finished(key, date, has, old=0 < ended_at <= before)
        key, date = after
        if done:
            scan.end()
        unread, scan.unread = scan.unread, []
        for first in range(0, len(unread), PAGE):
            yield unread[first : first + PAGE]


async def _xcoms(store: Queries, keys: list[int]) -> defaultdict[int, set[Hashable]]:
    """For each run: the declared task id, the map index and the key of each XCom."""
    found: defaultdict[int, set[Hashable]] = defaultdict(set)
    after: Row = 0, "", -1
    while keys and (
        rows := await store.rows(
            f"SELECT run, task_id, map_index, result != '', xcom FROM tasks WHERE run IN ({marks(keys)}) "
            "AND (run, task_id, map_index) > (?, ?, ?) AND (result != '' OR xcom != '') "
            f"ORDER BY run, task_id, map_index LIMIT {ROWS}",
            *keys,
            *after,
        )
    ):
        for run, task_id, index, has_result, others in rows:
            if others == LARGE_MARK:
                sql = "SELECT xcom FROM large_xcoms WHERE run = ? AND task_id = ? AND map_index = ?"
                others = await store.value(sql, run, task_id, index)
            names = [*json.loads(others or "{}"), *[RETURN_VALUE] * bool(has_result)]
            found[run].update((split_iteration(task_id)[0], index, name) for name in names)
        after = rows[-1][:3]
        keys = [key for key in keys if key >= after[0]]
    return found
