"""Which process gets an attempt: the leader while it keeps up, and otherwise the one that will be free first.

It measures some attempts of each task, since a count cannot tell sleeping from computing. Tasks that cost less than
sending them stay. Those that no process has room for wait at a limit of their own, and so hold up no other task.
"""

import inspect
import time
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from aioflow.core.admission import UNLIMITED, Limit, SlotRequests
from aioflow.core.plan import Node
from aioflow.core.records import LiveTask
from aioflow.core.steps import calls_of
from aioflow.engine.execution.attempts import Attempt, Attempts
from aioflow.engine.execution.peers.assignments import Assignments, Peer
from aioflow.engine.execution.peers.pacer import Pacer
from aioflow.engine.execution.peers.profile import DEFAULT_QUEUE, Needs, Profile
from aioflow.engine.execution.runners import Runners, is_sensor
from aioflow.engine.execution.workers.pool import DEFAULT_SIZE
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.model.durable.calls import receive, run_dag, sleep
from aioflow.model.operator import BaseOperator
from aioflow.model.support.names import is_undo
from aioflow.model.taskflow import Task

T = TypeVar("T")

# All in seconds of CPU. The leader keeps this much more work than another process has, which is about what the way
# through the store and back takes.
KEEP = 0.02
# What a remote attempt costs the leader. A task that needs under twice that is sent only when the leader is full.
REMOTE_COST = 0.000_06
# For a task that has not been measured yet.
GUESS = 0.000_5
# One in so many of a task's attempts in the leader is measured, after as many first ones.
SAMPLED = 8
# A process that has not begun an attempt after so many seconds is taken to be that far behind.
STALLED = 2.0


class Route:
    """The processes that may take the tasks which have these needs."""

    def __init__(self, needs: Needs, gate: Limit, dag: Limit) -> None:
        self.needs = needs
        self.gate = gate
        """Such tasks wait at this limit once one has found no room. Until then they do not pass it at all."""
        self.dag = dag
        self.here = True
        self.peers: list[Peer] = []


class _Kind:
    """One task of a DAG, in all its runs."""

    def __init__(self, operator: BaseOperator, route: Route) -> None:
        self.dag = operator.dag
        self.route = route
        self.prefers_leader = is_sensor(operator) or _names_durable_call(operator)
        self.cost = GUESS
        self.starts = self.samples = 0


class Meter:
    """Measures the CPU time of one attempt. Its thread, if it has one, adds to `seconds`."""

    def __init__(self, kind: _Kind, workers: int) -> None:
        self._kind = kind
        self._workers = workers
        self.seconds = 0.0

    async def measure(self, attempt: Attempt, work: Awaitable[T]) -> T:
        began, kind = time.monotonic(), self._kind
        result: T = await self._steps(work)
        if attempt.remote:
            # In a worker process it takes its share of the pool for as long as it lasts.
            self.seconds += (time.monotonic() - began) / self._workers
        kind.cost += (self.seconds - kind.cost) * (0.25 if kind.samples else 1)
        kind.samples += 1
        return result

    @coroutine
    def _steps(self, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
        steps = work.__await__()
        resume: Callable[[Any], Any] = steps.send
        given: Any = None
        while True:
            began = time.thread_time()
            try:
                awaited = resume(given)
            except StopIteration as done:
                return done.value
            finally:
                self.seconds += time.thread_time() - began
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error


class Placement(Part):
    def __init__(
        self, context: Context, attempts: Attempts, runners: Runners, assignments: Assignments, profile: Profile
    ) -> None:
        super().__init__(context)
        self._runners = runners
        self._assignments = assignments
        self._profile = profile
        self._peers: list[Peer] = []
        self._available: list[Peer] = []
        self._reserved: set[str] = set()
        self._routes: dict[Needs, Route] = {}
        self._crowded: dict[Route, None] = {}
        """Those whose gates count the room that is left."""
        self._kinds: dict[tuple[str, ...], _Kind] = {}
        self._chosen: Peer | Meter | None = None
        self._paced_cost = 0.0
        """These two are for the task at hand, between `choose` and `takes`."""
        self._placed: list[tuple[Attempt, Peer]] = []
        self._launch = attempts.launch
        self._pacer = Pacer(self._start)
        self._to_pace: list[Attempt] = []
        self.unstarted: dict[Attempt, float] = {}
        """The leader's own attempts that the pacer has yet to start, with their costs."""
        self._room = 0
        self._busy_until = self._now = 0.0
        self.is_open = True
        """False until the attempts of an earlier leader are counted."""
        attempts.placement = self
        assignments.on_moved = self._keep_in_leader
        self.commits.before_start.append(self._count_room)

    def guard(self, catalog: Catalog) -> None:
        """Before the DAGs are loaded: a task that the leader will never run waits for a process from the first."""
        inner = catalog.slot_requests_of

        def slot_requests_of(operator: BaseOperator) -> SlotRequests:
            route = self._kind_of(operator).route
            return inner(operator) if route.here else inner(operator).plus(route.gate)

        catalog.slot_requests_of = slot_requests_of

    def review(self, profile: Profile, peers: Iterable[Peer]) -> None:
        """A process has come, gone or changed, or the leader's own code has."""
        self._profile, self._peers = profile, list(peers)
        others = {peer: peer.profile for peer in self._peers if peer.profile and peer.profile.name != profile.name}
        working = {peer: other for peer, other in others.items() if not other.cannot_work_for(profile)}
        self._available = [peer for peer, other in working.items() if peer.has_answered and not other.stopping]
        self._reserved = {queue for other in (profile, *working.values()) for queue in other.queues} - {DEFAULT_QUEUE}
        for route in self._routes.values():
            self._review(route)
        self.commits.wake()

    def choose(self, task: LiveTask) -> bool:
        """Reserve room for a task that has just been admitted. If there is none, it goes back to the queue."""
        kind = self._kind_of(task.node.operator)
        route, cost, now = kind.route, kind.cost, self._now
        self._chosen, self._paced_cost = None, 0.0
        if task.run.calls is not None and calls_of(task) is not None:
            route = self._route(route.needs._replace(leader=True))
        here = route.here and self._room > 0
        stays = self._busy_until - now < KEEP or cost < 2 * REMOTE_COST or kind.prefers_leader or task.wait is not None
        if not (here and stays):
            best = None
            for peer in route.peers:
                if peer.room > 0 and (best is None or peer.busy_until < best.busy_until):
                    best = peer
            if best is not None and not (here and self._busy_until < best.busy_until + KEEP):
                best.room -= 1
                best.busy_until += cost
                self._busy_until += REMOTE_COST
                self._chosen = best
                return True
        if not here:
            self._turn_back(task, route)
            return False
        self._room -= 1
        self._busy_until += cost
        if route.peers:
            if not stays and not task.run.plan.pipelined:
                self._paced_cost = cost
            kind.starts += 1
            if kind.starts <= SAMPLED or not kind.starts % SAMPLED:
                self._chosen = Meter(kind, self.config.workers or DEFAULT_SIZE)
        return True

    def takes(self, attempt: Attempt) -> bool:
        """Whether it sees to the attempt's start: in another process, or in its turn behind the leader's backlog."""
        chosen, cost = self._chosen, self._paced_cost
        if isinstance(chosen, Peer):
            self._placed.append((attempt, chosen))
            return True
        attempt.meter = chosen
        if cost:
            self.unstarted[attempt] = cost
            self._to_pace.append(attempt)
        return bool(cost)

    def send(self) -> None:
        if self._placed:
            placed, self._placed = self._placed, []
            self._assignments.assign(placed)
        if self._to_pace:
            self.commits.then(partial(self._pacer.add, self._to_pace))
            self._to_pace = []

    def obstacle(self, gate: Limit) -> str:
        """Why a task waits at this gate, to follow "but"."""
        route = next(route for route in self._routes.values() if route.gate is gate)
        if route.here or route.peers:
            return "every process that can take it has used up its parallelism"
        reasons = [f"the leader {self._profile.cannot_take(route.needs, self._profile, self._reserved)}"]
        for peer in self._peers:
            if peer.profile is not None and peer.profile.name != self._profile.name:
                reason = peer.profile.cannot_take(route.needs, self._profile, self._reserved)
                reasons.append(f"{peer.label} {reason or 'has not answered yet'}")
        if len(reasons) == 1:
            reasons.append("no other process is up; `aioflow worker` starts one")
        more = f", and {len(reasons) - 4} more cannot either" if len(reasons) > 4 else ""
        return f"no process can take it: {', and '.join(reasons[:4])}{more}"

    def warnings(self) -> list[str]:
        return [
            f"A task of DAG {route.needs.dag_id!r} is ready, but {self.obstacle(route.gate)}."
            for route in self._routes.values()
            if not route.here and not route.peers and self.admission.waiting_for(route.gate)
        ]

    def _start(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            del self.unstarted[attempt]
        self._launch(attempts)

    def _kind_of(self, operator: BaseOperator) -> _Kind:
        dag = operator.dag
        # Another process could find no other task, such as a step, in its own copy of the DAG.
        is_declared = dag.task_dict.get(operator.task_id) is operator or operator.loop_group is not None
        name = (dag.dag_id, operator.task_id) if is_declared else (dag.dag_id, "", self._queue_of(operator))
        kind = self._kinds.get(name)
        if kind is None or kind.dag is not dag:
            if (queue := self._queue_of(operator)) and is_declared:
                needs = Needs.of(operator, self.config.resources)
            else:
                needs = Needs(dag.dag_id, queue, frozenset(), leader=True)
            kind = self._kinds[name] = _Kind(operator, self._route(needs))
        return kind

    def _queue_of(self, operator: BaseOperator) -> str:
        """Empty for what the leader sees to whatever `work` says: an undo, as a callback, and a task on Dask."""
        return "" if is_undo(operator.task_id) or self._runners.is_for_dask(operator) else operator.queue

    def _route(self, needs: Needs) -> Route:
        if (route := self._routes.get(needs)) is None:
            name = " ".join([needs.dag_id, needs.queue, str(needs.leader), *sorted(needs.resources)])
            gate, dag = self.admission.limit("processes", name), self.admission.limit("dag", needs.dag_id)
            route = self._routes[needs] = Route(needs, gate, dag)
            self._review(route)
        return route

    def _review(self, route: Route) -> None:
        needs, leader, reserved = route.needs, self._profile, self._reserved
        route.peers = [
            peer for peer in self._available if peer.profile and not peer.profile.cannot_take(needs, leader, reserved)
        ]
        if self.config.work is None and not route.peers:
            # Nobody has chosen where tasks run, so a missing resource is a mistake, and the attempt reports it.
            needs = needs._replace(resources=frozenset())
        route.here = not needs.queue or not leader.cannot_take(needs, leader, reserved)
        if route.here or route.peers:
            self._crowded[route] = None
        else:
            self._crowded.pop(route, None)
            self.admission.resize(route.gate, 0)

    def _keep_in_leader(self, task: LiveTask) -> None:
        kind = self._kind_of(task.node.operator)
        kind.route = self._route(kind.route.needs._replace(leader=True))

    def _turn_back(self, task: LiveTask, route: Route) -> None:
        node = task.node
        if route.gate not in node.slot_requests.limits:
            # The calls of one step share their settings, as attributes of a class.
            holder: Any = node if type(node) is Node else type(node)
            holder.slot_requests = node.slot_requests.plus(route.gate)
        if route.here or route.peers:
            self._crowded[route] = None
        self.admission.release(task.slot_requests)
        task.run.unpin()
        self.core.requeue(task)

    def _count_room(self) -> None:
        admission, now = self.admission, time.monotonic()
        self._now, here = now, admission.used
        for peer in self._peers:
            peer.room = peer.profile.parallelism if peer.profile else 0
            if not peer.owned:
                peer.busy_until = now
                continue
            used = peer.used
            # What this process took before it came to lead counts towards its own parallelism.
            if peer.profile is None or peer.profile.name != self._profile.name:
                here -= used
            peer.room -= used
            age = now - next(iter(peer.unbegun.values()), now)
            peer.busy_until = max(peer.busy_until if used else 0, now + age * (age > STALLED))
        self._room = self.config.parallelism - here
        self._busy_until = max(self._busy_until if here else 0, now + sum(self.unstarted.values()))
        room = max(self._room, 0) + _room_of(self._available)
        admission.parallelism = admission.used + room if self.is_open else 0
        for route in list(self._crowded):
            room = max(self._room, 0) * route.here + _room_of(route.peers)
            size = route.gate.used + room
            if room and not route.dag.backlog:
                del self._crowded[route]
                size = UNLIMITED
            if size != route.gate.size:
                admission.resize(route.gate, size)


def _room_of(peers: list[Peer]) -> int:
    return sum([peer.room for peer in peers if peer.room > 0])


def _names_durable_call(operator: BaseOperator) -> bool:
    """Only a hint, which saves such a task the try in which it would find that it must go back to the leader."""
    function: Any = getattr(operator, "python_callable", None)
    if not operator.runs_async or not inspect.isfunction(function := inspect.unwrap(function)):
        return False
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            named.append(cell.cell_contents)
    return any(isinstance(each, Task) or each is sleep or each is receive or each is run_dag for each in named)
