"""`retry_policy`: what follows a failed try, chosen by its error."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any

from aioflow.exceptions import DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.runtime.effects import RetryRequest
from aioflow.model.support.importing import callers_importer

if TYPE_CHECKING:
    from aioflow.model.runtime.task_instance import TaskInstance


class RetryAction(Enum):
    """What follows a failed try.

    - `RETRY`: a retry, if one is left.
    - `FAIL`: the task has failed.
    - `RESCHEDULE`: a try that uses no retry and calls no `on_retry_callback`, up to the rule's `max_reschedules` or
      `reschedule_timeout`. Unlike in Airflow, the state is `up_for_retry` and the try number rises.
    - `DEFAULT`: the task's own settings decide, or the next policy of a chain.
    """

    RETRY = "retry"
    FAIL = "fail"
    DEFAULT = "default"
    RESCHEDULE = "reschedule"
    """Try again without using a retry, until `max_reschedules` or `reschedule_timeout` is reached."""


@dataclass(frozen=True)
class RetryDecision:
    """A policy's answer: an action, and perhaps a delay and a reason."""

    action: RetryAction = RetryAction.DEFAULT
    retry_delay: timedelta | float | None = None
    reason: str | None = None
    max_reschedules: int | None = None
    reschedule_timeout: timedelta | float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.action, RetryAction):
            raise DagDefinitionError(f"action must be a RetryAction, such as RetryAction.FAIL, not {self.action!r}.")
        _seconds("retry_delay", self.retry_delay)
        _seconds("reschedule_timeout", self.reschedule_timeout)
        check.optional(check.whole(1))("max_reschedules", self.max_reschedules)
        bounded = self.max_reschedules is not None or self.reschedule_timeout is not None
        if bounded != (self.action is RetryAction.RESCHEDULE):
            raise DagDefinitionError(
                "RetryAction.RESCHEDULE needs max_reschedules or reschedule_timeout, and no other action takes them."
            )

    @classmethod
    def default(cls) -> "RetryDecision":
        return cls()

    @classmethod
    def fail(cls, reason: str | None = None) -> "RetryDecision":
        return cls(RetryAction.FAIL, reason=reason)

    @classmethod
    def retry(cls, delay: timedelta | float | None = None, reason: str | None = None) -> "RetryDecision":
        return cls(RetryAction.RETRY, delay, reason)

    @classmethod
    def reschedule(cls, delay: timedelta | float | None = None, **details: Any) -> "RetryDecision":
        return cls(RetryAction.RESCHEDULE, delay, **details)


class RetryPolicy:
    """Chooses by the error what follows a failed try. Subclass it and write `evaluate` for one of your own.

    It is asked after `retry_on`, and never about `AirflowFailException` or a sensor's timeout. One that raises leaves
    the decision to the task's settings.
    """

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        """Decide what follows this failed try."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate.")


class RetryRule:
    """`exception` is a class, its dotted path, or a list of those."""

    def __init__(
        self,
        exception: type[BaseException] | str | Sequence[type[BaseException] | str],
        action: RetryAction = RetryAction.RETRY,
        retry_delay: timedelta | float | None = None,
        reason: str | None = None,
        match_subclasses: bool = True,
        max_reschedules: int | None = None,
        reschedule_timeout: timedelta | float | None = None,
    ) -> None:
        self.exception = exception
        self.match_subclasses = match_subclasses
        self.decision = RetryDecision(action, retry_delay, reason, max_reschedules, reschedule_timeout)
        self._classes: list[type] = []
        for kind in check.as_list(exception):
            try:
                found = callers_importer()(kind) if isinstance(kind, str) else kind
            except ImportError as error:
                warnings.warn(f"The retry rule for {kind!r} can match nothing: {error}", stacklevel=2)
                continue
            if not (isinstance(found, type) and issubclass(found, BaseException)):
                raise DagDefinitionError(f"A RetryRule takes exception classes or their dotted paths, not {kind!r}.")
            self._classes.append(found)

    def matches(self, exception: BaseException) -> bool:
        if self.match_subclasses:
            return isinstance(exception, tuple(self._classes))
        return type(exception) in self._classes


class ExceptionRetryPolicy(RetryPolicy):
    """The first rule that matches decides."""

    def __init__(self, rules: Sequence[RetryRule], default: RetryAction = RetryAction.DEFAULT) -> None:
        self.rules = _all_of(RetryRule, "rules", rules)
        self._otherwise = RetryDecision(default)

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        return next((rule.decision for rule in self.rules if rule.matches(exception)), self._otherwise)


class ChainRetryPolicy(RetryPolicy):
    """The first policy that does not return the default decides."""

    def __init__(self, policies: Sequence[RetryPolicy]) -> None:
        self.policies = _all_of(RetryPolicy, "policies", policies)

    def evaluate(self, exception: BaseException, try_number: int, max_tries: int, context: Any = None) -> RetryDecision:
        decisions = (_ask(policy, exception, try_number, max_tries, context) for policy in self.policies)
        return next((each for each in decisions if each.action is not RetryAction.DEFAULT), RetryDecision())


def follow_policy(policy: RetryPolicy, ti: "TaskInstance", error: BaseException) -> bool:
    """Whether the try may be followed by another. The delay and the bounds go to the engine with the outcome."""
    decision = _ask(policy, error, ti.try_number, ti.max_tries, ti.context)
    if decision.action is not RetryAction.DEFAULT:
        ti.log.info("The retry policy says %s. %s", decision.action.value, decision.reason or "")
    delay = _seconds("retry_delay", decision.retry_delay)
    if decision.action is RetryAction.RESCHEDULE:
        timeout = _seconds("reschedule_timeout", decision.reschedule_timeout)
        ti.add_effects(retry=RetryRequest(delay, True, decision.max_reschedules, timeout))
    elif decision.action is RetryAction.RETRY:
        ti.add_effects(retry=RetryRequest(delay))
    return decision.action is not RetryAction.FAIL


def _ask(policy: RetryPolicy, error: BaseException, try_number: int, max_tries: int, context: Any) -> RetryDecision:
    """A policy that raises gives the default decision, so that it cannot cost the task its retries."""
    try:
        decision = policy.evaluate(exception=error, try_number=try_number, max_tries=max_tries, context=context)
        if not isinstance(decision, RetryDecision):
            raise TypeError(f"it gave {decision!r}, not a RetryDecision")
    except Exception as broken:
        if context is None:
            raise
        context["ti"].log.error("The retry policy %s failed, and is passed over: %r", type(policy).__name__, broken)
        return RetryDecision()
    return decision


def _seconds(name: str, duration: timedelta | float | None) -> float | None:
    return None if duration is None else check.duration(name, duration).total_seconds()


def _all_of(kind: type, name: str, items: Any) -> list[Any]:
    if not isinstance(items, list | tuple) or not all(isinstance(item, kind) for item in items):
        raise DagDefinitionError(f"{name} must be a list of {kind.__name__}, but it is {items!r}.")
    return list(items)
