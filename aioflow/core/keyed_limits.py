"""What a declared `Limit` comes to for each key: slots like a pool's, and a gate that its rate or a rest closes.

Keys are held weakly: one goes with its last waiter, holder or timer, so no count can drift.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from aioflow.core.admission import UNLIMITED, Limit
from aioflow.model.limits import limit as declared


class LimitKeys:
    """All the keys of one name. A key exists only while something holds it: a waiter, a holder or a gate's timer."""

    def __init__(self, name: str, stored_name: str) -> None:
        self.name = name
        self.stored_name = stored_name
        self.slots = UNLIMITED
        self.rates: frozenset[declared.Rate] = frozenset()
        self.window = 0.0
        """The longest of the rates'."""
        self.keys: WeakValueDictionary[str, KeySlots] = WeakValueDictionary()
        self._by_declarer: dict[str, list[declared.Limit]] = {}

    def declare(self, declarer: str, limits: Iterable[declared.Limit]) -> bool:
        """For a DAG's id, or that with a space and a step's name. True if it changes anything.

        Where declarations differ, all of them hold.
        """
        self._by_declarer[declarer] = list(limits)
        if not self._by_declarer[declarer]:
            del self._by_declarer[declarer]
        every = [limit for some in self._by_declarer.values() for limit in some]
        before = self.slots, self.rates
        # What a removed DAG has queued keeps to the last terms.
        if every:
            self.slots = min(limit.slots or UNLIMITED for limit in every)
            self.rates = frozenset(filter(None, (limit.parsed_rate for limit in every)))
            self.window = max((rate.window for rate in self.rates), default=0.0)
        return before != (self.slots, self.rates)

    def key(self, text: str) -> "KeySlots":
        found = self.stored(_digest(text))
        found.key = text
        return found

    def find(self, text: str) -> "KeySlots | None":
        return self.keys.get(_digest(text))

    @property
    def dag_ids(self) -> list[str]:
        return sorted({declarer.partition(" ")[0] for declarer in self._by_declarer})

    def stored(self, digest: str) -> "KeySlots":
        if (found := self.keys.get(digest)) is None:
            found = self.keys[digest] = KeySlots(self, digest)
        return found


# A busy key comes again soon.
@lru_cache(maxsize=256)
def _digest(key: str) -> str:
    """A key may be long, or hold a secret, so only this is stored."""
    return blake2b(key.encode("utf-8", "surrogatepass"), digest_size=12).hexdigest()


class KeySlots(Limit):
    __slots__ = ("__weakref__", "_gate", "digest", "key", "label", "of")

    def __init__(self, of: LimitKeys, digest: str) -> None:
        super().__init__("limit", of.name, of.slots)
        self.of = of
        self.digest = digest
        self.label = f"{of.name}={digest}"
        """How the name of a run's lane lists it."""
        self.key = ""
        """Its text, which is unknown after a restart until some task or run has this key again."""
        self._gate: Gate | None = None

    def twin(self) -> "KeySlots":
        """Other slots of the same key, behind the same gate."""
        twin = KeySlots(self.of, self.digest)
        twin.key, twin._gate = self.key, self.gate
        return twin

    @property
    def gate(self) -> "Gate":
        """Made on first use, since a run that finds a free slot needs one only under a rate."""
        if self._gate is None:
            self._gate = Gate(self.of)
            if self.of.rates:
                self._gate.refresh(-inf)
        self._gate.key = self.key
        return self._gate


class Gate(Limit):
    """Open to all or to none. A start counts from its admission until a window after its code has begun."""

    __slots__ = ("key", "of", "opens_at", "pending", "rests_until", "room", "starts", "timer")

    def __init__(self, of: LimitKeys) -> None:
        super().__init__("rate", of.name, UNLIMITED)
        self.of = of
        self.key = ""
        self.starts = array("d")
        # Those that have been admitted, and have yet to begin.
        self.pending = 0
        self.room = UNLIMITED
        self.rests_until = self.opens_at = -inf
        self.timer: Any = None

    def admitted(self) -> None:
        if self.of.rates:
            self.pending += 1
            self.room -= 1
            if self.room <= 0:
                self.size = 0

    def add_start(self, at: float) -> None:
        # They stay in order even if the clock is set back.
        self.starts.append(max(at, self.starts[-1]) if self.starts else at)

    def refresh(self, now: float) -> float:
        """Open or close it, and say when to do so again: never, once it has nothing to remember."""
        starts, self.room, self.opens_at = self.starts, UNLIMITED, self.rests_until
        again, oldest = self.rests_until if self.rests_until > now else inf, len(starts)
        for most, window in self.of.rates:
            first = bisect_right(starts, now, key=window.__add__)
            oldest = min(oldest, first)
            room = most - self.pending - (len(starts) - first)
            self.room = min(self.room, room)
            if first < len(starts):
                again = min(again, starts[first] + window)
            if room <= 0:
                must_expire = starts[first - room] if first - room < len(starts) else now
                self.opens_at = max(self.opens_at, must_expire + window)
        if self.of.rates and oldest * 2 > len(starts):
            del starts[:oldest]
        self.size = UNLIMITED if self.room > 0 and self.rests_until <= now else 0
        return again


def in_order(limits: Sequence[declared.Limit]) -> Sequence[declared.Limit]:
    """The first limit that has a key comes first, since that is the key which takes turns with others."""
    return sorted(limits, key=lambda limit: limit.key is None) if len(limits) > 1 else limits
