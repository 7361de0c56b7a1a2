"""Tasks that wait for a person: to choose, to approve, to pick a branch or to fill in a form."""

import json
import sys
from collections.abc import Collection, Coroutine, Generator, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Unpack, cast
from urllib.parse import quote

from aioflow.exceptions import AirflowFailException, DagDefinitionError, HITLRejectException
from aioflow.model.arguments import as_list, duration, function
from aioflow.model.dag_run import moment, task_url
from aioflow.model.durable import requests
from aioflow.model.durable.calls import leave, refuse_open_resources
from aioflow.model.host import running, to_await
from aioflow.model.loop import LoopGateOperator
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.params import ParamsDict
from aioflow.model.runtime.human_input import InputNeeded, raise_for_error
from aioflow.model.runtime.input_forms import HITLUser, InputResponse, Question
from aioflow.model.runtime.invoke import awaitable
from aioflow.model.runtime.task_instance import TaskInstance
from aioflow.model.support.names import hint
from aioflow.model.values import codec
from aioflow.operators.branch import BranchMixIn, SkipMixin
from aioflow.operators.python import PythonOperator

Users = HITLUser | str | Sequence[HITLUser | str] | None


class _PlainText:
    """A field that may quote a conf or an earlier answer. A notifier's template guards it as it would those."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: Any, owner: type) -> Any:
        if task is None:
            return self
        if self._name not in vars(task):
            raise AttributeError(self._name)
        if (ti := running.get()) is not None:
            ti.note_untrusted()
        return vars(task)[self._name]

    def __set__(self, task: Any, value: Any) -> None:
        vars(task)[self._name] = value


class HITLOperator(BaseOperator):
    """Shows a person `subject`, `body`, `options` and a form made of `params`, and returns the answer.

    The answer is a dict of `chosen_options`, `params_input`, `responded_at` and `responded_by_user`, which is None
    after a timeout. `subject` and `body` are templates, and the web form shows `body` as Markdown. `notifiers` are
    called with the context once the request is on disk. `assigned_users` restricts who may answer, though not who may
    mark the task. A request and an answer may each have 1 MB.
    """

    template_fields: Collection[str] = ("subject", "body")
    xcom_from_outside = True
    params_are_asked_for = True
    ui_color = "#fff4d6"
    subject = _PlainText()
    body = _PlainText()

    def __init__(
        self,
        *,
        subject: Any,
        options: Sequence[str],
        body: Any = None,
        defaults: str | Sequence[str] | None = None,
        multiple: bool = False,
        notifiers: Any = None,
        assigned_users: Users = None,
        response_timeout: timedelta | float | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        """After `response_timeout` the `defaults` are the answer. Without defaults, the try fails."""
        super().__init__(**kwargs)
        if self.execution_timeout and not response_timeout:
            response_timeout, self.execution_timeout = self.execution_timeout, None
        self.subject = subject
        self.body = body
        self.options = options
        self.defaults = [defaults] if isinstance(defaults, str) else defaults
        self.multiple = multiple
        self.hitl_summary_extra: dict[str, Any] = {}
        self.assigned_users = None if assigned_users is None else as_list(assigned_users)
        try:
            self.response_timeout = _limit("response_timeout", response_timeout)
            self.notifiers = _notifiers(notifiers)
            # A subclass may make templates of these, and then they can only be judged once rendered.
            if {"options", "defaults", "assigned_users"}.isdisjoint(self.template_fields):
                self._question()
        except DagDefinitionError as error:
            raise DagDefinitionError(f"Task {self.task_id!r}: {error}") from None

    @property
    def params(self) -> ParamsDict:
        """The fields of the form. The DAG's params are not among them."""
        return ParamsDict(self._own_params)

    @params.setter
    def params(self, params: Mapping[str, Any] | None) -> None:
        self._own_params = ParamsDict(params)

    @property
    def serialized_params(self) -> dict[str, dict[str, Any]]:
        return self.params.describe()

    @property
    def hitl_summary(self) -> dict[str, Any]:
        """The request and, once there is one, its answer, for callbacks. A subclass may add to `hitl_summary_extra`."""
        asked = ("subject", "body", "options", "defaults", "multiple", "assigned_users")
        summary = {name: getattr(self, name) for name in asked}
        return summary | {"serialized_params": self.serialized_params or None} | self.hitl_summary_extra

    def _summarise(self, **facts: Any) -> None:
        # Not in place: every attempt's copy starts with the declared task's dict.
        self.hitl_summary_extra = self.hitl_summary_extra | facts

    def definition_warnings(self) -> Iterator[str]:
        yield from super().definition_warnings()
        if self.assigned_users:
            yield (
                "an answer must name one of assigned_users, but aioflow has no accounts, so anyone with access can "
                "give that name. To have it proved, serve the UI with create_app(authenticate=...)."
            )

    @awaitable
    def execute(self, context: Any) -> Any:
        ti = running.get()
        if ti is None or ti.task is not self:
            raise AirflowFailException(
                f"{self.task_type} must be a task of its own. To ask from inside a function, call request_input."
            )
        timeout = _limit("response_timeout", self.response_timeout)
        self._summarise(timeout_datetime=(moment(ti.host.now()) + timeout).isoformat() if timeout else None)
        repeatable = type(self).execute_complete.__module__ == __name__ and not self.has_hooks
        raise InputNeeded(self._question(), timeout, self.notifiers, "execute_complete", repeatable)

    @awaitable
    def execute_complete(self, context: Any, event: dict[str, Any]) -> Any:
        """Called with the answer. A subclass may wrap it."""
        if "error" in event:
            self._summarise(error_type=event.get("error_type"))
            self.process_trigger_event_error(event)
        # The code may have changed since the request was made, and a timeout's defaults have not been judged yet.
        self.validate_chosen_options(event["chosen_options"])
        self.validate_params_input(event["params_input"])
        answer = {name: event[name] for name in ("chosen_options", "params_input", "responded_at", "responded_by_user")}
        self._summarise(**answer | {"responded_at": answer["responded_at"].isoformat()})
        return answer

    def process_trigger_event_error(self, event: dict[str, Any]) -> None:
        raise_for_error(event)

    def validate_chosen_options(self, chosen_options: list[str]) -> None:
        self._question().choices(chosen_options)

    def validate_params_input(self, params_input: Mapping[str, Any]) -> None:
        self._question().values(params_input)

    def generate_link_to_ui(
        self,
        *,
        task_instance: TaskInstance,
        base_url: str | None = None,
        options: str | Sequence[str] | None = None,
        params_input: Mapping[str, Any] | None = None,
    ) -> str:
        """The address of the request's form, with these choices filled in. Opening it answers nothing."""
        for given, known in ((as_list(options), self.options), (params_input or {}, self.params)):
            for name in given:
                if name not in known:
                    raise ValueError(f"The request of task {self.task_id!r} has no {name!r}.{hint(name, known)}")
        ti = task_instance
        url = task_url(ti.host, ti.run, ti.task.stored_id, ti.map_index)
        if base_url:
            url = base_url.rstrip("/") + url.removeprefix(ti.host.base_url.rstrip("/"))
        filled = {"options": as_list(options), "params": codec.plain(params_input)}
        return f"{url}&answer={quote(json.dumps({name: part for name, part in filled.items() if part}), safe='')}"

    @staticmethod
    def generate_link_to_ui_from_context(
        *,
        context: Any,
        base_url: str | None = None,
        options: str | Sequence[str] | None = None,
        params_input: Mapping[str, Any] | None = None,
    ) -> str:
        """`generate_link_to_ui` for a notifier, which has only the context."""
        task = context["task"]
        if not isinstance(task, HITLOperator):
            raise ValueError(f"Task {task.task_id!r} is no HITLOperator. Link to its page with ti.log_url.")
        return task.generate_link_to_ui(
            task_instance=context["ti"], base_url=base_url, options=options, params_input=params_input
        )

    def _question(self) -> Question:
        return Question.checked(
            subject=self.subject,
            body=self.body,
            options=self.options,
            defaults=self.defaults,
            multiple=self.multiple,
            params=self.params,
            assigned_users=self.assigned_users,
        )


class ApprovalOperator(HITLOperator, SkipMixin):
    """Offers Approve and Reject. A rejection skips what follows, teardowns apart, or fails the try.

    It skips its children, or with `ignore_downstream_trigger_rules` everything below it.
    """

    APPROVE = "Approve"
    REJECT = "Reject"

    def __init__(
        self, *, ignore_downstream_trigger_rules: bool = False, fail_on_reject: bool = False, **kwargs: Any
    ) -> None:
        for name in ("options", "multiple"):
            if name in kwargs:
                raise DagDefinitionError(
                    f"Task {kwargs.get('task_id')!r}: ApprovalOperator takes no {name}. Use HITLOperator for that."
                )
        super().__init__(options=[self.APPROVE, self.REJECT], multiple=False, **kwargs)
        self.ignore_downstream_trigger_rules = ignore_downstream_trigger_rules
        self.fail_on_reject = fail_on_reject
        self._summarise(ignore_downstream_trigger_rules=ignore_downstream_trigger_rules, fail_on_reject=fail_on_reject)

    @awaitable
    def execute_complete(self, context: Any, event: dict[str, Any]) -> Any:
        answer = super().execute_complete(context, event)
        self._summarise(approved=(approved := answer["chosen_options"] == [self.APPROVE]))
        if approved:
            return answer
        if self.fail_on_reject:
            user = answer["responded_by_user"]
            raise HITLRejectException(f"Rejected by {repr(user['name']) if user else 'the timeout'}.")
        below = self.get_flat_relatives() if self.ignore_downstream_trigger_rules else self.downstream_list
        skipped = [task for task in below if not task.is_teardown]
        self.skip(context["ti"], skipped)
        return self._result_to_store(context["ti"], answer, skipped)


class HITLBranchOperator(HITLOperator, BranchMixIn):
    """Follows the children that the person chooses. An option is a task's id, unless `options_mapping` gives that."""

    def __init__(self, *, options_mapping: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.options_mapping = dict(options_mapping or {})
        self._summarise(options_mapping=self.options_mapping)
        for option, task_id in self.options_mapping.items():
            if option not in self.options or not isinstance(task_id, str):
                raise DagDefinitionError(
                    f"Task {self.task_id!r}: options_mapping has {option!r}: {task_id!r}. "
                    "Each key must be one of the options, and each value a task's id."
                )

    @awaitable
    def execute_complete(self, context: Any, event: dict[str, Any]) -> Any:
        chosen = super().execute_complete(context, event)["chosen_options"]
        branches = [self.options_mapping.get(option, option) for option in chosen]
        self._summarise(branches_to_execute=branches)
        return self.do_branch(context, branches)


class HITLEntryOperator(HITLOperator):
    """Asks for `params`. Its one option is OK, unless it is given others."""

    OK = "OK"

    def __init__(self, **kwargs: Any) -> None:
        if "options" not in kwargs:
            kwargs = {"options": [self.OK], "defaults": [self.OK], **kwargs}
        super().__init__(**kwargs)


class _Response(dict[str, Any]):
    """For async code that awaits it where there are no durable calls, as in an Airflow file."""

    # `asyncio.gather` keeps its arguments in a dict.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        yield from ()
        return dict(self)


def request_input(
    *,
    subject: str,
    options: Sequence[str],
    body: str | None = None,
    defaults: str | Sequence[str] | None = None,
    multiple: bool = False,
    params: Mapping[str, Any] | None = None,
    notifiers: Any = None,
    assigned_users: Users = None,
    timeout: timedelta | float | None = None,
    key: str | None = None,
) -> InputResponse:
    """Ask a person from inside a task's function, and give the answer.

    The arguments and the answer are those of `HITLOperator`, and the answer also has `timedout`. `key`, by default the
    subject, tells the function's questions apart.

    In an `async def` task of a native DAG, `await request_input(...)` is a durable call, and shows as the step
    `TASK:request_input.N`. It can race other calls, a retry of the task keeps its answer, and a `timeout` with no
    `defaults` raises `HITLTimeoutError`. `wait_for_input` is the same call as a coroutine function.

    With no `await` directly before it, the whole task parks here. With the answer, its function runs again from the
    start, and this call then returns. A retry asks again, and a `timeout` with no `defaults` cannot be caught.
    """
    ti = running.get()
    if ti is None or ti.state != "running" or not isinstance(ti.task, PythonOperator | LoopGateOperator):
        raise AirflowFailException(
            "request_input works only in the function of a @task or a PythonOperator, or a loop's until, in the "
            "task's own process. Elsewhere, put a HITLOperator before the task."
        )
    refuse_open_resources(ti, "request_input")
    question = Question.checked(
        subject=subject,
        body=body,
        options=options,
        defaults=defaults,
        multiple=multiple,
        params=ParamsDict(params),
        assigned_users=assigned_users,
        key=str(subject if key is None else key),
    )
    needed = InputNeeded(question, _limit("timeout", timeout), _notifiers(notifiers))
    if requests.is_durable(ti, sys._getframe(1), question.key):
        return cast(InputResponse, requests.ask(ti, needed))
    answer = None if ti.replay is None else ti.replay.take(question.key)
    if answer is None:
        leave(ti, needed)
        raise needed
    # The code may have changed since the request was made.
    question.choices(answer["chosen_options"])
    return cast(InputResponse, _Response(answer))


def wait_for_input(
    *,
    subject: str,
    options: Sequence[str],
    body: str | None = None,
    defaults: str | Sequence[str] | None = None,
    multiple: bool = False,
    params: Mapping[str, Any] | None = None,
    notifiers: Any = None,
    assigned_users: Users = None,
    timeout: timedelta | float | None = None,
    key: str | None = None,
) -> Coroutine[Any, Any, InputResponse]:
    """`await request_input(...)` as a coroutine, for `asyncio.gather`, `create_task` and type checkers."""

    async def answered() -> InputResponse:
        # It is durable only with `await` directly before it.
        answer: InputResponse = await request_input(  # type: ignore[misc]
            subject=subject,
            options=options,
            body=body,
            defaults=defaults,
            multiple=multiple,
            params=params,
            notifiers=notifiers,
            assigned_users=assigned_users,
            timeout=timeout,
            key=key,
        )
        return answer

    return to_await(wait_for_input, answered())


def _limit(name: str, value: Any) -> timedelta | None:
    return None if value is None else duration(name, value)


def _notifiers(given: Any) -> list[Any]:
    return [function("Each of notifiers", notifier) for notifier in as_list(given)]
