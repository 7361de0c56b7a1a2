"""A task that waits keeps its limits and pool slots, and its steps and child runs borrow those that they need.

A loan is a limit of its own, as large as what its lender holds. So borrowers take turns as at any other limit.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TypeVar

from aioflow.core.admission import UNLIMITED, Admission, Limit, SlotRequests
from aioflow.core.keyed_limits import KeySlots
from aioflow.core.live_run import LiveRun
from aioflow.core.records import Calls, LiveTask, Step

H = TypeVar("H")
Loan = dict[Hashable, Limit]
Slots = Collection[tuple[Limit, int]]


class Loans:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._loans: dict[str, Loan] = {}
        # A loan keeps the name that it was opened under, even if a deploy renames its lender.
        self._names: dict[Calls, str] = {}
        # The child runs that have asked for a lender's loan, whether or not it had one open then.
        self._asked: dict[str, dict[LiveTask, None]] = {}
        self._kept: dict[Calls, list[tuple[Limit, int]]] = {}
        admission.borrow = self.borrow

    def open(self, calls: Calls, kept: list[tuple[Limit, int]]) -> None:
        name = self._names[calls] = f"{calls.run.key} {calls.caller_id}"
        self._kept[calls] = kept
        self._loans[name] = {_identity(limit): _twin(limit, slots) for limit, slots in kept}
        self._queue_again(name, calls)

    def close(self, calls: Calls) -> None:
        if (name := self._names.pop(calls, None)) is not None:
            self._loans.pop(name, None)
            del self._kept[calls]
            self._queue_again(name, calls)

    def lenders(self, step: Step) -> list[str]:
        """Those above it that hold slots, the nearest first."""
        return [*filter(None, map(self._names.get, _callers(step))), *step.run.facts.lenders]

    def borrow(self, task: LiveTask, requests: SlotRequests) -> SlotRequests:
        if not self._loans and not task.run.facts.lenders:
            return requests
        names = self.lenders(task) if type(task) is Step else task.run.facts.lenders
        for name in names:
            self._asked.setdefault(name, {})[task] = None
        if not (loans := [self._loans[name] for name in names if name in self._loans]):
            return requests
        slots, pool = [], requests.pool
        for limit, needed in requests.slots:
            lent = next(filter(None, (loan.get(_identity(limit)) for loan in loans)), None)
            if lent is None:
                slots.append((limit, needed))
                continue
            pool = lent if limit is pool else pool
            slots.append((lent, min(needed, lent.size)))
            if needed > lent.size:
                slots.append((limit, needed - lent.size))
        return requests._replace(pool=pool, slots=tuple(slots))

    def deadlock(self) -> list[tuple[Calls, Limit]]:
        """A ring of lenders, each with a limit that work below it needs."""
        stuck = {
            calls: {request for task in self._asked[name] if task.ticket for request in task.slot_requests.slots}
            for calls, name in self._names.items()
            if name in self._asked
        }
        return ring(stuck, self._kept)

    def forget(self, run: LiveRun) -> None:
        """A child run is leaving memory."""
        for name in run.facts.lenders:
            if asked := {task: None for task in self._asked.pop(name, ()) if task.run is not run and task.ticket}:
                self._asked[name] = asked

    def queue_again(self, task: LiveTask) -> None:
        if task.ticket:
            self._admission.withdraw(task)
            self._admission.push(task)

    def _queue_again(self, name: str, calls: Calls) -> None:
        for task in self._asked.pop(name, ()):
            self.queue_again(task)
        for step in calls.unfinished:
            self.queue_again(step)


def ring(stuck: Mapping[H, Slots], kept: Mapping[H, Slots]) -> list[tuple[H, Limit]]:
    """Holders that each want a limit which the next one holds for good, given what each wants and what it keeps."""
    # Those that can get their slots once the others have ended drop out, until none does.
    while True:
        held, holder = Counter[Limit](), dict[Limit, H]()
        for each in stuck:
            for limit, slots in kept[each]:
                held[limit] += slots
                holder.setdefault(limit, each)
        wants = {
            each: limit
            for each, requests in stuck.items()
            for limit, slots in requests
            if slots <= limit.size < held[limit] + slots
        }
        if len(wants) == len(stuck):
            break
        stuck = {each: stuck[each] for each in wants}
    path: dict[H, Limit] = {}
    at = next(iter(wants), None)
    while at is not None and at not in path:
        path[at] = wants[at]
        at = holder[wants[at]]
    return [] if at is None else list(path.items())[list(path).index(at) :]


def kept_slots(admission: Admission, requests: SlotRequests) -> list[tuple[Limit, int]]:
    """What a task holds on to while it waits."""
    shared = admission.shared_by(requests)
    return [
        (limit, slots)
        for limit, slots in requests.slots
        if limit not in shared and limit.kind != "rate" and limit.size != UNLIMITED
    ]


def _callers(task: LiveTask | None) -> Iterator[Calls]:
    while type(task) is Step:
        yield task.calls
        task = task.calls.caller


def _identity(limit: Limit) -> Hashable:
    """The same for a limit and for a loan of it."""
    return limit.kind, limit.name, isinstance(limit, KeySlots) and limit.digest


def _twin(limit: Limit, slots: int) -> Limit:
    twin = limit.twin() if isinstance(limit, KeySlots) else Limit(limit.kind, limit.name, 0)
    twin.size = slots
    return twin
