"""`Limit`, which bounds tasks or runs by key, and `RetryAfter`, with which a task backs off."""

import re
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from aioflow.exceptions import AirflowException, DagDefinitionError
from aioflow.model import arguments as check
from aioflow.model.host import current_host, is_async
from aioflow.model.support.backoff import seconds_to_wait
from aioflow.model.support.names import check_id

_SECONDS = {"s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_RATE = re.compile(r"\s*([1-9][0-9]{0,8})\s*/\s*([1-9][0-9]{0,2})? ?(s|m|min|h|d)\s*")
# For a 429 that has no Retry-After header.
_DEFAULT_DELAY = 60
_overlap = check.one_of({mode: mode for mode in ("queue", "skip", "replace", "latest")})


class Rate(NamedTuple):
    starts: int
    window: float
    """In seconds."""

    def __str__(self) -> str:
        unit = next(unit for unit in reversed(_SECONDS) if self.window % _SECONDS[unit] == 0)
        count = int(self.window / _SECONDS[unit])
        return f"{self.starts}/{count if count > 1 else ''}{unit}"


@dataclass(frozen=True)
class Limit:
    """For each value of `key`: at most `slots` at once, and at most `rate` starts, such as `"20/s"`.

    `key` is a template or a function. Limits with the same name count together.

    A rate's window is in seconds, minutes, hours or days: "20/s", "100/m", "300/15min", "5/h" or "1000/d". No window
    sees more starts, across a crash too. If limits with one name differ, all of them hold.

    A key sees the context and the task's arguments. It is worked out on the engine's loop, so it must be quick, and it
    is compared as text. In an Airflow file it must be a template that uses only the context.

    A task takes all its limits at once, or none. A key's tasks go in order of arrival, and keys take turns. A parked
    task gives its slots back, and its checks are not further starts.

    On a DAG it bounds runs, which are counted apart from tasks. A run holds its slots until it has ended, also while it
    is parked or held. A task fails if it would wait for a child run that needs a key which its own run holds. A DAG
    with limits cannot use `depends_on_past`, since a run could hold the slot that its previous run needs. Running
    runs count under a limit that a deploy adds. If it only changes the key, they keep their old one, and a run that
    waited gets the new one when its turn comes.

    One of a DAG's limits may have an `overlap`: "queue", "skip", "replace" or "latest". That acts on triggers from
    outside, and on the ticks of schedules without `catchup`. Under "latest", a tick makes no run if one already waits.
    Other runs always queue. The `run_id` of a trigger that made no run then names the run that it got. While no engine
    has the DAG, each trigger makes a run. One that proves needless is cancelled before it starts, and its `result()` is
    that of the run which does its work.
    """

    name: str
    _: KW_ONLY
    key: str | Callable[..., object] | None = None
    slots: int | None = None
    rate: str | None = None
    overlap: Literal["queue", "skip", "replace", "latest"] = "queue"

    def __post_init__(self) -> None:
        check_id("name", self.name)
        try:
            object.__setattr__(self, "slots", check.optional(check.whole(1))("slots", self.slots))
            _overlap("overlap", self.overlap)
            _check_key(self.key)
            if self.rate is not None and not (isinstance(self.rate, str) and _RATE.fullmatch(self.rate)):
                raise DagDefinitionError(
                    f"rate must be a count per s, m, h or d, such as '20/s' or '100/10s', but it is {self.rate!r}."
                )
            if self.slots is None and self.rate is None:
                raise DagDefinitionError("it limits nothing. Give it slots, a rate or both.")
            if self.slots is None and self.overlap in ("skip", "replace"):
                raise DagDefinitionError(f"overlap={self.overlap!r} acts when a key's slots are full. Give it slots.")
        except DagDefinitionError as error:
            raise DagDefinitionError(f"Limit {self.name!r}: {error}") from None

    @property
    def parsed_rate(self) -> Rate | None:
        found = _RATE.fullmatch(self.rate or "")
        return Rate(int(found[1]), int(found[2] or 1) * _SECONDS[found[3][0]]) if found else None


class RetryAfter(AirflowException):
    """Raise this in a task to try it again after `delay`, without using a retry.

    With `limit`, no other task starts under this task's key of that limit until then.

    It passes over `retry_on`, `retry_policy` and `on_retry_callback`. `limit` must be one of the task's own.
    """

    def __init__(self, delay: timedelta | float | str | None, limit: Limit | str | None = None) -> None:
        """`delay` may be a `Retry-After` header: seconds, an HTTP date, or None for a missing one, which is 60 s."""
        if delay is None:
            delay = _DEFAULT_DELAY
        elif isinstance(delay, str):
            try:
                delay = float(delay)
            except ValueError:
                now = time.time if (host := current_host()) is None else host.now
                delay = delay if (seconds := seconds_to_wait(str(delay), now)) is None else seconds
        # One that is worked out from a server's clock may be negative.
        if isinstance(delay, timedelta):
            delay = delay.total_seconds()
        if isinstance(delay, int | float) and delay < 0:
            delay = 0
        self.delay = check.duration("RetryAfter's delay", delay).total_seconds()
        if not isinstance(limit, Limit | str | None):
            raise DagDefinitionError(f"RetryAfter's limit must be a Limit or its name, but it is {limit!r}.")
        self.limit = limit.name if isinstance(limit, Limit) else limit
        super().__init__(self.delay, self.limit)

    def __str__(self) -> str:
        others = f", and others with its key of the limit {self.limit!r} wait too" if self.limit else ""
        return f"The task is tried again in {self.delay:g} s{others}."


def _check_key(key: object) -> None:
    if isinstance(key, str):
        if "{{" not in key:
            raise DagDefinitionError(
                f"the key {key!r} is the same for everyone. Write a template, such as '{{{{ params.tenant }}}}'."
            )
    elif key is not None and (not callable(key) or is_async(key)):
        raise DagDefinitionError(f"key must be a template or a plain `def` function, but it is {key!r}.")


def _limits(name: str, value: Any) -> tuple[Limit, ...]:
    limits = tuple(check.as_list(value))
    if not all(isinstance(limit, Limit) for limit in limits):
        raise DagDefinitionError(f"{name} must be a list of Limit(...), but it is {value!r}.")
    names = [limit.name for limit in limits]
    if twice := next((each for each in names if names.count(each) > 1), None):
        raise DagDefinitionError(f"{name} has two limits named {twice!r}. Keep one, or rename the other.")
    return limits


def task_limits(name: str, value: Any) -> tuple[Limit, ...]:
    limits = _limits(name, value)
    for limit in limits:
        if limit.overlap != "queue":
            raise DagDefinitionError(
                f"the limit {limit.name!r} has overlap={limit.overlap!r}, and tasks always queue. Put it on the DAG."
            )
    return limits


def dag_limits(name: str, value: Any) -> tuple[Limit, ...]:
    limits = _limits(name, value)
    if len(special := [limit.name for limit in limits if limit.overlap != "queue"]) > 1:
        raise DagDefinitionError(
            f"the limits {special[0]!r} and {special[1]!r} both have an overlap, and a trigger can follow only one. "
            "Let the others queue."
        )
    return limits
