"""How many of a DAG's runs are active and queued. Most of them are only in the store, so these are counts."""

from collections.abc import Sequence

from aioflow.core.live_run import LiveRun
from aioflow.model.limits.limit import Limit


class RunQueue:
    __slots__ = (
        "active", "borrowers", "catching_up", "in_lanes", "limit", "limits", "on_request", "overlap", "queued",
        "unasked",
    )  # fmt: skip

    def __init__(self) -> None:
        self.active = self.queued = self.in_lanes = 0
        self.limit = 0
        """`max_active_runs`, or 0 while the DAG is paused or not loaded."""
        self.on_request = False
        """Whether new runs always queue, and start only when someone asks for them."""
        self.limits: Sequence[Limit] = ()
        """Those that the DAG declares. Its runs then wait in lanes, and `queued` counts those that have none yet."""
        self.overlap: Limit | None = None
        """The one of those that does not queue."""
        self.catching_up = False
        """Whether its earlier runs are being brought under its limits. It starts no other meanwhile."""
        self.unasked = 0
        """How many runs that its schedule made wait in lanes."""
        self.borrowers: dict[int, None] = {}
        """The `queued` runs whose parents hold slots. A backlog may be waiting for those, so they pass it."""

    @property
    def unfinished(self) -> int:
        """Apart from those that wait for their `run_after`."""
        return self.active + self.queued + self.in_lanes

    @property
    def room(self) -> int:
        # A leader that stands in for a moment has not counted the runs that it ends, so `active` may be negative.
        return self.limit and self.limit - self.active

    @property
    def is_open(self) -> bool:
        """Whether a new run may start at once, without overtaking another."""
        return not self.queued and self.room > 0 and not self.on_request

    def restore(self, state: str, count: int) -> None:
        if state == "queued":
            self.queued = count
        elif state == "running":
            self.active = count

    def enqueue(self, run: LiveRun) -> None:
        self.queued += 1
        if run.facts.lenders:
            self.borrowers[run.key] = None

    def dequeue(self, run: LiveRun) -> None:
        self.queued -= 1
        self.borrowers.pop(run.key, None)

    def activate(self, run: LiveRun) -> None:
        self.active += 1
        run.counted = True

    def deactivate(self, run: LiveRun) -> bool:
        """False if it was not active."""
        if not run.counted:
            return False
        self.active -= 1
        run.counted = False
        return True
