"""Counts the work that ends in each minute, and samples how long tasks wait for a slot.

It has no timer, and its rows only join commits that have events. So an idle engine neither wakes nor writes for it.

A sample says when the oldest task began to wait, so that the quiet minutes before it can be filled in.
"""

from operator import countOf
from typing import Any

from aioflow.core.records import Changes
from aioflow.engine.execution.stuck_work import StuckWork
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.commands import query
from aioflow.store.queries.events import of_runs, state_of

MINUTE = 60
# Places in a row of `activity`. A run's count is two places after a task's.
_COUNTS = ("success", 1), ("failed", 2)
_SINCE = 6


class ActivityMeter(Part):
    def __init__(self, context: Context, stuck_work: StuckWork) -> None:
        super().__init__(context)
        self._stuck_work = stuck_work
        self._row = self._sample()
        self._unsaved: list[list[Any]] = []
        self.commits.before_start.append(self._turn_page)
        self.commits.closing.append(self._count)

    async def drain(self) -> None:
        self._save_counts()

    @query("recent_activity")
    def recent(self) -> list[list[Any]]:
        """The rows that are not stored yet, and one for this moment."""
        return [row for row in (*self._unsaved, self._row, self._sample()) if any(row[1:])]

    def _turn_page(self) -> None:
        """Before tasks are admitted, so that the sample has those whose long wait is just ending."""
        if not 0 <= self.core.now - self._row[0] < MINUTE:
            self._begin_row()

    def _begin_row(self) -> None:
        ended, self._row = self._row, self._sample()
        # A later sample of the same wait says all that an earlier one does.
        if any(ended[1:5]) or ended[_SINCE] not in (0, self._row[_SINCE]):
            self._unsaved.append(ended)

    def _sample(self) -> list[Any]:
        now = self.now()
        since = min((task.waiting[1] for task in self._stuck_work.oldest().values()), default=0.0)
        return [int(now // MINUTE) * MINUTE, 0, 0, 0, 0, float(since and max(now - since, 0)), float(since)]

    def _count(self, changes: Changes) -> None:
        row, states = self._row, list(map(state_of, changes.events))
        for state, place in _COUNTS:
            if ended := states.count(state):
                runs = countOf(map(state_of, of_runs(changes.events)), state)
                row[place] += ended - runs
                row[place + 2] += runs
        if self._unsaved and changes.events:
            self._save()
        if self.background.stopping:
            self._save_counts()

    def _save_counts(self) -> None:
        """While the leader stops, any commit may be its last."""
        if any(self._row[1:5]):
            self._unsaved.append(self._row.copy())
            self._row[1:5] = 0, 0, 0, 0
        self._save()

    def _save(self) -> None:
        while self._unsaved:
            self.commits.execute(self.store.attention.add_activity(self._unsaved.pop()))
