"""The attempts that a process runs for the leader. It has a host and runners of the same kind as the leader's."""

import asyncio
import contextvars
import logging
import pickle
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from aioflow.core.live_run import LiveRun
from aioflow.core.plan import Plan
from aioflow.core.records import LiveTask
from aioflow.engine.execution.attempts import STOP_GRACE
from aioflow.engine.execution.execution import Execution
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.execution.peers import protocol
from aioflow.engine.execution.peers.lease import Lease, SideStore
from aioflow.engine.execution.peers.pacer import Pacer
from aioflow.engine.execution.peers.protocol import Entry, Job, pack_result
from aioflow.engine.execution.peers.stored_run import StoredRunData
from aioflow.engine.execution.runners import Runners
from aioflow.engine.execution.task_logs import LINGER, MAX_LOG_CHARACTERS, TaskLogs
from aioflow.engine.execution.watchdog import Watchdog
from aioflow.engine.execution.workers.remote import PackedError
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.dispatcher import Dispatcher
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.log import log
from aioflow.engine.support.stopping import UNWIND, leave_behind, until
from aioflow.exceptions import EngineStopped
from aioflow.model.dag import DAG
from aioflow.model.host import on_loop, running
from aioflow.model.runtime.attempt import Outcome, outcome_of, run_attempt
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.access import Actor
from aioflow.secrets import masking
from aioflow.store.stored_secrets import StoredSecrets

Submit = Callable[[str, dict[str, Any]], Awaitable[Any]]

_SHUT_DOWN = "The process that ran this try was shut down."


class HostedAttempt(Execution):
    """It is `ti.handle`, as an `Attempt` is under the leader."""

    begun = False
    waits = 0
    ending: tuple[str, str] | None = None
    """The kind of entry that reports its end, and the reason, if that is not to be its outcome."""

    def __init__(self, owner: "Hosting", job: Job, task: LiveTask, ti: TaskInstance) -> None:
        super().__init__()
        self._owner = owner
        self.id, self._items = job.id, job.items
        self.task, self.run, self.ti = task, task.run, ti
        self.quiet = job.is_check

    def start_timeout(self) -> None:
        self._owner.begin(self)

    def push(self, key: str, text: str) -> None:
        self.ti.pushed[key] = text
        self._owner.report(protocol.PUSH, self.id, key, text)

    @contextmanager
    def idle(self) -> Iterator[None]:
        self._wait(1)
        try:
            yield
        finally:
            self._wait(-1)

    def thread_ended(self) -> None:
        self.threads -= 1
        self._owner.forget_if_gone(self)

    def open_journal(self) -> NoReturn:
        """Nothing has been recorded yet, and what comes before a durable call is safe to repeat."""
        self.give_back("The task makes durable calls, so it goes on in the leader.", protocol.MOVED)

    def give_back(self, reason: str, kind: str = protocol.RETURNED) -> NoReturn:
        """From the attempt's own code, in any thread. Nothing that it does afterwards counts."""
        if not self.released and self.ti.stopping is None:
            self.ending = self.ending or (kind, reason)
            if on_loop() is self._owner.loop:
                self._owner.stop(self, EngineStopped(reason))
            else:
                self._owner.loop.call_soon_threadsafe(self._owner.stop, self, EngineStopped(reason))
        raise asyncio.CancelledError

    def forget(self) -> None:
        """Its `ti` points back at it, so only a full collection would free its arguments and results."""
        self.ti.shed()
        self._items.clear()
        self.future = self.ti = None  # type: ignore[assignment]

    def _wait(self, change: int) -> None:
        self.waits += change
        self._owner.report(protocol.IDLE, self.id, bool(self.waits))


class Hosting(Part):
    def __init__(self, context: Context, secrets: StoredSecrets, submit: Submit, side: SideStore, lease: Lease) -> None:
        super().__init__(context)
        self._side = side
        self._lease = lease
        self.loop = asyncio.get_running_loop()
        self._host = LocalHost(context, secrets, _ToLeader(context, submit), _Logs(context, self))
        self.runners = Runners(context, Catalog(context, unpause=False), self._host)
        self.runners.trust = lease
        self.attempts: dict[int, HostedAttempt] = {}
        self.accepts = True
        self.outbox: deque[Entry] = deque()
        self.on_news: Callable[[], None] = lambda: None
        self._dags: Mapping[str, DAG] = {}
        self._plans: dict[DAG, Plan] = {}
        self._accepted: list[HostedAttempt] = []
        self._pacer = Pacer(self._start)
        self._unannounced: list[HostedAttempt] = []
        self._lingers = False
        self._watchdog = Watchdog(context)
        self._watchdog.watch(self.attempts.values())
        masking.listeners.append(self._tell_secret)

    def offer(self, codes: Mapping[DAG, str]) -> None:
        """From now on it runs these DAGs, whose jobs name them by their digests."""
        self._dags = {f"{dag.dag_id} {code}": dag for dag, code in codes.items()}
        self._plans = {dag: plan for dag, plan in self._plans.items() if dag in codes}

    def take(self, entries: list[Entry]) -> None:
        for kind, *fields in entries:
            if kind == protocol.RUN:
                self._accept(Job(*fields))
            elif kind == protocol.STOP:
                self._stop_for_leader(*fields)
            elif kind == protocol.HELLO:
                # The leader's settings count, so that a task does the same wherever it runs.
                self._host.trust_conf, self._host.base_url = fields
                self._tell_all()
        self._pacer.add(self._accepted)
        self._accepted.clear()

    def report(self, *entry: Any) -> None:
        self.outbox.append(entry)
        self.on_news()

    def report_soon(self, *entry: Any) -> None:
        """From any thread. It rides along with other entries, or else causes a commit of its own after a while."""
        self.outbox.append(entry)
        if not self._lingers:
            self._lingers = True
            # A stuck thread may print long after the loop has closed.
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self.loop.call_later, LINGER, self._wake, context=contextvars.Context())

    @property
    def has_news(self) -> bool:
        return bool(self.outbox or self._unannounced)

    def news(self) -> list[Entry]:
        """An attempt that has ended by now needs no word of its beginning."""
        begun, self._unannounced = self._unannounced, []
        entries: list[Entry] = [(protocol.BEGUN, attempt.id) for attempt in begun if not attempt.released]
        return entries + [self.outbox.popleft() for _ in range(len(self.outbox))]

    def begin(self, attempt: HostedAttempt) -> None:
        if not attempt.begun:
            attempt.begun = True
            self._unannounced.append(attempt)
            self.on_news()
        if attempt.task.node.timeout is not None and attempt.timer is None and not attempt.released:
            attempt.set_deadline(self.now())
            attempt.timer = self.timers.call_at(attempt.deadline, lambda: self.stop(attempt, attempt.timeout_error()))

    def stop(self, attempt: HostedAttempt, cause: BaseException) -> None:
        ti = attempt.ti
        if attempt.released or ti.stopping is not None:
            return
        ti.stopping = cause
        if attempt.future is None:
            self._end(attempt, Outcome("failed", {}))
            return
        # A task that is cancelled before its first step never runs its own ending.
        attempt.future.add_done_callback(lambda _: self._end(attempt, Outcome("failed", ti.pushed)))
        attempt.kill()
        if attempt.timer is not None:
            attempt.timer.cancel()
        attempt.timer = self.loop.call_later(STOP_GRACE, self._abandon, attempt, context=contextvars.Context())

    def give_up(self, attempt: HostedAttempt, reason: str, kind: str = protocol.RETURNED) -> None:
        if not attempt.released and attempt.ti.stopping is None:
            attempt.ending = attempt.ending or (kind if attempt.begun else protocol.RETURNED, reason)
            self.stop(attempt, EngineStopped(reason))

    def cut_off(self) -> None:
        """Others may soon be given these attempts."""
        for attempt in list(self.attempts.values()):
            self.give_up(attempt, "The process that ran this try could not renew its lease.", protocol.CUT_OFF)

    async def finish(self, grace: float) -> None:
        """As a leader stops: running attempts get their grace, and the rest are handed back."""
        self.accepts = False

        def have_ended() -> bool:
            for attempt in [
                attempt for attempt in self.attempts.values() if attempt.waits and not attempt.awaited_runs
            ]:
                self.give_up(attempt, _SHUT_DOWN)
            return all(attempt.released for attempt in self.attempts.values())

        await until(have_ended, time.monotonic() + grace)
        for attempt in list(self.attempts.values()):
            self.give_up(attempt, _SHUT_DOWN)
        await until(have_ended, time.monotonic() + UNWIND)
        for attempt in list(self.attempts.values()):
            self._abandon(attempt)
            if attempt.future is not None and not attempt.future.done():
                leave_behind(attempt.future)
            log(logging.WARNING, "a task would not stop, and was left behind", **attempt.names())
        self.attempts.clear()

    def forget_if_gone(self, attempt: HostedAttempt) -> None:
        if attempt.returned and not attempt.threads and self.attempts.pop(attempt.id, None) is not None:
            self._tell_if_completed(attempt)
            self.report(protocol.GONE, attempt.id)
            attempt.forget()

    async def aclose(self) -> None:
        masking.listeners.remove(self._tell_secret)
        for part in (self._watchdog, self.runners, self._host):
            await part.aclose()

    def _accept(self, job: Job) -> None:
        dag = self._dags.get(f"{job.run.copy.dag_id} {job.code}")
        if dag is None or not self.accepts:
            reason = "The process that was to run this try has loaded other code." if self.accepts else _SHUT_DOWN
            self.report(protocol.RETURNED, job.id, False, reason)
            return
        plan = self._plans.get(dag) or self._plans.setdefault(dag, Plan(dag, self.admission.slot_requests_of))
        node = plan.nodes[job.task_id]
        operator = node.operator if node.operator.loop_group is None else node.operator.in_iteration(job.iteration)
        data = StoredRunData(job, plan, self._side, self._lease)
        ti = TaskInstance(operator, data, self._host, job.map_index, job.try_number, job.started_at)
        if job.attributes:
            vars(ti).update(pickle.loads(job.attributes))
        task = LiveTask(LiveRun(job.run.key, plan, data.dag_id, data.run_id, 0, 0), operator.stored_id, job.map_index)
        task.node, task.started_at = node, job.started_at
        attempt = self.attempts[job.id] = ti.handle = data.attempt = HostedAttempt(self, job, task, ti)
        self._accepted.append(attempt)

    def _stop_for_leader(self, number: int, packed: PackedError) -> None:
        if (attempt := self.attempts.get(number)) is not None:
            if isinstance(cause := packed.unpack(), EngineStopped):
                self.give_up(attempt, str(cause))
            else:
                self.stop(attempt, cause)

    def _tell_all(self) -> None:
        """Even an empty batch tells a new leader that this process lives."""
        self.report(protocol.HELLO)
        for attempt in self.attempts.values():
            if attempt.begun:
                self.report(protocol.BEGUN, attempt.id)
            if attempt.waits:
                self.report(protocol.IDLE, attempt.id, True)

    def _tell_if_completed(self, attempt: HostedAttempt, succeeds: bool = False) -> None:
        """Even beside a success, since the leader may lack the code that says that the task has an undo."""
        if attempt.ti.completed and attempt.task.node.undo and attempt.ending is None:
            self.report(protocol.COMPLETED, attempt.id, attempt.ti.pushed, succeeds)

    def _tell_secret(self, secret: str) -> None:
        """The leader must know what to encrypt in the results that follow."""
        self.report_soon(protocol.SECRET, secret)

    def _wake(self) -> None:
        self._lingers = False
        self.on_news()

    def _start(self, attempts: list[HostedAttempt]) -> None:
        self._watchdog.arm()
        for attempt in attempts:
            if not attempt.released:
                attempt.began = time.monotonic()
                attempt.future = self.loop.create_task(self._run(attempt), context=contextvars.Context())

    async def _run(self, attempt: HostedAttempt) -> None:
        ti, node = attempt.ti, attempt.task.node
        try:
            await self._lease.until_trusted()
            runner = node.runner or self.runners.choose(node)
            if runner is run_attempt or not node.timed:
                self.begin(attempt)
            outcome = await runner(ti)
        except BaseException as error:
            outcome = outcome_of(ti, error)
        if attempt.killing is not None:
            await asyncio.wait([attempt.killing])
        try:
            self._end(attempt, outcome)
        except Exception as error:
            self.background.fail(error)

    def _end(self, attempt: HostedAttempt, outcome: Outcome) -> None:
        if attempt.returned:
            return
        attempt.returned = True
        if attempt.released:
            self.forget_if_gone(attempt)
            return
        if not attempt.threads:
            del self.attempts[attempt.id]
        self._release(attempt, outcome, still_runs=bool(attempt.threads))

    def _abandon(self, attempt: HostedAttempt) -> None:
        if not attempt.released:
            self._release(attempt, Outcome("failed", dict(attempt.ti.pushed)), still_runs=True)

    def _release(self, attempt: HostedAttempt, outcome: Outcome, still_runs: bool) -> None:
        attempt.released = True
        if attempt.ending is not None:
            if attempt.timer is not None:
                attempt.timer.cancel()
            kind, detail = attempt.ending
            self.report(kind, attempt.id, still_runs, detail)
        else:
            outcome = attempt.settle(outcome, self.now())
            self._tell_if_completed(attempt, outcome.state == "success")
            result = pack_result(outcome, attempt.ti, bool(attempt.task.node.callback_states))
            self.report(protocol.ENDED, attempt.id, still_runs, result)
        # The error's frames refer to the outcome, and the two would otherwise wait for the collector.
        outcome.exception = None
        # Callbacks run in the leader.
        self.runners.let_go(attempt.ti)
        if not still_runs:
            attempt.forget()


class _ToLeader(Dispatcher):
    """A task's commands go through the inbox, so each is carried out once, by whichever process leads by then."""

    def __init__(self, context: Context, submit: Submit) -> None:
        super().__init__(context)
        self._submit = submit

    async def submit(self, name: str, arguments: dict[str, Any], actor: Actor | None = None) -> Any:
        ti = running.get()
        if ti is None or not isinstance(ti.handle, HostedAttempt):
            return await self._submit(name, arguments)
        while True:
            reply = await self._submit(
                "for_attempt", {"attempt": ti.handle.id, "command": name, "arguments": arguments}
            )
            if reply:
                return reply[0]
            await asyncio.sleep(0.5)


class _Logs(TaskLogs):
    def __init__(self, context: Context, hosting: Hosting) -> None:
        super().__init__(context)
        self._hosting = hosting

    def write(self, ti: TaskInstance, text: str) -> None:
        """The leader cuts the log at its limit, so a little more than that is sent."""
        attempt = ti.handle
        if (room := MAX_LOG_CHARACTERS + 1 - attempt.logged) > 0:
            attempt.logged += len(text)
            self._hosting.report_soon(protocol.LOG, attempt.id, masking.mask(text)[:room])
