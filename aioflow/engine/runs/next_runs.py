"""Runs near the front of a lane stay in memory for a while, since loading one costs as much as running a small one."""

from aioflow.core.records import LiveRun
from aioflow.engine.runs.part import Context, Part

MOST_RUNS = 10_000
# So that one key's backlog leaves room for other keys.
MOST_OF_A_LANE = 128
LONGEST_CONF = 2000
# After this many seconds all are let go together, which needs no timer for each.
STAY = 10.0


class NextRuns(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._runs: set[LiveRun] = set()
        self._timed = False

    def offer(self, run: LiveRun, place: int) -> None:
        """It has just joined its lane, at this place."""
        if place <= MOST_OF_A_LANE and len(self._runs) < MOST_RUNS and len(run.conf) <= LONGEST_CONF and not run.tasks:
            self._runs.add(run)
            run.pin()
            if not self._timed:
                self._timed = True
                self.timers.call_at(self.now() + STAY, self._release_all)

    def release(self, run: LiveRun) -> None:
        """The caller is changing the run, so the next commit looks at it."""
        if run in self._runs:
            self._runs.remove(run)
            run.unpin()

    def _release_all(self) -> None:
        self._timed = False
        while self._runs:
            self.unpin(self._runs.pop())
