"""Where an attempt runs: as a coroutine, in a thread, in a worker process or on Dask."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from aioflow.core.admission import SlotRequests
from aioflow.core.plan import Node
from aioflow.engine.execution.host import LocalHost
from aioflow.engine.execution.large_arguments import LargeArguments
from aioflow.engine.runs.catalog import Catalog
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.support.computing import Computing
from aioflow.exceptions import EngineStopped
from aioflow.loading.dag_file import is_isolated
from aioflow.model.host import running
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.attempt import Outcome, drive, run_attempt
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.runtime.triggers import TriggerSpec
from aioflow.model.runtime.xcoms import ArgumentRoom
from aioflow.store.election import LeadershipLost

if TYPE_CHECKING:
    from aioflow.engine.execution.dask.runner import DaskRunner
    from aioflow.engine.execution.workers import Workers

T = TypeVar("T")
Runner = Callable[[TaskInstance], Awaitable[Outcome]]
_HERE = ("loop", "thread")


class Trust(Protocol):
    """Whether this process can be sure that no other has been given its attempts."""

    def is_trusted(self) -> bool: ...

    async def until_trusted(self) -> None: ...


class Runners(Part):
    def __init__(self, context: Context, catalog: Catalog, host: LocalHost) -> None:
        super().__init__(context)
        self._catalog = catalog
        self._host = host
        self.trust: Trust = self.election
        self.wrap: Callable[[Node, Runner], Runner] = lambda node, runner: runner
        self._computing = Computing(host.threads)
        host.service(ArgumentRoom).make = LargeArguments(host).make_room
        self._workers: Workers | None = None
        self._dask: DaskRunner | None = None
        if self.config.queues:
            from aioflow.engine.execution.dask import runner

            self._dask = runner.DaskRunner(context)
        catalog.slot_requests_of = self._slot_requests_of

    @property
    def workers(self) -> "Workers":
        if self._workers is None:
            from aioflow.engine.execution.workers import Workers

            self._workers = Workers(self._host, self.config.workers)
        return self._workers

    def start(self) -> None:
        needy = []
        for live in self._catalog.dags.values():
            if (dag := live.dag) is None:
                continue
            places = set()
            for node in live.plan.nodes.values():
                places.add(place := self._place(node))
                if place in _HERE:
                    self._assign(node, place)
            if "process" in places:
                needy.append(dag)
            if "dask" in places and self._dask is not None:
                # A module's file may change after it was imported, so its digest is taken early.
                self._dask.code_of(dag)
        if needy:
            self.workers.warm([dag for dag in needy if self.workers.can_run(dag)])

    def forget(self, files: Iterable[str]) -> None:
        """These files have been loaded again or removed, so the workers that hold their old code can end."""
        if self._workers is not None:
            self._workers.forget(files)

    def _slot_requests_of(self, operator: BaseOperator) -> SlotRequests:
        slot_requests = self.admission.slot_requests_of(operator)
        if self._dask is not None and self.is_for_dask(operator):
            return slot_requests.plus(self._dask.limits[operator.queue])
        return slot_requests

    def choose(self, node: Node) -> Runner:
        return self._assign(node, self._place(node))

    def _assign(self, node: Node, place: str) -> Runner:
        runner: Runner = run_attempt if place == "loop" else self._in_thread
        # A task that asks for a process outright fails there, with the reason, if no worker can find its DAG.
        if place == "process" and (node.operator.runner or self.workers.can_run(node.operator.dag)):
            runner = self.in_process
        elif place == "dask" and self._dask is not None:
            runner = self._on_dask
        node.runner = runner = self.wrap(node, runner)
        return runner

    def runs_here(self, node: Node) -> bool:
        return self._place(node) in _HERE

    async def until_trusted(self) -> None:
        """Just before users' code begins: a leader that was frozen may wake with attempts that another has finished."""
        try:
            await self.trust.until_trusted()
        except LeadershipLost as lost:
            self.background.fail(lost)
            raise EngineStopped("This process no longer leads, so it starts nothing.") from None

    async def aclose(self) -> None:
        if self._dask is not None:
            await self._dask.aclose()
        if self._workers is not None:
            await self._workers.aclose()

    async def _in_thread(self, ti: TaskInstance) -> Outcome:
        running.set(ti)
        attempt, kind = ti.handle, _kind_of(ti.task)
        begins = attempt.start_timeout if attempt.task.node.timed else None
        while True:
            attempt.threads += 1
            if (outcome := await self._computing.run(kind, self._drive, ti, begins, attempt.thread_ended)) is not None:
                return outcome
            await self.until_trusted()

    def _drive(self, ti: TaskInstance) -> Outcome | None:
        if not self.trust.is_trusted():
            return None
        if (meter := ti.handle.meter) is None:
            return drive(run_attempt(ti))
        began = time.thread_time()
        try:
            return drive(run_attempt(ti))
        finally:
            meter.seconds += time.thread_time() - began

    async def in_process(self, ti: TaskInstance) -> Outcome:
        ti.handle.remote = True
        return with_remote_trigger(ti, await self.workers.run(ti, partial(self._begin_in_process, ti)))

    async def _on_dask(self, ti: TaskInstance) -> Outcome:
        assert self._dask is not None
        return with_remote_trigger(ti, await self._dask.run(ti))

    async def with_code(
        self, ti: TaskInstance, function: Callable[..., Coroutine[Any, Any, T]], *args: Any, after: Any = None
    ) -> T:
        """Call `function(ti, *args)` where the DAG's code is. A callback comes `after` a try's `Remains`."""
        if not is_isolated(ti.task.dag):
            _start_timeout(ti)
            return await function(ti, *args)
        from aioflow.engine.execution.workers.remote import Errand

        begin = partial(self._begin_in_process, ti)
        result: T = await self.workers.run_errand(ti, Errand(function, args, after), begin)
        return result

    def let_go(self, ti: TaskInstance | None) -> None:
        """No callback of this try needs its process, or its values."""
        if ti is not None and ti.remains is not None and self._workers is not None:
            self._workers.let_go(ti.remains.worker)
        if ti is not None and ti.handle.ti is None:
            ti.shed()

    async def _begin_in_process(self, ti: TaskInstance) -> None:
        await self.until_trusted()
        _start_timeout(ti)

    def is_for_dask(self, operator: BaseOperator) -> bool:
        return operator.queue in self.config.queues and operator.runner != "thread" and not is_sensor(operator)

    def _place(self, node: Node) -> str:
        operator = node.operator
        if self.is_for_dask(operator):
            return "dask"
        if operator.is_remote or (operator.operator_class.prefers_process and not operator.runner):
            return "process"
        place: str = operator.runner or ("loop" if node.is_async else operator.dag.dialect.def_runner)
        return place


def _kind_of(task: BaseOperator) -> Hashable:
    """A DAG's tasks that run the same code are taken to compute or block alike."""
    code = getattr(getattr(task, "python_callable", None), "__code__", None)
    return task.dag.dag_id, id(code) if code else task.task_id if task.expansion else id(type(task))


def _start_timeout(ti: TaskInstance) -> None:
    if ti.handle is not None:
        ti.handle.start_timeout()


def with_remote_trigger(ti: TaskInstance, outcome: Outcome) -> Outcome:
    """Only a built-in trigger of an Airflow file runs in the engine."""
    wait = outcome.wait
    if wait is None or not isinstance(spec := wait.watch, TriggerSpec) or spec.paths[0].startswith("aioflow."):
        return outcome
    if is_isolated(ti.task.dag):
        from aioflow.engine.execution.workers.triggers import RemoteTriggerSpec

        wait.watch = RemoteTriggerSpec(spec.paths, spec.arguments, spec.owner, origin=ti.task.dag.origin)
    return outcome


def is_sensor(operator: BaseOperator) -> bool:
    from aioflow.model.sensor import BaseSensor

    return issubclass(operator.operator_class, BaseSensor)
