"""How a task parks on a question to a person, and goes on afterwards."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow.exceptions import (
    AirflowException,
    AirflowFailException,
    HITLTimeoutError,
    HITLTriggerEventError,
)
from aioflow.model.runtime.input_forms import MAX_CHARACTERS, InputResponse, Question, some_of
from aioflow.model.runtime.invoke import call
from aioflow.model.runtime.waits import DEFERRAL, INPUT, AnnouncedPark, Wait
from aioflow.model.values import codec

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance

# The `data` of a wait after which the function runs again with the answers that it has had.
RERUN = DEFERRAL + codec.encode(["", False])
# The name of the step that an awaited `request_input` is.
REQUEST_STEP = "request_input"


def _instance(ti: "TaskInstance") -> dict[str, Any]:
    return ti.key._replace(task_id=ti.task.stored_id)._asdict()


class InputNeeded(AnnouncedPark):
    """Parks the task on a question. It goes on in its method `method_name`, or else runs again from its start.

    `repeatable` says that going on has no effects of its own, so that one cut off by a crash can simply happen again.
    """

    def __init__(
        self,
        question: Question,
        timeout: timedelta | None,
        notifiers: Sequence[Callable[..., Any]],
        method_name: str = "",
        repeatable: bool = False,
    ) -> None:
        what = f"an answer to {question.title!r}"
        super().__init__(Wait(what, INPUT, data=DEFERRAL + codec.encode([method_name, repeatable])))
        self.question = question
        self.timeout = timeout
        self.notifiers = notifiers

    async def announce(self, ti: "TaskInstance") -> None:
        """Store the request before notifying anyone, so that even an instant answer finds it."""
        text = self.question.encode()
        if len(text) > MAX_CHARACTERS:
            raise AirflowFailException(
                f"The request is over the limit of {MAX_CHARACTERS >> 20} MB. Put the details elsewhere."
            )
        seconds = self.timeout.total_seconds() if self.timeout else None
        is_new, self.wait.deadline = await ti.host.request("ask", question=text, timeout=seconds, **_instance(ti))
        if not is_new:
            ti.log.info("%r was settled in a try that was cut off, and is not asked again", self.question.title)
            return
        ti.log.info("Waiting for %s", self.wait.what)
        for notifier in self.notifiers:
            await call(ti, notifier, ti.context)


class Replay:
    """The answers of this try by key, for a function that does not await its requests and so cannot wait in them.

    It may be in a thread or in another process, where there is no journal to ask.
    """

    def __init__(self, answers: dict[str, InputResponse], latest: str) -> None:
        self._unread = answers
        self.keys = frozenset(answers)
        self._latest = latest

    def take(self, key: str) -> InputResponse | None:
        """None means that the question is new."""
        if key not in self.keys:
            self.check_latest_was_read()
        elif key not in self._unread:
            raise ValueError(
                f"request_input was called twice with the key {key!r:.80}, and one answer must not serve for both. "
                "Give each question its own key=."
            )
        return self._unread.pop(key, None)

    def check_latest_was_read(self) -> None:
        if self._latest in self._unread:
            raise RuntimeError(
                f"The task did not ask {self._latest!r:.80} again when it ran with the answer, so that would be lost. "
                "If the subject differs from one run of the function to the next, give a fixed key=."
            )


class Sequel(NamedTuple):
    method_name: str
    repeatable: bool


def sequel(wait: Wait) -> Sequel:
    """How a task goes on from a wait for input."""
    return Sequel(*codec.decode(wait.data.removeprefix(DEFERRAL)))


def raise_for_error(event: Mapping[str, Any]) -> None:
    if "error" in event:
        raise (HITLTimeoutError if event["error_type"] == "timeout" else HITLTriggerEventError)(event["error"])


async def resume(ti: "TaskInstance", wait: Wait) -> Any:
    """Stands in for `execute` once the request is answered or has timed out."""
    closed = await call(ti, _closed_requests, ti)
    if not closed:
        raise AirflowFailException("Input can only be requested from the task's own function, not from a hook.")
    events = {question.key: _event(question, answer, at) for question, answer, at in closed}
    latest = closed[-1][0]
    event = events[latest.key]
    if "error" not in event:
        user = event["responded_by_user"]
        ti.log.info("%s chose %s", user["name"] if user else "The timeout", some_of(event["chosen_options"]))
    if method_name := sequel(wait).method_name:
        if not hasattr(ti.task, method_name):
            raise AirflowException(
                f"The task has become a {ti.task.task_type} since it asked, and cannot take the answer. "
                "Clear it, and it starts afresh."
            )
        return await call(ti, partial(getattr(ti.task, method_name), event=event), ti.context)
    raise_for_error(event)
    latest.values(event["params_input"])
    ti.replay = Replay(events, latest.key)
    result = await call(ti, ti.task.execute, ti.context)
    ti.replay.check_latest_was_read()
    return result


async def _closed_requests(ti: "TaskInstance") -> list[tuple[Question, dict[str, Any] | None, float]]:
    rows = await ti.host.request("requests_of_try", **_instance(ti))
    ti.note_untrusted(*(answer for _, answer, _ in rows))
    return [(Question.decode(question), answer and codec.decode(answer), at) for question, answer, at in rows]


def _event(question: Question, answer: dict[str, Any] | None, at: float) -> Any:
    given = answer or question.default_answer()
    if given is None:
        error = f"Nobody answered {question.title!r} in time. Give defaults to go on without an answer."
        return {"error": error, "error_type": "timeout"}
    return {**given, "responded_at": datetime.fromtimestamp(at, UTC), "timedout": not answer}
