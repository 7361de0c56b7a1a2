"""Which ready tasks may start: `parallelism`, pools, the caps of DAGs and tasks, and declared limits."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.core.lanes import Lane, Turns
from aioflow.core.records import LiveTask
from aioflow.core.steps import calls_of
from aioflow.model.priority import weight_of
from aioflow.model.runtime.task_instance import TaskInstance

if TYPE_CHECKING:
    from aioflow.model.operator import BaseOperator

UNLIMITED = sys.maxsize
DEFAULT_POOL = "default_pool"
# A ticket holds a task's rank above these bits and its order of arrival in them, so the lowest goes first.
_ARRIVAL_BITS = 48
_ARRIVAL = (1 << _ARRIVAL_BITS) - 1


class Limit:
    """Some slots, and the tasks that wait for them. A full limit takes no turn, so it holds up nothing else."""

    __slots__ = (
        "backlog", "behind", "heap", "kind", "lanes", "lanes_ticket", "listed", "name", "size", "stuck",
        "unpaused_size", "used",
    )  # fmt: skip

    def __init__(self, kind: str, name: str, size: int) -> None:
        self.kind = kind
        self.name = name
        self.size = size
        self.used = 0
        # How many of the used slots are held by code that was told to stop.
        self.stuck = 0
        # For the limit of a paused DAG, whose size is 0.
        self.unpaused_size = 0
        # The tickets of those that wait.
        self.heap: list[int] = []
        self.listed = False
        # Kept for a DAG's limit: how many of its tasks are queued, on whatever limit.
        self.backlog = 0
        # How many of those are behind another of their key.
        self.behind = 0
        # Those that have declared limits wait in lanes. One ticket in the heap stands for all of these.
        self.lanes: Turns[Any] | None = None
        self.lanes_ticket: int | None = None

    @property
    def pressure(self) -> int:
        """The backlog, with each key counted once, so that one key's backlog holds back no other key's runs."""
        return self.backlog - self.behind if self.behind > 0 else self.backlog

    def admitted(self) -> None:
        """Something that has declared limits has just taken a slot."""

    def add_lane(self, lane: Lane, order: Any) -> None:
        if self.lanes is None:
            self.lanes = Turns()
        self.lanes.add(lane, order)


class SlotRequests(NamedTuple):
    """The limits that a task draws on."""

    pool: Limit
    dag: Limit
    slots: tuple[tuple[Limit, int], ...]
    """Each limit, those two included, and how many of its slots the task takes."""
    keyed: bool = False
    """Whether one of them is a key of a declared limit."""

    def plus(self, limit: Limit) -> "SlotRequests":
        return SlotRequests(self.pool, self.dag, (*self.slots, (limit, 1)))

    @property
    def limits(self) -> list[Limit]:
        return [limit for limit, _ in self.slots]

    def only(self, *limits: Limit) -> "SlotRequests":
        return SlotRequests(self.pool, self.dag, tuple(request for request in self.slots if request[0] in limits))


class _TaskLane(Lane):
    __slots__ = ("overdue", "requests", "tickets")

    def __init__(self, home: Limit, requests: SlotRequests, overdue: bool) -> None:
        super().__init__(home, requests.slots)
        self.requests = requests
        # Waits that are past their deadline, and tasks that return for their slots, go ahead of the rest of their key.
        self.overdue = overdue
        self.tickets: deque[int] = deque()


class Admission:
    def __init__(self, parallelism: int) -> None:
        self.parallelism = parallelism
        self.used = 0
        self._limits: dict[tuple[str, str], Limit] = {}
        self._slot_requests: dict[SlotRequests, SlotRequests] = {}
        self._turns: deque[Limit] = deque()
        # Limits with free slots, which the task at their front is saving up.
        self._saving: dict[Limit, None] = {}
        self._arrivals = 0
        self._queued: dict[int, LiveTask] = {}
        self._default_pool = self.pool(DEFAULT_POOL)
        self._default_pool.size = UNLIMITED
        self.suspects = Limit("suspects", "", UNLIMITED)
        """For tasks that were running at two or more of the engine's crashes, so that the culprit ends up alone."""
        # The tickets of aborted runs' teardowns, by the slots that they need and by whether their run has timed out.
        self._expedited: dict[tuple[SlotRequests, bool], deque[int]] = {}
        self._more_expedited = False
        self.declared_limits: Callable[[LiveTask], list[Limit]] = lambda task: []
        """What a task's `limits` come to, with the limit of its key first."""
        self.borrow: Callable[[LiveTask, SlotRequests], SlotRequests] = lambda task, requests: requests
        """Puts loans in place of the limits that the callers of a step or of a child run hold."""
        self.limited: list[LiveTask] = []
        """Admitted tasks that have `limits`. Whoever starts them empties this."""
        self._lanes: dict[tuple[SlotRequests, bool], _TaskLane] = {}
        self.on_behind: Callable[[LiveTask], None] = lambda task: None
        """Called when a task has joined others of its key in the queue."""
        # The tickets and lanes that need more slots than a limit has at all.
        self._oversized: dict[Limit, list[int]] = {}
        self._oversized_lanes: dict[Limit, list[_TaskLane]] = {}
        self.reserve = 0
        """This many of the last slots of `parallelism` go only to DAGs that hold fewer than are left."""
        self._crowding: dict[Limit, None] = {}
        self.awaits_holders = 0
        """While this is not 0 nothing starts, since tasks that held slots under the last leader are being loaded."""

    def limit(self, kind: str, name: str) -> Limit:
        """A limit has no slots until it is resized, so tasks of an unknown pool wait until it exists."""
        found = self._limits.get((kind, name))
        if found is None:
            found = self._limits[kind, name] = Limit(kind, name, 0)
        return found

    def pool(self, name: str) -> Limit:
        return self.limit("pool", name)

    def slot_requests_of(self, operator: "BaseOperator") -> SlotRequests:
        dag_id = operator.dag.dag_id
        pool, dag = self.pool(operator.pool), self.limit("dag", dag_id)
        slot_requests = SlotRequests(pool, dag, ((pool, operator.pool_slots), (dag, 1)))
        if operator.max_active_tis_per_dag is not None:
            cap = self.limit("task", f"{dag_id} {operator.task_id}")
            self.resize(cap, operator.max_active_tis_per_dag)
            slot_requests = slot_requests.plus(cap)
        return self._slot_requests.setdefault(slot_requests, slot_requests)

    def shared_by(self, requests: SlotRequests) -> tuple[Limit, ...]:
        """The limits that a task gives up while it waits for its durable calls."""
        return requests.dag, self.suspects, self._default_pool

    def rename_task(self, dag_id: str, old: str, new: str) -> None:
        """Attempts that began under the old id go on counting towards the task's cap."""
        if (cap := self._limits.pop(("task", f"{dag_id} {old}"), None)) is not None:
            cap.name = f"{dag_id} {new}"
            self._limits["task", cap.name] = cap

    def resize(self, limit: Limit, size: int) -> None:
        limit.size = size
        for ticket in self._oversized.pop(limit, ()):
            heappush(limit.heap, ticket)
        for lane in self._oversized_lanes.pop(limit, ()):
            self._wait_at(limit, lane)
        self.look_at(limit)
        while self._saving:
            self.look_at(self._saving.popitem()[0])

    @property
    def has_work(self) -> bool:
        return not self.awaits_holders and (
            (bool(self._turns) and self.used < self.parallelism) or self._more_expedited
        )

    def push(self, task: LiveTask) -> None:
        node = task.node
        slot_requests, lane = node.slot_requests, None
        overdue = (task.wait is not None and task.wait.overdue) or (task.try_number > 0 and _was_holding(task))
        if task.facts.crashes > 1:
            slot_requests = slot_requests.plus(self.suspects)
        if node.has_own_limits:
            if node.run_cap is not None:
                slot_requests = slot_requests.plus(self._cap_in_run(task, node.run_cap))
            if node.operator.limits:
                lane = self._lane_for(task, slot_requests, overdue)
                slot_requests = lane.requests
        if lane is None and (task.run.calls is not None or task.run.facts.lenders):
            slot_requests = self.borrow(task, slot_requests)
        task.slot_requests = slot_requests
        # The number after a task's own is for the ticket that stands for its lane.
        self._arrivals += 2
        rank = -UNLIMITED if overdue else _chosen_rank(task) if node.rank is None else node.rank
        ticket = task.ticket = (rank << _ARRIVAL_BITS) + self._arrivals
        self._queued[ticket] = task
        task.run.pin()
        line, dag, _, _ = slot_requests
        dag.backlog += 1
        if lane is not None:
            self._join(lane, task)
            return
        # Priority orders a named pool across DAGs. Otherwise DAGs take turns, so a backlog starves nobody.
        if line is self._default_pool:
            line = dag
        heappush(line.heap, ticket)
        if not line.listed:
            self.look_at(line)

    def _cap_in_run(self, task: LiveTask, size: int) -> Limit:
        caps, task_id = task.run.caps or {}, task.node.task_id
        task.run.caps = caps
        if task_id not in caps:
            caps[task_id] = Limit("task in run", task_id, size)
        elif caps[task_id].size != size:
            self.resize(caps[task_id], size)
        return caps[task_id]

    def _lane_for(self, task: LiveTask, requests: SlotRequests, overdue: bool) -> _TaskLane:
        declared = self.declared_limits(task)
        keyed, slots = False, requests.slots
        for limit in declared:
            slots += ((limit, 1),)
        for terms in task.node.operator.limits if declared else ():
            keyed |= terms.key is not None
        requests = SlotRequests(requests.pool, requests.dag, slots, keyed)
        home = declared[0] if declared else requests.dag
        if task.run.calls is not None or task.run.facts.lenders:
            requests = self.borrow(task, requests)
            home = next(limit for limit in requests.limits if (limit.kind, limit.name) == (home.kind, home.name))
        if (lane := self._lanes.get((requests, overdue))) is None:
            lane = self._lanes[requests, overdue] = _TaskLane(home, requests, overdue)
            requests.dag.behind -= keyed
        return lane

    def _join(self, lane: _TaskLane, task: LiveTask) -> None:
        lane.tickets.append(task.ticket)
        lane.requests.dag.behind += lane.requests.keyed
        if len(lane.tickets) == 1:
            self._wait_at(lane.home, lane)
        elif lane.requests.keyed:
            self.on_behind(task)

    def expedite(self, task: LiveTask, overdue: bool) -> None:
        """Let a queued task go first, and in spite of a pause. If `overdue`, it may use slots that are stuck too."""
        self._expedited.setdefault((task.slot_requests, overdue), deque()).append(task.ticket)

    def withdraw(self, task: LiveTask) -> None:
        """Its ticket stays in the heap, and is dropped when it surfaces."""
        del self._queued[task.ticket]
        task.ticket = 0
        task.run.unpin()
        task.slot_requests.dag.backlog -= 1
        task.slot_requests.dag.behind -= task.slot_requests.keyed
        # It may have held the front of its pool against smaller tasks.
        self.look_at(task.slot_requests.pool)

    def take_back(self, task: LiveTask) -> None:
        """Withdraw one of the last tasks of a lane, which may be long, so that not even its ticket stays there."""
        self.withdraw(task)
        lane = self._lanes.get((task.slot_requests, False))
        while lane is not None and len(lane.tickets) > 1 and lane.tickets[-1] not in self._queued:
            lane.tickets.pop()

    @contextmanager
    def keeping_places(self, tasks: Iterable[LiveTask]) -> Iterator[None]:
        """Those that are withdrawn and pushed again on the same terms get their old tickets back.

        Otherwise a DAG whose file is loaded every minute would never reach the front of a busy pool.
        """
        places = [(task, task.ticket, task.slot_requests, task.node.rank) for task in tasks if task.ticket]
        yield
        for task, ticket, slot_requests, rank in places:
            if task.ticket and task.slot_requests == slot_requests and task.node.rank == rank:
                self._queued[ticket] = self._queued.pop(task.ticket)
                task.ticket = ticket

    def admit(self, most: int) -> list[LiveTask]:
        """Take the slots for up to `most` tasks. Each keeps its pin on its run, for the attempt."""
        if self.awaits_holders:
            return []
        admitted = self._admit_expedited(most) if self._expedited else []
        while self._crowding:
            self.look_at(self._crowding.popitem()[0])
        turns, queued, free = self._turns, self._queued, self.parallelism - self.used
        room = min(most, free) - len(admitted)
        tight = self.reserve and free - most < self.reserve
        while turns and room > 0:
            line = turns[0]
            heap = line.heap
            if not heap or line.used >= line.size:
                turns.popleft().listed = False
                continue
            task = queued.get(heap[0])
            if task is None:
                if heappop(heap) == line.lanes_ticket and (task := self._serve_lanes(line, free - len(admitted))):
                    admitted.append(task)
                    room -= 1
                    turns.rotate(-1)
                continue
            slot_requests = task.slot_requests
            if tight and self._crowds(slot_requests.dag, free - len(admitted)):
                self._hold_back(line, slot_requests.dag)
                continue
            for limit, slots in slot_requests.slots:
                if limit.used + slots > limit.size:
                    self._defer(line, slot_requests, limit)
                    break
            else:
                del queued[heappop(heap)]
                for limit, slots in slot_requests.slots:
                    limit.used += slots
                slot_requests.dag.backlog -= 1
                task.ticket = 0
                admitted.append(task)
                room -= 1
                turns.rotate(-1)
        self.used += len(admitted)
        return admitted

    def _serve_lanes(self, line: Limit, free: int) -> LiveTask | None:
        """Deal with the first lane at this limit, whose ticket has just left the heap. Gives a task that may start."""
        assert line.lanes is not None
        lane: _TaskLane = line.lanes.first()
        task = self._queued.get(lane.tickets[0])
        obstacle = None if task is None else lane.obstacle(line)
        if task is not None and obstacle is None and line is lane.home and self._saving:
            obstacle = next((limit for limit, _ in lane.slots if limit in self._saving and limit is not line), None)
        crowds = task is not None and free <= self.reserve and self._crowds(lane.requests.dag, free)
        fits_some_day = obstacle is not line or dict(lane.slots)[line] <= line.size
        if (obstacle is line and fits_some_day and not crowds) or (crowds and line is lane.requests.dag):
            # It keeps its place at the front, as a task does.
            self._turns.popleft().listed = False
            if not crowds:
                self._saving[line] = None
            self._offer_lanes(line)
            return None
        served = task is not None and obstacle is None and not crowds
        line.lanes.remove_first(lane, served)
        self._offer_lanes(line)
        if crowds:
            self._wait_at(lane.requests.dag, lane)
        elif obstacle is line:
            self._oversized_lanes.setdefault(line, []).append(lane)
        elif obstacle is not None:
            self._wait_at(obstacle, lane)
        else:
            if task is not None:
                self._take(task)
            while lane.tickets and lane.tickets[0] not in self._queued:
                lane.tickets.popleft()
            if lane.tickets:
                self._wait_at(lane.home if served else line, lane)
            else:
                del self._lanes[lane.requests, lane.overdue]
                lane.requests.dag.behind += lane.requests.keyed
        return task if served else None

    def _wait_at(self, limit: Limit, lane: _TaskLane) -> None:
        limit.add_lane(lane, 0 if lane.overdue else lane.tickets[0] & _ARRIVAL)
        if limit.lanes_ticket is None:
            self._offer_lanes(limit)
        self.look_at(limit)

    @staticmethod
    def _offer_lanes(limit: Limit) -> None:
        """Among tasks that have no declared limits, the lanes go when their first task would."""
        limit.lanes_ticket = None
        if limit.lanes:
            ticket = limit.lanes_ticket = limit.lanes.first().tickets[0] + 1
            heappush(limit.heap, ticket)

    def _take(self, task: LiveTask) -> None:
        """Its ticket stays where it is, and is dropped when it surfaces."""
        self.withdraw(task)
        task.run.pin()
        for limit, slots in task.slot_requests.slots:
            limit.used += slots
            limit.admitted()
        if task.node.operator.limits:
            self.limited.append(task)

    def holds_its_share(self, dag: Limit, free: int) -> bool:
        """Each DAG that hangs then leaves at least half of the reserve that it found."""
        return free <= self.reserve and dag.used - dag.stuck >= free

    def _crowds(self, dag: Limit, free: int) -> bool:
        if crowds := self.holds_its_share(dag, free):
            self._crowding[dag] = None
        return crowds

    def _hold_back(self, line: Limit, dag: Limit) -> None:
        if line is dag:
            self._turns.popleft().listed = False
        else:
            heappush(dag.heap, heappop(line.heap))

    def _admit_expedited(self, most: int) -> list[LiveTask]:
        admitted: list[LiveTask] = []
        for (slot_requests, overdue), tickets in list(self._expedited.items()):
            while tickets and len(admitted) < most:
                if (task := self._queued.get(tickets[0])) is not None:
                    if self.used + len(admitted) >= self.parallelism or any(
                        limit.used - overdue * limit.stuck + slots > (limit.size or limit.unpaused_size)
                        for limit, slots in slot_requests.slots
                    ):
                        break
                    self._take(task)
                    admitted.append(task)
                tickets.popleft()
            if not tickets:
                del self._expedited[slot_requests, overdue]
        self._more_expedited = bool(self._expedited) and len(admitted) >= most
        return admitted

    def count_stuck(self, slot_requests: SlotRequests, change: int) -> None:
        """Code that was told to stop keeps its slots, but not its share of `parallelism`, which all DAGs need."""
        self.used -= change
        for limit, slots in slot_requests.slots:
            limit.stuck += change * slots

    def waiting_for(self, limit: Limit) -> int:
        lanes = [*(limit.lanes.lanes() if limit.lanes else ()), *self._oversized_lanes.get(limit, ())]
        in_lanes = (ticket for lane in lanes for ticket in lane.tickets)
        return sum(ticket in self._queued for ticket in (*limit.heap, *self._oversized.get(limit, ()), *in_lanes))

    def queued_tasks(self) -> list[LiveTask]:
        return list(self._queued.values())

    def blocker(self, task: LiveTask) -> Limit | None:
        """The limit that keeps a queued task waiting. None means `parallelism`, or only its turn."""
        return next((limit for limit, slots in task.slot_requests.slots if limit.used + slots > limit.size), None)

    def release(self, slot_requests: SlotRequests) -> None:
        self.used -= 1
        for limit, slots in slot_requests.slots:
            limit.used -= slots
            if limit.heap and not limit.listed:
                self.look_at(limit)

    def retake(self, slot_requests: SlotRequests) -> None:
        """Undo a release at once, even beyond the limits: the attempt is already running."""
        self.used += 1
        for limit, slots in slot_requests.slots:
            limit.used += slots

    def _defer(self, line: Limit, slot_requests: SlotRequests, full: Limit) -> None:
        # One that a limit could never let through, as when its DAG is paused, must not save up another's slots.
        closed = next((limit for limit, needed in slot_requests.slots if needed > limit.size), None)
        if closed is not None:
            self._oversized.setdefault(closed, []).append(heappop(line.heap))
        elif full is line:
            # It keeps its place at the front, or a stream of smaller tasks would starve it.
            self._turns.popleft().listed = False
            self._saving[line] = None
        else:
            heappush(full.heap, heappop(line.heap))

    def look_at(self, limit: Limit) -> None:
        """Give it a turn, if anything waits for it."""
        if limit.heap and not limit.listed:
            limit.listed = True
            self._turns.append(limit)


def keeps_slots(operator: "BaseOperator") -> bool:
    """Whether it needs a slot that it does not give up while it waits for its durable calls."""
    capped = operator.max_active_tis_per_dag is not None
    return capped or operator.pool != DEFAULT_POOL or any(limit.slots for limit in operator.limits)


def _was_holding(task: LiveTask) -> bool:
    """Such a task goes first. Its child runs may hold what another taker of its slots would come to wait for."""
    calls = calls_of(task)
    return calls is not None and bool(calls.unfinished) and keeps_slots(task.node.operator)


def _chosen_rank(task: LiveTask) -> int:
    operator: Any = task.node.operator
    # No attempt is running, so there is no host to ask.
    host: Any = None
    return -weight_of(operator.weight_rule, TaskInstance(operator, task.run, host, task.index, task.try_number, 0.0))
