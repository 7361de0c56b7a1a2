"""How tasks and runs wait for declared limits: in order within a key, while keys take turns.

All that need the very same limits form a lane. A lane waits as one, at one limit, so a long backlog costs no more to
pass over than a single task does.
"""

from collections import OrderedDict
from heapq import heappop, heappush, heapreplace
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from aioflow.core.admission import Limit


class Lane:
    __slots__ = ("home", "slots")

    def __init__(self, home: "Limit", slots: "tuple[tuple[Limit, int], ...]") -> None:
        self.home = home
        """The limit of its key. It waits there first, and returns after each start."""
        self.slots = slots

    def obstacle(self, at: "Limit") -> "Limit | None":
        """Where it has to wait, now that its turn has come at this limit. None if it may start."""
        full = awaited = None
        for limit, needed in self.slots:
            if limit.used + needed > limit.size:
                if limit is not at:
                    return limit
                full = limit
            elif limit.lanes and limit is not at:
                awaited = awaited or limit
        # A key queues behind others for what they share, or it would take back each slot that it frees.
        return awaited if full is None and at is self.home else full


L = TypeVar("L", bound=Lane)
_ties = count()


class Turns(OrderedDict["Limit", list[tuple[Any, int, L]]]):
    """The lanes that wait at one limit, by key. Each has an order, and of one key's lanes the lowest goes first."""

    __slots__ = ()

    def add(self, lane: L, order: Any) -> None:
        heappush(self.setdefault(lane.home, []), (order, next(_ties), lane))

    def first(self) -> L:
        for key in self:
            return self[key][0][2]
        raise IndexError

    def remove_first(self, lane: L, served: bool) -> None:
        """If it was `served`, its key goes to the back."""
        lanes = self[key := lane.home]
        heappop(lanes)
        if not lanes:
            del self[key]
        elif served:
            self.move_to_end(key)

    def reorder_first(self, lane: L, order: Any) -> None:
        """It has been served, and waits here again."""
        heapreplace(self[lane.home], (order, next(_ties), lane))
        self.move_to_end(lane.home)

    def lanes(self) -> list[L]:
        return [lane for lanes in self.values() for _, _, lane in lanes]
