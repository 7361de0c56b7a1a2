"""Which runs hold a DAG's declared limits, and which wait for them. A run is only its key here: the rest is stored."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator

from aioflow.core.admission import Limit
from aioflow.core.keyed_limits import KeySlots
from aioflow.core.lanes import Lane

# Most lanes only ever have holders, and share this.
_NO_LINE = array("q")
# A line is not worth trimming for fewer runs that have gone from its front.
_LEAST_TRIMMED = 16


class RunLane(Lane):
    """A DAG's runs that have the same keys."""

    __slots__ = (
        "_first", "_left", "_line", "dag_id", "delayed", "holders", "keys", "load_id", "name", "picked", "placed",
        "room", "waiting",
    )  # fmt: skip

    def __init__(self, dag_id: str, name: str, keys: list[KeySlots], room: Limit) -> None:
        # It lists its slots only once a run has to wait for them.
        self.home, self.slots = keys[0], ()
        self.dag_id = dag_id
        self.name = name
        self.keys = keys
        self.room = room
        """What its DAG has left of `max_active_runs`."""
        self.load_id = ""
        """Of the code that worked out its runs' keys, unless they were read from the store."""
        self.holders: dict[int, None] = {}
        self.picked = 0
        """How many of the holders are still being loaded."""
        self.delayed: set[int] | None = None
        """Runs that wait for their `run_after`, and that a later trigger may update."""
        self.waiting = 0
        self.placed = False
        """Whether it is among the lanes of some limit."""
        self._line = _NO_LINE
        self._first = 0
        # Those that have left the line. They are dropped as they reach its front.
        self._left: Counter[int] | None = None

    def delay(self, run: int) -> None:
        self.delayed = self.delayed or set()
        self.delayed.add(run)

    def undelay(self, run: int) -> None:
        if self.delayed:
            self.delayed.discard(run)

    def join(self, run: int, at_front: bool = False) -> None:
        if not self.slots:
            self.slots = tuple([(limit, 1) for limit in (*self.keys, *[key.gate for key in self.keys], self.room)])
        if not self.waiting:
            self._line = array("q")
        if at_front:
            self._line.insert(self._first, run)
        else:
            self._line.append(run)
        self.waiting += 1

    def leave(self, run: int) -> None:
        left = self._left = self._left or Counter()
        left[run] += 1
        self._shorten()

    def front(self) -> int:
        while self._left and self._line[self._first] in self._left:
            self._left[run := self._line[self._first]] -= 1
            if not self._left[run]:
                del self._left[run]
            self._first += 1
        return self._line[self._first]

    def pop(self) -> int:
        run = self.front() if self._left else self._line[self._first]
        self._first += 1
        self._shorten()
        return run

    def waiters(self) -> Iterator[int]:
        left = Counter(self._left)
        for index in range(self._first, len(self._line)):
            if left[run := self._line[index]]:
                left[run] -= 1
            else:
                yield run

    def _shorten(self) -> None:
        self.waiting -= 1
        if not self.waiting:
            self._line, self._first, self._left = _NO_LINE, 0, None
        elif self._first > _LEAST_TRIMMED and self._first * 2 > len(self._line):
            del self._line[: self._first]
            self._first = 0


class RunAdmission:
    def __init__(self) -> None:
        self._turns: OrderedDict[Limit, None] = OrderedDict()
        self.picked: set[int] = set()
        """The runs that have their slots, and are still being loaded."""

    @property
    def has_work(self) -> bool:
        return bool(self._turns)

    def look_at(self, limit: Limit) -> None:
        if limit.lanes and limit.used < limit.size:
            self._turns[limit] = None

    @staticmethod
    def is_free(lane: RunLane) -> bool:
        """Whether a run may start at once, if its DAG has room, without overtaking another."""
        for key in lane.keys:
            if key.used >= key.size or key.lanes or (key.of.rates and (not key.gate.size or key.gate.lanes)):
                return False
        return not (lane.waiting or lane.picked or lane.room.lanes)

    @staticmethod
    def has_slots(lane: RunLane) -> bool:
        return all(key.used < key.size and key.gate.used < key.gate.size for key in lane.keys)

    def wait(self, lane: RunLane, run: int, at_front: bool = False) -> None:
        lane.join(run, at_front)
        if not lane.placed:
            self._place(lane, lane.home)

    @staticmethod
    def hold(lane: RunLane, run: int) -> None:
        lane.holders[run] = None
        for key in lane.keys:
            key.used += 1

    def release(self, lane: RunLane, run: int) -> None:
        del lane.holders[run]
        if run in self.picked:
            self.unpick(lane, run)
        for key in lane.keys:
            key.used -= 1
            if key.lanes:
                self.look_at(key)

    def pick(self) -> tuple[RunLane, int] | None:
        """Take the keys' slots for the next run. The caller counts its start, and its share of `room`."""
        while self._turns:
            at, _ = self._turns.popitem(last=False)
            while at.lanes and at.used < at.size:
                lane: RunLane = at.lanes.first()
                obstacle = lane.obstacle(at)
                if lane.waiting and obstacle is None:
                    self.hold(lane, run := lane.pop())
                    if lane.waiting and at is lane.home:
                        at.lanes.reorder_first(lane, lane.front())
                    else:
                        at.lanes.remove_first(lane, served=True)
                        self._place(lane, lane.home)
                    if at.used < at.size:
                        self.look_at(at)
                    return lane, run
                at.lanes.remove_first(lane, served=False)
                self._place(lane, obstacle or lane.home)
        return None

    def await_load(self, lane: RunLane, run: int) -> None:
        self.picked.add(run)
        lane.picked += 1
        lane.room.used += 1

    def unpick(self, lane: RunLane, run: int) -> None:
        self.picked.remove(run)
        lane.picked -= 1
        lane.room.used -= 1

    def _place(self, lane: RunLane, limit: Limit) -> None:
        lane.placed = bool(lane.waiting)
        if lane.placed:
            limit.add_lane(lane, lane.front())
            self.look_at(limit)
