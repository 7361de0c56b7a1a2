"""The handle on one run."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, Generic, cast

from aioflow.engine.api.base import EngineBase
from aioflow.engine.api.inputs import encode_input
from aioflow.engine.api.updates import update_batches
from aioflow.engine.execution.host import awaiting_run
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.repairs import Repairs
from aioflow.engine.runs.results import marked_results, pushed_by, result_task, traceback_in
from aioflow.engine.runs.run_cache import no_such_run
from aioflow.engine.runs.run_commands import CANCELLED, RunCommands
from aioflow.engine.support.pacing import paced
from aioflow.engine.waits.commands import WaitCommands
from aioflow.engine.waits.mailboxes import Mailboxes
from aioflow.exceptions import AirflowNotFoundException, RunFailed
from aioflow.model.dag import Result
from aioflow.model.runtime.messages import MOST_BYTES
from aioflow.model.runtime.xcoms import RETURN_VALUE
from aioflow.model.states import FINISHED, TASK_STATES, RunState
from aioflow.model.support.names import caller_id, root_of
from aioflow.model.values import codec
from aioflow.secrets.masking import mask
from aioflow.store.pages import Page, check_page
from aioflow.store.queries.messages import MessageInfo
from aioflow.store.queries.steps import StepInfo
from aioflow.store.records import RunInfo, TaskInfo
from aioflow.store.structure import declared_as


class Run(Generic[Result]):
    """A run, live or long finished. What it reads has been committed."""

    __slots__ = ("_engine", "_key", "dag_id", "run_id")

    def __init__(self, engine: EngineBase, dag_id: str, run_id: str, key: int) -> None:
        self._engine = engine
        self.dag_id = dag_id
        self.run_id = run_id
        self._key = key

    def __repr__(self) -> str:
        return f"Run({self.dag_id!r}, {self.run_id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and (self.dag_id, self.run_id) == (other.dag_id, other.run_id)

    def __hash__(self) -> int:
        return hash((self.dag_id, self.run_id))

    async def wait(self) -> RunState:
        """Wait for the run's end, and give its state. Cancelling this leaves the run alone."""
        while True:
            session = self._engine._running
            hub, leader = session.hub, session.leader
            ended = hub.expect_end(self.dag_id, self.run_id)
            try:
                live = leader.run_cache.runs.get(self._key) if leader else None
                if (live is None or live.finished) and (state := await self._stored_state()) in FINISHED:
                    return RunState(state)
                # A follower may hear late of an end that a repair has since undone, so it looks at the row again.
                with awaiting_run():
                    state = await ended
                if state and leader:
                    return RunState(state)
            finally:
                hub.forget(self.dag_id, self.run_id, ended)

    async def info(self) -> RunInfo:
        """Its state, dates and `conf`, and the reason if it has failed or is held."""
        store = self._engine._store
        row = await store.runs.find(self.dag_id, self.run_id)
        if row is None or row.key != self._key:
            raise no_such_run(self.dag_id, self.run_id)
        return store.codec.run_info(row)

    async def tasks(self) -> list[TaskInfo]:
        """Its task instances, by the graph that it ran."""
        found = await self._engine._store.history.tasks(self._key, self.dag_id)
        if not found:
            await self._stored_state()
        return found

    async def tries(self, task_id: str, map_index: int = -1) -> list[TaskInfo]:
        """Every try of one task instance, as it really went, also if the task was marked afterwards."""
        history = self._engine._store.history
        found = await history.tries(self._key, await history.latest(self._key, self.dag_id, task_id), map_index)
        if not found:
            await self._declared(task_id)
        return found

    async def xcom(self, task_id: str, key: str = RETURN_VALUE, map_index: int | None = None) -> Any:
        """What a task pushed, or None. For a mapped task and no index, the list of what its instances pushed.

        A task in a loop gives the list over all its iterations, and an id such as `load@2` names one.
        """
        return await self._xcom(task_id, key, map_index, codec.decode)

    async def _xcom(self, task_id: str, key: str, map_index: int | None, decode: Callable[[str], Any]) -> Any:
        found = await pushed_by(self._engine._store, self._key, self.dag_id, task_id, key, map_index, self._declared)
        with await self._engine._classes_of(self.dag_id):
            if isinstance(found, list):
                return await codec.decode_in_turn(found, decode)
            return None if found is None else (await codec.decode_in_turn([found], decode))[0]

    async def results(self) -> dict[str, Any]:
        """What `xcom` gives for each task that the DAG marks as a result, by task id."""
        structure = await self._engine._store.dags.structure_of(self._key, self.dag_id)
        return {task_id: await self.xcom(task_id) for task_id in marked_results(structure)}

    async def result(self) -> Result:
        """Wait for the run's end, and give what the DAG's result task returned, or else its only last task.

        If the run or that task has failed, it raises `RunFailed`. Cancelling this leaves the run alone.

        A mapped task gives the list of its results, and a skipped one None. Pydantic models and Enums come back as they
        were, if this process has imported their classes. With no single such task it raises `InvalidRequest`.
        """
        while True:
            await self.wait()
            info = await self.info()
            if info.state in (RunState.QUEUED, RunState.RUNNING):
                continue
            failure, value = None, None
            if info.state == RunState.FAILED:
                absorbed = await self._engine._store.limits.absorbed(self.dag_id, [self.run_id])
                if (other := absorbed.get(self.run_id)) is not None and other.key != self._key:
                    return await Run[Result](self._engine, self.dag_id, other.run_id, other.key).result()
                failure = await self._failure(f"has failed. {info.reason}".rstrip())
            else:
                task_id = result_task(await self._engine._store.dags.structure_of(self._key, self.dag_id))
                value = await self._xcom(task_id, RETURN_VALUE, None, codec.decode_with_classes)
                # A later task's trigger rule may have let the run succeed without it.
                if await self._engine._store.tasks.has_failed(self._key, task_id):
                    failure = await self._failure(f"has no result, since its task {task_id!r} did not succeed.")
            # A repair may have begun the run again during those reads.
            if (await self.info()).ended_at != info.ended_at:
                continue
            if failure is not None:
                raise failure
            return cast("Result", value)

    async def _failure(self, what: str) -> RunFailed:
        message = f"Run {self.run_id!r} of DAG {self.dag_id!r} {what}"
        task = await self._engine._store.tasks.first_failure(self._key)
        if task is None:
            return RunFailed(message)
        log = await self.log(task.task_id, task.map_index, task.try_number)
        return RunFailed(message, task.task_id, task.map_index, traceback_in(log, task.error))

    async def log(self, task_id: str, map_index: int = -1, try_number: int | None = None) -> str:
        """The log of one try, by default the latest."""
        task_id = await self._engine._store.history.latest(self._key, self.dag_id, task_id)
        if try_number is None:
            tries = await self.tries(task_id, map_index)
            try_number = tries[-1].try_number if tries else 0
        chunks = await self._engine._store.tasks.log(self._key, task_id, map_index, try_number)
        if not chunks:
            await self._declared(task_id)
        return mask("".join(chunk.text for chunk in chunks))

    async def cancel(self, reason: str = CANCELLED, *, stop_teardowns: bool = False) -> None:
        """Stop its tasks and end it as `failed`. Undos and teardowns still run, unless they are to be stopped too.

        A run that has already ended is left as it is.
        """
        await self._engine._submit(
            RunCommands.cancel,
            dag_id=self.dag_id,
            run_id=self.run_id,
            reason=str(reason or ""),
            stop_teardowns=bool(stop_teardowns),
        )

    async def fail(self) -> None:
        """As `cancel`, but a run that has succeeded becomes `failed` too. Finished tasks keep their states.

        If any of those has an `undo`, the run begins again to carry that out, and then ends as `failed`.
        """
        await self._engine._submit(RunCommands.fail_run, dag_id=self.dag_id, run_id=self.run_id)

    async def clear(
        self,
        task_ids: str | Sequence[str] | None = None,
        *,
        map_index: int | None = None,
        downstream: bool = False,
        upstream: bool = False,
        only_failed: bool = False,
        steps: bool = False,
        dry_run: bool = False,
    ) -> list[TaskInfo]:
        """Run tasks again, by default all. Gives those that it touches, as they were. Earlier tries are kept.

        A task that had not succeeded keeps its succeeded steps and the messages that it took, unless `steps` drops
        them. The id of a step, such as `agent:ask.3`, runs that step again, and replays the task above it.

        Work that was undone runs again too, after any undo that had failed. The id of a failed undo, such as
        `charge:undo`, tries only that again.

        One that an `ExternalTaskMarker` led to has its DAG's and run's ids in `notes["other_run"]`.

        Their setups and teardowns run again too. Tasks that wait below them now wait for them, and one that is running
        keeps the results that it began with. Clearing resumes a run that was cancelled or timed out.

        A mapping that has work left follows its input, so it grows or shrinks with its source's new list. An instance
        that runs on another item than before gets a new `idempotency_key`.
        """
        touched = await self._engine._submit(
            Repairs.clear,
            dag_id=self.dag_id,
            run_id=self.run_id,
            task_ids=_listed(task_ids),
            map_index=map_index,
            downstream=downstream,
            upstream=upstream,
            only_failed=only_failed,
            # Left out unless given, so that a leader of an older release takes the command.
            **{"steps": True} if steps else {},
            dry_run=dry_run,
        )
        return await _as_they_were(touched)

    async def mark(
        self,
        task_ids: str | Sequence[str] | None,
        state: str,
        *,
        map_index: int | None = None,
        downstream: bool = False,
        upstream: bool = False,
        only_unfinished: bool = False,
        dry_run: bool = False,
    ) -> list[TaskInfo]:
        """Set tasks (None for all) to success, failed or skipped, stopping any that run. Gives them as they were.

        With `only_unfinished`, a task that has ended by the time the call arrives is left as it is.

        An undo that is marked `success` counts as carried out. One that is marked `skipped` lets its work stand.
        """
        touched = await self._engine._submit(
            Repairs.mark,
            dag_id=self.dag_id,
            run_id=self.run_id,
            state=str(state),
            task_ids=_listed(task_ids),
            map_index=map_index,
            downstream=downstream,
            upstream=upstream,
            only_unfinished=only_unfinished,
            dry_run=dry_run,
        )
        return await _as_they_were(touched)

    async def check_now(self, task_id: str, map_index: int = -1) -> None:
        """Have a waiting sensor check at once."""
        await self._engine._submit(
            WaitCommands.check_now, dag_id=self.dag_id, run_id=self.run_id, task_id=task_id, map_index=map_index
        )

    async def send(self, task_id: str, payload: Any = None, map_index: int = -1) -> None:
        """Send the signal that this task waits for, whose name may be masked where it is shown."""
        await self._engine._submit(
            WaitCommands.send_awaited,
            dag_id=self.dag_id,
            run_id=self.run_id,
            task_id=task_id,
            map_index=map_index,
            payload=encode_input("The signal's payload", payload),
        )

    async def post(self, name: str, payload: Any = None, id: str | None = None) -> bool:
        """Add a message for `receive` or a `MessageSensor`. One task takes it, and older messages go first.

        It is on disk when this returns. A repeated `id` adds nothing, and gives False. Otherwise a run that has ended
        raises `RunEnded`. A run takes up to 1,000,000 messages, each with a payload of up to 4 MiB.
        """
        return await self._engine._submit(
            Mailboxes.post,
            dag_id=self.dag_id,
            run_id=self.run_id,
            name=name,
            payload=encode_input("The message's payload", payload, MOST_BYTES),
            message_id=id,
        )

    async def steps(
        self, task_id: str | None = None, map_index: int = -1, *, limit: int = 100, offset: int = 0
    ) -> Page[StepInfo]:
        """The durable calls of one task or step, or of all, in their order. Nested ones follow their caller."""
        check_page(limit, offset)
        store, caller = self._engine._store, None
        if task_id is not None:
            caller = caller_id(await store.history.latest(self._key, self.dag_id, task_id), map_index)
        page = await store.steps.page(self._key, caller, limit, offset)
        if not page.total:
            await (self._stored_state() if task_id is None else self._declared(root_of(task_id)[0]))
        return page

    async def messages(self, *, limit: int = 100, offset: int = 0) -> Page[MessageInfo]:
        """What has been posted to it, oldest first, with the task that took each."""
        check_page(limit, offset)
        page = await self._engine._store.messages.page(self._key, limit, offset)
        if not page.total:
            await self._stored_state()
        return page

    async def updates(self, since: int = 0) -> AsyncGenerator[Any, None]:
        """The values that its tasks `publish`, in order, leaving out the first `since`. It ends with the run."""
        async with aclosing(update_batches(self, since)) as batches:
            async for batch in batches:
                for update in batch:
                    yield update.value

    async def _stored_state(self) -> str:
        state = await self._engine._store.runs.state(self._key)
        if state is None:
            raise no_such_run(self.dag_id, self.run_id)
        return state

    async def _declared(self, task_id: str) -> dict[str, Any]:
        """Asked when a read finds nothing, so that a pruned run or a misspelt id does not pass for an empty answer."""
        await self._stored_state()
        store = self._engine._store
        own = await store.dags.structure_of(self._key, self.dag_id)
        for structure in own, await store.dags.structure(self.dag_id) or own:
            if (task := structure.tasks_by_id.get(declared_as(structure, task_id))) is not None:
                return task
        # A run that has moved to new code keeps the rows of the tasks which that code dropped.
        if await store.tasks.exists(self._key, task_id):
            return {}
        hint = suggest(task_id, list(own.tasks_by_id))
        raise AirflowNotFoundException(f"DAG {self.dag_id!r} has no task {task_id!r}. {hint}")


def _listed(task_ids: str | Sequence[str] | None) -> list[str] | None:
    return None if task_ids is None else [task_ids] if isinstance(task_ids, str) else list(task_ids)


async def _as_they_were(touched: list[list[Any]]) -> list[TaskInfo]:
    """From the reply to a repair."""
    return [
        TaskInfo(task_id, index, TASK_STATES[state], tries, None, None, "", {"other_run": other} if other else {})
        for other, *columns in touched
        async for task_id, index, state, tries in paced(zip(*columns, strict=True))
    ]
