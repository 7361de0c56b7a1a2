"""The engine's methods for listing and answering requests for a person's input. They need no DAG code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aioflow.engine.api.inputs import Labels, checked_labels, encode_input
from aioflow.engine.api.listings import ListingMethods
from aioflow.engine.waits.human_input import HumanInput
from aioflow.exceptions import AirflowNotFoundException, InvalidRequest, UnstorableValue
from aioflow.model.runtime.human_input import REQUEST_STEP
from aioflow.model.runtime.input_forms import MAX_CHARACTERS, HITLUser, Prompt, Question
from aioflow.model.support.names import caller_id, split_step
from aioflow.model.values import codec
from aioflow.store.conditions import Condition
from aioflow.store.database import storable
from aioflow.store.pages import Page
from aioflow.store.queries.input_requests import ANSWERED, TIMED_OUT, WAITING, WITHDRAWN
from aioflow.store.queries.listings.requests import ListedRequest, RequestSearch
from aioflow.store.records import moment, moment_if

STATES = (WAITING, ANSWERED, TIMED_OUT, WITHDRAWN)


@dataclass(frozen=True, slots=True)
class InputRequest(Prompt):
    """A task's question to a person, with the answer once there is one.

    Its `state` is `waiting`, `answered`, `timed_out` or `withdrawn`. It belongs to one try, and a task instance's
    requests are numbered from 1. A try that follows a crash gets the earlier answers if it asks the same.
    """

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    number: int
    """Counts the task instance's requests, over all its tries."""
    state: str
    """waiting, answered, timed_out or withdrawn."""
    created_at: datetime
    deadline: datetime | None
    responded_at: datetime | None = None
    responded_by_user: HITLUser | None = None
    chosen_options: list[str] | None = None
    params_input: dict[str, Any] | None = None


class InputMethods(ListingMethods):
    async def input_requests(
        self,
        dag_id: str | None = None,
        run_id: str | None = None,
        *,
        task_id: str | None = None,
        map_index: int | None = None,
        number: int | None = None,
        state: str | Sequence[str] | None = WAITING,
        search: str = "",
        labels: Labels | None = None,
        conditions: Sequence[Condition] = (),
        newest_first: bool = False,
        scan: str | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> Page[InputRequest]:
        """Requests for a person's input, oldest first: by default those that wait, and with `state=None` all.

        Each word of `search` is in the question, or in the id of its task, run or DAG. `labels` are its run's.
        `scan` lists a slice at a time, as it does for `runs()`.
        """
        states = [state] if isinstance(state, str) else list(state or ())
        if unknown := [one for one in states if one not in STATES]:
            raise InvalidRequest(f"A request cannot be {unknown[0]!r}. Its states are {', '.join(STATES)}.")
        chosen = await self._select(dag_id, run_id, task_id, map_index)
        wanted = RequestSearch(chosen, number, states, search.split(), checked_labels(labels or {}), conditions)
        if scan is None:
            page = await self._store.request_list.page(wanted, newest_first, limit, offset)
        else:
            page = await self._store.request_list.scan(wanted, newest_first, scan, limit, offset)
        return page.holding(list(map(_input_request, page.items)))

    async def answer(
        self,
        dag_id: str,
        run_id: str,
        task_id: str,
        options: str | Sequence[str] | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        user: str | Mapping[str, Any] | None = None,
        map_index: int = -1,
        number: int | None = None,
    ) -> InputRequest:
        """Answer a task's request, and return it once that is on disk. `user` is taken on the caller's word.

        With `number`, the answer is refused if the task has since made another request.

        A refused answer changes nothing. It raises `InvalidRequest` for bad `options`, `ParamValidationError` for bad
        `params`, `NotAssigned`, or `RequestClosed`. In a loop, `task_id` must name the iteration, as `ask@2` does.
        A request that is a step has that step's id. Its caller's id serves too, while it has only that one.
        """
        if not all(isinstance(name, str) for name in (dag_id, run_id, task_id)):
            raise InvalidRequest("Name the request by the ids of its DAG, its run and its task.")
        if type(map_index) is not int or not -1 <= map_index < 2**31 or type(number) not in (int, type(None)):
            raise InvalidRequest(f"map_index and number must be whole numbers, not {map_index!r} and {number!r}.")
        if not isinstance(params, Mapping | None):
            raise InvalidRequest(f'params must be a dict, such as {{"reason": "late"}}, not {params!r:.80}.')
        given = codec.decode(text := encode_input("The answer", {"options": options, "params": params, "user": user}))
        if len(text) > MAX_CHARACTERS:
            raise UnstorableValue(f"The answer is over the limit of {MAX_CHARACTERS >> 20} MB. Shorten it.")
        if number is None:
            task_id, map_index = await self._who_asks(dag_id, run_id, task_id, map_index)
        number = await self._submit(
            HumanInput.answer,
            dag_id=storable(dag_id),
            run_id=storable(run_id),
            task_id=task_id,
            map_index=map_index,
            number=number,
            options=given["options"],
            # The task gets exactly what the schemas have seen, which is JSON.
            params=codec.plain(given["params"] or {}),
            user=given["user"],
        )
        found = await self.input_requests(
            dag_id, run_id, task_id=task_id, map_index=map_index, number=number, state=None
        )
        if not found.items:
            raise AirflowNotFoundException(f"The answer was taken, but run {run_id!r} has since been deleted.")
        return found.items[0]

    async def _who_asks(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> tuple[str, int]:
        """A task that awaits one request can be answered by its own id, in place of that step's."""
        caller = caller_id(task_id, map_index)
        found = await self.input_requests(dag_id, run_id, search=f"{caller}:{REQUEST_STEP}.")
        steps = [each.task_id for each in found.items if split_step(each.task_id)[:2] == (caller, REQUEST_STEP)]
        if len(steps) > 1:
            raise InvalidRequest(f"Task {task_id!r} awaits several requests. Answer one of {', '.join(steps[:5])}.")
        return (steps[0], -1) if steps else (task_id, map_index)


def _input_request(row: ListedRequest) -> InputRequest:
    fields = codec.decode(row.question)
    if row.state == ANSWERED:
        answer = codec.decode(row.answer)
    else:
        answer = Question(**fields).default_answer() if row.state == TIMED_OUT else None
    del fields["key"]
    if answer is not None:
        fields |= {**answer, "responded_at": moment(row.closed_at)}
    for name in "dag_id", "run_id", "task_id", "map_index", "try_number", "number", "state":
        fields[name] = getattr(row, name)
    return InputRequest(created_at=moment(row.asked_at), deadline=moment_if(row.deadline), **fields)
