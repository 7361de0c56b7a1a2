"""Runs near the front of a lane stay in memory for a while, since loading one costs as much as running a small one."""

from aioflow.core.live_run import LiveRun
from aioflow.engine.runs.part import Context, Part

MOST_RUNS = 10_000
# So that one key's backlog leaves room for other keys.
MOST_OF_A_LANE = 128
LONGEST_CONF = 2000
# Each sweep lets go of the runs that the one before it saw too. So no run has a timer, and busy lanes lose none.
SWEEP_EVERY = 5.0


class NextRuns(Part):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # Each with the number of sweeps before it came.
        self._runs: dict[LiveRun, int] = {}
        self._sweeps = 0
        self._timed = False

    def offer(self, run: LiveRun, place: int) -> None:
        """It has just joined its lane, at this place."""
        if place <= MOST_OF_A_LANE and len(self._runs) < MOST_RUNS and len(run.conf) <= LONGEST_CONF and not run.tasks:
            self._runs[run] = self._sweeps
            run.pin()
            if not self._timed:
                self._timed = True
                self.timers.call_at(self.now() + SWEEP_EVERY, self._sweep)

    def release(self, run: LiveRun) -> None:
        """The caller is changing the run, so the next commit looks at it."""
        if run in self._runs:
            del self._runs[run]
            run.unpin()

    def _sweep(self) -> None:
        for run in [run for run, sweeps in self._runs.items() if sweeps < self._sweeps]:
            del self._runs[run]
            self.unpin(run)
        self._sweeps += 1
        self._timed = bool(self._runs)
        if self._timed:
            self.timers.call_at(self.now() + SWEEP_EVERY, self._sweep)
