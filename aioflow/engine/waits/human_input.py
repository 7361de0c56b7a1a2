"""Requests for a person's input, under the leader: opening one, and closing it by an answer or its timeout.

The task's facts say which request is open. A new try or a clearing drops that, and the request with it.
A try that follows one that was cut off takes over its closed requests, as it comes to ask the same.
"""

from itertools import takewhile
from typing import Any

from aioflow.core.live_run import LiveRun
from aioflow.core.records import LiveTask
from aioflow.engine.runs.names import suggest
from aioflow.engine.runs.part import Context, Part
from aioflow.engine.runs.run_cache import RunCache
from aioflow.engine.support.commands import command, query
from aioflow.engine.waits.parked import Waits
from aioflow.exceptions import AirflowException, AirflowNotFoundException, InvalidRequest, RequestClosed
from aioflow.model.runtime.human_input import sequel
from aioflow.model.runtime.input_forms import Question
from aioflow.model.runtime.waits import INPUT, Wait
from aioflow.model.states import TaskState
from aioflow.model.values import codec
from aioflow.store.queries.input_requests import ANSWERED, TIMED_OUT, WAITING, Instance
from aioflow.store.records import in_words
from aioflow.store.schema import INPUT_REQUESTS, WAITS


class HumanInput(Part):
    def __init__(self, context: Context, run_cache: RunCache, waits: Waits) -> None:
        super().__init__(context)
        self._run_cache = run_cache
        self._waits = waits
        self._requests = self.store.input_requests
        waits.conditions[INPUT] = self._may_go_on

    @command("ask")
    async def ask(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        map_index: int,
        try_number: int,
        question: str,
        timeout: float | None,
    ) -> tuple[bool, float | None]:
        """Open a request, unless its answer is there already. Gives whether it did, and the deadline."""
        run, instance = await self._run_cache.find(dag_id, run_id), None
        while instance != (named := _named_now(run, task_id, map_index)):
            instance = named
            # A rename may not be on disk yet.
            await self.commits.committed()
            latest = await self._requests.latest(instance)
            settled = await self._settled_earlier(instance, try_number, question) if latest and try_number > 1 else []
        task = run.find(named.task_id, map_index)
        if task is None or task.attempt is None or task.try_number != try_number:
            raise AirflowException("This try is over, so it can no longer request input.")
        first = task.facts.first_request
        if kept := [number for number in settled if first and number >= first]:
            self.commits.execute(self._requests.take_over(task, min(kept)))
            return False, None
        number, now = latest.number + 1 if latest else 1, self.now()
        deadline = None if timeout is None else now + timeout
        asked = (try_number, now, deadline or 0.0, question)
        self.commits.put(INPUT_REQUESTS, (run.key, task.task_id, map_index, number, *asked, WAITING, 0.0, ""))
        task.facts = task.facts._replace(open_request=number, first_request=first or number)
        self.transitions().save(task)
        return True, deadline

    @command("answer")
    async def answer(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        map_index: int,
        number: int | None,
        options: Any,
        params: dict[str, Any],
        user: Any,
    ) -> int:
        """Give the number of the request that took the answer."""
        instance = Instance(dag_id, run_id, task_id, map_index)
        row = await self._requests.latest(instance)
        run = await self._run_cache.find(dag_id, run_id)
        if row is None:
            raise _never_asked(run, task_id, map_index)
        latest, deadline, question_text = row.number, row.deadline, row.question
        if number is not None and number != latest:
            raise RequestClosed(
                f"This answer is for request {number} of task {task_id!r}, but its latest is number {latest}. "
                "Read that one, and answer it."
            )
        task, now = _instance(run, task_id, map_index), self.now()
        if (
            task is None
            or task.facts.open_request != latest
            or not (task.state == TaskState.AWAITING_INPUT or task.attempt)
        ):
            raise await self._why_closed(instance, latest)
        if run.is_past(deadline or None, now):
            raise _timed_out(task_id, deadline)
        question = Question.decode(question_text)
        given = {
            "responded_by_user": question.answerer(user),
            "chosen_options": question.choices(options),
            "params_input": question.values(params),
        }
        self._close(task, ANSWERED, now, codec.encode(given))
        # A task that is still notifying finds its request closed when it parks.
        if task.attempt is None and task.wait is not None and task.wait.kind == INPUT:
            self._make_due(task, task.wait)
            # It is not among them if its DAG is not loaded. The stored wait then wakes it.
            if task in (run.sleepers or ()):
                self._waits.resume(task)
        return latest

    @query("requests_of_try")
    async def requests_of_try(
        self, dag_id: str, run_id: str, task_id: str, map_index: int, try_number: int
    ) -> list[list[Any]]:
        """The question, the answer if there is one, and the time of closing, in order."""
        run, instance = await self._run_cache.find(dag_id, run_id), None
        while instance != (named := _named_now(run, task_id, map_index)):
            instance = named
            # The task may go on before the commit that closes its request.
            await self.commits.committed()
            closed = await self._requests.closed(instance, try_number)
        return [[request.question, request.answer or None, request.closed_at] for request in closed]

    def _may_go_on(self, task: LiveTask, wait: Wait) -> bool:
        """Whether a parked task's request is closed. One whose deadline has come is closed now."""
        if task.facts.open_request:
            if wait.deadline is None or self.now() < wait.deadline:
                return False
            self._close(task, TIMED_OUT, wait.deadline, "")
        self._make_due(task, wait)
        if not sequel(wait).repeatable:
            # What follows is work, not a check, so it starts only once the task is recorded as running.
            wait.answer = True
        return True

    def _close(self, task: LiveTask, state: str, at: float, given: str) -> None:
        self.commits.execute(self._requests.close(task, state, at, given))
        task.facts = task.facts._replace(open_request=0)
        self.transitions().save(task)

    def _make_due(self, task: LiveTask, wait: Wait) -> None:
        """The task may have to queue for a slot, and a restart meanwhile must not forget that it can go on."""
        if wait.due is None:
            wait.due = self.now()
            self.commits.put(WAITS, self.store.codec.of_wait(task, wait))

    async def _settled_earlier(self, instance: Instance, try_number: int, text: str) -> list[int]:
        """The closed requests of earlier tries that put this question, and came after all that this try has."""
        earlier = takewhile(
            lambda request: request.try_number != try_number, reversed(await self._requests.closed(instance))
        )
        question = Question.decode(text)
        return [request.number for request in earlier if question.repeats(Question.decode(request.question))]

    async def _why_closed(self, instance: Instance, number: int) -> RequestClosed:
        task_id = instance.task_id
        # What closed it may not be on disk yet.
        await self.commits.committed()
        request = await self._requests.numbered(instance, number)
        if request is not None and request.state == TIMED_OUT:
            return _timed_out(task_id, request.closed_at)
        if request is not None and request.state == ANSWERED:
            given = codec.decode(request.answer)
            return RequestClosed(
                f"The request of task {task_id!r} was already answered by {given['responded_by_user']['name']!r} "
                f"at {in_words(request.closed_at)}, with {given['chosen_options']!r:.200}. The first answer stands. "
                "Clear the task to have it ask again."
            )
        return RequestClosed(
            f"The request of task {task_id!r} was withdrawn, since its try has ended. A new try makes a new request."
        )


def _instance(run: LiveRun, task_id: str, map_index: int) -> LiveTask | None:
    """While its DAG is not loaded, all of a run's tasks are detached."""
    detached = (task for task in run.detached if (task.task_id, task.index) == (task_id, map_index))
    return run.find(task_id, map_index) or next(detached, None)


def _named_now(run: LiveRun, task_id: str, map_index: int) -> Instance:
    """A try knows its task by the id that it began with. A reload can rename that at any time, even during a read."""
    if task_id not in run.tasks:
        renamed = (task for task in run.instances() if task.attempt and task.attempt.ti.task.stored_id == task_id)
        task_id = next((task.task_id for task in renamed), task_id)
    return Instance(run.dag_id, run.run_id, task_id, map_index)


def _never_asked(run: LiveRun, task_id: str, map_index: int) -> AirflowException:
    node = run.plan.nodes.get(task_id)
    if node is None and (iterations := run.plan.named(task_id)):
        return InvalidRequest(
            f"Task {task_id!r} is in a loop, and each iteration asks for itself. The latest is "
            f"{iterations[-1].task_id!r}."
        )
    if node is None and run.plan.dag is not None:
        return AirflowNotFoundException(
            f"DAG {run.dag_id!r} has no task {task_id!r}. {suggest(task_id, list(run.plan.nodes))}"
        )
    if node is not None and node.mapping is not None and map_index < 0:
        return InvalidRequest(f"Task {task_id!r} is mapped, and each instance asks for itself. Give the map index.")
    name = task_id if map_index < 0 else f"{task_id}[{map_index}]"
    return AirflowNotFoundException(
        f"Task {name!r} of run {run.run_id!r} has not requested input. `aioflow requests` lists those that wait."
    )


def _timed_out(task_id: str, at: float) -> RequestClosed:
    return RequestClosed(
        f"The request of task {task_id!r} timed out at {in_words(at)}. Clear the task to have it ask again."
    )
