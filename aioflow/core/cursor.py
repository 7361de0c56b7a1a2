"""Where a DAG's schedule stands. It is stored with each run that it makes, and never derived from the runs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from aioflow.exceptions import DagDefinitionError
from aioflow.model.schedules.schedule import following
from aioflow.model.schedules.timetable import Bounds, Slot, Timetable

# `days_ago` and `today()` move a day at a time.
_MOVING_TOLERANCE = 86400 + 3600
_MAX_CUT_OVER_STEPS = 100_000


@dataclass(slots=True)
class Cursor:
    last: Slot | None = None
    coming: Slot | None = None
    """The run after `last`, as it was last worked out."""
    version: str = ""
    """The schedule that produced `coming`."""
    earliest: float | None = None
    """The `start_date` in force."""
    declared: float | None = None
    declared_at: float = 0
    cut_over: float | None = None
    """Runs that were due before this are passed over."""
    updates_from: float = 0
    """Assets' updates and named schedules' ticks before this start no run. It outlasts `cut_over` for them."""
    passed_over: bool = False
    before_cut_over: Slot | None = None
    """If runs have been passed over and none made since, what `last` was, so that a wrong cut-over can be replaced."""
    backfilled: list[list[float]] = field(default_factory=list)
    """Ranges of logical dates ahead of `last` that are a backfill's to run, or that a manual run has taken."""
    failures: int = 0
    asset_keys: list[str] = field(default_factory=list)
    batches: bool = True
    """Whether one run takes all their waiting updates."""
    partitioned: bool = False
    """Whether it waits for partitions of those assets."""
    partition_version: str = ""
    """The mappers that its incomplete partitions were last judged by."""
    refusals: int = 0
    last_refusal: str = ""

    def dump(self) -> str:
        return json.dumps({name: getattr(self, name) for name in self.__slots__})

    @classmethod
    def load(cls, text: str | None) -> "Cursor":
        cursor = cls(**json.loads(text or "{}"))
        slots = cursor.last, cursor.coming, cursor.before_cut_over
        cursor.last, cursor.coming, cursor.before_cut_over = (slot and Slot.load(slot) for slot in slots)
        return cursor

    def copy(self) -> "Cursor":
        return replace(self, backfilled=list(self.backfilled))

    def adopt(self, timetable: Timetable, bounds: Bounds, now: float, paused: bool) -> Bounds:
        """Take in the DAG as it has just been loaded, and give the bounds to schedule by."""
        declared = bounds.earliest
        if declared is None:
            if self.declared is not None or not bounds.catchup:
                self.earliest = None
            if self.earliest is None and bounds.catchup and not paused:
                self.earliest = round(now, 6)
        elif declared != self.declared:
            if not self._moves_with_the_clock(declared, now):
                self.earliest = declared
            elif paused:
                self.earliest = timetable.align(declared, self.last) if self.last else declared
            self.declared_at = now
        self.declared = declared
        bounds = bounds._replace(earliest=self.earliest)
        version = f"{timetable.summary} {timetable.description} {tuple(bounds)}"
        # A run that fell due while no engine was there is still owed. Any other is worked out again.
        if paused or version != self.version or (self.coming and self.coming.run_after > now):
            self.coming = None
        self.version = version
        return bounds

    def cut_at(self, moment: float) -> None:
        if self.passed_over:
            self.last, self.coming = self.before_cut_over, None
        self.cut_over, self.passed_over, self.before_cut_over = moment, True, self.last

    def next(self, timetable: Timetable, bounds: Bounds, now: float) -> Slot | None:
        """The run to make next, which may not be due yet."""
        if self.cut_over is not None:
            self._pass_over(timetable, bounds, self.cut_over, now)
        slot = self.coming
        if slot is None:
            slot = following(timetable, self.last, bounds, now)
        elif slot.run_after < now and not (bounds.catchup and timetable.periodic):
            # Time has passed since it was worked out, and it may no longer be the latest.
            after = following(timetable, slot, bounds._replace(catchup=True), now) if timetable.periodic else slot
            if after is not None and after.run_after <= now:
                slot = following(timetable, self.last, bounds, now)
        self.coming = slot
        return slot

    def take(self, slot: Slot) -> bool:
        """Move past a run. False if a backfill or a manual run has its date."""
        self.last, self.coming, self.passed_over, self.before_cut_over = slot, None, False, None
        if not self.backfilled:
            return True
        self.backfilled = [span for span in self.backfilled if span[1] >= slot.start]
        return not any(start <= slot.start for start, _ in self.backfilled)

    def upcoming(self, timetable: Timetable, bounds: Bounds, now: float) -> Iterator[Slot]:
        """The runs that an engine would make if it kept up from `now` on. This cursor stays where it is."""
        cursor = self.copy()
        while (slot := cursor.next(timetable, bounds, now)) is not None:
            if cursor.take(slot):
                yield slot
            now = max(now, slot.run_after)

    def _moves_with_the_clock(self, declared: float, now: float) -> bool:
        if self.declared is None or not self.declared < declared <= now:
            return False
        return abs((declared - self.declared) - (now - self.declared_at)) <= _MOVING_TOLERANCE

    def _pass_over(self, timetable: Timetable, bounds: Bounds, moment: float, now: float) -> None:
        last = self.last
        slot = following(timetable, last, bounds, now)
        if slot is not None and slot.run_after < moment:
            # Asking as if there were no catchup leaps over years in one step.
            leap = following(timetable, slot, bounds._replace(catchup=False), moment - 1)
            slot = leap if leap is not None and leap.run_after < moment else slot
        for _ in range(_MAX_CUT_OVER_STEPS):
            if slot is None or slot.run_after >= moment:
                self.last, self.coming, self.cut_over = last, None, None
                return
            last, slot = slot, following(timetable, slot, bounds._replace(catchup=True), moment)
        raise DagDefinitionError(
            f"{type(timetable).__name__} has over {_MAX_CUT_OVER_STEPS:,} runs before the cut-over. "
            "Move the DAG's start_date closer to it."
        )
